//! The kernel IR: what each thread of one launch does, statement by statement.

use crate::DType;
use crate::ir::{Graph, Id, TensorId, Var, ceil_div};
use crate::target::VECTOR_BYTES;

#[derive(Clone, Debug)]
pub struct Kernel {
    /// Holds the expressions that the statements name.
    pub graph: Graph,
    /// Its extent is the size of the grid.
    pub block: Var,
    /// Its extent is the size of a block.
    pub thread: Var,
    /// How many of the device's blocks make up one of these. They run as a cluster, in which each
    /// keeps a whole copy of the shared arrays.
    pub cluster: i64,
    pub shared: Vec<SharedArray>,
    pub body: Vec<Statement>,
}

#[derive(Clone, Copy, Debug)]
pub struct SharedArray {
    pub dtype: DType,
    pub len: i64,
}

impl SharedArray {
    /// Rounded up, so that every array starts aligned.
    pub fn bytes(self) -> i64 {
        ceil_div(self.len * self.dtype.size() as i64, VECTOR_BYTES) * VECTOR_BYTES
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    Global(TensorId),
    /// By position in [`Kernel::shared`].
    Shared(usize),
}

/// The element at `base + offset`. Where `guard` fails, a read gives 0 and a write does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub space: Space,
    pub base: Id,
    pub offset: i64,
    pub guard: Id,
}

impl Place {
    pub fn is_shared(&self) -> bool {
        matches!(self.space, Space::Shared(_))
    }
}

/// A value that a loop updates. `current` and `result` are externals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Accumulator {
    pub initial: Id,
    pub current: Id,
    pub next: Id,
    pub result: Id,
}

#[derive(Clone, Debug)]
pub enum Statement {
    /// Computes a node from its operands.
    Let(Id),
    /// One aligned access that defines an external for each element that is used.
    Read(Place, Vec<Option<Id>>),
    /// One aligned access.
    Write(Place, Vec<Id>),
    /// Defines `result` as the `value` of the lane whose number differs by an XOR with `distance`.
    Shuffle {
        result: Id,
        value: Id,
        distance: i64,
    },
    Barrier,
    /// Reports the program's check at this position.
    Fault {
        check: usize,
        when: Id,
    },
    Loop {
        var: Var,
        count: Id,
        accumulators: Vec<Accumulator>,
        body: Vec<Statement>,
    },
    /// Runs `body` with `var` set to `value`, if that is within the variable's extent.
    Region {
        var: Var,
        value: Id,
        body: Vec<Statement>,
    },
}

impl Statement {
    /// The values that the statement itself uses, not counting those that its body does.
    pub fn uses(&self, graph: &Graph) -> Vec<Id> {
        match self {
            Statement::Let(id) => graph.node(*id).operands(),
            Statement::Read(place, _) => vec![place.base, place.guard],
            Statement::Write(place, values) => [&[place.base, place.guard], &values[..]].concat(),
            Statement::Shuffle { value, .. } | Statement::Region { value, .. } => vec![*value],
            Statement::Barrier => Vec::new(),
            Statement::Fault { when, .. } => vec![*when],
            Statement::Loop {
                count,
                accumulators,
                ..
            } => {
                let ends = accumulators.iter().flat_map(|sum| [sum.initial, sum.next]);
                ends.chain([*count]).collect()
            }
        }
    }

    /// The values that statements after this one can use.
    pub fn defines(&self) -> Vec<Id> {
        match self {
            Statement::Let(result) | Statement::Shuffle { result, .. } => vec![*result],
            Statement::Read(_, elements) => elements.iter().flatten().copied().collect(),
            Statement::Loop { accumulators, .. } => {
                accumulators.iter().map(|sum| sum.result).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn body(&self) -> &[Statement] {
        match self {
            Statement::Loop { body, .. } | Statement::Region { body, .. } => body,
            _ => &[],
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

/// How far the compiler is to unroll a loop. A short body gains, because its reads then overlap.
pub fn steps_at_once(body: &[Statement]) -> i64 {
    if flattened(body).len() <= 24 { 4 } else { 1 }
}

impl Kernel {
    pub fn blocks(&self) -> i64 {
        self.graph.extent(self.block)
    }

    pub fn threads(&self) -> i64 {
        self.graph.extent(self.thread)
    }

    /// The blocks that are launched, and the threads of each.
    pub fn geometry(&self) -> (i64, i64) {
        let blocks = self.blocks().saturating_mul(self.cluster);
        (blocks, self.threads() / self.cluster)
    }

    pub fn shared_bytes(&self) -> i64 {
        self.shared.iter().map(|array| array.bytes()).sum()
    }

    pub fn dtype(&self, space: Space) -> DType {
        match space {
            Space::Global(tensor) => self.graph.tensor(tensor).dtype,
            Space::Shared(array) => self.shared[array].dtype,
        }
    }
}
