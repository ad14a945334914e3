//! Gives reductions maps of their own.

use rustc_hash::FxHashMap;

use super::build::{mentioned, set_roots, stored_over};
use super::scope::{Scope, is_ragged, ragged_count, scopes};
use crate::ir::{Fold, Graph, Id, Node, Program, Source, Var, work};

/// Executors unroll a reduction of this many terms, and then share what its terms have in common.
const UNROLLED_TERMS: i64 = 64;

/// Hoists each reduction that would be computed again for variables that it does not mention.
pub(super) fn hoist_repeated(program: &mut Program) {
    move_reductions(program, |graph, site| {
        let unmentioned = |&var: &Var| !graph.mentions(site.id, var);
        let outer: Vec<Var> = site.outer.iter().copied().filter(unmentioned).collect();
        let loops = site.scope.loops.iter().map(|&(var, _)| var);
        let loops: Vec<Var> = loops.filter(unmentioned).collect();
        let both_unrolled = graph.points(&loops) <= UNROLLED_TERMS
            && graph.points(&site.fold.vars()) <= UNROLLED_TERMS;
        graph.points(&outer) > 1 || (graph.points(&loops) > 1 && !both_unrolled)
    });
}

/// Parts each plain reduction from the pointwise work around it. Equal reductions can then be
/// shared, and that work can move to its consumers; inlining rejoins what gains nothing.
pub(super) fn outline(program: &mut Program) {
    move_reductions(program, |graph, site| {
        let is_constant =
            |&(_, count): &(Var, Id)| graph.as_int(count).is_some() || graph.is_length(count);
        !site.is_root
            && site.scope.unconditional
            && site.scope.loops.is_empty()
            && site.fold.over.iter().all(is_constant)
    });
}

/// Where a reduction stands.
struct Site<'a> {
    id: Id,
    fold: &'a Fold,
    is_root: bool,
    /// The variables of the tensor or check.
    outer: &'a [Var],
    scope: &'a Scope,
}

fn move_reductions(program: &mut Program, should_move: impl Fn(&Graph, &Site) -> bool) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    for tensor in work::while_allowed(tensors) {
        let source = &graph.tensor(tensor).source;
        let roots = source.roots();
        let (outer, guard) = match source {
            Source::Map { axes, .. } => (axes.concat(), None),
            Source::Scatter { over, guard, .. } => (over.clone(), Some(*guard)),
            Source::Input(_) | Source::Table(_) | Source::SortOrder { .. } => continue,
        };
        let roots = move_within(graph, &roots, &outer, guard, &should_move);
        set_roots(graph, tensor, &roots);
    }
    for check in work::while_allowed(&mut program.checks) {
        let outer = graph.free_vars(check.bad).to_vec();
        check.bad = move_within(graph, &[check.bad], &outer, Some(check.bad), &should_move)[0];
    }
}

fn move_within(
    graph: &mut Graph,
    roots: &[Id],
    outer: &[Var],
    guard: Option<Id>,
    should_move: &impl Fn(&Graph, &Site) -> bool,
) -> Vec<Id> {
    let order = graph.reachable(roots);
    if !(order.iter()).any(|&id| matches!(graph.node(id), Node::Fold(..))) {
        return roots.to_vec();
    }
    let scopes = scopes(graph, roots);
    let mut ragged_outer = outer.to_vec();
    ragged_outer.retain(|&var| guard.is_some_and(|g| ragged_count(graph, g, var).is_some()));

    let mut done: FxHashMap<Id, Id> = FxHashMap::default();
    let mut renamed = FxHashMap::default();
    for id in order {
        let mut new = graph.rebuild(id, |_, operand| done[&operand]);
        if let Node::Fold(fold, component) = graph.node(new).clone()
            && matches!(graph.node(id), Node::Fold(..))
        {
            let scope = &scopes[&id];
            let mut around = outer.to_vec();
            let loops = scope.loops.iter().map(|&(var, _)| var);
            around.extend(loops.filter(|var| !outer.contains(var)));
            let vars = mentioned(graph, &around, &[id]);
            // What follows the state of a fold around it has no index to be stored by.
            let is_indexed = graph.free_vars(id).iter().all(|var| vars.contains(var));
            let is_dense = vars.iter().all(|var| {
                let is_its_range =
                    |&(bound, count): &(Var, Id)| bound == *var && is_ragged(graph, bound, count);
                !ragged_outer.contains(var) && !scope.loops.iter().any(is_its_range)
            });
            let site = Site {
                id,
                fold: &fold,
                is_root: roots == [id],
                outer,
                scope,
            };
            if is_indexed && is_dense && should_move(graph, &site) {
                new = stored_over(graph, fold.name(), &vars, new);
            } else if fold.over.iter().any(|(var, _)| around.contains(var)) {
                // Later passes rely on no variable hiding another.
                new = renamed.entry(fold).or_insert_with_key(|fold| {
                    let copy = graph.renamed(fold);
                    graph.fold(copy)
                })[component];
            }
        }
        done.insert(id, new);
    }
    roots.iter().map(|root| done[root]).collect()
}
