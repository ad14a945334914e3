//! Products with weights of 8 bits or fewer.

use crate::op;

/// How the bytes of a row of weights are to be read, by [`quantized_linear()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// GGUF's `Q4_0`: 32 weights in 18 bytes.
    Q4_0,
    /// GGUF's `Q8_0`: 32 weights in 34 bytes.
    Q8_0,
    /// GGUF's `Q4_K`: 256 weights in 144 bytes.
    Q4K,
    /// GGUF's `Q6_K`: 256 weights in 210 bytes.
    Q6K,
    /// Two codes to a byte, the low half first. A weight is `(code − zero) · scale`, by its group.
    Grouped4,
}

/// [`linear()`](super::linear()) with `weight: [N, R]` as the bytes of `N` quantized rows.
///
/// The GGUF formats take a tensor's bytes as they lie in the file. `Grouped4` also takes
/// `scales: [N, G]` for `G` equal groups in each row, and `zeros` of the same shape, which are 8 if
/// they are left out. `x`, `scales` and `bias` have gradients.
///
/// ```
/// use opforge::ops::{Quantization, quantized_linear};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 10.0, 100.0, 1000.0], &[4])?;
/// let weight = Tensor::<u8>::from_slice(&cpu, &[0xa9, 0xcb], &[1, 2])?;
/// let scales = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 2])?;
/// let y = quantized_linear(&x, &weight, Quantization::Grouped4, Some(&scales), None, None)?;
/// assert_eq!(y.to_vec()?, [8621.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn quantized_linear<T: Float>(
    x: [T; [..B, K]],
    weight: [u8; [N, R]],
    format: Quantization,
    scales: Option<[T; [N, G]]>,
    zeros: Option<[u8; [N, G]]>,
    bias: Option<[T; [N]]>,
) -> [T; [..B, N]] {
    let is_grouped = match format {
        Quantization::Grouped4 => true,
        _ => false,
    };
    assert!(
        scales.is_some() == is_grouped,
        "`Grouped4` needs `scales`, and no other format takes them"
    );
    assert!(
        zeros.is_none() || is_grouped,
        "only `Grouped4` takes `zeros`"
    );
    let weights: [real; [N, K]] = if let Some(scales) = scales {
        let steps: [i16; [N, K]] = grouped4(scales, weight, zeros);
        |n, k| steps[[n, k]] as real * scales[[n, k / (K / G)]]
    } else {
        let blocks: [f32; [N, K]] = match format {
            Quantization::Q4_0 => q4_0(weight),
            Quantization::Q8_0 => q8_0(weight),
            Quantization::Q4K => q4_k(weight),
            _ => q6_k(weight),
        };
        |n, k| blocks[[n, k]]
    };
    |..b, n| {
        let total = sum(0..K, |k| x[[..b, k]] * weights[[n, k]]);
        if let Some(bias) = bias {
            total + bias[[n]]
        } else {
            total
        }
    }
}

/// Each code less its zero. `scales` gives the number of groups.
#[op]
fn grouped4<T: Float>(
    scales: [T; [N, G]],
    weight: [u8; [N, (G, H)]],
    zeros: Option<[u8; [N, G]]>,
) -> [i16; [N, G * H * 2]] {
    |n, k| {
        let zero = if let Some(zeros) = zeros {
            zeros[[n, k / (2 * H)]]
        } else {
            8
        };
        ((weight[[n, k / 2]] >> (k % 2 * 4)) & 15) - zero
    }
}

#[op]
fn little_endian_f16(low: i64, high: i64) -> real {
    f16::from_bits(low | high << 8)
}

/// A scale, then 16 bytes whose low halves come before their high ones.
#[op]
fn q4_0(weight: [u8; [N, (B, 18)]]) -> [f32; [N, B * 32]] {
    |n, k| {
        let byte = |at| weight[[n, (k / 32, at)]];
        let code = (byte(2 + k % 16) >> (k / 16 % 2 * 4)) & 15;
        (code - 8) as real * little_endian_f16(byte(0), byte(1))
    }
}

