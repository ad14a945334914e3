//! Contractions as matrix products, a block at a time.

mod cut;
mod decode;
mod factor;
mod format;
mod multiply;
mod run;
mod sums;
mod vectors;

use std::cmp::Reverse;

use opforge_codegen::DType;
use opforge_codegen::ir::{
    Comparison, Graph, Id, IntOp, Interval, Node, ReduceOp, Source, TensorId, Type, Value, Var,
};
use opforge_codegen::transform::contraction::{self, Contraction, Phase};
use opforge_codegen::transform::{is_packed, lengths::assuming};

use super::flatten::{self, Strides};
use super::stage::{Sink, Stage};
use super::{columns, launch};
use cut::{Cut, Spacing};
use factor::{Factor, Order};
use format::Format;

/// The most lines, lanes and terms in a block. The panels and the sums are to fit the second-level cache.
const BLOCK_LINES: usize = 384;
const BLOCK_LANES: usize = 256;
const BLOCK_TERMS: usize = 320;
/// The terms where a factor is decoded, which are whole blocks of its format.
const DECODED_TERMS: usize = 512;
/// Blocks are not cut to fewer lines than this for the sake of more tasks.
const FEWEST_LINES: usize = 48;
/// Where data end a sum, so that little is gathered beyond its end.
const RAGGED_TERMS: usize = 128;
/// With fewer blocks of results than this, the sum is split among tasks too.
const FEW_BLOCKS: usize = 16;
/// Gathering an element of a panel takes about as long as this many multiply-adds.
const GATHER: f64 = 32.0;

/// Up to this many rows take dot products with a packed factor as it is decoded.
const FEW_ROWS: i64 = 16;
/// The most terms and elements of such a factor's block.
const DOTTED_TERMS: usize = 1 << 15;
const DOTTED_ELEMENTS: usize = 1 << 19;

/// Where the blocks of sums go.
struct Destination {
    origin: isize,
    /// From the sums over one part of the terms to those over the next.
    part_stride: isize,
    /// Where the blocks of the batch, the lines and the lanes start.
    spacings: [Spacing; 3],
    /// The offset of each line of a block, and of each lane.
    offsets: [Vec<isize>; 2],
}

/// The pass from a temporary of sums to the map itself.
struct Epilogue {
    bytes: usize,
    stage: Stage,
    /// The stage to use if some sum is NaN, where that may come of a term that is guarded out.
    careful: Option<Stage>,
}

pub struct Product {
    /// The tensors to pass as arguments.
    pub reads: Vec<TensorId>,
    /// The type of the panels and the sums. Integers are exact in it, a block at a time.
    precision: DType,
    are_integers: bool,
    /// If data end the sum of each matrix, the stage that finds where.
    counts: Option<Stage>,
    batch: Cut,
    summed: Cut,
    /// Into how many tasks the sum is split.
    parts: usize,
    /// Its side is the lines of a block.
    scalars: Factor,
    /// Its side is the lanes.
    vectors: Factor,
    /// Whether the scalars are decoded straight into dot products, with each of a few lanes.
    is_dotted: bool,
    destination: Destination,
    /// `None` if the sums are the map, and go straight to it.
    epilogue: Option<Epilogue>,
}

struct Builder<'a> {
    graph: &'a mut Graph,
    strides: &'a Strides,
    tensor: TensorId,
    exact: bool,
    accumulate: bool,
}

