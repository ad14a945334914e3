//! The bounded caches: in memory, and on disk.

mod disk;
mod memory;

pub use disk::DiskCache;
pub(crate) use memory::MemoryCache;
