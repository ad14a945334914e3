//! The shapes of a block's work: which instructions multiply, and how large a tile they cover.

use crate::DType;
use crate::kernel::Lines;
use crate::target::{
    Engine, LINE_BYTES, Matrix, REGISTERS, RESERVED_SHARED_BYTES, THREAD_REGISTERS, Target,
    VECTOR_BYTES,
};

/// The rows and columns of a block, then those of a team.
fn shapes(matrix: Matrix) -> &'static [[i64; 4]] {
    match (matrix.engine, matrix.element) {
        (Engine::Scalar, DType::F64) => &[[128, 64, 8, 4], [64, 64, 4, 4], [64, 16, 4, 2]],
        (Engine::Scalar, _) => &[
            [128, 128, 8, 8],
            [128, 128, 16, 8],
            [256, 128, 16, 8],
            [256, 64, 8, 8],
            [256, 64, 16, 8],
            [128, 96, 8, 12],
            [192, 64, 12, 8],
            [128, 64, 8, 8],
            [64, 64, 8, 4],
            [128, 32, 8, 4],
            [256, 16, 8, 4],
            [256, 12, 8, 3],
            [128, 8, 4, 2],
        ],
        (Engine::Mma, _) => &[
            [128, 256, 64, 64],
            [128, 128, 64, 64],
            [256, 64, 64, 64],
            [128, 64, 64, 32],
            [64, 64, 32, 32],
            [128, 32, 32, 32],
            [128, 16, 32, 16],
        ],
        (Engine::Wgmma, _) => &[
            [128, 256, 64, 256],
            [256, 128, 128, 128],
            [192, 128, 64, 128],
            [128, 192, 64, 192],
            [128, 128, 64, 128],
            [128, 96, 64, 96],
            [256, 64, 128, 64],
            [192, 64, 64, 64],
            [128, 64, 64, 64],
            [64, 256, 64, 128],
            [64, 192, 64, 192],
            [64, 128, 64, 128],
            [64, 64, 64, 64],
            [128, 32, 64, 32],
            [128, 16, 64, 16],
            [128, 8, 64, 8],
        ],
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub matrix: Matrix,
    /// Rows and columns.
    pub size: [i64; 2],
    /// The rows and columns of one team.
    pub own: [i64; 2],
    /// How many steps of the sum shared memory holds.
    pub stages: i64,
    /// How many blocks share a multiprocessor.
    pub resident: i64,
}

impl Tile {
    /// Every tile that the device has the registers and the shared memory for.
    pub fn all(matrix: Matrix, target: &Target) -> Vec<Tile> {
        let (mut tiles, engine) = (Vec::new(), matrix.engine);
        for &[rows, columns, own_rows, own_columns] in shapes(matrix) {
            for resident in 1..=4 {
                let mut tile = Tile {
                    matrix: matrix.within(own_columns),
                    size: [rows, columns],
                    own: [own_rows, own_columns],
                    stages: 0,
                    resident,
                };
                let room = (i64::from(target.shared_bytes) + RESERVED_SHARED_BYTES) / resident
                    - RESERVED_SHARED_BYTES;
                let useful = match engine {
                    _ if !target.copies_asynchronously() => 2,
                    Engine::Scalar => 3,
                    Engine::Mma => 4,
                    Engine::Wgmma => 5,
                };
                tile.stages = (room / tile.stage_bytes()).min(useful);
                let threads = tile.threads() * resident;
                if tile.stages >= 2
                    && tile.shared_bytes() <= room
                    && tile.spare_registers() >= if engine == Engine::Wgmma { 40 } else { 64 }
                    && threads <= i64::from(target.threads_per_multiprocessor)
                {
                    tiles.push(tile);
                }
            }
        }
        tiles
    }

    /// The terms in one step of the sum.
    pub fn depth(&self) -> i64 {
        LINE_BYTES / self.matrix.element.size() as i64
    }

    pub fn threads(&self) -> i64 {
        self.size[0] / self.own[0] * (self.size[1] / self.own[1]) * self.matrix.engine.team()
    }

    /// The registers that a thread has left beside its sums.
    pub fn spare_registers(&self) -> i64 {
        let words = self.matrix.accumulator().size() as i64 / 4;
        let sums = self.own[0] * self.own[1] / self.matrix.engine.team() * words;
        (REGISTERS / (self.threads() * self.resident) / 8 * 8).min(THREAD_REGISTERS) - sums
    }

    /// The layout in shared memory of one step of the factor on `side`: by row or column, then term.
    pub fn lines(&self, side: usize, along_depth: bool) -> Lines {
        let (dtype, size) = (self.matrix.element, [self.size[side], self.depth()]);
        let along = usize::from(along_depth);
        if self.matrix.engine == Engine::Scalar {
            // With no swizzle, a thread's reads lie at constant distances from one address.
            let padding = if along_depth {
                VECTOR_BYTES / dtype.size() as i64
            } else {
                0
            };
            return Lines::padded(dtype, size, along, padding);
        }
        Lines {
            dtype,
            size,
            along,
            length: self.depth(),
            pitch: self.depth(),
            // These are read a word at a time: two chunks from each of four lines.
            swizzle: if !along_depth && dtype == DType::F32 {
                2
            } else {
                1
            },
        }
    }

    /// Whether the tile of the factor on `side` can have lines that run along its own axis.
    pub fn can_run_across(&self, side: usize) -> bool {
        let whole_lines = self.size[side] % self.depth() == 0;
        match self.matrix.engine {
            Engine::Scalar => {
                whole_lines && self.own[side] % (16 / self.matrix.element.size() as i64) == 0
            }
            // `wgmma` transposes only 16-bit elements, but takes its left factor from registers too.
            Engine::Wgmma if self.matrix.element == DType::F32 => side == 0,
            Engine::Wgmma => self.own[side] % self.depth() == 0,
            Engine::Mma => whole_lines,
        }
    }

    fn stage_bytes(&self) -> i64 {
        (self.lines(0, true).len() + self.lines(1, true).len()) * self.matrix.element.size() as i64
    }

    /// The sums are put in shared memory before they are stored, in lines this much longer than
    /// the tile so that they miss each other's banks.
    pub const SUM_PADDING: i64 = 4;

    pub fn shared_bytes(&self) -> i64 {
        let [rows, columns] = self.size;
        let sums = rows * columns + rows.max(columns) * Self::SUM_PADDING;
        (self.stages * self.stage_bytes()).max(sums * self.matrix.accumulator().size() as i64)
    }
}
