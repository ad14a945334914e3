//! The fold of (value, place) that finds the term that a maximum or minimum takes.

use super::{Comparison, Fold, Graph, Id, ReduceOp, Rule, Var};

impl Graph {
    /// The extremum of `value`, and the least `place` that has it. Any NaN is the extremum.
    pub fn winner(&mut self, op: ReduceOp, over: &[(Var, Id)], value: Id, place: Id) -> [Id; 2] {
        let state = self.fold(Fold {
            over: over.into(),
            body: Box::new([value, place]),
            rule: Rule::Winner(op),
        });
        [state[0], state[1]]
    }

    /// Whether `value` wins against a `rival` whose place is later.
    pub fn wins_from_before(&mut self, op: ReduceOp, value: Id, rival: Id) -> Id {
        let reaches = match op {
            ReduceOp::Max => self.compare(Comparison::LessOrEqual, rival, value),
            _ => self.compare(Comparison::LessOrEqual, value, rival),
        };
        let is_nan = self.is_nan(value);
        self.or(reaches, is_nan)
    }

    /// The winner of two pairs of a value and a place.
    pub fn better_of(&mut self, op: ReduceOp, a: &[Id], b: &[Id]) -> Vec<Id> {
        let is_before = self.compare(Comparison::Less, b[1], a[1]);
        let from_before = self.wins_from_before(op, b[0], a[0]);
        let loses_from_after = self.wins_from_before(op, a[0], b[0]);
        let from_after = self.not(loses_from_after);
        let wins = self.select(is_before, from_before, from_after);
        self.select_state(wins, b, a)
    }
}
