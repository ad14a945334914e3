//! Tensor expressions, and the reads and reductions inside them.

use std::rc::Rc;

use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Pat, Result, Type};

use super::checker::{
    Checker, Typed, as_ident, counted, fail, name_of, type_ident, ungroup, ungroup_type,
};
use super::control::Want;
use super::shapes::after_dots;
use super::types::{AxisTy, INT, OPAQUE, REAL, Rank, TensorTy, Ty};
use crate::DType;
use crate::front::decl::Elem;
use crate::front::decl::tree::{AxisParam, Builtin, Expr, ExprId, Index, Loop, Reduction, Slot};

pub(super) fn is_scatter(call: &syn::ExprCall) -> bool {
    as_ident(&call.func).is_some_and(|name| name == "scatter_sum")
}

/// The name in the parameter `..b`.
fn group_param(pat: &Pat) -> Option<&syn::Ident> {
    match pat {
        Pat::Range(range) if range.start.is_none() => as_ident(range.end.as_ref()?),
        _ => None,
    }
}

impl Checker {
    pub fn tensors(&mut self, expr: &syn::Expr, tys: &[Rc<TensorTy>]) -> Result<ExprId> {
        let is_vjp = |call: &syn::ExprCall| as_ident(&call.func).is_some_and(|name| name == "vjp");
        match (expr, tys) {
            (syn::Expr::Closure(closure), [ty]) => self.map(closure, ty),
            (syn::Expr::Call(call), [ty]) if is_scatter(call) => self.scatter(call, ty),
            (syn::Expr::Call(call), [ty]) if is_vjp(call) => self.vjp(call, ty),
            (syn::Expr::Call(call), _) if !is_scatter(call) && !is_vjp(call) => {
                self.tensor_call(call, Some(tys))
            }
            (syn::Expr::Path(_), [ty]) => {
                let (slot, found) = self.tensor(expr)?;
                self.require_alike(expr, &found, ty)?;
                Ok(self.push(Expr::Local(slot)))
            }
            (syn::Expr::Tuple(tuple), [_, _, ..]) if tuple.elems.len() == tys.len() => {
                let items = tuple.elems.iter().zip(tys.chunks(1));
                let items = items.map(|(item, ty)| Ok(self.lower(item, Want::Tensors(ty))?.0));
                let items = items.collect::<Result<_>>()?;
                Ok(self.push(Expr::Items(items)))
            }
            (_, [_]) => fail(
                expr,
                "expected a tensor: a closure with one parameter for each axis, a call of an op, \
                 `scatter_sum`, `vjp` or a tensor's name",
            ),
            _ => fail(expr, format!("expected a tuple of {} tensors", tys.len())),
        }
    }

    pub fn tensor(&mut self, expr: &syn::Expr) -> Result<(Slot, Rc<TensorTy>)> {
        let Some(name) = as_ident(expr) else {
            return fail(expr, "expected a tensor's name");
        };
        let (slot, ty) = self.lookup(name)?;
        let hint = match &ty {
            Ty::Tensor(tensor) => return Ok((slot, tensor.clone())),
            Ty::Option(_) => format!("; open it with `if let Some({name}) = {name}`"),
            Ty::Helper(..) => format!("; to make it one, write `let {name}: [T; [..]] = ..`"),
            _ => String::new(),
        };
        fail(
            name,
            format!("`{name}` is {}, not a tensor{hint}", self.describe(&ty)),
        )
    }

    fn require_alike(&mut self, at: &syn::Expr, found: &TensorTy, wanted: &TensorTy) -> Result<()> {
        let ranks = (Rank::of(&found.axes), Rank::of(&wanted.axes));
        if ranks.0.groups == ranks.1.groups && ranks.0.single != ranks.1.single {
            let (found, wanted) = (self.describe_rank(&ranks.0), self.describe_rank(&ranks.1));
            return fail(
                at,
                format!("expected a tensor of {wanted}, found one of {found}"),
            );
        }
        self.expect(
            at,
            &self.element_ty(found.elem),
            &self.element_ty(wanted.elem),
        )
    }

