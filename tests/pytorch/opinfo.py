"""PyTorch's own OpInfo samples, as arguments of opforge's ops.

Each translation has the signature of the PyTorch function, and yields the calls that stand for a
sample. It yields none for a feature that opforge does not have.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from references import BORDERS, INPUT_NAMES, Args, as_list
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db

Calls = Iterator[tuple[str, Args]]


def per_axis(rank: int, value: Any) -> Any:
    if value is None:
        return None
    values = as_list(value)
    values *= rank // len(values)
    return values if rank > 1 else values[0]


def batched(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank + 2 else x[None]


def conv(rank: int, x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0,
         dilation: Any = 1, groups: int = 1) -> Calls:
    pad, end = (0 if padding == "valid" else padding), None
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(as_list(per_axis(rank, dilation)), filters.shape[2:])]
        pad, end = [total // 2 for total in totals], [total - total // 2 for total in totals]
    options = {"stride": stride, "pad": pad, "pad_end": end, "dilation": dilation}
    yield f"conv{rank}d", {INPUT_NAMES[rank]: batched(x, rank), "filters": filters, "bias": bias, "groups": groups,
                           **{name: per_axis(rank, value) for name, value in options.items()}}


def conv_transpose(rank: int, x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0,
                   output_padding: Any = 0, groups: int = 1, dilation: Any = 1) -> Calls:
    options = {"stride": stride, "pad": padding, "output_padding": output_padding, "dilation": dilation}
    yield f"conv_transpose{rank}d", {
        INPUT_NAMES[rank]: batched(x, rank), "filters": filters, "bias": bias, "groups": groups,
        **{name: per_axis(rank, value) for name, value in options.items()}}


def pool(rank: int, x: Tensor, **options: Any) -> Args:
    return {INPUT_NAMES[rank]: x, **{name: per_axis(rank, value) for name, value in options.items()}}


def max_pool(rank: int, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool,
             return_indices: bool) -> Calls:
    args = pool(rank, x, kernel=kernel_size, stride=stride or None, pad=padding, dilation=dilation)
    yield f"max_pool{rank}d" + "_with_indices" * return_indices, {**args, "ceil_mode": ceil_mode}


def avg_pool(rank: int, x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
             count_include_pad: bool = True, divisor_override: int | None = None) -> Calls:
    """The sample's windows, with the usual divisor."""
    args = pool(rank, x, kernel=kernel_size, stride=stride or None, pad=padding)
    yield f"avg_pool{rank}d", {**args, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}


def adaptive_pool(op: str, x: Tensor, size: Any, with_indices: bool = False) -> Calls:
    sizes = [size, size] if isinstance(size, int) else size
    sizes = [own if given is None else given for given, own in zip(sizes, x.shape[-2:])]
    yield op + "_with_indices" * with_indices, {"img": x, "size": sizes}


def max_unpool2d(values: Tensor, indices: Tensor, kernel_size: Any, stride: Any, padding: Any,
                 output_size: torch.Size) -> Calls:
    """The samples come from pools with a dilation of up to 2, which they do not record."""
    args = pool(2, values, kernel=kernel_size, stride=stride or None, pad=padding)
    yield "max_unpool2d", {"values": args.pop("img"), "indices": indices, "size": list(output_size[-2:]),
                           "dilation": [2, 2], **args}


def interpolate(x: Tensor, size: Any = None, *, scale_factor: float | None, mode: str, align_corners: bool | None,
                recompute_scale_factor: bool | None = None, antialias: bool = False) -> Calls:
    if x.dim() == 4:
        scaled = [math.floor(n * (scale_factor or 1)) for n in x.shape[2:]]
        options = {} if mode == "nearest" else {"align_corners": bool(align_corners), "antialias": antialias}
        yield f"resize_{mode}", {"img": x, "size": per_axis(2, size) or scaled, **options}


