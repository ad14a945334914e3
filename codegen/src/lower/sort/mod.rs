//! The kernels of a radix sort. Lengths and shifts are parameters, so a few texts serve every sort.

mod tile;

use super::builder::{Builder, Carried};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, Interval, TensorId, Type};
use crate::kernel::{Kernel, Place, Space, Statement};
use crate::schedule::Memory;
use crate::schedule::sort::{KEYS_PER_THREAD, Pass, Records, Sorting};
use crate::target::WARP;
use tile::{SortedTile, digit_of, places, sum_before};

/// Keys, positions and counts are `i32`s that are not negative.
const NATURAL: Interval = Interval::new(0, i32::MAX as i64);
const POSITIVE: Interval = Interval::new(1, NATURAL.high);
const SHIFTS: Interval = Interval::new(0, 31);
/// Fills a tile past the last key. No key has a higher digit, so it stays at the end.
const NO_KEY: i64 = NATURAL.high;

pub fn lower(graph: &Graph, memory: &Memory, sorting: &Sorting) -> Kernel {
    let mut builder = Builder::new(graph, memory, sorting.blocks(), sorting.radix.digits());
    let b = &mut builder;
    match sorting.pass {
        Pass::Whole {
            keys,
            order,
            together,
            key_bits,
        } => sort_whole(b, sorting, [keys, order], together, key_bits),
        Pass::Claim { keys, table } => claim(b, sorting, [keys, table]),
        Pass::Count {
            keys,
            counts,
            shift,
        } => count(b, sorting, [keys, counts], shift),
        Pass::Scan { counts, totals } => scan(b, sorting, [counts, totals]),
        Pass::Distribute {
            from,
            to,
            counts,
            is_scanned,
            shift,
        } => distribute(b, sorting, [from, to], (counts, is_scanned), shift),
    }
    builder.finish(sorting.radix.resident)
}

/// `Σ terms`, which is known to fit in an `i32`, and is computed as one.
fn narrow(g: &mut Graph, terms: &[(Id, i64)]) -> Id {
    let sum = g.linear(terms, 0);
    g.wrap(DType::I32, sum)
}

fn read(b: &mut Builder, places: &[Place]) -> Vec<Id> {
    b.read(places, Type::Int, NATURAL)
}

/// The element at `index` of those from `start` on, if `index` is below `end`.
fn element(g: &mut Graph, tensor: TensorId, start: Id, index: Id, end: Id) -> Place {
    let (exists, start) = (
        g.compare(Comparison::Less, index, end),
        narrow(g, &[(start, 1)]),
    );
    let address = g.add(start, index);
    Place::new(g, Space::Global(tensor), address, exists)
}

/// This thread's part of the tile that starts at `start` and has `held` elements.
fn read_tile(b: &mut Builder, tensor: TensorId, start: Id, held: Id) -> (Vec<Id>, Vec<Place>) {
    let places = places(b).into_iter();
    let elements = Vec::from_iter(places.map(|at| element(&mut b.g, tensor, start, at, held)));
    (read(b, &elements), elements)
}

fn or_no_key(g: &mut Graph, keys: &[Id], elements: &[Place]) -> Vec<Id> {
    let (none, both) = (g.int(NO_KEY), keys.iter().zip(elements));
    both.map(|(&key, element)| g.select(element.guard, key, none))
        .collect()
}

/// The number of a key's stretch goes above its bits.
fn sort_whole(
    b: &mut Builder,
    sorting: &Sorting,
    [keys, order]: [TensorId; 2],
    together: i64,
    key_bits: i64,
) {
    let bits = key_bits + i64::from(i64::BITS - (together - 1).leading_zeros());
    let in_tile = Interval::new(1, sorting.radix.tile());
    let length = b.at_launch(sorting.length, in_tile);
    let per_block = b.at_launch(together * sorting.length, in_tile);
    let total = b.at_launch(sorting.stretches * sorting.length, POSITIVE);
    let key_bits = b.at_launch(key_bits, SHIFTS);
    let digits = b.at_launch(
        (bits + sorting.radix.bits - 1) / sorting.radix.bits,
        Interval::new(1, 4),
    );

    let start = b.g.mul(b.block, per_block);
    let left = narrow(&mut b.g, &[(total, 1), (start, -1)]);
    let held = b.g.int_op(IntOp::Min, left, per_block);
    let (found, elements) = read_tile(b, keys, start, held);
    let (mut numbered, mut positions) = (Vec::new(), Vec::new());
    for (place, key) in places(b).into_iter().zip(found) {
        let stretch = b.g.int_op(IntOp::Div, place, length);
        let above = b.g.int_op(IntOp::Shl, stretch, key_bits);
        numbered.push(narrow(&mut b.g, &[(above, 1), (key, 1)]));
        positions.push(b.g.int_op(IntOp::Mod, place, length));
    }
    let records = [or_no_key(&mut b.g, &numbered, &elements), positions].concat();
    let carried = records.into_iter().map(|initial| Carried {
        initial,
        range: NATURAL,
    });
    let sorted = SortedTile::new(b);
    let records = b.fold(digits, 1, &Vec::from_iter(carried), |b, digit, records| {
        let (keys, positions) = records.split_at(KEYS_PER_THREAD as usize);
        let shift = b.g.scale(digit, sorting.radix.bits);
        sorted.fill(b, keys, positions, shift);
        let places = places(b);
        sorted.read(b, &places).concat()
    });
    let space = Space::Global(order);
    let places = elements.into_iter().map(|place| Place { space, ..place });
    b.write(&Vec::from_iter(
        places.zip(records[KEYS_PER_THREAD as usize..].iter().copied()),
    ));
}

