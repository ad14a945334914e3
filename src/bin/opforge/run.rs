//! `run`: from one safetensors file to another.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::ParamKind;
use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawTensor;
use opforge::Device;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::Result;
use crate::invocation::Invocation;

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
    /// Where to run [default: GPU 0 if there is one, else the CPU]
    #[arg(long)]
    device: Option<DeviceKind>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceKind {
    Cpu,
    Cuda,
}

pub fn run(options: &Options) -> Result<()> {
    let op = options.invocation.op()?;
    let grads = options.invocation.grads();
    let bytes = fs::read(&options.input).map_err(|error| in_file(&options.input, &error))?;
    let file = SafeTensors::deserialize(&bytes)
        .map_err(|error| unreadable(&options.input, &bytes, &error))?;
    let device = match options.device {
        None => Device::best()?,
        Some(DeviceKind::Cpu) => Device::cpu(),
        Some(DeviceKind::Cuda) => Device::cuda(0)?,
    };
    let load = |name: &str| {
        load(&file, name, &device)
            .map_err(|error| format!("{}: `{name}`: {error}", op.decl().name()))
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
    save(options, names.into_iter(), &tensors.collect::<Vec<_>>())
}

fn in_file(path: &Path, error: &std::io::Error) -> String {
    format!("{}: {error}", path.display())
}

/// The format has no magic number, so the reader's own error says little about another format.
fn unreadable(path: &Path, bytes: &[u8], error: &SafeTensorError) -> String {
    let why = match bytes {
        [] => "it is empty".into(),
        // Eight bytes give the length of the header, which is a JSON object.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => format!("it is cut short or damaged ({error})"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => "it is a zip archive or a pickle, as \
            `torch.save` writes; save the tensors with `safetensors.torch.save_file`"
            .into(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`".into()
        }
        _ if bytes.starts_with(b"\x93NUMPY") => {
            "it is a NumPy array; save it with `safetensors.numpy.save_file`".into()
        }
        _ => "it does not start with the format's header".to_owned(),
    };
    format!("{} is not a safetensors file: {why}", path.display())
}

fn run_on<'a>(device: &'a Device, mut call: RawCall<'a>) -> opforge::Result<Vec<RawTensor>> {
    call.device = Some(device);
    call.run()
}

fn load(file: &SafeTensors, name: &str, device: &Device) -> Result<Option<RawTensor>> {
    let Ok(tensor) = file.tensor(name) else {
        return Ok(None);
    };
    let dtype = (DType::ALL
        .into_iter()
        .find(|&dtype| stored_as(dtype) == tensor.dtype()))
    .ok_or_else(|| format!("no op takes elements of {:?}", tensor.dtype()))?;
    Ok(Some(RawTensor::from_bytes(
        device,
        dtype,
        tensor.shape(),
        tensor.data(),
    )?))
}

/// Reads every tensor back first, so that a fault leaves no file.
fn save(
    options: &Options,
    names: impl Iterator<Item = String>,
    tensors: &[&RawTensor],
) -> Result<()> {
    let contents = tensors.iter().map(|tensor| tensor.view().read::<u8>());
    let contents = contents.collect::<opforge::Result<Vec<_>>>()?;
    let mut entries = Vec::new();
    for ((name, tensor), bytes) in names.zip(tensors).zip(&contents) {
        let view = tensor.view();
        entries.push((
            name,
            TensorView::new(stored_as(view.dtype()), view.shape().to_vec(), bytes)?,
        ));
    }
    let (path, bytes) = (&options.output, safetensors::serialize(entries, None)?);
    let mut file = File::create(path).map_err(|error| in_file(path, &error))?;
    file.write_all(&bytes).map_err(|error| {
        // Half a file must not pass for a result; a pipe or a device is not ours to remove.
        if path.symlink_metadata().is_ok_and(|kind| kind.is_file()) {
            _ = fs::remove_file(path);
        }
        in_file(path, &error).into()
    })
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::I16 => Dtype::I16,
        DType::U16 => Dtype::U16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::Bool => Dtype::BOOL,
    }
}
