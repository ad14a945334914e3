//! The statements of a kernel. Each value is defined once, and is visible to the end of its body.

use std::ops::Range;

use super::{Bulk, Place, Space};
use crate::ir::{Graph, Id, TensorId, Var};
use crate::target::Matrix;

/// A value that a loop updates. `current` and `result` are externals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Accumulator {
    pub initial: Id,
    pub current: Id,
    pub next: Id,
    pub result: Id,
}

/// Another lane of the warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The one whose number differs from this lane's by an XOR with this.
    Across(i64),
    /// The one with this number, modulo the size of a warp.
    At(Id),
}

/// One factor of a matrix instruction.
#[derive(Clone, Debug)]
pub enum Factor {
    /// Reals, spread as the instruction wants them. They are rounded to its element type.
    Registers(Vec<Id>),
    /// Lines of 128 bytes from `start` on, in each of which the 16-byte chunks are permuted by an XOR
    /// with the line's number in shared memory, modulo 8.
    Shared {
        start: Place,
        /// `None` if each line holds the terms of one row or column. Else each holds one term of many,
        /// and the lines for the next many start this many elements further on.
        panel: Option<i64>,
    },
}

/// `results = sums + left × right`. Those sums that are externals are overwritten, and gone.
#[derive(Clone, Debug)]
pub struct MatrixProduct {
    pub factors: [Factor; 2],
    pub sums: Vec<Id>,
    pub results: Vec<Id>,
}

#[derive(Clone, Debug)]
pub enum Statement {
    /// Computes a node from its operands.
    Let(Id),
    /// One aligned access that defines an external for each element that is used.
    Read(Place, Vec<Option<Id>>),
    /// Starts bringing a tensor's element into the L2 cache, for a later read by any thread.
    Prefetch(Place),
    /// One aligned access.
    Write(Place, Vec<Id>),
    /// Adds 1 to an `i32` in shared memory, which other threads may be doing too.
    Increment(Place),
    /// Makes an `i32` in a tensor at least this value, which other threads may be doing too.
    Raise(Place, Id),
    /// Leaves a value for later blocks of the launch, in two `i64`s of a tensor that were zeros.
    Post(Place, Id),
    /// Waits until an earlier block has posted there, and defines this as the value.
    Collect(Place, Id),
    /// Starts one aligned copy from a tensor to shared memory, of zeros where `from` is guarded off.
    Copy {
        to: Place,
        from: Place,
        len: i64,
        /// Whether the source is worth keeping in the L1 cache.
        reused: bool,
    },
    /// Makes a group of the copies started since the last group.
    CommitCopies,
    /// Waits for this thread's groups of copies, all but the latest `pending`.
    AwaitCopies {
        pending: i64,
    },
    Bulk(Bulk),
    /// Lets the copy engine, and instructions that multiply from shared memory, see what this thread has put there.
    Publish,
    /// A warp reads four blocks of eight 16-byte rows: lane `8b + r` names row `r` of block `b`. Of
    /// each block, lane `4r + w` gets word `w` of row `r`, or if transposed, element `r` of rows `2w`
    /// and `2w + 1`.
    ReadMatrices {
        row: Place,
        transposed: bool,
        elements: Vec<Id>,
    },
    /// Matrix instructions, in order. Asynchronous ones form a group, and until that has been awaited
    /// their results serve only as further sums.
    Multiply(Matrix, Vec<MatrixProduct>),
    /// Waits for the groups of products, all but the latest `pending`, and frees `sums` for any use.
    AwaitProducts {
        pending: i64,
        sums: Vec<Id>,
    },
    /// Defines `result` as the `value` of another lane.
    Shuffle {
        result: Id,
        value: Id,
        lane: Lane,
    },
    /// Defines an `i32` with a bit set for each lane at which `condition` holds.
    Vote {
        result: Id,
        condition: Id,
    },
    /// Defines how many bits of an `i32` are set.
    CountOnes {
        result: Id,
        bits: Id,
    },
    WarpBarrier,
    /// Of the block, and of its peers.
    Barrier,
    /// Reports the program's check at this position.
    Fault {
        check: usize,
        when: Id,
        /// Those of [`Check::describe`](crate::ir::Check::describe).
        numbers: [Id; 2],
    },
    /// The accumulators all take their next values at once.
    Loop {
        var: Var,
        count: Id,
        /// How many steps the compiler is to make into one.
        unroll: i64,
        accumulators: Vec<Accumulator>,
        body: Vec<Statement>,
    },
    /// Runs `body` with `var` set to `value`, if that is in `0..limit`. The limit is never negative,
    /// nor above the variable's extent.
    Region {
        var: Var,
        value: Id,
        limit: Id,
        body: Vec<Statement>,
    },
    /// What some of the threads do for the rest of the kernel, while the other roles run. Roles end
    /// a kernel's body, or make up that of a role.
    Role {
        threads: Range<i64>,
        /// The registers that each is to have, if the role is whole groups of four warps.
        registers: Option<i64>,
        body: Vec<Statement>,
    },
}

