//! candle's memory as opforge's views.

use std::collections::BTreeMap;

use candle_core::backend::BackendStorage;
#[cfg(feature = "cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::{
    CpuStorage, CudaStorage, Device, Error, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use opforge::__private::codegen::DType;
use opforge::__private::runtime::raw::{RawView, RawViewMut};
use opforge::__private::{untyped, untyped_mut};
use opforge::{View, ViewMut};

/// A contiguous result that is not yet a tensor.
pub type Value = (Storage, Shape);

/// Tells storages apart. It locks this one for a moment, so the thread must not hold it already.
pub fn address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// One read lock for each storage of some tensors. A second would wait behind any writer that is
/// waiting for the first.
pub struct Locks<'a> {
    addresses: Vec<usize>,
    held: Vec<(usize, StorageRef<'a>)>,
}

impl<'a> Locks<'a> {
    pub fn new(tensors: &'a [Tensor]) -> Self {
        let addresses: Vec<_> = tensors.iter().map(address).collect();
        // In one order on every thread, so that no two calls wait for each other.
        let ordered: BTreeMap<_, _> = addresses.iter().copied().zip(tensors).collect();
        let held =
            (ordered.into_iter()).map(|(address, tensor)| (address, tensor.storage_and_layout().0));
        Self {
            held: held.collect(),
            addresses,
        }
    }

    /// The storage of the tensor at `place`.
    pub fn storage(&self, place: usize) -> &Storage {
        let at = (self.held).partition_point(|&(address, _)| address < self.addresses[place]);
        &self.held[at].1
    }
}

/// Matches `$value` against each type that both libraries have, as a variant of `$enum`.
macro_rules! each_type {
    ($value:expr, $enum:ident($name:ident) => $body:expr, _ => $other:expr) => {
        each_type!(@arms [F16 BF16 F32 F64 U8 I16 I32 U32 I64] $value, $enum($name) => $body, $other)
    };
    (@arms [$($variant:ident)*] $value:expr, $enum:ident($name:ident) => $body:expr, $other:expr) => {
        match $value {
            $($enum::$variant($name) => $body,)*
            _ => $other,
        }
    };
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn view<'a>(
    device: &'a opforge::Device,
    storage: &'a Storage,
    layout: &Layout,
) -> Result<RawView<'a>> {
    fn place<'a, T: opforge::Element>(
        whole: opforge::Result<View<'a, T>>,
        layout: &Layout,
    ) -> opforge::Result<RawView<'a>> {
        whole?
            .as_strided(layout.dims(), layout.stride(), layout.start_offset())
            .map(untyped)
    }
    let view = match storage {
        Storage::Cpu(cpu) => each_type!(cpu,
            CpuStorage(values) => Some(place(View::from_slice(values, &[values.len()]), layout)),
            _ => None
        ),
        #[cfg(feature = "cuda")]
        Storage::Cuda(gpu) => each_type!(&gpu.slice,
            CudaStorageSlice(values) => Some(place(View::from_cuda(device, values, &[values.len()]), layout)),
            _ => None
        ),
        _ => None,
    };
    view.ok_or_else(|| unsupported(storage.dtype()))?
        .map_err(Error::wrap)
}

/// A storage as candle lends it for writing.
pub enum Writable<'a> {
    Cpu(&'a mut CpuStorage),
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    Cuda(&'a mut CudaStorage),
}

impl<'a> Writable<'a> {
    /// `storage` is from [`allocate`].
    pub fn of(storage: &'a mut Storage) -> Self {
        match storage {
            Storage::Cpu(cpu) => Self::Cpu(cpu),
            Storage::Cuda(gpu) => Self::Cuda(gpu),
            Storage::Metal(_) => unreachable!("results are on the CPU or on CUDA"),
        }
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn view_mut<'a>(
    device: &'a opforge::Device,
    storage: Writable<'a>,
    layout: &Layout,
) -> Result<RawViewMut<'a>> {
    fn place<'a, T: opforge::Element>(
        whole: opforge::Result<ViewMut<'a, T>>,
        layout: &Layout,
    ) -> opforge::Result<RawViewMut<'a>> {
        whole?
            .as_strided(layout.dims(), layout.stride(), layout.start_offset())
            .map(untyped_mut)
    }
    let view = match storage {
        Writable::Cpu(cpu) => each_type!(cpu,
            CpuStorage(values) => {
                let len = values.len();
                place(ViewMut::from_slice(values, &[len]), layout)
            },
            _ => return Err(unsupported(cpu.dtype()))
        ),
        #[cfg(feature = "cuda")]
        Writable::Cuda(gpu) => {
            let dtype = gpu.dtype();
            each_type!(&mut gpu.slice,
                CudaStorageSlice(values) => {
                    let len = values.len();
                    place(ViewMut::from_cuda(device, values, &[len]), layout)
                },
                _ => return Err(unsupported(dtype))
            )
        }
        #[cfg(not(feature = "cuda"))]
        Writable::Cuda(_) => unreachable!("without the feature, a GPU has been refused"),
    };
    view.map_err(Error::wrap)
}

fn unsupported(dtype: candle_core::DType) -> Error {
    Error::Msg(format!(
        "an op on candle's tensors cannot take {}",
        dtype.as_str()
    ))
}

/// Memory for a result, with arbitrary contents. `device` is the CPU or a CUDA device.
pub fn allocate(device: &Device, dtype: DType, shape: &[usize]) -> Result<Storage> {
    let len = shape
        .iter()
        .fold(1_usize, |len, &size| len.saturating_mul(size));
    let exhausted = || Error::Msg(format!("out of memory for a result of {dtype} {shape:?}"));
    len.checked_mul(dtype.size()).ok_or_else(exhausted)?;
    macro_rules! allocate {
        ($($variant:ident)*) => {
            match (dtype, device) {
                $(
                    #[cfg(feature = "cuda")]
                    (DType::$variant, Device::Cuda(gpu)) => Storage::Cuda(CudaStorage {
                        // SAFETY: any bits are a valid element, and a call writes every one.
                        slice: CudaStorageSlice::$variant(unsafe { gpu.alloc(len) }?),
                        device: gpu.clone(),
                    }),
                    (DType::$variant, _) => Storage::Cpu(CpuStorage::$variant(
                        bytemuck::try_zeroed_vec(len).map_err(|()| exhausted())?,
                    )),
                )*
                _ => return Err(Error::Msg(format!("an op on candle's tensors cannot give {dtype}"))),
            }
        };
    }
    Ok(allocate!(F16 BF16 F32 F64 U8 I16 I32 U32 I64))
}
