//! Tensors that have kernels of their own, and not a schedule: sorts and matrix products.

use rustc_hash::FxHashSet;

use crate::ir::{Graph, Program, TensorId};
use crate::plan::Plan;
use crate::schedule::product::{self, Claim};
use crate::schedule::{Memory, Request, sort};

pub struct Specials {
    products: Vec<Claim>,
}

impl Specials {
    /// Claims maps before the others are fused. It may redefine them, and add maps that they read.
    pub fn find(program: &mut Program, memory: &mut Memory, request: &Request) -> Specials {
        Specials {
            products: product::claims(program, memory, request),
        }
    }

    /// The claimed maps.
    pub fn maps(&self) -> FxHashSet<TensorId> {
        self.products.iter().map(|claim| claim.tensor).collect()
    }

    /// Adds the launches that compute a claimed map or a sort order, and describes them.
    pub fn emit(
        &self,
        graph: &Graph,
        tensor: TensorId,
        memory: &mut Memory,
        request: &Request,
        plan: &mut Plan,
    ) -> Result<String, String> {
        let Some(claim) = self.products.iter().find(|claim| claim.tensor == tensor) else {
            return sort::emit(graph, tensor, memory, plan);
        };
        plan.choices = plan.choices.max(claim.choices);
        claim.emit(graph, memory, request, &mut plan.launches)
    }
}
