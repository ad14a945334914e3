//! The first call with a new key: bind, prepare, plan and load.

use std::collections::BTreeSet;
use std::sync::Arc;

use opforge_codegen::front::bind::{self, Arg, Binding, TensorType, Vjp};
use opforge_codegen::front::decl::Decl;
use opforge_codegen::ir::{Node, Program};
use opforge_codegen::plan::Request;
use opforge_codegen::{DType, transform};

use super::history::History;
use super::key::{self, Key, Placement};
use super::planning::{request, runnable};
use super::requirements::Requirements;
use super::{Argument, RawCall};
use crate::cache::MemoryCache;
use crate::cuda::{Context, Entered, LoadedPlan};
use crate::layout::Layout;
use crate::raw::RawView;
use crate::threads::on_large_stack;
use crate::{Device, Error, Result, counters, cpu};

static PLANS: MemoryCache<Vec<usize>, Ready> = MemoryCache::new(4096);
static SUMMARIES: MemoryCache<Vec<usize>, Summary> = MemoryCache::new(4096);

/// All that a warm call needs.
pub struct Ready {
    /// Keeps the address in the key from being reused.
    _decl: Arc<Decl>,
    pub outputs: Vec<(DType, Arc<Layout>)>,
    pub requirements: Requirements,
    pub executor: Executor,
}

pub enum Executor {
    Cpu {
        executable: Box<cpu::Executable>,
        /// The message of each check.
        faults: Vec<String>,
    },
    Gpu(Arc<LoadedPlan>),
}

impl Ready {
    pub fn gpu(&self) -> &Arc<LoadedPlan> {
        match &self.executor {
            Executor::Gpu(plan) => plan,
            Executor::Cpu { .. } => unreachable!("a plan's key holds its device"),
        }
    }
}

/// What binding alone tells.
pub struct Summary {
    _decl: Arc<Decl>,
    pub outputs: Vec<TensorType>,
    /// For each output, the places among the call's tensors that its gradient can reach.
    pub gradient_sources: Vec<BTreeSet<usize>>,
    pub(super) requirements: Requirements,
}

pub struct Bound {
    pub program: Program,
    pub outputs: Vec<TensorType>,
    /// The integers, by bit, that the program's key leaves out.
    symbolic: u64,
}

pub fn summary(call: &RawCall) -> Result<Arc<Summary>> {
    let key = key::for_binding(call);
    if let Some(summary) = SUMMARIES.get(&key.words) {
        return Ok(summary);
    }
    let bound = bind(call)?;
    SUMMARIES.get_or_build(key.settled(call, bound.symbolic), || {
        Ok(Summary {
            _decl: Arc::clone(call.decl),
            outputs: bound.outputs,
            gradient_sources: (bound.program.outputs.iter())
                .map(|&output| transform::gradient_sources(&bound.program.graph, output))
                .collect(),
            requirements: Requirements::new(&bound.program),
        })
    })
}

