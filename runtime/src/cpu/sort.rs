//! The order that sorts a tensor of keys, and their last places.

use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::ir::TensorId;

use super::{Buffer, Failure, share};

/// Keys that are worth handing to another thread.
const TASK: usize = 1 << 14;
/// Fewer keys than this are compared; more are counted, a digit at a time.
const FEW_KEYS: usize = 256;
const DIGIT_BITS: u32 = 11;

/// The keys are a temporary, and so are contiguous.
pub struct Sort {
    pub keys: TensorId,
    pub length: usize,
}

impl Sort {
    /// For each stretch of `length` keys, writes their positions, stably sorted by key.
    pub fn run(&self, keys: &[u8], order: &mut [u8]) -> Result<(), Failure> {
        let (keys, order): (&[u32], &mut [u32]) = (cast_slice(keys), cast_slice_mut(order));
        let task = TASK.next_multiple_of(self.length);
        share::tasks(
            keys.chunks(task).zip(order.chunks_mut(task)),
            usize::MAX,
            |tasks| {
                let mut buffer = Buffer::new(self.length.saturating_mul(16))?;
                let (pairs, spare) =
                    cast_slice_mut::<u8, u64>(buffer.bytes_mut()).split_at_mut(self.length);
                for (keys, order) in tasks.flat_map(|(keys, order)| {
                    keys.chunks(self.length).zip(order.chunks_mut(self.length))
                }) {
                    for ((position, pair), &key) in (0..).zip(&mut *pairs).zip(keys) {
                        *pair = u64::from(key) << 32 | position;
                    }
                    let varying = keys.iter().fold(0, |bits, key| bits | key ^ keys[0]);
                    for (position, &pair) in order.iter_mut().zip(sorted(pairs, spare, varying)) {
                        *position = pair as u32;
                    }
                }
                Ok(())
            },
        )
    }
}

/// For each value of a key, writes the last position at which it stands.
pub fn last_places(keys: &[u8], table: &mut [u8]) {
    let (keys, table): (&[u32], &mut [u32]) = (cast_slice(keys), cast_slice_mut(table));
    table.fill(0);
    for (position, &key) in (0..).zip(keys) {
        table[key as usize] = position;
    }
}

/// Sorts pairs of a key and a rising position. The keys differ only in the `varying` bits.
fn sorted<'a>(mut pairs: &'a mut [u64], mut spare: &'a mut [u64], varying: u32) -> &'a [u64] {
    if pairs.len() < FEW_KEYS {
        pairs.sort_unstable();
        return pairs;
    }
    for shift in (0..u32::BITS - varying.leading_zeros()).step_by(DIGIT_BITS as usize) {
        let digit = |pair: u64| (pair >> (32 + shift)) as usize % (1 << DIGIT_BITS);
        let (mut next, mut total) = ([0_u32; 1 << DIGIT_BITS], 0);
        pairs.iter().for_each(|&pair| next[digit(pair)] += 1);
        for count in &mut next {
            total += std::mem::replace(count, total);
        }
        for &pair in &*pairs {
            spare[next[digit(pair)] as usize] = pair;
            next[digit(pair)] += 1;
        }
        std::mem::swap(&mut pairs, &mut spare);
    }
    pairs
}
