//! Threads for the compiler, which recurses over expressions and must not use the caller's stack.
//!
//! They are not rayon's: a compile would hold up CPU calls there.

use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};

use crate::{Error, Result};

/// Address space only: pages are committed as they are touched.
const STACK_BYTES: usize = 256 << 20;

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let span = tracing::Span::current();
    let traced = move || tracing::dispatcher::with_default(&subscriber, || span.in_scope(work));
    let builder = thread::Builder::new()
        .name("opforge".into())
        .stack_size(STACK_BYTES);
    (builder.spawn_scoped(scope, traced))
        .map_err(|error| Error::Setup(format!("cannot start the compiler's thread: {error}")))
}

fn join<T>(handle: ScopedJoinHandle<T>) -> T {
    handle.join().unwrap_or_else(|panic| resume_unwind(panic))
}

pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| join(spawn(scope, work)?))
}

/// Maps the items in parallel, keeping their order.
pub fn map<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let done = places.map_while(|at| Some((at, work(items.get(at)?))));
        done.collect::<Vec<_>>()
    };
    let count = match items.len() {
        few @ 0..2 => few,
        many => many.min(thread::available_parallelism().map_or(1, NonZero::get)),
    };
    thread::scope(|scope| {
        let workers = (0..count).map(|_| spawn(scope, worker));
        let workers = workers.collect::<Result<Vec<_>>>()?;
        let mut done: Vec<_> = workers.into_iter().flat_map(join).collect();
        done.sort_by_key(|&(at, _)| at);
        done.into_iter().map(|(_, result)| result).collect()
    })
}
