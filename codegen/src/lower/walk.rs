//! The order and the tiles in which a team walks a row.

use super::Lowering;
use super::points::{Point, Tiling, bind};
use crate::ir::{Comparison, Graph, Id, Var, gcd};
use crate::schedule::access::Access;
use crate::schedule::form::{Axis, SHORTEST_PEELED, Teams};
use crate::target::VECTOR_BYTES;

/// A part of a walk, which takes one tile throughout.
pub struct Leg {
    pub tiling: Tiling,
    axes: Vec<Axis>,
    /// The start and the length of a run of the only axis that this leg skips.
    gap: Option<(Id, Id)>,
}

impl Leg {
    fn whole(g: &Graph, axes: Vec<Axis>) -> Leg {
        Leg {
            tiling: Tiling::of(g, &axes),
            axes,
            gap: None,
        }
    }

    fn with_gap(axis: Axis, length: i64, gap: (Id, Id)) -> Leg {
        let (extents, tile) = (vec![length], vec![axis.tile]);
        Leg {
            tiling: Tiling { extents, tile },
            axes: vec![axis],
            gap: Some(gap),
        }
    }

    /// The value of each walked variable at a point.
    pub fn bind(&self, g: &mut Graph, point: &Point) -> Vec<(Var, Id)> {
        let Some((start, length)) = self.gap else {
            return bind(g, &self.axes, &point.coordinates);
        };
        let at = point.coordinates[0];
        let before = g.compare(Comparison::Less, at, start);
        let further = g.add(at, length);
        let at = g.select(before, at, further);
        bind(g, &self.axes, &[at])
    }
}

impl Lowering<'_> {
    /// Orders and tiles the variables that a team shares out. Walks of one row get the same legs,
    /// and so the same reads, which the row's passes then share.
    pub(super) fn walk(
        &mut self,
        g: &mut Graph,
        shape: Teams,
        vars: &[Var],
        values: &[Id],
    ) -> Vec<Leg> {
        let loads = Access::loads(g, self.memory, values);
        let mut moved = Vec::from_iter(loads.iter().filter(|load| load.moves_with(g, vars)));
        let largest = moved.first().map_or(0, |load| load.bytes);
        moved.retain(|load| load.bytes == largest);
        let runs_along = |var: Var| moved.iter().any(|load| load.stride(g, var) == 1.0);
        let along = |load: &&Access| vars.iter().any(|&var| load.stride(g, var) == 1.0);
        let main = moved.iter().copied().find(along).or(moved.first().copied());
        let mut vars = main.map_or(vars.to_vec(), |load| load.order(g, vars));
        // A tile's other side lies along the variable that another large tensor runs along.
        if let ([others @ .., _], 2..) = (&mut vars[..], shape.tile[0]) {
            others.sort_by_key(|&var| runs_along(var));
        }
        if let ([rest @ .., y, x], [height @ (2..), width]) = (&vars[..], shape.tile) {
            let axes = vec![
                Axis::new(rest, 1),
                Axis::new(&[*y], height.min(g.extent(*y))),
                Axis::new(&[*x], width.min(g.extent(*x))),
            ];
            return vec![Leg::whole(g, axes)];
        }
        let (width, terms) = (shape.tile[1], g.points(&vars));
        let peels = terms % width != 0 && terms >= SHORTEST_PEELED * width;
        let main = main.filter(|_| peels);
        let Some(head) = main.and_then(|main| self.unaligned_head(g, main, &vars, width)) else {
            return vec![Leg::whole(g, vec![Axis::new(&vars, gcd(width, terms))])];
        };
        // As many whole vectors as fit after any head, and then the elements on either side.
        let middle = (terms - g.range(head).high) / width * width;
        let gaps = [(g.int(0), head), (head, g.int(middle))];
        vec![
            Leg::with_gap(Axis::new(&vars, width), middle, gaps[0]),
            Leg::with_gap(Axis::new(&vars, 1), terms - middle, gaps[1]),
        ]
    }

    /// How many elements of this row come before an aligned vector, if `vars` walk a run of memory.
    fn unaligned_head(
        &mut self,
        g: &mut Graph,
        load: &Access,
        vars: &[Var],
        width: i64,
    ) -> Option<Id> {
        let layout = self.memory.layout(g, load.tensor);
        let mut terms: Vec<(Id, i64)> = load.index.iter().copied().zip(layout.strides).collect();
        terms.push((g.flatten_vars(vars), -1));
        let start = g.linear(&terms, 0);
        let before = g.scale(start, -1);
        let head = g.mod_by(before, width);
        // Stepping through rows, a lane must keep its columns.
        let of_team = (g.free_vars(head).iter()).all(|var| self.group.rows.contains(var));
        (of_team && layout.alignment as i64 >= VECTOR_BYTES && !g.reads_data(head))
            .then(|| self.value(g, head))
    }
}
