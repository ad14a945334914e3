#!/usr/bin/env python3
"""Fit the cost model to the sweeps of `cargo bench --bench gpu`.

With no argument it takes those in benches/sweeps. It starts from the constants of
codegen/src/schedule/cost/model.rs, and prints the fitted ones and the regret: how much slower the
candidate that the model likes best is than the fastest one. Needs NumPy and SciPy.
"""

import argparse
import gzip
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, minimize

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Counts: TypeAlias = dict[str, Array]
Constants: TypeAlias = dict[str, float]

HERE = Path(__file__).parent
MODEL = (HERE.parent / "codegen/src/schedule/cost/model.rs").read_text()
PRESENT = {name: float(value) for name, value in re.findall(r"const (\w+): f64 = (.*);", MODEL)}
# Facts of the hardware or of the sweeps, and what no kernel on Hopper tells.
FIXED = {"BYTES_PER_CYCLE", "CALIBRATED_ELEMENTS", "EXTRA_KERNEL", "BETWEEN_KERNELS", "SCALAR_RATE", "WGMMA_RATE"}
FIXED |= {"MMA_RATE", "MMA_FETCH", "DOUBLE_FETCH", "DECODING_ALONE"}
# No sweep has a chain.
FIXED |= {"SHARED_RATE", *(name for name in PRESENT if name.startswith("CHAIN_"))}
# Products share these with loops, and what spills cost is clear only from schedules too slow to sweep.
FIXED |= {"INSTRUCTION", "SHARPNESS", "LAUNCH", "SPILL_ROOM"}
FITTED = [name for name in PRESENT if name not in FIXED]
START = np.log([PRESENT[name] for name in FITTED])
OF_LOOPS = np.arange(len(FITTED)) <= FITTED.index("CACHE_BYTES")
CYCLES_PER_US = 1755.0
FOLDS = 4


@dataclass
class Kernels:
    counts: Counts
    candidate: Indices  # Of each kernel.


@dataclass
class Sweep:
    loops: Kernels
    tiles: Kernels
    streams: Kernels
    row: Indices  # Of each candidate.
    cycles: Array  # Of each candidate.
    names: list[str]  # Of each row.
    subjects: list[str]  # Of each row: its op, or for a product its input's shape.
    is_product: Mask  # Of each row.
    weight: Array  # Of each row.