/// `given` is empty if the call is to allocate its outputs.
pub fn ready(
    call: &RawCall,
    key: Key,
    device: &Device,
    given: &[Placement],
    accumulate: bool,
) -> Result<Arc<Ready>> {
    if let Some(ready) = PLANS.get(&key.words) {
        counters::WARM_CALLS.add(1);
        return Ok(ready);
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
    let bound = bind(call)?;
    check_given(call, &bound.outputs, given)?;
    PLANS.get_or_build(key.settled(call, bound.symbolic), || {
        counters::PLANS.add(1);
        let outputs = contiguous(call, &bound.outputs)?;
        let layouts: Vec<&Layout> = match given {
            [] => outputs.iter().map(|(_, layout)| &**layout).collect(),
            _ => given.iter().map(|output| output.layout).collect(),
        };
        let requirements = Requirements::new(&bound.program);
        let executor = match &entered {
            None => for_cpu(call, bound.program, &layouts, accumulate)?,
            Some(entered) => {
                for (dtype, layout) in &outputs {
                    entered.check_size(layout.len().saturating_mul(dtype.size()))?;
                }
                let context = entered.stream.context;
                let request =
                    request(call, context.target, &layouts, key.alignments(), accumulate)?;
                for_gpu(call, context, &bound.program, request)?
            }
        };
        Ok(Ready {
            _decl: Arc::clone(call.decl),
            outputs,
            requirements,
            executor,
        })
    })
}

impl RawCall<'_> {
    pub fn binding(&self) -> Binding {
        let ty = |view: &RawView| TensorType {
            dtype: view.dtype,
            shape: view.shape().to_vec(),
        };
        let args = self.args.iter().map(|arg| match arg {
            Argument::Tensor(view) => Arg::Tensor(ty(view)),
            Argument::Value(value) => Arg::Value(value.clone()),
        });
        let vjps = self.steps.iter().map(|step| Vjp {
            cotangents: step
                .cotangents
                .iter()
                .map(|view| view.as_ref().map(ty))
                .collect(),
            inputs: step.inputs.clone(),
        });
        Binding {
            dtypes: self.dtypes.clone(),
            args: args.collect(),
            vjps: vjps.collect(),
        }
    }
}

pub fn bind(call: &RawCall) -> Result<Bound> {
    let program = bind::bind(call.decl, &call.binding())
        .map_err(|error| Error::call(&error.op, error.message))?;
    let outputs = program.outputs.iter().map(|&output| {
        let tensor = program.graph.tensor(output);
        TensorType {
            dtype: tensor.dtype,
            shape: tensor.shape.iter().map(|&size| size as usize).collect(),
        }
    });
    let bits = program
        .graph
        .ids()
        .filter_map(|id| match *program.graph.node(id) {
            Node::IntArg(place) => 1_u64.checked_shl(place),
            _ => None,
        });
    Ok(Bound {
        outputs: outputs.collect(),
        symbolic: History::of(call.decl)?.note_symbolic(bits.fold(0, |all, bit| all | bit)),
        program,
    })
}

pub fn contiguous(call: &RawCall, outputs: &[TensorType]) -> Result<Vec<(DType, Arc<Layout>)>> {
    let layouts = outputs
        .iter()
        .map(|output| match Layout::contiguous(&output.shape) {
            Ok(layout) => Ok((output.dtype, Arc::new(layout))),
            Err(error) => Err(call.refuse(error)),
        });
    layouts.collect()
}

fn check_given(call: &RawCall, outputs: &[TensorType], given: &[Placement]) -> Result<()> {
    if !given.is_empty() && given.len() != outputs.len() {
        let (wanted, given) = (outputs.len(), given.len());
        return Err(call.refuse(format!("there are {wanted} results, but {given} outputs")));
    }
    for (place, (wanted, Placement { dtype, layout })) in outputs.iter().zip(given).enumerate() {
        let shape = layout.shape();
        if (wanted.dtype, &wanted.shape[..]) != (*dtype, shape) {
            return Err(call.refuse(format!(
                "output {place} is {dtype} {shape:?}, but the result is {} {:?}",
                wanted.dtype, wanted.shape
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
    outputs: &[&Layout],
    accumulate: bool,
) -> Result<Executor> {
    let request = cpu::Request {
        inputs: call
            .inputs()
            .map(|input| input.layout.strides().to_vec())
            .collect(),
        outputs: outputs
            .iter()
            .map(|layout| layout.strides().to_vec())
            .collect(),
        accumulate,
    };
    let op = call.decl.name();
    on_large_stack(|| {
        let program = prepare(op, program)?;
        Ok(Executor::Cpu {
            executable: Box::new(cpu::Executable::new(&program, &request)),
            faults: program
                .checks
                .iter()
                .map(|check| check.message.clone())
                .collect(),
        })
    })
}
