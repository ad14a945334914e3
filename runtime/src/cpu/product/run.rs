//! Runs a product's blocks on rayon's threads. Each block of sums has one thread and a fixed order.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use opforge_codegen::DType;
use opforge_codegen::ir::TensorId;
use rayon::prelude::*;

use super::decode::Decoding;
use super::vectors::ROWS;
use super::{Filler, Panel, Product};
use crate::cpu::machine::{Arguments, Machine};
use crate::cpu::stage::Stage;
use crate::cpu::{Buffer, Failure};

/// Multiplications that are worth handing to another thread.
const TASK: usize = 1 << 19;

/// Memory whose disjoint blocks several threads write at once.
struct Shared<'a> {
    first: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the memory is borrowed exclusively, and no two tasks write the same element of it.
unsafe impl Sync for Shared<'_> {}

impl Shared<'_> {
    /// # Safety
    /// No other thread may use the element meanwhile.
    unsafe fn put(&self, at: usize, value: f32, add: bool) {
        let first = self.first.cast::<f32>();
        assert!(at < self.len / size_of::<f32>() && first.is_aligned());
        // SAFETY: the element lies within the memory, as just asserted, and is the caller's alone.
        let sum = unsafe { &mut *first.add(at) };
        *sum = if add { *sum + value } else { value };
    }
}

enum Worker<'a> {
    Machine(&'a Stage, Machine<'a>),
    Decoding(Box<Decoding<'a>>),
}

/// One thread's copy of a panel.
struct Gathered<'a> {
    worker: Worker<'a>,
    elements: Buffer,
    /// The numbers of the block that `elements` holds.
    holds: Option<[i64; 3]>,
}

impl<'a> Gathered<'a> {
    fn new(product: &Product, panel: &'a Panel) -> Result<Self, Failure> {
        let (worker, terms) = match &panel.filler {
            Filler::Stage(stage) => (
                Worker::Machine(stage, stage.machine()?),
                product.summed.size(),
            ),
            Filler::Decoder(decoder) => {
                let terms = if product.is_dotted {
                    0
                } else {
                    product.summed.size()
                };
                (Worker::Decoding(Box::new(Decoding::new(decoder)?)), terms)
            }
        };
        Ok(Gathered {
            worker,
            elements: Buffer::zeroed(
                panel.side.size().next_multiple_of(ROWS) * terms * product.precision.size(),
            )?,
            holds: None,
        })
    }

    /// At least so many rows and terms of a block.
    fn block(
        &mut self,
        product: &Product,
        arguments: Arguments,
        numbers: [usize; 3],
        sizes: [usize; 2],
    ) -> &[u8] {
        let (numbers, elements) = (
            numbers.map(|number| number as i64),
            self.elements.bytes_mut(),
        );
        match &mut self.worker {
            _ if self.holds.replace(numbers) == Some(numbers) => {}
            Worker::Machine(stage, machine) => {
                let tensors = &product.tensors_for(stage, arguments, cast_slice(&numbers));
                stage.run_alone(
                    machine,
                    Arguments {
                        tensors,
                        ..arguments
                    },
                    elements,
                );
            }
            Worker::Decoding(decoding) => {
                decoding.start(product, arguments, &numbers);
                decoding.fill(product, arguments, sizes, cast_slice_mut(elements));
            }
        }
        self.elements.bytes()
    }
}

impl Product {
    pub fn run(&self, arguments: Arguments, target: &mut [u8]) -> Result<(), Failure> {
        let Some(epilogue) = &self.epilogue else {
            return self.sums(arguments, target);
        };
        let mut sums = Buffer::zeroed(epilogue.bytes)?;
        self.sums(arguments, sums.bytes_mut())?;
        if self.are_integers {
            for sum in cast_slice_mut::<u8, i64>(sums.bytes_mut()) {
                *sum = f64::from_bits(*sum as u64) as i64;
            }
        }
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
        let (rows, columns) = (&self.left.side, &self.right.side);
        let tasks = self.parts * self.batch.blocks() * rows.blocks() * columns.blocks();
        let terms = self.summed.size() * self.summed.blocks() / self.parts;
        let work = (tasks * rows.size() * columns.size()).saturating_mul(terms);
        let threads = tasks
            .min(work / TASK)
            .clamp(1, rayon::current_num_threads());
        let sums = Shared {
            first: sums.as_mut_ptr(),
            len: sums.len(),
            borrow: PhantomData,
        };
        let lens = [&self.batch, rows, columns, &self.summed].map(|cut| cut.lens(arguments.ints));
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
        let next = AtomicUsize::new(0);
        (0..threads).into_par_iter().try_for_each(|_| {
            let mut left = Gathered::new(self, &self.left)?;
            let mut right = Gathered::new(self, &self.right)?;
            loop {
                match next.fetch_add(1, Ordering::Relaxed) {
                    task if task >= tasks => return Ok(()),
                    task => self.task(
                        task,
                        (&lens, &counts),
                        arguments,
                        [&mut left, &mut right],
                        &sums,
                    ),
                }
            }
        })
    }

