//! Joining a map to a walk where the cost model says that one kernel beats the two. A join saves a
//! pass over memory, but its kernel needs the registers of both.

use crate::ir::Graph;
use crate::schedule::choose::{Winners, choose, is_small};
use crate::schedule::fuse::along_walk;
use crate::schedule::{Memory, Request, Schedule, Step};

/// How many launches apart the two may be.
const REACH: usize = 8;

pub fn join_where_faster(
    graph: &mut Graph,
    memory: &Memory,
    request: &Request,
    steps: &mut Vec<Step>,
    winners: &mut Winners,
) {
    let mut guest = 0;
    while guest < steps.len() {
        let mut hosts = guest.saturating_sub(REACH)..steps.len().min(guest + REACH);
        let joined = hosts.find_map(|host| {
            Some((
                host,
                join(graph, memory, request, steps, [host, guest], winners)?,
            ))
        });
        if let Some((host, step)) = joined {
            steps[host] = step;
            steps.remove(guest);
        } else {
            guest += 1;
        }
    }
}

/// Whether the work at `from` can run as part of the launch at `to`.
fn can_move(steps: &[Step], from: usize, to: usize) -> bool {
    let feeds = |earlier: usize, later: usize| {
        let (read, mut touched) = (
            steps[later].kernel.tensors(),
            steps[earlier].kernel.tensors(),
        );
        touched.retain(|&(_, is_written)| is_written);
        (touched.iter()).any(|&(tensor, _)| read.contains(&(tensor, false)))
    };
    (from + 1..=to).all(|later| !feeds(from, later))
        && (to..from).all(|earlier| !feeds(earlier, from))
}

fn join(
    graph: &mut Graph,
    memory: &Memory,
    request: &Request,
    steps: &[Step],
    [host, guest]: [usize; 2],
    winners: &mut Winners,
) -> Option<Step> {
    let (walking, mapping) = (&steps[host], &steps[guest]);
    let (Schedule::Loops(walk, _), Schedule::Loops(map, _)) =
        (&walking.schedule, &mapping.schedule)
    else {
        return None;
    };
    let group = along_walk(graph, walk, map).filter(|_| can_move(steps, guest, host))?;
    // A sweep or a test asks for a candidate by rank, and gets the joined kernel's.
    if request.choice.is_none() && is_small(graph, memory, walk) {
        return None;
    }
    graph.share();
    let choice = choose(graph, memory, &group, request, winners)?;
    // A join changes the order of the walk's sums, so it must not depend on `generic`.
    let specialised = Request {
        generic: false,
        ..request.clone()
    };
    let alone = match request.generic {
        true => {
            choose(graph, memory, map, &specialised, winners)?
                .rating
                .cycles
        }
        false => mapping.rating.cycles,
    };
    let faster = request.choice.is_some() || choice.rating.cycles < walking.rating.cycles + alone;
    faster.then(|| choice.map(|loops| Schedule::Loops(group, loops)))
}
