//! One pass over the points of a map or a check: how it is cut into tiles, and those into tasks.

use std::cmp::Reverse;
use std::ops::Range;

use opforge_codegen::ir::{Comparison, Fold, Graph, Id, Node, RealOp, TensorId, Type, Var};
use opforge_codegen::transform::lengths::assuming;
use opforge_codegen::transform::scan::Scan;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::code::{Code, Instruction, Memory, PER_COLUMNS, PER_ROWS, Shape};
use super::flatten::{self, Strides};
use super::launch::{self, Numbers};
use super::lower::Lowering;
use super::machine::{Arguments, Machine, Raised, Target};
use super::{Failure, columns};

/// Lanes in a tile: enough to outweigh dispatch, few enough for some registers to fit the cache.
const TILE: usize = 4096;
/// Fewer, where a stage has many results and so many registers.
const SEVERAL: usize = 2048;
/// The widest tile when there are many rows to share what is computed for the columns.
const WIDE: usize = 1024;
/// The widest tile when each column is read from a cache line of its own.
const TRANSPOSING: usize = 128;
/// With fewer bands of rows than this, the threads share single rows.
const FEW_BANDS: usize = 8;
/// Bands that run on the same columns before the tile moves on.
const BANDS_TOGETHER: usize = 8;
/// Rows of a scan in one tile. Each keeps cache lines of its own in use.
const WALKS: usize = 64;
/// Lanes of work that are worth handing to another thread.
const TASK: f64 = 32768.0;

/// What a stage does with its value at each point.
#[derive(Clone, Copy)]
pub enum Sink<'a> {
    /// Writes it to `tensor`, at an index that is linear in the variables.
    Store {
        tensor: TensorId,
        index: &'a [Id],
        accumulate: bool,
    },
    /// Finds the first point at which it reports a fault.
    Raise,
}

/// The rows or the columns of a stage.
struct Axis<'a> {
    /// The count of each variable and its stride in the target, the fastest last.
    vars: &'a [[usize; 2]],
    len: usize,
    /// How much of the axis a tile takes.
    tile: usize,
}

impl<'a> Axis<'a> {
    fn new(vars: &'a [[usize; 2]], tile: usize) -> Self {
        let len = vars
            .iter()
            .fold(1, |len: usize, var| len.saturating_mul(var[0]));
        Axis { vars, len, tile }
    }

    fn tiles(&self) -> usize {
        self.len.div_ceil(self.tile)
    }

    fn range(&self, tile: usize) -> Range<usize> {
        tile * self.tile..self.len.min((tile + 1) * self.tile)
    }

    /// How far into the target a tile begins.
    fn offset(&self, tile: usize) -> usize {
        let (mut rest, mut offset) = (tile * self.tile, 0);
        for &[extent, stride] in self.vars.iter().rev() {
            (rest, offset) = (rest / extent, offset + rest % extent * stride);
        }
        offset
    }
}

pub struct Stage {
    /// The tensors to pass as [`Arguments::tensors`].
    pub reads: Vec<TensorId>,
    code: Code,
    /// The position of the first element written, and then what the rows and columns hold.
    numbers: Numbers,
    row_vars: usize,
    /// The rows and the columns of a tile.
    tile: [usize; 2],
    /// That of each element written; 0 if none is.
    element_size: usize,
    bands_together: usize,
    /// Whether the tiles of one band interleave in memory, so that they must stay together.
    interleaves: bool,
    /// Roughly how many lanes the stage computes for each point.
    steps: f64,
}

impl Stage {
    /// Compiles `value` over all points of `vars`, of which there must be some. If `exact`, no
    /// function in it is approximated.
    pub fn new(
        graph: &mut Graph,
        strides: &Strides,
        vars: &[Var],
        value: Id,
        sink: Sink,
        exact: bool,
    ) -> Stage {
        Stage::compile(graph, strides, (vars, None), value, sink, exact)
    }

