//! Checked declarations: generic over element types, ranks and arguments.
//!
//! A [`Decl`] is a checked [`tree::Item`] linked to its callees. Its signature is flat: a parameter
//! that is an option struct appears as that struct's fields.

pub mod interface;
pub mod tree;

use std::fmt;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::DType;
use tree::{Axis, Body, Expr, ExprId, Formal, FormalType, Item, TensorSpec};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;
/// The deepest that brackets, closures or calls may nest.
pub const MAX_NESTING: usize = 128;

/// A tensor op, a scalar op or an option struct, with all that it refers to.
pub struct Decl {
    pub(crate) item: Item,
    pub(crate) links: Vec<Arc<Decl>>,
    params: Vec<Param>,
}

/// One parameter of an op, or one field of its option struct.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub name: String,
    pub kind: ParamKind,
    /// Whether it is an `Option`, and so takes [`Value::None`].
    pub optional: bool,
    /// Whether it is a `&mut` tensor.
    pub mutable: bool,
    /// What a field of an option struct is unless the caller sets it.
    pub default: Option<Value>,
    /// Whether it is the field of an option struct.
    pub is_field: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ParamKind {
    Tensor(TensorParam),
    /// One scalar, or an array of `array_len`. [`ScalarType::Enum`] comes with its `variants`.
    Scalar {
        ty: ScalarType,
        array_len: Option<usize>,
        variants: Vec<Variant>,
    },
}

/// What a signature says about a tensor before any size is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TensorParam {
    pub elem: Elem,
    /// `None` if the shape has a group of axes.
    pub rank: Option<usize>,
}

/// An argument that is not a tensor.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// An absent `Option`; a present one is its content.
    None,
    /// A `usize` is cast with `as`: binding refuses one that comes out negative.
    Int(i64),
    Real(f64),
    Bool(bool),
    /// An enum's discriminant.
    Variant(i64),
    Array(Vec<Value>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TypeParam {
    pub name: String,
    pub bound: Bound,
}

/// The macro cannot see an enum's definition, so it lists only the variants that the op names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enum {
    pub name: String,
    pub variants: Vec<Variant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    pub name: String,
    pub discriminant: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bound {
    Float,
    Int,
    Element,
}

/// A declared element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Elem {
    /// A place among the op's type parameters.
    Param(usize),
    Fixed(DType),
    /// Full precision; only for named tensors.
    Real,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScalarType {
    Usize,
    /// `i64`, or a narrower integer type.
    Int(DType),
    F32,
    F64,
    Bool,
    /// A place in [`Item::enums`] of the item that declares the parameter.
    Enum(usize),
}

impl Bound {
    pub fn allows(self, dtype: DType) -> bool {
        match self {
            Self::Float => dtype.is_float() && dtype.size() > 1,
            Self::Int => !dtype.is_float() && dtype != DType::Bool,
            Self::Element => true,
        }
    }
}

impl Decl {
    /// Joins an item to its callees and option structs, given in the order of its links.
    pub fn link(item: Item, links: Vec<Arc<Decl>>) -> Decl {
        let mut params = Vec::new();
        for formal in &item.formals {
            let kind = match formal.ty {
                FormalType::Options(link) => {
                    params.extend_from_slice(links[link].params());
                    continue;
                }
                FormalType::Tensor(ref spec) => ParamKind::Tensor(spec.summary()),
                FormalType::Scalar(ty, array_len) => ParamKind::Scalar {
                    ty,
                    array_len,
                    variants: match ty {
                        ScalarType::Enum(place) => item.enums[place].variants.clone(),
                        _ => Vec::new(),
                    },
                },
            };
            params.push(Param {
                name: formal.name.clone(),
                kind,
                optional: formal.optional,
                mutable: formal.mutable,
                default: item.default_of(formal),
                is_field: item.body == Body::Fields,
            });
        }
        Decl {
            item,
            links,
            params,
        }
    }

    pub fn name(&self) -> &str {
        &self.item.name
    }

    /// What [`link`](Self::link) was given.
    pub fn parts(&self) -> (&Item, &[Arc<Decl>]) {
        (&self.item, &self.links)
    }

    pub fn type_params(&self) -> &[TypeParam] {
        &self.item.type_params
    }

    /// The parameters in order, option structs spread into their fields.
    pub fn params(&self) -> &[Param] {
        &self.params
    }

    /// The names in `dynamic(..)`: sizes and integer parameters.
    pub fn dynamic(&self) -> &[String] {
        &self.item.dynamic
    }

    pub fn is_tensor_op(&self) -> bool {
        matches!(self.item.body, Body::Tensors(..))
    }

    /// The name of its first `&mut` parameter.
    pub fn first_mutable(&self) -> Option<&str> {
        Some(&self.params.iter().find(|param| param.mutable)?.name)
    }

    /// The outputs; more than one make a tuple. Only a tensor op has any.
    pub fn outputs(&self) -> Vec<TensorParam> {
        match &self.item.body {
            Body::Tensors(_, _, outputs) => outputs.iter().map(TensorSpec::summary).collect(),
            Body::Scalar(..) | Body::Fields => Vec::new(),
        }
    }

    /// Whether `dynamic(..)` names a size, and not only integer parameters.
    pub fn has_dynamic_sizes(&self) -> bool {
        let is_param = |name: &String| self.params.iter().any(|param| param.name == *name);
        !self.dynamic().iter().all(is_param)
    }
}

/// Callees are left out: shared ones would print once for each path to them.
impl fmt::Debug for Decl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decl")
            .field("name", &self.name())
            .field("params", &self.params)
            .finish_non_exhaustive()
    }
}

