//! The CUDA templates, embedded.
