//! Declared shapes: working them out, and matching them against tensors.

use super::state::{Binder, Result, Shape, Stop, Val};
use crate::DType;
use crate::front::decl::tree::{Axis, Expr, ExprId, Slot, TensorSpec};
use crate::front::decl::{Elem, MAX_RANK};
use crate::ir::{Id, TensorId, Type};

pub(super) fn product(sizes: &[i64]) -> i64 {
    sizes.iter().fold(1, |all, &size| all.saturating_mul(size))
}

/// A tensor, the type declared for it, and what to call it in a message.
pub(super) struct Declared<'a> {
    pub tensor: TensorId,
    pub spec: &'a TensorSpec,
    pub what: String,
}

/// An axis whose declared size is an expression or a product.
struct Open<'a> {
    tensor: usize,
    axis: usize,
    parts: &'a [ExprId],
}

impl<'a> Binder<'a> {
    pub fn size(&mut self, expr: ExprId) -> Result<i64> {
        let id = self.typed(expr, Type::Int)?;
        match self.graph.as_int(id) {
            Some(size) => Ok(size),
            None => self.unsettled(id, "a size"),
        }
    }

    /// The size of an axis, or of a part of one, of `what`.
    pub fn extent(&mut self, expr: ExprId, what: &str) -> Result<Id> {
        let id = self.typed(expr, Type::Int)?;
        match self.graph.as_int(id) {
            None => self.as_length(id),
            Some(0..) => Ok(id),
            Some(size) => {
                let numbers = self.numbers(&[expr]);
                self.refuse(format!(
                    "{what} would have the negative size {size}{numbers}"
                ))
            }
        }
    }

    /// A tensor's sizes, each axis as one part.
    pub fn plain_shape(&mut self, tensor: TensorId) -> Vec<Vec<Id>> {
        let axes = 0..self.graph.tensor(tensor).shape.len();
        axes.map(|axis| vec![self.graph.size(tensor, axis)])
            .collect()
    }

    /// Empty axes aside, so that strides cannot overflow either.
    pub fn require_addressable(&self, what: &str, sizes: &[i64]) -> Result<()> {
        let mut sizes_in_bytes = sizes.iter().map(|&size| size.max(1));
        match sizes_in_bytes.try_fold(DType::F64.size() as i64, i64::checked_mul) {
            Some(_) => Ok(()),
            None => self.refuse(format!(
                "the size of {what} overflows: its shape is {sizes:?}"
            )),
        }
    }

    /// The shape of a tensor about to be made, and how many axes each declared entry stands for.
    pub fn shape_of(&mut self, spec: &TensorSpec, what: &str) -> Result<(Shape, Vec<usize>)> {
        let (mut shape, mut spans) = (Vec::new(), Vec::new());
        for axis in &spec.axes {
            let before = shape.len();
            match axis {
                Axis::Size(size) => shape.push(vec![self.extent(*size, what)?]),
                Axis::Product(parts) => {
                    let parts = parts.iter().map(|&part| self.extent(part, what));
                    shape.push(parts.collect::<Result<_>>()?);
                }
                Axis::Group(slot, _) => {
                    shape.extend(self.group(*slot)?.into_iter().map(|size| vec![size]));
                }
            }
            spans.push(shape.len() - before);
        }
        self.flush_faults()?;
        if shape.len() > MAX_RANK {
            let rank = shape.len();
            return self.refuse(format!(
                "{what} would have rank {rank}, but the limit is {MAX_RANK}"
            ));
        }
        self.require_addressable(what, &self.capacities(&shape.concat()))?;
        Ok((shape.into(), spans))
    }

    /// Makes `elem` stand for `dtype`, or checks that it does.
    pub fn settle_type(&mut self, elem: Elem, dtype: DType, what: &str) -> Result<()> {
        let known = self.known_dtype(elem);
        let Elem::Param(place) = elem else {
            return match known.filter(|&known| known != dtype) {
                Some(known) => self.refuse(format!("{what} is {dtype}, but must be {known}")),
                None => Ok(()),
            };
        };
        let param = &self.frame.decl.item.type_params[place];
        let (name, bound) = (&param.name, param.bound);
        if !bound.allows(dtype) {
            return self.refuse(format!(
                "{what} is {dtype}, but `{name}` is bound by `{bound:?}`"
            ));
        }
        if let Some(known) = known.filter(|&known| known != dtype) {
            return self.refuse(format!("{what} is {dtype}, but `{name}` is {known}"));
        }
        self.frame.dtypes[place] = Some(dtype);
        Ok(())
    }

