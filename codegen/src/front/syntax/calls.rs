//! Calls of helpers and other ops, option structs, and what they assume of other items.

use std::rc::Rc;

use proc_macro2::Span;
use syn::spanned::Spanned;
use syn::{Ident, Path, Result};

use super::checker::{Checker, Typed, as_ident, counted, fail, last_name, name_of, ungroup};
use super::folds::ends_in_closure;
use super::shapes::after_dots;
use super::types::{self, Rank, TensorTy, Ty};
use super::values::split_path;
use super::{Expectation, Offer};
use crate::DType;
use crate::front::decl::Elem;
use crate::front::decl::interface::{Kind, Part};
use crate::front::decl::tree::{Body, Builtin, Expr, ExprId, Link, Reduction, Slot};

/// An [`Expectation`] whose type may still be unknown.
pub(super) struct Assumption {
    link: Link,
    part: Part,
    span: Span,
    what: Assumed,
}

enum Assumed {
    /// With the whole message.
    Kind(Kind, String),
    /// With the message's subject.
    Type(Ty, String),
}

impl Checker {
    pub fn call(&mut self, call: &syn::ExprCall) -> Result<Typed> {
        let path = callee_path(call)?;
        if let Some(name) = path.get_ident() {
            if self.find(name).is_some()
                && let (slot, Ty::Helper(params, result)) = self.lookup(name)?
            {
                return Ok((self.helper_call(call, slot, &params)?, (*result).clone()));
            }
            if let Some(typed) = self.builtin_call(name, call)? {
                return Ok(typed);
            }
        }
        if let Some((of, name)) = split_path(path) {
            if name == "new" {
                return self.new_options(&of, call);
            }
            if name == "from_bits" {
                let of = self.elem_named(&last_name(&of));
                let Some(Elem::Fixed(
                    dtype @ (DType::F16 | DType::BF16 | DType::F32 | DType::F8E4M3 | DType::F8E5M2),
                )) = of
                else {
                    return fail(
                        path,
                        "`from_bits` is for `f16`, `bf16`, `f32` and the 8-bit floats",
                    );
                };
                require_args(call, 1)?;
                let bits = self.typed(&call.args[0], &Ty::Int)?;
                return Ok((self.apply(Builtin::FromBits(dtype), vec![bits]), Ty::Real));
            }
        }
        let name = last_name(path);
        let message = format!(
            "`{name}` does not give a single value; name a tensor with its type: \
             `let y: [T; [..]] = {name}(..);`"
        );
        if call.args.iter().any(|arg| self.mentions_tensor(arg)) {
            return fail(path, message);
        }
        let link = self.callee(path)?;
        let any = Kind::new(Kind::ANY_CLASS, Kind::ANY_WRAPPING, 0, 0);
        self.assume(link, Part::Value, any, path, message);
        let args = self.arguments(link, Part::Params, call)?;
        let ty = self
            .types
            .fresh(types::INT | types::REAL | types::BOOL | types::TUPLE);
        self.assume_type(
            link,
            Part::Value,
            &ty,
            path,
            format!("the result of `{name}`"),
        );
        Ok((self.push(Expr::Call(link, Vec::new(), args)), ty))
    }

