//! Attention. These are plain formulas: a variant of your own is compiled in the same way.

use crate::op;

/// The options of [`attention()`] and [`paged_attention()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Whether a query sees no key after its own position.
    #[default(false)]
    pub causal: bool,
    /// A query sees only keys that are less than this far from its own position.
    pub window: Option<usize>,
    /// What multiplies each product of a query and a key, in place of `1 / √D`.
    pub scale: Option<f64>,
    /// Bounds each scaled product `s` softly, as `cap · tanh(s / cap)`.
    pub cap: Option<f64>,
}

#[op]
fn attention_score(product: real, width: i64, #[options] options: Attention) -> real {
    let scaled = if let Some(scale) = options.scale {
        product * scale
    } else {
        product / (width as real).sqrt()
    };
    if let Some(cap) = options.cap {
        cap * (scaled / cap).tanh()
    } else {
        scaled
    }
}

/// The first key that a query at `position` sees.
#[op]
fn first_key(position: i64, #[options] options: Attention) -> i64 {
    if let Some(window) = options.window {
        (position - window + 1).max(0)
    } else {
        0
    }
}

/// The first key beyond those that it sees.
#[op]
fn end_of_keys(position: i64, keys: i64, #[options] options: Attention) -> i64 {
    if options.causal {
        position + 1
    } else if let Some(window) = options.window {
        (position + window).min(keys)
    } else {
        keys
    }
}

/// For each query in `q: [B, H, L, D]`, the mean of the values `v: [B, G, S, E]`, weighted by the
/// softmax of its scores against the keys `k: [B, G, S, D]`.
///
/// Each `H / G` consecutive heads share their keys and values. The queries are the last of the
/// positions: query `i` is at `i + S − L`. A score is the scaled and capped product, plus `bias`. A
/// query sees a key where the options allow it and `mask` is not 0, and gives zeros if it sees none.
/// `mask` and `bias` are `[B, H, L, S]`, in which any of the first three sizes may be 1.
///
/// ```
/// use opforge::ops::{Attention, attention};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let q = Tensor::<f32>::zeros(&cpu, &[1, 1, 2, 4])?;
/// let v = Tensor::<f32>::from_slice(&cpu, &[10.0, 20.0], &[1, 1, 2, 1])?;
/// let out = attention(&q, &q, &v, None, None, Attention::new().causal(true))?;
/// assert_eq!(out.to_vec()?, [10.0, 15.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn attention<T: Float>(
    q: [T; [B, H, L, D]],
    k: [T; [B, G, S, D]],
    v: [T; [B, G, S, E]],
    mask: Option<[u8; [MB, MH, ML, S]]>,
    bias: Option<[T; [BB, BH, BL, S]]>,
    #[options] options: Attention,
) -> [T; [B, H, L, E]] {
    assert!(
        G > 0 && H % G == 0,
        "the heads of the keys must divide those of the queries"
    );
    let scores: [real; [B, H, L, S]] = |b, h, i, j| {
        let product = sum(0..D, |d| q[[b, h, i, d]] * k[[b, h / (H / G), j, d]]);
        let shift = if let Some(bias) = bias {
            bias[[shared(b, B, BB), shared(h, H, BH), shared(i, L, BL), j]]
        } else {
            -0.0
        };
        let is_allowed = if let Some(mask) = mask {
            mask[[shared(b, B, MB), shared(h, H, MH), shared(i, L, ML), j]] != 0
        } else {
            true
        };
        let position = i + S - L;
        if is_allowed && first_key(position, options) <= j && j < end_of_keys(position, S, options)
        {
            attention_score(product, D, options) + shift
        } else {
            NEG_INFINITY
        }
    };
    let weights: [real; [B, H, L, S]] = |b, h, i, j| {
        let peak = detach(max(0..S, |t| scores[[b, h, i, t]]));
        let weight =
            |t| (scores[[b, h, i, t]] - if peak == NEG_INFINITY { 0.0 } else { peak }).exp();
        let total = sum(0..S, |t| weight(t));
        weight(j) / if total == 0.0 { 1.0 } else { total }
    };
    |b, h, i, e| sum(0..S, |j| weights[[b, h, i, j]] * v[[b, h / (H / G), j, e]])
}

/// An index into an axis that has the full size, or is shared.
#[op]
fn shared(index: i64, full: i64, size: i64) -> i64 {
    assert!(
        size == 1 || size == full,
        "each axis of a mask or a bias must have the size of the queries' or 1"
    );
    if size == 1 { 0 } else { index }
}

/// As [`attention()`], for keys `k: [pages, P, G, D]` and values `v: [pages, P, G, E]` in a paged cache.
///
/// Sequence `b` has `lengths[b]` positions, of which its queries are the last. Position `j` is in
/// page `table[b, j / P]`, at `j % P`. What the table and the cache hold beyond a sequence's length
/// is never used. A page number out of range, or a length beyond the table's, is a fault.
///
/// ```
/// use opforge::ops::{Attention, paged_attention};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let q = Tensor::<f32>::zeros(&cpu, &[1, 1, 1, 4])?;
/// let k = Tensor::<f32>::zeros(&cpu, &[2, 2, 1, 4])?;
/// let v = Tensor::<f32>::from_slice(&cpu, &[6.0, f32::NAN, 1.0, 2.0], &[2, 2, 1, 1])?;
/// let table = Tensor::<i32>::from_slice(&cpu, &[1, 0], &[1, 2])?;
/// let lengths = Tensor::<i32>::from_slice(&cpu, &[3], &[1])?;
/// let out = paged_attention(&q, &k, &v, &table, &lengths, Attention::new())?;
/// assert_eq!(out.to_vec()?, [3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn paged_attention<T: Float, I: Int>(
    q: [T; [B, H, L, D]],
    k: [T; [PAGES, P, G, D]],
    v: [T; [PAGES, P, G, E]],
    table: [I; [B, M]],
    lengths: [I; [B]],
    #[options] options: Attention,
) -> [T; [B, H, L, E]] {
    assert!(
        G > 0 && H % G == 0,
        "the heads of the keys must divide those of the queries"
    );
    assert!(P > 0, "a page must have room for a position");
    |b, h, i, e| {
        let (g, len) = (h / (H / G), lengths[[b]].clamp(0, M * P));
        assert!(len == lengths[[b]], "a length must be within the table's");
        let first = first_key(i + len - L, options);
        let end = end_of_keys(i + len - L, len, options);
        let score = |j| {
            let product = sum(0..D, |d| {
                q[[b, h, i, d]] * k[[table[[b, j / P]], j % P, g, d]]
            });
            attention_score(product, D, options)
        };
        let peak = detach(max(first..end, |j| score(j)));
        let weight = |j| (score(j) - peak).exp();
        let total = sum(first..end, |j| weight(j));
        let weighted = sum(first..end, |j| {
            weight(j) * v[[table[[b, j / P]], j % P, g, e]]
        });
        weighted / if total == 0.0 { 1.0 } else { total }
    }
}
