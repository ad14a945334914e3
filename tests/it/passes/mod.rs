//! Rewrites that save a pass over the data, or instructions, must keep the values.

mod functions;
mod spellings;
mod windows;

use opforge::Result;
use opforge_codegen::DType;

use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU, check_slopes};

/// Each line, and how often its plan may move the bytes of `x`. No length is a whole number of parts.
const CENTRED: [(&str, f64); 4] = [
    ("column_spread x=2003,12", 1.2),
    ("log_of_sum x=2,30011", 1.2),
    ("channel_norm x=37,2,1201 gain=2", 3.2),
    ("channel_norm x=1100,8,3 gain=8", 3.2),
];

/// Each line, and words from the plan of its gradients.
const GRADIENTS: [(&str, &str); 3] = [
    ("relative_bias x=5,33,33 table=65", "sums of the batch"),
    ("plane_norm x=9,8,64 gain=8", "parts of grad_gain"),
    ("channel_norm x=37,2,1201 gain=2", "parts of"),
];

fn centred_sums_match(executors: &[Executor]) -> Result<()> {
    for (line, most) in CENTRED {
        let mut trial = Trial::new(line, DType::F32)?;
        let (plan, bytes) = (trial.plan()?, 4.0 * trial.values("x").len() as f64);
        let moved: f64 = plan.ratings.iter().map(|rating| rating.bytes).sum();
        assert!(moved <= most * bytes, "{line}: {}", plan.explanation);
        // A sum of squares about zero would lose every digit of the variance.
        trial
            .values("x")
            .iter_mut()
            .for_each(|x| *x = DType::F32.round(*x + 300.0));
        let mut wide = Trial::new(line, DType::F64)?;
        (wide.tensors.iter_mut().zip(&trial.tensors))
            .for_each(|(to, from)| to.values.clone_from(&from.values));
        trial.expect(executors, &wide.run(Executor::Cpu)?, 1e-3)?;
        wide.expect(executors, &wide.run(Executor::Cpu)?, 1e-10)?;
    }
    let mut infinite = Trial::new("spread_near_zero x=1,30011", DType::F32)?;
    infinite.values("x")[7] = f64::INFINITY;
    infinite.expect(executors, &[vec![f64::INFINITY]], 0.0)?;
    // Whole parts are masked, and one row has a NaN.
    let mut masked = Trial::new("log_of_sum x=2,30011", DType::F32)?;
    masked.values("x")[..20000].fill(f64::NEG_INFINITY);
    masked.values("x")[40000] = f64::NAN;
    masked.expect(executors, &masked.run(Executor::Oracle)?, 1e-6)
}

fn gradients_match(executors: &[Executor]) -> Result<()> {
    for (line, words) in GRADIENTS {
        let (gradients, expected) = check_slopes(&Trial::new(line, DType::F64)?, Executor::Cpu)?;
        let explanation = gradients.plan()?.explanation;
        assert!(explanation.contains(words), "{line}: {explanation}");
        gradients.expect(executors, &expected, 1e-10)?;
    }
    Ok(())
}

fn short_forms_match(executors: &[Executor]) -> Result<()> {
    // Quotients at and beside a half, where a product with the reciprocal rounds the other way.
    let mut ties = Trial::new("steps_of x=40,256 step=40", DType::F32)?;
    let steps = ties.values("step").clone();
    for (at, x) in ties.values("x").iter_mut().enumerate() {
        *x = DType::F32.round((at as f64 % 256.0 - 127.5) * steps[at / 256]);
    }
    let quotients = ties.tensors[0].values.iter().enumerate();
    let rounded =
        quotients.map(|(at, &x)| (x as f32 / steps[at / 256] as f32).round_ties_even() as i32);
    ties.expect(executors, &[rounded.map(f64::from).collect()], 0.0)?;

    let mut ends = Trial::new("logistic x=64", DType::F32)?;
    let special = [
        f64::NEG_INFINITY,
        -200.0,
        -87.0,
        -30.0,
        0.0,
        30.0,
        200.0,
        f64::INFINITY,
        f64::NAN,
    ];
    ends.values("x")[..special.len()].copy_from_slice(&special);
    let expected = ends.run(Executor::Oracle)?;
    for &executor in executors {
        for (found, expected) in ends.run(executor)?[0].iter().zip(&expected[0]) {
            let is_close = (found - expected).abs() <= 1e-6 * expected;
            assert!(
                is_close || found.is_nan() && expected.is_nan(),
                "{found}, not {expected}, on {executor:?}"
            );
        }
    }
    Ok(())
}

