//! Methods, casts and quantifiers at the corners of their domains, beside Rust's own.

use opforge::Result;
use opforge::text::Op;
use opforge_codegen::DType::{self, BF16, F16, F32, F64, I8, I64};

use super::{Case, Executor, assert_close, on_each_executor};

const CORNERS: [f64; 13] = [
    0.0,
    -0.0,
    0.5,
    -0.75,
    1.0,
    -1.0,
    3.0,
    -7.25,
    1e-30,
    -1e30,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

fn of_pairs(element: &str, dtype: DType, x: &[f64], y: &[f64]) -> Result<Case> {
    let case = Case::new(&format!(
        "fn f<T: Float>(x: [T; [L]], y: [T; [L]]) -> [T; [L]] {{
            |i| {{ let (a, b) = (x[[i]], y[[i]]); {element} }}
        }}"
    ))?;
    Ok(case
        .reals("x", dtype, &[x.len()], x)
        .reals("y", dtype, &[x.len()], y))
}

type Meaning = fn(f64, f64) -> f64;

fn with_divisors_sign(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
        rest + b
    } else {
        rest
    }
}

/// Those with derivatives.
const SMOOTH: [(&str, Meaning); 13] = [
    ("a.tan()", |a, _| a.tan()),
    ("a.asin()", |a, _| a.asin()),
    ("a.acos()", |a, _| a.acos()),
    ("a.atan()", |a, _| a.atan()),
    ("a.sinh()", |a, _| a.sinh()),
    ("a.cosh()", |a, _| a.cosh()),
    ("a.abs().log2()", |a, _| a.abs().log2()),
    ("a.abs().log10()", |a, _| a.abs().log10()),
    ("a.exp2()", |a, _| a.exp2()),
    ("a.recip()", |a, _| a.recip()),
    ("a.atan2(b)", f64::atan2),
    ("a.hypot(b)", f64::hypot),
    ("a % b", with_divisors_sign),
];

const STEPS: [(&str, Meaning); 6] = [
    ("a.trunc()", |a, _| a.trunc()),
    ("a.signum()", |a, _| a.signum()),
    ("a.is_finite() as real", |a, _| a.is_finite().into()),
    ("a.is_infinite() as T", |a, _| a.is_infinite().into()),
    ("a.atan() as f16", |a, _| F16.round(a.atan())),
    ("a.atan() as bf16", |a, _| BF16.round(a.atan())),
];

fn corners_are_as_in_rust(executor: Executor) -> Result<()> {
    for (dtype, error) in [(F32, 1e-6), (F64, 1e-15)] {
        let corners = CORNERS.map(|x| dtype.round(x));
        let (x, y) = (corners.map(|x| [x; 13]).concat(), [corners; 13].concat());
        for (element, meaning) in SMOOTH.into_iter().chain(STEPS) {
            let found = of_pairs(element, dtype, &x, &y)?.run(executor)?;
            for ((&a, &b), found) in x.iter().zip(&y).zip(&found[0]) {
                let expected = dtype.round(meaning(a, b));
                let agrees = match expected {
                    _ if expected.is_nan() => found.is_nan(),
                    _ if expected.is_normal() => (found / expected - 1.0).abs() <= error,
                    _ => found.to_bits() == expected.to_bits(),
                };
                assert!(agrees, "{element} of {a:e}, {b:e} in {dtype} is {found:e}");
            }
        }
    }
    Ok(())
}

fn gradients_are_slopes(executor: Executor) -> Result<()> {
    let (x, y) = ([0.9, -0.7, 0.45, -0.85], [0.4, 0.3, -0.2, -1.5]);
    for (element, meaning) in SMOOTH {
        let case = of_pairs(&format!("b + ({element})"), F64, &x, &y)?.reals("", F64, &[4], &[1.0]);
        let slopes = [(1e-6, 0.0), (0.0, 1e-6)].map(|(along_a, along_b)| {
            let rise = |(a, b): (f64, f64)| {
                2.0 * along_b + meaning(a + along_a, b + along_b)
                    - meaning(a - along_a, b - along_b)
            };
            Vec::from_iter(x.into_iter().zip(y).map(|pair| rise(pair) / 2e-6))
        });
        assert_close(
            &case.gradients(&["x", "y"]).run(executor)?,
            &slopes,
            1e-8,
            element,
        );
    }
    Ok(())
}

fn arcs_curve_next_to_zero(executor: Executor) -> Result<()> {
    let case = Case::new(
        "fn f(x: [f32; [L]], ones: [f32; [L]]) -> [f32; [L]] {
            let y: [f32; [L]] = |i| x[[i]].asin() - x[[i]].acos();
            vjp(y, x, ones)
        }",
    )?;
    let case = case
        .reals("x", F32, &[1], &[1e-20])
        .reals("ones", F32, &[1], &[1.0])
        .reals("", F32, &[1], &[1.0]);
    assert_close(
        &case.gradients(&["x"]).run(executor)?,
        &[vec![2e-20]],
        1e-6,
        "curvature",
    );
    Ok(())
}

