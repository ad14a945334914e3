//! The arithmetic of sliding windows along one axis, which convolutions and pools share.

use crate::op;

/// The extent of a kernel whose taps are `dilation` apart.
#[op]
pub(super) fn kernel_span(kernel: i64, stride: i64, dilation: i64) -> i64 {
    assert!(kernel > 0, "the kernel must not be empty");
    assert!(stride > 0, "the stride must be positive");
    assert!(dilation > 0, "the dilation must be positive");
    dilation * (kernel - 1) + 1
}

/// How many windows fit in an axis whose length with its padding is `padded`.
#[op]
pub(super) fn window_count(padded: i64, kernel: i64, stride: i64, dilation: i64) -> i64 {
    let span = kernel_span(kernel, stride, dilation);
    assert!(span <= padded, "the kernel must fit in the padded image");
    (padded - span) / stride + 1
}

/// How many windows a pool has. In ceil mode the last may overhang, if it starts before the
/// padding at the end.
#[op]
pub(super) fn pool_count(
    len: i64,
    kernel: i64,
    stride: i64,
    pad: i64,
    dilation: i64,
    ceil_mode: bool,
) -> i64 {
    assert!(len > 0, "a pooled axis must not be empty");
    assert!(
        pad <= kernel / 2,
        "the padding must be at most half of the kernel"
    );
    let overhang = if ceil_mode { stride - 1 } else { 0 };
    let count = window_count(len + 2 * pad + overhang, kernel, stride, dilation);
    if ceil_mode && (count - 1) * stride >= len + pad {
        count - 1
    } else {
        count
    }
}

/// How many channels each group has.
#[op]
pub(super) fn group_size(channels: i64, groups: i64) -> i64 {
    assert!(groups > 0, "there must be at least one group");
    assert!(channels % groups == 0, "groups must divide the channels");
    channels / groups
}

/// How many of a convolution's filters each group has.
#[op]
pub(super) fn filters_per_group(
    channels: i64,
    filters: i64,
    filter_channels: i64,
    groups: i64,
) -> i64 {
    assert!(
        filter_channels == group_size(channels, groups),
        "the filters must have the channels of one group"
    );
    assert!(filters > 0, "there must be at least one filter");
    group_size(filters, groups)
}
