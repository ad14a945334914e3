//! Choosing a group's schedule: candidates come from its access pattern, each is lowered, and the
//! kernel that the cost model rates best wins. Nothing is timed, so the choice is repeatable.

mod cost;
mod maps;
mod pattern;
mod sample;
mod staged;
mod teams;

use rustc_hash::FxHashMap;

pub use cost::Rating;

use super::Request;
use super::group::Group;
use super::kernel::Kernel;
use super::lower::lower;
use super::memory::Memory;
use super::schedule::{Form, Schedule};
use crate::ir::Graph;
use pattern::Pattern;

/// With fewer reads and writes than this, a kernel's time is that of its launch.
const SMALL_WORK: i64 = 1 << 19;
/// The shared memory that a block can have without opting in.
const SHARED_BYTES: i64 = 48 << 10;

struct Candidate {
    /// The family, and then the setting of each of its knobs.
    knobs: [usize; 6],
    schedule: Schedule,
}

pub struct Choice {
    pub schedule: Schedule,
    pub kernel: Kernel,
    pub rating: Rating,
    pub candidates: usize,
}

pub fn choose(graph: &Graph, memory: &Memory, group: &Group, request: &Request) -> Option<Choice> {
    let pattern = Pattern::new(graph, memory, group);
    let small = pattern.work < SMALL_WORK && request.choice.is_none();
    let mut candidates = match group.by_teams {
        true if small => teams::plain(&pattern),
        true => teams::candidates(&pattern),
        false if small => maps::plain(&pattern, request.generic),
        false if request.generic => maps::steady(&pattern),
        false => maps::candidates(&pattern),
    };
    // Loops give one text for many sizes, and take terms in the same order.
    if small && request.generic {
        candidates.iter_mut().for_each(|c| roll_up(&mut c.schedule));
    }
    let count = candidates.len();
    let attempt = |schedule: &Schedule| {
        let kernel = lower(graph, memory, group, schedule)?;
        (kernel.shared_bytes() <= SHARED_BYTES).then(|| Choice {
            schedule: schedule.clone(),
            rating: Rating::of(&kernel, pattern.bytes, request.target),
            kernel,
            candidates: count,
        })
    };
    let best = match request.choice {
        Some(rank) => candidates
            .get(rank % count.max(1))
            .and_then(|c| attempt(&c.schedule)),
        None => descend(&candidates, attempt),
    };
    best.or_else(|| {
        let plain = match group.by_teams {
            true => teams::plain(&pattern),
            false => maps::plain(&pattern, true),
        };
        let mut schedule = plain.into_iter().next()?.schedule;
        roll_up(&mut schedule);
        attempt(&schedule)
    })
}

fn roll_up(schedule: &mut Schedule) {
    schedule.unroll = 1;
    if let Form::Teams(teams) = &mut schedule.form {
        teams.unrolled_steps = 1;
    }
}

/// The best candidate that turning one knob at a time finds, starting from each family's first.
fn descend(
    candidates: &[Candidate],
    attempt: impl Fn(&Schedule) -> Option<Choice>,
) -> Option<Choice> {
    let mut best: Option<Choice> = None;
    let mut rated: FxHashMap<&Schedule, f64> = FxHashMap::default();
    for family in candidates.chunk_by(|a, b| a.knobs[0] == b.knobs[0]) {
        let mut current = family[0].knobs;
        for knob in 1..current.len() {
            // For each setting of this knob, the candidate that is otherwise nearest.
            let distance = |c: &&Candidate| {
                (c.knobs.iter().zip(current))
                    .filter(|(a, b)| *a != b)
                    .count()
            };
            let last = family.iter().map(|c| c.knobs[knob]).max().unwrap_or(0);
            let nearest = |setting| {
                family
                    .iter()
                    .filter(|c| c.knobs[knob] == setting)
                    .min_by_key(distance)
            };
            let mut leader = (f64::INFINITY, current);
            for candidate in (0..=last).filter_map(nearest) {
                let cycles = *rated.entry(&candidate.schedule).or_insert_with(|| {
                    let choice = attempt(&candidate.schedule);
                    let cycles = choice.as_ref().map_or(f64::INFINITY, |c| c.rating.cycles);
                    if cycles < best.as_ref().map_or(f64::INFINITY, |c| c.rating.cycles) {
                        best = choice;
                    }
                    cycles
                });
                if cycles < leader.0 {
                    leader = (cycles, candidate.knobs);
                }
            }
            current = leader.1;
        }
    }
    best
}
