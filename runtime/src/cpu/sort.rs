//! The order that sorts a tensor of keys.

use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::ir::TensorId;

use super::{Buffer, Failure};

/// The keys are a temporary, and so are contiguous.
pub struct Sort {
    pub keys: TensorId,
    pub length: usize,
}

impl Sort {
    /// For each stretch of `length` keys, writes their positions, stably sorted by key.
    pub fn run(&self, keys: &[u8], order: &mut [u8]) -> Result<(), Failure> {
        let (keys, order): (&[u32], &mut [u32]) = (cast_slice(keys), cast_slice_mut(order));
        let mut buffer = Buffer::zeroed(self.length.saturating_mul(8))?;
        let pairs: &mut [u64] = cast_slice_mut(buffer.bytes_mut());
        for (keys, order) in keys.chunks(self.length).zip(order.chunks_mut(self.length)) {
            for ((position, pair), &key) in (0..).zip(&mut *pairs).zip(keys) {
                *pair = u64::from(key) << 32 | position;
            }
            // Positions break ties, so this is stable, and unlike a stable sort it allocates nothing.
            pairs.sort_unstable();
            for (position, &pair) in order.iter_mut().zip(&*pairs) {
                *position = pair as u32;
            }
        }
        Ok(())
    }
}
