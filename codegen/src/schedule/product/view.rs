//! Seeing a factor or a result as a window of its tensor, which the copy engine can move in boxes.

use std::sync::Arc;

use super::address::{Address, Order};
use crate::ir::{ALIGNMENT, Comparison, Graph, Id, Interval, Node, Var, gcd};
use crate::kernel::{Corner, Dimension, Window};
use crate::schedule::Memory;
use crate::target::VECTOR_BYTES;

const MOST_DIMENSIONS: usize = 5;
/// The engine's limit on a stride, in bytes. Its coordinates are `i32`.
const LONGEST_STRIDE: i64 = 1 << 40;

/// Variables of an order that step through memory as one.
#[derive(Clone, Copy, Debug)]
struct Stretch {
    /// The positions that it takes up in its order, with any padding.
    room: i64,
    dimension: Dimension,
    /// A known divisor of its size at launch.
    multiple: i64,
}

#[derive(Clone, Debug)]
pub struct View {
    address: Address,
    start: i64,
    /// Along the lines of a box, across them, and through the batch. Each has its fastest first.
    orders: [Vec<Stretch>; 3],
    /// The dimensions along which data place a box, each with that place.
    chosen: Vec<(Id, Dimension)>,
    /// The variables of the orders, for those places.
    variables: [Order; 3],
}

impl View {
    /// `None` unless the address is linear in the orders' variables, contiguous along the first order,
    /// aligned, and valid wherever each variable is within its size.
    pub fn of(
        graph: &mut Graph,
        memory: &Memory,
        address: &Address,
        orders: [&Order; 3],
        summed: &[Var],
    ) -> Option<View> {
        let (address, chosen) = &without_choices(graph, address);
        let variables = orders.map(Order::clone);
        // A place must hold for a whole box.
        let moves_in_box = |&(var, _): &(Var, i64)| {
            chosen.iter().any(|each| graph.mentions(each.0, var))
                && address.stride(graph, var) != Some(0)
        };
        if orders[..2]
            .iter()
            .any(|order| order.0.iter().any(moves_in_box))
        {
            return None;
        }
        let mut conditions = graph.conjuncts(address.valid);
        let orders = orders.map(|order| stretches(graph, address, order, &mut conditions));
        let [along, across, batch] = orders;
        let orders = [along?, across?, batch?];
        // Scratch has room beyond its lengths. What lies there must not enter a sum, though.
        if !memory.ends_at_lengths(address.tensor) {
            let exists = memory.exists(graph, address.tensor, &address.index);
            let (mut harmless, guards) = (graph.conjuncts(exists), graph.conjuncts(address.guard));
            harmless.retain(|&condition| {
                !guards.contains(&condition)
                    || !summed.iter().any(|&var| graph.mentions(condition, var))
            });
            conditions.retain(|condition| !harmless.contains(condition));
        }
        let sum = graph.as_linear(address.offset);
        let view = View {
            address: address.clone(),
            start: sum.constant,
            orders,
            chosen: chosen.clone(),
            variables,
        };
        let size = graph.tensor(address.tensor).dtype.size() as i64;
        let is_aligned = |elements: i64| elements % (VECTOR_BYTES / size) == 0;
        let dimensions = view
            .dimensions()
            .map(|(_, _, each)| each)
            .chain(chosen.iter().map(|each| each.1));
        let strides = Vec::from_iter(dimensions.map(|each| each.stride));
        let fits = conditions.is_empty()
            && (sum.terms.iter()).all(|&(term, _)| matches!(graph.node(term), Node::Var(_)))
            && view.orders[0].first()?.dimension.stride == 1
            && view.orders[1].first()?.dimension.stride > 0
            && strides.len() <= MOST_DIMENSIONS
            && (strides[1..].iter())
                .all(|&stride| is_aligned(stride) && (0..LONGEST_STRIDE / size).contains(&stride))
            && (view.orders.iter().flatten()).all(|each| each.room < i64::from(i32::MAX) / 2)
            && is_aligned(view.start)
            && memory.layout(graph, address.tensor).alignment as i64 >= VECTOR_BYTES;
        fits.then_some(view)
    }

    /// The window's dimensions, each with its order and its place there. The two of a box come first.
    fn dimensions(&self) -> impl Iterator<Item = (usize, usize, Dimension)> {
        let mut all = Vec::new();
        for (order, stretches) in self.orders.iter().enumerate() {
            let numbered = stretches.iter().enumerate();
            all.extend(numbered.map(|(place, each)| (order, place, each.dimension)));
        }
        all.sort_by_key(|&(order, place, _)| order == 2 || place > 0);
        all.into_iter().filter(|each| each.2.stride != 0)
    }

