//! Calls in the memory of a framework that has its own allocator, and gives only addresses.

use std::borrow::Cow;

use opforge_codegen::DType;

use super::raw::Addresses;
use super::{RawCall, cold, key};
use crate::device::CPU;
use crate::layout::Layout;
use crate::lent::Lent;
use crate::raw::{Memory, MemoryMut, RawView, RawViewMut};
use crate::{Device, Error, Result};

impl<'a> RawView<'a> {
    /// A view whose first element is at `address` on `device`.
    ///
    /// # Safety
    /// Unless it is only planned for, every element must be live and unchanged while a call reads
    /// it, and on a GPU be ordered on the device's stream.
    pub unsafe fn hosted(
        device: &'a Device,
        dtype: DType,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // Planning takes memory to start aligned, and learns of anything else from the offset.
        let (size, excess) = (dtype.size(), address % 16);
        if !(excess as usize).is_multiple_of(size) {
            let message = format!("its address is not a multiple of {size}");
            return Err(Error::Layout(message));
        }
        let most = isize::MAX as usize / size;
        let layout = Layout::within(shape, strides, excess as usize / size, most)?;
        Ok(Self {
            device,
            dtype,
            capacity: layout.offset() + layout.span(),
            layout: Cow::Owned(layout),
            memory: Memory::Hosted(address - excess),
        })
    }

    /// A [hosted](Self::hosted) view as the argument for a `&mut` parameter.
    ///
    /// # Safety
    /// Its elements must be writable, and nothing but the call may use them while that runs.
    pub unsafe fn lent_by_host(mut self) -> Self {
        if let Memory::Hosted(start) = self.memory {
            self.memory = Memory::Lent(Lent::Address(start));
        }
        self
    }
}

impl RawCall<'_> {
    /// As [`run`](Self::run), but `allocate` is given each result's type, shape and contiguous
    /// strides, and then any scratch's, and answers with an address. Returns how many results there are.
    ///
    /// # Safety
    /// Each address must start new memory on the call's device, with room for the type and shape,
    /// aligned for the type on the CPU and to 256 bytes on a GPU. It must be the call's alone until this
    /// returns, and on a GPU until the work that is then on the stream has finished.
    pub unsafe fn run_hosted<E: From<Error>>(
        &self,
        mut allocate: impl FnMut(DType, &[usize], &[usize]) -> Result<u64, E>,
    ) -> Result<usize, E> {
        let (device, _turn) = (self.device(&[])?, self.turn()?);
        let mut key = key::for_plan(self, device, &[], false)?;
        let Some(stream) = &device.stream else {
            let ready = cold::ready(self, key, device, &[], false)?;
            let mut views = Vec::new();
            for (dtype, layout) in ready.outputs() {
                let address = allocate(*dtype, layout.shape(), layout.strides())?;
                let bytes = match layout.len() * dtype.size() {
                    0 => bytemuck::cast_slice_mut::<u64, _>(&mut []),
                    // SAFETY: the caller vouches for the memory.
                    len => unsafe { std::slice::from_raw_parts_mut(address as _, len) },
                };
                views.push(RawViewMut {
                    device: &CPU,
                    dtype: *dtype,
                    layout: Cow::Borrowed(layout),
                    memory: MemoryMut::Host(bytes),
                    capacity: layout.len(),
                });
            }
            self.run_on_cpu(&ready, &mut views, &mut || ())?;
            return Ok(views.len());
        };
        let mut guards = Vec::new();
        let inputs: Addresses = (self.inputs().map(|input| input.address(&mut guards))).collect();
        key.align(&inputs);
        let ready = cold::ready(self, key, device, &[], false)?;
        let outputs = (ready.outputs().iter())
            .map(|(dtype, layout)| allocate(*dtype, layout.shape(), layout.strides()));
        let outputs = outputs.collect::<Result<Addresses, E>>()?;
        let plan = ready.gpu();
        let scratch = match plan.scratch_bytes {
            0 => 0,
            bytes => allocate(DType::U8, &[bytes], &[1])?,
        };
        let (entered, addresses) = (stream.enter()?, [&inputs[..], &outputs[..]]);
        // SAFETY: the plan's key holds this context and the inputs' types, layouts and alignments,
        // and the caller vouches for the rest.
        unsafe {
            plan.launch_with(
                &entered,
                addresses,
                scratch,
                ready.ints(),
                self.reals(),
                &mut || (),
            )
        }?;
        Ok(outputs.len())
    }
}
