# Written by write_stubs.py.
from typing import Literal

import torch
from torch import Tensor

from opforge._op import Op

class _adamw(Op):
    def __call__(self, weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, *, rate: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float = 0.01, allow_tf32: bool = False) -> None: ...

adamw: _adamw

class _adaptive_avg_pool2d(Op):
    def __call__(self, img: Tensor, size: tuple[int, int], *, allow_tf32: bool = False) -> Tensor: ...

adaptive_avg_pool2d: _adaptive_avg_pool2d

class _adaptive_max_pool2d(Op):
    def __call__(self, img: Tensor, size: tuple[int, int], *, allow_tf32: bool = False) -> Tensor: ...

adaptive_max_pool2d: _adaptive_max_pool2d

class _adaptive_max_pool2d_with_indices(Op):
    def __call__(self, img: Tensor, size: tuple[int, int], *, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

adaptive_max_pool2d_with_indices: _adaptive_max_pool2d_with_indices

class _affine_grid(Op):
    def __call__(self, theta: Tensor, *, size: tuple[int, int], align_corners: bool = False, antialias: bool = False, allow_tf32: bool = False) -> Tensor: ...

affine_grid: _affine_grid

class _attention(Op):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, bias: Tensor | None = None, *, causal: bool = False, window: int | None = None, scale: float | None = None, cap: float | None = None, allow_tf32: bool = False) -> Tensor: ...

attention: _attention

class _avg_pool1d(Op):
    def __call__(self, signal: Tensor, *, kernel: int, stride: int | None = None, pad: int = 0, ceil_mode: bool = False, count_include_pad: bool = True, allow_tf32: bool = False) -> Tensor: ...

avg_pool1d: _avg_pool1d

class _avg_pool2d(Op):
    def __call__(self, img: Tensor, *, kernel: tuple[int, int], stride: tuple[int, int] | None = None, pad: tuple[int, int] = (0, 0), ceil_mode: bool = False, count_include_pad: bool = True, allow_tf32: bool = False) -> Tensor: ...

avg_pool2d: _avg_pool2d

class _avg_pool3d(Op):
    def __call__(self, volume: Tensor, *, kernel: tuple[int, int, int], stride: tuple[int, int, int] | None = None, pad: tuple[int, int, int] = (0, 0, 0), ceil_mode: bool = False, count_include_pad: bool = True, allow_tf32: bool = False) -> Tensor: ...

avg_pool3d: _avg_pool3d

class _batch_norm(Op):
    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, eps: float, *, allow_tf32: bool = False) -> tuple[Tensor, Tensor, Tensor]: ...

batch_norm: _batch_norm

class _causal_conv1d(Op):
    def __call__(self, x: Tensor, filters: Tensor, bias: Tensor | None = None, *, silu: bool = False, allow_tf32: bool = False) -> Tensor: ...

causal_conv1d: _causal_conv1d

class _channel_shuffle(Op):
    def __call__(self, x: Tensor, groups: int, *, allow_tf32: bool = False) -> Tensor: ...

channel_shuffle: _channel_shuffle

class _col2im(Op):
    def __call__(self, cols: Tensor, size: tuple[int, int], *, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), allow_tf32: bool = False) -> Tensor: ...

col2im: _col2im

