//! One reduction of a hidden matrix, in variables that its siblings share.

use rustc_hash::FxHashMap;

use super::hidden::{Hidden, short_product};
use super::{Inner, LONGEST_VECTOR, MOST_INNER_PRODUCTS, Reduction, Vector};
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, IntOp, Interval, Node, Reduce, ReduceOp, Source, Substitution, TensorId,
    Type, Var,
};
use crate::transform::build::{mentions_any, replaced};
use crate::transform::contraction::fits;
use crate::transform::cost::instructions;
use crate::transform::product::{Factor, take_factors};

/// A term is compiled once for each element that a thread holds.
const MOST_NODES: usize = 400;
const MOST_INSTRUCTIONS: f64 = 250.0;
/// Fewer columns fill too little of a tile.
const FEWEST_COLUMNS: i64 = 16;
/// A range that starts further from 0 than this reads nothing, so it may as well start there.
const FURTHEST_START: i64 = 1 << 28;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Point,
    Column,
    Along,
    Across,
}

/// One variable for each role, place and extent, so that equal expressions are one node.
#[derive(Default)]
pub(super) struct Names(FxHashMap<(Role, usize, i64), Var>);

impl Names {
    /// The name of each of `vars`, which `pairs` notes.
    fn of(
        &mut self,
        graph: &mut Graph,
        role: Role,
        vars: &[Var],
        pairs: &mut Vec<(Var, Id)>,
    ) -> Vec<Var> {
        let name = |(place, &var): (usize, &Var)| {
            let extent = graph.extent(var);
            let name = *self
                .0
                .entry((role, place, extent))
                .or_insert_with(|| graph.new_var(extent));
            pairs.push((var, graph.var(name)));
            name
        };
        vars.iter().enumerate().map(name).collect()
    }

    fn vector(&mut self, graph: &mut Graph, value: Id, var: Var) -> Vector {
        let mut pairs = Vec::new();
        let along = self.of(graph, Role::Along, &[var], &mut pairs)[0];
        let value = graph.substitute(value, &pairs);
        Vector { value, along }
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    pub element: DType,
    /// The map's variables, but for `across`.
    pub point: Vec<Var>,
    pub across: Option<Var>,
    pub columns: Vec<Var>,
    pub likely_length: i64,
    pub inner: Vec<Id>,
    pub reduction: Reduction,
    /// Of the reduction's result.
    pub value: Id,
    pub declared: Id,
}

fn folds_in(graph: &Graph, roots: &[Id]) -> Vec<Id> {
    let mut nodes = graph.reachable(roots);
    nodes.retain(|&id| graph.as_fold(id).is_some());
    nodes
}

/// `sum` as an inner product, if just one of its factors moves with the columns.
pub(super) fn as_inner(graph: &Graph, sum: Id, columns: &[Var]) -> Option<Inner> {
    let (mut factors, _) = short_product(graph, sum, LONGEST_VECTOR)?;
    match factors.map(|factor| mentions_any(graph, factor, columns)) {
        [false, true] => {}
        [true, false] => factors.swap(0, 1),
        _ => return None,
    }
    let along = graph.as_fold(sum)?.over[0].0;
    let factors = factors.map(|value| Vector { value, along });
    Some(Inner { sum, factors })
}

impl Link {
    /// `None` unless the map has one reduction, whose terms hold inner products and no other fold.
    pub fn of(
        graph: &mut Graph,
        tensor: TensorId,
        hidden: &Hidden,
        names: &mut Names,
    ) -> Option<Link> {
        let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
            return None;
        };
        let declared = hidden.inlined(graph, value, MOST_NODES)?;
        let folds = folds_in(graph, &[declared]);
        let (&outer, inner) = folds.split_last().filter(|(_, inner)| !inner.is_empty())?;
        let reduce = graph
            .as_reduce(outer)
            .filter(|_| graph.ty(outer) == Type::Real)?;
        let (_, element) = short_product(graph, inner[0], LONGEST_VECTOR)?;
        let result = graph.external(Type::Real, Interval::FULL);
        let value = replaced(graph, &[declared], &FxHashMap::from_iter([(outer, result)]))[0];
        if !folds_in(graph, &[value]).is_empty() || graph.tensor(tensor).elements() == 0 {
            return None;
        }

