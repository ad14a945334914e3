//! GGUF products beside candle's `QMatMul`, on the same bytes.
//!
//! `cargo bench -p opforge-candle --bench quantized --features cuda`. Without the feature it times
//! the CPU, where candle has its vector code only under `RUSTFLAGS="-C target-cpu=native"`.

mod timing;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use opforge::ops::{Quantization, quantized_linear};
use opforge_candle::apply;

const WEIGHTS: (usize, usize) = (14336, 4096);

fn main() -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    // Tensor cores take 16-bit rows. candle rounds its rows to 8 bits.
    let dtype = if device.is_cpu() {
        DType::F32
    } else {
        DType::F16
    };
    let weights = Tensor::randn(0.0_f32, 0.02, WEIGHTS, device)?;
    println!("{:?}, weights {WEIGHTS:?}", device.location());
    println!("| | candle, ms | opforge, ms | speed-up |\n|---|---|---|---|");
    for (theirs, format) in [
        (GgmlDType::Q4_0, Quantization::Q4_0),
        (GgmlDType::Q8_0, Quantization::Q8_0),
        (GgmlDType::Q4K, Quantization::Q4K),
        (GgmlDType::Q6K, Quantization::Q6K),
    ] {
        let quantized = QTensor::quantize(&weights, theirs)?;
        let bytes = Tensor::from_slice(&quantized.data()?, (WEIGHTS.0, ()), device)?;
        let layer = QMatMul::from_qtensor(quantized)?;
        for rows in [1, 8, 512] {
            let x = Tensor::randn(0.0_f32, 1.0, (rows, WEIGHTS.1), device)?;
            let own = x.to_dtype(dtype)?;
            let ours = || apply::<quantized_linear>((&own, &bytes, format, None, None, None));
            timing::row(
                &format!("{format:?}, {rows} rows"),
                device,
                2e-2,
                &|| layer.forward(&x),
                &ours,
            )?;
        }
    }
    Ok(())
}
