//! Runs a case on each executor, with random layouts and schedules.

use opforge::__private::Tune;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::text::Op;
use opforge::{Device, Element, Tensor, View, bf16, f16};
use opforge_codegen::DType;
use opforge_codegen::ir::{Program, Value};
use opforge_codegen::plan::{self, Layout, Request, Target};

use super::case::Case;
use super::generate::Rng;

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
        axes.rotate_left((most_gap * rng.int(0, shape.len() as i64 - 1)) as usize);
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

    fn layout(&self, dtype: DType) -> Layout {
        Layout {
            strides: self.strides.iter().map(|&stride| stride as i64).collect(),
            alignment: 1 << ((self.offset * dtype.size()) | 16).trailing_zeros(),
        }
    }
}

fn output_shapes(program: &Program) -> Vec<Vec<usize>> {
    let shapes = program
        .outputs
        .iter()
        .map(|&id| &program.graph.tensor(id).shape);
    let sizes = |shape: &Vec<i64>| shape.iter().map(|&size| size as usize).collect();
    shapes.map(sizes).collect()
}

fn plus_one(results: &[Vec<Value>]) -> Vec<Vec<Value>> {
    let raised = |value: &Value| Value::Real(value.real() + 1.0);
    results
        .iter()
        .map(|result| result.iter().map(raised).collect())
        .collect()
}

/// The best schedule, and then others.
fn random_choice(rng: &mut Rng, attempt: usize) -> Option<usize> {
    (attempt > 0).then(|| rng.int(1, 12) as usize)
}

fn random_request(rng: &mut Rng, case: &Case, program: &Program, attempt: usize) -> Request {
    let mut layout = |shape: &[usize], dtype| Placement::random(rng, shape).layout(dtype);
    let outputs = output_shapes(program);
    Request {
        inputs: case
            .types
            .iter()
            .map(|ty| layout(&ty.shape, ty.dtype))
            .collect(),
        outputs: outputs
            .iter()
            .map(|shape| layout(shape, case.types[0].dtype))
            .collect(),
        target: Target::typical(rng.pick(&[75, 90])),
        accumulate: rng.one_in(4),
        generic: rng.one_in(3),
        tf32: false,
        choice: random_choice(rng, attempt),
    }
}

/// Interprets the kernel IR, which also checks bounds, alignment and races.
pub fn check_kernels(case: &Case) {
    let (program, expected) = (case.prepared(), case.expected());
    let rng = &mut Rng(case.seed);
    for attempt in 0..3 {
        let request = random_request(rng, case, &program, attempt);
        let outcome = plan::interpret(&program, &request, &case.arguments);
        let outcome =
            outcome.unwrap_or_else(|why| case.fail(format!("{why}\n{request:?}\n{program}")));
        assert_eq!(outcome.faults, [""; 0], "seed {}", case.seed);
        let expected = match request.accumulate {
            true => &plus_one(&expected),
            false => &expected,
        };
        case.assert_close(&format!("{request:?}"), &outcome.outputs, expected);
    }
}

pub fn check_compiles(case: &Case) {
    let program = case.prepared();
    let request = random_request(&mut Rng(case.seed), case, &program, case.seed as usize % 2);
    let plan = plan::plan(&program, &request).unwrap_or_else(|why| case.fail(why));
    assert!(!plan.launches.is_empty());
    for launch in &plan.launches {
        let image = Nvrtc::get().and_then(|nvrtc| nvrtc.image(launch, request.target.arch));
        image.unwrap_or_else(|error| case.fail(format!("{error}\n{}", launch.source)));
    }
}

/// A Rust type that the values of a case can be kept in.
trait Stored: Element {
    fn from_real(value: f64) -> Self;
    fn to_real(self) -> f64;
}

macro_rules! stored {
    ($($type:ty: $from_real:expr),*) => {$(
        impl Stored for $type {
            fn from_real(value: f64) -> Self {
                $from_real(value)
            }

            fn to_real(self) -> f64 {
                self.into()
            }
        }
    )*};
}

stored!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |x| x as f32, f64: |x| x, i32: |x| x as i32);

/// A strided tensor on a device, with NaN in its gaps.
struct Strided<T: Stored> {
    buffer: Tensor<T>,
    placement: Placement,
}

