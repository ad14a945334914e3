//! The compiler's integration tests, in one binary.

mod front;
mod passes;
mod simplifier;
