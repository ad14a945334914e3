//! Runs a case on each executor, with random layouts and schedules.

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::__private::runtime::raw::{RawView, RawViewMut};
use opforge::__private::{untyped, untyped_mut};
use opforge::{Device, Element, Tensor, bf16, f16};
use opforge_codegen::DType;
use opforge_codegen::front::bind::TensorType;
use opforge_codegen::ir::{Graph, Program, Source, TensorId, Value};
use opforge_codegen::plan::{self, Layout, Request, Target};

use super::case::Case;
use super::rng::Rng;
use crate::subject::{given, saving};

/// Where the elements of a tensor lie in a larger buffer.
struct Placement {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    capacity: usize,
}

impl Placement {
    /// Half are dense. The others have their axes in any order, with gaps and an offset.
    fn random(rng: &mut Rng, shape: &[usize]) -> Placement {
        let most_gap = rng.int(0, 1);
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        axes.rotate_left((most_gap * rng.int(0, shape.len().max(1) as i64 - 1)) as usize);
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for axis in axes {
            strides[axis] = span + (rng.int(0, most_gap) * rng.int(0, 2)) as usize;
            span = strides[axis] * shape[axis];
        }
        let offset = rng.int(0, 2 * most_gap) as usize;
        Placement {
            shape: shape.to_vec(),
            strides,
            offset,
            capacity: offset + span,
        }
    }

    /// The address of each element, in row-major order.
    fn addresses(&self) -> Vec<usize> {
        let axes = self.shape.iter().zip(&self.strides);
        axes.fold(vec![self.offset], |starts, (&size, &stride)| {
            let along = |start: usize| (0..size).map(move |at| start + at * stride);
            starts.into_iter().flat_map(along).collect()
        })
    }

    /// Adds its strides to the launch-time integers.
    fn layout(&self, graph: &Graph, tensor: TensorId, ints: &mut Vec<i64>) -> Layout {
        let (first, size) = (ints.len() as u32, graph.tensor(tensor).dtype.size());
        ints.extend(self.strides.iter().map(|&stride| stride as i64));
        Layout {
            alignment: 1 << ((self.offset * size) | 16).trailing_zeros(),
            ..Layout::of_class(graph, tensor, [&self.shape, &self.strides], first)
        }
    }
}

/// The best schedule, and then others.
fn random_choice(rng: &mut Rng, attempt: usize) -> Option<usize> {
    (attempt > 0).then(|| rng.int(1, 12) as usize)
}

fn random_request(
    rng: &mut Rng,
    case: &Case,
    (program, ints): (&Program, &mut Vec<i64>),
    attempt: usize,
) -> Request {
    let graph = &program.graph;
    let is_input = |&id: &TensorId| matches!(graph.tensor(id).source, Source::Input(_));
    let inputs = (case.types.iter()).zip(graph.tensor_ids().filter(is_input));
    let outputs = (case.results.iter().map(|(ty, _)| ty)).zip(program.outputs.iter().copied());
    let mut layout = |(ty, tensor): (&TensorType, TensorId)| {
        Placement::random(rng, &ty.shape).layout(graph, tensor, ints)
    };
    Request {
        inputs: inputs.map(&mut layout).collect(),
        outputs: outputs.map(layout).collect(),
        target: Target::typical(rng.pick(&[75, 90])),
        accumulate: rng.one_in(4) && case.can_accumulate(),
        generic: rng.one_in(3),
        tf32: false,
        choice: random_choice(rng, attempt),
    }
}

/// Interprets the kernel IR, which also checks bounds, alignment and races.
pub fn check_kernels(case: &Case) {
    let (program, mut arguments) = case.prepared();
    let rng = &mut Rng(case.seed);
    for attempt in 0..2 {
        let request = random_request(rng, case, (&program, &mut arguments.ints), attempt);
        let outcome = plan::interpret(&program, &request, &arguments);
        let outcome = outcome.unwrap_or_else(|why| case.fail(format!("{why}\n{request:?}")));
        if let Some(fault) = outcome.faults.first() {
            case.fail(fault);
        }
        case.check(
            &format!("{request:?}"),
            &outcome.outputs,
            request.accumulate,
        );
    }
}

pub fn check_compiles(case: &Case) {
    let (program, mut arguments) = case.prepared();
    let problem = (&program, &mut arguments.ints);
    let request = random_request(&mut Rng(case.seed), case, problem, case.seed as usize % 2);
    let plan = plan::plan(&program, &request).unwrap_or_else(|why| case.fail(why));
    assert!(!plan.launches.is_empty());
    for launch in &plan.launches {
        let image = Nvrtc::get().and_then(|nvrtc| nvrtc.image(launch, request.target.arch));
        image.unwrap_or_else(|error| case.fail(format!("{error}\n{}", launch.source)));
    }
}

/// A Rust type that the values of a case can be kept in.
trait Stored: Element {
    /// What lies between the elements, and in results that are yet to be written.
    const FILLER: Value;
    fn from_value(value: Value) -> Self;
    fn to_value(self) -> Value;
}

macro_rules! stored {
    ($kind:ident($filler:expr): $($type:ty: $from:expr),*) => {$(
        impl Stored for $type {
            const FILLER: Value = Value::$kind($filler);

            fn from_value(value: Value) -> Self {
                $from(value)
            }

            fn to_value(self) -> Value {
                Value::$kind(self.into())
            }
        }
    )*};
}

