//! Operators, methods and casts, and the types that each takes.

use std::rc::Rc;

use syn::{BinOp, Result, UnOp};

use super::checker::{Checker, Typed, counted, fail, name_of, type_ident, ungroup};
use super::control::tail;
use super::types::{ANY, BOOL, Classes, ENUM, INT, OPAQUE, REAL, Ty};
use super::values::NO_ASSIGNMENT;
use crate::DType;
use crate::front::decl::Elem;
use crate::front::decl::tree::{Builtin, Expr, ExprId};
use crate::ir::{RealOp, Unary};

const NUMBER: Classes = INT | REAL;

/// Name, meaning, the receiver's type, and the number of arguments.
const METHODS: &[(&str, Builtin, Classes, usize)] = &[
    ("abs", Builtin::Abs, NUMBER, 0),
    ("min", Builtin::Min, NUMBER, 1),
    ("max", Builtin::Max, NUMBER, 1),
    ("clamp", Builtin::Clamp, NUMBER, 2),
    ("pow", Builtin::Pow, INT, 1),
    ("div_ceil", Builtin::DivCeil, INT, 1),
    ("wrapping_add", Builtin::WrappingAdd, INT, 1),
    ("wrapping_mul", Builtin::WrappingMul, INT, 1),
    ("floor", Builtin::Unary(Unary::Floor), REAL, 0),
    ("ceil", Builtin::Unary(Unary::Ceil), REAL, 0),
    ("round", Builtin::Unary(Unary::Round), REAL, 0),
    (
        "round_ties_even",
        Builtin::Unary(Unary::RoundTiesEven),
        REAL,
        0,
    ),
    ("trunc", Builtin::Trunc, REAL, 0),
    ("signum", Builtin::Signum, REAL, 0),
    ("recip", Builtin::Recip, REAL, 0),
    ("sqrt", Builtin::Unary(Unary::Sqrt), REAL, 0),
    ("hypot", Builtin::Binary(RealOp::Hypot), REAL, 1),
    ("exp", Builtin::Unary(Unary::Exp), REAL, 0),
    ("exp2", Builtin::Exp2, REAL, 0),
    ("exp_m1", Builtin::Unary(Unary::ExpM1), REAL, 0),
    ("ln", Builtin::Unary(Unary::Ln), REAL, 0),
    ("ln_1p", Builtin::Unary(Unary::Ln1p), REAL, 0),
    ("log2", Builtin::Unary(Unary::Log2), REAL, 0),
    ("log10", Builtin::Unary(Unary::Log10), REAL, 0),
    ("sin", Builtin::Unary(Unary::Sin), REAL, 0),
    ("cos", Builtin::Unary(Unary::Cos), REAL, 0),
    ("tan", Builtin::Unary(Unary::Tan), REAL, 0),
    ("asin", Builtin::Unary(Unary::Asin), REAL, 0),
    ("acos", Builtin::Unary(Unary::Acos), REAL, 0),
    ("atan", Builtin::Unary(Unary::Atan), REAL, 0),
    ("atan2", Builtin::Binary(RealOp::Atan2), REAL, 1),
    ("sinh", Builtin::Unary(Unary::Sinh), REAL, 0),
    ("cosh", Builtin::Unary(Unary::Cosh), REAL, 0),
    ("tanh", Builtin::Unary(Unary::Tanh), REAL, 0),
    ("erf", Builtin::Unary(Unary::Erf), REAL, 0),
    ("sigmoid", Builtin::Unary(Unary::Sigmoid), REAL, 0),
    ("powf", Builtin::Binary(RealOp::Pow), REAL, 1),
    ("powi", Builtin::Powi, REAL, 1),
    ("is_nan", Builtin::IsNan, REAL, 0),
    ("is_finite", Builtin::IsFinite, REAL, 0),
    ("is_infinite", Builtin::IsInfinite, REAL, 0),
];

fn method_names(receiver: Classes) -> String {
    let methods = METHODS.iter().filter(|method| method.2 & receiver != 0);
    let names: Vec<_> = methods.map(|method| method.0).collect();
    match names.is_empty() {
        true => String::new(),
        false => format!("; it has {}", names.join(", ")),
    }
}