def numbers(value: Any, name: str = "") -> dict[str, float]:
    """The leaves of a rating, by their paths."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for part, item in parts for key, leaf in numbers(item, f"{name}.{part}".lstrip(".")).items()}
    return {name: float(value == "Wgmma") if isinstance(value, str) else float(value or 0)}


def columns(kernels: list[tuple[int, dict[str, float]]]) -> Kernels:
    keys = {key for _, kernel in kernels for key in kernel}
    counts = {key: np.array([kernel.get(key, 0.0) for _, kernel in kernels]) for key in keys}
    return Kernels(counts, np.array([candidate for candidate, _ in kernels], dtype=np.int64))


def load(paths: list[Path]) -> Sweep:
    loops, row_of, names, subjects, is_product, weights = [], [], [], [], [], []
    tiles: list[tuple[int, dict[str, float]]] = []
    streams: list[tuple[int, dict[str, float]]] = []
    cycles: list[float] = []
    for path in paths:
        report = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        speed = report["copy_gb_per_s"] * 1e3 / CYCLES_PER_US
        for row in filter(lambda row: "candidates" in row, report["rows"]):
            names.append(f"{row['op']} {row['x']} {row['dtype']} {row.get('gradient') or row['pass']}")
            is_product.append(any(kernel["pipeline"] for timed in row["candidates"] for kernel in timed["kernels"]))
            subjects.append(str(row["x"]) if is_product[-1] else row["op"])
            weights.append(row.get("weight", 1.0))
            for timed in row["candidates"]:
                for kernel in timed["kernels"]:
                    copy = {"copy": kernel["bytes"] / speed}
                    if kernel["pipeline"]:
                        (streams if kernel["pipeline"]["streamed"] else tiles).append((len(cycles), numbers(kernel["pipeline"]) | copy))
                    else:
                        of_a_block = kernel["resident_warps"] / kernel["resident_blocks"]
                        blocks = kernel["warps"] / of_a_block
                        warps = {"blocks": blocks, "warps": of_a_block * np.ceil(blocks / report["multiprocessors"])}
                        loops.append((len(cycles), numbers(kernel) | copy | warps))
                row_of.append(len(names) - 1)
                cycles.append(timed["us"] * CYCLES_PER_US)
    kernels = columns(loops), columns(tiles), columns(streams)
    return Sweep(*kernels, np.array(row_of), np.array(cycles), names, subjects, np.array(is_product), np.array(weights))


def overlapped(k: Constants, limits: list[Array]) -> Array:
    return np.asarray((np.array(limits) ** k["SHARPNESS"]).sum(axis=0) ** (1 / k["SHARPNESS"]))


def in_loops(k: Constants, n: Counts) -> Array:
    """The formula of `model::in_loops`."""
    trip = np.where(n["prefetches"], k["PREFETCHED_TRIP"], k["ROUND_TRIP"])
    lifetime = k["START"] + trip * n["round_trips"] + k["BARRIER"] * n["barriers"]
    lifetime += k["INSTRUCTION_LATENCY"] * n["instructions"] + k["CLUSTER_BARRIER"] * n["cluster_barriers"]
    waits = np.minimum(n["team_barriers"], n["round_trips"])
    lifetime += k["STRAGGLER"] * waits * n["resident_warps"] / n["resident_blocks"]
    first_level = k["ACCESS"] * n["accesses"] + k["LINE"] * n["lines"] + k["PASS"] * n["passes"] + k["BANK_PASS"] * n["bank_passes"]
    second_level = k["LINE_READ"] * n["lines_read"] + k["LINE_WRITTEN"] * n["lines_written"]
    overflow = 1 + n["spilled"] * n["resident_warps"] / k["SPILL_ROOM"]
    second_level += k["SECTOR_TORN"] * n["sectors_torn"] + k["SPILL"] * n["spilled"] * overflow
    waves = np.maximum(n["warps"] / n["resident_warps"], 1)
    per_warp = [k["INSTRUCTION"] * n["instructions"], first_level, second_level]
    crowding = (n["revisited_bytes"] / waves / k["CACHE_BYTES"]) ** 4
    copy = n["copy"] * (1 + n["reread_bytes"] / n["bytes"] * crowding / (1 + crowding))
    busy = overlapped(k, [copy, np.ceil(waves) * lifetime, n["blocks"] * k["BLOCK"], *(n["warps"] * cycles for cycles in per_warp)])
    busy += (n["team_barriers"] > 0) * k["LOCKSTEP"] * waves * lifetime / n["resident_blocks"] ** 3
    busy *= 1 + (n["cluster_barriers"] > 0) * k["CLUSTER_WARP"] * n["resident_warps"] / n["resident_blocks"]
    busy *= 1 + k["LARGE_TILE"] * (n["registers"] / 128) ** 2
    waves = np.maximum(waves * np.minimum(k["CALIBRATED_ELEMENTS"] / n["elements"], 1), 1)
    return np.asarray(k["LAUNCH"] + busy * (1 + k["RAMP"] / (waves + k["RAMP_WAVES"])))


def rate_of(k: Constants, n: Counts) -> Array:
    """The formula of `Multiplier::rate`, for the instructions that Hopper runs."""
    is_wgmma, rows, cols = (n[f"multiplier.{key}"] for key in ("engine", "own.0", "own.1"))
    reuse = rows * cols / (rows + cols)
    wgmma = np.minimum(k["WGMMA_RATE"], k["WGMMA_FETCH_RATE"] * 64 * cols / (64 + cols))
    scalar = k["SCALAR_RATE"] * reuse / (reuse + k["SCALAR_FETCH"])
    return np.where(is_wgmma, wgmma * 2 / n["multiplier.element_bytes"], scalar)


def multiplying_of(k: Constants, n: Counts) -> Array:
    """That of `Pipelined::cycles`. A sweep with no packed or scaled factor counts no instructions."""
    products, issuing = n["area"] * n["depth"] / rate_of(k, n), n.get("instructions", np.zeros(1)) * k["INSTRUCTION"] / 32
    return np.maximum(products, issuing) + k["UNOVERLAPPED"] * np.minimum(products, issuing)


def in_streams(k: Constants, n: Counts) -> Array:
    """The formula of `Pipelined::when_streamed`."""
    limits = [multiplying_of(k, n), n["step_bytes"] / k["FETCH_RATE"], k["FETCH_LATENCY"] / (n["stages"] - 1)]
    step = overlapped(k, limits) + k["STREAMED_STEP"] + k["PEER_STEP"] * (n["streamed.peers"] - 1)
    end = k["TILE_END"] + k["BOXED_BYTE"] * n["streamed.boxed_bytes"] + k["LOOSE"] * n["streamed.loose"]
    end += k["UNBUFFERED_BYTE"] * n["streamed.unbuffered_bytes"]
    start = k["STREAM_START"] + k["PEER_START"] * (n["streamed.peers"] - 1)
    scattered = k["SCATTERED"] * (n["feeding.0.scattered"] + n["feeding.1.scattered"])
    return overlapped(k, [start + n["blocks"] * (n["steps"] * step + end) + scattered, n["copy"]])


def in_tiles(k: Constants, n: Counts) -> Array:
    """The formula of `Pipelined::when_filled_by_threads`, with that of `Feeding::cycles`."""
    is_wgmma, rows, cols = (n[f"multiplier.{key}"] for key in ("engine", "own.0", "own.1"))
    rate = rate_of(k, n)
    multiplying, copying = multiplying_of(k, n), n["step_bytes"] / k["CACHE_RATE"]
    busy = np.maximum(multiplying, copying) + k["UNHIDDEN"] * np.minimum(multiplying, copying)
    step = busy * (1 + k["IDLE_WARPS"] / n["warps"]) + k["STEP"] / n["together"]
    step = np.maximum(step, k["COPY_LATENCY"] / (n["ahead"] * n["together"]))
    ends = (k["PIPELINE_START"] + k["STORE"] * n["area"]) / n["together"]
    ends += n.get("instructions", np.zeros(1)) * k["INSTRUCTION"] / 32
    of_scalar = k["SCALAR_CROWDING"] * n["registers_short"] + k["SCALAR_ALONG_DEPTH"] * n["along_depth"]
    of_scalar += k["SCALAR_OWN_AREA"] * np.log(rows * cols / 64)
    of_wgmma = k["WGMMA_CROWDING"] * n["registers_short"] + k["WGMMA_TWO_STAGES"] * (n["stages"] == 2)
    of_wgmma += k["WGMMA_FROM_REGISTERS"] * n["from_registers"] + k["WGMMA_AREA"] * np.log(n["area"] / 128**2)
    blocks = n["blocks"] + k["UNEVEN"] * (-n["blocks"] % n["together"])
    cycles = blocks * (n["steps"] * step + ends) * np.exp(np.where(is_wgmma, of_wgmma, of_scalar))
    for side in range(2):
        f = {key.split(".")[-1]: count for key, count in n.items() if key.startswith(f"feeding.{side}")}
        cycles += np.where(is_wgmma, k["EXPOSED_GATHER"], 1) * f["gathered"] * (k["GATHERED"] + k["PACE"] * f["pace"])
        cycles += f["computed"] * (k["COMPUTED"] + k["PACE"] * f["pace"]) + k["DIVIDED"] * f["divided"]
        cycles += k["CROSSWISE"] * f["crosswise"] + f["padding"] / rate + k["SCATTERED"] * f["scattered"]
    return overlapped(k, [cycles, n["copy"]])


def predict(sweep: Sweep, logs: Array) -> Array:
    """Each candidate's time, summed over its kernels."""
    k, total = PRESENT | dict(zip(FITTED, np.exp(logs))), np.zeros(len(sweep.cycles))
    for kernels, formula in ((sweep.loops, in_loops), (sweep.tiles, in_tiles), (sweep.streams, in_streams)):
        if kernels.counts:
            total += np.bincount(kernels.candidate, formula(k, kernels.counts), len(total))
    return total


