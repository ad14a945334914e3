//! Devices, tensors, NVRTC, caches, launch and CPU execution.

pub mod cpu;
