//! Reductions of products that are never stored: attention, and its kin.

mod dump;
mod planning;
mod results;
