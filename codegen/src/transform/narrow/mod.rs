//! Makes the factors of matrix products on 16-bit data plain reads of 16-bit tensors, which is what
//! tensor cores take. This is the one pass that rounds where the formula does not.
//!
//! What is rounded is a value that the formula computes, as PyTorch would store it, so its range
//! suffices wherever PyTorch's does. A scale leaves the sum where that spares a rounding.

mod data;
mod sides;
mod stage;

use super::build::{VarLengths, mentioned, mentions_any, set_roots, times, with_program};
use super::contraction::{Bytewise, fits};
use super::differentiate::detach_cancelling_extrema;
use super::product::{Factor, multiply, take_factors};
use super::{hoist, is_packed, share};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, Node, Program, ReduceOp, Source, TensorId, Var, work};
pub(super) use data::Data;
pub use data::narrow_origin;
pub(super) use sides::Sides;
use stage::Stage;

/// From this many uses of each element, a factor is worth a tensor larger than those it is made of.
const MANY_USES: i64 = 64;
/// The bytes that such a tensor may take beyond those of the product's own.
const SPARE_BYTES: i64 = 16 << 20;

/// Gives products and their computed factors tensors of their own. Differentiation then makes one
/// plain product for each factor, where it would carry each path through the factor into the sum.
pub(super) fn stage_products(graph: &mut Graph, outputs: &[TensorId]) {
    if !data::has_narrow_floats(graph) {
        return;
    }
    // A later `vjp` may name any tensor that there is so far, so none of those is merged.
    let named = graph.tensor_count();
    with_program(graph, outputs, |program| {
        detach_cancelling_extrema(program);
        outline(program, Moment::BeforeDerivative);
        rewrite_products(program, Moment::BeforeDerivative);
        if program.graph.tensor_count() > named {
            share::share_from(program, named);
        }
    });
}

/// Takes products out of the loops and branches around them, where no tensor core could serve them.
pub(super) fn outline_products(program: &mut Program) {
    if data::has_narrow_floats(&program.graph) {
        outline(program, Moment::Last);
    }
}

/// A product that is outlined for being repeated makes others of its size affordable.
fn outline(program: &mut Program, moment: Moment) {
    let largest = |program: &Program| {
        let tensors = program.live_tensors().into_iter();
        tensors.fold(0, |most, id| program.graph.tensor(id).elements().max(most))
    };
    let before = largest(program);
    outline_up_to(program, moment, before);
    if largest(program) > before {
        outline_up_to(program, moment, largest(program));
    }
}

fn outline_up_to(program: &mut Program, moment: Moment, largest: i64) {
    let mut data = Data::new(&program.narrow_inputs);
    hoist::move_reductions(
        program,
        moment == Moment::BeforeDerivative,
        |graph, site| {
            let is_affordable = graph.points(graph.free_vars(site.id)) <= largest;
            !site.is_root
                && (is_affordable || hoist::is_repeated(graph, site))
                && data.element_of_sum(graph, site.id).is_some()
        },
    );
}

/// Whether any product has changed.
pub(super) fn narrow_factors(program: &mut Program) -> bool {
    data::has_narrow_floats(&program.graph) && rewrite_products(program, Moment::Last)
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// Any read will do as a factor, and each must stay a read of its tensor.
    BeforeDerivative,
    Last,
}

struct Rewriter {
    moment: Moment,
    data: Data,
    /// Those of the tensor being rewritten.
    lengths: VarLengths,
}

fn rewrite_products(program: &mut Program, moment: Moment) -> bool {
    let mut rewriter = Rewriter {
        moment,
        data: Data::new(&program.narrow_inputs),
        lengths: VarLengths::default(),
    };
    let tensors = program.live_tensors();
    let (graph, mut changed) = (&mut program.graph, false);
    for tensor in work::while_allowed(tensors) {
        rewriter.lengths = VarLengths::of(graph, tensor);
        let source = graph.tensor(tensor).source.clone();
        let mut roots = graph.rewrite(&source.roots(), |graph, id| {
            rewriter.sum(graph, id).unwrap_or(id)
        });
        if let Source::Scatter { over, index, .. } = &source {
            roots[1] = (rewriter.scattered(graph, over, index, roots[1])).unwrap_or(roots[1]);
        }
        if roots != source.roots() {
            set_roots(graph, tensor, &roots);
            changed = true;
        }
    }
    changed
}

impl Rewriter {
    fn sum(&mut self, graph: &mut Graph, id: Id) -> Option<Id> {
        let (mut sides, reduce) = (Sides::of_sum(graph, id)?, graph.as_reduce(id)?);
        let term = self.term(graph, &mut sides)?;
        let sum = graph.reduce(ReduceOp::Sum, &reduce.over, term);
        let scaled = multiply(graph, sum, &sides.scale);
        let has_terms = graph.as_bool(sides.guard) == Some(true)
            && (reduce.over.iter()).all(|&(_, count)| graph.range(count).low > 0);
        if has_terms || sides.scale.iter().all(|factor| factor.is_weight(graph)) {
            return Some(scaled);
        }
        // A sum with no term is zero, even if the scale is not finite. The test is for the NaN, so
        // that a sum which merely happens to be zero keeps its gradient.
        let zero = graph.real(0.0);
        let spoilt = [
            graph.compare(Comparison::Equal, sum, zero),
            graph.is_nan(scaled),
        ];
        let spoilt = graph.all(spoilt);
        Some(graph.select(spoilt, zero, scaled))
    }

