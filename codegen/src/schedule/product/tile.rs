//! The shapes of a block's work: which instructions multiply, and how large a tile they cover.

use crate::DType;
use crate::kernel::Lines;
use crate::target::{
    Engine, LINE_BYTES, Matrix, REGISTERS, RESERVED_SHARED_BYTES, THREAD_REGISTERS, Target,
    VECTOR_BYTES, WARP,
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

/// Likewise for streamed tiles. Odd widths serve to fill the last round of blocks.
const STREAMED_SHAPES: [[i64; 4]; 19] = [
    [128, 256, 64, 256],
    [128, 224, 64, 224],
    [128, 192, 64, 192],
    [128, 160, 64, 160],
    [128, 128, 64, 128],
    [128, 96, 64, 96],
    [128, 64, 64, 64],
    [128, 32, 64, 32],
    [128, 16, 64, 16],
    [128, 8, 64, 8],
    [192, 192, 64, 192],
    [256, 128, 128, 128],
    [256, 64, 128, 64],
    [256, 32, 128, 32],
    [256, 8, 128, 8],
    [64, 128, 64, 128],
    [64, 64, 64, 64],
    [64, 32, 64, 32],
    [64, 8, 64, 8],
];
/// More stages than this hide no more latency.
const MOST_STREAMED_STAGES: i64 = 16;
/// What the roles that do not multiply need.
const FETCHING_REGISTERS: i64 = 40;

/// The copy engine fills the stages, and each block takes many tiles in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    /// So many blocks take neighbouring tiles, and fetch the factor that those share once.
    pub peers: i64,
    /// How many boxes of results each warp can have on their way out.
    pub buffers: i64,
}

impl Stream {
    /// A box of results has the rows of one warp.
    pub const BOX_LINES: i64 = 16;
    pub const BOX_BYTES: i64 = Self::BOX_LINES * LINE_BYTES;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// What one step of the factor is decoded from.
    pub bytes: i64,
    /// The neighbouring terms that a lane decodes.
    pub run: i64,
    /// The columns of the other factor that a stage holds. The rest of the tile repeats them.
    pub columns: i64,
    /// So many teams take each part of the tile, and share out the terms of every step.
    pub slices: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub matrix: Matrix,
    /// Rows and columns.
    pub size: [i64; 2],
    /// The rows and columns of one team.
    pub own: [i64; 2],
    /// The terms in one step of the sum.
    pub depth: i64,
    /// Whether each step's sums start from zero, and are then added to totals in `f32`.
    pub is_promoted: bool,
    /// If the rows' factor is decoded in registers.
    pub packing: Option<Packing>,
    /// How many steps of the sum shared memory holds.
    pub stages: i64,
    /// How many blocks share a multiprocessor.
    pub resident: i64,
    pub stream: Option<Stream>,
}

impl Tile {
    /// One whose step is a line of each factor, and which has no stages yet.
    pub fn new(matrix: Matrix, [rows, columns, own_rows, own_columns]: [i64; 4]) -> Tile {
        Tile {
            matrix: matrix.within(own_columns),
            size: [rows, columns],
            own: [own_rows, own_columns],
            depth: LINE_BYTES / matrix.element.size() as i64,
            is_promoted: false,
            packing: None,
            stages: 0,
            resident: 1,
            stream: None,
        }
    }

    /// Every tile that the device has the registers and the shared memory for.
    pub fn all(matrix: Matrix, is_promoted: bool, target: &Target) -> Vec<Tile> {
        let bare = |&shape: &[i64; 4]| Tile {
            is_promoted,
            ..Tile::new(matrix, shape)
        };
        let filled = shapes(matrix).iter().map(bare);
        let mut tiles = Vec::from_iter(filled.flat_map(|tile| tile.with_stages(0, target)));
        if matrix.engine == Engine::Wgmma && target.copies_boxes() {
            let streamed = STREAMED_SHAPES.iter().map(bare);
            let has_room = |tile: &Tile| tile.spare_registers() >= tile.working_registers();
            tiles.extend(
                streamed
                    .flat_map(|tile| tile.streamed(target))
                    .filter(has_room),
            );
        }
        tiles
    }

