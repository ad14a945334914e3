//! Reading a term as the two sides of a matrix product and a scale.

use rustc_hash::FxHashSet;

use crate::ir::{Graph, Id, IntOp, Node, RealOp, ReduceOp, Type, Unary, Var};
use crate::transform::build::{mentioned, mentions_any};
use crate::transform::cost::CONTRACTION_SIZE;
use crate::transform::groups::Key;
use crate::transform::is_packed;
use crate::transform::product::{Factor, factors, multiply};

/// A smaller product takes no longer than its launch, on any engine.
const FEWEST_MULTIPLY_ADDS: i64 = 1 << 16;
/// With few rows, a product needs this many columns to fill a tile.
const PACKED_COLUMNS: i64 = 64;
/// Factors that vary in the same way stay together, and all partings of such groups are tried.
const MOST_GROUPS: usize = 6;

pub struct Sides {
    pub outer: Vec<Var>,
    pub summed: Vec<Var>,
    pub guard: Id,
    pub values: [Id; 2],
    /// How many of the product's elements use each value of a side.
    pub uses: [i64; 2],
    /// Constant along the sum.
    pub scale: Vec<Factor>,
}

impl Sides {
    pub fn of_sum(graph: &mut Graph, id: Id) -> Option<Sides> {
        let reduce = graph.as_reduce(id)?;
        let is_dense = (reduce.over.iter()).all(|&(_, count)| graph.is_known_at_launch(count));
        if reduce.op != ReduceOp::Sum || !is_dense {
            return None;
        }
        let outer = graph.free_vars(id).to_vec();
        Sides::of(graph, reduce.body, outer, reduce.vars())
    }

    /// `None` unless the sum of `term` is a matrix product, and large enough for tensor cores.
    pub fn of(graph: &mut Graph, term: Id, outer: Vec<Var>, summed: Vec<Var>) -> Option<Sides> {
        let terms = graph.points(&summed);
        if graph.ty(term) != Type::Real
            || terms < CONTRACTION_SIZE
            || terms.saturating_mul(graph.points(&outer)) < FEWEST_MULTIPLY_ADDS
        {
            return None;
        }
        let Some(key) = Key::of(graph, term, &summed) else {
            return Sides::parted(graph, term, outer, summed);
        };
        // Rows that choose one matrix will be grouped, and then share it.
        let chosen = graph.external(Type::Int, graph.range(key.id));
        let term = key.replaced(graph, term, chosen);
        let mut sides = Sides::parted(graph, term, outer, summed)?;
        let (id, chosen) = (key.id, Key { id: chosen, ..key });
        let scales = sides.scale.iter_mut().map(|factor| &mut factor.id);
        for part in scales.chain(&mut sides.values).chain([&mut sides.guard]) {
            *part = chosen.replaced(graph, *part, id);
        }
        Some(sides)
    }

    fn parted(graph: &mut Graph, term: Id, outer: Vec<Var>, summed: Vec<Var>) -> Option<Sides> {
        let (guard, term) = graph.as_guarded(term);
        let (leaves, uses) = broadest_parting(graph, term, &outer, &summed)
            .or_else(|| packed_parting(graph, term, &outer, &summed))?;
        let reach = leaves.each_ref().map(|ids| mentioned(graph, &outer, ids));

        // Whatever the formula computes for one side alone stays whole.
        let (mut parts, mut common, mut scale) = ([vec![], vec![]], vec![], vec![]);
        let mut pending = vec![Factor::times(term)];
        while let Some(factor) = pending.pop() {
            let (own, within) = (
                mentioned(graph, &outer, &[factor.id]),
                factors(graph, factor.id),
            );
            let suits = |&side: &usize| {
                own.iter().all(|var| reach[side].contains(var))
                    && !(within.iter()).any(|leaf| leaves[1 - side].contains(&leaf.id))
            };
            if !mentions_any(graph, factor.id, &summed) {
                scale.push(factor);
            } else if own.is_empty() && !within.iter().any(|leaf| leaves[1].contains(&leaf.id)) {
                common.push(factor);
            } else if let Some(side) = (0..2).find(suits) {
                parts[side].push(factor);
            } else {
                pending.extend(halves(graph, factor)?.into_iter().rev());
            }
        }
        // What varies along the sum alone joins a side that is computed anyway, or the smaller.
        let is_read = |parts: &[Factor]| matches!(parts, [only] if only.is_read(graph));
        let taker = (0..2).max_by_key(|&side| (!is_read(&parts[side]), uses[side]))?;
        parts[taker].extend(common);
        let one = graph.real(1.0);
        let values = parts.map(|mut parts| {
            parts.sort_by_key(|part| part.divides);
            multiply(graph, one, &parts)
        });
        Some(Sides {
            outer,
            summed,
            guard,
            values,
            uses,
            scale,
        })
    }
}

