//! Products one of whose factors is decoded from packed data, in registers.
//!
//! Of every eight terms, a matrix instruction gives two to each of the four lanes that hold a row.
//! The order of a sum is free, so the terms are dealt out in runs instead: each lane then decodes
//! neighbouring bits. `wgmma` needs the other factor repacked in that order. For `mma` it stays as
//! it is, and each lane reads its own runs of it.

use std::sync::Arc;

use super::address::Order;
use super::blocking::{Blocking, Limits};
use super::company::Company;
use super::demand;
use super::excerpt::Decoder;
use super::operand::{Factor, Operand, Route};
use super::phases::Product;
use super::tile::{Packing, Tile};
use crate::ir::{Graph, Id, Substitution, ceil_div};
use crate::schedule::Memory;
use crate::target::{Engine, Matrix, Target, WARP};
use crate::transform::is_packed;

/// The lanes that share a row, and the neighbouring terms that each holds in one register.
pub const LANES: i64 = 4;
const PAIR: i64 = 2;
/// The terms in a vector.
const CHUNK: i64 = 8;
/// The terms that a team takes in a step. Long steps read whole cache lines of packed data.
const DEPTHS: [i64; 3] = [256, 128, 64];
/// With few columns, so many warps may share out a step that is as many times the longest.
const SLICES: [i64; 2] = [2, 4];
const FEW_COLUMNS: i64 = 16;
/// From this many columns `wgmma` is the faster, and below half of it `mma`.
const MANY_COLUMNS: i64 = 64;
const RUNS: [i64; 5] = [PAIR, 8, 16, 32, 64];
const THREADS: std::ops::RangeInclusive<i64> = 4 * WARP..=16 * WARP;

/// The rows and columns of a block, then those of a team. Each team decodes its own rows.
const SHAPES: [(Engine, [i64; 4]); 18] = [
    (Engine::Mma, [64, 8, 16, 8]),
    (Engine::Mma, [16, 8, 16, 8]),
    (Engine::Mma, [32, 8, 16, 8]),
    (Engine::Mma, [32, 16, 32, 16]),
    (Engine::Mma, [64, 16, 32, 16]),
    (Engine::Mma, [128, 16, 32, 16]),
    (Engine::Mma, [64, 32, 16, 32]),
    (Engine::Mma, [128, 32, 32, 32]),
    (Engine::Mma, [128, 64, 32, 64]),
    (Engine::Mma, [128, 128, 32, 64]),
    (Engine::Mma, [128, 128, 16, 128]),
    (Engine::Wgmma, [64, 16, 64, 16]),
    (Engine::Wgmma, [128, 16, 64, 16]),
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
    pub engine: Engine,
    /// The terms of a step, and how many teams share them out.
    pub depth: i64,
    pub slices: i64,
    /// The neighbouring terms that a lane decodes.
    run: i64,
    /// For each element.
    pub instructions: f64,
}

impl Decoding {
    /// The neighbouring terms that a lane holds, in the order of the sum.
    fn together(self) -> i64 {
        if self.engine == Engine::Mma {
            self.run
        } else {
            PAIR
        }
    }

    /// Where the `term` of a step, as the instructions count them, stands in that order.
    pub fn position(self, graph: &mut Graph, term: Id) -> Id {
        let run = self.together();
        let digits = graph.unflatten(term, &[self.depth / (LANES * run), run / PAIR, LANES, PAIR]);
        let [round, pair, lane, half] = [0, 1, 2, 3].map(|at| digits[at]);
        graph.linear(
            &[(round, LANES * run), (lane, run), (pair, PAIR), (half, 1)],
            0,
        )
    }
}

