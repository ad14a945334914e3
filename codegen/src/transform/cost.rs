//! Rough measures of expressions, for deciding what to fuse.

use super::product::factors;
use crate::ir::{Graph, Id, IntOp, Node, RealOp, ReduceOp, Unary, Var};

/// A sum of products is worth tiling as a matrix product from this many terms, and this many uses
/// of each element.
pub(super) const CONTRACTION_SIZE: i64 = 8;

/// About how many instructions one evaluation of the nodes takes, loops aside.
pub(super) fn instructions(graph: &Graph, nodes: &[Id]) -> f64 {
    let weight = |&id: &Id| match graph.node(id) {
        Node::Int(_) | Node::Real(_) | Node::Bool(_) | Node::Var(_) => 0.0,
        Node::IntArg(_) | Node::RealArg(_) | Node::Not(_) | Node::Unary(Unary::Neg, _) => 0.0,
        Node::Load(..) | Node::IntOp(IntOp::Div | IntOp::Mod, ..) => 3.0,
        Node::Unary(Unary::Abs | Unary::Floor | Unary::Ceil | Unary::RoundTiesEven, _) => 1.0,
        Node::Unary(Unary::Sin | Unary::Cos, _) | Node::RealOp(RealOp::Pow, ..) => 40.0,
        Node::Unary(..) | Node::RealOp(RealOp::Div, ..) => 10.0,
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
    let is_reused = |read: Id| {
        let mut unmentioned = outer.to_vec();
        unmentioned.retain(|&var| !graph.mentions(read, var));
        matches!(graph.node(read), Node::Load(..)) && graph.points(&unmentioned) >= CONTRACTION_SIZE
    };
    (is_reused(a) && is_reused(b)).then_some([a, b])
}
