//! How each factor of a product is read: where it lies, or from a panel that is gathered or decoded.

use opforge_codegen::DType;
use opforge_codegen::ir::{Graph, Id, Node, Source, TensorId, Type, Var};
use opforge_codegen::transform::contraction::Phase;

use super::Builder;
use super::cut::{Cut, Spacing};
use super::decode::Decoder;
use super::format::Format;
use super::multiply::LANES;
use crate::cpu::stage::{Sink, Stage};
use crate::cpu::{columns, flatten, pad};

/// With fewer uses of each element, a window is gathered as it is, with its guards.
const PADDED_USES: f64 = 1.5;
/// What moving an element costs, in multiply-adds: along a row, and across rows.
const COPY: f64 = 16.0;
const TRANSPOSE: f64 = 48.0;

pub enum Filler {
    /// Takes the numbers of the batch, the side's block and the sum's block as a tensor.
    Stage(Box<Stage>),
    Decoder(Box<Decoder>),
    /// No panel. With the tensor's first element, and where the blocks of the batch, the side and the sum start.
    InPlace(TensorId, isize, Box<[Spacing; 3]>),
}

pub struct Factor {
    pub filler: Filler,
    pub side: Cut,
    /// The offset of each point of a block's side, and of each of its terms.
    pub offsets: [Vec<isize>; 2],
    /// The elements of its panel.
    pub room: usize,
}

impl Factor {
    fn in_panel(
        filler: Filler,
        side: Cut,
        summed: &Cut,
        strides: [usize; 2],
        room: usize,
    ) -> Factor {
        let offsets = [(&side, strides[0]), (summed, strides[1])];
        let offsets =
            offsets.map(|(cut, stride)| (0..cut.size()).map(|at| (at * stride) as isize).collect());
        Factor {
            filler,
            side,
            offsets,
            room,
        }
    }
}

/// A read whose position is linear in the variables, and always within its tensor.
pub struct Placed {
    tensor: TensorId,
    position: Id,
}

/// The order of a panel's elements.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// Each term's side is contiguous, at a pitch of whole vectors.
    ByTerm,
    /// The terms of each point of the side are contiguous.
    BySide,
    Cheaper,
}

