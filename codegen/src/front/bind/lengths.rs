//! The sizes and integers in `dynamic(..)`: giving them classes, and what must then hold at launch.
//!
//! Binding looks at no more of a call's numbers than [`Dynamic::held`] says, so all calls that agree
//! in that much bind alike. Where it would have to compare lengths, it assumes the outcome that lets
//! it go on, and a call that breaks the assumption is bound again with every number baked in.

use rustc_hash::FxHashMap;

use super::state::{Binder, Result, Stop};
use crate::front::decl::tree::Slot;
use crate::ir::{
    Class, Comparison, Dynamic, Held, Id, IntOp, Interval, Length, Node, Requirement, TensorId, Var,
};

/// What earlier runs found that the launch-time integers need, by position.
#[derive(Clone, Default)]
pub(super) struct Needs {
    pub classes: Vec<u32>,
    pub values: Vec<u32>,
    pub all_values: bool,
}

#[derive(Default)]
pub(super) struct Lengths {
    pub needs: Needs,
    pub dynamic: Dynamic,
    /// The position of each input's first axis among the launch-time integers.
    pub first_axes: FxHashMap<TensorId, u32>,
    /// Whether the tensors being matched are the call's, whose sizes are still its own numbers.
    pub are_arriving: bool,
    /// The count of each variable that runs to a length.
    pub of_vars: FxHashMap<Var, Id>,
}

