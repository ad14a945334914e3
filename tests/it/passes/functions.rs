//! The GPU's short forms of functions, against the exact ones.

use opforge::Result;
use opforge_codegen::DType;

use crate::trial::{Executor, Trial};

const POINTS: usize = 1 << 16;
const SPECIAL: [f64; 9] = [
    f64::NEG_INFINITY,
    -1e30,
    -0.0,
    0.0,
    1e-40,
    1e30,
    3e38,
    f64::INFINITY,
    f64::NAN,
];

/// Runs an op on points that crowd near zero and reach ±`reach`. `error` gives what is allowed at an exact value.
fn check<const N: usize>(
    op: &str,
    reach: f64,
    exact: [fn(f64) -> f64; N],
    error: [fn(f64) -> f64; N],
) -> Result<()> {
    let mut trial = Trial::new(&format!("{op} x={POINTS}"), DType::F32)?;
    let x = trial.values("x");
    x.iter_mut().for_each(|x| *x = x.powi(3) * reach);
    x[..SPECIAL.len()].copy_from_slice(&SPECIAL);
    x.iter_mut().for_each(|x| *x = DType::F32.round(*x));
    let x = x.clone();
    for (result, found) in trial.run(Executor::Gpu(132))?.iter().enumerate() {
        for (&x, &found) in x.iter().zip(found) {
            let expected = exact[result](x);
            let is_close = (found - expected).abs() <= error[result](expected);
            let overflows = found == f64::INFINITY && expected > 3.38e38;
            assert!(
                is_close || overflows || found.is_nan() && expected.is_nan(),
                "result {result} of {op} at {x} is {found}, not {expected}"
            );
        }
    }
    Ok(())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_activations_are_within_a_few_units() -> Result<()> {
    const UNIT: f64 = f32::EPSILON as f64;
    let exact = [sigmoid, |x| 1.0 + libm::erf(x), |x: f64| 1.0 + x.tanh()];
    check(
        "activations",
        110.0,
        exact,
        [|y| 3.0 * UNIT * y + 1e-38, |_| 2.0 * UNIT, |_| 2.0 * UNIT],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_softplus_is_within_a_few_units() -> Result<()> {
    let error = |y: f64| 3.0 * f32::EPSILON as f64 * y + 3e-45;
    check(
        "soft_corner",
        110.0,
        [|x| (-x.abs()).exp().ln_1p()],
        [error],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_quick_functions_round_to_16_bits() -> Result<()> {
    let half_a_unit = |y: f64| 1.01 / 256.0 * y.min(f64::MAX) + 1e-38;
    check(
        "narrow_functions",
        110.0,
        [sigmoid, f64::exp, |x| x.powf(-0.75)],
        [half_a_unit; 3],
    )
}

#[test]
fn functions_that_are_added_to_one_take_short_forms() -> Result<()> {
    for (op, forms) in [
        ("activations", ["erf_beside_one", "tanh_beside_one"]),
        ("narrow_functions", ["quick_sigmoid", "quick_pow"]),
        ("soft_corner", ["expf", "ln_1p_of_fraction"]),
    ] {
        let launches = Trial::new(&format!("{op} x=64"), DType::F32)?
            .plan()?
            .launches;
        let source: String = launches.iter().map(|launch| &*launch.source).collect();
        assert!(
            forms
                .iter()
                .all(|form| source.contains(&format!("= {form}("))),
            "{source}"
        );
    }
    Ok(())
}
