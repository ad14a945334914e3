//! Sorting one tile of keys by one digit, stably, within a block.

use super::{NATURAL, narrow, read};
use crate::DType;
use crate::ir::{Graph, Id, IntOp, Interval, Type};
use crate::kernel::{Place, Space, Statement};
use crate::lower::builder::Builder;
use crate::schedule::sort::KEYS_PER_THREAD;
use crate::target::WARP;

pub fn digit_of(b: &mut Builder, key: Id, shift: Id) -> Id {
    let upper = b.g.int_op(IntOp::Shr, key, shift);
    b.g.mod_by(upper, b.threads())
}

/// The places in the tile of this thread's keys. Each warp has one unbroken part of the tile.
pub fn places(b: &mut Builder) -> Vec<Id> {
    let terms = [
        (b.g.div_by(b.thread, WARP), WARP * KEYS_PER_THREAD),
        (b.lane(), 1),
    ];
    Vec::from_iter((0..KEYS_PER_THREAD).map(|item| b.g.linear(&terms, item * WARP)))
}

fn at(g: &mut Graph, space: Space, terms: &[(Id, i64)], offset: i64) -> Place {
    let (address, always) = (g.linear(terms, offset), g.bool(true));
    Place::new(g, space, address, always)
}

/// The sum of `value` over the block's threads before this one.
pub fn sum_before(b: &mut Builder, value: Id) -> Id {
    let (lane, warp) = (b.lane(), b.g.div_by(b.thread, WARP));
    let mut sum = value;
    for distance in (0..WARP.ilog2()).map(|power| 1 << power) {
        let (source, exists) = (b.g.offset(lane, -distance), b.g.at_least(lane, distance));
        let earlier = b.shuffle(sum, source);
        let terms = [(sum, 1), (b.g.guarded(exists, earlier), 1)];
        sum = narrow(&mut b.g, &terms);
    }
    let warps = b.threads() / WARP;
    let warp_sums = b.shared(DType::I32, warps);
    let is_last = b.g.equals(lane, WARP - 1);
    let own = Place::new(&mut b.g, warp_sums, warp, is_last);
    b.write(&[(own, sum)]);
    b.push(Statement::Barrier);
    let all = Vec::from_iter((0..warps).map(|other| at(&mut b.g, warp_sums, &[], other)));
    let mut terms = vec![(sum, 1), (value, -1)];
    for (other, total) in (0..).zip(read(b, &all)) {
        let is_earlier = b.g.at_least(warp, other + 1);
        terms.push((b.g.guarded(is_earlier, total), 1));
    }
    narrow(&mut b.g, &terms)
}

fn count_ones(b: &mut Builder, bits: Id) -> Id {
    let result = b.g.external(Type::Int, Interval::new(0, WARP));
    b.push(Statement::CountOnes { result, bits });
    result
}

/// A bit for each lane whose digit is this one's.
fn lanes_alike(b: &mut Builder, digit: Id) -> Id {
    let mut alike = b.g.int(-1);
    for bit in 0..b.threads().ilog2() {
        let upper = b.g.div_by(digit, 1 << bit);
        let lowest = b.g.mod_by(upper, 2);
        let condition = b.g.equals(lowest, 1);
        let result = b.g.external(Type::Int, Interval::of(DType::I32));
        b.push(Statement::Vote { result, condition });
        // x ^ (b - 1) is x for b = 1, and !x for b = 0.
        let flip = b.g.offset(lowest, -1);
        let agreeing = b.g.int_op(IntOp::BitXor, result, flip);
        alike = b.g.int_op(IntOp::BitAnd, alike, agreeing);
    }
    alike
}

/// Keys and their positions in shared memory.
pub struct SortedTile {
    records: [Space; 2],
    /// By warp and digit: first how many keys there are, and then where they go.
    slots: Space,
}

impl SortedTile {
    pub fn new(b: &mut Builder) -> SortedTile {
        let (digits, warps) = (b.threads(), b.threads() / WARP);
        SortedTile {
            records: [(); 2].map(|()| b.shared(DType::I32, digits * KEYS_PER_THREAD)),
            slots: b.shared(DType::I32, warps * digits),
        }
    }

    /// The keys at `places`, and their positions.
    pub fn read(&self, b: &mut Builder, places: &[Id]) -> [Vec<Id>; 2] {
        self.records.map(|space| {
            let elements = Vec::from_iter(
                places
                    .iter()
                    .map(|&place| at(&mut b.g, space, &[(place, 1)], 0)),
            );
            b.read(&elements, Type::Int, NATURAL)
        })
    }

    /// Takes the threads' keys and positions, and sorts them by the digit `shift` bits up. Gives the
    /// place at which the keys start whose digit is this thread's number.
    pub fn fill(&self, b: &mut Builder, keys: &[Id], positions: &[Id], shift: Id) -> Id {
        let (digits, warps) = (b.threads(), b.threads() / WARP);
        let in_tile = Interval::new(0, digits * KEYS_PER_THREAD);
        let column =
            (0..warps).map(|warp| at(&mut b.g, self.slots, &[(b.thread, 1)], warp * digits));
        let (column, zero) = (Vec::from_iter(column), b.g.int(0));
        b.write(&Vec::from_iter(column.iter().map(|&slot| (slot, zero))));
        b.push(Statement::Barrier);

        let (lane, warp, one) = (b.lane(), b.g.div_by(b.thread, WARP), b.g.int(1));
        let own_bit = b.g.int_op(IntOp::Shl, one, lane);
        let lanes_before = b.g.offset(own_bit, -1);
        let mut ranked = Vec::new();
        for &key in keys {
            let digit = digit_of(b, key, shift);
            let alike = lanes_alike(b, digit);
            let before = b.g.int_op(IntOp::BitAnd, alike, lanes_before);
            let slot = at(&mut b.g, self.slots, &[(warp, digits), (digit, 1)], 0);
            let so_far = b.read(&[slot], Type::Int, in_tile)[0];
            let [in_warp, in_lanes_before] = [alike, before].map(|bits| count_ones(b, bits));
            ranked.push((slot, b.g.add(so_far, in_lanes_before)));
            b.push(Statement::WarpBarrier);
            let (guard, total) = (b.g.equals(before, 0), b.g.add(so_far, in_warp));
            b.write(&[(Place { guard, ..slot }, total)]);
            b.push(Statement::WarpBarrier);
        }
        b.push(Statement::Barrier);

        let mut in_earlier_warps = vec![zero];
        for count in b.read(&column, Type::Int, in_tile) {
            in_earlier_warps.push(b.g.add(in_earlier_warps[in_earlier_warps.len() - 1], count));
        }
        let start = sum_before(b, in_earlier_warps[warps as usize]);
        let starts =
            (in_earlier_warps.iter()).map(|&earlier| narrow(&mut b.g, &[(start, 1), (earlier, 1)]));
        let starts = Vec::from_iter(column.into_iter().zip(starts));
        b.write(&starts);
        b.push(Statement::Barrier);

        for (((slot, rank), &key), &position) in ranked.into_iter().zip(keys).zip(positions) {
            let terms = [(b.read(&[slot], Type::Int, in_tile)[0], 1), (rank, 1)];
            let [of_key, of_position] = self.records.map(|space| at(&mut b.g, space, &terms, 0));
            b.write(&[(of_key, key), (of_position, position)]);
        }
        b.push(Statement::Barrier);
        start
    }
}
