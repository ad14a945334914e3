//! The traits that `#[op]` implements, by which ops find and check one another.

use std::sync::Arc;

use opforge_codegen::front::decl::{Decl, MAX_NESTING, Param, ParamKind, Value};
use opforge_runtime::call::Argument;

/// The names that a declaration may use without importing them.
pub mod names {
    pub use crate::{Element, Float, Int, bf16, f8e4m3, f8e5m2, f16};
}

/// Any item marked `#[op]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not declared with `#[op]`",
    label = "an op can use only other ops and option structs"
)]
pub trait Op {
    /// See `decl::interface`. It is empty if the item has an error of its own.
    const INTERFACE: &'static [(u64, u32)];
    /// The length of the longest chain of calls. Evaluating it makes rustc refuse a cycle.
    const DEPTH: usize;

    /// The checked declaration, decoded at first use.
    fn decl() -> &'static Arc<Decl>;
}

/// The type of a callee. A plain `fn` has none, and of rustc's error for that only this macro's name
/// is ours to choose. The `::<>` makes the error the macro's.
#[doc(hidden)]
#[macro_export]
macro_rules! put_op_on_a_fn_to_call_it_from_an_op {
    ($($path:tt)*) => { $($path)*::<> };
}

/// An op that gives tensors.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an op on tensors",
    label = "only an op that gives tensors, or writes them, can be applied"
)]
pub trait TensorOp: Op {
    /// An `X`, or a tuple with one for each output.
    type Results<X>;

    /// Calls `next` once for each output, in order.
    fn results<X>(next: &mut dyn FnMut() -> X) -> Self::Results<X>;
}

/// The tuple of the arguments of the op `O`, with an `X` for each tensor, or an `M` if it is `&mut`.
pub trait Arguments<O, X, M> {
    /// Appends the arguments with every tensor absent, and gives the tensors with their places.
    fn spread(self, args: &mut Vec<Argument<'static>>, read: fn(M) -> X) -> Vec<(usize, X)>;
}

/// The same from the op's side. An op has one impl, so rustc's error shows the tuple that would fit.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not take the arguments `{A}`",
    label = "give a tuple of all its arguments in order",
    note = "a tensor is a `{X}`, or a `{M}` if it is `&mut`; a tuple of one is written `(&x,)`"
)]
pub trait Accepts<A, X, M> {
    /// As [`Arguments::spread`].
    fn spread(given: A, args: &mut Vec<Argument<'static>>, read: fn(M) -> X) -> Vec<(usize, X)>;
}

impl<A, O: Accepts<A, X, M>, X, M> Arguments<O, X, M> for A {
    fn spread(self, args: &mut Vec<Argument<'static>>, read: fn(M) -> X) -> Vec<(usize, X)> {
        O::spread(self, args, read)
    }
}

/// Appends an absent tensor, and gives `tensor` with that place.
pub fn set_aside<X>(
    tensor: impl Into<Option<X>>,
    args: &mut Vec<Argument<'static>>,
) -> Option<(usize, X)> {
    args.push(Argument::Value(Value::None));
    Some((args.len() - 1, tensor.into()?))
}

/// An option struct.
pub trait Options: Op {
    /// Appends one argument for each field.
    fn push_fields(self, args: &mut Vec<Argument<'_>>);
}

/// Any argument but a tensor, as the runtime takes it.
pub fn scalar<'a>(value: impl Scalar) -> Argument<'a> {
    Argument::Value(value.into_value())
}

/// An argument that is not a tensor. An enum is made a [`Value`] first.
pub trait Scalar {
    /// The argument, untyped.
    fn into_value(self) -> Value;
}

macro_rules! scalars {
    ($($variant:ident as $wide:ty: $($ty:ty),*;)*) => {$($(
        impl Scalar for $ty {
            fn into_value(self) -> Value {
                Value::$variant(self as $wide)
            }
        }
    )*)*};
}

scalars! {
    Int as i64: usize, i8, u8, i16, u16, i32, u32, i64;
    Real as f64: f32, f64;
    Bool as bool: bool;
}

impl Scalar for Value {
    fn into_value(self) -> Value {
        self
    }
}

impl<S: Scalar, const N: usize> Scalar for [S; N] {
    fn into_value(self) -> Value {
        Value::Array(self.map(S::into_value).into())
    }
}

impl<S: Scalar> Scalar for Option<S> {
    fn into_value(self) -> Value {
        self.map_or(Value::None, S::into_value)
    }
}

/// Says that the part of an item with this key has the enum or option struct `T`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not take `{T}` here",
    label = "its declaration has another type"
)]
pub trait Takes<const PART: u64, T> {}

/// Compiles only if `O` takes `T` as that part.
pub const fn takes<O: Takes<PART, T>, const PART: u64, T>() {}

/// The [`Op::DEPTH`] of an op whose callees have these.
pub const fn depth_above(callees: &[usize]) -> usize {
    let (mut deepest, mut rest) = (0, callees);
    while let [first, others @ ..] = rest {
        if *first > deepest {
            deepest = *first;
        }
        rest = others;
    }
    assert!(
        deepest < MAX_NESTING,
        "the nesting of calls is limited to 128"
    );
    deepest + 1
}

/// The place among `Decl::params` of the tensor parameter `name`.
pub fn place_of<O: Op>(name: &str) -> usize {
    let is_it = |param: &Param| param.name == name && matches!(param.kind, ParamKind::Tensor(_));
    let place = O::decl().params().iter().position(is_it);
    place.expect("the macro names one of the op's tensors")
}
