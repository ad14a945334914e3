//! Kernels in which each block computes a box, staging its input or output in shared memory.

use super::points::{Lanes, Point, Tiling, bind};
use super::{Definition, Lowering};
use crate::ir::{Graph, Id, IntOp, Interval, TensorId, Type, Var, ceil_div};
use crate::kernel::{Place, Space, Statement};
use crate::schedule::form::{Axis, Blocks, Drain, Loops};
use crate::target::{LINE_BYTES, VECTOR_BYTES};

/// Copies are unrolled this far, so that their reads are in flight together.
const UNROLLED_COPIES: i64 = 8;
/// Small tiles of computation are unrolled until a thread has about this many points.
const UNROLLED_POINTS: i64 = 32;

/// The block's box.
pub struct Frame<'a> {
    axes: &'a [Axis],
    pub spans: &'a [i64],
    pub origin: Vec<Id>,
    pub copiers: Lanes,
}

impl Frame<'_> {
    /// The variables at a point of the box, and whether that is within the group's rows.
    pub fn locate(&self, g: &mut Graph, point: &Point) -> (Vec<(Var, Id)>, Id) {
        let mut valid = vec![point.valid];
        let mut coordinates = Vec::new();
        for ((axis, &origin), &local) in self.axes.iter().zip(&self.origin).zip(&point.coordinates)
        {
            let at = g.add(origin, local);
            valid.push(g.below(at, axis.extent(g)));
            coordinates.push(at);
        }
        (bind(g, self.axes, &coordinates), g.all(valid))
    }
}

/// Results in shared memory, on their way to the output.
struct Staging {
    tensor: TensorId,
    space: Space,
    /// Of each axis in the output.
    output_strides: Vec<i64>,
    /// Of each axis in shared memory.
    strides: Vec<i64>,
    /// The box's first element in the output, and in shared memory.
    start: Id,
    shift: Id,
}

pub fn dot(g: &mut Graph, first: Id, coordinates: &[Id], strides: &[i64]) -> Id {
    let terms = coordinates.iter().copied().zip(strides.iter().copied());
    g.linear(&terms.chain([(first, 1)]).collect::<Vec<_>>(), 0)
}

/// Positions of `keys`, the largest key first.
pub fn descending(keys: &[i64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(keys[axis]));
    order
}

pub fn permuted<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis]).collect()
}

/// The inverse of [`permuted`].
pub fn restored<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    let mut original = items.to_vec();
    for (&axis, &item) in order.iter().zip(items) {
        original[axis] = item;
    }
    original
}

/// The strides and length of a dense box in `order`, whose rows `pitch` may lengthen.
pub fn dense(sizes: &[i64], order: &[usize], pitch: impl Fn(i64) -> i64) -> (Vec<i64>, i64) {
    let (mut strides, mut len) = (vec![0; sizes.len()], 1_i64);
    for (depth, &axis) in order.iter().rev().enumerate() {
        strides[axis] = len;
        len = len.saturating_mul(sizes[axis]);
        len = if depth == 0 { pitch(len) } else { len };
    }
    (strides, len)
}

