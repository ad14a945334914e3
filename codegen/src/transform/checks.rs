//! Settles the checks that no data decides, and merges duplicates.

use rustc_hash::FxHashSet;

use super::PrepareError;
use super::build::is_known_exactly;
use crate::ir::{Check, Graph, Id, Node, Program, work};

/// A larger check is left to the executor, which reports it as a fault.
const MOST_POINTS: i64 = 1 << 15;

pub(super) fn settle(program: &mut Program) -> Result<(), PrepareError> {
    let graph = &mut program.graph;
    let (mut open, mut seen) = (Vec::new(), FxHashSet::default());
    for check in work::while_allowed(std::mem::take(&mut program.checks)) {
        let ((bad, index), mut causes) = (graph.split_report(check.bad), Vec::new());
        for cause in alternatives(graph, bad) {
            match ever_holds(graph, cause) {
                Some(true) => {
                    let report = index.and_then(|index| first_report(graph, cause, index));
                    let message = Check::describe(&check.message, [report.unwrap_or(0), 0]);
                    return Err(PrepareError { message });
                }
                Some(false) => {}
                None => causes.push(cause),
            }
        }
        let bad = graph.any(causes);
        if graph.as_bool(bad).is_none() && seen.insert(bad) {
            let bad = graph.join_report(bad, index);
            open.push(Check { bad, ..check });
        }
    }
    program.checks = open;
    Ok(())
}

fn first_report(graph: &mut Graph, cause: Id, index: Id) -> Option<i64> {
    let (report, vars) = (graph.guarded(cause, index), graph.free_vars(index).to_vec());
    let report = graph.report_without(report, &vars);
    let reports = graph.tabulate(graph.free_vars(report), report)?.into_iter();
    reports
        .map(|report| report.int())
        .find(|&report| report != 0)
}

/// The conditions whose disjunction this is. Each tends to mention fewer variables than the whole.
fn alternatives(graph: &mut Graph, condition: Id) -> Vec<Id> {
    match *graph.node(condition) {
        Node::Not(none) => {
            let opposites = graph.conjuncts(none).into_iter();
            opposites.map(|opposite| graph.not(opposite)).collect()
        }
        _ => vec![condition],
    }
}

/// Whether the condition holds at some point, if enumeration can tell.
fn ever_holds(graph: &mut Graph, condition: Id) -> Option<bool> {
    let mut known = graph.conjuncts(condition);
    known.retain(|&part| is_known_exactly(graph, part));
    let necessary = graph.all(known);
    let vars = graph.free_vars(necessary);
    if graph.points(vars) > MOST_POINTS {
        return None;
    }
    let values = graph.tabulate(vars, necessary)?;
    let possible = values.into_iter().any(|value| value.is_true());
    (!possible || necessary == condition).then_some(possible)
}
