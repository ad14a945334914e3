//! Counting what a lowered kernel asks of each part of the GPU.

use rustc_hash::{FxHashMap, FxHashSet};

use super::live::{self, Reads};
use super::sample::{LANES, PAIR, Sample};
use super::{Rating, model};
use crate::ir::{Graph, Id, IntOp, Interval, Node, RealOp, Type, Unary, ceil_div};
use crate::kernel::{Kernel, Place, Space, Statement, flattened};
use crate::target::{
    BLOCK_THREADS, LINE_BYTES, REGISTERS, RESERVED_SHARED_BYTES, SECTOR_BYTES, THREAD_REGISTERS,
    Target, VECTOR_BYTES, WARP,
};

const SAMPLED_WARPS: f64 = (LANES as i64 / WARP) as f64;
/// Each has an equal part of a multiprocessor's registers, and whole warps.
const SCHEDULERS: i64 = 4;
/// Registers whose reads the hardware can have in flight together, in one thread.
const READS_IN_FLIGHT: f64 = 48.0;
/// What a loop is taken to do if data give its count. Most are the levels of a scatter, and most of those are empty.
const STEPS_BY_DATA: f64 = 0.75;
/// With the few registers of a full block's thread, the assembler spills about this many for each that is missing.
const FULL_BLOCK_SPILLS: f64 = 3.0;
/// NVRTC takes most of a second for this many statements. A longer kernel must be faster to be chosen.
const LONG_TEXT: f64 = 1900.0;

impl Rating {
    /// For a kernel that must move `bytes`, with `width` of its narrowest elements to a vector.
    pub(crate) fn of(kernel: &Kernel, bytes: i64, width: i64, target: Target) -> Rating {
        let (launched, threads) = kernel.geometry();
        let warps_per_block = threads / WARP;
        let mut counter = Counter {
            kernel,
            sample: Sample::of(kernel),
            rating: Rating::default(),
            bases: FxHashSet::default(),
            packed: FxHashSet::default(),
            divisors: FxHashSet::default(),
            arrivals: FxHashMap::default(),
        };
        counter.rating.warps = launched as f64 * warps_per_block as f64;
        counter.count(&kernel.body, 1.0, 1.0);
        let mut rating = counter.rating;
        let registers = live::registers(kernel, Reads::Early);
        let allotted = ceil_div(registers.min(THREAD_REGISTERS), 8) * 8;
        let blocks = [
            REGISTERS / SCHEDULERS / (allotted * WARP) * SCHEDULERS / warps_per_block,
            i64::from(target.threads_per_multiprocessor) / threads,
            i64::from(target.shared_bytes) / (kernel.shared_bytes() + RESERVED_SHARED_BYTES),
        ];
        let blocks = blocks.into_iter().fold(32, i64::min).max(1);
        let available = (REGISTERS / SCHEDULERS / WARP / ceil_div(warps_per_block, SCHEDULERS))
            .min(THREAD_REGISTERS);
        // Each value that does not fit is stored and fetched again.
        let needed = if registers > available {
            live::registers(kernel, Reads::Late)
        } else {
            registers
        };
        let spilled = (needed - available).max(0) as f64;
        let spilled = spilled
            * if threads == BLOCK_THREADS {
                FULL_BLOCK_SPILLS
            } else {
                1.0
            };
        rating.instructions += 4.0 * spilled;
        rating.lines += 4.0 * spilled;
        rating.registers = registers as f64;
        rating.spilled = spilled;
        rating.resident_warps = (blocks * warps_per_block) as f64;
        rating.resident_blocks = blocks as f64;
        rating.bytes = bytes as f64;
        rating.elements = rating.bytes * width as f64 / VECTOR_BYTES as f64;
        let statements = flattened(&kernel.body);
        if (statements.iter()).any(|each| matches!(each, Statement::Shuffle { .. })) {
            rating.team_barriers = rating.barriers;
            for (bytes, passes) in passes_over_tensors(kernel) {
                rating.revisited_bytes += if passes > 1.0 { bytes } else { 0.0 };
                rating.reread_bytes += (passes - 1.0) * bytes;
            }
        }
        if kernel.cluster > 1 {
            rating.cluster_barriers = rating.barriers;
        }
        model::predict(&mut rating, target.multiprocessors.into());
        let running = rating.cycles;
        rating.cycles *= (statements.len() as f64 / LONG_TEXT).max(1.0).sqrt();
        rating.compile_charge = rating.cycles - running;
        rating
    }
}

