//! Candidates in which a team of threads works on each row.

use super::Candidate;
use super::maps::{MOST_READS, distinct};
use super::pattern::{Pattern, UNROLL};
use crate::ir::{Node, Var, ceil_div, gcd};
use crate::schedule::access::Access;
use crate::schedule::form::{Axis, Form, Loops, SHORTEST_PEELED, Teams};
use crate::schedule::fuse::is_taken_whole;
use crate::target::{BLOCK_THREADS, WARP};

/// How many elements of a row one lane keeps in registers: as a rule, which leaves it half of the 64
/// that it has in a full block, and at most, which takes a block of half that size.
const HELD_ELEMENTS: [i64; 2] = [32, 96];
/// The registers of one multiprocessor hold this many elements, and it then beats a cluster.
const HELD_BY_A_BLOCK: i64 = 40 << 10;
/// Narrow teams share a block of this many threads, a warp for each scheduler of a multiprocessor.
const FEWEST_THREADS: i64 = 4 * WARP;
/// Each tap has a sum in every lane's registers, so any more are spread over teams.
const MOST_TAPS: i64 = 64;
/// One team takes up to this many results that read the same row.
const FEW_SHARING: i64 = 4;
/// Where few teams share a multiprocessor, or each takes little of a cache line, a lane hides the
/// latency of its reads by starting those of this many steps together.
const STEPS_IN_FLIGHT: i64 = 8;
/// The steps that a lane may take through a row, the likeliest best first. Fewer leave more to the
/// shuffles, and more need more registers.
const STEPS: [i64; 5] = [4, 2, 1, 8, 16];
const MOST_STEPS: i64 = STEPS[STEPS.len() - 1];
/// Those of a team whose size is no power of two.
const EXACT_STEPS: [i64; 3] = [1, 2, 4];
/// The teams that loop over a longer row.
const LOOPING_LANES: [i64; 4] = [WARP, 128, 256, 512];
/// The team for a row of small work that is too long for a warp, which would need no barrier.
const PLAIN_LANES: i64 = 256;
/// Teams abreast, and the lanes of each. Eight abreast read a sector of `f32`, and 32 a cache line.
const ABREAST: [(i64, i64); 10] = [
    (8, 32),
    (8, 8),
    (32, 8),
    (32, 4),
    (32, 1),
    (2, 128),
    (32, 32),
    (16, 16),
    (8, 16),
    (4, 32),
];
/// A lane's tile under a sliding window, whose neighbours share their reads: where teams are
/// abreast, and where lanes run along the fastest axis.
const SLIDING_ABREAST: [[i64; 2]; 5] = [[1, 1], [2, 4], [2, 2], [4, 1], [4, 4]];
const SLIDING: [[i64; 2]; 8] = [
    [2, 4],
    [4, 4],
    [2, 8],
    [4, 8],
    [8, 4],
    [4, 2],
    [8, 2],
    [8, 1],
];
/// The lanes of a team that is spread over several blocks, and the number of those.
const CLUSTERS: [(i64, i64); 6] = [
    (1024, 4),
    (2048, 4),
    (2048, 8),
    (4096, 4),
    (4096, 8),
    (8192, 8),
];

/// A group's rows, and the longest walk that their teams share out.
struct Rows {
    taps: Vec<Var>,
    /// The other rows, the fastest last.
    others: Vec<Var>,
    walked: Vec<Var>,
    /// Whether neighbours in memory belong to neighbouring rows.
    abreast: bool,
    /// Whether they do in one large tensor, while another runs along the walk.
    crossed: bool,
    /// Whether large tensors run along different variables of the walk.
    turned: bool,
}