    fn map(&mut self, closure: &syn::ExprClosure, ty: &TensorTy) -> Result<ExprId> {
        let rank = Rank::of(&ty.axes);
        let groups = closure.inputs.iter().filter_map(group_param).count();
        let singles = closure.inputs.len() - groups;
        let lined_up = closure.inputs.len() == ty.axes.len()
            && (closure.inputs.iter().zip(&ty.axes))
                .all(|(pat, axis)| group_param(pat).is_some() == matches!(axis, AxisTy::Group(_)));
        // A lone group takes whatever axes the other parameters leave.
        if !lined_up && (groups != 1 || singles > rank.single) {
            let (bars, axes) = (
                [closure.inputs_begin, closure.inputs_end],
                self.describe_rank(&rank),
            );
            let found = counted(closure.inputs.len(), "parameter", "parameters");
            let message = format!("the tensor has {axes}, but the closure has {found}");
            return fail(quote::quote!(#(#bars)*), message);
        }
        // The sizes of split axes are outside the closure's scope: `|k, (i, j): (k, k)|`.
        let sizes = closure.inputs.iter().map(|pat| match pat {
            Pat::Type(typed) => self.split_sizes(&typed.ty).map(Some),
            _ => Ok(None),
        });
        let sizes: Vec<_> = sizes.collect::<Result<_>>()?;
        self.closure(closure, |checker| {
            let first = checker.locals.len();
            let mut params = Vec::new();
            for (place, (pat, sizes)) in closure.inputs.iter().zip(sizes).enumerate() {
                params.push(match (pat, sizes, group_param(pat)) {
                    (Pat::Type(typed), Some(sizes), _) => {
                        checker.split_param(typed, sizes, first)?
                    }
                    (_, _, Some(name)) => {
                        let spans = match lined_up {
                            true => Rank::of(&ty.axes[place..=place]),
                            false => Rank {
                                single: rank.single - singles,
                                groups: rank.groups.clone(),
                            },
                        };
                        AxisParam::Group(checker.group_indices(name, spans, first)?)
                    }
                    (Pat::Tuple(_), ..) => {
                        return fail(pat, "a split axis needs its sizes, as in `(i, j): (H, W)`");
                    }
                    _ => AxisParam::Whole(checker.name(pat, Ty::Int, true, first)?),
                });
            }
            let value = checker.element(&closure.body, ty.elem)?;
            Ok(checker.push(Expr::Map(params, value)))
        })
    }

    fn group_indices(&mut self, name: &syn::Ident, spans: Rank, first: Slot) -> Result<Slot> {
        self.refuse_repeat(name, first)?;
        Ok(self.declare(name_of(name), Ty::Indices(Rc::new(spans)), true))
    }

    fn split_sizes(&mut self, ty: &Type) -> Result<Vec<Option<ExprId>>> {
        let Type::Tuple(sizes) = ungroup_type(ty) else {
            return fail(
                ty,
                "an index has no type; only a split axis has sizes, `(i, j): (H, W)`",
            );
        };
        let each = sizes
            .elems
            .iter()
            .map(|size| match (ungroup_type(size), type_ident(size)) {
                (Type::Infer(_), _) => Ok(None),
                (_, Some(name)) => self.size(&syn::parse_quote!(#name)).map(Some),
                _ => fail(
                    size,
                    "expected a name or `_`; `split(i, [..])` takes any size",
                ),
            });
        let each: Vec<_> = each.collect::<Result<_>>()?;
        one_inferred(sizes, &each)?;
        Ok(each)
    }

    fn split_param(
        &mut self,
        typed: &syn::PatType,
        sizes: Vec<Option<ExprId>>,
        first: Slot,
    ) -> Result<AxisParam> {
        match &*typed.pat {
            Pat::Tuple(parts) if parts.elems.len() == sizes.len() => {
                let parts = parts.elems.iter();
                let parts = parts.map(|part| self.name(part, Ty::Int, true, first));
                Ok(AxisParam::Split(parts.collect::<Result<_>>()?, sizes))
            }
            other => fail(
                other,
                format!("expected {} indices, one for each size", sizes.len()),
            ),
        }
    }

    /// `split(index, [_, 2])`
    pub fn split(&mut self, index: &syn::Expr, sizes: &syn::Expr) -> Result<Typed> {
        let index = self.typed(index, &Ty::Int)?;
        let syn::Expr::Array(sizes) = ungroup(sizes) else {
            return fail(sizes, "expected the parts' sizes, as in `[_, 2]`");
        };
        let each = sizes.elems.iter().map(|size| match ungroup(size) {
            syn::Expr::Infer(_) => Ok(None),
            size => self.size(size).map(Some),
        });
        let each: Vec<_> = each.collect::<Result<_>>()?;
        one_inferred(sizes, &each)?;
        let ty = Ty::Tuple(vec![Ty::Int; each.len()].into());
        Ok((self.push(Expr::Split(index, each)), ty))
    }

    pub fn read(
        &mut self,
        tensor: &syn::Expr,
        index: &syn::Expr,
        outside: Option<&syn::Expr>,
    ) -> Result<Typed> {
        let (slot, ty) = self.tensor(tensor)?;
        self.varying.get_or_insert(tensor.span());
        let index = self.indices(index, &ty, &format!("`{}`", self.item.locals[slot]))?;
        let outside = outside
            .map(|value| self.element(value, ty.elem))
            .transpose()?;
        let mut read = self.push(Expr::Read(slot, index, outside));
        if ty.elem == Elem::Fixed(DType::Bool) {
            let zero = self.push(Expr::Int(0));
            read = self.apply(Builtin::Ne, vec![read, zero]);
        }
        Ok((read, self.element_ty(ty.elem)))
    }

    /// A value as a tensor of `elem` holds it, in which a bool is an integer.
    fn element(&mut self, expr: &syn::Expr, elem: Elem) -> Result<ExprId> {
        let value = self.typed(expr, &self.element_ty(elem))?;
        Ok(match elem {
            Elem::Fixed(DType::Bool) => self.apply(Builtin::ToInt(DType::I64), vec![value]),
            _ => value,
        })
    }

    fn indices(&mut self, index: &syn::Expr, ty: &TensorTy, whose: &str) -> Result<Vec<Index>> {
        let syn::Expr::Array(entries) = ungroup(index) else {
            return fail(
                index,
                "a tensor's indices go in brackets: `x[[i, j]]`, `x.get([i, j])`",
            );
        };
        let lined_up = entries.elems.len() == ty.axes.len();
        let mut rank = Rank::default();
        let mut indices = Vec::new();
        for (place, entry) in entries.elems.iter().enumerate() {
            if let Some(name) = after_dots(entry).and_then(as_ident) {
                let (slot, Ty::Indices(spans)) = self.lookup(name)? else {
                    return fail(name, format!("`{name}` is not a group of indices"));
                };
                rank.add(&spans);
                indices.push(Index::Group(slot));
                continue;
            }
            rank.single += 1;
            let syn::Expr::Tuple(parts) = ungroup(entry) else {
                indices.push(Index::Whole(self.typed(entry, &Ty::Int)?));
                continue;
            };
            let count = parts.elems.len();
            if lined_up && ty.axes[place] != AxisTy::Product(count) {
                let message =
                    format!("this axis of {whose} is not declared as a product of {count}");
                return fail(parts, message);
            }
            let parts = parts.elems.iter().map(|part| self.typed(part, &Ty::Int));
            indices.push(Index::Parts(parts.collect::<Result<_>>()?));
        }
        let wanted = Rank::of(&ty.axes);
        if rank.conflicts_with(&wanted) {
            let (wanted, found) = (self.describe_rank(&wanted), self.describe_rank(&rank));
            return fail(
                entries,
                format!("{whose} has {wanted}, but this indexes {found}"),
            );
        }
        Ok(indices)
    }

    /// Lowers the ranges of `name(ranges.., |indices..| body)`, and `body` by `inside`.
    pub fn ranges<R>(
        &mut self,
        name: &impl ToTokens,
        args: &Punctuated<syn::Expr, syn::Token![,]>,
        inside: impl FnOnce(&mut Self, &syn::Expr) -> Result<R>,
    ) -> Result<(Vec<Loop>, R)> {
        let count = args.len().saturating_sub(1);
        let (Some(syn::Expr::Closure(closure)), 1..) = (args.last().map(ungroup), count) else {
            let message = "expected ranges and a closure, as in `(0..N, |i| ..)`; \
                           the larger of two values is `a.max(b)`";
            return fail(name, message);
        };
        if closure.inputs.len() != count {
            let bars = [closure.inputs_begin, closure.inputs_end];
            let message = format!(
                "expected {}, one for each range",
                counted(count, "index", "indices")
            );
            return fail(quote::quote!(#(#bars)*), message);
        }
        let ranges = args.iter().take(count).map(|range| self.range(range));
        let mut loops: Vec<_> = ranges.collect::<Result<_>>()?;
        self.varying.get_or_insert(name.span());
        let body = self.closure(closure, |checker| {
            let first = checker.locals.len();
            for (each, pat) in loops.iter_mut().zip(&closure.inputs) {
                match (each, group_param(pat)) {
                    (Loop::Range(index, ..), _) => {
                        *index = checker.name(pat, Ty::Int, true, first)?
                    }
                    (Loop::Group(indices, sizes), Some(name)) => {
                        let spans = Rank::of(&[AxisTy::Group(*sizes)]);
                        *indices = checker.group_indices(name, spans, first)?;
                    }
                    (Loop::Group(..), None) => return fail(pat, "expected a group, such as `..b`"),
                }
            }
            inside(checker, &closure.body)
        })?;
        Ok((loops, body))
    }

    /// The index's slot is left for the caller to fill in.
    pub fn range(&mut self, expr: &syn::Expr) -> Result<Loop> {
        if let Some(name) = after_dots(expr).and_then(as_ident)
            && let (sizes, Ty::Sizes) = self.lookup(name)?
        {
            return Ok(Loop::Group(0, sizes));
        }
        let syn::Expr::Range(syn::ExprRange {
            start: Some(start),
            end: Some(end),
            limits,
            ..
        }) = ungroup(expr)
        else {
            return fail(expr, "expected a range with both ends, such as `0..N`");
        };
        let (start, mut end) = (self.typed(start, &Ty::Int)?, self.typed(end, &Ty::Int)?);
        if matches!(limits, syn::RangeLimits::Closed(_)) {
            let one = self.push(Expr::Int(1));
            end = self.apply(Builtin::Add, vec![end, one]);
        }
        Ok(Loop::Range(0, start, end))
    }

    pub fn reduction(&mut self, reduction: Reduction, call: &syn::ExprCall) -> Result<Typed> {
        let (loops, (value, ty)) = self.ranges(&call.func, &call.args, |c, body| {
            c.of_class(body, INT | REAL)
        })?;
        let ty = match reduction {
            Reduction::ArgMax | Reduction::ArgMin => Ty::Int,
            _ => ty,
        };
        Ok((self.push(Expr::Reduce(reduction, loops, value)), ty))
    }

    /// `any` counts the terms that hold, and `all` those that fail.
    pub fn quantifier(&mut self, is_all: bool, call: &syn::ExprCall) -> Result<Typed> {
        let (loops, mut counts) =
            self.ranges(&call.func, &call.args, |c, body| c.typed(body, &Ty::Bool))?;
        if is_all {
            counts = self.apply(Builtin::Not, vec![counts]);
        }
        let term = self.apply(Builtin::ToInt(DType::I64), vec![counts]);
        let count = self.push(Expr::Reduce(Reduction::Sum, loops, term));
        let (zero, test) = (
            self.push(Expr::Int(0)),
            if is_all { Builtin::Eq } else { Builtin::Gt },
        );
        Ok((self.apply(test, vec![count, zero]), Ty::Bool))
    }

    pub fn require_sums(&self, at: impl ToTokens, name: &str, ty: &TensorTy) -> Result<()> {
        if self.types.classes(&self.element_ty(ty.elem)) == OPAQUE {
            return fail(at, format!("`{name}` adds, which an `Element` cannot"));
        }
        if ty.elem == Elem::Fixed(DType::Bool) {
            return fail(
                at,
                format!("`{name}` adds, which bools cannot; count in integers"),
            );
        }
        Ok(())
    }

    fn scatter(&mut self, call: &syn::ExprCall, ty: &TensorTy) -> Result<ExprId> {
        self.require_sums(&call.func, "scatter_sum", ty)?;
        let (loops, (entry, _)) = self.ranges(&call.func, &call.args, |c, body| {
            c.lower(body, Want::Entry(ty))
        })?;
        Ok(self.push(Expr::Scatter(loops, entry)))
    }

    pub fn entry(&mut self, expr: &syn::Expr, ty: &TensorTy) -> Result<ExprId> {
        match expr {
            syn::Expr::Path(path) if path.path.is_ident("None") => Ok(self.push(Expr::None)),
            syn::Expr::Call(call)
                if as_ident(&call.func).is_some_and(|name| name == "Some")
                    && call.args.len() == 1 =>
            {
                Ok(self.lower(&call.args[0], Want::Entry(ty))?.0)
            }
            syn::Expr::Tuple(pair) if pair.elems.len() == 2 => {
                let index = self.indices(&pair.elems[0], ty, "the result")?;
                let value = self.element(&pair.elems[1], ty.elem)?;
                Ok(self.push(Expr::Entry(index, value)))
            }
            _ => fail(
                expr,
                "expected `([i, j], value)`, `Some` of that, or `None`",
            ),
        }
    }

    fn vjp(&mut self, call: &syn::ExprCall, ty: &TensorTy) -> Result<ExprId> {
        if call.args.len() != 3 {
            return fail(&call.func, "expected `vjp(y, x, cotangent)`");
        }
        let mut tensors = Vec::new();
        for arg in &call.args {
            let (slot, tensor) = self.tensor(arg)?;
            if self.types.classes(&self.element_ty(tensor.elem)) == INT {
                return fail(arg, "a tensor of integers has no part in a gradient");
            }
            tensors.push((slot, tensor));
        }
        self.require_alike(&call.args[2], &tensors[2].1, &tensors[0].1)?;
        self.require_alike(&call.args[1], &tensors[1].1, ty)?;
        Ok(self.push(Expr::Vjp(tensors[0].0, tensors[1].0, tensors[2].0)))
    }
}

fn one_inferred(at: impl ToTokens, sizes: &[Option<ExprId>]) -> Result<()> {
    if sizes.is_empty() || sizes.iter().filter(|size| size.is_none()).count() > 1 {
        return fail(at, "a split needs its sizes, of which only one may be `_`");
    }
    Ok(())
}
