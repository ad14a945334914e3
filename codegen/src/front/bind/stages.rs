//! A named tensor as the result of a call, in place of the op's own.

use super::Probe;
use super::state::{Binder, Result};
use crate::DType;
use crate::front::decl::tree::Slot;
use crate::ir::TensorId;
use crate::transform;

pub(super) struct Stage {
    /// That of a callee's is `callee::name`.
    name: String,
    tensor: TensorId,
    /// How many checks there were once it was made.
    checks: usize,
}

impl Binder<'_> {
    pub fn note_stage(&mut self, slot: Slot, tensor: TensorId) {
        let name = match self.frame.is_callee {
            true => format!("{}::{}", self.frame.decl.name(), self.name(slot)),
            false => self.name(slot).to_owned(),
        };
        let checks = self.checks.len();
        self.stages.push(Stage {
            name,
            tensor,
            checks,
        });
    }

    /// The last tensor of that name. Later faults are dropped, as it may be wanted to explain one.
    pub fn probe(&mut self, probe: &Probe) -> Result<TensorId> {
        let name = &probe.name;
        let Some(stage) = self.stages.iter().rfind(|stage| stage.name == *name) else {
            let mut known = Vec::from_iter(self.stages.iter().map(|stage| &*stage.name));
            known.sort_unstable();
            known.dedup();
            return self.refuse(match known[..] {
                [] => format!(
                    "there is no stage `{name}`; name one with `let {name}: [T; [..]] = ..;`"
                ),
                _ => format!(
                    "there is no stage `{name}`; there are: {}",
                    known.join(", ")
                ),
            });
        };
        let (tensor, own) = (stage.tensor, self.graph.tensor(stage.tensor).dtype);
        self.checks.truncate(stage.checks);
        self.writes.clear();
        let dtype = probe.dtype.unwrap_or(own);
        let is_exact = own.is_float() && dtype.is_float() && own.size() < dtype.size()
            || !own.is_float() && own != DType::Bool && dtype == DType::I64;
        if dtype != own && !is_exact {
            return self.refuse(format!("`{name}` is {own}, which {dtype} cannot hold"));
        }
        Ok(transform::convert(&mut self.graph, tensor, dtype))
    }
}