/// The operands of a product, a quotient or a negation.
fn halves(graph: &mut Graph, factor: Factor) -> Option<[Factor; 2]> {
    Some(match *graph.node(factor.id) {
        Node::RealOp(RealOp::Mul, a, b) => [a, b].map(|id| Factor { id, ..factor }),
        Node::RealOp(RealOp::Div, a, b) if !factor.divides => [Factor::times(a), Factor::over(b)],
        Node::Unary(Unary::Neg, id) => [Factor { id, ..factor }, Factor::times(graph.real(-1.0))],
        _ => return None,
    })
}

/// The factors that vary both along the sum and outside it, parted so that each side is used most.
fn broadest_parting(
    graph: &mut Graph,
    term: Id,
    outer: &[Var],
    summed: &[Var],
) -> Option<([Vec<Id>; 2], [i64; 2])> {
    let mut groups: Vec<(Vec<Var>, Vec<Id>)> = Vec::new();
    for Factor { id, .. } in factors(graph, term) {
        let vars = mentioned(graph, outer, &[id]);
        if !vars.is_empty() && mentions_any(graph, id, summed) {
            match groups.iter_mut().find(|group| group.0 == vars) {
                Some(group) => group.1.push(id),
                None => groups.push((vars, vec![id])),
            }
        }
    }
    if groups.len() > MOST_GROUPS {
        return None;
    }
    let parting = |mask: usize| {
        let leaves = [0, 1].map(|side| {
            let chosen = (0..groups.len()).filter(|at| mask >> at & 1 == side);
            Vec::from_iter(chosen.flat_map(|at| groups[at].1.iter().copied()))
        });
        let mut uses = [1_i64; 2];
        for &var in outer {
            let follows = leaves.each_ref().map(|ids| Follows::of(graph, ids, var));
            for side in 0..2 {
                uses[side] = uses[side].saturating_mul(match (follows[side], follows[1 - side]) {
                    (_, Follows::Nothing) => 1,
                    (Follows::Nothing, _) => graph.extent(var),
                    (Follows::Remainder(period), _) => (graph.extent(var) / period).max(1),
                    (Follows::Quotient(group), Follows::Value) => group,
                    _ => 1,
                });
            }
        }
        (leaves, uses)
    };
    let partings = (1..(1 << groups.len()) / 2).map(parting);
    let broad = partings.filter(|&(_, [a, b])| a.min(b) >= CONTRACTION_SIZE);
    broad.max_by_key(|&(_, [a, b])| (a.min(b), a.max(b)))
}

/// Packed data against a few rows, or one. Tensor cores take those too, as they spare the
/// instructions that decoding needs.
fn packed_parting(
    graph: &mut Graph,
    term: Id,
    outer: &[Var],
    summed: &[Var],
) -> Option<([Vec<Id>; 2], [i64; 2])> {
    let mut varying = Vec::from_iter(factors(graph, term).iter().map(|factor| factor.id));
    varying.retain(|&id| mentions_any(graph, id, summed));
    let size = |&&id: &&Id| graph.points(&mentioned(graph, outer, &[id]));
    let packed = *(varying.iter().filter(|&&id| is_packed(graph, id))).max_by_key(size)?;
    let of_packed = mentioned(graph, outer, &[packed]);
    let (own, rows): (Vec<Id>, Vec<Id>) = varying.iter().partition(|&&id| {
        let mut columns = of_packed.clone();
        columns.retain(|&var| !graph.mentions(id, var));
        graph.points(&columns) < PACKED_COLUMNS
    });
    let uses =
        [&own, &rows].map(|ids| graph.points(outer) / graph.points(&mentioned(graph, outer, ids)));
    (!rows.is_empty() && uses[1] >= PACKED_COLUMNS).then_some(([own, rows], uses))
}

/// How much of a variable some expressions depend on. The filters of a strided convolution's
/// gradient follow a pixel's remainder, and the pixels of a grouped one follow a channel's quotient.
#[derive(Clone, Copy, PartialEq)]
enum Follows {
    Nothing,
    Remainder(i64),
    Quotient(i64),
    Value,
}

impl Follows {
    fn of(graph: &Graph, ids: &[Id], var: Var) -> Follows {
        let (mut found, mut seen) = (Follows::Nothing, FxHashSet::default());
        let mut pending = ids.to_vec();
        while let Some(id) = pending.pop() {
            if !graph.mentions(id, var) || !seen.insert(id) {
                continue;
            }
            let by = |op| (graph.as_by_constant(op, id)).filter(|_| graph.is_known_at_launch(id));
            let own = match (by(IntOp::Mod), by(IntOp::Div)) {
                (Some((_, period)), _) => Follows::Remainder(period),
                (_, Some((_, group))) => Follows::Quotient(group),
                _ if matches!(graph.node(id), Node::Var(_)) => return Follows::Value,
                _ => {
                    graph.node(id).for_each_operand(|id| pending.push(id));
                    continue;
                }
            };
            if found != Follows::Nothing && found != own {
                return Follows::Value;
            }
            found = own;
        }
        found
    }
}
