//! Putting a chain's kernel into the program.
//!
//! What the kernel writes is defined anew by what it reads, which orders the launches and leaves the
//! hidden maps unread.

use super::Pass;
use crate::DType;
use crate::ir::{Graph, Id, RealOp, Var};
use crate::transform::chain::{Member, after, finite_peak, weight};

/// With more, the results of a row are combined once, and not again for each element of a product.
const FEW_SPLITS: i64 = 16;

pub fn add(graph: &mut Graph, pass: &mut Pass) {
    let mut roots = pass.chain.roots();
    let reads = pass.vectors.iter().map(|each| each.1);
    roots.extend(reads.chain(pass.scalars.iter().map(|each| each.1)));
    roots.extend(pass.visits.iter().flat_map(|each| [each.count, each.entry]));
    pass.outlets = match pass.split {
        Some(split) => in_parts(graph, pass, split),
        None => pass.chain.members.clone(),
    };
    roots.extend(pass.outlets.iter().map(|outlet| outlet.value));
    let reads = graph.tensors_read(&roots);
    for outlet in &pass.outlets {
        let source = after(
            graph,
            &reads,
            graph.tensor(outlet.tensor).dtype,
            outlet.index.len(),
        );
        graph.redefine(outlet.tensor, source);
    }
}

/// The kernel writes each split's results as they are, and the members combine them in order.
fn in_parts(graph: &mut Graph, pass: &Pass, split: Var) -> Vec<Member> {
    let chain = &pass.chain;
    let (mut parts, mut results, mut outlets) = (Vec::<Id>::new(), Vec::new(), Vec::new());
    for reduction in &chain.reductions {
        let over = [
            &chain.batch,
            &chain.rows,
            &[split][..],
            reduction.across.as_slice(),
        ]
        .concat();
        let index = Vec::from_iter(over.iter().map(|&var| graph.var(var)));
        let shape = over.iter().map(|&var| graph.extent(var)).collect();
        let source = after(graph, &[], DType::F32, over.len());
        let tensor = graph.new_tensor("parts", DType::F32, shape, source);
        let mut part = graph.load(tensor, &index);
        parts.push(part);
        if let Some(peak) = reduction.shift {
            let greatest = finite_peak(graph, results[peak]);
            let share = weight(graph, parts[peak], greatest);
            part = graph.real_op(RealOp::Mul, part, share);
        }
        let own = graph.new_var(graph.extent(split));
        let at = graph.var(own);
        let part = graph.substitute(part, &[(split, at)]);
        let mut result = graph.reduce_all(reduction.op, &[own], part);
        if reduction.across.is_none() && graph.extent(split) > FEW_SPLITS {
            let point = [&chain.batch[..], &chain.rows].concat();
            let axes = point.iter().map(|&var| vec![var]).collect();
            let map = graph.new_map("whole rows", DType::F32, axes, result);
            result = graph.load(map, &index[..point.len()]);
        }
        results.push(result);
        outlets.push(Member {
            tensor,
            index,
            across: reduction.across,
            value: reduction.result,
        });
    }
    chain.define_members(graph, &results);
    outlets
}
