//! Whole items: an op's signature around its body, and option structs.

use std::rc::Rc;

use syn::{GenericParam, Ident, Result, ReturnType, Type};

use super::checker::{Checker, fail, last_name, name_of, type_ident, ungroup, ungroup_type};
use super::control::Want;
use super::limits::MAX_ARRAY_LEN;
use super::shapes::{NewNames, TensorSyntax};
use super::types::Ty;
use super::{Attribute, Checked, Offer};
use crate::DType;
use crate::front::decl::interface::{Kind, Part};
use crate::front::decl::tree::{Body, Expr, Formal, FormalType};
use crate::front::decl::{Bound, Elem, ScalarType, TypeParam};

pub(super) fn check_function(attribute: &Attribute, function: &syn::ItemFn) -> Result<Checked> {
    let signature = &function.sig;
    if signature.constness.is_some()
        || signature.asyncness.is_some()
        || signature.abi.is_some()
        || signature.variadic.is_some()
        || !matches!(signature.safety, syn::Safety::Default)
    {
        return fail(signature.fn_token, "an op is a plain `fn`");
    }
    let mut checker = Checker::new(&signature.ident);
    checker.type_params(&signature.generics)?;
    checker.formals(signature)?;
    checker.dynamic(&attribute.dynamic)?;

    let writes = checker.item.formals.iter().any(|formal| formal.mutable);
    if matches!(signature.output, ReturnType::Default) && !writes {
        let message = "an op needs a result type, such as `-> [T; [N, C]]`, or a `&mut` parameter";
        return fail(&signature.ident, message);
    }
    let mut interface = vec![
        count(Part::Params, checker.item.formals.len()),
        count(Part::TypeParams, checker.item.type_params.len()),
    ];
    for (place, formal) in checker.item.formals.iter().enumerate() {
        let mut offer = checker.offer(Part::Param(place), &checker.locals[formal.slot].ty);
        if formal.optional {
            offer.kind = offer.kind.wrapped(Kind::ANY_WRAPPING);
        }
        interface.push(offer);
    }
    match &signature.output {
        ReturnType::Default => {
            let statements = checker.each_statement(&function.block.stmts, true)?;
            let nothing = checker.push(Expr::Items(Vec::new()));
            checker.item.body = Body::Tensors(statements, nothing, Vec::new());
        }
        ReturnType::Type(_, returns) => match TensorSyntax::list(returns)? {
            Some(outputs) => checker.tensor_op(function, &outputs, &mut interface)?,
            None => checker.scalar_op(function, returns, &mut interface)?,
        },
    }
    if let Some(path) = &attribute.vjp {
        checker.named_gradient(path)?;
    }
    Ok(checker.finish(interface))
}

pub(super) fn check_struct(attribute: &Attribute, options: &syn::ItemStruct) -> Result<Checked> {
    if let Some(name) = attribute.dynamic.first() {
        return fail(name, "`dynamic` goes on the op that takes these options");
    }
    if let Some(path) = &attribute.vjp {
        return fail(path, "`vjp` goes on an op that gives tensors");
    }
    if !matches!(options.fields, syn::Fields::Named(_)) || !options.generics.params.is_empty() {
        let message = "an option struct has named fields and no type parameters";
        return fail(&options.ident, message);
    }
    let mut checker = Checker::new(&options.ident);
    let mut interface = vec![count(Part::Fields, 0)];
    let mut required = 0;
    for field in &options.fields {
        let ident = field.ident.as_ref().expect("the fields are named");
        let name = name_of(ident);
        if name == "new" {
            return fail(
                ident,
                "a field cannot be called `new`, as its constructor is",
            );
        }
        let (inner, optional) = strip_option(&field.ty);
        let (ty, inner_ty) = checker.scalar_formal(inner)?;
        let default = match field.attrs.iter().find(|a| a.path().is_ident("default")) {
            Some(attr) if optional => return fail(attr, "an `Option` field starts as `None`"),
            Some(attr) => {
                let value: syn::Expr = attr.parse_args()?;
                let id = checker.typed(&value, &inner_ty)?;
                if checker.item.literal(id).is_none() {
                    let message = "a default is a literal, an enum's variant or an array of them";
                    return fail(value, message);
                }
                Some(id)
            }
            None => None,
        };
        if default.is_none() && !optional {
            interface.push(checker.offer(Part::Param(required), &inner_ty));
            required += 1;
        }
        interface.push(checker.offer(Part::Setter(name.clone()), &inner_ty));
        let slot = checker.formal(ident, ty, inner_ty, optional)?.slot;
        checker.item.formals[slot].default = default;
        interface.push(checker.offer(Part::Field(name), &checker.locals[slot].ty));
    }
    interface.push(count(Part::New, required));
    Ok(checker.finish(interface))
}

