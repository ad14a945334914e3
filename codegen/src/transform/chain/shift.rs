//! Sums that need the results of earlier reductions over the same columns, in the same pass.
//!
//! A factor that is constant along the row can come after the sum. And for any `r` that is,
//! `Σ c · exp(s - r) = exp(m - r) · Σ c · exp(s - m)`. So a sum can be taken against the maximum `m` of
//! the `s` so far, and be scaled whenever that moves. No exponent is then above 0.

use rustc_hash::FxHashMap;

use super::Reduction;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, Interval, Node, RealOp, ReduceOp, Type, Unary, Var};
use crate::transform::build::{mentions_any, replaced};
use crate::transform::product::{Factor, factors, multiply, take_factors};

const MOST_PARTS: usize = 8;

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

/// `own` with a term that needs no result, and its declared result in terms of the new one. `earlier`
/// may get a maximum for it to follow. `None` where neither identity holds.
pub(super) fn follow(
    graph: &mut Graph,
    earlier: &mut Vec<Reduction>,
    mut own: Reduction,
    (columns, element): (&[Var], DType),
) -> Option<(Reduction, Id)> {
    let mut result = own.result;
    if needs_results(graph, own.guard) {
        return None;
    }
    if !needs_results(graph, own.term) {
        return Some((own, result));
    }
    let (guard, term) = unguarded(graph, own.term, own.factor.is_some());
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
    // `f16` holds a factor without its scale only if that stays below about 1, and near it somewhere.
    let (mut is_guard_implied, mut is_in_range) = (false, scale.is_empty());
    match moving[..] {
        [] => {}
        [Factor { id, divides: false }] if let Some(exponent) = as_exponential(graph, id) => {
            let mut parts = Vec::new();
            add_parts(graph, exponent, columns, &mut parts);
            let value = Vec::from_iter(parts.extract_if(.., |part| !is_of_row(graph, part.0)));
            let value = added(graph, &value).filter(|&value| !needs_results(graph, value))?;
            let least = graph.real(f64::NEG_INFINITY);
            let masked = graph.select(guard, value, least);
            let peak = maximum_of(graph, earlier, masked);
            // Where the maximum is subtracted as it is, the two cancel exactly.
            let cancelled = (parts.iter()).position(|&part| part == (earlier[peak].result, true));
            match cancelled {
                Some(at) => _ = parts.remove(at),
                None => parts.insert(0, (earlier[peak].result, false)),
            }
            let exponent = added(graph, &parts);
            scale.extend(exponent.map(|exponent| Factor::times(graph.unary(Unary::Exp, exponent))));
            let one = graph.real(1.0);
            rest = replaced(graph, &[rest], &FxHashMap::from_iter([(id, one)]))[0];
            (own.shift, is_guard_implied) = (Some(peak), rest == one);
            let is_total = |id: Id| {
                let own = earlier.iter().find(|each| each.result == id);
                own.is_none_or(|own| own.op == ReduceOp::Max || own.term == one)
            };
            let scales = graph.reachable(&Vec::from_iter(scale.iter().map(|each| each.id)));
            is_in_range = rest == one || cancelled.is_some() && scales.into_iter().all(is_total);
            if cancelled.is_some() && graph.as_bool(guard) == Some(true) {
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
    (is_in_range || own.factor.is_none() || element != DType::F16).then_some(())?;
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

/// The conditions without which `term` is zero, and what it is with them. The factor of a product is
/// rounded as it is multiplied, so with `is_factor` its own rounding goes too.
fn unguarded(graph: &mut Graph, term: Id, is_factor: bool) -> (Id, Id) {
    let (mut guard, mut term) = graph.as_guarded(term);
    if let (&Node::Round(_, exact), true) = (graph.node(term), is_factor) {
        term = exact;
    }
    for factor in factors(graph, term) {
        let (own, value) = graph.as_guarded(factor.id);
        if !factor.divides && needs_results(graph, value) {
            guard = graph.and(guard, own);
            term = replaced(graph, &[term], &FxHashMap::from_iter([(factor.id, value)]))[0];
        }
    }
    (guard, term)
}

/// `x`, if `id` is `exp(x)`. For a constant `b`, `b^y = exp(y · ln b)`.
pub(super) fn as_exponential(graph: &mut Graph, id: Id) -> Option<Id> {
    match *graph.node(id) {
        Node::Unary(Unary::Exp, exponent) => Some(exponent),
        Node::RealOp(RealOp::Pow, base, exponent) => {
            let logarithm = libm::log(graph.as_real(base)?);
            let logarithm = logarithm.is_normal().then(|| graph.real(logarithm))?;
            Some(graph.real_op(RealOp::Mul, exponent, logarithm))
        }
        _ => None,
    }
}

/// The place of the maximum of `term` among the `reductions`, which get one if they have none.
fn maximum_of(graph: &mut Graph, reductions: &mut Vec<Reduction>, term: Id) -> usize {
    let is_it =
        |each: &Reduction| (each.op, each.gives_place, each.term) == (ReduceOp::Max, false, term);
    reductions.iter().position(is_it).unwrap_or_else(|| {
        reductions.push(Reduction {
            op: ReduceOp::Max,
            gives_place: false,
            term,
            factor: None,
            across: None,
            shift: None,
            result: graph.external(Type::Real, Interval::FULL),
            guard: graph.bool(true),
        });
        reductions.len() - 1
    })
}

/// A term of a sum, and whether it is subtracted.
type Part = (Id, bool);

/// Those that need no result stay whole, and a common scale goes to each.
fn add_parts(graph: &mut Graph, id: Id, columns: &[Var], parts: &mut Vec<Part>) {
    let first = parts.len();
    let is_scale = |id: Id| !needs_results(graph, id) && !mentions_any(graph, id, columns);
    let (op, whole, scale) = match *graph.node(id) {
        _ if !needs_results(graph, id) || first >= MOST_PARTS => return parts.push((id, false)),
        Node::RealOp(op @ (RealOp::Add | RealOp::Sub), a, b) => {
            add_parts(graph, a, columns, parts);
            let second = parts.len();
            add_parts(graph, b, columns, parts);
            return (parts[second..].iter_mut()).for_each(|part| part.1 ^= op == RealOp::Sub);
        }
        Node::RealOp(op @ (RealOp::Mul | RealOp::Div), a, b) if is_scale(b) => (op, a, b),
        Node::RealOp(RealOp::Mul, a, b) if is_scale(a) => (RealOp::Mul, b, a),
        _ => return parts.push((id, false)),
    };
    add_parts(graph, whole, columns, parts);
    for part in &mut parts[first..] {
        part.0 = graph.real_op(op, part.0, scale);
    }
}

fn added(graph: &mut Graph, parts: &[Part]) -> Option<Id> {
    parts.iter().fold(None, |sum, &(part, is_negative)| {
        Some(match (sum, is_negative) {
            (None, false) => part,
            (None, true) => graph.unary(Unary::Neg, part),
            (Some(sum), false) => graph.real_op(RealOp::Add, sum, part),
            (Some(sum), true) => graph.real_op(RealOp::Sub, sum, part),
        })
    })
}
