//! Computing a map inside the kernel that sums over the same tensor.
//!
//! The gradient of a filter or a per-channel gain walks the whole cotangent, and the input's
//! gradient reads it all again. The teams that do the walk can store that map as they go.

use crate::ir::{Graph, Id, Node, Substitution, Var};
use crate::schedule::group::{Destination, Group, fixed_terms};
use crate::transform::unflatten_vars;

/// The most taps that the walk may have, and the most terms of a reduction in the map.
const MOST_TAPS: i64 = 16;

/// The variables whose row-major position `at` is, the slowest first.
fn digits(graph: &mut Graph, at: Id) -> Option<Vec<Var>> {
    let sum = graph.as_linear(at);
    let mut vars = graph.free_vars(at).to_vec();
    vars.sort_by_cached_key(|&var| std::cmp::Reverse(sum.coefficient(graph.var(var))));
    (graph.flatten_vars(&vars) == at).then_some(vars)
}

/// `host`, with the sinks of `guest` computed along its walk of a tensor that both read.
pub fn along_walk(graph: &mut Graph, host: &Group, guest: &Group) -> Option<Group> {
    let is_short = |id: Id| match graph.node(id) {
        Node::Fold(fold, _) => fixed_terms(graph, fold).is_some_and(|terms| terms <= MOST_TAPS),
        _ => true,
    };
    let simple = graph.reachable(&guest.values()).into_iter().all(is_short);
    if !host.by_teams || host.serial.is_some() || guest.by_teams || !simple {
        return None;
    }
    let shape = &graph.tensor(guest.sinks[0].tensor()?).shape;
    let reads = guest.reads(graph);
    let mut walks = Vec::new();
    for id in graph.reachable(&host.values()) {
        if let Node::Fold(fold, _) = graph.node(id)
            && host.shares(graph, id)
        {
            for load in graph.reachable(&fold.body) {
                if let Node::Load(tensor, index) = graph.node(load)
                    && reads.contains(tensor)
                    && graph.tensor(*tensor).shape == *shape
                {
                    walks.push((fold.vars(), index.to_vec()));
                }
            }
        }
    }
    let mut walks = walks.into_iter();
    walks.find_map(|(walked, index)| join(graph, host, guest, &walked, &index))
}

/// Puts the guest's element `index` on the walk, if that index takes each value exactly once.
fn join(
    graph: &mut Graph,
    host: &Group,
    guest: &Group,
    walked: &[Var],
    index: &[Id],
) -> Option<Group> {
    let Destination::Element(tensor, own_index) = &guest.sinks[0].destination else {
        return None;
    };
    let shape = graph.tensor(*tensor).shape.clone();
    // New variables, which no reduction in the guest can capture.
    let within: Vec<Var> = walked
        .iter()
        .map(|&var| graph.new_var(graph.extent(var)))
        .collect();
    let renamed = within.iter().map(|&var| graph.var(var));
    let renamed: Vec<(Var, Id)> = walked.iter().copied().zip(renamed).collect();
    let mut unused = [&host.rows[..], walked].concat();
    let (mut pairs, mut conditions) = (Vec::new(), Vec::new());
    for ((&at, &own), size) in index.iter().zip(own_index).zip(shape) {
        let vars = digits(graph, at)?;
        if graph.points(&vars) < size || !vars.iter().all(|var| unused.contains(var)) {
            return None;
        }
        unused.retain(|var| !vars.contains(var));
        let at = graph.substitute(at, &renamed);
        conditions.push(graph.below(at, size));
        let own = digits(graph, own)?;
        pairs.extend(unflatten_vars(graph, &own, at));
    }
    let spare = |var: &Var| host.rows.contains(var) || graph.extent(*var) == 1;
    let is_bound = |var: &Var| pairs.iter().any(|pair| pair.0 == *var);
    if !unused.iter().all(spare)
        || graph.points(&unused) > MOST_TAPS
        || !guest.rows.iter().all(is_bound)
    {
        return None;
    }
    // Only the walk's first tap stores.
    let tap = graph.flatten_vars(&unused);
    conditions.push(graph.equals(tap, 0));
    let exists = graph.all(conditions);

    let mut group = host.clone();
    let mut onto_walk = Substitution::new(pairs);
    for mut sink in guest.sinks.iter().cloned() {
        sink.map(|id| onto_walk.apply(graph, id));
        sink.guard = graph.and(sink.guard, exists);
        sink.within = within.clone();
        group.sinks.push(sink);
    }
    group.on_chip.extend(&guest.on_chip);
    Some(group)
}
