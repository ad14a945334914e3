//! Statements that change a tensor. Its name then stands for a new one, and a `&mut` parameter also
//! gets a write, so that the new tensor is computed only if a later statement reads it.

use super::state::{Binder, Result, Val};
use super::tensors::{Target, Wanted};
use crate::front::decl::tree::{ExprId, Loop, Slot, TensorSpec};
use crate::ir::{TensorId, Type};
use crate::transform::writes;

impl<'a> Binder<'a> {
    pub fn store(&mut self, slot: Slot, spec: &'a TensorSpec, value: ExprId) -> Result<()> {
        let name = Some(self.name(slot));
        let (tensor, shape) = self
            .declared_tensors(value, &[Wanted { spec, name }])?
            .remove(0);
        if let Some(target) = self.input_behind(slot) {
            self.require_same_lengths(target, tensor)?;
            self.writes.retain(|write| write.target != target);
            self.writes
                .push(writes::whole(&mut self.graph, target, tensor));
        }
        self.rename(slot, Val::Tensor(tensor, shape));
        Ok(())
    }

    pub fn update(&mut self, slot: Slot, loops: &[Loop], entry: ExprId, adds: bool) -> Result<()> {
        let (base, shape) = self.tensor(slot)?;
        let (stored, what) = (
            self.graph.tensor(base).lengths.clone(),
            format!("`{}`", self.name(slot)),
        );
        self.target = Target {
            shape: shape.clone(),
            stored,
            what,
        };
        let entries = self.entries(loops, entry, Type::of(self.graph.tensor(base).dtype), adds)?;
        if let Some(target) = self.input_behind(slot) {
            let write = entries.write(&mut self.graph, [target, base], adds);
            self.writes.push(write.or_else(|error| self.refuse(error))?);
        }
        let tensor = match adds {
            true => entries.added_to(&mut self.graph, base),
            false => {
                (entries.assigned_to(&mut self.graph, base)).or_else(|error| self.refuse(error))?
            }
        };
        self.rename(slot, Val::Tensor(tensor, shape));
        Ok(())
    }

    /// The caller's tensor, if the slot is that of a `&mut` parameter.
    fn input_behind(&self, slot: Slot) -> Option<TensorId> {
        let formals = &self.frame.decl.item.formals;
        let formal = formals.iter().find(|formal| formal.slot == slot)?;
        self.inputs
            .iter()
            .copied()
            .find(|&input| self.graph.tensor(input).name == formal.name)
    }

    fn rename(&mut self, slot: Slot, tensor: Val) {
        if let Val::Tensor(id, _) = tensor {
            self.note_stage(slot, id);
        }
        self.frame.slots[slot] = Some(tensor);
        self.isolate(slot);
        // A helper reads the tensor as it is when it is called.
        self.helpers.iter_mut().for_each(|helper| helper.forget());
    }
}
