//! Inverts sums over ranges from data, such as `ids[offsets[b]..offsets[b + 1]]`.
//!
//! Such sources cannot be listed, since only the data says how many there are. But the positions
//! that they read can be, so the sum runs over positions, and for each over the ranges that hold it.

use super::affine::as_affine;
use super::problem::Problem;
use super::sorted::{partition_point, sum_over};
use super::{Solution, solve, sum};
use crate::ir::{Comparison, Graph, Id, Node, ReduceOp, Var};
use crate::transform::build::{mentions_any, plus, stored_over, unflatten_vars};
use crate::transform::scope::{as_count, ragged_count};

/// Starts are clamped to this, far outside any tensor, so that ends cannot overflow.
const FAR: i64 = 1 << 60;

/// `position = start + step`, for `step` in `0..count`.
pub(super) struct Ranges {
    step: Var,
    start: Id,
    count: Id,
    position: Id,
    /// The unknowns that choose a range.
    choosers: Vec<Var>,
    /// How many positions lie within what the indices read.
    length: i64,
    /// Whether a position outside those still reaches a target, by reading zero.
    can_spill: bool,
}

/// A range from data on which the indices depend only through its positions.
pub(super) fn find(graph: &mut Graph, problem: &Problem) -> Option<Ranges> {
    let lefts = problem.lefts();
    let mut unknowns = problem.unknowns_in(graph, &lefts).into_iter();
    let (step, count) =
        unknowns.find_map(|var| Some((var, ragged_count(graph, problem.guard, var)?)))?;

    let nodes = graph.reachable(&lefts);
    let equations = problem.equations.iter();
    let mut uses: Vec<(Id, i64)> = equations.map(|eq| (eq.left, eq.size)).collect();
    for &id in &nodes {
        if let Node::Load(tensor, index) = graph.node(id) {
            let sizes = graph.tensor(*tensor).shape.iter().copied();
            uses.extend(index.iter().copied().zip(sizes));
        }
    }
    let (position, start) = uses.iter().find_map(|&(at, _)| {
        let form = as_affine(graph, at, &[step])?;
        (form.terms == [(step, 1)]).then_some((at, form.offset))
    })?;
    let length = uses.iter().filter(|u| u.0 == position).map(|u| u.1).max()?;
    let choosers = problem.unknowns_in(graph, &[start, count]);

    let is_only_an_index = nodes
        .iter()
        .map(|&id| graph.node(id))
        .all(|node| matches!(node, Node::Load(..)) || !node.operands().contains(&position));
    let stand_in = graph.int(0);
    let others = graph.rewrite(&lefts, |_, id| if id == position { stand_in } else { id });
    let all = [&choosers[..], &[step]].concat();
    let is_dense = |&var: &Var| ragged_count(graph, problem.guard, var).is_none();
    let fits = is_only_an_index
        && choosers.iter().all(is_dense)
        && !others.iter().any(|&id| mentions_any(graph, id, &all));
    fits.then_some(Ranges {
        step,
        start,
        count,
        position,
        choosers,
        length,
        can_spill: !lefts.contains(&position),
    })
}

impl Ranges {
    pub fn gather(self, graph: &mut Graph, mut problem: Problem) -> Solution {
        let vars = [&self.choosers[..], &[self.step]].concat();
        let guard = problem.take_conditions(graph, |graph, id| mentions_any(graph, id, &vars));
        problem.over.retain(|var| !vars.contains(var));

        let place = graph.new_var(self.length);
        let at = graph.var(place);
        let mut inside = self.with_position(graph, &problem, at);
        inside.over.insert(0, place);
        inside.value = self.sum_at(graph, place, guard, problem.value);
        let total = solve(graph, inside)?;
        if !self.can_spill {
            return Ok(total);
        }
        let nowhere = graph.int(-1);
        let mut outside = self.with_position(graph, &problem, nowhere);
        outside.value = self.sum_outside(graph, guard, problem.value);
        let spilt = solve(graph, outside)?;
        Ok(plus(graph, total, spilt))
    }

    fn with_position(&self, graph: &mut Graph, problem: &Problem, at: Id) -> Problem {
        let mut changed = problem.clone();
        changed.replace_nodes(graph, &[(self.position, at)]);
        changed
    }

