//! Faults, from where they arise to where they can be told: at once, at each call, or on the device.

use super::loops::affine_terms;
use super::state::{Binder, Result, Stop};
use crate::ir::{
    Check, Comparison, Graph, Id, IntOp, Node, ReduceOp, Requirement, Type, Var, work,
};

#[derive(Clone, PartialEq)]
pub(super) struct Fault {
    /// Its report, as in a [`Check`].
    pub bad: Id,
    pub message: String,
    /// Where in the source it arises, as words that can end the message.
    pub place: String,
    pub bound: Option<Id>,
    /// An index and a size, if the fault is exactly that the index lies outside `0..size`.
    pub confines: Option<(Id, i64)>,
}

impl Fault {
    /// From 0 on, for how many values of `index` there is no fault, if it confines that or a quotient.
    pub fn room(&self, graph: &Graph, index: Id) -> Option<i64> {
        let (at, size) = self.confines?;
        let quotient = graph.as_by_constant(IntOp::Div, at).filter(|_| at != index);
        let (at, run) = quotient.unwrap_or((at, 1));
        (at == index && run > 0).then(|| size.saturating_mul(run))
    }
}

/// Past this many faults in one statement, those with one message are joined, so that nested
/// helpers cannot multiply them. Apart, each mentions fewer variables and is cheaper to test.
const MOST_APART: usize = 64;
const MOST_CORNER_VARS: usize = 6;

