//! Kernels in which each block computes a box, staging its input or output in shared memory.

use super::points::{Lanes, Point, Tiling, bind};
use super::{Definition, Lowering};
use crate::ir::{Graph, Id, IntOp, Interval, Substitution, TensorId, Type, Var, ceil_div, gcd};
use crate::kernel::{Place, Space, Statement};
use crate::schedule::access::Access;
use crate::schedule::form::{Axis, Blocks, Drain, Loops};
use crate::target::{LINE_BYTES, VECTOR_BYTES};

/// Copies are unrolled this far, so that their reads are in flight together.
const UNROLLED_COPIES: i64 = 8;
/// Small tiles of computation are unrolled until a thread has about this many points.
const UNROLLED_POINTS: i64 = 32;

/// A box of one tensor, in shared memory with zeros where it overhangs.
pub struct StagedTile {
    tensor: TensorId,
    space: Space,
    starts: Vec<Id>,
    sizes: Vec<i64>,
    strides: Vec<i64>,
    /// If it is instead a run of the tensor's memory, with no zeros: the slot of the box's corner.
    shift: Option<Id>,
    ready: Id,
}

/// The block's box.
struct Frame<'a> {
    axes: &'a [Axis],
    spans: &'a [i64],
    origin: Vec<Id>,
    copiers: Lanes,
}

impl Frame<'_> {
    /// The variables at a point of the box, and whether that is within the group's rows.
    fn locate(&self, g: &mut Graph, point: &Point) -> (Vec<(Var, Id)>, Id) {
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

fn dot(g: &mut Graph, first: Id, coordinates: &[Id], strides: &[i64]) -> Id {
    let terms = coordinates.iter().copied().zip(strides.iter().copied());
    g.linear(&terms.chain([(first, 1)]).collect::<Vec<_>>(), 0)
}

/// Positions of `keys`, the largest key first.
fn descending(keys: &[i64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(keys[axis]));
    order
}

fn permuted<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis]).collect()
}

/// The inverse of [`permuted`].
fn restored<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    let mut original = items.to_vec();
    for (&axis, &item) in order.iter().zip(items) {
        original[axis] = item;
    }
    original
}

