//! Sums of products: how they are planned, and what the matrix-product kernels compute.

mod planning;
mod results;
mod streams;
mod windows;

use crate::subject;