impl Checker {
    pub fn apply(&mut self, builtin: Builtin, args: Vec<ExprId>) -> ExprId {
        self.push(Expr::Apply(builtin, args))
    }

    pub fn of_class(&mut self, expr: &syn::Expr, classes: Classes) -> Result<Typed> {
        let (id, ty) = self.value(expr)?;
        self.expect_class(tail(expr), &ty, classes)?;
        Ok((id, ty))
    }

    pub fn unary(&mut self, unary: &syn::ExprUnary) -> Result<Typed> {
        let (builtin, classes) = match unary.op {
            UnOp::Neg(_) => (Builtin::Neg, NUMBER),
            UnOp::Not(_) => (Builtin::Not, INT | BOOL),
            other => return fail(other, "an op has no references to follow"),
        };
        let (operand, ty) = self.of_class(&unary.expr, classes)?;
        Ok((self.apply(builtin, vec![operand]), ty))
    }

    pub fn binary(&mut self, binary: &syn::ExprBinary) -> Result<Typed> {
        let (builtin, classes, compares) = match binary.op {
            BinOp::Add(_) => (Builtin::Add, NUMBER, false),
            BinOp::Sub(_) => (Builtin::Sub, NUMBER, false),
            BinOp::Mul(_) => (Builtin::Mul, NUMBER, false),
            BinOp::Div(_) => (Builtin::Div, NUMBER, false),
            BinOp::Rem(_) => (Builtin::Rem, NUMBER, false),
            BinOp::BitAnd(_) => (Builtin::BitAnd, INT | BOOL, false),
            BinOp::BitOr(_) => (Builtin::BitOr, INT | BOOL, false),
            BinOp::BitXor(_) => (Builtin::BitXor, INT | BOOL, false),
            BinOp::Shl(_) => (Builtin::Shl, INT, false),
            BinOp::Shr(_) => (Builtin::Shr, INT, false),
            BinOp::And(_) => (Builtin::And, BOOL, false),
            BinOp::Or(_) => (Builtin::Or, BOOL, false),
            BinOp::Eq(_) => (Builtin::Eq, NUMBER | BOOL | ENUM, true),
            BinOp::Ne(_) => (Builtin::Ne, NUMBER | BOOL | ENUM, true),
            BinOp::Lt(_) => (Builtin::Lt, NUMBER, true),
            BinOp::Le(_) => (Builtin::Le, NUMBER, true),
            BinOp::Gt(_) => (Builtin::Gt, NUMBER, true),
            BinOp::Ge(_) => (Builtin::Ge, NUMBER, true),
            other => return fail(other, NO_ASSIGNMENT),
        };
        let (left, ty) = self.of_class(&binary.left, classes)?;
        let (right, right_ty) = self.of_class(&binary.right, classes)?;
        if self.types.classes(&ty) == INT && self.types.classes(&right_ty) == REAL {
            // The integer is most likely the side that lacks its cast.
            self.expect(&binary.left, &ty, &right_ty)?;
        }
        self.expect(&binary.right, &right_ty, &ty)?;
        let id = self.apply(builtin, vec![left, right]);
        Ok((id, if compares { Ty::Bool } else { ty }))
    }

    pub fn cast(&mut self, cast: &syn::ExprCast) -> Result<Typed> {
        let name = type_ident(&cast.ty).map(name_of).unwrap_or_default();
        let target = self.elem_named(&name);
        let (builtin, from, ty) = match target {
            Some(Elem::Real) => (Builtin::ToReal, NUMBER | BOOL | OPAQUE, Ty::Real),
            Some(Elem::Fixed(DType::Bool)) => {
                return fail(&cast.ty, "a comparison gives a bool, as in `x != 0`");
            }
            Some(Elem::Fixed(DType::I64)) => (Builtin::ToInt(DType::I64), NUMBER | BOOL, Ty::Int),
            Some(Elem::Fixed(dtype)) if !dtype.is_float() => {
                (Builtin::ToInt(dtype), INT | BOOL, Ty::Int)
            }
            Some(elem) => match self.element_ty(elem) {
                Ty::Real => (Builtin::Through(elem), NUMBER | BOOL, Ty::Real),
                Ty::Int => (Builtin::Through(elem), INT | BOOL, Ty::Int),
                _ => {
                    let message = format!(
                        "an `Element` can only be moved; bound `{name}` by `Float` or `Int`"
                    );
                    return fail(&cast.ty, message);
                }
            },
            None => {
                return fail(
                    &cast.ty,
                    "casts are to `real` and to element types, such as `i64`",
                );
            }
        };
        let (value, _) = self.of_class(&cast.expr, from)?;
        Ok((self.apply(builtin, vec![value]), ty))
    }