impl<T: Stored> Strided<T> {
    fn new(rng: &mut Rng, device: &Device, shape: &[usize], values: &[Value]) -> Self {
        let placement = Placement::random(rng, shape);
        let mut memory = vec![T::from_real(f64::NAN); placement.capacity];
        for (address, value) in placement.addresses().into_iter().zip(values) {
            memory[address] = T::from_real(value.real());
        }
        let buffer = Tensor::from_slice(device, &memory, &[memory.len()]).unwrap();
        Strided { buffer, placement }
    }

    fn view(&self) -> View<'_, T> {
        let at = &self.placement;
        (self
            .buffer
            .view()
            .as_strided(&at.shape, &at.strides, at.offset))
        .unwrap()
    }

    fn view_mut(&mut self) -> opforge::ViewMut<'_, T> {
        let at = &self.placement;
        (self
            .buffer
            .view_mut()
            .as_strided(&at.shape, &at.strides, at.offset))
        .unwrap()
    }

    /// The elements, provided that the gaps are as they were.
    fn read(&self, case: &Case) -> Vec<Value> {
        let memory = self
            .buffer
            .to_vec()
            .unwrap_or_else(|error| case.fail(error));
        let mut memory: Vec<f64> = memory.into_iter().map(T::to_real).collect();
        let take = |address: usize| Value::Real(std::mem::replace(&mut memory[address], f64::NAN));
        let values = self.placement.addresses().into_iter().map(take).collect();
        if !memory.iter().all(|gap| gap.is_nan()) {
            case.fail("something was written between the elements of a result");
        }
        values
    }
}

/// Calls the op, or its first gradient, as a user would.
pub fn check_device(case: &Case, device: &Device) {
    match case.types[0].dtype {
        DType::F16 => check_calls::<f16>(case, device),
        DType::BF16 => check_calls::<bf16>(case, device),
        DType::F32 => check_calls::<f32>(case, device),
        _ => check_calls::<f64>(case, device),
    }
}

fn check_calls<T: Stored>(case: &Case, device: &Device) {
    let (op, expected) = (Op::parse(&case.text, "f").unwrap(), case.expected());
    let shapes = output_shapes(&case.program());
    let rng = &mut Rng(case.seed);
    for attempt in 0..2 {
        let inputs = case.types.iter().zip(&case.arguments.tensors);
        let inputs: Vec<Strided<T>> = inputs
            .map(|(ty, values)| Strided::new(rng, device, &ty.shape, values))
            .collect();
        let ids = Strided::<i32>::new(
            rng,
            device,
            &case.types[2].shape,
            &case.arguments.tensors[2],
        );
        let (views, ids): (Vec<_>, _) = (inputs.iter().map(Strided::view).collect(), ids.view());
        let arguments = op.arguments().tensor("x", &views[0]).tensor("w", &views[1]);
        let arguments = arguments.tensor("ids", &ids);

        let accumulate = rng.one_in(4);
        let start = Value::Real(if accumulate { 1.0 } else { f64::NAN });
        let filled = |shape: &Vec<usize>| {
            Strided::<T>::new(rng, device, shape, &vec![start; shape.iter().product()])
        };
        let mut outputs: Vec<_> = shapes.iter().map(filled).collect();
        let (choice, generic) = (random_choice(rng, attempt), Some(rng.one_in(3)));
        macro_rules! run {
            ($call:expr, $destination:expr) => {
                $call.and_then(
                    |call| match (call.choice(choice).generic(generic), accumulate) {
                        (call, true) => call.add_into($destination),
                        (call, false) => call.run_into($destination),
                    },
                )
            };
        }
        let result = match &mut outputs[..] {
            [x, w] => run!(
                (arguments.cotangent(0, &views[3]))
                    .gradients::<(Tensor<T>, Tensor<T>)>(&["x", "w"]),
                (&mut x.view_mut(), &mut w.view_mut())
            ),
            outputs => run!(arguments.call::<Tensor<T>>(), &mut outputs[0].view_mut()),
        };
        result.unwrap_or_else(|error| case.fail(error));
        let found: Vec<_> = outputs.iter().map(|output| output.read(case)).collect();
        let expected = if accumulate {
            &plus_one(&expected)
        } else {
            &expected
        };
        case.assert_close(
            &format!("choice {choice:?}, generic {generic:?}"),
            &found,
            expected,
        );
    }
}
