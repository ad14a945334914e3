//! The kernel IR: what each thread of one launch does, statement by statement.

mod bulk;
mod interpret;
mod print;
mod statement;
mod tile;
mod verify;

pub use bulk::{Bulk, Corner, Dimension, Window};
pub use interpret::Machine;
pub use statement::{Accumulator, Factor, Lane, MatrixProduct, Statement, flattened};
pub use tile::{Lines, Registers, SharedTile, swizzled};

use crate::DType;
use crate::ir::{Graph, Id, TensorId, Var, ceil_div};
use crate::target::{REGISTERS, THREAD_REGISTERS, VECTOR_BYTES};

#[derive(Clone, Debug)]
pub struct Kernel {
    /// Holds the expressions that the statements name.
    pub graph: Graph,
    /// Its extent is the size of the grid.
    pub block: Var,
    /// Its extent is the size of a block.
    pub thread: Var,
    /// How many of the device's blocks make up one of these. They run as a cluster, in which each
    /// keeps a whole copy of the shared arrays. One statement fills each of those.
    pub cluster: i64,
    /// So many neighbouring blocks run at once, as a cluster. Each has shared memory of its own, which
    /// the others reach through [`Bulk`] statements alone.
    pub peers: i64,
    /// How many blocks must fit in one multiprocessor, which bounds a thread's registers.
    pub resident: Option<i64>,
    /// Whether the last block starts first. No block may then wait for another.
    pub backwards: bool,
    /// Externals that are parameters, and their values in this launch.
    pub constants: Vec<(Id, i64)>,
    /// If the kernel's tiles are the same at every size: the variables that walk its tensors. Only
    /// the constants of expressions that mention one of them follow from the sizes.
    pub walkers: Option<Vec<Var>>,
    pub shared: Vec<SharedArray>,
    pub body: Vec<Statement>,
}

/// Arrays may overlap. A write to one then spoils what the others hold there.
#[derive(Clone, Copy, Debug)]
pub struct SharedArray {
    pub dtype: DType,
    pub len: i64,
    /// In bytes, and a multiple of the widest access.
    pub start: i64,
}

impl SharedArray {
    /// The first byte after it at which another can start.
    pub fn end(self) -> i64 {
        self.start + ceil_div(self.len * self.dtype.size() as i64, VECTOR_BYTES) * VECTOR_BYTES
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
    pub fn new(g: &mut Graph, space: Space, address: Id, guard: Id) -> Place {
        let offset = g.as_linear(address).constant;
        let base = g.offset(address, offset.wrapping_neg());
        Place {
            space,
            base,
            offset,
            guard,
        }
    }

    pub fn shifted(self, by: i64) -> Place {
        let offset = self.offset + by;
        Place { offset, ..self }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.space, Space::Shared(_))
    }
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
        (self.shared.iter()).fold(0, |bytes, array| bytes.max(array.end()))
    }

    /// The registers of a thread, until its role gives or takes some.
    pub fn registers_at_start(&self) -> i64 {
        let threads = self.threads() * self.resident.unwrap_or(1);
        (REGISTERS / threads / 8 * 8).min(THREAD_REGISTERS)
    }

    pub fn dtype(&self, space: Space) -> DType {
        match space {
            Space::Global(tensor) => self.graph.tensor(tensor).dtype,
            Space::Shared(array) => self.shared[array].dtype,
        }
    }

    /// The tensors that the kernel touches, sorted, and whether it writes each.
    pub fn tensors(&self) -> Vec<(TensorId, bool)> {
        let mut tensors = Vec::new();
        for statement in flattened(&self.body) {
            if let Some((tensor, _)) = statement.global_access() {
                let writes = matches!(
                    statement,
                    Statement::Write(..)
                        | Statement::Raise(..)
                        | Statement::Post(..)
                        | Statement::Bulk(Bulk::Store { .. })
                );
                tensors.push((tensor, writes));
            }
        }
        tensors.sort_by_key(|&(tensor, written)| (tensor, !written));
        tensors.dedup_by_key(|&mut (tensor, _)| tensor);
        tensors
    }
}
