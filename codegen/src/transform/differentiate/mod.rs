//! Reverse-mode differentiation, from IR to IR. The adjoint of a read is a scatter.
//!
//! Tensors and reductions are both *sinks*: each gathers the flows from all its uses before it
//! passes anything on. A softmax row's sum is thus differentiated once, not once per element.

mod paths;
mod recurrence;
mod rules;
mod shift;
mod sources;
mod tangent;
mod weights;

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{
    as_index, convert, extents, load_at, mentioned, mentions_only, new_axes, plus, stored_over,
};
use super::chain::Matrices;
use super::narrow::stage_products;
use super::product::factors;
use super::scan::{Running, nested, nested_to_run};
use super::scope::ragged_count;
use crate::ir::work;
use crate::ir::{Comparison, Fold, Graph, Id, Length, Node, ReduceOp, Source, TensorId, Type, Var};
use rules::Adjoint;
pub(super) use shift::detach_cancelling_extrema;
pub use sources::gradient_sources;
use weights::Weighted;

/// A sum of more contributions goes through subtotals, as fusing each costs the whole sum's size.
const MOST_PARTS: usize = 64;

/// The gradient of each `wanted` tensor, given pairs of an output and its cotangent.
///
/// The gradients are tensors of reals; [`convert`] stores one in another type. A wanted tensor
/// may be any float tensor, an input or not. Integer outputs are ignored.
pub fn vjp(
    graph: &mut Graph,
    seeds: &[(TensorId, TensorId)],
    wanted: &[TensorId],
) -> Vec<TensorId> {
    let outputs: Vec<TensorId> = seeds.iter().map(|&(output, _)| output).collect();
    stage_products(graph, &outputs);
    let known = graph.tensor_count();
    let mut sweep = Sweep::new(graph, &outputs, wanted);
    for &(output, cotangent) in seeds {
        sweep.contribute(output, cotangent, false);
    }
    while let Some(((rank, sink), flows)) = sweep.pending.pop_last()
        && !work::is_exhausted()
    {
        match sink {
            Sink::Tensor(tensor) => sweep.through_tensor(tensor),
            Sink::Reduction(id) => sweep.through_fold(id, flows, rank),
        }
    }
    sweep.exchange_sums(known);
    let gradient = |&tensor: &TensorId| {
        let total = sweep.cotangent(tensor);
        let precision = sweep.graph.precision();
        convert(sweep.graph, total, precision)
    };
    wanted.iter().map(gradient).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Sink {
    Reduction(Id),
    /// Sorts after the reductions in its definition.
    Tensor(TensorId),
}

/// An adjoint at every point of some variables.
#[derive(Clone)]
struct Flow {
    over: Vec<Var>,
    adjoint: Adjoint,
    /// Where the variables are within their lengths. It is no branch: nothing reads what lies beyond.
    domain: Id,
    /// A stored cotangent from which the adjoint stems, and whose zeros may stand for branches not
    /// taken. Storing it lost the conditions that said so.
    may_be_silent: Option<Id>,
}

#[derive(Default)]
struct Contributions {
    parts: Vec<TensorId>,
    conditional: bool,
    /// Where the only part is not zero by a branch, in the tensor's own variables, if that is known.
    only_when: Option<Id>,
}

struct Sweep<'a> {
    graph: &'a mut Graph,
    /// The nodes and tensors that vary with a wanted tensor.
    active_nodes: FxHashSet<Id>,
    active_tensors: FxHashSet<TensorId>,
    /// The extrema that get no gradient, as it would cancel.
    cancelling: FxHashSet<Id>,
    contributions: FxHashMap<TensorId, Contributions>,
    /// The place, in the order of their dependencies, of the first tensor that is or holds each sink.
    ranks: FxHashMap<Sink, usize>,
    /// Keyed on the sink's rank. Every use of a sink sorts after it, so the last entry has all its flows.
    pending: BTreeMap<(usize, Sink), Vec<Flow>>,
    matrices: Matrices<'static>,
    weighted: Vec<Weighted>,
}