def by_row(sweep: Sweep, values: Array) -> list[Array]:
    return np.split(values, np.flatnonzero(np.diff(sweep.row)) + 1)


def with_some(logs: Array, which: Mask, values: Array) -> Array:
    changed = logs.copy()
    changed[which] = values
    return changed


def fit(sweep: Sweep, rows: Mask) -> Array:
    return fit_loops(sweep, rows & ~sweep.is_product, fit_products(sweep, rows & sweep.is_product))


def fit_loops(sweep: Sweep, rows: Mask, logs: Array) -> Array:
    """The constants with the least regret, were each choice made by lot among the best rated."""
    starts, weight = np.flatnonzero(np.diff(sweep.row, prepend=-1)), rows * sweep.weight
    slowness = sweep.cycles / np.minimum.reduceat(sweep.cycles, starts)[sweep.row]
    regret, level_weight = np.log(np.minimum(slowness, 2)), (weight / np.bincount(sweep.row))[sweep.row] / slowness

    def loss(values: Array) -> float:
        predicted = np.log(predict(sweep, with_some(logs, OF_LOOPS, values)))
        odds = np.exp((np.minimum.reduceat(predicted, starts)[sweep.row] - predicted) / 0.02)
        expected = np.add.reduceat(odds * regret, starts) / np.add.reduceat(odds, starts)
        # The level must stay true too, since loops are compared with products.
        level = level_weight @ (predicted - np.log(sweep.cycles)) ** 2
        return float(weight @ expected + 0.15 * level + 0.25 * np.sum((values - START[OF_LOOPS]) ** 2))

    return with_some(logs, OF_LOOPS, minimize(loss, START[OF_LOOPS], method="L-BFGS-B", options={"maxiter": 60}).x)


