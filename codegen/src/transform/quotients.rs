//! Indices that pick their group by a division, as in `mean(c / 10)`.
//!
//! Later passes see what is shared by the variables that it does not mention. With `c = 10 q + r`,
//! a group's reductions are free of `r`, as if the declaration had split the axis itself.

use rustc_hash::FxHashMap;

use super::build::{holding_dtype, mentioned, mentions_only, one_per_axis, replaced};
use super::scope::scopes;
use crate::ir::{Graph, Id, IntOp, Node, Source, TensorId, Var, ceil_div};

/// A stage is a statistic of another if it has at most one element for this many.
const FEWEST_USES: i64 = 8;

/// A map's `value`, once the work that its groups share is apparent. Axes whose `sizes` are dynamic stay whole.
pub fn expose_groups(
    graph: &mut Graph,
    axes: &mut [Vec<Var>],
    sizes: &[Vec<Id>],
    mut value: Id,
) -> Id {
    let is_fixed = |sizes: &Vec<Id>| sizes.iter().all(|&size| graph.as_int(size).is_some());
    let fixed = axes.iter().zip(sizes).filter(|axis| is_fixed(axis.1));
    let mut pending = Vec::from_iter(fixed.flat_map(|axis| axis.0).copied());
    let has_lengths = !sizes.iter().all(is_fixed) || graph.has_lengths(value);
    while let Some(var) = pending.pop() {
        for size in divisors(graph, value, var) {
            let vars = axes.concat();
            if is_shared_in_a_branch(graph, value, var, size) {
                continue;
            }
            if graph.extent(var) % size != 0 || counts_terms(graph, value, var) {
                if !has_lengths {
                    value = stored_by_group(graph, &vars, value, var, size);
                }
            } else if let Some((parts, split)) = split(graph, &vars, value, var, size) {
                for axis in axes.iter_mut() {
                    if let Some(at) = axis.iter().position(|&own| own == var) {
                        axis.splice(at..=at, parts);
                    }
                }
                pending.extend(parts);
                value = split;
                break;
            }
        }
    }
    value
}

/// The constants by which `value` divides the variable, for a quotient or a remainder.
fn divisors(graph: &Graph, value: Id, var: Var) -> Vec<i64> {
    let divisor = |id: Id| {
        let (x, size) =
            (graph.as_by_constant(IntOp::Div, id)).or(graph.as_by_constant(IntOp::Mod, id))?;
        (*graph.node(x) == Node::Var(var) && (2..graph.extent(var)).contains(&size)).then_some(size)
    };
    let mut sizes = Vec::from_iter(graph.reachable(&[value]).into_iter().filter_map(divisor));
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// Whether a reduction that follows the division stands in a branch. Once it is shared, its gradient
/// could be NaN though no element takes that branch.
fn is_shared_in_a_branch(graph: &Graph, value: Id, var: Var, size: i64) -> bool {
    scopes(graph, &[value]).into_iter().any(|(id, scope)| {
        !scope.unconditional
            && graph.as_fold(id).is_some()
            && divisors(graph, id, var).contains(&size)
    })
}

/// Whether a range ends with the variable. Chains and scans want such an axis whole.
fn counts_terms(graph: &Graph, value: Id, var: Var) -> bool {
    let mut folds = (graph.reachable(&[value]).into_iter()).filter_map(|id| graph.as_fold(id));
    folds.any(|fold| {
        fold.over
            .iter()
            .any(|&(_, count)| graph.mentions(count, var))
    })
}

/// The quotient and the remainder as variables, and `value` in those, if some reduction needs just one.
fn split(
    graph: &mut Graph,
    vars: &[Var],
    value: Id,
    var: Var,
    size: i64,
) -> Option<([Var; 2], Id)> {
    let is_reduced = |graph: &Graph, id: Id| match *graph.node(id) {
        Node::Fold(..) => true,
        Node::Load(stage, _) => {
            graph.tensor(stage).elements() <= graph.points(vars) / FEWEST_USES
                && reduces(graph, stage, 2)
        }
        _ => false,
    };
    let has = |graph: &Graph, root: Id, test: &dyn Fn(Id) -> bool| {
        (graph.reachable(&[root]).into_iter()).any(|id| test(id) && is_reduced(graph, id))
    };
    has(graph, value, &|id| graph.mentions(id, var)).then_some(())?;
    let parts = [graph.extent(var) / size, size].map(|extent| graph.new_var(extent));
    let position = graph.flatten_vars(&parts);
    let value = graph.substitute(value, &[(var, position)]);
    has(graph, value, &|id| {
        mentioned(graph, &parts, &[id]).len() == 1
    })
    .then_some((parts, value))
}

/// Whether the tensor, or one up to `depth` stages before it, has a reduction.
fn reduces(graph: &Graph, tensor: TensorId, depth: usize) -> bool {
    let Source::Map { value, .. } = graph.tensor(tensor).source else {
        return false;
    };
    (graph.reachable(&[value]).into_iter()).any(|id| match *graph.node(id) {
        Node::Fold(..) => true,
        Node::Load(read, _) => depth > 0 && reduces(graph, read, depth - 1),
        _ => false,
    })
}

/// Where the axis stays whole, as it must if the last group is short, the groups' reductions get stages of their own.
fn stored_by_group(graph: &mut Graph, vars: &[Var], value: Id, var: Var, size: i64) -> Id {
    let (group, at) = (
        graph.new_var(ceil_div(graph.extent(var), size)),
        graph.var(var),
    );
    let (quotient, remainder, number) = (
        graph.div_by(at, size),
        graph.mod_by(at, size),
        graph.var(group),
    );
    let by_group = FxHashMap::from_iter([
        (quotient, number),
        (remainder, graph.linear(&[(at, 1), (number, -size)], 0)),
    ]);
    let others = Vec::from_iter(vars.iter().map(|&own| if own == var { group } else { own }));
    let mut stages = FxHashMap::<Id, Id>::default();
    graph.rewrite(&[value], |graph, id| {
        if graph.as_fold(id).is_none() || !graph.mentions(id, var) {
            return id;
        }
        let shared = replaced(graph, &[id], &by_group)[0];
        if !mentions_only(graph, shared, &others) {
            return id;
        }
        *stages.entry(shared).or_insert_with(|| {
            let axes = mentioned(graph, &others, &[shared]);
            // A group may be a block, which another index divides too.
            let sizes = Vec::from_iter(axes.iter().map(|&own| vec![graph.int(graph.extent(own))]));
            let mut parts = one_per_axis(&axes);
            let shared = expose_groups(graph, &mut parts, &sizes, shared);
            let stage = graph.new_map("group", holding_dtype(graph, shared), parts, shared);
            let index = Vec::from_iter(axes.iter().map(|&own| {
                if own == group {
                    quotient
                } else {
                    graph.var(own)
                }
            }));
            graph.load(stage, &index)
        })
    })[0]
}