impl<'a> Sweep<'a> {
    fn new(graph: &'a mut Graph, outputs: &[TensorId], wanted: &[TensorId]) -> Self {
        let tensors = graph.dependency_order(outputs);
        let mut cancelling = shift::cancelling_extrema(graph, &tensors);
        cancelling.extend(shift::cancelling_stages(graph, &tensors, outputs));
        let mut sweep = Sweep {
            matrices: Matrices::of(graph, outputs, &|graph, inner| inner.is_narrow(graph)),
            weighted: Vec::new(),
            graph,
            active_nodes: FxHashSet::default(),
            active_tensors: wanted.iter().copied().collect(),
            cancelling,
            contributions: FxHashMap::default(),
            ranks: FxHashMap::default(),
            pending: BTreeMap::new(),
        };
        for (rank, tensor) in work::while_allowed(tensors).enumerate() {
            let (Source::Map { value, .. } | Source::Scatter { value, .. }) =
                sweep.graph.tensor(tensor).source
            else {
                continue;
            };
            sweep.ranks.insert(Sink::Tensor(tensor), rank);
            sweep.activate(value, rank);
            if sweep.active_nodes.contains(&value) {
                sweep.active_tensors.insert(tensor);
            }
        }
        sweep
    }

    /// Finds the active nodes of an expression, and gives its folds that have none this `rank`.
    fn activate(&mut self, root: Id, rank: usize) {
        let graph = &*self.graph;
        for id in graph.reachable(&[root]) {
            if graph.as_fold(id).is_some() {
                self.ranks.entry(Sink::Reduction(id)).or_insert(rank);
            }
            let active = match graph.node(id) {
                Node::Load(read, _) => self.active_tensors.contains(read),
                node => {
                    let varies = |operand: &Id| self.active_nodes.contains(operand);
                    !rules::stops_gradient(node) && node.operands().iter().any(varies)
                }
            };
            if active && graph.ty(id) == Type::Real && !self.cancelling.contains(&id) {
                self.active_nodes.insert(id);
            }
        }
    }

    fn contribute(&mut self, tensor: TensorId, part: TensorId, conditional: bool) {
        if !self.active_tensors.contains(&tensor) {
            return;
        }
        let contributions = self.contributions.entry(tensor).or_default();
        contributions.parts.push(part);
        contributions.conditional |= conditional;
        contributions.only_when = None;
        if let Some(&rank) = self.ranks.get(&Sink::Tensor(tensor)) {
            self.pending
                .entry((rank, Sink::Tensor(tensor)))
                .or_default();
        }
    }

