//! Putting a chain's kernel into the program.
//!
//! What the kernel writes is defined anew by what it reads, which orders the launches and leaves the
//! hidden maps unread.

use super::Pass;
use crate::DType;
use crate::ir::{Graph, Id, RealOp, ReduceOp, Source, Var};
use crate::schedule::product::Outlet;
use crate::transform::chain::{Member, finite_peak, weight};

pub fn add(graph: &mut Graph, pass: &mut Pass) {
    let chain = &pass.chain;
    let vectors = pass
        .vectors
        .iter()
        .map(|(vector, read)| (vector.value, *read));
    let reads: Vec<(Id, Id)> = vectors.chain(pass.scalars.iter().copied()).collect();
    let mut reading = chain.clone();
    let mut as_read = |graph: &mut Graph, id: Id| {
        crate::transform::replaced(graph, &[id], &reads.iter().copied().collect())[0]
    };
    for reduction in &mut reading.reductions {
        reduction.term = as_read(graph, reduction.term);
        if let Some(factor) = &mut reduction.factor {
            factor.value = as_read(graph, factor.value);
        }
    }
    let wholes =
        Vec::from_iter((0..chain.reductions.len()).map(|place| reading.whole(graph, place)));
    let point = [&chain.batch[..], &chain.rows].concat();
    if pass.split.is_some() || chain.members.iter().any(|member| member.exact.is_some()) {
        return in_two_stages(graph, pass, &point, &wholes);
    }
    for member in &chain.members {
        let source = Source::Scatter {
            over: [&point[..], member.across.as_slice()].concat(),
            guard: graph.bool(true),
            index: member.index.clone(),
            value: chain.given(graph, member.value, &wholes),
        };
        graph.redefine(member.tensor, source);
        let outlet = Outlet {
            tensor: member.tensor,
            index: member.index.clone(),
            value: member.value,
        };
        pass.outlets.push((outlet, member.across));
    }
}

/// The kernel writes each split's results as they are, and the members combine them in order.
fn in_two_stages(graph: &mut Graph, pass: &mut Pass, point: &[Var], wholes: &[Id]) {
    let (chain, split) = (&pass.chain, pass.split.as_slice());
    let (mut parts, mut results): (Vec<Id>, Vec<Id>) = (Vec::new(), Vec::new());
    for ((reduction, member), &whole) in chain.reductions.iter().zip(&chain.members).zip(wholes) {
        let over = [split, point, member.across.as_slice()].concat();
        let index = Vec::from_iter(over.iter().map(|&var| graph.var(var)));
        let shape = over.iter().map(|&var| graph.extent(var)).collect();
        // The launch decides which columns a split takes, so this says no more than what it reads.
        let source = Source::Scatter {
            over,
            guard: graph.bool(true),
            index: index.clone(),
            value: whole,
        };
        let name = format!("parts of {}", graph.tensor(member.tensor).name);
        let tensor = graph.new_tensor(name, DType::F32, shape, source);
        let mut part = graph.load(tensor, &index);
        parts.push(part);
        if let Some(peak) = reduction.shift.filter(|_| !split.is_empty()) {
            let greatest = finite_peak(graph, results[peak]);
            let share = weight(graph, parts[peak], greatest);
            part = graph.real_op(RealOp::Mul, part, share);
        }
        results.push(over_splits(graph, reduction.op, pass.split, part));
        let value = reduction.result;
        pass.outlets.push((
            Outlet {
                tensor,
                index,
                value,
            },
            member.across,
        ));
    }
    for member in &chain.members {
        let value = chain.given(graph, member.value, &results);
        redefine(graph, member, value);
    }
}

fn over_splits(graph: &mut Graph, op: ReduceOp, split: Option<Var>, part: Id) -> Id {
    let Some(split) = split else { return part };
    let own = graph.new_var(graph.extent(split));
    let at = graph.var(own);
    let part = graph.substitute(part, &[(split, at)]);
    graph.reduce_all(op, &[own], part)
}

fn redefine(graph: &mut Graph, member: &Member, mut value: Id) {
    if let Some(exact) = member.exact {
        let own = Vec::from_iter(
            member
                .index
                .iter()
                .flat_map(|&at| graph.free_vars(at))
                .copied(),
        );
        // Each reduction in it has no terms, unless it is needed.
        let is_spoilt = graph.is_nan(value);
        let exact = graph.rewrite(&[exact], |graph, id| match graph.as_reduce(id) {
            Some(mut sum) if graph.free_vars(id).iter().all(|var| own.contains(var)) => {
                sum.over[0].1 = graph.guarded(is_spoilt, sum.over[0].1);
                graph.reduce(sum.op, &sum.over, sum.body)
            }
            _ => id,
        })[0];
        value = graph.select(is_spoilt, exact, value);
    }
    let axes = member.index.iter().map(|&at| {
        let mut vars = graph.free_vars(at).to_vec();
        let sum = graph.as_linear(at);
        vars.sort_by_cached_key(|&var| -sum.coefficient(graph.var(var)));
        vars
    });
    let axes = axes.collect();
    graph.redefine(member.tensor, Source::Map { axes, value });
}
