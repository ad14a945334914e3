//! From a chain's states to its outlets, straight from the registers.

use super::{Block, row_of};
use crate::ir::{Id, IntOp, Var};
use crate::kernel::Place;
use crate::lower::builder::{Builder, Carried};
use crate::transform::chain::{Member, within_span};

impl Block<'_> {
    pub(super) fn finish(&self, b: &mut Builder, mut states: Vec<Vec<Id>>) {
        let chain = &self.pass.chain;
        for (place, reduction) in chain.reductions.iter().enumerate() {
            if reduction.gives_place {
                let state = &states[place];
                let best = [0, 1]
                    .map(|row| self.first_across_quad(b, place, [state[row], state[row + 2]]));
                states[place] = best.to_vec();
            } else if reduction.factor.is_none() && !self.is_followed(place) {
                for state in &mut states[place] {
                    *state = self.across_quad(b, reduction.op, *state);
                }
            } else if reduction.factor.is_some() && chain.may_be_spoilt {
                states[place] = self.repaired(b, place, &states);
            }
        }
        // An outlet uses only those tiles that have its variable.
        let results_at = |register: usize| {
            let of = |state: &Vec<Id>| match state.len() {
                2 => state[row_of(register)],
                len => state[register % len],
            };
            Vec::from_iter(states.iter().map(of))
        };
        for outlet in &self.pass.outlets {
            let mut writes = Vec::new();
            if let Some(var) = outlet.across {
                let spread = self.spread(self.pass.shape.results(b.g.extent(var)));
                for (register, [_, column]) in self.places(b, &spread).into_iter().enumerate() {
                    let at = (Some((var, column)), b.g.below(column, b.g.extent(var)));
                    writes.push(self.write(b, outlet, register, at, &results_at(register)));
                }
            } else {
                let [_, column] = self.places(b, &self.spread(self.pass.shape.columns))[0];
                let at = (None, b.g.equals(column, 0));
                for register in [0, 2] {
                    writes.push(self.write(b, outlet, register, at, &results_at(register)));
                }
            }
            b.write(&writes);
        }
    }

    fn first_across_quad(&self, b: &mut Builder, reduction: usize, mut best: [Id; 2]) -> Id {
        let chain = &self.pass.chain;
        let columns = b.g.extent(chain.column());
        best[1] = b.g.clamp(best[1], 0, columns);
        for distance in [1, 2].map(|places| places * self.quad_stride()) {
            let other = best.map(|value| b.shuffle_across(value, distance));
            let better = b.g.better_of(chain.reductions[reduction].op, &best, &other);
            best = [better[0], better[1]];
        }
        b.g.with_constant(IntOp::Min, best[1], columns - 1)
    }

    /// A thread that has a NaN among the sums of a product takes their terms again, one at a time, and
    /// only those that there are.
    fn repaired(&self, b: &mut Builder, place: usize, states: &[Vec<Id>]) -> Vec<Id> {
        let (pass, chain) = (self.pass, &self.pass.chain);
        let (reduction, sums) = (&chain.reductions[place], &states[place]);
        let factor = reduction.factor.expect("a product has a factor");
        let places = self.places(b, &self.spread(2 * sums.len() as i64));
        let g = &mut b.g;
        let nans = Vec::from_iter(sums.iter().map(|&sum| g.is_nan(sum)));
        let (is_spoilt, zero, [first, end]) = (g.any(nans), g.real(0.0), self.rows.steps);
        let carried = Vec::from_iter(
            sums.iter()
                .map(|&sum| Carried::real(g.select(is_spoilt, zero, sum))),
        );
        let count = g.linear(&[(end, pass.shape.step()), (first, -pass.shape.step())], 0);
        let count = g.with_constant(IntOp::Max, count, 0);
        let count = g.guarded(is_spoilt, count);
        b.fold(count, 1, &carried, |b, index, sums| {
            let (step, offset) = (
                b.g.div_by(index, pass.shape.step()),
                b.g.mod_by(index, pass.shape.step()),
            );
            let step = b.g.add(first, step);
            let columns = self.rows.columns(b, pass, step);
            let column = b.g.add(columns.first, offset);
            let pairs = [&columns.pairs[..], &[(chain.column(), column)]].concat();
            let weights = [0, 1].map(|row| {
                let g = &mut b.g;
                let weight = chain.weighted(g, place, |peak| states[peak][row]);
                let conditions = [
                    within_span(g, self.rows.own_spans[row], column),
                    chain.mask,
                    reduction.guard,
                ];
                let (counts, point) = (
                    g.all(conditions),
                    [&self.rows.own[row].pairs[..], &pairs].concat(),
                );
                [counts, weight].map(|id| {
                    let id = b.g.substitute(id, &point);
                    b.lowered(id)
                })
            });
            let add = |(at, sum): (usize, Id)| {
                let point = [&pairs[..], &[(factor.along, places[at][1])]].concat();
                let element = b.g.substitute(factor.value, &point);
                let ([counts, weight], element) = (weights[row_of(at)], b.lowered(element));
                let larger = b.g.mul_add(weight, element, sum);
                b.g.select(counts, larger, sum)
            };
            sums.into_iter().enumerate().map(add).collect()
        })
    }

    fn write(
        &self,
        b: &mut Builder,
        outlet: &Member,
        register: usize,
        (across, guard): (Option<(Var, Id)>, Id),
        results: &[Id],
    ) -> (Place, Id) {
        let (g, row) = (&mut b.g, &self.rows.own[row_of(register)]);
        let pairs = [&row.pairs[..], across.as_slice()].concat();
        let value = self.pass.chain.given(g, outlet.value, results);
        let index = Vec::from_iter(outlet.index.iter().map(|&at| g.substitute(at, &pairs)));
        let (value, guard) = (g.substitute(value, &pairs), g.and(guard, row.exists));
        (b.element(outlet.tensor, &index, guard), b.lowered(value))
    }
}
