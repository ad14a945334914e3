//! Candidates in which each thread computes a tile in registers.

use super::pattern::{Pattern, UNROLL};
use super::{Candidate, staged};
use crate::ir::{Var, gcd};
use crate::schedule::form::{Axis, Form, LONGEST_UNROLLED, Loops};

/// The most points in a tile, and the most reads that they may unroll to.
const MOST_POINTS: i64 = 200;
pub const MOST_READS: i64 = 1600;
const SHARED_WINDOWS: i64 = 5;

/// A nest of axes whose tiles are still to be chosen.
#[derive(Clone)]
pub struct Nest {
    /// Unrolled whole.
    pub windows: Vec<Var>,
    /// The other rows, the fastest last.
    pub runs: Vec<Vec<Var>>,
}

impl Nest {
    pub fn new(pattern: &Pattern, order: &[Var], windows: &[Var]) -> Nest {
        let mut rest = order.to_vec();
        rest.retain(|var| !windows.contains(var));
        Nest {
            windows: windows.to_vec(),
            runs: pattern.runs(&rest),
        }
    }

    /// The axes, with the last `merged` runs as one, tiled by `width`.
    pub fn axes(&self, pattern: &Pattern, merged: usize, width: i64) -> Vec<Axis> {
        let whole = |&var: &Var| Axis::new(&[var], pattern.graph.extent(var));
        let (outer, inner) = self
            .runs
            .split_at(self.runs.len() - merged.min(self.runs.len()));
        let windows = self.windows.iter().map(whole);
        let axes = windows.chain(outer.iter().map(|run| Axis::new(run, 1)));
        axes.chain([Axis::new(&inner.concat(), width)]).collect()
    }

    /// The ways to tile the fastest axis, as runs merged and width, the likeliest first.
    fn widths(&self, pattern: &Pattern) -> Vec<(usize, i64)> {
        let Some(&fastest) = self.runs.last().and_then(|run| run.last()) else {
            return vec![(1, 1)];
        };
        let graph = pattern.graph;
        let (period, reuses) = (pattern.period(fastest), pattern.reuses(fastest));
        let extent = |merged: usize| graph.points(&self.runs[self.runs.len() - merged..].concat());
        let vector = pattern.width;
        let mut ways = Vec::new();
        // A thread's two vectors each fill half of their sectors, so they must have work to share.
        let double = if reuses || pattern.unrolled_reads > 1 {
            2 * vector
        } else {
            vector
        };
        for wanted in [vector, vector / 2, double, vector / 4, 1] {
            let width = wanted.max(1) / gcd(wanted.max(1), period) * period;
            if extent(1) % width == 0 {
                ways.push((1, width));
                continue;
            }
            if reuses && width <= extent(1) && wanted <= 4 {
                ways.push((1, width));
            }
            // Rows that no vector divides are merged until one does, or until all are.
            let divisible =
                (2..self.runs.len()).find(|&merged| extent(merged) % wanted.max(1) == 0);
            if wanted > 1 && wanted <= vector {
                ways.push((divisible.unwrap_or(self.runs.len()), wanted));
            }
        }
        ways.push((1, 1));
        distinct(ways)
    }
}

pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

/// The tiles worth trying on an axis along which neighbours share reads.
pub fn heights(pattern: &Pattern, axis: &Axis) -> Vec<i64> {
    let period = axis.vars.last().map_or(1, |&var| pattern.period(var));
    let heights = [2 * period, period, 4 * period, 8 * period, 1, 16].into_iter();
    // Windows of a stage that stays on chip are computed again by each tile that meets them.
    let tallest = if pattern.group.on_chip.is_empty() {
        9
    } else {
        16
    };
    distinct(heights.filter(|&height| height <= axis.extent(pattern.graph).min(tallest)))
}

/// The axes other than the last along which neighbours share reads, the fastest first.
pub fn reusing_axes(pattern: &Pattern, axes: &[Axis]) -> Vec<usize> {
    let reuses =
        |&at: &usize| axes[at].tile == 1 && axes[at].vars.iter().any(|&v| pattern.reuses(v));
    (0..axes.len() - 1).rev().filter(reuses).collect()
}

/// A schedule, unless its tile is too large.
pub fn sized(pattern: &Pattern, axes: Vec<Axis>, form: Form) -> Option<Loops> {
    let points: i64 = axes.iter().map(|axis| axis.tile).product();
    // The points of a tile share most windows of a stage that is kept on chip.
    let sharing = if pattern.group.on_chip.is_empty() {
        1
    } else {
        SHARED_WINDOWS
    };
    let reads = points * pattern.unrolled_reads;
    let unroll = if reads / sharing <= MOST_READS {
        UNROLL
    } else {
        LONGEST_UNROLLED
    };
    let is_short = unroll == UNROLL || sharing == 1 && points * unroll <= MOST_READS / 2;
    (points == 1 || points <= MOST_POINTS && is_short).then_some(Loops {
        axes,
        // Threads that hold many registers pack better in small blocks.
        threads: if reads >= 64 { 128 } else { 256 },
        unroll,
        form,
    })
}

/// One simple schedule, for work too small to gain from a search. A generic kernel takes single
/// points, which gives one text for all sizes.
pub fn plain(pattern: &Pattern, single_points: bool) -> Vec<Candidate> {
    let nest = Nest::new(pattern, &pattern.output_order(), &[]);
    let mut axes = nest.axes(pattern, 1, 1);
    if let Some(last) = axes
        .last_mut()
        .filter(|_| !single_points && pattern.unrolled_reads <= 4)
    {
        last.tile = gcd(last.extent(pattern.graph), pattern.width);
    }
    let schedule = sized(pattern, axes, Form::Threads { run: None });
    let knobs = [0; 6];
    Vec::from_iter(schedule.map(|schedule| Candidate { knobs, schedule }))
}

