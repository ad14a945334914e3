//! Rust tokens → op IR: the syntax of an op, its checked declaration, and the binding of a call.

pub mod bind;
pub mod decl;
#[cfg(feature = "syntax")]
pub mod syntax;