/// A scale, then 32 signed bytes.
#[op]
fn q8_0(weight: [u8; [N, (B, 34)]]) -> [f32; [N, B * 32]] {
    |n, k| {
        let byte = |at| weight[[n, (k / 32, at)]];
        byte(2 + k % 32) as i8 as real * little_endian_f16(byte(0), byte(1))
    }
}

/// The units of the scales and of the offsets, 6 bits of each for eight runs of 32, and the codes.
/// Two runs share 32 bytes.
#[op]
fn q4_k(weight: [u8; [N, (B, 144)]]) -> [f32; [N, B * 256]] {
    |n, k| {
        let byte = |at| weight[[n, (k / 256, at)]];
        let run = k / 32 % 8;
        // The first four are whole in a byte. The others have their high bits above those.
        let six_bits = |which| {
            let early = byte(4 + 4 * which + run % 4);
            let late = (byte(12 + run % 4) >> (4 * which)) & 15 | (early >> 6) << 4;
            (if run < 4 { early & 63 } else { late }) as real
        };
        let code = (byte(16 + run / 2 * 32 + k % 32) >> (run % 2 * 4)) & 15;
        let scale = little_endian_f16(byte(0), byte(1)) * six_bits(0);
        scale * code as real - little_endian_f16(byte(2), byte(3)) * six_bits(1)
    }
}

/// The low four bits of each code, the high two, a signed scale for each 16, and the scales' unit.
#[op]
fn q6_k(weight: [u8; [N, (B, 210)]]) -> [f32; [N, B * 256]] {
    |n, k| {
        let byte = |at| weight[[n, (k / 256, at)]];
        let half = k / 128 % 2;
        let low = (byte(64 * half + k % 64) >> (k / 64 % 2 * 4)) & 15;
        let high = (byte(128 + 32 * half + k % 32) >> (k / 32 % 4 * 2)) & 3;
        let scale = little_endian_f16(byte(208), byte(209)) * byte(192 + k / 16 % 16) as i8 as real;
        scale * ((low | high << 4) - 32) as real
    }
}

/// The blocks of weights that share a scale, in [`scaled_linear()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScaleBlocks {
    /// The rows of `weight` in a block.
    #[default(1)]
    pub rows: usize,
    /// The elements of a row in a block. With none, the whole row.
    pub terms: Option<usize>,
}

/// [`linear()`](super::linear()) of 8-bit numbers, `i8`, `u8`, `f8e4m3` or `f8e5m2`, each times a scale.
///
/// `x_scale: [.., G]` has one for each of the `G` blocks of a row, and `weight_scale: [R, G]` one
/// for each block of weights. By default a block is a row, so `G` is 1 and `R` is `N`. A last block
/// may be short. Blocks of a multiple of 128 terms keep the speed of 8-bit instructions.
///
/// ```
/// use opforge::ops::{ScaleBlocks, scaled_linear};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<i8>::from_slice(&cpu, &[100, -50], &[1, 2])?;
/// let weight = Tensor::<i8>::from_slice(&cpu, &[3, 2], &[1, 2])?;
/// let half = Tensor::<f32>::from_slice(&cpu, &[0.5], &[1, 1])?;
/// let y = scaled_linear::<i8, f32>(&x, &weight, &half, &half, None, ScaleBlocks::new())?;
/// assert_eq!(y.to_vec()?, [50.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn scaled_linear<E: Element, T: Float>(
    x: [E; [..B, K]],
    weight: [E; [N, K]],
    x_scale: [f32; [..B, K.div_ceil(blocks.terms.unwrap_or(K.max(1)))]],
    weight_scale: [f32; [
        N.div_ceil(blocks.rows),
        K.div_ceil(blocks.terms.unwrap_or(K.max(1))),
    ]],
    bias: Option<[T; [N]]>,
    #[options] blocks: ScaleBlocks,
) -> [T; [..B, N]] {
    let terms = blocks.terms.unwrap_or(K.max(1));
    |..b, n| {
        let total = sum(0..K, |k| {
            let left = x[[..b, k]] as real * x_scale[[..b, k / terms]];
            left * (weight[[n, k]] as real * weight_scale[[n / blocks.rows, k / terms]])
        });
        if let Some(bias) = bias {
            total + bias[[n]]
        } else {
            total
        }
    }
}