    fn scattered(
        &mut self,
        graph: &mut Graph,
        over: &[Var],
        index: &[Id],
        value: Id,
    ) -> Option<Id> {
        let outer = mentioned(graph, over, index);
        let mut summed = over.to_vec();
        summed.retain(|var| !outer.contains(var));
        let mut sides = Sides::of(graph, value, outer, summed)?;
        let guard = std::mem::replace(&mut sides.guard, graph.bool(true));
        let term = self.term(graph, &mut sides)?;
        let scaled = multiply(graph, term, &sides.scale);
        Some(graph.guarded(guard, scaled))
    }

    /// The guarded product of the two sides, to which `sides.scale` is still to be applied.
    fn term(&mut self, graph: &mut Graph, sides: &mut Sides) -> Option<Id> {
        let element = self.data.element(graph, sides)?;
        let are_packed = sides.values.iter().all(|&id| is_packed(graph, id));
        if are_packed && Bytewise::of(graph, sides.values, &sides.summed).is_some() {
            return None;
        }
        let [left, right] = [0, 1].map(|side| self.side(graph, sides, side, element));
        if [left, right] == sides.values && sides.scale.is_empty() {
            return None;
        }
        let product = times(graph, left, right);
        Some(graph.guarded(sides.guard, product))
    }

    fn side(&mut self, graph: &mut Graph, sides: &mut Sides, side: usize, element: DType) -> Id {
        let whole = sides.values[side];
        let (guard, value) = padded(graph, whole);
        let is_ready = match self.moment {
            Moment::BeforeDerivative => matches!(graph.node(value), Node::Load(..)),
            Moment::Last => fits(graph, value, element),
        };
        if is_ready {
            return whole;
        }
        if let Some((read, scale)) = self.scaled_read(graph, value, &sides.summed, element) {
            sides.scale.extend(scale);
            return graph.guarded(guard, read);
        }
        // Whether to expand packed data is the schedule's choice.
        if self.moment == Moment::Last && is_packed(graph, value) {
            let rounded = graph.round(element, value);
            return graph.guarded(guard, rounded);
        }
        let (guard, value) = stage::with_padding_outside(graph, guard, value);
        let results = graph.points(&sides.outer);
        let room = match sides.uses[side] >= MANY_USES {
            true => bytes_read(graph, &sides.values)
                .saturating_add(results.saturating_mul(element.size() as i64))
                .saturating_add(SPARE_BYTES),
            // With room for padding.
            false => bytes_read(graph, &[value]).saturating_mul(3) / 2,
        };
        let stage = Stage::like_its_read(graph, value, guard)
            .or_else(|| Stage::dense(graph, value, &self.lengths))
            .filter(|stage| stage.elements(graph) <= room / element.size() as i64);
        let rounded = match stage {
            Some(stage) => stage.stored(graph, element, self.moment == Moment::Last),
            None => graph.round(element, value),
        };
        graph.guarded(guard, rounded)
    }

    /// `value` as a read of `element`s, and factors that are constant along the sum.
    fn scaled_read(
        &self,
        graph: &mut Graph,
        mut value: Id,
        summed: &[Var],
        element: DType,
    ) -> Option<(Id, Vec<Factor>)> {
        if let Node::Load(tensor, index) = graph.node(value).clone()
            && self.moment == Moment::Last
        {
            value = graph.inline_load(tensor, &index)?;
        }
        let (guard, value) = padded(graph, value);
        let (rest, scale) = take_factors(graph, value, |graph: &mut Graph, factor: Factor| {
            !mentions_any(graph, factor.id, summed)
        });
        let scale_nodes = graph.reachable(&Vec::from_iter(scale.iter().map(|factor| factor.id)));
        let (_, read) = padded(graph, rest);
        let is_plain = matches!(graph.node(read), Node::Load(tensor, _) if graph.tensor(*tensor).dtype == element);
        // A sum in the scale would be computed again for each element of the product.
        let is_cheap = self.moment == Moment::BeforeDerivative
            || scale_nodes.iter().all(|&id| graph.as_fold(id).is_none());
        (is_plain && is_cheap).then(|| (graph.guarded(guard, rest), scale))
    }
}

/// As [`Graph::as_guarded`], for a guard that no data decides.
fn padded(graph: &mut Graph, id: Id) -> (Id, Id) {
    match graph.as_guarded(id) {
        (guard, value) if graph.is_known_at_launch(guard) => (guard, value),
        _ => (graph.bool(true), id),
    }
}

fn bytes_read(graph: &Graph, values: &[Id]) -> i64 {
    let tensors = graph.tensors_read(values).into_iter();
    tensors.fold(0, |sum, id| sum.saturating_add(graph.tensor(id).bytes()))
}
