//! Moving tiles between shared memory and registers, and multiplying them. Each operation follows
//! from the tiles' layouts alone.

use super::builder::Builder;
use crate::ir::{Id, Interval, Type};
use crate::kernel::{Factor, MatrixProduct, Place, Registers, SharedTile, Statement};
use crate::target::{Engine, Matrix, Spread, WARP};

/// A factor of a product of tiles: by its row or column, then by term.
#[derive(Clone)]
pub enum Operand {
    Registers(Registers),
    Shared(SharedTile),
}

/// The threads of a block, as the holders of tiles that one kind of instruction multiplies.
#[derive(Clone, Copy)]
pub struct Multipliers {
    pub matrix: Matrix,
    thread: Id,
    /// Which of the sets of threads that each hold a whole tile this one is in.
    pub slice: Id,
}

impl Multipliers {
    pub fn new(b: &mut Builder, matrix: Matrix) -> Multipliers {
        Multipliers::in_slices(b, matrix, 1)
    }

    pub fn in_slices(b: &mut Builder, matrix: Matrix, slices: i64) -> Multipliers {
        let (mut thread, mut slice) = (b.thread, b.g.int(0));
        if matrix.engine != Engine::Scalar {
            // The shuffle tells the compiler that the whole warp has one value.
            let (warp, first_lane) = (b.g.div_by(thread, WARP), b.g.int(0));
            let (warp, warps) = (b.shuffle(warp, first_lane), b.threads() / WARP / slices);
            slice = b.g.div_by(warp, warps);
            let terms = [(b.g.mod_by(warp, warps), WARP), (b.lane(), 1)];
            thread = b.g.linear(&terms, 0);
        }
        Multipliers {
            matrix,
            thread,
            slice,
        }
    }

    /// The row and the column that a register of this thread holds.
    pub fn place(&self, b: &mut Builder, spread: &Spread, register: Id) -> [Id; 2] {
        spread.place(&mut b.g, self.thread, register)
    }

    pub fn warp(&self, b: &mut Builder) -> Id {
        b.g.div_by(self.thread, WARP)
    }

    /// The first row and column that this thread's warp holds.
    pub fn corner_of_warp(&self, b: &mut Builder, spread: &Spread) -> [Id; 2] {
        let (warp, register) = (self.warp(b), b.g.int(0));
        let first_lane = b.g.scale(warp, WARP);
        spread.place(&mut b.g, first_lane, register)
    }

    /// Where each register's element lies in `tile`, if the registers start at its column `first`.
    fn elements(
        &self,
        b: &mut Builder,
        tile: &SharedTile,
        spread: &Spread,
        first: Id,
    ) -> Vec<Place> {
        let element = |register: i64| {
            let register = b.g.int(register);
            let [row, column] = self.place(b, spread, register);
            let column = b.g.add(first, column);
            tile.element(&mut b.g, [row, column])
        };
        (0..spread.len()).map(element).collect()
    }

    pub fn store(&self, b: &mut Builder, registers: &Registers, tile: &SharedTile) {
        let first = b.g.int(0);
        let places = self.elements(b, tile, &registers.spread, first).into_iter();
        b.write(&Vec::from_iter(
            places.zip(registers.values.iter().copied()),
        ));
    }

    /// A factor for this kind of instruction, from the terms of `tile` that start at `first`.
    pub fn load(&self, b: &mut Builder, tile: &SharedTile, spread: Spread, first: Id) -> Registers {
        let transposed = tile.lines.along == 0;
        // `ldmatrix` transposes only 16-bit elements.
        if self.matrix.engine == Engine::Scalar || (transposed && tile.lines.dtype.size() != 2) {
            let places = self.elements(b, tile, &spread, first);
            let values = b.read(&places, Type::Real, Interval::FULL);
            return Registers { spread, values };
        }
        // A block of eight lines gives each lane one word, and starts where the first lane's lies.
        let (lane, at_once) = (b.lane(), tile.lines.chunk());
        let first_lane = b.g.sub(self.thread, lane);
        let (block, line) = (b.g.div_by(lane, 8), b.g.mod_by(lane, 8));
        let values = b.values(tile.lines.dtype, spread.len());
        for (number, elements) in (0..).zip(values.chunks(at_once as usize)) {
            let register = b.g.linear(&[(block, at_once / 4)], number * at_once);
            let mut place = spread.place(&mut b.g, first_lane, register);
            place[1] = b.g.add(place[1], first);
            let across = 1 - tile.lines.along;
            place[across] = b.g.add(place[across], line);
            let row = tile.element(&mut b.g, place);
            b.push(Statement::ReadMatrices {
                row,
                transposed,
                elements: elements.to_vec(),
            });
        }
        Registers { spread, values }
    }

