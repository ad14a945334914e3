//! The compiler's integration tests, in one binary.

mod schedules;
mod subject;