/// The product in the order that is quickest to decode, for each engine and depth of a step.
pub fn ways(
    graph: &mut Graph,
    memory: &Memory,
    (company, product): &(Company, Product),
    matrix: Matrix,
    target: &Target,
) -> Vec<(Company, Product)> {
    let is_plain = matrix.element.size() == 2
        && company.twin.is_none()
        && product.scale.is_none()
        && (product.taps.is_none() || product.has_all_or_none(graph));
    let sides = (0..2).filter(|&side| is_plain && is_packed(graph, product.factors[side]));
    let Some(side) = sides.max_by_key(|&side| graph.points(&product.outer[side])) else {
        return Vec::new();
    };
    let (terms, columns) = (
        graph.points(&product.summed),
        graph.points(&product.outer[1 - side]),
    );
    let engines: &[Engine] = match target.matrix_by(Engine::Wgmma, matrix.element) {
        Some(_) if columns >= MANY_COLUMNS => &[Engine::Wgmma],
        Some(_) if columns > FEW_COLUMNS => &[Engine::Mma, Engine::Wgmma],
        _ => &[Engine::Mma],
    };
    let mut ways = Vec::new();
    let mut deepest_found = false;
    for (&engine, depth) in engines
        .iter()
        .flat_map(|engine| DEPTHS.map(|depth| (engine, depth)))
    {
        // Few columns leave the time to memory, which shorter steps read less well.
        if deepest_found && columns <= FEW_COLUMNS && depth < DEPTHS[0] {
            continue;
        }
        let shortest = if engine == Engine::Mma { CHUNK } else { PAIR };
        let decodings = RUNS.map(|run| Decoding {
            side,
            engine,
            depth,
            slices: 1,
            run,
            instructions: 0.0,
        });
        let suits = |each: &Decoding| {
            (shortest..=depth / LANES).contains(&each.run) && 3 * depth <= 4 * terms
        };
        let tried = (decodings.into_iter().filter(suits))
            .filter_map(|each| in_runs(graph, memory, product, each));
        let cost = |way: &Product| way.decoding.map_or(0.0, |each| each.instructions);
        let best = tried.min_by(|a, b| cost(a).total_cmp(&cost(b)));
        let can_slice = engine == Engine::Mma
            && depth == DEPTHS[0]
            && columns <= FEW_COLUMNS
            && product.exact_term.is_none();
        let whole = best
            .as_ref()
            .and_then(|best| best.decoding)
            .filter(|_| can_slice);
        deepest_found |= best.is_some();
        ways.extend(best);
        for slices in SLICES
            .into_iter()
            .filter(|slices| terms % (slices * depth) == 0)
        {
            let sliced = whole.map(|whole| Decoding {
                depth: slices * depth,
                slices,
                ..whole
            });
            ways.extend(sliced.and_then(|sliced| in_runs(graph, memory, product, sliced)));
        }
    }
    ways.into_iter().map(|way| (company.clone(), way)).collect()
}

fn in_runs(
    graph: &mut Graph,
    memory: &Memory,
    product: &Product,
    decoding: Decoding,
) -> Option<Product> {
    let Decoding {
        side,
        depth,
        slices,
        run,
        ..
    } = decoding;
    let declared = Order::of(graph, &product.summed);
    let extents = [
        ceil_div(declared.size(), depth),
        slices,
        depth / (slices * LANES * run),
        run / decoding.together(),
        LANES,
        decoding.together(),
    ];
    let [step, slice, round, part, lane, within] = extents.map(|extent| graph.new_var(extent));
    let position = graph.flatten_vars(&[step, slice, round, lane, part, within]);
    let exists = graph.below(position, declared.size());
    let mut reorder = Substitution::new(declared.at(graph, position));
    let mut reordered = |graph: &mut Graph, id| {
        let id = reorder.apply(graph, id);
        graph.guarded(exists, id)
    };
    let mut summed = vec![slice, round, part, lane, within];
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
        instructions: decoder.instructions(graph, &[round, part, within]),
        ..decoding
    });
    Some(way)
}

/// The schedules of the product at position `number`, each with its best split.
pub fn list(
    graph: &mut Graph,
    memory: &Memory,
    number: usize,
    factors: &[Factor; 2],
    Decoding {
        side,
        engine,
        depth,
        slices,
        run,
        ..
    }: Decoding,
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
    let mut columns = Vec::from_iter(columns.into_iter().filter(is_copied));
    if columns.iter().any(|each| each.route == Route::Direct) {
        columns.retain(|each| each.route == Route::Direct);
    }

    let mut schedules = Vec::new();
    let Some(matrix) = limits.target.matrix_by(engine, limits.matrix.element) else {
        return schedules;
    };
    let wanted = (graph.points(&product.outer[1 - side]) as u64).next_power_of_two() as i64;
    for (_, shape) in SHAPES.into_iter().filter(|each| each.0 == engine) {
        let whole = Tile::new(matrix, shape);
        let is_too_wide = shape[1] > wanted.max(CHUNK);
        if is_too_wide || !THREADS.contains(&(whole.threads() * slices)) {
            continue;
        }
        let Some(decoder) = Decoder::new(graph, memory, product, side, shape[0]).map(Arc::new)
        else {
            continue;
        };
        let (bytes, batches) = (decoder.bytes(graph), graph.points(&product.shared()));
        let packing = Packing {
            bytes,
            run,
            columns: if engine == Engine::Mma {
                shape[1].min(wanted)
            } else {
                shape[1]
            },
            slices,
        };
        let bare = Tile {
            depth,
            packing: Some(packing),
            ..whole
        };
        // A thread holds its share of the step's packed words.
        let words = bytes * shape[2] / shape[0] / (4 * engine.team() * slices);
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
