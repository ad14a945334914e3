//! Copying the part of an input that a block's box reads into shared memory.

use super::blocks::{Frame, dense, descending, dot, permuted, restored};
use super::points::{Point, Tiling};
use super::{Definition, Lowering};
use crate::ir::{Graph, Id, Interval, Substitution, TensorId, Var, ceil_div, gcd};
use crate::kernel::{Place, Space};
use crate::schedule::access::Access;
use crate::target::VECTOR_BYTES;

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

impl Lowering<'_> {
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

    pub(super) fn stage_input(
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
        // The run also holds what lies between the box's rows, which may add half.
        let points = sizes.iter().copied().fold(1, i64::saturating_mul);
        let is_dense = len <= points.saturating_mul(3) / 2 && len <= 1 << 16;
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
}