fn count(part: Part, count: usize) -> Offer {
    Offer {
        part,
        kind: Kind::count(count),
        named: None,
    }
}

/// The `T` of `Option<T>` and true, or else the type itself and false.
pub fn strip_option(ty: &Type) -> (&Type, bool) {
    if let Type::Path(path) = ungroup_type(ty)
        && let Some(last) = path.path.segments.last()
        && last.ident == "Option"
        && let syn::PathArguments::AngleBracketed(args) = &last.arguments
        && let (1, Some(syn::GenericArgument::Type(inner))) = (args.args.len(), args.args.first())
    {
        return (ungroup_type(inner), true);
    }
    (ungroup_type(ty), false)
}

/// The `T` of `&mut T` and true, or else the type itself and false.
pub fn strip_mut(ty: &Type) -> (&Type, bool) {
    match ungroup_type(ty) {
        Type::Reference(borrow) if borrow.mutability.is_some() => {
            (ungroup_type(&borrow.elem), true)
        }
        other => (other, false),
    }
}

pub(super) fn array_len(len: &syn::Expr) -> Result<usize> {
    if let syn::Expr::Lit(literal) = ungroup(len)
        && let syn::Lit::Int(int) = &literal.lit
        && let Ok(count @ 1..=MAX_ARRAY_LEN) = int.base10_parse()
    {
        return Ok(count);
    }
    let message = format!(
        "an array's length is a literal from 1 to {MAX_ARRAY_LEN}; \
         a tensor's sizes go in brackets, as in `[T; [N]]`"
    );
    fail(len, message)
}

impl Checker {
    fn type_params(&mut self, generics: &syn::Generics) -> Result<()> {
        const BOUNDS: &str = "a type parameter needs one bound: `Float`, `Int` or `Element`";
        if let Some(clause) = &generics.where_clause {
            return fail(clause, "write the bound beside the parameter: `<T: Float>`");
        }
        for param in &generics.params {
            let GenericParam::Type(param) = param else {
                return fail(param, "an op is generic only over element types");
            };
            let bound = match (param.bounds.len(), param.bounds.first()) {
                (1, Some(syn::TypeParamBound::Trait(bound))) if param.default.is_none() => bound,
                _ => return fail(param, BOUNDS),
            };
            let bound = match last_name(&bound.path).as_str() {
                "Float" => Bound::Float,
                "Int" => Bound::Int,
                "Element" => Bound::Element,
                _ => return fail(bound, BOUNDS),
            };
            let name = name_of(&param.ident);
            if self.elem_named(&name).is_some() {
                return fail(&param.ident, format!("`{name}` already names a type"));
            }
            self.item.type_params.push(TypeParam { name, bound });
        }
        Ok(())
    }

    fn formal(
        &mut self,
        name: &Ident,
        ty: FormalType,
        inner: Ty,
        optional: bool,
    ) -> Result<&Formal> {
        self.refuse_repeat(name, 0)?;
        let varying = matches!(ty, FormalType::Scalar(ScalarType::F32 | ScalarType::F64, _));
        let local = match optional {
            true => Ty::Option(Rc::new(inner)),
            false => inner,
        };
        let slot = self.declare(name_of(name), local, varying);
        self.item.formals.push(Formal {
            name: name_of(name),
            slot,
            ty,
            optional,
            mutable: false,
            default: None,
        });
        Ok(&self.item.formals[slot])
    }

