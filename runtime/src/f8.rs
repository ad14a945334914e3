//! The 8-bit floats, as elements to store. Arithmetic on them belongs in an op.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use opforge_codegen::DType;

macro_rules! f8 {
    ($(#[$doc:meta])* $name:ident: $dtype:ident) => {
        $(#[$doc])*
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The nearest value, ties to even. What lies beyond the greatest finite one gives that.
            pub fn from_f32(value: f32) -> Self {
                Self(DType::$dtype.encode_f8(value.into()))
            }

            /// The same value.
            pub fn to_f32(self) -> f32 {
                DType::$dtype.decode_f8(self.0)
            }

            /// The value with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The encoding.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

f8! {
    /// Four bits of exponent and three of fraction: up to 448, with NaN and no infinity.
    f8e4m3: F8E4M3
}

f8! {
    /// Five bits of exponent and two of fraction: up to 57,344, with NaN and infinities.
    f8e5m2: F8E5M2
}
