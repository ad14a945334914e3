//! The shapes of a block's work: which instructions multiply, and how large a tile they cover.

use crate::DType;
use crate::target::Target;

/// Tiles are made of lines of this many bytes.
pub const LINE_BYTES: i64 = 128;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_BYTES: i64 = 1024;
const REGISTERS: i64 = 65536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// Fused multiply-adds, exact in the element type.
    Scalar,
    /// `mma.sync`: a warp multiplies from its registers.
    Mma,
    /// `wgmma`: four warps multiply from shared memory.
    Wgmma,
}

impl Engine {
    pub fn best(element: DType, tf32: bool, target: &Target) -> Engine {
        let on_tensor_cores = match element {
            DType::F32 => tf32 && target.arch >= 80,
            _ => element.size() == 2,
        };
        match (on_tensor_cores, target.arch) {
            (false, _) => Engine::Scalar,
            (true, 90) => Engine::Wgmma,
            (true, _) => Engine::Mma,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Engine::Scalar => "scalar",
            Engine::Mma => "mma",
            Engine::Wgmma => "wgmma",
        }
    }

    /// The threads that own a part of the tile together.
    pub fn team(self) -> i64 {
        match self {
            Engine::Scalar => 1,
            Engine::Mma => 32,
            Engine::Wgmma => 128,
        }
    }

    /// The rows and columns of a block, then those of a team.
    fn shapes(self, element: DType) -> &'static [[i64; 4]] {
        match (self, element) {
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub engine: Engine,
    pub element: DType,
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
    pub fn all(engine: Engine, element: DType, target: &Target) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for &[rows, columns, own_rows, own_columns] in engine.shapes(element) {
            for resident in 1..=4 {
                let mut tile = Tile {
                    engine,
                    element,
                    size: [rows, columns],
                    own: [own_rows, own_columns],
                    stages: 0,
                    resident,
                };
                let room =
                    (i64::from(target.shared_bytes) + RESERVED_BYTES) / resident - RESERVED_BYTES;
                let useful = match engine {
                    _ if target.arch < 80 => 2,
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
        LINE_BYTES / self.element.size() as i64
    }

    pub fn accumulator(&self) -> DType {
        match self.element {
            DType::F64 => DType::F64,
            _ => DType::F32,
        }
    }

    pub fn threads(&self) -> i64 {
        self.size[0] / self.own[0] * (self.size[1] / self.own[1]) * self.engine.team()
    }

    /// The registers that a thread has left beside its sums.
    pub fn spare_registers(&self) -> i64 {
        let words = self.accumulator().size() as i64 / 4;
        let sums = self.own[0] * self.own[1] / self.engine.team() * words;
        (REGISTERS / (self.threads() * self.resident) / 8 * 8).min(255) - sums
    }

    /// The bytes from one line to the next, and the multiple of a line's number by which its
    /// chunks are permuted.
    pub fn line_layout(&self, along_depth: bool) -> (i64, i64) {
        match (self.engine, along_depth) {
            (Engine::Scalar, true) => (LINE_BYTES + 16, 0),
            (Engine::Scalar, false) => (LINE_BYTES, 0),
            // These are read a word at a time: two chunks from each of four lines.
            (_, false) if self.element == DType::F32 => (LINE_BYTES, 2),
            _ => (LINE_BYTES, 1),
        }
    }

    /// Whether the tile of the factor on `side` can have lines that run along its own axis.
    pub fn can_run_across(&self, side: usize) -> bool {
        let whole_lines = self.size[side] % self.depth() == 0;
        match self.engine {
            Engine::Scalar => {
                whole_lines && self.own[side] % (16 / self.element.size() as i64) == 0
            }
            // `wgmma` transposes only 16-bit elements, but takes its left factor from registers too.
            Engine::Wgmma if self.element == DType::F32 => side == 0,
            Engine::Wgmma => self.own[side] % self.depth() == 0,
            Engine::Mma => whole_lines,
        }
    }

    fn stage_bytes(&self) -> i64 {
        (self.size[0] + self.size[1]) * self.line_layout(true).0
    }

    /// The sums are put in shared memory before they are stored, in lines this much longer than
    /// the tile so that they miss each other's banks.
    pub const SUM_PADDING: i64 = 4;

    pub fn shared_bytes(&self) -> i64 {
        let [rows, columns] = self.size;
        let sums = rows * columns + rows.max(columns) * Self::SUM_PADDING;
        (self.stages * self.stage_bytes()).max(sums * self.accumulator().size() as i64)
    }
}
