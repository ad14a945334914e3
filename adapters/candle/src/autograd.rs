//! Joins results to candle's graph.
//!
//! A custom op of candle's has at most three inputs and one output. So the op is run first, and
//! each result is then adopted by a node of its own. Inputs past the third hang from a chain of
//! further nodes, whose one-element tensors carry nothing but the order of the backward pass: the
//! result's node computes all the gradients in one call, and leaves theirs for them to collect.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor,
};
use opforge::__private::codegen::DType;
use opforge::__private::runtime::call::Recipe;

use crate::{recipe, storage};

pub fn apply(recipe: Recipe, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let results = recipe::run(&recipe, &inputs)?;
    let tracked = (0..inputs.len())
        .filter(|&place| inputs[place].track_op() && inputs[place].dtype().is_float());
    let call = Arc::new(Applied {
        tracked: tracked.collect(),
        recipe,
        inputs,
    });
    let adopt = |(output, (storage, shape)): (usize, (Storage, Shape))| {
        if call.tracked.is_empty() || !storage.dtype().is_float() {
            return Ok(Tensor::from_storage(
                storage,
                shape,
                BackpropOp::none(),
                false,
            ));
        }
        let backward = Arc::new(Backward {
            call: Arc::clone(&call),
            output,
            waiting: Mutex::default(),
        });
        Node::build(&backward, 0, storage, shape)
    };
    results.into_iter().enumerate().map(adopt).collect()
}

struct Applied {
    recipe: Recipe,
    inputs: Vec<Tensor>,
    /// The places of the inputs that need gradients.
    tracked: Vec<usize>,
}

/// What the chain of one result shares.
struct Backward {
    call: Arc<Applied>,
    output: usize,
    /// Gradients for the rest of the chain; by thread, as two may go through one graph at once.
    waiting: Mutex<HashMap<ThreadId, Vec<Tensor>>>,
}

/// Takes the tracked inputs from `first` on: all if there are at most three, else two and a node.
struct Node {
    backward: Arc<Backward>,
    first: usize,
    result: Mutex<Option<(Storage, Shape)>>,
}

impl Node {
    fn build(
        backward: &Arc<Backward>,
        first: usize,
        storage: Storage,
        shape: Shape,
    ) -> Result<Tensor> {
        let call = &backward.call;
        let rest = &call.tracked[first..];
        // With fewer than three, the last is repeated, and gets its gradient once.
        let input = |at: usize| &call.inputs[rest[at.min(rest.len() - 1)]];
        let third = match rest.len() {
            ..=3 => input(2).clone(),
            _ => {
                let link = storage::allocate(input(0).device(), DType::F32, &[])?;
                Self::build(backward, first + 2, link, Shape::from(()))?
            }
        };
        let node = Self {
            backward: Arc::clone(backward),
            first,
            result: Mutex::new(Some((storage, shape))),
        };
        input(0).apply_op3(input(1), &third, node)
    }

    fn take_result(&self) -> Option<(Storage, Shape)> {
        self.result
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "opforge"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.take_result() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on the device of its result"),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.take_result() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on the device of its result"),
        }
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        third: &Tensor,
        _: &Tensor,
        cotangent: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let Backward {
            call,
            output,
            waiting,
        } = &*self.backward;
        let waiting = || waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let mut gradients = match self.first {
            0 => {
                let inputs = call.inputs.iter().chain([cotangent]).cloned().collect();
                let recipe = call.recipe.clone();
                apply(recipe.gradients(&[*output], &call.tracked), inputs)?
            }
            _ => (waiting().remove(&thread::current().id()))
                .ok_or_else(|| Error::msg("candle reached an op's inputs before its result"))?,
        };
        if gradients.len() > 3 {
            waiting().insert(thread::current().id(), gradients.split_off(2));
            gradients.push(third.zeros_like()?);
        }
        let mut gradients = gradients.into_iter();
        Ok((gradients.next(), gradients.next(), gradients.next()))
    }
}
