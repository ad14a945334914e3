//! Values and gradients near the ends of a type's range.

use opforge::Result;
use opforge_codegen::DType::{BF16, F32, F64, I64};

use super::{Case, Executor, around, assert_close, on_each_executor, within};

const ROWS: [usize; 2] = [3, 12];

/// An op from one matrix to another, with `element` at `[r, d]`, or its `order`-th derivative.
fn of_rows(element: &str, order: usize) -> Result<Case> {
    let derivative = |n: usize| format!("let y{}: [T; [R, D]] = vjp(y{n}, x, g);", n + 1);
    let derivatives: String = (0..order).map(derivative).collect();
    Case::new(&format!(
        "fn f<T: Float>(x: [T; [R, D]], g: [T; [R, D]]) -> [T; [R, D]] {{
            let y0: [T; [R, D]] = |r, d| {element}; {derivatives} y{order}
        }}"
    ))
}

#[track_caller]
fn assert_as_in_f64(case: Case, executor: Executor, tolerance: f64, context: &str) -> Result<()> {
    let found = case.run(executor)?;
    assert_close(
        &found,
        &case.widened().run(Executor::Cpu)?,
        tolerance,
        context,
    );
    Ok(())
}

const SHARE: &str = "x[[r, d]] / sum(0..D, |k| x[[r, k]])";
const UNIT: &str = "x[[r, d]] / sum(0..D, |k| x[[r, k]].powi(2)).sqrt()";
const SOFTMAX: &str = "x[[r, d]].exp() / sum(0..D, |k| x[[r, k]].exp())";

fn shared_divisors(executor: Executor) -> Result<()> {
    let cases: [(_, usize, &[_]); 8] = [
        (
            SHARE,
            1,
            &[
                (1e22, 1.0),
                (1e-22, 1.0),
                (1e30, 1e20),
                (1e-30, 1e-20),
                (1e36, 1e4),
            ],
        ),
        (SHARE, 2, &[(1e15, 1.0), (1e-15, 1.0)]),
        (
            UNIT,
            1,
            &[(1e17, 1.0), (1e-17, 1.0), (1e17, 1e30), (1e-17, 1e-30)],
        ),
        (
            "x[[r, d]] / x[[r, 0]] / x[[r, 1]]",
            1,
            &[(1e15, 1e30), (1e-15, 1.0)],
        ),
        (
            "x[[r, d]] / max(0..D, |k| x[[r, k]])",
            1,
            &[(1e25, 1.0), (1e-25, 1.0)],
        ),
        ("(x[[r, d]] * 1e-30) / x[[r, 0]] * 1e30", 1, &[(1.0, 1e-20)]),
        ("1.0 / x[[r, d]]", 2, &[(1e-15, 1e-15), (1e15, 1e15)]),
        // The divisor has no reciprocal.
        ("x[[r, d]] / detach(x[[r, 0]])", 1, &[(1e-40, 1e-10)]),
    ];
    for (element, order, scales) in cases {
        for &(x, g) in scales {
            let case = of_rows(element, order)?.reals("x", F32, &ROWS, &around(x));
            let case = case.reals("g", F32, &ROWS, &within(g));
            assert_as_in_f64(case, executor, 1e-5, &format!("{element} at {x:e}, {g:e}"))?;
        }
    }
    for (dtype, tolerance) in [(F32, 1e-5), (BF16, 1e-2)] {
        for (centre, g) in [(-80.0, 1e-9), (-50.0, 1.0), (55.0, 1.0), (80.0, 65536.0)] {
            let x: Vec<f64> = within(2.0).iter().map(|x| x + centre).collect();
            let case = of_rows(SOFTMAX, 1)?.reals("x", dtype, &ROWS, &x);
            let case = case.reals("g", dtype, &ROWS, &within(g));
            assert_as_in_f64(case, executor, tolerance, &format!("softmax at {centre}"))?;
        }
    }
    Ok(())
}

/// A share does not depend on the scale, so its gradient goes as the scale's reciprocal.
fn shared_divisors_in_f64(executor: Executor) -> Result<()> {
    let gradient = |scale: f64| -> Result<Vec<Vec<f64>>> {
        let case = of_rows(SHARE, 1)?.reals("x", F64, &ROWS, &around(scale));
        let found = case.reals("g", F64, &ROWS, &within(1.0)).run(executor)?;
        Ok(vec![found[0].iter().map(|x| x * scale).collect()])
    };
    for scale in [1e-290, 1e-160, 1e160, 1e290] {
        assert_close(
            &gradient(scale)?,
            &gradient(1.0)?,
            1e-13,
            &format!("{scale:e}"),
        );
    }
    Ok(())
}