    fn builtin_call(&mut self, name: &Ident, call: &syn::ExprCall) -> Result<Option<Typed>> {
        // No op takes a closure, so one that has a name that came later keeps it.
        let has_closure = ends_in_closure(call);
        Ok(Some(match name_of(name).as_str() {
            "any" if has_closure => self.quantifier(false, call)?,
            "all" if has_closure => self.quantifier(true, call)?,
            "fold" if has_closure => self.fold(call)?,
            "product" if has_closure => self.reduction(Reduction::Product, call)?,
            "argsort" | "argsort_desc" if has_closure => {
                let message = format!("a sort is read at one rank: `{name}(0..N, |j| key)[i]`");
                return fail(name, message);
            }
            "position"
                if let (1, Some(group)) = (
                    call.args.len(),
                    call.args.first().and_then(after_dots).and_then(as_ident),
                ) =>
            {
                let (slot, Ty::Indices(_)) = self.lookup(group)? else {
                    return fail(group, format!("`{group}` is not a group of indices"));
                };
                (self.push(Expr::Position(slot)), Ty::Int)
            }
            "sum" => self.reduction(Reduction::Sum, call)?,
            "max" => self.reduction(Reduction::Max, call)?,
            "min" => self.reduction(Reduction::Min, call)?,
            "argmax" => self.reduction(Reduction::ArgMax, call)?,
            "argmin" => self.reduction(Reduction::ArgMin, call)?,
            "split" => {
                require_args(call, 2)?;
                self.split(&call.args[0], &call.args[1])?
            }
            "detach" => {
                require_args(call, 1)?;
                let (value, ty) = self.of_class(&call.args[0], types::REAL | types::OPAQUE)?;
                (self.apply(Builtin::Detach, vec![value]), ty)
            }
            "Some" => {
                require_args(call, 1)?;
                let (value, ty) = self.value(&call.args[0])?;
                (self.push(Expr::Some(value)), Ty::Option(Rc::new(ty)))
            }
            "scatter_sum" | "vjp" => {
                let message = format!("`{name}` gives a tensor; name it: `let y: [T; [..]] = ..;`");
                return fail(name, message);
            }
            _ => return Ok(None),
        }))
    }

    fn helper_call(&mut self, call: &syn::ExprCall, helper: Slot, params: &[Ty]) -> Result<ExprId> {
        require_args(call, params.len())?;
        let args = call.args.iter().zip(params);
        let args = args.map(|(arg, ty)| self.typed(arg, ty));
        let args = args.collect::<Result<_>>()?;
        Ok(self.push(Expr::CallHelper(helper, args)))
    }

    /// A call of a tensor op. Without `outputs` it is the argument of another, and gives one.
    pub fn tensor_call(
        &mut self,
        call: &syn::ExprCall,
        outputs: Option<&[Rc<TensorTy>]>,
    ) -> Result<ExprId> {
        let mut path = callee_path(call)?.clone();
        let name = last_name(&path);
        let is_helper = |slot: Slot| matches!(self.locals[slot].ty, Ty::Helper(..));
        if path
            .get_ident()
            .and_then(|name| self.find(name))
            .is_some_and(is_helper)
            || call
                .args
                .iter()
                .any(|arg| matches!(arg, syn::Expr::Closure(_)))
        {
            return fail(
                path,
                "this gives a value, not a tensor; one of rank 0 is `|| value`",
            );
        }
        let last = path.segments.last_mut().expect("a path has a segment");
        let type_args = std::mem::take(&mut last.arguments);
        let link = self.callee(&path)?;
        let count = outputs.map_or(1, <[_]>::len);
        let message = format!(
            "`{name}` does not give {}",
            counted(count, "tensor", "tensors")
        );
        self.assume(link, Part::Outputs, Kind::count(count), &path, message);
        let mut types = Vec::new();
        if let syn::PathArguments::AngleBracketed(given) = &type_args {
            for arg in &given.args {
                types.push(match arg {
                    syn::GenericArgument::Type(syn::Type::Infer(_)) => None,
                    syn::GenericArgument::Type(ty) => Some(self.elem(ty)?),
                    _ => return fail(arg, "expected an element type or `_`"),
                });
            }
            let message = format!("`{name}` has another number of type parameters");
            self.assume(
                link,
                Part::TypeParams,
                Kind::count(types.len()),
                given,
                message,
            );
        }
        let args = self.arguments(link, Part::Params, call)?;
        for (place, output) in outputs.unwrap_or_default().iter().enumerate() {
            let subject = format!("the result of `{name}`");
            self.assume_type(
                link,
                Part::Output(place),
                &Ty::Tensor(output.clone()),
                &path,
                subject,
            );
        }
        Ok(self.push(Expr::Call(link, types, args)))
    }

