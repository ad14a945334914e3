#!/usr/bin/env python3
"""Time a realistic f32 call of each standard op on the CPU, forward and backward, beside PyTorch eager.

Needs a release build of the Python package. Each figure is the median wall time of a call, allocation
included. Backward is all gradients together. Fails if a result differs from PyTorch's.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import opforge
import torch
import torch.nn.functional as F
from torch import Tensor, randint
from torch import randn as f32

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "pytorch"))

from references import REFERENCES, WRITES, Args

BUDGET_S = 0.1
FEWEST_CALLS = 3
# Options that a reference does not take.
UNKNOWN = {"conv_transpose1d": "pad_end", "conv_transpose2d": "pad_end", "deform_conv2d": "pad_end", "affine_grid": "antialias"}
# Where the tests' reference is not the quickest way that PyTorch has.
PEERS: dict[str, Callable[..., Any]] = {
    "attention": lambda q, k, v, causal, **_: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    "batch_norm": lambda x, weight, bias, eps, **_: F.batch_norm(x, None, None, weight, bias, True, 0.0, eps),
    "group_norm": lambda x, weight, bias, groups, eps: F.group_norm(x, groups, weight, bias, eps),
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "cummax": lambda x, axis: x.cummax(axis),
    "topk": lambda x, k, axis: x.topk(k, axis),
    "dropout": lambda x, seed, p: F.dropout(x, p),
    "write_rows": lambda cache, rows, slots: cache.index_copy_(0, slots, rows),
    "upsample_nearest": lambda img, factor, scale: F.interpolate(img, scale_factor=factor),
    "transpose_filters": lambda filters: filters.transpose(0, 1).contiguous(),
    "sum_transposed_filters": lambda filters: filters.sum(0).transpose(0, 1).contiguous(),
    "scaled_linear": lambda x, weight, x_scale, weight_scale, bias, **_: torch._int_mm(x, weight.T) * x_scale * weight_scale.T + bias,
    "expert_linear": lambda x, weight, chosen: torch.cat(
        [F.linear(x[chosen == at], matrix) for at, matrix in enumerate(weight.unbind())]
    )[chosen.argsort(stable=True).argsort()],
}


def rows() -> dict[str, Args]:
    """By the op's name, which a word may follow."""
    torch.manual_seed(0)
    img, wide, tokens = f32(8, 64, 56, 56), f32(512, 4096), f32(4, 8, 512, 64)
    corners = 300 * torch.rand(64, 2)
    boxes = torch.cat([randint(2, (64, 1)), corners, corners + 32 + 68 * torch.rand(64, 2)], 1)
    grid = F.affine_grid(torch.eye(2, 3) + 0.1 * f32(8, 2, 3), [8, 1, 56, 56], False)
    three, channels = {"kernel": [3, 3], "pad": [1, 1]}, {"weight": f32(64), "bias": f32(64), "eps": 1e-5}
    pools = {"1d": {"signal": f32(16, 128, 1024), "kernel": 3, "stride": 2, "pad": 1},
             "2d": {"img": img, "stride": [2, 2], **three}, "3d": {"volume": f32(2, 32, 16, 56, 56), "kernel": [2] * 3}}
    table = {f"{kind}_pool{rank}{more}": args for rank, args in pools.items()
             for kind, more in (("max", ""), ("max", "_with_indices"), ("avg", ""))}
    return table | {
        **{op: {"img": img, "size": [6, 6]}
           for op in ("adaptive_avg_pool2d", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices")},
        "max_unpool2d": {"values": f32(8, 64, 28, 28), "indices": F.max_pool2d(img, 2, return_indices=True)[1],
                         "size": [56, 56], "kernel": [2, 2]},
        "conv1d": {"signal": f32(8, 128, 1024), "filters": f32(128, 128, 5), "bias": f32(128), "pad": 2},
        "conv2d": {"img": img, "filters": f32(64, 64, 3, 3), "pad": [1, 1]},
        "conv2d deep": {"img": f32(8, 512, 7, 7), "filters": f32(512, 512, 3, 3), "pad": [1, 1]},
        "conv2d strided": {"img": img, "filters": f32(128, 64, 3, 3), "pad": [1, 1], "stride": [2, 2]},
        "conv2d pointwise": {"img": img, "filters": f32(128, 64, 1, 1)},
        "conv2d stem": {"img": f32(4, 3, 224, 224), "filters": f32(64, 3, 7, 7), "pad": [3, 3], "stride": [2, 2]},
        "conv2d depthwise3": {"img": f32(2, 144, 56, 56), "filters": f32(144, 1, 3, 3), "pad": [1, 1], "groups": 144},
        "conv2d depthwise7": {"img": f32(2, 96, 56, 56), "filters": f32(96, 1, 7, 7), "pad": [3, 3], "groups": 96},
        "conv3d": {"volume": f32(2, 32, 8, 28, 28), "filters": f32(32, 32, 3, 3, 3), "pad": [1] * 3},
        "conv_transpose1d": {"signal": f32(8, 128, 512), "filters": f32(128, 64, 8), "stride": 4, "pad": 2},
        "conv_transpose2d": {"img": f32(8, 128, 28, 28), "filters": f32(128, 64, 4, 4), "stride": [2, 2], "pad": [1, 1]},
        "deform_conv2d": {"img": f32(2, 64, 32, 32), "offsets": f32(2, 18, 32, 32), "filters": f32(64, 64, 3, 3),
                          "mask": f32(2, 9, 32, 32), "pad": [1, 1]},
        "causal_conv1d": {"x": f32(4, 512, 1024), "filters": f32(512, 4), "bias": f32(512), "silu": True},
        "im2col": {"img": img[:2], **three},
        "col2im": {"cols": f32(2, 576, 3136), "size": [56, 56], **three},
        "unfold_output": {"output": f32(2, 16, 56, 56), "size": [56, 56], **three},
        "transpose_filters": {"filters": f32(256, 256, 3, 3)},
        "sum_transposed_filters": {"filters": f32(4, 256, 256, 3, 3)},
        "upsample_nearest": {"img": img[:4], "factor": 2, "scale": 1.0},
        "resize_nearest": {"img": img[:4], "size": [100, 90]},
        "resize_bilinear": {"img": img[:4], "size": [112, 112]},
        "resize_bilinear antialiased": {"img": f32(4, 3, 512, 512), "size": [224, 224], "antialias": True},
        "resize_bicubic": {"img": f32(4, 3, 224, 224), "size": [384, 384]},
        "grid_sample": {"img": img, "grid": grid},
        "affine_grid": {"theta": f32(8, 2, 3), "size": [256, 256]},
        "roi_align": {"img": f32(2, 128, 50, 50), "boxes": boxes, "size": [7, 7], "spatial_scale": 0.125, "sampling_ratio": 2},
        "roi_align adaptive": {"img": f32(2, 128, 50, 50), "boxes": boxes, "size": [7, 7], "spatial_scale": 0.125},
        "pad2d": {"img": img, "rows": [3, 3], "cols": [3, 3], "mode": "Reflect"},
        "pixel_shuffle": {"img": img, "r": 2},
        "pixel_unshuffle": {"img": img, "r": 2},
        "channel_shuffle": {"x": img, "groups": 2},
        "roll": {"x": img, "shift": -3, "axis": 2},
        "flip": {"x": img, "axis": -1},
        "leaky_relu": {"x": img, "slope": 0.1},
        "scale_sub_region": {"img": img, "bounds": torch.tensor([[2, 60, 5, 50, 5, 40]] * 8), "scale": 0.5},
        "dropout": {"x": img, "seed": torch.tensor(1), "p": 0.1},
        "gather": {"x": wide, "indices": randint(4096, (512, 512)), "axis": 1},
        "index_select": {"x": f32(10000, 256), "indices": randint(10000, (8000,)), "axis": 0},
        "index_add": {"base": f32(10000, 128), "indices": randint(10000, (20000,)), "source": f32(20000, 128), "axis": 0},
        "embedding": {"table": f32(8000, 512), "ids": randint(8000, (8, 512))},
        "embedding_bag": {"table": f32(20000, 128), "ids": randint(20000, (40960,)), "offsets": torch.arange(2048) * 20,
                          "mode": "Sum"},
        "write_rows": {"cache": f32(8192, 512), "rows": f32(1024, 512), "slots": torch.randperm(8192)[:1024]},
        "adamw": {"weights": f32(1 << 21), "gradient": f32(1 << 21), "mean": f32(1 << 21), "square": torch.rand(1 << 21),
                  "step": 5},
        "softmax": {"x": wide, "axis": -1},
        "log_softmax": {"x": wide, "axis": -1},
        "cross_entropy": {"logits": wide, "labels": randint(4096, (512,))},
        "linear_cross_entropy": {"x": f32(512, 256) / 16, "weight": f32(4096, 256), "labels": randint(4096, (512,))},
        "layer_norm": {"x": wide, "weight": f32(4096), "bias": f32(4096), "eps": 1e-5},
        "rms_norm": {"x": wide, "weight": f32(4096), "eps": 1e-5},
        "batch_norm": {"x": img, **channels, "mean": None, "variance": None},
        "group_norm": {"x": img, "groups": 8, **channels},
        "instance_norm": {"x": img, **channels},
        "rope": {"x": tokens},
        "rope_at": {"x": tokens, "positions": randint(500, (4, 512))},
        "swiglu": {"x": wide},
        "linear": {"x": f32(512, 1024), "weight": f32(1024, 1024), "bias": f32(1024)},
        "linear one": {"x": f32(1, 2048), "weight": f32(2048, 2048)},
        "matmul": {"a": f32(16, 256, 64), "b": f32(16, 64, 256)},
        "expert_linear": {"x": f32(1024, 512), "weight": f32(8, 512, 512), "chosen": randint(8, (1024,))},
        "quantized_linear": {"x": f32(8, 1024), "weight": randint(256, (1024, 512), dtype=torch.uint8), "format": "Grouped4",
                             "scales": f32(1024, 8)},
        "scaled_linear": {"x": randint(99, (128, 1024), dtype=torch.int8), "weight": randint(99, (1024, 1024), dtype=torch.int8),
                          "x_scale": torch.rand(128, 1), "weight_scale": torch.rand(1024, 1), "bias": f32(1024)},
        "attention": {"q": tokens, "k": f32(4, 8, 512, 64), "v": f32(4, 8, 512, 64), "causal": True},
        "paged_attention": {"q": f32(4, 8, 1, 64), "k": f32(128, 32, 2, 64), "v": f32(128, 32, 2, 64),
                            "table": torch.randperm(128).view(4, 32), "lengths": torch.tensor([1000, 700, 512, 900])},
        "cumsum": {"x": wide, "axis": -1},
        "cumprod": {"x": 1 + wide / 100, "axis": -1},
        "cummax": {"x": wide, "axis": -1},
        "linear_recurrence": {"x": f32(8, 256, 512), "gate": torch.rand(8, 256, 512), "first": None, "axis": 1},
        "selective_scan": {"x": f32(2, 256, 256), "step": torch.rand(2, 256, 256), "a": -torch.rand(256, 16),
                           "b": f32(2, 256, 16), "c": f32(2, 256, 16)},
        "sort": {"x": f32(128, 4096), "axis": -1, "descending": False},
        "topk": {"x": f32(32, 32000), "k": 50, "axis": -1},
    }


class Passes(NamedTuple):
    calls: list[Callable[[], object]]
    results: list[Tensor]


def passes(op: str, function: Callable[..., Any], args: Args) -> Passes:
    """The call, and that of its gradients if it has any."""
    tensors = {name: arg.clone() for name, arg in args.items() if torch.is_tensor(arg)}
    forward = partial(function, **args | tensors)
    if op in WRITES:
        forward()
        return Passes([forward], [tensors[name].clone() for name in WRITES[op]])
    leaves = {name: arg.clone().requires_grad_() for name, arg in tensors.items() if arg.is_floating_point() and name != "boxes"}
    results = function(**args | tensors | leaves)
    first = results[0] if isinstance(results, tuple) else results
    cotangent = f32(first.shape, generator=torch.Generator().manual_seed(1)).to(first.dtype)

    def backward() -> list[Tensor]:
        """PyTorch's gradient of a transpose is a view, which leaves the work to its reader."""
        return [each.contiguous() for each in torch.autograd.grad(first, list(leaves.values()), cotangent, retain_graph=True)]

    return Passes([forward, backward], [first.detach(), *backward()])


def median_us(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    began = time.perf_counter()
    while len(times) < FEWEST_CALLS or time.perf_counter() - began < BUDGET_S:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="?", default="", metavar="PATTERN", help="a regular expression for the rows")
    parser.add_argument("--profile", action="store_true", help="also print each op's steps")
    options = parser.parse_args()
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Row | Forward µs | Speed | Backward µs | Speed |\n|---|---|---|---|---|")
    ratios, differing = [], []
    for row, args in rows().items():
        if not re.search(options.only, row):
            continue
        name = row.split()[0]
        op = getattr(opforge.ops, name)
        every = op.__signature__.bind(**args)
        every.apply_defaults()
        args = {key: value for key, value in every.arguments.items() if key not in ("allow_tf32", "T", UNKNOWN.get(name))}
        ours, theirs = passes(name, op, args), passes(name, PEERS.get(name, REFERENCES[name]), args)
        errors = [(a - b).abs().mean() / b.abs().mean() for a, b in zip(ours.results, theirs.results, strict=True)]
        differing += [row] if name != "dropout" and not max(errors) < 1e-4 else []
        peers = [median_us(call) for call in theirs.calls]
        # PyTorch's idle threads spin for a while, on the same cores.
        time.sleep(0.21)
        times = [median_us(call) for call in ours.calls]
        ratios += [peer / own for peer, own in zip(peers, times, strict=True)]
        print(f"| `{name}`{row.removeprefix(name)} |", *(f"{own:.0f} | {peer / own:.2f}× |" for peer, own in zip(peers, times)), flush=True)
        if options.profile:
            print(op.profile(**{key: arg.clone().requires_grad_(arg.is_floating_point() and key != "boxes" and name not in WRITES)
                                if torch.is_tensor(arg) else arg for key, arg in args.items()}))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×; "
          f"{sum(ratio < 0.3 for ratio in ratios)} of {len(ratios)} are under 0.3×")
    print(*(f"The results of {row} differ\n" for row in differing), end="")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
