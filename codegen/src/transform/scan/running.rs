//! Running folds: those whose count depends on indices that their steps do not mention.

use crate::ir::{Fold, Graph, Id, IntOp, Node, ReduceOp, Rule, Type, Var};
use crate::transform::build::stored_over;
use crate::transform::scope::as_count;

/// Results that share fewer steps than this, or that are fewer, take their own.
const FEWEST_STEPS: i64 = 17;
const FEWEST_RESULTS: i64 = 8;

/// The variables around a fold on which its steps depend.
pub fn rows_of(graph: &Graph, fold: &Fold) -> Vec<Var> {
    let first = fold.written().into_iter().flat_map(|rule| &rule.first);
    let parts = fold.body.iter().chain(first);
    let mut rows = Vec::from_iter(parts.flat_map(|&id| graph.free_vars(id)).copied());
    rows.retain(|&var| graph.bound_vars(fold).all(|bound| bound != var));
    rows.sort_unstable();
    rows.dedup();
    rows
}

/// The index at which the steps read their largest tensor.
fn main_index<'g>(graph: &'g Graph, fold: &Fold) -> &'g [Id] {
    let (step, nodes) = (fold.over[0].0, graph.reachable(&fold.body));
    let reads = nodes.iter().filter_map(|&id| match graph.node(id) {
        Node::Load(tensor, index) if graph.mentions(id, step) => Some((*tensor, index)),
        _ => None,
    });
    let largest = reads.max_by_key(|&(tensor, _)| graph.tensor(tensor).elements());
    largest.map_or(&[], |(_, index)| index)
}

/// The rows and the fold's own variable, ordered as that tensor has them.
pub fn in_data_order(graph: &Graph, fold: &Fold) -> Vec<Var> {
    let (index, mut vars) = (main_index(graph, fold), rows_of(graph, fold));
    vars.push(fold.over[0].0);
    vars.sort_by_key(|&var| {
        index
            .iter()
            .rposition(|&at| graph.mentions(at, var))
            .unwrap_or(usize::MAX)
    });
    vars
}

/// `value` as a read from a new map that lies as that tensor does, even if the steps walk it backward.
pub fn stored_like_data(graph: &mut Graph, name: &str, fold: &Fold, value: Id) -> Id {
    let (vars, step) = (in_data_order(graph, fold), fold.over[0].0);
    let at = graph.var(step);
    let is_falling = main_index(graph, fold)
        .iter()
        .any(|&id| graph.as_linear(id).coefficient(at) < 0);
    let place = if is_falling {
        graph.linear(&[(at, -1)], graph.extent(step) - 1)
    } else {
        at
    };
    let value = graph.substitute(value, &[(step, place)]);
    let read = stored_over(graph, name, &vars, value);
    graph.substitute(read, &[(step, place)])
}

/// Whether the steps are no more than the data that they walk. A range from data may otherwise have
/// no better bound than the safety limit, to which no scan should go.
fn walks_its_data(graph: &Graph, fold: &Fold) -> bool {
    let step = fold.over[0].0;
    graph.reachable(&fold.body).into_iter().any(|id| {
        let Node::Load(tensor, index) = graph.node(id) else {
            return false;
        };
        let axes = index.iter().zip(&graph.tensor(*tensor).shape);
        let walked = axes.filter(|&(&at, _)| graph.mentions(at, step));
        walked.map(|axis| *axis.1).product::<i64>() >= graph.extent(step)
    })
}

pub fn is_running(graph: &Graph, fold: &Fold) -> bool {
    let [(step, count)] = fold.over[..] else {
        return false;
    };
    let extent = graph.extent(step);
    if extent < FEWEST_STEPS || !graph.is_known_at_launch(count) && !walks_its_data(graph, fold) {
        return false;
    }
    let (rows, mut picking) = (rows_of(graph, fold), graph.free_vars(count).to_vec());
    picking.retain(|var| !rows.contains(var));
    // Of the variables that an expression mentions, only a state has one value.
    let is_indexed = rows
        .iter()
        .chain(&picking)
        .all(|&var| graph.extent(var) > 1);
    is_indexed && graph.points(&picking) >= FEWEST_RESULTS
}

pub fn has_running(graph: &Graph, root: Id) -> bool {
    let runs = |id: &Id| {
        graph
            .as_fold(*id)
            .is_some_and(|fold| is_running(graph, fold))
    };
    graph.reachable(&[root]).iter().any(runs)
}

/// False for most of the folds of which no [`Running`] can be made.
pub(super) fn may_run(graph: &Graph, fold: &Fold) -> bool {
    let is_masked = matches!(graph.node(fold.body[0]), Node::Select(..));
    fold.over.iter().any(|&(var, count)| {
        graph.extent(var) >= FEWEST_STEPS && (is_masked || !graph.free_vars(count).is_empty())
    })
}

/// A running fold that gives what another fold does.
pub struct Running {
    pub fold: Fold,
    /// Whether it takes the other's terms from the last.
    pub is_reversed: bool,
    /// What must be added to a winner's place.
    shift: Option<Id>,
}