    /// The known variables on which the ranges depend.
    fn batch(&self, graph: &Graph) -> Vec<Var> {
        let mut vars = [graph.free_vars(self.start), graph.free_vars(self.count)].concat();
        vars.retain(|var| !self.choosers.contains(var));
        vars.sort_unstable();
        vars.dedup();
        vars
    }

    fn ends(&self, graph: &mut Graph) -> [Id; 2] {
        let start = graph.clamp(self.start, -FAR, FAR);
        let count = graph.clamp(self.count, 0, graph.extent(self.step));
        [start, graph.add(start, count)]
    }

    /// Whether `condition` holds for some range, stored once for each batch.
    fn for_some_range(&self, graph: &mut Graph, name: &str, condition: Id) -> Id {
        let one = graph.int(1);
        let flag = graph.guarded(condition, one);
        let any = graph.reduce_all(ReduceOp::Max, &self.choosers, flag);
        let any = stored_over(graph, name, &self.batch(graph), any);
        graph.equals(any, 1)
    }

    /// `id` for the range with this number.
    fn of_range(&self, graph: &mut Graph, id: Id, number: Id) -> Id {
        let pairs = unflatten_vars(graph, &self.choosers, number);
        graph.substitute(id, &pairs)
    }

    /// The sum of all terms at the position `place`. Where starts and ends both rise, as offsets
    /// do, two binary searches find the ranges that hold it; otherwise every range is tested.
    fn sum_at(&self, graph: &mut Graph, place: Var, guard: Id, value: Id) -> Id {
        let ranges = graph.points(&self.choosers);
        let each_range = [self.batch(graph), self.choosers.clone()].concat();
        let ends = self.ends(graph).map(|end| {
            let end = graph.clamp(end, 0, self.length);
            stored_over(graph, "range ends", &each_range, end)
        });
        let number = graph.flatten_vars(&self.choosers);
        let next = graph.offset(number, 1);
        let next = graph.clamp(next, 0, ranges - 1);
        let falls = ends.map(|end| {
            let following = self.of_range(graph, end, next);
            graph.compare(Comparison::Less, following, end)
        });
        let falls = graph.any(falls);
        let is_disordered = self.for_some_range(graph, "disordered", falls);

        let at = graph.var(place);
        let vars = [self.batch(graph), vec![place]].concat();
        let [started, ended] = [(ends[0], ranges), (ends[1], 0)].map(|(end, if_disordered)| {
            let found = partition_point(graph, ranges, |graph, number| {
                let end = self.of_range(graph, end, number);
                graph.compare(Comparison::LessOrEqual, end, at)
            });
            let if_disordered = graph.int(if_disordered);
            let number = graph.select(is_disordered, if_disordered, found);
            stored_over(graph, "ranges", &vars, number)
        });

        // Holding the position says as much as the condition that gave the count.
        let mut conditions = graph.conjuncts(guard);
        conditions.retain(|&condition| as_count(graph, condition, self.step) != Some(self.count));
        let guard = graph.all(conditions);
        let term = graph.guarded(guard, value);
        let term = graph.rewrite(&[term], |_, id| if id == self.position { at } else { id })[0];
        let step = graph.sub(at, self.start);
        let term = graph.substitute(term, &[(self.step, step)]);
        let holds = [
            graph.compare(Comparison::LessOrEqual, ends[0], at),
            graph.compare(Comparison::Less, at, ends[1]),
        ];
        let holds = graph.all(holds);
        let term = graph.guarded(holds, term);
        let count = graph.sub(started, ended);
        sum_over(graph, count, ranges, |graph, later| {
            let number = graph.add(ended, later);
            self.of_range(graph, term, number)
        })
    }

    /// The sum of the terms whose position is outside, which takes no time unless there are some.
    fn sum_outside(&self, graph: &mut Graph, guard: Id, value: Id) -> Id {
        let [start, end] = self.ends(graph);
        let strays = [graph.below(start, 0), graph.at_least(end, self.length + 1)];
        let strays = graph.any(strays);
        let spills = self.for_some_range(graph, "spills", strays);

        let inside = graph.in_range(self.position, self.length);
        let outside = graph.not(inside);
        let guard = graph.and(guard, outside);
        let terms = Problem::new(graph, vec![self.step], guard, value);
        let of_one = sum::plain(graph, terms);
        let ranges = graph.points(&self.choosers);
        let all = graph.int(ranges);
        let count = graph.guarded(spills, all);
        sum_over(graph, count, ranges, |graph, number| {
            self.of_range(graph, of_one, number)
        })
    }
}
