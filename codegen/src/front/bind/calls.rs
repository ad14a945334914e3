//! Calls, which are inlined. Equal calls share one result, so chains of them stay small.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::faults::Fault;
use super::shapes::Declared;
use super::state::{Binder, Frame, Result, Shape, Val};
use super::tensors::Wanted;
use crate::DType;
use crate::front::decl::tree::{Body, ExprId, FormalType, Link, Pattern, Slot, TensorSpec};
use crate::front::decl::{Decl, Elem, ScalarType, Value};
use crate::ir::{Id, TensorId, Type};

pub(super) struct Helper<'a> {
    params: &'a [Pattern],
    body: ExprId,
    calls: FxHashMap<Vec<Val>, Remembered>,
}

impl<'a> Helper<'a> {
    pub fn new(params: &'a [Pattern], body: ExprId) -> Self {
        Self {
            params,
            body,
            calls: FxHashMap::default(),
        }
    }

    pub fn forget(&mut self) {
        self.calls.clear();
    }
}

/// The callee, its arguments, and the types given for its parameters and then its results.
pub(super) type CallKey = (*const Decl, Vec<Val>, Vec<Option<DType>>);

#[derive(Clone)]
pub(super) struct Remembered {
    value: Val,
    faults: Vec<Fault>,
    /// The enclosing conditions, if the value depends on them.
    path: Option<Vec<Id>>,
}

impl<'a> Binder<'a> {
    /// The `earlier` result if it still holds, or else that of `work`.
    fn recall(
        &mut self,
        earlier: Option<Remembered>,
        work: impl FnOnce(&mut Self) -> Result<Val>,
    ) -> Result<Remembered> {
        let holds =
            |earlier: &Remembered| earlier.path.as_ref().is_none_or(|path| *path == self.path);
        let result = match earlier.filter(holds) {
            Some(earlier) => earlier,
            None => {
                let (first_fault, path_uses) = (self.faults.len(), self.path_uses);
                Remembered {
                    value: work(self)?,
                    // A tensor op has handed over its faults, and any before them.
                    faults: self.take_faults(first_fault.min(self.faults.len())),
                    path: (self.path_uses > path_uses).then(|| self.path.clone()),
                }
            }
        };
        self.path_uses += usize::from(result.path.is_some());
        self.faults.extend_from_slice(&result.faults);
        Ok(result)
    }

    pub fn call_helper(&mut self, slot: Slot, args: &[ExprId]) -> Result<Val> {
        let Val::Helper(place) = self.local(slot)? else {
            unreachable!("the checker saw a helper in this slot");
        };
        let args = self.eval_all(args)?;
        let Helper { params, body, .. } = self.helpers[place];
        let result = self.recall(self.helpers[place].calls.get(&args).cloned(), |binder| {
            for (param, arg) in params.iter().zip(&args) {
                binder.assign(param, arg.clone())?;
            }
            binder.eval(body)
        })?;
        self.helpers[place].calls.insert(args, result.clone());
        Ok(result.value)
    }

    /// `hints` are the types declared for the results, which settle what the inputs do not.
    pub fn call(
        &mut self,
        link: Link,
        types: &[Option<Elem>],
        args: &[ExprId],
        hints: &[Option<DType>],
    ) -> Result<Val> {
        let callee: &'a Decl = &self.frame.decl.links[link];
        let args = self.eval_all(args)?;
        let types = types
            .iter()
            .map(|elem| elem.map(|elem| self.dtype(elem)).transpose());
        let types = types.collect::<Result<_>>()?;
        self.call_with(callee, args, types, hints)
    }

