//! The Rust types that a tensor can hold.

use std::fmt::Debug;

use half::{bf16, f16};
use opforge_codegen::DType;

pub trait Sealed: bytemuck::Pod {
    const DTYPE: DType;
}

/// A type that a tensor can hold: a [`Float`] or an [`Int`]. This trait is sealed.
pub trait Element: Sealed + Debug + Default + PartialEq + PartialOrd + Send + Sync {}

/// `f16`, `bf16`, `f32` or `f64`. This trait is sealed.
pub trait Float: Element {}

/// `i8`, `u8`, `i32`, `u32` or `i64`. This trait is sealed.
pub trait Int: Element {}

macro_rules! elements {
    ($class:ident: $($type:ty => $dtype:ident),*) => {$(
        impl Sealed for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl Element for $type {}
        impl $class for $type {}
    )*};
}

elements!(Float: f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
elements!(Int: i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64);

/// The run-time name of an element type.
pub const fn dtype_of<T: Element>() -> DType {
    T::DTYPE
}
