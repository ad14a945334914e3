//! How threads share out the walks of a scan. The choice follows from the sizes and the layouts.

use std::fmt;

use rustc_hash::FxHashMap;

use super::access::Access;
use super::{Memory, Rating, Schedule, Step};
use crate::DType;
use crate::ir::{Graph, Program, Source, TensorId, ceil_div, gcd};
use crate::lower;
use crate::target::{REGISTERS, Target, VECTOR_BYTES, WARP};
use crate::transform::scan::{Scan, Summary};

/// With this many threads on each multiprocessor, their reads hide the latency of memory.
const BUSY_THREADS: i64 = 512;
const MOST_LANES: i64 = 512;
/// The steps that a thread has in flight, and the most nodes that it may unroll them to.
const STEPS_IN_FLIGHT: i64 = 16;
const MOST_NODES: i64 = 1600;
/// Lanes exchange each value of a summary, so a larger one is not worth sharing out.
const LARGEST_SHARED_SUMMARY: usize = 8;
/// Up to this length a block takes a whole row, however few there are.
const LONGEST_UNCUT: i64 = 1 << 15;
/// The longest chunk, which is also the most terms that one thread adds up in a row.
const LONGEST_CHUNK: i64 = 4096;
const SHORTEST_CHUNK: i64 = 32;
const RELAY_LANES: i64 = 256;
/// What a lane holds while its block waits for earlier ones. The waits cost the less, the more it is.
const RELAYED_VALUES: i64 = 64;
/// A thread that reads a round ahead holds the reads of two, in about this many registers.
const READING_AHEAD: i64 = 128;

/// A team of `lanes` threads takes each walk. In one round each lane takes `runs` times `run`
/// neighbouring steps.
#[derive(Clone, Debug)]
pub struct Scanning {
    pub scan: Scan,
    pub lanes: i64,
    pub run: i64,
    pub runs: i64,
    /// Those of a block: one team of several warps, or several teams.
    pub threads: i64,
    pub relay: Option<Relay>,
    /// If threads are too few to hide their reads, and so read a round ahead: the blocks that share a
    /// multiprocessor.
    pub reads_ahead: Option<i64>,
    bytes: i64,
    width: i64,
}

/// Each round of a row has a block of its own, which learns its first state from the summaries that
/// earlier blocks post: of single rounds, of each 32 of those, and so on. That order is fixed.
#[derive(Clone, Debug)]
pub struct Relay {
    /// By row, level, entry, value of a summary, and word.
    pub board: TensorId,
    pub levels: i64,
}

impl Relay {
    fn new(graph: &mut Graph, rows: i64, rounds: i64, values: usize) -> Relay {
        let levels = i64::from((rounds - 1).max(WARP).ilog(WARP)) + 1;
        let shape = [rows, levels, rounds, values as i64, 2];
        let (axes, zero) = (shape.map(|size| vec![graph.new_var(size)]), graph.int(0));
        let board = graph.new_map("summaries of rounds", DType::I64, axes.into(), zero);
        Relay { board, levels }
    }
}

/// Takes over the scans. Each becomes a scatter, which has its place and no more.
pub fn claims(
    program: &mut Program,
    memory: &Memory,
    target: Target,
) -> FxHashMap<TensorId, Scanning> {
    let (mut pending, mut claims) = (program.live_tensors(), FxHashMap::default());
    let graph = &mut program.graph;
    while let Some(tensor) = pending.pop() {
        let Some(scan) = Scan::of(graph, tensor) else {
            continue;
        };
        let known = graph.tensor_count();
        let scanning = choose(graph, memory, scan, target);
        pending.extend(graph.tensor_ids().skip(known));
        let Scan {
            vars,
            guard,
            index,
            value,
            ..
        } = scanning.scan.clone();
        graph.redefine(
            tensor,
            Source::Scatter {
                over: vars,
                guard,
                index,
                value,
            },
        );
        claims.insert(tensor, scanning);
    }
    claims
}

/// The reads and the write of a step, those of the largest tensors first.
fn accesses(graph: &mut Graph, memory: &Memory, scan: &Scan) -> Vec<Access> {
    let (strands, value) = scan.strands(graph);
    let (position, mut roots) = (graph.var(scan.position), vec![value]);
    roots.extend(strands.iter().flat_map(|strand| &strand.next));
    let steps = strands.iter().map(|strand| (strand.step(), position));
    let roots = graph.substitute_all(&roots, steps.collect());
    let mut accesses = Access::loads(graph, memory, &roots);
    accesses.push(Access::new(graph, memory, scan.tensor, &scan.index));
    accesses.sort_by_key(|access| std::cmp::Reverse(access.bytes));
    accesses
}

/// The scan with the fewest threads to a row, sharing its states, that give each multiprocessor work.
fn shared_out(graph: &mut Graph, mut scan: Scan, busy: i64) -> Scan {
    for parts in (1..=WARP.ilog2()).map(|bit| 1 << bit) {
        let is_idle = graph.points(&scan.rows()) < busy / 2;
        match is_idle
            .then(|| Scan::in_parts(graph, scan.tensor, parts))
            .flatten()
        {
            Some(wider) => scan = wider,
            None => break,
        }
    }
    scan
}

