//! Leaves fewer instructions for each element of a tolerant chain. Its products already differ in
//! their last bits with the order of their terms, so a rounding more or less is not seen.

use rustc_hash::FxHashMap;

use super::Chain;
use super::parts::{Varies, varies};
use super::shift::as_exponential;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, Node, RealOp, ReduceOp, Type, Unary};
use crate::transform::build::replaced;
use crate::transform::product::{Factor, factors, multiply, take_factors};

/// A scale that `f16` can do without, as it does in kernels that scale by `1 / √256` last.
const MODERATE: std::ops::RangeInclusive<f64> = 1.0 / 16.0..=1.0;

/// Whether the data are of 16 bits, and no comparison, rounding or place hangs on a quotient or an
/// exponential of the products.
pub fn is_tolerant(graph: &Graph, chain: &Chain) -> bool {
    use Unary::{Ceil, Exp, Floor, Round, RoundTiesEven, Tanh};
    let mut decisive = graph.reachable(&Vec::from_iter(
        chain.reductions.iter().map(|each| each.term),
    ));
    decisive.retain(|&id| match *graph.node(id) {
        Node::Compare(_, a, b) => a != b,
        Node::ToInt(_) | Node::ToBits(_) | Node::Unary(Ceil | Floor | Round | RoundTiesEven, _) => {
            true
        }
        _ => false,
    });
    let places = chain.reductions.iter().filter(|each| each.gives_place);
    decisive.extend(places.map(|each| each.term));
    let is_rough = |id: Id| {
        matches!(
            graph.node(id),
            Node::RealOp(RealOp::Div | RealOp::Pow, ..) | Node::Unary(Exp | Tanh, _)
        ) && varies(graph, chain, id) == Varies::Element
    };
    chain.element.size() == 2 && !graph.reachable(&decisive).into_iter().any(is_rough)
}

pub fn tidy(graph: &mut Graph, chain: &mut Chain) {
    for place in 0..chain.reductions.len() {
        let reduction = chain.reductions[place].clone();
        let mut term = reduction.term;
        // Tensor cores round a factor as they multiply it.
        if let (&Node::Round(_, exact), Some(_)) = (graph.node(term), reduction.factor) {
            term = exact;
        }
        term = graph.rewrite(&[term], |graph, id| {
            let tidier = match *graph.node(id) {
                Node::RealOp(RealOp::Div, a, b) => by_reciprocal(graph, chain, a, b),
                Node::RealOp(RealOp::Add, a, b) => with_common_factors(graph, chain, [a, b]),
                _ if graph.ty(id) == Type::Bool => without_test_for_nan(graph, id),
                _ => as_exponential(graph, id).map(|x| graph.unary(Unary::Exp, x)),
            };
            tidier.unwrap_or(id)
        })[0];
        if reduction.op == ReduceOp::Sum && reduction.factor.is_some() {
            let (rest, scale) = take_factors(graph, term, |graph: &mut Graph, factor: Factor| {
                graph.free_vars(factor.id).is_empty() && graph.tensors_read(&[factor.id]).is_empty()
            });
            let one = graph.real(1.0);
            let size = multiply(graph, one, &scale);
            let is_moderate = graph
                .as_real(size)
                .is_some_and(|size| MODERATE.contains(&size.abs()));
            if is_moderate || chain.element == DType::BF16 {
                let scaled = multiply(graph, reduction.result, &scale);
                let by = FxHashMap::from_iter([(reduction.result, scaled)]);
                for member in &mut chain.members {
                    member.value = replaced(graph, &[member.value], &by)[0];
                }
                term = rest;
            }
        }
        chain.reductions[place].term = term;
    }
}

/// A gradient takes a term as zero if `z == 0` and the term is NaN. If `z` is its factor, it is zero
/// wherever it is not NaN, so the first test will do.
fn without_test_for_nan(graph: &mut Graph, id: Id) -> Option<Id> {
    let [a, b] = graph.conjuncts(id)[..] else {
        return None;
    };
    [(a, b), (b, a)].into_iter().find_map(|(is_zero, is_nan)| {
        let is_number = graph.not(is_nan);
        let (
            &Node::Compare(Comparison::Equal, x, y),
            &Node::Compare(Comparison::Equal, term, same),
        ) = (graph.node(is_zero), graph.node(is_number))
        else {
            return None;
        };
        let cotangent = [(x, y), (y, x)]
            .into_iter()
            .find(|pair| graph.is_zero(pair.1))?
            .0;
        let mut factors = factors(graph, term).into_iter();
        (term == same && factors.any(|factor| factor.id == cotangent && !factor.divides))
            .then_some(is_zero)
    })
}

/// `a / b = a · (1 / b)`, where many elements share `b`.
fn by_reciprocal(graph: &mut Graph, chain: &Chain, a: Id, b: Id) -> Option<Id> {
    let [of_a, of_b] = [a, b].map(|id| varies(graph, chain, id) == Varies::Element);
    let one = (of_a && !of_b).then(|| graph.real(1.0))?;
    let reciprocal = graph.real_op(RealOp::Div, one, b);
    Some(graph.real_op(RealOp::Mul, a, reciprocal))
}

/// `c · a + c · b = c · (a + b)`, where `c` differs for each element.
fn with_common_factors(graph: &mut Graph, chain: &Chain, terms: [Id; 2]) -> Option<Id> {
    let [left, right] = terms.map(|term| factors(graph, term));
    let is_common = |id: Id| {
        [&left, &right].iter().all(|factors| {
            let own = Vec::from_iter(factors.iter().filter(|factor| factor.id == id));
            matches!(own[..], [only] if !only.divides)
        })
    };
    let [(a, common), (b, others)] = terms.map(|term| {
        take_factors(graph, term, |_: &mut Graph, factor: Factor| {
            is_common(factor.id)
        })
    });
    let is_of_element = |graph: &Graph, id: Id| varies(graph, chain, id) == Varies::Element;
    let saves = common.iter().any(|factor| is_of_element(graph, factor.id));
    (saves && common.len() == others.len()).then_some(())?;
    let product = [(a, b), (b, a)]
        .into_iter()
        .find_map(|(own, other)| match *graph.node(own) {
            Node::RealOp(RealOp::Mul, x, y) if is_of_element(graph, own) => Some([x, y, other]),
            _ => None,
        });
    let sum = match product {
        Some([x, y, other]) => graph.mul_add(x, y, other),
        None => graph.real_op(RealOp::Add, a, b),
    };
    Some(multiply(graph, sum, &common))
}
