//! Candidates in which a block stages its input or its output in shared memory.

use super::Candidate;
use super::maps::{Nest, crossing_run, distinct, heights, reusing_axes, sized};
use super::pattern::Pattern;
use crate::ir::{TensorId, ceil_div, gcd};
use crate::schedule::access::Access;
use crate::schedule::form::{Axis, Blocks, Drain, Form, Loops};

/// The most points of an image that one thread takes.
const LARGEST_PLANE: i64 = 81;

pub fn candidates(pattern: &Pattern, family: usize) -> Vec<Candidate> {
    let mut all = Vec::new();
    let windows = pattern.window_choices().swap_remove(0);
    let nest = Nest::new(pattern, &pattern.output_order(), &windows);
    if nest.runs.is_empty() {
        return all;
    }
    if let (Some(store), [_]) = (&pattern.store, &pattern.group.sinks[..]) {
        add_aligned(pattern, store, &nest, family, &mut all);
        add_transposed(pattern, &nest, family + 1, &mut all);
        add_planes(pattern, family + 3, &mut all);
    }
    add_halos(pattern, &nest, family + 2, &mut all);
    all
}

/// The largest span up to `most` that cuts `extent` into nearly equal boxes of whole tiles.
fn even_span(extent: i64, most: i64, tile: i64) -> i64 {
    let tiles = ceil_div(extent, tile);
    let boxes = ceil_div(tiles, (most / tile).max(1));
    (ceil_div(tiles, boxes) * tile).min(extent)
}

fn in_blocks(pattern: &Pattern, axes: Vec<Axis>, blocks: Blocks) -> Option<Loops> {
    let tiles = axes
        .iter()
        .zip(&blocks.spans)
        .map(|(axis, &span)| ceil_div(span, axis.tile));
    let tiles: i64 = tiles.product();
    let mut schedule = sized(pattern, axes, Form::Blocks(blocks))?;
    // The block's threads take the tiles in as few, and as full, rounds as they can.
    let per_round = ceil_div(tiles, ceil_div(tiles, 256));
    schedule.threads = (ceil_div(per_round, 32) * 32).max(64);
    Some(schedule)
}

/// The spans of a box that is one run of at most `room` points. `order` lists its axes, the fastest first.
fn run_spans(pattern: &Pattern, axes: &mut [Axis], order: &[usize], mut room: i64) -> Vec<i64> {
    let mut spans = Vec::from_iter(axes.iter().map(|axis| axis.tile));
    for &at in order {
        let extent = axes[at].extent(pattern.graph);
        axes[at].tile = axes[at].tile.min(room.max(1));
        spans[at] = even_span(extent, room, axes[at].tile);
        room = if spans[at] == extent {
            room / extent
        } else {
            0
        };
    }
    spans
}

fn stored_aligned(
    pattern: &Pattern,
    axes: &[Axis],
    spans: &[i64],
    staged: Option<TensorId>,
) -> Option<Loops> {
    let blocks = Blocks {
        spans: spans.to_vec(),
        staged,
        drain: Drain::Aligned,
    };
    in_blocks(pattern, axes.to_vec(), blocks)
}

/// For rows that vectors do not divide: a box that is one run of the output.
fn add_aligned(
    pattern: &Pattern,
    store: &Access,
    nest: &Nest,
    family: usize,
    all: &mut Vec<Candidate>,
) {
    let graph = pattern.graph;
    let mut axes = nest.axes(pattern, 1, 1);
    let stride = |axis: &Axis| {
        axis.vars
            .last()
            .map_or(0.0, |&var| store.stride(graph, var))
    };
    let last = axes.len() - 1;
    let row_bytes = axes[last].extent(graph) * stride(&axes[last]) as i64 * store.element_bytes;
    let crossing = crossing_run(pattern, nest);
    if (row_bytes % 16 == 0 || last == 0) && crossing.is_none() {
        return;
    }
    if let Some(run) = crossing {
        let across = axes.remove(nest.windows.len() + run);
        axes.push(across);
    }
    let mut by_output: Vec<usize> = (0..axes.len()).collect();
    by_output.sort_by(|&a, &b| stride(&axes[a]).total_cmp(&stride(&axes[b])));
    let period = axes[last].vars.last().map_or(1, |&var| pattern.period(var));
    let reusing = reusing_axes(pattern, &axes).first().copied();
    let heights = reusing.map_or(vec![1], |at| heights(pattern, &axes[at]));
    let vector = gcd(axes[last].extent(graph), pattern.width);
    let widths = distinct([period, crossing.map_or(period, |_| vector)]);
    let main = (pattern.loads.first()).filter(|main| main.bytes >= pattern.bytes / 4);
    let stagings = distinct([None, main.map(|main| main.tensor)]);
    for (first, box_bytes) in [16 << 10, 40 << 10, 8 << 10].into_iter().enumerate() {
        for (second, &height) in heights.iter().enumerate() {
            for (third, &width) in widths.iter().enumerate() {
                let mut axes = axes.clone();
                axes[last].tile = width;
                reusing.into_iter().for_each(|at| axes[at].tile = height);
                let room = box_bytes / store.element_bytes;
                let spans = run_spans(pattern, &mut axes, &by_output, room);
                for (fourth, &staged) in stagings.iter().enumerate() {
                    let knobs = [family, fourth, first, second, third, 0];
                    let schedule = stored_aligned(pattern, &axes, &spans, staged);
                    all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
                }
            }
        }
    }
}