impl Rows {
    fn of(pattern: &Pattern) -> Rows {
        let (graph, group) = (pattern.graph, pattern.group);
        let mut walks: Vec<Vec<Var>> = group.sinks.iter().map(|sink| sink.within.clone()).collect();
        for &id in &pattern.nodes {
            if let Node::Fold(fold, _) = graph.node(id)
                && group.shares(graph, id)
            {
                walks.push(fold.vars());
            }
        }
        let is_heavy = |vars: &[Var]| {
            pattern
                .heavy
                .iter()
                .any(|load| load.moves_with(graph, vars))
        };
        let walked = walks
            .iter()
            .max_by_key(|vars| (graph.points(vars), is_heavy(vars)));
        let walked = walked.cloned().unwrap_or_default();
        let order = pattern.input_order().into_iter();
        let is_walked = |load: &&Access| load.moves_with(graph, &walked);
        let main_bytes = pattern.loads.first().map_or(0, |main| main.bytes);
        let streams = pattern
            .heavy
            .iter()
            .filter(|load| load.bytes >= main_bytes / 2)
            .filter(is_walked);
        let has_window = group.rows.iter().any(|&var| pattern.is_tap(var));
        let shares_rows = |var: Var| {
            !has_window
                && graph.extent(var) <= FEW_SHARING
                && streams.clone().any(|load| load.stride(graph, var) == 0.0)
        };
        let (mut taps, mut others): (Vec<Var>, Vec<Var>) =
            order.partition(|&var| is_taken_whole(graph, &pattern.heavy, var) || shares_rows(var));
        while graph.points(&taps) > MOST_TAPS {
            others.push(taps.remove(0));
        }
        let stride = |var: &Var| {
            let strides = pattern.heavy.iter().map(|load| load.stride(graph, *var));
            strides
                .filter(|&stride| stride > 0.0)
                .fold(f64::INFINITY, f64::min)
        };
        let nearest = |vars: &[Var]| vars.iter().map(stride).fold(f64::INFINITY, f64::min);
        let store = pattern.store.iter().filter(|_| !pattern.stores_little());
        let large = pattern
            .heavy
            .iter()
            .chain(store)
            .filter(|access| access.bytes >= pattern.bytes / 8);
        let is_run = |var: &Var| {
            large
                .clone()
                .any(|access| access.stride(graph, *var) == 1.0)
        };
        let (crossed, turned) = (
            taps.is_empty() && others.iter().any(is_run) && walked.iter().any(is_run),
            taps.is_empty() && walked.iter().filter(|var| is_run(var)).count() > 1,
        );
        if crossed {
            others.sort_by_key(is_run);
        }
        Rows {
            crossed,
            turned,
            abreast: nearest(&others) < nearest(&walked),
            taps,
            others,
            walked,
        }
    }

    /// How many terms of the walk follow each other in the largest tensor.
    fn run(&self, pattern: &Pattern) -> i64 {
        let (graph, mut run) = (pattern.graph, 1);
        let is_walked = |load: &&Access| load.moves_with(graph, &self.walked);
        let Some(main) = pattern.loads.iter().find(is_walked) else {
            return run;
        };
        for var in main.order(graph, &self.walked).into_iter().rev() {
            if main.stride(graph, var) == run as f64 {
                run *= graph.extent(var);
            }
        }
        run
    }

    /// Whether neighbours across the walk's fastest variable read much of the same.
    fn shares_downwards(&self, pattern: &Pattern) -> bool {
        let order = pattern
            .loads
            .first()
            .map(|main| main.order(pattern.graph, &self.walked));
        let Some([.., down, along]) = order.as_deref() else {
            return false;
        };
        let is_shared = |load: &&Access| {
            load.stride(pattern.graph, *down) == 0.0 && load.stride(pattern.graph, *along) > 0.0
        };
        pattern.reuses(*down) || pattern.loads.iter().filter(is_shared).count() > 2
    }

