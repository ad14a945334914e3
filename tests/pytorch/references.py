"""Each standard op in PyTorch or torchvision, under opforge's own parameter names."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.ops  # type: ignore[import-untyped]
from torch import Tensor

Args = dict[str, Any]
BORDERS = {"Zeros": "zeros", "Replicate": "border", "Reflect": "reflection"}
# The bytes and the weights of each GGUF format's block, and where its 16-bit floats end.
BLOCKS = {"Q4_0": (18, 32, [1]), "Q8_0": (34, 32, [1]), "Q4K": (144, 256, [1, 3]), "Q6K": (210, 256, [209])}


def as_list(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


def conv(x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any, pad: Any, pad_end: Any,
         dilation: Any, groups: int) -> Tensor:
    if pad_end is not None:
        ends = zip(as_list(pad)[::-1], as_list(pad_end)[::-1])
        x, pad = F.pad(x, [amount for pair in ends for amount in pair]), 0
    function = (F.conv1d, F.conv2d, F.conv3d)[filters.dim() - 3]
    return function(x, filters, bias, stride, pad, dilation, groups)


def conv_transpose(x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any, pad: Any,
                   output_padding: Any, dilation: Any, groups: int) -> Tensor:
    function = (F.conv_transpose1d, F.conv_transpose2d)[filters.dim() - 3]
    return function(x, filters, bias, stride, pad, output_padding, groups, dilation)


def max_pool(function: Callable[..., Any], with_indices: bool, x: Tensor, kernel: Any, stride: Any,
             pad: Any, dilation: Any, ceil_mode: bool) -> Any:
    return function(x, kernel, stride, pad, dilation, ceil_mode=ceil_mode, return_indices=with_indices)


def avg_pool(function: Callable[..., Any], x: Tensor, kernel: Any, stride: Any, pad: Any,
             ceil_mode: bool, count_include_pad: bool) -> Any:
    return function(x, kernel, stride, pad, ceil_mode, count_include_pad)


def max_unpool2d(values: Tensor, indices: Tensor, size: list[int], **pool: Any) -> Tensor:
    return torch._C._nn.max_unpool2d(values, indices, size)  # type: ignore[attr-defined, no-any-return]


def unfold_output(output: Tensor, size: list[int], kernel: list[int], stride: list[int],
                  pad: list[int], dilation: list[int]) -> Tensor:
    """Folds each tap alone."""
    n, o = output.shape[:2]
    taps = kernel[0] * kernel[1]
    one_hot = torch.eye(taps, dtype=output.dtype).view(1, 1, taps, taps, 1)
    cols = (output.flatten(2)[:, :, None, None] * one_hot).flatten(1, 3)
    return F.fold(cols, size, kernel, dilation, pad, stride).view(n, o, *kernel, *size)


def scale_sub_region(img: Tensor, bounds: Tensor, scale: float) -> Tensor:
    factors = torch.ones_like(img)
    for image, (c0, c1, y0, y1, x0, x1) in zip(factors, bounds.tolist()):
        image[c0 - 1 : c1, y0 - 1 : y1, x0 - 1 : x1] = scale
    return img * factors


def pad2d(img: Tensor, rows: list[int], cols: list[int], mode: str, value: float) -> Tensor:
    return F.pad(img, [*cols, *rows], mode.lower(), value if mode == "Constant" else None)


def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: str,
                  include_last_offset: bool, padding_idx: int | None) -> Tensor:
    return F.embedding_bag(ids, table, offsets, mode=mode.lower(), per_sample_weights=weights,
                           include_last_offset=include_last_offset, padding_idx=padding_idx)


def rope(x: Tensor, offset: int, theta: float, interleaved: bool) -> Tensor:
    """As transformer code commonly has it; the tables are computed once."""
    length, width = x.shape[-2:]
    if width % 2:
        raise ValueError("the features must form pairs")
    key = (length, width, offset, theta, interleaved, x.dtype, x.device)
    if key not in ROPE_TABLES:
        rates = theta ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        angles = torch.outer(torch.arange(length, dtype=torch.float64) + offset, rates)
        angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
        ROPE_TABLES[key] = (angles.cos().to(x), angles.sin().to(x))
    cos, sin = ROPE_TABLES[key]
    if interleaved:
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
    return x * cos + torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1) * sin


ROPE_TABLES: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}


def rope_at(x: Tensor, positions: Tensor, offset: int, theta: float, interleaved: bool) -> Tensor:
    length, width = x.shape[-2:]
    if width % 2:
        raise ValueError("the features must form pairs")
    rates = theta ** (-torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / width)
    angles = (positions + offset).view(*positions.shape[:-1], *[1] * (x.dim() - positions.dim() - 1), length, 1) * rates
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., : width // 2], x[..., width // 2 :])
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if interleaved else -2).flatten(-2)


def resize(mode: str, img: Tensor, size: list[int], align_corners: bool, antialias: bool) -> Tensor:
    """To a width of 1, PyTorch's antialiasing gives every row the first one's value. To a height of 1 it is right."""
    if antialias and size[1] == 1 < size[0]:
        return resize(mode, img.mT.contiguous(), size[::-1], align_corners, antialias).mT
    return F.interpolate(img, size, mode=mode, align_corners=align_corners, antialias=antialias)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.unflatten(-1, (2, -1)).unbind(-2)
    return F.silu(gate) * value


def causal_conv1d(x: Tensor, filters: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    channels, taps = filters.shape
    out = F.conv1d(x, filters[:, None], bias, padding=taps - 1, groups=channels)[..., : x.shape[-1]]
    return F.silu(out) if silu else out


def renamed(function: Callable[..., Any], first: str) -> Callable[..., Any]:
    """`function`, whose first parameter is given by the name `first`."""
    return lambda **args: function(args.pop(first), **args)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, causal: bool,
              window: int | None, scale: float | None, cap: float | None) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    behind = (torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)).to(q.device)
    seen = ((behind >= 0) | (not causal)) & (behind.abs() < (keys + queries if window is None else window))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if cap is None else cap * (scores / cap).tanh()
    scores = scores if bias is None else scores + bias
    seen = seen if mask is None else seen & (mask != 0)
    sees_any = seen.any(-1, keepdim=True)
    return (scores.masked_fill(~seen & sees_any, -torch.inf).softmax(-1) * sees_any) @ v


def paged_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **options: Any) -> Tensor:
    def cached(pages: Tensor, b: int) -> Tensor:
        at = torch.arange(int(lengths[b]), device=q.device)
        return pages[table[b, at // pages.shape[1]], at % pages.shape[1]].transpose(0, 1)[None]
    return torch.cat([attention(q[b, None], cached(k, b), cached(v, b), None, None, **options) for b in range(len(q))])


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    losses = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), ignore_index=ignore_index, reduction="none")
    return losses.view(labels.shape)


def cummax(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Of equals PyTorch takes the last, so each place goes back to where its maximum first appeared."""
    peaks = x.detach().cummax(axis).values
    rises = peaks.diff(dim=axis, prepend=peaks.narrow(axis, 0, min(1, x.shape[axis]))) > 0
    places = (rises * (torch.ones_like(rises).cumsum(axis) - 1)).cummax(axis).values
    return x.gather(axis, places), places


