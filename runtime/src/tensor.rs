//! The owned tensor.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::layout::Layout;
use crate::raw::RawTensor;
use crate::{AsView, AsViewMut, Device, Element, Result, View, ViewMut};

/// An owned, contiguous, row-major tensor on a [`Device`].
///
/// On a GPU its memory comes from a pool and goes back in stream order, so a tensor may be dropped
/// while calls that use it are still queued.
pub struct Tensor<T> {
    raw: RawTensor,
    element: PhantomData<T>,
}

impl<T: Element> Tensor<T> {
    /// `raw` must hold `T`s.
    pub(crate) fn from_raw(raw: RawTensor) -> Self {
        Self {
            raw,
            element: PhantomData,
        }
    }

    /// Copies `values`, which are in row-major order, to the device.
    ///
    /// # Errors
    /// If `shape` has another number of elements, or the device is out of memory.
    pub fn from_slice(device: &Device, values: &[T], shape: &[usize]) -> Result<Self> {
        RawTensor::from_bytes(device, T::DTYPE, shape, bytemuck::cast_slice(values))
            .map(Self::from_raw)
    }

    /// As [`from_slice`](Self::from_slice), from a vector.
    ///
    /// # Errors
    /// As [`from_slice`](Self::from_slice).
    pub fn from_vec(device: &Device, values: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_slice(device, &values, shape)
    }

    /// A copy on the same device. On a GPU it is queued, and waits for nothing.
    ///
    /// # Errors
    /// If the device is out of memory.
    pub fn try_clone(&self) -> Result<Self> {
        self.raw.try_clone().map(Self::from_raw)
    }

    /// A tensor of zeros.
    ///
    /// # Errors
    /// If `shape` has more than 32 axes, or the device is out of memory.
    pub fn zeros(device: &Device, shape: &[usize]) -> Result<Self> {
        RawTensor::zeros(device, T::DTYPE, shape).map(Self::from_raw)
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.raw.layout.shape()
    }

    /// Where the tensor lives.
    pub fn device(&self) -> &Device {
        &self.raw.device
    }

    /// Copies the elements to the host, after waiting for the device.
    ///
    /// # Errors
    /// As [`View::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// A copy on `device`, made by way of the host.
    ///
    /// # Errors
    /// As [`to_vec`](Self::to_vec) and [`from_slice`](Self::from_slice).
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Self::from_slice(device, &self.to_vec()?, self.shape())
    }

    /// Overwrites the elements in place, so that a captured graph sees the new ones.
    ///
    /// # Errors
    /// If `values` has another number of elements.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.raw.write(bytemuck::cast_slice(values))
    }

    /// The same elements under another shape, with no copy.
    ///
    /// # Errors
    /// If `shape` has another number of elements.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        self.raw.layout = Arc::new(Layout::filling(shape, self.raw.layout.len())?);
        Ok(self)
    }

    /// The whole tensor, for reading.
    pub fn view(&self) -> View<'_, T> {
        View::from_raw(self.raw.view())
    }

    /// The whole tensor, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::from_raw(self.raw.view_mut())
    }
}

impl<T: Element> AsView<T> for Tensor<T> {
    fn view(&self) -> View<'_, T> {
        self.view()
    }
}

impl<T: Element> AsViewMut<T> for Tensor<T> {
    fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.view_mut()
    }
}

/// # Panics
/// Where [`Tensor::try_clone`] gives an error.
impl<T: Element> Clone for Tensor<T> {
    fn clone(&self) -> Self {
        self.try_clone()
            .unwrap_or_else(|error| panic!("cannot clone a tensor: {error}"))
    }
}

/// Shows the type, shape and device, but not the elements, which would wait for the device.
impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor<{}>({:?} on {})",
            T::DTYPE,
            self.shape(),
            self.device()
        )
    }
}
