//! The compiler's integration tests, in one binary.

mod front;
mod passes;
mod schedules;
mod simplifier;
mod subject;