def linear_recurrence(x: Tensor, gate: Tensor, first: Tensor | None, axis: int) -> Tensor:
    steps = zip(x.unbind(axis), gate.unbind(axis), strict=True)
    states = accumulate(steps, lambda h, step: step[1] * h + step[0], initial=torch.zeros(()) if first is None else first)
    return torch.stack(list(states)[1:], axis)


def selective_scan(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None) -> Tensor:
    states = linear_recurrence((step * x)[..., None] * b[:, :, None], (step[..., None] * a).exp(), None, 1)
    return (states * c[:, :, None]).sum(-1) + (0 if skip is None else skip * x)


def per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """The gradient of PyTorch's own `group_norm` fails where it has a bias and no weight."""
    x = x if weight is None else (x.movedim(1, -1) * weight).movedim(-1, 1)
    return x if bias is None else (x.movedim(1, -1) + bias).movedim(-1, 1)


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None,
               eps: float) -> tuple[Tensor, ...]:
    """PyTorch gives no gradient to statistics that it is given."""
    if mean is None or variance is None:
        variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
        return torch.batch_norm(x, weight, bias, None, None, True, 0, eps, False), mean, variance
    unit = per_channel(per_channel(x, None, -mean), (variance + eps).rsqrt(), None)
    return per_channel(unit, weight, bias), mean, variance


