//! Joins results to candle's graph: the op is run first, and each result then gets a node.

use std::sync::{Arc, LazyLock, OnceLock};

use candle_core::op::BackpropOp;
use candle_core::{Result, Tensor};
use opforge::__private::runtime::call::Recipe;

use crate::reuse::Use;
use crate::storage::Value;
use crate::{chain, recipe};

/// Unless this is so, candle detaches every gradient but a variable's before it passes it on.
static KEEPS_COTANGENTS: LazyLock<bool> = LazyLock::new(|| {
    std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !value.is_empty() && value != "0")
});

pub fn apply(recipe: Recipe, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let saving = saving_recipe(&recipe, &inputs);
    let (mut values, summary) = recipe::run(saving.as_ref().unwrap_or(&recipe), &inputs)?;
    let others = values.split_off(recipe.decl.outputs().len());
    let (recipe, saved) = (Arc::new(recipe), Arc::new(OnceLock::new()));
    // Nothing is read of an empty tensor, but its variable still expects a gradient.
    let any_empty = inputs.iter().any(|input| input.elem_count() == 0);
    let result = |(value, output): (Value, usize)| {
        let reaches = |place| any_empty || summary.gradient_sources[output].contains(&place);
        let mut tracked = (0..inputs.len()).filter(|&place| is_tracked(&inputs[place]));
        if !value.0.dtype().is_float() || !tracked.any(reaches) {
            return Ok(untracked(value));
        }
        // A variable has no history to let go of, and gets zeros.
        let kept = (inputs.iter().enumerate()).map(|(place, input)| {
            match reaches(place) || input.is_variable() {
                true => input.clone(),
                false => input.detach(),
            }
        });
        let formula = Formula {
            saved: Some(Arc::clone(&saved)),
            ..Formula::new(&recipe, kept.collect(), output)
        };
        adopt(value, formula)
    };
    let outputs = values
        .into_iter()
        .zip(0..)
        .map(result)
        .collect::<Result<Vec<_>>>()?;
    if let Some(recipe) = saving {
        // Detached, an output does not hold the node that holds it.
        let all = outputs
            .iter()
            .map(Tensor::detach)
            .chain(others.into_iter().map(untracked));
        let all: Vec<Tensor> = all.collect();
        let tensors = summary.saved().iter().map(|&at| all[at].clone()).collect();
        saved.get_or_init(|| Saved { recipe, tensors });
    }
    Ok(outputs)
}

/// The recipe that also saves values, if any are worth it for the gradients that may be asked for.
fn saving_recipe(recipe: &Recipe, inputs: &[Tensor]) -> Option<Recipe> {
    let tracked = tracked_places(inputs);
    let saving = (!tracked.is_empty()).then(|| recipe.clone().saving(&tracked))?;
    (!recipe::summary(&saving, inputs)?.saved().is_empty()).then_some(saving)
}

/// What a call has kept for its first gradients.
struct Saved {
    recipe: Recipe,
    tensors: Vec<Tensor>,
}

fn tracked_places(inputs: &[Tensor]) -> Vec<usize> {
    (0..inputs.len())
        .filter(|&place| is_tracked(&inputs[place]))
        .collect()
}

fn is_tracked(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float()
}

fn untracked((storage, shape): Value) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// Gives one of the op's own results its node.
fn adopt(value: Value, formula: Formula) -> Result<Tensor> {
    let formula = Arc::new(formula);
    let begin =
        |input: &Tensor| (input.is_variable() && !*KEEPS_COTANGENTS).then(|| Use::begin(input));
    let uses = formula.parents().map(|input| begin(input).transpose());
    let uses = uses.collect::<Result<Vec<_>>>()?;
    let parents: Vec<_> = (formula.parents().zip(&uses))
        .map(|(input, used)| {
            used.as_ref()
                .and_then(Use::stand_in)
                .unwrap_or(input)
                .clone()
        })
        .collect();
    chain::attach(value, &parents, move |cotangent| {
        let stand_in = |at: usize| uses[at].as_ref().and_then(Use::stand_in);
        let gradients = formula.gradients(cotangent, &|at| stand_in(at).is_none())?;
        for (used, &place) in uses.iter().zip(&formula.tracked) {
            if let Some(used) = used {
                used.note_gradient(&formula, place, cotangent);
            }
        }
        Ok(gradients)
    })
}

/// How one result follows from tensors of candle's.
pub struct Formula {
    recipe: Arc<Recipe>,
    inputs: Vec<Tensor>,
    output: usize,
    /// The places of the inputs that need gradients.
    tracked: Vec<usize>,
    /// Set once the outputs are tensors, as they may be among the values.
    saved: Option<Arc<OnceLock<Saved>>>,
}

impl Formula {
    fn new(recipe: &Arc<Recipe>, inputs: Vec<Tensor>, output: usize) -> Self {
        Self {
            recipe: Arc::clone(recipe),
            tracked: tracked_places(&inputs),
            saved: None,
            inputs,
            output,
        }
    }

    pub fn parents(&self) -> impl Iterator<Item = &Tensor> {
        self.tracked.iter().map(|&place| &self.inputs[place])
    }

    /// The call that gives the gradients of the inputs at `places`.
    fn backward(&self, places: &[usize], cotangent: &Tensor) -> (Arc<Recipe>, Vec<Tensor>) {
        let recipe = Recipe::clone(&self.recipe).gradients(&[self.output], places);
        let inputs = self.inputs.iter().chain([cotangent]).cloned();
        (Arc::new(recipe), inputs.collect())
    }

    /// The formula of the gradient of the input at `place`.
    pub fn derivative(&self, place: usize, cotangent: &Tensor) -> Self {
        let (recipe, inputs) = self.backward(&[place], cotangent);
        Self::new(&recipe, inputs, 0)
    }

    /// The gradient of each parent. candle's running sum keeps every tracked term alive, so one is
    /// tracked only if its history can be asked for, and `may_track` allows it for that parent.
    pub fn gradients(
        &self,
        cotangent: &Tensor,
        may_track: &dyn Fn(usize) -> bool,
    ) -> Result<Vec<Tensor>> {
        let (recipe, inputs) = self.backward(&self.tracked, cotangent);
        // Higher derivatives follow `recipe`, in which the gradients stem from the inputs alone.
        let (values, _) = match self.saved.as_deref().and_then(OnceLock::get) {
            Some(Saved { recipe, tensors }) => {
                let recipe = recipe.clone().gradients(&[self.output], &self.tracked);
                recipe::run(&recipe, &[&inputs[..], tensors].concat())?
            }
            None => recipe::run(&recipe, &inputs)?,
        };
        let gradient = |(at, (value, parent)): (usize, (_, &Tensor))| {
            if !(may_track(at) && (parent.is_variable() || *KEEPS_COTANGENTS)) {
                return Ok(untracked(value));
            }
            let formula = Self::new(&recipe, inputs.clone(), at);
            let parents: Vec<_> = formula.parents().cloned().collect();
            chain::attach(value, &parents, move |cotangent| {
                formula.gradients(cotangent, &|_| true)
            })
        };
        values
            .into_iter()
            .zip(self.parents())
            .enumerate()
            .map(gradient)
            .collect()
    }
}
