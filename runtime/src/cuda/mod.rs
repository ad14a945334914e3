//! Everything that talks to the driver or to NVRTC, and so all of the crate's GPU `unsafe`.

mod buffer;
mod context;
mod current;
mod fault;
mod launch;
mod ledger;
mod library;
mod locate;
mod nvrtc;
mod resident;
mod stopwatch;
mod stream;
mod window;

pub(crate) use buffer::Buffer;
pub(crate) use context::{Context, open_stream};
pub use context::{driver_version, gpu_count};
pub(crate) use launch::LoadedPlan;
pub use locate::use_bundled_nvrtc;
pub use nvrtc::{Nvrtc, Origin, Version};
pub(crate) use stopwatch::Stopwatch;
pub(crate) use stream::{Captures, Entered, Stream};
