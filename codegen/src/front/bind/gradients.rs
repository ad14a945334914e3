//! The gradients that a call asks for, and the values that are saved for them.

use super::state::{Binder, Result, Shape, Val};
use super::{Saving, TensorType, Vjp};
use crate::front::decl::Decl;
use crate::front::decl::tree::{Link, TensorSpec};
use crate::ir::{TensorId, work};
use crate::transform::{self, saved};

/// A call of an op that names another as its gradient.
#[derive(Clone)]
pub(super) struct Named<'a> {
    backward: &'a Decl,
    args: Vec<Val>,
    /// The tensor of each parameter that has a gradient, if it is given.
    inputs: Vec<Option<TensorId>>,
    /// Those that have a cotangent. No gradient passes through them.
    outputs: Vec<TensorId>,
}

impl<'a> Binder<'a> {
    /// Leaves the gradient of the running op's `results` to the op at `link`.
    pub fn name_gradient(
        &mut self,
        link: Link,
        args: Vec<Val>,
        specs: &[TensorSpec],
        results: &mut [(TensorId, Shape)],
    ) {
        let (decl, mut outputs) = (self.frame.decl, Vec::new());
        for ((tensor, _), _) in results
            .iter_mut()
            .zip(specs)
            .filter(|(_, spec)| decl.item.has_gradient(spec.elem))
        {
            *tensor = transform::detached(&mut self.graph, *tensor);
            outputs.push(*tensor);
        }
        let tensor = |place: usize| match args[place].clone().into_option() {
            Val::Some(inner) if let Val::Tensor(tensor, _) = *inner => Some(tensor),
            _ => None,
        };
        let inputs = decl.item.differentiable_formals().map(tensor).collect();
        self.named_gradients.push(Named {
            backward: &decl.links[link],
            args,
            inputs,
            outputs,
        });
    }

    /// As [`transform::vjp`]. The gradients that named ops give, from the last call back, are further seeds.
    pub fn gradients(
        &mut self,
        mut seeds: Vec<(TensorId, TensorId)>,
        wanted: &[TensorId],
    ) -> Result<Vec<TensorId>> {
        for call in work::while_allowed(self.named_gradients.clone().into_iter().rev()) {
            let reaches = |from: &[TensorId], to: &[TensorId]| {
                self.graph
                    .dependency_order(from)
                    .iter()
                    .any(|id| to.contains(id))
            };
            let results = Vec::from_iter(seeds.iter().map(|seed| seed.0));
            let inputs = Vec::from_iter(call.inputs.iter().copied().flatten());
            if reaches(&results, &call.outputs) && reaches(&inputs, wanted) {
                let more = self.run_named(call, &seeds)?;
                seeds.extend(more);
            }
        }
        Ok(transform::vjp(&mut self.graph, &seeds, wanted))
    }

    /// Each float input of `call`, with its gradient.
    fn run_named(
        &mut self,
        mut call: Named<'a>,
        seeds: &[(TensorId, TensorId)],
    ) -> Result<Vec<(TensorId, TensorId)>> {
        let cotangents = transform::vjp(&mut self.graph, seeds, &call.outputs);
        for (mut cotangent, &output) in cotangents.into_iter().zip(&call.outputs) {
            let dtype = self.graph.tensor(output).dtype;
            // The cotangent of an `Element` that holds integers reaches nothing.
            cotangent = if dtype.is_float() {
                transform::convert(&mut self.graph, cotangent, dtype)
            } else {
                output
            };
            call.args
                .push(Val::Tensor(cotangent, self.plain_shape(cotangent).into()));
        }
        let dtype = |input: &Option<TensorId>| input.map(|id| self.graph.tensor(id).dtype);
        let hints = Vec::from_iter(call.inputs.iter().map(dtype));
        // The form of the program has been settled without this op.
        let may_chain = std::mem::replace(&mut self.may_chain, false);
        let gradients = self.call_with(call.backward, call.args, Vec::new(), &hints);
        self.may_chain = may_chain;
        let gradients = match gradients? {
            Val::Items(items) => items.to_vec(),
            single => vec![single],
        };
        let mut pairs = Vec::new();
        for (input, gradient) in call.inputs.into_iter().zip(gradients) {
            let (Some(input), Val::Tensor(gradient, _)) = (input, gradient) else {
                continue;
            };
            self.require_same_lengths(input, gradient)?;
            let [of, found] = [input, gradient].map(|id| self.graph.tensor(id));
            if of.shape != found.shape || of.dtype.is_float() != found.dtype.is_float() {
                return self.refuse(format!(
                    "`{}` gives {} {:?} as the gradient of `{}`, which is {} {:?}",
                    call.backward.name(),
                    found.dtype,
                    found.shape,
                    of.name,
                    of.dtype,
                    of.shape
                ));
            }
            pairs.extend(of.dtype.is_float().then_some((input, gradient)));
        }
        Ok(pairs)
    }