    /// What the size of a box must divide, along and across its lines: 0 if any size serves.
    pub fn grain(&self) -> [i64; 2] {
        [0, 1].map(|order| match self.orders[order][..] {
            [fastest, _, ..] => fastest.room,
            _ => 0,
        })
    }

    /// Whether each line of the window ends with a whole vector, as those that are stored must.
    pub fn ends_aligned(&self, graph: &Graph) -> bool {
        let size = graph.tensor(self.address.tensor).dtype.size() as i64;
        self.orders[0][0].multiple * size % VECTOR_BYTES == 0
    }

    /// The box of so many `lines` that starts at a position in each order.
    pub fn corner(&self, graph: &mut Graph, positions: [Id; 3], lines: i64) -> Corner {
        let parts = [0, 1, 2].map(|order| {
            let sizes = self.orders[order].iter().rev().map(|each| each.room);
            let mut parts = graph.unflatten(positions[order], &Vec::from_iter(sizes));
            parts.reverse();
            parts
        });
        let placed = |(order, place, each): (usize, usize, _)| (parts[order][place], each);
        let (mut at, mut dimensions): (Vec<_>, Vec<_>) = self.dimensions().map(placed).unzip();
        for &(place, dimension) in &self.chosen {
            let pairs =
                (self.variables.iter().zip(positions)).flat_map(|(order, at)| order.at(graph, at));
            let pairs = Vec::from_iter(pairs);
            at.push(graph.substitute(place, &pairs));
            dimensions.push(dimension);
        }
        let window = Arc::new(Window {
            tensor: self.address.tensor,
            start: self.start,
            dimensions,
            lines,
        });
        Corner { window, at }
    }
}

/// The address without the terms that come from data, each of which makes a dimension.
fn without_choices(graph: &mut Graph, address: &Address) -> (Address, Vec<(Id, Dimension)>) {
    let (mut rest, mut chosen) = (address.clone(), Vec::new());
    for (term, stride) in graph.as_linear(address.offset).terms {
        let Interval { low, high } = graph.range(term);
        if !graph.is_known_at_launch(term) && low >= 0 && high < i32::MAX.into() {
            rest.offset = graph.linear(&[(rest.offset, 1), (term, -stride)], 0);
            let (size, end) = (high + 1, None);
            chosen.push((term, Dimension { size, end, stride }));
        }
    }
    (rest, chosen)
}

/// Takes the bounds that become the stretches' sizes out of `conditions`.
fn stretches(
    graph: &mut Graph,
    address: &Address,
    order: &Order,
    conditions: &mut Vec<Id>,
) -> Option<Vec<Stretch>> {
    let mut found: Vec<Stretch> = Vec::new();
    for &(var, room) in order.0.iter().rev() {
        let (stride, extent) = (address.stride(graph, var)?, graph.extent(var));
        let length = take_length(graph, var, conditions);
        if stride == 0 && (length.is_some() || room > extent) {
            return None;
        }
        let follows = |last: &mut Stretch| {
            let whole = last.dimension.end.is_none() && last.dimension.size == last.room;
            whole && room == extent && Some(stride) == last.dimension.stride.checked_mul(last.room)
        };
        let inner = found.pop_if(follows);
        let (inner, stride) = inner.map_or((1, stride), |last| (last.room, last.dimension.stride));
        found.push(Stretch {
            room: inner * room,
            dimension: Dimension {
                size: inner * extent,
                end: length.map(|(position, _)| (position, inner)),
                stride,
            },
            multiple: inner * length.map_or(extent, |(_, multiple)| gcd(multiple, extent)),
        });
    }
    Some(found)
}

/// Takes out the condition that `var` is below a launch-time integer, and gives that integer's
/// position with a divisor of it.
fn take_length(graph: &mut Graph, var: Var, conditions: &mut Vec<Id>) -> Option<(u32, i64)> {
    let mentions = |&condition: &Id| graph.mentions(condition, var);
    let place = conditions.iter().position(mentions)?;
    let mut nodes = graph.reachable(&conditions[place..=place]).into_iter();
    let (given, position) = nodes.find_map(|id| match *graph.node(id) {
        Node::IntArg(position) if graph.range(id).low > 0 => Some((id, position)),
        _ => None,
    })?;
    let classes = graph.range(given).low % ALIGNMENT == 0;
    let multiples = [1].into_iter().chain(classes.then_some(ALIGNMENT));
    let multiple = multiples.into_iter().find(|&multiple| {
        let (steps, at) = (graph.div_by(given, multiple), graph.var(var));
        let length = graph.scale(steps, multiple);
        graph.compare(Comparison::Less, at, length) == conditions[place]
    })?;
    conditions.remove(place);
    Some((position, multiple))
}
