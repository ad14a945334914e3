//! Products whose matrices data choose, as batched products of rows that are grouped by their choice.
//!
//! | Sum | Becomes |
//! |---|---|
//! | `Σk a[m, k] · b[key[m], n, k]` | A matrix of results for each tile of rows, from which each row is fetched |
//! | `Σm [key[m] = g] · a[m, n] · b[m, k]`, the gradient of that `b` | A sum over the tiles of group `g` |

mod key;
mod tiles;

pub(super) use key::Key;

use super::build::{
    VarLengths, holding_dtype, mentioned, mentions_any, mentions_only, set_lengths, set_roots,
    times,
};
use super::contraction::fits;
use super::cost::CONTRACTION_SIZE;
use super::narrow::Sides;
use super::product::{Factor, factors, multiply, take_factors};
use super::share;
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, IntOp, Interval, Node, Program, Reduce, ReduceOp, Source, Type, Var,
    ceil_div, work,
};
use tiles::Tiles;

/// The fewest and the most rows of a tile. Between those it has twice as many as a group does on
/// average, so that few matrices are read twice.
const HEIGHTS: [i64; 2] = [8, 128];
/// Where rows are summed, a tile is whole steps of a product's kernel. Fewer rows are not grouped.
const SUMMED_ROWS: i64 = 64;
/// A smaller product takes no longer than the launches that group its rows.
const FEWEST_MULTIPLY_ADDS: i64 = 1 << 18;

pub(super) fn group(program: &mut Program) {
    // A chain gathers its own pages.
    if program.is_chained {
        return;
    }
    let (tensors, known) = (program.live_tensors(), program.graph.tensor_count());
    let graph = &mut program.graph;
    for tensor in work::while_allowed(tensors) {
        let Source::Map { value, .. } = graph.tensor(tensor).source else {
            continue;
        };
        let (lengths, dtype) = (VarLengths::of(graph, tensor), graph.tensor(tensor).dtype);
        // An output may be added into, before it is rounded.
        let rounding = Some(dtype).filter(|_| !program.outputs.contains(&tensor));
        let roots = graph.rewrite(&[value], |graph, id| {
            let is_dense =
                |sum: &Reduce| sum.over.iter().all(|over| graph.is_known_at_launch(over.1));
            let Some(sum) =
                (graph.as_reduce(id)).filter(|sum| sum.op == ReduceOp::Sum && is_dense(sum))
            else {
                return id;
            };
            let dtype = rounding
                .filter(|_| id == value)
                .unwrap_or(holding_dtype(graph, id));
            let sum = Sum::new(graph, id, sum, &lengths);
            let grouped =
                sum.and_then(|sum| sum.of_rows(graph, dtype).or_else(|| sum.over_rows(graph)));
            grouped.unwrap_or(id)
        });
        set_roots(graph, tensor, &roots);
    }
    if graph.tensor_count() > known {
        share::share_from(program, known);
    }
}

/// Whether the sum of `term` over the points of `summed` at which a key names one of some `groups`
/// had best be written as it is, for this pass to find.
pub(super) fn takes_scatter(
    graph: &mut Graph,
    key: Id,
    groups: i64,
    term: Id,
    summed: &[Var],
) -> bool {
    let mut outer = graph.free_vars(term).to_vec();
    outer.retain(|var| !summed.contains(var));
    Summed::of(graph, (key, groups), term, &outer, summed).is_some()
}

/// A product whose sum runs over the rows.
struct Summed {
    key: Key,
    sides: Sides,
    height: i64,
}

