//! Reading a packed factor as `scale × (code + zero) + offset`, where the codes of one vector are the
//! same bits of neighbouring bytes, and all else is constant along it.

use opforge_codegen::DType;
use opforge_codegen::ir::{Field, Graph, Id, Node, RealOp, TensorId, Unary, Var};

use crate::cpu::flatten::{self, Strides};

/// The terms after which a format may repeat.
const PERIODS: [i64; 4] = [32, 64, 128, 256];
/// The codes of a piece, and the fewest neighbouring terms that must share their scale.
pub const LANES: usize = 16;
const SHORTEST_RUN: i64 = 8;
/// The most codes that a table can give meanings to.
pub const CODES: usize = 256;

/// `(byte >> shift & mask ^ flip) << weight`, of each byte from `first` on in a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bits {
    pub source: usize,
    pub shift: u32,
    pub mask: u32,
    pub flip: u32,
    pub weight: u32,
    pub first: usize,
}

impl Bits {
    /// The float whose mantissa has these bits where each counts its weight.
    pub fn bias(self) -> f32 {
        (1_u64 << (f32::MANTISSA_DIGITS - 1 - self.shift + self.weight)) as f32
    }
}

/// One vector of each block.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    /// Its scale, its zero less the first bits' bias, and its offset, by their places among the
    /// format's numbers.
    pub numbers: [usize; 3],
    /// One or two, which add up to the codes.
    pub bits: Vec<Bits>,
}

/// Where the blocks of a row lie.
#[derive(Clone, Copy, PartialEq)]
pub struct Source {
    pub tensor: TensorId,
    /// In bytes; negative if the row lies outside the tensor.
    pub start: Id,
    pub stride: usize,
}

pub struct Format {
    /// Numbers the blocks of a row.
    pub block: Var,
    pub pieces: Vec<Piece>,
    /// Which term of its block each lane of each piece is.
    pub terms: Vec<i64>,
    /// Reals of the row and the block.
    pub numbers: Vec<Id>,
    pub sources: Vec<Source>,
    /// If a code does not stand for itself: a variable for it, and its meaning.
    pub table: Option<(Var, Id)>,
}

impl Format {
    /// The one with the fewest numbers for each term.
    pub fn of(graph: &mut Graph, strides: &Strides, factor: Id, summed: &[Var]) -> Option<Format> {
        let terms = graph.points(summed);
        let periods = PERIODS.into_iter().filter(|period| terms % period == 0);
        let formats = periods
            .filter_map(|period| Format::with_period(graph, strides, factor, summed, period));
        Vec::from_iter(formats).into_iter().min_by_key(|format| {
            let varying = format
                .numbers
                .iter()
                .filter(|&&id| graph.as_real(id).is_none());
            varying.count() * CODES / format.terms.len()
        })
    }

    fn with_period(
        graph: &mut Graph,
        strides: &Strides,
        factor: Id,
        summed: &[Var],
        period: i64,
    ) -> Option<Format> {
        let least = SHORTEST_RUN;
        let [block, run, lane] =
            [graph.points(summed) / period, period / least, least].map(|n| graph.new_var(n));
        let position = graph.flatten_vars(&[block, run, lane]);
        let sizes = Vec::from_iter(summed.iter().map(|&var| graph.extent(var)));
        let pairs = Vec::from_iter(
            summed
                .iter()
                .copied()
                .zip(graph.unflatten(position, &sizes)),
        );
        let factor = graph.substitute(factor, &pairs);
        let form = Affine::of(graph, factor, lane)?;
        let mut format = Format {
            block,
            pieces: Vec::new(),
            terms: Vec::new(),
            numbers: Vec::new(),
            sources: Vec::new(),
            table: form.table,
        };
        let mut elements = Vec::new();
        for term in 0..period {
            let point = vec![
                (run, graph.int(term / least)),
                (lane, graph.int(term % least)),
            ];
            let parts =
                graph.substitute_all(&[form.scale, form.zero, form.offset, form.code], point);
            elements.push((format.element(graph, strides, &parts)?, term));
        }
        elements.sort_by_cached_key(|(piece, _)| {
            let firsts = Vec::from_iter(piece.bits.iter().map(|bits| bits.first));
            (piece.moved(|_| 0), firsts)
        });
        for vector in elements.chunks(LANES) {
            let is_next = |(lane, each): (usize, &(Piece, i64))| {
                each.0 == vector[0].0.moved(|first| first + lane)
            };
            vector.iter().enumerate().all(is_next).then_some(())?;
        }
        format.terms = elements.iter().map(|each| each.1).collect();
        format.pieces = elements
            .into_iter()
            .step_by(LANES)
            .map(|each| each.0)
            .collect();
        Some(format)
    }

    /// One term, given its scale, zero, offset and code.
    fn element(&mut self, graph: &mut Graph, strides: &Strides, parts: &[Id]) -> Option<Piece> {
        let (code, mut bits) = (graph.as_linear(parts[3]), Vec::new());
        let mut constant = code.constant;
        for (term, k) in code.terms {
            let field = Field::of(graph, term, &mut |leaf| match graph.node(leaf) {
                Node::Load(tensor, _) => {
                    let dtype = graph.tensor(*tensor).dtype;
                    Field::of_element(leaf, 0, if dtype.is_float() { DType::U8 } else { dtype })
                }
                _ => None,
            })?;
            (field.shift % 8 + field.width <= 8 && (1..=256).contains(&k) && k.count_ones() == 1)
                .then_some(())?;
            let (source, first) = self.place(graph, strides, field.word)?;
            constant += k * field.offset;
            bits.push(Bits {
                source,
                shift: field.shift % 8,
                mask: (1 << field.width) - 1,
                flip: field.flip,
                weight: k.ilog2(),
                first: first + field.shift as usize / 8,
            });
        }
        bits.sort_unstable_by_key(|bits| bits.weight);
        let (low, high) = (*bits.first()?, bits[bits.len() - 1]);
        let is_whole = match self.table {
            Some(_) => {
                constant == 0
                    && high.weight < 8
                    && (bits.len() == 1 || low.mask >> high.weight == 0)
            }
            None => true,
        } && bits.len() <= 2
            && low.weight == 0;
        let zero = graph.offset(parts[1], constant - low.bias() as i64);
        let numbers =
            [parts[0], graph.to_real(zero), parts[2]].map(|id| place_in(&mut self.numbers, id));
        is_whole.then_some(Piece { numbers, bits })
    }

