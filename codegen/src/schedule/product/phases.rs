//! The product that one kernel computes, and joining the phases of a stride into one.
//!
//! Phases that read the same tensors at shifted indices differ only in constants, which go into
//! tables. One launch then runs them side by side, so their interleaved stores meet in the cache.

use super::address::Address;
use super::decode::Decoding;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, Node, RealOp, Source, Substitution, TensorId, Value, Var};
use crate::schedule::Memory;
use crate::transform::contraction::{Overhang, Phase};
use crate::transform::lengths::assuming;

/// No more taps than this are tabulated, over all phases.
const MOST_TAPS: i64 = 1024;

#[derive(Clone, Debug)]
pub struct Product {
    pub batch: Vec<Var>,
    /// A batch variable that neighbouring blocks step through.
    pub phase: Option<Var>,
    /// The variables of each factor alone.
    pub outer: [Vec<Var>; 2],
    pub summed: Vec<Var>,
    pub factors: [Id; 2],
    /// What multiplies the sums of each step, if the factors have been parted from their scales.
    pub scale: Option<Id>,
    /// How many values of the first summed variable a matrix uses, and their mean share of them all.
    pub taps: Option<(Id, f64)>,
    /// If the summed variables are in an order that suits the decoding of one factor.
    pub decoding: Option<Decoding>,
    /// Where the result belongs to the output.
    pub inside: Id,
    pub overhang: Option<Overhang>,
    pub tensor: TensorId,
    pub index: Vec<Id>,
    pub sum: Id,
    pub value: Id,
    /// One term of the sum as declared, if the product may multiply a zero that it does not.
    pub exact_term: Option<Id>,
}

impl Product {
    pub fn of(graph: &mut Graph, tensor: TensorId, phase: &Phase) -> Product {
        let term = |exact: Id| graph.as_reduce(exact).map_or(exact, |sum| sum.body);
        let exact_term = phase.exact.map(term);
        let inside = phase.overhang.as_ref().map(|overhang| overhang.inside);
        Product {
            exact_term,
            batch: phase.batch.clone(),
            phase: None,
            outer: [phase.rows.clone(), phase.columns.clone()],
            summed: phase.summed.clone(),
            factors: [phase.left, phase.right],
            scale: None,
            taps: phase
                .count
                .map(|count| (count, share_of_terms(graph, phase))),
            decoding: None,
            inside: inside.unwrap_or_else(|| graph.bool(true)),
            overhang: phase.overhang.clone(),
            tensor,
            index: phase.index.clone(),
            sum: phase.sum,
            value: phase.value,
        }
    }

    pub fn output(&self, graph: &mut Graph, memory: &Memory) -> Address {
        let exists = memory.exists(graph, self.tensor, &self.index);
        let guard = graph.and(self.inside, exists);
        Address::new(graph, memory, self.tensor, &self.index, guard)
    }

    /// The batch variables, and the phase.
    pub fn shared(&self) -> Vec<Var> {
        self.batch.iter().copied().chain(self.phase).collect()
    }

    /// Whether a term lies within the count that data give.
    pub fn is_counted(&self, graph: &mut Graph) -> Id {
        match self.taps.filter(|_| self.phase.is_none()) {
            Some((count, _)) => {
                let first = graph.var(self.summed[0]);
                graph.compare(Comparison::Less, first, count)
            }
            None => graph.bool(true),
        }
    }

    /// Whether data let a matrix have all of its terms or none.
    pub fn has_all_or_none(&self, graph: &mut Graph) -> bool {
        self.taps.is_some_and(|(count, _)| {
            let all = graph.as_guarded(count).1;
            graph.as_int(all) == Some(graph.extent(self.summed[0]))
        })
    }

    /// Drops the factors' tests of the count, if it ends with a step of so many terms.
    pub fn rely_on_count(&mut self, graph: &mut Graph, depth: i64) {
        let per_tap = graph.points(self.summed.get(1..).unwrap_or_default());
        if self.taps.is_some() && (per_tap % depth == 0 || self.has_all_or_none(graph)) {
            let is_counted = self.is_counted(graph);
            self.factors = self.factors.map(|id| assuming(graph, id, is_counted));
        }
    }
}

/// Matrices whose counts come from data seldom share their terms, so they have no more together than
/// the tensors of a factor hold.
fn share_of_terms(graph: &Graph, phase: &Phase) -> f64 {
    let share = |factor: Id| {
        let read = graph.tensors_read(&[factor]).into_iter();
        let held = read.fold(0, |most, id| graph.tensor(id).elements().max(most));
        held as f64 / graph.points(graph.free_vars(factor)) as f64
    };
    share(phase.left).max(share(phase.right)).min(1.0)
}

