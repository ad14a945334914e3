//! Whether the exact value of an integer sum lies outside `i64`, whatever the order of its terms.
//!
//! Each term is cut into limbs so short that their sums cannot overflow. Carrying between those
//! sums gives the top limb of the exact total.

use super::state::Binder;
use crate::ir::{Graph, Id, IntOp, Interval, Type};

impl Binder<'_> {
    /// Raises the fault for a sum of up to `terms` values of `term`. `total` is to give the same
    /// sum of another term.
    pub fn check_sum(&mut self, term: Id, terms: i64, mut total: impl FnMut(&mut Graph, Id) -> Id) {
        let graph = &mut self.graph;
        let counts = Interval::new(0, terms);
        if graph.ty(term) != Type::Int || counts.apply(IntOp::Mul, graph.range(term)).is_some() {
            return;
        }
        let bits = if terms < 1 << 31 { 32 } else { 16 };
        let (mut rest, mut carry) = (term, graph.int(0));
        for _ in 1..64 / bits {
            let limb = graph.with_constant(IntOp::BitAnd, rest, (1 << bits) - 1);
            let sum = total(graph, limb);
            let sum = graph.add(sum, carry);
            [rest, carry] = [rest, sum].map(|id| graph.with_constant(IntOp::Shr, id, bits));
        }
        let top = total(graph, rest);
        let top = graph.add(top, carry);
        let half = 1 << (bits - 1);
        let beyond = [graph.below(top, -half), graph.at_least(top, half)];
        let bad = graph.any(beyond);
        self.fault(bad, |_| "an integer sum overflows".into());
    }
}
