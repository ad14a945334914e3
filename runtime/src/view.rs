//! Borrowed, strided tensors: what calls read and write.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::CudaSlice;

use crate::device::CPU;
use crate::layout::Layout;
use crate::raw::{Memory, MemoryMut, RawView, RawViewMut};
use crate::{Device, Element, Error, Result};

const NO_BOOLS: &str = "a slice of bools cannot be written in place; use a `Tensor<bool>`";

/// What an op can read: a [`Tensor`](crate::Tensor), a view, or a type of your own.
pub trait AsView<T> {
    /// The whole of `self`, for reading.
    fn view(&self) -> View<'_, T>;
}

/// What a call can write: a [`Tensor`](crate::Tensor), a [`ViewMut`], or a type of your own.
pub trait AsViewMut<T> {
    /// The whole of `self`, for writing.
    fn view_mut(&mut self) -> ViewMut<'_, T>;
}

/// A shape, strides and an offset over borrowed memory, for reading. No method copies, except
/// [`to_vec`](Self::to_vec).
#[derive(Clone)]
pub struct View<'a, T> {
    pub(crate) raw: RawView<'a>,
    element: PhantomData<T>,
}

/// A shape, strides and an offset over exclusively borrowed memory, for writing.
pub struct ViewMut<'a, T> {
    pub(crate) raw: RawViewMut<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Element> View<'a, T> {
    /// `raw` must hold `T`s.
    pub(crate) fn from_raw(raw: RawView<'a>) -> Self {
        Self {
            raw,
            element: PhantomData,
        }
    }

    /// A row-major view of host memory, on the CPU device.
    ///
    /// # Errors
    /// If `shape` has another number of elements.
    pub fn from_slice(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Ok(Self::from_raw(RawView {
            device: &CPU,
            dtype: T::DTYPE,
            layout: Cow::Owned(Layout::filling(shape, values.len())?),
            memory: Memory::Host(bytemuck::cast_slice(values)),
            capacity: values.len(),
        }))
    }

    /// A row-major view of cudarc's memory. Calls honour its event tracking, if that is on.
    ///
    /// # Errors
    /// If `shape` has another number of elements, or the memory is not of the device's stream.
    pub fn from_cuda(
        device: &'a Device,
        values: &'a CudaSlice<T>,
        shape: &[usize],
    ) -> Result<Self> {
        check_stream(device, values)?;
        Ok(Self::from_raw(RawView {
            device,
            dtype: T::DTYPE,
            layout: Cow::Owned(Layout::filling(shape, values.len())?),
            memory: Memory::Foreign(values),
            capacity: values.len(),
        }))
    }

    /// Repeats the view along new leading axes, and along axes of size 1, by NumPy's rules.
    ///
    /// # Errors
    /// If an axis of another size would have to change.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let layout = self.raw.layout.broadcast(shape)?;
        Ok(self.with_layout(layout))
    }

    /// Copies the elements to the host in row-major order, after waiting for the device.
    ///
    /// # Errors
    /// [`Error::Fault`] if a call on the device has met a fault that has not been taken.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.raw.read().map(T::from_plain)
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    #[doc(hidden)]
    pub fn into_raw(self) -> RawViewMut<'a> {
        self.raw
    }

    /// `raw` must hold `T`s.
    pub(crate) fn from_raw(raw: RawViewMut<'a>) -> Self {
        Self {
            raw,
            element: PhantomData,
        }
    }

    /// A row-major view of host memory, on the CPU device.
    ///
    /// # Errors
    /// If `shape` has another number of elements, or they are bools: write those to a `Tensor`.
    pub fn from_slice(values: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Ok(Self::from_raw(RawViewMut {
            device: &CPU,
            dtype: T::DTYPE,
            layout: Cow::Owned(Layout::filling(shape, values.len())?),
            capacity: values.len(),
            memory: MemoryMut::Host(
                T::bytes_mut(values).ok_or_else(|| Error::Layout(NO_BOOLS.into()))?,
            ),
        }))
    }

    /// A row-major view of cudarc's memory. Calls honour its event tracking, if that is on.
    ///
    /// # Errors
    /// If `shape` has another number of elements, or the memory is not of the device's stream.
    pub fn from_cuda(
        device: &'a Device,
        values: &'a mut CudaSlice<T>,
        shape: &[usize],
    ) -> Result<Self> {
        check_stream(device, values)?;
        Ok(Self::from_raw(RawViewMut {
            device,
            dtype: T::DTYPE,
            layout: Cow::Owned(Layout::filling(shape, values.len())?),
            capacity: values.len(),
            memory: MemoryMut::Foreign(values),
        }))
    }
}