    /// `#[op(vjp = path)]`, once the op's own signature and body are known.
    pub fn named_gradient(&mut self, path: &Path) -> Result<()> {
        let Body::Tensors(_, _, outputs) = &self.item.body else {
            return fail(path, "`vjp` goes on an op that gives tensors");
        };
        if let Some(formal) = self.item.formals.iter().find(|formal| formal.mutable) {
            return fail(
                path,
                format!("`{}` is `&mut`, so this op has no gradient", formal.name),
            );
        }
        let (item, name) = (&self.item, last_name(path));
        let cotangents = outputs
            .iter()
            .filter(|spec| item.has_gradient(spec.elem))
            .count();
        let (params, gradients) = (item.formals.len(), item.differentiable_formals().count());
        let link = self.callee(path)?;
        let message = format!(
            "`{name}` must take this op's {}, and then {}",
            counted(params, "parameter", "parameters"),
            counted(cotangents, "cotangent", "cotangents"),
        );
        self.assume(
            link,
            Part::Params,
            Kind::count(params + cotangents),
            path,
            message,
        );
        let message = format!(
            "`{name}` must give {}",
            counted(gradients, "gradient", "gradients")
        );
        self.assume(link, Part::Outputs, Kind::count(gradients), path, message);
        for place in 0..params {
            let (ty, subject) = (
                self.locals[place].ty.clone(),
                format!("argument {} of `{name}`", place + 1),
            );
            self.assume_type(link, Part::Param(place), &ty, path, subject);
        }
        self.item.gradient = Some(link);
        Ok(())
    }

    /// Whether `expr` is a tensor, or a call that takes one.
    fn mentions_tensor(&self, expr: &syn::Expr) -> bool {
        match ungroup(expr) {
            syn::Expr::Path(path) => {
                let slot = path.path.get_ident().and_then(|name| self.find(name));
                slot.is_some_and(|slot| matches!(self.locals[slot].ty, Ty::Tensor(_)))
            }
            syn::Expr::Call(call) => self.is_tensor_call(call),
            _ => false,
        }
    }

    fn is_tensor_call(&self, call: &syn::ExprCall) -> bool {
        let name = as_ident(&call.func);
        !name.is_some_and(|name| name == "Some" || name == "vjp" || self.find(name).is_some())
            && call.args.iter().any(|arg| self.mentions_tensor(arg))
    }

    fn callee(&mut self, path: &Path) -> Result<Link> {
        if path.segments.iter().any(|s| !s.arguments.is_none()) {
            return fail(path, "unexpected type arguments");
        }
        if path
            .get_ident()
            .is_some_and(|name| name_of(name) == self.item.name)
        {
            return fail(path, "an op cannot call itself, since calls are inlined");
        }
        Ok(self.link(path))
    }

    fn arguments(&mut self, link: Link, arity: Part, call: &syn::ExprCall) -> Result<Vec<ExprId>> {
        let (name, count) = (last_name(&self.links[link]), call.args.len());
        let message = format!(
            "`{name}` does not take {}",
            counted(count, "argument", "arguments")
        );
        self.assume(link, arity, Kind::count(count), &call.func, message);
        let mut args = Vec::new();
        for (place, arg) in call.args.iter().enumerate() {
            let subject = format!("argument {} of `{name}`", place + 1);
            args.push(match ungroup(arg) {
                syn::Expr::Call(inner) if self.is_tensor_call(inner) => {
                    let kind = Kind::new(Kind::ANY_TENSOR, Kind::PLAIN, 0, usize::MAX);
                    let message = format!("{subject} is not a tensor");
                    self.assume(link, Part::Param(place), kind, &inner.func, message);
                    self.tensor_call(inner, None)?
                }
                _ => {
                    let (id, ty) = self.value(arg)?;
                    self.assume_type(link, Part::Param(place), &ty, arg, subject);
                    id
                }
            });
        }
        Ok(args)
    }

