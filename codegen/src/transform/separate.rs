//! Nests a sum whose weights are a product of one factor per axis, and looks those factors up.
//!
//! `Σi Σj wy(y, i) · wx(x, j) · v` becomes `Σi WY[i, y] · Σj WX[j, x] · v`. Neighbouring rows then
//! share their inner sums, and no thread works out a weight.

use super::build::{is_known_exactly, load_at, mentions_any, rewrite_program, times};
use super::cost::instructions;
use super::product::{Factor, factors, multiply, take_factors};
use crate::ir::{Graph, Id, Program, ReduceOp, Source, Type, Var};

const LARGEST_TABLE: i64 = 1 << 16;
/// A weight of fewer instructions is cheaper than its lookup.
const COSTLY: f64 = 6.0;
/// Weights that peak here leave an inner sum about as large as its terms.
const NEAR_ONE: std::ops::RangeInclusive<f64> = 1.0 / 64.0..=16.0;

pub(super) fn separate(program: &mut Program) {
    rewrite_program(program, |graph, id| separated(graph, id).unwrap_or(id));
}

fn separated(graph: &mut Graph, id: Id) -> Option<Id> {
    let reduce = graph.as_reduce(id)?;
    if reduce.op != ReduceOp::Sum || graph.ty(id) != Type::Real {
        return None;
    }
    let taps = reduce.vars();
    let (mut rest, one) = (reduce.body, graph.real(1.0));
    let mut weights = Vec::new();
    for &tap in &taps {
        let own;
        (rest, own) = take_factors(graph, rest, |graph: &mut Graph, factor: Factor| {
            let mut others = taps.iter().filter(|&&other| other != tap);
            !factor.divides
                && graph.mentions(factor.id, tap)
                && others.all(|&other| !graph.mentions(factor.id, other))
                && is_known_exactly(graph, factor.id)
        });
        let weight = multiply(graph, one, &own);
        weights.push(looked_up(graph, weight, tap)?);
    }
    let parts = factors(graph, rest);
    let reads =
        |factor: &Factor| graph.reads_data(factor.id) && mentions_any(graph, factor.id, &taps);
    // A product of two reads is left whole, for it may be a matrix product.
    if parts.iter().filter(|factor| reads(factor)).count() != 1 {
        return None;
    }
    let mut sum = rest;
    for (&over, weight) in reduce.over.iter().zip(weights).rev() {
        let term = times(graph, weight, sum);
        sum = graph.reduce(ReduceOp::Sum, &[over], term);
    }
    Some(sum)
}

/// The weight as a read from a table, if it is costly and depends on the tap and one other variable.
fn looked_up(graph: &mut Graph, weight: Id, tap: Var) -> Option<Id> {
    let &[a, b] = graph.free_vars(weight) else {
        return None;
    };
    let vars = if a == tap { [a, b] } else { [b, a] };
    let is_costly = instructions(graph, &graph.reachable(&[weight])) >= COSTLY;
    if !is_costly || graph.points(&vars) > LARGEST_TABLE {
        return None;
    }
    let entries = graph.tabulate(&vars, weight)?;
    let largest = (entries.iter()).fold(0.0, |largest, entry| entry.real().abs().max(largest));
    if !NEAR_ONE.contains(&largest) {
        return None;
    }
    let entries = Source::Table(entries.into());
    let shape = vars.map(|var| graph.extent(var)).to_vec();
    let table = graph.new_tensor("weights", graph.precision(), shape, entries);
    Some(load_at(graph, table, &vars))
}