def fit_products(sweep: Sweep, rows: Mask) -> Array:
    fastest = np.array([cycles.min() for cycles in by_row(sweep, sweep.cycles)])
    # Only the order of a row's good candidates matters: slow ones, and a row's level, count less.
    weight = rows[sweep.row] * fastest[sweep.row] / sweep.cycles
    total = np.maximum(np.bincount(sweep.row, weight), 1e-9)

    def residuals(values: Array) -> Array:
        logs = with_some(START, ~OF_LOOPS, values)
        error = np.log(predict(sweep, logs) / sweep.cycles)
        level = np.bincount(sweep.row, weight * error) / total
        # A constant that the sweeps say little about stays near its present value.
        return np.concatenate([weight * (error - 0.6 * level[sweep.row]), 0.15 * (logs - START)])

    return with_some(START, ~OF_LOOPS, least_squares(residuals, START[~OF_LOOPS], loss="soft_l1", f_scale=0.05).x)


def regrets(sweep: Sweep, logs: Array) -> Array:
    pairs = zip(by_row(sweep, sweep.cycles), by_row(sweep, predict(sweep, logs)))
    return np.array([cycles[predicted.argmin()] / cycles.min() for cycles, predicted in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*", default=sorted((HERE / "sweeps").glob("*.json.gz")))
    sweep = load(parser.parse_args().sweeps)
    logs = fit(sweep, np.full(len(sweep.names), True))
    for name, value in zip(FITTED, np.exp(logs)):
        print(f"const {name}: f64 = {float(f'{value:.3g}')};")
    present = regrets(sweep, START)
    for row in np.argsort(-present)[:12]:
        print(f"{present[row]:.2f} {sweep.names[row]}")
    fold = np.unique(sweep.subjects, return_inverse=True)[1] % FOLDS
    unseen = np.choose(fold, [regrets(sweep, fit(sweep, fold != left_out)) for left_out in range(FOLDS)])
    print(f"{len(sweep.names)} rows, {len(sweep.cycles)} candidates. Mean regret of products, and of other rows:")
    for label, regret in (("present", present), ("fitted", regrets(sweep, logs)), ("left out of the fit", unseen)):
        kinds = (regret[rows] for rows in (sweep.is_product, ~sweep.is_product))
        print(label, *(f"{np.exp(np.log(kind).mean()):.3f}" if len(kind) else "-" for kind in kinds))


if __name__ == "__main__":
    main()
