//! The places of sorted keys, from maps, reductions and [`Source::SortOrder`].
//!
//! Every key first becomes an integer that orders as it does. The means then follow from the length
//! of a row and from how many of its places are read.

mod keys;
mod network;

pub use keys::ordered;

use super::PrepareError;
use super::build::stored_over;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, ReduceOp, Source, Var, ceil_div};

/// The most keys of a sorting network, and of a row in which each is compared with the others.
const LARGEST_NETWORK: i64 = 32;
const SHORT_ROW: i64 = 64;
/// Up to this many places of a row that stays in the cache are found one after the other.
const FEW_PLACES: i64 = 8;
const CACHED_ROW: i64 = 4096;
/// A selection pays if a row has this many keys for each place that is read.
const SPARSE: i64 = 64;
/// The most bits that one radix sort orders by, which leaves it room to number short rows.
const WORD_BITS: u32 = 24;

/// An integer `key` for each value of `var`. Its other variables number the rows.
#[derive(Clone, Copy)]
pub struct Keys {
    pub var: Var,
    pub key: Id,
}

impl Keys {
    /// The keys of the first `count` values of `var`. The others sort after them.
    pub fn first(graph: &mut Graph, var: Var, count: Id, key: Id) -> Keys {
        let (at, last) = (graph.var(var), graph.int(graph.range(key).high));
        let exists = graph.compare(Comparison::Less, at, count);
        Keys {
            var,
            key: graph.select(exists, key, last),
        }
    }

    fn len(self, graph: &Graph) -> i64 {
        graph.extent(self.var)
    }

    pub fn at(self, graph: &mut Graph, place: Id) -> Id {
        graph.substitute(self.key, &[(self.var, place)])
    }

    /// The key at a place that may lie past the last.
    fn padded(self, graph: &mut Graph, place: Id) -> Id {
        let (key, last) = (self.at(graph, place), graph.int(graph.range(self.key).high));
        let exists = graph.below(place, self.len(graph));
        graph.select(exists, key, last)
    }

    /// The variables of the rows, and then `last`.
    pub(super) fn rows_and(self, graph: &Graph, last: Var) -> Vec<Var> {
        let rows = graph.free_vars(self.key).iter().copied();
        rows.filter(|&var| var != self.var).chain([last]).collect()
    }

    /// `value` for each row and each value of `var`, as keys in a map of their own.
    fn stored(self, graph: &mut Graph, name: &str, var: Var, value: Id) -> Keys {
        let vars = self.rows_and(graph, var);
        Keys {
            var,
            key: stored_over(graph, name, &vars, value),
        }
    }

    /// Integers that all differ, and order by key and then by place; `None` if they need over 63 bits.
    fn with_places(self, graph: &mut Graph) -> Option<(Keys, i64)> {
        let (at, room) = (
            graph.var(self.var),
            (self.len(graph) as u64).next_power_of_two() as i64,
        );
        let key = graph.exact_linear(&[(self.key, room), (at, 1)], 0)?;
        (graph.range(key).high < i64::MAX).then_some((Keys { key, ..self }, room))
    }
}

/// The place of the key that has `rank` keys before it. Equal keys keep their order.
pub fn place(graph: &mut Graph, keys: Keys, rank: Id) -> Result<Id, PrepareError> {
    let len = keys.len(graph);
    if len <= 1 || !graph.mentions(keys.key, keys.var) {
        return Ok(rank);
    }
    let (rank, at) = (graph.clamp(rank, 0, len - 1), graph.var(keys.var));
    let wanted = graph.range(rank).high + 1;
    if wanted == 1 {
        let over = graph.whole_extents(&[keys.var]);
        return Ok(graph.winner(ReduceOp::Min, &over, keys.key, at)[1]);
    }
    if let (Some(rank), ..=LARGEST_NETWORK) = (graph.as_int(rank), len)
        && let Some((packed, room)) = keys.with_places(graph)
    {
        let each = (0..len).map(|place| {
            let place = graph.int(place);
            packed.at(graph, place)
        });
        let each = Vec::from_iter(each);
        let found = network::sorted(graph, each)[rank as usize];
        return Ok(place_in(graph, found, room, len));
    }
    // Keys that follow the state of a fold have no index to be stored by.
    if graph
        .free_vars(keys.key)
        .iter()
        .any(|&var| graph.extent(var) == 1)
    {
        return Ok(by_counting(graph, keys, rank));
    }
    let has_few_places = wanted <= FEW_PLACES && len <= CACHED_ROW && wanted < len / 2;
    // Each key is computed once, as two copies of a long sum need not be equal.
    let has_folds = graph
        .reachable(&[keys.key])
        .iter()
        .any(|&id| graph.as_fold(id).is_some());
    let keys = if has_folds || !has_few_places {
        keys.stored(graph, "keys", keys.var, keys.key)
    } else {
        keys
    };
    if has_few_places && let Some((packed, room)) = keys.with_places(graph) {
        let found = by_minima(graph, packed, rank, wanted);
        Ok(place_in(graph, found, room, len))
    } else if len <= SHORT_ROW {
        Ok(by_counting(graph, keys, rank))
    } else if wanted <= len / SPARSE {
        by_selection(graph, keys, rank, wanted)
    } else {
        Ok(by_radix(graph, keys)?.at(graph, rank))
    }
}

