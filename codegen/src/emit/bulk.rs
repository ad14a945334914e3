//! Roles, signals and copies of boxes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Printer;
use crate::kernel::{Bulk, Corner, Place, Space, Statement};
use crate::target::WARP;

/// One form of a copy of a box, which becomes a function in the prelude.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BoxCopy {
    verb: &'static str,
    dimensions: usize,
}

impl BoxCopy {
    /// The fields that the template asks for. A function's own three operands come first.
    pub fn helper(&self) -> tera::Value {
        let list = |item: &dyn Fn(usize) -> String| {
            Vec::from_iter((0..self.dimensions).map(item)).join(", ")
        };
        let fields: [(&str, tera::Value); 5] = [
            ("verb", self.verb.into()),
            ("dimensions", self.dimensions.into()),
            ("parameters", list(&|at| format!("i32 x{at}")).into()),
            ("corner", list(&|at| format!("%{}", at + 3)).into()),
            ("inputs", list(&|at| format!("\"r\"(x{at})")).into()),
        ];
        BTreeMap::from(fields).into()
    }
}

impl Printer<'_> {
    pub(super) fn bulk(&mut self, bulk: &Bulk) {
        self.helpers.insert("bulk");
        let places = bulk.places();
        let pointers = Vec::from_iter(places.iter().map(|place| self.pointer(place))).join(", ");
        let call = match *bulk {
            Bulk::Prime { signals, arrivals } => {
                let Space::Shared(array) = signals else {
                    unreachable!("signals are in shared memory")
                };
                let count = self.kernel.shared[array].len;
                format!("prime<{count}, {arrivals}>(shared{array})")
            }
            Bulk::Arrive(_) => format!("arrive({pointers})"),
            Bulk::Expect { bytes, .. } => format!("expect({pointers}, {bytes})"),
            Bulk::Await { parity, .. } => format!("await_phase({pointers}, {})", self.text(parity)),
            Bulk::Fetch {
                ref from, for_all, ..
            } => self.box_copy(if for_all { "multicast" } else { "fetch" }, from, &pointers),
            Bulk::Store { ref to, .. } => self.box_copy("store", to, &pointers),
            Bulk::AwaitStores { pending } => format!("await_stores<{pending}>()"),
        };
        let guard = places.first().and_then(|place: &Place| self.guard(place));
        let test = guard.map_or(String::new(), |on| format!("if ({on}) "));
        self.line(format!("{test}{call};"));
    }

    fn box_copy(&mut self, verb: &'static str, corner: &Corner, pointers: &str) -> String {
        let dimensions = corner.at.len();
        self.box_copies.insert(BoxCopy { verb, dimensions });
        let window = self.parameters.window(&corner.window, self.g);
        let at = Vec::from_iter(corner.at.iter().map(|&id| self.text(id))).join(", ");
        format!("{verb}_box(&{window}, {pointers}, {at})")
    }

    /// The compiler moves registers only between the branches of one `if`.
    pub(super) fn role(
        &mut self,
        threads: &Range<i64>,
        registers: Option<i64>,
        body: &[Statement],
    ) {
        let (first, count) = (threads.start, threads.end - threads.start);
        let test = match count % WARP {
            0 => format!("(u32)(warp - {}) < {}", first / WARP, count / WARP),
            _ => format!("(u32)(thread - {first}) < {count}"),
        };
        let follows = std::mem::replace(&mut self.follows_role, false);
        let prefix = if follows { "else " } else { "" };
        self.line(format!("{prefix}if ({test}) {{"));
        self.indent += 1;
        if let Some(registers) = registers {
            let verb = match registers > self.kernel.registers_at_start() {
                true => "take",
                false => "give",
            };
            self.line(format!("{verb}_registers<{registers}>();"));
        }
        self.statements(body);
        self.close();
        self.follows_role = true;
    }
}