def grid_sample(img: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Calls:
    if img.dim() == 4 and mode != "bicubic":
        border = next(ours for ours, theirs in BORDERS.items() if theirs == padding_mode)
        yield "grid_sample", {"img": img, "grid": grid, "interpolation": mode.title(), "border": border,
                              "align_corners": align_corners}


def pad(x: Tensor, amounts: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Calls:
    if len(amounts) == 2:
        x, amounts = x.unsqueeze(-2), (*amounts, 0, 0)
    if len(amounts) == 4:
        yield "pad2d", {"img": x, "cols": list(amounts[:2]), "rows": list(amounts[2:]), "mode": mode.title(),
                        "value": float(value)}


def unfold(img: Tensor, kernel: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Calls:
    yield "im2col", pool(2, batched(img, 2), kernel=kernel, stride=stride, pad=padding, dilation=dilation)


def roll(x: Tensor, shifts: Any, dims: Any = None) -> Calls:
    for shift, axis in zip(as_list(shifts), as_list(0 if dims is None else dims)):
        yield "roll", {"x": x.flatten() if dims is None else torch.atleast_1d(x), "shift": shift, "axis": axis}


def flip(x: Tensor, dims: tuple[int, ...]) -> Calls:
    for axis in dims:
        yield "flip", {"x": torch.atleast_1d(x), "axis": axis}


def embedding(table: Tensor, ids: Tensor, padding_idx: int | None = None, **others: Any) -> Calls:
    if not others:
        yield "embedding", {"table": table, "ids": ids, "padding_idx": padding_idx}


def embedding_bag(table: Tensor, ids: Tensor, mode: str, offsets: Tensor | None = None,
                  per_sample_weights: Tensor | None = None, include_last_offset: bool = False,
                  padding_idx: int | None = None, **others: Any) -> Calls:
    if not others:
        yield "embedding_bag", {
            "table": table, "ids": ids.flatten(), "mode": mode.title(), "padding_idx": padding_idx,
            "offsets": torch.arange(len(ids)) * ids.shape[1] if offsets is None else offsets,
            "weights": None if per_sample_weights is None else per_sample_weights.flatten(),
            "include_last_offset": include_last_offset}


def indexed(op: str, x: Tensor, axis: int, indices: Tensor) -> Calls:
    # PyTorch lets empty indices of any rank pass.
    if op != "gather" or indices.numel() or indices.dim() == x.dim():
        yield op, {"x": torch.atleast_1d(x), "indices": torch.atleast_1d(indices), "axis": axis}


def index_add(base: Tensor, axis: int, indices: Tensor, source: Tensor, alpha: float = 1) -> Calls:
    yield "index_add", {"base": torch.atleast_1d(base), "indices": indices, "axis": axis,
                        "source": alpha * torch.atleast_1d(source)}


def norm(op: str, x: Tensor, shape: tuple[int, ...], weight: Tensor | None = None, bias: Tensor | None = None,
         eps: float = 1e-5) -> Calls:
    factors = {"weight": weight, "bias": bias} if op == "layer_norm" else {"weight": weight}
    yield op, {"x": x.flatten(-len(shape)), "eps": eps,
               **{name: None if factor is None else factor.flatten() for name, factor in factors.items()}}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Calls:
    if weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]):
        yield "linear", {"x": x, "weight": weight, "bias": bias}


def matmul(a: Tensor, b: Tensor) -> Calls:
    a, b = torch.atleast_2d(a), b if b.dim() > 1 else b[:, None]
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    yield "matmul", {"a": a.expand(*batch, -1, -1), "b": b.expand(*batch[len(batch) + 2 - b.dim() :], -1, -1)}


def running(op: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Calls:
    yield op, {"x": torch.atleast_1d(x), "axis": dim}


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Calls:
    yield "sort", {"x": torch.atleast_1d(x), "axis": dim, "descending": descending}


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Calls:
    if largest:
        yield "topk", {"x": torch.atleast_1d(x), "k": k, "axis": dim}


def one(op: str, **args: Any) -> Calls:
    yield op, args


TRANSLATIONS: dict[str, Callable[..., Calls]] = {
    **{f"conv{rank}d": partial(conv, rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": partial(conv_transpose, rank) for rank in (1, 2)},
    **{f"max_pool{rank}d": partial(max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(avg_pool, rank) for rank in (1, 2, 3)},
    **{op: partial(adaptive_pool, op) for op in ("adaptive_avg_pool2d", "adaptive_max_pool2d")},
    **{op: partial(indexed, op) for op in ("gather", "index_select")},
    **{op: partial(norm, op) for op in ("layer_norm", "rms_norm")},
    **{translate.__name__: translate for translate in (
        max_unpool2d, grid_sample, pad, roll, flip, embedding, embedding_bag, index_add, linear, matmul, sort, topk)},
    **{op: partial(running, op) for op in ("cumsum", "cumprod", "cummax")},
    "softmax": lambda x, axis: one("softmax", x=torch.atleast_1d(x), axis=axis),
    "log_softmax": lambda x, axis: one("log_softmax", x=torch.atleast_1d(x), axis=axis),
    "leaky_relu": lambda x, negative_slope=0.01: one("leaky_relu", x=x, slope=negative_slope),
    "pixel_shuffle": lambda img, upscale_factor: one("pixel_shuffle", img=img, r=upscale_factor),
    "pixel_unshuffle": lambda img, downscale_factor: one("pixel_unshuffle", img=img, r=downscale_factor),
    "channel_shuffle": lambda x, groups: one("channel_shuffle", x=x, groups=groups),
}


def samples() -> tuple[dict[str, list[Args]], int]:
    """The arguments for each op, and how many samples have no counterpart."""
    by_op: dict[str, list[Args]] = {}
    untranslated = 0
    for info in op_db:
        translate = TRANSLATIONS.get(info.name.removeprefix("nn.functional."))
        if info.name == "nn.functional.unfold":
            translate = unfold
        if info.name == "nn.functional.interpolate" and info.variant_test_name in ("nearest", "bilinear", "bicubic"):
            translate = interpolate
        if translate is None or info.variant_test_name in ("with_dtype", "grad"):
            continue
        for sample in info.sample_inputs("cpu", torch.float64):
            calls = list(translate(sample.input, *sample.args, **sample.kwargs))
            untranslated += not calls
            for op, args in calls:
                by_op.setdefault(op, []).append(args)
    return by_op, untranslated
