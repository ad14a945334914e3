//! `run`: from one safetensors file to another.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use opforge::__private::codegen::front::bind::Probe;
use opforge::__private::codegen::front::decl::ParamKind;
use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::files::Reader;
use opforge::__private::runtime::raw::RawTensor;
use opforge::{AnyTensor, Device, save_tensors};

use crate::Result;
use crate::invocation::{Invocation, Where};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    invocation: Invocation,
    /// The tensors, by parameter name; with --grad, also `cotangent` (or `cotangent0`, ...)
    #[arg(long = "in", value_name = "FILE")]
    input: PathBuf,
    /// Where to write `out` (or `out0`, ...), each `&mut` parameter by its name, and `grad_NAME` for each --grad
    #[arg(long = "out", value_name = "FILE")]
    output: PathBuf,
    /// A named tensor of the op's body, to write under its name in place of the results
    #[arg(long = "stage", value_name = "NAME", conflicts_with = "grads")]
    stages: Vec<String>,
    #[command(flatten)]
    device: Where,
}

/// The whole file is read first, since it may be a pipe.
pub fn open(path: &Path) -> Result<Reader<Cursor<Vec<u8>>>> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(Reader::new(path, Cursor::new(bytes))?)
}

pub fn run(options: &Options) -> Result<()> {
    let op = options.invocation.op()?;
    let grads = options.invocation.grads();
    let (mut file, device) = (open(&options.input)?, options.device.device()?);
    let mut load = |name: &str| {
        file.load(name, None, &device).map_err(|error| match error {
            opforge::Error::File(_) => format!("{}: {error}", op.decl().name()),
            _ => format!("{}: `{name}`: {error}", op.decl().name()),
        })
    };
    let count = op.decl().outputs().len();
    let numbered = |stem: &str, place: usize| match count {
        1 => stem.to_owned(),
        _ => format!("{stem}{place}"),
    };

    let mut inputs = Vec::new();
    for param in op.decl().params() {
        if matches!(param.kind, ParamKind::Tensor(_)) {
            inputs.extend(load(&param.name)?.map(|tensor| (param, tensor)));
        }
    }
    let mut arguments = options.invocation.arguments(&op);
    for (param, tensor) in &mut inputs {
        let view = if param.mutable {
            tensor.view_mut().lend()
        } else {
            tensor.view()
        };
        arguments = arguments.raw_tensor(&param.name, view);
    }
    if let (Some(name), [_, ..]) = (op.decl().first_mutable(), &grads[..]) {
        return Err(format!(
            "{}: `{name}` is `&mut`, so this op has no gradient",
            op.decl().name()
        )
        .into());
    }
    if !options.stages.is_empty() {
        let mut stages = Vec::new();
        for name in &options.stages {
            let mut call = arguments.raw_call()?;
            call.probe = Some(Probe {
                name: name.clone(),
                dtype: None,
            });
            stages.extend(run_on(&device, call)?);
        }
        return save(options, &options.stages, stages.iter());
    }
    let outputs = run_on(&device, arguments.raw_call()?)?;

    let mut gradients = Vec::new();
    if !grads.is_empty() {
        let mut cotangents = Vec::new();
        for place in (0..count).filter(|&place| outputs[place].view().dtype().is_float()) {
            cotangents.extend(load(&numbered("cotangent", place))?.map(|tensor| (place, tensor)));
        }
        let mut arguments = arguments;
        for (place, tensor) in &cotangents {
            arguments = arguments.raw_cotangent(*place, tensor.view());
        }
        gradients = run_on(&device, arguments.raw_gradients(&grads)?)?;
    }

    let names = (0..count).map(|place| numbered("out", place));
    let names = names.chain(grads.iter().map(|name| format!("grad_{name}")));
    let written = inputs.iter().filter(|(param, _)| param.mutable);
    let names = Vec::from_iter(names.chain(written.clone().map(|(param, _)| param.name.clone())));
    if let Some(at) = (0..names.len()).find(|&at| names[..at].contains(&names[at])) {
        return Err(format!(
            "a result and a `&mut` parameter are both called `{}`",
            names[at]
        )
        .into());
    }
    let tensors = outputs
        .iter()
        .chain(&gradients)
        .chain(written.map(|(_, tensor)| tensor));
    save(options, &names, tensors)
}

fn save<'a>(
    options: &Options,
    names: &[String],
    tensors: impl Iterator<Item = &'a RawTensor>,
) -> Result<()> {
    let entries = names
        .iter()
        .zip(tensors)
        .map(|(name, tensor)| (&**name, tensor as &dyn AnyTensor));
    Ok(save_tensors(&options.output, &Vec::from_iter(entries))?)
}

fn run_on<'a>(device: &'a Device, mut call: RawCall<'a>) -> opforge::Result<Vec<RawTensor>> {
    call.device = Some(device);
    call.run()
}