    pub fn options_link(&mut self, path: &Path) -> Link {
        let link = self.link(path);
        let message = format!("`{}` is not an option struct", last_name(path));
        self.assume(link, Part::Fields, Kind::count(0), path, message);
        link
    }

    fn new_options(&mut self, of: &Path, call: &syn::ExprCall) -> Result<Typed> {
        let link = self.options_link(of);
        let required = self.arguments(link, Part::New, call)?;
        let id = self.push(Expr::Options(link, required));
        Ok((id, Ty::Options(link)))
    }

    /// `options.field(value)`
    pub fn setting(
        &mut self,
        link: Link,
        options: ExprId,
        field: &Ident,
        value: &syn::Expr,
    ) -> Result<Typed> {
        self.field_ty(link, field);
        let (id, ty) = self.value(value)?;
        self.assume_type(
            link,
            Part::Setter(name_of(field)),
            &ty,
            value,
            format!("`{field}`"),
        );
        let id = self.push(Expr::Set(link, options, name_of(field), id));
        Ok((id, Ty::Options(link)))
    }

    pub fn field_ty(&mut self, link: Link, field: &Ident) -> Ty {
        let key = (link, name_of(field));
        if let Some(ty) = self.fields.get(&key) {
            return ty.clone();
        }
        let (ty, part) = (self.types.fresh(types::ANY), Part::Field(name_of(field)));
        let message = format!("`{}` has no field `{field}`", last_name(&self.links[link]));
        self.assume(link, part.clone(), self.kind(&ty), field, message);
        self.assume_type(link, part, &ty, field, format!("`{field}`"));
        self.fields.insert(key, ty.clone());
        ty
    }

    pub fn assume(
        &mut self,
        link: Link,
        part: Part,
        kind: Kind,
        at: impl Spanned,
        message: String,
    ) {
        self.assumptions.push(Assumption {
            link,
            part,
            span: at.span(),
            what: Assumed::Kind(kind, message),
        });
    }

    fn assume_type(&mut self, link: Link, part: Part, ty: &Ty, at: impl Spanned, subject: String) {
        self.assumptions.push(Assumption {
            link,
            part,
            span: at.span(),
            what: Assumed::Type(ty.clone(), subject),
        });
    }

    /// The assumptions, with all that the item has come to show about their types.
    pub fn expectations(&self) -> Vec<Expectation> {
        let settle = |assumption: &Assumption| {
            let part = assumption.part.clone();
            let (wanted, message) = match &assumption.what {
                Assumed::Kind(kind, message) => {
                    let (kind, named) = (*kind, None);
                    (Offer { part, kind, named }, message.clone())
                }
                Assumed::Type(ty, subject) => {
                    let message = format!("{subject} cannot be {}", self.describe_fully(ty));
                    (self.offer(part, ty), message)
                }
            };
            Expectation {
                link: assumption.link,
                wanted,
                span: assumption.span,
                message,
            }
        };
        let with_items = |whole: &Assumption| {
            let items = self.items_assumed(whole);
            Vec::from_iter([whole].into_iter().chain(&items).map(settle))
        };
        self.assumptions.iter().flat_map(with_items).collect()
    }

    /// What follows for the items of a callee's result, if that is used as a tuple.
    fn items_assumed(&self, whole: &Assumption) -> Vec<Assumption> {
        let (Part::Value, Assumed::Type(ty, subject)) = (&whole.part, &whole.what) else {
            return Vec::new();
        };
        let (mut parts, mut items) = (Vec::new(), Vec::new());
        if let Ty::Tuple(all) = self.types.resolve(ty) {
            let message = format!("{subject} is not a tuple of {}", all.len());
            parts.push((Part::Items, Assumed::Kind(Kind::count(all.len()), message)));
            items.extend(all.iter().cloned().enumerate());
        }
        let taken = (self.projections.iter()).filter(|(of, ..)| self.types.are_one(of, ty));
        items.extend(taken.map(|(_, place, item)| (*place, item.clone())));
        parts.extend(items.into_iter().map(|(place, item)| {
            (
                Part::Item(place),
                Assumed::Type(item, format!("item {place} of {subject}")),
            )
        }));
        let assumption = |(part, what)| Assumption {
            part,
            what,
            ..*whole
        };
        parts.into_iter().map(assumption).collect()
    }

