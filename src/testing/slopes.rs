//! Derived gradients against finite differences.

use opforge_codegen::DType;
use opforge_codegen::front::decl::{Elem, ParamKind};
use opforge_codegen::ir::Value;
use opforge_runtime::call::{Argument, RawCall};

use super::Failure;
use super::host::{self, Host};
use crate::{Device, Result};

const ELEMENTS_PER_INPUT: usize = 64;

/// Gives the number of gradient elements that were compared.
pub fn check(call: &RawCall) -> Result<usize, Failure> {
    if call.decl.first_mutable().is_some() {
        return Ok(0);
    }
    let cpu = Device::cpu();
    let (call, inputs) = widened(call)?;
    let mut tensors = inputs
        .iter()
        .map(|input| input.to_device(&cpu))
        .collect::<Result<Vec<_>>>()?;
    let centre = host::run(&host::with_inputs(&call, &cpu, &tensors))?;
    let cotangents: Vec<_> = centre.iter().map(Host::cotangent).collect();
    let mut checked = 0;
    for (place, gradient) in
        host::gradients(&host::with_inputs(&call, &cpu, &tensors), &cotangents)?
    {
        let input = &inputs[place];
        let precision = centre
            .iter()
            .chain([input])
            .map(|host| epsilon(host.dtype))
            .fold(0.0, f64::max);
        for at in sample(input.values.len()) {
            let value = input.values[at].real();
            let step = precision.cbrt() / 4.0 * value.abs().max(1.0);
            // The slope to one side, and how much of it the rounding of the outputs can explain.
            let mut side = |step: f64| -> Result<(f64, f64)> {
                let mut moved = input.clone();
                moved.values[at] = Value::Real(input.dtype.round(value + step));
                tensors[place] = moved.to_device(&cpu)?;
                let outputs = host::run(&host::with_inputs(&call, &cpu, &tensors))?;
                let (change, size) = weighted_change(&centre, &outputs, &cotangents);
                let step = moved.values[at].real() - value;
                Ok((change / step, 8.0 * precision * size / step.abs()))
            };
            let ((left, left_noise), (right, right_noise)) = (side(-step)?, side(step)?);
            if !(left + right).is_finite() {
                continue;
            }
            let found = gradient.values[at].real();
            let slack = left_noise
                + right_noise
                + precision.powf(0.4) * (left.abs() + right.abs() + precision.sqrt());
            if !(left.min(right) - slack..=left.max(right) + slack).contains(&found) {
                let name = host::gradient_name(&call, place);
                return Err(Failure::Mismatch {
                    what: format!(
                        "{}: {name} as derived and by finite differences",
                        call.decl.name()
                    ),
                    index: input.index(at),
                    found,
                    expected: (left + right) / 2.0,
                });
            }
            checked += 1;
        }
        tensors[place] = input.to_device(&cpu)?;
    }
    Ok(checked)
}

/// The call with every float type parameter set to `f64`, and its inputs to match.
fn widened<'a>(call: &RawCall<'a>) -> Result<(RawCall<'a>, Vec<Host>)> {
    let mut inputs = call.inputs().map(Host::read).collect::<Result<Vec<_>>>()?;
    let mut call = call.clone();
    // A cotangent's type follows from a result's, which the signature alone does not give here.
    if !call.steps.is_empty() {
        return Ok((call, inputs));
    }
    for dtype in call
        .dtypes
        .iter_mut()
        .flatten()
        .filter(|dtype| dtype.is_float())
    {
        *dtype = DType::F64;
    }
    let params = call.decl.params().iter().zip(&call.args);
    let generic = params.filter_map(|pair| match (&pair.0.kind, pair.1) {
        (ParamKind::Tensor(tensor), Argument::Tensor(_)) => {
            Some(matches!(tensor.elem, Elem::Param(_)))
        }
        _ => None,
    });
    for (input, generic) in inputs.iter_mut().zip(generic) {
        if generic && input.dtype.is_float() {
            input.dtype = DType::F64;
        }
    }
    Ok((call, inputs))
}

/// The change in the outputs' product with their cotangents, and the size of the terms that moved.
fn weighted_change(before: &[Host], after: &[Host], cotangents: &[Option<Host>]) -> (f64, f64) {
    let (mut change, mut size) = (0.0, 0.0);
    for ((before, after), cotangent) in before.iter().zip(after).zip(cotangents) {
        let weights = cotangent.iter().flat_map(|cotangent| &cotangent.values);
        for ((old, new), weight) in before.values.iter().zip(&after.values).zip(weights) {
            let (old, new) = (old.real(), new.real());
            if old.to_bits() != new.to_bits() {
                change += weight.real() * (new - old);
                size += (weight.real() * old).abs();
            }
        }
    }
    (change, size)
}

/// Positions spread evenly from the first to the last, where mistakes at borders show.
fn sample(len: usize) -> impl Iterator<Item = usize> {
    let count = len.min(ELEMENTS_PER_INPUT);
    (0..count).map(move |pick| pick * (len - 1) / (count - 1).max(1))
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => crate::bf16::EPSILON.into(),
        DType::F16 => crate::f16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}
