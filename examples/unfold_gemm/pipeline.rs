//! Convolution the classic way: unfold the windows into columns, then call cuBLAS.

use std::error::Error;
use std::ffi::c_void;

use cudarc::cublas::sys::{self, cublasComputeType_t, cublasOperation_t, cudaDataType};
use cudarc::cublas::{CudaBlas, result};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use opforge::ops::{Window, im2col, sum_transposed_filters, transpose_filters, unfold_output};
use opforge::{Call, Device, Float, Tensor, View, ViewMut, f16, op};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// An element type of cuBLAS.
pub trait Multiplied: Float {
    const DATA_TYPE: cudaDataType;
}

impl Multiplied for f32 {
    const DATA_TYPE: cudaDataType = cudaDataType::CUDA_R_32F;
}

impl Multiplied for f16 {
    const DATA_TYPE: cudaDataType = cudaDataType::CUDA_R_16F;
}

#[op]
fn copy<E: Element>(x: [E; [..S]]) -> [E; [..S]] {
    |..s| x[[..s]]
}

/// A dense tensor in cudarc's memory, which cuBLAS and opforge can both use.
pub struct Buffer<T> {
    device: Device,
    values: CudaSlice<T>,
    shape: Vec<usize>,
}

impl<T: Multiplied> Buffer<T> {
    pub fn copy_of(tensor: &Tensor<T>) -> Result<Self> {
        Self::result_of(tensor.device(), copy::call(tensor))
    }

    pub fn view(&self) -> Result<View<'_, T>> {
        Ok(View::from_cuda(&self.device, &self.values, &self.shape)?)
    }

    fn allocate(device: &Device, shape: Vec<usize>) -> Result<Self> {
        let stream = device.stream().ok_or("cuBLAS needs a GPU")?;
        let len: usize = shape.iter().product();
        // SAFETY: the allocation holds `len` floats, for which any bits are a value, and the slice
        // takes it over.
        let values = unsafe {
            let bytes = stream.alloc::<u8>(len * size_of::<T>())?;
            stream.upgrade_device_ptr(bytes.leak(), len)
        };
        Ok(Self {
            device: device.clone(),
            values,
            shape,
        })
    }

    fn result_of(device: &Device, call: Call<Tensor<T>>) -> Result<Self> {
        let mut result = Self::allocate(device, call.shape()?)?;
        call.run_into(&mut ViewMut::from_cuda(
            device,
            &mut result.values,
            &result.shape,
        )?)?;
        Ok(result)
    }
}

pub struct Pipeline {
    device: Device,
    blas: CudaBlas,
    window: Window,
    groups: usize,
    compute: cublasComputeType_t,
}

