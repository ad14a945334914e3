//! A sum over unknowns under equations, and the edits that keep its value.

use super::Solution;
use crate::ir::{Comparison, Graph, Id, Interval, Node, Substitution, Var};
use crate::transform::build::{mentioned, mentions_any};

/// `left == right`, where `right` mentions no unknown and lies in `0..size`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Equation {
    pub left: Id,
    pub right: Id,
    pub size: i64,
}

/// The sum of `value` over all points of `over` at which the guard and the equations hold. Any
/// other variable is known: it belongs to the element being computed, or to a sum around this one.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    /// The unknowns, outermost first.
    pub over: Vec<Var>,
    pub equations: Vec<Equation>,
    pub guard: Id,
    pub value: Id,
    /// Unknowns that stand for a quotient of others.
    pub quotients: Vec<Var>,
    /// How many times the problem has been split into pieces on the way here.
    pub splits: usize,
    /// How many divisions have been given unknowns on the way here.
    pub divisions: usize,
}

impl Problem {
    pub fn new(graph: &mut Graph, over: Vec<Var>, guard: Id, value: Id) -> Problem {
        let (inner_guard, value) = graph.as_guarded(value);
        Problem {
            over,
            equations: Vec::new(),
            guard: graph.and(guard, inner_guard),
            value,
            quotients: Vec::new(),
            splits: 0,
            divisions: 0,
        }
    }

    pub fn lefts(&self) -> Vec<Id> {
        self.equations
            .iter()
            .map(|equation| equation.left)
            .collect()
    }

    pub fn is_open(&self, graph: &Graph, id: Id) -> bool {
        mentions_any(graph, id, &self.over)
    }

    pub fn unknowns_in(&self, graph: &Graph, ids: &[Id]) -> Vec<Var> {
        mentioned(graph, &self.over, ids)
    }

    pub fn require(&mut self, graph: &mut Graph, condition: Id) {
        self.guard = graph.and(self.guard, condition);
    }

    /// Removes from the guard the conditions that `pick` chooses, and returns their conjunction.
    pub fn take_conditions(&mut self, graph: &mut Graph, pick: impl Fn(&Graph, Id) -> bool) -> Id {
        let conditions = graph.conjuncts(self.guard).into_iter();
        let (taken, left): (Vec<Id>, Vec<Id>) = conditions.partition(|&id| pick(graph, id));
        self.guard = graph.all(left);
        graph.all(taken)
    }

    /// Puts `new` unknowns in the place of `old`.
    pub fn replace_unknown(&mut self, old: Var, new: &[Var]) {
        if let Some(at) = self.over.iter().position(|&var| var == old) {
            self.over.splice(at..=at, new.iter().copied());
        }
    }

    pub fn substitute(&mut self, graph: &mut Graph, pairs: &[(Var, Id)]) {
        let mut substitution = Substitution::new(pairs.iter().copied());
        let lefts = self.equations.iter_mut().map(|equation| &mut equation.left);
        for id in lefts.chain([&mut self.guard, &mut self.value]) {
            *id = substitution.apply(graph, *id);
        }
    }

    /// Replaces whole nodes by expressions that equal them wherever the sum has a term.
    pub fn replace_nodes(&mut self, graph: &mut Graph, pairs: &[(Id, Id)]) {
        let roots = [self.lefts(), vec![self.guard, self.value]].concat();
        let replaced = graph.rewrite(&roots, |_, id| {
            let pair = pairs.iter().find(|&&(from, _)| from == id);
            pair.map_or(id, |&(_, to)| to)
        });
        let lefts = self.equations.iter_mut().map(|equation| &mut equation.left);
        for (id, new) in lefts
            .chain([&mut self.guard, &mut self.value])
            .zip(replaced)
        {
            *id = new;
        }
    }

    /// Runs `solve` inside the conditions that mention no unknown, so that they skip all its work.
    pub fn under_known_conditions(
        mut self,
        graph: &mut Graph,
        solve: impl FnOnce(&mut Graph, Problem) -> Solution,
    ) -> Solution {
        let over = self.over.clone();
        let known = self.take_conditions(graph, |graph, id| !mentions_any(graph, id, &over));
        let sum = solve(graph, self)?;
        Ok(graph.guarded(known, sum))
    }

    /// Narrows the unknowns, and makes conditions of the equations that have none left.
    pub fn tidy(&mut self, graph: &mut Graph) {
        while self.narrow_an_unknown(graph) {}
        self.over.retain(|&var| graph.extent(var) != 1);
        for equation in std::mem::take(&mut self.equations) {
            if self.is_open(graph, equation.left) {
                // The equation itself keeps its left side in range.
                let in_range = graph.in_range(equation.left, equation.size);
                self.guard = graph.given(self.guard, in_range);
                self.equations.push(equation);
            } else {
                let holds = graph.compare(Comparison::Equal, equation.left, equation.right);
                self.require(graph, holds);
            }
        }
    }

    /// Replaces an unknown that the guard confines to part of its extent by one over that part.
    fn narrow_an_unknown(&mut self, graph: &mut Graph) -> bool {
        let mut conditions = graph.conjuncts(self.guard).into_iter();
        let Some((var, Interval { low, high })) =
            conditions.find_map(|id| self.confined(graph, id))
        else {
            return false;
        };
        if low > high {
            self.guard = graph.bool(false);
            return false;
        }
        let part = graph.new_var(high - low + 1);
        let at = graph.var(part);
        let shifted = graph.offset(at, low);
        self.replace_unknown(var, &[part]);
        self.substitute(graph, &[(var, shifted)]);
        true
    }

    /// An unknown and the values that a bound on a sum leaves it, whatever the other terms are:
    /// `y + i < 2` leaves two rows of an image. Beside other terms the bound stays in the guard, so
    /// it counts only if it rules out half of the values.
    fn confined(&self, graph: &Graph, condition: Id) -> Option<(Var, Interval)> {
        let (x, allowed) = graph.as_bound(condition)?;
        let (terms, whole) = (graph.as_linear(x).terms, graph.range(x));
        let gap = |from: i64, to: i64| i128::from(to) - i128::from(from);
        let room_above_least = gap(whole.low, allowed.high);
        let room_below_most = gap(allowed.low, whole.high);
        terms.iter().find_map(|&(term, coefficient)| {
            let var = match *graph.node(term) {
                Node::Var(var) if self.over.contains(&var) => var,
                _ => return None,
            };
            let last = graph.extent(var) - 1;
            let steps = |room: i128| (room / i128::from(coefficient).abs()).min(last.into()) as i64;
            let (up, down) = (steps(room_above_least), steps(room_below_most));
            let values = match coefficient > 0 {
                true => Interval::new(last - down, up),
                false => Interval::new(last - up, down),
            };
            let is_worthwhile = terms.len() == 1 || values.high - values.low < (last + 1) / 2;
            is_worthwhile.then_some((var, values))
        })
    }
}
