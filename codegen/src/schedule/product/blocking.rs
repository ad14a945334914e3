//! Listing the schedules of a product, from the best-rated down.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Riding;
use super::address::Order;
use super::company::Company;
use super::excerpt::Decoder;
use super::operand::{Copies, Factor, Operand, Route};
use super::phases::Product;
use super::tile::{Stream, Tile};
use super::{demand, instruction};
use crate::ir::{Graph, ceil_div};
use crate::schedule::Memory;
use crate::schedule::cost::{self, Feeding, Rating};
use crate::target::{Engine, Matrix, Spread, Target, VECTOR_BYTES};

/// A block adds up no more terms than this in a row, scratch allowing, which bounds its rounding.
const LONGEST_SUM: i64 = 1 << 14;
/// How many ways to read one factor are paired with those of the other.
const WAYS_TRIED: usize = 3;

#[derive(Clone, Debug)]
pub struct Blocking {
    /// Its position among the products that were offered.
    pub product: usize,
    pub tile: Tile,
    /// Which factor supplies the tile's rows, and which its columns.
    pub sides: [usize; 2],
    /// Those two factors.
    pub operands: [Operand; 2],
    /// The first of them, if it is decoded in registers.
    pub decoder: Option<Arc<Decoder>>,
    /// How many factors share the rows, and the columns: two on the side of a twin.
    pub parts: [i64; 2],
    pub summed: Order,
    pub batches: i64,
    /// How many blocks share each sum. More than one needs a second pass.
    pub splits: i64,
    /// Of the kernel itself.
    pub rating: Rating,
    /// The predicted time, with the passes that repack its factors and add up its splits.
    pub cycles: f64,
}

impl Blocking {
    /// With no twin, and yet to be split and rated.
    pub fn new(
        product: usize,
        tile: Tile,
        sides: [usize; 2],
        operands: [Operand; 2],
        summed: &Order,
        batches: i64,
    ) -> Blocking {
        Blocking {
            product,
            tile,
            sides,
            operands,
            decoder: None,
            parts: [1, 1],
            summed: summed.clone(),
            batches,
            splits: 1,
            rating: Rating::default(),
            cycles: f64::INFINITY,
        }
    }

    /// The tile of one product.
    pub fn part(&self) -> Tile {
        self.tile.part(self.parts)
    }

    /// How many tiles cover the rows, and the columns. Peers take theirs together.
    pub fn tiles(&self) -> [i64; 2] {
        [0, 1].map(|side| {
            let (size, peers) = (
                self.operands[side].outer.size(),
                self.tile.peers_along(side),
            );
            ceil_div(size, self.part().size[side] * peers) * peers
        })
    }

    /// The tiles of all matrices and splits. Each has a block, unless they are streamed.
    pub fn blocks(&self) -> i64 {
        let [rows, columns] = self.tiles();
        [rows, columns, self.splits]
            .into_iter()
            .fold(self.batches, i64::saturating_mul)
    }

    /// The steps of the whole sum.
    pub fn steps(&self) -> i64 {
        ceil_div(self.summed.size(), self.tile.depth)
    }

    /// Whether `wgmma` takes its left factor from registers.
    pub fn left_in_registers(&self) -> bool {
        let Matrix {
            engine, element, ..
        } = self.tile.matrix;
        let is_transposed = element.size() == 4 && !self.operands[0].along_depth;
        engine == Engine::Wgmma && (is_transposed || self.decoder.is_some())
    }

    /// How many steps the copies run ahead. A stage to spare lets `wgmma` run across a barrier.
    pub fn ahead(&self) -> i64 {
        let overlaps = self.tile.matrix.engine == Engine::Wgmma
            && !self.left_in_registers()
            && !self.tile.is_promoted;
        self.tile.stages - 1 - i64::from(overlaps && self.tile.stages > 3)
    }

    /// How the block's threads hold its sums: those of a twin in their later registers.
    pub fn sums(&self) -> Spread {
        let size = self.part().size;
        let twinned = (0..2).filter(|&axis| self.parts[axis] > 1);
        twinned.fold(self.one_sum(), |spread, axis| {
            spread.over_registers(axis, self.parts[axis], size[axis])
        })
    }

