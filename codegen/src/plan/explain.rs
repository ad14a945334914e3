//! A plan in words.

use super::forecast::{Forecast, KernelForecast};
use crate::ir::{Graph, Interval, Program, TensorId};
use crate::kernel::{Kernel, Statement, flattened};
use crate::plan::Plan;
use crate::schedule::form::{Drain, Form, Loops};
use crate::schedule::group::Group;
use crate::schedule::sort::{Pass, Sorting};
use crate::schedule::{Memory, Request, Schedule, Step};
use crate::target::VECTOR_BYTES;

/// Below this many bytes a kernel's time is that of its launch, and no advice would help.
const WORTH_ADVICE: f64 = 4e6;

pub fn amount(bytes: f64) -> String {
    match bytes {
        ..1e3 => format!("{bytes} B"),
        ..1e6 => format!("{:.1} kB", bytes / 1e3),
        ..1e9 => format!("{:.1} MB", bytes / 1e6),
        _ => format!("{:.2} GB", bytes / 1e9),
    }
}

pub fn time(microseconds: f64) -> String {
    match microseconds {
        ..10.0 => format!("{microseconds:.1} µs"),
        _ => format!("{microseconds:.0} µs"),
    }
}

fn count(number: f64) -> String {
    match number {
        ..1e6 => format!("{number:.0}"),
        ..1e9 => format!("{:.1} M", number / 1e6),
        _ => format!("{:.1} G", number / 1e9),
    }
}

pub fn tensor(graph: &Graph, id: TensorId) -> String {
    let tensor = graph.tensor(id);
    format!("`{}` ({} {:?})", tensor.name, tensor.dtype, tensor.shape)
}

fn product(sizes: impl Iterator<Item = i64>) -> String {
    let sizes: Vec<String> = sizes.filter(|&n| n > 1).map(|n| n.to_string()).collect();
    if sizes.is_empty() {
        return "1".into();
    }
    sizes.join("×")
}

pub fn whole(plan: &Plan, forecast: &Forecast, request: &Request, paragraphs: &[String]) -> String {
    let mut text = format!(
        "{} for sm_{}, with {} of scratch. The floor is {}: each input read once and each output \
         written once.\n",
        match plan.launches.len() {
            1 => "1 launch".into(),
            count => format!("{count} launches"),
        },
        request.target.arch,
        amount(plan.scratch_bytes as f64),
        amount(plan.floor_bytes as f64),
    );
    text += &format!(
        "About {} in all, where its arithmetic and traffic need at least {}.\n",
        time(forecast.microseconds()),
        time(forecast.least_microseconds),
    );
    if request.generic {
        text += "Sizes are passed at launch, so other shapes share these kernels.\n";
    }
    for (position, paragraph) in paragraphs.iter().enumerate() {
        text += &format!("{}. {}\n", position + 1, paragraph.replace('\n', "\n   "));
    }
    text.extend(plan.warning.iter().map(|warning| format!("{warning}\n")));
    text
}

pub fn step(graph: &Graph, memory: &Memory, step: &Step, forecast: &KernelForecast) -> String {
    let schedule = match &step.schedule {
        Schedule::Loops(group, loops) => by_loops(graph, memory, group, loops, step),
        Schedule::Tiles(tiles) => {
            let names = tiles.writes().into_iter().map(|id| &*graph.tensor(id).name);
            format!(
                "{}: {}",
                Vec::from_iter(names).join(" and "),
                tiles.blocking
            )
        }
        Schedule::Chain(pass) => {
            let names = pass.writes().into_iter().map(|id| &*graph.tensor(id).name);
            format!("{}: {pass}", Vec::from_iter(names).join(" and "))
        }
        Schedule::Scan(scanning) => {
            let (blocks, threads) = step.kernel.geometry();
            let result = tensor(graph, scanning.scan.tensor);
            format!("Computes {result}.\nLaunches {blocks} × {threads} threads. {scanning}")
        }
        Schedule::Sort(sorting) => sort(sorting),
    };
    let arithmetic = [
        (forecast.arithmetic.multiply_adds, "multiply-adds"),
        (forecast.arithmetic.operations, "operations"),
    ];
    let parts = arithmetic.into_iter().filter(|&(number, _)| number > 0.0);
    let work: String = parts
        .map(|(n, unit)| format!("{} {unit} and ", count(n)))
        .collect();
    let (time, bytes) = (time(forecast.microseconds), amount(forecast.bytes));
    format!("{schedule}\nAbout {time}, for {work}{bytes} of traffic.")
}