/// A label's low 32 bits may be those of an index.
fn wide_labels_match(executors: &[Executor]) -> Result<()> {
    let mut trial = Trial::new("at_labels x=6,16 labels=6%16", DType::F32)?;
    let wrap = 2_f64.powi(32);
    *trial.values("labels") = vec![3.0, wrap + 3.0, 3.0 - wrap, -1.0, -(2_f64.powi(63)), 15.0];
    trial.values("x").fill(1.0);
    let expected = (0..6 * 16).map(|at| f64::from([3, 5 * 16 + 15].contains(&at)));
    trial.expect(executors, &[expected.collect()], 0.0)
}

/// Arrays of 32 and of 64 bits cross between the blocks, several behind one barrier.
fn clusters_match(executors: &[Executor]) -> Result<()> {
    for (op, dtype) in [
        ("less_the_best", DType::F32),
        ("less_the_best", DType::F64),
        ("less_the_best_of_any_rows", DType::F32),
    ] {
        let trial = Trial::new(&format!("{op} x=17,65536"), dtype)?;
        let source = &trial.plan()?.launches[0].source;
        assert!(
            source.contains("    await_array(2);") && !source.contains("__syncthreads"),
            "{source}"
        );
        match executors {
            [] => trial.compile()?,
            _ => trial.expect(executors, &trial.run(Executor::Cpu)?, 1e-6)?,
        }
    }
    Ok(())
}

#[test]
fn sums_that_are_written_apart_stay_apart() -> Result<()> {
    let mut trial = Trial::new("two_runs x=20000,25 counts=20000%25", DType::F32)?;
    trial.values("counts").fill(1.0);
    for (at, x) in trial.values("x").iter_mut().enumerate() {
        *x = if at % 25 == 0 { 2_f64.powi(24) } else { 1.0 };
    }
    trial.expect(
        &WITHOUT_GPU[1..2],
        &[vec![2_f64.powi(24) + 24.0; 20000]],
        0.0,
    )
}

#[test]
fn a_wide_label_is_no_index() -> Result<()> {
    wide_labels_match(&WITHOUT_GPU)
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_clusters() -> Result<()> {
    clusters_match(&[])
}

#[test]
fn one_launch_finishes_the_sums_between_two_passes() -> Result<()> {
    let trial = Trial::new("rectified_norm x=2000,64,1 gain=64", DType::F32)?.differentiated()?;
    let plan = trial.plan_for(1)?;
    let is_pass = |at: usize| plan.ratings[at].bytes >= 4.0 * 2000.0 * 64.0;
    let passes = Vec::from_iter((0..plan.launches.len()).filter(|&at| is_pass(at)));
    assert_eq!(passes, [0, 2, 4], "{}", plan.explanation);
    Ok(())
}

#[test]
fn a_sum_equals_the_greatest_of_its_kind() -> Result<()> {
    let trial = Trial::new("is_heaviest x=3000,70", DType::F32)?;
    for executor in [Executor::Interpreter(1), Executor::Interpreter(132)] {
        assert_eq!(trial.run(executor)?[0].iter().sum::<f64>(), 1.0);
    }
    Ok(())
}

#[test]
fn passes_over_a_large_tensor_take_turns_in_direction() -> Result<()> {
    let plan = Trial::new("channel_norm x=25000,128,1 gain=128", DType::F32)?.plan()?;
    let backwards = plan
        .launches
        .iter()
        .map(|launch| launch.source.contains("gridDim.x - 1"));
    let backwards = Vec::from_iter(backwards);
    assert_eq!(
        backwards.iter().position(|&turned| turned),
        Some(backwards.len() - 1)
    );
    Ok(())
}

#[test]
fn a_centred_sum_takes_one_pass() -> Result<()> {
    centred_sums_match(&WITHOUT_GPU[1..2])
}

#[test]
fn gradients_of_small_parameters() -> Result<()> {
    gradients_match(&WITHOUT_GPU[1..2])
}

#[test]
fn short_forms_of_functions() -> Result<()> {
    short_forms_match(&WITHOUT_GPU)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_passes() -> Result<()> {
    centred_sums_match(&ON_GPU[..1])?;
    gradients_match(&ON_GPU)?;
    wide_labels_match(&ON_GPU[..1])?;
    clusters_match(&ON_GPU[..1])?;
    short_forms_match(&ON_GPU)
}
