//! The checked tree of one `#[op]` item. Names are resolved, but what it refers to outside itself
//! (callees, option structs) is only numbered.

use super::wire::{Wire, wire_enums, wire_structs};
use super::{Elem, Enum, ScalarType, TypeParam};
use crate::DType;

/// A place in [`Item::exprs`].
pub type ExprId = usize;
/// A place in [`Item::locals`]. Every binding of a name has a slot of its own.
pub type Slot = usize;
/// A place in the item's list of callees and option structs.
pub type Link = usize;

wire_structs! {
    pub struct Item {
        pub name: String,
        pub type_params: Vec<TypeParam>,
        pub formals: Vec<Formal>,
        pub dynamic: Vec<String>,
        pub body: Body,
        pub exprs: Vec<Expr>,
        pub locals: Vec<String>,
        pub enums: Vec<Enum>,
    }

    /// A parameter as written, or a field of an option struct.
    pub struct Formal {
        pub name: String,
        pub slot: Slot,
        pub ty: FormalType,
        pub optional: bool,
        /// A literal, a variant or an array of them.
        pub default: Option<ExprId>,
    }

    pub struct TensorSpec {
        pub elem: Elem,
        pub axes: Vec<Axis>,
    }

    pub struct Arm {
        /// The constants that choose this arm; none for `_`.
        pub choices: Vec<ExprId>,
        pub value: ExprId,
    }
}

wire_enums! {
    pub enum Body {
        /// The top-level statements, the result and its declared types.
        Tensors(statements: Vec<Statement>, result: ExprId, outputs: Vec<TensorSpec>),
        Scalar(value: ExprId, ty: ScalarType),
        /// The item is an option struct.
        Fields,
    }

    pub enum FormalType {
        Tensor(spec: TensorSpec),
        Scalar(ty: ScalarType, array_len: Option<usize>),
        Options(link: Link),
    }

    /// An entry of a declared shape. A bare local that has no value yet takes the size it meets.
    pub enum Axis {
        Size(size: ExprId),
        Product(parts: Vec<ExprId>),
        /// Any number of axes; with `end`, those before that axis.
        Group(name: Slot, end: Option<ExprId>),
    }

    /// What a reduction or scatter runs over.
    pub enum Loop {
        Range(index: Slot, start: ExprId, end: ExprId),
        Group(indices: Slot, sizes: Slot),
    }

    pub enum Statement {
        Let(pattern: Pattern, value: ExprId),
        /// Names the tensors that one tensor expression gives.
        Tensors(names: Vec<Slot>, specs: Vec<TensorSpec>, value: ExprId),
        Helper(name: Slot, params: Vec<Pattern>, body: ExprId),
        Assert(condition: ExprId, message: String),
    }

    pub enum Pattern {
        Name(slot: Slot),
        /// A tuple or an array.
        Items(items: Vec<Pattern>),
    }

    /// A parameter of a tensor's closure.
    pub enum AxisParam {
        Whole(index: Slot),
        /// The parts' indices and sizes; one size may be left to infer.
        Split(indices: Vec<Slot>, sizes: Vec<Option<ExprId>>),
        Group(indices: Slot),
    }

    /// An entry of a read's or a scatter's index.
    pub enum Index {
        Whole(index: ExprId),
        /// One index for each part of a product axis.
        Parts(indices: Vec<ExprId>),
        Group(indices: Slot),
    }

    pub enum Expr {
        Int(value: i64),
        Real(value: f64),
        Bool(value: bool),
        /// Places in [`Item::enums`] and in that enum's variants.
        Variant(of: usize, variant: usize),
        Local(slot: Slot),
        Apply(builtin: Builtin, args: Vec<ExprId>),
        /// A tuple or an array.
        Items(items: Vec<ExprId>),
        Item(items: ExprId, place: ExprId),
        Field(options: ExprId, name: String),
        /// `Options::new(required)`
        Options(link: Link, required: Vec<ExprId>),
        /// `options.field(value)`
        Set(link: Link, options: ExprId, field: String, value: ExprId),
        Some(value: ExprId),
        None,
        If(condition: ExprId, then: ExprId, otherwise: ExprId),
        IfSome(option: ExprId, pattern: Pattern, then: ExprId, otherwise: ExprId),
        Match(on: ExprId, arms: Vec<Arm>),
        Block(statements: Vec<Statement>, value: ExprId),
        Split(index: ExprId, sizes: Vec<Option<ExprId>>),
        /// With `outside`, the read gives that value out of range instead of a fault.
        Read(tensor: Slot, index: Vec<Index>, outside: Option<ExprId>),
        Reduce(reduction: Reduction, loops: Vec<Loop>, value: ExprId),
        CallHelper(helper: Slot, args: Vec<ExprId>),
        Call(callee: Link, types: Vec<Option<Elem>>, args: Vec<ExprId>),
        /// A tensor given element by element.
        Map(params: Vec<AxisParam>, value: ExprId),
        Scatter(loops: Vec<Loop>, entry: ExprId),
        /// The `(index, value)` that a scatter adds.
        Entry(index: Vec<Index>, value: ExprId),
        Vjp(of: Slot, with_respect_to: Slot, cotangent: Slot),
    }

    #[derive(Copy, Eq)]
    pub enum Reduction {
        Sum,
        Max,
        Min,
        ArgMax,
        ArgMin,
    }

    /// Operators, methods and casts; a method's receiver is its first argument.
    #[derive(Copy, Eq)]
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
        Floor,
        Ceil,
        Round,
        RoundTiesEven,
        Sqrt,
        Exp,
        ExpM1,
        Ln,
        Ln1p,
        Sin,
        Cos,
        Tanh,
        Erf,
        Sigmoid,
        Powf,
        Powi,
        IsNan,
        Detach,
        UnwrapOr,
        IsSome,
        ToReal,
        ToInt(dtype: DType),
        FromBits(dtype: DType),
    }
}

impl Item {
    /// The bytes that [`super::StaticDecl`] reads back.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }
}
