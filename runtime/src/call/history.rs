//! What an op's calls so far say about how far to specialise the next one.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use opforge_codegen::front::decl::Decl;
use opforge_codegen::ir::{Dynamic, Held};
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
    /// Each way in which the op's programs have held a call's numbers.
    held: RwLock<Vec<Vec<Held>>>,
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

impl History {
    pub fn of(decl: &Arc<Decl>) -> Result<Arc<Self>> {
        HISTORIES.get_or_build(Arc::as_ptr(decl).addr(), || {
            Ok(Self {
                _decl: Arc::clone(decl),
                held: RwLock::default(),
                sizes: Mutex::default(),
            })
        })
    }

    /// The first result of `look_up` for a way of holding `count` numbers.
    pub fn find<T>(&self, count: usize, look_up: impl Fn(&[Held]) -> Option<T>) -> Option<T> {
        let ways = self.held.read().unwrap_or_else(PoisonError::into_inner);
        (ways.iter().filter(|held| held.len() == count)).find_map(|held| look_up(held))
    }

    pub fn note_held(&self, held: &[Held]) {
        let mut ways = self.held.write().unwrap_or_else(PoisonError::into_inner);
        if !ways.iter().any(|known| known == held) {
            ways.push(held.to_vec());
        }
    }

    /// Notes a new plan, and says whether its kernels should take their constants as parameters.
    ///
    /// Once the answer is yes it stays so: two sizes of 16 values each would otherwise still be
    /// worth 256 compiles.
    pub fn wants_generic(&self, call: &RawCall, dynamic: &Dynamic) -> bool {
        let sizes = call.inputs().enumerate().flat_map(|(input, view)| {
            (0..view.shape().len()).map(move |axis| Slot::Size { input, axis })
        });
        let slots = (0..call.ints().count()).map(Slot::Int).chain(sizes);
        let numbers = slots.zip(call.numbers()).zip(&dynamic.held);
        let baked = numbers.filter_map(|(number, &held)| (held == Held::Value).then_some(number));
        let mut seen = self.sizes.lock().unwrap_or_else(PoisonError::into_inner);
        (call.decl.has_dynamic_sizes() && !dynamic.baked.is_empty()) || seen.note(baked)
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