impl Product {
    /// A product for each phase of the map, if it is a contraction that is worth running as one.
    pub fn of_map(
        graph: &mut Graph,
        strides: &Strides,
        tensor: TensorId,
        exact: bool,
        accumulate: bool,
    ) -> Option<Vec<Product>> {
        let Contraction { phases, merged } = contraction::find(graph, tensor)?;
        let apart: f64 = phases.iter().map(|phase| work(graph, phase)).sum();
        let merged = merged.filter(|merged| work(graph, merged) < apart);
        let phases = merged.map_or(phases, |merged| vec![merged]);
        let (phases, mut format) = match <[Phase; 1]>::try_from(phases) {
            Ok([only]) => {
                let (phase, format) = with_format(graph, strides, only);
                (vec![phase], format)
            }
            Err(several) => (several, None),
        };
        // Gathering pays only if each element gathered is used several times.
        let worthwhile = |phase: &Phase| {
            let [_, rows, columns, terms] = phase.sizes(graph);
            let work = rows.saturating_mul(columns).saturating_mul(terms);
            (rows.min(columns) >= 3 || format.is_some()) && terms >= 3 && work >= 4096
        };
        let ends = strides
            .get(&tensor)
            .is_some_and(|layout| layout.ends_at_lengths());
        if !phases.iter().any(worthwhile) || !phases.iter().all(|phase| is_exact(graph, phase)) {
            return None;
        }
        let is_box = |phase: &Phase| {
            let index = (phase.overhang.as_ref()).map_or(&phase.index, |overhang| &overhang.index);
            launch::is_box(graph, tensor, index)
        };
        if ends && !phases.iter().all(is_box) {
            return None;
        }
        let mut builder = Builder {
            graph,
            strides,
            tensor,
            exact,
            accumulate,
        };
        let phases = phases.into_iter();
        Some(
            phases
                .map(|phase| builder.product(phase, format.take()))
                .collect(),
        )
    }
}

/// The phase with a packed factor on its right, and its terms in the order of that factor's format.
fn with_format(graph: &mut Graph, strides: &Strides, phase: Phase) -> (Phase, Option<Format>) {
    let [_, rows, columns, _] = phase.sizes(graph);
    let mut way = if rows > columns {
        phase.clone().transposed()
    } else {
        phase.clone()
    };
    // A count that leaves all terms or none is kept by skipping blocks.
    if let Some(count) = way.count {
        let (first, all) = (graph.var(way.summed[0]), graph.as_guarded(count).1);
        if graph.as_int(all) != Some(graph.extent(way.summed[0])) {
            return (phase, None);
        }
        let is_counted = graph.compare(Comparison::Less, first, count);
        way.right = assuming(graph, way.right, is_counted);
    }
    // The rounding of a decoded weight is allowed, and not required.
    let exact = match *graph.node(way.right) {
        Node::Round(_, exact) => exact,
        _ => way.right,
    };
    let is_packed = graph.precision() == DType::F32 && is_packed(graph, exact);
    let Some(format) = is_packed
        .then(|| Format::of(graph, strides, exact, &way.summed))
        .flatten()
    else {
        return (phase, None);
    };
    let period = format.terms.len() as i64;
    let terms = Source::Table(format.terms.iter().copied().map(Value::Int).collect());
    let (terms, place) = (
        graph.new_tensor("terms", DType::U8, vec![period], terms),
        graph.new_var(period),
    );
    let [block, at] = [format.block, place].map(|var| graph.var(var));
    let term = graph.load(terms, &[at]);
    let position = graph.linear(&[(block, period), (term, 1)], 0);
    let sizes = Vec::from_iter(way.summed.iter().map(|&var| graph.extent(var)));
    let pairs = Vec::from_iter(
        way.summed
            .iter()
            .copied()
            .zip(graph.unflatten(position, &sizes)),
    );
    way.left = graph.substitute(way.left, &pairs);
    way.summed = vec![format.block, place];
    (way, Some(format))
}

/// Whether a product of integers is exact in floats: the factors in `f32`, and the sums in `f64`.
fn is_exact(graph: &Graph, phase: &Phase) -> bool {
    let within = |id: Id, bits: u32| graph.range(id).within(Interval::new(-1 << bits, 1 << bits));
    graph.ty(phase.sum) == Type::Real
        || within(phase.left, 24) && within(phase.right, 24) && within(phase.sum, 53)
}

/// A phase's time, in multiply-adds.
fn work(graph: &Graph, phase: &Phase) -> f64 {
    let [batch, rows, columns, terms] = phase.sizes(graph).map(|size| size as f64);
    let gathered =
        rows * (columns / BLOCK_LANES as f64).ceil() + columns * (rows / BLOCK_LINES as f64).ceil();
    batch * terms * (rows * columns + GATHER * gathered)
}

