//! Declared shapes: working them out, and matching them against tensors.

use super::state::{Binder, Result, Shape, Stop, Val};
use crate::DType;
use crate::front::decl::tree::{Axis, Expr, ExprId, Slot, TensorSpec};
use crate::front::decl::{Elem, MAX_RANK};
use crate::ir::{TensorId, Type};

pub(super) fn plain_shape(sizes: &[i64]) -> Shape {
    sizes.iter().map(|&size| vec![size]).collect()
}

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
    pub fn extent(&mut self, expr: ExprId, what: &str) -> Result<i64> {
        match self.size(expr)? {
            size @ 0.. => Ok(size),
            size => {
                let numbers = self.numbers(&[expr]);
                self.refuse(format!(
                    "{what} would have the negative size {size}{numbers}"
                ))
            }
        }
    }

    pub fn group_sizes(&self, slot: Slot) -> Result<Vec<i64>> {
        let sizes = self.group(slot)?.into_iter();
        Ok(sizes.filter_map(|id| self.graph.as_int(id)).collect())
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
                    shape.extend(self.group_sizes(*slot)?.into_iter().map(|size| vec![size]));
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
        self.require_addressable(what, &shape.concat())?;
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
            shapes.push(plain_shape(&self.graph.tensor(one.tensor).shape).to_vec());
            self.match_names(one, place, &mut open)?;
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

    fn set_size(&mut self, slot: Slot, size: i64) {
        self.frame.slots[slot] = Some(Val::Scalar(self.graph.int(size)));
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
                    && let Ok(group) = binder.group_sizes(slot)
                {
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
                &[size] if let Some(slot) = self.new_name(size) => self.set_size(slot, sizes[at]),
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
        let (what, known) = (&one.what, self.group_sizes(slot).ok());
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
        let found = &sizes[room.start..end];
        if let Some(known) = known.filter(|known| known != found) {
            let name = self.name(slot);
            let message =
                format!("{what} has shape {sizes:?}, but `..{name}` is {known:?}, not {found:?}");
            return self.refuse(message);
        }
        let ids: Vec<_> = found.iter().map(|&size| self.graph.int(size)).collect();
        self.set_group(slot, ids);
        Ok(end)
    }

    fn match_axis(&mut self, one: &Declared<'a>, open: &Open<'a>) -> Result<Vec<i64>> {
        let new = open
            .parts
            .iter()
            .position(|&part| self.new_name(part).is_some());
        let mut parts = Vec::new();
        for (place, &part) in open.parts.iter().enumerate() {
            parts.push(if Some(place) == new {
                1
            } else {
                self.extent(part, &one.what)?
            });
        }
        let sizes = &self.graph.tensor(one.tensor).shape;
        let (found, known) = (sizes[open.axis], product(&parts));
        let rule = match new {
            None if found == known => return Ok(parts),
            None => format!("must be {known}"),
            Some(_) if known == 0 => "cannot be divided into parts of 0".to_owned(),
            Some(_) if found % known != 0 => format!("must be a multiple of {known}"),
            Some(place) => {
                parts[place] = found / known;
                let slot = self.new_name(open.parts[place]).expect("found above");
                self.set_size(slot, parts[place]);
                return Ok(parts);
            }
        };
        let (what, axis, numbers) = (&one.what, open.axis, self.numbers(open.parts));
        self.refuse(format!(
            "{what} has shape {sizes:?}, but its axis {axis} {rule}{numbers}"
        ))
    }

    /// The sizes of the parts of a split, one of which may be inferred from the `whole`.
    pub fn split_sizes(
        &mut self,
        sizes: &[Option<ExprId>],
        whole: Option<i64>,
    ) -> Result<Vec<i64>> {
        let each = sizes
            .iter()
            .map(|size| size.map_or(Ok(1), |size| self.extent(size, "a split")));
        let mut parts: Vec<_> = each.collect::<Result<_>>()?;
        self.require_addressable("a split", &parts)?;
        let Some(whole) = whole else { return Ok(parts) };
        if let Some(place) = sizes.iter().position(Option::is_none) {
            parts[place] = whole.checked_div(product(&parts)).unwrap_or(0);
        }
        if product(&parts) != whole {
            let given: Vec<_> = sizes.iter().flatten().copied().collect();
            let numbers = self.numbers(&given);
            return self.refuse(format!(
                "an axis of {whole} does not split into {parts:?}{numbers}"
            ));
        }
        Ok(parts)
    }
}
