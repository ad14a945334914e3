//! The GPU against the CPU.

use opforge_codegen::DType;
use opforge_runtime::call::RawCall;

use super::Failure;
use super::host::{self, Host};
use crate::{Device, Result};

/// Gives the GPU that was compared, if there is one.
pub fn check(call: &RawCall) -> Result<Option<Device>, Failure> {
    let home = call.device(&[])?;
    let gpu = match home.stream() {
        Some(_) => home.clone(),
        None => Device::best()?,
    };
    let expected = results(call, &Device::cpu())?;
    if gpu.stream().is_none() {
        return Ok(None);
    }
    for ((name, found), (_, expected)) in results(call, &gpu)?.iter().zip(&expected) {
        if let Some(at) = first_difference(found, expected, call.options.tf32) {
            return Err(Failure::Mismatch {
                what: format!("{}: {name} on the GPU and on the CPU", call.decl.name()),
                index: found.index(at),
                found: found.values[at].real(),
                expected: expected.values[at].real(),
            });
        }
    }
    Ok(Some(gpu))
}

/// The named outputs and gradients. On the call's own device its views keep their layouts.
fn results(call: &RawCall, device: &Device) -> Result<Vec<(String, Host)>> {
    let mut copies = Vec::new();
    let writes = call.decl.first_mutable().is_some();
    if writes || call.device(&[])? != device {
        for input in call.inputs() {
            copies.push(Host::read(input)?.to_device(device)?);
        }
    }
    if writes {
        return host::run_in_place(call, device, &mut copies);
    }
    let call = host::with_inputs(call, device, &copies);
    let outputs = host::run(&call)?;
    let cotangents: Vec<_> = outputs.iter().map(Host::cotangent).collect();
    let gradients = host::gradients(&call, &cotangents)?.into_iter();
    let outputs = outputs
        .into_iter()
        .enumerate()
        .map(|(place, output)| (format!("output {place}"), output));
    Ok(outputs
        .chain(gradients.map(|(place, gradient)| (host::gradient_name(&call, place), gradient)))
        .collect())
}

/// An error is measured against the value and the tensor's mean size, since sums may cancel.
fn first_difference(found: &Host, expected: &Host, tf32: bool) -> Option<usize> {
    let mut pairs = found.values.iter().zip(&expected.values);
    let tolerance = match expected.dtype {
        DType::F64 => 1e-10,
        DType::F32 if !tf32 => 5e-5,
        DType::F32 | DType::F16 => 4e-3,
        DType::BF16 => 2e-2,
        _ => return pairs.position(|(found, expected)| found != expected),
    };
    let sizes = expected.values.iter().map(|value| value.real().abs());
    let mean = sizes.filter(|size| size.is_finite()).sum::<f64>() / expected.values.len() as f64;
    pairs.position(|(found, expected)| {
        let (found, expected) = (found.real(), expected.real());
        let close =
            expected.is_finite() && (found - expected).abs() <= tolerance * (expected.abs() + mean);
        !(close || found == expected || found.is_nan() && expected.is_nan())
    })
}

#[cfg(test)]
mod tests {
    use opforge_codegen::ir::Value;

    use super::*;

    fn difference(dtype: DType, found: [Value; 2], expected: [Value; 2]) -> Option<usize> {
        let [found, expected] = [found, expected].map(|values| Host {
            dtype,
            shape: vec![2],
            values: values.to_vec(),
        });
        first_difference(&found, &expected, false)
    }

    #[test]
    fn floats_may_differ_by_rounding_and_no_more() {
        let reals = |found: [f64; 2], expected: [f64; 2]| {
            difference(
                DType::F32,
                found.map(Value::Real),
                expected.map(Value::Real),
            )
        };
        assert_eq!(reals([1.000_001, 1e-7], [1.0, 0.0]), None);
        assert_eq!(reals([1.0, 2.001], [1.0, 2.0]), Some(1));
        assert_eq!(
            reals([f64::NAN, f64::INFINITY], [f64::NAN, f64::INFINITY]),
            None
        );
        assert_eq!(reals([f64::NAN, 1.0], [1.0, 1.0]), Some(0));
        assert_eq!(reals([1.0, 1e30], [1.0, f64::INFINITY]), Some(1));
    }

    #[test]
    fn integers_must_be_equal() {
        let [found, expected] = [[0, 1 << 60], [0, (1 << 60) + 1]].map(|ints| ints.map(Value::Int));
        assert_eq!(difference(DType::I64, found, expected), Some(1));
    }
}
