//! Scans, sorts, writes in place and named gradients.

mod interface;
mod scans;
mod sorts;
mod writes;