fn powers(executor: Executor) -> Result<()> {
    let cases: [(i32, usize, &[f64]); 8] = [
        (-1, 1, &[1e-18, 1e18]),
        (-2, 1, &[1e-11, 1e11, -1e11]),
        (-2, 2, &[1e-8, 1e8]),
        (-3, 0, &[1e-12, -1e13]),
        (-3, 1, &[1e-8, 1e8]),
        (-7, 1, &[1e-4, -1e4]),
        (-16, 1, &[1e-2, 1e2]),
        (5, 2, &[1e-7, 1e7]),
    ];
    for (power, order, scales) in cases {
        for &scale in scales {
            let case = of_rows(&format!("x[[r, d]].powi({power})"), order)?;
            let case = case.reals("x", F32, &[1, 23], &around(scale));
            let found = case.reals("g", F32, &[1, 23], &[1.0]).run(executor)?;
            let factor: i32 = (0..order as i32).map(|step| power - step).product();
            let slope = |&x: &f64| f64::from(factor) * F32.round(x).powi(power - order as i32);
            let expected = around(scale).iter().map(slope).collect();
            let context = format!("derivative {order} of power {power} at {scale:e}");
            assert_close(&found, &[expected], 1e-5, &context);
        }
    }
    let case = of_rows("x[[r, d]].powi(-2)", 1)?;
    let case = case.reals("x", F32, &[1, 3], &[0.0, -0.0, f64::INFINITY]);
    let found = case.reals("g", F32, &[1, 3], &[1.0]).run(executor)?;
    assert_eq!(found, [[f64::NEG_INFINITY, f64::INFINITY, 0.0]]);
    Ok(())
}

/// A large cotangent meets a small slope, and must not overflow before it does.
fn slopes_come_first(executor: Executor) -> Result<()> {
    let cases = [
        ("x[[r, d]] * x[[r, d]]", 1e-3, 3e38),
        ("x[[r, d]].erf()", 1.0, 3.3e38),
        ("x[[r, d]].powf(7.5)", 1e-2, 3e38),
        (
            "detach(x[[r, 0]] * 0.0 + 1.01).powf(x[[r, d]])",
            100.0,
            1e38,
        ),
        ("1e-30 / x[[r, d]]", 1e-10, 1e30),
    ];
    for (element, x, g) in cases {
        let case = of_rows(element, 1)?.reals("x", F32, &ROWS, &around(x));
        assert_as_in_f64(
            case.reals("g", F32, &ROWS, &[g, -g]),
            executor,
            1e-5,
            element,
        )?;
    }
    Ok(())
}

fn factors_of_sums(executor: Executor) -> Result<()> {
    let window = "sum(0..9, |k| x.get([r, d + k]).unwrap_or(0.0)) / 9.0";
    let case = of_rows(window, 1)?.reals("x", F32, &ROWS, &[1.0]);
    assert_as_in_f64(
        case.reals("g", F32, &ROWS, &around(1.5e38)),
        executor,
        1e-5,
        window,
    )?;

    // The interpreter leaves matrix products to the oracle, which is slow.
    let square = [if executor == Executor::Interpreter {
        6
    } else {
        40
    }; 2];
    for (term, [x, w, s, g]) in [
        (
            "sum(0..D, |k| x[[r, k]] * w[[k, d]]) * s[[]]",
            [1e15, 1e15, 1e-25, 1e30],
        ),
        (
            "sum(0..D, |k| x[[r, k]] * w[[k, d]]) / s[[]]",
            [1e-15, 1e-15, 1e-25, 1e-30],
        ),
        (
            "sum(0..D, |k| x[[r, k]] * s[[]] * w[[k, d]])",
            [1e25, 1e25, 1e-25, 1.0],
        ),
    ] {
        let source = format!(
            "fn f<T: Float>(x: [T; [D, D]], w: [T; [D, D]], s: [T; []]) -> [T; [D, D]] {{ |r, d| {term} }}"
        );
        let case = Case::new(&source)?.reals("x", F32, &square, &within(x));
        let case = case
            .reals("w", F32, &square, &around(w))
            .reals("s", F32, &[], &[s]);
        assert_as_in_f64(case.clone(), executor, 1e-5, term)?;
        let case = case.reals("", F32, &square, &within(g)).gradients(&["x"]);
        assert_as_in_f64(case, executor, 1e-5, term)?;
    }
    Ok(())
}

fn weights_of_lookups(executor: Executor) -> Result<()> {
    for (element, a, b, g) in [
        ("x[[ids[[k]], d]] * a[[k]] * b[[k]]", 1e25, 1e25, 1e-30),
        ("x[[ids[[k]], d]] / a[[k]] / b[[k]]", 1e25, 1e25, 1e30),
    ] {
        let source = format!(
            "fn f<T: Float>(x: [T; [V, D]], ids: [i64; [K]], a: [T; [K]], b: [T; [K]]) -> [T; [K, D]] {{
                |k, d| {element}
            }}"
        );
        let ids: Vec<i64> = (0..100).map(|at| at * at % 7).collect();
        let case = Case::new(&source)?
            .reals("x", F32, &[7, 8], &[1.0])
            .ints("ids", I64, &ids);
        let case = case
            .reals("a", F32, &[100], &around(a))
            .reals("b", F32, &[100], &around(b));
        let case = case.reals("", F32, &[100, 8], &within(g)).gradients(&["x"]);
        assert_as_in_f64(case, executor, 1e-5, element)?;
    }
    Ok(())
}

on_each_executor! {
    shared_divisors, shared_divisors_in_f64, powers, slopes_come_first, factors_of_sums, weights_of_lookups,
}
