//! The columns that count in a row, from the conditions in a chain's terms.

use rustc_hash::FxHashMap;

use super::Reduction;
use crate::ir::{Comparison, Graph, Id, IntOp, Node, RealOp, Type, Unary, Var};
use crate::transform::build::mentions_any;
use crate::transform::lengths::assuming;

/// Whether `column` lies within a span.
pub fn holds(graph: &mut Graph, [low, high]: [Id; 2], column: Id) -> Id {
    let ends = [
        graph.compare(Comparison::LessOrEqual, low, column),
        graph.compare(Comparison::Less, column, high),
    ];
    graph.all(ends)
}

/// The span of the last of `columns`, and the conditions that it stands for, which leave the terms.
pub(super) fn settle(
    graph: &mut Graph,
    reductions: &mut [Reduction],
    columns: &[Var],
) -> ([Id; 2], Vec<Id>) {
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
    for condition in conditions {
        let Some((side, end)) = as_end(graph, condition, columns) else {
            continue;
        };
        let outside = graph.not(condition);
        // A shifted sum is idle wherever its maximum is.
        let is_idle = |each: &Reduction| {
            let term = assuming(graph, each.term, outside);
            each.shift.is_some() || limit(graph, term) == Some(each.op.real_identity())
        };
        if reductions.iter().all(is_idle) {
            let end = graph.clamp(end, 0, extent);
            span[side] = graph.int_op([IntOp::Max, IntOp::Min][side], span[side], end);
            bounds.push(condition);
        }
    }
    for reduction in reductions {
        for &bound in &bounds {
            reduction.term = assuming(graph, reduction.term, bound);
        }
    }
    (span, bounds)
}

/// The first column at which `condition` holds (0), or the first beyond those (1).
fn as_end(graph: &mut Graph, condition: Id, columns: &[Var]) -> Option<(usize, Id)> {
    let var = *columns.last()?;
    let (column, extent) = (graph.var(var), graph.extent(var));
    let found = match *graph.node(condition) {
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
    let has_folds = graph
        .reachable(&[found.1])
        .iter()
        .any(|&id| graph.as_fold(id).is_some());
    (!has_folds && !mentions_any(graph, found.1, columns)).then_some(found)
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
