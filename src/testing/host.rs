//! Tensors as plain values, and a call run again on such tensors.

use opforge_codegen::DType;
use opforge_codegen::ir::Value;
use opforge_runtime::call::{Argument, GradientStep, RawCall};
use opforge_runtime::raw::{RawTensor, RawView};

use crate::{Device, Result};

#[derive(Clone)]
pub struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<Value>,
}

impl Host {
    pub fn read(view: &RawView) -> Result<Self> {
        let (dtype, bytes) = (view.dtype(), view.read::<u8>()?);
        let elements = bytes.chunks(dtype.size());
        Ok(Self {
            dtype,
            shape: view.shape().to_vec(),
            values: elements.map(|bytes| Value::decode(dtype, bytes)).collect(),
        })
    }

    pub fn to_device(&self, device: &Device) -> Result<RawTensor> {
        let mut bytes = Vec::new();
        for value in &self.values {
            value.encode(self.dtype, &mut bytes);
        }
        RawTensor::from_bytes(device, self.dtype, &self.shape, &bytes)
    }

    /// A cotangent for a float tensor: the same every time, and with no zero to hide a term.
    pub fn cotangent(&self) -> Option<Self> {
        let value = |at: usize| {
            let bits = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57;
            let size = 0.5 + (bits & 63) as f64 / 64.0;
            Value::Real(if bits & 64 == 0 { size } else { -size })
        };
        self.dtype.is_float().then(|| Self {
            dtype: self.dtype,
            shape: self.shape.clone(),
            values: (0..self.values.len()).map(value).collect(),
        })
    }

    /// The index of the element at a row-major position.
    pub fn index(&self, mut position: usize) -> Vec<usize> {
        let mut index = self.shape.clone();
        for size in index.iter_mut().rev() {
            (position, *size) = (position / *size, position % *size);
        }
        index
    }
}

pub fn run(call: &RawCall) -> Result<Vec<Host>> {
    call.run()?
        .iter()
        .map(|result| Host::read(&result.view()))
        .collect()
}

/// `call` on `device`, with `inputs` in place of its tensors.
pub fn with_inputs<'a>(
    call: &RawCall<'a>,
    device: &'a Device,
    inputs: &'a [RawTensor],
) -> RawCall<'a> {
    with_views(call, device, inputs.iter().map(RawTensor::view))
}

/// The named outputs of an op with `&mut` parameters, and what it leaves in those, given `inputs`.
pub fn run_in_place(
    call: &RawCall,
    device: &Device,
    inputs: &mut [RawTensor],
) -> Result<Vec<(String, Host)>> {
    let params = call.decl.params().iter().enumerate();
    let params = Vec::from_iter(params.filter_map(|(at, param)| call.input_of(at).map(|_| param)));
    let views = inputs
        .iter_mut()
        .zip(&params)
        .map(|(input, param)| match param.mutable {
            true => input.view_mut().lend(),
            false => input.view(),
        });
    let outputs = run(&with_views(call, device, views))?.into_iter().zip(0..);
    let mut results = Vec::from_iter(outputs.map(|(output, at)| (format!("output {at}"), output)));
    for (input, param) in inputs.iter().zip(params).filter(|(_, param)| param.mutable) {
        results.push((format!("`{}`", param.name), Host::read(&input.view())?));
    }
    Ok(results)
}

fn with_views<'a>(
    call: &RawCall<'a>,
    device: &'a Device,
    inputs: impl Iterator<Item = RawView<'a>>,
) -> RawCall<'a> {
    let mut call = call.clone();
    call.device = Some(device);
    let args = call.args.iter_mut().filter_map(|arg| match arg {
        Argument::Tensor(view) => Some(view),
        Argument::Value(_) => None,
    });
    let cotangents = call
        .steps
        .iter_mut()
        .flat_map(|step| step.cotangents.iter_mut().flatten());
    for (view, input) in args.chain(cotangents).zip(inputs) {
        *view = input;
    }
    call
}

/// The place and the gradient of each float input, given a cotangent for each float result.
pub fn gradients(call: &RawCall, cotangents: &[Option<Host>]) -> Result<Vec<(usize, Host)>> {
    let floats = call
        .inputs()
        .enumerate()
        .filter(|(_, input)| input.dtype().is_float());
    let inputs: Vec<_> = floats.map(|(place, _)| place).collect();
    if inputs.is_empty() || cotangents.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let device = call.device(&[])?;
    let tensors = cotangents
        .iter()
        .map(|host| host.as_ref().map(|host| host.to_device(device)).transpose());
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let mut call = call.clone();
    call.steps.push(GradientStep {
        cotangents: tensors
            .iter()
            .map(|tensor| tensor.as_ref().map(RawTensor::view))
            .collect(),
        inputs: inputs.clone(),
    });
    Ok(inputs.into_iter().zip(run(&call)?).collect())
}

/// Names the gradient of the call's input at `place`.
pub fn gradient_name(call: &RawCall, place: usize) -> String {
    let mut params = call.decl.params().iter().enumerate();
    match params.find(|&(at, _)| call.input_of(at) == Some(place)) {
        Some((_, param)) => format!("the gradient of `{}`", param.name),
        None => "the gradient of the cotangent".into(),
    }
}