impl TensorSpec {
    pub fn summary(&self) -> TensorParam {
        let has_group = self.axes.iter().any(|axis| matches!(axis, Axis::Group(..)));
        TensorParam {
            elem: self.elem,
            rank: (!has_group).then_some(self.axes.len()),
        }
    }
}

impl Item {
    /// Whether a tensor of `elem` may hold floats.
    pub(crate) fn has_gradient(&self, elem: Elem) -> bool {
        match elem {
            Elem::Param(place) => self.type_params[place].bound != Bound::Int,
            Elem::Fixed(dtype) => dtype.is_float(),
            Elem::Real => true,
        }
    }

    /// The places of the parameters that are such tensors.
    pub(crate) fn differentiable_formals(&self) -> impl Iterator<Item = usize> {
        (0..self.formals.len()).filter(|&place| {
            matches!(&self.formals[place].ty, FormalType::Tensor(spec) if self.has_gradient(spec.elem))
        })
    }

    fn default_of(&self, formal: &Formal) -> Option<Value> {
        match formal.default {
            Some(expr) => self.literal(expr),
            None => (formal.optional && self.body == Body::Fields).then_some(Value::None),
        }
    }

    /// The value of an expression that is a literal, a variant or an array of them.
    pub(crate) fn literal(&self, expr: ExprId) -> Option<Value> {
        Some(match self.exprs[expr] {
            Expr::Int(value) => Value::Int(value),
            Expr::Real(value) => Value::Real(value),
            Expr::Bool(value) => Value::Bool(value),
            Expr::Variant(of, place) => Value::Variant(self.enums[of].variants[place].discriminant),
            Expr::Items(ref items) => {
                let items = items.iter().map(|&item| self.literal(item));
                Value::Array(items.collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }
}

impl Value {
    /// The scalars in this value, in order: an array's items, nothing for `None`, else itself.
    pub fn scalars(&self) -> &[Value] {
        match self {
            Self::None => &[],
            Self::Array(items) => items,
            _ => std::slice::from_ref(self),
        }
    }
}

/// A declaration as the macro emits it, decoded at first use.
pub struct StaticDecl {
    bytes: &'static [u8],
    links: &'static [fn() -> &'static Arc<Decl>],
    discriminants: &'static [i64],
    decl: OnceLock<Arc<Decl>>,
}

impl StaticDecl {
    /// `bytes` come from [`Item::to_bytes`]; `discriminants` has one for each variant of each of
    /// the item's enums, since only rustc knows them.
    pub const fn new(
        bytes: &'static [u8],
        links: &'static [fn() -> &'static Arc<Decl>],
        discriminants: &'static [i64],
    ) -> Self {
        Self {
            bytes,
            links,
            discriminants,
            decl: OnceLock::new(),
        }
    }

    pub fn get(&self) -> &Arc<Decl> {
        self.decl.get_or_init(|| {
            let mut item: Item = postcard::from_bytes(self.bytes)
                .expect("the macro and this crate are of one version");
            let variants = item.enums.iter_mut().flat_map(|of| &mut of.variants);
            for (variant, &discriminant) in variants.zip(self.discriminants) {
                variant.discriminant = discriminant;
            }
            let links = self.links.iter().map(|link| link().clone()).collect();
            Arc::new(Decl::link(item, links))
        })
    }
}
