//! A real expression as a product of factors, and taking some of them out.
//!
//! Products are never regrouped at will: `g · (a / b / b)` can be in range where `1 / b²` and
//! `g · a` are not. What stays keeps its grouping.

use super::magnitude;
use crate::ir::{Graph, Id, Node, RealOp, Type, Unary};

/// Factors are shared nodes, so without a limit a chain of squarings would give 2^n of them.
const MOST_FACTORS: usize = 16;
/// A constant within this factor of 1 moves a matrix product no further than its length does.
const MODERATE: f64 = 1024.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Factor {
    pub id: Id,
    pub divides: bool,
}

/// Tells which factors to take. It is asked about a product before it is asked about its parts.
pub(super) trait Wanted: Fn(&mut Graph, Factor) -> bool {}
impl<F: Fn(&mut Graph, Factor) -> bool> Wanted for F {}

/// The factors of a real; an integer is its own only factor.
pub(super) fn factors(graph: &mut Graph, value: Id) -> Vec<Factor> {
    let mut found = Vec::new();
    let mut pending = vec![(value, false)];
    while let Some((id, divides)) = pending.pop() {
        let has_room = found.len() + pending.len() < MOST_FACTORS;
        match *graph.node(id) {
            Node::RealOp(RealOp::Mul, a, b) if has_room => {
                pending.extend([(b, divides), (a, divides)]);
            }
            Node::RealOp(RealOp::Div, a, b) if has_room && !divides => {
                pending.extend([(b, true), (a, false)]);
            }
            Node::Unary(Unary::Neg, a) if has_room => {
                pending.extend([(a, divides), (graph.real(-1.0), false)]);
            }
            _ => found.push(Factor { id, divides }),
        }
    }
    found
}

/// `value` times each of the factors in turn.
pub(super) fn multiply(graph: &mut Graph, value: Id, factors: &[Factor]) -> Id {
    factors.iter().fold(value, |product, factor| {
        match (graph.ty(value), factor.divides) {
            (Type::Int, _) => graph.mul(product, factor.id),
            (_, true) => graph.real_op(RealOp::Div, product, factor.id),
            _ if graph.as_real(factor.id) == Some(-1.0) => graph.unary(Unary::Neg, product),
            _ => graph.real_op(RealOp::Mul, product, factor.id),
        }
    })
}

/// `value` without the wanted factors, and those factors, the innermost first.
pub(super) fn take_factors(graph: &mut Graph, value: Id, wanted: impl Wanted) -> (Id, Vec<Factor>) {
    let mut taken = Vec::new();
    let rest = without(graph, value, &wanted, &mut taken, &mut MOST_FACTORS.clone());
    let one = match graph.ty(value) {
        Type::Real => graph.real(1.0),
        _ => graph.int(1),
    };
    (rest.unwrap_or(one), taken)
}

/// What is left of `id`, if anything.
fn without(
    graph: &mut Graph,
    id: Id,
    wanted: &impl Wanted,
    taken: &mut Vec<Factor>,
    room: &mut usize,
) -> Option<Id> {
    let take = |graph: &mut Graph, factor: Factor, taken: &mut Vec<Factor>| {
        let is_wanted = wanted(graph, factor);
        taken.extend(is_wanted.then_some(factor));
        is_wanted
    };
    if take(graph, Factor::times(id), taken) {
        return None;
    }
    let Some(less) = room.checked_sub(1) else {
        return Some(id);
    };
    *room = less;
    match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) => {
            match [a, b].map(|side| without(graph, side, wanted, taken, room)) {
                [Some(a), Some(b)] => Some(graph.real_op(RealOp::Mul, a, b)),
                [a, b] => a.or(b),
            }
        }
        Node::RealOp(RealOp::Div, a, b) => {
            let before = taken.len();
            let rest = without(graph, a, wanted, taken, room);
            if take(graph, Factor::over(b), taken) {
                return rest;
            }
            // `a / b` may be in range where `1 / b` is not.
            let a = rest.unwrap_or_else(|| {
                taken.truncate(before);
                a
            });
            Some(graph.real_op(RealOp::Div, a, b))
        }
        Node::Unary(Unary::Neg, a) => {
            let (rest, sign) = (without(graph, a, wanted, taken, room), graph.real(-1.0));
            match take(graph, Factor::times(sign), taken) {
                true => rest,
                false => Some(rest.map_or(sign, |rest| graph.unary(Unary::Neg, rest))),
            }
        }
        _ => Some(id),
    }
}