    /// How they hold those of one product.
    pub fn one_sum(&self) -> Spread {
        let Tile {
            matrix, size, own, ..
        } = self.part();
        let teams = [0, 1].map(|side| size[side] / own[side]);
        if matrix.engine != Engine::Scalar {
            let [rows, columns, _] = matrix.shape;
            return (matrix.sums())
                .over_registers(1, own[1] / columns, columns)
                .over_registers(0, own[0] / rows, rows)
                .over_threads(0, teams[0], own[0])
                .over_threads(1, teams[1], own[1]);
        }
        // Threads take turns along each axis, a vector at a time where the factor's lines run that
        // way, so that their reads miss each other's banks.
        let run = self
            .operands
            .each_ref()
            .map(|operand| match operand.along_depth {
                true => 1,
                false => VECTOR_BYTES / matrix.element.size() as i64,
            });
        // A warp is 8 by 4 threads. Each shares its rows with one neighbour and its columns with
        // another, which lets shared memory serve half a warp at once.
        let warps = Spread::default()
            .over_threads(1, 2, run[1])
            .over_threads(0, 8, run[0])
            .over_threads(1, 2, 2 * run[1])
            .over_threads(0, teams[0] / 8, 8 * run[0])
            .over_threads(1, teams[1] / 4, 4 * run[1]);
        [1, 0].into_iter().fold(warps, |spread, side| {
            (spread.over_registers(side, run[side], 1)).over_registers(
                side,
                own[side] / run[side],
                teams[side] * run[side],
            )
        })
    }

    /// How the block's threads hold so many `terms` of the factor on `side`.
    pub fn factor(&self, side: usize, terms: i64) -> Spread {
        let Tile {
            matrix, size, own, ..
        } = self.part();
        if matrix.engine == Engine::Scalar {
            return self.sums().along(side).over_registers(1, terms, 1);
        }
        let (outer, depth) = (matrix.shape[side], matrix.shape[2]);
        let in_team = (matrix.factor(side))
            .over_registers(1, terms / depth, depth)
            .over_registers(0, own[side] / outer, outer)
            .over_registers(0, self.parts[side], size[side]);
        [0, 1].into_iter().fold(in_team, |spread, axis| {
            let step = if axis == side { own[side] } else { 0 };
            spread.over_threads(0, size[axis] / own[axis], step)
        })
    }

    /// The product's factors that spare warps could sum as they go by.
    pub fn sides_for_riders(&self) -> Vec<usize> {
        let suits = |&side: &usize| {
            self.parts[side] == 1 && self.tile.size[side] % Riding::ROWS_AT_ONCE == 0
        };
        let is_plain = self.tile.matrix.element.size() > 1 && !self.tile.is_promoted;
        let sides = (0..2).filter(|_| self.tile.stream.is_some() && is_plain);
        sides.filter(suits).map(|side| self.sides[side]).collect()
    }

    /// Whether windows overlap in the operand on `side`, so that the L1 cache can serve it.
    pub fn rereads(&self, side: usize) -> bool {
        let operand = &self.operands[side];
        let matrix = self.batches as f64 * operand.outer.size() as f64 * self.summed.size() as f64;
        let stored = operand.source_bytes.max(operand.scratch_bytes) as f64;
        matrix * self.tile.matrix.element.size() as f64 > 2.0 * stored
    }

    /// The bytes of one split's sums.
    pub fn sum_bytes(&self) -> i64 {
        let sizes = self.operands.iter().map(|operand| operand.outer.size());
        let sums = sizes
            .chain(self.parts)
            .fold(self.batches, i64::saturating_mul);
        sums.saturating_mul(self.tile.total().size() as i64)
    }

    fn repacked_bytes(&self) -> i64 {
        self.operands[0]
            .scratch_bytes
            .saturating_add(self.operands[1].scratch_bytes)
    }

    /// The numbers of splits that fill the device a few times over, within `most`.
    fn splits_to_try(&self, target: &Target, most: i64) -> Vec<i64> {
        let slots = i64::from(target.multiprocessors) * self.tile.resident;
        let least = ceil_div(self.summed.size(), LONGEST_SUM);
        let waves = ceil_div(self.blocks().saturating_mul(least), slots);
        let filling = (waves..waves + 3).map(|waves| waves.saturating_mul(slots) / self.blocks());
        let even =
            |splits: i64| ceil_div(self.steps(), ceil_div(self.steps(), splits.clamp(1, most)));
        let mut splits: Vec<i64> = [least].into_iter().chain(filling).map(even).collect();
        splits.dedup();
        splits
    }

