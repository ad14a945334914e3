//! The CUDA templates, embedded.

/// Each Tera template, with the name by which it is rendered or included.
pub const TEMPLATES: &[(&str, &str)] = &[
    ("prelude.cu", include_str!("prelude.cu.tera")),
    ("kernel.cu", include_str!("kernel.cu.tera")),
    (
        "contraction/kernel.cu",
        include_str!("contraction/kernel.cu.tera"),
    ),
    (
        "contraction/tiles.cu",
        include_str!("contraction/tiles.cu.tera"),
    ),
    (
        "contraction/scalar.cu",
        include_str!("contraction/scalar.cu.tera"),
    ),
    (
        "contraction/matrix.cu",
        include_str!("contraction/matrix.cu.tera"),
    ),
    ("sort/common.cu", include_str!("sort/common.cu.tera")),
    ("sort/one_tile.cu", include_str!("sort/one_tile.cu.tera")),
    ("sort/count.cu", include_str!("sort/count.cu.tera")),
    ("sort/scan.cu", include_str!("sort/scan.cu.tera")),
    (
        "sort/distribute.cu",
        include_str!("sort/distribute.cu.tera"),
    ),
];
