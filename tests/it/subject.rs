//! A call of one of the ops in an `ops.txt`, from a line such as `matmul x=64,32 w=32,48`.

use std::sync::Arc;

use opforge::__private::runtime::call::{Options, RawCall, Saving};
use opforge::__private::runtime::raw::{RawTensor, RawView};
use opforge::__private::{dtype_of, untyped};
use opforge::text::Op;
use opforge::{Device, Float, Result, Tensor, bf16, f16};
use opforge_codegen::DType;
use opforge_codegen::front::bind::bind;
use opforge_codegen::front::decl::{Elem, ParamKind};
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{Program, Value};
use opforge_codegen::plan::{self, Layout, Request, Target};
use opforge_codegen::transform;

const OPS: [&str; 5] = [
    include_str!("chains/ops.txt"),
    include_str!("training/ops.txt"),
    include_str!("contraction/ops.txt"),
    include_str!("lowbit/ops.txt"),
    include_str!("../../benches/ops.txt"),
];

pub trait Real: Float + Into<f64> {
    fn of(value: f64) -> Self;
}

macro_rules! reals {
    ($($type:ty: $of:expr),*) => {$(
        impl Real for $type {
            fn of(value: f64) -> Self {
                $of(value)
            }
        }
    )*};
}

reals!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |value| value as f32, f64: f64::from);

/// How every float tensor of a call lies in memory.
#[derive(Clone, Copy, Debug, Default)]
pub enum Lying {
    #[default]
    Dense,
    /// The second axis runs fastest.
    ChannelsLast,
    /// Rows with a gap after each, from an odd address.
    Padded,
}

impl Lying {
    /// The strides, the offset, and the elements that the memory must hold.
    fn place(self, shape: &[usize]) -> (Vec<usize>, usize, usize) {
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        if let (Lying::ChannelsLast, 3..) = (self, shape.len()) {
            axes[..shape.len() - 1].rotate_right(1);
        }
        let gap = usize::from(matches!(self, Lying::Padded));
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for axis in axes {
            strides[axis] = span;
            span = span * shape[axis] + gap;
        }
        (strides, gap, gap + span)
    }

    pub fn layout(self, dtype: DType, shape: &[usize]) -> Layout {
        let lying = if dtype.is_float() && dtype.size() > 1 {
            self
        } else {
            Lying::Dense
        };
        let (strides, offset, _) = lying.place(shape);
        Layout {
            at_launch: Vec::new(),
            strides: strides.into_iter().map(|stride| stride as i64).collect(),
            alignment: if offset == 0 { 16 } else { dtype.size() },
        }
    }

