//! Tensors and views whose element type is known only at run time.
//!
//! A layout always lies within its memory, and the kind of memory always matches the device.

use std::borrow::Cow;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, SyncOnDrop};
use opforge_codegen::DType;

use crate::cuda::Buffer;
use crate::device::CPU;
use crate::layout::Layout;
use crate::lent::{Lent, Turn};
use crate::{Device, Error, Result};

/// A `CudaSlice` of any type. Its guards, dropped after a launch, keep cudarc's events right.
///
/// The slice's stream is the device's, but perhaps by way of another `CudaContext` object. cudarc
/// asks the object whether to record events, so it is the slice's own that must be named.
pub(crate) trait ForeignMemory: Send + Sync {
    fn read(&self) -> (u64, SyncOnDrop<'_>);
    fn write(&mut self) -> (u64, SyncOnDrop<'_>);
}

impl<T> ForeignMemory for CudaSlice<T> {
    fn read(&self) -> (u64, SyncOnDrop<'_>) {
        self.device_ptr(self.stream())
    }

    fn write(&mut self) -> (u64, SyncOnDrop<'_>) {
        // SAFETY: the slice holds the `Arc` for as long as the guard borrows the slice, and the
        // stream lies outside the slice's own bytes.
        let stream = unsafe { &*Arc::as_ptr(self.stream()) };
        self.device_ptr_mut(stream)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Memory<'a> {
    Host(&'a [u8]),
    Pooled(&'a Buffer),
    Foreign(&'a (dyn ForeignMemory + 'static)),
    /// An address on the view's device; see [`RawView::hosted`].
    Hosted(u64),
    /// See [`RawViewMut::lend`].
    Lent(Lent<'a>),
    /// See [`RawView::placeholder`].
    Absent,
}

pub(crate) enum MemoryMut<'a> {
    Host(&'a mut [u8]),
    Pooled(&'a mut Buffer),
    Foreign(&'a mut (dyn ForeignMemory + 'static)),
}

#[derive(Clone)]
pub struct RawView<'a> {
    pub(crate) device: &'a Device,
    pub(crate) dtype: DType,
    pub(crate) layout: Cow<'a, Layout>,
    pub(crate) memory: Memory<'a>,
    /// The elements that the memory holds.
    pub(crate) capacity: usize,
}

pub struct RawViewMut<'a> {
    pub(crate) device: &'a Device,
    pub(crate) dtype: DType,
    pub(crate) layout: Cow<'a, Layout>,
    pub(crate) memory: MemoryMut<'a>,
    pub(crate) capacity: usize,
}

const ON_THE_CPU: &str = "host memory goes with the CPU, and only with it";

impl RawView<'_> {
    /// A contiguous view on the CPU with no elements behind it: enough to plan a call, not to run it.
    pub fn placeholder(dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        Ok(Self {
            device: &CPU,
            dtype,
            capacity: layout.len(),
            layout: Cow::Owned(layout),
            memory: Memory::Absent,
        })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub(crate) fn reborrow(&self) -> RawView<'_> {
        RawView {
            layout: Cow::Borrowed(&self.layout),
            ..*self
        }
    }

    /// The bytes from the first element on, for a view on the CPU.
    pub(crate) fn host_bytes(&self) -> Result<&[u8]> {
        match self.memory {
            Memory::Host(bytes) => Ok(&bytes[self.layout.offset() * self.dtype.size()..]),
            Memory::Hosted(_) | Memory::Lent(_) if self.layout.is_empty() => {
                Ok(bytemuck::cast_slice::<u64, _>(&[]))
            }
            Memory::Hosted(start) | Memory::Lent(Lent::Address(start)) => {
                let size = self.dtype.size();
                let first = start as usize + self.layout.offset() * size;
                // SAFETY: the maker of the view has vouched for these bytes, or lent them to
                // the caller, which has their turn.
                Ok(unsafe { std::slice::from_raw_parts(first as _, self.layout.span() * size) })
            }
            Memory::Absent => Err(Error::Layout("a placeholder has no elements".into())),
            _ => unreachable!("{ON_THE_CPU}"),
        }
    }

    /// The address of the first element, for a view on a GPU.
    pub(crate) fn address<'s>(&'s self, guards: &mut Vec<SyncOnDrop<'s>>) -> u64 {
        let base = match self.memory {
            Memory::Pooled(buffer) => buffer.address(),
            Memory::Foreign(memory) => keep_guard(memory.read(), guards),
            Memory::Hosted(start) => start,
            Memory::Lent(ref lent) => lent.address(guards),
            Memory::Host(_) | Memory::Absent => unreachable!("{ON_THE_CPU}"),
        };
        base + (self.layout.offset() * self.dtype.size()) as u64
    }

    /// The elements in row-major order, as `T`s of any size that divides theirs.
    pub fn read<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        let (size, _turn) = (self.dtype.size(), Turn::take([self].into_iter())?);
        let mut values = zeroed::<T>(self.layout.len().saturating_mul(size))?;
        let into: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        let Some(stream) = &self.device.stream else {
            gather(self.host_bytes()?, &self.layout, size, into);
            return Ok(values);
        };
        let _entered = stream.enter_to("read a tensor")?;
        let mut guards = Vec::new();
        let address = self.address(&mut guards);
        // SAFETY: both copies stay within the layout's span, which is within the memory.
        let download = |into: &mut [u8]| unsafe { stream.download(address, into) };
        if self.layout.is_contiguous() {
            download(into)?;
        } else {
            let mut span = zeroed::<u8>(self.layout.span() * size)?;
            download(&mut span)?;
            gather(&span, &self.layout, size, into);
        }
        Ok(values)
    }
}

