//! The gradient of a fold whose steps use its state, and of any that runs.
//!
//! With `s[j + 1] = step(s[j], j)`, the adjoint of `s[j + 1]` is what its readers give it plus the
//! adjoint of `s[j + 2]` times the next step's slope. That is a scan from the last step back, and it
//! is affine whatever the step is. Each step is then differentiated as a map would be.

use super::rules::Adjoint;
use super::tangent::{as_written, tangent};
use super::{Flow, Sweep};
use crate::ir::{
    Comparison, Fold, Graph, Id, IntOp, Interval, Node, ReduceOp, Rule, Type, Var, Written,
};
use crate::transform::build::{as_index, extents, load_at, mentioned, plus, stored_over};
use crate::transform::scan::{in_data_order, rows_of, stored_like_data};

/// A flow at one component of a fold's last state.
pub(super) type Arrival = (usize, Flow);

impl Sweep<'_> {
    /// `fold` has one range, and its last state is `results`.
    pub(super) fn through_steps(
        &mut self,
        (fold, is_reversed): (&Fold, bool),
        results: &[Id],
        arrivals: &[Arrival],
        rank: usize,
    ) {
        let graph = &mut *self.graph;
        // In a higher derivative the flows may already run over the fold's own variable.
        let fold = graph.renamed(fold);
        let (step, count) = fold.over[0];
        let (vars, rows) = (in_data_order(graph, &fold), rows_of(graph, &fold));
        let (written, body) = as_written(graph, &fold, is_reversed);
        let reach = reach(graph, &fold, &rows, results, arrivals);
        let at = graph.var(step);
        let is_taken = graph.compare(Comparison::Less, at, reach);

        let mut before = graph.renamed(&fold);
        before.over[0].1 = at;
        let mut before = graph.fold(before);
        for value in &mut before {
            *value = stored_like_data(graph, "states", &fold, *value);
        }
        let before = graph.state_at(&written.state, &before);

        let given = given(graph, &fold, &vars, arrivals);
        let backward = Backward::new(graph, &written.state, &body, &given);
        let slopes = graph.substitute_all(&backward.next, before.clone());
        let adjoints = match fold.op() {
            Some(ReduceOp::Sum) => Vec::from_iter(
                given
                    .iter()
                    .map(|given| given.map(|term| suffix_sum(graph, step, term))),
            ),
            _ => backward.adjoints(graph, step, &slopes, is_taken, &given),
        };
        let is_conditional = |(_, flow): &Arrival| {
            flow.may_be_silent.is_some() || graph.as_bool(flow.adjoint.when) != Some(true)
        };
        let is_conditional = arrivals.iter().any(is_conditional);
        let always = graph.bool(true);
        let flow = |over: &[Var], when: Id, value: Id| Flow {
            over: over.to_vec(),
            adjoint: Adjoint { when, value },
            domain: always,
            may_be_silent: is_conditional.then_some(value),
        };

        let (mut onward, mut stored) = (Vec::new(), Vec::new());
        for (adjoint, next) in adjoints
            .into_iter()
            .zip(graph.substitute_all(&body, before.clone()))
        {
            let adjoint = adjoint.map(|value| stored_like_data(graph, "adjoints", &fold, value));
            onward.extend(adjoint.map(|value| (next, flow(&vars, is_taken, value))));
            stored.push(adjoint);
        }
        // The first state gets what the first step hands back, and the flows that ask for no step.
        let (has_steps, has_none) = (graph.at_least(reach, 1), graph.below(count, 1));
        let start = vec![(step, graph.int(0))];
        for (component, &first) in written.first.iter().enumerate() {
            if let Some(value) = handed_back(graph, &body, &stored, written.state[component]) {
                let value = graph.substitute(value, &before);
                let value = graph.substitute(value, &start);
                onward.push((first, flow(&rows, has_steps, value)));
            }
        }
        for (component, mut flow) in arrivals.iter().cloned() {
            flow.adjoint.when = graph.and(flow.adjoint.when, has_none);
            onward.push((written.first[component], flow));
        }
        for (root, flow) in onward {
            self.activate(root, rank);
            self.through_expression(root, flow);
        }
    }
}

/// For each row, the most steps that a flow asks for. Later ones may compute anything, NaN too.
fn reach(graph: &mut Graph, fold: &Fold, rows: &[Var], results: &[Id], arrivals: &[Arrival]) -> Id {
    let (step, count) = fold.over[0];
    let (count, mut most) = (graph.clamp(count, 0, graph.extent(step)), graph.int(0));
    for (_, flow) in arrivals {
        let both = graph.and(flow.adjoint.when, flow.domain);
        let mut conditions = graph.conjuncts(both);
        conditions.retain(|&id| {
            !graph
                .reachable(&[id])
                .iter()
                .any(|part| results.contains(part))
        });
        let arrives = graph.all(conditions);
        let asked = graph.guarded(arrives, count);
        let mut others = mentioned(graph, &flow.over, &[asked]);
        others.retain(|var| !rows.contains(var));
        let is_plain = |&(term, _): &(Id, i64)| {
            others
                .iter()
                .any(|&var| *graph.node(term) == Node::Var(var))
        };
        let own = if graph.as_linear(asked).terms.iter().all(is_plain) {
            graph.int(graph.range(asked).high)
        } else if others.is_empty() {
            asked
        } else {
            let longest = graph.reduce_all(ReduceOp::Max, &others, asked);
            stored_over(graph, "steps", &mentioned(graph, rows, &[longest]), longest)
        };
        most = graph.int_op(IntOp::Max, most, own);
    }
    most
}

