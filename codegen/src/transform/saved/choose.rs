//! Which values to save: those that a trial gradient needs, and that cost less to keep than to compute.

use rustc_hash::FxHashMap;

use super::uses::Uses;
use super::values::{BYTE, Candidate, Kind, Values, exact_dtype};
use super::{Item, Saved};
use crate::DType;
use crate::ir::{Graph, Node, RealOp, Source, TensorId, Type, Unary, work};
use crate::transform::differentiate::vjp;
use crate::transform::narrow::stage_products;

/// What one more tensor costs a call, whatever its size, in instructions.
const OVERHEAD: f64 = (1 << 18) as f64;
const MOST_SAVED: usize = 24;
/// How many times larger than the op's own tensors a named stage may be, and still count. A hidden
/// layer is a few times larger; a matrix of scores grows with the square of a length.
const WIDEST_STAGE: i64 = 8;

/// The values to save for the gradients of `wanted`, but for inner products with `hidden` elements or
/// more. `everything` is for tests, and ignores the costs.
pub fn choose(
    graph: &mut Graph,
    outputs: &[TensorId],
    wanted: &[TensorId],
    hidden: Option<i64>,
    everything: bool,
) -> Vec<Saved> {
    let room = room(graph, outputs);
    stage_products(graph, outputs);
    let values = Values::of(graph, outputs, hidden);
    if values.candidates.is_empty() {
        return Vec::new();
    }
    let choices = work::limited(work::MOST_STEPS / 4, || {
        let mut trial = graph.clone();
        let gradients = trial_gradients(&mut trial, outputs, wanted);
        let chooser = Chooser {
            graph: &trial,
            values: &values,
            outputs,
            gradients: gradients.into_iter().map(Item::Tensor).collect(),
            room,
            everything,
        };
        chooser.consistent_choices()
    });
    let saved = |choice: Choice| match choice.output {
        Some(tensor) => {
            let axes = match &graph.tensor(tensor).source {
                Source::Map { axes, .. } => axes.clone(),
                _ => Vec::new(),
            };
            let index = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
            let item = choice.item;
            Saved {
                tensor,
                item,
                index,
            }
        }
        None => values.stored(graph, choice.item, choice.dtype),
    };
    choices.unwrap_or_default().into_iter().map(saved).collect()
}

/// The most bytes that a saved value may have.
fn room(graph: &Graph, outputs: &[TensorId]) -> i64 {
    let live = graph.dependency_order(outputs);
    let is_own = |id: &&TensorId| {
        outputs.contains(id) || matches!(graph.tensor(**id).source, Source::Input(_))
    };
    let bytes = |&id: &TensorId| graph.tensor(id).bytes();
    let own = live.iter().filter(is_own).map(bytes);
    let (largest, all) = (
        own.clone().max().unwrap_or(0),
        own.fold(0, i64::saturating_add),
    );
    let stages = live.iter().map(bytes);
    (stages.filter(|&bytes| bytes / WIDEST_STAGE <= largest)).fold(all, i64::max)
}

/// The gradients for cotangents that no call gives.
pub fn trial_gradients(
    graph: &mut Graph,
    outputs: &[TensorId],
    wanted: &[TensorId],
) -> Vec<TensorId> {
    let mut seeds = Vec::new();
    for &output in outputs {
        let (dtype, shape) = (
            graph.tensor(output).dtype,
            graph.tensor(output).shape.clone(),
        );
        if dtype.is_float() {
            let cotangent = graph.new_tensor("cotangent", dtype, shape, Source::Input(usize::MAX));
            graph.copy_lengths(output, cotangent);
            seeds.push((output, cotangent));
        }
    }
    vjp(graph, &seeds, wanted)
}

struct Chooser<'a> {
    graph: &'a Graph,
    values: &'a Values,
    outputs: &'a [TensorId],
    gradients: Vec<Item>,
    room: i64,
    everything: bool,
}

/// Whether to save a candidate, where its costs do not decide.
type Verdicts = FxHashMap<Item, bool>;

struct Choice {
    candidate: Candidate,
    /// The candidate, or what the gradient makes of it.
    item: Item,
    dtype: DType,
    /// The output that holds it.
    output: Option<TensorId>,
}

fn items(choices: &[Choice]) -> Vec<Item> {
    choices.iter().map(|choice| choice.item).collect()
}

