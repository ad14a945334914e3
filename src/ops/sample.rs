//! Ops that read an image between its pixels, at positions that come from data.

use super::Conv2d;
use super::windows::{filters_per_group, group_size, window_count};
use crate::op;

/// How [`grid_sample()`] reads between pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// Blends the four nearest pixels.
    Bilinear,
    /// Takes the nearest pixel; of two, the even one.
    Nearest,
}

/// What [`grid_sample()`] finds outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Border {
    /// Zeros.
    Zeros,
    /// The nearest pixel of the edge; PyTorch calls this `border`.
    Replicate,
    /// The image mirrored again and again; PyTorch calls this `reflection`.
    Reflect,
}

/// The options of [`grid_sample()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GridSample {
    /// How to read between pixels.
    #[default(Interpolation::Bilinear)]
    pub interpolation: Interpolation,
    /// What lies outside the image.
    #[default(Border::Zeros)]
    pub border: Border,
    /// Whether −1 and 1 are the centres of the corner pixels, rather than their outer edges.
    #[default(false)]
    pub align_corners: bool,
}

/// The options of [`roi_align()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlign {
    /// How many bins a box has, down and across.
    pub size: [usize; 2],
    /// What turns the boxes' coordinates into pixels.
    #[default(1.0)]
    pub spatial_scale: f64,
    /// Samples per bin, each way. Unless it is set, a bin has about one per pixel, which is slower.
    pub sampling_ratio: Option<usize>,
    /// Whether to shift the boxes by half a pixel, which lines them up with the pixels' centres.
    #[default(false)]
    pub aligned: bool,
}

/// The pixel at or before `position` (`tap` 0), or the one after it (`tap` 1). However far out the
/// position is, the result stays just outside `0..len`, as it does for NaN.
#[op]
fn neighbour(position: real, tap: i64, len: i64) -> i64 {
    let whole = if position.is_nan() {
        -2.0
    } else {
        position.floor()
    };
    (whole as i64).clamp(-2, len) + tap
}

#[op]
fn linear_weight(position: real, tap: i64) -> real {
    let past = position - position.floor();
    if tap == 0 { 1.0 - past } else { past }
}

/// A blend is NaN at a position that is, though it reads no pixel.
#[op]
fn unless_nan(down: real, across: real, blend: real) -> real {
    blend
        + if down.is_nan() || across.is_nan() {
            NAN
        } else {
            0.0
        }
}

/// As `clamp`, but with no gradient at the ends, and NaN gives 0.
#[op]
fn clip(position: real, len: i64) -> real {
    let last = (len - 1) as real;
    if position >= last {
        last
    } else if position > 0.0 {
        position
    } else {
        0.0
    }
}

/// Folds `position` into `low..=low + span`.
#[op]
fn mirror(position: real, low: real, span: real) -> real {
    let distance = (position - low).abs();
    let turns = (distance / span).floor();
    let rest = distance - turns * span;
    if (turns * 0.5).floor() * 2.0 == turns {
        low + rest
    } else {
        low + span - rest
    }
}

/// The position in pixels of a `coordinate` on the scale from −1 to 1.
#[op]
fn grid_position(coordinate: real, len: i64, border: Border, align_corners: bool) -> real {
    let (low, span) = if align_corners {
        (0.0, len - 1)
    } else {
        (-0.5, len)
    };
    let position = (coordinate + 1.0) * (span as real * 0.5) + low;
    match border {
        Border::Zeros => position,
        Border::Replicate => clip(position, len),
        Border::Reflect => {
            if span == 0 {
                0.0
            } else {
                clip(mirror(position, low, span as real), len)
            }
        }
    }
}

