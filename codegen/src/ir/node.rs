//! The kinds of expression.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Fold;
use crate::DType;

/// An expression in a [`Graph`](super::Graph). Operands have smaller ids than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub(super) u32);

/// An index variable, which runs from 0 up to its extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(pub(super) u32);

/// A tensor in a [`Graph`](super::Graph).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorId(pub(super) u32);

impl Id {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Var {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl TensorId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Int,
    Real,
    Bool,
}

impl Type {
    /// What an element of `dtype` reads as.
    pub fn of(dtype: DType) -> Type {
        if dtype.is_float() {
            Type::Real
        } else {
            Type::Int
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Int(i64),
    /// The bits of an `f64`, already rounded to the graph's precision.
    Real(u64),
    Bool(bool),
    Var(Var),
    /// A component of a fold's state, in its body. Its variable is no index, and has extent 1.
    State(Var),
    /// An integer passed at launch, by its position among such integers.
    IntArg(u32),
    /// A real passed at launch, by its position among the reals.
    RealArg(u32),
    /// A value that a kernel defines outside the graph. It never occurs in a `Program`.
    External(u32),

    Linear(Linear),
    IntOp(IntOp, Id, Id),
    /// An integer as it reads after being stored in a narrower type.
    Wrap(DType, Id),
    /// Toward zero, saturating; NaN gives 0.
    ToInt(Id),

    /// The encoding of a real at the graph's precision, as a signed integer. A NaN has any.
    ToBits(Id),
    Unary(Unary, Id),
    RealOp(RealOp, Id, Id),
    /// `a * b + c`, rounded once.
    MulAdd(Id, Id, Id),
    /// A real as it reads after being stored in a narrower type.
    Round(DType, Id),
    ToReal(Id),
    /// The float whose encoding is the low bits of an integer.
    FromBits(DType, Id),

    /// `x >= k`. A linear `x` has no constant, coprime coefficients, and a positive first one.
    AtLeast(Id, i64),
    /// `x == k`, with `x` in the same form.
    Equals(Id, i64),
    /// Compares reals, or integers whose difference could overflow.
    Compare(Comparison, Id, Id),
    /// Whether the exact result of the operation lies outside `i64`.
    Overflows(IntOp, Id, Id),
    Not(Id),
    /// Two or more conditions, sorted. A disjunction is `Not(All(Not ..))`.
    All(Box<[Id]>),

    Select(Id, Id, Id),
    /// An element, with one index per axis; 0 where any index is out of range.
    Load(TensorId, Box<[Id]>),
    /// This component of the state after the last step.
    Fold(Arc<Fold>, usize),
}

/// `constant + Σ coefficient × term`, whose exact value is known to fit in `i64`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Linear {
    /// Sorted by id. No coefficient is zero, and no term is constant or itself linear.
    pub terms: Vec<(Id, i64)>,
    pub constant: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IntOp {
    /// As a node, only where the result may wrap; other sums are [`Linear`].
    Add,
    /// Likewise.
    Sub,
    Mul,
    /// Rounds toward minus infinity; a zero divisor gives 0.
    Div,
    /// Takes the divisor's sign; a zero divisor gives 0.
    Mod,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
    /// By the low six bits of the amount.
    Shl,
    /// Arithmetic, by the low six bits of the amount.
    Shr,
    /// A negative exponent gives 0.
    Pow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Ceil,
    /// Ties away from zero.
    Round,
    RoundTiesEven,
    Sqrt,
    Exp,
    ExpM1,
    Ln,
    Ln1p,
    Log2,
    Log10,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Erf,
    Sigmoid,
    /// The identity, with no gradient.
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RealOp {
    Add,
    Sub,
    Mul,
    Div,
    /// Propagates NaN; the left of equals wins.
    Min,
    /// Propagates NaN; the left of equals wins.
    Max,
    Pow,
    /// Exact, with the dividend's sign.
    Rem,
    Atan2,
    Hypot,
}

/// False if either side is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Less,
    LessOrEqual,
    Equal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Max,
    Min,
}

impl Node {
    /// Calls `visit` on each operand, in order.
    pub fn for_each_operand(&self, mut visit: impl FnMut(Id)) {
        match self {
            Node::Int(_)
            | Node::Real(_)
            | Node::Bool(_)
            | Node::Var(_)
            | Node::State(_)
            | Node::IntArg(_)
            | Node::RealArg(_)
            | Node::External(_) => {}
            Node::Linear(sum) => sum.terms.iter().for_each(|&(term, _)| visit(term)),
            &Node::Wrap(_, a)
            | &Node::ToInt(a)
            | &Node::ToBits(a)
            | &Node::Unary(_, a)
            | &Node::Round(_, a)
            | &Node::ToReal(a)
            | &Node::FromBits(_, a)
            | &Node::AtLeast(a, _)
            | &Node::Equals(a, _)
            | &Node::Not(a) => visit(a),
            &Node::IntOp(_, a, b)
            | &Node::RealOp(_, a, b)
            | &Node::Compare(_, a, b)
            | &Node::Overflows(_, a, b) => [a, b].into_iter().for_each(visit),
            &Node::MulAdd(a, b, c) | &Node::Select(a, b, c) => {
                [a, b, c].into_iter().for_each(visit);
            }
            Node::All(ids) | Node::Load(_, ids) => ids.iter().copied().for_each(visit),
            Node::Fold(fold, _) => fold
                .header()
                .chain(fold.body.iter().copied())
                .for_each(visit),
        }
    }

    pub fn operands(&self) -> Vec<Id> {
        let mut operands = Vec::new();
        self.for_each_operand(|id| operands.push(id));
        operands
    }
}
