//! Tensors that have kernels of their own, and not a schedule: sorts and matrix products.

use rustc_hash::FxHashSet;

use super::memory::Memory;
use super::{Plan, Request, sort};
use crate::ir::{Graph, Program, TensorId};

pub struct Specials {}

impl Specials {
    /// Claims maps before the others are fused. It may redefine them, and add maps that they read.
    pub fn find(_program: &mut Program, _memory: &mut Memory, _request: &Request) -> Specials {
        Specials {}
    }

    /// The claimed maps.
    pub fn maps(&self) -> FxHashSet<TensorId> {
        FxHashSet::default()
    }

    /// Adds the launches that compute a claimed map or a sort order, and describes them.
    pub fn emit(
        &self,
        graph: &Graph,
        tensor: TensorId,
        memory: &mut Memory,
        _request: &Request,
        plan: &mut Plan,
    ) -> Result<String, String> {
        sort::emit(graph, tensor, memory, plan)
    }
}