    fn schedule(&self, pattern: &Pattern, row_tile: i64, mut teams: Teams) -> Loops {
        let taps = self
            .taps
            .iter()
            .map(|&var| Axis::new(&[var], pattern.graph.extent(var)));
        let axes: Vec<Axis> = taps.chain([Axis::new(&self.others, row_tile)]).collect();
        let per_step =
            axes.iter().map(|axis| axis.tile).product::<i64>() * teams.tile[0] * teams.tile[1];
        teams.unrolled_steps = teams.unrolled_steps.max(HELD_ELEMENTS[0] / per_step);
        if teams.lanes * teams.abreast >= BLOCK_THREADS || teams.abreast > 1 {
            teams.unrolled_steps = teams.unrolled_steps.max(STEPS_IN_FLIGHT);
        }
        Loops {
            axes,
            threads: teams.lanes
                * teams.abreast
                * ceil_div(FEWEST_THREADS, teams.lanes * teams.abreast),
            unroll: UNROLL,
            form: Form::Teams(teams),
        }
    }
}

fn teams(lanes: i64, abreast: i64, tile: [i64; 2]) -> Teams {
    Teams {
        lanes,
        cluster: 1,
        abreast,
        tile,
        unrolled_steps: 1,
    }
}

fn power_of_two_from(count: i64) -> i64 {
    (count.max(1) as u64).next_power_of_two() as i64
}

/// One of a few simple schedules, for work too small to gain from a search.
pub fn plain(pattern: &Pattern) -> Vec<Candidate> {
    let mut rows = Rows::of(pattern);
    rows.others.append(&mut rows.taps);
    let lanes = match pattern.graph.points(&rows.walked) {
        terms if terms <= MOST_STEPS * WARP => WARP,
        terms if terms <= 2 * MOST_STEPS * PLAIN_LANES => PLAIN_LANES,
        _ => BLOCK_THREADS,
    };
    let schedule = rows.schedule(pattern, 1, teams(lanes, 1, [1, 1]));
    let knobs = [0; 6];
    vec![Candidate { knobs, schedule }]
}

