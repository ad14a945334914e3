//! Batcher's odd-even merge sort, as minima and maxima. Those that no place needs are never computed.

use crate::ir::{Graph, Id, IntOp};

pub(super) fn sorted(graph: &mut Graph, mut values: Vec<Id>) -> Vec<Id> {
    let whole = values.len().next_power_of_two();
    sort(0, whole, &mut |low, high| {
        // A missing value counts as the greatest, and so stays where it is.
        if let Some(&later) = values.get(high) {
            [values[low], values[high]] =
                [IntOp::Min, IntOp::Max].map(|op| graph.int_op(op, values[low], later));
        }
    });
    values
}

fn sort(start: usize, len: usize, exchange: &mut dyn FnMut(usize, usize)) {
    if len > 1 {
        sort(start, len / 2, exchange);
        sort(start + len / 2, len / 2, exchange);
        merge(start, len, 1, exchange);
    }
}

/// Merges the sorted halves of `len` values that lie `gap` apart. Once the even and the odd ones are
/// merged among themselves, only neighbours can be out of order.
fn merge(start: usize, len: usize, gap: usize, exchange: &mut dyn FnMut(usize, usize)) {
    if len == 2 {
        return exchange(start, start + gap);
    }
    merge(start, len / 2, 2 * gap, exchange);
    merge(start + gap, len / 2, 2 * gap, exchange);
    for odd in (1..len - 1).step_by(2) {
        exchange(start + odd * gap, start + (odd + 1) * gap);
    }
}
