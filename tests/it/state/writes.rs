//! Writes in place against the oracle, which makes them all at the end, and against plain loops.

use opforge::Result;
use opforge_codegen::DType;

use super::scans::gradients_match;
use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU};

const STATEMENTS: [&str; 14] = [
    "adam p=1003 g=1003 m=1003 v=1003",
    "rotate x=700",
    "swap x=5,64 y=5,64",
    "cross x=40,40 y=40,40",
    "centre x=5,100",
    "centre x=3,7",
    "descend w=16,24 x=300,16 g=300,24",
    "accumulate x=3,100",
    "append cache=2,50,8 rows=3,2,8 at=47",
    "append cache=2,50,8 rows=19,2,8 at=0",
    "move_rows x=40,12 from=30%40 to=30%40",
    "point_at_self x=300%300",
    "shingle x=30 tiles=10,5",
    "shingle x=300 tiles=100,5",
];

fn statements_match(executors: &[Executor]) -> Result<()> {
    for line in STATEMENTS {
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
            let trial = Trial::new(line, dtype)?;
            trial.expect(executors, &trial.run(Executor::Oracle)?, tolerance)?;
        }
    }
    // The oracle runs the same choice of the last entry, so that has a reference of its own.
    for (tiles, length) in [(10, 30), (100, 300)] {
        let trial = Trial::new(&format!("shingle x={length} tiles={tiles},5"), DType::F32)?;
        let mut expected = trial.tensors[0].values.clone();
        for (at, &value) in trial.tensors[1].values.iter().enumerate() {
            expected[2 * (at / 5) + at % 5] = value;
        }
        trial.expect(executors, &[expected], 0.0)?;
    }
    Ok(())
}

fn put(trial: &Trial, adds: bool) -> Vec<f64> {
    let ([cache, rows, slots], width) = (
        [0, 1, 2].map(|at| &trial.tensors[at].values),
        trial.tensors[0].shape[1],
    );
    let mut cache = cache.clone();
    for (row, &slot) in rows
        .chunks(width)
        .zip(slots)
        .filter(|(_, slot)| *slot % 7.0 != 3.0)
    {
        let place = cache.chunks_mut(width).nth(slot as usize);
        for (old, &new) in place.into_iter().flatten().zip(row) {
            *old = if adds { *old + new } else { new };
        }
    }
    cache
}

fn entries_match(executors: &[Executor]) -> Result<()> {
    for (count, slots) in [(1, 9), (12, 9), (200, 300), (400, 50), (300, 9000)] {
        for (op, adds) in [
            ("put", false),
            ("put", true),
            ("put_in_copy", false),
            ("put_in_copy", true),
        ] {
            let line =
                format!("{op} cache={slots},4 rows={count},4 slots={count}%{slots} adds={adds}");
            let mut trial = Trial::new(&line, DType::F32)?;
            if !adds {
                trial
                    .values("rows")
                    .iter_mut()
                    .step_by(3)
                    .for_each(|value| *value = -0.0);
                trial.values("rows")[1] = f64::NAN;
            }
            let tolerance = if adds { 1e-5 } else { 0.0 };
            trial.expect(executors, &[put(&trial, adds)], tolerance)?;
        }
    }
    // An entry out of range is a fault, and the others are written.
    for count in [12, 400] {
        let line = format!("put cache=20,4 rows={count},4 slots={count}%20 adds=false");
        let mut trial = Trial::new(&line, DType::F32)?;
        trial.values("slots")[count - 1] = 21.0;
        for &executor in executors {
            let (written, fault) = trial.outcome(executor)?;
            assert!(fault.unwrap().contains("axis 0 of `cache` is out of range"));
            assert_eq!(written, [put(&trial, false)], "{line} on {executor:?}");
        }
    }
    Ok(())
}

#[test]
fn statements() -> Result<()> {
    statements_match(&WITHOUT_GPU)
}

#[test]
fn entries() -> Result<()> {
    entries_match(&WITHOUT_GPU[..2])
}

#[test]
fn a_local_tensor_has_gradients() -> Result<()> {
    for sizes in ["rows=12,3 slots=12%9", "rows=300,3 slots=300%9"] {
        for adds in [false, true] {
            gradients_match(
                &format!("put_in_copy cache=9,3 {sizes} adds={adds}"),
                &WITHOUT_GPU[..2],
            )?;
        }
    }
    Ok(())
}

#[test]
fn a_copy_is_made_only_where_a_read_could_see_a_write() -> Result<()> {
    let plan = |line: &str| Trial::new(line, DType::F32)?.plan();
    let adam = plan("adam p=100001 g=100001 m=100001 v=100001")?;
    assert_eq!((adam.launches.len(), adam.scratch_bytes), (1, 0));
    assert_eq!(plan("rotate x=1024")?.scratch_bytes, 4096);
    assert_eq!(
        plan("append cache=2,50,8 rows=3,2,8 at=4")?.scratch_bytes,
        0
    );
    Ok(())
}

#[test]
fn entries_cost_what_they_write() -> Result<()> {
    for (count, adds) in [(8, false), (8, true), (600, false), (600, true)] {
        let line = format!("put cache=100000,32 rows={count},32 slots={count}%100000 adds={adds}");
        let plan = Trial::new(&line, DType::F32)?.plan()?;
        let threads: u32 = plan
            .launches
            .iter()
            .map(|launch| launch.grid[0] * launch.block)
            .sum();
        assert!(
            threads < 100_000 && plan.scratch_bytes < 200_000,
            "{line}: {}",
            plan.explanation
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_writes() -> Result<()> {
    statements_match(&ON_GPU)?;
    entries_match(&ON_GPU[..1])
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_writes() -> Result<()> {
    STATEMENTS
        .into_iter()
        .step_by(2)
        .try_for_each(|line| Trial::new(line, DType::BF16)?.compile())
}
