//! The op IR: tensors defined by pure expressions over index variables.
//!
//! Expressions live in one hash-consed [`Graph`], whose builder methods simplify as they go, so
//! equal values are usually equal [`Id`]s. Every node is total: a read outside its tensor gives 0,
//! so does a division by zero, and integer arithmetic wraps. Any node may therefore be evaluated
//! early, or in a branch that is not taken. Faults are stated apart, as [`Check`]s.

mod check;
mod condition;
mod divide;
mod eval;
mod field;
mod fold;
mod graph;
mod integer;
mod interval;
mod lengths;
mod node;
pub mod oracle;
mod possible;
mod print;
mod program;
mod real;
mod rewrite;
mod scalar;
mod store;
mod table;
mod verify;
mod winner;
pub mod work;

pub use check::Check;
pub use eval::Value;
pub use field::Field;
pub use fold::{Combine, Fold, Reduce, Rule, Written};
pub use graph::Graph;
pub use interval::Interval;
pub use lengths::{ALIGNMENT, Class, Dynamic, Formulas, Held, Length};
pub use node::{Comparison, Id, IntOp, Linear, Node, RealOp, ReduceOp, TensorId, Type, Unary, Var};
pub use program::{Program, Requirement, Source, Tensor, Write, dependency_order};
pub use rewrite::Substitution;
pub use scalar::{ceil_div, floor_div, floor_mod, gcd};
