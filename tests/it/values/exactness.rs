//! Results that the formula gives exactly.

use opforge::Result;
use opforge_codegen::DType::{self, BF16, F16, F32, F64};

use super::{Case, Executor, on_each_executor};

fn a_value_over_itself_is_one(executor: Executor) -> Result<()> {
    let values: Vec<f64> = (1..60).map(|at| f64::from(at) * 3.25).collect();
    for dtype in [F16, BF16, F32, F64] {
        for element in [
            "x[[r, d]] / y[[r, d]] - 1.0",
            "x[[r, d]] / y[[r, 0]] - 1.0",
            "(x[[r, d]] / max(0..D, |k| y[[r, k]])).ln()",
            "sum(0..D, |k| x[[r, k]]) / D as real - y[[r, d]]",
        ] {
            let source = format!(
                "fn f<T: Float>(x: [T; [R, D]], y: [T; [R, D]]) -> [T; [R, D]] {{ |r, d| {element} }}"
            );
            let rows: Vec<f64> = values.iter().flat_map(|&value| [value; 24]).collect();
            let shape = [values.len(), 24];
            let case = Case::new(&source)?.reals("x", dtype, &shape, &rows);
            let found = case.reals("y", dtype, &shape, &rows).run(executor)?;
            assert!(found[0].iter().all(|&x| x == 0.0), "{element} in {dtype}");
        }
    }
    Ok(())
}

fn a_cotangent_over_itself_is_one(executor: Executor) -> Result<()> {
    let source =
        "fn f<T: Float>(x: [T; [R, D]], s: [T; [R]]) -> [T; [R, D]] { |r, d| x[[r, d]] / s[[r]] }";
    let divisors: Vec<f64> = (1..=100).map(f64::from).collect();
    let rows: Vec<f64> = divisors.iter().flat_map(|&value| [value; 8]).collect();
    for dtype in [F32, F64] {
        let case = Case::new(source)?.reals("x", dtype, &[100, 8], &[1.0]);
        let case = case
            .reals("s", dtype, &[100], &divisors)
            .reals("", dtype, &[100, 8], &rows);
        assert_eq!(case.gradients(&["x"]).run(executor)?, [[1.0; 800]]);
    }
    Ok(())
}

/// Quotients of every size, and of zeros, infinities and NaN, by divisors that whole rows share.
fn shared_divisions_round_as_ieee_does(executor: Executor) -> Result<()> {
    let special = [
        0.0,
        -0.0,
        f32::INFINITY,
        -f32::INFINITY,
        f32::NAN,
        f32::MAX,
        1e-42,
        1.0,
    ];
    let floats = |step: usize| -> Vec<f32> {
        let spread = (0..=u32::MAX).step_by(step).map(f32::from_bits);
        special.into_iter().chain(spread).collect()
    };
    let (tops, bottoms) = (floats(35_791_399), floats(76_695_851));
    let wide = |values: &[f32]| values.iter().map(|&x| x.into()).collect::<Vec<f64>>();
    let source =
        "fn f(x: [f32; [R, D]], s: [f32; [R]]) -> [f32; [R, D]] { |r, d| x[[r, d]] / s[[r]] }";
    let case = Case::new(source)?.reals("x", F32, &[bottoms.len(), tops.len()], &wide(&tops));
    let case = case.reals("s", F32, &[bottoms.len()], &wide(&bottoms));
    assert!(case.plan()?.launches[0].source.contains("= shared_div("));
    for (at, &found) in case.run(executor)?[0].iter().enumerate() {
        let (a, b) = (tops[at % tops.len()], bottoms[at / tops.len()]);
        let units = (found as f32).to_bits().abs_diff((a / b).to_bits());
        let is_right = match a / b {
            expected if expected.is_nan() => found.is_nan(),
            expected => units <= u32::from(expected.abs() < 1e-30 && a != 0.0),
        };
        assert!(is_right, "{a:e} / {b:e} gave {found:e}");
    }
    Ok(())
}

/// Values a hair to either side of each tie, among the largest, ordinary and subnormal elements.
fn narrowing_rounds_once(executor: Executor) -> Result<()> {
    let steps = |dtype: DType| -> Vec<[f64; 2]> {
        let (last, decode): (u16, fn(u16) -> f64) = match dtype {
            F16 => (0x7bff, |bits| opforge::f16::from_bits(bits).into()),
            _ => (0x7f7f, |bits| opforge::bf16::from_bits(bits).into()),
        };
        let some = (0..last).step_by(97).chain([last - 1]);
        some.map(|bits| [decode(bits), decode(bits + 1)]).collect()
    };
    for dtype in [F16, BF16] {
        let (mut values, mut expected) = (Vec::new(), Vec::new());
        for [low, high] in steps(dtype) {
            let tie = (low + high) / 2.0;
            values.extend([tie.next_down(), tie.next_up(), -tie.next_up()]);
            expected.extend([low, high, -high]);
        }
        values.extend([1e300, -1e-300]);
        expected.extend([f64::INFINITY, 0.0]);
        for body in [
            format!("[{dtype}; [L]] {{ |i| x[[i]] }}"),
            format!("[f64; [L]] {{ let y: [{dtype}; [L]] = |i| x[[i]]; |i| y[[i]] }}"),
        ] {
            let case = Case::new(&format!("fn f(x: [f64; [L]]) -> {body}"))?;
            let case = case.reals("x", F64, &[values.len()], &values);
            assert!(case.run(executor)?[0] == expected, "{body}");
        }
    }
    Ok(())
}

on_each_executor! {
    a_value_over_itself_is_one, a_cotangent_over_itself_is_one, shared_divisions_round_as_ieee_does,
    narrowing_rounds_once,
}
