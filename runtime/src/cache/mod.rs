//! The bounded caches: in memory, and on disk.

mod disk;
mod memory;

pub use disk::{DiskCache, Kind};
pub(crate) use memory::MemoryCache;