/// Where a block's tile lies, when each stretch has several.
struct Location {
    tiles: Id,
    tile: Id,
    stretch_start: Id,
    /// The tile's first position in its stretch, and in all.
    first: Id,
    start: Id,
    /// How many keys the stretch has from the tile's first on.
    left: Id,
}

impl Location {
    fn new(b: &mut Builder, sorting: &Sorting) -> Location {
        let length = b.at_launch(sorting.length, POSITIVE);
        let tiles = b.at_launch(
            sorting.tiles(),
            Interval::new(1, (1 << 31) / sorting.radix.tile()),
        );
        let g = &mut b.g;
        let [stretch, tile] = [IntOp::Div, IntOp::Mod].map(|op| g.int_op(op, b.block, tiles));
        let (stretch_start, first) = (g.mul(stretch, length), g.scale(tile, sorting.radix.tile()));
        let stretch_start = narrow(g, &[(stretch_start, 1)]);
        Location {
            tiles,
            tile,
            stretch_start,
            first,
            start: g.add(stretch_start, first),
            left: g.sub(length, first),
        }
    }
}

fn claim(b: &mut Builder, sorting: &Sorting, [keys, table]: [TensorId; 2]) {
    let own = Location::new(b, sorting);
    let (keys, elements) = read_tile(b, keys, own.start, own.left);
    for ((key, element), at) in keys.into_iter().zip(elements).zip(places(b)) {
        let entry = Place::new(&mut b.g, Space::Global(table), key, element.guard);
        let position = narrow(&mut b.g, &[(own.first, 1), (at, 1)]);
        b.push(Statement::Raise(entry, position));
    }
}

fn count(b: &mut Builder, sorting: &Sorting, [keys, counts]: [TensorId; 2], shift: i64) {
    let (own, shift) = (Location::new(b, sorting), b.at_launch(shift, SHIFTS));
    let (keys, elements) = read_tile(b, keys, own.start, own.left);
    let (histogram, always) = (b.shared(DType::I32, b.threads()), b.g.bool(true));
    let (bin, zero) = (
        Place::new(&mut b.g, histogram, b.thread, always),
        b.g.int(0),
    );
    b.write(&[(bin, zero)]);
    b.push(Statement::Barrier);
    for (key, element) in keys.into_iter().zip(elements) {
        let digit = digit_of(b, key, shift);
        let bin = Place::new(&mut b.g, histogram, digit, element.guard);
        b.push(Statement::Increment(bin));
    }
    b.push(Statement::Barrier);
    let count = read(b, &[bin])[0];
    let address = b.g.linear(&[(b.block, b.threads()), (b.thread, 1)], 0);
    let place = Place::new(&mut b.g, Space::Global(counts), address, always);
    b.write(&[(place, count)]);
}

/// The entry for one digit and `tile`, in the stretch whose counts start at `column`, if `exists`.
fn entry(b: &mut Builder, tensor: TensorId, column: Id, tile: Id, exists: Id) -> Place {
    let address = b.g.linear(&[(column, 1), (tile, b.threads())], 0);
    Place::new(&mut b.g, Space::Global(tensor), address, exists)
}

fn running(initial: Id) -> Carried {
    let range = Interval::of(DType::I32);
    Carried { initial, range }
}

