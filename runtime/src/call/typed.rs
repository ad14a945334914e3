//! The lazy call that users hold.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use opforge_codegen::front::bind::Probe;
use opforge_codegen::plan::{Plan, Target};

use super::RawCall;
use crate::raw::{RawTensor, RawView, RawViewMut};
use crate::{AsViewMut, Device, Element, Result, Tensor};

/// An op with its arguments, or a gradient of one, that has not yet run.
///
/// `O` is what it gives: a [`Tensor`], a tuple of them, or `()`. A call may be run any number of times,
/// and each run writes the op's `&mut` parameters anew.
/// Every method checks the arguments first, and returns [`Error::Call`](crate::Error::Call) before
/// anything runs if they do not fit the op.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a, O> {
    pub(crate) raw: RawCall<'a>,
    /// Shared by the gradients of one `vjp`, and by nothing else; zero for other calls.
    pub(crate) family: u64,
    outputs: PhantomData<fn() -> O>,
}

impl<'a, O: Outputs> Call<'a, O> {
    /// `O` must be what `raw` gives.
    pub(crate) fn new(raw: RawCall<'a>, family: u64) -> Self {
        Self {
            raw,
            family,
            outputs: PhantomData,
        }
    }

    /// Lets `f32` matrix products on a GPU round their operands to TF32's 10 bits of mantissa.
    pub fn allow_tf32(mut self, allow: bool) -> Self {
        self.raw.options.tf32 = allow;
        self
    }

    /// Names the device, for an op that takes no tensor. Such an op otherwise runs where its
    /// given outputs are, or on the CPU.
    pub fn on(mut self, device: &'a Device) -> Self {
        self.raw.device = Some(device);
        self
    }

    /// The shape of the result, or a tuple of shapes. Nothing is compiled.
    ///
    /// # Errors
    /// If the arguments do not fit the op.
    pub fn shape(&self) -> Result<O::Shape> {
        let types = self.raw.output_types()?;
        Ok(O::shape(&mut types.into_iter().map(|output| output.shape)))
    }

    /// Compiles and loads all that [`run`](Self::run) needs, so that the first run is warm.
    /// [`run_into`](Self::run_into) a contiguous output shares those kernels, but has its own plan.
    ///
    /// # Errors
    /// If the arguments do not fit the op, or the kernels cannot be compiled or loaded.
    pub fn compile(&self) -> Result<()> {
        self.raw.compile()
    }

    /// As [`compile`](Self::compile), for all of these values of the op's `dynamic` sizes and
    /// integers, and in parallel. Shapes that follow from them change with them. A contiguous
    /// tensor is taken to be so at every length, and any other to keep its strides. Lengths that the
    /// op refuses are passed over.
    ///
    /// # Errors
    /// As [`compile`](Self::compile); if a name is not dynamic; and if the op refuses all lengths.
    pub fn compile_for(&self, lengths: &[(&str, RangeInclusive<usize>)]) -> Result<()> {
        self.raw.compile_for(lengths)
    }

    /// The call that gives the tensor which the op's body calls `name`, in place of the results.
    /// One of a callee is `callee::name`, and of several with one name it is the last.
    ///
    /// `T` is the tensor's type or a wider one: a float, or `i64`. The call writes no `&mut`
    /// parameter, and meets no fault that comes after that tensor.
    pub fn stage<T: Element>(&self, name: &str) -> Call<'a, Tensor<T>> {
        let mut raw = self.raw.clone();
        raw.probe = Some(Probe {
            name: name.to_owned(),
            dtype: Some(T::DTYPE),
        });
        Call::new(raw, 0)
    }

    /// Runs the call, and gives a table of each kernel's measured time beside its predicted one.
    /// An op with a `&mut` parameter runs once, and any other several times. The text is for
    /// reading, and any release may change it.
    ///
    /// # Errors
    /// As [`run`](Self::run), and if the device has met a fault.
    pub fn profile(&self) -> Result<String> {
        self.raw.profile()
    }

    /// Computes the result into new memory.
    ///
    /// # Errors
    /// As [`compile`](Self::compile); if memory runs out; and on the CPU, if the op meets a fault.
    pub fn run(&self) -> Result<O> {
        Ok(O::from_raw(&mut self.raw.run()?.into_iter()))
    }

    /// Stores the result in `out`: a `&mut` tensor or view, or a tuple of them.
    ///
    /// # Errors
    /// As [`run`](Self::run), and if `out` has another shape or device, or overlaps itself.
    pub fn run_into(&self, out: impl Destination<O>) -> Result<()> {
        out.with_views(|views| self.raw.run_into(views, false))
    }

    /// Adds the result to what `out` holds.
    ///
    /// # Errors
    /// As [`run_into`](Self::run_into).
    pub fn add_into(&self, out: impl Destination<O>) -> Result<()> {
        out.with_views(|views| self.raw.run_into(views, true))
    }

    /// Describes the kernels of [`run`](Self::run) in words: stages, schedules and bytes moved.
    /// For a call on the CPU, it describes what an sm_90 GPU would run. Nothing is compiled.
    ///
    /// # Errors
    /// If the arguments do not fit the op.
    pub fn explain(&self) -> Result<String> {
        self.raw.explain()
    }

    /// The CUDA C and launch geometry of the kernels that [`explain`](Self::explain) describes.
    /// The text is for reading, and any release may change it.
    ///
    /// # Errors
    /// If the arguments do not fit the op.
    pub fn cuda_source(&self) -> Result<String> {
        Ok(super::listing(&self.raw.plan(None)?))
    }
}