    pub fn call_with(
        &mut self,
        callee: &'a Decl,
        args: Vec<Val>,
        mut types: Vec<Option<DType>>,
        hints: &[Option<DType>],
    ) -> Result<Val> {
        types.resize(callee.type_params().len(), None);
        let key = (
            std::ptr::from_ref(callee),
            args,
            [&types[..], hints].concat(),
        );
        let result = self.recall(self.calls.get(&key).cloned(), |binder| {
            let caller = std::mem::replace(&mut binder.frame, Frame::new(callee, true));
            let result = binder.run_callee(key.1.clone(), &types, hints);
            binder.frame = caller;
            result
        })?;
        self.calls.insert(key, result.clone());
        Ok(result.value)
    }

    fn run_callee(
        &mut self,
        args: Vec<Val>,
        types: &[Option<DType>],
        hints: &[Option<DType>],
    ) -> Result<Val> {
        if let Body::Scalar(value) = self.frame.decl.item.body {
            self.pass(args)?;
            return self.eval(value);
        }
        if let Some(name) = self.frame.decl.first_mutable() {
            return self.refuse(format!(
                "`{name}` is `&mut`, so no other op can call this one"
            ));
        }
        if self.sizes_only {
            return self.run_for_sizes(args);
        }
        if !self.path.is_empty() {
            return self.refuse("an op that gives tensors can be called only at the top level");
        }
        for (place, dtype) in types.iter().enumerate() {
            if let Some(dtype) = *dtype {
                self.settle_type(Elem::Param(place), dtype, "the type given")?;
            }
        }
        let results = self.run_tensor_op(args, hints)?.into_iter();
        let mut results: Vec<_> = results.map(|(id, shape)| Val::Tensor(id, shape)).collect();
        Ok(match results.len() {
            1 => results.remove(0),
            _ => Val::Items(results.into()),
        })
    }

    /// Gives the parameters of the running op their values.
    pub fn pass(&mut self, args: Vec<Val>) -> Result<()> {
        for (formal, arg) in self.frame.decl.item.formals.iter().zip(args) {
            if let FormalType::Scalar(ty, _) = formal.ty
                && self.frame.is_callee
            {
                self.require_scalars(&formal.name, ty, &arg)?;
            }
            self.frame.slots[formal.slot] = Some(if formal.optional {
                arg.into_option()
            } else {
                arg
            });
        }
        Ok(())
    }

    /// Inside an op every integer is an `i64`, so a callee's `usize` has to be checked.
    fn require_scalars(&mut self, name: &str, ty: ScalarType, value: &Val) -> Result<()> {
        let id = match value {
            Val::None => return Ok(()),
            Val::Some(inner) => return self.require_scalars(name, ty, inner),
            Val::Items(items) => {
                return items
                    .iter()
                    .try_for_each(|item| self.require_scalars(name, ty, item));
            }
            other => self.scalar(other)?,
        };
        match ty {
            ScalarType::F32 | ScalarType::F64 => self.of_type(id, Type::Real)?,
            ScalarType::Bool => self.of_type(id, Type::Bool)?,
            ScalarType::Usize | ScalarType::Int(_) | ScalarType::Enum(_) => {
                self.of_type(id, Type::Int)?
            }
        };
        if ty == ScalarType::Usize {
            let negative = self.graph.below(id, 0);
            self.fault(negative, |binder| {
                let shown = binder
                    .show(value)
                    .map_or(String::new(), |int| format!(", but is {int}"));
                format!("`{name}` must not be negative{shown}")
            });
        }
        Ok(())
    }

    pub fn run_tensor_op(
        &mut self,
        args: Vec<Val>,
        hints: &[Option<DType>],
    ) -> Result<Vec<(TensorId, Shape)>> {
        let item = &self.frame.decl.item;
        let Body::Tensors(statements, result, outputs) = &item.body else {
            return self.refuse("this is not an op");
        };
        self.enter(args.clone(), outputs, hints)?;
        self.top_level(statements)?;
        let wanted: Vec<_> = outputs
            .iter()
            .map(|spec| Wanted { spec, name: None })
            .collect();
        let mut results = self.declared_tensors(*result, &wanted)?;
        if let Some(link) = item.gradient {
            self.name_gradient(link, args, outputs, &mut results);
        }
        Ok(results)
    }