impl Binder<'_> {
    pub fn fault(&mut self, bad: Id, message: impl FnOnce(&Self) -> String) {
        if self.graph.as_bool(bad) != Some(false) {
            let fault = self.new_fault(bad, message(self));
            self.faults.push(fault);
        }
    }

    fn new_fault(&self, bad: Id, message: String) -> Fault {
        let place = match (&*self.frame.decl.item.file, self.frame.line) {
            (_, 0) => String::new(),
            ("", line) => format!(", at line {line}"),
            (file, line) => format!(", at {file}:{line}"),
        };
        Fault {
            bad,
            message: self.located(message),
            place,
            bound: None,
            confines: None,
        }
    }

    /// Raises a fault unless `at` lies in `0..size`, and returns the condition that it does.
    pub fn confine(&mut self, at: Id, size: Id, into: impl FnOnce() -> String) -> Id {
        let graph = &mut self.graph;
        let inside = graph.in_length(at, size);
        if graph.as_bool(inside) == Some(true) {
            return inside;
        }
        let outside = graph.not(inside);
        let (index, bad) = match graph.as_int(at) {
            Some(at) => (format!("index {at}"), outside),
            None => ("an index".into(), graph.report_of(outside, at)),
        };
        let range = graph.as_int(size).map(|size| format!(" 0..{size}"));
        let (into, range) = (into(), range.unwrap_or_default());
        self.faults.push(Fault {
            bound: self.graph.is_length(size).then_some(size),
            confines: Some((at, self.graph.length(size).capacity)),
            ..self.new_fault(bad, format!("{index} into {into} is out of range{range}"))
        });
        inside
    }

    /// Removes the faults raised since there were `first`, each once.
    pub fn take_faults(&mut self, first: usize) -> Vec<Fault> {
        let raised = self.faults.split_off(first);
        let join = raised.len() > MOST_APART;
        let mut kept: Vec<Fault> = Vec::new();
        for fault in work::while_allowed(raised) {
            work::spend(1 + kept.len() / 8);
            let when = self.graph.is_raised(fault.bad);
            let alike = |other: &&mut Fault| {
                other.message == fault.message
                    && (other.bad == fault.bad || join && other.bound == fault.bound)
            };
            match kept.iter_mut().find(alike) {
                Some(other) if other.bad == fault.bad => {}
                Some(other) => {
                    let earlier = self.graph.is_raised(other.bad);
                    other.bad = self.graph.or(earlier, when);
                    other.confines = None;
                }
                None if self.graph.as_bool(when) == Some(false) => {}
                None => kept.push(fault),
            }
        }
        kept
    }

    /// Runs `work` as the branch that is taken where `condition` holds.
    pub fn under<R>(
        &mut self,
        condition: Id,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let first = self.faults.len();
        self.path.push(condition);
        let result = work(self);
        self.path.pop();
        for mut fault in self.take_faults(first) {
            if self.graph.as_bool(condition) != Some(true) {
                fault.bad = self.graph.report_if(condition, fault.bad);
                fault.confines = None;
            }
            self.faults.push(fault);
        }
        result
    }

    /// Ends a loop for the faults raised since there were `first`. A variable that runs over its
    /// whole extent, or to a length, may stay free in a check; any other is bound by a reduction.
    pub fn close_faults(&mut self, first: usize, over: &[(Var, Id)]) {
        for mut fault in self.take_faults(first) {
            let (mut bound, mut conditions) = (Vec::new(), Vec::new());
            let vars = Vec::from_iter(over.iter().map(|&(var, _)| var));
            fault.bad = self.graph.report_without(fault.bad, &vars);
            for &(var, count) in over {
                if self.graph.is_length(count) && self.graph.is_known_on_host(count) {
                    self.lengths.of_vars.insert(var, count);
                    conditions.push(self.graph.at_least(count, 1));
                } else if self.graph.as_int(count).is_none() && self.graph.mentions(fault.bad, var)
                {
                    bound.push((var, count));
                } else {
                    conditions.push(self.graph.at_least(count, 1));
                }
            }
            let before = fault.bad;
            if !bound.is_empty() && self.graph.ty(before) == Type::Int {
                fault.bad = self.graph.reduce(ReduceOp::Max, &bound, before);
            } else if !bound.is_empty() {
                let one = self.graph.int(1);
                let flag = self.graph.guarded(fault.bad, one);
                let count = self.graph.reduce(ReduceOp::Sum, &bound, flag);
                fault.bad = self.graph.at_least(count, 1);
            }
            let runs = self.graph.all(conditions);
            fault.bad = self.graph.report_if(runs, fault.bad);
            fault.confines = fault.confines.filter(|_| fault.bad == before);
            self.faults.push(fault);
        }
    }

    pub fn certain_fault(&mut self) -> Option<Stop> {
        let certain = self.faults.iter().find(|fault| {
            let when = self.graph.is_raised(fault.bad);
            self.graph.as_bool(when) == Some(true)
        });
        certain.map(|fault| Stop::Refused(fault.message.clone()))
    }

    /// Hands over the faults of a statement that is outside every `if` and loop.
    pub fn flush_faults(&mut self) -> Result<()> {
        if let Some(stop) = self.certain_fault() {
            return Err(stop);
        }
        for fault in work::while_allowed(self.take_faults(0)) {
            work::spend(self.checks.len() / 32);
            let vars = self.graph.free_vars(fault.bad).to_vec();
            let report = self.graph.report_without(fault.bad, &vars);
            let ((bad, index), message) = (self.graph.split_report(report), fault.message);
            let within = self.where_indices_run(bad);
            if let Some(bad) = self.on_host(bad, within) {
                let holds = self.graph.not(bad);
                let is_new = self.requirements.iter().all(|other| other.holds != holds);
                if is_new && self.graph.as_bool(holds) != Some(true) {
                    self.requirements.push(Requirement {
                        holds,
                        message,
                        is_fault: true,
                    });
                }
            } else if !self.is_ruled_out(within) {
                let bad = self.graph.join_report(within, index);
                if self.checks.iter().all(|check| check.bad != bad) {
                    self.checks.push(Check {
                        bad,
                        message: message + &fault.place,
                        bound: fault.bound,
                    });
                }
            }
        }
        Ok(())
    }

    /// `condition`, where its variables are within their lengths.
    fn where_indices_run(&mut self, condition: Id) -> Id {
        let mut conditions = vec![condition];
        for var in self.graph.free_vars(condition).to_vec() {
            let (at, count) = (self.graph.var(var), self.count_of(var));
            conditions.push(self.graph.compare(Comparison::Less, at, count));
        }
        self.graph.all(conditions)
    }

    /// Whether the lengths rule a fault out, given what the host can test of them.
    fn is_ruled_out(&mut self, bad: Id) -> bool {
        if !self.graph.has_lengths(bad) {
            return false;
        }
        let possible = self.graph.possible(bad);
        let safe = self.graph.not(possible);
        // Where data has a say, the fault's being possible is no reason for another program.
        (self.graph.as_bool(safe).is_some() || self.graph.is_known_at_launch(bad))
            && self.assume(safe)
    }

    /// The fault as a condition on launch-time integers alone, where one says exactly as much.
    fn on_host(&mut self, bad: Id, within: Id) -> Option<Id> {
        let is_reduction = |&id: &Id| matches!(self.graph.node(id), Node::Fold(..));
        if self.launch_ints(within)?.is_empty()
            || self.graph.reachable(&[bad]).iter().any(is_reduction)
        {
            return None;
        }
        let vars = self.graph.free_vars(bad).to_vec();
        let mut varying = self.graph.conjuncts(bad);
        varying.retain(|&part| !self.graph.free_vars(part).is_empty());
        let varying = self.graph.all(varying);
        let good = self.graph.not(varying);
        let mut parts = self.graph.conjuncts(good).into_iter();
        if vars.len() > MOST_CORNER_VARS || !parts.all(|part| self.is_convex(part)) {
            return None;
        }
        // A convex condition holds throughout a box if it holds at the corners.
        Some(vars.into_iter().fold(bad, |bad, var| {
            let count = self.count_of(var);
            let last = self.graph.offset(count, -1);
            let ends =
                [self.graph.int(0), last].map(|end| self.graph.substitute(bad, &[(var, end)]));
            self.graph.any(ends)
        }))
    }

    /// Whether `condition` confines an affine function of the variables to an interval.
    fn is_convex(&self, condition: Id) -> bool {
        let graph = &self.graph;
        let is_affine = |id: Id| {
            affine_terms(graph, &[(id, 1)])
                .0
                .into_iter()
                .all(|(term, _)| {
                    graph.free_vars(term).is_empty() || matches!(graph.node(term), Node::Var(_))
                })
        };
        if graph.free_vars(condition).is_empty() {
            return true;
        }
        if let Node::Not(inner) = *graph.node(condition)
            && let Node::Overflows(IntOp::Add | IntOp::Sub, a, b) = *graph.node(inner)
        {
            return is_affine(a) && is_affine(b);
        }
        graph.as_bound(condition).is_some_and(|(x, _)| is_affine(x))
    }
}
