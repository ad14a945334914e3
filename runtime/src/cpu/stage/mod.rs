//! One pass over the points of a map, a scatter or a check.

mod fit;
mod run;
mod scatter;

use std::cmp::Reverse;

use opforge_codegen::ir::{Comparison, Fold, Graph, Id, Node, RealOp, TensorId, Type, Var};
use opforge_codegen::transform::lengths::assuming;
use opforge_codegen::transform::scan::Scan;
use rustc_hash::FxHashMap;

use super::code::{Code, Instruction, Memory, PER_COLUMNS, PER_ROWS};
use super::columns;
use super::flatten::{self, Strides};
use super::launch::{self, Numbers};
use super::lower::Lowering;
use fit::Layout;
pub use fit::even_part;
use run::Unit;

/// Lanes in a tile, where a stage has many results and so many registers.
const SEVERAL: usize = 2048;
/// Bands that run on the same columns before the tile moves on.
const BANDS_TOGETHER: usize = 32;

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

pub struct Stage {
    /// The tensors to pass as [`Arguments::tensors`].
    pub reads: Vec<TensorId>,
    code: Code,
    /// The position of the first element written, and then what the rows and columns hold.
    numbers: Numbers,
    row_vars: usize,
    /// How many of those have one value in each tile.
    outer_vars: usize,
    /// The rows and the columns of a tile.
    tile: [usize; 2],
    /// That of each element written; 0 if none is.
    element_size: usize,
    bands_together: usize,
    unit: Unit,
    /// If it is a scatter, the bytes of its target, which start as zeros.
    pub scattered: Option<usize>,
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
        let (memories, dtype) = (memories(graph, &read), graph.precision());
        let mut lowering = Lowering::new(graph, memories, &roots, false);
        lowering.bind_axes(rows, 0, columns);
        lowering.store_all(dtype, &positions, &roots);
        let width = even_part(width, SEVERAL);
        let tile = [even_part(height, SEVERAL / width), width];
        Stage {
            reads: read.into_iter().map(|(tensor, _)| tensor).collect(),
            code: lowering.finish().placed(tile),
            numbers: Numbers::Fixed(numbers),
            row_vars: rows.len(),
            tile,
            element_size: dtype.size(),
            bands_together: 1,
            outer_vars: 0,
            unit: Unit::Band,
            scattered: None,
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

        let (mut memories, mut stored) = (memories(graph, &read), None);
        if let Sink::Store {
            tensor, accumulate, ..
        } = sink
        {
            stored = Some(graph.tensor(tensor).dtype);
            memories.extend(
                read.iter()
                    .filter(|pair| pair.0 == tensor)
                    .map(|pair| (pair.1, Memory::Target)),
            );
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
        let outer = if scan.is_some() {
            0
        } else {
            fit::outer_vars(graph, &roots, &[], rows, columns)
        };
        let mut lowering = Lowering::new(graph, memories, &roots, exact);
        lowering.bind_axes(rows, outer, columns);
        match (stored, walk) {
            (Some(dtype), Some((step, (strands, value)))) => {
                lowering.walk(step, &strands, |lowering| {
                    lowering.store(dtype, position, value)
                });
            }
            (Some(dtype), None) => lowering.store(dtype, position, value),
            (None, _) => lowering.raise_if(value),
        }
        let lowered = lowering.finish();

        let mut numbers = vec![position_at(graph, lowest, None)];
        for &var in &vars {
            numbers.extend([
                launch::count(graph, inside, var),
                stride(graph, position, var),
            ]);
        }
        let steps = fit::steps_per_point(graph, value);
        let mut layout = Layout::new(graph, (rows, outer), columns, &lowered, steps);
        layout.transposes = columns
            .last()
            .is_some_and(|&var| fit::transposes(graph, value, var));
        let tile = if scan.is_some() {
            layout.walking_tile()
        } else {
            layout.tile()
        };
        let cost = |block: usize, lanes: usize| {
            let each = lowered.blocks[block]
                .iter()
                .map(|instruction| match instruction {
                    Instruction::Loop { .. } => f64::INFINITY,
                    Instruction::Load { guard: None, .. } => fit::DISPATCH,
                    _ => fit::DISPATCH + 2.0 * lanes as f64,
                });
            each.sum::<f64>()
        };
        let columns_first = cost(PER_COLUMNS, tile[1]) > cost(PER_ROWS, tile[0]);
        Stage {
            reads: read.into_iter().map(|(tensor, _)| tensor).collect(),
            code: lowered.placed(tile),
            numbers: Numbers::new(graph, &numbers),
            row_vars: rows.len(),
            outer_vars: outer,
            tile,
            element_size: stored.map_or(0, |dtype| dtype.size()),
            bands_together: if columns_first { BANDS_TOGETHER } else { 1 },
            unit: if tile[0] > 1 || scan.is_some() {
                Unit::Band
            } else {
                Unit::Tile
            },
            scattered: None,
            steps,
        }
    }
}

fn memories(graph: &Graph, read: &[(TensorId, TensorId)]) -> FxHashMap<TensorId, Memory> {
    let each = read.iter().enumerate().map(|(slot, &(_, memory))| {
        let bytes = graph.tensor(memory).bytes() as usize;
        (memory, Memory::Read { slot, bytes })
    });
    each.collect()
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
