//! From a prepared program to kernel launches.
//!
//! `fuse` gathers stages into groups, one for each kernel. For each group `choose` rates candidate
//! schedules, which `lower` turns into the kernel IR, and `emit` prints the winner as CUDA C.

mod access;
mod choose;
mod contraction;
mod emit;
mod explain;
mod fuse;
mod group;
mod interpret;
mod joins;
mod kernel;
mod lower;
mod memory;
mod plan;
mod precision;
mod runnable;
mod schedule;
mod sort;
mod special;

pub use choose::Rating;
pub use interpret::interpret;
pub use plan::{Argument, Buffer, Launch, Layout, Plan, Request, Target};
pub use runnable::Runnable;

use crate::ir::{Program, Source, TensorId};
use crate::transform;
use choose::Choice;
use fuse::Work;
use memory::Memory;
use special::Specials;

/// A piece of work, with its kernel if it is a group.
type Step = (Work, Option<Choice>);

/// A program with every decision made but the text of its kernels.
struct Scheduled {
    program: Program,
    memory: Memory,
    specials: Specials,
    steps: Vec<Step>,
}

fn schedule(program: &Program, request: &Request) -> Result<Scheduled, String> {
    let mut program = program.clone();
    if request.accumulate {
        separate_outputs_that_are_read(&mut program);
    }
    let mut memory = Memory::new(&program, request);
    let specials = Specials::find(&mut program, &mut memory, request);
    let works = fuse::fuse(&mut program, &mut memory, request.target, &specials.maps());
    debug_assert_eq!(program.verify(), Ok(()));
    // A choice among matrix products leaves the kernels around them at their best.
    let request = &Request {
        choice: request.choice.filter(|_| specials.maps().is_empty()),
        ..request.clone()
    };
    let mut steps = Vec::new();
    for work in works {
        let choice = match &work {
            Work::Group(group) => {
                let choice = choose::choose(&program.graph, &memory, group, request);
                Some(choice.ok_or("a stage is too large for one kernel's grid")?)
            }
            Work::Special(_) => None,
        };
        steps.push((work, choice));
    }
    joins::join_where_faster(&mut program.graph, &memory, request, &mut steps);
    Ok(Scheduled {
        program,
        memory,
        specials,
        steps,
    })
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

/// Schedules a prepared program and emits its kernels.
pub fn plan(program: &Program, request: &Request) -> Result<Plan, String> {
    let Scheduled {
        program,
        mut memory,
        specials,
        steps,
    } = schedule(program, request)?;
    let graph = &program.graph;
    let exact = precision::exact_tensors(&program);
    let reads: Vec<Vec<TensorId>> = steps.iter().map(|(work, _)| work.reads(graph)).collect();
    let mut plan = Plan::default();
    let mut paragraphs = Vec::new();
    for (position, (work, choice)) in steps.iter().enumerate() {
        match (work, choice) {
            (Work::Group(group), Some(choice)) => {
                let quick = precision::quick_nodes(&choice.kernel, &exact);
                let launch = emit::emit(&choice.kernel, &mut memory, request, quick)?;
                plan.launches.push(launch);
                if specials.maps().is_empty() {
                    plan.choices = plan.choices.max(choice.candidates);
                }
                plan.ratings.push(choice.rating.clone());
                paragraphs.push(explain::group(graph, &memory, group, choice));
            }
            _ => {
                let tensor = work.writes()[0];
                paragraphs.push(specials.emit(graph, tensor, &mut memory, request, &mut plan)?);
            }
        }
        for &tensor in &reads[position] {
            if !reads[position + 1..]
                .iter()
                .any(|later| later.contains(&tensor))
            {
                memory.retire(tensor);
            }
        }
    }
    for tensor in program.live_tensors() {
        let definition = graph.tensor(tensor);
        if memory.is_output(tensor) || matches!(definition.source, Source::Input(_)) {
            let elements = definition.elements().min(memory.span(graph, tensor));
            let passes = 1 + u64::from(memory.accumulates(tensor));
            let bytes = (elements as u64).saturating_mul(definition.dtype.size() as u64 * passes);
            plan.floor_bytes = plan.floor_bytes.saturating_add(bytes);
        }
    }
    plan.scratch_bytes = memory.scratch_bytes;
    plan.tables = memory.tables;
    plan.explanation = explain::whole(&plan, request, &paragraphs);
    Ok(plan)
}
