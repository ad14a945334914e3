//! Copies of whole boxes by the copy engine, and the signals that order them among a block's roles.
//!
//! A *signal* is an `i64` in shared memory that goes through phases. A phase ends when its arrivals
//! have all come, and so have the bytes that were expected in it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Place, Space};
use crate::ir::{Id, TensorId};

/// A tensor as the copy engine sees it. Outside it a fetch gives zeros, and a store does nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub tensor: TensorId,
    /// In elements.
    pub start: i64,
    /// The first is contiguous.
    pub dimensions: Vec<Dimension>,
    /// A box is so many lines of 128 bytes along the first dimension, which follow one another along
    /// the second. In shared memory they are swizzled as a [`Factor`](super::Factor)'s are.
    pub lines: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dimension {
    pub size: i64,
    /// The position of a launch-time integer, and a multiple of it at which the dimension ends early.
    pub end: Option<(u32, i64)>,
    /// In elements.
    pub stride: i64,
}

impl Dimension {
    pub fn size_at(&self, ints: &[i64]) -> i64 {
        let end = |(position, times): (u32, i64)| ints[position as usize].saturating_mul(times);
        self.size.min(self.end.map_or(self.size, end))
    }
}

/// The first element of a box.
#[derive(Clone, Debug)]
pub struct Corner {
    pub window: Arc<Window>,
    pub at: Vec<Id>,
}

#[derive(Clone, Debug)]
pub enum Bulk {
    /// Readies each signal of an array for phases of so many arrivals. A barrier must follow.
    Prime { signals: Space, arrivals: i64 },
    /// Each warp arrives once, at this signal of every peer.
    Arrive(Place),
    /// Arrives, and adds to the bytes that the phase waits for.
    Expect { signal: Place, bytes: i64 },
    /// Waits unless the current phase has the other parity. The first has parity 0.
    Await { signal: Place, parity: Id },
    /// Starts a copy whose bytes come to `signal`: in this block, or in every peer.
    Fetch {
        from: Corner,
        to: Place,
        signal: Place,
        for_all: bool,
    },
    /// Each warp starts one copy of what it has published.
    Store { from: Place, to: Corner },
    /// Waits until the warp's stores have left shared memory, all but the latest `pending`.
    AwaitStores { pending: i64 },
}

impl Bulk {
    pub fn places(&self) -> Vec<Place> {
        match *self {
            Bulk::Prime { .. } | Bulk::AwaitStores { .. } => Vec::new(),
            Bulk::Arrive(signal) | Bulk::Expect { signal, .. } | Bulk::Await { signal, .. } => {
                vec![signal]
            }
            Bulk::Fetch { to, signal, .. } => vec![to, signal],
            Bulk::Store { from, .. } => vec![from],
        }
    }

    pub fn corner(&self) -> Option<&Corner> {
        match self {
            Bulk::Fetch { from: corner, .. } | Bulk::Store { to: corner, .. } => Some(corner),
            _ => None,
        }
    }

    pub fn uses(&self) -> Vec<Id> {
        let places = self.places().into_iter();
        let mut used: Vec<Id> = places.flat_map(|at| [at.base, at.guard]).collect();
        used.extend(self.corner().into_iter().flat_map(|corner| &corner.at));
        if let Bulk::Await { parity, .. } = *self {
            used.push(parity);
        }
        used
    }
}
