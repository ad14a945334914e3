//! The body of a kernel whose blocks act as one. Each write to shared memory goes to all of them, and a
//! barrier is a wait until the arrays that were written are full.

use super::Printer;
use crate::kernel::{Place, Space, Statement};

fn array_written(statement: &Statement) -> Option<usize> {
    match *statement {
        Statement::Write(
            Place {
                space: Space::Shared(array),
                ..
            },
            _,
        ) => Some(array),
        _ => None,
    }
}

impl Printer<'_> {
    /// `body` has all of the kernel's barriers. Every thread of a cluster runs it, or none does.
    pub(super) fn in_cluster(&mut self, body: &[Statement]) {
        let shared = &self.kernel.shared;
        for array in body.iter().filter_map(array_written) {
            let bytes = shared[array].len * shared[array].dtype.size() as i64;
            self.line(format!("expect_array({array}, {bytes});"));
        }
        // A block must expect its arrays before another writes to them.
        let first_write = body.iter().position(|each| array_written(each).is_some());
        let (alone, together) = body.split_at(first_write.unwrap_or(0));
        self.line("announce_start();".into());
        self.statements(alone);
        self.line("await_cluster();".into());
        for phase in together.split_inclusive(|each| matches!(each, Statement::Barrier)) {
            let Some((Statement::Barrier, before)) = phase.split_last() else {
                return self.statements(phase);
            };
            self.statements(before);
            for array in before.iter().filter_map(array_written) {
                self.line(format!("await_array({array});"));
            }
        }
    }
}
