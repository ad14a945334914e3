use opforge_codegen::DType::{BF16, F16, F32, F64, I32, I64};
use opforge_codegen::ir::Value;

use super::harness::{Case, noise};

const SOFTMAX: &str = "fn softmax<T: Float>(x: [T; [R, D]]) -> [T; [R, D]] {
    |r, d| {
        let peak = max(0..D, |k| x[[r, k]]);
        (x[[r, d]] - peak).exp() / sum(0..D, |k| (x[[r, k]] - peak).exp())
    }
}";

#[test]
fn rows_are_normalised() {
    for (dtype, shape) in [
        (F32, [9, 601]),
        (F16, [70, 5]),
        (F64, [3, 45]),
        (BF16, [1, 9]),
    ] {
        Case::new(SOFTMAX)
            .reals(dtype, &shape)
            .check_with_gradients();
    }
}

#[test]
fn each_reduction_along_each_axis() {
    for reduction in ["sum", "max", "min", "argmax", "argmin"] {
        let text = format!(
            "fn f(x: [f32; [A, B, C]], n: [i32; [A, B, C]]) -> ([f32; [A]], [f32; [A, C]], [i64; [B]]) {{
                (
                    |a| {reduction}(0..B, 0..C, |b, c| x[[a, b, c]]) as real,
                    |a, c| {reduction}(0..B, |b| x[[a, b, c]]) as real,
                    |b| {reduction}(0..A, 0..C, |a, c| n[[a, b, c]]),
                )
            }}"
        );
        let text = if reduction.starts_with("arg") {
            text
        } else {
            text.replace(" as real", "")
        };
        for shape in [[3, 140, 11], [2, 3, 900]] {
            let case = Case::new(&text).f32(&shape);
            case.ints(I32, &shape, |at| (noise(3, at) * 99.0) as i64)
                .check();
        }
    }
}

#[test]
fn stencils_and_their_gradients() {
    let tap = "img.get([c, y * s + i - 1, x * s + j - 1])";
    for body in [
        format!("sum(0..3, 0..3, |i, j| w[[c, i, j]] * {tap}.unwrap_or(0.0))"),
        format!("max(0..3, 0..3, |i, j| {tap}.unwrap_or(NEG_INFINITY)) + w[[c, 0, 0]]"),
    ] {
        let text = format!(
            "fn f<T: Float>(img: [T; [C, H, W]], w: [T; [C, 3, 3]], s: usize) -> [T; [C, H / s, W / s]] {{
                |c, y, x| {body}
            }}"
        );
        for (dtype, stride) in [(F32, 1), (F32, 2), (F16, 1), (F64, 3)] {
            let case = Case::new(&text)
                .reals(dtype, &[2, 9, 26])
                .reals(dtype, &[2, 3, 3]);
            case.int(stride).check_with_gradients();
        }
    }
}

#[test]
fn padding_times_an_infinite_weight_is_nan() {
    let text = "fn f(x: [f32; [R, L]], w: [f32; [3]]) -> [f32; [R, L]] {
        |r, t| sum(0..3, 0..3, |i, j| w[[j]] * x.get([r + i - 1, t + j - 1]).unwrap_or(0.0))
    }";
    let weight = |at| Value::Real(if at == 0 { f64::INFINITY } else { 1.0 });
    let case = Case::new(text).tensor(F32, &[4, 20], |_| Value::Real(1.0));
    case.tensor(F32, &[3], weight).check();
}

