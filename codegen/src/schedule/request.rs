//! What the scheduler is asked.

use crate::ir::{ALIGNMENT, Graph, Id, Interval, TensorId, ceil_div, gcd};
use crate::target::Target;

/// How a caller's tensor lies in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// In elements, and never negative.
    pub strides: Vec<i64>,
    /// The largest power of two, up to 16, that divides the address of the first element.
    pub alignment: usize,
    /// For a caller's tensor that has lengths, each stride that is passed at launch. Its entry in
    /// `strides` is then the most that it can be.
    pub at_launch: Vec<Option<LaunchStride>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaunchStride {
    /// Its place among the launch-time integers.
    pub position: u32,
    /// A known divisor.
    pub multiple: i64,
}

impl Layout {
    /// Row-major, at the start of an allocation.
    pub fn contiguous(shape: &[i64]) -> Layout {
        let mut strides = vec![1_i64; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Layout {
            strides,
            alignment: 16,
            at_launch: Vec::new(),
        }
    }

    /// The layout for all tensors that lie as one of `sizes` and `strides` does, with other lengths.
    /// A stride that steps over a length is passed at launch, from `first_position` on.
    pub fn of_class(
        graph: &Graph,
        tensor: TensorId,
        [sizes, strides]: [&[usize]; 2],
        first_position: u32,
    ) -> Layout {
        let tensor = graph.tensor(tensor);
        let mut layout = Layout {
            strides: strides.iter().map(|&stride| stride as i64).collect(),
            alignment: 16,
            at_launch: Vec::new(),
        };
        if !tensor.has_lengths() {
            return layout;
        }
        layout.at_launch.resize(sizes.len(), None);
        // A length that is 1 now may have any stride, even one with no room for the rest of its class.
        let is_unbounded = |axis: usize| sizes[axis] == 1 && tensor.shape[axis] > 1;
        let mut axes: Vec<usize> = (0..sizes.len())
            .rev()
            .filter(|&axis| strides[axis] > 0 || is_unbounded(axis))
            .collect();
        axes.sort_by_key(|&axis| strides[axis]);
        // How far the fastest length reaches now, and the room and the divisor of the axis before.
        let (mut reach, mut room, mut divisor) = (usize::MAX, 1_i64, 1);
        for axis in axes {
            let stride = layout.strides[axis];
            let mut multiple = gcd(ALIGNMENT, stride);
            if strides[axis] > reach || (is_unbounded(axis) && stride < room) {
                multiple = if stride % divisor == 0 { divisor } else { 1 };
                let position = first_position + axis as u32;
                layout.at_launch[axis] = Some(LaunchStride { position, multiple });
                let times = (ceil_div(stride, room) as u64).next_power_of_two();
                layout.strides[axis] = room.saturating_mul(times as i64);
            }
            let parts = tensor.parts(axis);
            let factors = parts.iter().map(|part| graph.known_multiple(part.value));
            let fixed = parts.is_empty().then_some(tensor.shape[axis]);
            divisor = (factors.chain(fixed)).fold(multiple, |all, factor| {
                gcd(ALIGNMENT, all * gcd(ALIGNMENT, factor))
            });
            room = room.max(layout.strides[axis].saturating_mul(tensor.shape[axis]));
            if !parts.is_empty() {
                reach = reach.min(sizes[axis].saturating_sub(1) * strides[axis]);
            }
        }
        layout
    }

    /// Whether the memory ends at the tensor's lengths. Scratch has room for all of their class.
    pub fn ends_at_lengths(&self) -> bool {
        !self.at_launch.is_empty()
    }

    /// The distance in elements from the tensor's first to the one at `index`.
    pub fn address(&self, graph: &mut Graph, tensor: TensorId, index: &[Id]) -> Id {
        let mut terms = Vec::with_capacity(index.len());
        for (axis, (&at, &stride)) in index.iter().zip(&self.strides).enumerate() {
            let Some(at_launch) = self.at_launch.get(axis) else {
                terms.push((at, stride));
                continue;
            };
            let parts = graph.tensor(tensor).parts(axis).to_vec();
            let at = graph.rank_of(&parts, at);
            terms.push(
                at_launch.map_or((at, stride), |LaunchStride { position, multiple }| {
                    let stride = graph.multiple_arg(position, Interval::new(0, stride), multiple);
                    (graph.times(at, stride), 1)
                }),
            );
        }
        graph.linear(&terms, 0)
    }
}

#[derive(Clone, Debug, Hash)]
pub struct Request {
    pub target: Target,
    /// By input position. The entry of an input that the program does not read is ignored.
    pub inputs: Vec<Layout>,
    pub outputs: Vec<Layout>,
    /// Add the results to what the outputs hold.
    pub accumulate: bool,
    /// Pass sizes at launch, so that other shapes can share the compiled kernels.
    pub generic: bool,
    /// Allow TF32 in `f32` matrix products.
    pub tf32: bool,
    /// For calibration: take each kernel's candidate schedule of this rank, not the best-rated.
    /// Whatever can run in tiles then does.
    pub choice: Option<usize>,
}

impl Request {
    /// The [`Request::choice`] that runs every product in its best-rated loops.
    pub const UNTILED: usize = usize::MAX;
}