/// What a launch computes, in a few words.
pub fn label(graph: &Graph, step: &Step) -> String {
    let written = match &step.schedule {
        Schedule::Loops(group, _) => return results(graph, group),
        Schedule::Tiles(tiles) => tiles.writes(),
        Schedule::Chain(pass) => pass.writes(),
        Schedule::Scan(scanning) => vec![scanning.scan.tensor],
        Schedule::Sort(Sorting {
            pass: Pass::Claim { table, .. },
            ..
        }) => vec![*table],
        Schedule::Sort(_) => return "a pass of a sort".into(),
    };
    Vec::from_iter(written.into_iter().map(|id| tensor(graph, id))).join(" and ")
}

fn results(graph: &Graph, group: &Group) -> String {
    let mut results: Vec<String> = group.writes().iter().map(|&t| tensor(graph, t)).collect();
    if results.len() < group.sinks.len() {
        results.push("checks on the data".into());
    }
    results.join(" and ")
}

fn sort(sorting: &Sorting) -> String {
    let bits = |shift: i64| format!("bits {shift} to {}", shift + sorting.radix.bits - 1);
    let keys = sorting.stretches * sorting.length;
    let work = match sorting.pass {
        Pass::Claim { .. } => return format!("Finds the last of {keys} entries at each place."),
        Pass::Whole { key_bits, .. } => format!("sorts them by all {key_bits} bits"),
        Pass::Count { shift, .. } => format!("counts the values of {}", bits(shift)),
        Pass::Scan { .. } => "adds up the counts".into(),
        Pass::Distribute { shift, .. } => format!("orders them by {}", bits(shift)),
    };
    format!("A stable radix sort orders {keys} keys. This launch {work}.")
}

fn by_loops(graph: &Graph, memory: &Memory, group: &Group, loops: &Loops, step: &Step) -> String {
    let mut lines = vec![format!("Computes {}.", results(graph, group))];
    let mut on_chip: Vec<&str> = group
        .on_chip
        .iter()
        .map(|&t| &*graph.tensor(t).name)
        .collect();
    on_chip.sort_unstable();
    on_chip.dedup();
    if !on_chip.is_empty() {
        lines.push(format!("Keeps `{}` on chip.", on_chip.join("`, `")));
    }
    let Step { kernel, rating, .. } = step;
    let (blocks, threads) = kernel.geometry();
    let work = schedule(graph, group, loops);
    lines.push(format!("Launches {blocks} × {threads} threads. {work}"));
    let widths = widest_accesses(kernel);
    let accesses = widths
        .iter()
        .map(|&(id, bytes)| format!("`{}` by {bytes}", graph.tensor(id).name));
    lines.push(format!(
        "Bytes an access: {}.",
        accesses.collect::<Vec<_>>().join(", ")
    ));
    if rating.bytes >= WORTH_ADVICE {
        lines.extend(
            widths
                .iter()
                .filter_map(|&(id, _)| advice(graph, memory, id)),
        );
        if rating.arithmetic_bound {
            lines.push("Arithmetic, more than memory, limits this kernel.".into());
        }
    }
    lines.join("\n")
}

