//! The checked tree of one `#[op]` item. Names are resolved, but what it refers to outside itself
//! (callees, option structs) is only numbered.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Elem, Enum, ScalarType, TypeParam};
use crate::DType;
use crate::ir::{RealOp, Unary};

/// A place in [`Item::exprs`].
pub type ExprId = usize;
/// A place in [`Item::locals`]. Every binding of a name has a slot of its own.
pub type Slot = usize;
/// A place in the item's list of callees and option structs.
pub type Link = usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub name: String,
    pub type_params: Vec<TypeParam>,
    pub formals: Vec<Formal>,
    pub dynamic: Vec<String>,
    /// The op that gives this one's gradients, in place of the derived ones.
    pub gradient: Option<Link>,
    pub body: Body,
    pub exprs: Vec<Expr>,
    /// For messages: the line of each expression, and the name of the file if there is one.
    pub lines: Vec<u32>,
    pub file: String,
    pub locals: Vec<String>,
    pub enums: Vec<Enum>,
}

/// A parameter as written, or a field of an option struct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formal {
    pub name: String,
    pub slot: Slot,
    pub ty: FormalType,
    pub optional: bool,
    /// Whether it is a `&mut` tensor.
    pub mutable: bool,
    /// A literal, a variant or an array of them.
    pub default: Option<ExprId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorSpec {
    pub elem: Elem,
    pub axes: Vec<Axis>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arm {
    /// The constants that choose this arm; none for `_`.
    pub choices: Vec<ExprId>,
    pub value: ExprId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// The top-level statements, the result and its declared types.
    Tensors(Vec<Statement>, ExprId, Vec<TensorSpec>),
    Scalar(ExprId),
    /// The item is an option struct.
    Fields,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FormalType {
    Tensor(TensorSpec),
    /// With a length, an array.
    Scalar(ScalarType, Option<usize>),
    Options(Link),
}

/// An entry of a declared shape. A bare local that has no value yet takes the size it meets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Axis {
    Size(ExprId),
    Product(Vec<ExprId>),
    /// Any number of axes; with an expression, those before that axis.
    Group(Slot, Option<ExprId>),
}

/// What a reduction or scatter runs over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loop {
    /// The index, its start and its end.
    Range(Slot, ExprId, ExprId),
    /// A group of indices, and the group of their sizes.
    Group(Slot, Slot),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Statement {
    Let(Pattern, ExprId),
    /// Names the tensors that one tensor expression gives.
    Tensors(Vec<Slot>, Vec<TensorSpec>, ExprId),
    /// `*name = tensor;`, with the name's declared type.
    Store(Slot, TensorSpec, ExprId),
    /// `name.assign(ranges, entry);`, or `add` if the flag is set.
    Update(Slot, Vec<Loop>, ExprId, bool),
    /// `let name = |params| body;`
    Helper(Slot, Vec<Pattern>, ExprId),
    Assert(ExprId, String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pattern {
    Name(Slot),
    /// A tuple or an array.
    Items(Vec<Pattern>),
}

/// A parameter of a tensor's closure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AxisParam {
    Whole(Slot),
    /// The parts' indices and sizes; one size may be left to infer.
    Split(Vec<Slot>, Vec<Option<ExprId>>),
    Group(Slot),
}

/// An entry of a read's or a scatter's index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Index {
    Whole(ExprId),
    /// One index for each part of a product axis.
    Parts(Vec<ExprId>),
    Group(Slot),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expr {
    Int(i64),
    Real(f64),
    Bool(bool),
    /// Places in [`Item::enums`] and in that enum's variants.
    Variant(usize, usize),
    Local(Slot),
    Apply(Builtin, Vec<ExprId>),
    /// A tuple or an array.
    Items(Vec<ExprId>),
    /// `items[place]`
    Item(ExprId, ExprId),
    /// `options.field`
    Field(ExprId, String),
    /// `Options::new(required)`
    Options(Link, Vec<ExprId>),
    /// `options.field(value)`
    Set(Link, ExprId, String, ExprId),
    Some(ExprId),
    None,
    /// `if condition { then } else { otherwise }`
    If(ExprId, ExprId, ExprId),
    /// The option, the pattern of its content, and the two branches.
    IfSome(ExprId, Pattern, ExprId, ExprId),
    Match(ExprId, Vec<Arm>),
    Block(Vec<Statement>, ExprId),
    /// `position(..b)`
    Position(Slot),
    /// `split(index, sizes)`
    Split(ExprId, Vec<Option<ExprId>>),
    /// The tensor, the index, and any value to give out of range instead of a fault.
    Read(Slot, Vec<Index>, Option<ExprId>),
    Reduce(Reduction, Vec<Loop>, ExprId),
    /// The range, whether it runs backward, the first state, the state's pattern and the next state.
    Fold(Loop, bool, ExprId, Pattern, ExprId),
    /// `argsort(ranges, key)[rank]`, and whether it starts from the greatest.
    Sort(Vec<Loop>, ExprId, ExprId, bool),
    CallHelper(Slot, Vec<ExprId>),
    /// `callee::<types>(args)`
    Call(Link, Vec<Option<Elem>>, Vec<ExprId>),
    /// A tensor given element by element.
    Map(Vec<AxisParam>, ExprId),
    Scatter(Vec<Loop>, ExprId),
    /// The `(index, value)` that a scatter adds.
    Entry(Vec<Index>, ExprId),
    /// `vjp(of, with_respect_to, cotangent)`
    Vjp(Slot, Slot, Slot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    ArgMax,
    ArgMin,
}

/// Operators, methods and casts; a method's receiver is its first argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Builtin {
    Neg,
    Not,
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    BitAnd,
    BitOr,
    BitXor,
    Shl,
    Shr,
    And,
    Or,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    Abs,
    Min,
    Max,
    Clamp,
    Pow,
    DivCeil,
    WrappingAdd,
    WrappingMul,
    /// A method of reals that is one node.
    Unary(Unary),
    Binary(RealOp),
    Exp2,
    Recip,
    Trunc,
    Signum,
    Powi,
    IsNan,
    IsFinite,
    IsInfinite,
    Detach,
    UnwrapOr,
    IsSome,
    ToReal,
    ToInt(DType),
    /// A value as it reads after being stored in this type.
    Through(Elem),
    FromBits(DType),
}

impl Item {
    /// Keeps only the name, so that no build depends on where its source lies.
    pub fn set_file(&mut self, path: &Path) {
        self.file = path.file_name().unwrap_or_default().display().to_string();
    }

    /// The bytes that [`super::StaticDecl`] reads back. One byte string costs rustc far less than a
    /// tree of constants.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("every length is known")
    }
}
