//! Resizing. Source positions are exact fractions, so no rounding moves a pixel.

use crate::op;

/// The options of [`resize_bilinear()`], [`resize_bicubic()`] and [`affine_grid()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resize {
    /// The height and width of the result.
    pub size: [usize; 2],
    /// Whether the centres of the corner pixels line up, rather than their outer edges.
    #[default(false)]
    pub align_corners: bool,
    /// Whether the filter widens as the image shrinks, so that every pixel counts. [`affine_grid()`]
    /// has none.
    #[default(false)]
    pub antialias: bool,
}

/// Repeats each pixel of `img: [.., H, W]` `factor` times both ways, and multiplies it by `scale`.
///
/// `out[.., y, x] = scale · img[.., y / factor, x / factor]`. The factor must be positive.
///
/// ```
/// use opforge::ops::upsample_nearest;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 2])?;
/// let out = upsample_nearest(&img, 2, 0.5)?;
/// assert_eq!(out.to_vec()?, [0.5, 0.5, 1.0, 1.0, 0.5, 0.5, 1.0, 1.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn upsample_nearest<T: Float>(
    img: [T; [..B, H, W]],
    factor: usize,
    scale: f64,
) -> [T; [..B, H * factor, W * factor]] {
    assert!(factor > 0, "the factor must be positive");
    |..b, y, x| scale * img[[..b, y / factor, x / factor]]
}

/// Resizes `img: [.., H, W]` to `size`, `[OH, OW]`: `out[.., y, x] = img[.., y·H / OH, x·W / OW]`.
///
/// The divisions are of exact integers. PyTorch multiplies by a rounded ratio, and so at some sizes
/// takes the pixel before. All four sizes must be positive.
///
/// ```
/// use opforge::ops::resize_nearest;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 2])?;
/// let out = resize_nearest(&img, [1, 5])?;
/// assert_eq!(out.to_vec()?, [1.0, 1.0, 1.0, 2.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn resize_nearest<E: Element>(img: [E; [..B, H, W]], size: [usize; 2]) -> [E; [..B, OH, OW]] {
    let [OH, OW] = size;
    assert!(H.min(W).min(OH).min(OW) > 0, "the sizes must be positive");
    |..b, y, x| img[[..b, y * H / OH, x * W / OW]]
}

/// Where pixel `i` of `to` lies on an axis of `from` pixels, in units of `1 / denominator`.
#[op]
fn numerator(i: i64, from: i64, to: i64, align_corners: bool) -> i64 {
    if align_corners {
        i * (from - 1)
    } else {
        (2 * i + 1) * from - to
    }
}

#[op]
fn denominator(to: i64, align_corners: bool) -> i64 {
    if align_corners {
        (to - 1).max(1)
    } else {
        2 * to
    }
}

/// Resizes `img: [.., H, W]` by blending the four nearest pixels, or more with `antialias`.
///
/// Row `y` lies at `(y + ½)·H / OH − ½` of the image, or at `y·(H − 1) / (OH − 1)` with
/// `align_corners`, and columns likewise. The edge repeats. All four sizes must be positive.
///
/// ```
/// use opforge::ops::{Resize, resize_bilinear};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[0.0, 4.0], &[1, 2])?;
/// let out = resize_bilinear(&img, Resize::new([1, 4]))?;
/// assert_eq!(out.to_vec()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn resize_bilinear<T: Float>(
    img: [T; [..B, H, W]],
    #[options] options: Resize,
) -> [T; [..B, OH, OW]] {
    let Resize {
        size: [OH, OW],
        align_corners,
        antialias,
    } = options;
    assert!(H.min(W).min(OH).min(OW) > 0, "the sizes must be positive");
    let tap = |i, tap, from, to| {
        let (at, unit) = (
            numerator(i, from, to, align_corners),
            denominator(to, align_corners),
        );
        let past = (at % unit) as real / unit as real;
        let weight = if tap == 0 { 1.0 - past } else { past };
        ((at / unit + tap).clamp(0, from - 1), weight)
    };
    if antialias {
        antialiased(img, OH, OW, 1, align_corners)
    } else {
        |..b, y, x| {
            sum(0..2, 0..2, |i, j| {
                let ((row, down), (col, across)) = (tap(y, i, H, OH), tap(x, j, W, OW));
                down * across * img[[..b, row, col]]
            })
        }
    }
}

/// Keys' cubic weight, with a = −0.75, of `tap` in `0..4` for a point `past` beyond tap 1.
#[op]
fn cubic_weight(tap: i64, past: real) -> real {
    let t = (past - (tap - 1) as real).abs();
    if tap == 1 || tap == 2 {
        (1.25 * t - 2.25) * t * t + 1.0
    } else {
        ((-0.75 * t + 3.75) * t - 6.0) * t + 3.0
    }
}