def gguf_weights(weight: Tensor, format: str) -> Tensor:
    """By the layout of each block, where opforge declares each element."""
    blocks = weight.unflatten(1, (-1, BLOCKS[format][0]))

    def half(at: int) -> Tensor:
        return blocks[..., at : at + 2].contiguous().view(torch.float16).float()

    def fields(part: Tensor, run: int, bits: int) -> Tensor:
        """Each run of bytes gives its lowest bits first."""
        runs = part.unflatten(-1, (-1, 1, run)).int()
        return (runs >> torch.arange(0, 8, bits)[:, None] & (1 << bits) - 1).flatten(-3)

    if format == "Q4_0":
        values = half(0) * (fields(blocks[..., 2:], 16, 4) - 8)
    elif format == "Q8_0":
        values = half(0) * blocks[..., 2:].view(torch.int8)
    elif format == "Q4K":
        early, late = blocks[..., 4:12].int(), fields(blocks[..., 12:16], 4, 4)
        six = torch.cat([part.unflatten(-1, (2, 4)) for part in (early & 63, late | early >> 6 << 4)], -1)
        scale, offset = six.repeat_interleave(32, -1).unbind(-2)
        values = half(0) * scale * fields(blocks[..., 16:], 32, 4) - half(2) * offset
    else:
        codes = fields(blocks[..., :128], 64, 4) + 16 * fields(blocks[..., 128:192], 32, 2) - 32
        values = half(208) * blocks[..., 192:208].view(torch.int8).repeat_interleave(16, -1) * codes
    return values.flatten(1).double()


def quantized_linear(x: Tensor, weight: Tensor, format: str, scales: Tensor | None, zeros: Tensor | None,
                     bias: Tensor | None) -> Tensor:
    if scales is None:
        return F.linear(x, gguf_weights(weight, format), bias)
    codes = torch.stack([weight & 15, weight >> 4], -1).flatten(1).unflatten(1, (scales.shape[1], -1)).int()
    return F.linear(x, ((codes - (8 if zeros is None else zeros[..., None])) * scales[..., None]).flatten(1), bias)