    /// Spares each element of a hidden matrix the test for a silent zero. The condition stops short of
    /// the product itself, whose gradients stay plain products.
    fn keep_condition(&mut self, tensor: TensorId, index: &[Id], when: Id) -> Option<()> {
        let (graph, contributions) = (&mut *self.graph, self.contributions.get_mut(&tensor)?);
        let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
            return None;
        };
        let mut pairs = Vec::new();
        for (&at, axis) in index.iter().zip(&axes) {
            if let Node::Var(var) = *graph.node(at) {
                pairs.push((var, graph.flatten_vars(axis)));
            }
        }
        let vars = Vec::from_iter(pairs.iter().map(|pair| pair.0));
        let elements = self.matrices.elements_in(graph, value);
        let suits = contributions.parts.len() == 1
            && mentions_only(graph, when, &vars)
            && elements.iter().all(|&id| graph.as_fold(id).is_none());
        contributions.only_when = Some(suits.then(|| graph.substitute(when, &pairs))?);
        Some(())
    }

    /// The sum of all contributions to a tensor.
    fn cotangent(&mut self, tensor: TensorId) -> TensorId {
        let parts = &mut self.contributions.entry(tensor).or_default().parts;
        if parts.len() != 1 {
            let graph = &mut *self.graph;
            let axes = new_axes(graph, tensor);
            let index: Vec<Id> = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
            let (name, mut total) = (gradient_name(graph, tensor), graph.real(0.0));
            for (at, &part) in parts.iter().enumerate() {
                if at > 0 && at % MOST_PARTS == 0 {
                    total = stored_over(graph, &name, &axes.concat(), total);
                }
                let term = graph.load(part, &index);
                total = plus(graph, total, term);
            }
            *parts = vec![graph.new_map(name, graph.precision(), axes, total)];
            graph.copy_lengths(tensor, parts[0]);
        }
        parts[0]
    }

    /// Applies [`weights`] to the tensors after the `known` first.
    fn exchange_sums(&mut self, known: usize) {
        for product in work::while_allowed(&self.weighted) {
            // Several contributions would have been added up in a map.
            if let Some(all) = self.contributions.get(&product.weights)
                && let [cotangent] = all.parts[..]
                && let Source::Scatter { .. } = self.graph.tensor(cotangent).source
            {
                for scatter in work::while_allowed(self.graph.tensor_ids().skip(known)) {
                    product.exchange(self.graph, (cotangent, all.only_when), scatter);
                }
            }
        }
    }

    fn through_tensor(&mut self, tensor: TensorId) {
        let cotangent = self.cotangent(tensor);
        let graph = &mut *self.graph;
        let (over, when, index, root) = match graph.tensor(tensor).source.clone() {
            Source::Map { axes, value } => {
                let index = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
                (axes.concat(), graph.bool(true), index, value)
            }
            Source::Scatter {
                over,
                guard,
                index,
                value,
            } => {
                let inside = graph.in_bounds(tensor, &index);
                (over, graph.and(guard, inside), index, value)
            }
            Source::Input(_)
            | Source::Table(_)
            | Source::SortOrder { .. }
            | Source::LastPlaces { .. } => return,
        };
        let value = graph.load(cotangent, &index);
        let Contributions {
            conditional,
            only_when,
            ..
        } = self.contributions[&tensor];
        let when = only_when.unwrap_or(when);
        let flow = Flow {
            over,
            adjoint: Adjoint { when, value },
            domain: graph.within_lengths(tensor, &index, 1),
            may_be_silent: (conditional && only_when.is_none()).then_some(value),
        };
        self.through_expression(root, flow);
    }

    /// Carries a flow from `root` down to the reads and reductions in it.
    fn through_expression(&mut self, root: Id, flow: Flow) {
        if self.graph.points(&flow.over) == 0 || self.graph.is_zero(flow.adjoint.value) {
            return;
        }
        let mut uses = BTreeMap::from([(root, vec![flow.adjoint])]);
        while let Some((id, adjoints)) = uses.pop_last()
            && !work::is_exhausted()
        {
            let adjoint = paths::total(self.graph, &adjoints, flow.adjoint.when);
            if !self.active_nodes.contains(&id) || self.graph.as_bool(adjoint.when) == Some(false) {
                continue;
            }
            let arriving = || Flow {
                adjoint,
                ..flow.clone()
            };
            match self.graph.node(id).clone() {
                Node::Load(tensor, index) => {
                    let name = gradient_name(self.graph, tensor);
                    let shape = self.graph.tensor(tensor).shape.clone();
                    let part = arriving().scatter(self.graph, name, shape, index.to_vec());
                    self.graph.copy_lengths(tensor, part);
                    let always = self.graph.as_bool(adjoint.when) == Some(true);
                    self.contribute(tensor, part, !always || flow.may_be_silent.is_some());
                    if flow.may_be_silent.is_none() && self.matrices.contains(tensor) {
                        self.keep_condition(tensor, &index, adjoint.when);
                    }
                }
                Node::Fold(..) => {
                    let sink = Sink::Reduction(id);
                    let flows = self.pending.entry((self.ranks[&sink], sink)).or_default();
                    flows.push(arriving());
                }
                _ => {
                    let is_active = |operand: Id| self.active_nodes.contains(&operand);
                    for (operand, share) in rules::shares(self.graph, id, adjoint, is_active) {
                        uses.entry(operand).or_default().push(share);
                    }
                }
            }
        }
    }

    fn through_fold(&mut self, id: Id, flows: Vec<Flow>, rank: usize) {
        let graph = &mut *self.graph;
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            unreachable!("this sink is a fold");
        };
        let vars = mentioned(graph, &flows[0].over, &[id]);
        let is_ragged = flows.iter().any(|flow| {
            let mut vars = vars.iter();
            vars.any(|&var| ragged_count(graph, flow.adjoint.when, var).is_some())
        });
        let is_written = fold.written().is_some();
        let in_turn = match fold.over.len() {
            2.. if is_written => Some(nested(graph, &fold, 0)),
            _ => nested_to_run(graph, &fold),
        };
        if let Some(state) = in_turn {
            self.activate(state[component], rank);
            return (flows.into_iter())
                .for_each(|flow| self.through_expression(state[component], flow));
        }
        let running = (!is_ragged && !is_written)
            .then(|| Running::of(graph, &fold))
            .flatten();
        let steps = match &running {
            Some(running) => (&running.fold, running.is_reversed),
            None if is_written => (&*fold, false),
            None => return self.through_reduction(id, flows, vars, is_ragged),
        };
        // All components share one way back.
        let results = graph.fold(Fold::clone(&fold));
        let mut arrivals = Vec::from_iter(flows.into_iter().map(|flow| (component, flow)));
        for (component, &other) in results.iter().enumerate() {
            let flows = self.pending.remove(&(rank, Sink::Reduction(other)));
            arrivals.extend(flows.into_iter().flatten().map(|flow| (component, flow)));
        }
        self.through_steps(steps, &results, &arrivals, rank);
    }

    /// `vars` are those of the flows that the reduction mentions.
    fn through_reduction(&mut self, id: Id, flows: Vec<Flow>, vars: Vec<Var>, is_ragged: bool) {
        let graph = &mut *self.graph;
        // A cotangent that is one scaled read costs no more than a stored copy would.
        let is_simple = matches!(&flows[..], [only] if {
            let parts = factors(graph, only.adjoint.value);
            let data: Vec<_> = parts.iter().filter(|part| !part.is_weight(graph)).collect();
            graph.points(&only.over) == graph.points(&vars)
                && !graph.reachable(&[only.adjoint.when]).contains(&id)
                && matches!(data[..], [read] if read.is_read(graph))
        });
        let flows = if is_ragged || is_simple {
            flows
        } else {
            vec![gather_flows(graph, id, vars, &flows)]
        };
        for flow in flows {
            self.through_terms(id, flow, is_ragged);
        }
    }

    /// Passes the flow at a reduction on to its terms.
    fn through_terms(&mut self, id: Id, mut flow: Flow, is_ragged: bool) {
        let graph = &mut *self.graph;
        let Some(reduce) = graph.as_reduce(id) else {
            unreachable!("any other fold of reals goes through its steps");
        };
        // In a higher derivative the flow may already run over the reduction's own variables.
        let mut pairs = Vec::new();
        for var in &mut flow.over {
            if reduce.over.iter().any(|(bound, _)| bound == var) {
                let new = graph.new_var(graph.extent(*var));
                pairs.push((std::mem::replace(var, new), graph.var(new)));
            }
        }
        if reduce.op == ReduceOp::Sum && pairs.is_empty() {
            let weighted = Weighted::of(graph, &self.matrices, (id, &reduce), &flow);
            self.weighted.extend(weighted);
        }
        let mut rename = |id: Id| graph.substitute(id, &pairs);
        flow.may_be_silent = flow.may_be_silent.map(&mut rename);
        flow.adjoint.value = rename(flow.adjoint.value);
        flow.domain = rename(flow.domain);
        let mut conditions = vec![rename(flow.adjoint.when)];

        for &(var, count) in &reduce.over {
            let count = graph.clamp(count, 0, graph.extent(var));
            let at = graph.var(var);
            let exists = graph.compare(Comparison::Less, at, count);
            match graph.is_length(count) {
                true => flow.domain = graph.and(flow.domain, exists),
                false => conditions.push(exists),
            }
        }
        if reduce.op != ReduceOp::Sum {
            let extremum = graph.as_fold(id).expect("an extremum is a fold").clone();
            let winner = if is_ragged {
                // The flow is about to run over the extremum's own variables.
                let terms = graph.renamed(&extremum);
                winner(graph, &terms)
            } else {
                let (vars, place) = (
                    mentioned(graph, &flow.over, &[id]),
                    winner(graph, &extremum),
                );
                stored_over(graph, "winner", &vars, place)
            };
            let position = graph.flatten_vars(&reduce.vars());
            conditions.push(graph.compare(Comparison::Equal, position, winner));
        }
        flow.over.extend(reduce.vars());
        flow.adjoint.when = graph.all(conditions);
        self.through_expression(reduce.body, flow);
    }
}

