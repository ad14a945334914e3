//! How many programs, plans and kernels the lengths of an octave take.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use opforge::{Counters, Device, Result, Tensor, op};
use opforge_codegen::transform;

use super::{Case, LINES, dynamic, fixed};
use crate::runtime::child::{Child, answer};

/// 64 lengths from 1,025 to 2,048, of which some are multiples of 16.
fn octave() -> impl Iterator<Item = usize> {
    (0..63).map(|step| 1025 + step * 15).chain([2048])
}

/// Forward and backward. Planning is slow without optimisation, so it is done once for each program.
#[test]
fn an_octave_takes_at_most_twice_the_kernels_of_its_first_length() -> Result<()> {
    let hasher = RandomState::new();
    for line in LINES {
        let (op, fixed) = (dynamic(&line(0)), fixed(&line(0)));
        let (mut problems, mut sources, mut first) = (HashSet::new(), HashSet::new(), None);
        for length in octave().step_by(7) {
            let mut case = Case::new(line(length), &Device::cpu(), 0);
            for _ in 0..2 {
                let (bound, request, _) = case.call(&op).to_be_planned(None)?;
                assert!(
                    !request.generic && bound.dynamic.baked.is_empty(),
                    "{}",
                    case.name()
                );
                if problems.insert(hasher.hash_one((&bound, &request))) {
                    let plan = case.call(&op).plan(None)?;
                    sources.extend(plan.launches.into_iter().map(|launch| launch.source));
                    let checks = [bound, case.call(&fixed).to_be_planned(None)?.0]
                        .map(|bound| transform::prepare(bound).unwrap().checks.len());
                    assert!(checks[0] <= checks[1], "{}: {checks:?} checks", case.name());
                }
                case.add_cotangent(&op);
            }
            first.get_or_insert(sources.len());
        }
        assert_eq!(problems.len(), 4, "{}", line(0));
        assert!(
            sources.len() <= 2 * first.unwrap(),
            "{}: {first:?}, then {}",
            line(0),
            sources.len()
        );
    }
    Ok(())
}

#[op(dynamic(S))]
fn weighted(scores: [f32; [H, S]], values: [f32; [H, S, D]]) -> [f32; [H, D]] {
    |h, d| sum(0..S, |j| scores[[h, j]] * values[[h, j, d]]) / S as real
}

#[op(dynamic(len))]
fn total(x: [f32; [H, S, D]], len: usize) -> [f32; [H, D]] {
    |h, d| sum(0..len, |j| x[[h, j, d]])
}

/// A cache that is narrowed to its length, and one that is given with it.
fn grow_a_cache(device: &Device) -> Result<Counters> {
    let cache = Tensor::from_slice(device, &[1.0; 2 * 2048 * 4], &[2, 2048, 4])?;
    for len in octave() {
        let scores = Tensor::from_slice(device, &vec![2.0; 2 * len], &[2, len])?;
        let values = cache.view().narrow(1, 0, len)?;
        assert_eq!(weighted(&scores, &values)?.to_vec()?, [2.0; 8]);
        assert_eq!(total(&cache, len)?.to_vec()?, [len as f32; 8]);
    }
    Ok(Counters::read())
}

fn work(counters: Counters) -> String {
    format!(
        "{} bound, {} planned, {} warm",
        counters.bindings, counters.plans, counters.warm_calls
    )
}

#[test]
fn a_new_length_in_a_known_class_is_a_warm_call() {
    let child = Child::doing(|_| grow_a_cache(&Device::cpu()).map(work));
    assert_eq!(answer(child.command("")), "4 bound, 4 planned, 124 warm");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_new_length_in_a_known_class_is_a_warm_call() {
    let child = Child::doing(|_| {
        let counters = grow_a_cache(&Device::cuda(0)?)?;
        Ok(format!(
            "{}, {} compiled",
            work(counters),
            counters.compiles
        ))
    });
    let mut command = child.command("");
    command.env("OPFORGE_CACHE_MB", "0");
    assert_eq!(answer(command), "4 bound, 4 planned, 124 warm, 4 compiled");
}