/// The few candidates for a generic kernel, so that many sizes come to the same one.
pub fn steady(pattern: &Pattern) -> Vec<Candidate> {
    let mut all = register_tiles(pattern);
    let windows = all.first().map(|first| first.knobs[0]);
    let graph = pattern.graph;
    all.retain(|Candidate { knobs, schedule }| {
        let last = &schedule.axes[schedule.axes.len() - 1];
        let whole =
            last.extent(graph) % last.tile == 0 || last.vars.len() == pattern.group.rows.len();
        let turns = matches!(schedule.form, Form::Threads { run: Some(_) });
        whole && (Some(knobs[0]) == windows || turns || pattern.stores_little())
    });
    all
}

pub fn candidates(pattern: &Pattern) -> Vec<Candidate> {
    let mut all = register_tiles(pattern);
    let first_free = all.last().map_or(0, |last| last.knobs[0] + 1);
    all.extend(staged::candidates(pattern, first_free));
    all
}

fn register_tiles(pattern: &Pattern) -> Vec<Candidate> {
    let mut all = Vec::new();
    let mut family = 0;
    for windows in pattern.window_choices() {
        let by_output = Nest::new(pattern, &pattern.output_order(), &windows);
        let by_input = Nest::new(pattern, &pattern.input_order(), &windows);
        let crossing = crossing_run(pattern, &by_output);
        let differs = by_input.runs != by_output.runs;
        add_family(pattern, &by_output, family, &mut all);
        if crossing.is_some() || (differs && pattern.stores_little()) {
            add_family(pattern, &by_input, family + 1, &mut all);
        }
        if let Some(crossing) = crossing {
            add_transposes(pattern, &by_output, crossing, family + 2, &mut all);
        }
        family += 3;
    }
    all
}

/// The run along which the largest input is contiguous, if the output's fastest strides across it.
pub fn crossing_run(pattern: &Pattern, nest: &Nest) -> Option<usize> {
    let main = pattern
        .loads
        .first()
        .filter(|main| main.bytes >= pattern.bytes / 16)?;
    let stride = |run: &Vec<Var>| {
        run.last()
            .map_or(0.0, |&var| main.stride(pattern.graph, var))
    };
    let strides: Vec<f64> = nest.runs.iter().map(stride).collect();
    let (&last, outer) = strides.split_last()?;
    let moving = (0..outer.len()).filter(|&run| outer[run] > 0.0);
    moving
        .min_by(|&a, &b| outer[a].total_cmp(&outer[b]))
        .filter(|&run| outer[run] * 4.0 <= last)
}

fn add_family(pattern: &Pattern, nest: &Nest, family: usize, all: &mut Vec<Candidate>) {
    for (way, (merged, width)) in nest.widths(pattern).into_iter().enumerate() {
        let axes = nest.axes(pattern, merged, width);
        let reusing = reusing_axes(pattern, &axes);
        let options = |rank: usize| match reusing.get(rank) {
            Some(&at) => heights(pattern, &axes[at])
                .into_iter()
                .map(|tile| Some((at, tile)))
                .collect(),
            None => vec![None],
        };
        // An axis that shares no reads still shares arithmetic, and puts more reads in flight.
        let spare = (nest.windows.len()..axes.len() - 1)
            .rev()
            .filter(|at| !reusing.contains(at));
        let shares = |at: usize| pattern.shares_terms(&axes[at].vars);
        let spare = spare.min_by_key(|&at| (!shares(at), pattern.costly_steps(&axes[at].vars)));
        let is_shared = spare.is_some_and(shares);
        let spares = [1, 2, 4, 8].map(|tile| spare.map(|at| (at, tile)));
        for (first, height) in options(0).into_iter().enumerate() {
            for (second, depth) in options(1).into_iter().enumerate() {
                for (third, planes) in distinct(spares).into_iter().enumerate() {
                    let mut axes = axes.clone();
                    for (at, tile) in [height, depth, planes].into_iter().flatten() {
                        axes[at].tile = tile;
                    }
                    let points: i64 = axes.iter().map(|axis| axis.tile).product();
                    let fits = axes
                        .iter()
                        .all(|axis| axis.tile <= axis.extent(pattern.graph).max(width));
                    if fits && (third == 0 || is_shared || points * pattern.unrolled_reads <= 64) {
                        let knobs = [family, way, first, second, third, 0];
                        let schedule = sized(pattern, axes, Form::Threads { run: None });
                        all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
                    }
                }
            }
        }
    }
}

/// Tiles that are read as vectors along one axis and written as vectors along another.
fn add_transposes(
    pattern: &Pattern,
    nest: &Nest,
    crossing: usize,
    family: usize,
    all: &mut Vec<Candidate>,
) {
    let mut nest = nest.clone();
    let across = nest.runs.remove(crossing);
    nest.runs.insert(nest.runs.len() - 1, across);
    let axes = nest.axes(pattern, 1, 1);
    let last = axes.len() - 1;
    let tiles = |at: usize| {
        let widest = gcd(axes[at].extent(pattern.graph), pattern.width);
        distinct([widest, pattern.width / 2])
    };
    for (first, along) in tiles(last).into_iter().enumerate() {
        for (second, across) in tiles(last - 1).into_iter().enumerate() {
            for (third, run) in [8, 4].into_iter().enumerate() {
                let mut axes = axes.clone();
                (axes[last].tile, axes[last - 1].tile) = (along, across);
                let knobs = [family, first, second, third, 0, 0];
                let schedule = sized(pattern, axes, Form::Threads { run: Some(run) });
                all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
            }
        }
    }
}
