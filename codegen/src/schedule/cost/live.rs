//! How many registers a kernel's values take.

use rustc_hash::FxHashMap;

use super::count::is_wide;
use crate::ir::{Id, Type};
use crate::kernel::{Kernel, Statement, flattened};

/// For addresses and the like, which no statement shows.
const SPARE: i64 = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Reads {
    /// Where the statements have them, which hides their latency.
    Early,
    /// Just before their first use, where the assembler moves them if registers are short.
    Late,
}

/// The most registers that hold values at one time.
pub fn registers(kernel: &Kernel, reads: Reads) -> i64 {
    let graph = &kernel.graph;
    let statements = flattened(&kernel.body);
    // Each value's first and last statement, and the bytes that it takes.
    let mut spans: FxHashMap<Id, (usize, usize, i64)> = FxHashMap::default();
    let mut loops: Vec<(usize, usize)> = Vec::new();
    // The statement of each read that is yet to be used.
    let mut unused = FxHashMap::<Id, usize>::default();
    let mut late_uses: Vec<(usize, Id)> = Vec::new();
    for (at, statement) in statements.iter().enumerate() {
        loops.retain(|&(_, end)| end >= at);
        let mut defined = statement.defines();
        if let Statement::Loop {
            accumulators, body, ..
        } = statement
        {
            let end = at + flattened(body).len();
            loops.push((at, end));
            late_uses.extend(accumulators.iter().map(|sum| (end, sum.next)));
            // An accumulator's register is that of `current`, then `next`, then `result`.
            defined = accumulators.iter().map(|sum| sum.current).collect();
            spans.extend(accumulators.iter().map(|sum| (sum.result, (end, end, 4))));
        }
        for id in statement.uses(graph) {
            if let Some(read) = unused.remove(&id) {
                let needed = loops
                    .iter()
                    .find(|&&(start, _)| start > read)
                    .map_or(at, |&(start, _)| start);
                for element in statements[read].defines() {
                    unused.remove(&element);
                    spans.entry(element).and_modify(|span| {
                        (span.0, span.1) = (needed.saturating_sub(1).max(read), needed)
                    });
                }
            }
            if let Some((first, last, _)) = spans.get_mut(&id) {
                let outlived = loops.iter().find(|&&(start, _)| start > *first);
                *last = outlived.map_or(at, |&(_, end)| end).max(*last);
            }
        }
        for id in defined {
            let bytes = match statement {
                Statement::Read(place, elements) if elements.len() > 1 => {
                    kernel.dtype(place.space).size().max(3) as i64
                }
                _ if graph.ty(id) == Type::Bool => 1,
                _ if is_wide(graph, id) => 8,
                _ => 4,
            };
            spans.insert(id, (at, at, bytes));
            if reads == Reads::Late && matches!(statement, Statement::Read(..)) {
                unused.insert(id, at);
            }
        }
    }
    for (at, id) in late_uses {
        spans.entry(id).and_modify(|span| span.1 = span.1.max(at));
    }
    let mut changes = vec![0; statements.len() + 1];
    for (first, last, bytes) in spans.into_values() {
        changes[first] += bytes;
        changes[last] -= bytes;
    }
    let live = changes.into_iter().scan(0, |live, change| {
        *live += change;
        Some(*live)
    });
    live.max().unwrap_or(0) / 4 + SPARE
}
