//! `fold` and `argsort`. No op takes a closure, so one that has such a name keeps it.

use syn::Result;
use syn::spanned::Spanned;

use super::checker::{Checker, Typed, as_ident, fail, ungroup};
use super::control::tail;
use super::types::{BOOL, INT, REAL, Ty};
use crate::front::decl::tree::{Expr, Loop};

pub(super) fn ends_in_closure(call: &syn::ExprCall) -> bool {
    matches!(call.args.last().map(ungroup), Some(syn::Expr::Closure(_)))
}

/// The call and whether it starts from the greatest, if the expression is a sort.
pub(super) fn as_sort(expr: &syn::Expr) -> Option<(&syn::ExprCall, bool)> {
    let syn::Expr::Call(call) = ungroup(expr) else {
        return None;
    };
    let name = as_ident(&call.func).filter(|_| ends_in_closure(call))?;
    (name == "argsort" || name == "argsort_desc").then(|| (call, name != "argsort"))
}

impl Checker {
    pub fn fold(&mut self, call: &syn::ExprCall) -> Result<Typed> {
        let args = Vec::from_iter(call.args.iter().map(ungroup));
        let (range, first, closure) = match args[..] {
            [range, first, syn::Expr::Closure(closure)] if closure.inputs.len() == 2 => {
                (range, first, closure)
            }
            _ => return fail(&call.func, "expected `fold(a..b, first, |state, t| next)`"),
        };
        let (range, is_reversed) = match range {
            syn::Expr::MethodCall(rev) if rev.method == "rev" && rev.args.is_empty() => {
                (&*rev.receiver, true)
            }
            _ => (range, false),
        };
        let Loop::Range(_, start, end) = self.range(range)? else {
            return fail(
                range,
                "a fold takes one range with both ends, such as `0..N`",
            );
        };
        self.varying.get_or_insert(call.func.span());
        let (initial, ty) = self.value(first)?;
        self.require_state(first, &ty)?;
        self.closure(closure, |checker| {
            let declared = checker.locals.len();
            let state = checker.pattern(&closure.inputs[0], &ty, true, declared)?;
            let step = checker.name(&closure.inputs[1], Ty::Int, true, declared)?;
            let (next, found) = checker.value(&closure.body)?;
            if !checker.types.unify(&found, &ty) {
                let (first, found) = (checker.describe(&ty), checker.describe(&found));
                let message = format!("the state starts as {first}, but this step gives {found}");
                return fail(tail(&closure.body), message);
            }
            let fold = Expr::Fold(
                Loop::Range(step, start, end),
                is_reversed,
                initial,
                state,
                next,
            );
            Ok((checker.push(fold), ty.clone()))
        })
    }

    fn require_state(&mut self, at: &syn::Expr, ty: &Ty) -> Result<()> {
        let parts = match self.types.resolve(ty) {
            Ty::Tuple(items) if !items.is_empty() => items.to_vec(),
            Ty::Array(item, _) => vec![(*item).clone()],
            _ => return self.expect_class(at, ty, INT | REAL | BOOL),
        };
        self.nested(at, |checker| {
            // A tuple of tuples can double in size with each `let`, and unifying counts its steps.
            checker.expect(at, ty, ty)?;
            parts
                .iter()
                .try_for_each(|part| checker.require_state(at, part))
        })
    }

    pub fn sort(
        &mut self,
        (call, is_descending): (&syn::ExprCall, bool),
        rank: &syn::Expr,
    ) -> Result<Typed> {
        let (loops, (key, _)) = self.ranges(&call.func, &call.args, |c, body| {
            c.of_class(body, INT | REAL)
        })?;
        let rank = self.typed(rank, &Ty::Int)?;
        Ok((
            self.push(Expr::Sort(loops, key, rank, is_descending)),
            Ty::Int,
        ))
    }
}
