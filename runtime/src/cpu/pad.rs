//! Gives a window that slides over a tensor's edge a copy with a border of zeros, which needs no guard.

use opforge_codegen::ir::{Graph, Id, Interval, Node, Type};

/// The most elements of a copy, for each of the tensor's.
const MOST_GROWTH: f64 = 4.0;
const SHORTEST_ROW: i64 = 16;

/// `value`, with reads of new maps where each of their elements then has at least so many `uses`.
pub fn padded(graph: &mut Graph, value: Id, uses: f64) -> Id {
    graph.rewrite(&[value], |graph, id| copied(graph, id, uses).unwrap_or(id))[0]
}

fn copied(graph: &mut Graph, id: Id, uses: f64) -> Option<Id> {
    let Node::Load(tensor, index) = graph.node(id).clone() else {
        return None;
    };
    let is_affine = |&at: &Id| {
        graph
            .as_linear(at)
            .terms
            .iter()
            .all(|term| matches!(graph.node(term.0), Node::Var(_)))
    };
    (graph.ty(id) == Type::Real
        && index.iter().all(is_affine)
        && !graph.tensor(tensor).has_lengths())
    .then_some(())?;
    let ranges = Vec::from_iter(index.iter().map(|&at| graph.range(at)));
    let elements: f64 = ranges
        .iter()
        .map(|range| range.high as f64 - range.low as f64 + 1.0)
        .product();
    let (inside, own) = (graph.in_bounds(tensor, &index), graph.tensor(tensor));
    let is_ready = graph.as_bool(inside) == Some(true) && own.dtype == graph.precision();
    let is_used = graph.points(graph.free_vars(id)) as f64 >= uses * elements;
    (!is_ready && is_used && elements <= MOST_GROWTH * own.elements() as f64).then_some(())?;

    let (mut axes, mut from, mut within) = (Vec::new(), Vec::new(), Vec::new());
    for (&at, Interval { low, high }) in index.iter().zip(ranges) {
        let var = graph.new_var(high - low + 1);
        let place = graph.var(var);
        axes.push(vec![var]);
        from.push(graph.offset(place, low));
        within.push(graph.offset(at, low.checked_neg()?));
    }
    let element = graph.load(tensor, &from);
    let copy = graph.new_map("padded", graph.precision(), axes, element);
    Some(graph.load(copy, &within))
}

/// Whether every tensor that `value` reads beyond its edge has long rows. Short ones are read as one
/// stretch of memory, which a border would part.
pub fn has_long_rows(graph: &Graph, value: Id) -> bool {
    graph
        .reachable(&[value])
        .into_iter()
        .all(|id| match graph.node(id) {
            Node::Load(tensor, index)
                if let Some((&at, &width)) =
                    index.last().zip(graph.tensor(*tensor).shape.last()) =>
            {
                width >= SHORTEST_ROW || graph.range(at).within(Interval::new(0, width - 1))
            }
            _ => true,
        })
}