    /// Likewise a scan with no guard. Each tile takes all the steps of its rows.
    pub fn of_scan(
        graph: &mut Graph,
        strides: &Strides,
        scan: &Scan,
        accumulate: bool,
        exact: bool,
    ) -> Stage {
        let sink = Sink::Store {
            tensor: scan.tensor,
            index: &scan.index,
            accumulate,
        };
        let walk = Some(scan).filter(|scan| graph.extent(scan.position) > 1);
        Stage::compile(
            graph,
            strides,
            (&scan.rows(), walk),
            scan.value,
            sink,
            exact,
        )
    }

    /// Stores several reals, which share their common parts: each at all points of `vars`, in turn.
    /// It is for [`Stage::run_alone`].
    pub fn of_several(graph: &mut Graph, strides: &Strides, vars: &[Var], values: &[Id]) -> Stage {
        let (mut roots, read) = flatten::flatten_loads(graph, strides, values);
        let (points, mut vars) = (graph.points(vars), vars.to_vec());
        roots.push(graph.flatten_vars(&vars));
        vars.retain(|&var| graph.extent(var) > 1);
        let vars = flatten::merge_axes(graph, &mut roots, &vars);
        let (rows, columns) = vars.split_at(vars.len().saturating_sub(1));
        let [height, width] = [rows, columns].map(|vars| graph.points(vars) as usize);
        let mut numbers = vec![0];
        numbers.extend(vars.iter().flat_map(|&var| [graph.extent(var) as usize, 0]));
        let position = roots.remove(values.len());
        let positions =
            Vec::from_iter((0..roots.len()).map(|at| graph.offset(position, at as i64 * points)));
        let memories = read.iter().enumerate().map(|(slot, &(_, memory))| {
            let bytes = graph.tensor(memory).bytes() as usize;
            (memory, Memory::Read { slot, bytes })
        });
        let (memories, dtype) = (memories.collect(), graph.precision());
        let mut lowering = Lowering::new(graph, memories, &roots, false);
        lowering.bind_axis(Shape::ROWS, rows);
        lowering.bind_axis(Shape::COLUMNS, columns);
        lowering.store_all(dtype, &positions, &roots);
        let width = even_part(width, SEVERAL);
        let tile = [even_part(height, SEVERAL / width), width];
        Stage {
            reads: read.into_iter().map(|(tensor, _)| tensor).collect(),
            code: Code::new(lowering.finish().0, tile[0], tile[1]),
            numbers: Numbers::Fixed(numbers),
            row_vars: rows.len(),
            tile,
            element_size: dtype.size(),
            bands_together: 1,
            interleaves: true,
            steps: 1.0,
        }
    }

