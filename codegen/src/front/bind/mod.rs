//! Runs a declaration with the types, shapes and arguments of a call, which gives the op IR.
//!
//! This is a partial evaluator. Every scalar is a node of the graph, whose builder folds constants,
//! so sizes and settled branches come out as constants with no separate machinery.
//!
//! `vjp(..)` is a part of the language, and the rest of a body may read its result or differentiate
//! it again. So binding calls `transform::vjp`, and `transform` knows nothing of the front end.

mod arguments;
mod binding;
mod builtins;
mod calls;
mod chains;
mod cut;
mod eval;
mod faults;
mod folds;
mod formulas;
mod gradients;
mod lengths;
mod loops;
mod overflow;
mod resize;
mod shapes;
mod stages;
mod state;
mod tensors;
mod updates;
mod windows;

pub use binding::{Arg, BindError, Binding, Probe, Saving, TensorType, Vjp};
pub use formulas::{Formulas, formulas};
pub use resize::resized;

use crate::DType;
use crate::front::decl::Decl;
use crate::ir::{Program, work};
use lengths::Needs;
use state::{Binder, Stop};

/// Room for [`eval::MAX_DEPTH`] levels in a debug build. Untouched stack costs no memory.
const STACK_BYTES: usize = 256 << 20;

/// The program for a call, or why the call is refused.
///
/// A size named in `dynamic(..)` gets a class, and so does such an integer if a size or the length
/// of a range needs it. Either is baked in after all where its value is needed, as for a choice
/// between tensors. [`Program::dynamic`] tells which.
pub fn bind(decl: &Decl, binding: &Binding) -> Result<Program, BindError> {
    bind_with(decl, binding, Needs::default())
}

/// As [`bind`] would if the op had no `dynamic(..)`.
pub fn bind_baked(decl: &Decl, binding: &Binding) -> Result<Program, BindError> {
    let needs = Needs {
        all_values: true,
        ..Needs::default()
    };
    bind_with(decl, binding, needs)
}

fn bind_with(decl: &Decl, binding: &Binding, mut needs: Needs) -> Result<Program, BindError> {
    // These and the needs are discovered on the way, and each discovery starts the run again.
    let (mut precision, mut may_chain) = (DType::F32, binding.vjps.len() < 2);
    let mut runs = || loop {
        let mut binder = Binder::new(decl, precision);
        (binder.lengths.needs, binder.may_chain) = (needs.clone(), may_chain);
        match binder.run(binding) {
            Ok(outputs) => return Ok(binder.finish(outputs)),
            Err(Stop::NeedsF64) => precision = DType::F64,
            Err(Stop::NeedsDeclaredForm) => may_chain = false,
            Err(Stop::NeedsClasses(ints)) => needs.classes.extend(ints),
            Err(Stop::NeedsValues(ints)) => needs.values.extend(ints),
            // Only the call's own numbers tell whether it is wrong, and how.
            Err(_) if !binder.lengths.dynamic.lengths.is_empty() => needs.all_values = true,
            Err(Stop::Refused(message) | Stop::Unbound(message)) => return Err(message),
        }
    };
    let outcome = stacker::grow(STACK_BYTES, || work::limited(work::MOST_STEPS, &mut runs));
    let outcome = outcome.unwrap_or_else(|excess| Err(excess.to_string()));
    outcome.map_err(|message| BindError {
        op: decl.name().to_owned(),
        message,
    })
}
