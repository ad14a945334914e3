//! A pass over a large tensor leaves its end in the L2 cache, so the next pass starts there.

use super::{Schedule, Step};

/// A smaller tensor stays in the cache from one pass to the next, in any order.
const LARGE_BYTES: i64 = 12 << 20;

pub fn alternate_directions(steps: &mut [Step]) {
    // The large tensors of the latest launch that had any, and its direction.
    let (mut cached, mut was_backwards) = (Vec::new(), false);
    for Step {
        schedule, kernel, ..
    } in steps
    {
        let tensors = kernel.tensors().into_iter().map(|(tensor, _)| tensor);
        let large =
            Vec::from_iter(tensors.filter(|&id| kernel.graph.tensor(id).bytes() >= LARGE_BYTES));
        kernel.backwards = matches!(schedule, Schedule::Loops(..))
            && !was_backwards
            && large.iter().any(|tensor| cached.contains(tensor));
        if !large.is_empty() {
            (cached, was_backwards) = (large, kernel.backwards);
        }
    }
}
