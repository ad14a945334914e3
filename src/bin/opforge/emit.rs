//! `emit` and `compile`: planning from shapes alone.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::{Bound, Decl, Elem, ParamKind};
use opforge::__private::codegen::plan::Target;
use opforge::__private::runtime::cache::{DiskCache, Kind};
use opforge::__private::runtime::call::{RawCall, listing};
use opforge::__private::runtime::cuda::{Nvrtc, Origin};
use opforge::__private::runtime::raw::RawView;
use opforge::__private::runtime::threads;
use opforge::text::Op;

use crate::Result;
use crate::invocation::{Invocation, name_and_value};

#[derive(clap::Args)]
pub struct Shaped {
    #[command(flatten)]
    pub invocation: Invocation,
    /// A tensor's shape, as in img=1,3,5,5. Without --dtype its type is f32, or i64 for an `Int`
    #[arg(long = "shape", value_name = "NAME=SIZES", value_parser = name_and_shape)]
    pub shapes: Vec<(String, Vec<usize>)>,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    shaped: Shaped,
    /// The GPU's architecture
    #[arg(long, default_value = "sm_90", value_parser = architecture)]
    arch: u32,
}

#[derive(clap::Args)]
pub struct Ahead {
    #[command(flatten)]
    options: Options,
    /// All these values of a dynamic size or integer, as in S=1..=4096
    #[arg(long = "lengths", value_name = "NAME=RANGE", value_parser = name_and_range)]
    lengths: Vec<(String, RangeInclusive<usize>)>,
}

/// Shows the kernels of the gradients if any are asked for, else those of the outputs.
pub fn emit(options: &Options) -> Result<String> {
    let op = options.shaped.invocation.op()?;
    let (forward, gradients) = options.shaped.calls(&op)?;
    let target = Target::typical(options.arch);
    Ok(listing(&gradients.unwrap_or(forward).plan(Some(target))?))
}

/// Compiles all that `run` would with the same arguments: the outputs, and any gradients.
pub fn compile(Ahead { options, lengths }: &Ahead) -> Result<String> {
    let op = options.shaped.invocation.op()?;
    let (forward, gradients) = options.shaped.calls(&op)?;
    let lengths = Vec::from_iter(lengths.iter().map(|(name, range)| (&**name, range.clone())));
    let mut calls = Vec::new();
    for call in [forward].iter().chain(&gradients) {
        calls.extend(call.for_lengths(&lengths)?);
    }
    let plans = threads::map(&calls, |call| {
        call.plan_ahead(Target::typical(options.arch))
    })?;
    let mut launches = Vec::from_iter(plans.into_iter().flat_map(|plan| plan.launches));
    let mut sources = HashSet::new();
    launches.retain(|launch| sources.insert(launch.source.clone()));
    let disk =
        DiskCache::configured().map_err(|why| format!("there is no disk cache to fill: {why}"))?;
    disk.temporary_file()
        .map_err(|error| format!("cannot write to {}: {error}", disk.folder().display()))?;
    let nvrtc = Nvrtc::get()?;
    let origins = threads::map(&launches, |launch| Ok(nvrtc.image(launch, options.arch)?.1))?;
    for launch in &launches {
        if disk
            .load(Kind::Kernel, &nvrtc.key(launch, options.arch)?)
            .is_none()
        {
            return Err(format!("{} has no room for the kernels", disk.folder().display()).into());
        }
    }
    let compiled = origins
        .iter()
        .filter(|&&origin| origin == Origin::Compiled)
        .count();
    Ok(format!(
        "{compiled} compiled, {} cached\n",
        origins.len() - compiled
    ))
}

impl Shaped {
    /// The call for the outputs, and the one for the gradients if any are asked for.
    fn calls<'a>(&self, op: &'a Op) -> Result<(RawCall<'a>, Option<RawCall<'a>>)> {
        let mut arguments = self.invocation.arguments(op);
        for (name, shape) in &self.shapes {
            let view = RawView::placeholder(self.dtype_of(op.decl(), name), shape)
                .map_err(|error| format!("{}: `{name}`: {error}", op.decl().name()))?;
            arguments = arguments.raw_tensor(name, view);
        }
        let forward = arguments.raw_call()?;
        let grads = self.invocation.grads();
        if grads.is_empty() {
            return Ok((forward, None));
        }
        for (place, output) in forward.output_types()?.iter().enumerate() {
            if output.dtype.is_float() {
                arguments = arguments
                    .raw_cotangent(place, RawView::placeholder(output.dtype, &output.shape)?);
            }
        }
        Ok((forward, Some(arguments.raw_gradients(&grads)?)))
    }

    /// A name that is not a tensor's gets any type, and is refused with the other arguments.
    pub fn dtype_of(&self, decl: &Decl, tensor: &str) -> DType {
        let param = decl.params().iter().find(|param| param.name == tensor);
        let Some(ParamKind::Tensor(tensor)) = param.map(|param| &param.kind) else {
            return DType::F32;
        };
        match tensor.elem {
            Elem::Fixed(dtype) => dtype,
            Elem::Real => DType::F32,
            Elem::Param(place) => {
                let param = &decl.type_params()[place];
                match self
                    .invocation
                    .dtypes
                    .iter()
                    .find(|(name, _)| *name == param.name)
                {
                    Some(&(_, dtype)) => dtype,
                    None if param.bound == Bound::Int => DType::I64,
                    None => DType::F32,
                }
            }
        }
    }
}

fn name_and_shape(text: &str) -> std::result::Result<(String, Vec<usize>), String> {
    let (name, sizes) = name_and_value(text)?;
    let sizes = (sizes.split_terminator(',')).map(|size| {
        size.trim()
            .parse()
            .map_err(|_| format!("`{size}` is not a size"))
    });
    Ok((name, sizes.collect::<std::result::Result<_, _>>()?))
}

fn name_and_range(text: &str) -> std::result::Result<(String, RangeInclusive<usize>), String> {
    let (name, range) = name_and_value(text)?;
    let read = || {
        let (start, end) = range.split_once("..")?;
        let last = match end.strip_prefix('=') {
            Some(last) => last.parse().ok()?,
            None => end.parse::<usize>().ok()?.checked_sub(1)?,
        };
        Some(start.parse().ok()?..=last)
    };
    Ok((name, read().ok_or("expected a range, as in 1..=4096")?))
}

fn architecture(text: &str) -> std::result::Result<u32, &'static str> {
    let number = text
        .strip_prefix("sm_")
        .and_then(|number| number.parse().ok());
    number
        .filter(|number| (75..1000).contains(number))
        .ok_or("expected sm_75 or later, as in sm_90")
}
