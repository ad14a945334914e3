//! A call with its tensors taken out, which an autograd node can keep.

use std::sync::Arc;

use candle_core::{Error, Result, Shape, Storage, Tensor};
use opforge::__private::Receiver;
use opforge::__private::codegen::DType;
use opforge::__private::codegen::decl::{Decl, Elem, ParamKind, Value};
use opforge::__private::runtime::call::{Argument, GradientStep, RawCall};

use crate::{Settings, storage};

/// A call's arguments, as they are collected.
#[derive(Default)]
pub struct Given {
    /// `None` where a tensor goes.
    pub args: Vec<Option<Value>>,
    pub tensors: Vec<Tensor>,
}

impl Receiver<&Tensor> for Given {
    fn tensor(&mut self, tensor: Option<&Tensor>) {
        self.args.push(tensor.is_none().then_some(Value::None));
        self.tensors.extend(tensor.cloned());
    }

    fn value(&mut self, value: Value) {
        self.args.push(Some(value));
    }
}

#[derive(Clone)]
pub struct Recipe {
    decl: &'static Arc<Decl>,
    dtypes: Vec<Option<DType>>,
    /// `None` where a tensor goes.
    args: Vec<Option<Value>>,
    steps: Vec<Step>,
    tf32: bool,
}

#[derive(Clone)]
struct Step {
    has_cotangent: Vec<bool>,
    inputs: Vec<usize>,
}

impl Recipe {
    pub fn new(
        decl: &'static Arc<Decl>,
        args: Vec<Option<Value>>,
        settings: Settings,
    ) -> Result<Self> {
        let named = settings.output_dtype.map(|dtype| {
            DType::from_name(dtype.as_str()).ok_or_else(|| {
                Error::msg(format!("{}: no op gives {}", decl.name(), dtype.as_str()))
            })
        });
        let mut dtypes = vec![named.transpose()?; decl.type_params().len()];
        for (param, arg) in decl.params().iter().zip(&args) {
            if let (ParamKind::Tensor(tensor), None) = (&param.kind, arg)
                && let Elem::Param(place) = tensor.elem
            {
                dtypes[place] = None;
            }
        }
        Ok(Self {
            decl,
            dtypes,
            args,
            steps: Vec::new(),
            tf32: settings.tf32,
        })
    }

    /// The recipe for the gradients of `inputs`, which takes one more tensor: the cotangent of the
    /// result at `output`.
    pub fn gradients(&self, output: usize, inputs: &[usize]) -> Self {
        let results = self
            .steps
            .last()
            .map_or_else(|| self.decl.outputs().len(), |step| step.inputs.len());
        let mut recipe = self.clone();
        recipe.steps.push(Step {
            has_cotangent: (0..results).map(|place| place == output).collect(),
            inputs: inputs.to_vec(),
        });
        recipe
    }

    /// Runs on the device of `tensors`.
    pub fn run(&self, tensors: &[Tensor]) -> Result<Vec<(Storage, Shape)>> {
        let refuse = |error: Error| Error::msg(format!("{}: {error}", self.decl.name()));
        let home = tensors
            .first()
            .map_or(&candle_core::Device::Cpu, Tensor::device);
        if let Some(stray) = tensors
            .iter()
            .find(|tensor| !tensor.device().same_device(home))
        {
            let stray = stray.device();
            return Err(refuse(Error::Msg(format!(
                "one tensor is on {home:?}, and another on {stray:?}"
            ))));
        }
        let device = crate::device(home).map_err(refuse)?;
        let locked: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
        let views = locked
            .iter()
            .map(|(storage, layout)| storage::view(&device, storage, layout));
        let mut views = views
            .collect::<Result<Vec<_>>>()
            .map_err(refuse)?
            .into_iter();

        let mut next = || {
            views
                .next()
                .expect("there is a tensor for each place in the recipe")
        };
        let args = self.args.iter().map(|value| {
            value
                .clone()
                .map_or_else(|| Argument::Tensor(next()), Argument::Value)
        });
        let mut call = RawCall::new(self.decl, self.dtypes.clone(), args.collect());
        call.options.tf32 = self.tf32;
        call.steps.extend(self.steps.iter().map(|step| {
            GradientStep {
                cotangents: step
                    .has_cotangent
                    .iter()
                    .map(|given| given.then(&mut next))
                    .collect(),
                inputs: step.inputs.clone(),
            }
        }));

        let mut results = Vec::new();
        for output in call.output_types().map_err(Error::wrap)? {
            let storage = storage::allocate(home, output.dtype, &output.shape).map_err(refuse)?;
            results.push((storage, Shape::from(output.shape)));
        }
        let outputs = results
            .iter_mut()
            .map(|(storage, shape)| storage::view_mut(&device, storage, shape.dims()));
        call.run_into(&mut outputs.collect::<Result<Vec<_>>>()?, false)
            .map_err(Error::wrap)?;
        Ok(results)
    }
}
