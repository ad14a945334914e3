//! The gradients that a call asks for, and the values that are saved for them.

use super::state::{Binder, Result};
use super::{Saving, TensorType, Vjp};
use crate::ir::TensorId;
use crate::transform::{self, saved};

impl Binder<'_> {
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
        let gradients = transform::vjp(&mut self.graph, &seeds, &wanted);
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
        // The call that saved the values has met any fault, and a check would compute them again.
        self.checks.clear();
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
