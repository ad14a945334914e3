//! The kernels of a stable radix sort, for [`Source::SortOrder`], and that of [`Source::LastPlaces`].
//!
//! Each pass counts one digit in every tile of keys and then distributes the tiles. What a pass leaves
//! is a tensor of the program's graph, defined by what it holds.

use super::Memory;
use super::fuse::Work;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, ReduceOp, Source, TensorId, Var, ceil_div};
use crate::target::Target;

pub const KEYS_PER_THREAD: i64 = 8;
const NARROW: Radix = Radix {
    bits: 8,
    resident: None,
};
/// Taken where it saves a pass, if a multiprocessor has room for two of its blocks.
const WIDE: Radix = Radix {
    bits: 9,
    resident: Some(2),
};
const WIDE_SHARED_BYTES: u32 = 2 * (68 << 10);
/// Up to this many tiles in a stretch, each block adds up the counts itself, which saves a launch.
const FEW_TILES: i64 = 128;

/// The size of a digit. A block has one thread for each of its values.
#[derive(Clone, Copy, Debug)]
pub struct Radix {
    pub bits: i64,
    /// How many of the blocks must fit a multiprocessor's registers.
    pub resident: Option<i64>,
}

impl Radix {
    pub fn digits(self) -> i64 {
        1 << self.bits
    }

    pub fn tile(self) -> i64 {
        self.digits() * KEYS_PER_THREAD
    }
}

/// One kernel of a sort of `stretches` stretches, each of `length` keys.
#[derive(Clone, Copy, Debug)]
pub struct Sorting {
    pub stretches: i64,
    pub length: i64,
    pub radix: Radix,
    pub pass: Pass,
}

/// Keys, and their first positions. The first pass reads no positions, and the last may write no keys.
#[derive(Clone, Copy, Debug)]
pub struct Records {
    pub keys: Option<TensorId>,
    pub positions: Option<TensorId>,
}

#[derive(Clone, Copy, Debug)]
pub enum Pass {
    /// Each block sorts `together` stretches, which fit in one tile, by all their `key_bits`.
    Whole {
        keys: TensorId,
        order: TensorId,
        together: i64,
        key_bits: i64,
    },
    /// Raises the entry of each key, in a `table` that starts as zeros, to the key's position.
    Claim { keys: TensorId, table: TensorId },
    /// For each tile and digit, how many keys have that digit `shift` bits up.
    Count {
        keys: TensorId,
        counts: TensorId,
        shift: i64,
    },
    /// For each digit, the running total of a stretch's counts, each tile's own included.
    Scan { counts: TensorId, totals: TensorId },
    /// Moves each tile's records to their places in the order of one digit.
    Distribute {
        from: Records,
        to: Records,
        counts: TensorId,
        is_scanned: bool,
        shift: i64,
    },
}

impl Sorting {
    /// How many tiles one stretch has.
    pub fn tiles(&self) -> i64 {
        ceil_div(self.length, self.radix.tile())
    }

    pub fn blocks(&self) -> i64 {
        match self.pass {
            Pass::Whole { together, .. } => ceil_div(self.stretches, together),
            Pass::Scan { .. } => self.stretches * self.radix.digits(),
            Pass::Claim { .. } | Pass::Count { .. } | Pass::Distribute { .. } => {
                self.stretches * self.tiles()
            }
        }
    }
}

/// Gives a sort of several passes the map of its keys in order, which its last pass has at hand.
pub fn take_sorted_keys(g: &mut Graph, memory: &Memory, works: &mut Vec<Work>) {
    for at in 0..works.len() {
        let (earlier, later) = works.split_at_mut(at + 1);
        let Work::Whole(written) = &mut earlier[at] else {
            continue;
        };
        for work in later {
            if let (Work::Group(group), &[order]) = (work, &written[..])
                && let Some(place) = (group.sinks.iter()).position(|sink| {
                    (sink.tensor()).is_some_and(|map| {
                        !memory.is_output(map) && holds_sorted_keys(g, map, order)
                    })
                })
            {
                written.extend(group.sinks.remove(place).tensor());
            }
        }
    }
    works.retain(|work| !matches!(work, Work::Group(group) if group.sinks.is_empty()));
}

fn holds_sorted_keys(g: &mut Graph, map: TensorId, order: TensorId) -> bool {
    let (&Source::SortOrder { keys, length }, &Source::Map { ref axes, value }) =
        (&g.tensor(order).source, &g.tensor(map).source)
    else {
        return false;
    };
    let vars = axes.concat();
    let place = g.flatten_vars(&vars);
    let (stretch, position) = (g.div_by(place, length), g.load(order, &[place]));
    let first_place = g.linear(&[(stretch, length), (position, 1)], 0);
    length > NARROW.tile()
        && g.tensor(map).dtype == DType::I32
        && g.tensor(map).elements() == g.tensor(keys).elements()
        && !g.tensor(map).has_lengths()
        && g.load(keys, &[first_place]) == value
}

