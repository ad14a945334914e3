//! What the subcommands share: an op, its arguments other than tensors, and the device.

use std::path::{Path, PathBuf};

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::syntax::source::LIBRARY;
use opforge::Device;
use opforge::text::{Arguments, Op, Source};

use crate::Result;

#[derive(clap::Args)]
pub struct Origin {
    /// Rust source, or `opforge::ops` for the standard ops
    file: PathBuf,
}

impl Origin {
    pub fn check(&self) -> Result<String> {
        let source = match self.file == Path::new(LIBRARY) {
            true => Source::standard()?,
            false => Source::load(&self.file)?,
        };
        Ok(format!(
            "{}: {} checked\n",
            self.file.display(),
            source.checked()
        ))
    }

    fn op(&self, name: &str) -> opforge::Result<Op> {
        match self.file == Path::new(LIBRARY) {
            true => Op::standard(name),
            false => Op::load(&self.file, name),
        }
    }
}

#[derive(clap::Args)]
pub struct Invocation {
    #[command(flatten)]
    origin: Origin,
    /// The op's path, as in m::f, or its bare name if no other op has it
    op: String,
    /// An argument that is not a tensor, as in k=3, stride=2,1 or mode=Reflect
    #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = name_and_value)]
    args: Vec<(String, String)>,
    /// A type parameter, as in T=f16
    #[arg(long = "dtype", value_name = "NAME=TYPE", value_parser = name_and_dtype)]
    pub dtypes: Vec<(String, DType)>,
    /// A tensor whose gradient is wanted
    #[arg(long = "grad", value_name = "NAME")]
    grads: Vec<String>,
}

impl Invocation {
    pub fn op(&self) -> Result<Op> {
        Ok(self.origin.op(&self.op)?)
    }

    pub fn arguments<'a>(&self, op: &'a Op) -> Arguments<'a> {
        let mut arguments = op.arguments();
        for (name, value) in &self.args {
            arguments = arguments.set(name, value);
        }
        for (name, dtype) in &self.dtypes {
            arguments = arguments.raw_dtype(name, *dtype);
        }
        arguments
    }

    /// Without repeats.
    pub fn grads(&self) -> Vec<&str> {
        let firsts = self
            .grads
            .iter()
            .enumerate()
            .filter(|(at, name)| !self.grads[..*at].contains(name));
        firsts.map(|(_, name)| name.as_str()).collect()
    }
}

#[derive(clap::Args)]
pub struct Where {
    /// Where to run [default: GPU 0 if there is one, else the CPU]
    #[arg(long)]
    device: Option<DeviceKind>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceKind {
    Cpu,
    Cuda,
}

impl Where {
    pub fn device(&self) -> opforge::Result<Device> {
        match self.device {
            None => Device::best(),
            Some(DeviceKind::Cpu) => Ok(Device::cpu()),
            Some(DeviceKind::Cuda) => Device::cuda(0),
        }
    }
}

pub fn name_and_value(text: &str) -> std::result::Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("there is no `=`")?;
    Ok((name.into(), value.into()))
}

fn name_and_dtype(text: &str) -> std::result::Result<(String, DType), String> {
    let (name, value) = name_and_value(text)?;
    let known = || format!("the types are {}", DType::ALL.map(DType::name).join(", "));
    Ok((name, DType::from_name(&value).ok_or_else(known)?))
}
