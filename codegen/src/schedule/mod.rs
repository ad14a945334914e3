//! Deciding which kernels compute a program, and how each spreads its work over threads.

pub mod access;
pub mod chain;
mod choose;
pub mod cost;
pub mod form;
mod fuse;
pub mod group;
mod joins;
mod memory;
pub mod product;
mod request;
pub mod scan;
pub mod sort;
mod turns;
mod writes;

pub use choose::Choice;
pub use cost::Rating;
pub use memory::{Buffer, Memory};
pub use request::{Layout, Request};

use rustc_hash::FxHashMap;

use crate::DType;
use crate::ir::{Graph, Program, TensorId};
use crate::target::{Target, VECTOR_BYTES};
use crate::{lower, transform};
use form::{Form, Loops};
use fuse::{LongRows, Work};
use group::{Group, Sink};
use product::{Claim, Tiles};
use sort::Sorting;

/// All that lowering needs to make one kernel, as plain data.
#[derive(Clone, Debug)]
pub enum Schedule {
    /// Maps and reductions, element by element.
    Loops(Group, Loops),
    /// A matrix product, in tiles that pass through shared memory.
    Tiles(Box<Tiles>),
    /// Reductions of a product that stays on chip.
    Chain(Box<chain::Pass>),
    Scan(Box<scan::Scanning>),
    Sort(Sorting),
}

/// One launch.
pub type Step = Choice<Schedule>;

/// A program with every decision made but the text of its kernels.
pub struct Scheduled {
    pub program: Program,
    pub memory: Memory,
    pub steps: Vec<Step>,
}

/// Beside kernels of parts, those that hold long rows take about this much longer than their rating:
/// in a block, and in a cluster.
const LONG_ROWS_BIAS: [f64; 2] = [1.05, 1.15];

pub fn schedule(program: &Program, request: &Request) -> Result<Scheduled, String> {
    let on_chip = schedule_with(program, request, LongRows::OnChip)?;
    if request.choice.is_some() || !on_chip.holds_long_rows() {
        return Ok(on_chip);
    }
    // The two order their sums differently, so the verdict must not depend on `generic`.
    let in_parts = schedule_with(program, request, LongRows::InParts)?;
    let specialised = Request {
        generic: false,
        ..request.clone()
    };
    let is_faster = match request.generic {
        true => schedule_with(program, &specialised, LongRows::InParts)?.beats(&schedule_with(
            program,
            &specialised,
            LongRows::OnChip,
        )?),
        false => in_parts.beats(&on_chip),
    };
    Ok(if is_faster { in_parts } else { on_chip })
}

impl Scheduled {
    fn cycles(&self) -> f64 {
        self.steps
            .iter()
            .map(|step| step.rating.cycles + cost::BETWEEN_KERNELS)
            .sum()
    }

    fn beats(&self, on_chip: &Scheduled) -> bool {
        let has_clusters = on_chip.steps.iter().any(|step| step.kernel.cluster > 1);
        self.cycles() < LONG_ROWS_BIAS[usize::from(has_clusters)] * on_chip.cycles()
    }

    fn holds_long_rows(&self) -> bool {
        let graph = &self.program.graph;
        self.steps.iter().any(|step| match &step.schedule {
            Schedule::Loops(
                group,
                Loops {
                    form: Form::Teams(teams),
                    ..
                },
            ) if !group.on_chip.is_empty() => {
                let is_long =
                    |sink: &Sink| fuse::is_long(graph.points(&sink.within), teams.abreast == 1);
                group.sinks.iter().any(is_long)
            }
            _ => false,
        })
    }
}

