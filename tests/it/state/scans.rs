//! Scans against the oracle, which takes every fold's steps anew, and their gradients against
//! differences of its values.

use opforge::Result;
use opforge_codegen::DType;

use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU, check_slopes};

/// Lengths on both sides of a vector, a warp's round, and the shortest scan.
const SMALL: [&str; 27] = [
    "running_sum x=3,1",
    "running_sum x=3,9",
    "running_sum x=5,20",
    "running_sum x=2,131",
    "running_any_length x=3,41 gain=3",
    "running_any_length x=5,96 gain=5",
    "sum_before x=40,3",
    "sum_after x=3,64",
    "both_ways x=2,50",
    "masked x=2,45",
    "every_third x=2,70",
    "up_to x=2,30 ends=2,9%31",
    "up_to x=3,30 ends=3,2%31",
    "worst_drawdown x=2,40",
    "integral_image x=19,23",
    "extremes x=2,70",
    "products x=2,37",
    "counts x=2,50%4",
    "discounted rewards=3,44 keep=3,44",
    "discounted rewards=2,5 keep=2,5",
    "episodes x=2,90 starts=2,90%9",
    "rotating x=2,52 angle=2",
    "running_mean x=2,60",
    "pendulum push=25,3 start=3",
    "inner_loops x=2,6 w=3",
    "linear_attention q=24,3 k=24,3 v=24,9",
    "selective x=1,21,9 step=1,21,9 a=9,12 b=1,21,12 c=1,21,12",
];

/// Each takes the schedule that its words name, at least on a large GPU.
const LONG: [(&str, &str); 9] = [
    (
        "selective x=1,270,3 step=1,270,3 a=3,8 b=1,270,8 c=1,270,8",
        "share the states",
    ),
    ("running_sum x=2,2500", "teams of 256"),
    ("running_sum x=1,70001", "relays"),
    ("sum_before x=700,2", "`carried state`"),
    ("discounted rewards=2,33000 keep=2,33000", "relays"),
    ("discounted rewards=2,1111 keep=2,1111", "teams of 128"),
    ("episodes x=1,1600 starts=1,1600%90", "teams of 128"),
    ("extremes x=1,1100", "teams of 128"),
    ("horner x=2,4500 at=2", "`chunks`"),
];

fn values_match(executors: &[Executor]) -> Result<()> {
    for line in SMALL {
        for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::BF16, 8e-3)] {
            let trial = Trial::new(line, dtype)?;
            trial.expect(executors, &trial.run(Executor::Oracle)?, tolerance)?;
        }
    }
    Ok(())
}

pub(super) fn gradients_match(line: &str, executors: &[Executor]) -> Result<()> {
    let (first, expected) = check_slopes(&Trial::new(line, DType::F64)?, Executor::Oracle)?;
    first.expect(executors, &expected, 1e-11)?;
    let (second, expected) = check_slopes(&first, Executor::Cpu)?;
    second.expect(&executors[executors.len() - 1..], &expected, 1e-11)
}

fn with_gradients() -> impl Iterator<Item = &'static str> {
    SMALL.into_iter().filter(|line| !line.starts_with("counts"))
}

/// The oracle would take too long for the longest rows.
fn long_rows_match(executors: &[Executor]) -> Result<()> {
    for (line, words) in LONG {
        let trial = Trial::new(line, DType::F64)?;
        assert!(
            trial.plan()?.explanation.contains(words),
            "{line}: {}",
            trial.plan()?.explanation
        );
        let expected = match line.split(' ').next() {
            Some("running_sum") => vec![in_order(&trial, |so_far, x, _| so_far + x, false)],
            Some("discounted") => vec![in_order(&trial, |later, x, keep| x + keep * later, true)],
            _ => trial.run(Executor::Oracle)?,
        };
        trial.expect(executors, &expected, 1e-11)?;
        let (gradients, expected) = check_slopes(&trial, Executor::Cpu)?;
        gradients.expect(&executors[1..2], &expected, 1e-10)?;
    }
    Ok(())
}

/// The states along the rows of the first tensor, given the last tensor's elements too.
fn in_order(trial: &Trial, step: fn(f64, f64, f64) -> f64, is_reversed: bool) -> Vec<f64> {
    let (x, other) = (&trial.tensors[0], &trial.tensors[trial.tensors.len() - 1]);
    let (mut states, length, mut state) = (vec![0.0; x.values.len()], x.shape[1], 0.0);
    for taken in 0..states.len() {
        let at = if is_reversed {
            states.len() - 1 - taken
        } else {
            taken
        };
        state = step(
            if taken % length == 0 { 0.0 } else { state },
            x.values[at],
            other.values[at],
        );
        states[at] = state;
    }
    states
}

