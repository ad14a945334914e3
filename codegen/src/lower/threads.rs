//! Kernels in which each thread computes one tile by itself.

use super::Lowering;
use super::points::{Point, Tiling, bind};
use crate::ir::{Graph, Id, Var, ceil_div};
use crate::kernel::Statement;
use crate::schedule::form::{Axis, Loops};
use crate::target::WARP;

/// The tiles whose last coordinate starts at `start`.
struct Region {
    tiling: Tiling,
    start: i64,
    run: Option<i64>,
}

impl Region {
    /// The radices of a thread's number, slowest first.
    fn radices(&self) -> Vec<i64> {
        let mut radices = self.tiling.counts();
        if let (Some(run), [.., across, along]) = (self.run, &mut radices[..]) {
            (*across, *along) = (ceil_div(*along, run), *across);
            radices.push(run);
        }
        radices
    }

    fn threads(&self) -> i64 {
        self.radices().into_iter().fold(1, i64::saturating_mul)
    }

    fn points(&self, g: &mut Graph, thread: Id) -> Vec<Point> {
        let mut numbers = g.unflatten(thread, &self.radices());
        if let (Some(run), &[.., which_run, across, in_run]) = (self.run, &numbers[..]) {
            numbers.truncate(numbers.len() - 3);
            numbers.extend([across, g.linear(&[(which_run, run), (in_run, 1)], 0)]);
        }
        let always = g.bool(true);
        let mut points = self.tiling.points(g, &numbers, always);
        for last in points.iter_mut().filter_map(|p| p.coordinates.last_mut()) {
            *last = g.offset(*last, self.start);
        }
        points
    }
}

/// The whole, or an interior of full tiles and a border of single points. The interior then needs
/// no guard on each element, which would keep its accesses from being vectors.
fn regions(g: &Graph, axes: &[Axis], run: Option<i64>) -> Vec<Region> {
    let whole = Tiling::of(g, axes);
    let run = run.filter(|_| axes.len() > 1);
    let only_last_moves = whole.counts().iter().rev().skip(1).all(|&count| count == 1);
    let (extent, tile) = axes
        .last()
        .map_or((1, 1), |axis| (axis.extent(g), axis.tile));
    let region = |start: i64, extent: i64, tile: i64| {
        let mut tiling = whole.clone();
        if let Some(last) = axes.len().checked_sub(1) {
            (tiling.extents[last], tiling.tile[last]) = (extent, tile);
        }
        Region { tiling, start, run }
    };
    let left = extent % tile;
    if only_last_moves && left != 0 && extent > tile {
        // A border of any length is a whole tile's worth of threads, so that it is one kernel.
        vec![
            region(0, extent - left, tile),
            region(extent - left, tile, 1),
        ]
    } else {
        vec![region(0, extent, tile)]
    }
}

impl Lowering<'_> {
    pub(super) fn by_threads(
        &mut self,
        g: &mut Graph,
        schedule: &Loops,
        run: Option<i64>,
        thread: Var,
    ) -> Option<(Var, Vec<Statement>)> {
        let regions = regions(g, &schedule.axes, run);
        let warps = regions
            .iter()
            .map(|region| ceil_div(region.threads(), WARP));
        let warps = warps.fold(0, i64::saturating_add);
        let block = g.new_var(ceil_div(warps, schedule.threads / WARP));
        let global = g.flatten_vars(&[block, thread]);
        let (mut body, mut first) = (Vec::new(), 0);
        for region in regions {
            let var = g.new_var(region.threads());
            let number = g.var(var);
            let mut effects = Vec::new();
            for point in region.points(g, number) {
                let mut valid = point.valid;
                if let Some((axis, &last)) = schedule.axes.last().zip(point.coordinates.last()) {
                    let inside = g.below(last, axis.extent(g));
                    valid = g.and(valid, inside);
                }
                let bindings = bind(g, &schedule.axes, &point.coordinates);
                for sink in &self.group.sinks {
                    effects.extend(self.at(&bindings, |this| this.sink(g, sink, valid)));
                }
            }
            let value = g.offset(global, -first);
            body.push(Statement::Let(value));
            body.push(Statement::Region {
                var,
                value,
                limit: g.int(g.extent(var)),
                body: self.statements(g, &effects)?,
            });
            first += ceil_div(region.threads(), WARP).checked_mul(WARP)?;
        }
        Some((block, body))
    }
}
