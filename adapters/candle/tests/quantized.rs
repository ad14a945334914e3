//! `quantized_linear` reads the bytes that candle writes, as candle does.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Device, Module, Result, Tensor};
use opforge::ops::{Quantization, quantized_linear};
use opforge_candle::apply;

fn waves(shape: (usize, usize), pace: f64) -> Result<Tensor> {
    let places = Tensor::arange(0.0, (shape.0 * shape.1) as f32, &Device::Cpu)?;
    ((&places * pace)?.sin()? * (places / 97.0)?.cos()?)?.reshape(shape)
}

fn error(found: &Tensor, expected: &Tensor) -> Result<f32> {
    let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
    Ok(largest(&(found - expected)?)? / largest(expected)?)
}

#[test]
fn each_gguf_format_agrees_with_candle() -> Result<()> {
    for (theirs, format) in [
        (GgmlDType::Q4_0, Quantization::Q4_0),
        (GgmlDType::Q8_0, Quantization::Q8_0),
        (GgmlDType::Q4K, Quantization::Q4K),
        (GgmlDType::Q6K, Quantization::Q6K),
    ] {
        let quantized = QTensor::quantize(&waves((40, 512), 1.7)?, theirs)?;
        let bytes = Tensor::from_slice(&quantized.data()?, (40, ()), &Device::Cpu)?;
        let (weights, layer) = (
            quantized.dequantize(&Device::Cpu)?,
            QMatMul::from_qtensor(quantized)?,
        );
        for rows in [1, 5] {
            let x = waves((rows, 512), 1.71)?;
            let y = apply::<quantized_linear>((&x, &bytes, format, None, None, None))?;
            assert!(error(&y, &x.matmul(&weights.t()?)?)? < 1e-5, "{format:?}");
            // candle rounds `x` to 8 bits.
            assert!(error(&y, &layer.forward(&x)?)? < 2e-2, "{format:?}");
        }
    }
    Ok(())
}
