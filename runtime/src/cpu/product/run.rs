//! Runs a product's blocks on all threads. Each block of sums has one thread and a fixed order.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use opforge_codegen::DType;
use opforge_codegen::ir::TensorId;

use super::Product;
use super::decode::Decoding;
use super::factor::{Factor, Filler};
use super::multiply::{LANES, LINES, Multiplication, Real, Scalars};
use super::sums::Shared;
use crate::cpu::machine::{Arguments, Machine};
use crate::cpu::stage::Stage;
use crate::cpu::{Buffer, Failure, share};

/// Multiplications that are worth handing to another thread.
const TASK: usize = 1 << 20;
/// A thread keeps the panels of all terms for its next task, if they are no larger than this.
const KEPT_BYTES: usize = 5 << 18;

enum Worker<'a> {
    Machine(&'a Stage, Machine<'a>),
    Decoding(Box<Decoding<'a>>),
    None,
}

/// One thread's panels of a factor.
struct Panels<'a> {
    factor: &'a Factor,
    worker: Worker<'a>,
    elements: Buffer,
    /// The numbers of the block that each holds.
    holds: Vec<Option<[usize; 3]>>,
}

impl<'a> Panels<'a> {
    fn new(product: &Product, factor: &'a Factor, count: usize) -> Result<Self, Failure> {
        let bytes = factor.room * product.precision.size();
        let count = if count * bytes <= KEPT_BYTES {
            count
        } else {
            1
        };
        // Lanes beyond a side are multiplied too, and rubbish there could be slow to.
        let has_gaps = !factor.side.size().is_multiple_of(LANES);
        Ok(Panels {
            factor,
            worker: match &factor.filler {
                Filler::Stage(stage) => Worker::Machine(stage, stage.machine()?),
                Filler::Decoder(decoder) => Worker::Decoding(Box::new(Decoding::new(decoder)?)),
                Filler::InPlace(..) => Worker::None,
            },
            elements: if has_gaps {
                Buffer::zeroed(count * bytes)?
            } else {
                Buffer::new(count * bytes)?
            },
            holds: vec![None; count],
        })
    }

    /// So many points of the side and terms, of the block with these `numbers`.
    fn block<'b>(
        &'b mut self,
        product: &Product,
        arguments: Arguments<'b>,
        numbers: [usize; 3],
        sizes: [usize; 2],
    ) -> Scalars<'b> {
        let [lines, terms] = [0, 1].map(|at| &self.factor.offsets[at][..sizes[at]]);
        if let Filler::InPlace(tensor, first, spacings) = &self.factor.filler {
            let offsets = spacings
                .iter()
                .zip(numbers)
                .map(|(spacing, number)| spacing.offset(number));
            let (bytes, origin) = (
                product.argument(arguments, *tensor),
                first + offsets.sum::<isize>(),
            );
            return Scalars {
                bytes,
                origin,
                lines,
                terms,
            };
        }
        let (slot, len) = (
            numbers[2] % self.holds.len(),
            self.factor.room * product.precision.size(),
        );
        let bytes = &mut self.elements.bytes_mut()[slot * len..][..len];
        let is_held = self.holds[slot].replace(numbers) == Some(numbers);
        let numbers = numbers.map(|number| number as i64);
        match &mut self.worker {
            Worker::Machine(stage, machine) if !is_held => {
                let tensors = &product.tensors_for(stage, arguments, cast_slice(&numbers));
                stage.run_alone(
                    machine,
                    Arguments {
                        tensors,
                        ..arguments
                    },
                    bytes,
                );
            }
            Worker::Decoding(decoding) if !is_held => {
                decoding.start(product, arguments, &numbers);
                decoding.fill(product, arguments, sizes, cast_slice_mut(bytes));
            }
            _ => {}
        }
        Scalars {
            bytes,
            origin: 0,
            lines,
            terms,
        }
    }
}

/// What the threads of one run share.
struct Run<'a> {
    product: &'a Product,
    arguments: Arguments<'a>,
    /// The points in each block of the batch, the lines, the lanes and the sum.
    lens: [Vec<usize>; 4],
    /// Where data end the sum of each matrix.
    counts: Vec<i64>,
    sums: Shared<'a>,
}

impl Product {
    pub fn run(&self, arguments: Arguments, target: &mut [u8]) -> Result<(), Failure> {
        let Some(epilogue) = &self.epilogue else {
            return self.sums(arguments, target);
        };
        // Sums that data may leave no term start as zeros.
        let mut sums = match self.counts {
            Some(_) => Buffer::zeroed(epilogue.bytes)?,
            None => Buffer::new(epilogue.bytes)?,
        };
        self.sums(arguments, sums.bytes_mut())?;
        let spoilt = |_: &&Stage| match self.precision {
            DType::F32 => any_nan::<f32>(sums.bytes()),
            _ => any_nan::<f64>(sums.bytes()),
        };
        let stage = epilogue.careful.as_ref().filter(spoilt);
        let stage = stage.unwrap_or(&epilogue.stage);
        let tensors = &self.tensors_for(stage, arguments, sums.bytes());
        stage
            .run(
                Arguments {
                    tensors,
                    ..arguments
                },
                target,
            )
            .map(drop)
    }

