//! Factors that are decoded from packed data, and the one form that their products are given.

use rustc_hash::FxHashMap;

use super::build::{mentions_any, replaced, rewrite_program, times};
use super::contraction::fits;
use super::cost::{CONTRACTION_SIZE, instructions};
use super::groups::Key;
use super::product::{Factor, factors, multiply, take_factors};
use crate::DType;
use crate::ir::{Graph, Id, IntOp, Node, Program, RealOp, Reduce, ReduceOp, Source, Type, Value};

/// The most values of a code whose meanings are looked up.
const MOST_CODES: i64 = 256;
/// A meaning of fewer instructions is cheaper than its lookup.
const COSTLY: f64 = 12.0;
/// Up to here, integers are exact as reals.
const EXACT: i64 = 1 << 24;

/// Whether a real comes from a tensor of integers or of 8-bit floats that is read along all of its
/// variables, with scales and tables that are small beside that.
pub fn is_packed(graph: &Graph, value: Id) -> bool {
    let (mut packed, mut wide) = (0, 0);
    for id in graph.reachable(&[value]) {
        match *graph.node(id) {
            Node::Fold(..) => return false,
            Node::Load(tensor, _) => {
                let tensor = graph.tensor(tensor);
                if tensor.dtype.is_float() && tensor.dtype.size() > 1 {
                    wide = tensor.bytes().max(wide);
                } else if tensor.dtype != DType::I64
                    && graph.free_vars(id) == graph.free_vars(value)
                {
                    packed = tensor.bytes().max(packed);
                }
            }
            _ => {}
        }
    }
    graph.ty(value) == Type::Real && packed > 0 && wide <= packed / 2
}

pub(super) fn normalise(program: &mut Program) {
    rewrite_program(program, |graph, id| {
        let Some(reduce) = as_dense_sum(graph, id).filter(|_| graph.ty(id) == Type::Real) else {
            return id;
        };
        let reduce = with_blocks_joined(graph, id, &reduce).unwrap_or(reduce);
        let body = graph.rewrite(&[reduce.body], |graph, id| match *graph.node(id) {
            Node::ToReal(product) => as_real_product(graph, product).unwrap_or(id),
            _ => id,
        })[0];
        if packed_factors(graph, body).is_empty() {
            return id;
        }
        let body = with_tables(graph, body);
        let sum = Reduce { body, ..reduce };
        in_integers(graph, &sum).unwrap_or_else(|| graph.reduce(ReduceOp::Sum, &sum.over, body))
    });
}

fn as_dense_sum(graph: &Graph, id: Id) -> Option<Reduce> {
    let is_dense = |sum: &Reduce| sum.over.iter().all(|over| graph.is_known_at_launch(over.1));
    (graph.as_reduce(id)).filter(|sum| sum.op == ReduceOp::Sum && is_dense(sum))
}

/// Those that multiply another factor of the term.
pub(super) fn packed_factors(graph: &mut Graph, term: Id) -> Vec<Id> {
    let term = graph.as_guarded(term).1;
    let all = factors(graph, term);
    let ids = all.iter().map(|factor| factor.id);
    ids.filter(|&id| all.len() > 1 && is_packed(graph, id))
        .collect()
}

/// A product of integers from data, as that of their reals, if both are exact.
fn as_real_product(graph: &mut Graph, product: Id) -> Option<Id> {
    let Node::IntOp(IntOp::Mul, a, b) = *graph.node(product) else {
        return None;
    };
    let range = graph.range(product);
    let is_exact = -EXACT <= range.low && range.high <= EXACT;
    (is_exact && graph.free_vars(a) != graph.free_vars(b)).then_some(())?;
    let [a, b] = [a, b].map(|id| graph.to_real(id));
    Some(times(graph, a, b))
}

/// `Σ over blocks of s · Σ t = Σ t · s`, where `t` has a packed factor and no other result shares
/// a block's sum.
fn with_blocks_joined(graph: &mut Graph, id: Id, outer: &Reduce) -> Option<Reduce> {
    let sum_in = |graph: &Graph, factor: Id| match *graph.node(factor) {
        Node::ToReal(sum) => as_dense_sum(graph, sum),
        _ => as_dense_sum(graph, factor),
    };
    let (sum, scales) = take_factors(graph, outer.body, |graph: &mut Graph, factor: Factor| {
        (graph.reachable(&[factor.id]).iter()).all(|&id| graph.as_fold(id).is_none())
    });
    let inner = sum_in(graph, sum)?;
    let term = match graph.ty(inner.body) {
        Type::Real => inner.body,
        _ => as_real_product(graph, inner.body)?,
    };
    let is_chosen = Key::of(graph, term, &inner.vars())
        .is_some_and(|key| outer.vars().iter().any(|var| key.rows.contains(var)));
    let is_joined = graph.free_vars(sum) == graph.free_vars(outer.body)
        && graph.points(graph.free_vars(id)) >= CONTRACTION_SIZE
        && (inner.over.iter()).all(|over| graph.as_int(over.1).is_some())
        && !packed_factors(graph, term).is_empty()
        && !is_chosen;
    is_joined.then(|| Reduce {
        op: ReduceOp::Sum,
        over: [&outer.over[..], &inner.over[..]].concat().into(),
        body: multiply(graph, term, &scales),
    })
}