impl Pipeline {
    pub fn new(device: &Device, window: Window, groups: usize, tf32: bool) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            blas: CudaBlas::new(device.stream().ok_or("cuBLAS needs a GPU")?.clone())?,
            window,
            groups,
            compute: match tf32 {
                true => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
                false => cublasComputeType_t::CUBLAS_COMPUTE_32F,
            },
        })
    }

    /// `filters × im2col(img)`, for each image and group.
    pub fn forward<T: Multiplied>(
        &self,
        img: &Buffer<T>,
        filters: &Buffer<T>,
    ) -> Result<Buffer<T>> {
        let columns = Buffer::result_of(&self.device, im2col::call(&img.view()?, self.window))?;
        let Window {
            kernel,
            stride,
            pad,
            dilation,
            ..
        } = self.window;
        let [height, width] = [0, 1].map(|axis| {
            let span = dilation[axis] * (kernel[axis] - 1) + 1;
            (img.shape[2 + axis] + 2 * pad[axis] - span) / stride[axis] + 1
        });
        let shape = vec![img.shape[0], filters.shape[0], height, width];
        self.apply(filters, &columns, shape)
    }

    /// The gradients of the image and of the filters.
    pub fn backward<T: Multiplied>(
        &self,
        img: &Buffer<T>,
        filters: &Buffer<T>,
        grad_out: &Buffer<T>,
    ) -> Result<[Buffer<T>; 2]> {
        let (device, size) = (&self.device, [img.shape[2], img.shape[3]]);
        let [batch, channels] = [img.shape[0], img.shape[1]];
        let (inputs, outputs) = (channels / self.groups, filters.shape[0] / self.groups);
        let [kh, kw] = self.window.kernel;
        let grad_out = grad_out.view()?;
        let unfolded = unfold_output::call(&grad_out, size, self.window);
        let unfolded = Buffer::result_of(device, unfolded)?;

        // As [inputs, groups × outputs, KH, KW]. A group's matrix is a range of its columns.
        let transposed = Buffer::result_of(device, transpose_filters::call(&filters.view()?))?;
        let transposed = transposed
            .view()?
            .reshape(&[inputs, self.groups, outputs, kh * kw])?;
        let by_group = transposed.permute(&[1, 0, 2, 3])?;
        let by_group = Buffer::result_of(device, copy::call(&by_group))?;
        let grad_img = self.apply(&by_group, &unfolded, img.shape.clone())?;

        // img × unfoldedᵀ, for each image and group.
        let shape = vec![batch, self.groups, inputs, outputs, kh, kw];
        let mut each = Buffer::allocate(device, shape)?;
        let (taps, pixels) = (outputs * kh * kw, size[0] * size[1]);
        let product = Product {
            count: batch * self.groups,
            sizes: [inputs, taps, pixels],
            transpose_right: true,
            starts: [0; 3],
            steps: [inputs * pixels, taps * pixels, inputs * taps],
        };
        self.multiply(&product, img, &unfolded, &mut each)?;
        // With the groups' inputs side by side, the sum is [outputs, groups × inputs, KH, KW].
        let each = each.view()?.reshape(&[batch, channels, outputs, kh, kw])?;
        let summed = sum_transposed_filters(&each)?;
        let summed = summed
            .view()
            .reshape(&[outputs, self.groups, inputs, kh * kw])?;
        let mut grad_filters =
            Buffer::result_of(device, copy::call(&summed.permute(&[1, 0, 2, 3])?))?;
        grad_filters.shape.clone_from(&filters.shape);
        Ok([grad_img, grad_filters])
    }

    /// Multiplies each group's matrix of `weights` by that group's `columns` of every image.
    fn apply<T: Multiplied>(
        &self,
        weights: &Buffer<T>,
        columns: &Buffer<T>,
        shape: Vec<usize>,
    ) -> Result<Buffer<T>> {
        let (rows, pixels) = (shape[1] / self.groups, shape[2] * shape[3]);
        let terms = weights.values.len() / shape[1];
        let mut out = Buffer::allocate(&self.device, shape)?;
        let sizes = [rows * terms, terms * pixels, rows * pixels];
        for group in 0..self.groups {
            let product = Product {
                count: out.shape[0],
                sizes: [rows, pixels, terms],
                transpose_right: false,
                starts: sizes.map(|size| group * size),
                steps: [0, self.groups * sizes[1], self.groups * sizes[2]],
            };
            self.multiply(&product, weights, columns, &mut out)?;
        }
        Ok(out)
    }

    fn multiply<T: Multiplied>(
        &self,
        product: &Product,
        left: &Buffer<T>,
        right: &Buffer<T>,
        out: &mut Buffer<T>,
    ) -> Result<()> {
        let [rows, columns, terms] = product.sizes;
        let sizes = [rows * terms, terms * columns, rows * columns];
        for (at, buffer) in [left, right, out].into_iter().enumerate() {
            let end = product.starts[at] + (product.count - 1) * product.steps[at] + sizes[at];
            assert!(end <= buffer.values.len());
        }
        let stream = left.values.stream();
        let (left, _left) = left.values.device_ptr(stream);
        let (right, _right) = right.values.device_ptr(stream);
        let (out, _out) = out.values.device_ptr_mut(stream);
        let start = |address: u64, at: usize| {
            (address as usize + product.starts[at] * size_of::<T>()) as *mut c_void
        };
        let (transpose, pitch) = match product.transpose_right {
            true => (cublasOperation_t::CUBLAS_OP_T, terms),
            false => (cublasOperation_t::CUBLAS_OP_N, columns),
        };
        // cuBLAS is column-major, so it is asked for rightᵀ × leftᵀ.
        // SAFETY: every matrix lies within its buffer, as asserted, and holds `DATA_TYPE`.
        unsafe {
            result::gemm_strided_batched_ex(
                *self.blas.handle(),
                transpose,
                cublasOperation_t::CUBLAS_OP_N,
                columns.try_into()?,
                rows.try_into()?,
                terms.try_into()?,
                std::ptr::from_ref(&1.0_f32).cast(),
                start(right, 1),
                T::DATA_TYPE,
                pitch.try_into()?,
                product.steps[1].try_into()?,
                start(left, 0),
                T::DATA_TYPE,
                terms.try_into()?,
                product.steps[0].try_into()?,
                std::ptr::from_ref(&0.0_f32).cast(),
                start(out, 2),
                T::DATA_TYPE,
                columns.try_into()?,
                product.steps[2].try_into()?,
                product.count.try_into()?,
                self.compute,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )?;
        }
        Ok(())
    }
}

/// `count` products of dense row-major matrices.
struct Product {
    count: usize,
    /// Rows, columns and terms.
    sizes: [usize; 3],
    transpose_right: bool,
    /// For the left factor, the right one and the result: where the first matrix starts, and the
    /// step to the next.
    starts: [usize; 3],
    steps: [usize; 3],
}
