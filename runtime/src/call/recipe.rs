//! A call with its tensors taken out, which another library's autograd can keep and extend.

use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::front::decl::Decl;

use super::{Argument, GradientStep, Options, RawCall, Saving};
use crate::raw::RawView;

#[derive(Clone)]
pub struct Recipe {
    pub decl: Arc<Decl>,
    pub options: Options,
    dtypes: Vec<Option<DType>>,
    args: Vec<Argument<'static>>,
    /// Where among `args` the tensors go.
    places: Vec<usize>,
    steps: Vec<Step>,
    /// The inputs for whose gradients values are saved.
    saving: Option<Vec<usize>>,
}

#[derive(Clone)]
struct Step {
    has_cotangent: Vec<bool>,
    inputs: Vec<usize>,
}

impl Recipe {
    /// The recipe for the op's outputs. What `args` holds at the rising `places` is ignored.
    pub fn new(
        decl: &Arc<Decl>,
        dtypes: Vec<Option<DType>>,
        args: Vec<Argument<'static>>,
        places: Vec<usize>,
    ) -> Self {
        Self {
            decl: Arc::clone(decl),
            options: Options::default(),
            dtypes,
            args,
            places,
            steps: Vec::new(),
            saving: None,
        }
    }

    /// The recipe for the outputs and then the values that are saved for the gradients of the tensors
    /// at `inputs`. Its [`gradients`](Self::gradients) take those that
    /// [`Summary::saved`](super::Summary::saved) lists, after the cotangents.
    pub fn saving(mut self, inputs: &[usize]) -> Self {
        self.saving = Some(inputs.to_vec());
        self
    }

    /// The recipe for the gradients of the tensors at `inputs`. It takes more tensors after those
    /// so far: the cotangents of the `results`, in the results' order.
    pub fn gradients(mut self, results: &[usize], inputs: &[usize]) -> Self {
        let count =
            (self.steps.last()).map_or_else(|| self.decl.outputs().len(), |step| step.inputs.len());
        self.steps.push(Step {
            has_cotangent: (0..count).map(|place| results.contains(&place)).collect(),
            inputs: inputs.to_vec(),
        });
        self
    }

    /// The call with `tensors` put back. One that is lacking counts as absent.
    pub fn call<'a>(&'a self, tensors: impl IntoIterator<Item = RawView<'a>>) -> RawCall<'a> {
        let mut tensors = tensors.into_iter();
        let mut call = RawCall::new(&self.decl, self.dtypes.clone(), self.args.clone());
        call.options = self.options;
        for (&place, tensor) in self.places.iter().zip(&mut tensors) {
            call.args[place] = Argument::Tensor(tensor);
        }
        call.steps.extend(self.steps.iter().map(|step| {
            let cotangents = step.has_cotangent.iter();
            GradientStep {
                cotangents: cotangents
                    .map(|&given| given.then(|| tensors.next()).flatten())
                    .collect(),
                inputs: step.inputs.clone(),
            }
        }));
        call.saving = self.saving.clone().map(|inputs| Saving {
            inputs,
            everything: false,
            given: tensors.collect(),
        });
        call
    }
}