    /// Computes one block of sums over one part of the terms.
    fn task(
        &self,
        task: usize,
        ([batches, heights, widths, depths], counts): (&[Vec<usize>; 4], &[i64]),
        arguments: Arguments,
        [left, right]: [&mut Gathered; 2],
        sums: &Shared,
    ) {
        let (rows, columns, to) = (&self.left.side, &self.right.side, &self.destination);
        let (task, column) = (task / columns.blocks(), task % columns.blocks());
        let (task, row) = (task / rows.blocks(), task % rows.blocks());
        let (part, batch) = (task / self.batch.blocks(), task % self.batch.blocks());
        let offsets = to.batch.offset(batch) + to.rows.offset(row) + to.columns.offset(column);
        let [first, end] = [part, part + 1].map(|part| part * self.summed.blocks() / self.parts);
        if batches[batch] * heights[row] * widths[column] == 0 {
            return;
        }
        // Terms beyond the lengths are zero, and the first sets the sums.
        for terms in (first..end).filter(|&terms| terms == first || depths[terms] > 0) {
            // Sums that data may leave no term start as zeros.
            if self.summed.first_value(terms) as i64 >= counts[batch] {
                break;
            }
            let sizes @ [height, width, depth] =
                [heights[row], widths[column], depths[terms].max(1)];
            let (offset, add) = (to.origin + part * to.part_stride + offsets, terms > first);
            let left = left.block(self, arguments, [batch, row, terms], [height, depth]);
            if let (Worker::Decoding(decoding), true) = (&mut right.worker, self.is_dotted) {
                decoding.start(self, arguments, &[batch, column, terms].map(|n| n as i64));
                let vectors =
                    Vec::from_iter(cast_slice(left).chunks(self.summed.size()).take(height));
                decoding.dot(
                    self,
                    arguments,
                    [width, depth],
                    &vectors,
                    |row, column, dot| {
                        // SAFETY: the element lies in this task's block, which is its own, as below.
                        unsafe {
                            sums.put(
                                offset + row * to.rows.step + column * to.columns.step,
                                dot,
                                add,
                            )
                        }
                    },
                );
                continue;
            }
            let right = right.block(self, arguments, [batch, column, terms], [width, depth]);
            let block = Block {
                sizes,
                left: (left, self.left.strides),
                right: (right, self.right.strides),
                offset,
                steps: [to.rows.step, to.columns.step],
                add,
            };
            // SAFETY: each task runs once, and its block is no other task's, because a destination
            // is a row-major temporary or an output, which `Executable::new` found not to overlap.
            unsafe {
                match self.precision {
                    DType::F32 => block.multiply(sums, 1.0_f32),
                    _ => block.multiply(sums, 1.0_f64),
                }
            }
        }
    }
}

/// The product of two panels, each given with its strides along its side and along the sum.
struct Block<'a> {
    /// Rows, columns and terms, none of them zero.
    sizes: [usize; 3],
    left: (&'a [u8], [usize; 2]),
    right: (&'a [u8], [usize; 2]),
    /// Where the first sum goes, and the steps to the next row and column.
    offset: usize,
    steps: [usize; 2],
    /// Add to the sums so far.
    add: bool,
}

impl Block<'_> {
    /// # Safety
    /// No other thread may use the block's elements of `sums` meanwhile.
    unsafe fn multiply<F: Pod>(&self, sums: &Shared, one: F) {
        let [rows, columns, terms] = self.sizes;
        let reach = |sizes: [usize; 2], steps: [usize; 2]| {
            (sizes[0] - 1) * steps[0] + (sizes[1] - 1) * steps[1]
        };
        let (left, right): (&[F], &[F]) = (cast_slice(self.left.0), cast_slice(self.right.0));
        let first = sums.first.cast::<F>();
        assert!(reach([rows, terms], self.left.1) < left.len());
        assert!(reach([columns, terms], self.right.1) < right.len());
        assert!(self.offset + reach([rows, columns], self.steps) < sums.len / size_of::<F>());
        assert!(first.is_aligned());
        let [to, a, b] =
            [self.steps, self.left.1, self.right.1].map(|pair| pair.map(|step| step as isize));
        // SAFETY: all three matrices lie within their memory, as just asserted, and the caller has
        // the destination to itself.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                terms,
                first.add(self.offset),
                to[1],
                to[0],
                self.add,
                left.as_ptr(),
                a[1],
                a[0],
                right.as_ptr(),
                b[0],
                b[1],
                one,
                one,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}

fn any_nan<F: Pod + Into<f64>>(bytes: &[u8]) -> bool {
    let values = cast_slice::<u8, F>(bytes).iter();
    values.fold(false, |found, &value| found | value.into().is_nan())
}