/// A block for each stretch and digit. Each thread takes an unbroken share of the tiles.
fn scan(b: &mut Builder, sorting: &Sorting, [counts, totals]: [TensorId; 2]) {
    let most = Interval::new(1, (1 << 31) / sorting.radix.tile());
    let tiles = b.at_launch(sorting.tiles(), most);
    let (digits, g) = (b.threads(), &mut b.g);
    let (stretch, digit) = (g.div_by(b.block, digits), g.mod_by(b.block, digits));
    let earlier = g.mul(stretch, tiles);
    let column = narrow(g, &[(earlier, digits), (digit, 1)]);
    let rounded_up = g.offset(tiles, digits - 1);
    let share = g.div_by(rounded_up, digits);
    let first = g.mul(b.thread, share);
    let left = g.sub(tiles, first);
    let (own, always, zero) = (g.int_op(IntOp::Min, left, share), g.bool(true), g.int(0));
    let add_up = |b: &mut Builder, from: Id, stores: bool| {
        b.fold(own, 4, &[running(from)], |b, index, so_far| {
            let tile = b.g.add(first, index);
            let [from, to] = [counts, totals].map(|id| entry(b, id, column, tile, always));
            let count = read(b, &[from])[0];
            let total = narrow(&mut b.g, &[(so_far[0], 1), (count, 1)]);
            if stores {
                b.write(&[(to, total)]);
            }
            vec![total]
        })[0]
    };
    let in_share = add_up(b, zero, false);
    let before = sum_before(b, in_share);
    add_up(b, before, true);
}

/// How many keys of the stretch have this thread's digit: in all, and in the tiles before this one.
fn digit_totals(
    b: &mut Builder,
    own: &Location,
    (counts, is_scanned): (TensorId, bool),
) -> Vec<Id> {
    let terms = [
        (b.block, b.threads()),
        (own.tile, -b.threads()),
        (b.thread, 1),
    ];
    let column = narrow(&mut b.g, &terms);
    if is_scanned {
        let entries = [own.tiles, own.tile].map(|end| {
            let (last, exists) = (b.g.offset(end, -1), b.g.at_least(end, 1));
            entry(b, counts, column, last, exists)
        });
        return read(b, &entries);
    }
    // A fixed count puts all of a round's reads in flight at once.
    let rounded_up = b.g.offset(own.tiles, WARP - 1);
    let (rounds, zero) = (b.g.div_by(rounded_up, WARP), b.g.int(0));
    b.fold(rounds, 1, &[running(zero); 2], |b, round, so_far| {
        let tiles = Vec::from_iter((0..WARP).map(|step| b.g.linear(&[(round, WARP)], step)));
        let entries = tiles.iter().map(|&tile| {
            let exists = b.g.compare(Comparison::Less, tile, own.tiles);
            entry(b, counts, column, tile, exists)
        });
        let entries: Vec<Place> = entries.collect();
        let (mut all, mut earlier) = (vec![(so_far[0], 1)], vec![(so_far[1], 1)]);
        for (tile, count) in tiles.into_iter().zip(read(b, &entries)) {
            let is_earlier = b.g.compare(Comparison::Less, tile, own.tile);
            all.push((count, 1));
            earlier.push((b.g.guarded(is_earlier, count), 1));
        }
        vec![narrow(&mut b.g, &all), narrow(&mut b.g, &earlier)]
    })
}

fn distribute(
    b: &mut Builder,
    sorting: &Sorting,
    [from, to]: [Records; 2],
    counts: (TensorId, bool),
    shift: i64,
) {
    let (own, shift) = (Location::new(b, sorting), b.at_launch(shift, SHIFTS));
    let keys = from.keys.expect("every pass reads keys");
    let (keys, elements) = read_tile(b, keys, own.start, own.left);
    let keys = or_no_key(&mut b.g, &keys, &elements);
    let positions = match from.positions {
        Some(positions) => read_tile(b, positions, own.start, own.left).0,
        None => Vec::from_iter(places(b).into_iter().map(|at| b.g.add(own.first, at))),
    };
    let totals = digit_totals(b, &own, counts);
    let sorted = SortedTile::new(b);
    let start_in_tile = sorted.fill(b, &keys, &positions, shift);

    // For each digit, from a place in the sorted tile to a place in the whole order.
    let (moves, always) = (b.shared(DType::I32, b.threads()), b.g.bool(true));
    let lower_digits = sum_before(b, totals[0]);
    let terms = [
        (own.stretch_start, 1),
        (lower_digits, 1),
        (totals[1], 1),
        (start_in_tile, -1),
    ];
    let own_move = (
        Place::new(&mut b.g, moves, b.thread, always),
        narrow(&mut b.g, &terms),
    );
    b.write(&[own_move]);
    b.push(Statement::Barrier);

    let places =
        Vec::from_iter((0..KEYS_PER_THREAD).map(|item| b.g.offset(b.thread, item * b.threads())));
    let [keys, positions] = sorted.read(b, &places);
    for ((place, key), position) in places.into_iter().zip(keys).zip(positions) {
        let digit = digit_of(b, key, shift);
        let entry = Place::new(&mut b.g, moves, digit, always);
        let distance = b.read(&[entry], Type::Int, Interval::of(DType::I32))[0];
        for (tensor, value) in [(to.positions, position), (to.keys, key)] {
            if let Some(tensor) = tensor {
                let target = element(&mut b.g, tensor, distance, place, own.left);
                b.write(&[(target, value)]);
            }
        }
    }
}
