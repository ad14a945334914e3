//! The executor against the oracle, at sizes that fill several tiles and leave tails.

mod harness;
mod maps;
mod products;
mod reductions;
mod scatters;
mod windows;
