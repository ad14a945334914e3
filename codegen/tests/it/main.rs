//! The compiler's integration tests, in one binary.

mod front;
mod simplifier;
mod transform;
