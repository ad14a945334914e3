//! Rows in the order of their keys, with each group padded to whole tiles.
//!
//! Group `g`, whose first row has rank `s`, starts at tile `s / height + g`. That leaves every group
//! room for its last part of a tile, and takes no running sum.

use super::Key;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, ReduceOp, Source, TensorId, Var, ceil_div};
use crate::transform::build::{as_index, one_per_axis, stored_over, unflatten_vars};
use crate::transform::invert::partition_point;

pub(super) struct Tiles {
    rows: Vec<Var>,
    groups: i64,
    /// A row's group, which is `groups` if it has none.
    key: Id,
    order: TensorId,
    /// The rank at which each group starts, and at which the last ends.
    starts: TensorId,
    pub tile: Var,
    pub place: Var,
    /// The group of the tile, and whether the tile has a row of it.
    pub group: Id,
    pub is_used: Id,
    /// The row at a place in a tile, or -1.
    source: Id,
}

impl Tiles {
    /// Of the rows that `count`.
    pub fn new(graph: &mut Graph, key: &Key, counts: Id, height: i64) -> Tiles {
        let (rows, groups, length) = (key.rows.clone(), key.groups, graph.points(&key.rows));
        let (is_group, none) = (graph.in_range(key.id, groups), graph.int(groups));
        let (counts, group) = (
            graph.and(counts, is_group),
            graph.clamp(key.id, 0, groups - 1),
        );
        let value = graph.select(counts, group, none);
        let keys = graph.new_map("groups of rows", DType::I32, vec![rows.clone()], value);
        let order = Source::SortOrder { keys, length };
        let order = graph.new_tensor("order", DType::I32, vec![length], order);

        let extents = [groups + 1, length, length / height + groups, height];
        let [each, row, tile, place] = extents.map(|extent| graph.new_var(extent));
        let [own, other] = [each, row].map(|var| graph.var(var));
        let other = graph.load(keys, &[other]);
        let precedes = graph.compare(Comparison::Less, other, own);
        let start = count(graph, row, precedes);
        let position = graph.flatten_vars(&rows);
        let mut tiles = Tiles {
            key: graph.load(keys, &[position]),
            starts: graph.new_map("group starts", DType::I32, vec![vec![each]], start),
            rows,
            groups,
            order,
            tile,
            place,
            group: none,
            is_used: counts,
            source: none,
        };
        tiles.fill(graph);
        tiles
    }

    /// Finds what lies in each tile.
    fn fill(&mut self, graph: &mut Graph) {
        let [tile, place] = [self.tile, self.place].map(|var| graph.var(var));
        let group = partition_point(graph, self.groups - 1, |graph, before| {
            let next = graph.offset(before, 1);
            let first = self.first_tile(graph, next);
            graph.compare(Comparison::LessOrEqual, first, tile)
        });
        let group = graph.clamp(group, 0, self.groups - 1);
        self.group = stored_over(graph, "groups of tiles", &[self.tile], group);

        let ([start, end], first) = (
            self.ranks(graph, self.group),
            self.first_tile(graph, self.group),
        );
        let height = graph.extent(self.place);
        let rank = graph.linear(
            &[(start, 1), (tile, height), (first, -height), (place, 1)],
            0,
        );
        let (exists, none) = (graph.compare(Comparison::Less, rank, end), graph.int(-1));
        let row = graph.load(self.order, &[rank]);
        let source = graph.select(exists, row, none);
        self.source = stored_over(graph, "rows of tiles", &[self.tile, self.place], source);
        let zero = graph.int(0);
        let leader = graph.substitute(self.source, &[(self.place, zero)]);
        self.is_used = graph.at_least(leader, 0);
    }

    fn ranks(&self, graph: &mut Graph, group: Id) -> [Id; 2] {
        [group, graph.offset(group, 1)].map(|at| graph.load(self.starts, &[at]))
    }

    pub fn first_tile(&self, graph: &mut Graph, group: Id) -> Id {
        let start = graph.load(self.starts, &[group]);
        let whole = graph.div_by(start, graph.extent(self.place));
        graph.add(whole, group)
    }

    /// A variable that can number the tiles of any group, and how many this one has.
    pub fn of_group(&self, graph: &mut Graph, group: Id) -> (Var, Id) {
        let ([start, end], height) = (self.ranks(graph, group), graph.extent(self.place));
        let raised = graph.linear(&[(end, 1), (start, -1)], height - 1);
        let most = ceil_div(graph.points(&self.rows), height).max(2);
        let count = graph.div_by(raised, height);
        (graph.new_var(most), graph.clamp(count, 0, most))
    }

    /// `value` of the row at each place, and zero in the padding.
    pub fn gathered(&self, graph: &mut Graph, value: Id) -> Id {
        let exists = graph.at_least(self.source, 0);
        let row = graph.with_constant(IntOp::Max, self.source, 0);
        let pairs = unflatten_vars(graph, &self.rows, row);
        let value = graph.substitute(value, &pairs);
        graph.guarded(exists, value)
    }

    /// A new map over the tiles and `others`, and its index.
    pub fn map(
        &self,
        graph: &mut Graph,
        (name, dtype): (&str, DType),
        others: &[Var],
        value: Id,
    ) -> (TensorId, Vec<Id>) {
        let vars = [&[self.tile, self.place], others].concat();
        let map = graph.new_map(name, dtype, one_per_axis(&vars), value);
        (map, as_index(graph, &vars))
    }

    /// The tile and the place of each row. The tile is -1 for a row with no group.
    pub fn of_row(&self, graph: &mut Graph) -> [Id; 2] {
        let ([start, end], row) = (self.ranks(graph, self.key), graph.flatten_vars(&self.rows));
        // The sort is stable, so a group's rows are in their order.
        let within = partition_point(graph, graph.points(&self.rows) - 1, |graph, steps| {
            let rank = graph.add(start, steps);
            let other = graph.load(self.order, &[rank]);
            let tests = [(rank, end), (other, row)];
            let tests = tests.map(|(a, b)| graph.compare(Comparison::Less, a, b));
            graph.all(tests)
        });
        let (first, height) = (self.first_tile(graph, self.key), graph.extent(self.place));
        let slot = graph.linear(&[(first, height), (within, 1)], 0);
        let (has_group, none) = (graph.below(self.key, self.groups), graph.int(-1));
        let slot = graph.clamp(slot, 0, graph.extent(self.tile) * height - 1);
        let slot = graph.select(has_group, slot, none);
        let slot = stored_over(graph, "places of rows", &self.rows, slot);
        [graph.div_by(slot, height), graph.mod_by(slot, height)]
    }
}

fn count(graph: &mut Graph, var: Var, condition: Id) -> Id {
    let one = graph.int(1);
    let term = graph.guarded(condition, one);
    graph.reduce_all(ReduceOp::Sum, &[var], term)
}
