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
mod cut;
mod eval;
mod faults;
mod formulas;
mod loops;
mod overflow;
mod shapes;
mod state;
mod tensors;

pub use binding::{Arg, BindError, Binding, TensorType, Vjp};
pub use formulas::{Formulas, formulas};

use crate::DType;
use crate::front::decl::Decl;
use crate::ir::{Program, work};
use state::{Binder, Stop};

/// Room for [`eval::MAX_DEPTH`] levels in a debug build. Untouched stack costs no memory.
const STACK_BYTES: usize = 256 << 20;

/// The program for a call, or why the call is refused.
///
/// An integer named in `dynamic(..)` is baked in after all if a size, the length of a range or a
/// choice between tensors needs it. It then has no `IntArg` in the program.
pub fn bind(decl: &Decl, binding: &Binding) -> Result<Program, BindError> {
    // Both are discovered on the way, and each discovery starts the run again.
    let mut precision = DType::F32;
    let mut baked = Vec::new();
    let mut runs = || loop {
        match Binder::new(decl, precision).run(binding, &baked) {
            Ok(program) => return Ok(program),
            Err(Stop::NeedsF64) => precision = DType::F64,
            Err(Stop::NeedsValues(ints)) => baked.extend(ints),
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
