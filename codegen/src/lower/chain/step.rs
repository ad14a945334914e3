//! One step of a chain: its inner products, their terms, and what the reductions do with those.

use rustc_hash::FxHashMap;

use super::factors::Factors;
use super::{Block, row_of};
use crate::ir::{Comparison, Id, Interval, RealOp, ReduceOp, Type, Var};
use crate::kernel::{Lines, Registers, SharedTile};
use crate::lower::builder::{Builder, Carried};
use crate::lower::matrix::Operand;
use crate::schedule::chain::{Varies, parts};
use crate::transform::chain::{finite_peak, weight, within_span};
use crate::transform::replaced;

/// `mma.sync` takes its factors from registers, so many terms at a time.
const TERMS_AT_ONCE: i64 = 16;

/// Some columns of a step.
struct Part {
    stage: Id,
    /// Its first column in the stage, and among all columns.
    offset: i64,
    first: Id,
    /// The values of the other column variables.
    pairs: Vec<(Var, Id)>,
}

impl Block<'_> {
    /// Computes the parts of the terms that stay the same along a row.
    pub(super) fn compute_row_values(&self, b: &mut Builder) {
        let mut values = Vec::new();
        for part in parts(&b.g, &self.pass.chain, Varies::Row) {
            for row in &self.rows.own {
                let value = b.g.substitute(part, &row.pairs);
                values.push(b.lowered(value));
            }
        }
        b.compute(&values);
    }

    pub(super) fn step(
        &self,
        b: &mut Builder,
        factors: &Factors,
        [stage, step]: [Id; 2],
        states: &mut [Vec<Id>],
        refill: &dyn Fn(&mut Builder),
    ) {
        let (chain, shape) = (&self.pass.chain, &self.pass.shape);
        let offsets = (0..shape.parts).map(|part| part * shape.columns);
        let products = Vec::from_iter(
            offsets
                .clone()
                .map(|offset| self.inner_products(b, factors, stage, offset)),
        );
        refill(b);
        let (pairs, first) = self.rows.columns(&mut b.g, self.pass, step);
        let outer = chain
            .reductions
            .iter()
            .filter(|each| each.factor.is_some())
            .count() as i64;
        for (number, (offset, products)) in (0..).zip(offsets.zip(products)) {
            // The groups since this part's: the later parts' inner products, and the earlier ones' others.
            let pending = (shape.parts - 1 - number) * chain.inner.len() as i64 + number * outer;
            self.await_tiles(
                b,
                pending,
                if number == 0 { states } else { &[] },
                products.concat(),
            );
            let part = Part {
                stage,
                offset,
                first: b.g.offset(first, offset),
                pairs: pairs.clone(),
            };
            let mut terms = self.terms(b, factors, &part, &products);
            self.follow_peaks(b, &mut terms, states, number > 0);
            self.reduce(b, factors, &part, terms, states);
        }
        if !shape.overlaps() && outer > 0 {
            self.await_tiles(b, 0, states, Vec::new());
        }
    }

    fn inner_products(
        &self,
        b: &mut Builder,
        factors: &Factors,
        stage: Id,
        offset: i64,
    ) -> Vec<Vec<Id>> {
        let shape = &self.pass.shape;
        let mut products = Vec::new();
        for (inner, left) in self.pass.chain.inner.iter().zip(&factors.of_rows) {
            let right = factors.tile(b, inner.factors[1], stage, offset);
            let mut sums = Registers::filled(self.spread(shape.columns), b.g.real(0.0));
            let terms = shape.terms(b.g.extent(inner.factors[1].along));
            self.multiply(b, factors, (left, right), terms, &mut sums);
            products.push(sums.values);
        }
        products
    }

    /// `right` is by the sums' column, and then by term.
    fn multiply(
        &self,
        b: &mut Builder,
        factors: &Factors,
        (left, right): (&Operand, SharedTile),
        terms: i64,
        sums: &mut Registers,
    ) {
        let (mut multipliers, columns) = (self.multipliers, 2 * sums.spread.len());
        multipliers.matrix = multipliers.matrix.within(columns);
        if self.is_asynchronous() {
            return multipliers.multiply(b, &[left.clone(), Operand::Shared(right)], terms, sums);
        }
        let (matrix, spread) = (multipliers.matrix, factors.spread(TERMS_AT_ONCE));
        let [_, at_once, depth] = matrix.shape;
        let of_right = (matrix
            .factor(1)
            .over_registers(1, TERMS_AT_ONCE / depth, depth))
        .over_registers(0, columns / at_once, at_once);
        for number in 0..terms / TERMS_AT_ONCE {
            let (first, spread) = (b.g.int(number * TERMS_AT_ONCE), spread.clone());
            let left = match left {
                Operand::Shared(tile) => multipliers.load(b, tile, spread, first),
                Operand::Registers(all) => {
                    let mut chunks = all.values.chunks(spread.len() as usize);
                    let values = chunks.nth(number as usize).unwrap_or_default().to_vec();
                    Registers { spread, values }
                }
            };
            let right = multipliers.load(b, &right, of_right.clone(), first);
            multipliers.multiply(
                b,
                &[left, right].map(Operand::Registers),
                TERMS_AT_ONCE,
                sums,
            );
        }
    }

    /// Each reduction's term at each register, idle outside the row's span.
    fn terms(
        &self,
        b: &mut Builder,
        factors: &Factors,
        part: &Part,
        products: &[Vec<Id>],
    ) -> Vec<Vec<Id>> {
        let (pass, chain) = (self.pass, &self.pass.chain);
        let spread = self.spread(pass.shape.columns);
        let places = Vec::from_iter((0..spread.len()).map(|register| {
            let register = b.g.int(register);
            self.multipliers.place(b, &spread, register)[1]
        }));
        let scalars = Vec::from_iter((0..pass.scalars.len()).map(|number| {
            let place = |&place: &Id| {
                let column = b.g.offset(place, part.offset);
                factors.scalar(&mut b.g, number, part.stage, column)
            };
            let places = Vec::from_iter(places.iter().map(place));
            b.read_when_needed(&places, Type::Real, Interval::FULL)
        }));
        let declared = Vec::from_iter(chain.reductions.iter().map(|each| each.term));
        let (mut terms, mut inside) = (vec![Vec::new(); declared.len()], Vec::new());
        for (register, &place) in places.iter().enumerate() {
            let held = products
                .iter()
                .chain(&scalars)
                .map(|values| values[register]);
            let parts = chain
                .inner
                .iter()
                .map(|each| each.sum)
                .chain(pass.scalars.iter().map(|each| each.0));
            let by: FxHashMap<Id, Id> = parts.zip(held).collect();
            let (row, column) = (row_of(register), b.g.add(part.first, place));
            let pairs = [
                &self.rows.own[row].pairs[..],
                &part.pairs,
                &[(chain.column(), column)],
            ]
            .concat();
            for (terms, term) in terms.iter_mut().zip(replaced(&mut b.g, &declared, &by)) {
                let term = b.g.substitute(term, &pairs);
                terms.push(b.lowered(term));
            }
            inside.push(within_span(&mut b.g, self.rows.own_spans[row], column));
        }
        self.mask(b, part.first, &inside, &mut terms);
        terms
    }

    /// Only a part that some row's span ends in pays for this.
    fn mask(&self, b: &mut Builder, first: Id, inside: &[Id], terms: &mut [Vec<Id>]) {
        let (g, [low, high]) = (&mut b.g, self.rows.all);
        let end = g.offset(first, self.pass.shape.columns);
        let edges = [
            g.compare(Comparison::Less, first, low),
            g.compare(Comparison::Less, high, end),
        ];
        let (is_edge, once) = (g.any(edges), g.int(1));
        let times = g.guarded(is_edge, once);
        // A constant that is multiplied by an exponential of an idle maximum needs no mask of its own.
        let reductions = self.pass.chain.reductions.iter().zip(terms);
        let masked =
            reductions.filter(|(each, _)| each.shift.is_none() || g.as_real(each.term).is_none());
        let mut masked =
            Vec::from_iter(masked.map(|(each, terms)| (each.op.real_identity(), terms)));
        let carried = masked
            .iter()
            .flat_map(|(_, terms)| terms.iter().map(|&term| Carried::real(term)));
        let carried = Vec::from_iter(carried);
        if g.is_zero(times) {
            return;
        }
        let values = b.fold(times, 1, &carried, |b, _, values| {
            let idle = masked
                .iter()
                .flat_map(|&(idle, _)| inside.iter().map(move |&inside| (inside, idle)));
            let select = |(value, (inside, idle)): (Id, (Id, f64))| {
                let idle = b.g.real(idle);
                b.g.select(inside, value, idle)
            };
            values.into_iter().zip(idle).map(select).collect()
        });
        for ((_, terms), values) in masked.iter_mut().zip(values.chunks(inside.len())) {
            **terms = values.to_vec();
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
                let (old, new) = (states[peak][row], across_quad(b, ReduceOp::Max, own));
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
        let (reductions, shape) = (&self.pass.chain.reductions, &self.pass.shape);
        for (place, reduction) in reductions.iter().enumerate() {
            let Some(factor) = reduction.factor else {
                continue;
            };
            let mut right = factors.tile(b, factor, part.stage, part.offset);
            let [columns, room] = right.lines.size;
            right.lines = Lines {
                size: [room, columns],
                along: 0,
                ..right.lines
            };
            let left = Operand::Registers(Registers {
                spread: self.spread(shape.columns),
                values: terms[place].clone(),
            });
            let mut sums = Registers {
                spread: self.spread(2 * states[place].len() as i64),
                values: std::mem::take(&mut states[place]),
            };
            self.multiply(b, factors, (&left, right), shape.columns, &mut sums);
            states[place] = sums.values;
        }
        for (place, reduction) in reductions.iter().enumerate() {
            if reduction.factor.is_none() && !self.is_followed(place) {
                for (row, state) in states[place].iter_mut().enumerate() {
                    let own = of_row(b, reduction.op, &terms[place], row);
                    *state = b.g.combine_by(reduction.op, *state, own);
                }
                b.compute(&states[place]);
            }
        }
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

/// Four neighbouring threads hold a row. All get the same bits.
pub(super) fn across_quad(b: &mut Builder, op: ReduceOp, mut value: Id) -> Id {
    for distance in [1, 2] {
        let other = b.shuffle_across(value, distance);
        value = b.g.combine_by(op, value, other);
    }
    value
}