    /// What a stage reads: some of the product's arguments, and one tensor of the product's `own`.
    pub(super) fn tensors_for<'a>(
        &self,
        stage: &Stage,
        arguments: Arguments<'a>,
        own: &'a [u8],
    ) -> Vec<&'a [u8]> {
        let slots = (stage.reads.iter()).map(|read| self.reads.iter().position(|id| id == read));
        let tensors = slots.map(|slot| slot.map_or(own, |slot| arguments.tensors[slot]));
        tensors.collect()
    }

    pub(super) fn argument<'a>(&self, arguments: Arguments<'a>, tensor: TensorId) -> &'a [u8] {
        arguments.tensors[self.reads.iter().take_while(|&&id| id != tensor).count()]
    }

    fn sums(&self, arguments: Arguments, sums: &mut [u8]) -> Result<(), Failure> {
        let (lines, lanes) = (&self.scalars.side, &self.vectors.side);
        let tasks = self.parts * self.batch.blocks() * lines.blocks() * lanes.blocks();
        let (steps, pitch) = (
            self.summed.blocks().div_ceil(self.parts),
            lanes.size().next_multiple_of(LANES),
        );
        let work = (tasks * lines.size() * pitch).saturating_mul(self.summed.size() * steps);
        let mut counts = vec![i64::MAX; self.batch.blocks()];
        if let Some(stage) = &self.counts {
            let tensors = &self.tensors_for(stage, arguments, &[]);
            stage.run(
                Arguments {
                    tensors,
                    ..arguments
                },
                cast_slice_mut(&mut counts),
            )?;
        }
        let run = Run {
            product: self,
            arguments,
            lens: [&self.batch, lines, lanes, &self.summed].map(|cut| cut.lens(arguments.ints)),
            counts,
            sums: Shared::new(sums),
        };
        share::tasks(0..tasks, work / TASK, |tasks| {
            let kept = if lines.blocks() > 1 { steps } else { 1 };
            let mut panels = [
                Panels::new(self, &self.scalars, 1)?,
                Panels::new(self, &self.vectors, kept)?,
            ];
            let mut own =
                Buffer::new(lines.size().next_multiple_of(LINES) * pitch * self.precision.size())?;
            for task in tasks {
                match self.precision {
                    DType::F32 => {
                        run.task::<f32>(task, &mut panels, cast_slice_mut(own.bytes_mut()))
                    }
                    _ => run.task::<f64>(task, &mut panels, cast_slice_mut(own.bytes_mut())),
                }
            }
            Ok(())
        })
    }
}

impl Run<'_> {
    /// Computes one block of sums over one part of the terms, by way of the thread's `own`.
    fn task<F: Real>(&self, task: usize, [scalars, vectors]: &mut [Panels; 2], own: &mut [F]) {
        let (product, arguments, [batches, heights, widths, depths]) =
            (self.product, self.arguments, &self.lens);
        let (task, row) = (task / heights.len(), task % heights.len());
        let (task, column) = (task / widths.len(), task % widths.len());
        let (part, batch) = (task / batches.len(), task % batches.len());
        let (height, width, to) = (heights[row], widths[column], &product.destination);
        let [first, end] = [part, part + 1].map(|part| part * depths.len() / product.parts);
        let is_counted =
            |&terms: &usize| (product.summed.first_value(terms) as i64) < self.counts[batch];
        if batches[batch] * height * width == 0 || !is_counted(&first) {
            return;
        }
        let offsets = to
            .spacings
            .iter()
            .zip([batch, row, column])
            .map(|(spacing, number)| spacing.offset(number));
        let origin = to.origin + part as isize * to.part_stride + offsets.sum::<isize>();
        // SAFETY: each task runs once, and its block is no other task's, because a destination is a
        // row-major temporary or an output, which `Executable::new` found not to overlap.
        let mut block = unsafe {
            self.sums
                .block(origin, [&to.offsets[0][..height], &to.offsets[1][..width]])
        };
        let pitch = product.vectors.side.size().next_multiple_of(LANES);
        // Terms beyond the lengths are zero, and the first sets the sums.
        for terms in (first..end)
            .filter(|&terms| terms == first || depths[terms] > 0)
            .take_while(is_counted)
        {
            let (depth, add) = (depths[terms].max(1), terms > first);
            let vectors = vectors
                .block(product, arguments, [batch, column, terms], [width, depth])
                .bytes;
            if let (Worker::Decoding(decoding), true) = (&mut scalars.worker, product.is_dotted) {
                decoding.start(product, arguments, &[batch, row, terms].map(|n| n as i64));
                let vectors = Vec::from_iter(
                    cast_slice(vectors)
                        .chunks(product.summed.size())
                        .take(width),
                );
                decoding.dot(
                    product,
                    arguments,
                    [height, depth],
                    &vectors,
                    |lane, line, dot| {
                        let sum = block.element(line, lane);
                        *sum = if add { *sum + dot } else { dot };
                    },
                );
                continue;
            }
            let multiplication = Multiplication {
                scalars: scalars.block(product, arguments, [batch, row, terms], [height, depth]),
                vectors: cast_slice(vectors),
                lanes: width,
                pitch,
                sums: own,
                add: add && !product.are_integers,
            };
            multiplication.run();
            if product.are_integers {
                block.put(own, pitch, |total: i64, sum| {
                    sum.whole() + if add { total } else { 0 }
                });
            }
        }
        if !product.are_integers && !product.is_dotted {
            block.put(own, pitch, |_, sum| sum);
        }
    }
}

fn any_nan<F: Pod + Into<f64>>(bytes: &[u8]) -> bool {
    let values = cast_slice::<u8, F>(bytes).iter();
    values.fold(false, |found, &value| found | value.into().is_nan())
}
