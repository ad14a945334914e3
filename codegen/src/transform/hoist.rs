//! Gives reductions maps of their own.

use rustc_hash::FxHashMap;

use super::build::{VarLengths, load_at, mentioned, set_lengths, set_roots, store};
use super::scope::{Scope, is_ragged, ragged_count, scopes};
use crate::ir::{Fold, Graph, Id, Node, Program, Source, Var, work};

/// Executors unroll a reduction of this many terms, and then share what its terms have in common.
const UNROLLED_TERMS: i64 = 64;
/// A shorter sum is not worth a launch of its own.
const LONG_SUM: i64 = 256;

/// Hoists each reduction that would be computed again for variables that it does not mention.
pub(super) fn hoist_repeated(program: &mut Program) {
    move_reductions(program, false, |graph, site| {
        is_repeated(graph, site) || weighs_a_source(graph, site)
    });
}

/// Likewise the long ones that inverting has made, as for one entry of a table or one end of a clamp.
pub(super) fn hoist_long_sums(program: &mut Program) {
    move_reductions(program, false, |graph, site| {
        is_long(graph, site.fold, LONG_SUM) && is_repeated(graph, site)
    });
}

/// Whether a scatter by data has a long reduction for each source, which one thread would take in turn.
fn weighs_a_source(graph: &Graph, site: &Site) -> bool {
    let chooses = |&var: &Var| {
        (site.index.iter()).any(|&at| graph.mentions(at, var) && !graph.is_known_at_launch(at))
    };
    let vars = graph.free_vars(site.id);
    !vars.is_empty() && vars.iter().all(chooses) && is_long(graph, site.fold, UNROLLED_TERMS)
}

fn is_long(graph: &Graph, fold: &Fold, fewest: i64) -> bool {
    let is_fixed = |&(_, count): &(Var, Id)| graph.as_int(count).is_some();
    fold.over.iter().all(is_fixed) && graph.points(&fold.vars()) >= fewest
}

pub(super) fn is_repeated(graph: &Graph, site: &Site) -> bool {
    let unmentioned = |&var: &Var| !graph.mentions(site.id, var);
    let outer: Vec<Var> = site.outer.iter().copied().filter(unmentioned).collect();
    let loops = site.scope.loops.iter().map(|&(var, _)| var);
    let loops: Vec<Var> = loops.filter(unmentioned).collect();
    let both_unrolled =
        graph.points(&loops) <= UNROLLED_TERMS && graph.points(&site.fold.vars()) <= UNROLLED_TERMS;
    graph.points(&outer) > 1 || (graph.points(&loops) > 1 && !both_unrolled)
}

/// Parts each plain reduction from the pointwise work around it. Equal reductions can then be
/// shared, and that work can move to its consumers; inlining rejoins what gains nothing.
pub(super) fn outline(program: &mut Program) {
    move_reductions(program, false, |graph, site| {
        let is_constant =
            |&(_, count): &(Var, Id)| graph.as_int(count).is_some() || graph.is_length(count);
        !site.is_root
            && site.scope.unconditional
            && site.scope.loops.is_empty()
            && site.fold.over.iter().all(is_constant)
    });
}

/// Where a reduction stands.
pub(super) struct Site<'a> {
    pub id: Id,
    fold: &'a Fold,
    pub is_root: bool,
    /// The variables of the tensor or check.
    outer: &'a [Var],
    /// That of a scatter.
    index: &'a [Id],
    scope: &'a Scope,
}

/// With `keeps_lengths` the new maps get their lengths at once, as differentiating them needs.
pub(super) fn move_reductions(
    program: &mut Program,
    keeps_lengths: bool,
    mut should_move: impl FnMut(&mut Graph, &Site) -> bool,
) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    for tensor in work::while_allowed(tensors) {
        let source = &graph.tensor(tensor).source;
        let roots = source.roots();
        let (outer, guard, index) = match source {
            Source::Map { axes, .. } => (axes.concat(), None, 0..0),
            Source::Scatter { over, guard, .. } => (over.clone(), Some(*guard), 2..roots.len()),
            Source::Input(_)
            | Source::Table(_)
            | Source::SortOrder { .. }
            | Source::LastPlaces { .. } => continue,
        };
        let lengths = keeps_lengths.then(|| VarLengths::of(graph, tensor));
        let roots = move_within(
            graph,
            &roots,
            &outer,
            (guard, &roots[index]),
            lengths.as_ref(),
            &mut should_move,
        );
        set_roots(graph, tensor, &roots);
    }
    for check in work::while_allowed(&mut program.checks) {
        let outer = graph.free_vars(check.bad).to_vec();
        let (bad, when) = (check.bad, graph.is_raised(check.bad));
        check.bad = move_within(
            graph,
            &[bad],
            &outer,
            (Some(when), &[]),
            None,
            &mut should_move,
        )[0];
    }
}

fn move_within(
    graph: &mut Graph,
    roots: &[Id],
    outer: &[Var],
    (guard, index): (Option<Id>, &[Id]),
    lengths: Option<&VarLengths>,
    should_move: &mut impl FnMut(&mut Graph, &Site) -> bool,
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
            let axes = lengths.map_or(Some(Vec::new()), |known| known.axes(graph, &vars));
            let site = Site {
                id,
                fold: &fold,
                is_root: roots == [id],
                outer,
                index,
                scope,
            };
            if is_indexed
                && is_dense
                && let Some(axes) = axes
                && should_move(graph, &site)
            {
                let map = store(graph, fold.name(), &vars, new);
                set_lengths(graph, map, &axes);
                new = load_at(graph, map, &vars);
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