/// The kernels that compute an order, and perhaps its sorted keys. `None` if keys do not define it.
pub fn passes(g: &mut Graph, written: &[TensorId], target: Target) -> Option<Vec<Sorting>> {
    let order = written[0];
    let (keys, length) = match g.tensor(order).source {
        Source::SortOrder { keys, length } => (keys, length),
        Source::LastPlaces { keys } => {
            return Some(vec![Sorting {
                stretches: 1,
                length: g.tensor(keys).elements(),
                radix: NARROW,
                pass: Pass::Claim { keys, table: order },
            }]);
        }
        _ => return None,
    };
    let stretches = g.tensor(keys).elements() / length;
    let key_bits = i64::from(i64::BITS - g.tensor(keys).values.high.leading_zeros()).clamp(1, 31);
    let is_wide = length > NARROW.tile()
        && target.shared_bytes >= WIDE_SHARED_BYTES
        && ceil_div(key_bits, WIDE.bits) < ceil_div(key_bits, NARROW.bits);
    let radix = if is_wide { WIDE } else { NARROW };
    let sorting = |pass: Pass| Sorting {
        stretches,
        length,
        radix,
        pass,
    };
    if length <= NARROW.tile() {
        // Stretches share a tile as far as the bits above a key can number them.
        let together = (radix.tile() / length)
            .min(1 << (31 - key_bits))
            .min(stretches);
        return Some(vec![sorting(Pass::Whole {
            keys,
            order,
            together,
            key_bits,
        })]);
    }
    let stages = Stages::new(g, stretches, length, radix);
    let is_scanned = ceil_div(length, radix.tile()) > FEW_TILES;
    let (mut passes, mut sorted, mut positions) = (Vec::new(), keys, None);
    for shift in (0..key_bits).step_by(radix.bits as usize) {
        let mut counts = stages.counts(g, sorted, shift);
        passes.push(Pass::Count {
            keys: sorted,
            counts,
            shift,
        });
        if is_scanned {
            let totals = stages.totals(g, counts);
            passes.push(Pass::Scan { counts, totals });
            counts = totals;
        }
        let to = match shift + radix.bits {
            bits if bits < key_bits => stages.sorted_by(g, keys, bits),
            _ => Records {
                keys: written.get(1).copied(),
                positions: Some(order),
            },
        };
        let keys = Some(sorted);
        passes.push(Pass::Distribute {
            from: Records { keys, positions },
            to,
            counts,
            is_scanned,
            shift,
        });
        (sorted, positions) = (to.keys.unwrap_or(sorted), to.positions);
    }
    Some(passes.into_iter().map(sorting).collect())
}

/// Defines the tensors between the passes.
struct Stages {
    stretch: Var,
    place: Var,
    tile: Var,
    digit: Var,
    radix: Radix,
}

impl Stages {
    fn new(g: &mut Graph, stretches: i64, length: i64, radix: Radix) -> Stages {
        Stages {
            stretch: g.new_var(stretches),
            place: g.new_var(length),
            tile: g.new_var(ceil_div(length, radix.tile())),
            digit: g.new_var(radix.digits()),
            radix,
        }
    }

    /// The element of the current stretch at `place`.
    fn load(&self, g: &mut Graph, tensor: TensorId, place: Id) -> Id {
        let (stretch, length) = (g.var(self.stretch), g.extent(self.place));
        let at = g.linear(&[(stretch, length), (place, 1)], 0);
        g.load(tensor, &[at])
    }

    fn by_tile_and_digit(&self, g: &mut Graph, name: &str, value: Id) -> TensorId {
        let axes = vec![vec![self.stretch, self.tile, self.digit]];
        g.new_map(name, DType::I32, axes, value)
    }

    fn counts(&self, g: &mut Graph, keys: TensorId, shift: i64) -> TensorId {
        let in_tile = g.new_var(self.radix.tile());
        let place = g.flatten_vars(&[self.tile, in_tile]);
        let key = self.load(g, keys, place);
        let upper = g.div_by(key, 1 << shift);
        let (digit, wanted) = (g.mod_by(upper, self.radix.digits()), g.var(self.digit));
        let conditions = [
            g.below(place, g.extent(self.place)),
            g.compare(Comparison::Equal, digit, wanted),
        ];
        let (counts, one) = (g.all(conditions), g.int(1));
        let term = g.guarded(counts, one);
        let count = g.reduce_all(ReduceOp::Sum, &[in_tile], term);
        self.by_tile_and_digit(g, "digit counts", count)
    }

    fn totals(&self, g: &mut Graph, counts: TensorId) -> TensorId {
        let (earlier, own) = (g.new_var(g.extent(self.tile)), g.var(self.tile));
        let at = g.flatten_vars(&[self.stretch, earlier, self.digit]);
        let (count, tiles) = (g.load(counts, &[at]), g.offset(own, 1));
        let total = g.reduce(ReduceOp::Sum, &[(earlier, tiles)], count);
        self.by_tile_and_digit(g, "digit totals", total)
    }

    /// The records in the order of the keys' lowest `bits`.
    fn sorted_by(&self, g: &mut Graph, keys: TensorId, bits: i64) -> Records {
        let (place, length) = (g.var(self.place), g.extent(self.place));
        let axes = vec![vec![self.stretch, self.place]];
        let key = self.load(g, keys, place);
        let low = g.mod_by(key, 1 << bits);
        let low = g.new_map("low bits", DType::I32, axes.clone(), low);
        let (shape, source) = (
            g.tensor(low).shape.clone(),
            Source::SortOrder { keys: low, length },
        );
        let positions = g.new_tensor("partial order", DType::I32, shape, source);
        let position = self.load(g, positions, place);
        let key = self.load(g, keys, position);
        Records {
            keys: Some(g.new_map("partly sorted keys", DType::I32, axes, key)),
            positions: Some(positions),
        }
    }
}
