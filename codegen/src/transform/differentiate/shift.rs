//! Finds maxima that are subtracted only for range and cancel out, as in `exp(x - m) / Σ exp(x - m)`.
//!
//! The gradient that reaches one is a sum of rounding errors, and would cost a search for its place.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, Node, Program, RealOp, ReduceOp, TensorId, Type, Unary, work};
use crate::transform::build::set_roots;

/// How an expression depends on a value `m`.
#[derive(Clone, Copy, PartialEq)]
enum Dependence {
    None,
    /// `c + k·m`
    Shifted(i64),
    /// `c · exp(k·m)`
    Scaled(i64),
    Other,
}

/// Marks them as having no gradient, so that it is still known once their expressions are cut apart.
pub(in crate::transform) fn detach_cancelling_extrema(program: &mut Program) {
    let cancelling = cancelling_extrema(&program.graph, &program.live_tensors());
    if cancelling.is_empty() {
        return;
    }
    for tensor in work::while_allowed(program.live_tensors()) {
        let graph = &mut program.graph;
        let (roots, mut done) = (graph.tensor(tensor).source.roots(), FxHashMap::default());
        for id in graph.reachable(&roots) {
            let new = graph.rebuild(id, |_, operand| done[&operand]);
            let is_real = cancelling.contains(&id) && graph.ty(id) == Type::Real;
            done.insert(
                id,
                if is_real {
                    graph.unary(Unary::Detach, new)
                } else {
                    new
                },
            );
        }
        let roots: Vec<Id> = roots.iter().map(|root| done[root]).collect();
        set_roots(graph, tensor, &roots);
    }
}

/// The `max` and `min` reductions on whose value no tensor depends.
pub(super) fn cancelling_extrema(graph: &Graph, tensors: &[TensorId]) -> FxHashSet<Id> {
    let (mut cancelling, mut needed) = (FxHashSet::default(), FxHashSet::default());
    for &tensor in work::while_allowed(tensors) {
        let roots = graph.tensor(tensor).source.roots();
        let order = graph.reachable(&roots);
        for &id in work::while_allowed(&order) {
            if (graph.as_reduce(id)).is_some_and(|reduce| reduce.op != ReduceOp::Sum) {
                let found = dependences(graph, &order, id);
                match roots.iter().all(|root| found[root] == Dependence::None) {
                    true => cancelling.insert(id),
                    false => needed.insert(id),
                };
            }
        }
    }
    &cancelling - &needed
}

fn dependences(graph: &Graph, order: &[Id], m: Id) -> FxHashMap<Id, Dependence> {
    use Dependence::{None, Other, Scaled, Shifted};
    work::spend(2 * order.len());
    let mut found: FxHashMap<Id, Dependence> = FxHashMap::default();
    for &id in order {
        let node = graph.node(id);
        let operands: Vec<Dependence> = node.operands().iter().map(|id| found[id]).collect();
        let combine = |kind: fn(i64) -> Dependence, sign: i64| {
            let rate = |dependence: Dependence| match dependence {
                None => Some(0),
                Shifted(k) | Scaled(k) if kind(k) == dependence => Some(k),
                _ => Option::None,
            };
            match rate(operands[0]).zip(rate(operands[1])) {
                Some((a, b)) if a + sign * b == 0 => None,
                Some((a, b)) if a.abs().max(b.abs()) < 1 << 32 => kind(a + sign * b),
                _ => Other,
            }
        };
        let dependence = match (node, &operands[..]) {
            _ if id == m => Shifted(1),
            _ if operands.iter().all(|&operand| operand == None) => None,
            (Node::Unary(Unary::Exp, _), &[Shifted(k)]) => Scaled(k),
            (Node::Unary(Unary::Ln, _), &[Scaled(k)]) => Shifted(k),
            (Node::RealOp(RealOp::Add, ..), _) => combine(Shifted, 1),
            (Node::RealOp(RealOp::Sub, ..), _) => combine(Shifted, -1),
            (Node::RealOp(RealOp::Mul, ..), _) => combine(Scaled, 1),
            (Node::RealOp(RealOp::Div, ..), _) => combine(Scaled, -1),
            (&Node::Select(_, _, zero), &[None, Scaled(k), None]) if graph.is_zero(zero) => {
                Scaled(k)
            }
            // The factor is common to all terms only if `m` is the same for all.
            (Node::Fold(sum, _), [counts @ .., Scaled(k)])
                if sum.op() == Some(ReduceOp::Sum)
                    && counts.iter().all(|&count| count == None)
                    && sum.over.iter().all(|&(var, _)| !graph.mentions(m, var)) =>
            {
                Scaled(*k)
            }
            _ => Other,
        };
        found.insert(id, dependence);
    }
    found
}
