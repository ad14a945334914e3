//! The matrix instructions, as the PTX ISA defines them.

use std::ops::Range;

use super::block::{Block, written};
use super::signals::Progress;
use crate::DType;
use crate::ir::{Id, Value};
use crate::kernel::{Factor, MatrixProduct, Place, swizzled};
use crate::target::{Engine, LINE_BYTES, Matrix, VECTOR_BYTES, WARP};

/// The sign, the exponent and ten bits of mantissa.
const TF32_BITS: u32 = !0x1fff;

impl Block<'_, '_> {
    pub(super) fn read_matrices(
        &mut self,
        row: &Place,
        transposed: bool,
        elements: &[Id],
        thread: usize,
    ) -> Result<(), String> {
        let (in_word, lane) = (elements.len() / 4, thread % WARP as usize);
        for (number, &id) in elements.iter().enumerate() {
            let (block, along) = (number / in_word, lane % 4 * in_word + number % in_word);
            let (line, column) = match transposed {
                true => (along, lane / 4),
                false => (lane / 4, along),
            };
            let naming = thread - lane + 8 * block + line;
            let (array, covered) = self.in_shared(row, elements.len(), naming)?;
            let value = self.read_shared(array, covered.start + column, thread)?;
            self.set(id, thread, written(value, row)?)?;
        }
        Ok(())
    }

    pub(super) fn multiply(
        &mut self,
        matrix: Matrix,
        products: &[MatrixProduct],
    ) -> Result<(), String> {
        let is_asynchronous = matrix.engine == Engine::Wgmma;
        self.shared().issued += u32::from(is_asynchronous);
        let (team, terms, spread) = (
            matrix.engine.team(),
            matrix.shape[2] as usize,
            matrix.sums(),
        );
        let places = |member| Vec::from_iter((0..spread.len()).map(|at| spread.at(member, at)));
        let places: Vec<Vec<[i64; 2]>> = (0..team).map(places).collect();
        for product in products {
            for first in self.crew.threads.clone().step_by(team as usize) {
                let members = first..first + team as usize;
                let left = self.factor(matrix, 0, &product.factors[0], members.clone())?;
                let right = self.factor(matrix, 1, &product.factors[1], members.clone())?;
                for (thread, places) in members.zip(&places) {
                    for (register, &[row, column]) in places.iter().enumerate() {
                        let (row, column) = (row as usize * terms, column as usize * terms);
                        let mut sum = number(self.get(product.sums[register], thread));
                        let mut term = 0;
                        while term < terms {
                            sum += left[row + term] * right[column + term];
                            term += 1;
                        }
                        let sum = match matrix.accumulator() {
                            DType::I32 => Value::Int(sum as i64),
                            _ => Value::Real((sum as f32).into()),
                        };
                        self.set(product.results[register], thread, sum)?;
                    }
                }
            }
            if is_asynchronous {
                let group = self.shared().issued;
                (self.crew.in_flight).extend(product.results.iter().map(|&id| (id, group)));
            }
        }
        Ok(())
    }

    pub(super) fn await_products(&mut self, pending: i64, sums: &[Id]) {
        let done = self.shared().issued.saturating_sub(pending as u32);
        let awaited = self.shared().awaited.max(done);
        self.shared().awaited = awaited;
        let own = Progress::Products(self.crew.rank);
        self.crew.knowledge.learn(own, awaited);
        (self.crew.in_flight).retain(|id, group| *group > awaited || !sums.contains(id));
    }

    /// A team's factor, by row or column and then by term.
    fn factor(
        &mut self,
        matrix: Matrix,
        side: usize,
        factor: &Factor,
        members: Range<usize>,
    ) -> Result<Vec<f64>, String> {
        let terms = matrix.shape[2];
        let mut elements = vec![Value::Real(f64::NAN); (matrix.shape[side] * terms) as usize];
        match factor {
            Factor::Registers(values) => {
                self.require_settled(values)?;
                let spread = matrix.factor(side);
                for (member, thread) in (0..).zip(members) {
                    for (register, &id) in (0..).zip(values) {
                        let [outer, term] = spread.at(member, register);
                        elements[(outer * terms + term) as usize] = self.get(id, thread);
                    }
                }
            }
            Factor::Shared { start, panel } => {
                let base = self.get(start.base, members.start);
                if members
                    .clone()
                    .any(|thread| self.get(start.base, thread) != base)
                {
                    return Err("a team disagrees on where a factor lies".into());
                }
                let size = matrix.element.size() as i64;
                let (array, covered) =
                    self.in_shared(start, (VECTOR_BYTES / size) as usize, members.start)?;
                let origin = self.kernel.shared[array].start;
                let line = LINE_BYTES / size;
                for (at, element) in (0..).zip(&mut elements) {
                    let (outer, term) = (at / terms, at % terms);
                    let distance = match panel {
                        None => outer * line + term,
                        Some(panel) => outer / line * panel + term * line + outer % line,
                    };
                    let byte = origin + (covered.start as i64 + distance) * size;
                    let at = ((swizzled(byte) - origin) / size) as usize;
                    *element =
                        self.all_shared[self.crew.rank].read_for_product(array, at, &self.crew)?;
                }
            }
        }
        let taken = |value: Value| match matrix.element {
            DType::F32 => f32::from_bits((value.real() as f32).to_bits() & TF32_BITS).into(),
            element => number(value.stored(element)),
        };
        Ok(elements.into_iter().map(taken).collect())
    }
}

/// Sums of 8-bit integers are exact in an `f64`.
fn number(value: Value) -> f64 {
    match value {
        Value::Int(int) => int as f64,
        _ => value.real(),
    }
}