stored!(Real(f64::NAN):
    f16: |x: Value| f16::from_f64(x.real()),
    bf16: |x: Value| bf16::from_f64(x.real()),
    f32: |x: Value| x.real() as f32,
    f64: Value::real
);
stored!(Int(77):
    i8: |x: Value| x.int() as i8,
    u8: |x: Value| x.int() as u8,
    i16: |x: Value| x.int() as i16,
    u16: |x: Value| x.int() as u16,
    i32: |x: Value| x.int() as i32,
    u32: |x: Value| x.int() as u32,
    i64: Value::int
);

/// A tensor of any type on a device, placed in a larger buffer.
trait Strided {
    fn view(&self) -> RawView<'_>;
    fn view_mut(&mut self) -> RawViewMut<'_>;
    /// The elements, provided that the gaps are as they were.
    fn read(&self, case: &Case) -> Vec<Value>;
}

impl<T: Stored> Strided for (Tensor<T>, Placement) {
    fn view(&self) -> RawView<'_> {
        let (buffer, at) = self;
        let view = buffer.view().as_strided(&at.shape, &at.strides, at.offset);
        untyped(view.unwrap())
    }

    fn view_mut(&mut self) -> RawViewMut<'_> {
        let (buffer, at) = self;
        let view = (buffer.view_mut()).as_strided(&at.shape, &at.strides, at.offset);
        untyped_mut(view.unwrap())
    }

    fn read(&self, case: &Case) -> Vec<Value> {
        let memory = self.0.to_vec().unwrap_or_else(|error| case.fail(error));
        let mut memory: Vec<Value> = memory.into_iter().map(T::to_value).collect();
        let take = |address: usize| std::mem::replace(&mut memory[address], T::FILLER);
        let values = self.1.addresses().into_iter().map(take).collect();
        if !(memory.iter()).all(|&gap| gap == T::FILLER || gap.real().is_nan()) {
            case.fail("something was written between the elements of a result");
        }
        values
    }
}

/// `values` are the first elements.
fn place(rng: &mut Rng, device: &Device, ty: &TensorType, values: &[Value]) -> Box<dyn Strided> {
    fn typed<T: Stored>(device: &Device, at: Placement, values: &[Value]) -> Box<dyn Strided> {
        let mut memory = vec![T::from_value(T::FILLER); at.capacity];
        for (address, &value) in at.addresses().into_iter().zip(values) {
            memory[address] = T::from_value(value);
        }
        let buffer = Tensor::from_slice(device, &memory, &[memory.len()]).unwrap();
        Box::new((buffer, at))
    }
    let typed = match ty.dtype {
        DType::F16 => typed::<f16>,
        DType::BF16 => typed::<bf16>,
        DType::F32 => typed::<f32>,
        DType::F64 => typed::<f64>,
        DType::I8 => typed::<i8>,
        DType::U8 => typed::<u8>,
        DType::I32 => typed::<i32>,
        DType::U32 => typed::<u32>,
        DType::I64 => typed::<i64>,
        DType::I16 => typed::<i16>,
        DType::U16 => typed::<u16>,
        other => unreachable!("no random op has {other}"),
    };
    typed(device, Placement::random(rng, &ty.shape), values)
}

/// Calls the op or its derivative through the runtime.
pub fn check_device(case: &Case, device: &Device, attempts: usize) {
    let rng = &mut Rng(case.seed);
    for attempt in 0..attempts {
        let inputs = case.types.iter().zip(&case.tensors);
        let inputs = Vec::from_iter(inputs.map(|(ty, values)| place(rng, device, ty, values)));
        let accumulate = rng.one_in(4) && case.can_accumulate();
        let mut outputs = Vec::from_iter(case.results.iter().map(|(ty, elements)| {
            let ones = vec![Value::Real(1.0); elements.len() * usize::from(accumulate)];
            place(rng, device, ty, &ones)
        }));
        let mut call = case.call(&Vec::from_iter(inputs.iter().map(|input| input.view())));
        call.options.choice = random_choice(rng, attempt);
        call.options.generic = Some(rng.one_in(3));
        let mut views = Vec::from_iter(outputs.iter_mut().map(|output| output.view_mut()));
        (call.run_into(&mut views, accumulate)).unwrap_or_else(|error| case.fail(error));
        let found: Vec<_> = outputs.iter().map(|output| output.read(case)).collect();
        let what = format!("{:?}, adding: {accumulate}", call.options);
        case.check(&what, &found, accumulate);
    }
}

/// Saves all that can be, and gives it to the gradients. Returns how many values that is.
pub fn check_step(forward: &Case, backward: &Case, device: &Device) -> usize {
    let rng = &mut Rng(forward.seed);
    let inputs = backward.types.iter().zip(&backward.tensors);
    let inputs = Vec::from_iter(inputs.map(|(ty, values)| place(rng, device, ty, values)));
    let gradients = backward.call(&Vec::from_iter(inputs.iter().map(|input| input.view())));
    let mut run = |case: &Case, call: &RawCall| {
        let types = call.output_types().unwrap_or_else(|error| case.fail(error));
        let mut results = Vec::from_iter(types.iter().map(|ty| place(rng, device, ty, &[])));
        let mut views = Vec::from_iter(results.iter_mut().map(|result| result.view_mut()));
        (call.run_into(&mut views, false)).unwrap_or_else(|error| case.fail(error));
        let found = results[..case.results.len()].iter();
        case.check(
            "saving",
            &Vec::from_iter(found.map(|y| y.read(case))),
            false,
        );
        results
    };
    let saving = saving(&gradients, true);
    let results = run(forward, &saving);
    let call = given(
        &gradients,
        &saving,
        results.iter().map(|result| result.view()),
    )
    .unwrap();
    run(backward, &call);
    call.saving.map_or(0, |saving| saving.given.len())
}
