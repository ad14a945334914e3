//! The Rust types that a tensor can hold.

use std::fmt::Debug;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use half::{bf16, f16};
use opforge_codegen::DType;

use crate::f8::{f8e4m3, f8e5m2};

pub trait Sealed: NoUninit + CheckedBitPattern + Zeroable {
    const DTYPE: DType;
    /// A type of the same size, for which any bytes are a value.
    type Plain: Pod;

    fn from_plain(values: Vec<Self::Plain>) -> Vec<Self>;

    /// `None` if some bytes are no value.
    fn bytes_mut(values: &mut [Self]) -> Option<&mut [u8]>;
}

/// A type that a tensor can hold: a [`Float`], an [`Int`], an 8-bit float or `bool`. This trait is sealed.
pub trait Element: Sealed + Debug + Default + PartialEq + PartialOrd + Send + Sync {}

/// `f16`, `bf16`, `f32` or `f64`. This trait is sealed.
pub trait Float: Element + Pod {}

/// `i8`, `u8`, `i16`, `u16`, `i32`, `u32` or `i64`. This trait is sealed.
pub trait Int: Element + Pod {}

macro_rules! elements {
    ($class:ident: $($type:ty => $dtype:ident),*) => {
        elements!($($type => $dtype),*);
        $(impl $class for $type {})*
    };
    ($($type:ty => $dtype:ident),*) => {$(
        impl Sealed for $type {
            const DTYPE: DType = DType::$dtype;
            type Plain = Self;

            fn from_plain(values: Vec<Self>) -> Vec<Self> {
                values
            }

            fn bytes_mut(values: &mut [Self]) -> Option<&mut [u8]> {
                Some(bytemuck::cast_slice_mut(values))
            }
        }
        impl Element for $type {}
    )*};
}

elements!(Float: f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
elements!(Int: i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64);
elements!(f8e4m3 => F8E4M3, f8e5m2 => F8E5M2);

impl Sealed for bool {
    const DTYPE: DType = DType::Bool;
    type Plain = u8;

    fn from_plain(values: Vec<u8>) -> Vec<bool> {
        values.into_iter().map(|byte| byte != 0).collect()
    }

    fn bytes_mut(_: &mut [bool]) -> Option<&mut [u8]> {
        None
    }
}

impl Element for bool {}

/// The run-time name of an element type.
pub const fn dtype_of<T: Element>() -> DType {
    T::DTYPE
}
