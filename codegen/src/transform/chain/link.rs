//! One reduction of a hidden matrix, in variables that its siblings share.

use rustc_hash::FxHashMap;

use super::hidden::Hidden;
use super::inner::{Inner, LONGEST_VECTOR, Vector, element_of};
use super::{Member, Reduction};
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, IntOp, Node, Reduce, ReduceOp, Rule, Source, Substitution, TensorId,
    Type, Var,
};
use crate::transform::build::{mentions_any, replaced};
use crate::transform::cost::instructions;
use crate::transform::product::{Factor, take_factors};

pub(super) const MOST_INNER_PRODUCTS: usize = 3;
/// A term is compiled once for each element that a thread holds.
const MOST_NODES: usize = 400;
const MOST_INSTRUCTIONS: f64 = 250.0;
/// Fewer columns fill too little of a tile.
const FEWEST_COLUMNS: i64 = 16;
/// Columns are numbered in 32 bits, with room for a tile.
const MOST_COLUMNS: i64 = 1 << 30;
/// A real holds so many places exactly.
const MOST_PLACES: i64 = 1 << 24;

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
    pub element: DType,
    pub is_long: bool,
    /// The map's variables, but for the one that runs along a factor.
    pub point: Vec<Var>,
    pub columns: Vec<Var>,
    pub inner: Vec<Id>,
    pub reduction: Reduction,
    pub member: Member,
}

pub(super) fn folds_in(graph: &Graph, roots: &[Id]) -> Vec<Id> {
    let mut nodes = graph.reachable(roots);
    nodes.retain(|&id| graph.as_fold(id).is_some());
    nodes
}

/// A sum or an extremum of reals as one over whole extents, and whether `id` is the place of that extremum.
fn as_whole(graph: &mut Graph, id: Id) -> Option<(Reduce, bool)> {
    let Node::Fold(fold, component) = graph.node(id).clone() else {
        return None;
    };
    let vars = fold.vars();
    let op = match (&fold.rule, component) {
        (&Rule::Plain(op), _) => op,
        (&Rule::Winner(op), 1) if vars.len() == 1 && fold.body[1] == graph.var(vars[0]) => op,
        _ => return None,
    };
    let (over, body) = (graph.whole_extents(&vars), fold.body[0]);
    let mut exists = Vec::new();
    for (&(var, count), whole) in fold.over.iter().zip(&over) {
        let ends = match *graph.node(count) {
            _ if count == whole.1 => Vec::new(),
            Node::IntOp(IntOp::Min, a, b) => vec![a, b],
            _ => vec![count],
        };
        let at = graph.var(var);
        exists.extend(
            ends.into_iter()
                .map(|end| graph.compare(Comparison::Less, at, end)),
        );
    }
    // The extent of a range from data may be a mere limit, far beyond its tensors.
    let is_within = |id: Id| {
        let Node::Load(tensor, index) = graph.node(id) else {
            return true;
        };
        let mut axes = index.iter().zip(&graph.tensor(*tensor).shape);
        axes.all(|(&at, &size)| !mentions_any(graph, at, &vars) || graph.range(at).high / 4 < size)
    };
    let suits = (exists.is_empty()
        || component == 0 && graph.reachable(&[body]).into_iter().all(is_within))
        && graph.ty(body) == Type::Real
        && vars.iter().any(|&var| graph.extent(var) >= FEWEST_COLUMNS)
        && graph.points(&vars) <= [MOST_COLUMNS, MOST_PLACES][component];
    let (exists, idle) = (
        suits.then(|| graph.all(exists))?,
        graph.real(op.real_identity()),
    );
    let body = graph.select(exists, body, idle);
    Some((Reduce { op, over, body }, component == 1))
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
        if folds_in(graph, &[value]).is_empty()
            || hidden.behind(graph, tensor).len() > MOST_INNER_PRODUCTS
        {
            return None;
        }
        let declared = hidden.inlined(graph, value, MOST_NODES)?;
        let folds = folds_in(graph, &[declared]);
        let (&outer, inner) = folds.split_last().filter(|(_, inner)| !inner.is_empty())?;
        let (reduce, gives_place) = as_whole(graph, outer)?;
        let result = graph.external(graph.ty(outer), graph.range(outer));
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
        in_order_of_reads(graph, &mut point, inner);
        let mut pairs = Vec::new();
        let (point, mut splits) = split_shared(graph, &point, inner);
        let point = names.of(graph, Role::Point, &point, &mut pairs);
        let mut columns = reduce.vars();
        in_order_of_reads(graph, &mut columns, inner);
        columns.sort_by_key(|&var| graph.extent(var));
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
        let [value, body] = [value, reduce.body].map(|id| named(graph, id));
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
                let (own, product) = graph.as_guarded(body);
                let [weight, value] = as_product(graph, product, &[across])?;
                (mentions_any(graph, value, &columns) && !graph.mentions(own, across))
                    .then_some(())?;
                (guard, term) = (own, graph.guarded(own, weight));
                factor = Some(names.vector(graph, value, across));
            }
            _ => return None,
        }
        let (inner, mut vectors) = (folds_in(graph, &[term]), Vec::from_iter(factor));
        let mut is_long = false;
        for &sum in &inner {
            let product = Inner::of(graph, sum)?.between(graph, &columns)?;
            vectors.extend(product.factors);
            is_long |= product.is_long(graph);
        }
        let fits = (1..=MOST_INNER_PRODUCTS).contains(&inner.len())
            && (!is_long || vectors.len() == 2)
            && instructions(graph, &graph.reachable(&[term])) <= MOST_INSTRUCTIONS;
        let across = across.first().copied();
        fits.then_some(Link {
            element: element_of(graph, &vectors),
            is_long,
            point,
            columns,
            inner,
            reduction: Reduction {
                op: reduce.op,
                gives_place,
                term,
                factor,
                across,
                shift: None,
                result,
                guard,
            },
            member: Member {
                tensor,
                index,
                across,
                value,
            },
        })
    }
}

/// Sorts variables as the earliest tensors in the `sums` do, which siblings agree on.
fn in_order_of_reads(graph: &Graph, vars: &mut [Var], sums: &[Id]) {
    let read = |id: Id| match graph.node(id) {
        Node::Load(tensor, index) if graph.ty(id) == Type::Real => Some((*tensor, index)),
        _ => None,
    };
    let mut reads = Vec::from_iter(graph.reachable(sums).into_iter().filter_map(read));
    reads.sort_by_key(|read| read.0);
    let indices = Vec::from_iter(reads.iter().flat_map(|read| read.1.iter().copied()));
    vars.sort_by_key(|&var| indices.iter().position(|&at| graph.mentions(at, var)));
}

/// `term` as a weight that mentions none of `across`, and a factor that some rows of weights share.
pub(super) fn as_product(graph: &mut Graph, term: Id, across: &[Var]) -> Option<[Id; 2]> {
    let mut own = graph.free_vars(term).to_vec();
    own.retain(|var| !across.contains(var));
    let (weight, taken) = take_factors(graph, term, |graph: &mut Graph, factor: Factor| {
        let is_read = matches!(
            graph.node(factor.id),
            Node::Load(..) | Node::Select(..) | Node::Round(..)
        );
        let is_shared = own.iter().any(|&var| !graph.mentions(factor.id, var));
        (is_read || is_shared) && !factor.divides && mentions_any(graph, factor.id, across)
    });
    let [factor] = taken[..] else { return None };
    (!mentions_any(graph, weight, across) && folds_in(graph, &[factor.id]).is_empty())
        .then_some([weight, factor.id])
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