    fn describe_fully(&self, ty: &Ty) -> String {
        match self.types.resolve(ty) {
            Ty::Tensor(tensor) => {
                let element = self.describe(&self.element_ty(tensor.elem));
                format!("{}, each element {element}", self.describe(ty))
            }
            _ => self.describe(ty),
        }
    }

    pub fn offer(&self, part: Part, ty: &Ty) -> Offer {
        let mut inner = self.types.resolve(ty);
        while let Ty::Option(item) | Ty::Array(item, _) = &inner {
            inner = self.types.resolve(item);
        }
        let named = match inner {
            Ty::Enum(_, place) => Some(self.enums[place].path.clone()),
            Ty::Options(link) => Some(self.links[link].clone()),
            _ => None,
        };
        let kind = self.kind(ty);
        Offer { part, kind, named }
    }

    fn kind(&self, ty: &Ty) -> Kind {
        let scalars = |ty: &Ty| {
            let classes = self.types.classes(ty);
            let pairs = [
                (types::INT, Kind::INT),
                (types::REAL, Kind::REAL),
                (types::BOOL, Kind::BOOL),
                (types::ENUM, Kind::ENUM),
                (types::TUPLE, Kind::TUPLE),
            ];
            let present = pairs.iter().filter(|(class, _)| classes & class != 0);
            present.map(|(_, kind)| kind).sum()
        };
        match self.types.resolve(ty) {
            Ty::Unknown(_) if self.types.classes(ty) & types::COMPOUND != 0 => {
                Kind::new(Kind::ANY_CLASS, Kind::ANY_WRAPPING, 0, usize::MAX)
            }
            Ty::Option(inner) => match self.types.resolve(&inner) {
                Ty::Option(_) => Kind(0),
                inner => self.kind(&inner).wrapped(Kind::OPTIONAL),
            },
            Ty::Array(item, Some(len)) => Kind::new(scalars(&item), Kind::PLAIN, len + 1, len + 1),
            Ty::Array(item, None) => Kind::new(scalars(&item), Kind::PLAIN, 1, usize::MAX),
            Ty::Options(_) => Kind::new(Kind::OPTIONS, Kind::PLAIN, 0, 0),
            Ty::Tensor(tensor) => {
                let classes = match self.element_ty(tensor.elem) {
                    Ty::Real => Kind::FLOAT_TENSOR,
                    Ty::Int => Kind::INT_TENSOR,
                    Ty::Bool => Kind::BOOL_TENSOR,
                    _ => Kind::ANY_TENSOR,
                };
                let rank = Rank::of(&tensor.axes);
                let most = if rank.groups.is_empty() {
                    rank.single
                } else {
                    usize::MAX
                };
                Kind::new(classes, Kind::PLAIN, rank.single, most)
            }
            scalar => Kind::new(scalars(&scalar), Kind::PLAIN, 0, 0),
        }
    }
}

fn callee_path(call: &syn::ExprCall) -> Result<&Path> {
    match ungroup(&call.func) {
        syn::Expr::Path(path) if path.qself.is_none() => Ok(&path.path),
        other => fail(other, "expected the name of an op or a helper"),
    }
}

fn require_args(call: &syn::ExprCall, count: usize) -> Result<()> {
    if call.args.len() == count {
        return Ok(());
    }
    let wanted = counted(count, "argument", "arguments");
    fail(
        &call.func,
        format!("this takes {wanted}, not {}", call.args.len()),
    )
}