    /// Declares every parameter before any shape is read, since a size may use a later one. The
    /// parameters take the first slots.
    fn formals(&mut self, signature: &syn::Signature) -> Result<()> {
        let mut tensors = Vec::new();
        for (place, input) in signature.inputs.iter().enumerate() {
            let syn::FnArg::Typed(input) = input else {
                return fail(input, "an op is a free function, with no `self`");
            };
            let name = match &*input.pat {
                syn::Pat::Ident(name) => super::statements::plain_name(name)?,
                other => return fail(other, "a parameter is a plain name"),
            };
            let (inner, optional) = strip_option(&input.ty);
            let (inner, mutable) = strip_mut(inner);
            if mutable && (optional || TensorSyntax::parse(inner).is_none()) {
                return fail(
                    &input.ty,
                    "only a tensor that is not optional can be `&mut`",
                );
            }
            let (ty, inner_ty) = if input.attrs.iter().any(|a| a.path().is_ident("options")) {
                let (Type::Path(path), false) = (inner, optional) else {
                    return fail(
                        &input.ty,
                        "`#[options]` marks a struct declared with `#[op]`",
                    );
                };
                let link = self.options_link(&path.path);
                (FormalType::Options(link), Ty::Options(link))
            } else if let Some(tensor) = TensorSyntax::parse(inner) {
                tensors.push((place, tensor));
                // Both are replaced below.
                (FormalType::Options(0), Ty::Tuple(Rc::new([])))
            } else {
                self.scalar_formal(inner)?
            };
            self.formal(name, ty, inner_ty, optional)?;
            self.item.formals[place].mutable = mutable;
        }
        let (places, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let (specs, tys) = self.shapes(&tensors, NewNames::Bind)?;
        for (((place, spec), ty), syntax) in places.into_iter().zip(specs).zip(tys).zip(&tensors) {
            refuse_real(spec.elem, syntax)?;
            let formal = &mut self.item.formals[place];
            self.locals[place].mutable = formal.mutable.then(|| spec.clone());
            formal.ty = FormalType::Tensor(spec);
            self.locals[place].ty = match formal.optional {
                true => Ty::Option(Rc::new(Ty::Tensor(ty))),
                false => Ty::Tensor(ty),
            };
        }
        Ok(())
    }

    pub fn scalar_formal(&mut self, ty: &Type) -> Result<(FormalType, Ty)> {
        let (item, len) = match ungroup_type(ty) {
            Type::Array(array) => (&*array.elem, Some(array_len(&array.len)?)),
            other => (other, None),
        };
        let (scalar, item) = self.scalar_type(item)?;
        let ty = match len {
            Some(_) => Ty::Array(Rc::new(item), len),
            None => item,
        };
        Ok((FormalType::Scalar(scalar, len), ty))
    }

    fn scalar_type(&mut self, ty: &Type) -> Result<(ScalarType, Ty)> {
        const FORMS: &str = "expected a tensor such as `[T; [N, C]]`, or `usize`, `i64`, `f64`, \
                             `f32`, `bool`, an enum or an array of them";
        let name = type_ident(ty).map(name_of).unwrap_or_default();
        Ok(match (name.as_str(), self.elem_named(&name)) {
            ("usize", _) => (ScalarType::Usize, Ty::Int),
            ("bool", _) => (ScalarType::Bool, Ty::Bool),
            (_, Some(Elem::Fixed(DType::F32))) => (ScalarType::F32, Ty::Real),
            (_, Some(Elem::Fixed(DType::F64) | Elem::Real)) => (ScalarType::F64, Ty::Real),
            (_, Some(Elem::Fixed(dtype))) if !dtype.is_float() => (ScalarType::Int(dtype), Ty::Int),
            (_, Some(_)) => {
                let message = format!("`{name}` is an element type; a scalar is `f64` or `i64`");
                return fail(ty, message);
            }
            ("isize" | "u64" | "u128" | "i128" | "char" | "str" | "String", _) => {
                return fail(ty, FORMS);
            }
            _ => match ungroup_type(ty) {
                Type::Path(path)
                    if path.qself.is_none()
                        && path.path.segments.iter().all(|s| s.arguments.is_none()) =>
                {
                    let place = self.enum_place(&path.path);
                    (ScalarType::Enum(place), self.enum_ty(place))
                }
                _ => return fail(ty, FORMS),
            },
        })
    }

    /// A name that is neither a size nor a parameter must be a field of the option struct.
    fn dynamic(&mut self, names: &[Ident]) -> Result<()> {
        for name in names {
            let message = format!("`{name}` is not a size or an integer parameter of this op");
            let options = self.item.formals.iter().find_map(|formal| match formal.ty {
                FormalType::Options(link) => Some(link),
                _ => None,
            });
            let fits = match (self.find(name), options) {
                (Some(slot), _) => match self.item.formals.get(slot).map(|formal| &formal.ty) {
                    Some(FormalType::Scalar(ty, _)) => {
                        matches!(ty, ScalarType::Usize | ScalarType::Int(_))
                    }
                    other => other.is_none(),
                },
                (None, Some(link)) => {
                    let kind = Kind::new(Kind::INT, Kind::ANY_WRAPPING, 0, usize::MAX);
                    self.assume(
                        link,
                        Part::Field(name_of(name)),
                        kind,
                        name,
                        message.clone(),
                    );
                    true
                }
                (None, None) => false,
            };
            if !fits {
                return fail(name, message);
            }
            self.item.dynamic.push(name_of(name));
        }
        Ok(())
    }

    fn tensor_op(
        &mut self,
        function: &syn::ItemFn,
        outputs: &[TensorSyntax<'_>],
        interface: &mut Vec<Offer>,
    ) -> Result<()> {
        let (statements, result) = self.statements(&function.block, true)?;
        let (specs, tys) = self.shapes(outputs, NewNames::Refuse)?;
        interface.push(count(Part::Outputs, specs.len()));
        for (place, (ty, syntax)) in tys.iter().zip(outputs).enumerate() {
            refuse_real(ty.elem, syntax)?;
            interface.push(self.offer(Part::Output(place), &Ty::Tensor(ty.clone())));
        }
        let (result, _) = self.lower(result, Want::Tensors(&tys))?;
        self.item.body = Body::Tensors(statements, result, specs);
        Ok(())
    }

    fn scalar_op(
        &mut self,
        function: &syn::ItemFn,
        returns: &Type,
        interface: &mut Vec<Offer>,
    ) -> Result<()> {
        let is_tensor = |formal: &Formal| matches!(formal.ty, FormalType::Tensor(_));
        if self.item.formals.iter().any(is_tensor) || !self.item.type_params.is_empty() {
            let message = "an op on tensors gives tensors; one of rank 0 is written `[T; []]`";
            return fail(returns, message);
        }
        let ty = match ungroup_type(returns) {
            Type::Tuple(tuple) if !tuple.elems.is_empty() => {
                let items = tuple.elems.iter().map(|item| self.scalar_result(item));
                let items: Rc<[Ty]> = items.collect::<Result<_>>()?;
                let each = items.iter().enumerate();
                interface.extend(each.map(|(place, ty)| self.offer(Part::Item(place), ty)));
                interface.push(count(Part::Items, items.len()));
                Ty::Tuple(items)
            }
            single => self.scalar_result(single)?,
        };
        let (statements, last) = self.statements(&function.block, false)?;
        let value = self.typed(last, &ty)?;
        let value = self.block_of(statements, value);
        self.item.body = Body::Scalar(value);
        interface.push(self.offer(Part::Value, &ty));
        Ok(())
    }

    fn scalar_result(&mut self, returns: &Type) -> Result<Ty> {
        match self.scalar_type(returns) {
            Ok((_, ty @ (Ty::Int | Ty::Real | Ty::Bool))) => Ok(ty),
            _ => fail(
                returns,
                "an op gives a tensor, `i64`, `real` or `bool`, or a tuple of them",
            ),
        }
    }

    fn finish(self, interface: Vec<Offer>) -> Checked {
        Checked {
            expectations: self.expectations(),
            item: self.item,
            links: self.links,
            enums: self.enums,
            same_enums: self.types.same_enums.into_iter().collect(),
            interface,
            matches: self.matches,
        }
    }
}

fn refuse_real(elem: Elem, syntax: &TensorSyntax<'_>) -> Result<()> {
    match elem {
        Elem::Real => fail(
            syntax.elem,
            "`real` is for tensors named inside an op; an input or output needs an element type",
        ),
        _ => Ok(()),
    }
}