    /// Adds the product of the factors' first `terms` to `sums`, taking the terms in order.
    pub fn multiply(
        &self,
        b: &mut Builder,
        factors: &[Operand; 2],
        terms: i64,
        sums: &mut Registers,
    ) {
        let matrix = self.matrix;
        let in_sums = Parts::new(sums, matrix.sums());
        let in_factors = [0, 1].map(|side| match &factors[side] {
            Operand::Registers(registers) => Some(Parts::new(registers, matrix.factor(side))),
            Operand::Shared(_) => None,
        });
        let mut corners: Vec<[i64; 2]> = in_sums.registers.keys().copied().collect();
        corners.retain(|corner| (0..2).all(|axis| corner[axis] % matrix.shape[axis] == 0));
        corners.sort_unstable();
        let (mut products, mut computed) = (Vec::new(), Vec::new());
        for term in (0..terms).step_by(matrix.shape[2] as usize) {
            for &corner in &corners {
                let factors = [0, 1].map(|side| match (&factors[side], &in_factors[side]) {
                    (Operand::Registers(registers), Some(parts)) => {
                        let part = parts.at([corner[side], term]);
                        Factor::Registers(part.map(|at| registers.values[at]).collect())
                    }
                    (Operand::Shared(tile), _) => {
                        self.shared_factor(b, tile, &sums.spread, side, [corner[side], term])
                    }
                    _ => unreachable!("a factor in registers has parts"),
                });
                let old: Vec<Id> = in_sums.at(corner).map(|at| sums.values[at]).collect();
                let results = if matrix.engine == Engine::Scalar {
                    let [left, right] = factors.map(|factor| factor.uses()[0]);
                    computed.push(b.g.mul_add(left, right, old[0]));
                    computed[computed.len() - 1..].to_vec()
                } else {
                    let results = b.values(matrix.accumulator(), old.len() as i64);
                    products.push(MatrixProduct {
                        factors,
                        sums: old,
                        results: results.clone(),
                    });
                    results
                };
                for (at, result) in in_sums.at(corner).zip(results) {
                    sums.values[at] = result;
                }
            }
        }
        match matrix.engine {
            Engine::Scalar => b.compute(&computed),
            _ => b.push(Statement::Multiply(matrix, products)),
        }
    }

    /// The part of `tile` at `corner`, counted from the first row or column of this team's `sums`.
    fn shared_factor(
        &self,
        b: &mut Builder,
        tile: &SharedTile,
        sums: &Spread,
        side: usize,
        corner: [i64; 2],
    ) -> Factor {
        let (g, team) = (&mut b.g, self.matrix.engine.team());
        let number = g.div_by(self.thread, team);
        let (leader, first_register) = (g.scale(number, team), g.int(0));
        let first = sums.place(g, leader, first_register)[side];
        let place = [g.offset(first, corner[0]), g.int(corner[1])];
        Factor::Shared {
            start: tile.element(g, place),
            panel: (tile.lines.along == 0).then(|| tile.lines.panel()),
        }
    }
}

/// A tile in registers, as operands of one instruction.
struct Parts {
    registers: rustc_hash::FxHashMap<[i64; 2], usize>,
    /// The place of each register of the operand.
    operand: Vec<[i64; 2]>,
}

impl Parts {
    fn new(tile: &Registers, operand: Spread) -> Parts {
        Parts {
            registers: tile.by_place(),
            operand: (0..operand.len()).map(|at| operand.at(0, at)).collect(),
        }
    }

    /// The tile's registers for the operand that starts at `corner`.
    fn at(&self, corner: [i64; 2]) -> impl Iterator<Item = usize> {
        let shifted = move |place: &[i64; 2]| [corner[0] + place[0], corner[1] + place[1]];
        (self.operand.iter()).map(move |place| self.registers[&shifted(place)])
    }
}