fn schedule(graph: &Graph, group: &Group, schedule: &Loops) -> String {
    let tile = product(schedule.axes.iter().map(|axis| axis.tile));
    match &schedule.form {
        Form::Threads { run: None } => format!("Each computes a tile of {tile}."),
        Form::Threads { run: Some(run) } => {
            format!("Each transposes a tile of {tile} in registers, {run} abreast.")
        }
        Form::Teams(teams) => {
            let steps = group.serial.map_or(String::new(), |var| {
                format!(", and keeps column sums over {} rows", graph.extent(var))
            });
            let placing = match teams.cluster {
                1 => format!("{} abreast", teams.abreast),
                blocks => format!("clusters of {blocks} blocks"),
            };
            format!(
                "Teams of {} ({placing}) each take a tile of {tile} rows, {} terms a step{steps}.",
                teams.lanes,
                product(teams.tile.into_iter()),
            )
        }
        Form::Blocks(blocks) => {
            let spans = product(blocks.spans.iter().copied());
            let input = blocks.staged.map_or(String::new(), |staged| {
                format!(
                    ", from a tile of `{}` in shared memory",
                    graph.tensor(staged).name
                )
            });
            let output = match blocks.drain {
                Drain::Direct => "",
                Drain::Aligned => ", staged in shared memory and stored aligned",
                Drain::Transposed { .. } => ", transposed through shared memory",
            };
            format!("Each block computes a box of {spans} in tiles of {tile}{input}{output}.")
        }
    }
}

/// For each tensor, the most bytes that one access to it moves.
fn widest_accesses(kernel: &Kernel) -> Vec<(TensorId, usize)> {
    let accesses = flattened(&kernel.body)
        .into_iter()
        .filter_map(Statement::global_access);
    let bytes = |(id, len): (TensorId, usize)| (id, len * kernel.graph.tensor(id).dtype.size());
    let mut widths: Vec<(TensorId, usize)> = accesses.map(bytes).collect();
    widths.sort_by_key(|&(tensor, bytes)| (tensor, std::cmp::Reverse(bytes)));
    widths.dedup_by_key(|&mut (tensor, _)| tensor);
    widths
}

/// The shortest step between two elements of a tensor, if it has two.
pub fn nearest_stride(graph: &Graph, memory: &Memory, id: TensorId) -> Option<i64> {
    let strides = memory.layout(graph, id).strides.into_iter();
    let axes = strides.zip(&graph.tensor(id).shape);
    let moving = axes.filter(|&(stride, &size)| stride > 0 && size > 1);
    moving.map(|(stride, _)| stride).min()
}

/// What the caller could change about a tensor's layout to get wider accesses.
fn advice(graph: &Graph, memory: &Memory, id: TensorId) -> Option<String> {
    let name = &graph.tensor(id).name;
    if nearest_stride(graph, memory, id)? > 1 {
        Some(format!(
            "No axis of `{name}` has stride 1, so most of each cache line goes unused; a dense \
             copy would be faster to reuse."
        ))
    } else if (memory.layout(graph, id).alignment as i64) < VECTOR_BYTES {
        Some(format!(
            "`{name}` starts off a {VECTOR_BYTES}-byte boundary, which keeps its accesses narrow; \
             start the view on one."
        ))
    } else {
        None
    }
}

/// What became of the names in `dynamic(..)`.
pub fn dynamic(program: &Program) -> Vec<String> {
    let (graph, dynamic) = (&program.graph, &program.dynamic);
    let lengths = dynamic.lengths.iter().map(|(name, length)| {
        let Interval { low, high } = graph.range(*length);
        match graph.known_multiple(*length) {
            _ if low == high => format!("`{name}` is {low}, which is a class by itself"),
            1 => format!("`{name}` is passed at launch, and may be {low} to {high}"),
            k => format!(
                "`{name}` is passed at launch, and may be a multiple of {k} from {low} to {high}"
            ),
        }
    });
    let baked = dynamic.baked.iter();
    let baked = baked.map(|name| {
        format!("`{name}` is baked in, though it is `dynamic`: the op needs its value")
    });
    lengths.chain(baked).collect()
}
