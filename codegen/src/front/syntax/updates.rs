//! The statements that change a `&mut` parameter or a `let mut` tensor.

use std::rc::Rc;

use syn::Result;

use super::checker::{Checker, as_ident, fail, ungroup};
use super::control::Want;
use super::types::{TensorTy, Ty};
use crate::front::decl::tree::{Slot, Statement, TensorSpec};

/// Whether the expression has the form of such a statement.
pub(super) fn is_update(expr: &syn::Expr) -> bool {
    match ungroup(expr) {
        syn::Expr::Assign(_) => true,
        syn::Expr::MethodCall(call) => {
            (call.method == "assign" || call.method == "add")
                && matches!(call.args.last().map(ungroup), Some(syn::Expr::Closure(_)))
        }
        _ => false,
    }
}

impl Checker {
    /// `expr` [is an update](is_update).
    pub fn update(&mut self, expr: &syn::Expr, top_level: bool) -> Result<Statement> {
        match ungroup(expr) {
            syn::Expr::Assign(assign) => {
                let target = match ungroup(&assign.left) {
                    syn::Expr::Unary(syn::ExprUnary {
                        op: syn::UnOp::Deref(_),
                        expr,
                        ..
                    }) => expr,
                    other => other,
                };
                let (slot, spec, ty) = self.changed(target, top_level)?;
                let ((value, _), _) =
                    self.watched(|c| c.lower(&assign.right, Want::Tensors(&[ty])))?;
                Ok(Statement::Store(slot, spec, value))
            }
            syn::Expr::MethodCall(call) => {
                let (slot, _, ty) = self.changed(&call.receiver, top_level)?;
                let adds = call.method == "add";
                if adds {
                    self.require_sums(&call.method, "add", &ty)?;
                }
                let entry = |c: &mut Self, body: &syn::Expr| c.lower(body, Want::Entry(&ty));
                let ((loops, (entry, _)), _) =
                    self.watched(|c| c.ranges(&call.method, &call.args, entry))?;
                Ok(Statement::Update(slot, loops, entry, adds))
            }
            _ => unreachable!("this is no update"),
        }
    }

    fn changed(
        &mut self,
        target: &syn::Expr,
        top_level: bool,
    ) -> Result<(Slot, TensorSpec, Rc<TensorTy>)> {
        if let syn::Expr::Index(_) = ungroup(target) {
            let message = "an element is not assigned alone: write `*x = |i| ..;`, or \
                           `x.assign(0..N, |n| ([index], value));`";
            return fail(target, message);
        }
        let slot = as_ident(target).and_then(|name| self.find(name));
        if slot.is_some_and(|slot| !matches!(self.locals[slot].ty, Ty::Tensor(_))) {
            return fail(target, "only a tensor is assigned to; use a new `let`");
        }
        let (slot, ty) = self.tensor(target)?;
        let name = &self.item.locals[slot];
        match self.locals[slot].mutable.clone() {
            _ if !top_level => fail(
                target,
                "a tensor can be changed only at the top level of an op",
            ),
            Some(spec) => Ok((slot, spec, ty)),
            None if slot < self.item.formals.len() => fail(
                target,
                format!("`{name}` is read-only; declare it `{name}: &mut [..]`"),
            ),
            None => fail(
                target,
                format!("`{name}` is read-only; declare it `let mut {name}`"),
            ),
        }
    }
}