impl Chooser<'_> {
    /// Once a product is rounded, a statistic of it does not suit it: its maximum, say, would be none
    /// of its elements. So that is computed again. The place of a maximum is saved at any cost, as the
    /// rounded product could have another.
    fn consistent_choices(&self) -> Vec<Choice> {
        let mut verdicts = Verdicts::default();
        loop {
            let (choices, count) = (self.choices(&verdicts), verdicts.len());
            let is_rounded = |choice: &&Choice| {
                choice.dtype.size() < exact_dtype(self.graph, choice.item).size()
            };
            let rounded: Vec<&Choice> = choices.iter().filter(is_rounded).collect();
            if rounded.is_empty() {
                return choices;
            }
            for &Candidate { item, kind, .. } in work::while_allowed(&self.values.candidates) {
                let own = choices.iter().find(|choice| choice.candidate.item == item);
                let verdict = match (kind, own) {
                    (Kind::Statistic, Some(_)) => false,
                    (Kind::Place, None) => true,
                    _ => continue,
                };
                let mut others = items(&choices);
                others.retain(|&other| own.is_none_or(|own| other != own.item));
                let sources = Uses::of(self.graph, &[item], &others);
                let is_source =
                    |one: &&Choice| sources.needs(one.item) || sources.needs(one.candidate.item);
                if rounded.iter().any(is_source) {
                    verdicts.insert(item, verdict);
                }
            }
            if verdicts.len() == count || work::is_exhausted() {
                return choices;
            }
        }
    }

    /// From the outputs back, as saving a value may spare the gradient all that it is made of.
    fn choices(&self, verdicts: &Verdicts) -> Vec<Choice> {
        let mut choices: Vec<Choice> = Vec::new();
        let mut uses = Uses::of(self.graph, &self.gradients, &[]);
        for &candidate in work::while_allowed(self.values.candidates.iter().rev()) {
            let is_open = choices.len() < MOST_SAVED
                && uses.needs(candidate.item)
                && choices.iter().all(|choice| choice.item != candidate.item);
            let verdict = verdicts.get(&candidate.item).copied();
            if is_open && let Some(choice) = self.choice(candidate, &uses, verdict) {
                choices.push(choice);
                uses = Uses::of(self.graph, &self.gradients, &items(&choices));
            }
        }
        choices.retain(|choice| uses.needs(choice.item));
        choices
    }

    fn choice(&self, candidate: Candidate, uses: &Uses, verdict: Option<bool>) -> Option<Choice> {
        let graph = self.graph;
        let elements = self.values.elements(graph, candidate.item)?;
        let next = |&item: &Item| {
            let is_pointwise = |&user: &Item| {
                self.values.elements(graph, user) == Some(elements) && is_real_function(graph, user)
            };
            (uses.only_user(item).filter(is_pointwise)).filter(|_| candidate.kind != Kind::Factor)
        };
        let chain: Vec<Item> = std::iter::successors(Some(candidate.item), next).collect();
        let rounding = match candidate.kind {
            Kind::Product(element) => element,
            _ => None,
        };
        let in_an_output = chain.iter().find_map(|&item| {
            let output = *self.outputs.iter().find(|&&id| holds(graph, id, item))?;
            let dtype = graph.tensor(output).dtype;
            (dtype == exact_dtype(graph, item) || Some(dtype) == rounding).then_some((item, output))
        });
        // A product is rounded after its bias and its scale, as PyTorch's is. The sign of the sum is
        // then the one that the forward pass saw.
        let steps = chain.iter().zip(&chain[1..]);
        let moved =
            steps.take_while(|&(&from, &to)| keeps_range(graph, to) && !widens(graph, from, to));
        let last = moved.last().map_or(candidate.item, |(_, &to)| to);
        let (item, dtype, passes) = match in_an_output {
            Some((item, output)) => (item, graph.tensor(output).dtype, 1.0),
            None => {
                let exact = exact_dtype(graph, last);
                let dtype = rounding
                    .filter(|_| exact == graph.precision())
                    .unwrap_or(exact);
                (
                    last,
                    dtype,
                    if candidate.kind == Kind::Factor {
                        1.0
                    } else {
                        2.0
                    },
                )
            }
        };
        let bytes = elements.saturating_mul(dtype.size() as i64);
        let pays = bytes <= self.room && candidate.work > passes * BYTE * bytes as f64 + OVERHEAD;
        verdict
            .unwrap_or(pays || self.everything)
            .then_some(Choice {
                candidate,
                item,
                dtype,
                output: in_an_output.map(|(_, output)| output),
            })
    }
}

fn is_real_function(graph: &Graph, item: Item) -> bool {
    match item {
        Item::Node(id) => graph.ty(id) == Type::Real && graph.as_fold(id).is_none(),
        Item::Tensor(id) => {
            graph.tensor(id).dtype.is_float()
                && matches!(graph.tensor(id).source, Source::Map { .. })
        }
    }
}

/// Whether the item is a copy, a sum or a multiple of its parts, unlike an exponential.
fn keeps_range(graph: &Graph, item: Item) -> bool {
    let Item::Node(id) = item else { return true };
    match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) => a != b,
        Node::RealOp(op, ..) => matches!(op, RealOp::Add | RealOp::Sub | RealOp::Div),
        Node::Load(..) | Node::Round(..) | Node::Unary(Unary::Neg | Unary::Detach, _) => true,
        _ => false,
    }
}

/// Whether the step takes in wider data, with which PyTorch would leave the 16-bit type.
fn widens(graph: &Graph, from: Item, to: Item) -> bool {
    let (Item::Node(from), Item::Node(to)) = (from, to) else {
        return false;
    };
    let known = graph.tensors_read(&[from]);
    let is_wide = |id: &TensorId| !known.contains(id) && graph.tensor(*id).dtype.size() > 2;
    graph.tensors_read(&[to]).iter().any(is_wide)
}

fn holds(graph: &Graph, output: TensorId, item: Item) -> bool {
    match (item, &graph.tensor(output).source) {
        (Item::Tensor(tensor), _) => tensor == output,
        (Item::Node(id), &Source::Map { value, .. }) => id == value,
        _ => false,
    }
}