    fn compile(
        graph: &mut Graph,
        strides: &Strides,
        (vars, scan): (&[Var], Option<&Scan>),
        value: Id,
        sink: Sink,
        exact: bool,
    ) -> Stage {
        let value = graph.rewrite(&[value], empty_where_unused)[0];
        let (flat, read) = flatten::flatten_loads(graph, strides, &[value]);
        let value = flat[0];
        let (position, needed) = match sink {
            Sink::Store { tensor, index, .. } => (
                flatten::position_of(graph, strides, tensor, index),
                graph.within_lengths(tensor, index, 1),
            ),
            Sink::Raise => (graph.int(0), graph.is_raised(value)),
        };
        // Each variable ends where the lengths say, and no guard need say so again.
        let mut inside = graph.bool(true);
        for &var in vars {
            let (at, count) = (graph.var(var), launch::count(graph, needed, var));
            let exists = graph.compare(Comparison::Less, at, count);
            inside = graph.and(inside, exists);
        }
        let value = assuming(graph, value, inside);
        let value = flatten::merge_reduced_axes(graph, value);
        // In the target's own order, each run of tiles has a stretch of its memory to itself.
        let mut vars = vars.to_vec();
        vars.retain(|&var| graph.extent(var) > 1);
        vars.sort_by_cached_key(|&var| {
            let stride = stride(graph, position, var);
            Reverse(graph.range(stride).high)
        });
        let mut roots = [value, position, inside];
        let vars = flatten::merge_axes(graph, &mut roots, &vars);
        let [mut value, position, inside] = roots;
        // Columns follow each other at one stride only if no length cuts their runs short.
        let last_cut = vars.iter().rposition(|&var| graph.mentions(inside, var));
        let first_column = vars.len() - columns::of_stage(graph, value, &vars);
        let (mut first_column, mut lowest) = (first_column.max(last_cut.unwrap_or(0)), position);
        if let Some(&Scan { position: step, .. }) = scan {
            // The columns are what lies within one step, so each row has a stretch to itself.
            let pace = stride(graph, position, step);
            let pace = graph.range(pace).high;
            first_column = vars.partition_point(|&var| {
                let own = stride(graph, position, var);
                graph.range(own).high > pace.abs()
            });
            let end = graph.int(if pace < 0 { graph.extent(step) - 1 } else { 0 });
            lowest = graph.substitute(position, &[(step, end)]);
        }
        let (rows, columns) = vars.split_at(first_column);

        let mut memories = FxHashMap::default();
        for (slot, &(source, memory)) in read.iter().enumerate() {
            let bytes = graph.tensor(memory).bytes() as usize;
            let is_in_place = matches!(sink, Sink::Store { tensor, .. } if tensor == source);
            memories.insert(
                memory,
                if is_in_place {
                    Memory::Target
                } else {
                    Memory::Read { slot, bytes }
                },
            );
        }
        let mut stored = None;
        if let Sink::Store {
            tensor, accumulate, ..
        } = sink
        {
            stored = Some(graph.tensor(tensor).dtype);
            if accumulate {
                let memory = flatten::target_of(graph, strides, tensor);
                memories.insert(memory, Memory::Target);
                let held = graph.load(memory, &[position]);
                value = match graph.ty(value) {
                    Type::Real => graph.real_op(RealOp::Add, held, value),
                    _ => graph.add(held, value),
                };
            }
        }
        let walk = scan.map(|scan| {
            let vars = [&vars[..], &[scan.position]].concat();
            (
                scan.position,
                Scan {
                    vars,
                    value,
                    ..scan.clone()
                }
                .strands(graph),
            )
        });
        let roots = walk.as_ref().map_or(vec![value], |(_, (strands, value))| {
            let ends = strands
                .iter()
                .flat_map(|each| each.first.iter().chain(&each.next));
            ends.chain([value]).copied().collect()
        });
        let mut lowering = Lowering::new(graph, memories, &roots, exact);
        lowering.bind_axis(Shape::ROWS, rows);
        lowering.bind_axis(Shape::COLUMNS, columns);
        match (stored, walk) {
            (Some(dtype), Some((step, (strands, value)))) => {
                lowering.walk(step, &strands, |lowering| {
                    lowering.store(dtype, position, value)
                });
            }
            (Some(dtype), None) => lowering.store(dtype, position, value),
            (None, _) => lowering.raise_if(value),
        }
        let (blocks, reduced_width) = lowering.finish();

        let mut numbers = vec![position_at(graph, lowest, None)];
        for &var in &vars {
            numbers.extend([
                launch::count(graph, inside, var),
                stride(graph, position, var),
            ]);
        }
        let axis = |vars: &[Var]| Axis {
            vars: &[],
            len: graph.points(vars) as usize,
            tile: 1,
        };
        let row_vars = rows.len();
        let transposes = columns
            .last()
            .is_some_and(|&var| transposes(graph, value, var));
        let (mut rows, mut columns) = (axis(rows), axis(columns));
        let steps = steps_per_point(graph, value);
        fit_tile(&mut rows, &mut columns, reduced_width, transposes, steps);
        if scan.is_some() {
            rows.tile = even_part(
                rows.len,
                (TILE / columns.tile.max(reduced_width)).clamp(1, WALKS),
            );
        }
        let is_loop = |instruction: &Instruction| matches!(instruction, Instruction::Loop { .. });
        let columns_first =
            !blocks[PER_COLUMNS].is_empty() && !blocks[PER_ROWS].iter().any(is_loop);
        Stage {
            reads: read.into_iter().map(|(tensor, _)| tensor).collect(),
            code: Code::new(blocks, rows.tile, columns.tile.max(reduced_width)),
            numbers: Numbers::new(graph, &numbers),
            row_vars,
            tile: [rows.tile, columns.tile],
            element_size: stored.map_or(0, |dtype| dtype.size()),
            bands_together: if columns_first { BANDS_TOGETHER } else { 1 },
            interleaves: rows.tile > 1 || scan.is_some(),
            steps,
        }
    }

