//! Runs a declaration with the types, shapes and arguments of a call, which gives the op IR.
//!
//! The entry is `bind(&Decl, &Binding) -> Result<ir::Program, BindError>`.

mod binding;

pub use binding::{Arg, BindError, Binding, TensorType, Vjp};
