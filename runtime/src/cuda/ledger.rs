//! What must be known of a stream for longer than any device stands for it.
//!
//! Nothing tells opforge that a stream or a graph has been destroyed, so an entry stays until its
//! handle is used again, and a fault flag stays for good.

use std::ops::Range;
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use super::Context;
use super::resident::Resident;
use crate::Result;

const FLAG_BYTES: usize = size_of::<super::fault::Flag>();
const FLAGS_AT_ONCE: usize = 1024;

/// A stream's handle, and its thread if it is CUDA's per-thread stream.
pub type Handle = (usize, Option<ThreadId>);

#[derive(Default)]
pub struct Ledger {
    flags: FxHashMap<Handle, Flag>,
    /// The addresses of flags that are still zero, and no stream's.
    spare: Range<u64>,
    /// Each stream's latest capture, and the first thread that queued work in it.
    captors: FxHashMap<Handle, (u64, ThreadId)>,
}

struct Flag {
    address: u64,
    /// The driver's id, which tells streams with one handle apart. A capture hides it.
    stream: Option<u64>,
}

impl Ledger {
    /// The address of the stream's fault flag, if it has been given one.
    pub fn flag(&mut self, handle: Handle, id: Option<u64>) -> Option<u64> {
        let flag = self.flags.get_mut(&handle)?;
        if flag.stream.zip(id).is_some_and(|(old, new)| old != new) {
            self.flags.remove(&handle);
            return None;
        }
        flag.stream = id;
        Some(flag.address)
    }

    pub fn new_flag(
        &mut self,
        context: &'static Context,
        handle: Handle,
        id: Option<u64>,
    ) -> Result<u64> {
        if self.spare.is_empty() {
            let zeros = [0; FLAGS_AT_ONCE * FLAG_BYTES];
            let flags = Resident::new(context, &zeros)?;
            self.spare = flags.address..flags.address + zeros.len() as u64;
            std::mem::forget(flags);
        }
        let address = self.spare.start;
        self.spare.start += FLAG_BYTES as u64;
        self.flags.insert(
            handle,
            Flag {
                address,
                stream: id,
            },
        );
        Ok(address)
    }

    /// Whether the capture is this thread's. The driver does not say which thread began it, so it
    /// goes to the first that asks.
    pub fn claim(&mut self, handle: Handle, capture: u64) -> bool {
        let mine = (capture, thread::current().id());
        let known = self.captors.entry(handle).or_insert(mine);
        if known.0 != capture {
            *known = mine;
        }
        *known == mine
    }
}
