//! Choosing a group's schedule: candidates come from its access pattern, each is lowered, and the
//! kernel that the cost model rates best wins. Nothing is timed, so the choice is repeatable.

mod maps;
mod pattern;
mod search;
mod staged;
mod teams;
mod winners;

pub use winners::Winners;

use crate::ir::{Graph, ceil_div};
use crate::kernel::Kernel;
use crate::lower;
use crate::schedule::form::{Form, Loops};
use crate::schedule::group::Group;
use crate::schedule::{Memory, Rating, Request};
use crate::target::Target;
use pattern::Pattern;
use search::descend;
use winners::{Winner, likeness};

/// With fewer reads and writes than this, a kernel's time is that of its launch.
pub const SMALL_WORK: i64 = 1 << 19;
/// The shared memory that a block can have without opting in.
const SHARED_BYTES: i64 = 48 << 10;

const SHORT_UNROLL: i64 = 4;
/// A kernel that runs in one wave, and makes so many trips to memory, waits for them.
const MANY_TRIPS: f64 = 8.0;

struct Candidate {
    /// The family, and then the setting of each of its knobs.
    knobs: [usize; 6],
    schedule: Loops,
}

/// A schedule, its kernel, and what the cost model makes of that.
pub struct Choice<S = Loops> {
    pub schedule: S,
    pub kernel: Kernel,
    pub rating: Rating,
    pub candidates: usize,
}

impl<S> Choice<S> {
    pub fn map<T>(self, change: impl FnOnce(S) -> T) -> Choice<T> {
        Choice {
            schedule: change(self.schedule),
            kernel: self.kernel,
            rating: self.rating,
            candidates: self.candidates,
        }
    }
}

pub fn is_small(graph: &Graph, memory: &Memory, group: &Group) -> bool {
    Pattern::new(graph, memory, group).work < SMALL_WORK
}

pub fn choose(
    graph: &Graph,
    memory: &Memory,
    group: &Group,
    request: &Request,
    winners: &mut Winners,
) -> Option<Choice> {
    let pattern = Pattern::new(graph, memory, group);
    let small = pattern.work < SMALL_WORK && request.choice.is_none();
    let mut candidates = match group.by_teams {
        true if small => teams::plain(&pattern),
        true => teams::candidates(&pattern, request.target.largest_cluster()),
        false if small => maps::plain(&pattern, request.generic),
        false if request.generic => maps::steady(&pattern),
        false => maps::candidates(&pattern),
    };
    // Only then is the thread that reads an element the one that writes it.
    if group.is_in_place(graph) {
        candidates.retain(|candidate| matches!(candidate.schedule.form, Form::Threads { .. }));
    }
    // Loops give one text for many sizes, and take terms in the same order.
    if small && request.generic {
        candidates
            .iter_mut()
            .for_each(|c| roll_up(&mut c.schedule, 1));
    }
    let count = candidates.len();
    // Rated for one multiprocessor, many sizes fill the device alike, and so come to the same text.
    let is_steady = request.generic && !group.by_teams;
    let multiprocessors = if is_steady {
        1
    } else {
        request.target.multiprocessors
    };
    let rate = |kernel: &Kernel, multiprocessors| {
        Rating::of(
            kernel,
            pattern.bytes,
            pattern.width,
            Target {
                multiprocessors,
                ..request.target
            },
        )
    };
    let attempt = |schedule: &Loops| {
        let mut kernel = lower::loops(graph, memory, group, schedule)?;
        let mut rating = rate(&kernel, multiprocessors);
        // Left alone, the assembler would delay reads to save registers for blocks that never come, or
        // take so many that there is a second wave.
        let room = rating.resident_warps * f64::from(request.target.multiprocessors);
        if !small && !request.generic && rating.round_trips >= MANY_TRIPS && rating.warps <= room {
            kernel.resident = Some(ceil_div(
                kernel.geometry().0,
                request.target.multiprocessors.into(),
            ));
        }
        // A cluster's blocks wait for each other, so they need all the neighbours that they were rated with.
        if kernel.cluster > 1 && rating.resident_blocks > 1.0 {
            kernel.resident = Some(rating.resident_blocks as i64);
        }
        // With no such bound, an assembler that must spill may keep just 32 registers.
        if rating.spilled > 0.0 {
            kernel.resident = kernel.resident.or(Some(1));
        }
        // Teams that step through rows all end together, so each further wave costs in full.
        if group.serial.is_some() && rating.warps > room {
            rating.cycles *= (rating.warps / room).ceil() / (rating.warps / room);
        }
        (kernel.shared_bytes() <= SHARED_BYTES).then(|| Choice {
            schedule: schedule.clone(),
            rating,
            kernel,
            candidates: count,
        })
    };
    let best = match request.choice {
        Some(rank) => candidates
            .get(rank % count.max(1))
            .and_then(|c| attempt(&c.schedule)),
        None => {
            let key = likeness(graph, memory, group, request);
            let again = winners.get(&key).and_then(|&Winner { rank, unroll }| {
                let mut schedule = candidates.get(rank)?.schedule.clone();
                if let Some(unroll) = unroll {
                    roll_up(&mut schedule, unroll);
                }
                attempt(&schedule)
            });
            // If the group is too large to unroll in full, its tiles and vectors still pay.
            again.or_else(|| {
                [None, Some(SHORT_UNROLL)].into_iter().find_map(|unroll| {
                    if let Some(unroll) = unroll {
                        (candidates.iter_mut()).for_each(|c| roll_up(&mut c.schedule, unroll));
                    }
                    let best = descend(&candidates, attempt)?;
                    let rank = candidates
                        .iter()
                        .position(|c| c.schedule == best.schedule)?;
                    winners.insert(key, Winner { rank, unroll });
                    Some(best)
                })
            })
        }
    };
    let mut best = best.or_else(|| {
        let plain = match group.by_teams {
            true => teams::plain(&pattern),
            false => maps::plain(&pattern, true),
        };
        let mut schedule = plain.into_iter().next()?.schedule;
        roll_up(&mut schedule, 1);
        attempt(&schedule)
    })?;
    if is_steady {
        best.rating = rate(&best.kernel, request.target.multiprocessors);
    }
    Some(best)
}

fn roll_up(schedule: &mut Loops, unroll: i64) {
    schedule.unroll = schedule.unroll.min(unroll);
    if let Form::Teams(teams) = &mut schedule.form {
        teams.unrolled_steps = 1;
    }
}
