#!/usr/bin/env python3
"""Time one realistic call of each standard op, forward and backward, beside PyTorch eager.

Needs a GPU. Both sides are timed by the method of ../peers.py. Backward is all gradients together.
PROGRAM is what `cargo bench --bench ops --no-run` builds.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "tests" / "pytorch")]

import driver
from peers import SETS, replay_us
from references import REFERENCES, Args


def f32(*shape: int) -> Tensor:
    """Stands for random values, new for each set of inputs."""
    return torch.empty(shape, device="meta")


def bf16(*shape: int) -> Tensor:
    return f32(*shape).bfloat16()


def rows() -> dict[str, Args]:
    torch.manual_seed(0)
    warp = torch.eye(2, 3) + 0.1 * torch.randn(16, 2, 3)
    corners = 600 * torch.rand(512, 2)
    boxes = torch.cat([torch.randint(4, (512, 1)), corners, corners + 32 + 168 * torch.rand(512, 2)], 1)
    winners = F.max_pool2d(torch.randn(16, 64, 128, 128), 2, return_indices=True)[1]
    maximum, mean = {"dilation": 1, "ceil_mode": False}, {"ceil_mode": False, "count_include_pad": True}
    return {
        "max_pool1d": {"signal": f32(64, 128, 2048), "kernel": 3, "stride": 2, "pad": 1, **maximum},
        "max_pool2d": {"img": f32(32, 64, 112, 112), "kernel": [3, 3], "stride": [2, 2], "pad": [1, 1],
                       **maximum, "dilation": [1, 1]},
        "max_pool3d": {"volume": f32(8, 64, 16, 56, 56), "kernel": [2] * 3, "stride": None, "pad": [0] * 3,
                       **maximum, "dilation": [1] * 3},
        "avg_pool1d": {"signal": f32(64, 128, 2048), "kernel": 4, "stride": None, "pad": 0, **mean},
        "avg_pool2d": {"img": f32(64, 256, 35, 35), "kernel": [3, 3], "stride": [1, 1], "pad": [1, 1], **mean},
        "avg_pool3d": {"volume": f32(8, 64, 16, 56, 56), "kernel": [2] * 3, "stride": None, "pad": [0] * 3, **mean},
        "adaptive_avg_pool2d": {"img": f32(8, 512, 64, 64), "size": [6, 6]},
        "adaptive_max_pool2d": {"img": f32(64, 256, 30, 30), "size": [7, 7]},
        "max_unpool2d": {"values": f32(16, 64, 64, 64), "indices": winners, "size": [128, 128], "kernel": [2, 2]},
        "resize_nearest": {"img": f32(8, 256, 50, 68), "size": [100, 136]},
        "resize_bilinear": {"img": f32(16, 21, 65, 65), "size": [257, 257], "align_corners": True, "antialias": False},
        "resize_bicubic": {"img": f32(32, 3, 224, 224), "size": [384, 384], "align_corners": False, "antialias": False},
        "grid_sample": {"img": f32(16, 64, 128, 128), "grid": F.affine_grid(warp, [16, 1, 128, 128], False),
                        "interpolation": "Bilinear", "border": "Zeros", "align_corners": False},
        "affine_grid": {"theta": f32(64, 2, 3), "size": [256, 256], "align_corners": False},
        "roi_align": {"img": f32(4, 256, 100, 100), "boxes": boxes, "size": [7, 7], "spatial_scale": 0.125,
                      "sampling_ratio": 2, "aligned": True},
        "deform_conv2d": {"img": f32(8, 128, 48, 48), "offsets": f32(8, 18, 48, 48), "filters": f32(128, 128, 3, 3),
                          "bias": f32(128), "mask": f32(8, 9, 48, 48), "stride": [1, 1], "pad": [1, 1],
                          "dilation": [1, 1], "groups": 1},
        "pad2d": {"img": f32(16, 64, 128, 128), "rows": [3, 3], "cols": [3, 3], "mode": "Reflect", "value": 0.0},
        "pixel_shuffle": {"img": f32(8, 256, 96, 96), "r": 2},
        "pixel_unshuffle": {"img": f32(8, 64, 192, 192), "r": 2},
        "channel_shuffle": {"x": f32(128, 116, 28, 28), "groups": 2},
        "roll": {"x": bf16(64, 56, 56, 96), "shift": -3, "axis": 2},
        "flip": {"x": f32(128, 3, 224, 224), "axis": -1},
        "gather": {"x": f32(4096, 4096), "indices": torch.randint(4096, (4096, 256)), "axis": 1},
        "index_select": {"x": f32(50000, 256), "indices": torch.randint(50000, (100000,)), "axis": 0},
        "index_add": {"base": f32(50000, 128), "indices": torch.randint(50000, (200000,)),
                      "source": f32(200000, 128), "axis": 0},
        "softmax": {"x": bf16(4, 16, 512, 1024), "axis": -1},
        "log_softmax": {"x": f32(1024, 32000), "axis": -1},
        "layer_norm": {"x": bf16(16, 1024, 1024), "weight": bf16(1024), "bias": bf16(1024), "eps": 1e-5},
        "rms_norm": {"x": bf16(4, 2048, 4096), "weight": bf16(4096), "eps": 1e-5},
        "rope": {"x": bf16(4, 32, 2048, 128), "offset": 0, "theta": 1e4, "interleaved": False},
        "swiglu": {"x": bf16(2048, 2 * 11008)},
        "causal_conv1d": {"x": bf16(4, 2048, 2048), "filters": bf16(2048, 4), "bias": bf16(2048), "silu": True},
        "embedding": {"table": bf16(50257, 768), "ids": torch.randint(50257, (32, 1024)), "padding_idx": None},
        "embedding_bag": {"table": f32(200000, 128), "ids": torch.randint(200000, (4096 * 20,)),
                          "offsets": torch.arange(4096) * 20, "weights": None, "mode": "Sum",
                          "include_last_offset": False, "padding_idx": None},
    }


def extra_rows() -> dict[str, Args]:
    """Rows outside the mean: ids that are spread evenly or half the same, and samples that follow a box's size."""
    torch.manual_seed(0)
    uniform = torch.randint(50000, (65536,))
    spreads = {"uniform": uniform, "half equal": uniform.masked_fill(torch.randperm(65536) % 2 == 0, 7)}
    return {
        f"embedding {name} {spread}": {"table": f32(50000, 768).to(driver.DTYPES[name]), "ids": ids,
                                       "padding_idx": None}
        for name in ("f32", "f16") for spread, ids in spreads.items()
    } | {"roi_align adaptive": rows()["roi_align"] | {"sampling_ratio": None}}


