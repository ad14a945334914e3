//! Writes a problem out as reductions, with each condition and factor as far outside as it can go.

use rustc_hash::FxHashMap;

use super::problem::Problem;
use super::{limits, members};
use crate::ir::{Comparison, Graph, Id, IntOp, Node, ReduceOp, Source, Type, Var};
use crate::transform::build::mentions_any;
use crate::transform::product::{Factor, factors, multiply, take_out_of_sum};
use crate::transform::scope::as_count;

/// Up to this extent, a constant count and a guard beat a count found at run time.
pub(super) const LONGEST_GUARDED_RANGE: i64 = 64;

/// The sum of a problem that has no equations left.
pub(super) fn plain(graph: &mut Graph, mut problem: Problem) -> Id {
    limits::follow_data(graph, &mut problem);
    let has_terms = !problem.over.is_empty();
    let mut lengths = Lengths::default();
    take_lengths(graph, &mut problem, &mut lengths);
    drop_padding_guards(graph, &mut problem, has_terms);
    // That may have added the lengths of computed tensors.
    take_lengths(graph, &mut problem, &mut lengths);
    let over = problem.over.clone();
    let known = problem.take_conditions(graph, |graph, id| !mentions_any(graph, id, &over));
    if !has_terms {
        return graph.guarded(known, problem.value);
    }

    // Where a guard may leave no term at all, an infinite factor must not reach the zero.
    let is_unguarded = graph.as_bool(problem.guard) == Some(true)
        && lengths.values().all(|&length| graph.range(length).low > 0);
    let can_leave = |graph: &mut Graph, factor: Factor| {
        let parts = match factor.divides {
            true => vec![factor],
            false => factors(graph, factor.id),
        };
        !problem.is_open(graph, factor.id)
            && (is_unguarded || parts.iter().all(|part| part.is_weight(graph)))
    };
    let (inside, mut outside) = take_out_of_sum(graph, problem.value, can_leave);
    problem.value = inside;
    problem.over = problem.unknowns_in(graph, &[problem.guard, problem.value]);
    let mut idle = over;
    idle.retain(|var| !problem.over.contains(var));
    let idle: Vec<Id> = idle
        .iter()
        .map(|&var| count(graph, &lengths, var))
        .collect();
    let repeats = graph.product(&idle);

    let (counted, whole): (Vec<Var>, Vec<Var>) =
        (problem.over.iter()).partition(|&&var| bound_of(graph, &problem, var).is_some());
    let levels = std::iter::once(whole).chain(counted.into_iter().map(|var| vec![var]));
    let sum = nest(graph, problem, &levels.collect::<Vec<_>>(), &lengths, 0);
    outside.push(Factor::times(match graph.ty(sum) {
        Type::Real => graph.to_real(repeats),
        _ => repeats,
    }));
    let scaled = multiply(graph, sum, &outside);
    graph.guarded(known, scaled)
}

/// The sum of any problem, found by testing its equations at every point of the unknowns. Each
/// equation is tested in the outermost loop that can.
pub(super) fn by_search(graph: &mut Graph, mut problem: Problem) -> Id {
    while solve_last_unknown(graph, &mut problem) {}
    limits::follow_data(graph, &mut problem);
    let mut lengths = Lengths::default();
    take_lengths(graph, &mut problem, &mut lengths);
    let mut equations = std::mem::take(&mut problem.equations);
    equations.sort_by_key(|equation| problem.unknowns_in(graph, &[equation.left]).len());
    let mut order = Vec::new();
    for equation in equations {
        for var in problem.unknowns_in(graph, &[equation.left]) {
            place(graph, &problem, var, &mut order);
        }
        let holds = graph.compare(Comparison::Equal, equation.left, equation.right);
        problem.require(graph, holds);
    }
    for &var in &problem.over {
        place(graph, &problem, var, &mut order);
    }
    let levels: Vec<Vec<Var>> = order.into_iter().map(|var| vec![var]).collect();
    let room = members::room(graph, &problem);
    nest(graph, problem, &levels, &lengths, room)
}

/// The unknowns that run up to a length of the launch, and those lengths.
type Lengths = FxHashMap<Var, Id>;

/// Removes from the guard the conditions that give such counts.
fn take_lengths(graph: &mut Graph, problem: &mut Problem, lengths: &mut Lengths) {
    for condition in graph.conjuncts(problem.guard) {
        if let &[var] = graph.free_vars(condition)
            && graph.has_lengths(condition)
            && problem.over.contains(&var)
            && let Some(length) = as_count(graph, condition, var).filter(|&id| graph.is_length(id))
        {
            let (length, so_far) = (graph.clamp(length, 0, i64::MAX), count(graph, lengths, var));
            lengths.insert(var, graph.int_op(IntOp::Min, length, so_far));
            problem.take_conditions(graph, |_, id| id == condition);
        }
    }
}

fn count(graph: &mut Graph, lengths: &Lengths, var: Var) -> Id {
    let length = lengths.get(&var).copied();
    length.unwrap_or_else(|| graph.int(graph.extent(var)))
}

