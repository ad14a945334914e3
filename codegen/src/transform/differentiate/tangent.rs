//! Forward-mode derivatives, for the slopes of a fold's step along its own state.

use rustc_hash::FxHashMap;

use super::rules::{Adjoint, shares, stops_gradient};
use crate::ir::{Fold, Graph, Id, Interval, Node, ReduceOp, Rule, Type, Var, Written, work};
use crate::transform::build::{mentions_any, plus};
use crate::transform::scan::nested;

/// How far `root` moves if each state among the `seeds` moves by its value; `None` for not at all.
pub(super) fn tangent(graph: &mut Graph, root: Id, seeds: &[(Id, Id)]) -> Option<Id> {
    let vars = Vec::from_iter(seeds.iter().map(|&(state, _)| graph.free_vars(state)[0]));
    let mut known = FxHashMap::from_iter(seeds.iter().copied());
    for id in work::while_allowed(outside_folds(graph, root, &vars)) {
        let moved = match graph.node(id).clone() {
            Node::Fold(fold, component) => of_fold(graph, &fold, component, seeds),
            node => {
                let mut operands = node.operands();
                operands.sort_unstable();
                operands.dedup();
                let mut terms = Vec::new();
                for (operand, &value) in operands
                    .into_iter()
                    .filter_map(|x| Some(x).zip(known.get(&x)))
                {
                    // The share of an adjoint is its product with a slope, and so is a tangent's.
                    let when = graph.bool(true);
                    for (_, term) in shares(graph, id, Adjoint { when, value }, |x| x == operand) {
                        terms.push(graph.guarded(term.when, term.value));
                    }
                }
                terms.into_iter().reduce(|a, b| plus(graph, a, b))
            }
        };
        known.extend(moved.map(|moved| (id, moved)));
    }
    known.get(&root).copied()
}

/// The reals through which `vars` move `root`, operands first, short of those within folds.
fn outside_folds(graph: &Graph, root: Id, vars: &[Var]) -> Vec<Id> {
    let (mut found, mut pending) = (std::collections::BTreeSet::new(), vec![root]);
    while let Some(id) = pending.pop() {
        let node = graph.node(id);
        let moves = graph.ty(id) == Type::Real && mentions_any(graph, id, vars);
        if moves && !stops_gradient(node) && found.insert(id) && graph.as_fold(id).is_none() {
            pending.extend(node.operands());
        }
    }
    found.into_iter().collect()
}

fn of_fold(graph: &mut Graph, fold: &Fold, component: usize, seeds: &[(Id, Id)]) -> Option<Id> {
    if fold.op() == Some(ReduceOp::Sum) {
        let term = tangent(graph, fold.body[0], seeds)?;
        return Some(graph.reduce(ReduceOp::Sum, &fold.over, term));
    }
    if fold.over.len() > 1 {
        let state = nested(graph, fold, 0);
        return tangent(graph, state[component], seeds);
    }
    // The fold carries the tangent of each real beside it.
    let (written, body) = as_written(graph, fold, false);
    let (mut state, mut first, mut next) =
        (written.state.to_vec(), written.first.to_vec(), body.clone());
    let reals = Vec::from_iter((0..body.len()).filter(|&at| graph.ty(body[at]) == Type::Real));
    let mut within = seeds.to_vec();
    for &at in &reals {
        state.push(graph.new_state(Type::Real, Interval::FULL));
        within.push((state[at], state[state.len() - 1]));
    }
    let zero = graph.real(0.0);
    for &at in &reals {
        first.push(tangent(graph, first[at], seeds).unwrap_or(zero));
        next.push(tangent(graph, body[at], &within).unwrap_or(zero));
    }
    let both = Fold {
        over: fold.over.clone(),
        body: next.into(),
        rule: Rule::Written(Written {
            state: state.into(),
            first: first.into(),
            combine: None,
        }),
    };
    let both = graph.renamed(&both);
    Some(graph.fold(both)[body.len() + reals.iter().position(|&at| at == component)?])
}

/// The state and the step of a fold over one range. Of equal extremes the first wins, or the last
/// if `is_reversed`.
pub(super) fn as_written(graph: &mut Graph, fold: &Fold, is_reversed: bool) -> (Written, Vec<Id>) {
    let op = match &fold.rule {
        Rule::Written(written) => return (written.clone(), fold.body.to_vec()),
        &Rule::Plain(op) => op,
        Rule::Winner(_) => unreachable!("only the place of a winner is read before the passes"),
    };
    let (so_far, term) = (graph.new_state(Type::Real, Interval::FULL), fold.body[0]);
    let next = if op == ReduceOp::Sum {
        plus(graph, so_far, term)
    } else if is_reversed {
        let wins = graph.wins_from_before(op, term, so_far);
        graph.select(wins, term, so_far)
    } else {
        // The first term wins even if it equals the identity.
        let step = graph.var(fold.over[0].0);
        let holds = [
            graph.wins_from_before(op, so_far, term),
            graph.at_least(step, 1),
        ];
        let holds = graph.all(holds);
        graph.select(holds, so_far, term)
    };
    let written = Written {
        state: Box::new([so_far]),
        first: graph.first_state(fold).into(),
        combine: None,
    };
    (written, vec![next])
}