impl Flow {
    fn scatter(self, graph: &mut Graph, name: String, shape: Vec<i64>, index: Vec<Id>) -> TensorId {
        let Adjoint { mut when, value } = self.adjoint;
        // A zero from a branch not taken must stay zero against an infinite slope. Testing for the
        // NaN too keeps the next derivative right at a cotangent that merely happens to be zero.
        // Plain products are spared, so that they remain matrix products.
        if let Some(cotangent) = self.may_be_silent
            && (factors(graph, value).iter()).any(|f| !f.is_read(graph) && !f.is_weight(graph))
        {
            let zero = graph.real(0.0);
            let is_zero = graph.compare(Comparison::Equal, cotangent, zero);
            let is_nan = graph.is_nan(value);
            let spoilt = graph.and(is_zero, is_nan);
            let sound = graph.not(spoilt);
            when = graph.and(when, sound);
        }
        let source = Source::Scatter {
            over: self.over,
            guard: graph.and(when, self.domain),
            index,
            value,
        };
        graph.new_tensor(name, graph.precision(), shape, source)
    }
}

/// Sums the flows at the reduction `id` into stored cotangents over `vars`, those that it mentions.
fn gather_flows(graph: &mut Graph, id: Id, vars: Vec<Var>, flows: &[Flow]) -> Flow {
    let mut kept = graph.conjuncts(flows[0].adjoint.when);
    kept.retain(|&condition| {
        let requires = |flow: &Flow| graph.conjuncts(flow.adjoint.when).contains(&condition);
        mentions_only(graph, condition, &vars)
            && flows.iter().all(requires)
            && !graph.reachable(&[condition]).contains(&id)
    });
    let when = graph.all(kept);
    let mut common = graph.conjuncts(flows[0].domain);
    common.retain(|&condition| {
        let requires = |flow: &Flow| graph.conjuncts(flow.domain).contains(&condition);
        mentions_only(graph, condition, &vars) && flows.iter().all(requires)
    });
    let domain = graph.all(common);
    let mut total = graph.real(0.0);
    for flow in flows {
        let (shape, index) = (extents(graph, &vars), as_index(graph, &vars));
        let part = flow
            .clone()
            .scatter(graph, "cotangent".into(), shape, index);
        for (axis, &var) in vars.iter().enumerate() {
            if let Some(value) = graph.limit(domain, var, &|_| false) {
                let capacity = graph.extent(var);
                graph.set_parts(part, axis, &[Length { capacity, value }]);
            }
        }
        let term = load_at(graph, part, &vars);
        total = plus(graph, total, term);
    }
    if flows.len() > 1 {
        total = stored_over(graph, "cotangent", &vars, total);
    }
    let loses_conditions = |flow: &Flow| flow.adjoint.when != when || flow.may_be_silent.is_some();
    Flow {
        over: vars,
        adjoint: Adjoint { when, value: total },
        domain,
        may_be_silent: flows.iter().any(loses_conditions).then_some(total),
    }
}

/// The position of the term that a maximum or a minimum takes.
pub(super) fn winner(graph: &mut Graph, extremum: &Fold) -> Id {
    let op = extremum.op().expect("an extremum is a plain fold");
    let position = graph.flatten_vars(&extremum.vars());
    graph.winner(op, &extremum.over, extremum.body[0], position)[1]
}

fn gradient_name(graph: &Graph, tensor: TensorId) -> String {
    format!("grad_{}", graph.tensor(tensor).name)
}