impl Binder<'_> {
    /// Whether the integer or size at `position` is to be passed at launch.
    pub fn is_at_launch(&mut self, name: &str, position: u32) -> bool {
        let Lengths { needs, dynamic, .. } = &mut self.lengths;
        let is_named = self.frame.decl.dynamic().iter().any(|other| other == name);
        let is_baked = needs.all_values || needs.values.contains(&position);
        if is_named && is_baked && !dynamic.baked.iter().any(|other| other == name) {
            dynamic.baked.push(name.to_owned());
        }
        is_named && !is_baked
    }

    /// The quotient by `unit` of the integer at `position`, which is now `value`, as any in its class.
    pub fn classed(&mut self, name: &str, position: u32, value: i64, unit: i64) -> Id {
        let Class { range, multiple } = Class::of(value / unit);
        self.lengths.dynamic.held[position as usize] = Held::Class(unit);
        let whole = Interval::new(range.low * unit, range.high * unit + (unit - 1));
        let length = self.graph.multiple_arg(position, whole, multiple * unit);
        let length = self.graph.div_by(length, unit);
        self.lengths.dynamic.lengths.push((name.to_owned(), length));
        length
    }

    /// The length that a new name takes from an arriving axis, of which it is one part in `unit`.
    pub fn arrive(&mut self, slot: Slot, tensor: TensorId, axis: usize, unit: i64) -> Option<Id> {
        let position = self.arriving(tensor, axis)?;
        let (name, size) = (self.name(slot), self.graph.tensor(tensor).shape[axis]);
        (self.is_at_launch(name, position)).then(|| self.classed(name, position, size, unit))
    }

    fn arriving(&self, tensor: TensorId, axis: usize) -> Option<u32> {
        let first = self.lengths.first_axes.get(&tensor);
        Some(first.filter(|_| self.lengths.are_arriving)? + axis as u32)
    }

    /// Whether an axis can be the product of `parts`. An arriving one takes their lengths.
    pub fn fit(&mut self, tensor: TensorId, axis: usize, parts: &[Id]) -> bool {
        let parts: Vec<Length> = parts.iter().map(|&part| self.graph.length(part)).collect();
        self.fit_parts(tensor, axis, &parts)
    }

    pub fn fit_parts(&mut self, tensor: TensorId, axis: usize, parts: &[Length]) -> bool {
        let values: Vec<Id> = parts.iter().map(|part| part.value).collect();
        let wanted = self.graph.product(&values);
        let mut found = self.graph.size(tensor, axis);
        if let Some(position) = self.arriving(tensor, axis) {
            let held = &mut self.lengths.dynamic.held[position as usize];
            if *held == Held::Value && self.graph.has_lengths(wanted) {
                *held = Held::Nothing;
            }
            if *held != Held::Value {
                found = self.graph.int_arg(position, Interval::new(0, i64::MAX));
                self.graph.set_parts(tensor, axis, parts);
            }
        }
        self.assume_equal(found, wanted)
    }

    /// Whether `condition` can hold. If only the launch can tell, the program requires it.
    pub fn assume(&mut self, holds: Id) -> bool {
        let known = self.graph.as_bool(holds);
        if known.is_none() && self.requirements.iter().all(|other| other.holds != holds) {
            self.requirements.push(Requirement {
                holds,
                message: "the lengths do not suit the program of their class".to_owned(),
                is_fault: false,
            });
        }
        known != Some(false)
    }

    pub fn assume_equal(&mut self, a: Id, b: Id) -> bool {
        let equal = self.graph.compare(Comparison::Equal, a, b);
        self.assume(equal)
    }

    /// Asks for classes of the launch-time integers in `id`, if they are all that it lacks.
    pub fn bound(&self, id: Id) -> Result<()> {
        let mut ints = self.launch_ints(id).unwrap_or_default();
        ints.retain(|&position| self.lengths.dynamic.held[position as usize] == Held::Nothing);
        match ints.is_empty() {
            true => Ok(()),
            false => Err(Stop::NeedsClasses(ints)),
        }
    }

    /// A size that is no constant, as a length. No length is 0, so no tensor with one is empty.
    pub fn as_length(&mut self, size: Id) -> Result<Id> {
        // A divisor is a stride or a window, which index math needs as a number.
        for id in self.graph.reachable(&[size]) {
            if let Node::IntOp(IntOp::Div | IntOp::Mod, _, divisor) = *self.graph.node(id) {
                self.bake(divisor)?;
            }
        }
        self.bound(size)?;
        let is_modest = (1..1 << 48).contains(&self.graph.range(size).high);
        if !self.graph.is_known_on_host(size) || !is_modest {
            return self.unsettled(size, "a size");
        }
        let has_elements = self.graph.at_least(size, 1);
        self.assume(has_elements);
        Ok(self.graph.with_constant(IntOp::Max, size, 1))
    }

    /// What is left of the product of `whole` without `known`; rounded down, and 0 for nothing.
    pub fn quotient(&mut self, whole: &[Id], known: &[Id]) -> Result<Id> {
        let (mut whole, mut known) = (whole.to_vec(), known.to_vec());
        known.retain(|&part| {
            let same = whole.iter().position(|&other| other == part);
            let same = same.filter(|_| self.graph.has_lengths(part));
            same.map(|at| whole.remove(at)).is_none()
        });
        let [whole, known] = [whole, known].map(|parts| self.graph.product(&parts));
        let size = self.graph.int_op(IntOp::Div, whole, known);
        match self.graph.as_int(size) {
            Some(_) => Ok(size),
            None => self.as_length(size),
        }
    }

    /// A new variable that runs up to `size`.
    pub fn new_index(&mut self, size: Id) -> Var {
        let var = self.graph.new_var(self.graph.length(size).capacity);
        if self.graph.has_lengths(size) {
            self.lengths.of_vars.insert(var, size);
        }
        var
    }

    /// How many values a variable takes.
    pub fn count_of(&mut self, var: Var) -> Id {
        let length = self.lengths.of_vars.get(&var).copied();
        length.unwrap_or_else(|| self.graph.int(self.graph.extent(var)))
    }

    /// The most that each size can be, which for a constant is its value.
    pub fn capacities(&self, sizes: &[Id]) -> Vec<i64> {
        let capacity = |&size: &Id| self.graph.length(size).capacity;
        sizes.iter().map(capacity).collect()
    }
}