/// Reads `img: [N, C, H, W]` at each point `(x, y)` of `grid: [N, OH, OW, 2]`, giving
/// `[N, C, OH, OW]`.
///
/// The image spans −1 to 1 both ways, and must not be empty. The grid has a gradient too, which is
/// zero for [`Interpolation::Nearest`] and where the border clips a point. There is no bicubic or
/// three-dimensional form.
///
/// With [`Border::Zeros`], a NaN coordinate gives 0 if nearest and NaN if bilinear, and an infinite
/// one gives 0. The other borders take NaN for the first pixel.
///
/// ```
/// use opforge::ops::{GridSample, grid_sample};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[2.0, 4.0], &[1, 1, 1, 2])?;
/// let grid = Tensor::<f32>::from_slice(&cpu, &[-1.0, 0.0, 0.0, 0.0, 9.0, 0.0], &[1, 1, 3, 2])?;
/// let out = grid_sample(&img, &grid, GridSample::new().align_corners(true))?;
/// assert_eq!(out.to_vec()?, [2.0, 3.0, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn grid_sample<T: Float>(
    img: [T; [N, C, H, W]],
    grid: [T; [N, OH, OW, 2]],
    #[options] options: GridSample,
) -> [T; [N, C, OH, OW]] {
    let GridSample {
        interpolation,
        border,
        align_corners,
    } = options;
    assert!(H > 0 && W > 0, "the image must not be empty");
    |n, c, y, x| {
        let across = grid_position(grid[[n, y, x, 0]], W, border, align_corners);
        let down = grid_position(grid[[n, y, x, 1]], H, border, align_corners);
        match interpolation {
            Interpolation::Nearest => {
                let row = neighbour(down.round_ties_even(), 0, H);
                let col = neighbour(across.round_ties_even(), 0, W);
                img.get([n, c, row, col]).unwrap_or(0.0)
            }
            Interpolation::Bilinear => {
                let blend = sum(0..2, 0..2, |i, j| {
                    let (row, col) = (neighbour(down, i, H), neighbour(across, j, W));
                    // An infinite position has no weights, but reads nothing either.
                    if 0 <= row && row < H && 0 <= col && col < W {
                        linear_weight(down, i) * linear_weight(across, j) * img[[n, c, row, col]]
                    } else {
                        0.0
                    }
                });
                unless_nan(down, across, blend)
            }
        }
    }
}

/// Pools each of `boxes: [K, 5]` from `img: [N, C, H, W]` into bins, giving `[K, C, PH, PW]`.
///
/// A box is its image's place in the batch, then `x₁, y₁, x₂, y₂`. Each bin is the mean of a regular
/// grid of bilinear samples. A sample more than one pixel outside the image is 0, and a nearer one
/// takes the edge. Unless `aligned`, a box is at least one pixel each way. As in torchvision, the
/// boxes' gradient is zero. A place outside the batch is a fault.
///
/// ```
/// use opforge::ops::{RoiAlign, roi_align};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[1, 1, 2, 2])?;
/// let boxes = Tensor::<f32>::from_slice(&cpu, &[0.0, 0.0, 0.0, 1.0, 1.0], &[1, 5])?;
/// let out = roi_align(&img, &boxes, RoiAlign::new([1, 1]).sampling_ratio(2))?;
/// assert_eq!(out.to_vec()?, [2.5]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn roi_align<T: Float>(
    img: [T; [N, C, H, W]],
    boxes: [T; [K, 5]],
    #[options] options: RoiAlign,
) -> [T; [K, C, PH, PW]] {
    let RoiAlign {
        size: [PH, PW],
        spatial_scale,
        sampling_ratio,
        aligned,
    } = options;
    assert!(H.min(W).min(PH).min(PW) > 0, "the sizes must be positive");
    assert!(
        sampling_ratio.unwrap_or(1) > 0,
        "the sampling ratio must be positive"
    );
    let (lens, bins) = ([H, W], [PH, PW]);
    let image = |k| {
        let place = boxes[[k, 0]] as i64;
        assert!(
            0 <= place && place < N && !boxes[[k, 0]].is_nan(),
            "a box must name an image of the batch"
        );
        place.clamp(0, N - 1)
    };
    // Where a box starts along an axis, and the size of its bins.
    let extent = |k, axis| {
        let shift = if aligned { 0.5 } else { 0.0 };
        let edge = |column| detach(boxes[[k, column]]) * spatial_scale - shift;
        let (start, len) = (edge(2 - axis), edge(4 - axis) - edge(2 - axis));
        (
            start,
            if aligned { len } else { len.max(1.0) } / bins[axis] as real,
        )
    };
    // One of the two pixels of a sample, and its share in the bin.
    let tap = |k, axis, bin, sample, samples, tap| {
        let ((start, step), len) = (extent(k, axis), lens[axis]);
        let at = start + bin as real * step + (sample as real + 0.5) * step / samples as real;
        let (near, inside) = (-1.0 <= at && at <= len as real, clip(at, len));
        let weight = linear_weight(inside, tap) / samples as real;
        (
            neighbour(inside, tap, len).clamp(0, len - 1),
            if near { weight } else { 0.0 },
        )
    };
    if let Some(S) = sampling_ratio {
        |k, c, y, x| {
            sum(0..S, 0..2, 0..S, 0..2, |u, i, v, j| {
                let ((row, down), (col, across)) = (tap(k, 0, y, u, S, i), tap(k, 1, x, v, S, j));
                down * across * img[[image(k), c, row, col]]
            })
        }
    } else {
        // The data decides the number of samples, so sum over pixels: the image bounds their number.
        let share = |k, axis, bin, pixel| {
            let (_, step) = extent(k, axis);
            let samples = step.ceil() as i64;
            sum(0..samples, 0..2, |sample, i| {
                let (at, weight) = tap(k, axis, bin, sample, samples, i);
                if at == pixel { weight } else { 0.0 }
            })
        };
        let down: [real; [K, PH, H]] = |k, y, row| share(k, 0, y, row);
        let across: [real; [K, PW, W]] = |k, x, col| share(k, 1, x, col);
        let pixel = |k, axis, edge, offset| {
            let ((start, step), len) = (extent(k, axis), lens[axis]);
            (neighbour(clip(start + edge as real * step, len), 0, len) + offset).clamp(0, len)
        };
        let corners: [i64; [K, 2, 2]] = |k, axis, end| {
            if axis == 0 {
                pixel(k, 0, end * PH, 2 * end)
            } else {
                pixel(k, 1, end * PW, 2 * end)
            }
        };
        |k, c, y, x| {
            let (top, bottom) = (pixel(k, 0, y, 0), pixel(k, 0, y + 1, 2));
            let (left, right) = (pixel(k, 1, x, 0), pixel(k, 1, x + 1, 2));
            // True of every bin's pixels. The gradient tests it once, and skips the bins of most boxes.
            let in_box = |axis, at| corners[[k, axis, 0]] <= at && at < corners[[k, axis, 1]];
            sum(top..bottom, left..right, |row, col| {
                if in_box(0, row) && in_box(1, col) {
                    down[[k, y, row]] * across[[k, x, col]] * img[[image(k), c, row, col]]
                } else {
                    0.0
                }
            })
        }
    }
}

