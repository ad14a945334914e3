//! Putting a scheduled product into the program, between the maps that repack and finish it.
//!
//! The product's tensor is defined anew, by what its kernel reads and computes. That orders the
//! launches, and lets the oracle check the repacking, the joined phases and the split.

use super::address::Order;
use super::blocking::Blocking;
use super::company::{Company, Outlet, Rider};
use super::operand::{Copies, Factor};
use super::phases::Product;
use super::{Riding, Tiles};
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, Node, RealOp, ReduceOp, Source, TensorId, Type, Var, ceil_div,
};
use crate::schedule::Memory;
use crate::transform::times;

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
    (product, company): (Product, Company),
    blocking: Blocking,
    copies: &mut Copies,
) -> Tiles {
    let factors = [0, 1].map(|side| {
        let (own, element) = (blocking.sides[side], blocking.tile.matrix.element);
        let twin = company.twin.filter(|twin| twin.side == own);
        let factors = [product.factors[own]].into_iter();
        let repacked = |factor: Id| {
            let mut product = product.clone();
            product.factors[own] = factor;
            let factor = Factor::new(graph, memory, &product, own, element);
            factor.repacked(graph, &blocking.operands[side], &blocking.summed, copies)
        };
        factors
            .chain(twin.map(|twin| twin.factor))
            .map(repacked)
            .collect()
    });
    let mut kernel = Tiles {
        tensor: product.tensor,
        split: (blocking.splits > 1).then(|| graph.new_var(blocking.splits)),
        product,
        company,
        blocking,
        factors,
        rider: None,
    };
    let totals = sums(graph, &kernel);
    if kernel.split.is_some() {
        split(graph, &mut kernel, &totals);
        return kernel;
    }
    let (product, company) = (&kernel.product, &kernel.company);
    for outlet in &company.outlets {
        let source = Source::Scatter {
            over: [product.shared(), product.outer.concat()].concat(),
            guard: product.inside,
            index: outlet.index.clone(),
            value: company.value(graph, outlet, &totals),
        };
        graph.redefine(outlet.tensor, source);
    }
    kernel
}

/// The sum of `term` over those terms that one split takes.
fn total(graph: &mut Graph, kernel: &Tiles, term: Id) -> Id {
    let is_counted = kernel.product.is_counted(graph);
    let mut term = graph.guarded(is_counted, term);
    if let Some(split) = kernel.split {
        let blocking = &kernel.blocking;
        let length = ceil_div(blocking.steps(), blocking.splits) * blocking.tile.depth;
        let (position, split) = (blocking.summed.position(graph), graph.var(split));
        let owner = graph.div_by(position, length);
        let included = graph.compare(Comparison::Equal, owner, split);
        term = graph.guarded(included, term);
    }
    graph.reduce_all(ReduceOp::Sum, &kernel.product.summed, term)
}

/// The product's sum and its twin's, in one split.
fn sums(graph: &mut Graph, kernel: &Tiles) -> Vec<Id> {
    let sum = |part: usize| {
        let [left, right] = (kernel.factors.each_ref()).map(|all| all[part % all.len()]);
        let mut term = times(graph, left, right);
        if let Some(scale) = kernel.product.scale {
            if graph.ty(term) == Type::Int {
                term = graph.to_real(term);
            }
            term = times(graph, term, scale);
        }
        let sum = total(graph, kernel, term);
        let Some(exact) = kernel.product.exact_term else {
            return sum;
        };
        let (exact, spoilt) = (total(graph, kernel, exact), graph.is_nan(sum));
        graph.select(spoilt, exact, sum)
    };
    (0..kernel.company.sums().len()).map(sum).collect()
}

/// A new tensor for a sum: by split, by batch, and then along some `sides` of the tile. Also gives
/// the sum of its splits.
fn partial(
    graph: &mut Graph,
    kernel: &Tiles,
    name: TensorId,
    sides: &[usize],
    sum: Id,
) -> (Outlet, Id) {
    let (product, blocking) = (&kernel.product, &kernel.blocking);
    let mut orders = vec![
        Order::of(graph, kernel.split.as_slice()),
        Order::of(graph, &product.batch),
    ];
    orders.extend(
        sides
            .iter()
            .map(|&side| blocking.operands[side].outer.clone()),
    );
    let index = Vec::from_iter(orders.iter().map(|order| order.position(graph)));
    let source = Source::Scatter {
        over: orders
            .iter()
            .flat_map(|order| &order.0)
            .map(|each| each.0)
            .collect(),
        guard: graph.bool(true),
        index: index.clone(),
        value: sum,
    };
    let name = format!("parts of {}", graph.tensor(name).name);
    let shape = orders.iter().map(Order::size).collect();
    let tensor = graph.new_tensor(name, blocking.tile.total(), shape, source);
    let stored = graph.load(tensor, &index);
    let whole = graph.reduce_all(ReduceOp::Sum, kernel.split.as_slice(), stored);
    let outlet = Outlet {
        tensor,
        index,
        value: sum,
    };
    (outlet, whole)
}

/// Makes the kernel write its sums as they are, and each outlet a map that adds them up in order.
fn split(graph: &mut Graph, kernel: &mut Tiles, totals: &[Id]) {
    let (mut partials, mut wholes) = (Vec::new(), Vec::new());
    for (&total, value) in totals.iter().zip(kernel.company.sums()) {
        let (outlet, whole) = partial(graph, kernel, kernel.tensor, &kernel.blocking.sides, total);
        partials.push(Outlet { value, ..outlet });
        wholes.push(whole);
    }
    kernel.tensor = partials[0].tensor;
    for outlet in std::mem::replace(&mut kernel.company.outlets, partials) {
        let value = kernel.company.value(graph, &outlet, &wholes);
        let (index, value) = match &kernel.product.overhang {
            Some(overhang) => (&overhang.index, graph.substitute(value, &overhang.places)),
            None => (&outlet.index, value),
        };
        let axes = index.iter().map(|&at| {
            let mut vars = graph.free_vars(at).to_vec();
            let sum = graph.as_linear(at);
            vars.sort_by_cached_key(|&var| -sum.coefficient(graph.var(var)));
            vars
        });
        let axes = axes.collect();
        graph.redefine(outlet.tensor, Source::Map { axes, value });
    }
}

/// Makes the kernel sum the rider's factor, and the rider read that.
pub fn take_along(graph: &mut Graph, kernel: &mut Tiles, rider: &Rider) {
    let side = usize::from(kernel.blocking.sides[1] == rider.side);
    let sum = total(graph, kernel, kernel.factors[side][0]);
    let (outlet, whole) = partial(graph, kernel, rider.tensor, &[side], sum);
    let whole = graph.substitute(whole, &rider.vars);
    if let Source::Map { axes, value } = graph.tensor(rider.tensor).source.clone() {
        let value = graph.rewrite(&[value], |_, id| if id == rider.sum { whole } else { id })[0];
        graph.redefine(rider.tensor, Source::Map { axes, value });
    }
    kernel.rider = Some(Riding { side, outlet });
}