fn choose(graph: &mut Graph, memory: &Memory, scan: Scan, target: Target) -> Scanning {
    let busy = i64::from(target.multiprocessors) * BUSY_THREADS;
    let mut scan = shared_out(graph, scan, busy);
    let (folds, accesses) = (scan.folds(graph), accesses(graph, memory, &scan));
    let summaries = folds.iter().map(|fold| Summary::of(graph, fold));
    let summaries = summaries.collect::<Option<Vec<Summary>>>();
    let size = summaries
        .iter()
        .flatten()
        .map(|each| each.term.len())
        .sum::<usize>();
    let is_light = summaries.is_some() && size <= LARGEST_SHARED_SUMMARY;
    let adds_reals = scan.adds_reals(graph);

    let main = &accesses[0];
    let is_along_memory = main.order(graph, &scan.vars).last() == Some(&scan.position);
    let (rows, length) = (graph.points(&scan.rows()), graph.extent(scan.position));
    let by_teams = is_along_memory && is_light && scan.across.is_none();
    let is_relayed = by_teams && rows.saturating_mul(MOST_LANES) < busy && length > LONGEST_UNCUT;
    let chunk = if by_teams {
        None
    } else {
        // A large state keeps a thread busy by itself.
        let fewest = match (is_light, scan.across) {
            (true, None) => busy / 2,
            (true, Some(_)) => busy / 8,
            (false, _) => busy / 128,
        };
        let wanted = (length / ceil_div(busy, rows)).clamp(SHORTEST_CHUNK, LONGEST_CHUNK);
        let is_idle = rows < fewest && length >= 8 * SHORTEST_CHUNK;
        (is_idle || adds_reals && length > LONGEST_CHUNK).then_some(1 << wanted.ilog2())
    };
    if let Some(cut) = chunk
        .filter(|&chunk| chunk < length)
        .and_then(|n| scan.cut(graph, n))
    {
        scan = cut;
    }

    let heavy = accesses
        .iter()
        .filter(|access| access.bytes >= main.bytes / 16);
    // All but the result are read.
    let tensors = (heavy.clone().count() as i64 - 1).max(1);
    let width = VECTOR_BYTES / heavy.map(|access| access.element_bytes).min().unwrap_or(4);
    let (rows, steps) = (graph.points(&scan.rows()), graph.extent(scan.position));
    let nodes = graph.reachable(&[scan.value]).len() as i64;
    let in_flight = 1 << (MOST_NODES / nodes).clamp(1, STEPS_IN_FLIGHT).ilog2();
    let (lanes, run) = if by_teams {
        // Where rows start off a vector's boundary, lanes take single steps, and stay coalesced.
        let run = gcd(width, length).min(in_flight);
        let most = power_above(ceil_div(steps, in_flight)).clamp(WARP, MOST_LANES);
        let lanes = power_above(ceil_div(busy, rows)).clamp(WARP, most);
        let lanes = if is_relayed { RELAY_LANES } else { lanes };
        (lanes.min(power_above(ceil_div(steps, run))), run)
    } else {
        (
            1,
            in_flight.max(scan.across.map_or(1, |var| graph.extent(var))),
        )
    };
    let runs = match is_relayed {
        true => (RELAYED_VALUES / tensors).min(MOST_NODES / nodes) / run,
        false => (in_flight / run).min(8),
    };
    let runs = runs.min(ceil_div(steps, lanes * run)).clamp(1, 16);
    let rounds = ceil_div(steps, lanes * run * runs);
    let threads = match lanes {
        _ if lanes > WARP => lanes,
        // Small blocks spread few threads over all multiprocessors.
        _ if rows.saturating_mul(lanes) < busy / 2 => WARP,
        _ => 4 * WARP,
    };
    let blocks = ceil_div(rows, threads * i64::from(target.multiprocessors));
    let reads_ahead = lanes == 1 && rounds > 1 && rows <= 2 * busy;
    let mut rows_in_order = main.order(graph, &scan.rows());
    // The threads that share a row's states are neighbours in a warp.
    rows_in_order.sort_by_key(|&var| Some(var) == scan.across);
    scan.vars = [rows_in_order, vec![scan.position]].concat();
    let mut sizes = Vec::from_iter(accesses.iter().map(|access| (access.tensor, access.bytes)));
    sizes.sort_unstable();
    sizes.dedup();
    Scanning {
        scan,
        lanes,
        run,
        runs,
        relay: is_relayed.then(|| Relay::new(graph, rows, rounds, size)),
        reads_ahead: reads_ahead.then(|| blocks.min(REGISTERS / READING_AHEAD / threads)),
        threads,
        bytes: sizes.iter().fold(0, |sum, size| size.1.saturating_add(sum)),
        width,
    }
}

fn power_above(count: i64) -> i64 {
    (count as u64).next_power_of_two() as i64
}

impl Scanning {
    pub fn step(self, graph: &Graph, memory: &Memory, target: Target) -> Step {
        let kernel = lower::scan(graph, memory, &self);
        Step {
            rating: Rating::of(&kernel, self.bytes, self.width, target),
            schedule: Schedule::Scan(Box::new(self)),
            kernel,
            candidates: 1,
        }
    }
}

impl fmt::Display for Scanning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.lanes * self.run * self.runs;
        match self.lanes {
            1 if self.scan.across.is_some() => write!(
                f,
                "A scan: some threads share the states of each row, {steps} steps a round."
            ),
            1 => write!(
                f,
                "A scan: each thread walks a row in order, {steps} steps a round."
            ),
            _ if self.relay.is_some() => write!(
                f,
                "A scan: each block takes {steps} steps, and relays their summary to later ones."
            ),
            lanes => write!(
                f,
                "A scan: teams of {lanes} each walk a row, {steps} steps a round."
            ),
        }
    }
}