/// All phases as one product, in which each is a batch with its own taps, and multiplies no zeros.
/// `None` unless they differ only in constants.
pub fn join(graph: &mut Graph, tensor: TensorId, phases: &[Phase]) -> Option<Product> {
    Some(Family::new(graph, tensor, phases)?.as_batches(graph))
}

/// The constant part of each index of each factor.
type Tap = [Vec<i64>; 2];

/// Phases in the variables of the first, which is the largest.
struct Family {
    /// All but the factors and what follows from the taps.
    base: Product,
    phase: Var,
    /// Each factor's tensor, and its indices less their constants.
    reads: [(TensorId, Vec<Id>); 2],
    taps: Vec<Vec<Tap>>,
    guarded: bool,
}

impl Family {
    fn new(graph: &mut Graph, tensor: TensorId, phases: &[Phase]) -> Option<Family> {
        let roles = |phase: &Phase| [&phase.batch, &phase.rows, &phase.columns].map(Vec::clone);
        let live: Vec<&Phase> = phases.iter().filter(|p| !graph.is_zero(p.left)).collect();
        let mut common = live.first()?.summed.clone();
        common.retain(|var| live.iter().all(|phase| phase.summed.contains(var)));
        let outputs = roles(&phases[0]).concat();
        let phase = graph.new_var(phases.len() as i64);
        let which = graph.var(phase);

        let mut base = Product::of(graph, tensor, &phases[0]);
        let (mut reads, mut taps, mut budget) = (None, Vec::new(), MOST_TAPS);
        let mut origins = Vec::new();
        for (number, each) in phases.iter().enumerate() {
            if roles(each).map(|vars| vars.len()) != roles(&phases[0]).map(|vars| vars.len()) {
                return None;
            }
            let renamed = roles(each).concat().into_iter().zip(&outputs);
            let pairs: Vec<_> = renamed.map(|(from, &to)| (from, graph.var(to))).collect();
            let mut rename = Substitution::new(pairs);
            let index: Vec<Id> = each
                .index
                .iter()
                .map(|&at| rename.apply(graph, at))
                .collect();
            let (steps, origin) = split_constants(graph, &index);
            if steps != split_constants(graph, &phases[0].index).0 {
                return None;
            }
            origins.push(origin);
            let value = rename.apply(graph, each.value);
            let this = graph.equals(which, number as i64);
            base.value = graph.select(this, value, base.value);

            let mut own = each.summed.clone();
            own.retain(|var| !common.contains(var));
            budget = budget.checked_sub(graph.points(&own)).filter(|&n| n >= 0)?;
            let factors = [each.left, each.right].map(|id| rename.apply(graph, id));
            taps.push(list_taps(graph, factors, &own, &mut reads)?);
        }

        let steps = split_constants(graph, &phases[0].index).0;
        base.index = shifted(graph, &steps, &origins, which);
        for (position, &var) in outputs.iter().enumerate() {
            let own = |phase: &Phase| roles(phase).concat()[position];
            let extents: Vec<i64> = phases.iter().map(|p| graph.extent(own(p))).collect();
            let (at, extent) = (graph.var(var), look_up(graph, &extents, which));
            let within = graph.compare(Comparison::Less, at, extent);
            base.inside = graph.and(base.inside, within);
        }
        base.summed = common;
        Some(Family {
            base,
            phase,
            reads: reads?,
            taps,
            guarded: phases.iter().any(|phase| phase.exact.is_some()),
        })
    }

    fn as_batches(&self, graph: &mut Graph) -> Product {
        let counts: Vec<i64> = self.taps.iter().map(|taps| taps.len() as i64).collect();
        let most = counts.iter().copied().fold(1, i64::max);
        let tap = graph.new_var(most);
        let position = graph.flatten_vars(&[self.phase, tap]);
        let factors = [0, 1].map(|side| {
            let slots = self.taps.iter().flat_map(|taps| {
                (0..most as usize).map(move |at| taps.get(at).map(|tap| &tap[side]))
            });
            self.read(graph, side, slots.collect(), position)
        });
        let which = graph.var(self.phase);
        let share = counts.iter().sum::<i64>() as f64 / (most * counts.len() as i64) as f64;
        Product {
            phase: Some(self.phase),
            summed: [&[tap], &self.base.summed[..]].concat(),
            factors,
            taps: Some((look_up(graph, &counts, which), share)),
            exact_term: self.guarded.then(|| term_within_bounds(graph, factors)),
            ..self.base.clone()
        }
    }