/// As [`take_factors`] for the term of a sum, of which the wanted factors are independent. It takes
/// only those without which the term stays in range.
pub(super) fn take_out_of_sum(
    graph: &mut Graph,
    term: Id,
    wanted: impl Wanted,
) -> (Id, Vec<Factor>) {
    // Without its last factors, the term is a value that the formula computes anyway.
    let (mut inner, mut last) = (term, Vec::new());
    while let Some((rest, factor)) = last_factor(graph, inner, &wanted) {
        inner = rest;
        last.insert(0, factor);
    }
    let (rest, deeper) = take_factors(graph, inner, &wanted);
    let rest = match stays_in_range_without(graph, rest, &deeper) {
        true => {
            last.splice(0..0, deeper);
            rest
        }
        false => inner,
    };
    (with_headroom(graph, rest, &mut last), last)
}

/// The operand and the factor of the last step of `id`, if that factor is wanted.
fn last_factor(graph: &mut Graph, id: Id, wanted: &impl Wanted) -> Option<(Id, Factor)> {
    let steps = match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) => vec![(a, Factor::times(b)), (b, Factor::times(a))],
        Node::RealOp(RealOp::Div, a, b) => vec![(a, Factor::over(b))],
        Node::Unary(Unary::Neg, a) => vec![(a, Factor::times(graph.real(-1.0)))],
        _ => return None,
    };
    if wanted(graph, Factor::times(id)) {
        return None;
    }
    steps.into_iter().find(|&(_, factor)| wanted(graph, factor))
}

/// Whether the terms `rest` may be summed before the `taken` factors, which the formula applies
/// earlier. A matrix product may be, past any scale if its data are of 16 bits.
pub(super) fn stays_in_range_without(graph: &mut Graph, rest: Id, taken: &[Factor]) -> bool {
    let is_sign = |factor: &Factor| graph.as_real(factor.id) == Some(-1.0);
    if taken.iter().all(is_sign) || magnitude::is_far_from_the_ends(graph, rest) {
        return true;
    }
    let parts = factors(graph, rest);
    let mut is_narrow = true;
    for part in parts {
        let (_, id) = graph.as_guarded(part.id);
        match *graph.node(id) {
            Node::Load(tensor, _) if !part.divides => {
                is_narrow &= graph.tensor(tensor).dtype.size() <= 2;
            }
            _ => return false,
        }
    }
    let is_moderate = |factor: &Factor| match graph.as_real(factor.id) {
        Some(value) => (1.0 / MODERATE..=MODERATE).contains(&value.abs()),
        None => !graph.reads_data(factor.id),
    };
    is_narrow || taken.iter().all(is_moderate)
}

/// `Σ g / 9 = (Σ g / 8) / 1.125`, which cannot overflow on the way. Scaling a plain read by a power
/// of two is exact, and a multiply-add costs what an addition does.
fn with_headroom(graph: &mut Graph, term: Id, taken: &mut [Factor]) -> Id {
    let Some((first, value)) = (taken.iter_mut())
        .filter_map(|factor| graph.as_real(factor.id).map(|value| (factor, value)))
        .find(|(_, value)| value.abs() != 1.0)
    else {
        return term;
    };
    let sign = if first.divides { -1.0 } else { 1.0 };
    let exponent = (sign * value.abs().log2()).ceil();
    if !Factor::times(term).is_read(graph)
        || !(-64.0..0.0).contains(&exponent)
        || magnitude::is_far_from_the_ends(graph, term)
    {
        return term;
    }
    first.id = graph.real(value * (-sign * exponent).exp2());
    let scale = graph.real(exponent.exp2());
    graph.real_op(RealOp::Mul, term, scale)
}

impl Factor {
    pub fn times(id: Id) -> Factor {
        Factor { id, divides: false }
    }

    pub fn over(id: Id) -> Factor {
        Factor { id, divides: true }
    }

    /// Whether a zero stays zero when it meets this factor, as far as the declaration shows.
    pub fn is_weight(self, graph: &Graph) -> bool {
        match graph.as_real(self.id) {
            Some(value) => value.is_finite() && !(self.divides && value == 0.0),
            None => graph.is_known_at_launch(self.id) && !self.divides,
        }
    }

    /// Whether this is an element or an argument, multiplied as it is.
    pub fn is_read(self, graph: &Graph) -> bool {
        !self.divides && matches!(graph.node(self.id), Node::Load(..) | Node::RealArg(_))
    }
}