    /// Splits the sum as is fastest, and rates the result.
    pub fn best_split(
        mut self,
        graph: &Graph,
        product: &Product,
        feeding: [Feeding; 2],
        results: demand::Results,
        limits: &Limits,
    ) -> Option<Blocking> {
        let room = limits.scratch_bytes - self.repacked_bytes();
        let most = match room {
            ..0 => return None,
            _ if limits.can_split && product.phase.is_none() => room / self.sum_bytes(),
            _ => 1,
        };
        let target = *limits.target;
        let repacking = self.operands.iter().filter_map(demand::repacking);
        let repacking: f64 = repacking.map(|bytes| cost::pass(bytes, target)).sum();
        let (mut best, longest) = (1, instruction::longest_sum(graph, product));
        for splits in self.splits_to_try(&target, most.max(1)) {
            if ceil_div(self.steps(), splits) > longest / self.tile.depth {
                continue;
            }
            self.splits = splits;
            let pipeline = demand::pipeline(graph, &self, product, feeding, results, &target);
            let rating = Rating::of_pipeline(pipeline, limits.least_bytes, target);
            let adding = match splits {
                1 => 0.0,
                _ => cost::pass(splits as f64 * self.sum_bytes() as f64, target),
            };
            let cycles = repacking + rating.cycles + adding;
            if cycles < self.cycles && self.blocks().max(self.steps()) <= i32::MAX.into() {
                (best, self.rating, self.cycles) = (splits, rating, cycles);
            }
        }
        self.splits = best;
        self.cycles.is_finite().then_some(self)
    }
}

impl fmt::Display for Blocking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tile {
            size,
            own,
            stages,
            resident,
            stream,
            matrix: Matrix {
                engine, element, ..
            },
            ..
        } = self.tile;
        let [rows, columns] = self.operands.each_ref().map(|operand| {
            let route = match operand.route {
                Route::Direct => "read in place",
                Route::Relaid(_) if operand.at_hand => "relaid already",
                Route::Relaid(_) => "relaid first",
                Route::Packed => "packed first",
                Route::Gathered => "gathered",
                Route::Computed => "computed",
                Route::Decoded => "decoded in registers",
            };
            let lines = if operand.along_depth {
                "along"
            } else {
                "across"
            };
            format!("{} ({route}, {lines} the sum)", operand.outer.size())
        });
        let twin = match self.parts {
            [1, 1] => "",
            _ => ", with a second that shares a factor",
        };
        let steps = match self.tile {
            Tile {
                is_promoted: true,
                depth,
                ..
            } => format!(", added up in f32 every {depth}"),
            Tile {
                packing: Some(_),
                depth,
                ..
            } => match self.tile.slices() {
                1 => format!(", {depth} at a time"),
                slices => format!(", {depth} at a time in {slices} slices"),
            },
            _ => String::new(),
        };
        let blocks = match stream {
            None => format!("{resident} to a multiprocessor"),
            Some(Stream { peers, buffers }) => {
                format!("streamed by the copy engine, {peers} to a cluster, {buffers} buffers")
            }
        };
        write!(
            f,
            "matrix product in {element} by {engine}: {} × rows {rows} × columns {columns}, {} terms split {} ways{steps}{twin}; \
             tiles of {}×{} in parts of {}×{}, {stages} stages, {blocks}",
            self.batches,
            self.summed.size(),
            self.splits,
            size[0],
            size[1],
            own[0],
            own[1],
        )
    }
}

/// What limits the schedules.
pub struct Limits<'a> {
    pub target: &'a Target,
    pub matrix: Matrix,
    pub tiles: &'a [Tile],
    pub copies: &'a Copies,
    pub scratch_bytes: i64,
    /// The traffic that no schedule of the kernel avoids.
    pub least_bytes: f64,
    /// Whether the product covers its whole map, so that a second pass can finish it.
    pub can_split: bool,
}