impl Summed {
    fn of(
        graph: &mut Graph,
        (key, groups): (Id, i64),
        term: Id,
        outer: &[Var],
        summed: &[Var],
    ) -> Option<Summed> {
        let sides = Sides::of(graph, term, outer.to_vec(), summed.to_vec())?;
        let key = Key::new(graph, key, groups, graph.points(outer))?;
        let (rows, [a, b]) = (graph.points(&key.rows), sides.uses);
        let each = graph.points(summed) / rows;
        let height = match each {
            1 => height(rows, groups).max(SUMMED_ROWS),
            _ => ceil_div(SUMMED_ROWS, each.max(1)).max(2),
        };
        // The padding of empty groups must not outweigh their results.
        let is_compact = key.is_shared(graph) || (height * each).saturating_mul(a + b) <= a * b;
        let is_summed = mentions_only(graph, key.id, summed) && a.min(b) >= CONTRACTION_SIZE;
        (is_summed && is_compact).then_some(Summed { key, sides, height })
    }
}

fn height(rows: i64, groups: i64) -> i64 {
    let twice = (ceil_div(2 * rows, groups) as u64).next_power_of_two() as i64;
    twice.clamp(HEIGHTS[0], HEIGHTS[1])
}

struct Sum<'a> {
    reduce: Reduce,
    outer: Vec<Var>,
    conditions: Vec<Id>,
    term: Id,
    lengths: &'a VarLengths,
}