def on_gpu(arg: Any) -> Any:
    if not torch.is_tensor(arg):
        return arg
    return torch.randn_like(arg, device="cuda") if arg.is_meta else arg.cuda()


def differentiable(args: Args) -> list[str]:
    return [name for name, arg in args.items() if torch.is_tensor(arg) and arg.is_floating_point() and name != "boxes"]


def call_of(op: str, args: Args) -> driver.Call:
    with torch.no_grad():
        out = REFERENCES[op](**{name: on_gpu(arg) for name, arg in args.items()})
    return driver.Call(op, args, torch.empty_like(out, device="meta"), differentiable(args))


def eager_us(op: str, args: Args) -> list[float]:
    """PyTorch's times, forward and backward."""
    # torchvision launches these kernels on the default stream, where a graph would miss them.
    if op == "deform_conv2d":
        with torch.cuda.stream(torch.cuda.default_stream()):
            return passes_us(op, args, queued_us)
    return passes_us(op, args, replay_us)


def passes_us(op: str, args: Args, timer: Callable[[list[Callable[[], object]]], float]) -> list[float]:
    forwards: list[Callable[[], object]] = []
    backwards: list[Callable[[], object]] = []
    for _ in range(SETS):
        given = {name: on_gpu(arg) for name, arg in args.items()}
        leaves = [given[name].requires_grad_() for name in differentiable(args)]
        out = REFERENCES[op](**given)
        forwards.append(partial(REFERENCES[op], **given))
        backwards.append(partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True))
    with torch.no_grad():
        forward = timer(forwards)
    try:
        return [forward, timer(backwards)]
    except RuntimeError as error:
        print(f"{op}: timed without a graph, for {error}")
        return [forward, queued_us(backwards)]


def queued_us(calls: list[Callable[[], object]]) -> float:
    times = []
    for _ in range(16):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return round(float(statistics.median(times)), 1)


def check(program: Path, calls: dict[str, driver.Call]) -> int:
    results = driver.run(program, "check", "cuda", list(calls.values()))
    for name, result in zip(calls, results, strict=True):
        print(f"{name:26}", result.get("error") or f"agrees with the CPU; the same bits in {result['runs']} runs")
    return int(any("error" in result for result in results))


def compare(program: Path, calls: dict[str, driver.Call], out: Path) -> int:
    results = driver.run(program, "time", "cuda", list(calls.values()))
    report: list[dict[str, Any]] = []
    print(f"{'row':26}{'pass':10}{'opforge µs':>12}{'eager µs':>12}{'speed-up':>10}")
    for (name, call), result in zip(calls.items(), results, strict=True):
        if "error" in result:
            print(f"{name:26}FAILED: {result['error']}")
            continue
        theirs = eager_us(call.op, call.args)
        for direction, ours, peer, plan in zip(("forward", "backward"), result["times"], theirs, result["plans"]):
            report.append({"row": name, "pass": direction, "opforge": ours, "eager": peer, "plan": plan})
            print(f"{name:26}{direction:10}{ours:12.1f}{peer:12.1f}{peer / ours:10.2f}", flush=True)
    out.write_text(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": report}))
    ratios = [row["eager"] / row["opforge"] for row in report if row["row"] in REFERENCES]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}, of {len(ratios)} rows")
    return int(len(report) < 2 * len(calls))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path, metavar="PROGRAM")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--out", type=Path, metavar="OUT.json", help="time the rows; write their times and plans here")
    task.add_argument("--check", action="store_true", help="compare with the CPU, and the bits of 100 runs")
    parser.add_argument("--only", action="append", metavar="OP")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    named = {name: (name.split()[0], args) for name, args in (rows() | extra_rows()).items()}
    calls = {name: call_of(op, args) for name, (op, args) in named.items() if op in (options.only or [op])}
    return check(options.program, calls) if options.check else compare(options.program, calls, options.out)


if __name__ == "__main__":
    sys.exit(main())
