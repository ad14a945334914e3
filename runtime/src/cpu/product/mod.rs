//! Contractions as matrix products: panels of each factor are gathered, then multiplied by `gemm`.

mod cut;
mod decode;
mod format;
mod run;
mod vectors;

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
use decode::Decoder;
use format::Format;

/// The most rows, columns and terms in a block. Two panels are to fit the second-level cache.
const BLOCK_ROWS: usize = 256;
const BLOCK_COLUMNS: usize = 384;
const BLOCK_TERMS: usize = 384;
/// All three where a panel is decoded, which makes both factors dearer to gather.
const DECODED_SIZE: usize = 512;
/// Where data end a sum, so that little is gathered beyond its end.
const RAGGED_TERMS: usize = 128;
/// With fewer blocks of results than this, the sum is split among tasks too.
const FEW_BLOCKS: usize = 16;
/// Gathering an element of a panel takes about as long as this many of `gemm`'s multiply-adds.
const GATHER: f64 = 32.0;

/// Up to this many rows take dot products with a packed factor as it is decoded.
const FEW_ROWS: i64 = 16;
/// The most terms and elements of such a factor's block.
const DOTTED_TERMS: usize = 1 << 15;
const DOTTED_ELEMENTS: usize = 1 << 19;

/// What makes a block of a factor.
enum Filler {
    /// Takes the numbers of the batch, the side's block and the sum's block as a tensor.
    Stage(Box<Stage>),
    Decoder(Box<Decoder>),
}

/// One of the two factors.
struct Panel {
    filler: Filler,
    side: Cut,
    /// The panel's strides along the side and along the sum.
    strides: [usize; 2],
}

/// Where the blocks of sums go.
struct Destination {
    origin: usize,
    /// From the sums over one part of the terms to those over the next.
    part_stride: usize,
    batch: Spacing,
    rows: Spacing,
    columns: Spacing,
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
    /// The type of the panels and the sums. Integers are exact in `f64`, and are converted after.
    precision: DType,
    are_integers: bool,
    /// If data end the sum of each matrix, the stage that finds where.
    counts: Option<Stage>,
    batch: Cut,
    summed: Cut,
    /// Into how many tasks the sum is split.
    parts: usize,
    left: Panel,
    /// It may be decoded, and is then not stored if the left has few rows.
    right: Panel,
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
    let gathered = rows * (columns / BLOCK_COLUMNS as f64).ceil()
        + columns * (rows / BLOCK_ROWS as f64).ceil();
    batch * terms * (rows * columns + GATHER * gathered)
}

