//! Walking a box of points in tiles, alone or shared out among lanes.

use super::Lowering;
use super::reduce::State;
use super::walk::Leg;
use crate::ir::{Fold, Graph, Id, IntOp, Rule, Var, ceil_div};
use crate::schedule::form::Axis;

/// One point of a tile.
pub struct Point {
    pub coordinates: Vec<Id>,
    /// False where the tile overhangs the box.
    pub valid: Id,
}

/// A box, and the tile in which it is walked.
#[derive(Clone, Debug)]
pub struct Tiling {
    pub extents: Vec<i64>,
    pub tile: Vec<i64>,
}

impl Tiling {
    pub fn of(g: &Graph, axes: &[Axis]) -> Tiling {
        Tiling {
            extents: axes.iter().map(|axis| axis.extent(g)).collect(),
            tile: axes.iter().map(|axis| axis.tile).collect(),
        }
    }

    pub fn counts(&self) -> Vec<i64> {
        let axes = self.extents.iter().zip(&self.tile);
        axes.map(|(&extent, &tile)| ceil_div(extent, tile))
            .collect()
    }

    pub fn tiles(&self) -> i64 {
        self.counts().into_iter().fold(1, i64::saturating_mul)
    }

    /// The points of the tile that is `numbers` along each axis, the last fastest.
    pub fn points(&self, g: &mut Graph, numbers: &[Id], valid: Id) -> Vec<Point> {
        let coordinates = Vec::new();
        let mut points = vec![Point { coordinates, valid }];
        for ((&number, &tile), &extent) in numbers.iter().zip(&self.tile).zip(&self.extents) {
            let along = |step| {
                let at = g.linear(&[(number, tile)], step);
                (at, g.below(at, extent))
            };
            let along: Vec<(Id, Id)> = (0..tile).map(along).collect();
            let mut longer = Vec::with_capacity(points.len() * along.len());
            for point in &points {
                for &(at, inside) in &along {
                    longer.push(Point {
                        coordinates: [&point.coordinates[..], &[at]].concat(),
                        valid: g.and(point.valid, inside),
                    });
                }
            }
            points = longer;
        }
        points.retain(|point| g.as_bool(point.valid) != Some(false));
        points
    }

    /// The points of the tile at a row-major position.
    pub fn points_at(&self, g: &mut Graph, position: Id, valid: Id) -> Vec<Point> {
        let numbers = g.unflatten(position, &self.counts());
        self.points(g, &numbers, valid)
    }
}

/// The value of each variable of `axes` at the given coordinates.
pub fn bind(g: &mut Graph, axes: &[Axis], coordinates: &[Id]) -> Vec<(Var, Id)> {
    let mut bindings = Vec::new();
    for (axis, &at) in axes.iter().zip(coordinates) {
        let sizes: Vec<i64> = axis.vars.iter().map(|&var| g.extent(var)).collect();
        bindings.extend(axis.vars.iter().copied().zip(g.unflatten(at, &sizes)));
    }
    bindings
}

/// Threads that take the tiles of a box in turn.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub lane: Id,
    pub count: i64,
    pub unrolled_steps: i64,
}

impl Lanes {
    /// All of one lane's points, if its steps are few enough to unroll.
    fn unrolled(self, g: &mut Graph, tiling: &Tiling) -> Option<Vec<Point>> {
        let steps = ceil_div(tiling.tiles(), self.count);
        let points = |step: i64| {
            let step = g.int(step);
            self.points_if_any(g, tiling, step)
        };
        (steps <= self.unrolled_steps.max(1)).then(|| (0..steps).flat_map(points).collect())
    }

    /// The points of a step that every lane takes, though the last may have none for some.
    fn points_if_any(self, g: &mut Graph, tiling: &Tiling, step: Id) -> Vec<Point> {
        let position = g.linear(&[(self.lane, 1), (step, self.count)], 0);
        let valid = g.below(position, tiling.tiles());
        Self::points_within(g, tiling, position, valid)
    }

    /// The position is clamped, which tells the simplifier that the tile is inside the box.
    fn points_within(g: &mut Graph, tiling: &Tiling, position: Id, valid: Id) -> Vec<Point> {
        let position = g.with_constant(IntOp::Min, position, tiling.tiles() - 1);
        tiling.points_at(g, position, valid)
    }

    fn steps(self, g: &mut Graph, tiling: &Tiling) -> Id {
        let left = g.linear(&[(self.lane, -1)], tiling.tiles() + self.count - 1);
        g.div_by(left, self.count)
    }

    fn points_of_step(self, g: &mut Graph, tiling: &Tiling, step: Id) -> Vec<Point> {
        let position = g.linear(&[(self.lane, 1), (step, self.count)], 0);
        let always = g.bool(true);
        Self::points_within(g, tiling, position, always)
    }
}

impl Lowering<'_> {
    /// The effects of `visit` at every point of a box, shared out among lanes.
    pub(super) fn for_each_shared(
        &mut self,
        g: &mut Graph,
        lanes: Lanes,
        tiling: &Tiling,
        visit: &mut dyn FnMut(&mut Self, &mut Graph, &Point) -> Vec<Id>,
    ) -> Vec<Id> {
        let mut visit_all = |this: &mut Self, g: &mut Graph, points: Vec<Point>| {
            let effects = points.iter().flat_map(|point| visit(this, g, point));
            effects.collect::<Vec<Id>>()
        };
        if let Some(points) = lanes.unrolled(g, tiling) {
            return visit_all(self, g, points);
        }
        // No lane may leave if a point takes part in the reductions of a row or of a piece.
        let has_pieces = self
            .group
            .sinks
            .iter()
            .any(|sink| sink.as_pieces(g).is_some());
        let together = self.team.is_some() && (self.group.serial.is_some() || has_pieces);
        let steps = match together {
            true => g.int(ceil_div(tiling.tiles(), lanes.count)),
            false => lanes.steps(g, tiling),
        };
        vec![self.each(g, steps, |this, g, step| {
            let points = match together {
                true => lanes.points_if_any(g, tiling, step),
                false => lanes.points_of_step(g, tiling, step),
            };
            visit_all(this, g, points)
        })]
    }

    /// The state after one lane's terms on a leg of a fold's walk.
    pub(super) fn fold_share(
        &mut self,
        g: &mut Graph,
        lanes: Lanes,
        leg: &Leg,
        fold: &Fold,
        so_far: State,
    ) -> State {
        let tiling = &leg.tiling;
        let take_all = |this: &mut Self, g: &mut Graph, points: Vec<Point>, so_far: State| {
            if let Rule::Winner(op) = fold.rule {
                let terms = points.iter().map(|point| (leg.bind(g, point), point.valid));
                let terms = terms.collect();
                return this.contest(g, fold, op, terms, so_far);
            }
            points.iter().fold(so_far, |so_far, point| {
                let bindings = leg.bind(g, point);
                this.at(&bindings, |this| this.step(g, fold, so_far, point.valid))
            })
        };
        if let Some(points) = lanes.unrolled(g, tiling) {
            return take_all(self, g, points, so_far);
        }
        let steps = lanes.steps(g, tiling);
        self.carry(g, fold, steps, so_far, |this, g, step, so_far| {
            let points = lanes.points_of_step(g, tiling, step);
            take_all(this, g, points, so_far)
        })
    }
}
