//! The untyped call, and its warm path.

use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::front::bind::{Probe, TensorType};
use opforge_codegen::front::decl::{Decl, Value};
use opforge_codegen::ir::Check;
use smallvec::SmallVec;

use super::bound::{Bound, Summary};
use super::cold::{self, Executor, Ready};
use super::key::{self, Placement};
use crate::cpu::Failure;
use crate::device::CPU;
use crate::lent::Turn;
use crate::raw::{RawTensor, RawView, RawViewMut, Storage};
use crate::{Device, Error, Result};

/// Those of a call's tensors, which a warm call keeps on the stack.
pub(super) type Addresses = SmallVec<[u64; 12]>;

/// What is given for one of `Decl::params`.
#[derive(Clone)]
pub enum Argument<'a> {
    Tensor(RawView<'a>),
    /// Anything else; an absent tensor is [`Value::None`] too.
    Value(Value),
}

/// Replaces the results so far by gradients of them, as `bind::Vjp` describes.
#[derive(Clone)]
pub struct GradientStep<'a> {
    pub cotangents: Vec<Option<RawView<'a>>>,
    /// Places among the call's tensors: those of the arguments, then the cotangents.
    pub inputs: Vec<usize>,
}

/// Makes a call give saved values, or a first gradient take them, as `bind::Saving` describes.
#[derive(Clone, Default)]
pub struct Saving<'a> {
    pub inputs: Vec<usize>,
    pub everything: bool,
    pub given: Vec<RawView<'a>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    pub tf32: bool,
    /// See `plan::Request::choice`.
    pub choice: Option<usize>,
    /// Overrides the choice of `plan::Request::generic`.
    pub generic: Option<bool>,
    /// For tests: runs the kernels that a GPU of this older architecture would.
    pub older_arch: Option<u32>,
    /// For tests: plans for so few multiprocessors that small inputs take the schedules of large ones.
    pub multiprocessors: Option<u32>,
}

/// An op, its arguments, and what is wanted of it.
#[derive(Clone)]
pub struct RawCall<'a> {
    pub decl: &'a Arc<Decl>,
    /// The type parameters in order. One that is `None` or left off follows from the inputs.
    pub dtypes: Vec<Option<DType>>,
    pub args: Vec<Argument<'a>>,
    pub steps: Vec<GradientStep<'a>>,
    pub saving: Option<Saving<'a>>,
    pub probe: Option<Probe>,
    /// Where to run; needed only if there is no tensor to tell.
    pub device: Option<&'a Device>,
    pub options: Options,
}

impl<'a> RawCall<'a> {
    pub fn new(decl: &'a Arc<Decl>, dtypes: Vec<Option<DType>>, args: Vec<Argument<'a>>) -> Self {
        Self {
            decl,
            dtypes,
            args,
            steps: Vec::new(),
            saving: None,
            probe: None,
            device: None,
            options: Options::default(),
        }
    }

    /// The place among the call's tensors of the parameter at `param`, if it is a tensor.
    pub fn input_of(&self, param: usize) -> Option<usize> {
        let is_tensor = |arg: &&Argument| matches!(arg, Argument::Tensor(_));
        self.args.get(param).filter(is_tensor)?;
        Some(self.args[..param].iter().filter(is_tensor).count())
    }

    /// The types and shapes of the results. Nothing is compiled.
    pub fn output_types(&self) -> Result<Vec<TensorType>> {
        let types = Bound::of(self)?
            .outputs
            .into_iter()
            .map(|(dtype, layout)| TensorType {
                dtype,
                shape: layout.shape().to_vec(),
            });
        Ok(types.collect())
    }

    /// All that binding tells of the results.
    pub fn summary(&self) -> Result<Arc<Summary>> {
        Ok(Bound::of(self)?.summary)
    }

    /// Does all that the first [`run`](Self::run) would, short of running.
    pub fn compile(&self) -> Result<()> {
        self.ready_at(&self.addresses_at_rest()?).map(drop)
    }

    /// The plan of [`run`](Self::run), for inputs that are aligned as these `addresses` are.
    pub(super) fn ready_at(&self, addresses: &[u64]) -> Result<Ready> {
        let device = self.device(&[])?;
        let mut key = key::for_plan(self, device, &[], false)?;
        key.align(addresses);
        cold::ready(self, key, device, &[], false)
    }

    pub fn run(&self) -> Result<Vec<RawTensor>> {
        self.run_marked(&mut || ())
    }

