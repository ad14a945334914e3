//! Blocks, `if` and `match`, which may give values, tensors or a scatter's entries.

use std::rc::Rc;

use quote::ToTokens;
use syn::spanned::Spanned;
use syn::{Pat, Result};

use super::Match;
use super::checker::{Checker, Typed, fail, ungroup};
use super::limits::{self, MAX_HEIGHT, MAX_NESTING};
use super::types::{ANY, BOOL, ENUM, INT, TensorTy, Ty};
use crate::front::decl::tree::{Arm, Expr, ExprId};

/// What an expression stands for, by where it stands.
#[derive(Clone, Copy)]
pub(super) enum Want<'a> {
    Value,
    Tensors(&'a [Rc<TensorTy>]),
    /// What a scatter adds to this tensor.
    Entry(&'a TensorTy),
}

/// The pattern inside `Some(..)`.
fn some_pattern(pat: &Pat) -> Option<&Pat> {
    match pat {
        Pat::TupleStruct(some) if some.path.is_ident("Some") && some.elems.len() == 1 => {
            some.elems.first()
        }
        _ => None,
    }
}

/// The expression that a mismatch of `expr`'s type is best reported on.
pub(super) fn tail(mut expr: &syn::Expr) -> &syn::Expr {
    loop {
        let block = match ungroup(expr) {
            syn::Expr::Block(block) => &block.block,
            syn::Expr::If(branch) => &branch.then_branch,
            _ => return expr,
        };
        match block.stmts.last() {
            Some(syn::Stmt::Expr(last, None)) => expr = last,
            _ => return expr,
        }
    }
}

/// The line of an expression that can fault, from one token: its whole span would take a walk.
fn line_of(expr: &syn::Expr) -> Option<u32> {
    let span = match expr {
        syn::Expr::Index(index) => index.bracket_token.span.open(),
        syn::Expr::Call(call) => call.paren_token.span.open(),
        syn::Expr::Tuple(tuple) => tuple.paren_token.span.open(),
        syn::Expr::MethodCall(call) => call.method.span(),
        syn::Expr::Binary(binary) => binary.op.span(),
        syn::Expr::Unary(unary) => unary.op.span(),
        syn::Expr::Closure(closure) => closure.inputs_begin.span(),
        _ => return None,
    };
    Some(span.start().line as u32)
}

impl Checker {
    /// The type is of use only for [`Want::Value`]; otherwise it is the empty tuple.
    pub fn lower(&mut self, expr: &syn::Expr, want: Want<'_>) -> Result<Typed> {
        self.height += 1;
        if self.height > MAX_HEIGHT {
            return Err(limits::too_long(expr.span()));
        }
        let outer_line = self.line;
        self.line = line_of(ungroup(expr)).unwrap_or(outer_line);
        let unit = |id| (id, Ty::Tuple(Rc::new([])));
        let lowered = match (ungroup(expr), want) {
            (syn::Expr::Block(block), _) => self.block(&block.block, want),
            (syn::Expr::If(branch), _) => self.branch(branch, want),
            (syn::Expr::Match(choice), _) => self.choice(choice, want),
            (leaf, Want::Value) => self.plain_value(leaf),
            (leaf, Want::Tensors(tys)) => self.tensors(leaf, tys).map(unit),
            (leaf, Want::Entry(ty)) => self.entry(leaf, ty).map(unit),
        };
        (self.height, self.line) = (self.height - 1, outer_line);
        lowered
    }

    pub fn value(&mut self, expr: &syn::Expr) -> Result<Typed> {
        self.lower(expr, Want::Value)
    }

    pub fn typed(&mut self, expr: &syn::Expr, wanted: &Ty) -> Result<ExprId> {
        let (id, ty) = self.value(expr)?;
        self.expect(tail(expr), &ty, wanted)?;
        Ok(id)
    }

    /// Runs `work` one level deeper, for the forms that nest without brackets.
    pub fn nested<R>(
        &mut self,
        at: impl ToTokens,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(limits::too_deep(at.span()));
        }
        let result = work(self);
        self.nesting -= 1;
        result
    }

    /// Runs `work` in the scope of a closure.
    pub fn closure<R>(
        &mut self,
        closure: &syn::ExprClosure,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        if closure.asyncness.is_some() || closure.constness.is_some() {
            return fail(closure, "expected a plain closure");
        }
        self.nested(closure.inputs_begin, |checker| checker.scoped(work))
    }

    fn block(&mut self, block: &syn::Block, want: Want<'_>) -> Result<Typed> {
        self.scoped(|checker| {
            let top_level = matches!(want, Want::Tensors(_));
            let (statements, last) = checker.statements(block, top_level)?;
            let (value, ty) = checker.lower(last, want)?;
            Ok((checker.block_of(statements, value), ty))
        })
    }

    /// What an `if` or a `match` looks at.
    fn subject(&mut self, expr: &syn::Expr, want: Want<'_>) -> Result<Typed> {
        match want {
            Want::Tensors(_) => self.settled("a choice between tensors", |c| c.value(expr)),
            _ => self.value(expr),
        }
    }

    fn branch(&mut self, branch: &syn::ExprIf, want: Want<'_>) -> Result<Typed> {
        let Some((_, otherwise)) = &branch.else_branch else {
            return fail(
                branch.if_token,
                "an `if` gives a value, so it needs an `else`",
            );
        };
        if let syn::Expr::Let(binding) = ungroup(&branch.cond) {
            let Some(pat) = some_pattern(&binding.pat) else {
                return fail(&binding.pat, "expected `Some(name)`");
            };
            let then = |checker: &mut Self| checker.block(&branch.then_branch, want);
            return self.if_some(&binding.expr, pat, then, otherwise, want);
        }
        let (condition, ty) = self.subject(&branch.cond, want)?;
        self.expect(&branch.cond, &ty, &Ty::Bool)?;
        let (then, ty) = self.block(&branch.then_branch, want)?;
        let otherwise = self.alike(otherwise, want, &ty)?;
        Ok((self.push(Expr::If(condition, then, otherwise)), ty))
    }

    /// A later branch, which must have the type of the first.
    fn alike(&mut self, expr: &syn::Expr, want: Want<'_>, first: &Ty) -> Result<ExprId> {
        let (id, ty) = self.lower(expr, want)?;
        self.expect(tail(expr), &ty, first)?;
        Ok(id)
    }

    fn if_some(
        &mut self,
        option: &syn::Expr,
        pat: &Pat,
        then: impl FnOnce(&mut Self) -> Result<Typed>,
        otherwise: &syn::Expr,
        want: Want<'_>,
    ) -> Result<Typed> {
        // Whether an `Option` is present is always settled, whatever it holds.
        let ((id, ty), varying) = self.watched(|checker| checker.value(option))?;
        let inner = self.types.fresh(ANY);
        self.expect(option, &ty, &Ty::Option(Rc::new(inner.clone())))?;
        let (pattern, (then, ty)) = self.scoped(|checker| {
            let pattern = checker.pattern(pat, &inner, varying.is_some(), checker.locals.len())?;
            Ok((pattern, then(checker)?))
        })?;
        let otherwise = self.alike(otherwise, want, &ty)?;
        Ok((self.push(Expr::IfSome(id, pattern, then, otherwise)), ty))
    }

    fn choice(&mut self, choice: &syn::ExprMatch, want: Want<'_>) -> Result<Typed> {
        if let [first, second] = &choice.arms[..] {
            for (some, none) in [(first, second), (second, first)] {
                let is_none = matches!(&none.pat, Pat::Ident(name) if name.ident == "None");
                if let Some(pat) = some_pattern(&some.pat)
                    && (is_none || matches!(second.pat, Pat::Wild(_)))
                {
                    let then = |checker: &mut Self| checker.lower(&some.body, want);
                    return self.if_some(&choice.expr, pat, then, &none.body, want);
                }
            }
        }
        let (on, on_ty) = self.subject(&choice.expr, want)?;
        self.expect_class(&choice.expr, &on_ty, INT | BOOL | ENUM)?;
        let ty = self.types.fresh(ANY);
        let mut arms: Vec<Arm> = Vec::new();
        for arm in &choice.arms {
            if arms.last().is_some_and(|last| last.choices.is_empty()) {
                return fail(&arm.pat, "this arm comes after `_`, so it is never taken");
            }
            let choices = match &arm.pat {
                Pat::Wild(_) => Vec::new(),
                Pat::Or(cases) => cases.cases.iter().collect(),
                single => vec![single],
            };
            let choices = choices.into_iter().map(|pat| self.constant(pat, &on_ty));
            let choices = choices.collect::<Result<_>>()?;
            let value = self.alike(&arm.body, want, &ty)?;
            arms.push(Arm { choices, value });
        }
        if arms.last().is_none_or(|last| !last.choices.is_empty()) {
            self.require_cover(choice, &arms)?;
        }
        Ok((self.push(Expr::Match(on, arms)), ty))
    }

    fn constant(&mut self, pat: &Pat, ty: &Ty) -> Result<ExprId> {
        let expr = match pat {
            Pat::Lit(literal) => syn::Expr::Lit(literal.clone()),
            Pat::Path(path) if path.path.segments.len() > 1 => syn::Expr::Path(path.clone()),
            _ => return fail(pat, "a pattern is `Enum::Variant`, a literal or `_`"),
        };
        self.typed(&expr, ty)
    }

    fn require_cover(&mut self, choice: &syn::ExprMatch, arms: &[Arm]) -> Result<()> {
        let choices = arms.iter().flat_map(|arm| &arm.choices);
        let choices: Vec<_> = choices.map(|&id| &self.item.exprs[id]).collect();
        if let Some(&&Expr::Variant(of, _)) = choices.first() {
            let variants = choices.iter().filter_map(|choice| match **choice {
                Expr::Variant(of, place) => Some(self.enums[of].variants[place].clone()),
                _ => None,
            });
            self.matches.push(Match {
                of,
                variants: variants.collect(),
                span: choice.expr.span(),
            });
        } else if ![true, false]
            .iter()
            .all(|&b| choices.contains(&&Expr::Bool(b)))
        {
            return fail(
                &choice.expr,
                "this `match` does not cover every value; add a `_` arm",
            );
        }
        Ok(())
    }
}