    /// Memory that holds `values`, and NaN in its gaps.
    fn store<T: Real>(self, device: &Device, shape: &[usize], values: &[f64]) -> Result<Tensor<T>> {
        let (strides, offset, capacity) = self.place(shape);
        let mut memory = vec![T::of(f64::NAN); capacity];
        for (mut position, &value) in values.iter().enumerate() {
            let mut address = offset;
            for (size, stride) in shape.iter().zip(&strides).rev() {
                address += position % size * stride;
                position /= size;
            }
            memory[address] = T::of(value);
        }
        Tensor::from_slice(device, &memory, &[capacity])
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Setting {
    pub options: Options,
    pub lying: Lying,
    /// Add the results to outputs that hold ones.
    pub accumulate: bool,
}

pub struct Subject {
    op: Arc<Op>,
    line: &'static str,
    /// The tensors' names and shapes. That of a cotangent comes last, with no name.
    tensors: Vec<(&'static str, Vec<usize>)>,
    /// Row-major. They start as small integers, whose sums are exact in any order and any dtype.
    pub values: Vec<Vec<f64>>,
}

impl Subject {
    /// The forward pass, and the gradients of all of its float tensors.
    pub fn passes(line: &'static str) -> Result<[Subject; 2]> {
        Ok(Subject::shapes_only(line)?.map(Subject::filled))
    }

    /// The same with no values, to plan with.
    pub fn shapes_only(line: &'static str) -> Result<[Subject; 2]> {
        let name = line.split(' ').next().unwrap();
        let source = OPS.iter().find(|ops| ops.contains(&format!("fn {name}<")));
        let op = Arc::new(Op::parse(source.unwrap(), name)?);
        let mut tensors = Vec::new();
        for (name, text) in settings(line) {
            let param = op.decl().params().iter().find(|param| param.name == name);
            if matches!(param.unwrap().kind, ParamKind::Tensor(_)) {
                tensors.push((name, text.split(',').map(|n| n.parse().unwrap()).collect()));
            }
        }
        let forward = Subject::new(op.clone(), line, tensors.clone());
        let outputs = forward.planned(DType::F32)?.output_types()?;
        tensors.push(("", outputs[0].shape.clone()));
        Ok([forward, Subject::new(op, line, tensors)])
    }

    fn new(op: Arc<Op>, line: &'static str, tensors: Vec<(&'static str, Vec<usize>)>) -> Subject {
        Subject {
            op,
            line,
            tensors,
            values: Vec::new(),
        }
    }

    fn filled(mut self) -> Subject {
        let mut state = 1_u64;
        let mut next = |_| {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            ((state >> 33) % 7) as f64 - 3.0
        };
        let fill = |(name, shape): &(&str, Vec<usize>)| {
            // Integers serve as ids and as bounds.
            let shift = if fixed_type(&self.op, name).is_some() {
                3.0
            } else {
                0.0
            };
            let values = (0..shape.iter().product()).map(&mut next);
            values.map(|value| value + shift).collect()
        };
        self.values = self.tensors.iter().map(fill).collect();
        self
    }

    /// Parts the ties among the floats. They stay exact in every dtype, though their sums do not.
    pub fn add_fractions(&mut self) {
        for ((name, _), values) in self.tensors.iter().zip(&mut self.values) {
            if fixed_type(&self.op, name).is_none() {
                for (at, value) in values.iter_mut().enumerate() {
                    *value = *value / 2.0 + (at * 19 % 31) as f64 / 64.0;
                }
            }
        }
    }

    /// Gives the tensor of this name, if there is one, a value for each position.
    pub fn set(&mut self, name: &str, value: impl Fn(usize) -> usize) {
        self.set_values(name, |at| value(at) as f64);
    }

    pub fn set_values(&mut self, name: &str, value: impl Fn(usize) -> f64) {
        if let Some(place) = self.tensors.iter().position(|tensor| tensor.0 == name) {
            let positions = 0..self.values[place].len();
            self.values[place] = positions.map(value).collect();
        }
    }

    fn call<'a>(&'a self, views: Vec<RawView<'a>>) -> Result<RawCall<'a>> {
        let mut arguments = self.op.arguments();
        let mut names: Vec<&str> = self.tensors.iter().map(|tensor| tensor.0).collect();
        for (name, text) in settings(self.line).filter(|(name, _)| !names.contains(name)) {
            arguments = arguments.set(name, text);
        }
        for (&name, view) in names.iter().zip(views) {
            arguments = match name {
                "" => arguments.raw_cotangent(0, view),
                _ => arguments.raw_tensor(name, view),
            };
        }
        names.retain(|name| fixed_type(&self.op, name).is_none());
        match names.pop_if(|name| name.is_empty()) {
            Some(_) => arguments.raw_gradients(&names),
            None => arguments.raw_call(),
        }
    }

    /// The call on dense tensors that have no elements, to plan with.
    pub fn planned(&self, dtype: DType) -> Result<RawCall<'_>> {
        let views = self.tensors.iter().map(|(name, shape)| {
            RawView::placeholder(fixed_type(&self.op, name).unwrap_or(dtype), shape)
        });
        self.call(views.collect::<Result<_>>()?)
    }

    /// The op as it is declared, and its inputs.
    pub fn program(&self, dtype: DType) -> Result<(Program, Arguments)> {
        let call = self.planned(dtype)?;
        let binding = call.binding();
        let of_input = |(input, values): (&RawView, &Vec<f64>)| {
            values
                .iter()
                .map(|&value| typed(input.dtype(), value))
                .collect()
        };
        let arguments = Arguments {
            tensors: call.inputs().zip(&self.values).map(of_input).collect(),
            ints: Vec::new(),
            reals: binding.reals().collect(),
        };
        Ok((bind(call.decl, &binding).unwrap(), arguments))
    }

    /// The oracle's results in `f64`.
    pub fn expected(&self) -> Result<Vec<Vec<f64>>> {
        let (program, arguments) = self.program(DType::F64)?;
        Ok(reals(&oracle::run(&program, &arguments).outputs))
    }

    /// What the planner is asked for this call on a typical sm_90, or on an `older_arch` of any age.
    pub fn request(&self, dtype: DType, setting: Setting) -> Result<Request> {
        let (call, options) = (self.planned(dtype)?, setting.options);
        let layout = |dtype, shape: &[usize]| setting.lying.layout(dtype, shape);
        let outputs = call.output_types()?;
        let mut target = Target::typical(options.older_arch.unwrap_or(90));
        target.multiprocessors = options.multiprocessors.unwrap_or(target.multiprocessors);
        Ok(Request {
            target,
            inputs: Vec::from_iter(call.inputs().map(|x| layout(x.dtype(), x.shape()))),
            outputs: Vec::from_iter(outputs.iter().map(|y| layout(y.dtype, &y.shape))),
            accumulate: setting.accumulate,
            generic: options.generic.unwrap_or(false),
            tf32: options.tf32,
            choice: options.choice,
        })
    }

    /// `setting` with each choice whose plan is explained with `words`, from the best-rated down.
    pub fn schedules(
        &self,
        dtype: DType,
        mut setting: Setting,
        words: &'static str,
    ) -> Result<impl Iterator<Item = Setting>> {
        let program = transform::prepare(self.program(dtype)?.0).unwrap();
        let mut request = self.request(dtype, setting)?;
        let mut choices = 1;
        Ok((0..)
            .map_while(move |choice| {
                (request.choice, setting.options.choice) = (Some(choice), Some(choice));
                let plan = (choice < choices).then(|| plan::plan(&program, &request).unwrap())?;
                choices = plan.choices;
                Some(plan.explanation.contains(words).then_some(setting))
            })
            .flatten())
    }

    /// The results of the interpreted kernels, or what is wrong with those.
    pub fn interpreted(
        &self,
        dtype: DType,
        setting: Setting,
    ) -> Result<std::result::Result<Vec<Vec<f64>>, String>> {
        let (program, arguments) = self.program(dtype)?;
        let program = transform::prepare(program).unwrap();
        let found = plan::interpret(&program, &self.request(dtype, setting)?, &arguments);
        Ok(found.map(|found| reals(&found.outputs)))
    }

    /// Describes the first result of the interpreted kernels that is not exactly as expected.
    pub fn interpreted_mismatch(
        &self,
        dtype: DType,
        setting: Setting,
        expected: &[Vec<f64>],
    ) -> Result<Option<String>> {
        let start = f64::from(u8::from(setting.accumulate));
        let rounded = |values: &Vec<f64>| values.iter().map(|x| dtype.round(x + start)).collect();
        let expected: Vec<Vec<f64>> = expected.iter().map(rounded).collect();
        let fault = match self.interpreted(dtype, setting)? {
            Ok(found) => first_difference(&found, &expected),
            Err(fault) => Some(fault),
        };
        Ok(fault.map(|fault| self.describe(dtype, setting, &fault)))
    }

    pub fn describe(&self, dtype: DType, setting: Setting, fault: &str) -> String {
        let (line, tensors) = (self.line, self.tensors.len());
        format!("{line} ({tensors} tensors) in {dtype}, {setting:?}: {fault}")
    }

    /// As [`Subject::run`] for gradients, by way of a call that saves values. Also gives its outputs.
    pub fn run_step<T: Real>(&self, device: &Device) -> Result<[Vec<Vec<f64>>; 2]> {
        let tensors = self.tensors.iter().zip(&self.values);
        let tensors = tensors.map(|((name, shape), values)| {
            let dtype = fixed_type(&self.op, name).unwrap_or(dtype_of::<T>());
            dense(device, dtype, shape, values)
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let gradients = self.call(tensors.iter().map(RawTensor::view).collect())?;
        let forward = saving(&gradients, false);
        let results = forward.run()?;
        let gradients = given(&gradients, &forward, results.iter().map(RawTensor::view))?.run()?;
        let read = |tensor: &RawTensor| {
            let values = tensor.view().read::<T>()?;
            Ok(values.into_iter().map(T::into).collect())
        };
        let outputs = results[..self.op.decl().outputs().len()].iter().map(read);
        Ok([
            outputs.collect::<Result<_>>()?,
            gradients.iter().map(read).collect::<Result<_>>()?,
        ])
    }

    pub fn run<T: Real>(&self, device: &Device, setting: Setting) -> Result<Vec<Vec<f64>>> {
        let lying = setting.lying;
        let (mut floats, mut integers) = (Vec::new(), Vec::new());
        for ((name, shape), values) in self.tensors.iter().zip(&self.values) {
            let Some(dtype) = fixed_type(&self.op, name) else {
                floats.push(lying.store::<T>(device, shape, values)?);
                continue;
            };
            integers.push(dense(device, dtype, shape, values)?);
        }
        let (mut floats, mut integers) = (floats.iter(), integers.iter());
        let views = self.tensors.iter().map(|(name, shape)| {
            if fixed_type(&self.op, name).is_some() {
                return Ok(integers.next().unwrap().view());
            }
            let (strides, offset, _) = lying.place(shape);
            let memory = floats.next().unwrap().view();
            Ok(untyped(memory.as_strided(shape, &strides, offset)?))
        });
        let mut call = self.call(views.collect::<Result<_>>()?)?;
        call.options = setting.options;

        let mut outputs = Vec::new();
        for output in call.output_types()? {
            let start = if setting.accumulate { 1.0 } else { f64::NAN };
            let values = vec![start; output.shape.iter().product()];
            outputs.push((
                lying.store::<T>(device, &output.shape, &values)?,
                output.shape,
            ));
        }
        let views = outputs.iter_mut().map(|(memory, shape)| {
            let (strides, offset, _) = lying.place(shape);
            Ok(memory
                .view_mut()
                .as_strided(shape, &strides, offset)?
                .into_raw())
        });
        call.run_into(&mut views.collect::<Result<Vec<_>>>()?, setting.accumulate)?;
        let read = |(memory, shape): &(Tensor<T>, Vec<usize>)| {
            let (strides, offset, capacity) = lying.place(shape);
            let values = memory
                .view()
                .as_strided(shape, &strides, offset)?
                .to_vec()?;
            let nans = |values: &[T]| values.iter().filter(|&&x| x.into().is_nan()).count();
            let gaps = nans(&memory.to_vec()?) - nans(&values);
            assert_eq!(
                gaps,
                capacity - values.len(),
                "{}: a gap was written",
                self.line
            );
            Ok(values.into_iter().map(T::into).collect())
        };
        outputs.iter().map(read).collect()
    }

    /// Describes the first result of [`Subject::run`] that is not exactly as expected.
    pub fn mismatch<T: Real>(
        &self,
        device: &Device,
        setting: Setting,
        expected: &[Vec<f64>],
    ) -> Result<Option<String>> {
        let start = f64::from(u8::from(setting.accumulate));
        let rounded = |values: &Vec<f64>| values.iter().map(|x| T::of(x + start).into()).collect();
        let expected: Vec<Vec<f64>> = expected.iter().map(rounded).collect();
        let difference = first_difference(&self.run::<T>(device, setting)?, &expected);
        Ok(difference.map(|difference| self.describe(dtype_of::<T>(), setting, &difference)))
    }
}

fn dense(device: &Device, dtype: DType, shape: &[usize], values: &[f64]) -> Result<RawTensor> {
    let mut bytes = Vec::new();
    for &value in values {
        typed(dtype, value).encode(dtype, &mut bytes);
    }
    RawTensor::from_bytes(device, dtype, shape, &bytes)
}

fn typed(dtype: DType, value: f64) -> Value {
    match dtype.is_float() {
        true => Value::Real(value),
        false => Value::Int(value as i64),
    }
}

/// The forward call that saves values for a call of first `gradients`.
pub fn saving<'a>(gradients: &RawCall<'a>, everything: bool) -> RawCall<'a> {
    let mut forward = gradients.clone();
    forward.saving = Some(Saving {
        inputs: forward.steps.remove(0).inputs,
        everything,
        given: Vec::new(),
    });
    forward
}

/// `gradients`, given those of the `results` of `forward` that it has saved.
pub fn given<'a>(
    gradients: &RawCall<'a>,
    forward: &RawCall<'a>,
    results: impl Iterator<Item = RawView<'a>>,
) -> Result<RawCall<'a>> {
    let (results, mut call) = (Vec::from_iter(results), gradients.clone());
    let given = Vec::from_iter(
        forward
            .summary()?
            .saved()
            .iter()
            .map(|&at| results[at].clone()),
    );
    call.saving = forward
        .saving
        .clone()
        .map(|saving| Saving { given, ..saving });
    Ok(call)
}