    /// `mark` is called before the first step or launch, and after each.
    pub(super) fn run_marked(&self, mark: &mut dyn FnMut()) -> Result<Vec<RawTensor>> {
        let (device, _turn) = (self.device(&[])?, self.turn()?);
        let mut key = key::for_plan(self, device, &[], false)?;
        let Some(stream) = &device.stream else {
            let ready = cold::ready(self, key, device, &[], false)?;
            let allocate =
                |(dtype, layout): &(_, _)| RawTensor::allocate(device, *dtype, Arc::clone(layout));
            let mut results = ready
                .outputs()
                .iter()
                .map(allocate)
                .collect::<Result<Vec<_>>>()?;
            let mut views: Vec<_> = results.iter_mut().map(RawTensor::view_mut).collect();
            self.run_on_cpu(&ready, &mut views, mark)?;
            return Ok(results);
        };
        let entered = stream.enter()?;
        let mut guards = Vec::new();
        let mut addresses = Addresses::new();
        addresses.extend(self.inputs().map(|input| input.address(&mut guards)));
        key.align(&addresses);
        let ready = cold::ready(self, key, device, &[], false)?;
        let input_count = addresses.len();
        let mut results = Vec::with_capacity(ready.outputs().len());
        for (dtype, layout) in ready.outputs() {
            let buffer = entered.allocate(layout.len().saturating_mul(dtype.size()))?;
            addresses.push(buffer.address());
            results.push(RawTensor {
                device: device.clone(),
                dtype: *dtype,
                layout: Arc::clone(layout),
                storage: Storage::Pooled(buffer),
            });
        }
        // SAFETY: the plan's key holds this context and the inputs' types, layouts and alignments;
        // the outputs are new, contiguous and aligned, as a plan for no given outputs expects.
        unsafe {
            ready.gpu().launch(
                &entered,
                addresses.split_at(input_count).into(),
                ready.ints(),
                self.reals(),
                mark,
            )
        }?;
        Ok(results)
    }

