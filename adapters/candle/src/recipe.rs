//! A call with its tensors taken out, which an autograd node can keep.

use std::sync::Arc;

use candle_core::{Error, Result, Shape, Storage, Tensor};
use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::{Decl, Elem, ParamKind};
use opforge::__private::runtime::call::{Argument, GradientStep, RawCall};

use crate::{Settings, storage};

#[derive(Clone)]
pub struct Recipe {
    decl: &'static Arc<Decl>,
    dtypes: Vec<Option<DType>>,
    args: Vec<Argument<'static>>,
    /// Where among `args` the tensors go.
    places: Vec<usize>,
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
        args: Vec<Argument<'static>>,
        places: Vec<usize>,
        settings: Settings,
    ) -> Result<Self> {
        let named = settings.output_dtype.map(|dtype| {
            DType::from_name(dtype.as_str()).ok_or_else(|| {
                Error::msg(format!("{}: no op gives {}", decl.name(), dtype.as_str()))
            })
        });
        let mut dtypes = vec![named.transpose()?; decl.type_params().len()];
        for &given in &places {
            if let ParamKind::Tensor(tensor) = &decl.params()[given].kind
                && let Elem::Param(place) = tensor.elem
            {
                dtypes[place] = None;
            }
        }
        Ok(Self {
            decl,
            dtypes,
            args,
            places,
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
        let mut call = RawCall::new(self.decl, self.dtypes.clone(), self.args.clone());
        for &place in &self.places {
            call.args[place] = Argument::Tensor(next());
        }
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
