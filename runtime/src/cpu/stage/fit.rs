//! The shape of a stage's tile. It follows from the sizes alone, so no result depends on the threads.

use opforge_codegen::ir::{Graph, Id, Node, Type, Var};

use super::run::TASK;
use crate::cpu::code::{Code, PER_TILE, Shape};
use crate::cpu::columns;
use crate::cpu::lower::Lowered;

/// Lanes in a tile, which are enough to outweigh dispatch.
pub const TILE: usize = 4096;
/// The first-level cache. A tile has down to a quarter of the lanes, for its registers to fit that.
const CACHED_BYTES: usize = 48 << 10;
/// How many times larger a tile may be that fills no register.
const IN_PLACE: usize = 8;
/// The widest tile when there are many rows.
const WIDE: usize = 1024;
/// The widest tile when each column is read from a cache line of its own.
const TRANSPOSING: usize = 64;
/// With fewer bands of rows than this, the threads share single rows.
const FEW_BANDS: usize = 8;
/// The fewest and the most rows of a scan in one tile.
const WALKS: [usize; 2] = [64, 256];
/// What starting an instruction costs, in lanes of a plain one.
pub const DISPATCH: f64 = 256.0;
/// Likewise for starting a row.
const ROW_START: f64 = 48.0;

/// What the points of a stage are like.
pub struct Layout<'a> {
    /// The groups of rows, and the rows and the columns of each.
    pub sizes: [usize; 3],
    code: &'a Lowered,
    pub transposes: bool,
    /// The width at which starting rows costs as much as what all rows share, in a tile of one lane.
    balance: f64,
    /// Whether all that fills a tile is rows of memory, which are reduced where they lie.
    is_read_in_place: bool,
    /// Roughly how many lanes are computed for each point.
    steps: f64,
}

impl<'a> Layout<'a> {
    pub fn new(
        graph: &Graph,
        (rows, outer): (&[Var], usize),
        columns: &[Var],
        code: &'a Lowered,
        steps: f64,
    ) -> Self {
        let (mut of_rows, mut of_columns) = (1.0, 0.0);
        for result in Code::results(&code.blocks[PER_TILE]) {
            match result.shape {
                Shape::FULL => of_rows += ROW_START,
                Shape::COLUMNS => of_columns += (result.size as f64 / 3.0).max(1.0),
                _ => {}
            }
        }
        Layout {
            sizes: [&rows[..outer], &rows[outer..], columns]
                .map(|vars| graph.points(vars) as usize),
            code,
            transposes: false,
            balance: (of_rows / of_columns).sqrt(),
            is_read_in_place: columns.is_empty()
                && code.reduced_width >= WIDE / 4
                && Code::only_reads_rows(&code.blocks),
            steps,
        }
    }

    /// Its rows and its columns.
    pub fn tile(&self) -> [usize; 2] {
        let fits = |&[height, width]: &[usize; 2]| {
            Code::bytes_for(
                &self.code.blocks,
                height,
                width.max(self.code.reduced_width),
            ) <= CACHED_BYTES
        };
        if self.is_read_in_place {
            return self.tile_of(IN_PLACE * TILE);
        }
        // The more rows, the fewer times that what they share is computed.
        if self.balance * (TILE as f64).sqrt() < WIDE as f64 / 4.0 {
            return self.tile_of(TILE);
        }
        let mut larger = [1, 2].into_iter().map(|parts| self.tile_of(TILE / parts));
        larger.find(fits).unwrap_or_else(|| self.tile_of(TILE / 4))
    }

    fn tile_of(&self, lanes: usize) -> [usize; 2] {
        let [groups, rows, columns] = self.sizes;
        let widest = match self.transposes {
            _ if rows == 1 => lanes,
            true => TRANSPOSING,
            false => {
                let balanced = (self.balance * (lanes as f64).sqrt()).min(WIDE as f64) as usize;
                balanced
                    .max(TRANSPOSING)
                    .max(lanes / rows)
                    .next_power_of_two()
                    .min(lanes)
            }
        };
        let mut width = even_part(columns, widest);
        let mut height = even_part(rows, (lanes / width.max(self.code.reduced_width)).max(1));
        let bands = |height: usize| groups.saturating_mul(rows.div_ceil(height));
        // Few tiles that each take long are cut down, to give all threads some.
        let heavy = groups as f64 * rows as f64 * columns as f64 * self.steps > 8.0 * TASK;
        while heavy
            && bands(height).saturating_mul(if height == 1 {
                columns.div_ceil(width)
            } else {
                1
            }) < FEW_BANDS
        {
            match height {
                _ if height * width.max(self.code.reduced_width) < lanes / 4
                    && width == columns =>
                {
                    break;
                }
                1 if width < lanes / 4 => break,
                1 => width = even_part(width, width / 2),
                _ => height = height.div_ceil(2),
            }
        }
        [height, width]
    }