    /// The tile for each number of resident blocks that leaves a thread some `more` registers.
    pub fn with_stages(self, more: i64, target: &Target) -> Vec<Tile> {
        let fitted = |resident: i64| {
            let room = (i64::from(target.shared_bytes) + RESERVED_SHARED_BYTES) / resident
                - RESERVED_SHARED_BYTES;
            let useful = match self.matrix.engine {
                _ if !target.copies_asynchronously() => 2,
                Engine::Scalar => 3,
                Engine::Mma => 4,
                Engine::Wgmma => 5,
            };
            let stages = (room / self.stage_bytes()).min(useful);
            let tile = Tile {
                stages,
                resident,
                ..self
            };
            let fits = stages >= 2
                && tile.shared_bytes() <= room
                && tile.spare_registers() >= tile.working_registers() + more
                && tile.threads() * resident <= i64::from(target.threads_per_multiprocessor);
            fits.then_some(tile)
        };
        (1..=4).filter_map(fitted).collect()
    }

    /// The fewest that a thread needs beside its sums.
    fn working_registers(&self) -> i64 {
        match self.matrix.engine {
            Engine::Wgmma => 40,
            _ => 64,
        }
    }

    fn streamed(self, target: &Target) -> Vec<Tile> {
        let ([rows, columns], [own_rows, own_columns], matrix) = (self.size, self.own, self.matrix);
        let box_columns = LINE_BYTES / 2;
        let boxes = own_rows / matrix.shape[0] * (own_columns / box_columns);
        let mut tiles: Vec<Tile> = Vec::new();
        // Sharing pays only where both factors are large.
        let most_peers = if rows.min(columns) < 2 * box_columns {
            1
        } else {
            2
        };
        for peers in 1..=target.largest_cluster().min(most_peers) {
            for buffers in [boxes.min(4), boxes.min(2)] {
                let mut tile = Tile {
                    stream: Some(Stream { peers, buffers }),
                    ..self
                };
                let signals = 2 * MOST_STREAMED_STAGES * DType::I64.size() as i64;
                let buffered = tile.threads() / WARP * buffers * Stream::BOX_BYTES;
                let room = i64::from(target.shared_bytes) - signals - buffered;
                tile.stages = (room / tile.stage_bytes()).min(MOST_STREAMED_STAGES);
                // Fewer buffers are worth having only for another stage.
                let is_as_deep = |last: &Tile| last.stages == tile.stages && last.peers() == peers;
                if tile.stages >= 3 && !tiles.last().is_some_and(is_as_deep) {
                    tiles.push(tile);
                }
            }
        }
        tiles
    }

    pub fn peers(&self) -> i64 {
        self.stream.map_or(1, |stream| stream.peers)
    }

    /// Peers lie along the tile's shorter side, and so share the factor of the longer.
    pub fn peers_along(&self, side: usize) -> i64 {
        let shorter = usize::from(self.size[1] < self.size[0]);
        if side == shorter { self.peers() } else { 1 }
    }

    /// The tile of one product, where so many share the rows and the columns of this.
    pub fn part(&self, parts: [i64; 2]) -> Tile {
        let [size, own] = [self.size, self.own].map(|all| [all[0] / parts[0], all[1] / parts[1]]);
        Tile {
            matrix: self.matrix.within(own[1]),
            size,
            own,
            ..*self
        }
    }

    /// Whether each thread can hold the same places of each part.
    pub fn can_part(&self, parts: [i64; 2]) -> bool {
        let (part, shape) = (self.part(parts), self.matrix.shape);
        match self.matrix.engine {
            _ if parts == [1, 1] => true,
            Engine::Scalar => false,
            Engine::Mma => part.own[0] % shape[0] == 0 && part.own[1] % shape[1] == 0,
            // One instruction takes the columns of both, and each peer fetches eight lines or more.
            Engine::Wgmma => {
                part.own[0] % shape[0] == 0
                    && self.own[1] == self.size[1]
                    && part.own[1] % (8 * self.peers()) == 0
            }
        }
    }

