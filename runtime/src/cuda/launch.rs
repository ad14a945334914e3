//! A plan whose kernels are loaded, and the launching of it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opforge_codegen::plan::{Argument, Buffer as Place, Launch, Runnable};
use smallvec::SmallVec;

use super::context::Kernel;
use super::resident::Resident;
use super::stream::Entered;
use super::{Buffer, Context, fault, window};
use crate::{Result, threads};

const IN_THE_KEY: &str = "a plan's key holds the kind of each argument";

/// It serves every stream of its context.
pub struct LoadedPlan {
    launches: Vec<(Arc<Kernel>, Launch)>,
    pub scratch_bytes: usize,
    /// As [`Runnable::forecasts`].
    pub forecasts: Vec<(String, f64)>,
    tables: Resident,
    fault_codes: Vec<u32>,
    pinned: AtomicBool,
}

impl LoadedPlan {
    /// `None` if the GPU, or the part of it that the context has, cannot hold one of the plan's
    /// clusters. Touches no caller's stream, and so may run during a capture.
    pub fn new(context: &'static Context, mut plan: Runnable, op: &str) -> Result<Option<Self>> {
        let kernels = threads::map(&plan.launches, |launch| context.kernel(launch))?;
        for (kernel, launch) in kernels.iter().zip(&mut plan.launches) {
            if !kernel.has_room(launch)? {
                return Ok(None);
            }
            launch.source = String::new();
        }
        Ok(Some(Self {
            launches: kernels.into_iter().zip(plan.launches).collect(),
            scratch_bytes: plan.scratch_bytes,
            forecasts: plan.forecasts,
            tables: Resident::new(context, &plan.tables)?,
            fault_codes: (plan.faults.iter())
                .map(|message| fault::code(op, message))
                .collect(),
            pinned: AtomicBool::new(false),
        }))
    }

    /// Queues the launches. `mark` is called before the first, and after each.
    ///
    /// # Safety
    /// `entered` must be a stream of the plan's context. The addresses must be of memory
    /// ordered on it, with the types, shapes, strides and alignments that the plan was made for,
    /// and no output, nor an input that is written, may overlap another tensor. `ints` must meet the program's requirements.
    pub unsafe fn launch(
        self: &Arc<Self>,
        entered: &Entered,
        addresses: [&[u64]; 2],
        ints: &[i64],
        reals: impl Iterator<Item = f64> + Clone,
        mark: &mut dyn FnMut(),
    ) -> Result<()> {
        let scratch = (self.scratch_bytes > 0).then(|| entered.allocate(self.scratch_bytes));
        let scratch = scratch.transpose()?;
        let scratch_address = scratch.as_ref().map_or(0, Buffer::address);
        // SAFETY: the scratch is freed after the last launch, and the caller vouches for the rest.
        unsafe { self.launch_with(entered, addresses, scratch_address, ints, reals, mark) }
    }

    /// # Safety
    /// As [`launch`](Self::launch), with `scratch_bytes` of such memory at `scratch_address`.
    pub unsafe fn launch_with(
        self: &Arc<Self>,
        entered: &Entered,
        [inputs, outputs]: [&[u64]; 2],
        scratch_address: u64,
        ints: &[i64],
        reals: impl Iterator<Item = f64> + Clone,
        mark: &mut dyn FnMut(),
    ) -> Result<()> {
        entered.check_captor()?;
        let fault_flag = match self.fault_codes[..] {
            [] => 0,
            _ => entered.fault_flag()?,
        };
        // A graph refers to the kernels and tables, and nothing tells us when it is destroyed.
        if entered.capture.is_some() && !self.pinned.swap(true, Ordering::Relaxed) {
            std::mem::forget(Arc::clone(self));
        }
        let real = |at: u32| reals.clone().nth(at as usize).expect(IN_THE_KEY);
        let address = |place: Place| match place {
            Place::Input(at) => inputs[at],
            Place::Output(at) => outputs[at],
            Place::Scratch(offset) => scratch_address + offset as u64,
            Place::Table(offset) => self.tables.address + offset as u64,
        };
        let value = |argument: &Argument| match *argument {
            Argument::Buffer(place) => address(place),
            Argument::Map(_) => 0,
            Argument::Int(at) => ints[at as usize] as u64,
            Argument::Real32(at) => (real(at) as f32).to_bits().into(),
            Argument::Real64(at) => real(at).to_bits(),
            Argument::Constant(value) => value as u64,
            Argument::FaultFlag => fault_flag,
            Argument::FaultCode(check) => self.fault_codes[check].into(),
        };
        mark();
        for (kernel, launch) in &self.launches {
            let mut slots = SmallVec::<[u64; 32]>::new();
            slots.extend(launch.arguments.iter().map(value));
            let mut pointers = SmallVec::<[*mut c_void; 32]>::new();
            pointers.extend(slots.iter_mut().map(|slot| std::ptr::from_mut(slot).cast()));
            let maps = launch.maps.iter();
            let maps = maps.map(|map| window::encode(map, address(map.buffer), ints));
            let mut maps = maps.collect::<Result<Vec<_>>>()?;
            for (pointer, argument) in pointers.iter_mut().zip(&launch.arguments) {
                if let Argument::Map(at) = *argument {
                    *pointer = maps.as_mut_ptr().wrapping_add(at).cast();
                }
            }
            // SAFETY: the plan lists one argument for each parameter, and keeps its kernels within
            // the memory that the caller vouches for.
            unsafe { kernel.launch(launch, entered.stream.cuda.cu_stream(), &mut pointers) }?;
            mark();
        }
        Ok(())
    }
}
