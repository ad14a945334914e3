//! Tensor types, `[T; [..B, (C, r, r), H + 1]]`, and the sizes that they bind.

use std::rc::Rc;

use syn::punctuated::Punctuated;
use syn::{Ident, Result, Type};

use super::checker::{Checker, as_ident, fail, name_of, type_ident, ungroup, ungroup_type};
use super::types::{AxisTy, Rank, TensorTy, Ty};
use crate::DType;
use crate::front::decl::tree::{Axis, ExprId, TensorSpec};
use crate::front::decl::{Elem, MAX_RANK};

/// A tensor type as written.
pub struct TensorSyntax<'a> {
    pub elem: &'a Type,
    axes: &'a Punctuated<syn::Expr, syn::Token![,]>,
}

/// Whether the sizes come from a tensor that exists already, so that new names can take them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NewNames {
    Bind,
    Refuse,
}

impl<'a> TensorSyntax<'a> {
    pub fn parse(ty: &'a Type) -> Option<Self> {
        if let Type::Array(array) = ungroup_type(ty)
            && let syn::Expr::Array(axes) = ungroup(&array.len)
        {
            return Some(Self {
                elem: &array.elem,
                axes: &axes.elems,
            });
        }
        None
    }

    /// One tensor or a tuple of them; `None` if `ty` has no tensor.
    pub fn list(ty: &'a Type) -> Result<Option<Vec<Self>>> {
        let Type::Tuple(tuple) = ungroup_type(ty) else {
            return Ok(Self::parse(ty).map(|tensor| vec![tensor]));
        };
        let tensors: Vec<_> = tuple.elems.iter().filter_map(Self::parse).collect();
        match tensors.len() {
            0 => Ok(None),
            count if count == tuple.elems.len() && count > 1 => Ok(Some(tensors)),
            _ => fail(ty, "a tuple of tensors holds two or more, and nothing else"),
        }
    }
}

/// What follows the dots of `..B`.
pub(super) fn after_dots(expr: &syn::Expr) -> Option<&syn::Expr> {
    match ungroup(expr) {
        syn::Expr::Range(syn::ExprRange {
            start: None,
            limits: syn::RangeLimits::HalfOpen(_),
            end: Some(end),
            ..
        }) => Some(end),
        _ => None,
    }
}

/// The name in `..B` or `..B[axis]`, and that `axis`.
fn as_group(expr: &syn::Expr) -> Option<(&Ident, Option<&syn::Expr>)> {
    match ungroup(after_dots(expr)?) {
        syn::Expr::Index(until) => Some((as_ident(&until.expr)?, Some(&until.index))),
        name => Some((as_ident(name)?, None)),
    }
}

impl Checker {
    pub fn elem_named(&self, name: &str) -> Option<Elem> {
        let mut params = self.item.type_params.iter();
        let param = params.position(|param| param.name == name);
        (param.map(Elem::Param))
            .or_else(|| DType::from_name(name).map(Elem::Fixed))
            .or((name == "real").then_some(Elem::Real))
    }

    pub fn elem(&self, ty: &Type) -> Result<Elem> {
        match type_ident(ty).and_then(|name| self.elem_named(&name_of(name))) {
            Some(elem) => Ok(elem),
            None => fail(
                ty,
                "expected a type parameter, or one of f16, bf16, f32, f64, f8e4m3, f8e5m2, i8, u8, \
                 i16, u16, i32, u32, i64, bool",
            ),
        }
    }

    pub fn size(&mut self, expr: &syn::Expr) -> Result<ExprId> {
        self.settled("a size", |checker| checker.typed(expr, &Ty::Int))
    }

    /// Lowers tensor types that are matched together, so that each may use the others' names.
    pub fn shapes(
        &mut self,
        tensors: &[TensorSyntax<'_>],
        new_names: NewNames,
    ) -> Result<(Vec<TensorSpec>, Vec<Rc<TensorTy>>)> {
        if new_names == NewNames::Bind {
            self.declare_sizes(tensors)?;
        }
        let each = tensors.iter().map(|tensor| self.shape(tensor, new_names));
        each.collect()
    }

    fn declare_sizes(&mut self, tensors: &[TensorSyntax<'_>]) -> Result<()> {
        let mut products = Vec::new();
        for tensor in tensors {
            let mut open_group = false;
            for axis in tensor.axes {
                if let Some((name, end)) = as_group(axis) {
                    if self.find(name).is_some() {
                        continue;
                    }
                    if open_group {
                        let message = "a tensor has one group of axes of any length; \
                                       end an earlier one at an axis, as in `..A[axis]`";
                        return fail(axis, message);
                    }
                    open_group = end.is_none();
                    self.declare(name_of(name), Ty::Sizes, false);
                } else if let syn::Expr::Tuple(product) = ungroup(axis) {
                    products.push(product);
                } else if let Some(name) = as_ident(axis).filter(|n| self.find(n).is_none()) {
                    self.declare(name_of(name), Ty::Int, false);
                }
            }
        }
        // One product may bind the name that lets another bind its own.
        while !products.is_empty() {
            let before = products.len();
            products.retain(|product| {
                let names = product.elems.iter().filter_map(as_ident);
                match names.filter(|n| self.find(n).is_none()).collect::<Vec<_>>()[..] {
                    [] => false,
                    [name] => {
                        self.declare(name_of(name), Ty::Int, false);
                        false
                    }
                    _ => true,
                }
            });
            if products.len() == before {
                return fail(products[0], "a product axis can bind only one new name");
            }
        }
        Ok(())
    }

    fn shape(
        &mut self,
        tensor: &TensorSyntax<'_>,
        new_names: NewNames,
    ) -> Result<(TensorSpec, Rc<TensorTy>)> {
        let elem = self.elem(tensor.elem)?;
        let each = tensor.axes.iter().map(|axis| self.axis(axis, new_names));
        let (axes, axis_tys): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
        if Rank::of(&axis_tys).single > MAX_RANK {
            let message = format!("a tensor's rank is limited to {MAX_RANK}");
            return fail(tensor.axes, message);
        }
        let ty = TensorTy {
            elem,
            axes: axis_tys,
        };
        Ok((TensorSpec { elem, axes }, Rc::new(ty)))
    }

    fn axis(&mut self, axis: &syn::Expr, new_names: NewNames) -> Result<(Axis, AxisTy)> {
        if let Some((name, end)) = as_group(axis) {
            let (slot, ty) = self.lookup(name)?;
            if !matches!(ty, Ty::Sizes) {
                let found = self.describe(&ty);
                return fail(name, format!("`{name}` is {found}, not a group of sizes"));
            }
            let end = match end {
                Some(end) if new_names == NewNames::Refuse => {
                    return fail(end, format!("`..{name}` has its length already"));
                }
                Some(end) => Some(self.size(end)?),
                None => None,
            };
            return Ok((Axis::Group(slot, end), AxisTy::Group(slot)));
        }
        match ungroup(axis) {
            syn::Expr::Tuple(product) => {
                let parts = product.elems.iter().map(|part| self.size(part));
                let parts: Vec<_> = parts.collect::<Result<_>>()?;
                let ty = AxisTy::Product(parts.len());
                Ok((Axis::Product(parts), ty))
            }
            syn::Expr::Range(_) => fail(axis, "a group of axes is written `..B`"),
            _ => Ok((Axis::Size(self.size(axis)?), AxisTy::Whole)),
        }
    }
}