/// Resizes `img: [.., H, W]` by blending the sixteen nearest pixels, or more with `antialias`.
///
/// The weights are Keys' cubic with a = −0.75, or −0.5 with `antialias`, so results may overshoot
/// the inputs. Positions and edges are those of [`resize_bilinear()`].
///
/// ```
/// use opforge::ops::{Resize, resize_bicubic};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[0.0, 4.0], &[1, 2])?;
/// let out = resize_bicubic(&img, Resize::new([1, 3]).align_corners(true))?;
/// assert_eq!(out.to_vec()?, [0.0, 2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn resize_bicubic<T: Float>(
    img: [T; [..B, H, W]],
    #[options] options: Resize,
) -> [T; [..B, OH, OW]] {
    let Resize {
        size: [OH, OW],
        align_corners,
        antialias,
    } = options;
    assert!(H.min(W).min(OH).min(OW) > 0, "the sizes must be positive");
    let tap = |i, tap, from, to| {
        let (at, unit) = (
            numerator(i, from, to, align_corners),
            denominator(to, align_corners),
        );
        let weight = cubic_weight(tap, (at % unit) as real / unit as real);
        ((at / unit + tap - 1).clamp(0, from - 1), weight)
    };
    if antialias {
        antialiased(img, OH, OW, 2, align_corners)
    } else {
        |..b, y, x| {
            sum(0..4, 0..4, |i, j| {
                let ((row, down), (col, across)) = (tap(y, i, H, OH), tap(x, j, W, OW));
                down * across * img[[..b, row, col]]
            })
        }
    }
}

/// Resizes one axis after the other, by a filter of `radius` pixels of the smaller image: a triangle
/// for 1, and Keys' cubic for 2. Taps outside the image are left out, and the others add up to 1.
#[op]
fn antialiased<T: Float>(
    img: [T; [..B, H, W]],
    OH: usize,
    OW: usize,
    radius: usize,
    align_corners: bool,
) -> [T; [..B, OH, OW]] {
    // The ratio of the sizes is `p / q`, and the filter is stretched by `widest / q`.
    let ratio = |from, to| {
        let (p, q) = if !align_corners {
            (from, to)
        } else if to > 1 {
            (from - 1, to - 1)
        } else {
            (0, 1)
        };
        (p, q, p.max(q))
    };
    let taps = |from, to| {
        let (_, q, widest) = ratio(from, to);
        (2 * radius * widest).div_ceil(q) + 1
    };
    let first = |i, from, to| {
        let (p, q, widest) = ratio(from, to);
        (p * (2 * i + 1) - 2 * radius * widest + q) / (2 * q)
    };
    let weight = |i, tap, from, to| {
        let ((p, q, widest), at) = (ratio(from, to), first(i, from, to) + tap);
        let t = (q * (2 * at + 1) - p * (2 * i + 1)).abs() as real / (2 * widest) as real;
        if at < 0 || at >= from || t >= radius as real {
            0.0
        } else if radius == 1 {
            1.0 - t
        } else if t < 1.0 {
            (1.5 * t - 2.5) * t * t + 1.0
        } else {
            ((-0.5 * t + 2.5) * t - 4.0) * t + 2.0
        }
    };
    let share = |i, tap, from, to| {
        let total = sum(0..taps(from, to), |other| weight(i, other, from, to));
        if total == 0.0 {
            0.0
        } else {
            weight(i, tap, from, to) / total
        }
    };
    let (I, J) = (taps(H, OH), taps(W, OW));
    let down: [real; [OH, I]] = |y, i| share(y, i, H, OH);
    let across: [real; [J, OW]] = |j, x| share(x, j, W, OW);
    let rows: [real; [..B, OH, W]] = |..b, y, x| {
        sum(0..I, |i| {
            down[[y, i]] * img.get([..b, first(y, H, OH) + i, x]).unwrap_or(0.0)
        })
    };
    |..b, y, x| {
        sum(0..J, |j| {
            across[[j, x]] * rows.get([..b, y, first(x, W, OW) + j]).unwrap_or(0.0)
        })
    }
}

/// The grid `[N, H, W, 2]` with which [`grid_sample()`](super::grid_sample()) applies the affine
/// maps `theta: [N, 2, 3]`.
///
/// `out[n, y, x, k] = theta[n, k, 0]·u + theta[n, k, 1]·v + theta[n, k, 2]`, where `u` and `v` are
/// the centre of the pixel on a scale from −1 to 1, and 0 on an axis of one pixel. The size must be
/// positive. There is no three-dimensional form.
///
/// ```
/// use opforge::ops::{Resize, affine_grid};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let identity = Tensor::<f32>::from_slice(&cpu, &[1.0, 0.0, 0.0, 0.0, 1.0, 0.0], &[1, 2, 3])?;
/// let out = affine_grid(&identity, Resize::new([1, 2]))?;
/// assert_eq!(out.to_vec()?, [-0.5, 0.0, 0.5, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn affine_grid<T: Float>(
    theta: [T; [N, 2, 3]],
    #[options] options: Resize,
) -> [T; [N, H, W, 2]] {
    let Resize {
        size: [H, W],
        align_corners,
        antialias,
    } = options;
    assert!(!antialias, "a grid has no antialiasing");
    assert!(H > 0 && W > 0, "the size must be positive");
    let centre = |i, len| {
        let extent = if align_corners { (len - 1).max(1) } else { len };
        (2 * i + 1 - len) as real / extent as real
    };
    |n, y, x, k| {
        theta[[n, k, 0]] * centre(x, W) + theta[[n, k, 1]] * centre(y, H) + theta[[n, k, 2]]
    }
}