struct Counter<'a> {
    kernel: &'a Kernel,
    sample: Sample,
    rating: Rating,
    bases: FxHashSet<(Space, Id)>,
    /// Elements that were read in a narrow type and have not been converted yet.
    packed: FxHashSet<Id>,
    divisors: FxHashSet<Id>,
    /// How many trips to memory each value comes after.
    arrivals: FxHashMap<Id, u32>,
}

impl Counter<'_> {
    /// Counts statements that the average warp runs `times` times, `overlap` of them at once.
    fn count(&mut self, statements: &[Statement], times: f64, overlap: f64) {
        let graph = &self.kernel.graph;
        let mut lines = Vec::new();
        let (mut trips, mut registers_read) = (0, 0.0);
        for statement in statements {
            let uses = statement.uses(graph);
            let mut arrival = uses
                .iter()
                .filter_map(|id| self.arrivals.get(id))
                .fold(0, |a, &b| a.max(b));
            let instructions = match statement {
                Statement::Let(id) => {
                    let moves = matches!(graph.node(*id), Node::Select(..));
                    let unpacked = uses.iter().filter(|id| !moves && self.packed.remove(id));
                    unpacked.count() as f64
                        + match *graph.node(*id) {
                            // The reciprocal of a divisor is worked out once.
                            Node::RealOp(RealOp::Div, _, b)
                                if !is_wide(graph, b) && !self.divisors.insert(b) =>
                            {
                                2.5
                            }
                            _ => instructions(graph, *id),
                        }
                }
                Statement::Read(place, elements) => {
                    let size = self.kernel.dtype(place.space).size();
                    let words = (elements.len() * size).div_ceil(4) as f64;
                    if size < 4 {
                        self.packed.extend(elements.iter().flatten());
                    }
                    if let Space::Global(_) = place.space {
                        arrival += 1;
                        registers_read += words;
                    }
                    let guarded = graph.as_bool(place.guard).is_none();
                    let zeroing = if guarded { (words / 2.0).ceil() } else { 0.0 };
                    zeroing + self.access(place, elements.len(), times, Some(&mut lines))
                }
                Statement::Write(place, values) => {
                    let narrow = self.kernel.dtype(place.space).size() < 4;
                    let packing = if narrow {
                        values.len() as f64 / 2.0
                    } else {
                        0.0
                    };
                    packing + self.access(place, values.len(), times, None)
                }
                Statement::Shuffle { .. } => {
                    self.rating.bank_passes += times;
                    2.0
                }
                Statement::Prefetch(_) => {
                    self.rating.prefetches = true;
                    2.0
                }
                Statement::Barrier => {
                    self.rating.barriers += times;
                    1.0
                }
                Statement::Loop {
                    count,
                    unroll,
                    body,
                    ..
                } => {
                    let counts = self.sample.values(*count).iter().map(|count| count.int());
                    let steps = match graph.is_known_at_launch(*count) {
                        true => counts.fold(0, i64::max) as f64,
                        false => STEPS_BY_DATA,
                    };
                    let overlap = steps.clamp(1.0, *unroll as f64);
                    self.count(body, times * steps, overlap);
                    3.0 * steps.max(1.0) / overlap
                }
                Statement::Region { var, body, .. } => {
                    self.count(
                        body,
                        ceil_div(graph.extent(*var), WARP) as f64 / self.rating.warps,
                        1.0,
                    );
                    2.0
                }
                _ => 1.0,
            };
            self.rating.instructions += times * instructions;
            trips = trips.max(arrival);
            if arrival > 0 {
                self.arrivals
                    .extend(statement.defines().into_iter().map(|id| (id, arrival)));
            }
        }
        lines.sort_unstable();
        lines.dedup();
        self.rating.lines_read += times * lines.len() as f64 / SAMPLED_WARPS;
        if registers_read > 0.0 {
            self.rating.round_trips +=
                times * (f64::from(trips) / overlap).max(registers_read / READS_IN_FLIGHT);
        }
    }

    /// Counts one access, and returns its instructions. A read lists the lines that it touches.
    fn access(
        &mut self,
        place: &Place,
        elements: usize,
        times: f64,
        mut read: Option<&mut Vec<(usize, Space, i64)>>,
    ) -> f64 {
        let size = self.kernel.dtype(place.space).size() as i64;
        let bytes = size * elements as i64;
        let per_warp = times / SAMPLED_WARPS;

        let addresses = self.sample.addresses(place, size);
        for (number, warp) in addresses.chunks(WARP as usize).enumerate() {
            if place.is_shared() {
                self.rating.bank_passes += per_warp * bank_passes(warp, bytes) as f64;
                continue;
            }
            let mut addresses: Vec<i64> = warp.iter().flatten().copied().collect();
            let passes = ceil_div(addresses.len() as i64 * bytes, LINE_BYTES);
            addresses.sort_unstable();
            addresses.dedup();
            let runs = |unit: i64| {
                addresses.chunk_by(move |a, b| a.div_euclid(unit) == b.div_euclid(unit))
            };
            self.rating.accesses += per_warp;
            self.rating.passes += per_warp * passes as f64;
            let lines = per_warp * runs(LINE_BYTES).count() as f64;
            self.rating.lines += lines;

            if let Some(listed) = &mut read {
                let pair = number * WARP as usize / PAIR;
                listed.extend(
                    runs(LINE_BYTES).map(|run| (pair, place.space, run[0].div_euclid(LINE_BYTES))),
                );
            } else {
                let torn = runs(SECTOR_BYTES).filter(|run| run.len() as i64 * bytes < SECTOR_BYTES);
                self.rating.sectors_torn += per_warp * torn.count() as f64;
                self.rating.lines_written += lines;
            }
        }
        1.0 + f64::from(u8::from(self.bases.insert((place.space, place.base))))
    }
}