/// [`conv2d()`](super::conv2d()) whose taps are moved by `offsets` and scaled by `mask`.
///
/// `offsets: [N, G·KH·KW·2, OH, OW]` holds a move down and a move across, in pixels, for each tap of
/// each of `G` groups of channels; `mask` is `[N, G·KH·KW, OH, OW]`. Taps are read bilinearly, with
/// zeros outside the image. `G` must divide `C`. The layouts are torchvision's.
///
/// ```
/// use opforge::ops::{Conv2d, deform_conv2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[2.0, 4.0], &[1, 1, 1, 2])?;
/// let offsets = Tensor::<f32>::from_slice(&cpu, &[0.0, 0.0, 0.5, 0.5], &[1, 2, 1, 2])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0], &[1, 1, 1, 1])?;
/// let out = deform_conv2d(&img, &offsets, &filters, None, None, Conv2d::new())?;
/// assert_eq!(out.to_vec()?, [3.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn deform_conv2d<T: Float>(
    img: [T; [N, C, H, W]],
    offsets: [T; [N, (G, KH, KW, 2), OH, OW]],
    filters: [T; [O, CG, KH, KW]],
    bias: Option<[T; [O]]>,
    mask: Option<[T; [N, (G, KH, KW), OH, OW]]>,
    #[options] options: Conv2d,
) -> [T; [N, O, OH, OW]] {
    let Conv2d {
        stride,
        pad,
        pad_end,
        dilation,
        groups,
    } = options;
    let (OG, moved_together) = (filters_per_group(C, O, CG, groups), group_size(C, G));
    let end = pad_end.unwrap_or(pad);
    let rows = window_count(pad[0] + H + end[0], KH, stride[0], dilation[0]);
    let cols = window_count(pad[1] + W + end[1], KW, stride[1], dilation[1]);
    assert!(
        OH == rows && OW == cols,
        "the offsets must have one element per window"
    );
    let taps: [T; [N, C, KH, KW, OH, OW]] = |n, (g, c): (G, moved_together), i, j, y, x| {
        let moved = |axis, window, tap| {
            let regular = window * stride[axis] + tap * dilation[axis] - pad[axis];
            regular as real + offsets[[n, (g, i, j, axis), y, x]]
        };
        let (down, across) = (moved(0, y, i), moved(1, x, j));
        let value = sum(0..2, 0..2, |u, v| {
            let (row, col) = (neighbour(down, u, H), neighbour(across, v, W));
            if 0 <= row && row < H && 0 <= col && col < W {
                let pixel = img[[n, g * moved_together + c, row, col]];
                linear_weight(down, u) * linear_weight(across, v) * pixel
            } else {
                0.0
            }
        });
        let value = unless_nan(down, across, value);
        if let Some(mask) = mask {
            mask[[n, (g, i, j), y, x]] * value
        } else {
            value
        }
    };
    |n, (g, o): (groups, OG), y, x| {
        let total = sum(0..CG, 0..KH, 0..KW, |c, i, j| {
            filters[[g * OG + o, c, i, j]] * taps[[n, g * CG + c, i, j, y, x]]
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}
