//! What an op's calls so far say about how far to specialise the next one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use opforge_codegen::front::decl::Decl;
use rustc_hash::FxHashMap;

use super::RawCall;
use crate::Result;
use crate::cache::MemoryCache;

const MAX_VALUES: usize = 16;
const MAX_SPECIALISATIONS: usize = 256;

/// By the address of the declaration.
static HISTORIES: MemoryCache<usize, History> = MemoryCache::new(4096);

pub struct History {
    /// Keeps the address from being reused.
    _decl: Arc<Decl>,
    /// The integer arguments, by bit, that have stayed symbolic in every binding so far.
    symbolic: AtomicU64,
    sizes: Mutex<Sizes>,
}

#[derive(Default)]
struct Sizes {
    values: FxHashMap<Slot, Vec<i64>>,
    specialisations: usize,
    varied: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum Slot {
    Size { input: usize, axis: usize },
    Int(usize),
}

/// The integer arguments, by bit, that a cached plan of this op may take at launch.
pub fn symbolic_ints(decl: &Arc<Decl>) -> u64 {
    if decl.dynamic().is_empty() {
        return 0;
    }
    let history = HISTORIES.get(&Arc::as_ptr(decl).addr());
    history.map_or(0, |history| history.symbolic.load(Relaxed))
}

impl History {
    pub fn of(decl: &Arc<Decl>) -> Result<Arc<Self>> {
        HISTORIES.get_or_build(Arc::as_ptr(decl).addr(), || {
            Ok(Self {
                _decl: Arc::clone(decl),
                symbolic: AtomicU64::new(u64::MAX),
                sizes: Mutex::default(),
            })
        })
    }

    /// Notes the integers that a binding left symbolic, and gives those that all have.
    pub fn note_symbolic(&self, symbolic: u64) -> u64 {
        self.symbolic.fetch_and(symbolic, Relaxed) & symbolic
    }

    /// Notes a new plan, and says whether its kernels should take their sizes at launch.
    ///
    /// Once the answer is yes it stays so: two sizes of 16 values each would otherwise still be
    /// worth 256 compiles.
    pub fn wants_generic(&self, call: &RawCall) -> bool {
        let sizes = call.inputs().enumerate().flat_map(|(input, view)| {
            let axes = view.shape().iter().enumerate();
            axes.map(move |(axis, &size)| (Slot::Size { input, axis }, size as i64))
        });
        let symbolic = self.symbolic.load(Relaxed);
        let ints = (call.ints().enumerate())
            .filter(|&(place, _)| place >= 64 || symbolic >> place & 1 == 0)
            .map(|(place, int)| (Slot::Int(place), int));
        let mut seen = self.sizes.lock().unwrap_or_else(PoisonError::into_inner);
        call.decl.has_dynamic_sizes() || seen.note(sizes.chain(ints))
    }
}

impl Sizes {
    fn note(&mut self, values: impl Iterator<Item = (Slot, i64)>) -> bool {
        if self.varied {
            return true;
        }
        self.specialisations += 1;
        self.varied = self.specialisations > MAX_SPECIALISATIONS;
        for (slot, value) in values {
            let known = self.values.entry(slot).or_default();
            if !known.contains(&value) {
                known.push(value);
                self.varied |= known.len() > MAX_VALUES;
            }
        }
        self.varied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(sizes: &mut Sizes, values: &[i64]) -> bool {
        sizes.note(
            values
                .iter()
                .enumerate()
                .map(|(place, &value)| (Slot::Int(place), value)),
        )
    }

    #[test]
    fn a_seventeenth_value_ends_specialisation() {
        let mut sizes = Sizes::default();
        assert!((0..16).all(|value| !note(&mut sizes, &[value, 3])));
        assert!(note(&mut sizes, &[16, 3]));
        assert!(note(&mut sizes, &[0, 4]));
    }

    #[test]
    fn so_do_many_combinations_of_few_values() {
        let mut sizes = Sizes::default();
        let first = (0..1000).position(|n| note(&mut sizes, &[n % 10, n / 10 % 10, n / 100]));
        assert_eq!(first, Some(MAX_SPECIALISATIONS));
    }
}
