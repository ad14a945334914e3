"""Seeded random arguments for each op. Some do not fit together, so refusals are compared too."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from references import BLOCKS, BORDERS, INPUT_NAMES, Args
from torch import Tensor


class Dice(random.Random):
    def ints(self, count: int, low: int, high: int) -> list[int]:
        return [self.randint(low, high) for _ in range(count)]

    def per_axis(self, rank: int, low: int, high: int) -> Any:
        """The options of a one-dimensional op are scalars."""
        return self.ints(rank, low, high) if rank > 1 else self.randint(low, high)

    def flag(self) -> bool:
        return self.random() < 0.5

    def maybe(self, value: Any) -> Any:
        return value if self.flag() else None

    def rarely(self, usual: int, wrong: int) -> int:
        return wrong if self.random() < 0.06 else usual

    def normal(self, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def indices(self, end: int, *shape: int) -> Tensor:
        values = self.ints(math.prod(shape), 0, end - 1)
        if values:
            values[-1] = self.rarely(values[-1], self.choice([-end - 1, end]))
        return torch.tensor(values, dtype=torch.int64).view(shape)

    def bytes(self, *shape: int) -> Tensor:
        return torch.tensor(list(self.randbytes(math.prod(shape))), dtype=torch.uint8).view(shape)

    def image(self, rank: int = 2, channels: int | None = None) -> Tensor:
        sizes = self.ints(rank, 1, (70, 19, 8)[rank - 1])
        return self.normal(self.randint(1, 3), channels or self.randint(1, 5), *sizes)

    def along_axis(self) -> Args:
        x = self.normal(*self.ints(self.randint(1, 4), 1, 9))
        return {"x": x, "axis": self.rarely(self.randrange(-x.dim(), x.dim()), x.dim())}

    def window(self, rank: int = 2) -> Args:
        return {"stride": self.per_axis(rank, self.rarely(1, 0), 3), "pad": self.per_axis(rank, 0, 2),
                "dilation": self.per_axis(rank, 1, 2)}


def window_counts(size: list[int], kernel: list[int], window: Args) -> list[int]:
    axes = zip(size, kernel, window["stride"], window["pad"], window["dilation"])
    return [max(1, (n + 2 * p - d * (k - 1) - 1) // max(s, 1) + 1) for n, k, s, p, d in axes]


def conv(rank: int, dice: Dice) -> Args:
    groups, channels, filters = dice.choice([1, 1, 2, 3]), dice.choice([1, 2, 5, 16]), dice.choice([1, 3, 16])
    return {INPUT_NAMES[rank]: dice.image(rank, groups * channels + dice.rarely(0, 1)),
            "filters": dice.normal(groups * filters, channels, *dice.ints(rank, 1, 3)),
            "bias": dice.maybe(dice.normal(groups * filters)), "groups": groups,
            "pad_end": dice.maybe(dice.per_axis(rank, 0, 2)), **dice.window(rank)}


def conv_transpose(rank: int, dice: Dice) -> Args:
    groups, channels, filters = dice.choice([1, 1, 2, 3]), dice.choice([1, 2, 16]), dice.choice([1, 3, 16])
    return {INPUT_NAMES[rank]: dice.image(rank, groups * channels),
            "filters": dice.normal(groups * channels, filters, *dice.ints(rank, 1, 4)),
            "bias": dice.maybe(dice.normal(groups * filters)), "groups": groups,
            "output_padding": dice.per_axis(rank, 0, 1), **dice.window(rank)}


def pool(rank: int, dice: Dice) -> Args:
    kernel = dice.ints(rank, 1, 4 if rank < 3 else 3)
    pad = [dice.rarely(dice.randint(0, k // 2), k) for k in kernel]
    return {INPUT_NAMES[rank]: dice.image(rank), "kernel": kernel if rank > 1 else kernel[0],
            "stride": dice.maybe(dice.per_axis(rank, 1, 3)), "pad": pad if rank > 1 else pad[0],
            "ceil_mode": dice.flag()}


def max_pool(rank: int, dice: Dice) -> Args:
    args = pool(rank, dice)
    x = args[INPUT_NAMES[rank]]
    # Rounding makes ties. A dilated window could miss a tiny image, and PyTorch then writes outside it.
    dilation = dice.per_axis(rank, 1, 2 if min(x.shape[2:]) > 1 else 1)
    return {**args, INPUT_NAMES[rank]: x.round() if dice.flag() else x, "dilation": dilation}


def avg_pool(rank: int, dice: Dice) -> Args:
    return {**pool(rank, dice), "count_include_pad": dice.flag()}


def max_unpool2d(dice: Dice) -> Args:
    img, kernel = dice.normal(*dice.ints(2, 1, 3), *dice.ints(2, 3, 17)), dice.ints(2, 1, 3)
    stride, pad = dice.maybe(dice.ints(2, 1, 3)), [dice.randint(0, k // 2) for k in kernel]
    values, indices = F.max_pool2d(img, kernel, stride, pad, return_indices=True)
    return {"values": values, "indices": indices, "size": list(img.shape[2:]), "kernel": kernel,
            "stride": stride, "pad": pad}


def col2im(dice: Dice) -> Args:
    size, kernel, window = dice.ints(2, 2, 12), dice.ints(2, 1, 3), dice.window()
    count = math.prod(window_counts(size, kernel, window)) + dice.rarely(0, 1)
    cols = dice.normal(dice.randint(1, 3), dice.randint(1, 3) * math.prod(kernel), count)
    return {"cols": cols, "size": size, "kernel": kernel, **window}


def unfold_output(dice: Dice) -> Args:
    size, kernel, window = dice.ints(2, 2, 12), dice.ints(2, 1, 3), dice.window()
    output = dice.normal(*dice.ints(2, 1, 3), *window_counts(size, kernel, window))
    return {"output": output, "size": size, "kernel": kernel, **window}


def scale_sub_region(dice: Dice) -> Args:
    img = dice.image()
    bounds = [[dice.randint(1, size + 1) for size in img.shape[1:] for _ in range(2)] for _ in img]
    return {"img": img, "bounds": torch.tensor(bounds), "scale": 2.5}


def sized(dice: Dice) -> Args:
    return {"img": dice.image(), "size": dice.ints(2, 1, 24)}


def resize(dice: Dice) -> Args:
    return {**sized(dice), "align_corners": dice.flag(), "antialias": dice.flag()}


def grid_sample(dice: Dice) -> Args:
    img = dice.image()
    return {"img": img, "grid": dice.normal(len(img), *dice.ints(2, 1, 9), dice.rarely(2, 3)),
            "interpolation": dice.choice(["Bilinear", "Bilinear", "Nearest"]),
            "border": dice.choice(list(BORDERS)), "align_corners": dice.flag()}


def roi_align(dice: Dice) -> Args:
    img, scale = dice.image(), dice.choice([1.0, 0.5, 0.25])
    boxes = []
    for _ in range(dice.randint(1, 5)):
        x, y = (sorted(dice.uniform(-3, size + 3) / scale for _ in range(2)) for size in img.shape[:1:-1])
        boxes.append([dice.randrange(len(img)), x[0], y[0], x[1], y[1]])
    return {"img": img, "boxes": torch.tensor(boxes, dtype=torch.float64), "size": dice.ints(2, 1, 4),
            "spatial_scale": scale, "sampling_ratio": dice.maybe(dice.randint(1, 3)), "aligned": dice.flag()}


def deform_conv2d(dice: Dice) -> Args:
    groups, moves, kernel, window = dice.randint(1, 2), dice.randint(1, 2), dice.ints(2, 1, 3), dice.window()
    img, filters = dice.image(2, 2 * dice.randint(1, 3)), groups * dice.randint(1, 4)
    taps, windows = moves * math.prod(kernel), window_counts(list(img.shape[2:]), kernel, window)
    # torchvision divides by the stride before it checks it.
    window["stride"] = [max(1, stride) for stride in window["stride"]]
    return {"img": img, "offsets": dice.normal(len(img), 2 * taps, *windows),
            "filters": dice.normal(filters, img.shape[1] // groups, *kernel),
            "bias": dice.maybe(dice.normal(filters)), "mask": dice.maybe(dice.normal(len(img), taps, *windows)),
            "groups": groups, **window}


def pad2d(dice: Dice) -> Args:
    return {"img": dice.image(), "rows": dice.ints(2, -1, 4), "cols": dice.ints(2, -1, 4), "value": 1.5,
            "mode": dice.choice(["Constant", "Reflect", "Replicate", "Circular"])}


def pixel_shuffle(dice: Dice) -> Args:
    r = dice.randint(1, 3)
    return {"img": dice.image(2, dice.randint(1, 3) * r * r + dice.rarely(0, 1)), "r": dice.rarely(r, 0)}


def pixel_unshuffle(dice: Dice) -> Args:
    r = dice.randint(1, 3)
    sizes = [r * size + dice.rarely(0, 1) for size in dice.ints(2, 1, 6)]
    return {"img": dice.normal(*dice.ints(dice.randint(1, 3), 1, 3), *sizes), "r": r}


def channel_shuffle(dice: Dice) -> Args:
    groups = dice.randint(1, 4)
    return {"x": dice.image(dice.randint(1, 2), groups * dice.randint(1, 4) + dice.rarely(0, 1)), "groups": groups}


def embedding(dice: Dice) -> Args:
    rows = dice.randint(1, 20)
    return {"table": dice.normal(rows, dice.randint(1, 40)),
            "ids": dice.indices(rows, *dice.ints(dice.randint(0, 2), 1, 12)),
            "padding_idx": dice.maybe(dice.randint(-rows, rows))}


def embedding_bag(dice: Dice) -> Args:
    rows, count, mode = dice.randint(1, 20), dice.randint(1, 60), dice.choice(["Sum", "Mean", "Max"])
    include_last = dice.flag()
    offsets = [dice.rarely(0, 1), *sorted(dice.ints(dice.randint(0, 7), 1, count)), *[count] * include_last]
    return {"table": dice.normal(rows, dice.randint(1, 40)), "ids": dice.indices(rows, count),
            "offsets": torch.tensor(offsets), "mode": mode, "include_last_offset": include_last,
            "weights": dice.maybe(dice.normal(count)) if mode == "Sum" else None,
            "padding_idx": dice.maybe(dice.randrange(-rows, rows))}


def gather(dice: Dice) -> Args:
    args = dice.along_axis()
    x, axis = args["x"], args["axis"] % args["x"].dim()
    shape = [dice.randint(1, 12) if a == axis else dice.rarely(dice.randint(1, n), n + 1)
             for a, n in enumerate(x.shape)]
    return {**args, "indices": dice.indices(x.shape[axis], *shape)}


def index_select(dice: Dice) -> Args:
    args = dice.along_axis()
    return {**args, "indices": dice.indices(args["x"].shape[args["axis"] % args["x"].dim()], dice.randint(1, 14))}


def index_add(dice: Dice) -> Args:
    args = index_select(dice)
    shape = list(args["x"].shape)
    shape[args["axis"] % len(shape)] = len(args["indices"]) + dice.rarely(0, 1)
    return {"base": args.pop("x"), "source": dice.normal(*shape), **args}


def rows(dice: Dice) -> Tensor:
    return dice.normal(*dice.ints(dice.randint(1, 2), 1, 6), dice.choice([2, 5, 32, 66, 1000]))


def rms_norm(dice: Dice) -> Args:
    x = rows(dice)
    return {"x": x, "weight": dice.maybe(dice.normal(x.shape[-1] + dice.rarely(0, 1))), "eps": 0.01}


def layer_norm(dice: Dice) -> Args:
    args = rms_norm(dice)
    return {**args, "bias": dice.maybe(dice.normal(args["x"].shape[-1]))}


def instance_norm(dice: Dice) -> Args:
    x = dice.normal(dice.randint(2, 4), 6, *dice.ints(dice.randint(1, 3), 2, 9))
    return {"x": x, "weight": dice.maybe(dice.normal(dice.rarely(6, 5))), "bias": dice.maybe(dice.normal(6)), "eps": 1e-2}


def group_norm(dice: Dice) -> Args:
    return {**instance_norm(dice), "groups": dice.rarely(dice.choice([1, 2, 3, 6]), 4)}


def batch_norm(dice: Dice) -> Args:
    mean = dice.maybe(dice.normal(6))
    return {**instance_norm(dice), "mean": mean, "variance": None if mean is None else dice.normal(6).exp()}


def causal_conv1d(dice: Dice) -> Args:
    x = dice.image(1)
    return {"x": x, "filters": dice.normal(x.shape[1], dice.randint(1, 4)),
            "bias": dice.maybe(dice.normal(x.shape[1])), "silu": dice.flag()}


def linear(dice: Dice) -> Args:
    terms, outputs = dice.ints(2, 1, 40)
    return {"x": dice.normal(*dice.ints(dice.randint(0, 3), 1, 6), terms),
            "weight": dice.normal(outputs, terms + dice.rarely(0, 1)), "bias": dice.maybe(dice.normal(outputs))}


def quantized_linear(dice: Dice) -> Args:
    format, outputs, blocks = dice.choice([*BLOCKS, "Grouped4"]), dice.randint(1, 90), dice.randint(1, 4)
    size, terms, floats = BLOCKS.get(format, (half := dice.choice([3, 16, 64]), 2 * half, []))
    weight = dice.bytes(outputs, blocks, size + dice.rarely(0, 1))
    weight[..., floats] &= 0x8F
    is_grouped = format not in BLOCKS
    return {"x": dice.normal(*dice.ints(dice.randint(0, 2), 1, 4), blocks * terms), "weight": weight.flatten(1),
            "format": format, "scales": dice.normal(outputs, blocks) / 8 if is_grouped else None,
            "zeros": dice.maybe(dice.bytes(outputs, blocks) & 15) if is_grouped else None,
            "bias": dice.maybe(dice.normal(outputs))}


def scaled_linear(dice: Dice) -> Args:
    batch, outputs, width = dice.ints(dice.randint(0, 2), 1, 9), dice.randint(1, 150), dice.randint(1, 400)
    rows, terms = dice.choice([1, 128]), dice.choice([None, 32, 128])
    dtype, blocks = dice.choice([torch.int8, torch.float8_e4m3fn]), -(-width // (terms or width))
    return {"x": (9 * dice.normal(*batch, width)).to(dtype), "weight": (9 * dice.normal(outputs, width)).to(dtype),
            "x_scale": dice.normal(*batch, blocks).float() / 9,
            "weight_scale": dice.normal(-(-outputs // rows), blocks).float() / 9,
            "bias": dice.normal(outputs), "rows": rows, "terms": terms}


def expert_linear(dice: Dice) -> Args:
    batch, (experts, outputs, terms) = dice.ints(dice.randint(1, 2), 1, 24), [dice.randint(1, 9), *dice.ints(2, 1, 70)]
    return {"x": dice.normal(*batch, terms), "weight": dice.normal(experts, outputs, terms),
            "chosen": dice.indices(experts, *batch, *dice.ints(dice.randint(0, 1), 1, 3))}


def matmul(dice: Dice) -> Args:
    batch, (height, terms, width) = dice.ints(dice.randint(0, 3), 1, 4), dice.ints(3, 1, 40)
    shared = batch[dice.randint(0, len(batch)) :]
    return {"a": dice.normal(*batch, height, terms), "b": dice.normal(*shared, terms + dice.rarely(0, 1), width)}


def attention_options(dice: Dice) -> Args:
    return {"causal": dice.flag(), "window": dice.maybe(dice.randint(1, 90)), "scale": dice.maybe(dice.uniform(0.05, 0.3)),
            "cap": dice.maybe(dice.uniform(1, 5))}


def attention(dice: Dice) -> Args:
    (batch, groups, shared), (queries, keys) = dice.ints(3, 1, 2), dice.ints(2, 1, dice.choice([9, 300]))
    (width, results), heads = dice.ints(2, 1, 24), groups * shared
    axes = [dice.choice([1, size]) for size in (batch, heads, queries)]
    return {"q": dice.normal(batch, heads, queries, width), "k": dice.normal(batch, groups, keys, width + dice.rarely(0, 1)),
            "v": dice.normal(batch, groups, keys, results), "mask": dice.maybe((dice.normal(*axes, keys) > 0).byte()),
            "bias": dice.maybe(dice.normal(*axes, keys)), **attention_options(dice)}


def paged_attention(dice: Dice) -> Args:
    (batch, groups, shared, queries), (page, pages, width) = dice.ints(4, 1, 3), dice.ints(3, 1, 16)
    lengths = torch.tensor(dice.ints(batch, 0, page * pages))
    return {"q": dice.normal(batch, groups * shared, queries, width), "k": dice.normal(20, page, groups, width),
            "v": dice.normal(20, page, groups, width), "table": torch.tensor(dice.ints(batch * pages, 0, 19)).view(batch, pages),
            "lengths": lengths, **attention_options(dice)}


def labelled(dice: Dice, classes: int, batch: list[int]) -> Args:
    return {"labels": dice.indices(classes, *batch), "ignore_index": dice.choice([-100, 0])}


def cross_entropy(dice: Dice) -> Args:
    batch, classes = dice.ints(dice.randint(0, 2), 1, 6), dice.randint(1, 70)
    return {"logits": dice.normal(*batch, classes), **labelled(dice, classes, batch)}


def linear_cross_entropy(dice: Dice) -> Args:
    batch, classes, width = dice.ints(dice.randint(0, 2), 1, 20), dice.randint(1, 700), dice.randint(1, 24)
    return {"x": dice.normal(*batch, width) / 4, "weight": dice.normal(classes, width), **labelled(dice, classes, batch)}


def long_axis(dice: Dice) -> Args:
    shape = dice.ints(dice.randint(1, 3), 1, 5)
    axis = dice.randrange(-len(shape), len(shape))
    shape[axis] = dice.randint(1, dice.choice([9, 70, 900]))
    return {"x": dice.normal(*shape), "axis": dice.rarely(axis, len(shape))}


def cumprod(dice: Dice) -> Args:
    args = long_axis(dice)
    x = args["x"]
    return {**args, "x": (1 + x / 50) * x.sign() * (x.abs() < 2.8)}


def linear_recurrence(dice: Dice) -> Args:
    args = long_axis(dice)
    x = args["x"]
    first = dice.normal(*x.select(args["axis"] % x.dim(), 0).shape)
    return {**args, "gate": dice.normal(*x.shape).tanh(), "first": dice.maybe(first)}


def selective_scan(dice: Dice) -> Args:
    batch, length, channels, states = dice.randint(1, 2), dice.randint(1, 90), dice.randint(1, 9), dice.randint(1, 17)
    return {"x": dice.normal(batch, length, channels), "step": dice.normal(batch, length, channels).sigmoid(),
            "a": -dice.normal(channels, states).exp(), "b": dice.normal(batch, length, states),
            "c": dice.normal(batch, length, states), "skip": dice.maybe(dice.normal(channels))}


def topk(dice: Dice) -> Args:
    args = long_axis(dice)
    length = args["x"].shape[args["axis"] % args["x"].dim()]
    return {**args, "k": dice.rarely(dice.randint(1, min(length, dice.choice([4, 60]))), length + 1)}


def write_rows(dice: Dice) -> Args:
    (slots, count), row = dice.ints(2, 1, 80), dice.ints(dice.randint(0, 2), 1, 9)
    return {"cache": dice.normal(slots, *row), "rows": dice.normal(count, *row), "slots": dice.indices(slots + 1, count) - 1}


def adamw(dice: Dice) -> Args:
    shape = rows(dice).shape
    return {"weights": dice.normal(*shape), "gradient": dice.normal(*shape), "mean": dice.normal(*shape),
            "square": dice.normal(*shape).exp(), "step": dice.randint(1, 300), "rate": dice.uniform(0, 0.3),
            "betas": [dice.uniform(0.5, 0.95), dice.uniform(0.9, 0.999)], "eps": 1e-3, "weight_decay": dice.uniform(0, 1)}


def rope_at(dice: Dice) -> Args:
    args = GENERATORS["rope"](dice)
    shape = args["x"].shape
    shape = shape[: dice.randint(0, max(len(shape) - 2, 0))] + shape[-2:-1]
    return args | {"positions": torch.tensor([dice.randint(0, 20) for _ in range(shape.numel())], dtype=torch.int64).view(shape)}


GENERATORS: dict[str, Callable[[Dice], Args]] = {
    **{make.__name__: make for make in (
        col2im, unfold_output, scale_sub_region, max_unpool2d, grid_sample, roi_align, deform_conv2d, pad2d,
        pixel_shuffle, pixel_unshuffle, channel_shuffle, embedding, embedding_bag, gather, index_select,
        index_add, layer_norm, rms_norm, causal_conv1d, linear, matmul, attention, paged_attention, cross_entropy,
        linear_cross_entropy, cumprod, linear_recurrence, selective_scan, topk, write_rows, adamw,
        quantized_linear, scaled_linear, expert_linear, instance_norm, group_norm, batch_norm)},
    "cumsum": long_axis,
    "cummax": long_axis,
    "sort": lambda dice: {**long_axis(dice), "descending": dice.flag()},
    "dropout": lambda dice: {"x": rows(dice), "seed": torch.tensor(dice.getrandbits(63) - 2**62),
                             "p": dice.rarely(dice.randint(0, 15), 17) / 16},
    "im2col": lambda dice: {"img": dice.image(), "kernel": dice.ints(2, 1, 4), **dice.window()},
    "transpose_filters": lambda dice: {"filters": dice.image()},
    "sum_transposed_filters": lambda dice: {"filters": dice.image(3)},
    "upsample_nearest": lambda dice: {"img": dice.image(), "factor": dice.randint(1, 4), "scale": 0.75},
    "leaky_relu": lambda dice: {"x": rows(dice), "slope": dice.uniform(-1, 1)},
    "adaptive_avg_pool2d": sized,
    "adaptive_max_pool2d": sized,
    "adaptive_max_pool2d_with_indices": sized,
    "resize_nearest": sized,
    "resize_bilinear": resize,
    "resize_bicubic": resize,
    "affine_grid": lambda dice: {"theta": dice.normal(dice.randint(1, 3), 2, dice.rarely(3, 2)),
                                 "size": dice.ints(2, 1, 24), "align_corners": dice.flag()},
    "roll": lambda dice: {**dice.along_axis(), "shift": dice.randint(-20, 20)},
    "flip": Dice.along_axis,
    "softmax": Dice.along_axis,
    "log_softmax": Dice.along_axis,
    "rope": lambda dice: {"x": rows(dice), "offset": dice.randint(0, 9), "theta": dice.choice([100.0, 1e4]),
                          "interleaved": dice.flag()},
    "rope_at": rope_at,
    "swiglu": lambda dice: {"x": rows(dice)},
}
for rank in INPUT_NAMES:
    GENERATORS[f"conv{rank}d"] = partial(conv, rank)
    GENERATORS[f"max_pool{rank}d"] = GENERATORS[f"max_pool{rank}d_with_indices"] = partial(max_pool, rank)
    GENERATORS[f"avg_pool{rank}d"] = partial(avg_pool, rank)
    if rank < 3:
        GENERATORS[f"conv_transpose{rank}d"] = partial(conv_transpose, rank)