    /// A factor whose constants are those of the slot at `position`; zero at an empty slot.
    fn read(
        &self,
        graph: &mut Graph,
        side: usize,
        slots: Vec<Option<&Vec<i64>>>,
        position: Id,
    ) -> Id {
        let (tensor, steps) = &self.reads[side];
        let filled: Vec<&Vec<i64>> = slots.iter().flatten().copied().collect();
        // An empty slot is out of range along an axis that has a table anyway.
        let varies = |&axis: &usize| filled.iter().any(|slot| slot[axis] != filled[0][axis]);
        let axis = (0..steps.len()).find(varies).unwrap_or(0);
        let mut outside = filled[0].clone();
        outside[axis] = -1 - graph.range(steps[axis]).high;
        let constants = slots.iter().map(|slot| slot.unwrap_or(&outside).clone());
        let index = shifted(graph, steps, &constants.collect::<Vec<_>>(), position);
        graph.load(*tensor, &index)
    }
}

/// The product of two reads, and no term at all where either lies outside its tensor.
fn term_within_bounds(graph: &mut Graph, factors: [Id; 2]) -> Id {
    let mut conditions = Vec::new();
    for factor in factors {
        if let Node::Load(tensor, index) = graph.node(factor).clone() {
            conditions.push(graph.in_bounds(tensor, &index));
        }
    }
    let counts = graph.all(conditions);
    let term = graph.real_op(RealOp::Mul, factors[0], factors[1]);
    graph.guarded(counts, term)
}

/// The taps at each point of `own`, if both factors are plain reads of the form in `reads`.
fn list_taps(
    graph: &mut Graph,
    factors: [Id; 2],
    own: &[Var],
    reads: &mut Option<[(TensorId, Vec<Id>); 2]>,
) -> Option<Vec<Tap>> {
    let sizes: Vec<i64> = own.iter().map(|&var| graph.extent(var)).collect();
    let mut taps = Vec::new();
    for point in 0..graph.points(own) {
        let point = graph.int(point);
        let mut fix = Substitution::new(own.iter().copied().zip(graph.unflatten(point, &sizes)));
        let factors = factors.map(|id| fix.apply(graph, id));
        if factors.iter().any(|&id| graph.is_zero(id)) {
            continue;
        }
        let [left, right] = factors.map(|id| match graph.node(id).clone() {
            Node::Load(tensor, index) if !index.is_empty() => {
                let (steps, constants) = split_constants(graph, &index);
                let tame = steps.iter().all(|&step| !graph.reads_data(step));
                tame.then_some(((tensor, steps), constants))
            }
            _ => None,
        });
        let (left, right) = (left?, right?);
        let form = [left.0, right.0];
        if *reads.get_or_insert_with(|| form.clone()) != form {
            return None;
        }
        taps.push([left.1, right.1]);
    }
    Some(taps)
}

/// Each index less its constant, and the constants.
fn split_constants(graph: &mut Graph, index: &[Id]) -> (Vec<Id>, Vec<i64>) {
    let split = |&at: &Id| {
        let sum = graph.as_linear(at);
        (graph.linear(&sum.terms, 0), sum.constant)
    };
    index.iter().map(split).unzip()
}

/// `steps`, each plus its entry in the row of `constants` at `position`.
fn shifted(graph: &mut Graph, steps: &[Id], constants: &[Vec<i64>], position: Id) -> Vec<Id> {
    let shift = |(axis, &step): (usize, &Id)| {
        let column: Vec<i64> = constants.iter().map(|row| row[axis]).collect();
        let constant = look_up(graph, &column, position);
        graph.add(step, constant)
    };
    steps.iter().enumerate().map(shift).collect()
}

/// `values[position]`.
fn look_up(graph: &mut Graph, values: &[i64], position: Id) -> Id {
    if values.iter().all(|&value| value == values[0]) {
        return graph.int(values[0]);
    }
    let narrow = values.iter().all(|&value| i32::try_from(value).is_ok());
    let dtype = if narrow { DType::I32 } else { DType::I64 };
    let source = Source::Table(values.iter().copied().map(Value::Int).collect());
    let table = graph.new_tensor("phase constants", dtype, vec![values.len() as i64], source);
    graph.load(table, &[position])
}
