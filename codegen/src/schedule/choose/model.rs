//! From a kernel's counts to its time, in cycles of one multiprocessor.
//!
//! `benches/fit.py` has the same formula, and fits the constants to a sweep of schedules.

use super::Rating;

/// An H100 copies 13 bytes a cycle for each multiprocessor, and an H200 18. One figure for both
/// lets a cache that was warmed with no GPU serve either.
const BYTES_PER_CYCLE: f64 = 15.0;

/// The sweeps' rows move about this many elements. The fitted ramp also stands for the cost of large
/// tiles, so it is not let fade beyond them: a larger kernel gets the schedule of one that was measured.
const CALIBRATED_ELEMENTS: f64 = 6.25e7;

const INSTRUCTION: f64 = 0.292;
const LINE: f64 = 0.323;
const PASS: f64 = 0.401;
const BANK_PASS: f64 = 0.793;
const LINE_READ: f64 = 1.35;
const LINE_WRITTEN: f64 = 3.24;
const SECTOR_TORN: f64 = 0.62;
const START: f64 = 758.0;
const ROUND_TRIP: f64 = 544.0;
const INSTRUCTION_LATENCY: f64 = 0.996;
const BARRIER: f64 = 47.9;
const RAMP: f64 = 0.87;
const RAMP_WAVES: f64 = 0.741;
const SHARPNESS: f64 = 3.19;
const LAUNCH: f64 = 239.0;
const SPILL: f64 = 12.0;
const SPILL_ROOM: f64 = 1000.0;
const STRAGGLER: f64 = 25.0;
const LOCKSTEP: f64 = 0.25;
const CLUSTER_BARRIER: f64 = 800.0;
const CACHE_BYTES: f64 = 3e7;

pub fn predict(rating: &mut Rating, multiprocessors: f64) {
    let warps = rating.warps / multiprocessors;
    let waves = (warps / rating.resident_warps).max(1.0);
    let copying = rating.bytes / multiprocessors / BYTES_PER_CYCLE;
    // A later pass misses the L2 cache once the rows in flight outgrow it.
    let crowding = libm::pow(rating.revisited_bytes / waves / CACHE_BYTES, 4.0);
    let missed = rating.reread_bytes * crowding / (1.0 + crowding);
    let issuing = warps * INSTRUCTION * rating.instructions;
    let first_level = LINE * rating.lines + PASS * rating.passes + BANK_PASS * rating.bank_passes;
    // Spills cost more as they outgrow the L1 cache.
    let overflow = 1.0 + rating.spilled * rating.resident_warps / SPILL_ROOM;
    let second_level = LINE_READ * rating.lines_read
        + LINE_WRITTEN * rating.lines_written
        + SECTOR_TORN * rating.sectors_torn
        + SPILL * rating.spilled * overflow;
    // At a barrier, a block waits for the slowest read of any of its warps.
    let waits = rating.team_barriers.min(rating.round_trips);
    let lifetime = START
        + ROUND_TRIP * rating.round_trips
        + INSTRUCTION_LATENCY * rating.instructions
        + BARRIER * rating.barriers
        + CLUSTER_BARRIER * rating.cluster_barriers
        + STRAGGLER * waits * rating.resident_warps / rating.resident_blocks;
    let limits = [
        copying + missed / multiprocessors / BYTES_PER_CYCLE,
        issuing,
        warps * first_level,
        warps * second_level,
        waves * lifetime,
    ];
    // The parts overlap, but not perfectly: the slowest counts most.
    let powers = limits.map(|limit| libm::pow(limit, SHARPNESS));
    let mut busy = libm::pow(powers.into_iter().sum(), 1.0 / SHARPNESS);
    // Barriers keep a block's warps in one phase, so only other blocks can fill its gaps.
    if rating.team_barriers > 0.0 {
        busy += LOCKSTEP * waves * lifetime / libm::pow(rating.resident_blocks, 3.0);
    }
    // The device is only partly used while the first wave starts and the last one ends.
    let waves = (waves * (CALIBRATED_ELEMENTS / rating.elements).min(1.0)).max(1.0);
    rating.cycles = LAUNCH + busy * (1.0 + RAMP / (waves + RAMP_WAVES));
    rating.efficiency = copying / rating.cycles;
    rating.arithmetic_bound = issuing > copying;
}
