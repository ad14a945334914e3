//! A row's tensors on a device, and checking and timing its call.

use opforge::__private::codegen::plan::Plan;
use opforge::{Device, Float, Tensor, bf16, f16};

use crate::Result;
use crate::data::{noise, op, random};
use crate::rows::Row;
use crate::subject::{Subject, Tuning};
use crate::timing::replay_us;

/// A [`Case`] of any dtype.
pub trait Measurable: Send + Sync {
    fn plan(&mut self, tuning: Tuning) -> Result<Plan>;
    /// Takes the CPU's results for the first input set as those to expect.
    fn expect_cpu(&mut self) -> Result<()>;
    /// Takes the GPU's own results as those to expect, to check other schedules against.
    fn expect_own(&mut self, tuning: Tuning) -> Result<()>;
    /// Fails unless the call overwrites poisoned outputs with what is expected.
    fn check(&mut self, tuning: Tuning) -> Result<()>;
    fn time(&mut self, tuning: Tuning, replays: usize) -> Result<f64>;
    /// Each kernel's measured time beside its prediction.
    fn profile(&mut self, tuning: Tuning) -> Result<String>;
}

pub fn case(device: &Device, row: &Row, sets: usize) -> Result<Box<dyn Measurable>> {
    Ok(match row.text("dtype") {
        "f32" => Box::new(Case::<f32>::new(device, row, sets, 1e-4)?),
        "tf32" => Box::new(Case::<f32>::new(device, row, sets, 4e-3)?),
        "f16" => Box::new(Case::<f16>::new(device, row, sets, 2e-3)?),
        "bf16" => Box::new(Case::<bf16>::new(device, row, sets, 1.6e-2)?),
        other => return Err(format!("there is no dtype {other}").into()),
    })
}

struct Case<T> {
    device: Device,
    subject: Subject,
    /// By set. The cotangent of a backward pass is the last input.
    inputs: Vec<Vec<Tensor<T>>>,
    outputs: Vec<Vec<Tensor<T>>>,
    expected: Vec<Tensor<T>>,
    tolerance: f32,
}

impl<T: Float> Case<T> {
    fn new(device: &Device, row: &Row, sets: usize, tolerance: f32) -> Result<Self> {
        let subject = Subject::new(device, row)?;
        let stored = |(_, shape): (&str, Vec<usize>)| subject.layouts.stored(&shape);
        let shapes: Vec<Vec<usize>> = row.inputs().into_iter().map(stored).collect();
        let fill = |shapes: &[Vec<usize>], set: usize| {
            let tensor =
                |(at, shape): (usize, &Vec<usize>)| random::<T>(device, shape, 16 * at + set);
            shapes
                .iter()
                .enumerate()
                .map(tensor)
                .collect::<Result<Vec<_>>>()
        };
        let first = fill(&shapes, 0)?;
        let views = first.iter().map(|input| subject.layouts.view(input));
        let views = views.collect::<Result<Vec<_>>>()?;
        let result = subject.arguments(&views).call::<Tensor<T>>()?.shape()?;
        let result = vec![subject.layouts.stored(&result)];
        let (reads, writes) = match subject.is_backward() {
            true => {
                let wanted = row.differentiated().into_iter().map(stored).collect();
                ([shapes, result].concat(), wanted)
            }
            false => (shapes, result),
        };
        Ok(Case {
            device: device.clone(),
            inputs: (0..sets)
                .map(|set| fill(&reads, set))
                .collect::<Result<_>>()?,
            outputs: (0..sets)
                .map(|set| fill(&writes, set))
                .collect::<Result<_>>()?,
            expected: Vec::new(),
            subject,
            tolerance,
        })
    }

    fn poisoned_outputs(&self, device: &Device) -> Result<Vec<Tensor<T>>> {
        let poisoned = |output: &Tensor<T>| noise(device, f32::NAN, output.shape(), 0);
        self.outputs[0].iter().map(poisoned).collect()
    }
}

fn moved<T: Float>(tensors: &[Tensor<T>], to: &Device) -> opforge::Result<Vec<Tensor<T>>> {
    tensors.iter().map(|tensor| tensor.to_device(to)).collect()
}

impl<T: Float> Measurable for Case<T> {
    fn plan(&mut self, tuning: Tuning) -> Result<Plan> {
        let (inputs, outputs) = (&self.inputs[0], &mut self.outputs[0]);
        (self.subject).with_call(inputs, outputs, tuning, |call, outputs| {
            call.plan_into(outputs)
        })
    }

    fn profile(&mut self, tuning: Tuning) -> Result<String> {
        let (inputs, outputs) = (&self.inputs[0], &mut self.outputs[0]);
        (self.subject).with_call(inputs, outputs, tuning, |call, _| call.profile())
    }

    fn expect_cpu(&mut self) -> Result<()> {
        let cpu = Device::cpu();
        let zeros = |output: &Tensor<T>| Tensor::zeros(&cpu, output.shape());
        let mut outputs = self.outputs[0]
            .iter()
            .map(zeros)
            .collect::<opforge::Result<Vec<_>>>()?;
        let subject = Subject::new(&cpu, &self.subject.row)?;
        subject.run(
            &moved(&self.inputs[0], &cpu)?,
            &mut outputs,
            Tuning::default(),
        )?;
        self.expected = moved(&outputs, &self.device)?;
        Ok(())
    }

    fn expect_own(&mut self, tuning: Tuning) -> Result<()> {
        self.expected = self.poisoned_outputs(&self.device)?;
        self.subject
            .run(&self.inputs[0], &mut self.expected, tuning)
    }

    fn check(&mut self, tuning: Tuning) -> Result<()> {
        let mut outputs = self.poisoned_outputs(&self.device)?;
        self.subject.run(&self.inputs[0], &mut outputs, tuning)?;
        let compare = op("worst_error")?;
        let least_normal = match self.subject.row.text("dtype") {
            "f16" => f16::MIN_POSITIVE.to_f32(),
            _ => f32::MIN_POSITIVE,
        };
        for (position, output) in outputs.iter().enumerate() {
            let flat = [output.shape().iter().product()];
            let got = output.view().reshape(&flat)?;
            let expected = self.expected[position].view().reshape(&flat)?;
            let arguments = compare
                .arguments()
                .tensor("got", &got)
                .tensor("expected", &expected)
                .set("least_normal", least_normal);
            let error = arguments.call::<Tensor<f32>>()?.run()?.to_vec()?[0];
            if error.is_nan() || error > self.tolerance {
                return Err(
                    format!("{}: result {position} is off by {error}", self.subject.row).into(),
                );
            }
        }
        Ok(())
    }

    fn time(&mut self, tuning: Tuning, replays: usize) -> Result<f64> {
        replay_us(&self.device, replays, |set| {
            self.subject
                .run(&self.inputs[set], &mut self.outputs[set], tuning)
        })
    }
}
