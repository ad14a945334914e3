#!/usr/bin/env python3
"""Time a warm small call beside PyTorch's. Exits 1 if it costs over twice an eager call, or more than a compiled one.

Each figure is the median of nine rounds of 10,000 calls on 1,024 elements, with the contenders taking turns.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import opforge
import torch
import torch.nn.functional as F

CALLS = 10_000


def microseconds(call: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    getattr(torch, device).synchronize()
    return (time.perf_counter() - start) * 1e6 / CALLS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    x = torch.full((1024,), -2.0, device=device)
    img, leaf = x.view(1, 4, 16, 16), x.clone().requires_grad_()
    compiled = torch.compile(lambda x: F.leaky_relu(x, 0.5))
    ops = opforge.ops
    calls: dict[str, Callable[[], object]] = {
        "eager leaky_relu": lambda: F.leaky_relu(x, 0.5),
        "compiled leaky_relu": lambda: compiled(x),
        "opforge leaky_relu": lambda: ops.leaky_relu(x, 0.5),
        "eager max_pool2d": lambda: F.max_pool2d(img, (2, 2)),
        "opforge max_pool2d": lambda: ops.max_pool2d(img, kernel=(2, 2)),
        "eager leaky_relu, recorded for autograd": lambda: F.leaky_relu(leaf, 0.5),
        "opforge leaky_relu, recorded for autograd": lambda: ops.leaky_relu(leaf, 0.5),
    }
    for call in calls.values():
        call()
    rounds = [[microseconds(call, device) for call in calls.values()] for _ in range(9)]
    costs = dict(zip(calls, map(statistics.median, zip(*rounds))))
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}")
    for name, cost in costs.items():
        print(f"{name:44}{cost:7.2f} µs")
    ours = costs["opforge leaky_relu"]
    return int(ours > 2 * costs["eager leaky_relu"] or ours >= costs["compiled leaky_relu"])


if __name__ == "__main__":
    sys.exit(main())
