//! Joining a map to a walk where the cost model says that one kernel beats the two. A join saves a
//! pass over memory, but its kernel needs the registers of both.

use crate::ir::Graph;
use crate::schedule::choose::{choose, is_small};
use crate::schedule::fuse::{Work, along_walk};
use crate::schedule::{Choice, Memory, Request, Step};

/// How many launches apart the two may be.
const REACH: usize = 8;

pub fn join_where_faster(
    graph: &mut Graph,
    memory: &Memory,
    request: &Request,
    steps: &mut Vec<Step>,
) {
    let mut guest = 0;
    while guest < steps.len() {
        let mut hosts = guest.saturating_sub(REACH)..steps.len().min(guest + REACH);
        let joined =
            hosts.find_map(|host| Some((host, join(graph, memory, request, steps, host, guest)?)));
        if let Some((host, step)) = joined {
            steps[host] = step;
            steps.remove(guest);
        } else {
            guest += 1;
        }
    }
}

/// Whether the work at `from` can run as part of the launch at `to`.
fn can_move(graph: &Graph, steps: &[Step], from: usize, to: usize) -> bool {
    let feeds = |earlier: usize, later: usize| {
        let reads = steps[later].0.reads(graph);
        steps[earlier]
            .0
            .writes()
            .iter()
            .any(|tensor| reads.contains(tensor))
    };
    (from + 1..=to).all(|later| !feeds(from, later))
        && (to..from).all(|earlier| !feeds(earlier, from))
}

fn join(
    graph: &mut Graph,
    memory: &Memory,
    request: &Request,
    steps: &[Step],
    host: usize,
    guest: usize,
) -> Option<Step> {
    let ((Work::Group(walk), Some(walking)), (Work::Group(map), Some(mapping))) =
        (&steps[host], &steps[guest])
    else {
        return None;
    };
    let group = along_walk(graph, walk, map).filter(|_| can_move(graph, steps, guest, host))?;
    // A sweep or a test asks for a candidate by rank, and gets the joined kernel's.
    if request.choice.is_none() && is_small(graph, memory, walk) {
        return None;
    }
    let choice = choose(graph, memory, &group, request)?;
    // A join changes the order of the walk's sums, so it must not depend on `generic`.
    let specialised = Request {
        generic: false,
        ..request.clone()
    };
    let cycles = |choice: &Choice| choice.rating.cycles;
    let alone = match request.generic {
        true => cycles(&choose(graph, memory, map, &specialised)?),
        false => cycles(mapping),
    };
    let faster = request.choice.is_some() || cycles(&choice) < cycles(walking) + alone;
    faster.then_some((Work::Group(group), Some(choice)))
}
