//! A row's call.

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawViewMut;
use opforge::text::{Arguments, Op};
use opforge::{Device, Float, Tensor, View};

use crate::Result;
use crate::rows::{Row, sizes};

const TO_CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const FROM_CHANNELS_LAST: [usize; 4] = [0, 3, 1, 2];

/// Which schedules a call takes.
#[derive(Clone, Copy, Default)]
pub struct Tuning {
    pub choice: Option<usize>,
    pub generic: bool,
}

/// Images of a channels-last row are stored as NHWC, and viewed as NCHW.
pub struct Layouts {
    channels_last: bool,
}

impl Layouts {
    pub fn stored(&self, shape: &[usize]) -> Vec<usize> {
        match shape.len() {
            4 if self.channels_last => TO_CHANNELS_LAST.map(|axis| shape[axis]).to_vec(),
            _ => shape.to_vec(),
        }
    }

    fn axes(&self, rank: usize) -> Vec<usize> {
        match rank {
            4 if self.channels_last => FROM_CHANNELS_LAST.to_vec(),
            _ => (0..rank).collect(),
        }
    }

    pub fn view<'a, T: Float>(&self, tensor: &'a Tensor<T>) -> Result<View<'a, T>> {
        Ok(tensor.view().permute(&self.axes(tensor.shape().len()))?)
    }
}

/// Everything about a call but its float tensors.
pub struct Subject {
    pub row: Row,
    op: Op,
    pub layouts: Layouts,
    bounds: Option<Tensor<i32>>,
    ids: Option<Tensor<i64>>,
}

impl Subject {
    pub fn new(device: &Device, row: &Row) -> Result<Subject> {
        let x = sizes(&row.0["x"]);
        let bounds: Vec<i32> = sizes(&row.0["bounds"])
            .iter()
            .map(|&at| at as i32)
            .collect();
        let bounds = (!bounds.is_empty())
            .then(|| Tensor::from_slice(device, &bounds.repeat(x[0]), &[x[0], 6]));
        let ids = row.0["ids"]
            .as_u64()
            .zip(row.0["equal"].as_u64())
            .map(|(count, equal)| {
                let scramble = |at: u64, by: u64| {
                    (at + 1).wrapping_mul(by).rotate_left(29).wrapping_mul(by) >> 20
                };
                let id = |at: u64| match at * 40_503 % count < equal {
                    true => 7,
                    false => (scramble(at, 0x9e37_79b9_7f4a_7c15) % x[0] as u64) as i64,
                };
                Tensor::from_slice(
                    device,
                    &(0..count).map(id).collect::<Vec<i64>>(),
                    &[count as usize],
                )
            });
        Ok(Subject {
            row: row.clone(),
            op: row.op()?,
            layouts: Layouts {
                channels_last: row.0["channels_last"] == true,
            },
            bounds: bounds.transpose()?,
            ids: ids.transpose()?,
        })
    }

    pub fn is_backward(&self) -> bool {
        self.row.text("pass") == "backward"
    }

    /// `views` are the inputs in order, and then any cotangent.
    pub fn arguments<'a, T: Float>(&'a self, views: &'a [View<'a, T>]) -> Arguments<'a> {
        let mut arguments = self.op.arguments();
        let inputs = self.row.inputs();
        for ((name, _), view) in inputs.iter().zip(views) {
            arguments = arguments.tensor(name, view);
        }
        if let Some(cotangent) = views.get(inputs.len()) {
            arguments = arguments.cotangent(0, cotangent);
        }
        for param in self.op.decl().params() {
            let (name, value) = (param.name.as_str(), &self.row.0[&param.name]);
            arguments = match (name, &self.bounds, &self.ids) {
                ("bounds", Some(bounds), _) => arguments.tensor(name, bounds),
                ("ids", _, Some(ids)) => arguments.tensor(name, ids),
                _ if name == "x" || value.is_null() => arguments,
                _ => arguments.set(name, value.to_string().trim_matches(['[', ']'])),
            };
        }
        arguments
    }

    /// Gives `work` the call and its outputs.
    pub fn with_call<T: Float, R>(
        &self,
        inputs: &[Tensor<T>],
        outputs: &mut [Tensor<T>],
        tuning: Tuning,
        work: impl FnOnce(&RawCall, &mut [RawViewMut]) -> opforge::Result<R>,
    ) -> Result<R> {
        let views = inputs.iter().map(|input| self.layouts.view(input));
        let views = views.collect::<Result<Vec<_>>>()?;
        let arguments = self.arguments(&views);
        let names: Vec<&str> = self.row.differentiated().iter().map(|x| x.0).collect();
        let mut call = match self.is_backward() {
            true => arguments.raw_gradients(&names)?,
            false => arguments.raw_call()?,
        };
        (call.options.choice, call.options.generic) = (tuning.choice, Some(tuning.generic));
        call.options.tf32 = self.row.text("dtype") == "tf32";
        let outputs = outputs.iter_mut().map(|output| {
            let axes = self.layouts.axes(output.shape().len());
            Ok(output.view_mut().permute(&axes)?.into_raw())
        });
        Ok(work(&call, &mut outputs.collect::<Result<Vec<_>>>()?)?)
    }

    pub fn run<T: Float>(
        &self,
        inputs: &[Tensor<T>],
        outputs: &mut [Tensor<T>],
        tuning: Tuning,
    ) -> Result<()> {
        self.with_call(inputs, outputs, tuning, |call, outputs| {
            call.run_into(outputs, false)
        })
    }
}