/// Memory is freed in the order of its own stream, so work on another could outlive it.
fn check_stream<T>(device: &Device, values: &CudaSlice<T>) -> Result<()> {
    if device.stream() == Some(values.stream()) {
        return Ok(());
    }
    Err(Error::Layout(format!(
        "the memory is of cuda:{} (stream {:p}), but the device is {device:?}",
        values.ordinal(),
        values.stream().cu_stream()
    )))
}

macro_rules! shared_methods {
    ($view:ident) => {
        impl<T: Element> $view<'_, T> {
            /// The size of each axis.
            pub fn shape(&self) -> &[usize] {
                self.raw.layout.shape()
            }

            /// The step along each axis, in elements.
            pub fn strides(&self) -> &[usize] {
                self.raw.layout.strides()
            }

            /// The place of the first element in the memory, in elements.
            pub fn offset(&self) -> usize {
                self.raw.layout.offset()
            }

            /// Where the memory lives.
            pub fn device(&self) -> &Device {
                self.raw.device
            }

            /// Reorders the axes: axis `i` of the result is axis `axes[i]` of `self`.
            ///
            /// # Errors
            /// If `axes` does not name each axis once.
            pub fn permute(self, axes: &[usize]) -> Result<Self> {
                let layout = self.raw.layout.permute(axes)?;
                Ok(self.with_layout(layout))
            }

            /// Keeps `len` entries along `axis`, from `start` on.
            ///
            /// # Errors
            /// If they are not all there.
            pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
                let layout = self.raw.layout.narrow(axis, start, len)?;
                Ok(self.with_layout(layout))
            }

            /// The same elements, in row-major order, under another shape.
            ///
            /// # Errors
            /// If `shape` has another number of elements, or no strides can describe the result.
            pub fn reshape(self, shape: &[usize]) -> Result<Self> {
                let layout = self.raw.layout.reshape(shape)?;
                Ok(self.with_layout(layout))
            }

            /// Any layout over the same memory, in elements from the start of that memory.
            /// A call refuses to write to one that overlaps itself.
            ///
            /// # Errors
            /// If it reaches past the end of the memory.
            pub fn as_strided(
                self,
                shape: &[usize],
                strides: &[usize],
                offset: usize,
            ) -> Result<Self> {
                let layout = Layout::within(shape, strides, offset, self.raw.capacity)?;
                Ok(self.with_layout(layout))
            }

            fn with_layout(mut self, layout: Layout) -> Self {
                self.raw.layout = Cow::Owned(layout);
                self
            }
        }

        impl<T: Element> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($view))
                    .field("shape", &self.shape())
                    .field("strides", &self.strides())
                    .field("offset", &self.offset())
                    .field("device", self.device())
                    .finish()
            }
        }
    };
}

shared_methods!(View);
shared_methods!(ViewMut);

impl<T: Element> AsView<T> for View<'_, T> {
    fn view(&self) -> View<'_, T> {
        View::from_raw(self.raw.reborrow())
    }
}

impl<T: Element> AsView<T> for ViewMut<'_, T> {
    fn view(&self) -> View<'_, T> {
        View::from_raw(self.raw.view())
    }
}

impl<T: Element> AsViewMut<T> for ViewMut<'_, T> {
    fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::from_raw(self.raw.reborrow())
    }
}

impl<T, A: AsView<T> + ?Sized> AsView<T> for &A {
    fn view(&self) -> View<'_, T> {
        (**self).view()
    }
}
