//! A plan whose kernels are loaded, and the launching of it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::result;
use opforge_codegen::gpu::{Argument, Buffer as Place, Launch, Runnable};

use super::context::Kernel;
use super::stream::Entered;
use super::{Buffer, fault};
use crate::{Result, threads};

pub struct LoadedPlan {
    launches: Vec<(Arc<Kernel>, Launch)>,
    scratch_bytes: usize,
    /// Also keeps the stream, and so its fault flag, alive.
    tables: Buffer,
    fault_codes: Vec<u32>,
    pinned: AtomicBool,
}

impl LoadedPlan {
    pub fn new(entered: Entered, mut plan: Runnable, op: &str) -> Result<Self> {
        let context = entered.stream.context;
        let kernels = threads::map(&plan.launches, |launch| context.kernel(launch))?;
        for launch in &mut plan.launches {
            launch.source = String::new();
        }
        let mut tables = entered.allocate(plan.tables.len())?;
        tables.upload(&plan.tables)?;
        if !plan.faults.is_empty() {
            entered.stream.may_fault.store(true, Ordering::Release);
        }
        Ok(Self {
            launches: kernels.into_iter().zip(plan.launches).collect(),
            scratch_bytes: plan.scratch_bytes,
            tables,
            fault_codes: (plan.faults.iter())
                .map(|message| fault::code(op, message))
                .collect(),
            pinned: AtomicBool::new(false),
        })
    }

    /// Queues the launches.
    ///
    /// # Safety
    /// `entered` must be the stream that the plan was loaded for. The addresses must be of memory
    /// ordered on it, with the types, shapes, strides and alignments that the plan was made for,
    /// and no output may overlap another tensor. `ints` must meet the program's requirements.
    pub unsafe fn launch(
        self: &Arc<Self>,
        entered: Entered,
        [inputs, outputs]: [&[u64]; 2],
        ints: &[i64],
        reals: &[f64],
    ) -> Result<()> {
        // A graph refers to the kernels and tables, and nothing tells us when it is destroyed.
        if entered.capturing && !self.pinned.swap(true, Ordering::Relaxed) {
            std::mem::forget(Arc::clone(self));
        }
        let scratch = (self.scratch_bytes > 0).then(|| entered.allocate(self.scratch_bytes));
        let scratch = scratch.transpose()?;
        let scratch_address = scratch.as_ref().map_or(0, Buffer::address);
        let value = |argument: &Argument| match *argument {
            Argument::Buffer(Place::Input(at)) => inputs[at],
            Argument::Buffer(Place::Output(at)) => outputs[at],
            Argument::Buffer(Place::Scratch(offset)) => scratch_address + offset as u64,
            Argument::Buffer(Place::Table(offset)) => self.tables.address() + offset as u64,
            Argument::Int(at) => ints[at as usize] as u64,
            Argument::Real32(at) => (reals[at as usize] as f32).to_bits().into(),
            Argument::Real64(at) => reals[at as usize].to_bits(),
            Argument::Constant(value) => value as u64,
            Argument::FaultFlag => entered.stream.fault_address,
            Argument::FaultCode(check) => self.fault_codes[check].into(),
        };
        for (kernel, launch) in &self.launches {
            let mut slots: Vec<u64> = launch.arguments.iter().map(value).collect();
            let pointers = slots.iter_mut().map(|slot| std::ptr::from_mut(slot).cast());
            let mut pointers: Vec<*mut c_void> = pointers.collect();
            // SAFETY: the plan lists one argument for each parameter, and keeps its kernels within
            // the tensors that the caller vouches for. Scratch is freed after the last launch.
            unsafe {
                result::launch_kernel(
                    kernel.function,
                    launch.grid.into(),
                    (launch.block, 1, 1),
                    launch.shared_bytes,
                    entered.stream.cuda.cu_stream(),
                    &mut pointers,
                )
            }?;
        }
        Ok(())
    }
}
