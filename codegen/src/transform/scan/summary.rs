//! What a run of steps does to any state, as a few values. Runs can then be taken apart.

use super::affine::Affine;
use crate::ir::{Combine, Fold, Graph, Id, Interval, Rule, Written};

pub struct Summary {
    /// That of the step at the fold's own variable.
    pub term: Vec<Id>,
    kind: Kind,
}

enum Kind {
    /// The state that the run gives from the first, which the fold combines with any other.
    State(Fold),
    Affine(Affine),
}

impl Summary {
    /// `None` if the steps must run in order.
    pub fn of(graph: &mut Graph, fold: &Fold) -> Option<Summary> {
        let (term, kind) = match fold.written() {
            None => (fold.body.to_vec(), Kind::State(fold.clone())),
            Some(written) if fold.combines() => {
                let first = graph.state_at(&written.state, &written.first);
                (
                    graph.substitute_all(&fold.body, first),
                    Kind::State(fold.clone()),
                )
            }
            Some(written) => {
                let (affine, term) = Affine::of(graph, &written.state, &fold.body)?;
                (term, Kind::Affine(affine))
            }
        };
        Some(Summary { term, kind })
    }

    pub fn commutes(&self) -> bool {
        match &self.kind {
            Kind::State(fold) => fold.commutes(),
            Kind::Affine(affine) => affine.only_adds(),
        }
    }

    /// That of no steps.
    pub fn identity(&self, graph: &mut Graph) -> Vec<Id> {
        match &self.kind {
            Kind::State(fold) => graph.first_state(fold),
            Kind::Affine(affine) => affine.identity(graph),
        }
    }

    pub fn combine(&self, graph: &mut Graph, earlier: &[Id], later: &[Id]) -> Vec<Id> {
        match &self.kind {
            Kind::State(fold) => graph.combine(fold, earlier, later),
            Kind::Affine(affine) => affine.compose(graph, earlier, later),
        }
    }

    /// The state after a run.
    pub fn apply(&self, graph: &mut Graph, state: &[Id], run: &[Id]) -> Vec<Id> {
        match &self.kind {
            Kind::State(fold) => graph.combine(fold, state, run),
            Kind::Affine(affine) => affine.apply(graph, state, run),
        }
    }

    /// The fold whose last state is the summary of all steps of `fold`.
    pub(super) fn as_fold(&self, graph: &mut Graph, fold: &Fold) -> Fold {
        if let Kind::State(own) = &self.kind {
            return own.clone();
        }
        let [state, earlier, later] = [(); 3].map(|()| {
            let new = |&id: &Id| graph.new_state(graph.ty(id), Interval::FULL);
            Box::from_iter(self.term.iter().map(new))
        });
        let combine = Combine {
            both: self.combine(graph, &earlier, &later).into(),
            earlier,
            later,
            commutes: self.commutes(),
        };
        Fold {
            over: fold.over.clone(),
            body: self.combine(graph, &state, &self.term).into(),
            rule: Rule::Written(Written {
                state,
                first: self.identity(graph).into(),
                combine: Some(combine),
            }),
        }
    }
}