impl<'a> Sum<'a> {
    fn new(graph: &mut Graph, id: Id, reduce: Reduce, lengths: &'a VarLengths) -> Option<Sum<'a>> {
        // Later variables are those of inner loops and faster axes.
        let outer = graph.free_vars(id).to_vec();
        let work = graph.points(&[outer.clone(), reduce.vars()].concat());
        let is_indexed = outer.iter().all(|&var| graph.extent(var) > 1);
        let (guard, term) = graph.as_guarded(reduce.body);
        (work >= FEWEST_MULTIPLY_ADDS && is_indexed).then(|| Sum {
            conditions: graph.conjuncts(guard),
            reduce,
            outer,
            term,
            lengths,
        })
    }

    /// Whether a row takes part, and the other `conditions`.
    fn parted(&self, graph: &mut Graph, key: &Key, conditions: &[Id]) -> Option<(Id, Id)> {
        let (mut own, others): (Vec<Id>, Vec<Id>) =
            (conditions.iter()).partition(|&&id| mentions_only(graph, id, &key.rows));
        let mut ends = self.reduce.over.to_vec();
        for (&var, lengths) in key.rows.iter().zip(self.lengths.axes(graph, &key.rows)?) {
            ends.extend(lengths.first().map(|length| (var, length.value)));
        }
        for (var, end) in ends.into_iter().filter(|end| key.rows.contains(&end.0)) {
            let at = graph.var(var);
            own.push(graph.compare(Comparison::Less, at, end));
        }
        let is_apart = !others.iter().any(|&id| mentions_any(graph, id, &key.rows));
        is_apart.then(|| (graph.all(own), graph.all(others)))
    }

    /// The sum's ranges: those of the rows, or the others.
    fn ranges(&self, key: &Key, of_rows: bool) -> Vec<(Var, Id)> {
        let over = self.reduce.over.iter().copied();
        over.filter(|over| key.rows.contains(&over.0) == of_rows)
            .collect()
    }

    /// A read of a new map of the tiles, which holds `value`.
    fn stored(
        &self,
        graph: &mut Graph,
        tiles: &Tiles,
        kind: (&str, DType),
        value: Id,
    ) -> Option<Id> {
        let others = mentioned(
            graph,
            &[self.outer.clone(), self.reduce.vars()].concat(),
            &[value],
        );
        let lengths = [vec![Vec::new(); 2], self.lengths.axes(graph, &others)?].concat();
        let (map, index) = tiles.map(graph, kind, &others, value);
        set_lengths(graph, map, &lengths);
        Some(graph.load(map, &index))
    }

    /// A factor for the rows of the tiles, from a copy in their order. Where it is 8-bit numbers with
    /// scales, only those numbers are copied.
    fn gathered(&self, graph: &mut Graph, tiles: &Tiles, factor: Id) -> Option<Id> {
        use DType::{BF16, F8E4M3, F8E5M2, F16, I8, U8};
        let holder = |graph: &Graph, id: Id, dtypes: &[DType]| {
            dtypes.iter().copied().find(|&dtype| fits(graph, id, dtype))
        };
        let unconverted = |graph: &Graph, id: Id| match *graph.node(id) {
            Node::ToReal(integer) => integer,
            _ => id,
        };
        let vars = graph.free_vars(factor).to_vec();
        let bytes = factors(graph, factor).into_iter().find(|part| {
            let is_narrow = holder(
                graph,
                unconverted(graph, part.id),
                &[I8, U8, F8E4M3, F8E5M2],
            );
            is_narrow.is_some() && !part.divides && graph.free_vars(part.id) == vars
        });
        let (main, scales) = match bytes {
            Some(bytes) => {
                let (rest, taken) = take_factors(graph, factor, |_: &mut Graph, part: Factor| {
                    part.id == bytes.id && !part.divides
                });
                (bytes.id, Some(multiply(graph, rest, taken.get(1..)?)))
            }
            None => (factor, None),
        };
        let copied = if bytes.is_some() {
            unconverted(graph, main)
        } else {
            main
        };
        let dtype = holder(graph, copied, &[I8, U8, F8E4M3, F8E5M2, F16, BF16]);
        let kind = (
            "grouped rows",
            dtype.unwrap_or(holding_dtype(graph, copied)),
        );
        let value = tiles.gathered(graph, copied);
        let mut read = self.stored(graph, tiles, kind, value)?;
        if copied != main {
            read = graph.to_real(read);
        }
        Some(match scales {
            Some(scales) => {
                let scales = match mentions_any(graph, scales, &vars) {
                    true => tiles.gathered(graph, scales),
                    false => scales,
                };
                times(graph, read, scales)
            }
            None => read,
        })
    }

    /// The sum for each row, with the matrix that the row chooses.
    fn of_rows(&self, graph: &mut Graph, dtype: DType) -> Option<Id> {
        let key = Key::of(graph, self.term, &self.reduce.vars())?;
        let (counts, guard) = self.parted(graph, &key, &self.conditions)?;
        let chosen = graph.external(Type::Int, Interval::new(0, key.groups - 1));
        let term = key.replaced(graph, self.term, chosen);
        let (matrix, row) = split(graph, term, &key.rows)?;
        let mut columns = mentioned(graph, &self.outer, &[matrix]);
        columns.retain(|&var| !graph.mentions(row, var));
        let mut shared = mentioned(graph, &self.outer, &[row]);
        shared.retain(|&var| !key.rows.contains(&var) && !graph.mentions(matrix, var));
        let mut over = self.ranges(&key, false);
        let terms = graph.points(&Vec::from_iter(over.iter().map(|over| over.0)));
        // Rows that are matrices themselves make a batched product as they are.
        if graph.points(&columns).min(terms) < CONTRACTION_SIZE
            || graph.points(&shared) >= CONTRACTION_SIZE
            || !key.leaves_no_term_outside(graph, self.reduce.body)
        {
            return None;
        }

        let tiles = Tiles::new(
            graph,
            &key,
            counts,
            height(graph.points(&key.rows), key.groups),
        );
        let chosen = Key { id: chosen, ..key };
        let [row, matrix] = [row, matrix].map(|id| chosen.replaced(graph, id, tiles.group));
        let row = self.gathered(graph, &tiles, row)?;
        let term = times(graph, row, matrix);
        let term = graph.guarded(guard, term);
        if graph.as_int(over[0].1).is_some() {
            over[0].1 = graph.guarded(tiles.is_used, over[0].1);
        }
        let (sums, choices) = (
            graph.reduce(ReduceOp::Sum, &over, term),
            self.ranges(&chosen, true),
        );
        let dtype = if choices.is_empty() {
            dtype
        } else {
            holding_dtype(graph, sums)
        };
        let read = self.stored(graph, &tiles, ("grouped products", dtype), sums)?;
        let [tile, place] = tiles.of_row(graph);
        let own = graph.substitute(read, &[(tiles.tile, tile), (tiles.place, place)]);
        Some(graph.reduce(ReduceOp::Sum, &choices, own))
    }

    /// The sum over the rows that choose one group.
    fn over_rows(&self, graph: &mut Graph) -> Option<Id> {
        let mut conditions = self.conditions.clone();
        let tests = conditions
            .iter()
            .map(|&id| as_choice(graph, id, &self.outer));
        let (at, (key, group)) = tests.enumerate().find_map(|(at, test)| Some((at, test?)))?;
        conditions.remove(at);
        let mut outer = self.outer.clone();
        outer.retain(|&var| var != group);
        let (key, summed) = ((key, graph.extent(group)), self.reduce.vars());
        let Summed { key, sides, height } = Summed::of(graph, key, self.term, &outer, &summed)?;
        let (counts, guard) = self.parted(graph, &key, &conditions)?;
        if graph.points(&summed) <= SUMMED_ROWS || graph.as_bool(sides.guard) != Some(true) {
            return None;
        }

        let (tiles, own) = (Tiles::new(graph, &key, counts, height), graph.var(group));
        let [left, right] = sides.values.map(|side| {
            let side = graph.substitute(side, &[(group, tiles.group)]);
            self.gathered(graph, &tiles, side)
        });
        let term = times(graph, left?, right?);
        let (first, (step, count)) = (tiles.first_tile(graph, own), tiles.of_group(graph, own));
        let further = graph.var(step);
        let tile = graph.add(first, further);
        let tile = graph.clamp(tile, 0, graph.extent(tiles.tile) - 1);
        let term = graph.substitute(term, &[(tiles.tile, tile)]);
        let term = graph.guarded(guard, term);
        let places = graph.whole_extents(&[tiles.place]);
        let over = [&[(step, count)], &places[..], &self.ranges(&key, false)].concat();
        let sum = graph.reduce(ReduceOp::Sum, &over, term);
        let (scaled, has_rows) = (multiply(graph, sum, &sides.scale), graph.at_least(count, 1));
        Some(if scaled == sum {
            sum
        } else {
            graph.guarded(has_rows, scaled)
        })
    }
}

/// A product without the factors that mention the `rows`, and the product of those.
fn split(graph: &mut Graph, term: Id, rows: &[Var]) -> Option<(Id, Id)> {
    if let Node::IntOp(IntOp::Mul, a, b) = *graph.node(term) {
        let (matrix, row) = if mentions_any(graph, a, rows) {
            (b, a)
        } else {
            (a, b)
        };
        return (!mentions_any(graph, matrix, rows)).then_some((matrix, row));
    }
    let (matrix, own) = take_factors(graph, term, |graph: &mut Graph, factor: Factor| {
        (factors(graph, factor.id).iter()).all(|part| mentions_any(graph, part.id, rows))
    });
    let (first, rest) = own.split_first().filter(|(first, _)| !first.divides)?;
    (!mentions_any(graph, matrix, rows)).then(|| (matrix, multiply(graph, first.id, rest)))
}

/// The key and the variable, if the condition is that a key from data equals one of `outer`.
fn as_choice(graph: &mut Graph, condition: Id, outer: &[Var]) -> Option<(Id, Var)> {
    let as_outer = |graph: &Graph, id: Id| match *graph.node(id) {
        Node::Var(var) if outer.contains(&var) => Some(var),
        _ => None,
    };
    let (key, group) = match *graph.node(condition) {
        Node::Compare(Comparison::Equal, a, b) if graph.ty(a) == Type::Int => [(a, b), (b, a)]
            .into_iter()
            .find_map(|(key, id)| Some((key, as_outer(graph, id)?)))?,
        Node::Equals(difference, constant) => {
            let terms = graph.as_linear(difference).terms;
            let &(id, sign) = terms
                .iter()
                .find(|term| as_outer(graph, term.0).is_some())?;
            let key =
                graph.exact_linear(&[(id, 1), (difference, -sign)], sign.checked_mul(constant)?)?;
            (key, as_outer(graph, id).filter(|_| sign.abs() == 1)?)
        }
        _ => return None,
    };
    (!graph.is_known_at_launch(key)).then_some((key, group))
}
