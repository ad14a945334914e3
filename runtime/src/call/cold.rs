//! The first call with a new key: bind, prepare, plan and load.

use std::sync::Arc;

use opforge_codegen::front::decl::Decl;
use opforge_codegen::ir::{Check, Program};
use opforge_codegen::plan::{self, Request};
use opforge_codegen::{DType, transform};

use super::RawCall;
use super::bound::Bound;
use super::key::{Key, Placement};
use super::planning::{request, runnable};
use crate::cache::MemoryCache;
use crate::cuda::{Context, Entered, LoadedPlan};
use crate::layout::Layout;
use crate::threads::on_large_stack;
use crate::{Device, Error, Result, counters, cpu};

static PLANS: MemoryCache<Vec<usize>, Planned> = MemoryCache::new(4096);

struct Planned {
    /// Keeps the address in the key from being reused.
    _decl: Arc<Decl>,
    /// Those of the first call, and of all if the op has no `dynamic`.
    outputs: Vec<(DType, Arc<Layout>)>,
    executor: Executor,
}

pub enum Executor {
    Cpu {
        executable: Box<cpu::Executable>,
        faults: Vec<Check>,
    },
    Gpu(Arc<LoadedPlan>),
}

/// All that a warm call needs.
pub struct Ready {
    planned: Arc<Planned>,
    /// The call's own numbers, if its op has `dynamic`.
    bound: Option<Bound>,
}

impl Ready {
    pub fn executor(&self) -> &Executor {
        &self.planned.executor
    }

    pub fn gpu(&self) -> &Arc<LoadedPlan> {
        match self.executor() {
            Executor::Gpu(plan) => plan,
            Executor::Cpu { .. } => unreachable!("a plan's key holds its device"),
        }
    }

    /// The type and the contiguous layout of each result.
    pub fn outputs(&self) -> &[(DType, Arc<Layout>)] {
        self.bound
            .as_ref()
            .map_or(&self.planned.outputs, |bound| &bound.outputs)
    }

    /// The launch-time integers, which meet the program's requirements.
    pub fn ints(&self) -> &[i64] {
        self.bound.as_ref().map_or(&[], |bound| &bound.ints)
    }
}

/// `given` is empty if the call is to allocate its outputs.
pub fn ready(
    call: &RawCall,
    key: Key,
    device: &Device,
    given: &[Placement],
    accumulate: bool,
) -> Result<Ready> {
    if let Some(planned) = PLANS.get(&key.words) {
        counters::WARM_CALLS.add(1);
        let bound = key.bound.map(|(bound, _)| bound);
        return Ok(Ready { planned, bound });
    }
    let entered = device
        .stream
        .as_ref()
        .map(|stream| stream.enter())
        .transpose()?;
    if entered.as_ref().is_some_and(Entered::in_guarded_capture) {
        return Err(call.refuse(
            "a call cannot be captured into a graph the first time that it is made with these \
             shapes, layouts and integers: run or compile it before the capture",
        ));
    }
    let _span = tracing::info_span!("plan", op = call.decl.name(), %device).entered();
    let alignments = key.alignments().to_vec();
    let (bound, layouts) = key.bound.map_or_else(|| laid_out(call, given), Ok)?;
    let planned = PLANS.get_or_build(key.words, || {
        counters::PLANS.add(1);
        let executor = match &entered {
            None => for_cpu(call, bound.program().clone(), layouts, accumulate)?,
            Some(entered) => {
                for (dtype, layout) in &bound.outputs {
                    entered.check_size(layout.len().saturating_mul(dtype.size()))?;
                }
                let (context, program) = (entered.stream.context, bound.program());
                let request = request(
                    call,
                    &bound,
                    context.target,
                    layouts,
                    &alignments,
                    accumulate,
                )?;
                for_gpu(call, context, program, request)?
            }
        };
        Ok(Planned {
            _decl: Arc::clone(call.decl),
            outputs: bound.outputs.clone(),
            executor,
        })
    })?;
    let bound = Some(bound);
    Ok(Ready { planned, bound })
}

/// The call's program, and the layouts of its inputs and then its outputs.
pub fn laid_out(call: &RawCall, given: &[Placement]) -> Result<(Bound, Vec<plan::Layout>)> {
    let mut bound = Bound::of(call)?;
    check_given(call, &bound.outputs, given)?;
    let given: Vec<&Layout> = given.iter().map(|output| output.layout).collect();
    let layouts = bound.lay_out(call, &given);
    Ok((bound, layouts))
}

fn check_given(
    call: &RawCall,
    outputs: &[(DType, Arc<Layout>)],
    given: &[Placement],
) -> Result<()> {
    if !given.is_empty() && given.len() != outputs.len() {
        let (wanted, given) = (outputs.len(), given.len());
        return Err(call.refuse(format!("there are {wanted} results, but {given} outputs")));
    }
    for (place, (wanted, Placement { dtype, layout })) in outputs.iter().zip(given).enumerate() {
        let shape = layout.shape();
        if (wanted.0, wanted.1.shape()) != (*dtype, shape) {
            return Err(call.refuse(format!(
                "output {place} is {dtype} {shape:?}, but the result is {} {:?}",
                wanted.0,
                wanted.1.shape()
            )));
        }
        if layout.may_overlap() {
            return Err(call.refuse(format!(
                "output {place} may overlap itself: its shape is {shape:?} and its strides are {:?}",
                layout.strides()
            )));
        }
    }
    Ok(())
}

pub fn prepare(op: &str, program: Program) -> Result<Program> {
    transform::prepare(program).map_err(|error| Error::call(op, error))
}

/// Only the driver knows whether a cluster fits, and only of a kernel that has been loaded.
fn for_gpu(
    call: &RawCall,
    context: &'static Context,
    program: &Program,
    mut request: Request,
) -> Result<Executor> {
    while request.target.cluster_room > 0 {
        let plan = runnable(call, program, &request)?;
        if let Some(loaded) = LoadedPlan::new(context, plan, call.decl.name())? {
            return Ok(Executor::Gpu(Arc::new(loaded)));
        }
        request.target.cluster_room /= 2;
    }
    Err(call.refuse("this GPU has no room for the clusters of blocks that its kernels need"))
}

fn for_cpu(
    call: &RawCall,
    program: Program,
    mut layouts: Vec<plan::Layout>,
    accumulate: bool,
) -> Result<Executor> {
    let request = cpu::Request {
        outputs: layouts.split_off(call.inputs().count()),
        inputs: layouts,
        accumulate,
    };
    let op = call.decl.name();
    on_large_stack(|| {
        let program =
            transform::prepare_for_cpu(program).map_err(|error| Error::call(op, error))?;
        Ok(Executor::Cpu {
            executable: Box::new(cpu::Executable::new(&program, &request)),
            faults: program.checks,
        })
    })
}
