//! Reductions of products that are never stored: attention, and its kin.

mod planning;
mod results;