fn place_in(graph: &mut Graph, packed: Id, room: i64, len: i64) -> Id {
    let place = graph.with_constant(IntOp::BitAnd, packed, room - 1);
    graph.clamp(place, 0, len - 1)
}

fn by_counting(graph: &mut Graph, keys: Keys, rank: Id) -> Id {
    let other = graph.new_var(keys.len(graph));
    let [own, theirs] = [keys.var, other].map(|var| graph.var(var));
    let (rival, one) = (keys.at(graph, theirs), graph.int(1));
    let is_earlier = graph.compare(Comparison::Less, theirs, own);
    let [at_most, less] = [Comparison::LessOrEqual, Comparison::Less]
        .map(|test| graph.compare(test, rival, keys.key));
    let precedes = graph.select(is_earlier, at_most, less);
    let term = graph.guarded(precedes, one);
    let before = graph.reduce_all(ReduceOp::Sum, &[other], term);
    let is_it = graph.compare(Comparison::Equal, before, rank);
    let place = graph.guarded(is_it, own);
    graph.reduce_all(ReduceOp::Max, &[keys.var], place)
}

/// The key at `rank` among keys that all differ. Each is the least of those above the one before.
fn by_minima(graph: &mut Graph, keys: Keys, rank: Id, wanted: i64) -> Id {
    let mut latest = graph.reduce_all(ReduceOp::Min, &[keys.var], keys.key);
    let (mut found, none) = (latest, graph.int(graph.range(keys.key).high));
    for before in 1..wanted {
        let own = graph.new_var(keys.len(graph));
        let at = graph.var(own);
        let key = keys.at(graph, at);
        let is_open = graph.compare(Comparison::Less, latest, key);
        let term = graph.select(is_open, key, none);
        latest = graph.reduce_all(ReduceOp::Min, &[own], term);
        let is_reached = graph.at_least(rank, before);
        found = graph.select(is_reached, latest, found);
    }
    found
}

/// The `wanted` first keys lie in the `wanted` chunks whose least keys come first, since each chunk
/// that precedes a key's own holds a key that precedes it. So one pass leaves two short rows to sort.
fn by_selection(graph: &mut Graph, keys: Keys, rank: Id, wanted: i64) -> Result<Id, PrepareError> {
    let len = keys.len(graph);
    let length = 1 << ((len / wanted).ilog2() / 2);
    let extents = [
        ceil_div(len, length),
        length,
        wanted,
        wanted,
        wanted * length,
    ];
    let [chunk, within, best, kept, candidate] = extents.map(|extent| graph.new_var(extent));

    let at = graph.flatten_vars(&[chunk, within]);
    let key = keys.padded(graph, at);
    let least = graph.reduce_all(ReduceOp::Min, &[within], key);
    let (chunks, number) = (
        Keys {
            var: chunk,
            key: least,
        },
        graph.var(best),
    );
    let chosen = place(graph, chunks, number)?;
    let chosen = keys.stored(graph, "chosen chunks", best, chosen);

    // Equal keys keep their order if the chunks are in theirs.
    let number = graph.var(kept);
    let from = place(graph, chosen, number)?;
    let in_order = chosen.at(graph, from);
    let in_order = keys.stored(graph, "chunks in order", kept, in_order);
    let origin = |graph: &mut Graph, candidate: Id| {
        let (number, offset) = (
            graph.div_by(candidate, length),
            graph.mod_by(candidate, length),
        );
        let chunk = in_order.at(graph, number);
        graph.linear(&[(chunk, length), (offset, 1)], 0)
    };
    let at = graph.var(candidate);
    let at = origin(graph, at);
    let key = keys.padded(graph, at);
    let found = place(
        graph,
        Keys {
            var: candidate,
            key,
        },
        rank,
    )?;
    let found = origin(graph, found);
    Ok(graph.clamp(found, 0, len - 1))
}

/// The place at each rank. A key of several words is sorted by each, from the lowest.
pub(super) fn by_radix(graph: &mut Graph, keys: Keys) -> Result<Keys, PrepareError> {
    let (vars, length) = (keys.rows_and(graph, keys.var), keys.len(graph));
    let total = graph.points(&vars);
    if total >= i32::MAX.into() {
        let message =
            format!("sorting {total} keys is too large: the count must be below 2^31 - 1");
        return Err(PrepareError { message });
    }
    let range = graph.range(keys.key);
    let bits = (range.high.abs_diff(range.low) | 1).ilog2() + 1;
    let width = bits.div_ceil(bits.div_ceil(WORD_BITS)).next_multiple_of(8);
    let (least, mut places) = (graph.int(range.low), graph.var(keys.var));
    for shift in (0..bits).step_by(width as usize) {
        let key = keys.at(graph, places);
        let above_least = graph.sub(key, least);
        let upper = graph.with_constant(IntOp::Shr, above_least, shift.into());
        let word = graph.with_constant(IntOp::BitAnd, upper, (1 << width.min(bits - shift)) - 1);
        let words = graph.new_map("keys", DType::I32, vec![vars.clone()], word);
        let order = graph.new_tensor(
            "order",
            DType::I32,
            vec![total],
            Source::SortOrder {
                keys: words,
                length,
            },
        );
        let position = graph.flatten_vars(&vars);
        let from = graph.load(order, &[position]);
        places = graph.substitute(places, &[(keys.var, from)]);
    }
    Ok(keys.stored(graph, "places", keys.var, places))
}
