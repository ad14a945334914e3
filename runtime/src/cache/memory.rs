//! A bounded map in which threads that ask for the same missing value build it once.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Result;

/// No lock is held while a value is built or dropped, so a hit never waits for either.
pub struct MemoryCache<K, V> {
    capacity: usize,
    /// Advances with each insertion, so that a hit only reads it.
    clock: AtomicU64,
    entries: RwLock<FxHashMap<K, Arc<Entry<V>>>>,
}

struct Entry<V> {
    value: OnceLock<Result<Arc<V>>>,
    last_used: AtomicU64,
}

impl<K: Hash + Eq + Clone, V> MemoryCache<K, V> {
    pub const fn new(capacity: usize) -> Self {
        Self {
            capacity,
            clock: AtomicU64::new(0),
            entries: RwLock::new(FxHashMap::with_hasher(FxBuildHasher)),
        }
    }

    /// The value, if it has been built.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let entry = entries.get(key)?;
        entry.last_used.store(self.clock.load(Relaxed), Relaxed);
        entry.value.get()?.as_ref().ok().cloned()
    }

    /// The value, built here unless another thread has started to. A failure is not kept.
    pub fn get_or_build(&self, key: K, build: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let (entry, _evicted) = self.reserve(key.clone());
        let value = entry.value.get_or_init(|| build().map(Arc::new)).clone();
        if value.is_err() {
            let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
            if entries
                .get(&key)
                .is_some_and(|held| Arc::ptr_eq(held, &entry))
            {
                entries.remove(&key);
            }
        }
        value
    }

    /// The key's entry, and the least recently used one if it had to make room.
    fn reserve(&self, key: K) -> (Arc<Entry<V>>, Option<Arc<Entry<V>>>) {
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let mut evicted = None;
        if entries.len() >= self.capacity && !entries.contains_key(&key) {
            let oldest = entries
                .iter()
                .min_by_key(|(_, entry)| entry.last_used.load(Relaxed));
            if let Some(oldest) = oldest.map(|(key, _)| key.clone()) {
                evicted = entries.remove(&oldest);
            }
        }
        let entry = entries.entry(key).or_insert_with(|| {
            Arc::new(Entry {
                value: OnceLock::new(),
                last_used: AtomicU64::new(0),
            })
        });
        entry
            .last_used
            .store(self.clock.fetch_add(1, Relaxed), Relaxed);
        (Arc::clone(entry), evicted)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::Error;

    #[test]
    fn threads_that_ask_at_once_build_once() {
        let (cache, builds, start) = (MemoryCache::new(4), AtomicU64::new(0), Barrier::new(8));
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    let value = cache.get_or_build(1, || Ok(builds.fetch_add(1, Relaxed)));
                    assert_eq!(*value.unwrap(), 0);
                });
            }
        });
        assert_eq!(builds.load(Relaxed), 1);
    }

    #[test]
    fn other_keys_are_served_during_a_build() {
        let cache = MemoryCache::new(4);
        cache.get_or_build(1, || Ok(10)).unwrap();
        let built = cache.get_or_build(2, || {
            assert_eq!(cache.get(&2), None);
            Ok(*cache.get(&1).unwrap() + *cache.get_or_build(3, || Ok(5))?)
        });
        assert_eq!(*built.unwrap(), 15);
    }

    #[test]
    fn the_least_recently_used_entry_goes() {
        let cache = MemoryCache::new(2);
        cache.get_or_build(1, || Ok(())).unwrap();
        cache.get_or_build(2, || Ok(())).unwrap();
        cache.get(&1).unwrap();
        cache.get_or_build(3, || Ok(())).unwrap();
        assert_eq!(
            [1, 2, 3].map(|key| cache.get(&key).is_some()),
            [true, false, true]
        );
    }

    #[test]
    fn a_failure_is_tried_again() {
        let cache = MemoryCache::new(2);
        assert!(
            cache
                .get_or_build(1, || Err(Error::Setup("no".into())))
                .is_err()
        );
        assert_eq!(*cache.get_or_build(1, || Ok(7)).unwrap(), 7);
    }
}