    /// Gives the running op its arguments, and binds the types and sizes of its signature.
    pub fn enter(
        &mut self,
        args: Vec<Val>,
        outputs: &[TensorSpec],
        hints: &[Option<DType>],
    ) -> Result<()> {
        let item = &self.frame.decl.item;
        self.pass(args)?;
        let (mut formals, mut declared) = (Vec::new(), Vec::new());
        for formal in &item.formals {
            let FormalType::Tensor(spec) = &formal.ty else {
                continue;
            };
            let tensor = match self.local(formal.slot)? {
                Val::None => continue,
                Val::Tensor(tensor, _) => tensor,
                Val::Some(inner) if let Val::Tensor(tensor, _) = *inner => tensor,
                _ => return self.mistyped("a tensor"),
            };
            let what = format!("`{}`", formal.name);
            self.settle_type(spec.elem, self.graph.tensor(tensor).dtype, &what)?;
            formals.push(formal);
            declared.push(Declared { tensor, spec, what });
        }
        for (output, hint) in outputs.iter().zip(hints) {
            if let (None, Some(dtype)) = (self.known_dtype(output.elem), *hint) {
                self.settle_type(output.elem, dtype, "the result")?;
            }
        }
        let shapes = self.match_shapes(&declared)?;
        for ((formal, one), shape) in formals.into_iter().zip(declared).zip(shapes) {
            let tensor = Val::Tensor(one.tensor, shape);
            self.frame.slots[formal.slot] = Some(if formal.optional {
                tensor.into_option()
            } else {
                tensor
            });
            if self.frame.is_callee {
                self.isolate(formal.slot);
            }
        }
        Ok(())
    }

    pub fn new_options(&mut self, link: Link, required: &[ExprId]) -> Result<Val> {
        let options: &'a Decl = &self.frame.decl.links[link];
        let mut required = self.eval_all(required)?.into_iter();
        let mut fields = Vec::new();
        for (param, formal) in options.params().iter().zip(&options.item.formals) {
            let value = match &param.default {
                Some(default) => self.constant(default),
                None => required
                    .next()
                    .map_or_else(|| self.mistyped("complete"), Ok)?,
            };
            if let FormalType::Scalar(ty, _) = formal.ty {
                self.require_scalars(&param.name, ty, &value)?;
            }
            fields.push((param.name.clone(), value));
        }
        Ok(Val::Options(fields.into()))
    }

    pub fn set_option(
        &mut self,
        link: Link,
        options: ExprId,
        name: &str,
        value: ExprId,
    ) -> Result<Val> {
        let formals = &self.frame.decl.links[link].item.formals;
        let (options, value) = (self.eval(options)?, self.eval(value)?);
        let place = formals.iter().position(|formal| formal.name == name);
        let (Val::Options(fields), Some(place)) = (options, place) else {
            return self.mistyped("an option struct");
        };
        if let FormalType::Scalar(ty, _) = formals[place].ty {
            self.require_scalars(name, ty, &value)?;
        }
        let mut fields = fields.to_vec();
        fields[place].1 = if formals[place].optional {
            value.into_option()
        } else {
            value
        };
        Ok(Val::Options(fields.into()))
    }

    pub fn constant(&mut self, value: &Value) -> Val {
        match *value {
            Value::None => Val::None,
            Value::Int(int) | Value::Variant(int) => Val::Scalar(self.graph.int(int)),
            Value::Real(real) => Val::Scalar(self.graph.real(real)),
            Value::Bool(flag) => Val::Scalar(self.graph.bool(flag)),
            Value::Array(ref items) => Val::Items(
                items
                    .iter()
                    .map(|item| self.constant(item))
                    .collect::<Rc<_>>(),
            ),
        }
    }
}
