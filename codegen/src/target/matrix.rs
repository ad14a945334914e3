//! The instructions that multiply matrices: who has which, and how each lays out its operands.

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;

use super::{Spread, Target, WARP};
use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Engine {
    /// Fused multiply-adds, exact in the element type.
    Scalar,
    /// `mma.sync`: a warp multiplies from its registers.
    Mma,
    /// `wgmma`: four warps multiply from shared memory, asynchronously.
    Wgmma,
}

impl Engine {
    /// The threads that issue an instruction together.
    pub fn team(self) -> i64 {
        match self {
            Engine::Scalar => 1,
            Engine::Mma => WARP,
            Engine::Wgmma => 4 * WARP,
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Engine::Scalar => "scalar",
            Engine::Mma => "mma",
            Engine::Wgmma => "wgmma",
        })
    }
}

/// One instruction. On tensor cores an `f32` element is cut to TF32, and sums are `f32` or `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub engine: Engine,
    pub element: DType,
    /// Rows, columns and terms.
    pub shape: [i64; 3],
}

const fn offer(engine: Engine, element: DType, shape: [i64; 3]) -> Matrix {
    Matrix {
        engine,
        element,
        shape,
    }
}

/// The architectures that have each instruction, the fastest instructions first. `wgmma` also takes
/// fewer columns, in multiples of 8. The integer ones of sm_75 are two instructions of eight rows.
const ON_TENSOR_CORES: [(RangeInclusive<u32>, Matrix); 17] = [
    (90..=90, offer(Engine::Wgmma, DType::F16, [64, 256, 16])),
    (90..=90, offer(Engine::Wgmma, DType::BF16, [64, 256, 16])),
    (90..=90, offer(Engine::Wgmma, DType::F32, [64, 256, 8])),
    (90..=90, offer(Engine::Wgmma, DType::I8, [64, 256, 32])),
    (90..=90, offer(Engine::Wgmma, DType::U8, [64, 256, 32])),
    (90..=90, offer(Engine::Wgmma, DType::F8E4M3, [64, 256, 32])),
    (90..=90, offer(Engine::Wgmma, DType::F8E5M2, [64, 256, 32])),
    (
        89..=u32::MAX,
        offer(Engine::Mma, DType::F8E4M3, [16, 8, 32]),
    ),
    (
        89..=u32::MAX,
        offer(Engine::Mma, DType::F8E5M2, [16, 8, 32]),
    ),
    (80..=u32::MAX, offer(Engine::Mma, DType::I8, [16, 8, 32])),
    (80..=u32::MAX, offer(Engine::Mma, DType::U8, [16, 8, 32])),
    (80..=u32::MAX, offer(Engine::Mma, DType::F16, [16, 8, 16])),
    (80..=u32::MAX, offer(Engine::Mma, DType::BF16, [16, 8, 16])),
    (80..=u32::MAX, offer(Engine::Mma, DType::F32, [16, 8, 8])),
    (75..=u32::MAX, offer(Engine::Mma, DType::F16, [16, 8, 8])),
    (75..=75, offer(Engine::Mma, DType::I8, [16, 8, 16])),
    (75..=75, offer(Engine::Mma, DType::U8, [16, 8, 16])),
];

impl Target {
    /// The fastest instruction of the tensor cores for `element`.
    pub fn matrix(self, element: DType) -> Option<Matrix> {
        self.matrices().find(|matrix| matrix.element == element)
    }

    /// Likewise, of one engine.
    pub fn matrix_by(self, engine: Engine, element: DType) -> Option<Matrix> {
        (self.matrices()).find(|matrix| (matrix.engine, matrix.element) == (engine, element))
    }

    pub fn has(self, matrix: Matrix) -> bool {
        (self.matrices()).any(|offered| offered.within(matrix.shape[1]) == matrix)
    }

    fn matrices(self) -> impl Iterator<Item = Matrix> {
        let all = ON_TENSOR_CORES.into_iter();
        all.filter_map(move |(archs, matrix)| archs.contains(&self.arch).then_some(matrix))
    }
}

impl Matrix {
    pub fn scalar(element: DType) -> Matrix {
        offer(Engine::Scalar, element, [1; 3])
    }

    /// The widest form of the instruction that has at most `columns`.
    pub fn within(mut self, columns: i64) -> Matrix {
        self.shape[1] = self.shape[1].min(columns);
        self
    }

    pub fn accumulator(self) -> DType {
        match self.element {
            DType::F64 => DType::F64,
            DType::I8 | DType::U8 => DType::I32,
            _ => DType::F32,
        }
    }

    /// Whether its sums keep fewer bits than their type has: about 14, for 8-bit floats.
    pub fn is_coarse(self) -> bool {
        self.element.is_float() && self.element.size() == 1
    }

    /// How the team holds the sums: by row, then column.
    pub fn sums(self) -> Spread {
        if self.engine == Engine::Scalar {
            return Spread::default();
        }
        Spread::default()
            .over_threads(1, 4, 2)
            .over_threads(0, 8, 1)
            .over_threads(0, self.engine.team() / WARP, 16)
            .over_registers(1, 2, 1)
            .over_registers(0, 2, 8)
            .over_registers(1, self.shape[1] / 8, 8)
    }

    /// How the team holds the left (0) or the right (1) factor: by its row or column, then term.
    pub fn factor(self, side: usize) -> Spread {
        if self.engine == Engine::Scalar {
            return Spread::default();
        }
        let in_word = 4 / self.element.size() as i64;
        Spread::default()
            .over_threads(1, 4, in_word)
            .over_threads(0, 8, 1)
            .over_threads(0, self.engine.team() / WARP, 16)
            .over_registers(1, in_word, 1)
            .over_registers(0, if side == 0 { 2 } else { 1 }, 8)
            .over_registers(1, self.shape[2] / (4 * in_word), 4 * in_word)
    }
}

/// As PTX spells the shape.
impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, columns, terms] = self.shape;
        write!(f, "m{rows}n{columns}k{terms}")
    }
}
