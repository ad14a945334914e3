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
    short_forms_match(&ON_GPU)
}
