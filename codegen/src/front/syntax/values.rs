//! Expressions that give integers, reals, bools, and tuples and arrays of them.

use std::rc::Rc;

use syn::{Ident, Lit, Path, Result};

use super::checker::{Checker, Typed, as_ident, fail, name_of, ungroup};
use super::folds::as_sort;
use super::habits;
use super::signature::array_len;
use super::types::{ANY, BOOL, COMPOUND, INT, OPAQUE, REAL, SCALAR, TUPLE, Ty};
use crate::front::decl::tree::Expr;

/// `a::b::c` as `a::b` and `c`.
pub(super) fn split_path(path: &Path) -> Option<(Path, &Ident)> {
    let count = path.segments.len();
    let last = path.segments.last().filter(|_| count > 1)?;
    let parent = Path {
        leading_colon: path.leading_colon,
        segments: path.segments.iter().take(count - 1).cloned().collect(),
    };
    Some((parent, &last.ident))
}

impl Checker {
    pub fn plain_value(&mut self, expr: &syn::Expr) -> Result<Typed> {
        use syn::Expr as E;
        habits::refuse_loop(expr)?;
        match expr {
            E::Lit(literal) => self.literal(&literal.lit, false),
            E::Path(path) if path.qself.is_none() => self.path(&path.path),
            E::Unary(unary) => match (unary.op, ungroup(&unary.expr)) {
                (syn::UnOp::Neg(_), E::Lit(literal)) => self.literal(&literal.lit, true),
                _ => self.nested(unary.op, |checker| checker.unary(unary)),
            },
            E::Binary(binary) => self.binary(binary),
            E::Cast(cast) => self.cast(cast),
            E::MethodCall(call) => self.method(call),
            E::Call(call) => self.call(call),
            E::Index(index) => self.index(index),
            E::Field(field) => {
                let base = self.value(&field.base)?;
                self.field(&field.base, base, &field.member)
            }
            E::Tuple(tuple) => {
                let items = tuple.elems.iter().map(|item| self.value(item));
                let (ids, tys): (Vec<_>, Vec<_>) = items.collect::<Result<_>>()?;
                Ok((self.push(Expr::Items(ids)), Ty::Tuple(tys.into())))
            }
            E::Array(array) => {
                let item = self.types.fresh(SCALAR);
                let ids = array.elems.iter().map(|expr| self.typed(expr, &item));
                let ids = ids.collect::<Result<_>>()?;
                let ty = Ty::Array(Rc::new(item), Some(array.elems.len()));
                Ok((self.push(Expr::Items(ids)), ty))
            }
            E::Repeat(repeat) => {
                let ((id, item), len) = (
                    self.of_class(&repeat.expr, SCALAR)?,
                    array_len(&repeat.len)?,
                );
                let ty = Ty::Array(Rc::new(item), Some(len));
                Ok((self.push(Expr::Items(vec![id; len])), ty))
            }
            E::Closure(closure) => fail(
                closure.inputs_begin,
                "a closure is an op's result, the value of a `let`, or the end of a reduction",
            ),
            E::Assign(assign) => fail(assign.eq_token, NO_ASSIGNMENT),
            E::Return(exit) => fail(
                exit.return_token,
                "an op has no `return`; use `if` and `else`",
            ),
            E::Reference(borrow) => fail(borrow.and_token, "an op has no references; drop the `&`"),
            E::Range(_) => fail(expr, "a range goes in a reduction, and `..b` in an index"),
            E::Macro(call) => fail(
                &call.mac.path,
                "the only macro is `assert!`, as a statement",
            ),
            E::Struct(literal) => fail(&literal.path, "build options with `new(..)` and methods"),
            _ => fail(
                expr,
                "this kind of expression is not part of the op language",
            ),
        }
    }

    fn literal(&mut self, literal: &Lit, negated: bool) -> Result<Typed> {
        if !literal.suffix().is_empty() {
            return fail(
                literal,
                "a literal needs no suffix: it is an `i64` or a `real`",
            );
        }
        let (expr, ty) = match literal {
            Lit::Int(int) => {
                let wide = int.base10_parse::<i128>().ok();
                let signed = wide.and_then(|n| if negated { n.checked_neg() } else { Some(n) });
                match signed.and_then(|n| i64::try_from(n).ok()) {
                    // The one value that an `Element` of any type can be.
                    Some(0) => (Expr::Int(0), self.types.fresh(INT | OPAQUE)),
                    Some(value) => (Expr::Int(value), Ty::Int),
                    None => return fail(literal, "this integer does not fit in an `i64`"),
                }
            }
            Lit::Float(float) => match float.base10_parse::<f64>()? {
                value if value.is_infinite() => {
                    return fail(literal, "this real is out of range; there is `INFINITY`");
                }
                value => (Expr::Real(if negated { -value } else { value }), Ty::Real),
            },
            Lit::Bool(flag) if !negated => (Expr::Bool(flag.value), Ty::Bool),
            _ => return fail(literal, "expected a number"),
        };
        Ok((self.push(expr), ty))
    }