/// The squares of these overflow and underflow.
fn polar_gradients_keep_their_range(executor: Executor) -> Result<()> {
    for scale in [1e30, 1e-30] {
        let (x, y) = ([3.0 * scale, 0.0], [4.0 * scale, 0.0]);
        for (element, slopes) in [
            ("a.hypot(b)", [0.6, 0.8]),
            ("a.atan2(b)", [0.16 / scale, -0.12 / scale]),
        ] {
            let case = of_pairs(element, F32, &x, &y)?.reals("", F32, &[2], &[1.0]);
            let found = case.gradients(&["x", "y"]).run(executor)?;
            assert_close(&found, &slopes.map(|slope| vec![slope, 0.0]), 1e-6, element);
        }
    }
    Ok(())
}

fn a_cast_goes_through_the_calls_type(executor: Executor) -> Result<()> {
    let case = Case::new(
        "fn f<T: Float, I: Int>(x: [T; [L]], n: [I; [L]]) -> ([f32; [L]], [f32; [L]]) {
            (|i| (x[[i]] / 3.0) as T, |i| (n[[i]] * 3) as I as real)
        }",
    )?;
    let case = case.reals("x", BF16, &[1], &[1.0]).ints("n", I8, &[100]);
    assert_eq!(case.run(executor)?, [[0.333984375], [44.0]]);
    Ok(())
}

fn quantifiers_hold_as_in_rust(executor: Executor) -> Result<()> {
    let case = Case::new(
        "fn f(x: [i64; [L]]) -> ([f32; [L]], [f32; [L]]) {
            (|i| any(0..i, |j| x[[j]] > 5) as real, |i| all(0..i, 0..2, |j, k| x[[j + k]] > 0) as real)
        }",
    )?;
    let found = case.ints("x", I64, &[1, 2, 9, 0, 4]).run(executor)?;
    assert_eq!(
        found,
        [[0.0, 0.0, 0.0, 1.0, 1.0], [1.0, 1.0, 1.0, 0.0, 0.0]]
    );
    Ok(())
}

#[test]
fn a_users_own_any_and_all_win() -> Result<()> {
    let source = "
        #[op] fn any(a: i64, b: i64) -> i64 { a + b }
        #[op] fn f(x: [i64; [L]]) -> [f32; [L]] { let all = |a| 2 * a; |i| all(any(x[[i]], 1)) as real }";
    let case = Case::of(Op::parse(source, "f")?).ints("x", I64, &[3]);
    assert_eq!(case.run(Executor::Cpu)?, [[8.0]]);
    Ok(())
}

/// The bounds are five standard deviations.
fn random_numbers_are_even_and_unrelated(executor: Executor) -> Result<()> {
    const COUNT: usize = 4096;
    let case = Case::new(&format!(
        "fn f(seeds: [i64; [S]]) -> [f32; [S, {COUNT}]] {{ |s, i| opforge::ops::random(seeds[[s]], i - 9) }}"
    ))?;
    let case = case.ints("seeds", I64, &[0, 1, 2, i64::MIN, -1]);
    let found = case.run(executor)?.concat();
    assert_eq!(found, case.run(Executor::Cpu)?.concat());
    let mut bins = [0_i32; 20];
    found.iter().for_each(|x| bins[(x * 20.0) as usize] += 1);
    assert!(
        bins.iter().all(|count| (count - 1024).abs() < 156),
        "{bins:?}"
    );
    for lag in [1, 2, 64, COUNT - 1, COUNT, COUNT + 1, 2 * COUNT] {
        let pairs = found.iter().zip(&found[lag..]);
        let bound = 5.0 * (pairs.len() as f64).sqrt() / 12.0;
        let covariance: f64 = pairs.map(|(a, b)| (a - 0.5) * (b - 0.5)).sum();
        assert!(covariance.abs() < bound, "{covariance} at {lag}");
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_method() -> Result<()> {
    use opforge::__private::runtime::cuda::Nvrtc;
    let elements = SMOOTH
        .into_iter()
        .chain(STEPS)
        .map(|(element, _)| format!("({element})"));
    let total = Vec::from_iter(elements).join(" + ");
    for dtype in [F16, F32, F64] {
        for launch in of_pairs(&total, dtype, &CORNERS, &CORNERS)?
            .plan()?
            .launches
        {
            Nvrtc::get()?.image(&launch, 90)?;
        }
    }
    Ok(())
}

on_each_executor!(
    corners_are_as_in_rust,
    gradients_are_slopes,
    arcs_curve_next_to_zero,
    polar_gradients_keep_their_range,
    a_cast_goes_through_the_calls_type,
    quantifiers_hold_as_in_rust,
    random_numbers_are_even_and_unrelated,
);