impl Lowering<'_> {
    pub(super) fn by_blocks(
        &mut self,
        g: &mut Graph,
        schedule: &Loops,
        blocks: &Blocks,
        thread: Var,
    ) -> Option<(Var, Vec<Statement>)> {
        let whole = Tiling::of(g, &schedule.axes);
        let boxes = Tiling {
            extents: whole.extents,
            tile: blocks.spans.clone(),
        };
        let block = g.new_var(boxes.tiles());
        let block_number = g.var(block);
        let numbers = g.unflatten(block_number, &boxes.counts());
        let corners = numbers.iter().zip(&blocks.spans);
        let frame = Frame {
            axes: &schedule.axes,
            spans: &blocks.spans,
            origin: corners
                .map(|(&number, &span)| g.scale(number, span))
                .collect(),
            copiers: Lanes {
                lane: g.var(thread),
                count: schedule.threads,
                unrolled_steps: UNROLLED_COPIES,
            },
        };
        if let Some(tensor) = blocks.staged {
            self.staged = Some(self.stage_input(g, &frame, tensor)?);
        }
        let staging = match blocks.drain {
            Drain::Direct => None,
            drain => Some(self.stage_output(g, &frame, drain)?),
        };

        let tiling = Tiling {
            extents: blocks.spans.clone(),
            tile: whole.tile,
        };
        let workers = Lanes {
            unrolled_steps: UNROLLED_POINTS / tiling.tile.iter().product::<i64>(),
            ..frame.copiers
        };
        let sinks = &self.group.sinks;
        let mut effects = self.for_each_shared(g, workers, &tiling, &mut |this, g, point| {
            let (bindings, valid) = frame.locate(g, point);
            this.at(&bindings, |this| {
                let Some(staging) = &staging else {
                    let effects = sinks.iter().filter_map(|sink| this.sink(g, sink, valid));
                    return effects.collect();
                };
                let value = this.value(g, sinks[0].value);
                let slot = dot(g, staging.shift, &point.coordinates, &staging.strides);
                let place = Place::new(g, staging.space, slot, point.valid);
                Vec::from_iter(this.write(g, place, value))
            })
        });
        if let Some(staging) = &staging {
            let ready = self.effect(g, Definition::Barrier(effects));
            effects = match blocks.drain {
                Drain::Transposed { width } => {
                    self.drain_in_order(g, &frame, staging, ready, width)
                }
                _ => self.drain_aligned(g, &frame, staging, ready),
            };
        }
        Some((block, self.statements(g, &effects)?))
    }

    fn stage_output(&mut self, g: &mut Graph, frame: &Frame, drain: Drain) -> Option<Staging> {
        let [sink] = &self.group.sinks[..] else {
            return None;
        };
        let tensor = sink
            .tensor()
            .filter(|_| g.as_bool(sink.guard) == Some(true))?;
        let layout = self.memory.layout(g, tensor);
        if drain == Drain::Aligned && layout.ends_at_lengths() {
            return None;
        }
        let zero = g.int(0);
        let address = dot(g, zero, sink.index(), &layout.strides);
        let address = g.as_linear(address);
        let mut output_strides = Vec::new();
        for axis in frame.axes {
            let position = g.flatten_vars(&axis.vars);
            let terms = g.as_linear(position).terms;
            let stride = address.coefficient(g.var(*axis.vars.last()?));
            let even =
                |&(term, k): &(Id, i64)| Some(address.coefficient(term)) == k.checked_mul(stride);
            output_strides.push(terms.iter().all(even).then_some(stride)?);
        }
        let start = dot(g, zero, &frame.origin, &output_strides);
        let order = descending(&output_strides);
        let dtype = match g.tensor(tensor).dtype {
            // A result that is to be added is rounded once, after the addition.
            dtype if dtype.is_float() && self.memory.accumulates(tensor) => g.precision(),
            dtype => dtype,
        };
        let (strides, len, shift) = if drain == Drain::Aligned {
            let (strides, len) = dense(frame.spans, &order, |row| row);
            let mut moving = (0..order.len()).filter(|&axis| frame.spans[axis] > 1);
            if !moving.all(|axis| strides[axis] == output_strides[axis]) {
                return None;
            }
            let line = LINE_BYTES / g.tensor(tensor).dtype.size() as i64;
            (strides, len + 2 * line, g.mod_by(start, line))
        } else {
            // A row of an odd number of 32-bit words puts a column's elements in different banks.
            let per_word = (4 / dtype.size() as i64).max(1);
            let pitch = |row: i64| (ceil_div(row, per_word) | 1) * per_word;
            let (strides, len) = dense(frame.spans, &order, pitch);
            (strides, len, zero)
        };
        Some(Staging {
            tensor,
            space: self.new_shared(dtype, len),
            output_strides,
            strides,
            start,
            shift,
        })
    }

    /// Moves the staged element at `slot` to `address` in the output.
    fn drain(
        &mut self,
        g: &mut Graph,
        staging: &Staging,
        ready: Id,
        from: Place,
        address: Id,
    ) -> Vec<Id> {
        let dtype = g.tensor(staging.tensor).dtype;
        let read = Definition::Read(from, Some(ready));
        let value = self.define(g, read, Type::of(dtype), Interval::of(dtype));
        let to = Place::new(g, Space::Global(staging.tensor), address, from.guard);
        Vec::from_iter(self.store(g, staging.tensor, to, value))
    }

    fn drain_in_order(
        &mut self,
        g: &mut Graph,
        frame: &Frame,
        staging: &Staging,
        ready: Id,
        width: i64,
    ) -> Vec<Id> {
        let order = descending(&staging.output_strides);
        let extents = permuted(frame.spans, &order);
        let mut tile = vec![1; order.len()];
        tile.last_mut().into_iter().for_each(|last| *last = width);
        let tiling = Tiling { extents, tile };
        self.for_each_shared(g, frame.copiers, &tiling, &mut |this, g, point| {
            let point = Point {
                coordinates: restored(&point.coordinates, &order),
                valid: point.valid,
            };
            let (bindings, mut valid) = frame.locate(g, &point);
            let slot = dot(g, staging.shift, &point.coordinates, &staging.strides);
            let address = if g.tensor(staging.tensor).has_lengths() {
                let index = this.group.sinks[0].index();
                let index = this.at(&bindings, |this| this.values(g, index));
                let to = this.element(g, staging.tensor, &index, valid);
                valid = to.guard;
                g.offset(to.base, to.offset)
            } else {
                dot(
                    g,
                    staging.start,
                    &point.coordinates,
                    &staging.output_strides,
                )
            };
            let from = Place::new(g, staging.space, slot, valid);
            this.drain(g, staging, ready, from, address)
        })
    }

    /// Slots are congruent to their addresses modulo a line, so both sides of a copy are aligned.
    fn drain_aligned(
        &mut self,
        g: &mut Graph,
        frame: &Frame,
        staging: &Staging,
        ready: Id,
    ) -> Vec<Id> {
        let size = g.tensor(staging.tensor).dtype.size() as i64;
        let (width, line) = (VECTOR_BYTES / size, LINE_BYTES / size);
        let line_number = g.div_by(staging.start, line);
        let line_start = g.scale(line_number, line);
        let mut last = Vec::new();
        for ((axis, &origin), &span) in frame.axes.iter().zip(&frame.origin).zip(frame.spans) {
            let left = g.linear(&[(origin, -1)], axis.extent(g) - 1);
            last.push(g.with_constant(IntOp::Min, left, span - 1));
        }
        let last = dot(g, staging.shift, &last, &staging.strides);
        let end = g.offset(last, 1);
        let rounded_up = g.offset(staging.shift, width - 1);
        let (first_full, after_full) = (g.div_by(rounded_up, width), g.div_by(end, width));
        let copy = |this: &mut Self, g: &mut Graph, slot: Id, conditions: &[Id]| {
            let valid = g.all(conditions.iter().copied());
            let address = g.add(line_start, slot);
            let from = Place::new(g, staging.space, slot, valid);
            this.drain(g, staging, ready, from, address)
        };
        let between = |g: &mut Graph, low: Id, x: Id, end: Id| {
            let (above, short) = (g.sub(x, low), g.sub(end, x));
            let ends = [g.at_least(above, 0), g.at_least(short, 1)];
            g.all(ends)
        };

        let vectors = Tiling {
            extents: vec![g.range(after_full).high.max(1) * width],
            tile: vec![width],
        };
        let mut effects =
            self.for_each_shared(g, frame.copiers, &vectors, &mut |this, g, point| {
                let slot = point.coordinates[0];
                let vector = g.div_by(slot, width);
                let full = between(g, first_full, vector, after_full);
                copy(this, g, slot, &[point.valid, full])
            });
        // The ends that fill no vector go one element a thread.
        let lane = frame.copiers.lane;
        let few = g.below(lane, width);
        let body_start = g.scale(first_full, width);
        let head = g.add(staging.shift, lane);
        let head_end = g.int_op(IntOp::Min, body_start, end);
        let in_head = between(g, staging.shift, head, head_end);
        effects.extend(copy(self, g, head, &[few, in_head]));
        let tail = g.linear(&[(after_full, width), (lane, 1)], 0);
        let in_tail = between(g, body_start, tail, end);
        effects.extend(copy(self, g, tail, &[few, in_tail]));
        effects
    }
}
