//! Rough measures of expressions, for deciding what to fuse.

use super::product::factors;
use crate::ir::{Graph, Id, IntOp, Node, RealOp, ReduceOp, Unary, Var};

/// A sum of products is worth tiling as a matrix product from this many terms, and this many uses
/// of each element.
pub(super) const CONTRACTION_SIZE: i64 = 8;
/// With this many terms, two uses of one factor are enough: a few rows against large weights.
const LONG_SUM: i64 = 256;

/// About how many instructions one evaluation of the nodes takes, loops aside.
pub fn instructions(graph: &Graph, nodes: &[Id]) -> f64 {
    let weight = |&id: &Id| match graph.node(id) {
        Node::Int(_) | Node::Real(_) | Node::Bool(_) | Node::Var(_) => 0.0,
        Node::IntArg(_) | Node::RealArg(_) | Node::Not(_) | Node::Unary(Unary::Neg, _) => 0.0,
        Node::Load(..) | Node::IntOp(IntOp::Div | IntOp::Mod, ..) => 3.0,
        Node::Unary(Unary::Abs | Unary::Floor | Unary::Ceil | Unary::RoundTiesEven, _) => 1.0,
        Node::Unary(Unary::Sin | Unary::Cos | Unary::Tan, _)
        | Node::RealOp(RealOp::Pow | RealOp::Rem | RealOp::Atan2, ..) => 40.0,
        Node::Unary(..) | Node::RealOp(RealOp::Div | RealOp::Hypot, ..) => 10.0,
        _ => 1.0,
    };
    nodes.iter().map(weight).sum()
}

/// The two reads, if `id` is a long sum of their products in which each is used many times over.
/// `outer` are the variables of the map.
pub(super) fn contraction_operands(graph: &mut Graph, id: Id, outer: &[Var]) -> Option<[Id; 2]> {
    let reduce = graph.as_reduce(id)?;
    if reduce.op != ReduceOp::Sum || graph.points(&reduce.vars()) < CONTRACTION_SIZE {
        return None;
    }
    let (_, term) = graph.as_guarded(reduce.body);
    let [a, b] = factors(graph, term)[..] else {
        return None;
    };
    let [a, b] = [a, b].map(|factor| graph.as_guarded(factor.id).1);
    let uses = [a, b].map(|read| {
        let mut unmentioned = outer.to_vec();
        unmentioned.retain(|&var| !graph.mentions(read, var));
        let is_read = matches!(graph.node(read), Node::Load(..));
        graph.points(&unmentioned) * i64::from(is_read)
    });
    let is_long = graph.points(&reduce.vars()) >= LONG_SUM;
    let fewest = if is_long { 2 } else { CONTRACTION_SIZE };
    (uses[0].min(uses[1]) >= fewest && uses[0].max(uses[1]) >= CONTRACTION_SIZE).then_some([a, b])
}
