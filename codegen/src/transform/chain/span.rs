//! The columns that count in a row, from the conditions in a chain's terms.

use rustc_hash::FxHashMap;

use super::Reduction;
use crate::ir::{Comparison, Graph, Id, IntOp, Node, RealOp, Type, Unary, Var};
use crate::transform::build::mentions_any;
use crate::transform::lengths::assuming;

/// Whether `column` lies within a span.
pub fn within_span(graph: &mut Graph, [low, high]: [Id; 2], column: Id) -> Id {
    let ends = [
        graph.compare(Comparison::LessOrEqual, low, column),
        graph.compare(Comparison::Less, column, high),
    ];
    graph.all(ends)
}

/// Where a chain's terms are not idle.
pub(super) struct Limits {
    pub span: [Id; 2],
    /// The conditions that the span stands for.
    pub bounds: Vec<Id>,
    pub mask: Id,
}

/// Takes the conditions out of the terms that every term needs.
pub(super) fn settle(graph: &mut Graph, reductions: &mut [Reduction], columns: &[Var]) -> Limits {
    let extent = graph.extent(columns[columns.len() - 1]);
    let terms = Vec::from_iter(reductions.iter().map(|each| each.term));
    let mut conditions = Vec::new();
    for id in graph.reachable(&terms) {
        if let Node::Select(condition, ..) = *graph.node(id) {
            let opposite = graph.not(condition);
            conditions.extend([graph.conjuncts(condition), graph.conjuncts(opposite)].concat());
        }
    }
    conditions.sort_unstable();
    conditions.dedup();
    let (mut span, mut bounds) = ([graph.int(0), graph.int(extent)], Vec::new());
    let mut masks = Vec::new();
    for condition in conditions {
        let is_opaque = |id: Id| matches!(graph.node(id), Node::Fold(..) | Node::External(_));
        // One within an inner sum may hold for some of its terms only.
        let is_outer = |&var: &Var| terms.iter().any(|&term| graph.mentions(term, var));
        if graph.reachable(&[condition]).into_iter().any(is_opaque)
            || !graph.free_vars(condition).iter().all(is_outer)
        {
            continue;
        }
        let outside = graph.not(condition);
        // A shifted sum is idle wherever its maximum is. An idle term still has a place.
        let is_idle = |each: &Reduction| {
            let term = assuming(graph, each.term, outside);
            let identity = Some(each.op.real_identity());
            !each.gives_place && (each.shift.is_some() || limit(graph, term) == identity)
        };
        if !reductions.iter().all(is_idle) {
            continue;
        }
        let Some((side, end)) = as_end(graph, condition, columns) else {
            masks.push(condition);
            continue;
        };
        let end = graph.clamp(end, 0, extent);
        span[side] = graph.int_op([IntOp::Max, IntOp::Min][side], span[side], end);
        bounds.push(condition);
    }
    for reduction in reductions {
        for &condition in bounds.iter().chain(&masks) {
            reduction.term = assuming(graph, reduction.term, condition);
        }
    }
    let mask = graph.all(masks);
    Limits { span, bounds, mask }
}

/// The first column at which `condition` holds (0), or the first beyond those (1).
fn as_end(graph: &mut Graph, condition: Id, columns: &[Var]) -> Option<(usize, Id)> {
    let var = *columns.last()?;
    let (column, extent) = (graph.var(var), graph.extent(var));
    let found = match *graph.node(condition) {
        _ if !mentions_any(graph, condition, columns) => {
            let all = graph.int(extent);
            (1, graph.guarded(condition, all))
        }
        // A bound from data may be any `i64`.
        Node::Compare(comparison @ (Comparison::Less | Comparison::LessOrEqual), a, b)
            if graph.ty(a) == Type::Int =>
        {
            let is_strict = comparison == Comparison::Less;
            let (side, other) = [(1, [a, b]), (0, [b, a])]
                .into_iter()
                .find_map(|(side, [own, other])| (own == column).then_some((side, other)))?;
            let other = graph.clamp(other, -1, extent);
            (
                side,
                graph.offset(other, i64::from(is_strict == (side == 0))),
            )
        }
        _ => {
            let [slack] = graph.slacks(condition)[..] else {
                return None;
            };
            let at_first = |graph: &mut Graph, sign: i64| {
                graph.exact_linear(&[(slack, 1), (column, -sign)], 0)
            };
            match graph.as_linear(slack).coefficient(column) {
                1 => (0, at_first(graph, 1).map(|rest| graph.scale(rest, -1))?),
                -1 => (1, at_first(graph, -1).map(|rest| graph.offset(rest, 1))?),
                _ => return None,
            }
        }
    };
    (!mentions_any(graph, found.1, columns)).then_some(found)
}

/// Zero or an infinity, if `root` is that whatever finite values its other parts have.
fn limit(graph: &Graph, root: Id) -> Option<f64> {
    let mut known: FxHashMap<Id, f64> = FxHashMap::default();
    for id in graph.reachable(&[root]) {
        let of = |id: Id| known.get(&id).copied();
        let infinite = |id: Id| of(id).filter(|value| value.is_infinite());
        let zero = |id: Id| of(id).filter(|&value| value == 0.0);
        let value = match *graph.node(id) {
            Node::Real(bits) => Some(f64::from_bits(bits)),
            Node::Round(_, x) => of(x),
            Node::Unary(op @ (Unary::Exp | Unary::Neg | Unary::Sigmoid), x) => {
                of(x).map(|x| op.apply(x))
            }
            Node::RealOp(op, a, b) if let Some((a, b)) = of(a).zip(of(b)) => Some(op.apply(a, b)),
            Node::RealOp(RealOp::Add, a, b) => infinite(a).or(infinite(b)),
            Node::RealOp(RealOp::Sub, a, _) => infinite(a),
            Node::RealOp(RealOp::Mul, a, b) => zero(a).or(zero(b)),
            Node::RealOp(RealOp::Div, a, _) => zero(a),
            Node::Select(_, a, b) => of(a).filter(|_| of(a) == of(b)),
            _ => None,
        };
        known.extend(value.map(|value| (id, value)));
    }
    known.get(&root).copied()
}
