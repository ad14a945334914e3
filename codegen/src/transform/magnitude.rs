//! How large and how small a real can be, where narrow inputs show it.

use crate::DType;
use crate::ir::{Graph, Id, Node, RealOp, ReduceOp, Source, Type, Unary};

/// Larger expressions count as unbounded, which keeps the cost of asking constant.
const MOST_NODES: u32 = 64;
/// The bits that a sum of the values may add.
const HEADROOM: i32 = 40;

/// Each finite value is a multiple of `2^grain`, and at most `2^top` in magnitude.
#[derive(Clone, Copy)]
struct Span {
    grain: i32,
    top: i32,
}

impl Span {
    fn of(dtype: DType) -> Span {
        let (grain, top) = match dtype {
            DType::F16 => (-24, 16),
            DType::BF16 => (-133, 128),
            DType::F32 => (-149, 128),
            _ => (-1074, 1024),
        };
        Span { grain, top }
    }

    fn union(self, other: Span) -> Span {
        Span {
            grain: self.grain.min(other.grain),
            top: self.top.max(other.top),
        }
    }

    fn grown(self, bits: i32) -> Span {
        let top = self.top + bits;
        Span { top, ..self }
    }
}

/// Whether no step of `id`, and no sum of its values, can overflow or underflow.
pub(super) fn is_far_from_the_ends(graph: &Graph, id: Id) -> bool {
    graph.ty(id) == Type::Real && span(graph, id, &mut MOST_NODES.clone()).is_some()
}

fn span(graph: &Graph, id: Id, room: &mut u32) -> Option<Span> {
    *room = room.checked_sub(1)?;
    let digits = match graph.precision() {
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => f64::MANTISSA_DIGITS,
    } as i32;
    let mut of = |id: Id| span(graph, id, room);
    let found = match *graph.node(id) {
        Node::Real(bits) => {
            let value = Some(f64::from_bits(bits).abs()).filter(|value| value.is_finite())?;
            let exponent = if value == 0.0 {
                0
            } else {
                value.log2().floor() as i32
            };
            let fraction = (bits | 1 << 52).trailing_zeros() as i32 - 52;
            Span {
                grain: exponent + fraction,
                top: exponent + 1,
            }
        }
        Node::Load(tensor, _) => {
            let tensor = graph.tensor(tensor);
            match tensor.source {
                Source::Map { value, .. } if tensor.dtype == graph.precision() => of(value)?,
                _ => Span::of(tensor.dtype),
            }
        }
        Node::Round(dtype, _) | Node::FromBits(dtype, _) => Span::of(dtype),
        Node::ToReal(x) => {
            let range = graph.range(x);
            let largest = range.low.unsigned_abs().max(range.high.unsigned_abs());
            let top = (u64::BITS - largest.leading_zeros()) as i32;
            Span { grain: 0, top }
        }
        Node::Unary(Unary::Neg | Unary::Abs, x) => of(x)?,
        Node::Select(_, a, b) | Node::RealOp(RealOp::Min | RealOp::Max, a, b) => {
            of(a)?.union(of(b)?)
        }
        Node::RealOp(RealOp::Add | RealOp::Sub, a, b) => of(a)?.union(of(b)?).grown(1),
        Node::RealOp(RealOp::Mul, a, b) => {
            let (a, b) = (of(a)?, of(b)?);
            Span {
                grain: a.grain + b.grain,
                top: a.top + b.top,
            }
        }
        Node::RealOp(RealOp::Div, a, b) => {
            let (a, b) = (of(a)?, of(b)?);
            Span {
                grain: a.grain - b.top - digits,
                top: a.top - b.grain,
            }
        }
        Node::Fold(ref sum, _) if sum.op() == Some(ReduceOp::Sum) => {
            let terms = graph.points(&sum.vars()).max(1);
            of(sum.body[0])?.grown(terms.ilog2() as i32 + 1)
        }
        Node::Fold(ref extremum, _) if extremum.op().is_some() => of(extremum.body[0])?,
        _ => return None,
    };
    let all = Span::of(graph.precision());
    (found.grain >= all.grain + digits && found.top + HEADROOM <= all.top).then_some(found)
}
