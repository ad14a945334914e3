//! Running a whole plan with no GPU, to test scheduling and lowering against the oracle.

use std::collections::BTreeSet;

use crate::ir::oracle::{self, Arguments, Outcome};
use crate::ir::{Check, Program, Source, Value};
use crate::kernel::{Kernel, Machine};
use crate::schedule::{Request, Scheduled, schedule};

/// Runs a prepared program as [`plan`](super::plan) schedules it. Outputs that are added to start
/// as ones.
pub fn interpret(
    program: &Program,
    request: &Request,
    arguments: &Arguments,
) -> Result<Outcome, String> {
    interpret_edited(program, request, arguments, &mut |_| ())
}

/// Likewise, after an `edit` of each kernel, to test the verifier and the interpreter themselves.
pub fn interpret_edited(
    program: &Program,
    request: &Request,
    arguments: &Arguments,
    edit: &mut dyn FnMut(&mut Kernel),
) -> Result<Outcome, String> {
    let Scheduled {
        program,
        memory,
        mut steps,
    } = schedule(program, request)?;
    steps.iter_mut().for_each(|step| edit(&mut step.kernel));
    let graph = &program.graph;
    let mut machine = Machine::new(&memory, arguments);
    let touched = steps.iter().flat_map(|step| step.kernel.tensors());
    for tensor in BTreeSet::from_iter(touched.map(|(tensor, _)| tensor).chain(program.targets())) {
        let values = match graph.tensor(tensor).source {
            Source::Input(_) | Source::Table(_) => {
                let alone = Program::new(graph.clone(), vec![tensor]);
                oracle::run(&alone, arguments).outputs.remove(0)
            }
            _ if memory.accumulates(tensor) => {
                vec![Value::Int(1); graph.tensor(tensor).elements() as usize]
            }
            _ => continue,
        };
        machine.fill(graph, tensor, values);
    }
    for step in &steps {
        step.kernel.verify(request.target)?;
        machine.run(&step.kernel)?;
    }
    let targets = program.targets();
    let outputs = program.outputs.iter().chain(&targets);
    let outputs = outputs.map(|&tensor| machine.elements(graph, tensor));
    let faults = program
        .checks
        .iter()
        .enumerate()
        .filter_map(|(position, check)| {
            let first = machine.faults.iter().find(|fault| fault.0 == position)?;
            Some(Check::describe(&check.message, first.1))
        });
    Ok(Outcome {
        outputs: outputs.collect::<Result<_, _>>()?,
        faults: faults.collect(),
    })
}
