//! The tensors that a call writes in place.
//!
//! A call is cloned and run through `&`, so it holds such a tensor as a view that was made from an
//! exclusive borrow. Whatever touches its memory first takes a [`Turn`], which keeps copies of the
//! view on other threads out.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::SyncOnDrop;

use crate::raw::{ForeignMemory, Memory, MemoryMut, RawView, RawViewMut, keep_guard};
use crate::{Error, Result};

/// The first elements of the views that are in use.
static IN_USE: Mutex<Vec<u64>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub(crate) enum Lent<'a> {
    /// Where the memory starts, on the view's device.
    Address(u64),
    Foreign(NonNull<dyn ForeignMemory>, PhantomData<&'a ()>),
}

// SAFETY: the pointer stands for a `&mut` of memory that is `Send`, and is used only during a turn.
unsafe impl Send for Lent<'_> {}
// SAFETY: likewise.
unsafe impl Sync for Lent<'_> {}

impl<'a> RawViewMut<'a> {
    /// The view as the argument for a `&mut` parameter.
    pub fn lend(self) -> RawView<'a> {
        let lent = match self.memory {
            MemoryMut::Host(bytes) => Lent::Address(bytes.as_mut_ptr().expose_provenance() as u64),
            MemoryMut::Pooled(buffer) => Lent::Address(buffer.address()),
            MemoryMut::Foreign(memory) => Lent::Foreign(memory.into(), PhantomData),
        };
        RawView {
            device: self.device,
            dtype: self.dtype,
            layout: self.layout,
            memory: Memory::Lent(lent),
            capacity: self.capacity,
        }
    }
}

impl Lent<'_> {
    /// Where the memory starts on a GPU. The caller has its turn for as long as it has the guard.
    pub(crate) fn address<'s>(&'s self, guards: &mut Vec<SyncOnDrop<'s>>) -> u64 {
        match *self {
            Lent::Address(start) => start,
            // SAFETY: the memory is borrowed exclusively, and the turn keeps other copies from it.
            Lent::Foreign(mut memory, _) => keep_guard(unsafe { memory.as_mut() }.write(), guards),
        }
    }
}

/// While it lives, no other thread uses some views.
#[derive(Default)]
pub(crate) struct Turn(Vec<u64>);

impl Turn {
    /// For those of `views` that are lent. It does not wait, as a thread of the CPU's pool that has
    /// one call's turn may be handed another call.
    pub(crate) fn take<'v>(views: impl Iterator<Item = &'v RawView<'v>>) -> Result<Turn> {
        let key = |view: &RawView| {
            let start = match view.memory {
                Memory::Lent(Lent::Address(start)) if !view.layout.is_empty() => start,
                Memory::Lent(Lent::Foreign(memory, _)) => memory.addr().get() as u64,
                _ => return None,
            };
            Some(start + (view.layout.offset() * view.dtype.size()) as u64)
        };
        let keys = Vec::from_iter(views.filter_map(key));
        if !keys.is_empty() {
            let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
            if keys.iter().any(|key| in_use.contains(key)) {
                return Err(Error::Layout(
                    "another call is writing this tensor in place".into(),
                ));
            }
            in_use.extend(&keys);
        }
        Ok(Turn(keys))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
            in_use.retain(|key| !self.0.contains(key));
        }
    }
}

impl RawView<'_> {
    pub fn is_lent(&self) -> bool {
        matches!(self.memory, Memory::Lent(_))
    }

    /// The bytes from the first element to the last, for a lent view on the CPU.
    ///
    /// # Safety
    /// The caller must have the view's turn, and no other slice of these bytes, while it has this.
    #[expect(
        clippy::mut_from_ref,
        reason = "the view stands for an exclusive borrow"
    )]
    pub(crate) unsafe fn lent_bytes(&self) -> &mut [u8] {
        let Memory::Lent(Lent::Address(start)) = self.memory else {
            unreachable!("a `&mut` parameter has a lent view, and on the CPU that has an address");
        };
        let size = self.dtype.size();
        let first =
            std::ptr::with_exposed_provenance_mut(start as usize + self.layout.offset() * size);
        // SAFETY: a layout lies within its memory, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(first, self.layout.span() * size) }
    }

    /// Whether two views of one framework's memory may have a byte in common. Views of Rust's own
    /// memory are kept apart by their borrows.
    pub(crate) fn may_overlap(&self, other: &RawView) -> bool {
        let bytes = |view: &RawView| match view.memory {
            Memory::Hosted(start) | Memory::Lent(Lent::Address(start))
                if !view.layout.is_empty() =>
            {
                let size = view.dtype.size() as u64;
                let first = start + view.layout.offset() as u64 * size;
                Some(first..first + view.layout.span() as u64 * size)
            }
            _ => None,
        };
        let Some((own, theirs)) = bytes(self).zip(bytes(other)) else {
            return false;
        };
        // On a GPU, views may also interleave, as the keys and the values of one cache do. On the CPU
        // each is a slice from its first element to its last.
        let steps = |view: &RawView| {
            let axes = view
                .shape()
                .iter()
                .zip(view.layout.strides())
                .filter(|axis| *axis.0 > 1);
            Vec::from_iter(
                axes.map(|(&size, &stride)| (size as u64, (stride * view.dtype.size()) as u64)),
            )
        };
        let reach = |view: &RawView, period: u64| {
            let within = steps(view)
                .into_iter()
                .filter(|&(_, stride)| stride % period != 0);
            within
                .map(|(size, stride)| (size - 1) * stride)
                .sum::<u64>()
                + view.dtype.size() as u64
        };
        let take_turns = |&(_, period): &(u64, u64)| {
            period > 0 && {
                let gap = (theirs.start % period + period - own.start % period) % period;
                reach(self, period) <= gap && gap + reach(other, period) <= period
            }
        };
        own.start < theirs.end
            && theirs.start < own.end
            && !(self.device.stream.is_some() && steps(self).iter().any(take_turns))
    }
}