/// The size of each tensor that a loop at the top level reads, and how many such loops do.
fn passes_over_tensors(kernel: &Kernel) -> Vec<(f64, f64)> {
    let mut reads = Vec::new();
    for (pass, statement) in kernel.body.iter().enumerate() {
        for inner in flattened(statement.body()) {
            if let Statement::Read(place, _) = inner
                && let Space::Global(tensor) = place.space
            {
                reads.push((tensor, pass));
            }
        }
    }
    reads.sort_unstable();
    reads.dedup();
    let tensors = reads.chunk_by(|a, b| a.0 == b.0);
    tensors
        .map(|run| {
            (
                kernel.graph.tensor(run[0].0).bytes() as f64,
                run.len() as f64,
            )
        })
        .collect()
}

/// The most distinct words that one bank must serve, for each part of the warp that goes at once.
fn bank_passes(warp: &[Option<i64>], bytes: i64) -> i64 {
    let passes = warp
        .chunks((LINE_BYTES / bytes.max(4)) as usize)
        .map(|lanes| {
            let mut words: Vec<i64> = lanes.iter().flatten().map(|address| address / 4).collect();
            words.sort_unstable();
            words.dedup();
            let mut banks = [0; WARP as usize];
            words
                .iter()
                .for_each(|word| banks[word.rem_euclid(WARP) as usize] += 1);
            banks.into_iter().max().unwrap_or(0)
        });
    passes.sum()
}

pub fn is_wide(graph: &Graph, id: Id) -> bool {
    match graph.ty(id) {
        Type::Int => !graph.range(id).within(Interval::of(crate::DType::I32)),
        Type::Real => graph.precision().size() == 8,
        Type::Bool => false,
    }
}

pub fn instructions(graph: &Graph, id: Id) -> f64 {
    let count = match *graph.node(id) {
        Node::Linear(ref sum) => (sum.terms.len() as f64 - 1.0).max(1.0),
        Node::IntOp(op @ (IntOp::Div | IntOp::Mod), _, divisor) => match graph.as_int(divisor) {
            Some(divisor) if divisor.count_ones() == 1 => 1.0,
            Some(_) if op == IntOp::Div => 2.0,
            Some(_) => 2.5,
            None => 25.0,
        },
        Node::Not(_) | Node::Unary(Unary::Neg | Unary::Abs, _) => 0.0,
        Node::All(ref parts) => parts.len() as f64 / 3.0,
        Node::RealOp(RealOp::Min | RealOp::Max, ..) | Node::Round(..) => 1.5,
        Node::ToInt(_) | Node::ToReal(_) => 3.0,
        Node::RealOp(RealOp::Div, ..) | Node::Unary(Unary::Exp | Unary::Sqrt, _) => 7.0,
        Node::Unary(Unary::Sigmoid, _) => 8.0,
        Node::Unary(Unary::Ln1p, x) if graph.is_fraction(x) => 9.0,
        Node::Unary(Unary::Tanh | Unary::Erf, _) => 12.0,
        Node::Unary(Unary::Floor | Unary::Ceil | Unary::RoundTiesEven, _) => 3.0,
        Node::RealOp(RealOp::Pow, a, b) if graph.as_real(a).or(graph.as_real(b)).is_none() => 70.0,
        Node::RealOp(RealOp::Pow | RealOp::Rem | RealOp::Atan2 | RealOp::Hypot, ..)
        | Node::Unary(..) => 20.0,
        _ => 1.0,
    };
    if is_wide(graph, id) {
        2.0 * count
    } else {
        count
    }
}
