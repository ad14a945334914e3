//! Integers that are bits of a word that was read. Such a field becomes a float with no conversion:
//! it is given the exponent at which its lowest bit counts 1, and the leading 1 is subtracted.

use super::Printer;
use crate::DType;
use crate::ir::{self, Id, IntOp, Interval, Node};
use crate::kernel::{Statement, flattened};

const MANTISSA: u32 = 23;
/// Up to here, integers are exact in an `f32`.
const EXACT: i64 = 1 << 24;

/// Of the word that a C expression gives.
pub type Field = ir::Field<String>;

/// A float that is `bias` more than a multiple of a field: `(word >> moved & mask) ^ bits`.
#[derive(Clone, Copy, Debug)]
struct Biased {
    moved: i32,
    mask: u32,
    bits: u32,
    bias: i64,
}

impl Field {
    /// `2^scale` times the field, with a bias of at most `2^most`. Fields of one word share the few
    /// places to which it is moved.
    fn biased(&self, scale: u32, most: u32) -> Option<Biased> {
        let places = (MANTISSA + scale).saturating_sub(most)..=MANTISSA.checked_sub(self.width)?;
        let place = |moved: i32| {
            self.shift
                .checked_add_signed(-moved)
                .filter(|at| places.contains(at))
        };
        let moves = [0, 16, 8, -8, 24, self.shift as i32 - *places.start() as i32];
        let (moved, place) = moves
            .into_iter()
            .find_map(|moved| Some((moved, place(moved)?)))?;
        let exponent = MANTISSA - place + scale;
        Some(Biased {
            moved,
            mask: ((1 << self.width) - 1) << place,
            bits: (127 + exponent) << MANTISSA | self.flip << place,
            bias: (1 << exponent) - (self.offset << scale),
        })
    }

    pub(super) fn moved(&self, by: i32) -> String {
        match by {
            0 => self.word.clone(),
            1.. => format!("(u32){} >> {by}", self.word),
            _ => format!("(u32){} << {}", self.word, -by),
        }
    }
}

impl Printer<'_> {
    pub(super) fn field(&mut self, id: Id) -> Option<Field> {
        let (g, mut most) = (self.g, None);
        let field = Field::of(g, id, &mut |leaf| {
            // A word that threads shift by different amounts is shifted once for all its fields.
            let &Node::IntOp(IntOp::Shr, whole, amount) = g.node(leaf) else {
                return self.fields.get(&leaf).cloned();
            };
            let (whole, Interval { low, high }) = (self.field(whole)?, g.range(amount));
            let bits = whole
                .clone()
                .low_bits(whole.width)
                .filter(|bits| bits.flip == 0 && low >= 0)?;
            most = Some(i64::from(bits.shift + bits.width) - high);
            let word = format!("((u32){} >> {})", bits.word, self.text(amount));
            Some(Field { word, ..bits })
        })?;
        // Its neighbours' bits have come in above.
        most.is_none_or(|most| i64::from(field.shift + field.width) <= most)
            .then_some(field)
    }

    /// The terms of an integer, the one that the fewest other values use first.
    fn terms(&mut self, id: Id) -> (Vec<(Id, i64)>, i64) {
        let mut sum = self.g.as_linear(id);
        if sum.terms.len() > 1 {
            if self.uses.is_empty() {
                for statement in flattened(&self.kernel.body) {
                    if let Statement::Let(id) = *statement {
                        (self.g.node(id))
                            .for_each_operand(|id| *self.uses.entry(id).or_default() += 1);
                    }
                }
            }
            sum.terms
                .sort_by_key(|term| self.uses.get(&term.0).copied());
        }
        (sum.terms, sum.constant)
    }

    /// An integer as a real, if it is a small sum of fields. What neighbours share is added first.
    pub(super) fn real_of_fields(&mut self, id: Id) -> Option<String> {
        let (terms, constant) = self.terms(id);
        let most = MANTISSA - (terms.len() as u32).next_power_of_two().ilog2();
        let (mut parts, mut rest, mut reach) = (Vec::new(), constant, constant.checked_abs()?);
        for (term, k) in terms {
            let field = self
                .field(term)
                .filter(|_| k.unsigned_abs().is_power_of_two())?;
            let scale = k.unsigned_abs().ilog2();
            let Biased {
                moved,
                mask,
                bits,
                bias,
            } = field.biased(scale, most)?;
            (rest, reach) = (
                rest - k.signum() * bias,
                reach + bias.abs() + (1 << (field.width + scale)),
            );
            let sign = if k < 0 { "-" } else { "" };
            parts.push(format!(
                "{sign}biased<{mask:#x}, {bits:#x}>({})",
                field.moved(moved)
            ));
        }
        (self.g.precision() == DType::F32 && reach <= EXACT && !parts.is_empty()).then(|| {
            self.helpers.insert("fields");
            (parts.iter().rev()).fold(format!("{rest}.0f"), |sum, part| {
                format!("({part} + {sum})")
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_biased_float_holds_its_field_exactly() {
        let words = (1..40_u32).map(|seed| seed.wrapping_mul(0x9e37_79b9).rotate_left(seed));
        let mut checked = 0;
        for (shift, width) in
            (0..32).flat_map(|shift| (1..=16.min(32 - shift)).map(move |width| (shift, width)))
        {
            for (is_signed, scale, most) in
                [(false, 0, 23), (true, 0, 23), (false, 4, 22), (true, 1, 22)]
            {
                let flip = u32::from(is_signed) << (width - 1);
                let field = Field {
                    word: String::new(),
                    shift,
                    width,
                    flip,
                    offset: -i64::from(flip),
                };
                let Some(Biased {
                    moved,
                    mask,
                    bits,
                    bias,
                }) = field.biased(scale, most)
                else {
                    continue;
                };
                for word in words.clone() {
                    let expected =
                        i64::from(word >> shift & ((1 << width) - 1) ^ flip) + field.offset;
                    let word = if moved < 0 {
                        word << -moved
                    } else {
                        word >> moved
                    };
                    assert_eq!(
                        f64::from(f32::from_bits(word & mask ^ bits)),
                        (bias + (expected << scale)) as f64
                    );
                    checked += 1;
                }
            }
        }
        assert!(checked > 50_000);
    }
}
