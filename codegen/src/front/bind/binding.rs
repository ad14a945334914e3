//! What a call tells the compiler, and what it gets back when that does not fit.

use crate::DType;
use crate::front::decl::Value;

/// The concrete types, shapes and arguments of a call, and what is wanted of it.
///
/// The bound program numbers what it takes at launch thus:
/// - inputs: the tensors in `args`, in order, then the cotangents given in each step of `vjps`,
///   then the saved values given;
/// - `RealArg(n)`: the `n`th of [`Binding::reals`], whose values binding never looks at;
/// - `IntArg(n)`: the `n`th of [`Binding::ints`]. Only what is named in `dynamic(..)`, and the axes
///   that follow from it, can stay symbolic; all else is baked in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Binding {
    /// The type parameters in order. One that is `None` or left off follows from the inputs.
    pub dtypes: Vec<Option<DType>>,
    /// One for each of `Decl::params`.
    pub args: Vec<Arg>,
    /// Empty for the op's outputs. Each step replaces the results so far by gradients of them.
    pub vjps: Vec<Vjp>,
    pub saving: Option<Saving>,
    pub probe: Option<Probe>,
}

/// Makes a named tensor the one result, and drops the op's writes.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub name: String,
    /// Its own, or one that holds all of its values.
    pub dtype: Option<DType>,
}

/// With no step of differentiation, the results go on with the values that are worth saving, and
/// [`Program::saved`](crate::ir::Program::saved) lists them. One step takes those values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saving {
    /// The places of the inputs whose gradients the values are chosen for.
    pub inputs: Vec<usize>,
    /// For tests: saves all that can be, whatever it costs.
    pub everything: bool,
    pub given: Vec<TensorType>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Arg {
    Tensor(TensorType),
    /// Anything else; an absent tensor is [`Value::None`] too.
    Value(Value),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

/// One step of differentiation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vjp {
    /// One for each result so far, of its type and shape; `None` stands for zeros, and is what an
    /// integer result takes. Those given become further inputs.
    pub cotangents: Vec<Option<TensorType>>,
    /// The float inputs whose gradients are the new results, as places among the program's inputs
    /// (so cotangents of earlier steps can be named).
    pub inputs: Vec<usize>,
}

impl Binding {
    fn scalars(&self) -> impl Iterator<Item = &Value> {
        self.args.iter().flat_map(|arg| match arg {
            Arg::Tensor(_) => &[],
            Arg::Value(value) => value.scalars(),
        })
    }

    /// Every real argument in order, arrays spread.
    pub fn reals(&self) -> impl Iterator<Item = f64> {
        self.scalars().filter_map(|value| match *value {
            Value::Real(real) => Some(real),
            _ => None,
        })
    }

    /// Every integer argument in order, arrays spread, and then the size of each axis of each input.
    pub fn ints(&self) -> impl Iterator<Item = i64> {
        let given = self.args.iter().filter_map(|arg| match arg {
            Arg::Tensor(ty) => Some(ty),
            Arg::Value(_) => None,
        });
        let cotangents = self
            .vjps
            .iter()
            .flat_map(|step| step.cotangents.iter().flatten());
        let saved = self.saving.iter().flat_map(|saving| &saving.given);
        let sizes = given
            .chain(cotangents)
            .chain(saved)
            .flat_map(|ty| &ty.shape);
        self.int_args().chain(sizes.map(|&size| size as i64))
    }

    pub(super) fn int_args(&self) -> impl Iterator<Item = i64> {
        self.scalars().filter_map(|value| match *value {
            Value::Int(int) => Some(int),
            _ => None,
        })
    }
}

/// Why a call was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{op}: {message}")]
pub struct BindError {
    pub op: String,
    /// The cause, with the argument and the numbers.
    pub message: String,
}
