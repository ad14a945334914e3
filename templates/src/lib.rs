//! The CUDA templates, embedded. They hold helpers and a kernel's frame, and no algorithm.

/// Each Tera template, with the name by which it is rendered or included.
pub const TEMPLATES: &[(&str, &str)] = &[
    ("prelude.cu", include_str!("prelude.cu.tera")),
    ("instructions.cu", include_str!("instructions.cu.tera")),
    ("bulk.cu", include_str!("bulk.cu.tera")),
    ("kernel.cu", include_str!("kernel.cu.tera")),
];