class _conv1d(Op):
    def __call__(self, signal: Tensor, filters: Tensor, bias: Tensor | None = None, *, stride: int = 1, pad: int = 0, pad_end: int | None = None, dilation: int = 1, groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

conv1d: _conv1d

class _conv2d(Op):
    def __call__(self, img: Tensor, filters: Tensor, bias: Tensor | None = None, *, stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), pad_end: tuple[int, int] | None = None, dilation: tuple[int, int] = (1, 1), groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

conv2d: _conv2d

class _conv3d(Op):
    def __call__(self, volume: Tensor, filters: Tensor, bias: Tensor | None = None, *, stride: tuple[int, int, int] = (1, 1, 1), pad: tuple[int, int, int] = (0, 0, 0), pad_end: tuple[int, int, int] | None = None, dilation: tuple[int, int, int] = (1, 1, 1), groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

conv3d: _conv3d

class _conv_transpose1d(Op):
    def __call__(self, signal: Tensor, filters: Tensor, bias: Tensor | None = None, *, stride: int = 1, pad: int = 0, pad_end: int | None = None, output_padding: int = 0, dilation: int = 1, groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

conv_transpose1d: _conv_transpose1d

class _conv_transpose2d(Op):
    def __call__(self, img: Tensor, filters: Tensor, bias: Tensor | None = None, *, stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), pad_end: tuple[int, int] | None = None, output_padding: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

conv_transpose2d: _conv_transpose2d

class _cross_entropy(Op):
    def __call__(self, logits: Tensor, labels: Tensor, *, ignore_index: int = -100, allow_tf32: bool = False) -> Tensor: ...

cross_entropy: _cross_entropy

class _cummax(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

cummax: _cummax

class _cumprod(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

cumprod: _cumprod

class _cumsum(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

cumsum: _cumsum

class _deform_conv2d(Op):
    def __call__(self, img: Tensor, offsets: Tensor, filters: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, *, stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), pad_end: tuple[int, int] | None = None, dilation: tuple[int, int] = (1, 1), groups: int = 1, allow_tf32: bool = False) -> Tensor: ...

deform_conv2d: _deform_conv2d

class _dropout(Op):
    def __call__(self, x: Tensor, seed: Tensor, p: float, *, allow_tf32: bool = False) -> Tensor: ...

dropout: _dropout

class _embedding(Op):
    def __call__(self, table: Tensor, ids: Tensor, padding_idx: int | None = None, *, allow_tf32: bool = False) -> Tensor: ...

embedding: _embedding

class _embedding_bag(Op):
    def __call__(self, table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None = None, *, mode: Literal["Sum", "Mean", "Max"] = "Mean", include_last_offset: bool = False, padding_idx: int | None = None, allow_tf32: bool = False) -> Tensor: ...

embedding_bag: _embedding_bag

class _expert_linear(Op):
    def __call__(self, x: Tensor, weight: Tensor, chosen: Tensor, *, allow_tf32: bool = False) -> Tensor: ...

expert_linear: _expert_linear

class _flip(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

flip: _flip

class _gather(Op):
    def __call__(self, x: Tensor, indices: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

gather: _gather

class _grid_sample(Op):
    def __call__(self, img: Tensor, grid: Tensor, *, interpolation: Literal["Bilinear", "Nearest"] = "Bilinear", border: Literal["Zeros", "Replicate", "Reflect"] = "Zeros", align_corners: bool = False, allow_tf32: bool = False) -> Tensor: ...

grid_sample: _grid_sample

class _group_norm(Op):
    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, *, allow_tf32: bool = False) -> Tensor: ...

group_norm: _group_norm

class _im2col(Op):
    def __call__(self, img: Tensor, *, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), allow_tf32: bool = False) -> Tensor: ...

im2col: _im2col

class _index_add(Op):
    def __call__(self, base: Tensor, indices: Tensor, source: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

index_add: _index_add

class _index_select(Op):
    def __call__(self, x: Tensor, indices: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

index_select: _index_select

class _instance_norm(Op):
    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, allow_tf32: bool = False) -> Tensor: ...

instance_norm: _instance_norm

class _layer_norm(Op):
    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, allow_tf32: bool = False) -> Tensor: ...

layer_norm: _layer_norm

class _leaky_relu(Op):
    def __call__(self, x: Tensor, slope: float, *, allow_tf32: bool = False) -> Tensor: ...

leaky_relu: _leaky_relu

class _linear(Op):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, allow_tf32: bool = False) -> Tensor: ...

linear: _linear

class _linear_cross_entropy(Op):
    def __call__(self, x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, allow_tf32: bool = False) -> Tensor: ...

linear_cross_entropy: _linear_cross_entropy

class _linear_recurrence(Op):
    def __call__(self, x: Tensor, gate: Tensor, first: Tensor | None, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

linear_recurrence: _linear_recurrence

class _log_softmax(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

log_softmax: _log_softmax

class _matmul(Op):
    def __call__(self, a: Tensor, b: Tensor, *, allow_tf32: bool = False) -> Tensor: ...

matmul: _matmul

class _max_pool1d(Op):
    def __call__(self, signal: Tensor, *, kernel: int, stride: int | None = None, pad: int = 0, dilation: int = 1, ceil_mode: bool = False, allow_tf32: bool = False) -> Tensor: ...

max_pool1d: _max_pool1d

class _max_pool1d_with_indices(Op):
    def __call__(self, signal: Tensor, *, kernel: int, stride: int | None = None, pad: int = 0, dilation: int = 1, ceil_mode: bool = False, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

max_pool1d_with_indices: _max_pool1d_with_indices

class _max_pool2d(Op):
    def __call__(self, img: Tensor, *, kernel: tuple[int, int], stride: tuple[int, int] | None = None, pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), ceil_mode: bool = False, allow_tf32: bool = False) -> Tensor: ...

max_pool2d: _max_pool2d

class _max_pool2d_with_indices(Op):
    def __call__(self, img: Tensor, *, kernel: tuple[int, int], stride: tuple[int, int] | None = None, pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), ceil_mode: bool = False, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

max_pool2d_with_indices: _max_pool2d_with_indices

class _max_pool3d(Op):
    def __call__(self, volume: Tensor, *, kernel: tuple[int, int, int], stride: tuple[int, int, int] | None = None, pad: tuple[int, int, int] = (0, 0, 0), dilation: tuple[int, int, int] = (1, 1, 1), ceil_mode: bool = False, allow_tf32: bool = False) -> Tensor: ...

max_pool3d: _max_pool3d

class _max_pool3d_with_indices(Op):
    def __call__(self, volume: Tensor, *, kernel: tuple[int, int, int], stride: tuple[int, int, int] | None = None, pad: tuple[int, int, int] = (0, 0, 0), dilation: tuple[int, int, int] = (1, 1, 1), ceil_mode: bool = False, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

max_pool3d_with_indices: _max_pool3d_with_indices

class _max_unpool2d(Op):
    def __call__(self, values: Tensor, indices: Tensor, size: tuple[int, int], *, kernel: tuple[int, int], stride: tuple[int, int] | None = None, pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), ceil_mode: bool = False, allow_tf32: bool = False) -> Tensor: ...

max_unpool2d: _max_unpool2d

class _pad2d(Op):
    def __call__(self, img: Tensor, *, rows: tuple[int, int] = (0, 0), cols: tuple[int, int] = (0, 0), mode: Literal["Constant", "Reflect", "Replicate", "Circular"] = "Constant", value: float = 0.0, allow_tf32: bool = False) -> Tensor: ...

pad2d: _pad2d

class _paged_attention(Op):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, *, causal: bool = False, window: int | None = None, scale: float | None = None, cap: float | None = None, allow_tf32: bool = False) -> Tensor: ...

paged_attention: _paged_attention

class _pixel_shuffle(Op):
    def __call__(self, img: Tensor, r: int, *, allow_tf32: bool = False) -> Tensor: ...

pixel_shuffle: _pixel_shuffle

class _pixel_unshuffle(Op):
    def __call__(self, img: Tensor, r: int, *, allow_tf32: bool = False) -> Tensor: ...

pixel_unshuffle: _pixel_unshuffle

class _quantized_linear(Op):
    def __call__(self, x: Tensor, weight: Tensor, format: Literal["Q4_0", "Q8_0", "Q4K", "Q6K", "Grouped4"], scales: Tensor | None = None, zeros: Tensor | None = None, bias: Tensor | None = None, *, allow_tf32: bool = False) -> Tensor: ...

quantized_linear: _quantized_linear

class _resize_bicubic(Op):
    def __call__(self, img: Tensor, *, size: tuple[int, int], align_corners: bool = False, antialias: bool = False, allow_tf32: bool = False) -> Tensor: ...

resize_bicubic: _resize_bicubic

class _resize_bilinear(Op):
    def __call__(self, img: Tensor, *, size: tuple[int, int], align_corners: bool = False, antialias: bool = False, allow_tf32: bool = False) -> Tensor: ...

resize_bilinear: _resize_bilinear

class _resize_nearest(Op):
    def __call__(self, img: Tensor, size: tuple[int, int], *, allow_tf32: bool = False) -> Tensor: ...

resize_nearest: _resize_nearest

class _rms_norm(Op):
    def __call__(self, x: Tensor, weight: Tensor | None, eps: float, *, allow_tf32: bool = False) -> Tensor: ...

rms_norm: _rms_norm

class _roi_align(Op):
    def __call__(self, img: Tensor, boxes: Tensor, *, size: tuple[int, int], spatial_scale: float = 1.0, sampling_ratio: int | None = None, aligned: bool = False, allow_tf32: bool = False) -> Tensor: ...

roi_align: _roi_align

class _roll(Op):
    def __call__(self, x: Tensor, *, shift: int, axis: int = -1, allow_tf32: bool = False) -> Tensor: ...

roll: _roll

class _rope(Op):
    def __call__(self, x: Tensor, *, offset: int = 0, theta: float = 10000.0, interleaved: bool = False, allow_tf32: bool = False) -> Tensor: ...

rope: _rope

class _rope_at(Op):
    def __call__(self, x: Tensor, positions: Tensor, *, offset: int = 0, theta: float = 10000.0, interleaved: bool = False, allow_tf32: bool = False) -> Tensor: ...

rope_at: _rope_at

class _scale_sub_region(Op):
    def __call__(self, img: Tensor, bounds: Tensor, scale: float, *, allow_tf32: bool = False) -> Tensor: ...

scale_sub_region: _scale_sub_region

class _scaled_linear(Op):
    def __call__(self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor | None = None, *, rows: int = 1, terms: int | None = None, T: torch.dtype | None = None, allow_tf32: bool = False) -> Tensor: ...

scaled_linear: _scaled_linear

class _selective_scan(Op):
    def __call__(self, x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None = None, *, allow_tf32: bool = False) -> Tensor: ...

selective_scan: _selective_scan

class _softmax(Op):
    def __call__(self, x: Tensor, axis: int, *, allow_tf32: bool = False) -> Tensor: ...

softmax: _softmax

class _sort(Op):
    def __call__(self, x: Tensor, axis: int, descending: bool, *, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

sort: _sort

class _sum_transposed_filters(Op):
    def __call__(self, filters: Tensor, *, allow_tf32: bool = False) -> Tensor: ...

sum_transposed_filters: _sum_transposed_filters

class _swiglu(Op):
    def __call__(self, x: Tensor, *, allow_tf32: bool = False) -> Tensor: ...

swiglu: _swiglu

class _topk(Op):
    def __call__(self, x: Tensor, k: int, axis: int, *, allow_tf32: bool = False) -> tuple[Tensor, Tensor]: ...

topk: _topk

class _transpose_filters(Op):
    def __call__(self, filters: Tensor, *, allow_tf32: bool = False) -> Tensor: ...

transpose_filters: _transpose_filters

class _unfold_output(Op):
    def __call__(self, output: Tensor, size: tuple[int, int], *, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1), pad: tuple[int, int] = (0, 0), dilation: tuple[int, int] = (1, 1), allow_tf32: bool = False) -> Tensor: ...

unfold_output: _unfold_output

class _upsample_nearest(Op):
    def __call__(self, img: Tensor, factor: int, scale: float, *, allow_tf32: bool = False) -> Tensor: ...

upsample_nearest: _upsample_nearest

class _write_rows(Op):
    def __call__(self, cache: Tensor, rows: Tensor, slots: Tensor, *, allow_tf32: bool = False) -> None: ...

write_rows: _write_rows
