//! The instructions that compute and move lanes.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::{Arguments, Machine, Target};
use crate::cpu::code::{Instruction, Memory, Places, Register, STRETCH, Shape, Stretches};
use crate::cpu::lanes::{Kernel, each_lane, vectorized};
use crate::cpu::moves::{self, with_bits};
use crate::cpu::registers::{Location, Registers};
use crate::cpu::taps::{self, Tap};
use crate::cpu::transpose;

/// From this length a row is worth a call of its own.
const LONG_ROW: usize = 128;

impl Machine<'_> {
    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        out: Register,
        operands: &[Register],
        kernel: &Kernel,
        arguments: &Arguments,
    ) {
        let (lanes, registers) = self.split(Some(out), arguments);
        registers.call(kernel, lanes, out.shape, operands, false);
    }

    /// Adds the taps that wait for `sum`. Those of a sum around it come before them.
    fn settle(&mut self, sum: Register, arguments: &Arguments) {
        let first = self
            .taps
            .iter()
            .rposition(|tap| tap.sum != sum.id)
            .map_or(0, |other| other + 1);
        let (room, width) = (self.room(sum), self.columns.len());
        taps::add(
            cast_slice_mut(&mut self.file.bytes_mut()[room]),
            width,
            &self.taps[first..],
            arguments.tensors,
        );
        self.taps.truncate(first);
    }

    /// Runs an instruction that has no bearing on which runs next.
    pub(super) fn compute(
        &mut self,
        instruction: &Instruction,
        arguments: &Arguments,
        target: &mut Target,
    ) {
        match instruction {
            Instruction::Constant(out, bytes) => self.set(*out, bytes),
            Instruction::IntArg(out, at) => self.set(*out, bytes_of(&arguments.ints[*at])),
            Instruction::RealArg(out, at) => match (arguments.reals[*at], out.size) {
                (real, 4) => self.set(*out, bytes_of(&(real as f32))),
                (real, _) => self.set(*out, bytes_of(&real)),
            },
            Instruction::Coordinate {
                out,
                divisor,
                extent,
            } => {
                let first = self.columns.start;
                count_off(
                    cast_slice_mut(self.lanes_mut(*out)),
                    first,
                    *divisor,
                    *extent,
                );
            }
            Instruction::RowCoordinate(out, place) => {
                let (first, counts) = (self.rows.start, &self.row_counts[*place..]);
                let (count, divisor) = (counts[0], counts[1..].iter().product());
                count_off(cast_slice_mut(self.lanes_mut(*out)), first, divisor, count);
            }
            Instruction::Apply {
                out,
                operands,
                kernel,
            } => self.apply(*out, operands, kernel, arguments),
            Instruction::Tap {
                sum,
                weight,
                run,
                kernel,
            } => {
                let Location::Tensor {
                    slot,
                    offset,
                    pitch,
                } = self.locations[run.id]
                else {
                    self.settle(*sum, arguments);
                    return self.apply(*sum, &[*weight, *run], kernel, arguments);
                };
                let weight = cast_slice(self.split(None, arguments).1.bytes(*weight))[0];
                let (sum, first) = (*sum, offset / size_of::<f32>());
                self.taps.push(Tap {
                    sum: sum.id,
                    weight,
                    slot,
                    first,
                    pitch,
                });
                if self.taps.len() >= taps::MOST {
                    self.settle(sum, arguments);
                }
            }
            Instruction::Settle(sum) => self.settle(*sum, arguments),
            Instruction::Fold {
                out,
                operands,
                kernel,
            } => {
                let (lanes, registers) = self.split(Some(*out), arguments);
                let shape = Shape {
                    columns: true,
                    ..out.shape
                };
                registers.call(kernel, lanes, shape, operands, true);
            }
            Instruction::Gather {
                out,
                memory,
                positions,
            } => {
                let (memory, origin) = target.or_read(*memory, arguments);
                let (lanes, registers) = self.split(Some(*out), arguments);
                let window = registers.listed(*positions, origin);
                moves::load(out.size, lanes, memory, &window, &registers.mask(None));
            }
            Instruction::Load {
                out,
                memory,
                address,
                guard,
            } => {
                let (bytes, origin) = target.or_read(*memory, arguments);
                let in_file = Location::File(self.code.offsets[out.id]);
                let allows_gaps = !self.code.is_dense[out.id];
                let (lanes, registers) = self.split(Some(*out), arguments);
                let window = registers.window(address, out.shape, origin);
                self.locations[out.id] = if let (Memory::Read { slot, .. }, None) = (*memory, guard)
                    && let Some((even, pitch)) = window.even(out.size, bytes)
                    && (pitch == window.width || allows_gaps)
                {
                    Location::Tensor {
                        slot,
                        offset: even.start,
                        pitch,
                    }
                } else {
                    moves::load(
                        out.size,
                        lanes,
                        bytes,
                        &window,
                        &registers.mask(guard.as_ref()),
                    );
                    in_file
                };
            }
            Instruction::Store {
                tile,
                address,
                producer,
            } => {
                let registers = self.split(None, arguments).1;
                let window = registers.window(address, tile.shape, target.origin);
                let dense = window.dense(tile.size, target.bytes);
                match (producer, dense) {
                    (Some(producer), Some(dense)) => {
                        return produce(producer, &registers, &mut target.bytes[dense]);
                    }
                    (None, Some(dense)) => {
                        return target.bytes[dense].copy_from_slice(registers.bytes(*tile));
                    }
                    (Some(producer), None) => {
                        if let Instruction::Apply {
                            operands, kernel, ..
                        } = &**producer
                            && window.width >= LONG_ROW
                            && let Some((even, pitch)) = window.even(tile.size, target.bytes)
                        {
                            let rows = target.bytes[even].chunks_mut(pitch * tile.size);
                            return registers.call_by_rows(kernel, rows, *tile, operands);
                        }
                        self.compute(producer, arguments, target);
                    }
                    (None, None) => {}
                }
                let registers = self.split(None, arguments).1;
                let window = registers.window(address, tile.shape, target.origin);
                moves::store(tile.size, registers.bytes(*tile), target.bytes, &window);
            }
            Instruction::LoadAhead {
                out,
                memory,
                stretches,
            } => {
                self.load_ahead(
                    *out,
                    target.or_read(*memory, arguments).0,
                    stretches,
                    arguments,
                );
            }
            Instruction::StoreBehind {
                tile,
                stretches,
                last_step,
            } => {
                self.store_behind(*tile, stretches, *last_step, arguments, target);
            }
            Instruction::Add {
                tile,
                dtype,
                places,
            } => {
                let registers = self.split(None, arguments).1;
                let window = match places {
                    Places::Separable(address) => {
                        registers.window(address, tile.shape, target.origin)
                    }
                    Places::Listed(positions) => registers.listed(*positions, target.origin),
                };
                moves::add(*dtype, registers.bytes(*tile), target.bytes, &window);
            }
            Instruction::Loop { .. } | Instruction::Every { .. } | Instruction::Raise(_) => {
                unreachable!("`run` handles control flow")
            }
        }
    }

    /// The step, and which part of the buffer is for it.
    fn place_in(&mut self, stretches: &Stretches) -> (i64, usize) {
        let step = cast_slice::<u8, i64>(self.lanes_mut(stretches.step))[0];
        let within = step as usize % STRETCH;
        (
            step,
            if stretches.stride > 0 {
                within
            } else {
                STRETCH - 1 - within
            },
        )
    }

    fn load_ahead(
        &mut self,
        out: Register,
        memory: &[u8],
        stretches: &Stretches,
        arguments: &Arguments,
    ) {
        let ((step, place), rows) = (self.place_in(stretches), self.rows.len());
        if step % STRETCH as i64 == 0 {
            let (buffer, registers) = self.split(Some(stretches.buffer), arguments);
            let positions: &[i64] = cast_slice(registers.bytes(stretches.positions));
            let start = |row: usize| positions[row].wrapping_sub(place as i64);
            with_bits!(out.size, T => transpose::read::<T>(cast_slice_mut(buffer), rows, cast_slice(memory), &start));
        }
        self.locations[out.id] =
            Location::File(self.code.offsets[stretches.buffer.id] + place * rows * out.size);
    }

    fn store_behind(
        &mut self,
        tile: Register,
        stretches: &Stretches,
        last_step: i64,
        arguments: &Arguments,
        target: &mut Target,
    ) {
        let ((step, place), rows) = (self.place_in(stretches), self.rows.len());
        let (buffer, registers) = self.split(Some(stretches.buffer), arguments);
        let (lanes, held) = (registers.bytes(tile), step as usize % STRETCH + 1);
        buffer[place * lanes.len()..][..lanes.len()].copy_from_slice(lanes);
        if held < STRETCH && step < last_step {
            return;
        }
        let lowest = if stretches.stride > 0 { 0 } else { place };
        let positions: &[i64] = cast_slice(registers.bytes(stretches.positions));
        with_bits!(tile.size, T => {
            let (buffer, memory) = (cast_slice::<u8, T>(buffer), cast_slice_mut::<u8, T>(target.bytes));
            for (row, position) in positions.iter().enumerate() {
                let stretch = &mut memory[(position - target.origin) as usize + lowest - place..][..held];
                transpose::write_column(stretch, &buffer[lowest * rows + row..], rows, |to, lane| *to = lane);
            }
        });
    }
}

