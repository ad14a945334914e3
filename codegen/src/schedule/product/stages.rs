//! Putting a scheduled product into the program, between the maps that repack and finish it.
//!
//! The product's tensor is defined anew, by what its kernel reads and computes. That orders the
//! launches, and lets the oracle check the repacking, the joined phases and the split.

use super::Tiles;
use super::address::Order;
use super::blocking::Blocking;
use super::operand::{Copies, Factor};
use super::phases::Product;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, Node, RealOp, ReduceOp, Source, TensorId, Var, ceil_div};
use crate::schedule::Memory;

/// A factor that is a function of one element, as a read from a new map of that function. It is
/// then computed once for each element, and can be copied in runs. The map is taken out of `room`.
pub fn outlined(graph: &mut Graph, factor: Id, element: DType, room: &mut i64) -> Option<Id> {
    let (guard, value) = graph.as_guarded(factor);
    let mut loads = graph.reachable(&[value]);
    loads.retain(|&id| matches!(graph.node(id), Node::Load(..)));
    let main = *loads.iter().max_by_key(|&&id| graph.free_vars(id).len())?;
    let Node::Load(tensor, index) = graph.node(main).clone() else {
        return None;
    };
    let shape = graph.tensor(tensor).shape.clone();
    let vars: Vec<Var> = shape.iter().map(|&size| graph.new_var(size)).collect();
    let anew = |graph: &mut Graph, id: Id| match index.iter().position(|&at| at == id) {
        Some(axis) if graph.as_int(id).is_none() => graph.var(vars[axis]),
        _ => id,
    };
    let reads: Vec<Id> = loads.iter().map(|&id| graph.rebuild(id, anew)).collect();
    let function = graph.rewrite(&[value], |_, id| {
        (loads.iter().position(|&load| load == id)).map_or(id, |at| reads[at])
    })[0];
    let of_padding = graph.rewrite(&[value], |graph, id| match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) if graph.is_zero(a) || graph.is_zero(b) => graph.real(0.0),
        _ if id == main => graph.zero(graph.ty(main)),
        _ => id,
    })[0];
    let inside = graph.in_bounds(tensor, &index);
    let inside = graph.given(inside, guard);
    let pads_alike = graph.as_bool(inside) == Some(true) || graph.is_zero(of_padding);
    let elementwise = graph
        .free_vars(function)
        .iter()
        .all(|var| vars.contains(var));
    let bytes = (graph.tensor(tensor).elements()).saturating_mul(element.size() as i64);
    if main == value || !pads_alike || !elementwise || bytes > *room {
        return None;
    }
    *room -= bytes;
    let name = format!("a function of {}", graph.tensor(tensor).name);
    let axes = vars.iter().map(|&var| vec![var]).collect();
    let map = graph.new_map(name, element, axes, function);
    let read = graph.load(map, &index);
    Some(graph.guarded(guard, read))
}

/// The kernel's schedule, once the maps around it are in the program.
pub fn add(
    graph: &mut Graph,
    memory: &Memory,
    product: Product,
    blocking: Blocking,
    copies: &mut Copies,
) -> Tiles {
    let tensor = product.tensor;
    let factors = [0, 1].map(|side| {
        let factor = Factor::new(
            graph,
            memory,
            &product,
            blocking.sides[side],
            blocking.tile.matrix.element,
        );
        factor.repacked(graph, &blocking.operands[side], &blocking.summed, copies)
    });
    let kernel = Tiles {
        tensor,
        product,
        blocking,
        factors,
    };
    let product = &kernel.product;
    let outputs = [product.shared(), product.outer.concat()].concat();
    if kernel.blocking.splits > 1 {
        let tensor = split(graph, tensor, &kernel, outputs);
        return Tiles { tensor, ..kernel };
    }
    let always = graph.bool(true);
    let sum = sum_where(graph, &kernel, always);
    let source = Source::Scatter {
        over: outputs,
        guard: product.inside,
        index: product.index.clone(),
        value: product.value_of(graph, sum),
    };
    graph.redefine(tensor, source);
    kernel
}

/// The sum of the terms at which `included` holds.
fn sum_where(graph: &mut Graph, kernel: &Tiles, included: Id) -> Id {
    let total = |graph: &mut Graph, term: Id| {
        let term = graph.guarded(included, term);
        graph.reduce_all(ReduceOp::Sum, &kernel.product.summed, term)
    };
    let term = graph.real_op(RealOp::Mul, kernel.factors[0], kernel.factors[1]);
    let sum = total(graph, term);
    let Some(exact) = kernel.product.exact_term else {
        return sum;
    };
    let (exact, spoilt) = (total(graph, exact), graph.is_nan(sum));
    graph.select(spoilt, exact, sum)
}

/// Makes `tensor` add up, in order, a new tensor of partial sums: by split, batch, then the
/// product's rows and columns.
fn split(graph: &mut Graph, tensor: TensorId, kernel: &Tiles, outputs: Vec<Var>) -> TensorId {
    let Tiles {
        product, blocking, ..
    } = kernel;
    let part = graph.new_var(blocking.splits);
    let orders = [
        &Order::of(graph, &[part]),
        &Order::of(graph, &product.batch),
        &blocking.operands[blocking.sides[0]].outer,
        &blocking.operands[blocking.sides[1]].outer,
    ];
    let index = orders.map(|order| order.position(graph));
    let length = ceil_div(blocking.steps(), blocking.splits) * blocking.tile.depth();
    let position = blocking.summed.position(graph);
    let owner = graph.div_by(position, length);
    let included = graph.compare(Comparison::Equal, owner, index[0]);
    let source = Source::Scatter {
        over: [vec![part], outputs].concat(),
        guard: graph.bool(true),
        index: index.to_vec(),
        value: sum_where(graph, kernel, included),
    };
    let name = format!("parts of {}", graph.tensor(tensor).name);
    let shape = orders.map(Order::size).to_vec();
    let partial = graph.new_tensor(name, blocking.tile.matrix.accumulator(), shape, source);

    let stored = graph.load(partial, &index);
    let sum = graph.reduce_all(ReduceOp::Sum, &[part], stored);
    let value = product.value_of(graph, sum);
    let (index, value) = match &product.overhang {
        Some(overhang) => (&overhang.index, graph.substitute(value, &overhang.places)),
        None => (&product.index, value),
    };
    let axes = index.iter().map(|&at| {
        let mut vars = graph.free_vars(at).to_vec();
        let sum = graph.as_linear(at);
        vars.sort_by_cached_key(|&var| -sum.coefficient(graph.var(var)));
        vars
    });
    let axes = axes.collect();
    graph.redefine(tensor, Source::Map { axes, value });
    partial
}