impl RawViewMut<'_> {
    pub(crate) fn view(&self) -> RawView<'_> {
        RawView {
            device: self.device,
            dtype: self.dtype,
            layout: Cow::Borrowed(&self.layout),
            memory: match &self.memory {
                MemoryMut::Host(bytes) => Memory::Host(bytes),
                MemoryMut::Pooled(buffer) => Memory::Pooled(buffer),
                MemoryMut::Foreign(memory) => Memory::Foreign(&**memory),
            },
            capacity: self.capacity,
        }
    }

    pub(crate) fn reborrow(&mut self) -> RawViewMut<'_> {
        RawViewMut {
            device: self.device,
            dtype: self.dtype,
            layout: Cow::Borrowed(&self.layout),
            memory: match &mut self.memory {
                MemoryMut::Host(bytes) => MemoryMut::Host(bytes),
                MemoryMut::Pooled(buffer) => MemoryMut::Pooled(buffer),
                MemoryMut::Foreign(memory) => MemoryMut::Foreign(&mut **memory),
            },
            capacity: self.capacity,
        }
    }

    pub(crate) fn host_bytes(&mut self) -> &mut [u8] {
        match &mut self.memory {
            MemoryMut::Host(bytes) => &mut bytes[self.layout.offset() * self.dtype.size()..],
            _ => unreachable!("{ON_THE_CPU}"),
        }
    }
}

impl MemoryMut<'_> {
    /// The address at which the memory starts, on a GPU.
    pub(crate) fn address<'s>(&'s mut self, guards: &mut Vec<SyncOnDrop<'s>>) -> u64 {
        match self {
            Self::Pooled(buffer) => buffer.address(),
            Self::Foreign(memory) => keep_guard(memory.write(), guards),
            Self::Host(_) => unreachable!("{ON_THE_CPU}"),
        }
    }
}

pub(crate) fn keep_guard<'s>(
    (address, guard): (u64, SyncOnDrop<'s>),
    guards: &mut Vec<SyncOnDrop<'s>>,
) -> u64 {
    guards.push(guard);
    address
}

fn gather(memory: &[u8], layout: &Layout, size: usize, into: &mut [u8]) {
    if layout.is_contiguous() {
        return into.copy_from_slice(&memory[..into.len()]);
    }
    for (element, position) in into.chunks_exact_mut(size).zip(layout.positions()) {
        element.copy_from_slice(&memory[position * size..][..size]);
    }
}

pub(crate) fn zeroed<T: bytemuck::Pod>(bytes: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<T>())).map_err(|()| Error::OutOfMemory {
        device: CPU.to_string(),
        bytes,
    })
}

/// An owned, contiguous tensor.
pub struct RawTensor {
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) layout: Arc<Layout>,
    pub(crate) storage: Storage,
}

pub(crate) enum Storage {
    /// Words, which are aligned for every element type.
    Host(Vec<u64>),
    Pooled(Buffer),
}

impl RawTensor {
    /// Zeros on the CPU; arbitrary contents on a GPU.
    pub(crate) fn allocate(device: &Device, dtype: DType, layout: Arc<Layout>) -> Result<Self> {
        let bytes = layout.len().saturating_mul(dtype.size());
        let storage = match &device.stream {
            None => Storage::Host(zeroed(bytes)?),
            Some(stream) => Storage::Pooled(stream.enter()?.allocate(bytes)?),
        };
        Ok(Self {
            device: device.clone(),
            dtype,
            layout,
            storage,
        })
    }

    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut tensor = Self::allocate(device, dtype, Arc::new(Layout::contiguous(shape)?))?;
        if let Storage::Pooled(buffer) = &mut tensor.storage {
            buffer.clear()?;
        }
        Ok(tensor)
    }

    /// Copies row-major elements, which need not be aligned.
    pub fn from_bytes(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        let layout = Layout::filling(shape, bytes.len() / dtype.size())?;
        if let Some(stream) = &device.stream {
            stream.enter_to("copy from the host")?;
        }
        let mut tensor = Self::allocate(device, dtype, Arc::new(layout))?;
        tensor.write(bytes)?;
        Ok(tensor)
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::allocate(&self.device, self.dtype, Arc::clone(&self.layout))?;
        match (&mut copy.storage, &self.storage) {
            (Storage::Host(to), Storage::Host(from)) => to.copy_from_slice(from),
            (Storage::Pooled(to), Storage::Pooled(from)) => to.copy_from(from)?,
            _ => unreachable!("{ON_THE_CPU}"),
        }
        Ok(copy)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.layout.len() * self.dtype.size() {
            return Err(Error::Layout(format!(
                "shape {:?} has {} elements, but {} were given",
                self.layout.shape(),
                self.layout.len(),
                bytes.len() as f64 / self.dtype.size() as f64
            )));
        }
        match &mut self.storage {
            Storage::Host(words) => {
                bytemuck::cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }
            Storage::Pooled(buffer) => buffer.upload(bytes),
        }
    }

    pub fn view(&self) -> RawView<'_> {
        RawView {
            device: &self.device,
            dtype: self.dtype,
            layout: Cow::Borrowed(&self.layout),
            memory: match &self.storage {
                Storage::Host(words) => Memory::Host(bytemuck::cast_slice(words)),
                Storage::Pooled(buffer) => Memory::Pooled(buffer),
            },
            capacity: self.layout.len(),
        }
    }

    pub fn view_mut(&mut self) -> RawViewMut<'_> {
        RawViewMut {
            device: &self.device,
            dtype: self.dtype,
            layout: Cow::Borrowed(&self.layout),
            memory: match &mut self.storage {
                Storage::Host(words) => MemoryMut::Host(bytemuck::cast_slice_mut(words)),
                Storage::Pooled(buffer) => MemoryMut::Pooled(buffer),
            },
            capacity: self.layout.len(),
        }
    }
}