#[test]
fn ranges_from_indices() {
    let bilinear = "fn f(img: [f32; [C, H, W]]) -> [f32; [C, 13, 31]] {
        |c, y, x| {
            let row = ((y as real + 0.5) * H as real / 13.0 - 0.5).max(0.0);
            let col = ((x as real + 0.5) * W as real / 31.0 - 0.5).max(0.0);
            let (top, left) = (row as i64, col as i64);
            sum(top..top + 2, left..left + 2, |i, j| {
                let weight = (1.0 - (row - i as real).abs()) * (1.0 - (col - j as real).abs());
                weight * img[[c, i.min(H - 1), j.min(W - 1)]]
            })
        }
    }";
    Case::new(bilinear).f32(&[2, 5, 12]).check_with_gradients();
    let running = "fn f(x: [f32; [R, L]]) -> ([f32; [R, L]], [f32; [R, L]]) {
        (|r, t| sum(0..t + 1, |k| x[[r, k]]), |r, t| max(t + 1..L, |k| x[[r, k]]))
    }";
    Case::new(running).f32(&[2, 150]).check();
}

#[test]
fn ranges_from_data_of_very_different_lengths() {
    let bags = "fn f(rows: [f32; [L, D]], ends: [i64; [M]]) -> [f32; [M - 1, D]] {
        |b, d| sum(ends[[b]]..ends[[b + 1]], |k| rows[[k, d]])
    }";
    let end = |at: usize| (at / 2 + if at > 40 { 500 } else { 0 }) as i64;
    for width in [1, 3, 20] {
        Case::new(bags)
            .f32(&[600, width])
            .ints(I64, &[100], end)
            .check();
    }
}

#[test]
fn the_first_of_equals_wins_and_nan_propagates() {
    let text = "fn f(x: [f32; [R, D]]) -> ([f32; [R]], [f32; [R]], [i64; [R]]) {
        (
            |r| 1.0 / max(0..D, |k| -x[[r, k]]),
            |r| 1.0 / min(0..D, |k| x[[r, k]]),
            |r| argmax(0..D, |k| x[[r, k]]),
        )
    }";
    for length in [50, 700, 9000] {
        let value = |at: usize| {
            Value::Real(match (at / length, at % length) {
                (0, 7) | (1, 33) => 0.0,
                (1, 7) | (0, 33) => -0.0,
                (2, 9 | 40) => f64::NAN,
                _ => 1.0,
            })
        };
        Case::new(text).tensor(F32, &[3, length], value).check();
    }
}

#[test]
fn long_sums_are_blocked() {
    let text = "fn f(x: [f32; [C]]) -> [f32; [C]] { |c| sum(0..1 << 25, |k| x[[c]]) }";
    let ones = Case::new(text).tensor(F32, &[1], |_| Value::Real(1.0));
    assert_eq!(ones.run().unwrap(), [[Value::Real(33_554_432.0)]]);
    let text = "fn f(x: [f32; [L]]) -> [f32; []] { || sum(0..1 << 15, 0..L, |r, k| x[[k]]) }";
    let ones = Case::new(text).tensor(F32, &[1025], |_| Value::Real(1.0));
    assert_eq!(ones.run().unwrap(), [[Value::Real(1025.0 * 32768.0)]]);
}

#[test]
fn a_sum_too_short_to_split_is_blocked_too() {
    // Added in order, each half is lost. Only those in the first block may be.
    let text = "fn f(x: [f32; [C]]) -> [f32; [C]] {
        |c| sum(0..1024, |k| if k == 0 { 16777216.0 } else { x[[c]] })
    }";
    let halves = Case::new(text).tensor(F32, &[1024], |_| Value::Real(0.5));
    for sum in &halves.run().unwrap()[0] {
        assert!(
            (448.0..=512.0).contains(&(sum.real() - 16_777_216.0)),
            "{sum:?}"
        );
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let text = "fn f(x: [f32; [R, C]]) -> ([f32; []], [f32; [C]], [f32; [C, C]]) {
        (
            || sum(0..R, 0..C, |r, c| x[[r, c]] / 3.0),
            |c| sum(0..R, |r| x[[r, c]] / 3.0),
            |a, b| sum(0..R, |r| (x[[r, a]] / 3.0) * x[[r, b]]),
        )
    }";
    let case = Case::new(text).f32(&[9001, 12]);
    let [one, five] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.unwrap().install(|| case.run().unwrap())
    });
    assert_eq!(one, five);
}
