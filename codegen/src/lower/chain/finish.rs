//! From a chain's states to its outlets, straight from the registers.

use super::step::across_quad;
use super::{Block, row_of};
use crate::ir::{Id, Var};
use crate::kernel::Place;
use crate::lower::builder::Builder;
use crate::schedule::product::Outlet;

impl Block<'_> {
    pub(super) fn finish(&self, b: &mut Builder, mut states: Vec<Vec<Id>>) {
        let chain = &self.pass.chain;
        for (place, reduction) in chain.reductions.iter().enumerate() {
            if reduction.factor.is_none() && !self.is_followed(place) {
                for state in &mut states[place] {
                    *state = across_quad(b, reduction.op, *state);
                }
            }
        }
        // An outlet uses at most one tile: that of its own reduction, which has its variable.
        let results_at = |register: usize| {
            let of = |state: &Vec<Id>| match state.len() {
                2 => state[row_of(register)],
                len => state[register % len],
            };
            Vec::from_iter(states.iter().map(of))
        };
        for (outlet, across) in &self.pass.outlets {
            let mut writes = Vec::new();
            match *across {
                None => {
                    let place = b.g.mod_by(b.thread, 4);
                    let is_first = b.g.equals(place, 0);
                    for register in [0, 2] {
                        writes.push(self.write(
                            b,
                            outlet,
                            register,
                            (None, is_first),
                            &results_at(register),
                        ));
                    }
                }
                Some(var) => {
                    let spread = self.spread(self.pass.shape.results(b.g.extent(var)));
                    for register in 0..spread.len() as usize {
                        let number = b.g.int(register as i64);
                        let [_, column] = self.multipliers.place(b, &spread, number);
                        let exists = b.g.below(column, b.g.extent(var));
                        writes.push(self.write(
                            b,
                            outlet,
                            register,
                            (Some((var, column)), exists),
                            &results_at(register),
                        ));
                    }
                }
            }
            b.write(&writes);
        }
    }

    fn write(
        &self,
        b: &mut Builder,
        outlet: &Outlet,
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
