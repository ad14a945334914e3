//! The CUDA templates, embedded.

/// Each Tera template, with the name by which it is rendered or included.
pub const TEMPLATES: &[(&str, &str)] = &[
    ("prelude.cu", include_str!("prelude.cu.tera")),
    ("kernel.cu", include_str!("kernel.cu.tera")),
];