/// For each component, what the flows give to the state after the current step.
fn given(graph: &mut Graph, fold: &Fold, vars: &[Var], arrivals: &[Arrival]) -> Vec<Option<Id>> {
    let (step, count) = fold.over[0];
    let count = graph.with_constant(IntOp::Min, count, graph.extent(step));
    let (last, index) = (graph.offset(count, -1), as_index(graph, vars));
    let index = graph.substitute_all(&index, vec![(step, last)]);
    let mut given = vec![None; fold.body.len()];
    for (component, flow) in arrivals.iter().cloned() {
        let part = flow.scatter(
            graph,
            "cotangent".into(),
            extents(graph, vars),
            index.clone(),
        );
        let (term, zero) = (load_at(graph, part, vars), graph.real(0.0));
        given[component] = Some(plus(graph, given[component].unwrap_or(zero), term));
    }
    given
}

/// What one step hands back to `state`, given the adjoints of the components that it computes.
fn handed_back(graph: &mut Graph, body: &[Id], adjoints: &[Option<Id>], state: Id) -> Option<Id> {
    let terms = body.iter().zip(adjoints);
    let terms = terms.filter_map(|(&next, &adjoint)| tangent(graph, next, &[(state, adjoint?)]));
    let terms = Vec::from_iter(terms);
    terms.into_iter().reduce(|a, b| plus(graph, a, b))
}

/// A new variable that counts the steps from the last, and what `step` is in its terms.
fn from_the_last(graph: &mut Graph, step: Var) -> (Var, Id) {
    let back = graph.new_var(graph.extent(step));
    let at = graph.var(back);
    (back, graph.linear(&[(at, -1)], graph.extent(step) - 1))
}

/// The sum of `term` over this step and all later ones.
fn suffix_sum(graph: &mut Graph, step: Var, term: Id) -> Id {
    let ((back, mirrored), at) = (from_the_last(graph, step), graph.var(step));
    let term = graph.substitute(term, &[(step, mirrored)]);
    let count = graph.linear(&[(at, -1)], graph.extent(step));
    graph.reduce(ReduceOp::Sum, &[(back, count)], term)
}

/// The scan that carries what later steps hand back.
struct Backward {
    /// The components that a flow reaches, and the state and the next value of each.
    components: Vec<usize>,
    state: Vec<Id>,
    next: Vec<Id>,
}

impl Backward {
    fn new(graph: &mut Graph, forward: &[Id], body: &[Id], given: &[Option<Id>]) -> Backward {
        let (mut carried, mut adjoints) = (vec![None; body.len()], given.to_vec());
        // A component that feeds a reached one is reached too.
        loop {
            let is_new = |&at: &usize| carried[at].is_none() && graph.ty(body[at]) == Type::Real;
            let mut open = Vec::from_iter((0..body.len()).filter(is_new)).into_iter();
            let fed = open.find(|&at| handed_back(graph, body, &adjoints, forward[at]).is_some());
            let Some(at) = fed else { break };
            let state = graph.new_state(Type::Real, Interval::FULL);
            adjoints[at] = Some(given[at].map_or(state, |given| plus(graph, state, given)));
            carried[at] = Some(state);
        }
        let components = Vec::from_iter((0..body.len()).filter(|&at| carried[at].is_some()));
        let next = components
            .iter()
            .filter_map(|&at| handed_back(graph, body, &adjoints, forward[at]));
        Backward {
            next: next.collect(),
            state: carried.into_iter().flatten().collect(),
            components,
        }
    }

    /// The adjoint of each component after the current step. `next` has the forward states filled in.
    fn adjoints(
        &self,
        graph: &mut Graph,
        step: Var,
        next: &[Id],
        is_taken: Id,
        given: &[Option<Id>],
    ) -> Vec<Option<Id>> {
        let mut adjoints = given.to_vec();
        if self.components.is_empty() {
            return adjoints;
        }
        let (back, later) = from_the_last(graph, step);
        let next = Vec::from_iter(next.iter().map(|&value| graph.guarded(is_taken, value)));
        let at = graph.var(step);
        let fold = Fold {
            over: Box::new([(back, graph.linear(&[(at, -1)], graph.extent(step) - 1))]),
            body: graph.substitute_all(&next, vec![(step, later)]).into(),
            rule: Rule::Written(Written {
                state: self.state[..].into(),
                first: vec![graph.real(0.0); self.state.len()].into(),
                combine: None,
            }),
        };
        for (&at, handed) in self.components.iter().zip(graph.fold(fold)) {
            adjoints[at] = Some(given[at].map_or(handed, |given| plus(graph, handed, given)));
        }
        adjoints
    }
}
