//! Chains on the CPU. A small program computes a block of rows, so that only those rows of the hidden
//! matrix are ever stored, and only the columns that count for one of them.

use opforge_codegen::DType;
use opforge_codegen::ir::{
    Graph, Id, IntOp, Interval, Length, Node, Program, RealOp, ReduceOp, Source, TensorId, Var,
};
use opforge_codegen::transform::chain::{self, Chain};
use opforge_codegen::transform::{convert, lengths, replaced};
use rustc_hash::FxHashMap;

use super::flatten::{Strides, layout_of};
use super::machine::Arguments;
use super::plan::Plan;
use super::{Executable, Failure, Request, share};

/// Each block gathers the columns' factors for itself, which so many rows make up for.
const BLOCK_ROWS: i64 = 128;
/// A smaller matrix is no larger than a block.
const FEWEST_ELEMENTS: i64 = 1 << 16;
/// Even so, from this size one that no map holds is slow as loops within loops.
const FEWEST_NESTED: i64 = 1 << 12;
/// A matrix of this size leaves the cache between its readers.
const UNCACHED_BYTES: i64 = 2 << 20;

/// A chain, and its blocks.
pub struct Blocked {
    chain: Chain,
    /// The rows of a block, and the blocks of a matrix.
    rows: i64,
    tiles: i64,
    /// For each block, the first column that counts and the first beyond those.
    ends: [TensorId; 2],
}

/// `program` with a tensor for the results of each chain, block after block, if it needs its chains.
pub fn take_over(program: &Program) -> Option<(Program, FxHashMap<TensorId, Blocked>)> {
    let mut program = program.clone();
    let fewest = match program.is_chained {
        true => 0,
        false if has_nested_folds(&program) => FEWEST_NESTED,
        false => FEWEST_ELEMENTS,
    };
    chain::has_inner_products(&mut program, fewest).then_some(())?;
    lengths::guard_counts(&mut program);
    let results = program.keep_for_writes();
    let found = chain::find(&mut program);
    program.outputs.truncate(results);
    let is_large = |&id: &TensorId| program.graph.tensor(id).bytes() >= UNCACHED_BYTES;
    let has_rows = |chain: &Chain| program.graph.points(&chain.rows) >= BLOCK_ROWS;
    let is_quicker = found.hidden.iter().any(is_large) && found.chains.iter().all(has_rows);
    let pays = is_quicker || found.matrix_bytes.is_none();
    (!found.chains.is_empty() && (pays || found.are_needed(&program))).then_some(())?;
    let blocked = found.chains.into_iter();
    let blocked = blocked.map(|chain| Blocked::new(&mut program.graph, chain));
    let blocked = blocked.collect();
    Some((program, blocked))
}

fn has_nested_folds(program: &Program) -> bool {
    let graph = &program.graph;
    let roots = program
        .live_tensors()
        .into_iter()
        .flat_map(|id| graph.tensor(id).source.roots());
    let folds = graph
        .reachable(&Vec::from_iter(roots))
        .into_iter()
        .filter_map(|id| graph.as_fold(id));
    let bodies = Vec::from_iter(folds.flat_map(|fold| fold.body.iter().copied()));
    graph
        .reachable(&bodies)
        .into_iter()
        .any(|id| graph.as_fold(id).is_some())
}

fn at(graph: &mut Graph, vars: &[Var], position: Id) -> Vec<(Var, Id)> {
    let last = graph.points(vars) - 1;
    let sizes = Vec::from_iter(vars.iter().map(|&var| graph.extent(var)));
    let position = graph.with_constant(IntOp::Min, position, last);
    let parts = graph.unflatten(position, &sizes);
    vars.iter().copied().zip(parts).collect()
}

fn stored(graph: &mut Graph, dtype: DType, vars: &[Var], value: Id) -> (TensorId, Id) {
    let axes = vars.iter().map(|&var| vec![var]).collect();
    let map = graph.new_map("block", dtype, axes, value);
    let index = Vec::from_iter(vars.iter().map(|&var| graph.var(var)));
    (map, graph.load(map, &index))
}

/// How many results each reduction has for a row.
fn widths(graph: &Graph, chain: &Chain) -> Vec<i64> {
    let each = chain.reductions.iter();
    Vec::from_iter(each.map(|each| graph.points(each.across.as_slice())))
}