impl<O: Outputs> Clone for Call<'_, O> {
    fn clone(&self) -> Self {
        Self::new(self.raw.clone(), self.family)
    }
}

impl<O> fmt::Debug for Call<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("op", &self.raw.decl.name())
            .finish_non_exhaustive()
    }
}

/// Hooks for calibration and benchmarks.
pub trait Tune {
    /// Takes each kernel's candidate schedule of this rank.
    fn choice(self, rank: Option<usize>) -> Self;
    /// Forces sizes to be passed at launch, or to be baked in.
    fn generic(self, generic: Option<bool>) -> Self;
    /// See [`RawCall::plan`].
    fn plan(&self, target: Option<Target>) -> Result<Plan>;
}

impl<O> Tune for Call<'_, O> {
    fn choice(mut self, rank: Option<usize>) -> Self {
        self.raw.options.choice = rank;
        self
    }

    fn generic(mut self, generic: Option<bool>) -> Self {
        self.raw.options.generic = generic;
        self
    }

    fn plan(&self, target: Option<Target>) -> Result<Plan> {
        self.raw.plan(target)
    }
}

/// Joins gradients from one `vjp` into a call that computes them all, sharing their common work.
///
/// # Errors
/// If they are not all from the same `vjp`, or differ in their settings.
pub fn together<'a, G: Together<'a>>(gradients: G) -> Result<Call<'a, G::Outputs>> {
    let mut parts = gradients.into_parts().into_iter();
    let (mut joint, family) = parts.next().expect("a tuple of gradients is not empty");
    for (part, part_family) in parts {
        if family == 0 || family != part_family || joint.options != part.options {
            return Err(joint.refuse(
                "only gradients from one `vjp`, with the same settings, can run together",
            ));
        }
        joint.steps[0].inputs.extend(&part.steps[0].inputs);
        joint.saving = joint.saving.or(part.saving);
    }
    Ok(Call::new(joint, family))
}

mod sealed {
    pub trait Sealed {}
    pub trait SealedFor<O> {}
}
use sealed::{Sealed, SealedFor};

/// What a call gives: a [`Tensor`], a tuple of up to twelve, or `()`. This trait is sealed.
pub trait Outputs: Sealed + Sized {
    /// A `Vec<usize>`, or a tuple of them.
    type Shape;

    #[doc(hidden)]
    const DTYPES: &[opforge_codegen::DType];
    #[doc(hidden)]
    fn shape(shapes: &mut dyn Iterator<Item = Vec<usize>>) -> Self::Shape;
    #[doc(hidden)]
    fn from_raw(tensors: &mut dyn Iterator<Item = RawTensor>) -> Self;
    #[doc(hidden)]
    fn views(&self) -> Vec<RawView<'_>>;
}

/// Where a call that gives `O` can write: a `&mut` of an [`AsViewMut`], or a tuple of them. This
/// trait is sealed.
pub trait Destination<O>: SealedFor<O> {
    #[doc(hidden)]
    fn with_views(self, run: impl FnOnce(&mut [RawViewMut]) -> Result<()>) -> Result<()>;
}