def scaled_linear(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor, rows: int,
                  terms: int | None) -> Tensor:
    block = torch.arange(x.shape[-1]) // (terms or x.shape[-1])
    of_weights = weight_scale[torch.arange(len(weight)) // rows][:, block]
    return F.linear(x.double() * x_scale[..., block], weight.double() * of_weights, bias)


def expert_linear(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    matrices = weight.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
    return (matrices * x.view(*x.shape[:-1], *[1] * (chosen.dim() - x.dim() + 2), -1)).sum(-1)


def topk(x: Tensor, k: int, axis: int) -> tuple[Tensor, ...]:
    """PyTorch's `topk` leaves the order of equals open."""
    return tuple(part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=True, stable=True))


def write_rows(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot >= 0:
            cache[slot] = row


def adamw(weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, rate: float, betas: list[float],
          eps: float, weight_decay: float) -> None:
    optimiser = torch.optim.AdamW([weights], rate, (betas[0], betas[1]), eps, weight_decay)
    optimiser.state[weights] = {"step": torch.tensor(step - 1.0), "exp_avg": mean, "exp_avg_sq": square}
    weights.grad = gradient
    optimiser.step()


def dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    """Draws by SplitMix64 in Python's integers, as no two libraries draw alike."""
    def mix(z: int) -> int:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            z = (z % 2**64 ^ z % 2**64 >> shift) * factor
        return z
    if not 0 <= p <= 1:
        raise ValueError("this is no probability")
    gamma = 0x9E3779B97F4A7C15
    draws = [mix(mix(int(seed) + gamma) + place * gamma) >> 40 for place in range(x.numel())]
    return x * (torch.tensor(draws).view(x.shape) >= p * 2**24) / (1 - p)


# The parameters that an op writes in place.
WRITES = {"write_rows": ["cache"], "adamw": ["weights", "mean", "square"]}
INPUT_NAMES = {1: "signal", 2: "img", 3: "volume"}
REFERENCES: dict[str, Callable[..., Any]] = {
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "matmul": lambda a, b: a @ b,
    "attention": attention,
    "paged_attention": paged_attention,
    "cross_entropy": cross_entropy,
    "linear_cross_entropy": lambda x, weight, labels, ignore_index: cross_entropy(F.linear(x, weight), labels, ignore_index),
    "im2col": lambda img, kernel, stride, pad, dilation: F.unfold(img, kernel, dilation, pad, stride),
    "col2im": lambda cols, size, kernel, stride, pad, dilation: F.fold(
        cols, size, kernel, dilation, pad, stride),
    "unfold_output": unfold_output,
    "transpose_filters": lambda filters: filters.transpose(0, 1),
    "sum_transposed_filters": lambda filters: filters.sum(0).transpose(0, 1),
    "upsample_nearest": lambda img, factor, scale: scale * F.interpolate(img, scale_factor=factor),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "scale_sub_region": scale_sub_region,
    "adaptive_avg_pool2d": lambda img, size: F.adaptive_avg_pool2d(img, size),
    "adaptive_max_pool2d": lambda img, size: F.adaptive_max_pool2d(img, size),
    "adaptive_max_pool2d_with_indices": lambda img, size: F.adaptive_max_pool2d(img, size, True),
    "max_unpool2d": max_unpool2d,
    "resize_nearest": lambda img, size: F.interpolate(img, size),
    "resize_bilinear": lambda **args: resize("bilinear", **args),
    "resize_bicubic": lambda **args: resize("bicubic", **args),
    "grid_sample": lambda img, grid, interpolation, border, align_corners: F.grid_sample(
        img, grid, interpolation.lower(), BORDERS[border], align_corners),
    "affine_grid": lambda theta, size, align_corners: F.affine_grid(
        theta, [len(theta), 1, *size], align_corners),
    "roi_align": lambda img, boxes, size, spatial_scale, sampling_ratio, aligned: torchvision.ops.roi_align(
        img, boxes.detach(), size, spatial_scale, sampling_ratio or -1, aligned),
    "deform_conv2d": lambda img, offsets, filters, bias, mask, stride, pad, dilation, groups:
        torchvision.ops.deform_conv2d(img, offsets, filters, bias, stride, pad, dilation, mask),
    "pad2d": pad2d,
    "pixel_shuffle": lambda img, r: F.pixel_shuffle(img, r),
    "pixel_unshuffle": lambda img, r: F.pixel_unshuffle(img, r),
    "channel_shuffle": lambda x, groups: F.channel_shuffle(x, groups),
    "roll": lambda x, shift, axis: x.roll(shift, axis),
    "flip": lambda x, axis: x.flip(axis),
    "embedding": lambda table, ids, padding_idx: F.embedding(ids, table, padding_idx),
    "embedding_bag": embedding_bag,
    "gather": lambda x, indices, axis: x.gather(axis, indices),
    "index_select": lambda x, indices, axis: x.index_select(axis, indices),
    "index_add": lambda base, indices, source, axis: base.index_add(axis, indices, source),
    "softmax": lambda x, axis: x.softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "group_norm": lambda x, weight, bias, groups, eps: per_channel(torch.group_norm(x, groups, eps=eps), weight, bias),
    "instance_norm": lambda x, weight, bias, eps: per_channel(torch.group_norm(x, x.shape[1], eps=eps), weight, bias),
    "batch_norm": batch_norm,
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "rms_norm": lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "rope": rope,
    "rope_at": rope_at,
    "swiglu": swiglu,
    "causal_conv1d": causal_conv1d,
    "cumsum": lambda x, axis: x.cumsum(axis),
    "cumprod": lambda x, axis: x.cumprod(axis),
    "sort": lambda x, axis, descending: tuple(x.sort(dim=axis, descending=descending, stable=True)),
    **{op.__name__: op for op in (cummax, linear_recurrence, selective_scan, topk, write_rows, adamw, dropout,
                                  quantized_linear, scaled_linear, expert_linear)},
}
for rank, name in INPUT_NAMES.items():
    largest, mean = getattr(F, f"max_pool{rank}d"), getattr(F, f"avg_pool{rank}d")
    REFERENCES[f"conv{rank}d"] = renamed(conv, name)
    REFERENCES[f"max_pool{rank}d"] = renamed(partial(max_pool, largest, False), name)
    REFERENCES[f"max_pool{rank}d_with_indices"] = renamed(partial(max_pool, largest, True), name)
    REFERENCES[f"avg_pool{rank}d"] = renamed(partial(avg_pool, mean), name)
    if rank < 3:
        REFERENCES[f"conv_transpose{rank}d"] = renamed(conv_transpose, name)


def documented_difference(op: str, args: Args) -> str | None:
    """What opforge's documentation says differs on these arguments: "out", "grad" or "refusal"."""
    if op == "deform_conv2d":
        axes = zip(args["img"].shape[2:], args["filters"].shape[2:], args["pad"], args["dilation"], strict=True)
        if any(dilation * (kernel - 1) >= size + 2 * pad for size, kernel, pad, dilation in axes):
            return "refusal"
    if op == "pad2d" and args["mode"] == "Circular":
        sides = zip(args["img"].shape[-2:], (args["rows"], args["cols"]), strict=True)
        if any(min(pad) < 0 and max(pad) > size + min(pad) for size, pad in sides):
            return "refusal"
    if op == "resize_nearest":
        for before, after in zip(args["img"].shape[-2:], args["size"]):
            pixels = torch.arange(before, dtype=torch.float64).view(1, 1, -1, 1)
            if F.interpolate(pixels, [after, 1]).flatten().tolist() != [i * before // after for i in range(after)]:
                return "out"
    if op == "max_unpool2d":
        planes = args["indices"].flatten(-2).flatten(0, -2)
        if any(len(plane.unique()) < len(plane) for plane in planes):
            return "grad"
    return None
