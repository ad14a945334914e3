//! The traits that `#[op]` implements, by which ops find one another and adapters call any op.

use std::sync::Arc;

use opforge_codegen::decl::{Decl, MAX_NESTING, Param, ParamKind, Value};
use opforge_runtime::call::Argument;
use opforge_runtime::raw::RawView;

/// The names that a declaration may use without importing them.
pub mod names {
    pub use crate::{Element, Float, Int, bf16, f16};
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

/// An op that gives tensors.
pub trait TensorOp: Op {
    /// `X`, or a tuple with one `X` for each output.
    type Results<X>;

    /// Gathers the results that `next` gives in order.
    fn results<X>(next: &mut dyn FnMut() -> X) -> Self::Results<X>;
}

/// The tuple of the arguments of the op `O`, with an `X` in place of each tensor.
#[diagnostic::on_unimplemented(message = "`{Self}` is not the tuple of the arguments of `{O}`")]
pub trait Arguments<O, X> {
    /// Gives `to` one argument for each of `Decl::params`.
    fn spread(self, to: &mut dyn Receiver<X>);
}

/// An option struct.
pub trait Options: Op {
    /// Gives `to` one value for each field.
    fn spread<X>(self, to: &mut dyn Receiver<X>);
}

/// Collects untyped arguments.
pub trait Receiver<X> {
    /// `None` is an optional tensor that is absent.
    fn tensor(&mut self, tensor: Option<X>);
    /// Any argument but a tensor.
    fn value(&mut self, value: Value);
}

impl<'a> Receiver<RawView<'a>> for Vec<Argument<'a>> {
    fn tensor(&mut self, tensor: Option<RawView<'a>>) {
        self.push(tensor.map_or(Argument::Value(Value::None), Argument::Tensor));
    }

    fn value(&mut self, value: Value) {
        self.push(Argument::Value(value));
    }
}

/// The arguments of `O` as the runtime takes them.
pub fn arguments<'a, O: Op>(args: impl Arguments<O, RawView<'a>>) -> Vec<Argument<'a>> {
    let mut untyped = Vec::with_capacity(O::decl().params().len());
    args.spread(&mut untyped);
    untyped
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
    Int as i64: usize, i8, u8, i32, u32, i64;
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
