//! What surrounds each part of an expression: the loops that repeat it and the branches it is in.

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Node, Var, work};

/// A variable whose count comes from data has an extent that is only a safety limit. Above this
/// extent, no tensor may have an axis over it.
const LONGEST_DENSE_RANGE: i64 = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Scope {
    /// The variables of the reductions around any use, outermost first, with their counts.
    pub loops: Vec<(Var, Id)>,
    /// Whether some use is in no branch of a `Select`.
    pub unconditional: bool,
}

/// The scope of every node under `roots`.
pub(super) fn scopes(graph: &Graph, roots: &[Id]) -> FxHashMap<Id, Scope> {
    let mut scopes: FxHashMap<Id, Scope> = FxHashMap::default();
    for &root in roots {
        scopes.entry(root).or_default().unconditional = true;
    }
    for id in graph.reachable(roots).into_iter().rev() {
        let outer = scopes[&id].clone();
        work::spend(2 + outer.loops.len().pow(2) / 16);
        let mut enter = |operand: Id, loops: &[(Var, Id)], always: bool| {
            let scope = scopes.entry(operand).or_default();
            scope.unconditional |= always && outer.unconditional;
            for entry in outer.loops.iter().chain(loops) {
                if scope.loops.iter().all(|(var, _)| *var != entry.0) {
                    scope.loops.push(*entry);
                }
            }
        };
        match graph.node(id) {
            Node::Fold(fold, _) => {
                fold.header().for_each(|id| enter(id, &[], true));
                (fold.body.iter()).for_each(|&id| enter(id, &fold.over, true));
            }
            &Node::Select(condition, then, otherwise) => {
                enter(condition, &[], true);
                enter(then, &[], false);
                enter(otherwise, &[], false);
            }
            node => node.for_each_operand(|operand| enter(operand, &[], true)),
        }
    }
    scopes
}

/// Whether a variable with this count runs over a range from data, far shorter than its extent.
pub(super) fn is_ragged(graph: &Graph, var: Var, count: Id) -> bool {
    graph.extent(var) > LONGEST_DENSE_RANGE && !graph.is_known_at_launch(count)
}

/// `count`, if the condition says `var < count`.
pub(super) fn as_count(graph: &mut Graph, condition: Id, var: Var) -> Option<Id> {
    let (bounded, allowed) = graph.as_bound(condition)?;
    let term = graph.var(var);
    let mut sum = graph.as_linear(bounded);
    let coefficient = sum.coefficient(term);
    sum.terms.retain(|&(other, _)| other != term);
    if sum.terms.iter().any(|&(id, _)| graph.mentions(id, var)) {
        return None;
    }
    let rest = graph.linear(&sum.terms, sum.constant);
    let count = match (coefficient, allowed.low, allowed.high) {
        // var + rest <= high
        (1, i64::MIN, high) => graph.linear(&[(rest, -1)], high.checked_add(1)?),
        // rest - var >= low
        (-1, low, i64::MAX) => graph.offset(rest, 1_i64.checked_sub(low)?),
        _ => return None,
    };
    // A full range means that the count may have wrapped.
    (graph.range(count).low > i64::MIN).then_some(count)
}

/// The count of `var` that `guard` gives, if that makes it ragged.
pub(super) fn ragged_count(graph: &mut Graph, guard: Id, var: Var) -> Option<Id> {
    graph.conjuncts(guard).into_iter().find_map(|condition| {
        as_count(graph, condition, var).filter(|&count| is_ragged(graph, var, count))
    })
}
