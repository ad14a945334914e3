//! The passes between binding and execution, and their order.

mod build;
mod checks;
mod cost;
mod differentiate;
mod hoist;
mod inline;
mod invert;
mod product;
mod scope;
mod share;
mod tabulate;

pub use build::convert;
pub use differentiate::vjp;

use crate::ir::{Node, Program, Unary};

/// Why a program cannot run, whatever its data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PrepareError {
    pub message: String,
}

/// Readies a program for either executor. No scatter and no `Detach` is left, and the outputs are
/// distinct maps that nothing reads.
pub fn prepare(mut program: Program) -> Result<Program, PrepareError> {
    let mut run = |name: &str, pass: &dyn Fn(&mut Program) -> Result<(), PrepareError>| {
        pass(&mut program)?;
        debug_assert_eq!(program.verify(), Ok(()), "after {name}:\n{program}");
        Ok(())
    };
    let total = |pass: fn(&mut Program)| {
        move |program: &mut Program| {
            pass(program);
            Ok(())
        }
    };
    run("copying outputs", &total(copy_outputs))?;
    run("stripping detach", &total(strip_detach))?;
    run("hoisting", &total(hoist::hoist_repeated))?;
    run("inverting", &invert::invert)?;
    run("tabulating", &total(tabulate::tabulate))?;
    run("settling checks", &checks::settle)?;
    run("outlining", &total(hoist::outline))?;
    run("sharing", &total(share::share))?;
    run("inlining", &total(inline::inline))?;
    Ok(program)
}

/// A caller may add into an output or give it any layout, so no stage may read one back. Inlining
/// removes the copy unless some stage does read the result.
fn copy_outputs(program: &mut Program) {
    for output in &mut program.outputs {
        let dtype = program.graph.tensor(*output).dtype;
        *output = convert(&mut program.graph, *output, dtype);
    }
}

fn strip_detach(program: &mut Program) {
    build::rewrite_program(program, |graph, id| match *graph.node(id) {
        Node::Unary(Unary::Detach, inner) => inner,
        _ => id,
    });
}