/// `start + step == target` needs no search along `step`, whatever earlier unknowns `start` reads.
fn solve_last_unknown(graph: &mut Graph, problem: &mut Problem) -> bool {
    for (at, equation) in problem.equations.iter().enumerate() {
        let Some(&step) = problem.unknowns_in(graph, &[equation.left]).last() else {
            continue;
        };
        let term = graph.var(step);
        let start = graph.sub(equation.left, term);
        if !graph.mentions(start, step) {
            let value = graph.sub(equation.right, start);
            let exists = graph.in_range(value, graph.extent(step));
            problem.equations.remove(at);
            problem.replace_unknown(step, &[]);
            problem.substitute(graph, &[(step, value)]);
            problem.require(graph, exists);
            return true;
        }
    }
    false
}

/// Appends an unknown to `order`, after those that its count mentions.
fn place(graph: &mut Graph, problem: &Problem, var: Var, order: &mut Vec<Var>) {
    if !order.contains(&var) {
        if let Some((_, count)) = bound_of(graph, problem, var) {
            for earlier in problem.unknowns_in(graph, &[count]) {
                place(graph, problem, earlier, order);
            }
        }
        order.push(var);
    }
}

/// A condition that ends a long loop early, and the count that it gives in terms of the unknowns
/// before this one.
pub(super) fn bound_of(graph: &mut Graph, problem: &Problem, var: Var) -> Option<(Id, Id)> {
    if graph.extent(var) <= LONGEST_GUARDED_RANGE {
        return None;
    }
    let position = problem.over.iter().position(|&other| other == var)?;
    let mut bounds = Vec::new();
    for condition in graph.conjuncts(problem.guard) {
        // A bound by a length is that of a tensor, which would be no condition if it were fixed.
        if graph.has_lengths(condition) && graph.is_known_at_launch(condition) {
            continue;
        }
        let count = as_count(graph, condition, var);
        let count = count.filter(|&count| !mentions_any(graph, count, &problem.over[position..]));
        bounds.extend(count.map(|count| (condition, count)));
    }
    bounds
        .into_iter()
        .max_by_key(|&(_, count)| graph.reads_data(count))
}

/// One reduction for each level, outermost first. A level of one unknown may list its [`members`].
fn nest(
    graph: &mut Graph,
    mut problem: Problem,
    levels: &[Vec<Var>],
    lengths: &Lengths,
    room: i64,
) -> Id {
    let mut sum = problem.value;
    for level in levels.iter().rev() {
        let mut over = Vec::new();
        for &var in level {
            let most = count(graph, lengths, var);
            let bound = bound_of(graph, &problem, var).filter(|_| level.len() == 1);
            let count = bound.map_or(most, |(condition, count)| {
                problem.take_conditions(graph, |_, id| id == condition);
                let count = graph.with_constant(IntOp::Max, count, 0);
                graph.int_op(IntOp::Min, count, most)
            });
            over.push((var, count));
        }
        let listed = match over[..] {
            [(var, count)] if graph.as_int(count).is_some() => {
                members::list(graph, &mut problem, var, room)
            }
            _ => None,
        };
        let guard = problem.take_conditions(graph, |graph, id| mentions_any(graph, id, level));
        let mut term = graph.guarded(guard, sum);
        if let Some(listed) = listed {
            term = graph.substitute(term, &[(level[0], listed.member)]);
            over[0].1 = listed.count;
        }
        sum = graph.reduce(ReduceOp::Sum, &over, term);
    }
    graph.guarded(problem.guard, sum)
}

/// Drops the conditions under which one of the value's reads is zero anyway.
///
/// With `among_reads`, that zero may multiply other reads. Padding then multiplies as zero, as it
/// does in a forward convolution, and the sum stays a plain sum of products.
pub(super) fn drop_padding_guards(graph: &mut Graph, problem: &mut Problem, among_reads: bool) {
    let mut reads = factors(graph, problem.value);
    reads.retain(|factor| !factor.is_weight(graph));
    if !reads.iter().all(|factor| factor.is_read(graph)) || (reads.len() > 1 && !among_reads) {
        return;
    }
    // A tap that a stride's phase lacks is no padding.
    let keeps_phases = reads.len() > 1;
    let phases = problem.take_conditions(graph, |graph, condition| {
        let is_phase = |&id: &Id| graph.as_by_constant(IntOp::Mod, id).is_some();
        keeps_phases && graph.reachable(&[condition]).iter().any(is_phase)
    });
    let (declared, mut computed) = (problem.guard, Vec::new());
    for read in reads {
        if let Node::Load(tensor, index) = graph.node(read.id).clone() {
            let mut inside = graph.in_bounds(tensor, &index);
            let exists = graph.within_lengths(tensor, &index, 1);
            match graph.tensor(tensor).source {
                Source::Input(_) => inside = graph.and(inside, exists),
                _ => computed.push(exists),
            }
            problem.guard = graph.given(problem.guard, inside);
        }
    }
    // Beyond its lengths a computed tensor holds anything, and a NaN there would outweigh the zero.
    if problem.guard != declared {
        let exist = graph.all(computed);
        problem.require(graph, exist);
    }
    problem.require(graph, phases);
}