/// For tiny images: a thread takes one whole, and so knows which taps lie outside it.
fn add_planes(pattern: &Pattern, family: usize, all: &mut Vec<Candidate>) {
    let (graph, order) = (pattern.graph, pattern.output_order());
    let first = order.iter().position(|&var| pattern.reuses(var));
    let (Some(main), Some(first @ 1..)) = (pattern.loads.first(), first) else {
        return;
    };
    if graph.points(&order[first..]) > LARGEST_PLANE {
        return;
    }
    let tile = |at: usize| {
        if at < first {
            1
        } else {
            graph.extent(order[at])
        }
    };
    let mut axes = Vec::from_iter((0..order.len()).map(|at| Axis::new(&order[at..=at], tile(at))));
    let images = Vec::from_iter((0..first).rev());
    for (setting, room) in [128, 64].into_iter().enumerate() {
        let spans = run_spans(pattern, &mut axes, &images, room);
        let schedule = stored_aligned(pattern, &axes, &spans, Some(main.tensor));
        let knobs = [family, setting, 0, 0, 0, 0];
        all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
    }
}

/// For an input and an output that run along different axes: a rectangle of both.
fn add_transposed(pattern: &Pattern, nest: &Nest, family: usize, all: &mut Vec<Candidate>) {
    let Some(run) = crossing_run(pattern, nest) else {
        return;
    };
    let graph = pattern.graph;
    let mut axes = nest.axes(pattern, 1, 1);
    let across = axes.remove(nest.windows.len() + run);
    axes.push(across);
    let (read, written) = (axes.len() - 1, axes.len() - 2);
    let windows = graph.points(&nest.windows);
    let side = 16 * pattern.width;
    let boxes = [(64, 64), (32, 32), (side, 32), (32, side)];
    for (first, (read_span, written_span)) in distinct(boxes).into_iter().enumerate() {
        for (second, widest) in distinct([pattern.width, 2, 1]).into_iter().enumerate() {
            let mut axes = axes.clone();
            axes[read].tile = gcd(axes[read].extent(graph), widest);
            let width = gcd(axes[written].extent(graph), widest);
            let mut spans: Vec<i64> = axes.iter().map(|axis| axis.tile).collect();
            let read_span = if windows > 4 {
                read_span / 2
            } else {
                read_span
            };
            spans[read] = even_span(axes[read].extent(graph), read_span, 8);
            spans[written] = even_span(axes[written].extent(graph), written_span, 8);
            let blocks = Blocks {
                spans,
                staged: None,
                drain: Drain::Transposed { width },
            };
            let knobs = [family, first, second, 0, 0, 0];
            let schedule = in_blocks(pattern, axes, blocks);
            all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
        }
    }
}

/// For a window that many outputs share: the box's input, with its halo, is read once.
fn add_halos(pattern: &Pattern, nest: &Nest, family: usize, all: &mut Vec<Candidate>) {
    let graph = pattern.graph;
    let axes = nest.axes(pattern, 1, 1);
    let last = axes.len() - 1;
    let reusing = reusing_axes(pattern, &axes).first().copied();
    let (Some(main), Some(rows)) = (pattern.loads.first(), reusing) else {
        return;
    };
    let elements = main.bytes / main.element_bytes;
    if pattern.work / 4 < elements {
        return;
    }
    let period = axes[last].vars.last().map_or(1, |&var| pattern.period(var));
    let widths = distinct([4, pattern.width, 1].map(|width| width / gcd(width, period) * period));
    for (first, &width) in widths.iter().enumerate() {
        for (second, height) in heights(pattern, &axes[rows]).into_iter().enumerate() {
            let mut axes = axes.clone();
            (axes[last].tile, axes[rows].tile) = (width, height);
            let mut spans: Vec<i64> = axes.iter().map(|axis| axis.tile).collect();
            // About one tile for each thread, in a box that is not too thin for its halo.
            let mut room = if width == 1 { 1024 } else { 256 };
            for at in (nest.windows.len()..axes.len()).rev().take(3) {
                let tiles = if at == last { room / 8 } else { room };
                spans[at] = even_span(axes[at].extent(graph), tiles * axes[at].tile, axes[at].tile);
                room /= ceil_div(spans[at], axes[at].tile);
            }
            let blocks = Blocks {
                spans,
                staged: Some(main.tensor),
                drain: Drain::Direct,
            };
            let knobs = [family, first, second, 0, 0, 0];
            let schedule = in_blocks(pattern, axes, blocks);
            all.extend(schedule.map(|schedule| Candidate { knobs, schedule }));
        }
    }
}