impl Builder<'_> {
    /// The phase's rows are the lines and its columns the lanes, once it is turned the better way.
    fn product(&mut self, phase: Phase, format: Option<Format>) -> Product {
        let is_packed = format.is_some();
        let (mut phase, placed) = if is_packed {
            (phase.transposed(), None)
        } else {
            self.oriented(phase)
        };
        let cost = |at: usize| self.cost_along(phase.left, phase.summed[at]);
        let costs: Vec<i64> = (0..phase.summed.len()).map(cost).collect();
        let cheapest = (0..costs.len()).rev().min_by_key(|&at| costs[at]);
        if let Some(at) =
            cheapest.filter(|&at| costs[at] <= 2 && phase.count.is_none() && !is_packed)
        {
            phase.summed[at..].rotate_left(1);
        }
        let is_dotted = is_packed && self.graph.points(&phase.columns) <= FEW_ROWS;
        let terms = match is_packed {
            true if is_dotted => DOTTED_TERMS,
            true => DECODED_TERMS,
            false if phase.count.is_some() && phase.summed.len() > 1 => RAGGED_TERMS,
            false => BLOCK_TERMS,
        };
        let mut batch = Cut::new(self.graph, &phase.batch, 1);
        let mut summed = Cut::new(self.graph, &phase.summed, terms);
        let mut columns = Cut::new(self.graph, &phase.columns, BLOCK_LANES);
        let mut height = if is_dotted {
            DOTTED_ELEMENTS / summed.size()
        } else {
            BLOCK_LINES
        };
        let mut rows = Cut::new(self.graph, &phase.rows, height);
        let others = batch.blocks() * columns.blocks();
        let parts = (FEW_BLOCKS / (others * rows.blocks())).clamp(1, summed.blocks().div_ceil(4));
        // Unlike the parts, the lines of a block have no bearing on the order of a sum.
        while parts * others * rows.blocks() < 3 * rayon::current_num_threads()
            && height >= 2 * FEWEST_LINES
        {
            height /= 2;
            rows = Cut::new(self.graph, &phase.rows, height);
        }
        let needed = self.graph.within_lengths(self.tensor, &phase.index, 1);
        for cut in [&mut batch, &mut rows, &mut columns] {
            cut.end_at(self.graph, |graph, var| launch::count(graph, needed, var));
        }
        let guards = [phase.left, phase.right].map(|factor| self.graph.as_guarded(factor).0);
        summed.end_at(self.graph, |graph, var| {
            let [left, right] = guards.map(|guard| launch::count(graph, guard, var));
            graph.int_op(IntOp::Max, left, right)
        });

        let cuts = [&batch, &rows, &columns];
        let (destination, epilogue) = match self.direct(&phase, cuts).filter(|_| parts == 1) {
            Some(destination) => (destination, None),
            None => {
                let (destination, epilogue) = self.through_temporary(&phase, cuts, parts);
                (destination, Some(epilogue))
            }
        };
        let roots = [phase.left, phase.right, phase.value];
        let roots: Vec<Id> = roots
            .into_iter()
            .chain(phase.exact)
            .chain(phase.count)
            .collect();
        let precision = self.holder(&phase, summed.size());
        let [scalars_order, vectors_order] = [
            Order::Cheaper,
            if is_dotted {
                Order::BySide
            } else {
                Order::ByTerm
            },
        ];
        Product {
            reads: self.graph.tensors_read(&roots),
            precision,
            are_integers: self.graph.ty(phase.sum) == Type::Int,
            counts: phase.count.map(|count| self.counts(&phase.batch, count)),
            scalars: match (&format, placed) {
                (Some(format), _) => self.decoded(format, &batch, rows, &summed, !is_dotted),
                (None, Some(placed)) => self.in_place(placed, &batch, rows, &summed),
                (None, None) => self.gathered(
                    (phase.left, precision),
                    &batch,
                    rows,
                    &summed,
                    scalars_order,
                ),
            },
            vectors: self.gathered(
                (phase.right, precision),
                &batch,
                columns,
                &summed,
                vectors_order,
            ),
            is_dotted,
            batch,
            summed,
            parts,
            destination,
            epilogue,
        }
    }

    /// The type that sums so many terms of the phase.
    fn holder(&self, phase: &Phase, terms: usize) -> DType {
        let largest = |id: Id| {
            let Interval { low, high } = self.graph.range(id);
            (low as f64).abs().max(high as f64)
        };
        match self.graph.ty(phase.sum) {
            Type::Int
                if largest(phase.left) * largest(phase.right) * terms as f64
                    > f64::from(1 << 24) =>
            {
                DType::F64
            }
            _ => self.graph.precision(),
        }
    }

    fn counts(&mut self, batch: &[Var], count: Id) -> Stage {
        let graph = &mut *self.graph;
        let sink = Sink::Store {
            tensor: graph.new_map("counts", DType::I64, vec![batch.to_vec()], count),
            index: &[graph.flatten_vars(batch)],
            accumulate: false,
        };
        Stage::new(graph, self.strides, batch, count, sink, true)
    }

    /// The map's own memory, if the sums are its elements.
    fn direct(&mut self, phase: &Phase, cuts: [&Cut; 3]) -> Option<Destination> {
        let graph = &mut *self.graph;
        let layout = flatten::layout_of(graph, self.strides, self.tensor);
        if layout.ends_at_lengths() || phase.overhang.is_some() {
            return None;
        }
        let plain = phase.value == phase.sum && phase.exact.is_none() && !self.accumulate;
        let position = flatten::position_of(graph, self.strides, self.tensor, &phase.index);
        let same_type = graph.tensor(self.tensor).dtype == graph.precision();
        (plain && same_type && phase.count.is_none())
            .then(|| destination_at(graph, position, cuts, 0))
    }

    fn through_temporary(
        &mut self,
        phase: &Phase,
        cuts: [&Cut; 3],
        parts: usize,
    ) -> (Destination, Epilogue) {
        let graph = &mut *self.graph;
        // In the map's own order, the epilogue reads the sums along rows.
        let mut vars = [&phase.batch[..], &phase.rows, &phase.columns].concat();
        let place = graph.flatten(&phase.index, &graph.tensor(self.tensor).shape.clone());
        vars.sort_by_key(|&var| {
            Reverse(columns::stride_along(graph, place, var).map(i64::unsigned_abs))
        });
        let (points, part) = (graph.points(&vars), graph.new_var(parts as i64));
        let position = graph.flatten_vars(&vars);
        let destination = destination_at(graph, position, cuts, points as isize);
        let shape = vec![parts as i64, points];
        let dtype = match graph.ty(phase.sum) {
            Type::Int => DType::I64,
            _ => graph.precision(),
        };
        let sums = graph.new_tensor("sums", dtype, shape, Source::Input(0));
        let index = [graph.var(part), position];
        let term = graph.load(sums, &index);
        let sum = graph.reduce_all(ReduceOp::Sum, &[part], term);
        let mended = phase.exact.map(|exact| {
            let spoilt = graph.is_nan(sum);
            graph.select(spoilt, exact, sum)
        });
        let bytes = graph.tensor(sums).bytes() as usize;
        let (vars, index, places) = match &phase.overhang {
            Some(overhang) => (&overhang.outputs, &overhang.index, &overhang.places[..]),
            None => (&vars, &phase.index, &[][..]),
        };
        let mut stage = |sum: Id| {
            let replace = |_: &mut Graph, id| if id == phase.sum { sum } else { id };
            let mut value = graph.rewrite(&[phase.value], replace);
            flatten::substitute(graph, &mut value, places);
            let sink = Sink::Store {
                tensor: self.tensor,
                index,
                accumulate: self.accumulate,
            };
            Stage::new(graph, self.strides, vars, value[0], sink, self.exact)
        };
        let epilogue = Epilogue {
            bytes,
            stage: stage(sum),
            careful: mended.map(stage),
        };
        (destination, epilogue)
    }
}

fn stride(graph: &Graph, position: Id, var: Var) -> isize {
    columns::stride_along(graph, position, var).expect("an index is linear") as isize
}

fn destination_at(graph: &Graph, position: Id, cuts: [&Cut; 3], part_stride: isize) -> Destination {
    let stride = |var| stride(graph, position, var);
    Destination {
        origin: graph.as_linear(position).constant as isize,
        part_stride,
        spacings: cuts.map(|cut| cut.spacing(&stride)),
        offsets: [cuts[1], cuts[2]].map(|cut| cut.offsets(graph, &stride)),
    }
}