fn schedule_with(
    program: &Program,
    request: &Request,
    long_rows: LongRows,
) -> Result<Scheduled, String> {
    let mut program = program.clone();
    if request.accumulate {
        separate_outputs_that_are_read(&mut program);
    } else {
        let is_dense =
            |(&output, layout)| Layout::contiguous(&program.graph.tensor(output).shape).eq(layout);
        let dense = Vec::from_iter(program.outputs.iter().zip(&request.outputs).map(is_dense));
        transform::saved::keep_factors_in_outputs(&mut program, |place| dense[place]);
    }
    transform::lengths::guard_counts(&mut program);
    let mut memory = Memory::new(&program, request);
    let results = program.keep_for_writes();
    let mut in_place = writes::groups(&mut program.graph, &program.writes);
    in_place
        .iter_mut()
        .for_each(|group| writes::take_checks(&mut program, group));
    let mut scans = scan::claims(&mut program, &memory, request.target);
    let is_untiled = request.choice == Some(Request::UNTILED);
    let passes = (!is_untiled).then(|| chain::claims(&mut program, &mut memory, request));
    let mut passes = passes.unwrap_or_default();
    let chained = Vec::from_iter(passes.iter().map(chain::Pass::writes));
    let claims =
        (!is_untiled).then(|| product::claims(&mut program, &mut memory, request, &chained));
    let claims = claims.into_iter().flatten();
    let mut claims: FxHashMap<TensorId, Claim> =
        claims.map(|claim| (claim.tensors[0], claim)).collect();
    let mut claimed = FxHashMap::default();
    for tensors in claims.values().map(|claim| &claim.tensors).chain(&chained) {
        claimed.extend(tensors.iter().map(|&tensor| (tensor, tensors.clone())));
    }
    let mut special = claimed.clone();
    special.extend(scans.keys().map(|&tensor| (tensor, vec![tensor])));
    let mut works = fuse::fuse(
        &mut program,
        &mut memory,
        request.target,
        &special,
        long_rows,
    );
    sort::take_sorted_keys(&mut program.graph, &memory, &mut works);
    debug_assert_eq!(program.verify(), Ok(()));
    program.graph.share();
    // A choice among matrix products leaves the kernels around them at their best.
    let request = &Request {
        choice: request.choice.filter(|_| claimed.is_empty() && !is_untiled),
        ..request.clone()
    };
    let (graph, mut steps) = (&mut program.graph, Vec::new());
    let winners = &mut choose::Winners::default();
    for work in works {
        match work {
            Work::Group(group) => steps.push(in_loops(graph, &memory, group, request, winners)?),
            Work::Whole(tensors)
                if let Some(at) = passes.iter().position(|pass| pass.writes() == tensors) =>
            {
                steps.push(passes.swap_remove(at).step(graph, &memory, request.target));
            }
            Work::Whole(tensors) if let Some(scan) = scans.remove(&tensors[0]) => {
                if let Some(relay) = &scan.relay {
                    let group = Group::clearing(graph, relay.board);
                    steps.push(in_loops(graph, &memory, group, request, winners)?);
                }
                steps.push(scan.step(graph, &memory, request.target));
            }
            Work::Whole(tensors) => match claims.remove(&tensors[0]) {
                Some(claim) => steps.extend(claim.steps(graph, &memory, request.target)),
                None => steps.extend(sort_steps(graph, &memory, &tensors, request.target)),
            },
        }
    }
    joins::join_where_faster(&mut program.graph, &memory, request, &mut steps, winners);
    program.outputs.truncate(results);
    for group in in_place {
        steps.push(in_loops(&program.graph, &memory, group, request, winners)?);
    }
    for step in &mut steps {
        if matches!(step.schedule, Schedule::Loops(..)) && !program.dynamic.lengths.is_empty() {
            lower::shorten(&mut step.kernel);
        }
    }
    turns::alternate_directions(&mut steps);
    Ok(Scheduled {
        program,
        memory,
        steps,
    })
}

fn in_loops(
    graph: &Graph,
    memory: &Memory,
    group: Group,
    request: &Request,
    winners: &mut choose::Winners,
) -> Result<Step, &'static str> {
    let choice = choose::choose(graph, memory, &group, request, winners);
    let choice = choice.ok_or("a stage is too large for one kernel's grid")?;
    Ok(choice.map(|loops| Schedule::Loops(group, loops)))
}

fn sort_steps(
    graph: &mut Graph,
    memory: &Memory,
    written: &[TensorId],
    target: Target,
) -> Vec<Step> {
    let passes = sort::passes(graph, written, target).into_iter().flatten();
    let step = |sorting: Sorting| {
        let kernel = lower::sort(graph, memory, &sorting);
        let tensors = kernel.tensors().into_iter();
        let bytes = tensors
            .map(|(tensor, _)| graph.tensor(tensor).bytes())
            .sum();
        let width = VECTOR_BYTES / DType::I32.size() as i64;
        Step {
            schedule: Schedule::Sort(sorting),
            rating: Rating::of(&kernel, bytes, width, target),
            kernel,
            candidates: 1,
        }
    };
    passes.map(step).collect()
}

/// An output that is added to does not hold the stage's own value, so its readers need a copy.
fn separate_outputs_that_are_read(program: &mut Program) {
    let checked: Vec<_> = program.checks.iter().map(|check| check.bad).collect();
    let mut read = program.graph.tensors_read(&checked);
    for tensor in program.live_tensors() {
        read.extend(program.graph.producers(tensor));
    }
    for output in program.outputs.iter_mut().filter(|t| read.contains(t)) {
        let dtype = program.graph.tensor(*output).dtype;
        *output = transform::convert(&mut program.graph, *output, dtype);
    }
}
