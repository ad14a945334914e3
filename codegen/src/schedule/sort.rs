//! The launches of a stable radix sort, for [`Source::SortOrder`].
//!
//! Each pass counts one digit in every tile of keys and then distributes the tiles. Sizes are
//! launch arguments, so four kernels serve every sort.

use tera::Context;

use crate::emit::{Argument, Launch, render};
use crate::ir::{Graph, Source, TensorId};
use crate::plan::Plan;
use crate::schedule::{Buffer, Memory};

const DIGIT_BITS: u32 = 8;
const DIGITS: usize = 1 << DIGIT_BITS;
const KEYS_PER_THREAD: usize = 8;
const TILE: usize = DIGITS * KEYS_PER_THREAD;
/// Up to this many tiles in a stretch, each block adds up the counts itself, which saves a launch.
const FEW_TILES: usize = 128;

/// Adds the launches that compute the sort order `order`, and describes them.
pub fn emit(
    graph: &Graph,
    order: TensorId,
    memory: &mut Memory,
    plan: &mut Plan,
) -> Result<String, String> {
    let Source::SortOrder { keys, length } = graph.tensor(order).source else {
        return Err(format!("{order} is not a sort order"));
    };
    let sort = Sort {
        stretches: (graph.tensor(keys).elements() / length) as usize,
        length: length as usize,
        largest_key: graph.tensor(keys).values.high,
    };
    let [keys, order] = [keys, order].map(|tensor| memory.buffer(graph, tensor));
    let scratch = memory.reserve(sort.scratch_bytes() as i64);
    let launches = sort.launches(keys, order, scratch)?;
    memory.release(scratch);
    let (count, bits, launched) = (
        sort.stretches * sort.length,
        sort.key_bits(),
        launches.len(),
    );
    plan.launches.extend(launches);
    Ok(format!(
        "A stable radix sort groups {count} sources by their target: keys of {bits} bits, \
         launches: {launched}."
    ))
}

/// A sort of each of some stretches of keys. A key is an `i32` in `0..=largest_key`.
#[derive(Clone, Copy, Debug)]
struct Sort {
    stretches: usize,
    length: usize,
    largest_key: i64,
}

impl Sort {
    fn key_bits(self) -> u32 {
        (i64::BITS - self.largest_key.leading_zeros()).clamp(1, 31)
    }

    fn passes(self) -> usize {
        self.key_bits().div_ceil(DIGIT_BITS) as usize
    }

    /// How many tiles one stretch has.
    fn tiles(self) -> usize {
        self.length.div_ceil(TILE)
    }

    /// Where the temporary array with this number starts. The counts come before them all; then
    /// come spare positions, and two sets of keys.
    fn array_offset(self, number: usize) -> usize {
        (DIGITS + number * TILE) * self.stretches * self.tiles() * size_of::<u32>()
    }

    fn scratch_bytes(self) -> usize {
        match (self.tiles(), self.passes()) {
            (1, _) => 0,
            (_, 1) => self.array_offset(0),
            (_, passes) => self.array_offset(passes.min(3)),
        }
    }

    /// Writes the positions of the sorted `keys` to `order`. The [`Sort::scratch_bytes`] from the
    /// offset `scratch` on are free again afterwards.
    fn launches(self, keys: Buffer, order: Buffer, scratch: usize) -> Result<Vec<Launch>, String> {
        let number = |value: usize| Argument::Constant(value as i64);
        let [keys, order] = [keys, order].map(Argument::Buffer);
        let (length, tiles, passes) = (number(self.length), self.tiles(), self.passes());
        if tiles == 1 {
            // Stretches share a tile as far as the bits above a key can number them.
            let together = (TILE / self.length).min(1 << (31 - self.key_bits()));
            let together = together.min(self.stretches);
            let count = self.stretches * self.length;
            let sizes = [count, self.length, together, self.key_bits() as usize].map(number);
            let (arguments, blocks) = (
                [&[keys, order], &sizes[..]].concat(),
                self.stretches.div_ceil(together),
            );
            return Ok(vec![launch("sort/one_tile.cu", blocks, &arguments)?]);
        }
        let blocks = self.stretches * tiles;
        let counts = Argument::Buffer(Buffer::Scratch(scratch));
        let array = |number| Argument::Buffer(Buffer::Scratch(scratch + self.array_offset(number)));
        let is_scanned = tiles > FEW_TILES;
        let mut launches = Vec::new();
        // What a pass does not touch still needs an address.
        let mut old = [keys, keys];
        for pass in 0..passes {
            let (shift, later) = (number(pass * DIGIT_BITS as usize), passes - 1 - pass);
            let new = [
                if later == 0 {
                    order
                } else {
                    array(1 + pass % 2)
                },
                if later % 2 == 0 { order } else { array(0) },
            ];
            launches.push(launch(
                "sort/count.cu",
                blocks,
                &[old[0], counts, length, shift],
            )?);
            if is_scanned {
                launches.push(launch(
                    "sort/scan.cu",
                    self.stretches * DIGITS,
                    &[counts, number(tiles)],
                )?);
            }
            let flags = [later == 0, is_scanned].map(|flag| number(flag.into()));
            let arguments = [&old[..], &new, &[counts, length, shift], &flags].concat();
            launches.push(launch("sort/distribute.cu", blocks, &arguments)?);
            old = new;
        }
        Ok(launches)
    }
}

fn launch(template: &str, blocks: usize, arguments: &[Argument]) -> Result<Launch, String> {
    let mut context = Context::new();
    context.insert("entry", Launch::ENTRY);
    context.insert("digit_bits", &DIGIT_BITS);
    context.insert("per_thread", &KEYS_PER_THREAD);
    Ok(Launch {
        source: render(template, &context)?,
        arch_specific: false,
        grid: [blocks as u32, 1, 1],
        block: DIGITS as u32,
        shared_bytes: 0,
        arguments: arguments.to_vec(),
    })
}
