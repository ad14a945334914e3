//! Faults that only data decides, and the index that one reports.
//!
//! A fault's *report* is a condition or, for an index out of range, an integer: 0 where all is well,
//! and else that index plus [`BIAS`]. So a pass that keeps values keeps the index too.

use super::{Graph, Id, Type, Var};

/// An index that is further from 0 than this goes unnamed.
const FURTHEST: i64 = 1 << 61;
const BIAS: i64 = 2 * FURTHEST;

/// A fault, if `bad` reports one for any values of the variables that it mentions.
#[derive(Clone, Debug, Hash)]
pub struct Check {
    pub bad: Id,
    /// What went wrong, such as "an index into `table` is out of range".
    pub message: String,
    /// The size that the index had to stay within, if that is a length.
    pub bound: Option<Id>,
}

impl Check {
    /// `message` with the numbers that an executor met: the report and the bound. Either may be 0.
    pub fn describe(message: &str, [report, bound]: [i64; 2]) -> String {
        let mut message = message.to_owned();
        let index = report.wrapping_sub(BIAS);
        if index.unsigned_abs() < FURTHEST as u64 {
            message = message.replacen("an index", &format!("index {index}"), 1);
        }
        if bound > 0 {
            message = message.replacen("out of range", &format!("out of range 0..{bound}"), 1);
        }
        message
    }
}

impl Graph {
    /// The report of `index`, where `outside` holds.
    pub fn report_of(&mut self, outside: Id, index: Id) -> Id {
        let index = self.clamp(index, -FURTHEST, FURTHEST);
        let biased = self.offset(index, BIAS);
        self.guarded(outside, biased)
    }

    /// Where `report` reports a fault, and what it then is if it has an index.
    pub fn split_report(&mut self, report: Id) -> (Id, Option<Id>) {
        if self.ty(report) == Type::Bool {
            return (report, None);
        }
        let (guard, value) = self.as_guarded(report);
        let is_raised = self.at_least(value, 1);
        (self.and(guard, is_raised), Some(value))
    }

    pub fn is_raised(&mut self, report: Id) -> Id {
        self.split_report(report).0
    }

    /// The inverse of [`Graph::split_report`].
    pub fn join_report(&mut self, when: Id, value: Option<Id>) -> Id {
        value.map_or(when, |value| self.guarded(when, value))
    }

    /// `report` where `condition` holds, and no fault elsewhere.
    pub fn report_if(&mut self, condition: Id, report: Id) -> Id {
        let (when, value) = self.split_report(report);
        let when = self.and(condition, when);
        self.join_report(when, value)
    }

    /// `report` at the first value of each of `vars` that has no say in whether it is raised.
    pub fn report_without(&mut self, report: Id, vars: &[Var]) -> Id {
        let (when, zero) = (self.is_raised(report), self.int(0));
        let is_idle = |var: &&Var| self.mentions(report, **var) && !self.mentions(when, **var);
        let pairs = Vec::from_iter(vars.iter().filter(is_idle).map(|&var| (var, zero)));
        self.substitute(report, &pairs)
    }
}