pub fn candidates(pattern: &Pattern, largest_cluster: i64) -> Vec<Candidate> {
    let graph = pattern.graph;
    let rows = Rows::of(pattern);
    let terms = graph.points(&rows.walked);
    let sliding = rows.walked.len() > 1 && !rows.taps.is_empty();
    let has_sums = !pattern.group.on_chip.is_empty();
    let has_passes = has_sums && pattern.group.serial.is_none();
    let tensors = distinct(pattern.heavy.iter().map(|load| load.tensor)).len() as i64;
    let is_long = !sliding && has_passes && terms.saturating_mul(tensors) > HELD_BY_A_BLOCK;
    let mut all = Vec::new();
    let mut add = |knobs: [usize; 4], row_tile: i64, teams: Teams| {
        let points = graph.points(&rows.taps) * row_tile * teams.tile[0] * teams.tile[1];
        if points <= MOST_READS && teams.lanes * teams.abreast <= BLOCK_THREADS * teams.cluster {
            all.push(Candidate {
                knobs: [knobs[0], knobs[1], knobs[2], knobs[3], 0, 0],
                schedule: rows.schedule(pattern, row_tile, teams),
            });
        }
    };
    if rows.abreast || rows.crossed {
        let count = graph.points(&rows.others);
        let vector = gcd(count, pattern.width);
        let tiles = match (sliding, rows.crossed) {
            (true, _) => SLIDING_ABREAST.to_vec(),
            (_, true) => {
                distinct([2, 4, 1].map(|halves| [1, gcd(terms, pattern.width * halves / 2)]))
            }
            _ if rows.taps.iter().any(|&var| pattern.is_tap(var)) => vec![[1, 4], [1, 8], [1, 1]],
            _ => vec![[1, 1]],
        };
        for (first, row_tile) in distinct([vector, (vector / 2).max(1), 1])
            .into_iter()
            .enumerate()
        {
            // The best team for single rows is seldom the best for vectors of them.
            let family = 1 + usize::from(row_tile == 1);
            let widest = power_of_two_from(count / row_tile).min(WARP);
            let shapes = ABREAST.map(|(abreast, lanes)| (abreast.min(widest), lanes));
            for (second, (abreast, lanes)) in distinct(shapes).into_iter().enumerate() {
                for (third, &tile) in tiles.iter().enumerate() {
                    let mut shape = teams(lanes, abreast, tile);
                    let steps = ceil_div(terms, lanes * tile[0] * tile[1]);
                    if has_passes && !sliding && steps * row_tile * tile[1] <= HELD_ELEMENTS[1] {
                        shape.unrolled_steps = steps;
                    }
                    if lanes <= power_of_two_from(terms) {
                        add([family, second, first, third], row_tile, shape);
                    }
                }
            }
        }
    }
    if rows.abreast {
        return all;
    }
    let vector = pattern.width;
    let has_maps = (pattern.group.sinks.iter()).any(|sink| !sink.within.is_empty());
    let mut tiles = vec![[1, gcd(terms, vector)]];
    if terms >= SHORTEST_PEELED * vector {
        tiles.insert(0, [1, vector]);
    }
    // Half vectors may fill whole warps, where whole ones would leave lanes idle.
    if !sliding && has_sums && terms % (WARP * vector) == WARP * vector / 2 {
        tiles.push([1, (vector / 2).max(1)]);
    }
    // A row of several runs of memory has only the vectors that each run has.
    let run = rows.run(pattern);
    tiles.extend((!sliding && 1 < run && run < terms).then(|| [1, gcd(run, vector)]));
    if sliding {
        tiles.extend([[2, vector], [4, vector]].into_iter().chain(SLIDING));
        // A map that joins the walk needs registers for its own window.
        tiles.retain(|[height, width]| !has_maps || height * width <= 2 * vector);
    }
    if !sliding && rows.shares_downwards(pattern) {
        tiles.extend([[2, vector], [4, vector.min(4)]]);
    }
    if rows.turned {
        tiles.splice(
            0..0,
            [
                [vector, vector],
                [2 * vector, vector / 2],
                [2 * vector, vector],
                [vector, vector / 2],
            ],
        );
    }
    for (first, tile) in distinct(tiles).into_iter().enumerate() {
        let positions = ceil_div(terms, tile[0] * tile[1]);
        let per_lane = STEPS.map(|steps| power_of_two_from(ceil_div(positions, steps)));
        let for_long_rows = LOOPING_LANES
            .into_iter()
            .filter(|&lanes| lanes * MOST_STEPS < positions);
        let in_a_block = per_lane.map(|lanes| lanes.min(BLOCK_THREADS)).into_iter();
        // Under a window, narrow teams that loop over a long row measure slower than they are rated.
        let fewest = match sliding && positions > 8 * WARP {
            true if has_maps => 4 * WARP,
            true => 2 * WARP,
            false => 1,
        };
        let in_a_block = in_a_block
            .chain(for_long_rows)
            .map(|lanes| (lanes.max(fewest), 1));
        let in_a_cluster = CLUSTERS.into_iter().filter(|&(lanes, cluster)| {
            is_long && cluster <= largest_cluster && 2 * lanes <= positions
        });
        // Whole warps that leave no lane idle, where no power of two does.
        let whole_warps = EXACT_STEPS
            .into_iter()
            .filter(|steps| positions % (steps * WARP) == 0 && positions / WARP > *steps);
        let exact = whole_warps
            .map(|steps| (positions / steps, 1))
            .filter(|_| !sliding && has_sums);
        let shapes = distinct(in_a_block.chain(in_a_cluster).chain(exact));
        for (second, (lanes, cluster)) in shapes.into_iter().enumerate() {
            let shape = Teams {
                cluster,
                ..teams(lanes, 1, tile)
            };
            add([0, second, first, 0], 1, shape);
            let unrolled_steps = ceil_div(positions, lanes);
            let held = unrolled_steps * tile[0] * tile[1];
            // A narrower team does better to take more lanes than to hold more.
            let is_wide = lanes >= FEWEST_THREADS;
            if !sliding && is_wide && held > HELD_ELEMENTS[0] && held <= HELD_ELEMENTS[1] {
                let holding = Teams {
                    unrolled_steps,
                    ..shape
                };
                add([0, second, first, 1], 1, holding);
            }
        }
    }
    all
}
