//! Products one of whose factors is decoded from packed data, in registers.
//!
//! Of every eight terms, a matrix instruction gives two to each of the four lanes that hold a row.
//! The order of a sum is free, so the terms are dealt out in runs instead: each lane then decodes
//! neighbouring bits, and the other factor is brought into the same order.

use std::sync::Arc;

use super::address::Order;
use super::blocking::{Blocking, Limits};
use super::company::Company;
use super::demand;
use super::excerpt::Decoder;
use super::operand::{Factor, Operand, Route};
use super::phases::Product;
use super::tile::Tile;
use crate::ir::{Graph, Substitution, ceil_div};
use crate::schedule::Memory;
use crate::target::{Engine, Matrix};
use crate::transform::is_packed;

/// The lanes that share a row, and the neighbouring terms that each holds in one register.
const LANES: i64 = 4;
const PAIR: i64 = 2;
/// The terms of a step. Long steps read whole cache lines of packed data.
const DEPTHS: [i64; 3] = [256, 128, 64];
/// The runs that are tried. The first leaves the terms in their order.
const RUNS: [i64; 5] = [PAIR, 8, 16, 32, 64];

/// The rows and columns of a block, then those of a team. Each team decodes its own rows.
const SHAPES: [(Engine, [i64; 4]); 14] = [
    (Engine::Mma, [64, 8, 16, 8]),
    (Engine::Mma, [128, 8, 16, 8]),
    (Engine::Mma, [64, 16, 16, 16]),
    (Engine::Mma, [128, 16, 32, 16]),
    (Engine::Mma, [64, 32, 16, 32]),
    (Engine::Mma, [128, 32, 32, 32]),
    (Engine::Mma, [128, 64, 32, 64]),
    (Engine::Mma, [128, 128, 32, 64]),
    (Engine::Mma, [128, 128, 16, 128]),
    (Engine::Wgmma, [64, 64, 64, 64]),
    (Engine::Wgmma, [128, 32, 64, 32]),
    (Engine::Wgmma, [128, 64, 64, 64]),
    (Engine::Wgmma, [128, 128, 64, 128]),
    (Engine::Wgmma, [128, 256, 64, 256]),
];

#[derive(Clone, Copy, Debug)]
pub struct Decoding {
    /// Which of the product's factors.
    pub side: usize,
    /// The terms of a step.
    pub depth: i64,
    /// For each element.
    pub instructions: f64,
}

/// The product in the order that is quickest to decode, for each depth of a step.
pub fn ways(
    graph: &mut Graph,
    memory: &Memory,
    (company, product): &(Company, Product),
    matrix: Matrix,
) -> Vec<(Company, Product)> {
    let is_plain = matrix.element.size() == 2
        && company.twin.is_none()
        && product.scale.is_none()
        && (product.taps.is_none() || product.has_all_or_none(graph));
    let sides = (0..2).filter(|&side| is_plain && is_packed(graph, product.factors[side]));
    let Some(side) = sides.max_by_key(|&side| graph.points(&product.outer[side])) else {
        return Vec::new();
    };
    let terms = graph.points(&product.summed);
    let best = |depth: i64| {
        let runs = RUNS.into_iter().filter(|run| run * LANES <= depth);
        let ways = runs.filter_map(|run| in_runs(graph, memory, product, side, [depth, run]));
        let cost = |way: &Product| way.decoding.map_or(0.0, |each| each.instructions);
        Some((
            company.clone(),
            ways.min_by(|a, b| cost(a).total_cmp(&cost(b)))?,
        ))
    };
    let depths = DEPTHS.into_iter().filter(|depth| 3 * depth <= 4 * terms);
    depths.filter_map(best).collect()
}

fn in_runs(
    graph: &mut Graph,
    memory: &Memory,
    product: &Product,
    side: usize,
    [depth, run]: [i64; 2],
) -> Option<Product> {
    let declared = Order::of(graph, &product.summed);
    let extents = [
        ceil_div(declared.size(), depth),
        depth / (LANES * run),
        run / PAIR,
        LANES,
        PAIR,
    ];
    let [step, round, pair, lane, half] = extents.map(|extent| graph.new_var(extent));
    let position = graph.flatten_vars(&[step, round, lane, pair, half]);
    let exists = graph.below(position, declared.size());
    let mut reorder = Substitution::new(declared.at(graph, position));
    let mut reordered = |graph: &mut Graph, id| {
        let id = reorder.apply(graph, id);
        graph.guarded(exists, id)
    };
    let mut summed = vec![round, pair, lane, half];
    summed.retain(|&var| graph.extent(var) > 1);
    summed.insert(0, step);
    let mut way = Product {
        summed,
        factors: product.factors.map(|id| reordered(graph, id)),
        exact_term: product.exact_term.map(|id| reordered(graph, id)),
        taps: product.taps.map(|(count, share)| {
            let (has_terms, steps) = (graph.as_guarded(count).0, graph.int(extents[0]));
            (graph.guarded(has_terms, steps), share)
        }),
        ..product.clone()
    };
    let decoder = Decoder::new(graph, memory, &way, side, SHAPES[0].1[0])?;
    way.decoding = Some(Decoding {
        side,
        depth,
        instructions: decoder.instructions(graph, &[round, pair, half]),
    });
    Some(way)
}

/// The schedules of the product at position `number`, each with its best split.
pub fn list(
    graph: &mut Graph,
    memory: &Memory,
    number: usize,
    factors: &[Factor; 2],
    Decoding { side, depth, .. }: Decoding,
    limits: &Limits,
) -> Vec<Blocking> {
    let (product, sides) = (factors[0].product, [side, 1 - side]);
    let summed = Order::of(graph, &product.summed);
    let [rows, columns] = sides.map(|side| factors[side].operands(graph, &summed, limits.copies));
    let rows = Operand {
        route: Route::Decoded,
        along_depth: true,
        scratch_bytes: 0,
        ..rows[rows.len() - 1].clone()
    };
    let is_copied = |each: &Operand| each.along_depth && each.route != Route::Computed;
    let columns = Vec::from_iter(columns.into_iter().filter(is_copied));

    let mut schedules = Vec::new();
    for (engine, shape) in SHAPES {
        let Some(matrix) = limits.target.matrix_by(engine, limits.matrix.element) else {
            continue;
        };
        let Some(decoder) = Decoder::new(graph, memory, product, side, shape[0]).map(Arc::new)
        else {
            continue;
        };
        let (bytes, batches) = (decoder.bytes(graph), graph.points(&product.shared()));
        let bare = Tile {
            depth,
            packed_bytes: Some(bytes),
            ..Tile::new(matrix, shape)
        };
        // A thread holds its share of the step's packed words.
        let words = bytes * shape[2] / shape[0] / (4 * engine.team());
        for (tile, columns) in (bare.with_stages(words, limits.target).into_iter())
            .flat_map(|tile| columns.iter().map(move |operand| (tile, operand)))
        {
            let operands = [rows.clone(), columns.clone()];
            let feeding = [0, 1].map(|side| {
                let work = demand::Work {
                    tile,
                    side,
                    batches,
                    other: operands[1 - side].outer.size(),
                };
                let factor = &factors[sides[side]];
                demand::feeding(
                    graph,
                    factor,
                    &operands[side],
                    &summed,
                    &work,
                    limits.target,
                )
            });
            let mut schedule = Blocking::new(number, tile, sides, operands, &summed, batches);
            schedule.decoder = Some(decoder.clone());
            schedules.extend(schedule.best_split(
                graph,
                product,
                feeding,
                demand::Results::default(),
                limits,
            ));
        }
    }
    schedules
}