impl Builder<'_> {
    fn product(&mut self, mut phase: Phase, format: Option<Format>) -> Product {
        let cost = |at: usize| self.cost_along(phase.right, phase.summed[at]);
        let costs: Vec<i64> = (0..phase.summed.len()).map(cost).collect();
        let cheapest = (0..costs.len()).rev().min_by_key(|&at| costs[at]);
        if let Some(at) =
            cheapest.filter(|&at| costs[at] <= 2 && phase.count.is_none() && format.is_none())
        {
            phase.summed[at..].rotate_left(1);
        }
        let mut batch = Cut::new(self.graph, &phase.batch, 1);
        let height = if format.is_some() {
            DECODED_SIZE
        } else {
            BLOCK_ROWS
        };
        let mut rows = Cut::new(self.graph, &phase.rows, height);
        let is_dotted = format.is_some() && self.graph.points(&phase.rows) <= FEW_ROWS;
        let terms = match &format {
            Some(_) if is_dotted => DOTTED_TERMS,
            Some(_) => DECODED_SIZE,
            None if phase.count.is_some() && phase.summed.len() > 1 => RAGGED_TERMS,
            None => BLOCK_TERMS,
        };
        let mut summed = Cut::new(self.graph, &phase.summed, terms);
        let width = match &format {
            Some(_) if is_dotted => DOTTED_ELEMENTS / summed.size(),
            Some(_) => DECODED_SIZE,
            None => BLOCK_COLUMNS,
        };
        let mut columns = Cut::new(self.graph, &phase.columns, width);
        let needed = self.graph.within_lengths(self.tensor, &phase.index, 1);
        for cut in [&mut batch, &mut rows, &mut columns] {
            cut.end_at(self.graph, |graph, var| launch::count(graph, needed, var));
        }
        let guards = [phase.left, phase.right].map(|factor| self.graph.as_guarded(factor).0);
        summed.end_at(self.graph, |graph, var| {
            let [left, right] = guards.map(|guard| launch::count(graph, guard, var));
            graph.int_op(IntOp::Max, left, right)
        });
        let blocks = batch.blocks() * rows.blocks() * columns.blocks();
        let parts = (FEW_BLOCKS / blocks).clamp(1, summed.blocks().div_ceil(4));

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
        Product {
            reads: self.graph.tensors_read(&roots),
            precision: self.holder(phase.sum),
            are_integers: self.graph.ty(phase.sum) == Type::Int,
            counts: phase.count.map(|count| self.counts(&phase.batch, count)),
            left: self.panel(phase.left, &batch, rows, &summed, is_dotted),
            right: match &format {
                Some(format) => self.decoded_panel(format, &batch, columns, &summed),
                None => self.panel(phase.right, &batch, columns, &summed, false),
            },
            is_dotted,
            batch,
            summed,
            parts,
            destination,
            epilogue,
        }
    }

    fn holder(&self, value: Id) -> DType {
        match self.graph.ty(value) {
            Type::Int => DType::F64,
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

    /// A rough cost of each element, if `factor` is gathered in rows along `var`.
    fn cost_along(&mut self, factor: Id, var: Var) -> i64 {
        let (flat, _) = flatten::flatten_loads(self.graph, self.strides, &[factor]);
        let positions = columns::positions_read(self.graph, &flat).into_iter();
        let strides = positions.map(|at| columns::stride_along(self.graph, at, var));
        let costs =
            strides.map(|stride| stride.map_or(4, |stride| stride.saturating_abs().min(32)));
        costs.max().unwrap_or(0) + 24 / self.graph.extent(var)
    }

    fn decoded_panel(&mut self, format: &Format, batch: &Cut, side: Cut, summed: &Cut) -> Panel {
        let pairs = block_at(self.graph, [batch, &side, summed]);
        let decoder = Decoder::new(
            self.graph,
            self.strides,
            format,
            &pairs,
            &side.within,
            summed.within[0],
        );
        Panel {
            filler: Filler::Decoder(Box::new(decoder)),
            side,
            strides: [summed.size(), 1],
        }
    }

    fn panel(&mut self, factor: Id, batch: &Cut, side: Cut, summed: &Cut, in_rows: bool) -> Panel {
        let (dtype, graph) = (self.holder(factor), &mut *self.graph);
        let factor = match graph.ty(factor) {
            Type::Int => graph.to_real(factor),
            _ => factor,
        };
        let pairs = block_at(graph, [batch, &side, summed]);
        let mut value = [factor];
        flatten::substitute(graph, &mut value, &pairs);
        let [along_side, along_sum] =
            [&side, summed].map(|cut| self.cost_along(value[0], cut.within[cut.within.len() - 1]));
        let (order, strides) = if along_side < along_sum && !in_rows {
            ([summed, &side], [1, side.size()])
        } else {
            ([&side, summed], [summed.size(), 1])
        };
        let vars = order.map(|cut| &cut.within[..]).concat();
        let graph = &mut *self.graph;
        let sink = Sink::Store {
            tensor: graph.new_map("panel", dtype, vec![vars.clone()], value[0]),
            index: &[graph.flatten_vars(&vars)],
            accumulate: false,
        };
        Panel {
            filler: Filler::Stage(Box::new(Stage::new(
                graph,
                self.strides,
                &vars,
                value[0],
                sink,
                self.exact,
            ))),
            side,
            strides,
        }
    }

    /// The map's own memory, if the sums are its elements and `gemm` can write them there.
    fn direct(&mut self, phase: &Phase, cuts: [&Cut; 3]) -> Option<Destination> {
        let graph = &mut *self.graph;
        let layout = flatten::layout_of(graph, self.strides, self.tensor);
        if layout.ends_at_lengths() || phase.overhang.is_some() {
            return None;
        }
        let plain = phase.value == phase.sum && phase.exact.is_none() && !self.accumulate;
        let position = flatten::position_of(graph, self.strides, self.tensor, &phase.index);
        let destination = destination_at(graph, position, cuts, 0)?;
        let dense = destination.rows.step == 1 || destination.columns.step == 1;
        let same_type = graph.tensor(self.tensor).dtype == graph.precision();
        (plain && dense && same_type && phase.count.is_none()).then_some(destination)
    }

    fn through_temporary(
        &mut self,
        phase: &Phase,
        cuts: [&Cut; 3],
        parts: usize,
    ) -> (Destination, Epilogue) {
        let graph = &mut *self.graph;
        let vars = [&phase.batch[..], &phase.rows, &phase.columns].concat();
        let (points, part) = (graph.points(&vars), graph.new_var(parts as i64));
        let position = graph.flatten_vars(&vars);
        let destination = destination_at(graph, position, cuts, points as usize);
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
        let destination = destination.expect("row-major points are evenly spaced");
        (destination, epilogue)
    }
}

/// The variables of the block whose numbers a new tensor holds.
fn block_at(graph: &mut Graph, cuts: [&Cut; 3]) -> Vec<(Var, Id)> {
    let numbers = graph.new_tensor("block", DType::I64, vec![3], Source::Input(0));
    let mut pairs = Vec::new();
    for (at, cut) in cuts.into_iter().enumerate() {
        let at = graph.int(at as i64);
        let number = graph.load(numbers, &[at]);
        pairs.extend(cut.replacements(graph, number));
    }
    pairs
}

fn destination_at(
    graph: &Graph,
    position: Id,
    [batch, rows, columns]: [&Cut; 3],
    part_stride: usize,
) -> Option<Destination> {
    let stride =
        |var| columns::stride_along(graph, position, var).expect("an index is linear") as usize;
    Some(Destination {
        origin: graph.as_linear(position).constant as usize,
        part_stride,
        batch: batch.spacing(graph, &stride)?,
        rows: rows.spacing(graph, &stride)?,
        columns: columns.spacing(graph, &stride)?,
    })
}
