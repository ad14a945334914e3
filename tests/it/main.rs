//! The integration tests, as one binary.

mod manual;
mod runtime;
