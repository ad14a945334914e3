//! Views of `ndarray` arrays, and back.

use ndarray::{ArrayD, ArrayView, ArrayViewD, ArrayViewMut, Dimension, IxDyn, ShapeBuilder};

use crate::raw::Memory;
use crate::{Element, Error, Result, View, ViewMut};

impl<'a, T: Element> View<'a, T> {
    /// A view of an array, on the CPU and with no copy. Needs the `ndarray` feature.
    ///
    /// # Errors
    /// If the array has gaps, whose memory it does not borrow, or an axis that runs backwards.
    /// Its axes may be in any order. To use part of an array, view it whole and narrow the view.
    pub fn from_ndarray<D: Dimension>(array: ArrayView<'a, T, D>) -> Result<Self> {
        let (shape, strides) = (
            array.shape(),
            forward_strides(array.shape(), array.strides())?,
        );
        let values = array
            .to_slice_memory_order()
            .ok_or_else(|| has_gaps(shape, &strides))?;
        Self::from_slice(values, &[values.len()])?.as_strided(shape, &strides, 0)
    }

    /// The same memory as an array, with no copy. Needs the `ndarray` feature.
    ///
    /// # Errors
    /// If the view is on a GPU: use [`to_ndarray`](Self::to_ndarray).
    pub fn as_ndarray(&self) -> Result<ArrayViewD<'a, T>> {
        let Memory::Host(bytes) = self.raw.memory else {
            return Err(Error::Layout(format!(
                "an array cannot borrow the memory of {}",
                self.device()
            )));
        };
        let values = bytemuck::checked::try_cast_slice(bytes);
        let values = &values.map_err(|error| Error::Layout(error.to_string()))?[self.offset()..];
        // ndarray bounds the strides of an empty array too.
        let strides = match self.raw.layout.is_empty() {
            true => IxDyn::zeros(self.shape().len()),
            false => IxDyn(self.strides()),
        };
        ArrayViewD::from_shape(IxDyn(self.shape()).strides(strides), values)
            .map_err(|error| Error::Layout(error.to_string()))
    }

    /// A copy as an array, from any device. Needs the `ndarray` feature.
    ///
    /// # Errors
    /// As [`to_vec`](Self::to_vec).
    pub fn to_ndarray(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?)
            .map_err(|error| Error::Layout(error.to_string()))
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// A view of an array, on the CPU and with no copy. Needs the `ndarray` feature.
    ///
    /// # Errors
    /// As [`View::from_ndarray`].
    pub fn from_ndarray<D: Dimension>(array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let shape = array.shape().to_vec();
        let strides = forward_strides(&shape, array.strides())?;
        let values = array
            .into_slice_memory_order()
            .ok_or_else(|| has_gaps(&shape, &strides))?;
        Self::from_slice(values, &[values.len()])?.as_strided(&shape, &strides, 0)
    }
}

fn forward_strides(shape: &[usize], strides: &[isize]) -> Result<Vec<usize>> {
    if shape
        .iter()
        .zip(strides)
        .any(|(&size, &stride)| size > 1 && stride < 0)
    {
        return Err(Error::Layout(format!(
            "an array with strides {strides:?} cannot be viewed: an axis runs backwards"
        )));
    }
    Ok(strides.iter().map(|stride| stride.unsigned_abs()).collect())
}

fn has_gaps(shape: &[usize], strides: &[usize]) -> Error {
    Error::Layout(format!(
        "an array of shape {shape:?} with strides {strides:?} does not fill its memory: view the \
         whole array, then narrow or broadcast the view"
    ))
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, array, s};

    use super::*;

    #[test]
    fn a_transposed_array_goes_there_and_back() {
        let array = array![[1_i32, 2, 3], [4, 5, 6]];
        let view = View::from_ndarray(array.t()).unwrap();
        assert_eq!(view.to_vec().unwrap(), [1, 4, 2, 5, 3, 6]);
        let part = view.narrow(0, 1, 2).unwrap();
        assert_eq!(
            part.to_ndarray().unwrap(),
            array![[2, 5], [3, 6]].into_dyn()
        );
        let borrowed = part.as_ndarray().unwrap();
        assert_eq!(borrowed, part.to_ndarray().unwrap());
        assert_eq!(borrowed.as_ptr(), &raw const array[[0, 1]]);
    }

    #[test]
    fn an_empty_array_goes_there_and_back() {
        let array = Array2::<f32>::zeros((0, 3));
        let view = View::from_ndarray(array.view()).unwrap();
        assert_eq!(view.as_ndarray().unwrap().shape(), [0, 3]);
    }

    #[test]
    fn gaps_and_reversed_axes_are_refused() {
        let mut array = Array2::<f32>::zeros((2, 4));
        assert!(View::from_ndarray(array.slice(s![.., 1..3])).is_err());
        assert!(View::from_ndarray(array.slice(s![..;-1, ..])).is_err());
        assert!(ViewMut::from_ndarray(array.slice_mut(s![.., ..;2])).is_err());
        let columns = ViewMut::from_ndarray(array.view_mut().reversed_axes()).unwrap();
        assert_eq!(columns.strides(), [1, 4]);
    }
}
