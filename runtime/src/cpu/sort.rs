//! The order that sorts a tensor of keys.

use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::ir::TensorId;

use super::{Buffer, Failure};

pub struct Sort {
    pub keys: TensorId,
    pub stride: usize,
    pub count: usize,
}

impl Sort {
    /// Writes the positions of the keys, stably sorted by key, as integers that fill `order`.
    pub fn run(&self, keys: &[u8], order: &mut [u8]) -> Result<(), Failure> {
        let keys: &[u32] = cast_slice(keys);
        let mut buffer = Buffer::zeroed(self.count.saturating_mul(8))?;
        let pairs: &mut [u64] = cast_slice_mut(buffer.bytes_mut());
        for (position, pair) in pairs.iter_mut().enumerate() {
            *pair = u64::from(keys[position * self.stride]) << 32 | position as u64;
        }
        // Positions break ties, so this is stable, and unlike a stable sort it allocates nothing.
        pairs.sort_unstable();
        let size = order.len() / self.count;
        for (element, pair) in order.chunks_exact_mut(size).zip(pairs) {
            element.copy_from_slice(&u64::from(*pair as u32).to_le_bytes()[..size]);
        }
        Ok(())
    }
}