    /// Stores the results in `outputs`, or with `accumulate` adds them to what is there.
    pub fn run_into(&self, outputs: &mut [RawViewMut<'_>], accumulate: bool) -> Result<()> {
        if outputs.is_empty() && !self.decl.outputs().is_empty() {
            return Err(self.refuse("no output was given"));
        }
        if accumulate && outputs.iter().any(|output| output.dtype == DType::Bool) {
            return Err(self.refuse("a result of bools cannot be added to another"));
        }
        let placements: Vec<_> = outputs.iter().map(Placement::of).collect();
        let devices: Vec<_> = outputs.iter().map(|output| output.device).collect();
        let (device, _turn) = (self.device(&devices)?, self.turn()?);
        let mut key = key::for_plan(self, device, &placements, accumulate)?;
        let Some(stream) = &device.stream else {
            let ready = cold::ready(self, key, device, &placements, accumulate)?;
            return self.run_on_cpu(&ready, outputs, &mut || ());
        };
        let entered = stream.enter()?;
        let mut guards = Vec::new();
        let mut addresses = Addresses::new();
        addresses.extend(self.inputs().map(|input| input.address(&mut guards)));
        let input_count = addresses.len();
        let mut placements = Vec::with_capacity(outputs.len());
        for RawViewMut {
            dtype,
            layout,
            memory,
            ..
        } in outputs
        {
            let start = memory.address(&mut guards);
            addresses.push(start + (layout.offset() * dtype.size()) as u64);
            placements.push(Placement {
                dtype: *dtype,
                layout,
            });
        }
        key.align(&addresses);
        let ready = cold::ready(self, key, device, &placements, accumulate)?;
        // SAFETY: the plan's key holds this context and every tensor's type, layout and alignment.
        // The outputs are borrowed exclusively, and none overlaps itself.
        unsafe {
            ready.gpu().launch(
                &entered,
                addresses.split_at(input_count).into(),
                ready.ints(),
                self.reals(),
                &mut || (),
            )
        }
    }

    /// Checks the tensors that are written in place, and keeps other calls from them.
    pub(super) fn turn(&self) -> Result<Turn> {
        if self.decl.first_mutable().is_none() {
            return Ok(Turn::default());
        }
        let params = self.decl.params().iter().zip(&self.args);
        let tensors = params.filter_map(|(param, arg)| match arg {
            Argument::Tensor(view) => Some((param, view)),
            Argument::Value(_) => None,
        });
        for (param, view) in tensors.clone().filter(|(param, _)| param.mutable) {
            let mut others = tensors
                .clone()
                .filter(|(other, _)| other.name != param.name);
            let why = if !view.is_lent() {
                "it is given read-only".into()
            } else if view.layout.may_overlap() {
                format!(
                    "it may overlap itself: its shape is {:?} and its strides are {:?}",
                    view.shape(),
                    view.layout.strides()
                )
            } else if let Some((other, _)) = others.find(|(_, other)| view.may_overlap(other)) {
                format!("it shares memory with `{}`", other.name)
            } else {
                continue;
            };
            return Err(self.refuse(format!("`{}` is `&mut`, but {why}", param.name)));
        }
        Turn::take(self.inputs()).map_err(|error| self.refuse(error))
    }

    /// The caller has the call's [turn](Self::turn).
    pub(super) fn run_on_cpu(
        &self,
        ready: &Ready,
        outputs: &mut [RawViewMut<'_>],
        mark: &mut dyn FnMut(),
    ) -> Result<()> {
        let Executor::Cpu { executable, faults } = ready.executor() else {
            unreachable!("a plan's key holds its device");
        };
        let mut outputs: Vec<_> = outputs.iter_mut().map(RawViewMut::host_bytes).collect();
        let mut inputs = Vec::new();
        for (position, input) in self.inputs().enumerate() {
            if executable.targets().contains(&position) {
                // SAFETY: the turn is ours, and it was given only if no other tensor shares these bytes.
                outputs.push(unsafe { input.lent_bytes() });
                inputs.push(&[][..]);
            } else {
                inputs.push(input.host_bytes()?);
            }
        }
        let reals: Vec<_> = self.reals().collect();
        (executable.run_marked(&inputs, &mut outputs, (ready.ints(), &reals), mark)).map_err(
            |failure| match failure {
                Failure::Fault(check, report) => self.fault(&faults[check], report),
                Failure::OutOfMemory(bytes) => Error::OutOfMemory {
                    device: CPU.to_string(),
                    bytes,
                },
            },
        )
    }

    fn fault(&self, check: &Check, report: i64) -> Error {
        let bound = check.bound.zip(Bound::of(self).ok());
        let bound = bound.map_or(0, |(size, call)| {
            call.program().graph.at_launch(size, &call.ints)
        });
        Error::fault(
            self.decl.name(),
            Check::describe(&check.message, [report, bound]),
        )
    }

    /// The addresses of the inputs, for their alignment alone; none on the CPU.
    pub(super) fn addresses_at_rest(&self) -> Result<Vec<u64>> {
        let Some(stream) = &self.device(&[])?.stream else {
            return Ok(Vec::new());
        };
        let (_entered, _turn) = (stream.enter()?, Turn::take(self.inputs())?);
        Ok(self
            .inputs()
            .map(|input| input.address(&mut Vec::new()))
            .collect())
    }

    /// The call's tensors, in the order of the program's inputs.
    pub fn inputs(&self) -> impl Iterator<Item = &RawView<'a>> {
        let given = self.args.iter().filter_map(|arg| match arg {
            Argument::Tensor(view) => Some(view),
            Argument::Value(_) => None,
        });
        let cotangents = (self.steps.iter()).flat_map(|step| step.cotangents.iter().flatten());
        given.chain(cotangents).chain(self.saved())
    }

    fn saved(&self) -> &[RawView<'a>] {
        self.saving.as_ref().map_or(&[], |saving| &saving.given)
    }

    fn scalars(&self) -> impl Iterator<Item = &Value> + Clone {
        self.args.iter().flat_map(|arg| match arg {
            Argument::Tensor(_) => &[],
            Argument::Value(value) => value.scalars(),
        })
    }

    /// The integer arguments, in the order that `bind::Binding` numbers them.
    pub(super) fn ints(&self) -> impl Iterator<Item = i64> + Clone {
        self.scalars().filter_map(|scalar| match *scalar {
            Value::Int(int) => Some(int),
            _ => None,
        })
    }

    /// Those, and then the size of each axis of each input.
    pub(super) fn numbers(&self) -> impl Iterator<Item = i64> {
        let sizes = self.inputs().flat_map(|input| input.shape());
        self.ints().chain(sizes.map(|&size| size as i64))
    }

    /// The real arguments, in the same way.
    pub(super) fn reals(&self) -> impl Iterator<Item = f64> + Clone {
        self.scalars().filter_map(|scalar| match *scalar {
            Value::Real(real) => Some(real),
            _ => None,
        })
    }

    /// The one device of the inputs and of `outputs`; the CPU if there is nothing to go by.
    pub fn device<'s>(&'s self, outputs: &[&'s Device]) -> Result<&'s Device> {
        let tensors = self
            .inputs()
            .map(|input| input.device)
            .chain(outputs.iter().copied());
        let mut devices = tensors.chain(self.device).enumerate();
        let Some((_, first)) = devices.next() else {
            return Ok(&CPU);
        };
        let Some((place, other)) = devices.find(|(_, device)| *device != first) else {
            return Ok(first);
        };
        let params = self.decl.params().iter().zip(&self.args);
        let mut names: Vec<_> = (params.filter(|(_, arg)| matches!(arg, Argument::Tensor(_))))
            .map(|(param, _)| format!("`{}`", param.name))
            .collect();
        let count = self.inputs().count();
        names.resize(count - self.saved().len(), "the cotangent".into());
        names.resize(count, "a saved value".into());
        names.resize(names.len() + outputs.len(), "the output".into());
        names.push("the call".into());
        Err(self.refuse(format!(
            "{} is on {first:?}, but {} is on {other:?}",
            names[0], names[place]
        )))
    }

    pub fn refuse(&self, message: impl ToString) -> Error {
        Error::call(self.decl.name(), message)
    }
}
