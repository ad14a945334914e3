//! Element types, and what storing a value in one does to it.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    U8,
    I32,
    U32,
    I64,
    I16,
    U16,
    F8E4M3,
    F8E5M2,
    /// In the IR a `u8`, to which the front end stores only 0 and 1.
    Bool,
}

impl DType {
    pub const ALL: [DType; 14] = [
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::I16,
        Self::U16,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::Bool,
    ];

    /// The type's name in Rust.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::I16 => "i16",
            Self::U16 => "u16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::Bool => "bool",
        }
    }

    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 | Self::Bool => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub const fn is_float(self) -> bool {
        matches!(
            self,
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2
        )
    }

    /// The real that reading gives after `value` is stored in this float type.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f32(rounded_to_odd(value)).to_f64(),
            Self::BF16 => bf16::from_f32(rounded_to_odd(value)).to_f64(),
            Self::F32 => f64::from(value as f32),
            Self::F8E4M3 | Self::F8E5M2 => self.decode_f8(self.encode_f8(value)).into(),
            _ => value,
        }
    }

    /// The nearest value of this 8-bit float type, ties to even. Beyond the greatest, that one.
    #[inline]
    pub fn encode_f8(self, value: f64) -> u8 {
        let (digits, least_normal, greatest) = match self {
            Self::F8E4M3 => (3, 0.015625_f64, 448.0),
            _ => (2, 0.00006103515625, 57344.0),
        };
        let size = value.abs().min(greatest);
        let [exponent, least] = [size.max(least_normal), least_normal].map(|x| x.to_bits() >> 52);
        // Next to this number an `f64` has the steps of the result, so adding it rounds.
        let coarse = f64::from_bits((exponent + 52 - digits) << 52);
        let code = (size + coarse).to_bits() - coarse.to_bits() + ((exponent - least) << digits);
        let sign = u8::from(value.is_sign_negative()) << 7;
        sign | if value.is_nan() { 0x7f } else { code as u8 }
    }

    /// Both types are the high bits of an `f16`, but for the bias and the NaN of `f8e4m3`.
    #[inline]
    pub fn decode_f8(self, bits: u8) -> f32 {
        let (sign, rest) = (u16::from(bits & 0x80) << 8, u16::from(bits & 0x7f));
        match self {
            Self::F8E4M3 if rest == 0x7f => f16::from_bits(sign | 0x7e00).to_f32(),
            Self::F8E4M3 => f16::from_bits(sign | rest << 7).to_f32() * 256.0,
            _ => f16::from_bits(sign | rest << 8).to_f32(),
        }
    }

    /// The integer that reading gives after `value` is stored in this integer type.
    pub fn wrap(self, value: i64) -> i64 {
        match self {
            Self::I8 => i64::from(value as i8),
            Self::U8 | Self::Bool => i64::from(value as u8),
            Self::I16 => i64::from(value as i16),
            Self::U16 => i64::from(value as u16),
            Self::I32 => i64::from(value as i32),
            Self::U32 => i64::from(value as u32),
            _ => value,
        }
    }
}

/// The neighbour with an odd last bit, unless `f32` holds the value. That bit stands for all that
/// were dropped, so rounding to a much shorter type afterwards is as good as rounding once.
fn rounded_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if f64::from(near) == value || value.is_nan() {
        return near;
    }
    let toward_zero = near.to_bits() - u32::from(f64::from(near).abs() > value.abs());
    f32::from_bits(toward_zero | 1)
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