/// `Σ s · real(a) · real(b) = s · real(Σ a · b)`, for 8-bit integers and a sum that has terms.
fn in_integers(graph: &mut Graph, sum: &Reduce) -> Option<Id> {
    let (term, scales) = take_factors(graph, sum.body, |graph: &mut Graph, factor: Factor| {
        !mentions_any(graph, factor.id, &sum.vars())
    });
    let Node::RealOp(RealOp::Mul, a, b) = *graph.node(term) else {
        return None;
    };
    let (&Node::ToReal(a), &Node::ToReal(b)) = (graph.node(a), graph.node(b)) else {
        return None;
    };
    let holds = |dtype| fits(graph, a, dtype) && fits(graph, b, dtype);
    let has_terms = sum.over.iter().all(|over| graph.range(over.1).low > 0);
    (has_terms && (holds(DType::I8) || holds(DType::U8))).then(|| {
        let term = graph.mul(a, b);
        let total = graph.reduce(ReduceOp::Sum, &sum.over, term);
        let total = graph.to_real(total);
        multiply(graph, total, &scales)
    })
}

/// `term`, with each costly function of one small code as a read from a table.
fn with_tables(graph: &mut Graph, term: Id) -> Id {
    // For each node, the one value of which it is a function, and the nodes that end such a function.
    let (mut origins, mut ends) = (FxHashMap::<Id, Id>::default(), Vec::new());
    for id in graph.reachable(&[term]) {
        let mut operands = graph.node(id).operands();
        operands.retain(|&operand| graph.as_constant(operand).is_none());
        let is_pure = !matches!(graph.node(id), Node::Load(..) | Node::Fold(..));
        let first = operands.first().map(|operand| origins[operand]);
        match first.filter(|&first| is_pure && operands.iter().all(|each| origins[each] == first)) {
            Some(origin) => origins.insert(id, origin),
            None => {
                ends.extend(operands);
                origins.insert(id, id)
            }
        };
    }
    ends.sort_unstable();
    ends.dedup();
    let look_up = |end: Id| Some((end, looked_up(graph, end, origins[&end])?));
    let tables = ends.into_iter().filter_map(look_up).collect();
    replaced(graph, &[term], &tables)[0]
}

fn looked_up(graph: &mut Graph, meaning: Id, code: Id) -> Option<Id> {
    let range = graph.range(code);
    let cost = |id: Id| instructions(graph, &graph.reachable(&[id]));
    let is_code = graph.ty(code) == Type::Int && range.high.abs_diff(range.low) < MOST_CODES as u64;
    let is_costly = graph.ty(meaning) == Type::Real && cost(meaning) - cost(code) >= COSTLY;
    if !is_code || !is_costly || graph.is_known_at_launch(code) {
        return None;
    }
    let entry = |value: i64| {
        let by = FxHashMap::from_iter([(code, graph.int(value))]);
        let entry = replaced(graph, &[meaning], &by)[0];
        graph.as_real(entry).map(f64::to_bits)
    };
    let mut entries: Vec<u64> = (range.low..=range.high).map(entry).collect::<Option<_>>()?;
    // The meaning may depend on the low bits alone.
    let repeats = |&period: &usize| entries.iter().zip(&entries[period..]).all(|(a, b)| a == b);
    let periods = (1..)
        .map(|bits| 1 << bits)
        .take_while(|&n| n < entries.len());
    let period = periods.into_iter().find(repeats).unwrap_or(entries.len());
    entries.truncate(period);
    let values = entries
        .iter()
        .map(|&bits| Value::Real(f64::from_bits(bits)));
    let (shape, source) = (vec![period as i64], Source::Table(values.collect()));
    let table = graph.new_tensor("meanings of a code", graph.precision(), shape, source);
    let place = graph.offset(code, -range.low);
    let place = graph.mod_by(place, period as i64);
    Some(graph.load(table, &[place]))
}
