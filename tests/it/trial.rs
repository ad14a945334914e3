//! A call with random data, and what each executor makes of it.

use opforge::__private::runtime::call::{GradientStep, Options, RawCall};
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::__private::runtime::raw::RawTensor;
use opforge::text::Op;
use opforge::{Device, Result};
use opforge_codegen::front::decl::{Elem, ParamKind};
use opforge_codegen::ir::{Value, oracle};
use opforge_codegen::plan::{self, Plan, Target};
use opforge_codegen::{DType, transform};

use crate::subject::reals;

const OPS: &str = concat!(
    include_str!("state/ops.txt"),
    include_str!("passes/ops.txt")
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Executor {
    /// The op as it is bound, before any pass.
    Oracle,
    Cpu,
    /// The kernels for a GPU of so many multiprocessors, with no GPU.
    Interpreter(u32),
    Gpu(u32),
}

pub const WITHOUT_GPU: [Executor; 3] = [
    Executor::Cpu,
    Executor::Interpreter(132),
    Executor::Interpreter(1),
];
pub const ON_GPU: [Executor; 2] = [Executor::Gpu(132), Executor::Gpu(1)];

#[derive(Clone)]
pub struct Given {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

/// A call of an op in [`OPS`], from a line such as `put cache=9,4 slots=5%9`. A tensor of
/// integers names the number that they stay below.
#[derive(Clone)]
pub struct Trial {
    pub line: String,
    pub op: Op,
    pub settings: Vec<(String, String)>,
    /// The arguments, and then the cotangents of each step.
    pub tensors: Vec<Given>,
    /// For each order of gradient: which results have cotangents, and the places of the inputs.
    pub steps: Vec<(Vec<bool>, Vec<usize>)>,
}

/// The outputs and then the `&mut` parameters, and the message of any fault.
pub type Outcome = (Vec<Vec<f64>>, Option<String>);

/// Numbers in `0..1` with no pattern.
pub fn noise(seed: usize, len: usize) -> impl Iterator<Item = f64> {
    (0..len as u64).map(move |at| {
        let mixed = (at + 1 + ((seed as u64) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f64
            / f64::from(1 << 24)
    })
}

impl Trial {
    /// `float` is the type of the generic tensors.
    pub fn new(line: &str, float: DType) -> Result<Trial> {
        let mut words = line.split(' ');
        let op = Op::parse(OPS, words.next().unwrap())?;
        let (mut settings, mut tensors) = (Vec::new(), Vec::new());
        for (name, text) in words.filter_map(|word| word.split_once('=')) {
            let param = op.decl().params().iter().find(|param| param.name == name);
            let ParamKind::Tensor(tensor) = &param.unwrap().kind else {
                settings.push((name.into(), text.into()));
                continue;
            };
            let (sizes, limit) = text.split_once('%').unwrap_or((text, "0"));
            let shape = Vec::from_iter(sizes.split_terminator(',').map(|n| n.parse().unwrap()));
            let dtype = if let Elem::Fixed(dtype) = tensor.elem {
                dtype
            } else {
                float
            };
            let value = |unit: f64| match limit.parse::<f64>().unwrap() {
                0.0 => dtype.round(2.0 * unit - 1.0),
                limit => (unit * limit).floor(),
            };
            let values = noise(tensors.len(), shape.iter().product())
                .map(value)
                .collect();
            tensors.push(Given {
                name: name.into(),
                dtype,
                shape,
                values,
            });
        }
        Ok(Trial {
            line: line.into(),
            op,
            settings,
            tensors,
            steps: Vec::new(),
        })
    }

    pub fn values(&mut self, name: &str) -> &mut Vec<f64> {
        &mut self
            .tensors
            .iter_mut()
            .find(|given| given.name == name)
            .unwrap()
            .values
    }

    pub fn floats(&self) -> Vec<usize> {
        (0..self.tensors.len())
            .filter(|&at| self.tensors[at].dtype.is_float())
            .collect()
    }

    /// The gradients of all float tensors so far, for new cotangents.
    pub fn differentiated(&self) -> Result<Trial> {
        let mut trial = self.clone();
        let outputs = self.with_call(Executor::Cpu, |call| call.output_types())?.0;
        let given = outputs.iter().map(|output| output.dtype.is_float());
        trial.steps.push((given.collect(), self.floats()));
        for output in outputs.into_iter().filter(|output| output.dtype.is_float()) {
            let (dtype, shape) = (output.dtype, output.shape);
            let units = noise(trial.tensors.len(), shape.iter().product());
            let values = units.map(|unit| dtype.round(2.0 * unit - 1.0)).collect();
            trial.tensors.push(Given {
                name: String::new(),
                dtype,
                shape,
                values,
            });
        }
        trial.line += " '";
        Ok(trial)
    }

    fn typed(given: &Given) -> Vec<Value> {
        given
            .values
            .iter()
            .map(|&value| Value::Real(value).stored(given.dtype))
            .collect()
    }

    /// What `work` makes of the call, and the `&mut` tensors afterwards.
    fn with_call<R>(
        &self,
        executor: Executor,
        work: impl FnOnce(&RawCall) -> Result<R>,
    ) -> Result<(R, Vec<RawTensor>)> {
        let (device, multiprocessors) = match executor {
            Executor::Gpu(count) => (crate::runtime::own_stream()?, Some(count)),
            Executor::Interpreter(count) => (Device::cpu(), Some(count)),
            _ => (Device::cpu(), None),
        };
        let mut stored = Vec::new();
        for given in &self.tensors {
            let mut bytes = Vec::new();
            Trial::typed(given)
                .iter()
                .for_each(|value| value.encode(given.dtype, &mut bytes));
            let mut params = self.op.decl().params().iter();
            let is_written = params.any(|param| param.mutable && param.name == given.name);
            stored.push((
                RawTensor::from_bytes(&device, given.dtype, &given.shape, &bytes)?,
                is_written,
            ));
        }
        let mut arguments = self.op.arguments();
        for (name, value) in &self.settings {
            arguments = arguments.set(name, value);
        }
        let mut cotangents = Vec::new();
        for (given, (tensor, is_written)) in self.tensors.iter().zip(&mut stored) {
            let view = if *is_written {
                tensor.view_mut().lend()
            } else {
                tensor.view()
            };
            match given.name.as_str() {
                "" => cotangents.push(view),
                name => arguments = arguments.raw_tensor(name, view),
            }
        }
        let (mut call, mut cotangents) = (arguments.raw_call()?, cotangents.into_iter());
        call.options = Options {
            multiprocessors,
            ..Options::default()
        };
        for (given, inputs) in &self.steps {
            let cotangents = given
                .iter()
                .map(|&given| given.then(|| cotangents.next().unwrap()));
            call.steps.push(GradientStep {
                cotangents: cotangents.collect(),
                inputs: inputs.clone(),
            });
        }
        let result = work(&call)?;
        drop((call, arguments, cotangents));
        Ok((
            result,
            stored
                .into_iter()
                .filter(|each| each.1)
                .map(|each| each.0)
                .collect(),
        ))
    }

    pub fn plan(&self) -> Result<Plan> {
        self.plan_for(132)
    }

    pub fn plan_for(&self, multiprocessors: u32) -> Result<Plan> {
        Ok(self
            .with_call(Executor::Interpreter(multiprocessors), |call| {
                call.plan(Some(Target::typical(90)))
            })?
            .0)
    }

    pub fn outcome(&self, executor: Executor) -> Result<Outcome> {
        let read = |tensor: &RawTensor| {
            let (dtype, bytes) = (tensor.view().dtype(), tensor.view().read::<u8>()?);
            Ok(bytes
                .chunks(dtype.size())
                .map(|bytes| Value::decode(dtype, bytes).real())
                .collect())
        };
        if let Executor::Cpu | Executor::Gpu(_) = executor {
            let ((outputs, fault), written) = self.with_call(executor, |call| {
                Ok(match (call.run(), call.device(&[])?.take_fault()) {
                    (Err(fault @ opforge::Error::Fault { .. }), _) => (Vec::new(), Some(fault)),
                    (outputs, fault) => (outputs?, fault),
                })
            })?;
            let results = outputs.iter().chain(&written).map(read);
            return Ok((
                results.collect::<Result<_>>()?,
                fault.map(|fault| fault.to_string()),
            ));
        }
        let (outcome, _) = self.with_call(executor, |call| {
            let (program, request, ints) = call.to_be_planned(None)?;
            let tensors = self.tensors.iter().map(Trial::typed).collect();
            let arguments = oracle::Arguments {
                tensors,
                ints,
                reals: call.binding().reals().collect(),
            };
            Ok(match executor {
                Executor::Oracle => oracle::run(&program, &arguments),
                _ => plan::interpret(&transform::prepare(program).unwrap(), &request, &arguments)
                    .unwrap_or_else(|error| panic!("{} on {executor:?}: {error}", self.line)),
            })
        })?;
        Ok((reals(&outcome.outputs), outcome.faults.into_iter().next()))
    }

    pub fn run(&self, executor: Executor) -> Result<Vec<Vec<f64>>> {
        let (results, fault) = self.outcome(executor)?;
        assert_eq!(fault, None, "{} on {executor:?}", self.line);
        Ok(results)
    }

    /// Each element must be within `tolerance` of its own size plus the mean size.
    pub fn expect(
        &self,
        executors: &[Executor],
        expected: &[Vec<f64>],
        tolerance: f64,
    ) -> Result<()> {
        for &executor in executors {
            let (found, line) = (self.run(executor)?, &self.line);
            assert!(
                found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)),
                "{line} on {executor:?}"
            );
            for (result, (found, expected)) in found.iter().zip(expected).enumerate() {
                let sizes = expected.iter().map(|x| x.abs()).filter(|x| x.is_finite());
                let typical = sizes.sum::<f64>() / expected.len() as f64;
                for (at, (&found, &expected)) in found.iter().zip(expected).enumerate() {
                    let is_close = tolerance > 0.0
                        && (found - expected).abs() <= tolerance * (expected.abs() + typical);
                    let is_same = found.to_bits() == expected.to_bits()
                        || found.is_nan() && expected.is_nan();
                    assert!(
                        is_close && expected.is_finite() || is_same,
                        "{line} on {executor:?}: element {at} of result {result} is {found}, not {expected}"
                    );
                }
            }
        }
        Ok(())
    }

    pub fn compile(&self) -> Result<()> {
        for launch in self.plan()?.launches {
            Nvrtc::get()?.image(&launch, 90)?;
        }
        Ok(())
    }
}

/// The gradients of `trial`, whose own values the `judge` gives, along one direction for each input.
pub fn check_slopes(trial: &Trial, judge: Executor) -> Result<(Trial, Vec<Vec<f64>>)> {
    let gradients = trial.differentiated()?;
    let found = gradients.run(Executor::Cpu)?;
    let (given, cotangents) = (
        &gradients.steps[trial.steps.len()].0,
        &gradients.tensors[trial.tensors.len()..],
    );
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    for (place, gradient) in trial.floats().into_iter().zip(&found) {
        let direction = Vec::from_iter(noise(99, gradient.len()).map(|unit| unit - 0.3));
        let [below, above] = [-1e-7, 1e-7].map(|step| {
            let mut moved = trial.clone();
            moved.tensors[place]
                .values
                .iter_mut()
                .zip(&direction)
                .for_each(|(x, by)| *x += step * by);
            let results = moved
                .run(judge)
                .unwrap()
                .into_iter()
                .zip(given)
                .filter(|each| *each.1);
            results
                .zip(cotangents)
                .map(|((result, _), by)| dot(&result, &by.values))
                .sum::<f64>()
        });
        let (slope, expected) = (dot(gradient, &direction), (above - below) / 2e-7);
        let slack = 1e-5 * expected.abs() + 1e-7 * above.abs() + 1e-6;
        assert!(
            (slope - expected).abs() <= slack,
            "{}: input {place} has slope {slope}, not {expected}",
            gradients.line
        );
    }
    Ok((gradients, found))
}
