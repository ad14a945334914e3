//! One step of a chain: its inner products, their terms, and what the reductions do with those.

use super::factors::Factors;
use super::terms::Part;
use super::{Block, row_of};
use crate::ir::{Id, RealOp, ReduceOp};
use crate::lower::builder::Builder;
use crate::transform::chain::{finite_peak, weight};

impl Block<'_> {
    /// With vectors that are in `stage` whole.
    pub(super) fn step(
        &self,
        b: &mut Builder,
        factors: &Factors,
        [stage, step]: [Id; 2],
        states: &mut [Vec<Id>],
        refill: &dyn Fn(&mut Builder),
    ) {
        let parts = self.parts(b, stage, step);
        if !self.is_asynchronous() {
            refill(b);
        }
        self.fetch(b, &parts[0]);
        let products = |part: &Part| self.inner_products(b, factors, stage, part.offset);
        let products = parts.iter().map(products).collect();
        if self.is_asynchronous() {
            refill(b);
        }
        self.take(b, factors, &parts, products, states);
    }

    pub(super) fn long_step(
        &self,
        b: &mut Builder,
        factors: &Factors,
        step: Id,
        states: &mut [Vec<Id>],
    ) {
        let stage = b.g.int(0);
        let parts = self.parts(b, stage, step);
        let product = self.long_product(b, factors, &parts[0].columns);
        self.take(b, factors, &parts, vec![vec![product]], states);
    }

    fn parts(&self, b: &mut Builder, stage: Id, step: Id) -> Vec<Part> {
        let (shape, columns) = (&self.pass.shape, self.rows.columns(b, self.pass, step));
        Vec::from_iter((0..shape.parts).map(|number| {
            let (offset, mut columns) = (number * shape.columns, columns.clone());
            columns.first = b.g.offset(columns.first, offset);
            Part {
                stage,
                offset,
                columns,
            }
        }))
    }

    /// Takes the inner products of each part into the reductions.
    fn take(
        &self,
        b: &mut Builder,
        factors: &Factors,
        parts: &[Part],
        products: Vec<Vec<Vec<Id>>>,
        states: &mut [Vec<Id>],
    ) {
        let (chain, shape) = (&self.pass.chain, &self.pass.shape);
        let with_factors = chain.reductions.iter().filter(|each| each.factor.is_some());
        let outer = with_factors.count() as i64;
        for (number, (part, products)) in (0..).zip(parts.iter().zip(products)) {
            // The groups since this part's: the later parts' inner products, and the earlier ones' others.
            let pending = (shape.parts - 1 - number) * chain.inner.len() as i64 + number * outer;
            self.fetch(b, part);
            self.await_tiles(b, pending, &[], products.concat());
            let mut terms = self.terms(b, factors, part, &products);
            self.follow_peaks(b, &mut terms, states, number > 0);
            self.reduce(b, factors, part, terms, states);
        }
        if outer > 0 {
            self.await_tiles(b, 0, states, Vec::new());
        }
    }

    /// Moves each maximum that sums follow, scales those sums, and gives their terms their weights.
    fn follow_peaks(
        &self,
        b: &mut Builder,
        terms: &mut [Vec<Id>],
        states: &mut [Vec<Id>],
        are_in_flight: bool,
    ) {
        let reductions = &self.pass.chain.reductions;
        for peak in (0..reductions.len()).filter(|&peak| self.is_followed(peak)) {
            let [(a, of_a), (c, of_c)] = [0, 1].map(|row| {
                let own = of_row(b, ReduceOp::Max, &terms[peak], row);
                let (old, new) = (states[peak][row], self.across_quad(b, ReduceOp::Max, own));
                states[peak][row] = b.g.real_op(RealOp::Max, old, new);
                let shift = finite_peak(&mut b.g, states[peak][row]);
                (shift, weight(&mut b.g, old, shift))
            });
            let (shifts, scales) = ([a, c], [of_a, of_c]);
            let weights = terms[peak].iter().enumerate();
            let weights = Vec::from_iter(
                weights.map(|(at, &term)| weight(&mut b.g, term, shifts[row_of(at)])),
            );
            b.compute(&weights);
            let followers = (0..reductions.len()).filter(|&at| reductions[at].shift == Some(peak));
            if are_in_flight && followers.clone().any(|at| reductions[at].factor.is_some()) {
                self.await_tiles(b, 0, states, Vec::new());
            }
            for follower in followers {
                for (term, &weight) in terms[follower].iter_mut().zip(&weights) {
                    *term = b.g.real_op(RealOp::Mul, *term, weight);
                }
                let is_tile = reductions[follower].factor.is_some();
                for (at, sum) in states[follower].iter_mut().enumerate() {
                    *sum = b.g.real_op(
                        RealOp::Mul,
                        *sum,
                        scales[if is_tile { row_of(at) } else { at }],
                    );
                }
            }
        }
    }

    pub(super) fn is_followed(&self, place: usize) -> bool {
        (self.pass.chain.reductions.iter()).any(|each| each.shift == Some(place))
    }

    /// The products start first, so that they run while the rows are added up.
    fn reduce(
        &self,
        b: &mut Builder,
        factors: &Factors,
        part: &Part,
        terms: Vec<Vec<Id>>,
        states: &mut [Vec<Id>],
    ) {
        let reductions = &self.pass.chain.reductions;
        for (place, reduction) in reductions.iter().enumerate() {
            if let Some(factor) = reduction.factor {
                let right = factors.tile(b, factor, part.stage, part.offset);
                let sums = std::mem::take(&mut states[place]);
                states[place] = self.outer_product(b, factors, (terms[place].clone(), right), sums);
            }
        }
        for (place, reduction) in reductions.iter().enumerate() {
            if reduction.factor.is_none() && !self.is_followed(place) {
                let (state, terms) = (&mut states[place], &terms[place]);
                for row in 0..2 {
                    if reduction.gives_place {
                        let own = self.best_of_row(b, reduction.op, part, terms, row);
                        let best =
                            b.g.better_of(reduction.op, &[state[row], state[row + 2]], &own);
                        (state[row], state[row + 2]) = (best[0], best[1]);
                    } else {
                        let own = of_row(b, reduction.op, terms, row);
                        state[row] = b.g.combine_by(reduction.op, state[row], own);
                    }
                }
                b.compute(state);
            }
        }
    }

    /// The extremum of a thread's terms of one row, and the first column that has it.
    fn best_of_row(
        &self,
        b: &mut Builder,
        op: ReduceOp,
        part: &Part,
        terms: &[Id],
        row: usize,
    ) -> [Id; 2] {
        let spread = self.spread(self.pass.shape.columns);
        let own = (0..terms.len()).filter(|&at| row_of(at) == row);
        let own =
            Vec::from_iter(own.map(|at| vec![terms[at], b.g.int(spread.at(0, at as i64)[1])]));
        let best = own
            .into_iter()
            .reduce(|best, next| b.g.better_of(op, &best, &next));
        let (best, [_, first]) = (best.expect("a row has terms"), self.places(b, &spread)[0]);
        let column =
            b.g.linear(&[(part.columns.first, 1), (first, 1), (best[1], 1)], 0);
        [best[0], column]
    }

    /// All four threads of a row get the same bits.
    pub(super) fn across_quad(&self, b: &mut Builder, op: ReduceOp, mut value: Id) -> Id {
        for distance in [1, 2] {
            let other = b.shuffle_across(value, distance * self.quad_stride());
            value = b.g.combine_by(op, value, other);
        }
        value
    }
}

/// The reduction of a thread's terms of one row, in pairs so that few wait for each other.
fn of_row(b: &mut Builder, op: ReduceOp, terms: &[Id], row: usize) -> Id {
    let own = terms
        .iter()
        .enumerate()
        .filter(|&(at, _)| row_of(at) == row);
    let mut values = Vec::from_iter(own.map(|(_, &term)| term));
    while values.len() > 1 {
        values = values
            .chunks(2)
            .map(|pair| b.g.combine_by(op, pair[0], pair[1]))
            .collect();
    }
    values[0]
}