/// That of a tensor of integers or 8-bit floats, which is the same in a call of any dtype.
fn fixed_type(op: &Op, name: &str) -> Option<DType> {
    let param = op.decl().params().iter().find(|param| param.name == name)?;
    match &param.kind {
        ParamKind::Tensor(tensor) => match tensor.elem {
            Elem::Fixed(dtype) if !dtype.is_float() || dtype.size() == 1 => Some(dtype),
            _ => None,
        },
        _ => None,
    }
}

fn settings(line: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    line.split(' ').filter_map(|word| word.split_once('='))
}

pub fn reals(outputs: &[Vec<Value>]) -> Vec<Vec<f64>> {
    let reals = |values: &Vec<Value>| values.iter().map(|value| value.real()).collect();
    outputs.iter().map(reals).collect()
}

pub fn first_difference(found: &[Vec<f64>], expected: &[Vec<f64>]) -> Option<String> {
    assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    let mut outputs = found.iter().zip(expected).enumerate();
    outputs.find_map(|(output, (found, expected))| {
        let differs = |&at: &usize| {
            found[at] != expected[at] && !(found[at].is_nan() && expected[at].is_nan())
        };
        let at = (0..found.len()).find(differs)?;
        let count = (0..found.len()).filter(differs).count();
        Some(format!(
            "element {at} of result {output} is {}, not {}; {count} of {} differ",
            found[at],
            expected[at],
            found.len()
        ))
    })
}