    /// The registers of the threads that multiply and of the others, if those must give some up.
    pub fn registers_by_role(&self) -> Option<[i64; 2]> {
        let groups = (self.threads() / Engine::Wgmma.team()).max(1);
        let at_start = REGISTERS / Engine::Wgmma.team() / (groups + 1) / 8 * 8;
        let taken = (at_start - FETCHING_REGISTERS) / groups / 8 * 8;
        (groups > 1).then_some([at_start + taken, at_start - groups * taken])
    }

    /// The type of a block's sums.
    pub fn total(&self) -> DType {
        match self.is_promoted {
            true => DType::F32,
            false => self.matrix.accumulator(),
        }
    }

    /// Those that multiply.
    pub fn threads(&self) -> i64 {
        let parts = self.size[0] / self.own[0] * (self.size[1] / self.own[1]);
        parts * self.slices() * self.matrix.engine.team()
    }

    pub fn slices(&self) -> i64 {
        self.packing.map_or(1, |packing| packing.slices)
    }

    /// The registers that a thread has left beside its sums.
    pub fn spare_registers(&self) -> i64 {
        let words = self.total().size() as i64 / 4 + i64::from(self.is_promoted);
        let sums = self.own[0] * self.own[1] / self.matrix.engine.team() * words;
        let all = match (self.stream, self.registers_by_role()) {
            (Some(_), Some([multiplying, _])) => multiplying,
            _ => REGISTERS / (self.threads() * self.resident) / 8 * 8,
        };
        all.min(THREAD_REGISTERS) - sums
    }

    /// The layout in shared memory of one step of the factor on `side`: by row or column, then term.
    pub fn lines(&self, side: usize, along_depth: bool) -> Lines {
        let rows = (self.packing).map_or(self.size[side], |packing| [0, packing.columns][side]);
        let (dtype, size) = (self.matrix.element, [rows, self.depth]);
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
        let length = LINE_BYTES / dtype.size() as i64;
        Lines {
            dtype,
            size,
            along,
            length,
            pitch: length,
            swizzle: match (self.matrix.engine, self.packing) {
                // These are read a word at a time: two chunks from each of four lines.
                _ if !along_depth && dtype == DType::F32 => [2, 0],
                // And these a chunk at a time: one from each of four runs, in each of two rows.
                (Engine::Mma, Some(Packing { run: 8, .. })) => [4, 0],
                (Engine::Mma, Some(Packing { run: 32, .. })) => [2, 1],
                (Engine::Mma, Some(Packing { run: 64, .. })) => [4, 1],
                _ => [1, 0],
            },
        }
    }

    /// Whether the tile of the factor on `side` can have lines that run along its own axis.
    pub fn can_run_across(&self, side: usize) -> bool {
        let whole_lines = self.size[side] % self.depth == 0;
        match self.matrix.engine {
            // No instruction transposes bytes.
            _ if self.matrix.element.size() == 1 => false,
            Engine::Scalar => {
                whole_lines && self.own[side] % (16 / self.matrix.element.size() as i64) == 0
            }
            // `wgmma` transposes only 16-bit elements, but takes its left factor from registers too.
            Engine::Wgmma if self.matrix.element == DType::F32 => {
                side == 0 && self.stream.is_none()
            }
            Engine::Wgmma => self.own[side] % self.depth == 0,
            Engine::Mma => whole_lines,
        }
    }

    pub fn stage_bytes(&self) -> i64 {
        let elements = self.lines(0, true).len() + self.lines(1, true).len();
        elements * self.matrix.element.size() as i64
            + self.packing.map_or(0, |packing| packing.bytes)
    }

    /// The sums are put in shared memory before they are stored, in lines this much longer than
    /// the tile so that they miss each other's banks.
    pub const SUM_PADDING: i64 = 4;

    pub fn shared_bytes(&self) -> i64 {
        let [rows, columns] = self.size;
        let sums = (rows * columns + rows.max(columns) * Self::SUM_PADDING) * self.slices();
        (self.stages * self.stage_bytes()).max(sums * self.total().size() as i64)
    }
}
