//! Simplifies the test that keeps a zero cotangent silent, once no further derivative needs it.
//!
//! A multiple of `c` is zero or NaN where `c` is zero. So "unless `c` is zero and the multiple is NaN"
//! comes to "unless `c` is zero", which a sum of such multiples need not ask of each term.

use super::build::{load_at, mentioned, mentions_only, new_axes, set_roots};
use crate::ir::{Comparison, Graph, Id, Node, Program, RealOp, Source, TensorId, Unary, Var, work};

/// How deep in a value its cotangent is looked for.
const DEEPEST: u32 = 12;

pub(super) fn simplify_silent_zeros(program: &mut Program) {
    for tensor in work::while_allowed(program.live_tensors()) {
        simplify(&mut program.graph, tensor);
    }
}

fn simplify(graph: &mut Graph, tensor: TensorId) -> Option<()> {
    let Source::Scatter {
        over,
        guard,
        index,
        value,
    } = graph.tensor(tensor).source.clone()
    else {
        return None;
    };
    let mut conditions = graph.conjuncts(guard);
    let found = |(at, &id): (usize, &Id)| Some((at, silencing(graph, id, value)?));
    let (at, is_zero) = conditions.iter().enumerate().find_map(found)?;
    let is_shared = graph.points(graph.free_vars(is_zero)) < graph.points(&over);
    // In a branch, a reduction would no longer be outlined and shared.
    let mut nodes = graph.reachable(&[value]).into_iter();
    (is_shared && nodes.all(|id| graph.as_fold(id).is_none())).then_some(())?;

    conditions.remove(at);
    let (rest, sounds) = (graph.all(conditions), graph.not(is_zero));
    let targets = Vec::from_iter(index.iter().filter_map(|&at| match *graph.node(at) {
        Node::Var(var) => Some(var),
        _ => None,
    }));
    let distinct = mentioned(graph, &over, &index);
    let is_a_sum = targets.len() == index.len()
        && distinct.len() == index.len()
        && graph.points(&distinct) < graph.points(&over);
    if is_a_sum && mentions_only(graph, sounds, &targets) {
        set_roots(graph, tensor, &[&[rest, value], &index[..]].concat());
        guard_the_sums(graph, tensor, &targets, sounds);
    } else {
        let guard = graph.and(rest, sounds);
        set_roots(graph, tensor, &[&[guard, value], &index[..]].concat());
    }
    Some(())
}

/// Applies a `condition` on the `targets` after the scatter, whose sums then need not wait for it.
fn guard_the_sums(graph: &mut Graph, tensor: TensorId, targets: &[Var], condition: Id) {
    let like = graph.tensor(tensor).clone();
    let sums = graph.new_tensor(&*like.name, like.dtype, like.shape, like.source);
    graph.copy_lengths(tensor, sums);
    let axes = new_axes(graph, tensor);
    let index = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
    let sum = load_at(graph, sums, targets);
    let value = graph.guarded(condition, sum);
    let value = graph.substitute(value, &Vec::from_iter(targets.iter().copied().zip(index)));
    graph.redefine(tensor, Source::Map { axes, value });
}

/// `c == 0`, if the condition says `!(c == 0 && value.is_nan())` of a multiple of `c`.
fn silencing(graph: &Graph, condition: Id, value: Id) -> Option<Id> {
    let Node::Not(spoilt) = *graph.node(condition) else {
        return None;
    };
    let [a, b] = graph.conjuncts(spoilt)[..] else {
        return None;
    };
    let is_ordered = Node::Compare(Comparison::Equal, value, value);
    let is_nan = |id: Id| matches!(*graph.node(id), Node::Not(x) if *graph.node(x) == is_ordered);
    let (test, _) = [(a, b), (b, a)].into_iter().find(|pair| is_nan(pair.1))?;
    let Node::Compare(Comparison::Equal, cotangent, zero) = *graph.node(test) else {
        return None;
    };
    (graph.is_zero(zero) && is_multiple(graph, value, cotangent, DEEPEST)).then_some(test)
}

fn is_multiple(graph: &Graph, id: Id, of: Id, depth: u32) -> bool {
    let is = |part: Id| depth > 0 && is_multiple(graph, part, of, depth - 1);
    match *graph.node(id) {
        _ if id == of || graph.is_zero(id) => true,
        Node::RealOp(RealOp::Mul, a, b) => is(a) || is(b),
        Node::RealOp(RealOp::Div, a, _) | Node::Unary(Unary::Neg, a) => is(a),
        Node::RealOp(RealOp::Add, a, b) | Node::Select(_, a, b) => is(a) && is(b),
        _ => false,
    }
}
