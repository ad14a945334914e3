//! Saved values for typed calls.

use std::fmt;
use std::sync::Arc;

use opforge_codegen::front::decl::Decl;

use super::{Call, Outputs, Saving};
use crate::Result;
use crate::raw::RawTensor;

/// An op's outputs, and the tensors that make its gradients cheaper. From [`Call::run_saving`], for
/// [`Call::with_saved`].
pub struct Saved<O> {
    outputs: O,
    /// The results after the outputs.
    others: Vec<RawTensor>,
    /// The places among all results of those that a gradient takes.
    places: Vec<usize>,
    inputs: Vec<usize>,
    decl: Arc<Decl>,
}

impl<O: Outputs> Saved<O> {
    /// What [`Call::run`] would have given.
    pub fn outputs(&self) -> &O {
        &self.outputs
    }

    /// The outputs, with all else freed.
    pub fn into_outputs(self) -> O {
        self.outputs
    }

    /// The memory that is held beyond the outputs.
    pub fn bytes(&self) -> usize {
        let bytes = |tensor: &RawTensor| tensor.layout.len() * tensor.dtype.size();
        self.others.iter().map(bytes).sum()
    }
}

impl<O: Outputs> fmt::Debug for Saved<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved")
            .field("op", &self.decl.name())
            .field("bytes", &self.bytes())
            .finish_non_exhaustive()
    }
}

impl<'a, O: Outputs> Call<'a, O> {
    /// As [`run`](Self::run), and also keeps the values that cost the gradients more to compute
    /// again than to read. The compiler chooses them, and there may be none.
    ///
    /// # Errors
    /// As [`run`](Self::run), and if this call is itself a gradient.
    pub fn run_saving(&self) -> Result<Saved<O>> {
        if !self.raw.steps.is_empty() {
            return Err(self
                .raw
                .refuse("a gradient saves no values: only the op's own call does"));
        }
        let floats = self
            .raw
            .inputs()
            .enumerate()
            .filter(|(_, input)| input.dtype.is_float());
        let inputs: Vec<usize> = floats.map(|(place, _)| place).collect();
        let mut saving = self.raw.clone();
        saving.saving = Some(Saving {
            inputs: inputs.clone(),
            ..Saving::default()
        });
        let places = saving.summary()?.saved().to_vec();
        let call = if places.is_empty() {
            &self.raw
        } else {
            &saving
        };
        let mut results = call.run()?.into_iter();
        Ok(Saved {
            outputs: O::from_raw(&mut results),
            others: results.collect(),
            places,
            inputs,
            decl: Arc::clone(call.decl),
        })
    }

    /// Lets a gradient read `saved`, which must come from a call with the same arguments. Their
    /// types and shapes are checked, but their elements cannot be.
    ///
    /// # Errors
    /// If this call is no gradient, or `saved` is from another op.
    pub fn with_saved<F: Outputs>(mut self, saved: &'a Saved<F>) -> Result<Self> {
        if self.raw.steps.is_empty() {
            return Err(self.raw.refuse("only a gradient takes saved values"));
        }
        if !Arc::ptr_eq(self.raw.decl, &saved.decl) {
            let other = saved.decl.name();
            return Err(self
                .raw
                .refuse(format!("the values were saved by another op, `{other}`")));
        }
        let mut results = saved.outputs.views();
        results.extend(saved.others.iter().map(RawTensor::view));
        self.raw.saving = (!saved.places.is_empty()).then(|| Saving {
            inputs: saved.inputs.clone(),
            everything: false,
            given: saved.places.iter().map(|&at| results[at].clone()).collect(),
        });
        Ok(self)
    }
}
