//! What a chain copies to shared memory for each column.

use crate::DType;
use crate::ir::{Graph, Id, Node, Type, Var};
use crate::schedule::Memory;
use crate::schedule::product::{Address, Order, round_up};
use crate::target::VECTOR_BYTES;
use crate::transform::chain::{Chain, Varies, Vector, parts};
use crate::transform::{new_axes, replaced};

/// Each takes a copy and a read at every step.
const MOST_SCALARS: usize = 6;

/// A read of `value` from a new map, in which `last` runs fastest and is padded to `width`. `None`
/// if the map would be larger than what it is made of.
fn stored(graph: &mut Graph, value: Id, last: Var, width: i64, dtype: DType) -> Option<Id> {
    let mut vars = graph.free_vars(value).to_vec();
    vars.retain(|&var| var != last);
    let padded = graph.new_var(round_up(graph.extent(last), width));
    let read = graph.tensors_read(&[value]).into_iter();
    let largest = read.map(|tensor| graph.tensor(tensor).elements()).max()?;
    if graph.points(&vars).saturating_mul(graph.extent(last)) / 2 > largest {
        return None;
    }
    let at = graph.var(padded);
    let (exists, moved) = (
        graph.below(at, graph.extent(last)),
        graph.substitute(value, &[(last, at)]),
    );
    let value = graph.guarded(exists, moved);
    let axes = vars.iter().chain([&padded]).map(|&var| vec![var]).collect();
    let map = graph.new_map("a factor of the columns", dtype, axes, value);
    let index = Vec::from_iter(vars.iter().chain([&last]).map(|&var| graph.var(var)));
    Some(graph.load(map, &index))
}

/// A read of `value` from a new map with the axes of a tensor that it reads, if it varies with the
/// position in that alone. One kernel can then write both.
fn like_its_read(graph: &mut Graph, value: Id) -> Option<Id> {
    let whole = |id: Id| match graph.node(id) {
        Node::Load(tensor, index) if graph.free_vars(id) == graph.free_vars(value) => {
            Some((*tensor, index.to_vec()))
        }
        _ => None,
    };
    let (model, index) = graph.reachable(&[value]).into_iter().find_map(whole)?;
    let (inside, axes) = (graph.in_bounds(model, &index), new_axes(graph, model));
    let places = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
    let moved = index.iter().copied().zip(places);
    let moved = moved
        .filter(|&(at, _)| !graph.free_vars(at).is_empty())
        .collect();
    let function = replaced(graph, &[value], &moved)[0];
    let suits = graph.as_bool(inside) == Some(true)
        && graph.points(graph.free_vars(function)) == graph.tensor(model).elements()
        && (graph.free_vars(function).iter()).all(|var| axes.concat().contains(var));
    let map =
        suits.then(|| graph.new_map("a factor of the columns", DType::F32, axes, function))?;
    Some(graph.load(map, &index))
}

/// [`Pass::scalars`](super::Pass::scalars).
pub fn scalars(graph: &mut Graph, chain: &Chain) -> Vec<(Id, Id)> {
    let mut parts = parts(graph, chain, Varies::Column);
    parts.retain(|&id| graph.ty(id) == Type::Real && !graph.tensors_read(&[id]).is_empty());
    let most = if chain.is_long(graph) {
        0
    } else {
        MOST_SCALARS
    };
    let read = |part: Id| match *graph.node(part) {
        Node::Load(tensor, _) if graph.tensor(tensor).dtype == DType::F32 => Some((part, part)),
        _ => (like_its_read(graph, part))
            .or_else(|| stored(graph, part, chain.column(), 1, DType::F32))
            .map(|read| (part, read)),
    };
    parts.into_iter().filter_map(read).take(most).collect()
}

/// [`Pass::vectors`](super::Pass::vectors). One that cannot be copied in runs is written out first.
pub fn vectors(graph: &mut Graph, memory: &Memory, chain: &Chain) -> Vec<(Vector, Id)> {
    let factors = chain.reductions.iter().filter_map(|each| each.factor);
    let mut found: Vec<(Vector, Id)> = Vec::new();
    for vector in chain
        .inner
        .iter()
        .map(|each| each.factors[1])
        .chain(factors)
    {
        if found.iter().all(|known| known.0 != vector) {
            let width = VECTOR_BYTES / chain.element.size() as i64;
            let in_runs = Address::of(graph, memory, vector.value).is_some_and(|address| {
                graph.tensor(address.tensor).dtype == chain.element
                    && address.runs_along(graph, &Order::of(graph, &[vector.along]), width)
            });
            let packed =
                (!in_runs).then(|| stored(graph, vector.value, vector.along, width, chain.element));
            found.push((vector, packed.flatten().unwrap_or(vector.value)));
        }
    }
    found
}
