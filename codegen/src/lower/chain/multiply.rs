//! A chain's two kinds of product, on each engine.

use super::factors::Factors;
use super::rows::Columns;
use super::{Block, row_of};
use crate::ir::{Id, Interval, Node, RealOp, Type, ceil_div};
use crate::kernel::{Lines, Registers, SharedTile, Statement};
use crate::lower::builder::{Builder, Carried};
use crate::lower::matrix::Operand;
use crate::target::Engine;
use crate::transform::chain::Inner;

/// `mma.sync` takes its factors from registers, so many terms at a time.
const TERMS_AT_ONCE: i64 = 16;

impl Block<'_> {
    /// This thread's results of each inner product, for the columns of a stage from `first` on.
    pub(super) fn inner_products(
        &self,
        b: &mut Builder,
        factors: &Factors,
        stage: Id,
        first: i64,
    ) -> Vec<Vec<Id>> {
        let each = self.pass.chain.inner.iter().zip(&factors.of_rows);
        Vec::from_iter(each.map(|(inner, left)| {
            let right = factors.tile(b, inner.factors[1], stage, first);
            let (len, zeros) = (inner.len(&b.g), self.zeros(b));
            self.add_terms(b, factors, (inner, len), (left, right), zeros)
        }))
    }

    /// Likewise of a long product, whose pieces take a pipeline of their own.
    pub(super) fn long_product(
        &self,
        b: &mut Builder,
        factors: &Factors,
        columns: &Columns,
    ) -> Vec<Id> {
        let (shape, inner) = (&self.pass.shape, &self.pass.chain.inner[0]);
        // One piece's products run on into the next, where there is a stage to spare.
        let pending = i64::from(self.is_asynchronous() && shape.stages > 2);
        let pieces = [0, ceil_div(inner.len(&b.g), shape.line())].map(|end| b.g.int(end));
        let fill =
            |b: &mut Builder, stage: Id, piece: Id| factors.fill_pieces(b, stage, columns, piece);
        let (pipeline, zeros) = (
            self.pipeline(pieces, shape.stages - 1 - pending),
            self.zeros(b),
        );
        let sums = pipeline.run(b, &fill, &zeros, |b, [stage, _], sums, refill| {
            let [left, right] = factors.pieces(b, stage);
            if !self.is_asynchronous() {
                refill(b);
            }
            let both = (&Operand::Shared(left), right);
            let sums = self.add_terms(b, factors, (inner, shape.line()), both, sums);
            if self.is_asynchronous() {
                refill(b);
            }
            self.await_tiles(
                b,
                pending,
                &[],
                if pending == 0 {
                    sums.clone()
                } else {
                    Vec::new()
                },
            );
            sums
        });
        self.await_tiles(b, 0, &[], sums.clone());
        // The next step's first copies go to these stages.
        b.push(Statement::Barrier);
        sums
    }

    fn zeros(&self, b: &mut Builder) -> Vec<Id> {
        vec![b.g.real(0.0); self.pass.shape.columns as usize / 2]
    }

    fn add_terms(
        &self,
        b: &mut Builder,
        factors: &Factors,
        (inner, len): (&Inner, i64),
        (left, right): (&Operand, SharedTile),
        values: Vec<Id>,
    ) -> Vec<Id> {
        let (shape, spread) = (&self.pass.shape, self.spread(self.pass.shape.columns));
        let mut sums = Registers { spread, values };
        match (shape.matrix.engine, left) {
            (Engine::Scalar, Operand::Shared(left)) => {
                self.add_pairs(b, (inner, len), [*left, right], &mut sums);
            }
            _ => self.on_tensor_cores(b, factors, (left, right), shape.terms(len), &mut sums),
        }
        sums.values
    }

    /// Adds the product of a tile of terms with the vectors of its columns to `sums`.
    pub(super) fn outer_product(
        &self,
        b: &mut Builder,
        factors: &Factors,
        (terms, mut right): (Vec<Id>, SharedTile),
        sums: Vec<Id>,
    ) -> Vec<Id> {
        let shape = &self.pass.shape;
        let left = Registers {
            spread: self.spread(shape.columns),
            values: terms,
        };
        let mut sums = Registers {
            spread: self.spread(2 * sums.len() as i64),
            values: sums,
        };
        if shape.matrix.engine == Engine::Scalar {
            return self.add_multiples(b, &left, right, &sums);
        }
        let [columns, room] = right.lines.size;
        right.lines = Lines {
            size: [room, columns],
            along: 0,
            ..right.lines
        };
        let left = Operand::Registers(left);
        self.on_tensor_cores(b, factors, (&left, right), shape.columns, &mut sums);
        sums.values
    }

    /// `right` is by the sums' column, and then by term.
    fn on_tensor_cores(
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
            let both = [left, right].map(Operand::Registers);
            multipliers.multiply(b, &both, TERMS_AT_ONCE, sums);
        }
    }

    /// Takes the terms in order, sixteen bytes of each vector at a time. Padding gives no term.
    fn add_pairs(
        &self,
        b: &mut Builder,
        (inner, len): (&Inner, i64),
        tiles: [SharedTile; 2],
        sums: &mut Registers,
    ) {
        let places = self.places(b, &sums.spread);
        let add = |b: &mut Builder, first: Id, count: i64, mut sums: Vec<Id>| {
            let [rows, columns] = [0, 1].map(|side| {
                let terms = places
                    .iter()
                    .flat_map(|place| (0..count).map(move |term| (place[side], term)));
                let element = |(line, term): (Id, i64)| {
                    let term = b.g.offset(first, term);
                    tiles[side].element(&mut b.g, [line, term])
                };
                let elements = Vec::from_iter(terms.map(element));
                b.read_when_needed(&elements, Type::Real, Interval::FULL)
            });
            for (at, pair) in rows.into_iter().zip(columns).enumerate() {
                let (sum, term) = (
                    &mut sums[at / count as usize],
                    inner.term(&mut b.g, pair.into()),
                );
                let term = b.lowered(term);
                *sum = match *b.g.node(term) {
                    Node::RealOp(RealOp::Mul, x, y) => b.g.mul_add(x, y, *sum),
                    _ => b.g.real_op(RealOp::Add, *sum, term),
                };
            }
            sums
        };
        let chunk = tiles[1].lines.chunk();
        let carried = Vec::from_iter(sums.values.iter().map(|&sum| Carried::real(sum)));
        let (whole, rest) = (b.g.int(len / chunk), b.g.int(len / chunk * chunk));
        sums.values = b.fold(whole, 2, &carried, |b, number, sums| {
            let first = b.g.scale(number, chunk);
            add(b, first, chunk, sums)
        });
        sums.values = add(b, rest, len % chunk, std::mem::take(&mut sums.values));
    }

    /// The four threads of a row pass their terms round in turn.
    fn add_multiples(
        &self,
        b: &mut Builder,
        terms: &Registers,
        right: SharedTile,
        sums: &Registers,
    ) -> Vec<Id> {
        let (places, lane, turns) = (self.places(b, &sums.spread), b.lane(), b.g.int(4));
        let carried = Vec::from_iter(sums.values.iter().map(|&sum| Carried::real(sum)));
        b.compute(&terms.values);
        b.fold(turns, 1, &carried, |b, turn, mut sums| {
            let in_quad = b.g.mod_by(lane, self.quad_stride());
            let owner = b.g.linear(&[(turn, self.quad_stride()), (in_quad, 1)], 0);
            for (register, &term) in terms.values.iter().enumerate() {
                let number = b.g.int(register as i64);
                let [_, column] = terms.spread.place(&mut b.g, owner, number);
                let element = |place: &[Id; 2]| right.element(&mut b.g, [column, place[1]]);
                let elements = Vec::from_iter(places.iter().map(element));
                // Both rows meet the same vector, which one step reads once.
                if row_of(register) == 0 {
                    let vector = b.read_when_needed(&elements, Type::Real, Interval::FULL);
                    let weights =
                        [term, terms.values[register + 2]].map(|term| b.shuffle(term, owner));
                    for (at, sum) in sums.iter_mut().enumerate() {
                        *sum = b.g.mul_add(weights[row_of(at)], vector[at], *sum);
                    }
                    b.compute(&sums);
                }
            }
            sums
        })
    }
}