impl Builder<'_> {
    /// The phase with the factor on its right that is best read as vectors, and its left as a read in place.
    pub(super) fn oriented(&mut self, phase: Phase) -> (Phase, Option<Placed>) {
        let ways = [phase.clone(), phase.transposed()]
            .into_iter()
            .zip([COPY, TRANSPOSE]);
        let rated = ways.map(|(mut way, store)| {
            let [_, lines, lanes, terms] = way.sizes(self.graph).map(|size| size as f64);
            let placed = self.placed(&mut way);
            let mut moving = |factor: Id, vars: &[Var]| match vars
                .last()
                .map_or(0, |&var| self.cost_along(factor, var))
            {
                0..=2 => COPY,
                _ => TRANSPOSE,
            };
            let of_vectors =
                moving(way.right, &way.columns) * (lines / super::BLOCK_LINES as f64).ceil().sqrt();
            let of_scalars = moving(way.left, &way.rows).min(moving(way.left, &way.summed));
            let of_scalars = if placed.is_some() {
                0.0
            } else {
                of_scalars * (lanes / super::BLOCK_LANES as f64).ceil()
            };
            // A single vector keeps too few sums in flight.
            let padded = ((lanes / LANES as f64).ceil() * LANES as f64).max(1.4 * LANES as f64);
            (
                terms * (lines * padded + lanes * of_vectors + lines * of_scalars)
                    + lines * lanes * store,
                way,
                placed,
            )
        });
        let (_, phase, placed) = rated
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .expect("there are two ways");
        (phase, placed)
    }

    /// The left factor as a read in place, of a padded copy if need be, unless a panel is quicker to read.
    fn placed(&mut self, phase: &mut Phase) -> Option<Placed> {
        let graph = &mut *self.graph;
        let left = pad::padded(graph, phase.left, PADDED_USES);
        let Node::Load(tensor, _) = *graph.node(left) else {
            return None;
        };
        let flat = flatten::flatten_loads(graph, self.strides, &[left]).0[0];
        let Node::Load(_, position) = graph.node(flat) else {
            return None;
        };
        let (position, held) = (position[0], graph.tensor(tensor));
        let is_linear = graph
            .as_linear(position)
            .terms
            .iter()
            .all(|term| matches!(graph.node(term.0), Node::Var(_)));
        let is_window =
            graph.points(graph.free_vars(left)) as f64 >= PADDED_USES * held.elements() as f64;
        let step = columns::stride_along(graph, position, *phase.summed.last()?)?;
        let is_local =
            is_window || step.unsigned_abs() <= 4 || graph.points(&phase.columns) <= LANES as i64;
        let is_plain =
            held.dtype == graph.precision() && !held.has_lengths() && phase.count.is_none();
        (is_linear && is_local && is_plain).then_some(())?;
        phase.left = left;
        Some(Placed { tensor, position })
    }

    /// A rough cost of each element, if `factor` is gathered in rows along `var`.
    pub(super) fn cost_along(&mut self, factor: Id, var: Var) -> i64 {
        let (flat, _) = flatten::flatten_loads(self.graph, self.strides, &[factor]);
        let positions = columns::positions_read(self.graph, &flat).into_iter();
        let strides = positions.map(|at| columns::stride_along(self.graph, at, var));
        let costs =
            strides.map(|stride| stride.map_or(4, |stride| stride.saturating_abs().min(32)));
        costs.max().unwrap_or(0) + 24 / self.graph.extent(var)
    }

    pub(super) fn in_place(
        &self,
        Placed { tensor, position }: Placed,
        batch: &Cut,
        side: Cut,
        summed: &Cut,
    ) -> Factor {
        let stride = |var| super::stride(self.graph, position, var);
        let spacings = Box::new([batch, &side, summed].map(|cut| cut.spacing(&stride)));
        Factor {
            filler: Filler::InPlace(
                tensor,
                self.graph.as_linear(position).constant as isize,
                spacings,
            ),
            offsets: [&side, summed].map(|cut| cut.offsets(self.graph, &stride)),
            side,
            room: 0,
        }
    }

    pub(super) fn decoded(
        &mut self,
        format: &Format,
        batch: &Cut,
        side: Cut,
        summed: &Cut,
        is_stored: bool,
    ) -> Factor {
        let pairs = block_at(self.graph, [batch, &side, summed]);
        let decoder = Decoder::new(
            self.graph,
            self.strides,
            format,
            &pairs,
            &side.within,
            summed.within[0],
        );
        let room = side.size().next_multiple_of(super::vectors::ROWS)
            * summed.size()
            * usize::from(is_stored);
        Factor::in_panel(
            Filler::Decoder(Box::new(decoder)),
            side,
            summed,
            [summed.size(), 1],
            room,
        )
    }

    pub(super) fn gathered(
        &mut self,
        (factor, dtype): (Id, DType),
        batch: &Cut,
        side: Cut,
        summed: &Cut,
        order: Order,
    ) -> Factor {
        let graph = &mut *self.graph;
        let mut value = match graph.ty(factor) {
            Type::Int => [graph.to_real(factor)],
            _ => [factor],
        };
        let pairs = block_at(graph, [batch, &side, summed]);
        flatten::substitute(graph, &mut value, &pairs);
        let [along_side, along_sum] =
            [&side, summed].map(|cut| self.cost_along(value[0], cut.within[cut.within.len() - 1]));
        let whole_vectors = side.size().next_multiple_of(LANES);
        let (cuts, pitch, strides) = match order {
            Order::ByTerm => ([summed, &side], whole_vectors, [1, whole_vectors]),
            // An odd number of cache lines spreads the terms over the cache's sets.
            Order::Cheaper if along_side < along_sum => (
                [summed, &side],
                whole_vectors | LANES,
                [1, whole_vectors | LANES],
            ),
            _ => ([&side, summed], summed.size(), [summed.size(), 1]),
        };
        let (graph, height) = (&mut *self.graph, cuts[0].size());
        let sink = Sink::Store {
            tensor: graph.new_tensor(
                "panel",
                dtype,
                vec![height as i64, pitch as i64],
                Source::Input(0),
            ),
            index: &cuts.map(|cut| graph.flatten_vars(&cut.within)),
            accumulate: false,
        };
        let vars = cuts.map(|cut| &cut.within[..]).concat();
        let stage = Stage::new(graph, self.strides, &vars, value[0], sink, self.exact);
        Factor::in_panel(
            Filler::Stage(Box::new(stage)),
            side,
            summed,
            strides,
            height * pitch,
        )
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
