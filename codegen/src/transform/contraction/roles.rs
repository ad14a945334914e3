//! Giving each variable its role, and each guard to a factor.

use super::Phase;
use super::phases::Region;
use crate::ir::{Graph, Id, RealOp, ReduceOp, Type, Var};

/// The region as a matrix product; `None` if a guard ties a row to a column.
pub(super) fn assign(graph: &mut Graph, mut region: Region) -> Option<Phase> {
    region.outputs.retain(|&var| graph.extent(var) > 1);
    region.summed.retain(|&var| graph.extent(var) > 1);
    let [a, b] = region.factors;
    let only_in = |graph: &Graph, own: Id, other: Id| -> Vec<Var> {
        let alone = |var: &Var| graph.mentions(own, *var) && !graph.mentions(other, *var);
        region.outputs.iter().copied().filter(alone).collect()
    };
    let (rows, columns) = (only_in(graph, a, b), only_in(graph, b, a));
    let is_batch = |var: &Var| !rows.contains(var) && !columns.contains(var);
    let batch: Vec<Var> = region.outputs.iter().copied().filter(is_batch).collect();
    let fastest = region.outputs.iter().rfind(|var| !is_batch(var));
    let swap = fastest.is_some_and(|var| rows.contains(var));

    let (mut on_left, mut on_right, mut one_sided) = (Vec::new(), Vec::new(), false);
    for condition in graph.conjuncts(region.guard) {
        let uses = |vars: &[Var]| vars.iter().any(|&var| graph.mentions(condition, var));
        match (uses(&rows), uses(&columns)) {
            (true, true) => return None,
            (true, false) => on_left.push(condition),
            (false, true) => on_right.push(condition),
            (false, false) => {
                on_left.push(condition);
                on_right.push(condition);
                continue;
            }
        }
        one_sided = true;
    }
    let exact = (one_sided && graph.ty(a) == Type::Real).then(|| {
        let product = graph.real_op(RealOp::Mul, a, b);
        let term = graph.guarded(region.guard, product);
        graph.reduce_all(ReduceOp::Sum, &region.summed, term)
    });
    let [left, right] = [(on_left, a), (on_right, b)].map(|(conditions, factor)| {
        let condition = graph.all(conditions);
        graph.guarded(condition, factor)
    });
    if graph.is_zero(left) && graph.is_zero(right) {
        region.summed.clear();
    }
    let phase = Phase {
        batch,
        rows,
        columns,
        summed: region.summed,
        count: None,
        left,
        right,
        index: region.index,
        sum: region.sum,
        value: region.value,
        exact,
        overhang: region.overhang,
    };
    Some(if swap { phase.transposed() } else { phase })
}