/// The schedules of the product at position `number`, each with its best split.
pub fn list(
    graph: &mut Graph,
    memory: &Memory,
    number: usize,
    factors: &[Factor; 2],
    company: &Company,
    limits: &Limits,
) -> Vec<Blocking> {
    let product: &Product = factors[0].product;
    // A streamed kernel has no second look at its sums, and one number of steps for all its tiles.
    let can_stream = limits.tiles.iter().any(|tile| tile.stream.is_some())
        && product.exact_term.is_none()
        && product.phase.is_none()
        && company.has_short_epilogue(graph);
    let sizes = (company.outlets.iter()).map(|each| graph.tensor(each.tensor).dtype.size());
    let result_bytes = sizes.sum::<usize>() as i64;
    let mut orders = vec![Order::of(graph, &product.summed)];
    for order in factors.iter().flat_map(|f| f.summed_orders(graph)) {
        // Scales last for a step only in the declared order.
        if !orders.contains(&order) && product.scale.is_none() {
            orders.push(order);
        }
    }
    let batches = graph.points(&product.shared());
    let mut schedules = Vec::new();
    for summed in &orders {
        let ways = factors.each_ref().map(|factor| {
            let mut ways = factor.operands(graph, summed, limits.copies);
            for operand in &mut ways {
                if can_stream {
                    operand.grain = factor.grain(graph, memory, operand, summed);
                }
                for bytes in [&mut operand.scratch_bytes, &mut operand.source_bytes] {
                    *bytes = bytes.saturating_mul(company.parts(factor.side));
                }
            }
            ways
        });
        let graph = &*graph;
        let placings = limits.tiles.iter();
        for (&tile, sides) in placings.flat_map(|tile| [(tile, [0, 1]), (tile, [1, 0])]) {
            let parts = sides.map(|side| company.parts(side));
            if !tile.can_part(parts) || (tile.stream.is_some() && !can_stream) {
                continue;
            }
            let part = tile.part(parts);
            let [rows, columns] = [0, 1].map(|side| {
                let work = demand::Work {
                    tile,
                    side,
                    batches,
                    other: graph.points(&product.outer[sides[1 - side]]),
                };
                let factor = &factors[sides[side]];
                let mut rated = Vec::new();
                for operand in &ways[sides[side]] {
                    let is_boxed = |[rows, terms]: [i64; 2]| {
                        rows % part.size[side] == 0 && terms % tile.depth == 0
                    };
                    let readable = (operand.along_depth || part.can_run_across(side))
                        && (tile.stream.is_none() || operand.grain.is_some_and(is_boxed));
                    if readable && operand.scratch_bytes <= limits.scratch_bytes {
                        let target = limits.target;
                        let feeding =
                            demand::feeding(graph, factor, operand, summed, &work, target);
                        let pass =
                            demand::repacking(operand).map(|bytes| cost::pass(bytes, *target));
                        let cycles =
                            pass.unwrap_or(0.0) + feeding.cycles(&demand::multiplier(&tile));
                        rated.push((cycles, operand, feeding));
                    }
                }
                rated.sort_by(|a, b| a.0.total_cmp(&b.0));
                rated.truncate(WAYS_TRIED);
                rated
            });
            for (rows, columns) in rows
                .iter()
                .flat_map(|a| columns.iter().map(move |b| (a, b)))
            {
                let operands = [rows.1.clone(), columns.1.clone()];
                let schedule = Blocking {
                    parts,
                    ..Blocking::new(number, tile, sides, operands, summed, batches)
                };
                let output = &factors[0].output;
                let results = demand::Results {
                    count: company.outlets.len() as i64,
                    bytes: result_bytes,
                    are_boxed: tile.stream.is_some()
                        && !memory.accumulates(output.tensor)
                        && output.runs_along(graph, &columns.1.outer, VECTOR_BYTES / 2),
                };
                let feeding = [rows.2, columns.2];
                schedules.extend(schedule.best_split(graph, product, feeding, results, limits));
            }
        }
    }
    schedules
}

/// The best first, and then, by turns, the best with another tile and with other routes.
pub fn ranked(mut schedules: Vec<Blocking>) -> Vec<Blocking> {
    schedules.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
    let (mut tiles, mut routes) = (FxHashSet::default(), FxHashSet::default());
    let mut turns = Vec::new();
    for schedule in schedules {
        let ways = schedule.sides.map(|side| &schedule.operands[side]);
        let ways = ways.map(|operand| (operand.route, operand.along_depth));
        let by_tile = tiles
            .insert((schedule.tile, schedule.sides))
            .then_some(tiles.len());
        let by_routes = routes
            .insert((schedule.product, ways))
            .then(|| 2 * routes.len());
        if let Some(turn) = by_tile.into_iter().chain(by_routes).min() {
            turns.push((turn, schedule));
        }
    }
    turns.sort_by_key(|&(turn, _)| turn);
    turns.into_iter().map(|(_, schedule)| schedule).collect()
}
