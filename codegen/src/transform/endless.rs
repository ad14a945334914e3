//! Refuses loops that no device would finish.

use rustc_hash::FxHashMap;

use super::PrepareError;
use crate::ir::{Graph, Id, Node, Program, work};

/// The most terms of one element, and the most points of one check.
const MOST_TERMS: f64 = (1_u64 << 44) as f64;

pub(super) fn refuse_endless_loops(program: &Program) -> Result<(), PrepareError> {
    let graph = &program.graph;
    let refuse = |what: String, terms: f64| match terms > MOST_TERMS {
        true => Err(PrepareError {
            message: format!("{what} runs over {terms:.1e} terms, but the limit is 2^44"),
        }),
        false => Ok(()),
    };
    for tensor in work::while_allowed(program.live_tensors()) {
        let tensor = graph.tensor(tensor);
        if let (&[value], 1..) = (&tensor.source.roots()[..], tensor.elements()) {
            refuse(format!("a range in `{}`", tensor.name), terms(graph, value))?;
        }
    }
    for check in work::while_allowed(&program.checks) {
        let points = graph.points(graph.free_vars(check.bad)) as f64;
        let what = format!("a range, to test whether {},", check.message);
        refuse(what, points * terms(graph, check.bad))?;
    }
    Ok(())
}

/// How often the innermost loop runs, where data does not decide that.
fn terms(graph: &Graph, root: Id) -> f64 {
    let mut found: FxHashMap<Id, f64> = FxHashMap::default();
    for id in graph.reachable(&[root]) {
        let mut most = 1.0_f64;
        (graph.node(id)).for_each_operand(|operand| most = most.max(found[&operand]));
        if let Node::Fold(fold, _) = graph.node(id) {
            let fixed = fold.over.iter().filter(|over| !graph.reads_data(over.1));
            let counts = fixed.map(|&(var, count)| graph.range(count).high.min(graph.extent(var)));
            let per_step = fold.body.iter().map(|id| found[id]).fold(1.0, f64::max);
            most = most.max(per_step * counts.map(|n| n as f64).product::<f64>());
        }
        found.insert(id, most);
    }
    found[&root]
}
