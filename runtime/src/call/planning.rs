//! From a call to its GPU plan, by way of the disk cache. None of this needs a GPU.

use std::io::{BufWriter, Write};

use opforge_codegen::ir::Program;
use opforge_codegen::plan::{self, Plan, Request, Runnable, Target};

use super::RawCall;
use super::cold::{bind, contiguous, prepare};
use super::history::History;
use super::key;
use super::requirements::Requirements;
use crate::cache::{DiskCache, Kind};
use crate::layout::Layout;
use crate::raw::RawViewMut;
use crate::threads::on_large_stack;
use crate::{Error, Result};

impl RawCall<'_> {
    /// The plan of [`run`](Self::run) on `target`. By default that is the call's own GPU, or for a
    /// call on the CPU a typical sm_90.
    pub fn plan(&self, target: Option<Target>) -> Result<Plan> {
        let (bound, request) = self.problem(target, &[])?;
        Ok(solve(self, bound, &request)?.1)
    }

    /// That plan in words.
    pub fn explain(&self) -> Result<String> {
        let (op, explanation) = (self.decl.name(), self.plan(None)?.explanation);
        Ok(match self.device(&[])? {
            device if device.stream().is_some() => format!("{op} on {device}:\n{explanation}"),
            _ => format!("{op} runs on the CPU. On an sm_90 GPU it would be:\n{explanation}"),
        })
    }

    /// The plan of [`run_into`](Self::run_into), for outputs that start aligned.
    pub fn plan_into(&self, outputs: &[RawViewMut]) -> Result<Plan> {
        let layouts: Vec<&Layout> = outputs.iter().map(|output| &*output.layout).collect();
        let (bound, request) = self.problem(None, &layouts)?;
        Ok(solve(self, bound, &request)?.1)
    }

    /// What [`run`](Self::run) would launch on `target`, left in the disk cache for it to find.
    pub fn plan_ahead(&self, target: Target) -> Result<Runnable> {
        let (bound, request) = self.problem(Some(target), &[])?;
        runnable(self, &bound, &request)
    }

    fn problem(&self, target: Option<Target>, given: &[&Layout]) -> Result<(Program, Request)> {
        let stream = self.device(&[])?.stream.as_ref();
        let own = stream.map(|stream| stream.context.target);
        let target = target.or(own).unwrap_or(Target::typical(90));
        let bound = bind(self)?;
        Requirements::new(&bound.program).test(self)?;
        let outputs = contiguous(self, &bound.outputs)?;
        let layouts: Vec<&Layout> = match given {
            [] => outputs.iter().map(|(_, layout)| &**layout).collect(),
            _ => given.to_vec(),
        };
        let offsets = (self.inputs()).map(|input| input.layout.offset() * input.dtype.size());
        let alignments: Vec<_> = offsets.map(|bytes| key::alignment(bytes as u64)).collect();
        let request = request(self, target, &layouts, &alignments, false)?;
        Ok((bound.program, request))
    }
}

/// `alignments` has those of the inputs, then those of the outputs unless they are to be allocated.
pub fn request(
    call: &RawCall,
    mut target: Target,
    outputs: &[&Layout],
    alignments: &[usize],
    accumulate: bool,
) -> Result<Request> {
    let mut alignments = alignments.iter().copied();
    let mut describe = |layout: &Layout| plan::Layout {
        strides: layout.strides().iter().map(|&step| step as i64).collect(),
        alignment: alignments.next().unwrap_or(16),
    };
    target.multiprocessors = (call.options.multiprocessors).unwrap_or(target.multiprocessors);
    let older = call.options.older_arch.filter(|&arch| arch < target.arch);
    Ok(Request {
        target: older.map_or(target, |arch| Target {
            shared_bytes: Target::typical(arch).shared_bytes.min(target.shared_bytes),
            arch,
            ..target
        }),
        inputs: call.inputs().map(|input| describe(&input.layout)).collect(),
        outputs: outputs.iter().map(|layout| describe(layout)).collect(),
        accumulate,
        generic: match call.options.generic {
            Some(forced) => forced,
            None => History::of(call.decl)?.wants_generic(call),
        },
        tf32: call.options.tf32,
        choice: call.options.choice,
    })
}

/// The search for schedules takes as long as a compile, so its result is kept on disk too.
pub fn runnable(call: &RawCall, bound: &Program, request: &Request) -> Result<Runnable> {
    let entry = DiskCache::configured().ok();
    let entry = entry.map(|disk| (disk, disk_key(bound, request)));
    let saved = entry.and_then(|(disk, key)| disk.load(Kind::Plan, &key));
    if let Some(runnable) = saved.and_then(|bytes| Runnable::from_bytes(&bytes)) {
        return Ok(runnable);
    }
    let (prepared, plan) = solve(call, bound.clone(), request)?;
    let runnable = Runnable::new(prepared, plan);
    if let Some((disk, key)) = entry {
        disk.store(Kind::Plan, &key, &runnable.to_bytes());
    }
    Ok(runnable)
}

fn disk_key(bound: &Program, request: &Request) -> blake3::Hash {
    let mut hasher = BufWriter::new(blake3::Hasher::new());
    let written = Runnable::identify(bound, request, &mut hasher).and_then(|()| hasher.flush());
    written.expect("a hasher takes any bytes");
    hasher.get_ref().finalize()
}

/// The prepared program, and its plan.
fn solve(call: &RawCall, bound: Program, request: &Request) -> Result<(Program, Plan)> {
    let op = call.decl.name();
    on_large_stack(|| {
        let program = prepare(op, bound)?;
        let plan = plan::plan(&program, request).map_err(|error| Error::call(op, error))?;
        Ok((program, plan))
    })
}
