//! Ops whose indices come from a tensor. An index out of range, a negative one too, is a fault.

use crate::op;

/// How [`embedding_bag()`] combines the rows of a bag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// The largest of each column.
    Max,
}

/// The options of [`embedding_bag()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EmbeddingBag {
    /// How the rows of a bag combine.
    #[default(BagMode::Mean)]
    pub mode: BagMode,
    /// Whether the offsets have one more entry, the end of the last bag.
    #[default(false)]
    pub include_last_offset: bool,
    /// An id that is left out of every bag; below zero, it counts from the end of the table.
    pub padding_idx: Option<i64>,
}

/// Whether `id` is the `padding_idx` of a table of `rows` rows.
#[op]
fn is_padding(id: i64, padding_idx: Option<i64>, rows: i64) -> bool {
    if let Some(padding_idx) = padding_idx {
        assert!(
            -rows <= padding_idx && padding_idx < rows,
            "padding_idx must be a row of the table"
        );
        id == padding_idx % rows
    } else {
        false
    }
}

/// Looks up a row of `table: [V, D]` for each of `ids`, of any shape: `out[.., d] = table[ids[..], d]`.
///
/// The row `padding_idx` is read as any other, but gets no gradient; below zero, it counts from the
/// end. An id outside the table is a fault.
///
/// ```
/// use opforge::ops::embedding;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let table = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2])?;
/// let ids = Tensor::<i64>::from_slice(&cpu, &[2, 0], &[2])?;
/// let out = embedding(&table, &ids, None)?;
/// assert_eq!(out.to_vec()?, [5.0, 6.0, 1.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn embedding<T: Float, I: Int>(
    table: [T; [V, D]],
    ids: [I; [..B]],
    padding_idx: Option<i64>,
) -> [T; [..B, D]] {
    |..b, d| {
        let id = ids[[..b]];
        let value = table[[id, d]];
        if is_padding(id, padding_idx, V) {
            detach(value)
        } else {
            value
        }
    }
}

/// Combines the rows of `table: [V, D]` that each bag lists, giving `[bags, D]`.
///
/// Bag `b` is `ids[offsets[b]..offsets[b + 1]]`, and the last runs to the end of `ids`. An empty bag
/// gives zeros. `weights` scales each id's row, and goes only with [`BagMode::Sum`]. The offsets
/// must start at 0 and rise within `ids`; that they do not, or an id outside the table, is a fault.
///
/// ```
/// use opforge::ops::{EmbeddingBag, embedding_bag};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let table = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 4.0], &[3, 1])?;
/// let ids = Tensor::<i64>::from_slice(&cpu, &[0, 2, 1], &[3])?;
/// let offsets = Tensor::<i64>::from_slice(&cpu, &[0, 2], &[2])?;
/// let out = embedding_bag(&table, &ids, &offsets, None, EmbeddingBag::new())?;
/// assert_eq!(out.to_vec()?, [2.5, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn embedding_bag<T: Float, I: Int>(
    table: [T; [V, D]],
    ids: [I; [L]],
    offsets: [I; [M]],
    weights: Option<[T; [L]]>,
    #[options] options: EmbeddingBag,
) -> [T; [bags, D]] {
    let EmbeddingBag {
        mode,
        include_last_offset,
        padding_idx,
    } = options;
    assert!(
        weights.is_none() || mode == BagMode::Sum,
        "weights go only with the mode `Sum`"
    );
    let bags = M - include_last_offset as i64;
    let counts = |k| !is_padding(ids[[k]], padding_idx, V);
    let row = |k, d| {
        let value = table[[ids[[k]], d]];
        if let Some(weights) = weights {
            weights[[k]] * value
        } else {
            value
        }
    };
    |b, d| {
        let (start, end) = (offsets[[b]], offsets.get([b + 1]).unwrap_or(L));
        assert!(
            (b > 0 || start == 0) && start <= end && end <= L,
            "the offsets must start at 0 and rise within the ids"
        );
        let (start, end) = (start.clamp(0, L), end.clamp(0, L));
        let size = if padding_idx.is_some() {
            sum(start..end, |k| counts(k) as i64)
        } else {
            end - start
        };
        let total = sum(start..end, |k| if counts(k) { row(k, d) } else { 0.0 });
        match mode {
            BagMode::Sum => total,
            BagMode::Mean => total / size.max(1) as real,
            BagMode::Max => {
                let largest = max(
                    start..end,
                    |k| if counts(k) { row(k, d) } else { NEG_INFINITY },
                );
                if size > 0 { largest } else { 0.0 }
            }
        }
    }
}

/// Picks elements of `x` along `axis`: `out[.., k, ..] = x[.., indices[.., k, ..], ..]`.
///
/// The result has the shape of `indices`, which has the rank of `x` and is no larger on any other
/// axis. An index outside `x`, a negative one too, is a fault.
///
/// ```
/// use opforge::ops::gather;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let indices = Tensor::<i64>::from_slice(&cpu, &[1, 0], &[2, 1])?;
/// let out = gather(&x, &indices, 1)?;
/// assert_eq!(out.to_vec()?, [2.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn gather<E: Element, I: Int>(
    x: [E; [..A[axis], L, ..B]],
    indices: [I; [..P[axis], K, ..Q]],
    axis: i64,
) -> [E; [..P, K, ..Q]] {
    |..p, k, ..q| x[[..p, indices[[..p, k, ..q]], ..q]]
}

/// Picks slices of `x` along `axis`: `out[.., k, ..] = x[.., indices[k], ..]`.
///
/// An index outside `x`, a negative one too, is a fault.
///
/// ```
/// use opforge::ops::index_select;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let indices = Tensor::<i64>::from_slice(&cpu, &[1, 1, 0], &[3])?;
/// let out = index_select(&x, &indices, 0)?;
/// assert_eq!(out.to_vec()?, [3.0, 4.0, 3.0, 4.0, 1.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn index_select<E: Element, I: Int>(
    x: [E; [..A[axis], L, ..B]],
    indices: [I; [K]],
    axis: i64,
) -> [E; [..A, K, ..B]] {
    |..a, k, ..b| x[[..a, indices[[k]], ..b]]
}

/// `base`, with each slice `source[.., k, ..]` along `axis` added at `[.., indices[k], ..]`.
///
/// Slices with one index add up in a fixed order, at full precision. An index outside `base`, a
/// negative one too, is a fault.
///
/// ```
/// use opforge::ops::index_add;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let base = Tensor::<f32>::from_slice(&cpu, &[1.0; 3], &[3])?;
/// let indices = Tensor::<i64>::from_slice(&cpu, &[2, 2], &[2])?;
/// let source = Tensor::<f32>::from_slice(&cpu, &[10.0, 20.0], &[2])?;
/// let out = index_add(&base, &indices, &source, 0)?;
/// assert_eq!(out.to_vec()?, [1.0, 1.0, 31.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn index_add<T: Float, I: Int>(
    base: [T; [..A[axis], L, ..B]],
    indices: [I; [K]],
    source: [T; [..A, K, ..B]],
    axis: i64,
) -> [T; [..A, L, ..B]] {
    let added: [real; [..A, L, ..B]] = scatter_sum(..A, 0..K, ..B, |..a, k, ..b| {
        ([..a, indices[[k]], ..b], source[[..a, k, ..b]])
    });
    |..a, i, ..b| base[[..a, i, ..b]] + added[[..a, i, ..b]]
}
