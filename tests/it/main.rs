//! The integration tests, as one binary: linking is what takes time.

mod attribute;
mod manual;
mod random;
mod runtime;