    pub fn method(&mut self, call: &syn::ExprMethodCall) -> Result<Typed> {
        let name = name_of(&call.method);
        super::habits::refuse_iterator(call)?;
        if let Some(types) = &call.turbofish {
            return fail(types, "a method takes no type arguments");
        }
        if name == "unwrap_or"
            && let syn::Expr::MethodCall(get) = ungroup(&call.receiver)
            && get.method == "get"
        {
            let (index, outside) = (only_arg(get)?, only_arg(call)?);
            return self.read(&get.receiver, index, Some(outside));
        }
        let (receiver, ty) = self.value(&call.receiver)?;
        if let Ty::Options(link) = self.types.resolve(&ty) {
            return self.setting(link, receiver, &call.method, only_arg(call)?);
        }
        match name.as_str() {
            "get" => return fail(&call.method, "follow `get(..)` with `.unwrap_or(value)`"),
            "unwrap_or" | "is_some" | "is_none" => return self.option_method(call, (receiver, ty)),
            _ => {}
        }
        let found = METHODS.iter().find(|method| method.0 == name);
        let Some(&(_, builtin, classes, arity)) = found else {
            let (what, others) = (self.describe(&ty), method_names(self.types.classes(&ty)));
            return fail(
                &call.method,
                format!("{what} has no method `{name}`{others}"),
            );
        };
        if builtin == Builtin::Pow && self.types.classes(&ty) == REAL {
            return fail(&call.method, "a real has `powi` and `powf`");
        }
        self.expect_class(&call.receiver, &ty, classes)?;
        require_arity(call, arity)?;
        let arg_ty = if builtin == Builtin::Powi {
            Ty::Int
        } else {
            ty.clone()
        };
        let mut args = vec![receiver];
        for arg in &call.args {
            args.push(self.typed(arg, &arg_ty)?);
        }
        let ty = match builtin {
            Builtin::IsNan | Builtin::IsFinite | Builtin::IsInfinite => Ty::Bool,
            _ => ty,
        };
        Ok((self.apply(builtin, args), ty))
    }

    fn option_method(&mut self, call: &syn::ExprMethodCall, option: Typed) -> Result<Typed> {
        let inner = self.types.fresh(ANY);
        self.expect(
            &call.receiver,
            &option.1,
            &Ty::Option(Rc::new(inner.clone())),
        )?;
        if call.method == "unwrap_or" {
            let otherwise = self.typed(only_arg(call)?, &inner)?;
            return Ok((
                self.apply(Builtin::UnwrapOr, vec![option.0, otherwise]),
                inner,
            ));
        }
        require_arity(call, 0)?;
        let is_some = self.apply(Builtin::IsSome, vec![option.0]);
        match call.method == "is_some" {
            true => Ok((is_some, Ty::Bool)),
            false => Ok((self.apply(Builtin::Not, vec![is_some]), Ty::Bool)),
        }
    }
}

fn require_arity(call: &syn::ExprMethodCall, arity: usize) -> Result<()> {
    if call.args.len() == arity {
        return Ok(());
    }
    let (name, wanted) = (&call.method, counted(arity, "argument", "arguments"));
    fail(
        name,
        format!("`{name}` takes {wanted}, not {}", call.args.len()),
    )
}

fn only_arg(call: &syn::ExprMethodCall) -> Result<&syn::Expr> {
    require_arity(call, 1).map(|()| &call.args[0])
}