        let mut point = axes.concat();
        point.retain(|&var| graph.extent(var) > 1);
        let is_across = |var: &mut Var| {
            graph.mentions(outer, *var) && !inner.iter().any(|&id| graph.mentions(id, *var))
        };
        let across = Vec::from_iter(point.extract_if(.., is_across));
        let (columns, likely_length, body) = over_whole_extents(graph, &reduce)?;
        let mut pairs = Vec::new();
        let (point, mut splits) = split_shared(graph, &point, inner);
        let point = names.of(graph, Role::Point, &point, &mut pairs);
        let columns = names.of(graph, Role::Column, &columns, &mut pairs);
        let across = names.of(graph, Role::Across, &across, &mut pairs);
        let mut naming = Substitution::new(pairs);
        let mut named = |graph: &mut Graph, id: Id| {
            let id = splits.apply(graph, id);
            naming.apply(graph, id)
        };
        let index = Vec::from_iter(axes.iter().map(|axis| {
            let at = graph.flatten_vars(axis);
            named(graph, at)
        }));
        let [value, declared, body] = [value, declared, body].map(|id| named(graph, id));
        let body = graph.rewrite(&[body], |graph, id| match graph.as_reduce(id) {
            Some(Reduce { op, over, body }) if over.len() == 1 => {
                let Vector { value, along } = names.vector(graph, body, over[0].0);
                graph.reduce(op, &[(along, over[0].1)], value)
            }
            _ => id,
        })[0];

        let (mut guard, mut term, mut factor) = (graph.bool(true), body, None);
        match across[..] {
            [] => {}
            [across] if reduce.op == ReduceOp::Sum && graph.extent(across) <= LONGEST_VECTOR => {
                let (own, weight, value) = as_product(graph, body, across)?;
                (fits(graph, value, element) && mentions_any(graph, value, &columns))
                    .then_some(())?;
                (guard, term) = (own, graph.guarded(own, weight));
                factor = Some(names.vector(graph, value, across));
            }
            _ => return None,
        }
        let inner = folds_in(graph, &[term]);
        let suits = |&sum: &Id| {
            as_inner(graph, sum, &columns).is_some()
                && short_product(graph, sum, LONGEST_VECTOR).is_some_and(|found| found.1 == element)
        };
        let fits = (1..=MOST_INNER_PRODUCTS).contains(&inner.len())
            && inner.iter().all(suits)
            && likely_length >= FEWEST_COLUMNS
            && instructions(graph, &graph.reachable(&[term])) <= MOST_INSTRUCTIONS;
        fits.then_some(Link {
            tensor,
            index,
            element,
            point,
            across: across.first().copied(),
            columns,
            likely_length,
            inner,
            reduction: Reduction {
                op: reduce.op,
                term,
                factor,
                shift: None,
                result,
                guard,
            },
            value,
            declared,
        })
    }
}

/// The guard of `term`, its one factor that mentions `across`, and before that the rest.
fn as_product(graph: &mut Graph, term: Id, across: Var) -> Option<(Id, Id, Id)> {
    let (guard, term) = graph.as_guarded(term);
    let (weight, taken) = take_factors(graph, term, |graph: &mut Graph, factor: Factor| {
        let is_read = matches!(
            graph.node(factor.id),
            Node::Load(..) | Node::Select(..) | Node::Round(..)
        );
        is_read && !factor.divides && graph.mentions(factor.id, across)
    });
    let [factor] = taken[..] else { return None };
    let is_alone = [guard, weight]
        .iter()
        .all(|&id| !graph.mentions(id, across));
    (is_alone && folds_in(graph, &[factor.id]).is_empty()).then_some((guard, weight, factor.id))
}