impl Blocked {
    fn new(graph: &mut Graph, chain: Chain) -> (TensorId, Blocked) {
        let rows = graph.points(&chain.rows).min(BLOCK_ROWS);
        let tiles = (graph.points(&chain.rows) + rows - 1) / rows;
        let ends = Blocked::ends(graph, &chain, [tiles, rows]);
        let widths = widths(graph, &chain);
        let shape = vec![
            graph.points(&chain.batch),
            tiles,
            rows * widths.iter().sum::<i64>(),
        ];
        let reads = graph.tensors_read(&chain.roots());
        let source = chain::after(graph, &reads, DType::F32, shape.len());
        let parts = graph.new_tensor("blocks", DType::F32, shape, source);

        let (matrix, row) = (
            graph.flatten_vars(&chain.batch),
            graph.flatten_vars(&chain.rows),
        );
        let (tile, row, mut start) = (graph.div_by(row, rows), graph.mod_by(row, rows), 0);
        let mut results = Vec::new();
        for (reduction, width) in chain.reductions.iter().zip(widths) {
            let across = graph.flatten_vars(reduction.across.as_slice());
            let place = graph.linear(&[(row, width), (across, 1)], start);
            let result = graph.load(parts, &[matrix, tile, place]);
            results.push(if reduction.gives_place {
                graph.to_int(result)
            } else {
                result
            });
            start += rows * width;
        }
        chain.define_members(graph, &results);
        let blocked = Blocked {
            chain,
            rows,
            tiles,
            ends,
        };
        (parts, blocked)
    }

    fn ends(graph: &mut Graph, chain: &Chain, sizes: [i64; 2]) -> [TensorId; 2] {
        let [tile, row] = sizes.map(|extent| graph.new_var(extent));
        let (position, mut over, mut span) =
            (graph.flatten_vars(&[tile, row]), vec![row], chain.span);
        let pairs = at(graph, &chain.rows, position);
        let idle = [graph.extent(chain.column()), 0].map(|end| graph.int(end));
        if graph.as_bool(chain.mask).is_none() {
            let (counts, column) = (chain.counts(graph), graph.var(chain.column()));
            span = [0, 1].map(|side| {
                let end = graph.offset(column, side as i64);
                graph.select(counts, end, idle[side])
            });
            over.extend(&chain.columns);
        }
        [(ReduceOp::Min, span[0]), (ReduceOp::Max, span[1])].map(|(op, end)| {
            let end = graph.substitute(end, &pairs);
            let end = graph.reduce_all(op, &over, end);
            // It seldom differs between all matrices.
            let vars = graph.free_vars(end).to_vec();
            let (_, end) = stored(graph, DType::I64, &vars, end);
            stored(
                graph,
                DType::I64,
                &[&chain.batch[..], &[tile]].concat(),
                end,
            )
            .0
        })
    }
}

pub struct Blocks {
    /// The tensors to pass as arguments: the ends of the blocks' columns, and the program's inputs.
    pub reads: Vec<TensorId>,
    program: Executable,
    /// The program takes so many of the call's integers, and then four of its own.
    ints: usize,
    tiles: usize,
    /// The bytes of each of its outputs.
    outputs: Vec<usize>,
}

impl Blocks {
    pub fn new(graph: &Graph, strides: &Strides, blocked: &Blocked) -> Blocks {
        let (mut graph, chain) = (graph.clone(), &blocked.chain);
        let positions = graph.ids().filter_map(|id| match *graph.node(id) {
            Node::IntArg(position) => Some(position),
            _ => None,
        });
        let at_launch = strides
            .values()
            .flat_map(|layout| layout.at_launch.iter().flatten());
        let positions = positions.chain(at_launch.map(|stride| stride.position));
        let ints = positions.max().map_or(0, |last| last + 1);
        let inputs = graph.tensors_read(&chain.roots());
        let layouts = Vec::from_iter(inputs.iter().map(|&id| layout_of(&graph, strides, id)));
        for (position, &input) in inputs.iter().enumerate() {
            graph.redefine(input, Source::Input(position));
        }
        let outputs = blocked.maps(&mut graph, ints);
        let request = Request {
            inputs: layouts,
            outputs: Vec::from_iter(outputs.iter().map(|&id| layout_of(&graph, strides, id))),
            accumulate: false,
        };
        Blocks {
            reads: [&blocked.ends[..], &inputs].concat(),
            ints: ints as usize,
            tiles: blocked.tiles as usize,
            outputs: Vec::from_iter(outputs.iter().map(|&id| graph.tensor(id).bytes() as usize)),
            program: Executable {
                plan: Plan::with_chains(
                    &Program::new(graph, outputs),
                    FxHashMap::default(),
                    &request,
                ),
            },
        }
    }

