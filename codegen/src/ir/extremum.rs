//! Finding the term that a maximum or minimum took.

use super::{Comparison, Graph, Id, Node, RealOp, ReduceOp, Source, Type, Unary, Var};

/// Every executor adds a sum of fewer terms than this in order.
const FEWEST_REORDERED: i64 = 8;
/// Distances are ranked by their logarithm, in this many steps to a factor of e.
const STEPS: f64 = 256.0;
/// Beyond the step of any finite distance.
const LAST_STEP: i64 = 1 << 18;
/// A rank and a place below this fit in one integer.
const MOST_PLACES: i64 = 1 << 42;

impl Graph {
    /// The least `place` at which `term` equals `extremum`, or is NaN as `extremum` then is.
    pub fn first_place_of(&mut self, extremum: Id, over: &[(Var, Id)], term: Id, place: Id) -> Id {
        let mut wins = self.compare(Comparison::Equal, term, extremum);
        let is_real = self.ty(term) == Type::Real;
        if is_real {
            let is_nan = self.is_nan(term);
            wins = self.or(wins, is_nan);
        }
        let last = self.range(place).high;
        if !is_real || !(0..MOST_PLACES).contains(&last) || self.is_repeatable(term, over) {
            // Some term wins, so the last place can stand for every loser.
            let last = self.int(last);
            let candidate = self.select(wins, place, last);
            return self.reduce(ReduceOp::Min, over, candidate);
        }
        // Summed in another order, perhaps no term equals the extremum, and then the nearest wins.
        let (best, rank) = (self.int(0), self.rank_of_distance(term, extremum));
        let rank = self.select(wins, best, rank);
        let candidate = self.linear(&[(rank, last + 1), (place, 1)], 0);
        let least = self.reduce(ReduceOp::Min, over, candidate);
        self.mod_by(least, last + 1)
    }

    /// Whether a term has the same bits wherever it is computed. Each kernel orders a long sum in
    /// its own way, and may work out a row's statistics again.
    fn is_repeatable(&self, term: Id, over: &[(Var, Id)]) -> bool {
        let varies = |id: Id| match self.node(id) {
            _ if self.ty(id) != Type::Real => false,
            Node::Reduce(inner) => {
                inner.op == ReduceOp::Sum && self.points(&inner.vars()) >= FEWEST_REORDERED
            }
            Node::Load(tensor, _) => {
                let is_input = matches!(self.tensor(*tensor).source, Source::Input(_));
                !is_input && over.iter().all(|&(var, _)| !self.mentions(id, var))
            }
            _ => false,
        };
        !self.reachable(&[term]).into_iter().any(varies)
    }

    /// A positive integer that grows with `|a - b|`.
    fn rank_of_distance(&mut self, a: Id, b: Id) -> Id {
        let gap = self.real_op(RealOp::Sub, a, b);
        let distance = self.unary(Unary::Abs, gap);
        let (logarithm, steps) = (self.unary(Unary::Ln, distance), self.real(STEPS));
        let step = self.real_op(RealOp::Mul, logarithm, steps);
        let step = self.to_int(step);
        let step = self.clamp(step, -LAST_STEP, LAST_STEP);
        self.offset(step, LAST_STEP + 1)
    }
}