    pub fn differentiate(&mut self, results: &[TensorId], step: &Vjp) -> Result<Vec<TensorId>> {
        if step.cotangents.len() != results.len() {
            let (wanted, found) = (results.len(), step.cotangents.len());
            return self.refuse(format!(
                "{wanted} results need as many cotangents, not {found}"
            ));
        }
        let wanted = self.float_inputs(&step.inputs)?;
        let mut seeds = Vec::new();
        for (place, (&result, given)) in results.iter().zip(&step.cotangents).enumerate() {
            let Some(given) = given else { continue };
            let name = match results.len() {
                1 => "cotangent".to_owned(),
                _ => format!("cotangent{place}"),
            };
            seeds.push((
                result,
                self.input_like(result, &name, given, "its result is")?,
            ));
        }
        let gradients = self.gradients(seeds, &wanted)?;
        let stored = gradients.into_iter().zip(wanted).map(|(gradient, input)| {
            let dtype = self.graph.tensor(input).dtype;
            transform::convert(&mut self.graph, gradient, dtype)
        });
        Ok(stored.collect())
    }

    /// The results of a call that gives saved values, or with one step of differentiation takes them.
    pub fn with_saved_values(
        &mut self,
        results: &[TensorId],
        saving: &Saving,
        steps: &[Vjp],
    ) -> Result<Vec<TensorId>> {
        let wanted = self.float_inputs(&saving.inputs)?;
        let (graph, hidden) = (&mut self.graph, self.hidden_elements);
        let values = saved::choose(graph, results, &wanted, hidden, saving.everything);
        let step = match steps {
            [step] => step,
            [] if saving.given.is_empty() => {
                let all = saved::give(&mut self.graph, results, &values);
                let place = |one: &saved::Saved| all.iter().position(|&id| id == one.tensor);
                self.saved = values.iter().filter_map(place).collect();
                return Ok(all);
            }
            _ => return self.refuse("only a first gradient takes saved values"),
        };
        if values.len() != saving.given.len() {
            let (wanted, found) = (values.len(), saving.given.len());
            return self.refuse(format!(
                "a call with these arguments saves {wanted} values, not {found}"
            ));
        }
        // The call that saved the values has met any fault, and a check would compute them again.
        self.checks.clear();
        let gradients = self.differentiate(results, step)?;
        let mut inputs = Vec::new();
        for (place, (one, given)) in values.iter().zip(&saving.given).enumerate() {
            let (name, like) = (
                format!("saved{place}"),
                "a call with these arguments saves it",
            );
            inputs.push(self.input_like(one.tensor, &name, given, like)?);
        }
        saved::take(&mut self.graph, &gradients, &values, &inputs);
        Ok(gradients)
    }

    pub fn float_inputs(&self, places: &[usize]) -> Result<Vec<TensorId>> {
        let input = |&place: &usize| {
            let Some(&input) = self.inputs.get(place) else {
                return self.refuse(format!("there is no input {place} to differentiate by"));
            };
            let tensor = self.graph.tensor(input);
            if !tensor.dtype.is_float() {
                let (name, dtype) = (&tensor.name, tensor.dtype);
                return self.refuse(format!(
                    "`{name}` is {dtype}, and integers have no gradient"
                ));
            }
            Ok(input)
        };
        places.iter().map(input).collect()
    }

    /// A new input that must have the type, shape and lengths of `model`, for the `reason` given.
    fn input_like(
        &mut self,
        model: TensorId,
        name: &str,
        given: &TensorType,
        reason: &str,
    ) -> Result<TensorId> {
        let input = self.input(name, given)?;
        self.lengths.are_arriving = true;
        let lengths = self.graph.tensor(model).lengths.clone();
        for (axis, parts) in lengths.iter().enumerate().take(given.shape.len()) {
            if !parts.is_empty() {
                self.fit_parts(input, axis, parts);
            }
        }
        self.lengths.are_arriving = false;
        let [of, found] = [model, input].map(|id| self.graph.tensor(id));
        if (of.dtype, &of.shape) != (found.dtype, &found.shape) {
            return self.refuse(format!(
                "`{name}` must be {} {:?}, as {reason}, not {} {:?}",
                of.dtype, of.shape, found.dtype, found.shape
            ));
        }
        let origin = transform::narrow_origin(&self.graph, &self.narrow_inputs, model);
        self.narrow_inputs
            .extend(origin.map(|dtype| (input, dtype)));
        Ok(input)
    }
}
