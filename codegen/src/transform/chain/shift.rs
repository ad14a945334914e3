//! Sums that need the results of earlier reductions over the same columns, in the same pass.
//!
//! A factor that is constant along the row can come after the sum. And for a maximum `m` of terms
//! `s`, `Σ c · exp(s - m) = exp(m' - m) · Σ c · exp(s - m')`, so a sum can be taken against the
//! maximum so far, and be scaled whenever that moves. No exponent is then above 0.

use rustc_hash::FxHashMap;

use super::Reduction;
use crate::ir::{Comparison, Graph, Id, Node, RealOp, ReduceOp, Unary, Var};
use crate::transform::build::{mentions_any, replaced};
use crate::transform::product::{Factor, factors, multiply, take_factors};

/// What to subtract for a maximum so far. While that is minus infinity, so is every term.
pub fn finite_peak(graph: &mut Graph, peak: Id) -> Id {
    let (is_empty, zero) = (is_minus_infinity(graph, peak), graph.real(0.0));
    graph.select(is_empty, zero, peak)
}

/// `exp(value - peak)`.
pub fn weight(graph: &mut Graph, value: Id, peak: Id) -> Id {
    let shifted = graph.real_op(RealOp::Sub, value, peak);
    graph.unary(Unary::Exp, shifted)
}

fn is_minus_infinity(graph: &mut Graph, x: Id) -> Id {
    let least = graph.real(f64::NEG_INFINITY);
    graph.compare(Comparison::Equal, x, least)
}

fn needs_results(graph: &Graph, id: Id) -> bool {
    let nodes = graph.reachable(&[id]).into_iter();
    nodes
        .into_iter()
        .any(|id| matches!(graph.node(id), Node::External(_)))
}

/// `own` with a term that needs no result, and its declared result in terms of the new one. `None`
/// where neither identity holds.
pub(super) fn follow(
    graph: &mut Graph,
    earlier: &[Reduction],
    mut own: Reduction,
    columns: &[Var],
) -> Option<(Reduction, Id)> {
    let mut result = own.result;
    if !needs_results(graph, own.term) {
        return Some((own, result));
    }
    let (outer_guard, mut term) = graph.as_guarded(own.term);
    // A factor of a matrix product is rounded as it is multiplied, which may be before its scale.
    if let (&Node::Round(_, exact), Some(_)) = (graph.node(term), own.factor) {
        term = exact;
    }
    let (inner_guard, term) = graph.as_guarded(term);
    let guard = graph.and(outer_guard, inner_guard);
    if own.op != ReduceOp::Sum || needs_results(graph, guard) {
        return None;
    }
    let is_of_row =
        |graph: &Graph, id: Id| needs_results(graph, id) && !mentions_any(graph, id, columns);
    let (mut rest, mut scale) = take_factors(graph, term, |graph: &mut Graph, factor: Factor| {
        is_of_row(graph, factor.id)
    });
    let mut moving = factors(graph, rest);
    moving.retain(|factor| needs_results(graph, factor.id));
    let mut is_guard_implied = false;
    match moving[..] {
        [] => {}
        [Factor { id, divides: false }]
            if let Node::Unary(Unary::Exp, exponent) = *graph.node(id) =>
        {
            let mut parts = Vec::new();
            add_parts(graph, exponent, false, &mut parts);
            let own_parts = Vec::from_iter(parts.extract_if(.., |part| !is_of_row(graph, part.0)));
            let [(value, false)] = own_parts[..] else {
                return None;
            };
            let least = graph.real(f64::NEG_INFINITY);
            let masked = graph.select(guard, value, least);
            let peak = earlier.iter().position(|each| {
                let is_its_term = each.term == value || each.term == masked;
                each.op == ReduceOp::Max && is_its_term && parts.contains(&(each.result, true))
            })?;
            parts.remove(
                parts
                    .iter()
                    .position(|&part| part == (earlier[peak].result, true))?,
            );
            for (part, is_negative) in parts {
                let part = if is_negative {
                    graph.unary(Unary::Neg, part)
                } else {
                    part
                };
                scale.push(Factor::times(graph.unary(Unary::Exp, part)));
            }
            let one = graph.real(1.0);
            rest = replaced(graph, &[rest], &FxHashMap::from_iter([(id, one)]))[0];
            (own.shift, is_guard_implied) =
                (Some(peak), rest == one && earlier[peak].term == masked);
            if graph.as_bool(guard) == Some(true) {
                // As declared, a row of minus infinities has terms of `exp(-inf + inf)`.
                let (is_empty, nan) = (
                    is_minus_infinity(graph, earlier[peak].result),
                    graph.real(f64::NAN),
                );
                result = graph.select(is_empty, nan, result);
            }
        }
        _ => return None,
    }
    own.term = if is_guard_implied {
        rest
    } else {
        graph.guarded(guard, rest)
    };
    let scaled = multiply(graph, result, &scale);
    if !scale.is_empty() && graph.as_bool(guard) != Some(true) {
        // A sum with no term is zero, even if its scale is not finite.
        let zero = graph.real(0.0);
        let spoilt = [
            graph.compare(Comparison::Equal, result, zero),
            graph.is_nan(scaled),
        ];
        let spoilt = graph.all(spoilt);
        return Some((own, graph.select(spoilt, zero, scaled)));
    }
    Some((own, scaled))
}

/// The terms of a sum, each with whether it is subtracted. Those that need no result stay whole.
fn add_parts(graph: &Graph, id: Id, is_negative: bool, parts: &mut Vec<(Id, bool)>) {
    match *graph.node(id) {
        Node::RealOp(op @ (RealOp::Add | RealOp::Sub), a, b)
            if needs_results(graph, id) && parts.len() < 8 =>
        {
            add_parts(graph, a, is_negative, parts);
            add_parts(graph, b, is_negative != (op == RealOp::Sub), parts);
        }
        _ => parts.push((id, is_negative)),
    }
}