    pub fn run(&self, arguments: Arguments, target: &mut [u8]) -> Result<(), Failure> {
        let (ends, inputs) = arguments.tensors.split_at(2);
        let blocks = target.chunks_mut(self.outputs.iter().sum());
        let run = |(block, mut bytes): (usize, &mut [u8])| {
            let [low, high] = [0, 1].map(|side| bytemuck::cast_slice::<_, i64>(ends[side])[block]);
            let (low, count) = if low < high {
                (low, high - low)
            } else {
                (0, 1)
            };
            let mut ints = arguments.ints.to_vec();
            ints.resize(self.ints, 0);
            ints.extend([
                (block / self.tiles) as i64,
                (block % self.tiles) as i64,
                low,
                count,
            ]);
            let split = |&len: &usize| bytes.split_off_mut(..len).expect("a block holds them all");
            let mut outputs = Vec::from_iter(self.outputs.iter().map(split));
            (self.program).run(inputs, &mut outputs, &ints, arguments.reals)
        };
        share::tasks(blocks.enumerate(), usize::MAX, |mut blocks| {
            (&mut blocks).try_for_each(run)
        })
    }
}

impl Blocked {
    /// The results of a block, given its matrix, its tile, its first column and how many it has, as
    /// the integers from `first` on.
    fn maps(&self, graph: &mut Graph, first: u32) -> Vec<TensorId> {
        let (chain, columns) = (&self.chain, graph.extent(self.chain.column()));
        let mut places = first..;
        let [matrix, tile, low] = [graph.points(&chain.batch), self.tiles, columns].map(|size| {
            graph.int_arg(
                places.next().unwrap_or_default(),
                Interval::new(0, size - 1),
            )
        });
        let count = graph.multiple_arg(first + 3, Interval::new(1, columns), 1);
        let [row, column] = [self.rows, columns].map(|extent| graph.new_var(extent));
        let [own_row, own_column] = [row, column].map(|var| graph.var(var));
        let position = graph.linear(&[(tile, self.rows), (own_row, 1)], 0);
        let mut pairs = [
            at(graph, &chain.batch, matrix),
            at(graph, &chain.rows, position),
        ]
        .concat();
        pairs.push((chain.column(), graph.add(low, own_column)));

        let mut over = graph.whole_extents(chain.laps()).to_vec();
        over.push((column, count));
        let vars = [&[row], chain.laps(), &[column]].concat();
        let matrix_of = |graph: &mut Graph, value: Id| {
            let (map, read) = stored(graph, DType::F32, &vars, value);
            let (capacity, value) = (columns, count);
            graph.set_parts(map, vars.len() - 1, &[Length { capacity, value }]);
            read
        };
        let mut held = FxHashMap::default();
        for inner in &chain.inner {
            let sum = graph.substitute(inner.sum, &pairs);
            held.insert(inner.sum, matrix_of(graph, sum));
        }
        let counts = chain.counts(graph);
        let (mut results, mut outputs) = (Vec::<Id>::new(), Vec::new());
        for (place, reduction) in chain.reductions.iter().enumerate() {
            let idle = graph.real(reduction.op.real_identity());
            let term = chain.weighted(graph, place, |peak| results[peak]);
            let term = graph.select(counts, term, idle);
            let term = replaced(graph, &[term], &held)[0];
            let (mut term, mut axes) = (graph.substitute(term, &pairs), vec![row]);
            if let Some(factor) = reduction.factor {
                let (weight, element) = (
                    matrix_of(graph, term),
                    graph.substitute(factor.value, &pairs),
                );
                term = graph.real_op(RealOp::Mul, weight, element);
                if chain.is_guarded {
                    let guard = graph.and(counts, reduction.guard);
                    let guard = replaced(graph, &[guard], &held)[0];
                    let guard = graph.substitute(guard, &pairs);
                    term = graph.guarded(guard, term);
                }
                axes.push(factor.along);
            }
            let total = if reduction.gives_place {
                let [_, place] = graph.winner(reduction.op, &over, term, own_column);
                let place = graph.add(low, place);
                graph.to_real(place)
            } else {
                graph.reduce(reduction.op, &over, term)
            };
            let (map, read) = stored(graph, DType::F32, &axes, total);
            results.push(read);
            // No step reads an output.
            outputs.push(match reduction.op {
                ReduceOp::Sum => map,
                _ => convert(graph, map, DType::F32),
            });
        }
        outputs
    }
}
