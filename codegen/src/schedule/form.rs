//! The schedule of a group: plain data that says which thread computes what.

use crate::ir::{Graph, TensorId, Var};

/// A team walks a row of at least this many vectors as vectors, wherever it starts and ends.
pub const SHORTEST_PEELED: i64 = 16;

/// A variable with more values than this is a loop.
pub const LONGEST_UNROLLED: i64 = 16;

/// Some variables merged into one, the last fastest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub vars: Vec<Var>,
    /// How many consecutive points one thread computes, unrolled.
    pub tile: i64,
}

impl Axis {
    pub fn new(vars: &[Var], tile: i64) -> Axis {
        let vars = vars.to_vec();
        Axis { vars, tile }
    }

    pub fn extent(&self, graph: &Graph) -> i64 {
        graph.points(&self.vars)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loops {
    /// The group's rows. Neighbouring threads differ in the last axis.
    pub axes: Vec<Axis>,
    pub threads: i64,
    /// Reductions in a thread are unrolled up to this many terms.
    pub unroll: i64,
    pub form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Each thread computes one tile.
    Threads {
        /// After this many tiles of the last axis, threads go along the one before it. A warp then
        /// covers a rectangle, and can transpose it in registers.
        run: Option<i64>,
    },
    Teams(Teams),
    Blocks(Blocks),
}

/// A team of threads computes each tile of rows, sharing out its reductions and elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Teams {
    pub lanes: i64,
    /// Over how many blocks, and so multiprocessors, a team's lanes are spread.
    pub cluster: i64,
    /// How many teams are interleaved, so that neighbouring threads work on neighbouring rows.
    pub abreast: i64,
    /// A lane's tile in the last two variables that it shares out.
    pub tile: [i64; 2],
    /// A lane's steps are unrolled up to this many, which keeps the row in registers.
    pub unrolled_steps: i64,
}

/// Each block computes a box, with the help of shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// The box's size along each axis.
    pub spans: Vec<i64>,
    /// A tensor of which the part that the box reads, halo and all, is staged first.
    pub staged: Option<TensorId>,
    pub drain: Drain,
}

/// How a block's results reach the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Drain {
    /// Straight from the thread that computed them.
    Direct,
    /// The box is one run of the output, staged and then stored as aligned vectors.
    Aligned,
    /// Staged with padded rows, and then stored in the output's order, `width` elements a thread.
    Transposed { width: i64 },
}