    /// The source of a read, and its first byte in a block.
    fn place(&mut self, graph: &mut Graph, strides: &Strides, read: Id) -> Option<(usize, usize)> {
        let Node::Load(tensor, index) = graph.node(read).clone() else {
            return None;
        };
        let (exists, size) = (
            graph.in_bounds(tensor, &index),
            graph.tensor(tensor).dtype.size() as i64,
        );
        let position = flatten::position_of(graph, strides, tensor, &index);
        let (sum, block) = (graph.as_linear(position), graph.var(self.block));
        let stride = if graph.extent(self.block) > 1 {
            sum.coefficient(block)
        } else {
            0
        };
        let rest = graph.linear(&[(position, 1), (block, -stride)], -sum.constant);
        let moves_evenly = !graph.mentions(rest, self.block) && !graph.mentions(exists, self.block);
        (moves_evenly && !graph.tensor(tensor).has_lengths()).then_some(())?;
        let (start, outside) = (
            graph.linear(&[(rest, size), (block, stride * size)], 0),
            graph.int(-1),
        );
        let source = Source {
            tensor,
            start: graph.select(exists, start, outside),
            stride: usize::try_from(stride * size).ok()?,
        };
        let first = usize::try_from(sum.constant * size).ok()?;
        Some((place_in(&mut self.sources, source), first))
    }
}

impl Piece {
    fn moved(&self, to: impl Fn(usize) -> usize) -> Piece {
        let bits = self.bits.iter().map(|&bits| Bits {
            first: to(bits.first),
            ..bits
        });
        Piece {
            numbers: self.numbers,
            bits: bits.collect(),
        }
    }
}

fn place_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter()
        .position(|known| *known == item)
        .unwrap_or_else(|| {
            list.push(item);
            list.len() - 1
        })
}

/// `scale × (meaning(code) + zero) + offset`, of which only the code varies along a vector.
struct Affine {
    scale: Id,
    code: Id,
    table: Option<(Var, Id)>,
    /// An integer.
    zero: Id,
    offset: Id,
}

impl Affine {
    fn of(graph: &mut Graph, id: Id, lane: Var) -> Option<Affine> {
        let (one, nothing, no_zero) = (graph.real(1.0), graph.real(0.0), graph.int(0));
        let plain = |code: Id, zero: Id, table| Affine {
            scale: one,
            code,
            table,
            zero,
            offset: nothing,
        };
        match graph.node(id).clone() {
            Node::ToReal(integer) => {
                let mut terms = graph.as_linear(integer).terms;
                terms.retain(|term| graph.mentions(term.0, lane));
                let code = graph.exact_linear(&terms, 0)?;
                let zero = graph.sub(integer, code);
                let is_exact = graph.range(zero).low > -1 << 22 && graph.range(zero).high < 1 << 22;
                is_exact.then(|| plain(code, zero, None))
            }
            Node::Load(tensor, _)
                if graph.tensor(tensor).dtype.size() == 1 && graph.free_vars(id).len() > 1 =>
            {
                let var = graph.new_var(CODES as i64);
                let bits = graph.var(var);
                Some(plain(
                    id,
                    no_zero,
                    Some((var, graph.decode(graph.tensor(tensor).dtype, bits))),
                ))
            }
            Node::Load(tensor, index) if let [code] = index[..] => {
                let var = graph.new_var(CODES as i64);
                let (range, place) = (graph.range(code), graph.var(var));
                (range.low >= 0 && range.high < CODES as i64)
                    .then(|| plain(code, no_zero, Some((var, graph.load(tensor, &[place])))))
            }
            Node::Unary(Unary::Neg, inner) => {
                let minus = graph.real(-1.0);
                Some(Affine::of(graph, inner, lane)?.times(graph, minus))
            }
            Node::RealOp(op, a, b) if graph.mentions(a, lane) != graph.mentions(b, lane) => {
                let is_left = graph.mentions(a, lane);
                let (inner, other) = if is_left { (a, b) } else { (b, a) };
                let mut inner = Affine::of(graph, inner, lane)?;
                match op {
                    RealOp::Mul => return Some(inner.times(graph, other)),
                    RealOp::Sub if is_left => inner.offset = graph.real_op(op, inner.offset, other),
                    RealOp::Add => inner.offset = graph.real_op(op, inner.offset, other),
                    _ => return None,
                }
                Some(inner)
            }
            _ => None,
        }
    }

    fn times(self, graph: &mut Graph, factor: Id) -> Affine {
        let scaled = |graph: &mut Graph, id: Id| match graph.is_zero(id) {
            true => id,
            false => graph.real_op(RealOp::Mul, id, factor),
        };
        Affine {
            scale: scaled(graph, self.scale),
            offset: scaled(graph, self.offset),
            ..self
        }
    }
}
