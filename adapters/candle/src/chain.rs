//! A node of candle's graph with any number of parents, for a value that is already computed.
//!
//! A custom op of candle's has at most three inputs, and locks the storage of each, so no two may
//! share one. The other parents hang from a chain of further nodes, whose one-element tensors carry
//! nothing but the order of the backward pass: the first node computes all the gradients at once,
//! and leaves theirs for them to collect.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::vec;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, Result, Shape,
    Storage, Tensor,
};
use opforge::__private::codegen::DType;

use crate::storage::{self, Value};

/// From a cotangent to the gradient of each parent.
type Backward = dyn Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync;

/// Makes `value` a tensor that stems from `parents`, which are tracked, and at least one.
pub fn attach(
    value: Value,
    parents: &[Tensor],
    backward: impl Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let chain = Arc::new(Chain {
        backward: Box::new(backward),
        waiting: Mutex::default(),
    });
    let groups = groups(parents);
    let mut link = None;
    for group in groups[1..].iter().rev() {
        let nothing = storage::allocate(group[0].device(), DType::F32, &[])?;
        link = Some(chain.node(false, (nothing, Shape::from(())), group, link)?);
    }
    chain.node(true, value, groups[0], link)
}

/// The parents of each node. All but the last keep a place for the link to the next.
fn groups(mut parents: &[Tensor]) -> Vec<&[Tensor]> {
    let mut groups = Vec::new();
    while !parents.is_empty() {
        let places: Vec<_> = parents.iter().take(3).map(storage::address).collect();
        let distinct = (0..places.len()).take_while(|&at| !places[..at].contains(&places[at]));
        let count = match distinct.count() {
            all if all == parents.len() => all,
            some => some.min(2),
        };
        let (group, rest) = parents.split_at(count);
        groups.push(group);
        parents = rest;
    }
    groups
}

struct Chain {
    backward: Box<Backward>,
    /// Gradients for the rest of the chain; by thread, as two may go through one graph at once.
    waiting: Mutex<HashMap<ThreadId, vec::IntoIter<Tensor>>>,
}

impl Chain {
    fn node(
        self: &Arc<Self>,
        is_first: bool,
        value: Value,
        parents: &[Tensor],
        link: Option<Tensor>,
    ) -> Result<Tensor> {
        let node = Node {
            chain: Arc::clone(self),
            is_first,
            parents: parents.len(),
            value: Mutex::new(Some(value)),
        };
        match parents.iter().chain(&link).collect::<Vec<_>>()[..] {
            [a] => a.apply_op1(node),
            [a, b] => a.apply_op2(b, node),
            [a, b, c] => a.apply_op3(b, c, node),
            _ => unreachable!("a node has one to three inputs"),
        }
    }
}

struct Node {
    chain: Arc<Chain>,
    is_first: bool,
    /// An input after these is the link.
    parents: usize,
    value: Mutex<Option<Value>>,
}

impl Node {
    fn take_value(&self) -> Option<Value> {
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        value.take()
    }

    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        cotangent: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let Chain { backward, waiting } = &*self.chain;
        let waiting = || waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = match self.is_first {
            true => backward(cotangent)?.into_iter(),
            false => (waiting().remove(&thread::current().id()))
                .ok_or_else(|| Error::msg("candle reached an op's inputs before its result"))?,
        };
        let mut own = rest.by_ref().take(self.parents);
        let mut gradients = inputs.map(|_| own.next());
        if let Some(link) = inputs.get(self.parents) {
            gradients[self.parents] = Some(link.zeros_like()?);
            waiting().insert(thread::current().id(), rest);
        }
        Ok(gradients)
    }
}

/// The methods that candle's three traits share, with one storage and layout for each input.
macro_rules! forward {
    ($($input:ident)*) => {
        fn name(&self) -> &'static str {
            "opforge"
        }

        forward!(@device cpu_fwd, Cpu(CpuStorage), $($input)*);
        forward!(@device cuda_fwd, Cuda(CudaStorage), $($input)*);
    };
    (@device $method:ident, $variant:ident($storage:ty), $($input:ident)*) => {
        fn $method(&self, $($input: &$storage, _: &Layout),*) -> Result<($storage, Shape)> {
            match self.take_value() {
                Some((Storage::$variant(storage), shape)) => Ok((storage, shape)),
                _ => unreachable!("a node is applied once, on the device of its value"),
            }
        }
    };
}

type Gradient = Option<Tensor>;

impl CustomOp1 for Node {
    forward!(_a);

    fn bwd(&self, a: &Tensor, _: &Tensor, cotangent: &Tensor) -> Result<Gradient> {
        self.gradients([a], cotangent).map(|[only]| only)
    }
}

impl CustomOp2 for Node {
    forward!(_a _b);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        _: &Tensor,
        cotangent: &Tensor,
    ) -> Result<(Gradient, Gradient)> {
        self.gradients([a, b], cotangent).map(Into::into)
    }
}

impl CustomOp3 for Node {
    forward!(_a _b _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        cotangent: &Tensor,
    ) -> Result<(Gradient, Gradient, Gradient)> {
        self.gradients([a, b, c], cotangent).map(Into::into)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn no_node_takes_a_storage_twice_or_more_than_three_inputs() -> Result<()> {
        let new = || Tensor::new(&[[1.0_f32, 2.0]], &Device::Cpu);
        let (a, b, c) = (new()?, new()?, new()?);
        let sizes = |parents: &[&Tensor]| {
            let parents: Vec<_> = parents.iter().copied().cloned().collect();
            groups(&parents)
                .iter()
                .map(|group| group.len())
                .collect::<Vec<_>>()
        };
        assert_eq!(sizes(&[&a, &b, &c]), [3]);
        assert_eq!(sizes(&[&a, &a.t()?]), [1, 1]);
        assert_eq!(sizes(&[&a, &b, &a]), [2, 1]);
        assert_eq!(sizes(&[&a, &b, &c, &a, &b]), [2, 3]);
        Ok(())
    }
}
