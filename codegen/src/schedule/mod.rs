//! Deciding which kernels compute a program, and how each spreads its work over threads.

pub mod access;
mod choose;
pub mod form;
mod fuse;
pub mod group;
mod joins;
mod memory;
mod product;
mod request;
mod sort;
mod special;

pub use choose::{Choice, Rating};
pub use fuse::Work;
pub use memory::{Buffer, Memory};
pub use request::{Layout, Request};

use crate::ir::Program;
use crate::transform;
use special::Specials;

/// A piece of work, with its kernel if it is a group.
pub type Step = (Work, Option<Choice>);

/// A program with every decision made but the text of its kernels.
pub struct Scheduled {
    pub program: Program,
    pub memory: Memory,
    pub specials: Specials,
    pub steps: Vec<Step>,
}

pub fn schedule(program: &Program, request: &Request) -> Result<Scheduled, String> {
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
