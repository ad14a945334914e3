//! From a call to its GPU plan, by way of the disk cache. None of this needs a GPU.

use std::hash::{BuildHasher, Hasher};

use opforge_codegen::ir::Program;
use opforge_codegen::plan::{self, Plan, Request, Runnable, Target};
use rustc_hash::FxBuildHasher;

use super::RawCall;
use super::bound::Bound;
use super::cold::{laid_out, prepare};
use super::history::History;
use super::key::{self, Placement};
use crate::cache::{DiskCache, Kind};
use crate::raw::RawViewMut;
use crate::threads::on_large_stack;
use crate::{Error, Result};

impl RawCall<'_> {
    /// The plan of [`run`](Self::run) on `target`. By default that is the call's own GPU, or for a
    /// call on the CPU a typical sm_90.
    pub fn plan(&self, target: Option<Target>) -> Result<Plan> {
        let (bound, request) = self.problem(target, &[])?;
        Ok(solve(self, bound.program().clone(), &request)?.1)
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
        let given: Vec<_> = outputs.iter().map(Placement::of).collect();
        let (bound, request) = self.problem(None, &given)?;
        Ok(solve(self, bound.program().clone(), &request)?.1)
    }

    /// What [`run`](Self::run) would launch on `target`, left in the disk cache for it to find.
    pub fn plan_ahead(&self, target: Target) -> Result<Runnable> {
        let (bound, request) = self.problem(Some(target), &[])?;
        runnable(self, bound.program(), &request)
    }

    /// The bound program, what [`plan`](Self::plan) would be asked, and the launch-time integers.
    pub fn to_be_planned(&self, target: Option<Target>) -> Result<(Program, Request, Vec<i64>)> {
        let (bound, request) = self.problem(target, &[])?;
        Ok((bound.program().clone(), request, bound.ints))
    }

    fn problem(&self, target: Option<Target>, given: &[Placement]) -> Result<(Bound, Request)> {
        let stream = self.device(&[])?.stream.as_ref();
        let own = stream.map(|stream| stream.context.target);
        let target = target.or(own).unwrap_or(Target::typical(90));
        let (bound, layouts) = laid_out(self, given)?;
        let offsets = (self.inputs()).map(|input| input.layout.offset() * input.dtype.size());
        let alignments: Vec<_> = offsets.map(|bytes| key::alignment(bytes as u64)).collect();
        let request = request(self, &bound, target, layouts, &alignments, false)?;
        Ok((bound, request))
    }
}

/// `layouts` has those of the inputs and then the outputs. So has `alignments`, but not of outputs
/// that are to be allocated.
pub fn request(
    call: &RawCall,
    bound: &Bound,
    mut target: Target,
    mut layouts: Vec<plan::Layout>,
    alignments: &[usize],
    accumulate: bool,
) -> Result<Request> {
    for (layout, &alignment) in layouts.iter_mut().zip(alignments) {
        layout.alignment = alignment;
    }
    target.multiprocessors = (call.options.multiprocessors).unwrap_or(target.multiprocessors);
    let older = call.options.older_arch.filter(|&arch| arch < target.arch);
    Ok(Request {
        target: older.map_or(target, |arch| Target {
            shared_bytes: Target::typical(arch).shared_bytes.min(target.shared_bytes),
            arch,
            ..target
        }),
        outputs: layouts.split_off(call.inputs().count()),
        inputs: layouts,
        accumulate,
        generic: match call.options.generic {
            Some(forced) => forced,
            None => History::of(call.decl)?.wants_generic(call, &bound.program().dynamic),
        },
        tf32: call.options.tf32,
        choice: call.options.choice,
    })
}

/// Warns of a slow plan, wherever it comes from.
pub fn runnable(call: &RawCall, bound: &Program, request: &Request) -> Result<Runnable> {
    let runnable = saved_or_solved(call, bound, request)?;
    if let Some(warning) = &runnable.warning {
        tracing::warn!(op = call.decl.name(), "{warning}");
    }
    Ok(runnable)
}

/// The search for schedules takes as long as a compile, so its result is kept on disk too.
fn saved_or_solved(call: &RawCall, bound: &Program, request: &Request) -> Result<Runnable> {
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
    let mut bytes = Bytes::default();
    Runnable::identify(bound, request, &mut bytes);
    blake3::hash(&bytes.0)
}

/// Keeps all that it is given, for a hash longer than a [`Hasher`]'s.
#[derive(Default)]
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        FxBuildHasher.hash_one(&self.0)
    }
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