    /// Likewise for a scan, whose tile takes all the steps of its rows.
    pub fn walking_tile(&self) -> [usize; 2] {
        let [_, rows, columns] = self.sizes;
        let width = even_part(columns, TILE);
        // Unlike a reduction's, a scan's steps are in one order whatever the tile.
        let shared = rows
            .div_ceil(rayon::current_num_threads())
            .max(WALKS[0].div_ceil(width))
            .min(WALKS[1]);
        [
            even_part(
                rows,
                (TILE / width.max(self.code.reduced_width)).clamp(1, shared),
            ),
            width,
        ]
    }
}

/// The size of the parts when `len` is cut into as few nearly equal ones of at most `most`.
pub fn even_part(len: usize, most: usize) -> usize {
    let part = len.div_ceil(len.div_ceil(most));
    // Whole vectors leave no lanes to a scalar loop.
    if most >= 64 {
        part.next_multiple_of(16).min(most).min(len)
    } else {
        part
    }
}

/// Whether some load takes each value of `var` from another cache line.
pub fn transposes(graph: &Graph, value: Id, var: Var) -> bool {
    let positions = columns::positions_read(graph, &[value]).into_iter();
    let mut strides = positions.filter_map(|at| columns::stride_along(graph, at, var));
    strides.any(|stride| stride.unsigned_abs() >= 16)
}

/// How many steps a loop is likely to take. Counts from data are taken as short.
pub fn likely_count(graph: &Graph, (var, count): (Var, Id)) -> f64 {
    match graph.is_known_at_launch(count) {
        true => graph.extent(var) as f64,
        false => graph.extent(var).min(16) as f64,
    }
}

/// Roughly how many times a point's share of the code runs.
pub fn steps_per_point(graph: &Graph, value: Id) -> f64 {
    let steps = graph
        .reachable(&[value])
        .into_iter()
        .map(|id| match graph.node(id) {
            Node::Fold(fold, _) => fold
                .over
                .iter()
                .map(|&over| likely_count(graph, over))
                .product(),
            _ => 1.0 / 16.0,
        });
    1.0 + steps.sum::<f64>()
}

/// How many of the first of `rows` are best kept the same throughout a tile. What depends on them and
/// on the columns is then computed for one row, as an image's sampling points are for all its channels.
pub fn outer_vars(
    graph: &Graph,
    roots: &[Id],
    loops: &[(Var, Id)],
    rows: &[Var],
    columns: &[Var],
) -> usize {
    if columns.is_empty() {
        return 0;
    }
    let (nodes, mut loops) = (graph.reachable(roots), loops.to_vec());
    loops.extend(
        nodes
            .iter()
            .filter_map(|&id| graph.as_fold(id))
            .flat_map(|fold| fold.over.iter().copied()),
    );
    loops.sort_unstable_by_key(|over| over.0);
    loops.dedup_by_key(|over| over.0);
    let count_of = |var: &Var| {
        loops
            .binary_search_by_key(var, |over| over.0)
            .map_or(1.0, |at| likely_count(graph, loops[at]))
    };
    let along = |id: Id, vars: &[Var]| vars.iter().filter(|&&var| graph.mentions(id, var)).count();
    let width = graph.points(columns) as f64;
    // That of one row.
    let cost = |outer: usize| {
        let inner = &rows[outer..];
        let (height, is_full) = (graph.points(inner) as f64, |id: Id| {
            along(id, inner) > 0 && along(id, columns) > 0
        });
        let is_separable = |id: Id| !graph.as_linear(id).terms.iter().any(|term| is_full(term.0));
        let tiles = (width / TILE as f64).max(1.0 / height);
        let of_node = |&id: &Id| {
            let weight = match graph.node(id) {
                Node::Linear(_) if is_separable(id) => 0.0,
                Node::Load(_, index) if !is_separable(index[0]) => 8.0,
                // Rows that are not evenly spaced are copied.
                Node::Load(_, index) => 2.0 * f64::from(along(index[0], inner) > 1),
                _ if graph.ty(id) == Type::Int => 2.0,
                _ => 1.0,
            };
            let lanes = match (along(id, inner), along(id, columns)) {
                (0, 0) => 0.0,
                (0, _) => width / height,
                (_, 0) => 1.0,
                _ => width,
            };
            let runs = match (along(id, inner), outer) {
                (0, 0) => 0.0,
                (0, _) => 1.0 / height,
                _ => tiles,
            };
            let lanes = if runs == 0.0 { 0.0 } else { lanes };
            graph.free_vars(id).iter().map(count_of).product::<f64>()
                * (weight * lanes + DISPATCH * runs)
        };
        nodes.iter().map(of_node).sum::<f64>()
    };
    let costs = (0..rows.len()).map(|outer| (outer, cost(outer)));
    costs
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .map_or(0, |(outer, _)| outer)
}
