//! Shares tasks among rayon's threads and the caller's, which so needs no waking when they are done.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How long the caller waits for the other threads' last tasks before it sleeps.
const SPIN: Duration = Duration::from_micros(200);

thread_local! {
    /// Whether this thread is within a task, around which all others have tasks too.
    static IS_SHARING: Cell<bool> = const { Cell::new(false) };
}

struct Sharing(bool);

impl Drop for Sharing {
    fn drop(&mut self) {
        IS_SHARING.set(self.0);
    }
}

/// The threads that are free to take tasks.
pub fn threads() -> usize {
    if IS_SHARING.get() {
        1
    } else {
        rayon::current_num_threads()
    }
}

/// Calls `work` once on each of at most so many threads, with a source of tasks. Gives the first error
/// among the tasks', after which a thread may leave its further ones to the others.
pub fn tasks<T: Send, E: Send>(
    tasks: impl DoubleEndedIterator<Item = T> + ExactSizeIterator + Send,
    most: usize,
    work: impl Fn(&mut dyn Iterator<Item = T>) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let count = most.min(tasks.len());
    if count < 2 || threads() < 2 {
        return work(&mut { tasks });
    }
    let (tasks, first_error, busy) = (
        Mutex::new(tasks.enumerate()),
        Mutex::new(None),
        AtomicUsize::new(0),
    );
    let take_part = |is_caller: bool| {
        let (_restore, mut latest) = (Sharing(IS_SHARING.replace(true)), 0);
        // From opposite ends, each thread tends to get the memory that it had in the step before.
        let mut source = std::iter::from_fn(|| {
            let mut tasks = tasks.lock().ok()?;
            let (place, task) = if is_caller {
                tasks.next()
            } else {
                tasks.next_back()
            }?;
            latest = place;
            Some(task)
        });
        if let (Err(error), Ok(mut first)) = (work(&mut source), first_error.lock())
            && first.as_ref().is_none_or(|&(earlier, _)| latest < earlier)
        {
            *first = Some((latest, error));
        }
    };
    rayon::in_place_scope(|scope| {
        for _ in 1..count.min(threads()) {
            scope.spawn(|_| {
                busy.fetch_add(1, Ordering::Relaxed);
                take_part(false);
                busy.fetch_sub(1, Ordering::Relaxed);
            });
        }
        take_part(true);
        let done = Instant::now();
        while busy.load(Ordering::Relaxed) > 0 && done.elapsed() < SPIN {
            std::hint::spin_loop();
        }
    });
    first_error
        .into_inner()
        .ok()
        .flatten()
        .map_or(Ok(()), |(_, error)| Err(error))
}
