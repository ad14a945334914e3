//! Integers that order as keys do.

use crate::DType;
use crate::ir::{Graph, Id, IntOp, Node, Type, Unary};

/// −0 equals 0, and NaN is the greatest. The range is as narrow as the key's type allows, which
/// spares a radix sort passes.
pub fn ordered(graph: &mut Graph, key: Id, is_descending: bool) -> Id {
    let rising = match graph.ty(key) {
        Type::Real => of_real(graph, key),
        _ => key,
    };
    match is_descending {
        true => graph.linear(&[(rising, -1)], -1),
        false => rising,
    }
}

/// An encoding is a sign and a magnitude, and magnitudes order as integers do.
fn of_real(graph: &mut Graph, key: Id) -> Id {
    let precision = graph.precision();
    let unused = fraction_bits(precision) - fraction_bits(holding(graph, key));
    let infinity = graph.real(f64::INFINITY);
    let infinity = graph.to_bits(infinity);
    let bits = graph.to_bits(key);
    let (is_negative, mask) = (graph.below(bits, 0), graph.range(bits).high);
    let [magnitude, infinity] = [bits, infinity].map(|id| {
        let magnitude = graph.with_constant(IntOp::BitAnd, id, mask);
        graph.with_constant(IntOp::Shr, magnitude, unused)
    });
    let magnitude = graph.int_op(IntOp::Min, magnitude, infinity);
    let (opposite, nan) = (graph.scale(magnitude, -1), graph.offset(infinity, 1));
    let (signed, is_nan) = (
        graph.select(is_negative, opposite, magnitude),
        graph.is_nan(key),
    );
    graph.select(is_nan, nan, signed)
}

/// A type that holds every value of the key.
fn holding(graph: &Graph, key: Id) -> DType {
    match *graph.node(key) {
        Node::Load(tensor, _) => graph.tensor(tensor).dtype,
        Node::Round(dtype, _) | Node::FromBits(dtype, _) => dtype,
        Node::Unary(Unary::Neg | Unary::Abs | Unary::Detach, x) => holding(graph, x),
        _ => graph.precision(),
    }
}

/// How many bits follow the leading one. The least `bf16`s have none in `f32`, but no more digits.
fn fraction_bits(dtype: DType) -> i64 {
    match dtype {
        DType::F64 => 52,
        DType::F32 => 23,
        DType::F16 => 10,
        _ => 7,
    }
}
