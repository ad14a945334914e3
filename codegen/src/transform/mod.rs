//! The passes between binding and execution, and their order.

mod adjoints;
mod batches;
mod boxes;
mod build;
pub mod chain;
mod checks;
pub mod contraction;
mod cost;
mod differentiate;
mod endless;
mod entries;
mod groups;
mod hoist;
mod inline;
mod invert;
pub mod lengths;
mod magnitude;
mod narrow;
mod packed;
mod pin;
mod powers;
mod product;
mod quotients;
pub mod saved;
pub mod scan;
mod scope;
mod separate;
mod share;
mod silent;
pub mod sort;
mod tabulate;
pub mod writes;

pub use batches::SHORTEST_DIAGONAL;
pub use boxes::separate_windows;
pub use build::{
    as_index, convert, copied, detached, extents, load_at, mentioned, mentions_any, mentions_only,
    new_axes, one_per_axis, replaced, times, unflatten_vars,
};
pub use cost::instructions;
pub use differentiate::{gradient_sources, vjp};
pub use entries::Entries;
pub use invert::counted_by_data;
pub use narrow::narrow_origin;
pub use packed::is_packed;
pub use quotients::expose_groups;

use crate::ir::{Node, Program, Source, Unary, work};

/// Why a program cannot run, whatever its data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PrepareError {
    pub message: String,
}

/// Readies a program for either executor. No scatter and no `Detach` is left, and the outputs are
/// distinct maps that nothing reads.
pub fn prepare(program: Program) -> Result<Program, PrepareError> {
    prepare_for(program, false)
}

/// As [`prepare`], but some scatters are left, each with an element type that holds its sums.
pub fn prepare_for_cpu(program: Program) -> Result<Program, PrepareError> {
    prepare_for(program, true)
}

fn prepare_for(program: Program, cpu: bool) -> Result<Program, PrepareError> {
    work::limited(work::MOST_STEPS, || run_passes(program, cpu)).unwrap_or_else(|excess| {
        let message = excess.to_string();
        Err(PrepareError { message })
    })
}

fn run_passes(mut program: Program, cpu: bool) -> Result<Program, PrepareError> {
    let writes = writes::as_outputs(&mut program);
    let mut run = |name: &str, pass: &dyn Fn(&mut Program) -> Result<(), PrepareError>| {
        pass(&mut program)?;
        if !work::is_exhausted() {
            debug_assert_eq!(program.verify(), Ok(()), "after {name}:\n{program}");
        }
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
    run("expanding powers", &total(powers::expand_powers))?;
    run("unpacking", &total(packed::normalise))?;
    run("outlining scans", &total(scan::outline))?;
    run("hoisting", &total(hoist::hoist_repeated))?;
    run("silencing zeros", &total(silent::simplify_silent_zeros))?;
    run("outlining products", &total(narrow::outline_products))?;
    run("storing adjoints", &total(adjoints::store_common_values))?;
    run("joining batches", &total(batches::join_like_sums))?;
    run("summing batches", &total(batches::sum_batches_first))?;
    run("inverting", &|program| invert::invert(program, cpu))?;
    run("hoisting again", &total(hoist::hoist_long_sums))?;
    run("pinning", &total(pin::pin_chosen_places))?;
    run("tabulating", &total(tabulate::tabulate))?;
    run("separating", &total(separate::separate))?;
    run("settling checks", &checks::settle)?;
    run("outlining", &total(hoist::outline))?;
    run("sharing", &total(share::share))?;
    run("inlining", &total(inline::inline))?;
    run("narrowing", &total(narrow_factors))?;
    run("outlining scans again", &total(scan::outline))?;
    run("settling scans", &total(scan::settle))?;
    run("grouping", &total(groups::group))?;
    run("unrounding outputs", &total(unround_outputs))?;
    run("shortening", &total(lengths::shorten_maps))?;
    endless::refuse_endless_loops(&program)?;
    writes::from_outputs(&mut program, writes);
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

/// Only after inlining is it known which factors are computed. Their new maps may then absorb more.
fn narrow_factors(program: &mut Program) {
    if narrow::narrow_factors(program) {
        share::share(program);
        inline::inline(program);
    }
}

/// Inlining an output's copy leaves a rounding that the store repeats, and that would come before
/// the addition when the caller adds into the output.
fn unround_outputs(program: &mut Program) {
    let graph = &mut program.graph;
    for &output in &program.outputs {
        if let Source::Map { axes, value } = graph.tensor(output).source.clone()
            && let Node::Round(dtype, value) | Node::Wrap(dtype, value) = *graph.node(value)
            && dtype == graph.tensor(output).dtype
        {
            graph.redefine(output, Source::Map { axes, value });
        }
    }
}

fn strip_detach(program: &mut Program) {
    build::rewrite_program(program, |graph, id| match *graph.node(id) {
        Node::Unary(Unary::Detach, inner) => inner,
        _ => id,
    });
}
