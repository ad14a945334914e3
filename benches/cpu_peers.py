#!/usr/bin/env python3
"""Time PyTorch on the CPU on the rows that `benches/cpu.rs` wrote, and print the ratios.

usage: cpu_peers.py OURS.json

The method is that of `cpu.rs`. Run both on the same cores. Fails if a result's checksum differs.
"""
import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peers import memory_op
from torch import Tensor

BUDGET_S = 0.15
FEWEST_CALLS = 5


def ramp(shape: list[int]) -> Tensor:
    return ((torch.arange(math.prod(shape)) * 37 % 101).float() / 25 - 2).view(shape)


def checksum(result: Tensor) -> float:
    weights = torch.arange(result.numel()) % 7 + 1
    return float((weights * result.flatten().double() ** 2).sum())


def median_us(call: Callable[[], object]) -> float:
    times: list[float] = []
    began = time.perf_counter()
    while len(times) < FEWEST_CALLS or time.perf_counter() - began < BUDGET_S:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def call_of(row: dict) -> Callable[[], Tensor]:
    op, shapes = memory_op(row, "cpu")
    inputs = [ramp(shape) for shape in shapes]
    if row["pass"] == "forward":
        return partial(op, *inputs)
    x = inputs[0].requires_grad_()
    y = op(*inputs)
    cotangent = ramp(list(y.shape))
    return lambda: torch.autograd.grad(y, x, cotangent, retain_graph=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path)
    rows = json.loads(parser.parse_args().ours.read_text())
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| op | x | PyTorch µs | opforge µs | speed |\n|---|---|---|---|---|")
    ratios = []
    for row in rows:
        call = call_of(row)
        if not math.isclose(checksum(call()), row["checksum"], rel_tol=1e-5):
            raise SystemExit(f"{row['op']} {row['x']}: the results differ")
        theirs = median_us(call)
        ratios.append(theirs / row["opforge"])
        print(f"| {row['op']} | {row['x']} | {theirs:.0f} | {row['opforge']:.0f} | {ratios[-1]:.2f}× |")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}× PyTorch's speed")


if __name__ == "__main__":
    main()