    pub fn machine(&self) -> Result<Machine<'_>, Failure> {
        Machine::new(&self.code)
    }

    fn axes<'a>(&self, numbers: &'a [usize]) -> [Axis<'a>; 2] {
        let (rows, columns) = numbers[1..].as_chunks().0.split_at(self.row_vars);
        [
            Axis::new(rows, self.tile[0]),
            Axis::new(columns, self.tile[1]),
        ]
    }

    /// Runs the stage on rayon's threads, and gives its first report of a fault.
    pub fn run(&self, arguments: Arguments, target: &mut [u8]) -> Result<Option<i64>, Failure> {
        let numbers = self.numbers.at(arguments.ints);
        let axes @ [rows, columns] = &self.axes(&numbers);
        let (chunks, work) = (
            columns.tiles(),
            rows.len as f64 * columns.len as f64 * self.steps,
        );
        if work == 0.0 {
            return Ok(None);
        }
        let unit = if self.interleaves { chunks } else { 1 };
        let units = rows.tiles().saturating_mul(chunks / unit);
        let worthwhile = units.min((work / TASK) as usize);
        if worthwhile < 2 {
            return Ok(self.run_alone(&mut self.machine()?, arguments, target));
        }
        let per_task = units.div_ceil(worthwhile.min(8 * rayon::current_num_threads()));
        let (mut tasks, mut rest) = (Vec::new(), target);
        for first in (0..units).step_by(per_task).rev() {
            let tiles = first * unit..units.min(first + per_task) * unit;
            let (band, chunk) = (tiles.start / chunks, tiles.start % chunks);
            let origin = numbers[0] + rows.offset(band) + columns.offset(chunk);
            let (before, bytes) = rest.split_at_mut(origin * self.element_size);
            rest = before;
            let origin = origin as i64;
            tasks.push((tiles, Target { bytes, origin }));
        }
        tasks.reverse();
        let outcomes = tasks.into_par_iter().map(|(tiles, mut target)| {
            let outcome = self.run_tiles(&mut self.machine()?, axes, tiles, arguments, &mut target);
            Ok(outcome.err().map(|Raised(report)| report))
        });
        outcomes.find_map_first(Result::transpose).transpose()
    }

    /// Runs the whole stage on the calling thread, and gives its first report of a fault.
    pub fn run_alone(
        &self,
        machine: &mut Machine,
        arguments: Arguments,
        bytes: &mut [u8],
    ) -> Option<i64> {
        machine.reset();
        let numbers = self.numbers.at(arguments.ints);
        let axes @ [rows, columns] = &self.axes(&numbers);
        let tiles = 0..rows.tiles().saturating_mul(columns.tiles());
        self.run_tiles(
            machine,
            axes,
            tiles,
            arguments,
            &mut Target { bytes, origin: 0 },
        )
        .err()
        .map(|Raised(report)| report)
    }

    /// Runs tiles, which are numbered band by band.
    fn run_tiles(
        &self,
        machine: &mut Machine,
        [rows, columns]: &[Axis; 2],
        tiles: Range<usize>,
        arguments: Arguments,
        target: &mut Target,
    ) -> Result<(), Raised> {
        machine.row_counts.clear();
        machine
            .row_counts
            .extend(rows.vars.iter().map(|var| var[0]));
        let chunks = columns.tiles();
        let bands = tiles.start / chunks..tiles.end.div_ceil(chunks);
        let some_chunks = match bands.len() {
            1 => tiles.start % chunks..tiles.end - bands.start * chunks,
            _ => 0..chunks,
        };
        for first in bands.clone().step_by(self.bands_together) {
            for chunk in some_chunks.clone() {
                for band in first..bands.end.min(first + self.bands_together) {
                    if tiles.contains(&(band * chunks + chunk)) {
                        let (rows, columns) = (rows.range(band), columns.range(chunk));
                        machine.run_tile(rows, columns, arguments, target)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// `position`, where `stepped` is 1 and every other variable 0.
fn position_at(graph: &mut Graph, position: Id, stepped: Option<Var>) -> Id {
    let vars = graph.free_vars(position).to_vec();
    let value = |var| (var, graph.int((Some(var) == stepped).into()));
    let point: Vec<_> = vars.into_iter().map(value).collect();
    graph.substitute(position, &point)
}

/// How far each step of `var` moves a position that is linear in it.
fn stride(graph: &mut Graph, position: Id, var: Var) -> Id {
    let [first, second] = [None, Some(var)].map(|var| position_at(graph, position, var));
    graph.sub(second, first)
}

/// Whether some load takes each value of `var` from another cache line.
fn transposes(graph: &Graph, value: Id, var: Var) -> bool {
    let positions = columns::positions_read(graph, &[value]).into_iter();
    let mut strides = positions.filter_map(|at| columns::stride_along(graph, at, var));
    strides.any(|stride| stride.unsigned_abs() >= 16)
}

/// Roughly how many times a point's share of the code runs. Counts from data are taken as short.
fn steps_per_point(graph: &Graph, value: Id) -> f64 {
    let likely = |&(var, count): &(Var, Id)| match graph.is_known_at_launch(count) {
        true => graph.extent(var) as f64,
        false => graph.extent(var).min(16) as f64,
    };
    let steps = graph
        .reachable(&[value])
        .into_iter()
        .map(|id| match graph.node(id) {
            Node::Fold(fold, _) => fold.over.iter().map(likely).product(),
            _ => 1.0 / 16.0,
        });
    1.0 + steps.sum::<f64>()
}

/// Sizes the tile from the shapes alone, so that no result depends on the number of threads.
fn fit_tile(rows: &mut Axis, columns: &mut Axis, reduced: usize, transposes: bool, steps: f64) {
    let widest = if transposes { TRANSPOSING } else { WIDE };
    columns.tile = even_part(columns.len, widest);
    rows.tile = even_part(rows.len, TILE / columns.tile.max(reduced));
    if rows.tiles() >= FEW_BANDS {
        return;
    }
    if columns.len > widest {
        (rows.tile, columns.tile) = (1, even_part(columns.len, TILE));
    }
    // Few tiles that each take long are cut down, to give all threads some.
    let heavy = rows.len as f64 * columns.len as f64 * steps > 8.0 * TASK;
    while heavy && rows.tiles() * columns.tiles() < FEW_BANDS {
        match rows.tile {
            _ if rows.tile * columns.tile.max(reduced) < TILE / 8 => break,
            1 if columns.tile < TILE / 8 => break,
            1 => columns.tile = even_part(columns.tile, columns.tile / 2),
            _ => rows.tile = rows.tile.div_ceil(2),
        }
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

/// Gives a reduction no terms where its result is not used, so that a tile can skip its loop.
fn empty_where_unused(graph: &mut Graph, id: Id) -> Id {
    let Some([condition, then, otherwise]) = graph.as_skippable(id) else {
        return id;
    };
    let adds_no_variable = |&var: &Var| graph.mentions(then, var);
    match graph.node(then).clone() {
        Node::Fold(fold, component) if graph.free_vars(condition).iter().all(adds_no_variable) => {
            let mut fold = Fold::clone(&fold);
            fold.over[0].1 = graph.guarded(condition, fold.over[0].1);
            let shortened = graph.fold(fold)[component];
            graph.select(condition, shortened, otherwise)
        }
        _ => id,
    }
}