impl Running {
    pub fn of(graph: &mut Graph, fold: &Fold) -> Option<Running> {
        if fold.over.len() != 1 || !may_run(graph, fold) {
            return None;
        }
        [false, true].into_iter().find_map(|is_reversed| {
            let mut fold = fold.clone();
            if is_reversed {
                reverse(graph, &mut fold)?;
            }
            let shift = take_shift(graph, &mut fold);
            if !is_running(graph, &fold) {
                unmask(graph, &mut fold)?;
            }
            is_running(graph, &fold).then_some(Running {
                fold,
                is_reversed,
                shift,
            })
        })
    }

    /// The last state of the other fold, given a way to get that of a running one.
    pub(super) fn restated(
        self,
        graph: &mut Graph,
        last_state: impl FnOnce(&mut Graph, &Fold) -> Vec<Id>,
    ) -> Vec<Id> {
        let mut fold = self.fold;
        // The first of two zeros wins, which a winner finds in any order.
        if let Some(op @ (ReduceOp::Max | ReduceOp::Min)) = fold.op()
            && self.is_reversed
            && graph.ty(fold.body[0]) == Type::Real
        {
            let step = graph.var(fold.over[0].0);
            fold.body = Box::new([fold.body[0], graph.scale(step, -1)]);
            fold.rule = Rule::Winner(op);
        }
        let mut state = last_state(graph, &fold);
        if let Some(shift) = self.shift {
            state[1] = graph.add(state[1], shift);
        }
        state
    }
}

/// Counts from the range's end, which may be the one that stays.
fn reverse(graph: &mut Graph, fold: &mut Fold) -> Option<()> {
    let (var, count) = fold.over[0];
    fold.commutes().then_some(())?;
    let (at, count) = (
        graph.var(var),
        graph.with_constant(IntOp::Min, count, graph.extent(var)),
    );
    let mirrored = graph.linear(&[(count, 1), (at, -1)], -1);
    fold.body = graph
        .substitute_all(&fold.body, vec![(var, mirrored)])
        .into();
    Some(())
}

/// Takes out of a winner's place what is the same for all terms.
fn take_shift(graph: &mut Graph, fold: &mut Fold) -> Option<Id> {
    let Rule::Winner(_) = fold.rule else {
        return None;
    };
    let (place, step) = (graph.as_linear(fold.body[1]), fold.over[0].0);
    let (own, common): (Vec<_>, Vec<_>) =
        (place.terms.into_iter()).partition(|&(term, _)| graph.mentions(term, step));
    (!common.is_empty()).then(|| {
        fold.body[1] = graph.linear(&own, place.constant);
        graph.linear(&common, 0)
    })
}

/// Ends the range where a condition on the terms leaves only idle ones.
fn unmask(graph: &mut Graph, fold: &mut Fold) -> Option<()> {
    let (op, (step, count)) = (fold.op()?, fold.over[0]);
    let Node::Select(condition, then, otherwise) = *graph.node(fold.body[0]) else {
        return None;
    };
    let idle = graph.constant(graph.identity(op, fold.body[0]));
    let (condition, term) = match idle {
        _ if idle == otherwise => (condition, then),
        _ if idle == then => (graph.not(condition), otherwise),
        _ => return None,
    };
    let mut conditions = graph.conjuncts(condition);
    let (at, limit) = (0..conditions.len()).find_map(|at| {
        let limit = as_count(graph, conditions[at], step)?;
        (!graph.free_vars(limit).is_empty()).then_some((at, limit))
    })?;
    conditions.remove(at);
    let rest = graph.all(conditions);
    fold.body[0] = graph.select(rest, term, idle);
    fold.over[0].1 = graph.int_op(IntOp::Min, count, limit);
    Some(())
}

/// A fold over several ranges, one of which runs, as one fold within another.
pub fn nested_to_run(graph: &mut Graph, fold: &Fold) -> Option<Vec<Id>> {
    let ranges = Some(fold.over.len()).filter(|&ranges| ranges > 1 && fold.combines())?;
    let running = (0..ranges).find(|&at| {
        let over = Box::new([fold.over[at]]);
        Running::of(
            graph,
            &Fold {
                over,
                ..fold.clone()
            },
        )
        .is_some()
    })?;
    // The order of the terms decides which of equal extremes wins.
    let outer = if fold.op() == Some(ReduceOp::Sum) {
        running
    } else {
        0
    };
    Some(nested(graph, fold, outer))
}

/// The last state of a fold that combines, by way of an inner fold over all ranges but one.
pub fn nested(graph: &mut Graph, fold: &Fold, outer: usize) -> Vec<Id> {
    let mut over = fold.over.to_vec();
    let outer = Box::new([over.remove(outer)]);
    let inner = graph.renamed(&Fold {
        over: over.into(),
        ..fold.clone()
    });
    let state = graph.fold(inner);
    let body = match fold.written() {
        Some(written) => graph.combine(fold, &written.state, &state),
        None => state,
    };
    graph.fold(Fold {
        over: outer,
        body: body.into(),
        rule: fold.rule.clone(),
    })
}
