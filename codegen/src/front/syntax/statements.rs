//! `let`, `assert!` and the patterns that bind names.

use std::rc::Rc;

use syn::parse::ParseStream;
use syn::{Ident, Pat, Result, Stmt, Token, Type};

use super::checker::{Checker, fail, name_of, ungroup, ungroup_type};
use super::control::Want;
use super::habits;
use super::shapes::{NewNames, TensorSyntax};
use super::types::{ANY, Ty};
use super::updates::is_update;
use crate::front::decl::tree::{Expr, ExprId, Pattern, Slot, Statement};

pub(super) fn plain_name(pat: &syn::PatIdent) -> Result<&Ident> {
    match (&pat.mutability, &pat.by_ref, &pat.subpat) {
        (None, None, None) => Ok(&pat.ident),
        (Some(token), ..) => fail(
            token,
            "only a named tensor is `mut`, as in `let mut y: [T; [N]] = ..`; use a new `let`",
        ),
        _ => fail(pat, "expected a plain name"),
    }
}

impl Checker {
    /// Lowers a block's statements, and returns them with its last expression. The names stay in
    /// scope. `top_level` says that the block is outside any element's formula.
    pub fn statements<'a>(
        &mut self,
        block: &'a syn::Block,
        top_level: bool,
    ) -> Result<(Vec<Statement>, &'a syn::Expr)> {
        habits::refuse_loops(&block.stmts)?;
        let (last, leading) = match block.stmts.split_last() {
            Some((Stmt::Expr(last, None), leading)) => (last, leading),
            Some((Stmt::Expr(_, Some(semicolon)), _)) => {
                return fail(semicolon, "remove this `;`: a block ends with its value");
            }
            _ => {
                let message = "this block must end with a value";
                return Err(syn::Error::new(block.brace_token.span.close(), message));
            }
        };
        Ok((self.each_statement(leading, top_level)?, last))
    }

    pub fn each_statement(&mut self, written: &[Stmt], top_level: bool) -> Result<Vec<Statement>> {
        habits::refuse_loops(written)?;
        let mut statements = Vec::new();
        for statement in written {
            match statement {
                Stmt::Item(syn::Item::Const(constant)) => {
                    statements.push(self.constant_item(constant)?)
                }
                Stmt::Expr(expr, _) if is_update(expr) => {
                    statements.push(self.update(expr, top_level)?)
                }
                Stmt::Local(local) => self.local(local, top_level, &mut statements)?,
                Stmt::Macro(call) if call.mac.path.is_ident("assert") => {
                    statements.push(self.assertion(&call.mac)?);
                }
                Stmt::Macro(call) => return fail(&call.mac.path, "the only macro is `assert!`"),
                Stmt::Item(item) => {
                    return fail(
                        item,
                        "declare items outside the op; a helper is `let f = |x| ..;`",
                    );
                }
                Stmt::Expr(expr, _) => {
                    // An assignment has a better message of its own.
                    self.value(expr)?;
                    return fail(
                        expr,
                        "this value is unused; statements are `let`, `assert!` and changes to a tensor",
                    );
                }
            }
        }
        Ok(statements)
    }

    fn constant_item(&mut self, constant: &syn::ItemConst) -> Result<Statement> {
        let ty = self.value_type(&constant.ty)?;
        let value = self.settled("a `const`", |checker| checker.typed(&constant.expr, &ty))?;
        let slot = self.declare(name_of(&constant.ident), ty, false);
        Ok(Statement::Let(Pattern::Name(slot), value))
    }

    pub fn block_of(&mut self, statements: Vec<Statement>, value: ExprId) -> ExprId {
        match statements.is_empty() {
            true => value,
            false => self.push(Expr::Block(statements, value)),
        }
    }

    fn assertion(&mut self, call: &syn::Macro) -> Result<Statement> {
        let (condition, message) = call.parse_body_with(|input: ParseStream<'_>| {
            let condition: syn::Expr = input.parse()?;
            if input.parse::<Option<Token![,]>>()?.is_none() || input.is_empty() {
                let message = "say what went wrong: `assert!(condition, \"message\")`";
                return fail(&call.path, message);
            }
            let message: syn::LitStr = input.parse()?;
            input.parse::<Option<Token![,]>>()?;
            match input.is_empty() {
                true => Ok((condition, message.value())),
                false => Err(input.error("the message is plain text; the error adds the numbers")),
            }
        })?;
        let (condition, _) = self.watched(|checker| checker.typed(&condition, &Ty::Bool))?;
        self.item.lines[condition] = call.bang_token.span.start().line as u32;
        Ok(Statement::Assert(condition, message))
    }

    fn local(
        &mut self,
        local: &syn::Local,
        top_level: bool,
        out: &mut Vec<Statement>,
    ) -> Result<()> {
        let value = match &local.init {
            Some(init) if init.diverge.is_none() => &*init.expr,
            _ => return fail(&local.pat, "expected `let name = value;`"),
        };
        let (pat, declared) = match &local.pat {
            Pat::Type(typed) => (&*typed.pat, Some(&*typed.ty)),
            pat => (pat, None),
        };
        if let Some(declared) = declared
            && let Some(tensors) = TensorSyntax::list(declared)?
        {
            if !top_level {
                return fail(
                    declared,
                    "a tensor can be named only at the top level of an op",
                );
            }
            out.push(self.named_tensors(pat, &tensors, value)?);
            return Ok(());
        }
        if let (syn::Expr::Closure(closure), Pat::Ident(name), None) =
            (ungroup(value), pat, declared)
        {
            out.push(self.helper(plain_name(name)?, closure)?);
            return Ok(());
        }
        let ((id, ty), varying) = self.watched(|checker| checker.value(value))?;
        if let Some(declared) = declared {
            let declared = self.value_type(declared)?;
            self.expect(value, &ty, &declared)?;
        }
        let first = self.locals.len();
        if let Pat::Struct(fields) = pat {
            for field in &fields.fields {
                let (read, ty) = self.field(value, (id, ty.clone()), &field.member)?;
                let pattern = self.pattern(&field.pat, &ty, varying.is_some(), first)?;
                out.push(Statement::Let(pattern, read));
            }
        } else {
            let pattern = self.pattern(pat, &ty, varying.is_some(), first)?;
            out.push(Statement::Let(pattern, id));
        }
        Ok(())
    }

    fn value_type(&mut self, ty: &Type) -> Result<Ty> {
        match ungroup_type(ty) {
            Type::Infer(_) => Ok(self.types.fresh(ANY)),
            Type::Tuple(tuple) => {
                let items = tuple.elems.iter().map(|item| self.value_type(item));
                Ok(Ty::Tuple(items.collect::<Result<_>>()?))
            }
            other => Ok(self.scalar_formal(other)?.1),
        }
    }

    fn named_tensors(
        &mut self,
        pat: &Pat,
        tensors: &[TensorSyntax<'_>],
        value: &syn::Expr,
    ) -> Result<Statement> {
        let names: Vec<_> = match pat {
            Pat::Tuple(tuple) => tuple.elems.iter().collect(),
            single => vec![single],
        };
        if names.len() != tensors.len() {
            return fail(pat, "give each tensor a name of its own");
        }
        let exists = match ungroup(value) {
            syn::Expr::Call(call) => !super::tensors::is_scatter(call),
            other => matches!(other, syn::Expr::Path(_)),
        };
        let first_size = self.locals.len();
        let new_names = if exists {
            NewNames::Bind
        } else {
            NewNames::Refuse
        };
        let (specs, tys) = self.shapes(tensors, new_names)?;
        // The new sizes come from the value, so the value cannot use them.
        let sizes = first_size..self.locals.len();
        let first_expr = self.item.exprs.len();
        let ((id, _), _) = self.watched(|checker| checker.lower(value, Want::Tensors(&tys)))?;
        for expr in &self.item.exprs[first_expr..] {
            if let Expr::Local(slot) = expr
                && sizes.contains(slot)
            {
                let name = &self.item.locals[*slot];
                return fail(
                    value,
                    format!("`{name}` is not known until after this call"),
                );
            }
        }
        let first = self.locals.len();
        let mut slots = Vec::new();
        for ((name, ty), spec) in names.into_iter().zip(tys).zip(&specs) {
            let mut name = name.clone();
            let is_mutable = match &mut name {
                Pat::Ident(name) => name.mutability.take().is_some(),
                _ => false,
            };
            let slot = self.name(&name, Ty::Tensor(ty), false, first)?;
            self.locals[slot].mutable = is_mutable.then(|| spec.clone());
            slots.push(slot);
        }
        Ok(Statement::Tensors(slots, specs, id))
    }

    fn helper(&mut self, name: &Ident, closure: &syn::ExprClosure) -> Result<Statement> {
        if closure
            .inputs
            .iter()
            .any(|pat| matches!(pat, Pat::Range(_)))
        {
            let message = "a closure is a tensor only with a type: `let y: [T; [..B]] = ..`";
            return fail(name, message);
        }
        let ((params, param_tys, body, ty), varying) = self.watched(|checker| {
            checker.closure(closure, |checker| {
                let first = checker.locals.len();
                let (mut params, mut tys) = (Vec::new(), Vec::new());
                for input in &closure.inputs {
                    let (pat, ty) = match input {
                        Pat::Type(typed) => (&*typed.pat, checker.value_type(&typed.ty)?),
                        pat => (pat, checker.types.fresh(ANY)),
                    };
                    params.push(checker.pattern(pat, &ty, false, first)?);
                    tys.push(ty);
                }
                let (body, ty) = checker.value(&closure.body)?;
                if let syn::ReturnType::Type(_, declared) = &closure.output {
                    let declared = checker.value_type(declared)?;
                    checker.expect(&closure.body, &ty, &declared)?;
                }
                Ok((params, tys, body, ty))
            })
        })?;
        let ty = Ty::Helper(param_tys.into(), Rc::new(ty));
        let slot = self.declare(name_of(name), ty, varying.is_some());
        Ok(Statement::Helper(slot, params, body))
    }

    /// Declares a name or `_`, which must differ from those declared since slot `first`.
    pub fn name(&mut self, pat: &Pat, ty: Ty, varying: bool, first: Slot) -> Result<Slot> {
        match pat {
            Pat::Ident(name) => {
                let name = plain_name(name)?;
                self.refuse_repeat(name, first)?;
                Ok(self.declare(name_of(name), ty, varying))
            }
            Pat::Wild(_) => Ok(self.declare("_".to_owned(), ty, varying)),
            _ => fail(pat, "expected a name"),
        }
    }

    pub fn pattern(&mut self, pat: &Pat, ty: &Ty, varying: bool, first: Slot) -> Result<Pattern> {
        let (pats, tys, whole) = match pat {
            Pat::Paren(inner) => return self.pattern(&inner.pat, ty, varying, first),
            Pat::Tuple(tuple) => {
                let tys: Vec<_> = tuple.elems.iter().map(|_| self.types.fresh(ANY)).collect();
                (&tuple.elems, tys.clone(), Ty::Tuple(tys.into()))
            }
            Pat::Slice(array) => {
                let (item, len) = (self.types.fresh(ANY), array.elems.len());
                let whole = Ty::Array(Rc::new(item.clone()), Some(len));
                (&array.elems, vec![item; len], whole)
            }
            _ => return Ok(Pattern::Name(self.name(pat, ty.clone(), varying, first)?)),
        };
        self.expect(pat, ty, &whole)?;
        let items = pats.iter().zip(&tys);
        let items = items.map(|(pat, ty)| self.pattern(pat, ty, varying, first));
        Ok(Pattern::Items(items.collect::<Result<_>>()?))
    }
}
