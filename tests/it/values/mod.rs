//! Rewrites, derivative rules and quick instructions keep the range and the exactness of a formula.

mod exactness;
mod integers;
mod methods;
mod range;
mod shortcuts;
mod standard;
mod types;

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawTensor;
use opforge::text::Op;
use opforge::{Device, Result};
use opforge_codegen::front::bind::bind;
use opforge_codegen::ir::{Value, oracle};
use opforge_codegen::plan::{self, Plan, Request, Target};
use opforge_codegen::{DType, transform};

use crate::subject::{Lying, reals};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Executor {
    Cpu,
    /// The GPU's kernels, with every instruction exact.
    Interpreter,
    Gpu,
}

/// Makes a test for each executor of each function that takes one.
macro_rules! on_each_executor {
    ($($check:ident),* $(,)?) => {$(
        mod $check {
            use crate::values::Executor;

            #[test]
            fn cpu() -> opforge::Result<()> {
                super::$check(Executor::Cpu)
            }

            #[test]
            fn interpreter() -> opforge::Result<()> {
                super::$check(Executor::Interpreter)
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> opforge::Result<()> {
                super::$check(Executor::Gpu)
            }
        }
    )*};
}
use on_each_executor;

/// A call of an op from text.
#[derive(Clone)]
struct Case {
    op: Op,
    settings: Vec<(&'static str, String)>,
    /// One with no name is the cotangent.
    tensors: Vec<(&'static str, DType, Vec<usize>, Vec<Value>)>,
    gradients: Vec<&'static str>,
}

impl Case {
    /// The op `f` of `source`.
    fn new(source: &str) -> Result<Case> {
        Ok(Case::of(Op::parse(&format!("#[op] {source}"), "f")?))
    }

    fn of(op: Op) -> Case {
        Case {
            op,
            settings: Vec::new(),
            tensors: Vec::new(),
            gradients: Vec::new(),
        }
    }

    fn set(mut self, name: &'static str, value: impl ToString) -> Case {
        self.settings.push((name, value.to_string()));
        self
    }

    fn reals(mut self, name: &'static str, dtype: DType, shape: &[usize], values: &[f64]) -> Case {
        let values = values.iter().map(|&x| Value::Real(x).stored(dtype));
        let values = values.cycle().take(shape.iter().product()).collect();
        self.tensors.push((name, dtype, shape.to_vec(), values));
        self
    }

    fn ints(mut self, name: &'static str, dtype: DType, values: &[i64]) -> Case {
        let elements = values.iter().copied().map(Value::Int).collect();
        (self.tensors).push((name, dtype, vec![values.len()], elements));
        self
    }

    fn gradients(mut self, of: &[&'static str]) -> Case {
        self.gradients = of.to_vec();
        self
    }

    /// The same values in `f64`, for which the ends of the other types are nothing special.
    fn widened(mut self) -> Case {
        for (_, dtype, ..) in self.tensors.iter_mut().filter(|tensor| tensor.1.is_float()) {
            *dtype = DType::F64;
        }
        self
    }

    fn with_call<R>(&self, device: &Device, work: impl FnOnce(RawCall) -> Result<R>) -> Result<R> {
        let mut stored = Vec::new();
        for (_, dtype, shape, values) in &self.tensors {
            let mut bytes = Vec::new();
            (values.iter()).for_each(|value| value.encode(*dtype, &mut bytes));
            stored.push(RawTensor::from_bytes(device, *dtype, shape, &bytes)?);
        }
        let mut arguments = self.op.arguments();
        for (name, value) in &self.settings {
            arguments = arguments.set(name, value);
        }
        for ((name, ..), tensor) in self.tensors.iter().zip(&stored) {
            arguments = match *name {
                "" => arguments.raw_cotangent(0, tensor.view()),
                _ => arguments.raw_tensor(name, tensor.view()),
            };
        }
        work(match self.gradients[..] {
            [] => arguments.raw_call()?,
            _ => arguments.raw_gradients(&self.gradients)?,
        })
    }

    fn plan(&self) -> Result<Plan> {
        self.with_call(&Device::cpu(), |call| call.plan(Some(Target::typical(90))))
    }

    /// The results, or the message of a fault. The tensors must have been given in the op's order.
    fn outcome(&self, executor: Executor) -> Result<std::result::Result<Vec<Vec<Value>>, String>> {
        let device = match executor {
            Executor::Gpu => crate::runtime::own_stream()?,
            _ => Device::cpu(),
        };
        self.with_call(&device, |call| {
            if executor == Executor::Interpreter {
                return self.interpret(&call);
            }
            let read = |outputs: Vec<RawTensor>| outputs.iter().map(elements).collect();
            let results = call.run().and_then(read);
            device.take_fault();
            Ok(results.map_err(|error| error.to_string()))
        })
    }

    fn interpret(&self, call: &RawCall) -> Result<std::result::Result<Vec<Vec<Value>>, String>> {
        let binding = call.binding();
        let program = transform::prepare(bind(call.decl, &binding).unwrap()).unwrap();
        let dense = |dtype, shape: &[usize]| Lying::Dense.layout(dtype, shape);
        let outputs = call.output_types()?;
        let request = Request {
            target: Target::typical(90),
            inputs: call.inputs().map(|x| dense(x.dtype(), x.shape())).collect(),
            outputs: outputs.iter().map(|y| dense(y.dtype, &y.shape)).collect(),
            accumulate: false,
            generic: false,
            tf32: false,
            choice: None,
        };
        let arguments = oracle::Arguments {
            tensors: self.tensors.iter().map(|tensor| tensor.3.clone()).collect(),
            ints: Vec::new(),
            reals: binding.reals().collect(),
        };
        let outcome = plan::interpret(&program, &request, &arguments).unwrap();
        Ok(outcome
            .faults
            .into_iter()
            .next()
            .map_or(Ok(outcome.outputs), Err))
    }

    fn run(&self, executor: Executor) -> Result<Vec<Vec<f64>>> {
        Ok(reals(&self.outcome(executor)?.unwrap()))
    }
}

fn elements(tensor: &RawTensor) -> Result<Vec<Value>> {
    let (dtype, bytes) = (tensor.view().dtype(), tensor.view().read::<u8>()?);
    Ok(Vec::from_iter(
        bytes
            .chunks(dtype.size())
            .map(|bytes| Value::decode(dtype, bytes)),
    ))
}

/// Each element must be within `tolerance` of its own size plus the mean size.
#[track_caller]
fn assert_close(found: &[Vec<f64>], expected: &[Vec<f64>], tolerance: f64, context: &str) {
    assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    for (result, (found, expected)) in found.iter().zip(expected).enumerate() {
        let typical: f64 = expected
            .iter()
            .map(|x| x.abs() / expected.len() as f64)
            .sum();
        assert!(
            typical > 0.0 && typical.is_finite(),
            "{context} shows nothing"
        );
        for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert!(
                (found - expected).abs() <= tolerance * expected.abs() + tolerance * typical,
                "{context}: element {at} of result {result} is {found:e}, not {expected:e}"
            );
        }
    }
}

/// Values that vary, from `scale` to twice that.
fn around(scale: f64) -> Vec<f64> {
    (0..23)
        .map(|at| scale * (1.0 + (at * 7 % 23) as f64 / 23.0))
        .collect()
}

/// Values of both signs, within `scale` of zero.
fn within(scale: f64) -> Vec<f64> {
    (1..30).map(|at| scale * f64::from(at * at).sin()).collect()
}
