//! `profile`: each kernel's measured time beside its prediction.

use std::path::PathBuf;

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::ParamKind;
use opforge::__private::codegen::ir::Value;
use opforge::__private::runtime::raw::RawTensor;
use opforge::Device;

use crate::emit::Shaped;
use crate::invocation::Where;
use crate::{Result, run};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    shaped: Shaped,
    /// The tensors that have no --shape, by parameter name. The others get made-up floats, and zeros for integers
    #[arg(long = "in", value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    device: Where,
}

/// Times the gradients if any are asked for, else the outputs.
pub fn profile(
    Options {
        shaped,
        input,
        device,
    }: &Options,
) -> Result<String> {
    let (op, device) = (shaped.invocation.op()?, device.device()?);
    let (params, mut tensors) = (op.decl().params(), Vec::new());
    for (name, shape) in &shaped.shapes {
        tensors.push((
            name,
            made_up(&device, shaped.dtype_of(op.decl(), name), shape)?,
        ));
    }
    if let Some(path) = input {
        let mut file = run::open(path)?;
        for param in params
            .iter()
            .filter(|param| matches!(param.kind, ParamKind::Tensor(_)))
        {
            if shaped.shapes.iter().all(|(name, _)| *name != param.name) {
                tensors.extend(
                    file.load(&param.name, None, &device)?
                        .map(|tensor| (&param.name, tensor)),
                );
            }
        }
    }
    let mut cotangents = Vec::new();
    let mut arguments = shaped.invocation.arguments(&op);
    for (name, tensor) in &mut tensors {
        let is_written = params
            .iter()
            .any(|param| param.mutable && param.name == **name);
        let view = if is_written {
            tensor.view_mut().lend()
        } else {
            tensor.view()
        };
        arguments = arguments.raw_tensor(name, view);
    }
    let (mut call, grads) = (arguments.raw_call()?, shaped.invocation.grads());
    if !grads.is_empty() {
        for (place, output) in call.output_types()?.iter().enumerate() {
            if output.dtype.is_float() {
                cotangents.push((place, made_up(&device, output.dtype, &output.shape)?));
            }
        }
        for (place, tensor) in &cotangents {
            arguments = arguments.raw_cotangent(*place, tensor.view());
        }
        call = arguments.raw_gradients(&grads)?;
    }
    call.device = Some(&device);
    // The tensors are ours, so even an op that writes them can have a run to warm up.
    call.run()?;
    Ok(call.profile()?)
}

/// Floats vary, since tensor cores draw less power on zeros and so run faster.
fn made_up(device: &Device, dtype: DType, shape: &[usize]) -> Result<RawTensor> {
    const PERIOD: usize = 1021;
    let zeros = RawTensor::zeros(device, dtype, shape)?;
    if !dtype.is_float() {
        return Ok(zeros);
    }
    let mut period = Vec::new();
    for at in 0..PERIOD {
        let value = (at * 389 % PERIOD) as f64 / PERIOD as f64 - 0.5;
        Value::Real(value).stored(dtype).encode(dtype, &mut period);
    }
    let mut bytes = zeros.view().read::<u8>()?;
    for run in bytes.chunks_mut(period.len()) {
        run.copy_from_slice(&period[..run.len()]);
    }
    drop(zeros);
    Ok(RawTensor::from_bytes(device, dtype, shape, &bytes)?)
}
