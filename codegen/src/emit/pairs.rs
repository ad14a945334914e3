//! Two fields of bits as two 16-bit floats, which are then offset and scaled together.

use super::Printer;
use super::fields::Field;
use crate::DType;
use crate::ir::{Id, Interval, Linear, Node, RealOp, Unary, Value};

/// `real(integer) × scale + addend`, where the last two are exact in the 16-bit type.
struct Affine {
    integer: Id,
    scale: Option<Id>,
    addend: Option<Id>,
}

fn twice(half: u32) -> u32 {
    half << 16 | half
}

fn encoded(value: i64, dtype: DType) -> u32 {
    let mut bytes = Vec::new();
    Value::Real(value as f64).encode(dtype, &mut bytes);
    u32::from(u16::from_le_bytes([bytes[0], bytes[1]]))
}

impl Printer<'_> {
    /// The word that holds two reals, each rounded once, if they differ only in like fields of a byte.
    pub(super) fn pair_of_fields(&mut self, pair: [Id; 2], dtype: DType) -> Option<String> {
        let [low, high] = pair.map(|id| self.affine(id, dtype));
        let (low, high) = (low?, high?);
        let are_alike = (low.scale, low.addend) == (high.scale, high.addend);
        (are_alike && (dtype == DType::F16 || self.arch >= 80)).then_some(())?;
        let exact = self.pair_of_integers([low.integer, high.integer], dtype)?;
        let Some(scale) = low.scale else {
            return Some(exact);
        };
        let addend = low
            .addend
            .map_or("0x80008000".into(), |addend| self.both(addend, dtype));
        Some(format!(
            "fma_{dtype}_pair({exact}, {}, {addend})",
            self.both(scale, dtype)
        ))
    }

    fn both(&mut self, value: Id, dtype: DType) -> String {
        let half = self.encoded(value, dtype);
        format!("pair({half}, {half})")
    }

    fn is_element(&self, id: Id, dtype: DType) -> bool {
        match *self.g.node(id) {
            Node::FromBits(held, _) | Node::Round(held, _) => held == dtype,
            Node::Unary(Unary::Neg, x) => self.is_element(x, dtype),
            _ => self.is_moved(id, dtype),
        }
    }

    fn affine(&self, id: Id, dtype: DType) -> Option<Affine> {
        let (factors, addend) = match *self.g.node(id) {
            Node::RealOp(RealOp::Mul, a, b) => ([a, b], None),
            Node::MulAdd(a, b, c) if self.is_element(c, dtype) => ([a, b], Some(c)),
            Node::ToReal(integer) => {
                return Some(Affine {
                    integer,
                    scale: None,
                    addend: None,
                });
            }
            _ => return None,
        };
        [0, 1]
            .into_iter()
            .find_map(|at| match (self.g.node(factors[at]), factors[1 - at]) {
                (&Node::ToReal(integer), scale) if self.is_element(scale, dtype) => Some(Affine {
                    integer,
                    scale: Some(scale),
                    addend,
                }),
                _ => None,
            })
    }

    /// Two integers, if each is its own field plus the same rest, and all steps are exact.
    fn pair_of_integers(&mut self, pair: [Id; 2], dtype: DType) -> Option<String> {
        let [mut rest, other] = pair.map(|id| self.g.as_linear(id));
        let own = |sum: &Linear, other: &Linear| {
            let own = Vec::from_iter(
                sum.terms
                    .iter()
                    .filter(|term| !other.terms.contains(term))
                    .copied(),
            );
            matches!(own[..], [(_, 1)]).then(|| own[0].0)
        };
        let terms = [own(&rest, &other)?, own(&other, &rest)?];
        let (low, high) = (self.field(terms[0])?, self.field(terms[1])?);
        let digits = if dtype == DType::F16 { 10 } else { 7 };
        let (one, exact) = (1 << digits, Interval::new(-2 << digits, 2 << digits));
        let form = |field: &Field| (field.width, field.flip, field.offset);
        let suits = (form(&low), rest.constant) == (form(&high), other.constant)
            && low.width <= digits.min(8)
            && pair.iter().all(|&id| self.g.range(id).within(exact));
        suits.then_some(())?;

        rest.terms = rest
            .terms
            .iter()
            .filter(|term| term.0 != terms[0])
            .copied()
            .collect();
        let reach = rest.terms.iter().fold([0, 0], |[least, most], &(term, k)| {
            let ends = [self.g.range(term).low * k, self.g.range(term).high * k];
            [least + ends[0].min(ends[1]), most + ends[0].max(ends[1])]
        });
        // The float is `one + field`. Or its bits are flipped, and `field = one + mask - float`.
        let mask = (1_u32 << low.width) - 1;
        let ways = [(1, 0, -one), (-1, mask, one + i64::from(mask))];
        let base = rest.constant + low.offset;
        let fits = |bias: i64| reach.iter().all(|end| exact.contains(end + base + bias));
        let (sign, flip, bias) = ways.into_iter().find(|way| fits(way.2))?;
        rest.constant = base + bias;

        self.helpers.extend(["fields", "halves"]);
        self.multiplied.insert(dtype.name());
        let addend = match rest.terms[..] {
            [] => format!("{:#x}", twice(encoded(rest.constant, dtype))),
            _ => {
                let rest = self.linear(&rest, false);
                self.paired.insert(dtype.name());
                format!("to_{dtype}_pair({rest}, {rest})")
            }
        };
        let floats = floats(&low, &high, [mask, low.flip ^ flip, encoded(one, dtype)]);
        Some(format!(
            "fma_{dtype}_pair({floats}, {:#x}, {addend})",
            twice(encoded(sign, dtype))
        ))
    }
}

/// Each field, masked and flipped, as the low byte of a half that is otherwise `exponent`.
fn floats(low: &Field, high: &Field, [mask, flip, exponent]: [u32; 3]) -> String {
    let [first, second] = [low, high].map(|field| field.moved(field.shift as i32 % 8));
    if first == second {
        // The four bytes of a word are masked at once.
        let (mask, flip) = (mask * 0x0101_0101, flip * 0x0101_0101);
        let selector = 0x5050 | (low.shift / 8) | (high.shift / 8) << 8;
        return format!(
            "__byte_perm(masked<{mask:#x}, {flip:#x}>({first}), {exponent:#x}, {selector:#x})"
        );
    }
    let selector = (low.shift / 8) | (4 + high.shift / 8) << 8;
    let (mask, bits) = (twice(mask), twice(exponent | flip));
    format!("masked<{mask:#x}, {bits:#x}>(__byte_perm({first}, {second}, {selector:#x}))")
}
