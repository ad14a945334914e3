#!/usr/bin/env python3
"""Fit the schedule chooser's cost model to sweeps from `cargo bench --bench gpu -- sweep OUT.json`.

Prints the constants of codegen/src/gpu/choose/model.rs, and the regret: how much slower the
candidate that the model likes best is than the fastest one. Needs NumPy and SciPy.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]

CYCLES_PER_US = 1755.0
CALIBRATED_ELEMENTS = 6.25e7
# Where the search starts, and stays near if the sweep says little about a constant.
START = {
    "INSTRUCTION": 0.27, "LINE": 0.25, "PASS": 1.0, "BANK_PASS": 0.8, "LINE_READ": 1.5,
    "LINE_WRITTEN": 3.0, "SECTOR_TORN": 1.0, "START": 500.0, "ROUND_TRIP": 600.0,
    "INSTRUCTION_LATENCY": 2.0, "BARRIER": 50.0, "RAMP": 0.5, "RAMP_WAVES": 1.0, "SHARPNESS": 3.0, "LAUNCH": 2000.0,
    "SPILL": 12.0, "SPILL_ROOM": 1000.0, "STRAGGLER": 25.0, "LOCKSTEP": 0.25,
    "CLUSTER_BARRIER": 800.0, "CACHE_BYTES": 3e7,
}  # fmt: skip


@dataclass
class Sweep:
    counts: dict[str, Array]  # By kernel.
    candidate: Indices  # Of each kernel.
    row: Indices  # Of each candidate.
    cycles: Array  # Of each candidate.
    names: list[str]  # Of each row.


def load(paths: list[Path]) -> Sweep:
    kernels, candidate, row_of, names = [], [], [], []
    cycles: list[float] = []
    for report in (json.loads(path.read_text()) for path in paths):
        multiprocessors = report["multiprocessors"]
        speed = report["copy_gb_per_s"] * 1e3 / CYCLES_PER_US
        for row in filter(lambda row: "candidates" in row, report["rows"]):
            names.append(f"{row['op']} {row['x']} {row['dtype']} {row['pass']}")
            for timed in row["candidates"]:
                for kernel in timed["kernels"]:
                    share = {"warps": kernel["warps"] / multiprocessors, "copy": kernel["bytes"] / speed}
                    kernels.append(kernel | share)
                    candidate.append(len(cycles))
                row_of.append(len(names) - 1)
                cycles.append(timed["us"] * CYCLES_PER_US)
    counts = {key: np.array([kernel[key] for kernel in kernels]) for key in kernels[0]}
    return Sweep(counts, np.array(candidate), np.array(row_of), np.array(cycles), names)


def predict(sweep: Sweep, logs: Array) -> Array:
    """The formula of `model::predict`, summed over each candidate's kernels."""
    k, n = dict(zip(START, np.exp(logs))), sweep.counts
    lifetime = k["START"] + k["ROUND_TRIP"] * n["round_trips"] + k["BARRIER"] * n["barriers"]
    lifetime += k["INSTRUCTION_LATENCY"] * n["instructions"] + k["CLUSTER_BARRIER"] * n["cluster_barriers"]
    waits = np.minimum(n["team_barriers"], n["round_trips"])
    lifetime += k["STRAGGLER"] * waits * n["resident_warps"] / n["resident_blocks"]
    first_level = k["LINE"] * n["lines"] + k["PASS"] * n["passes"] + k["BANK_PASS"] * n["bank_passes"]
    second_level = k["LINE_READ"] * n["lines_read"] + k["LINE_WRITTEN"] * n["lines_written"]
    overflow = 1 + n["spilled"] * n["resident_warps"] / k["SPILL_ROOM"]
    second_level += k["SECTOR_TORN"] * n["sectors_torn"] + k["SPILL"] * n["spilled"] * overflow
    waves = np.maximum(n["warps"] / n["resident_warps"], 1)
    per_warp = [k["INSTRUCTION"] * n["instructions"], first_level, second_level]
    crowding = (n["revisited_bytes"] / waves / k["CACHE_BYTES"]) ** 4
    copy = n["copy"] * (1 + n["reread_bytes"] / n["bytes"] * crowding / (1 + crowding))
    limits = np.array([copy, waves * lifetime, *(n["warps"] * cycles for cycles in per_warp)])
    busy = (limits ** k["SHARPNESS"]).sum(axis=0) ** (1 / k["SHARPNESS"])
    busy += (n["team_barriers"] > 0) * k["LOCKSTEP"] * waves * lifetime / n["resident_blocks"] ** 3
    waves = np.maximum(waves * np.minimum(CALIBRATED_ELEMENTS / n["elements"], 1), 1)
    cycles = k["LAUNCH"] + busy * (1 + k["RAMP"] / (waves + k["RAMP_WAVES"]))
    return np.bincount(sweep.candidate, cycles).astype(np.float64)


def by_row(sweep: Sweep, values: Array) -> list[Array]:
    return np.split(values, np.flatnonzero(np.diff(sweep.row)) + 1)


def fit(sweep: Sweep, rows: NDArray[np.bool_]) -> Array:
    fastest = np.array([cycles.min() for cycles in by_row(sweep, sweep.cycles)])
    # Only the order of a row's good candidates matters: slow ones, and a row's level, count less.
    weight = rows[sweep.row] * fastest[sweep.row] / sweep.cycles
    total = np.maximum(np.bincount(sweep.row, weight), 1e-9)
    start = np.log(list(START.values()))

    def residuals(logs: Array) -> Array:
        error = np.log(predict(sweep, logs) / sweep.cycles)
        level = np.bincount(sweep.row, weight * error) / total
        return np.concatenate([weight * (error - 0.6 * level[sweep.row]), 0.15 * (logs - start)])

    return np.asarray(least_squares(residuals, start, loss="soft_l1", f_scale=0.05).x)


def regrets(sweep: Sweep, logs: Array) -> Array:
    pairs = zip(by_row(sweep, sweep.cycles), by_row(sweep, predict(sweep, logs)))
    return np.array([cycles[predicted.argmin()] / cycles.min() for cycles, predicted in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    sweep = load(parser.parse_args().sweeps)
    ops = np.array([name.split()[0] for name in sweep.names])
    logs = fit(sweep, np.full(len(ops), True))
    for name, value in zip(START, np.exp(logs)):
        print(f"const {name}: f64 = {float(f'{value:.3g}')};")
    regret = regrets(sweep, logs)
    for row in np.argsort(-regret)[:12]:
        print(f"{regret[row]:.2f} {sweep.names[row]}")
    unseen = np.concatenate([regrets(sweep, fit(sweep, ops != op))[ops == op] for op in set(ops)])
    print(f"{len(ops)} rows, {len(sweep.cycles)} candidates: mean regret {np.exp(np.log(regret).mean()):.3f}")
    print(f"with each op left out of its own fit: {np.exp(np.log(unseen).mean()):.3f}")


if __name__ == "__main__":
    main()