    fn path(&mut self, path: &Path) -> Result<Typed> {
        if path.segments.iter().any(|s| !s.arguments.is_none()) {
            return fail(path, "a value takes no type arguments");
        }
        habits::refuse_float_constant(path)?;
        let (expr, ty) = match (split_path(path), path.get_ident()) {
            (Some((of, name)), _) => match of.get_ident().map(name_of).as_deref() {
                Some("i64") if name == "MAX" => (Expr::Int(i64::MAX), Ty::Int),
                Some("i64") if name == "MIN" => (Expr::Int(i64::MIN), Ty::Int),
                Some(of) if of == "usize" || self.elem_named(of).is_some() => {
                    let message = "the constants are `INFINITY`, `NEG_INFINITY`, `NAN`, `PI`, \
                                   `i64::MIN` and `i64::MAX`";
                    return fail(path, message);
                }
                _ => return Ok(self.variant(&of, name)),
            },
            (None, Some(name)) => self.named_value(name)?,
            (None, None) => return fail(path, "expected a name"),
        };
        Ok((self.push(expr), ty))
    }

    fn named_value(&mut self, name: &Ident) -> Result<(Expr, Ty)> {
        let real = |value| Ok((Expr::Real(value), Ty::Real));
        match (self.find(name), name_of(name).as_str()) {
            (None, "INFINITY") => real(f64::INFINITY),
            (None, "NEG_INFINITY") => real(f64::NEG_INFINITY),
            (None, "NAN") => real(f64::NAN),
            (None, "PI") => real(std::f64::consts::PI),
            (None, "None") => Ok((Expr::None, Ty::Option(Rc::new(self.types.fresh(ANY))))),
            (None, other) if other.len() > 2 && !other.contains(char::is_lowercase) => {
                let message = format!(
                    "cannot find `{name}` in this op; a constant goes inside it, as in \
                     `const {name}: f64 = 1.0;`"
                );
                fail(name, message)
            }
            _ => match self.lookup(name)? {
                (_, Ty::Helper(..)) => {
                    fail(name, format!("the helper `{name}` can only be called"))
                }
                (_, Ty::Sizes | Ty::Indices(_)) => fail(
                    name,
                    format!("`{name}` is a group of axes, written `..{name}`"),
                ),
                (slot, ty) => Ok((Expr::Local(slot), ty)),
            },
        }
    }

    fn index(&mut self, index: &syn::ExprIndex) -> Result<Typed> {
        if let Some(sort) = as_sort(&index.expr) {
            return self.sort(sort, &index.index);
        }
        let base = as_ident(&index.expr).and_then(|name| self.find(name));
        let base = base.map(|slot| self.types.resolve(&self.locals[slot].ty));
        if matches!(ungroup(&index.index), syn::Expr::Array(_))
            || matches!(base, Some(Ty::Tensor(_)))
        {
            return self.read(&index.expr, &index.index, None);
        }
        let item = self.types.fresh(ANY);
        let (array, ty) = self.value(&index.expr)?;
        self.expect(&index.expr, &ty, &Ty::Array(Rc::new(item.clone()), None))?;
        let place = self.typed(&index.index, &Ty::Int)?;
        if let Ty::Array(_, Some(len)) = self.types.resolve(&ty)
            && let Expr::Int(place) = self.item.exprs[place]
            && !(0..len as i64).contains(&place)
        {
            return fail(
                &index.index,
                format!("an array of {len} has no item {place}"),
            );
        }
        Ok((self.push(Expr::Item(array, place)), item))
    }

    pub fn field(&mut self, at: &syn::Expr, base: Typed, member: &syn::Member) -> Result<Typed> {
        match (self.types.resolve(&base.1), member) {
            (Ty::Options(link), syn::Member::Named(name)) => {
                let ty = self.field_ty(link, name);
                Ok((self.push(Expr::Field(base.0, name_of(name))), ty))
            }
            (Ty::Tuple(items), syn::Member::Unnamed(place))
                if (place.index as usize) < items.len() =>
            {
                let id = self.push(Expr::Int(place.index.into()));
                let ty = items[place.index as usize].clone();
                Ok((self.push(Expr::Item(base.0, id)), ty))
            }
            (whole @ Ty::Unknown(_), syn::Member::Unnamed(place))
                if self.types.classes(&whole) & COMPOUND == 0
                    && self.types.restrict(&whole, TUPLE) =>
            {
                let (id, ty) = (
                    self.push(Expr::Int(place.index.into())),
                    self.types.fresh(INT | REAL | BOOL),
                );
                self.projections
                    .push((whole, place.index as usize, ty.clone()));
                Ok((self.push(Expr::Item(base.0, id)), ty))
            }
            (Ty::Enum(name, _), _) => {
                let message =
                    format!("if `{name}` is an option struct, mark its parameter `#[options]`");
                fail(at, message)
            }
            (ty, _) => fail(member, format!("{} has no such field", self.describe(&ty))),
        }
    }
}

pub(super) const NO_ASSIGNMENT: &str =
    "only a whole tensor is assigned to, with `=` and as a statement; use a new `let`";
