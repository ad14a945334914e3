//! Adds the adjoints that reach a node by several paths, each under its own condition.
//!
//! The condition of an arm of an `else if` chain lists all the tests before it. A long list is
//! *sealed* into one opaque test, which later arms share, so that the chain stays linear in size.

use super::rules::Adjoint;
use crate::ir::{Graph, Id, Node, work};
use crate::transform::build::plus;

/// The most conditions that stay apart, where inversion and the simplifier can see each.
const MOST_APART: usize = 24;

/// The sum of one or more adjoints. The conditions of `outer` are never sealed.
pub(super) fn total(graph: &mut Graph, adjoints: &[Adjoint], outer: Id) -> Adjoint {
    let mut total = adjoints[0];
    for &next in work::while_allowed(&adjoints[1..]) {
        total = sum(graph, total, next);
    }
    let outer = graph.conjuncts(outer);
    let (mut kept, inner): (Vec<Id>, Vec<Id>) =
        (graph.conjuncts(total.when).into_iter()).partition(|part| outer.contains(part));
    if inner.len() > MOST_APART {
        let inner = graph.all(inner);
        kept.push(seal(graph, inner));
        total.when = graph.all(kept);
    }
    total
}

fn seal(graph: &mut Graph, condition: Id) -> Id {
    let one = graph.int(1);
    let flag = graph.guarded(condition, one);
    graph.equals(flag, 1)
}

/// The conjuncts of `condition`, with each seal opened that `other` lacks.
fn opened(graph: &Graph, condition: Id, other: Id) -> Vec<Id> {
    let other = graph.conjuncts(other);
    let open = |part: Id| {
        if let Node::Equals(flag, 1) = *graph.node(part)
            && let Node::Select(sealed, one, zero) = *graph.node(flag)
            && (graph.as_int(one), graph.as_int(zero)) == (Some(1), Some(0))
            && !other.contains(&part)
        {
            return graph.conjuncts(sealed);
        }
        vec![part]
    };
    let parts = graph.conjuncts(condition);
    parts.into_iter().flat_map(open).collect()
}

fn sum(graph: &mut Graph, a: Adjoint, b: Adjoint) -> Adjoint {
    let mut right = opened(graph, b.when, a.when);
    let (shared, left): (Vec<Id>, Vec<Id>) =
        (opened(graph, a.when, b.when).into_iter()).partition(|part| right.contains(part));
    right.retain(|condition| !shared.contains(condition));
    let [shared, left, right] = [shared, left, right].map(|parts| graph.all(parts));
    // The two sides of one branch make a whole.
    if graph.not(left) == right {
        return Adjoint {
            when: shared,
            value: graph.select(left, a.value, b.value),
        };
    }
    let mut either = graph.or(left, right);
    if let Node::Not(neither) = *graph.node(either)
        && graph.conjuncts(neither).len() > MOST_APART
    {
        let neither = seal(graph, neither);
        either = graph.not(neither);
    }
    let (first, second) = (graph.guarded(left, a.value), graph.guarded(right, b.value));
    Adjoint {
        when: graph.and(shared, either),
        value: plus(graph, first, second),
    }
}