/// The strides and length of a dense box in `order`, whose rows `pitch` may lengthen.
fn dense(sizes: &[i64], order: &[usize], pitch: impl Fn(i64) -> i64) -> (Vec<i64>, i64) {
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

    /// The corner and sizes of the part of `tensor` that the box reads, if that is a box.
    fn footprint(
        &self,
        g: &mut Graph,
        frame: &Frame,
        tensor: TensorId,
    ) -> Option<Vec<(Id, Interval)>> {
        let locals: Vec<Var> = frame.spans.iter().map(|&span| g.new_var(span)).collect();
        let point = Point {
            coordinates: locals.iter().map(|&local| g.var(local)).collect(),
            valid: g.bool(true),
        };
        let mut anywhere = Substitution::new(frame.locate(g, &point).0);
        let of_block: Vec<Var> = frame
            .origin
            .iter()
            .flat_map(|&at| g.free_vars(at))
            .copied()
            .collect();
        let mut found: Option<Vec<(Id, Interval)>> = None;
        let loads = Access::loads(g, self.memory, &self.group.values());
        for load in loads.iter().filter(|load| load.tensor == tensor) {
            let mut axes = Vec::new();
            for &at in &load.index {
                let at = anywhere.apply(g, at);
                let mut fixed = g.as_linear(at).terms;
                let by_block = |id: Id| g.free_vars(id).iter().all(|var| of_block.contains(var));
                fixed.retain(|&(term, _)| by_block(term) && !g.reads_data(term));
                let corner = g.linear(&fixed, 0);
                let local = g.sub(at, corner);
                axes.push((corner, g.range(local)));
            }
            for (axis, (corner, reach)) in axes.iter_mut().zip(found.iter().flatten()) {
                *axis = (axis.0 == *corner).then(|| (*corner, reach.union(axis.1)))?;
            }
            found = Some(axes);
        }
        found
    }

    fn stage_input(
        &mut self,
        g: &mut Graph,
        frame: &Frame,
        tensor: TensorId,
    ) -> Option<StagedTile> {
        let mut footprint = self.footprint(g, frame, tensor)?;
        let modest = Interval::new(-(1 << 16), 1 << 16);
        if !footprint.iter().all(|(_, reach)| reach.within(modest)) {
            return None;
        }
        let (dtype, layout) = (g.tensor(tensor).dtype, self.memory.layout(g, tensor));
        let order = descending(&layout.strides);
        let last = *order.last()?;
        let corner = g.as_linear(footprint[last].0);
        let widest = (layout.alignment / dtype.size()).max(1) as i64;
        let aligned = gcd(widest, g.tensor(tensor).shape[last]);
        let width = corner
            .terms
            .iter()
            .fold(aligned, |width, &(_, k)| gcd(width, k));
        if width < widest
            && let Some(run) = self.stage_run(g, frame, tensor, &footprint)
        {
            return Some(run);
        }
        let reach = &mut footprint[last].1;
        reach.low = reach.low.div_euclid(width) * width;
        reach.high = reach.high.div_euclid(width) * width + width - 1;

        let sizes: Vec<i64> = footprint.iter().map(|(_, r)| r.high - r.low + 1).collect();
        let starts: Vec<Id> = footprint
            .iter()
            .map(|&(at, r)| g.offset(at, r.low))
            .collect();
        let vector = VECTOR_BYTES / dtype.size() as i64;
        let (strides, len) = dense(&sizes, &order, |row| ceil_div(row, vector) * vector);
        if len > 1 << 16 {
            return None;
        }
        let space = self.new_shared(dtype, len);
        let mut tile = vec![1; sizes.len()];
        *tile.last_mut()? = width;
        let extents = permuted(&sizes, &order);
        let tiling = Tiling { extents, tile };
        let copies = self.for_each_shared(g, frame.copiers, &tiling, &mut |this, g, point| {
            let local = restored(&point.coordinates, &order);
            let index: Vec<Id> = local
                .iter()
                .zip(&starts)
                .map(|(&a, &b)| g.add(a, b))
                .collect();
            let value = this.load(g, tensor, &index);
            let zero = g.int(0);
            let slot = dot(g, zero, &local, &strides);
            let place = Place::new(g, space, slot, point.valid);
            Vec::from_iter(this.write(g, place, value))
        });
        Some(StagedTile {
            tensor,
            space,
            starts,
            sizes,
            strides,
            shift: None,
            ready: self.effect(g, Definition::Barrier(copies)),
        })
    }

    /// A box of whole rows is a run of memory, which aligned vectors cover however long the rows are.
    fn stage_run(
        &mut self,
        g: &mut Graph,
        frame: &Frame,
        tensor: TensorId,
        footprint: &[(Id, Interval)],
    ) -> Option<StagedTile> {
        let (dtype, layout) = (g.tensor(tensor).dtype, self.memory.layout(g, tensor));
        let (vector, span) = (
            VECTOR_BYTES / dtype.size() as i64,
            self.memory.span(g, tensor),
        );
        let sizes = Vec::from_iter(
            footprint
                .iter()
                .map(|(_, reach)| reach.high - reach.low + 1),
        );
        let steps = sizes
            .iter()
            .zip(&layout.strides)
            .map(|(size, stride)| (size - 1).saturating_mul(*stride));
        let len = ceil_div(steps.fold(vector, i64::saturating_add).min(1 << 17), vector) * vector;
        let is_dense = len
            <= sizes
                .iter()
                .fold(2 * vector, |all, &size| all.saturating_mul(size))
                / vector
                * 3
                / 4
            && len <= 1 << 16;
        (is_dense
            && span % vector == 0
            && layout.alignment as i64 >= VECTOR_BYTES
            && !g.tensor(tensor).has_lengths())
        .then_some(())?;

        let starts = Vec::from_iter(footprint.iter().map(|&(at, reach)| g.offset(at, reach.low)));
        let zero = g.int(0);
        let corner = dot(g, zero, &starts, &layout.strides);
        let (first, space) = (g.div_by(corner, vector), self.new_shared(dtype, len));
        let tiling = Tiling {
            extents: vec![len],
            tile: vec![vector],
        };
        let copies = self.for_each_shared(g, frame.copiers, &tiling, &mut |this, g, point| {
            let slot = point.coordinates[0];
            let address = g.linear(&[(first, vector), (slot, 1)], 0);
            let which = g.div_by(address, vector);
            let exists = g.in_range(which, span / vector);
            let from = Place::new(g, Space::Global(tensor), address, exists);
            let (value, to) = (
                this.read(g, tensor, from, None),
                Place::new(g, space, slot, point.valid),
            );
            Vec::from_iter(this.write(g, to, value))
        });
        Some(StagedTile {
            tensor,
            space,
            starts,
            sizes,
            strides: layout.strides,
            shift: Some(g.mod_by(corner, vector)),
            ready: self.effect(g, Definition::Barrier(copies)),
        })
    }

    /// The element from shared memory, if it is certain to be there.
    pub(super) fn load_staged(
        &mut self,
        g: &mut Graph,
        tensor: TensorId,
        index: &[Id],
    ) -> Option<Id> {
        let tile = self.staged.as_ref().filter(|tile| tile.tensor == tensor)?;
        let mut local = Vec::with_capacity(index.len());
        for ((&at, &start), &size) in index.iter().zip(&tile.starts).zip(&tile.sizes) {
            let at = g.sub(at, start);
            local.push(
                g.range(at)
                    .within(Interval::new(0, size - 1))
                    .then_some(at)?,
            );
        }
        let (shift, inside) = match tile.shift {
            Some(shift) => (shift, g.in_bounds(tensor, index)),
            None => (g.int(0), g.bool(true)),
        };
        let slot = dot(g, shift, &local, &tile.strides);
        let place = Place::new(g, tile.space, slot, inside);
        Some(self.read(g, tensor, place, Some(tile.ready)))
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