/// Splits each variable that a factor takes only the quotient or the remainder of. The other part
/// then numbers rows that share that factor.
fn split_shared(graph: &mut Graph, vars: &[Var], sums: &[Id]) -> (Vec<Var>, Substitution) {
    let (nodes, mut split, mut pairs) = (graph.reachable(sums), Vec::new(), Vec::new());
    for &var in vars {
        let (whole, extent) = (graph.var(var), graph.extent(var));
        let divisions = nodes
            .iter()
            .flat_map(|&id| [IntOp::Div, IntOp::Mod].map(|op| graph.as_by_constant(op, id)));
        let mut divisions = divisions.flatten();
        match divisions.find(|&(x, by)| x == whole && by > 1 && extent % by == 0) {
            Some((_, by)) => {
                let parts = [extent / by, by].map(|extent| graph.new_var(extent));
                pairs.push((var, graph.flatten_vars(&parts)));
                split.extend(parts);
            }
            None => split.push(var),
        }
    }
    (split, Substitution::new(pairs))
}

/// The reduction's variables, the likely count of the last, and its term, such that each variable
/// takes its whole extent. A range that moves with the row becomes a guard on the index itself, so
/// that rows share their columns.
fn over_whole_extents(graph: &mut Graph, reduce: &Reduce) -> Option<(Vec<Var>, i64, Id)> {
    let is_whole =
        |graph: &Graph, &(var, count): &(Var, Id)| graph.as_int(count) == Some(graph.extent(var));
    let (last @ &(var, count), others) = reduce.over.split_last()?;
    let mut vars = reduce.vars();
    if !others.iter().all(|over| is_whole(graph, over)) || graph.extent(var) > FURTHEST_START {
        return None;
    }
    let Indexing { at, start, room } = indexing(graph, reduce.body, var);
    let start = graph.clamp(start, -FURTHEST_START, FURTHEST_START);
    let Interval { low, high } = graph.range(start);
    if is_whole(graph, last) && low == high {
        return Some((vars, graph.extent(var), reduce.body));
    }
    let column = graph.new_var(high - low + graph.extent(var));
    vars[others.len()] = column;
    let position = graph.var(column);
    let index = graph.offset(position, low);
    let (offset, count) = (
        graph.sub(index, start),
        graph.clamp(count, 0, graph.extent(var)),
    );
    let body = replaced(graph, &[reduce.body], &FxHashMap::from_iter([(at, index)]))[0];
    let body = graph.substitute(body, &[(var, offset)]);
    let ends = [
        graph.at_least(offset, 0),
        graph.compare(Comparison::Less, offset, count),
    ];
    let (inside, idle) = (graph.all(ends), graph.real(reduce.op.real_identity()));
    Some((
        vars,
        room.min(graph.extent(column)),
        graph.select(inside, body, idle),
    ))
}

/// How a reduction's variable steps along the axes that it reads.
struct Indexing {
    /// The variable plus `start`.
    at: Id,
    start: Id,
    /// How many values of `at` those axes hold.
    room: i64,
}

fn indexing(graph: &mut Graph, body: Id, var: Var) -> Indexing {
    let own = graph.var(var);
    let mut found = Indexing {
        at: own,
        start: graph.int(0),
        room: i64::MAX,
    };
    for id in graph.reachable(&[body]) {
        let Node::Load(tensor, index) = graph.node(id).clone() else {
            continue;
        };
        for (axis, &at) in index.iter().enumerate() {
            let (at, run) = graph.as_by_constant(IntOp::Div, at).unwrap_or((at, 1));
            let start = match *graph.node(at) {
                Node::IntOp(IntOp::Add, a, b) if a == own => b,
                Node::IntOp(IntOp::Add, a, b) if b == own => a,
                _ if graph.as_linear(at).coefficient(own) == 1 => graph.sub(at, own),
                _ => continue,
            };
            if !graph.mentions(start, var) && (found.room == i64::MAX || found.at == at) {
                let room = found
                    .room
                    .min(graph.tensor(tensor).shape[axis].saturating_mul(run));
                found = Indexing { at, start, room };
            }
        }
    }
    found
}
