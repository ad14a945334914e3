//! Bools, 16-bit integers and 8-bit floats as elements.

use opforge::text::Op;
use opforge::{Device, Result, Tensor, ViewMut, f8e4m3, f8e5m2, op, ops};
use opforge_codegen::DType::{self, BF16, Bool, F8E4M3, F8E5M2, F32, F64, I16, U16};

use super::{Case, Executor, assert_close, on_each_executor, within};

/// The finite values from zero up, in the order of their encodings.
fn ladder(dtype: DType) -> Vec<f64> {
    let (digits, bias, count) = if dtype == F8E4M3 {
        (3, 7, 0x7f)
    } else {
        (2, 15, 0x7c)
    };
    let value = |code: i32| {
        let (exponent, fraction) = (code >> digits, code % (1 << digits));
        let whole = fraction + (exponent.min(1) << digits);
        f64::from(whole) * 2_f64.powi(exponent.max(1) - bias - digits)
    };
    (0..count).map(value).collect()
}

/// Each value, each tie between two and both its neighbours, with what it must give.
fn roundings(dtype: DType, from: DType) -> (Vec<f64>, Vec<f64>) {
    let (ladder, nudge) = (ladder(dtype), if from == F32 { 2e-7 } else { 3e-16 });
    let greatest = ladder[ladder.len() - 1];
    let mut pairs = vec![
        (1.2 * greatest, greatest),
        (f64::INFINITY, greatest),
        (1e-30, 0.0),
    ];
    for (code, step) in ladder.windows(2).enumerate() {
        let tie = (step[0] + step[1]) / 2.0;
        pairs.extend([(step[0], step[0]), (tie, step[code % 2])]);
        pairs.extend([
            (tie * (1.0 - nudge), step[0]),
            (tie * (1.0 + nudge), step[1]),
        ]);
    }
    pairs
        .iter()
        .flat_map(|&(x, y)| [(x, y), (-x, -y)])
        .chain([(f64::NAN, f64::NAN)])
        .unzip()
}

fn through(dtype: DType, from: DType) -> Result<Case> {
    let case = Case::new(&format!(
        "fn f<T: Float>(x: [T; [L]]) -> ([{dtype}; [L]], [T; [L]]) {{ (|i| x[[i]], |i| x[[i]] as {dtype}) }}"
    ))?;
    let values = roundings(dtype, from).0;
    Ok(case.reals("x", from, &[values.len()], &values))
}

fn eight_bits_round_to_even_and_saturate(executor: Executor) -> Result<()> {
    for (dtype, from) in [(F8E4M3, F32), (F8E4M3, F64), (F8E5M2, F32), (F8E5M2, F64)] {
        for found in through(dtype, from)?.run(executor)? {
            let (values, expected) = roundings(dtype, from);
            for ((value, expected), found) in values.iter().zip(expected).zip(found) {
                assert_eq!(
                    format!("{found:?}"),
                    format!("{expected:?}"),
                    "{value:e} as {dtype}"
                );
            }
        }
    }
    Ok(())
}

const PRODUCT: &str = "fn f<T: Float>(x: [T; [M, K]], w: [f8e4m3; [N, K]]) -> [T; [M, N]] {
    |m, n| sum(0..K, |k| x[[m, k]] as f8e5m2 * w[[n, k]])
}";

fn product(dtype: DType) -> Result<Case> {
    let case = Case::new(PRODUCT)?.reals("x", dtype, &[70, 96], &[0.3, -1.1, 2.0, 0.7, -0.05]);
    Ok(case.reals("w", F8E4M3, &[40, 96], &within(3.0)))
}

fn products_and_gradients_take_eight_bits(executor: Executor) -> Result<()> {
    let gradient = |dtype| -> Result<Case> {
        Ok(product(dtype)?
            .reals("", dtype, &[70, 40], &[1.0, -0.5, 0.25])
            .gradients(&["x", "w"]))
    };
    for case in [&product as &dyn Fn(DType) -> Result<Case>, &gradient] {
        let expected = case(F64)?.run(Executor::Cpu)?;
        assert_close(&case(BF16)?.run(executor)?, &expected, 1e-2, "bf16");
        assert_close(&case(F32)?.run(executor)?, &expected, 1e-6, "f32");
    }
    Ok(())
}

fn shorts() -> Result<Case> {
    let case = Case::new(
        "fn f(a: [i16; [L]], b: [u16; [L]]) -> ([u16; [L]], [i16; [L]], [i64; [L]]) {
            (|i| a[[i]], |i| b[[i]] + 1, |i| a[[i]] + b[[i]] as i16)
        }",
    )?;
    Ok(case
        .ints("a", I16, &[-1, -32768, 32767, 5])
        .ints("b", U16, &[65535, 32767, 0, 40000]))
}