impl Factor {
    pub fn uses(&self) -> Vec<Id> {
        match self {
            Factor::Registers(values) => values.clone(),
            Factor::Shared { start, .. } => vec![start.base],
        }
    }
}

impl Statement {
    /// The earlier values that the statement itself uses, not counting those that its body does.
    pub fn uses(&self, graph: &Graph) -> Vec<Id> {
        match self {
            Statement::Let(id) => graph.node(*id).operands(),
            Statement::Read(place, _)
            | Statement::Prefetch(place)
            | Statement::Increment(place)
            | Statement::Collect(place, _)
            | Statement::ReadMatrices { row: place, .. } => vec![place.base, place.guard],
            Statement::Write(place, values) => [&[place.base, place.guard], &values[..]].concat(),
            Statement::Raise(place, value) | Statement::Post(place, value) => {
                vec![place.base, place.guard, *value]
            }
            Statement::Copy { to, from, .. } => vec![to.base, to.guard, from.base, from.guard],
            Statement::Bulk(bulk) => bulk.uses(),
            Statement::Multiply(_, products) => {
                let mut own = self.defines();
                own.sort_unstable();
                let factors = products.iter().flat_map(|each| &each.factors);
                let sums = products.iter().flat_map(|each| &each.sums).copied();
                let earlier = sums.filter(|sum| own.binary_search(sum).is_err());
                factors.flat_map(Factor::uses).chain(earlier).collect()
            }
            Statement::AwaitProducts { sums, .. } => sums.clone(),
            &Statement::Shuffle { value, lane, .. } => match lane {
                Lane::Across(_) => vec![value],
                Lane::At(lane) => vec![value, lane],
            },
            &Statement::Vote { condition: id, .. } | &Statement::CountOnes { bits: id, .. } => {
                vec![id]
            }
            &Statement::Fault {
                when,
                numbers: [report, bound],
                ..
            } => vec![when, report, bound],
            Statement::CommitCopies
            | Statement::AwaitCopies { .. }
            | Statement::Publish
            | Statement::WarpBarrier
            | Statement::Barrier
            | Statement::Role { .. } => Vec::new(),
            Statement::Loop {
                count,
                accumulators,
                ..
            } => {
                let ends = accumulators.iter().flat_map(|sum| [sum.initial, sum.next]);
                ends.chain([*count]).collect()
            }
            Statement::Region { value, limit, .. } => vec![*value, *limit],
        }
    }

    /// The values that statements after this one can use.
    pub fn defines(&self) -> Vec<Id> {
        match self {
            Statement::Let(result)
            | Statement::Collect(_, result)
            | Statement::Shuffle { result, .. }
            | Statement::Vote { result, .. }
            | Statement::CountOnes { result, .. } => vec![*result],
            Statement::Read(_, elements) => elements.iter().flatten().copied().collect(),
            Statement::ReadMatrices { elements, .. } => elements.clone(),
            Statement::Multiply(_, products) => {
                let results = products.iter().flat_map(|each| &each.results);
                results.copied().collect()
            }
            Statement::Loop { accumulators, .. } => {
                accumulators.iter().map(|sum| sum.result).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn body(&self) -> &[Statement] {
        match self {
            Statement::Loop { body, .. }
            | Statement::Region { body, .. }
            | Statement::Role { body, .. } => body,
            _ => &[],
        }
    }

    pub fn is_role(&self) -> bool {
        matches!(self, Statement::Role { .. })
    }

    /// Whether every thread of the block, or of the role, must reach the statement if any does.
    pub fn is_collective(&self) -> bool {
        matches!(
            self,
            Statement::CommitCopies
                | Statement::AwaitCopies { .. }
                | Statement::Bulk(_)
                | Statement::Publish
                | Statement::ReadMatrices { .. }
                | Statement::Multiply(..)
                | Statement::AwaitProducts { .. }
                | Statement::Shuffle { .. }
                | Statement::Vote { .. }
                | Statement::WarpBarrier
                | Statement::Barrier
        )
    }

    /// The tensor that the statement reads or writes, and how many elements, or lines of a box, at once.
    pub fn global_access(&self) -> Option<(TensorId, usize)> {
        let (place, len) = match self {
            Statement::Read(place, elements) => (place, elements.len()),
            Statement::Write(place, values) => (place, values.len()),
            Statement::Raise(place, _)
            | Statement::Post(place, _)
            | Statement::Collect(place, _) => (place, 1),
            Statement::Copy { from, len, .. } => (from, *len as usize),
            Statement::Bulk(bulk) => {
                let window = &bulk.corner()?.window;
                return Some((window.tensor, window.lines as usize));
            }
            _ => return None,
        };
        match place.space {
            Space::Global(tensor) => Some((tensor, len)),
            Space::Shared(_) => None,
        }
    }
}

/// Every statement at any depth, each before those in its body.
pub fn flattened(statements: &[Statement]) -> Vec<&Statement> {
    let mut all = Vec::with_capacity(statements.len());
    for statement in statements {
        all.push(statement);
        all.extend(flattened(statement.body()));
    }
    all
}