    /// Binds the new names in the declared shapes and checks the rest. Returns the shapes with
    /// their product axes in parts.
    pub fn match_shapes(&mut self, declared: &[Declared<'a>]) -> Result<Vec<Shape>> {
        let (mut shapes, mut open) = (Vec::new(), Vec::new());
        for (place, one) in declared.iter().enumerate() {
            self.match_names(one, place, &mut open)?;
            shapes.push(self.plain_shape(one.tensor));
        }
        // An axis may need a name that a later product binds.
        while !open.is_empty() {
            let (count, mut lacking) = (open.len(), None);
            for axis in std::mem::take(&mut open) {
                match self.match_axis(&declared[axis.tensor], &axis) {
                    Ok(parts) => shapes[axis.tensor][axis.axis] = parts,
                    Err(stop @ Stop::Unbound(_)) => {
                        lacking = Some(stop);
                        open.push(axis);
                    }
                    Err(stop) => return Err(stop),
                }
            }
            if let Some(stop) = lacking.filter(|_| open.len() == count) {
                return Err(stop);
            }
        }
        self.lengths.are_arriving = false;
        for one in declared {
            self.require_addressable(&one.what, &self.graph.tensor(one.tensor).shape)?;
        }
        self.flush_faults()?;
        Ok(shapes.into_iter().map(Shape::from).collect())
    }

    /// How many axes a declared entry stands for; none for a group that is still new.
    pub fn known_len(&self, axis: &Axis) -> usize {
        match axis {
            Axis::Group(slot, _) => self.group(*slot).map_or(0, |group| group.len()),
            _ => 1,
        }
    }

    pub fn new_name(&self, expr: ExprId) -> Option<Slot> {
        match *self.expr(expr) {
            Expr::Local(slot) if self.frame.slots[slot].is_none() => Some(slot),
            _ => None,
        }
    }

    /// The size that a new name, or a member of a new group, takes from an axis.
    fn size_for(&mut self, slot: Slot, tensor: TensorId, axis: usize) -> Id {
        if let Some(length) = self.arrive(slot, tensor, axis, 1) {
            let parts = [self.graph.length(length)];
            self.graph.set_parts(tensor, axis, &parts);
        }
        self.graph.size(tensor, axis)
    }

    /// Lays the declared entries over the axes, and binds those that are bare new names.
    fn match_names(
        &mut self,
        one: &Declared<'a>,
        place: usize,
        open: &mut Vec<Open<'a>>,
    ) -> Result<()> {
        let sizes = self.graph.tensor(one.tensor).shape.clone();
        let (what, axes) = (&one.what, &one.spec.axes);
        let least: usize = axes.iter().map(|axis| self.known_len(axis)).sum();
        let is_new =
            |axis: &Axis| matches!(axis, Axis::Group(slot, _) if self.local(*slot).is_err());
        let stretches = axes.iter().any(is_new);
        let wrong_rank = |binder: &Self, wanted: usize, bound: &str| {
            let mut known = String::new();
            for axis in axes {
                if let Axis::Group(slot, _) = *axis
                    && let Ok(group) = binder.group(slot)
                {
                    let group = binder.capacities(&group);
                    known += &format!(" (..{} = {group:?})", binder.name(slot));
                }
            }
            binder.refuse(format!(
                "{what} has shape {sizes:?}, but must have rank {wanted}{bound}{known}"
            ))
        };
        if sizes.len() < least || (sizes.len() > least && !stretches) {
            return wrong_rank(self, least, if stretches { " or more" } else { "" });
        }
        let mut at = 0;
        for (entry, axis) in axes.iter().enumerate() {
            let after: usize = axes[entry + 1..]
                .iter()
                .map(|axis| self.known_len(axis))
                .sum();
            if at + self.known_len(axis) + after > sizes.len() {
                return wrong_rank(self, at + self.known_len(axis) + after, " or more");
            }
            let parts = match *axis {
                Axis::Group(slot, end) => {
                    at = self.match_group(one, slot, end, at..sizes.len() - after)?;
                    continue;
                }
                Axis::Size(ref size) => std::slice::from_ref(size),
                Axis::Product(ref parts) => parts,
            };
            match parts {
                &[size] if let Some(slot) = self.new_name(size) => {
                    self.frame.slots[slot] = Some(Val::Scalar(self.size_for(slot, one.tensor, at)));
                }
                _ => open.push(Open {
                    tensor: place,
                    axis: at,
                    parts,
                }),
            }
            at += 1;
        }
        match at == sizes.len() {
            true => Ok(()),
            false => wrong_rank(self, at, ""),
        }
    }

    /// Matches a group that starts `room` and ends within it. Returns the axis after the group.
    fn match_group(
        &mut self,
        one: &Declared<'a>,
        slot: Slot,
        end: Option<ExprId>,
        room: std::ops::Range<usize>,
    ) -> Result<usize> {
        let sizes = self.graph.tensor(one.tensor).shape.clone();
        let (what, known) = (&one.what, self.group(slot).ok());
        let end = match (end, &known) {
            (Some(end), _) => {
                let given = self.size(end)?;
                let axis = if given < 0 {
                    given + sizes.len() as i64
                } else {
                    given
                };
                if !(room.start as i64..=room.end as i64).contains(&axis) {
                    let message =
                        format!("axis {given} is out of range for {what}, of shape {sizes:?}");
                    return self.refuse(message);
                }
                axis as usize
            }
            (None, Some(known)) => room.start + known.len(),
            (None, None) => room.end,
        };
        let axes = room.start..end;
        let Some(known) = known else {
            let ids: Vec<_> = axes
                .map(|axis| self.size_for(slot, one.tensor, axis))
                .collect();
            self.set_group(slot, ids);
            return Ok(end);
        };
        let fits = |(axis, &size): (usize, &Id)| self.fit(one.tensor, axis, &[size]);
        if known.len() != axes.len() || !axes.clone().zip(&known).all(fits) {
            let (name, known, found) = (self.name(slot), self.capacities(&known), &sizes[axes]);
            let message =
                format!("{what} has shape {sizes:?}, but `..{name}` is {known:?}, not {found:?}");
            return self.refuse(message);
        }
        Ok(end)
    }

    fn match_axis(&mut self, one: &Declared<'a>, open: &Open<'a>) -> Result<Vec<Id>> {
        let mut names = open.parts.iter().enumerate();
        let new = names.find_map(|(place, &part)| Some((place, self.new_name(part)?)));
        let mut parts = Vec::new();
        for (place, &part) in open.parts.iter().enumerate() {
            parts.push(if new.is_some_and(|new| new.0 == place) {
                self.graph.int(1)
            } else {
                self.extent(part, &one.what)?
            });
        }
        let (tensor, axis) = (one.tensor, open.axis);
        let (sizes, known) = (
            self.graph.tensor(tensor).shape.clone(),
            product(&self.capacities(&parts)),
        );
        if let Some((place, slot)) = new.filter(|_| known > 0) {
            let is_fixed = parts.iter().all(|&part| self.graph.as_int(part).is_some());
            let is_whole = is_fixed && sizes[axis] % known == 0;
            let length = is_whole.then(|| self.arrive(slot, tensor, axis, known));
            parts[place] = match length.flatten() {
                Some(length) => length,
                None => {
                    let whole = self.graph.parts(tensor, axis);
                    let whole: Vec<Id> = whole.iter().map(|part| part.value).collect();
                    self.quotient(&whole, &parts)?
                }
            };
            self.frame.slots[slot] = Some(Val::Scalar(parts[place]));
        }
        let rule = match new {
            Some(_) if known == 0 => "cannot be divided into parts of 0".to_owned(),
            _ if self.fit(tensor, axis, &parts) => return Ok(parts),
            None => format!("must be {known}"),
            Some((_, slot)) => {
                self.frame.slots[slot] = None;
                format!("must be a multiple of {known}")
            }
        };
        let (what, numbers) = (&one.what, self.numbers(open.parts));
        self.refuse(format!(
            "{what} has shape {sizes:?}, but its axis {axis} {rule}{numbers}"
        ))
    }

    /// The sizes of the parts of a split, one of which may be inferred from those of the `whole`.
    pub fn split_sizes(
        &mut self,
        sizes: &[Option<ExprId>],
        whole: Option<&[Id]>,
    ) -> Result<Vec<Id>> {
        let one = self.graph.int(1);
        let each = sizes
            .iter()
            .map(|size| size.map_or(Ok(one), |size| self.extent(size, "a split")));
        let mut parts: Vec<_> = each.collect::<Result<_>>()?;
        self.require_addressable("a split", &self.capacities(&parts))?;
        let Some(whole) = whole else { return Ok(parts) };
        if let Some(place) = sizes.iter().position(Option::is_none) {
            parts[place] = self.quotient(whole, &parts)?;
        }
        let [found, wanted] = [&parts[..], whole].map(|parts| self.graph.product(parts));
        if !self.assume_equal(found, wanted) {
            let given: Vec<_> = sizes.iter().flatten().copied().collect();
            let (numbers, parts) = (self.numbers(&given), self.capacities(&parts));
            let whole = product(&self.capacities(whole));
            return self.refuse(format!(
                "an axis of {whole} does not split into {parts:?}{numbers}"
            ));
        }
        Ok(parts)
    }
}