fn sixteen_bits_wrap(executor: Executor) -> Result<()> {
    let expected = [
        [65535.0, 32768.0, 32767.0, 5.0],
        [0.0, -32768.0, 1.0, -25535.0],
        [-2.0, -1.0, 32767.0, -25531.0],
    ];
    assert_eq!(shorts()?.run(executor)?, expected);
    Ok(())
}

fn bools() -> Result<Case> {
    let case = Case::new(
        "fn f(on: [bool; [L]]) -> ([bool; [L]], [f32; [L]]) {
            let flipped: [bool; [L]] = opforge::ops::flip(on, 0);
            (|i| on[[i]] && on.get([i + 1]).unwrap_or(true), |i| flipped[[i]] as real)
        }",
    )?;
    Ok(case.ints("on", Bool, &[1, 2, 0, 0, 255]))
}

fn any_byte_but_zero_is_true(executor: Executor) -> Result<()> {
    assert_eq!(
        bools()?.run(executor)?,
        [[1.0, 0.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, 1.0, 1.0]]
    );
    Ok(())
}

on_each_executor!(
    eight_bits_round_to_even_and_saturate,
    products_and_gradients_take_eight_bits,
    sixteen_bits_wrap,
    any_byte_but_zero_is_true,
);

#[op]
fn positive(x: [f8e4m3; [L]]) -> [bool; [L]] {
    |i| x[[i]] > 0.0
}

#[op]
fn chosen(on: [bool; [L]], x: [i16; [L]], otherwise: u16) -> [f8e5m2; [L]] {
    |i| (if on[[i]] { x[[i]] } else { otherwise }) as real
}

#[test]
fn rust_has_tensors_of_each() -> Result<()> {
    let cpu = &Device::cpu();
    let x = Tensor::from_slice(cpu, &[0.5, -2.0, 1e-9].map(f8e4m3::from_f32), &[3])?;
    let mut on = positive(&x)?;
    assert_eq!(ops::flip(&on, 0)?.to_vec()?, [false, false, true]);
    let y = chosen(&on, &Tensor::from_slice(cpu, &[-9, 1, 2], &[3])?, 65535)?.to_vec()?;
    assert_eq!(
        Vec::from_iter(y.into_iter().map(f8e5m2::to_f32)),
        [-8.0, 57344.0, 57344.0]
    );

    let refusal = positive::call(&x).add_into(&mut on).unwrap_err();
    assert!(refusal.to_string().contains("bools cannot be added"));
    assert!(ViewMut::from_slice(&mut [true], &[1]).is_err());
    Ok(())
}

#[test]
fn what_is_no_number_is_refused() -> Result<()> {
    for (source, words) in [
        (
            "fn f(x: [bool; [L]]) -> [i64; [L]] { |i| x[[i]] + 1 }",
            "found a bool",
        ),
        (
            "fn f(x: [u8; [L]]) -> [bool; [L]] { |i| x[[i]] as bool }",
            "x != 0",
        ),
        ("fn f(x: [u8; [L]]) -> [bool; [L]] { x }", "expected a bool"),
        (
            "fn f(x: [u8; [L]]) -> [bool; [2]] { scatter_sum(0..L, |i| ([x[[i]]], true)) }",
            "bools cannot",
        ),
        (
            "fn f(x: [bool; [L]]) -> [f32; [L]] { opforge::ops::softmax(x, 0) }",
            "argument 1",
        ),
    ] {
        let refusal = Op::parse(&format!("#[op] {source}"), "f").unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    let relu = Case::new("fn f<T: Float>(x: [T; [L]]) -> [T; [L]] { |i| x[[i]].max(0.0) }")?;
    let count = Case::new("fn f<I: Int>(x: [I; [L]]) -> [I; [L]] { |i| x[[i]] + 1 }")?;
    let moved = Case::new("fn f(x: [bool; [L]]) -> [u8; [L]] { opforge::ops::flip(x, 0) }")?;
    for (case, words) in [
        (relu.reals("x", F8E4M3, &[1], &[1.0]), "f8e4m3"),
        (count.ints("x", Bool, &[1]), "bool"),
        (moved.ints("x", Bool, &[1]), "is bool, but is declared u8"),
    ] {
        let refusal = case.outcome(Executor::Cpu)?.unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_type() -> Result<()> {
    use opforge::__private::runtime::cuda::Nvrtc;
    for case in [
        through(F8E4M3, F32),
        through(F8E5M2, F64),
        product(BF16),
        shorts(),
        bools(),
    ] {
        for launch in case?.plan()?.launches {
            Nvrtc::get()?.image(&launch, 90)?;
        }
    }
    Ok(())
}