impl Target<'_> {
    /// The bytes of some memory, and the position at which they begin.
    fn or_read<'s>(&'s self, memory: Memory, arguments: &Arguments<'s>) -> (&'s [u8], i64) {
        match memory {
            Memory::Read { slot, bytes } => (at_most(arguments.tensors[slot], bytes), 0),
            Memory::Target => (self.bytes, self.origin),
        }
    }
}

/// A tensor with lengths may be shorter than the longest of its class.
fn at_most(memory: &[u8], bytes: usize) -> &[u8] {
    memory.get(..bytes).unwrap_or(memory)
}

/// Runs a store's producer with `lanes` in the place of its register.
fn produce(producer: &Instruction, registers: &Registers, lanes: &mut [u8]) {
    match producer {
        Instruction::Apply {
            out,
            operands,
            kernel,
        } => {
            registers.call(kernel, lanes, out.shape, operands, false);
        }
        Instruction::Load {
            out,
            memory: Memory::Read { slot, bytes },
            address,
            guard,
        } => {
            let (window, mask) = (
                registers.window(address, out.shape, 0),
                registers.mask(guard.as_ref()),
            );
            moves::load(
                out.size,
                lanes,
                at_most(registers.tensors[*slot], *bytes),
                &window,
                &mask,
            );
        }
        _ => unreachable!("only kernels and loads are made producers"),
    }
}

/// Fills `out` with `position / divisor % extent`, for the positions from `first` on.
fn count_off(mut out: &mut [i64], first: usize, divisor: usize, extent: usize) {
    let (mut value, mut repeats) = (first / divisor % extent, divisor - first % divisor);
    vectorized(
        #[inline(always)]
        move || {
            while !out.is_empty() {
                let count = out.len().min(if divisor == 1 {
                    extent - value
                } else {
                    repeats
                });
                let (run, rest) = out.split_at_mut(count);
                if divisor == 1 {
                    each_lane!(run[at] = (value + at) as i64);
                    value = 0;
                } else {
                    run.fill(value as i64);
                    (value, repeats) = (if value + 1 == extent { 0 } else { value + 1 }, divisor);
                }
                out = rest;
            }
        },
    );
}