fn extremes_hold(executors: &[Executor]) -> Result<()> {
    let against_the_oracle = |line: &str, edit: fn(&mut Trial)| {
        let mut trial = Trial::new(line, DType::F32)?;
        edit(&mut trial);
        trial.expect(executors, &trial.run(Executor::Oracle)?, 1e-5)
    };
    // A new episode forgets a state that is not finite.
    against_the_oracle("episodes x=1,900 starts=1,900%40", |trial| {
        (trial.values("x")[100], trial.values("x")[500]) = (f64::NAN, f64::INFINITY);
    })?;
    // Slopes whose product overflows leave a state of zero as it is.
    against_the_oracle("discounted rewards=1,900 keep=1,900", |trial| {
        trial.values("rewards")[10..].fill(0.0);
        trial.values("keep")[20..].fill(1e10);
    })?;
    against_the_oracle("extremes x=2,900%3", |trial| {
        trial.values("x")[1500] = f64::NAN
    })?;

    // The first of equals takes the gradient, whichever way the range grows.
    let mut ties = Trial::new("both_ways x=1,40", DType::F64)?;
    ties.values("x").fill(0.0);
    let mut gradient = ties.differentiated()?;
    gradient.values("").fill(1.0);
    gradient.expect(executors, &[vec![1.0; 40]], 1e-12)?;

    for (line, words) in [
        ("follow next=50%51 steps=60", "out of range"),
        ("doubling x=90%3", "overflows"),
    ] {
        let mut trial = Trial::new(line, DType::F32)?;
        trial.tensors[0]
            .values
            .iter_mut()
            .for_each(|x| *x = x.clamp(1.0, 49.0));
        trial.expect(executors, &trial.run(Executor::Oracle)?, 0.0)?;
        trial.tensors[0].values[5..].fill(50.0);
        for &executor in executors {
            assert!(
                trial.outcome(executor)?.1.unwrap().contains(words),
                "{line} on {executor:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn values() -> Result<()> {
    values_match(&WITHOUT_GPU)
}

#[test]
fn first_and_second_gradients() -> Result<()> {
    with_gradients().try_for_each(|line| gradients_match(line, &WITHOUT_GPU[..2]))
}

#[test]
fn long_rows() -> Result<()> {
    long_rows_match(&WITHOUT_GPU)
}

#[test]
fn ties_infinities_and_faults() -> Result<()> {
    extremes_hold(&WITHOUT_GPU)
}

#[test]
fn a_long_sum_keeps_its_later_terms() -> Result<()> {
    let mut trial = Trial::new("running_sum x=40,6000", DType::F32)?;
    trial.values("x").fill(1.0);
    trial.values("x")[0] = f64::from(1 << 24);
    let last = trial.run(Executor::Cpu)?[0][5999] - f64::from(1 << 24);
    assert!(last > 5900.0, "{last}");
    Ok(())
}

/// A quadratic plan would take a hundred times as long.
#[test]
fn ten_times_the_length_is_ten_times_the_work() -> Result<()> {
    for line in [
        "running_sum x=64,N",
        "both_ways x=64,N",
        "masked x=64,N",
        "every_third x=64,N",
        "worst_drawdown x=64,N",
        "integral_image x=64,N",
        "products x=64,N",
        "rotating x=64,N angle=64",
        "pendulum push=N,64 start=64",
    ] {
        let [short, long] = ["300", "3000"].map(|length| {
            let trial = Trial::new(&line.replace('N', length), DType::F32).unwrap();
            [trial.differentiated().unwrap(), trial].map(|trial| {
                let ratings = trial.plan().unwrap().ratings;
                ratings
                    .iter()
                    .map(|rating| rating.warps * rating.instructions)
                    .sum::<f64>()
            })
        });
        assert!(
            long[0] < 25.0 * short[0] && long[1] < 25.0 * short[1],
            "{line}: {short:?} and {long:?}"
        );
    }
    Ok(())
}

#[test]
fn states_that_are_only_summed_are_not_stored() -> Result<()> {
    let line = "selective x=4,512,256 step=4,512,256 a=256,16 b=4,512,16 c=4,512,16";
    let (trial, all_states) = (Trial::new(line, DType::F32)?, 4 * 512 * 256 * 16 * 4);
    assert_eq!(trial.plan()?.scratch_bytes, 0);
    let gradients = trial.differentiated()?.plan()?;
    assert!(
        gradients.scratch_bytes < all_states / 2,
        "{}",
        gradients.explanation
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_scans() -> Result<()> {
    values_match(&ON_GPU)?;
    with_gradients().try_for_each(|line| gradients_match(line, &ON_GPU))?;
    long_rows_match(&ON_GPU)?;
    extremes_hold(&ON_GPU)
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_scans() -> Result<()> {
    let mut lines = SMALL
        .into_iter()
        .skip(3)
        .step_by(2)
        .chain(LONG.map(|long| long.0));
    lines.try_for_each(|line| Trial::new(line, DType::F32)?.compile())
}