/// A tuple of gradients, for [`together`]. This trait is sealed.
pub trait Together<'a>: Sealed {
    /// The tuple of their results.
    type Outputs: Outputs;

    #[doc(hidden)]
    fn into_parts(self) -> Vec<(RawCall<'a>, u64)>;
}

const ONE_EACH: &str = "a call's type has one tensor for each of its results";

impl Sealed for () {}

impl Outputs for () {
    type Shape = ();
    const DTYPES: &[opforge_codegen::DType] = &[];

    fn shape(_: &mut dyn Iterator<Item = Vec<usize>>) {}

    fn from_raw(_: &mut dyn Iterator<Item = RawTensor>) {}

    fn views(&self) -> Vec<RawView<'_>> {
        Vec::new()
    }
}

impl<T: Element> Sealed for Tensor<T> {}

impl<T: Element> Outputs for Tensor<T> {
    type Shape = Vec<usize>;
    const DTYPES: &[opforge_codegen::DType] = &[T::DTYPE];

    fn shape(shapes: &mut dyn Iterator<Item = Vec<usize>>) -> Vec<usize> {
        shapes.next().expect(ONE_EACH)
    }

    fn from_raw(tensors: &mut dyn Iterator<Item = RawTensor>) -> Self {
        Tensor::from_raw(tensors.next().expect(ONE_EACH))
    }

    fn views(&self) -> Vec<RawView<'_>> {
        vec![self.view().raw]
    }
}

impl<T: Element, A: AsViewMut<T> + ?Sized> SealedFor<Tensor<T>> for &mut A {}

impl<T: Element, A: AsViewMut<T> + ?Sized> Destination<Tensor<T>> for &mut A {
    fn with_views(self, run: impl FnOnce(&mut [RawViewMut]) -> Result<()>) -> Result<()> {
        run(&mut [self.view_mut().raw])
    }
}

/// Stands for `Vec<usize>` once for each element type.
macro_rules! shape_of {
    ($element:ident) => { Vec<usize> };
}

macro_rules! tuples {
    ([$($done:tt)*]) => {};
    ([$(($T:ident $A:ident $at:tt))*] ($U:ident $B:ident $next:tt) $($rest:tt)*) => {
        tuples!(@impl $(($T $A $at))* ($U $B $next));
        tuples!([$(($T $A $at))* ($U $B $next)] $($rest)*);
    };
    (@impl $(($T:ident $A:ident $at:tt))*) => {
        impl<$($T: Element),*> Sealed for ($(Tensor<$T>,)*) {}

        impl<$($T: Element),*> Outputs for ($(Tensor<$T>,)*) {
            type Shape = ($(shape_of!($T),)*);
            const DTYPES: &[opforge_codegen::DType] = &[$($T::DTYPE),*];

            fn shape(shapes: &mut dyn Iterator<Item = Vec<usize>>) -> Self::Shape {
                ($(<Tensor<$T> as Outputs>::shape(shapes),)*)
            }

            fn from_raw(tensors: &mut dyn Iterator<Item = RawTensor>) -> Self {
                ($(<Tensor<$T> as Outputs>::from_raw(tensors),)*)
            }

            fn views(&self) -> Vec<RawView<'_>> {
                vec![$(self.$at.view().raw),*]
            }
        }

        impl<$($T: Element, $A: AsViewMut<$T>),*> SealedFor<($(Tensor<$T>,)*)> for ($(&mut $A,)*) {}

        impl<$($T: Element, $A: AsViewMut<$T>),*> Destination<($(Tensor<$T>,)*)> for ($(&mut $A,)*) {
            fn with_views(self, run: impl FnOnce(&mut [RawViewMut]) -> Result<()>) -> Result<()> {
                run(&mut [$(self.$at.view_mut().raw),*])
            }
        }

        impl<$($T: Element),*> Sealed for ($(Call<'_, Tensor<$T>>,)*) {}

        impl<'a, $($T: Element),*> Together<'a> for ($(Call<'a, Tensor<$T>>,)*) {
            type Outputs = ($(Tensor<$T>,)*);

            fn into_parts(self) -> Vec<(RawCall<'a>, u64)> {
                vec![$((self.$at.raw, self.$at.family)),*]
            }
        }
    };
}

tuples!([]
    (T0 A0 0) (T1 A1 1) (T2 A2 2) (T3 A3 3) (T4 A4 4) (T5 A5 5)
    (T6 A6 6) (T7 A7 7) (T8 A8 8) (T9 A9 9) (T10 A10 10) (T11 A11 11)
);
