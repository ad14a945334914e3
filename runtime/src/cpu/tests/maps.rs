use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::DType::{self, BF16, F16, F32, F64, I8, I32, I64, U8, U32};
use opforge_codegen::ir::{Graph, Program, RealOp, Source, Value};

use super::harness::{Case, noise, strided};
use crate::cpu::{Executable, Failure, Request};

#[test]
fn windows_are_clipped_at_every_stride() {
    let unfold = "fn unfold<T: Float>(img: [T; [C, H, W]], s: usize, fill: f64)
        -> [T; [C * 9, OH * OW]] {
        let (k, OH, OW) = (3, (H - 1) / s + 1, (W - 1) / s + 1);
        |(c, i, j): (C, k, k), (y, x): (OH, OW)| {
            img.get([c, y * s + 2 * i - 2, x * s + 2 * j - 2]).unwrap_or(fill)
        }
    }";
    for (dtype, shape, stride) in [
        (F32, [2, 13, 21], 1),
        (F16, [2, 9, 37], 2),
        (F64, [3, 5, 4], 3),
        (BF16, [1, 1, 1100], 1),
    ] {
        let case = Case::new(unfold).reals(dtype, &shape);
        case.int(stride).real(0.1).check_with_gradients();
    }
}

#[test]
fn rows_are_gathered_through_tables() {
    for index in [
        "y / 3, x / 3",
        "(y - 3).abs(), (x - 3).abs().min(2 * W - 2 - (x - 3).abs())",
        "y % H, (x - 7) % W",
        "H - 1 - y, W - 1 - x",
        "x - y, x * y / 5",
        "y, if x % 4 == 1 { -1 } else { x }",
    ] {
        let text = format!(
            "fn warp(img: [f32; [H, W]]) -> [f32; [2 * H, W + 6]] {{
                |y, x| img.get([{index}]).unwrap_or(NEG_INFINITY)
            }}"
        );
        Case::new(&text).f32(&[19, 70]).check();
        Case::new(&text).f32(&[2, 3]).check();
    }
}

#[test]
fn short_last_axes_are_taken_together() {
    let shuffle = "fn shuffle<E: Element>(img: [E; [(C, r, r), H, W]], r: usize)
        -> [E; [C, H * r, W * r]] {
        |c, (y, i): (H, r), (x, j): (W, r)| img[[(c, i, j), y, x]]
    }";
    Case::new(shuffle)
        .f32(&[8, 3, 300])
        .int(2)
        .check_with_gradients();
    Case::new(shuffle)
        .ints(U8, &[9, 2, 2], |at| at as i64)
        .int(3)
        .check();
}

#[test]
fn threads_share_bands_and_single_rows() {
    let leaky = "fn leaky(x: [f32; [..B]], slope: f64) -> [f32; [..B]] {
        |..b| if x[[..b]] > 0.0 { x[[..b]] } else { slope * x[[..b]] }
    }";
    Case::new(leaky).f32(&[3, 23_000]).real(0.3).check();
    let transpose = "fn t(x: [f32; [R, C]]) -> [f32; [C, R]] { |c, r| x[[r, c]] }";
    Case::new(transpose).f32(&[301, 233]).check();
}

#[test]
fn empty_and_single_element_tensors() {
    let text = "fn f(x: [f32; [R, C]], k: [f32; []]) -> ([f32; [R, C]], [f32; [C]], [f32; []]) {
        (|r, c| k[[]], |c| sum(0..R, |r| x[[r, c]]), || 2.0 * k[[]])
    }";
    for shape in [[0, 9], [9, 0], [1, 1]] {
        Case::new(text).f32(&shape).f32(&[]).check_with_gradients();
    }
}

#[test]
fn real_functions_agree() {
    let special = [
        0.0,
        -0.0,
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        2.5,
        -200.0,
        1e-40,
    ];
    let value = |at: usize| Value::Real(special.get(at).copied().unwrap_or(noise(7, at)));
    let methods =
        "abs() floor() ceil() round() round_ties_even() sqrt() exp() exp_m1() ln() ln_1p()
        sin() cos() tanh() erf() sigmoid() powf(w) powi(3) min(w) max(w) clamp(w,1.0)";
    let calls = methods
        .split_whitespace()
        .map(|method| format!("v.{method}"));
    let others = [
        "-v / w - w",
        "if v <= w { 1.0 } else { w }",
        "(v as i64) as real",
    ];
    for expression in calls.chain(others.map(String::from)) {
        let text = format!(
            "fn f<T: Float>(x: [T; [L]]) -> [T; [L, L]] {{
                |i, j| {{ let (v, w) = (x[[i]], x[[j]]); {expression} }}
            }}"
        );
        for dtype in [F32, F64] {
            Case::new(&text).tensor(dtype, &[12], value).check();
        }
    }
}

#[test]
fn integer_operations_agree() {
    let values = [
        0,
        1,
        -1,
        7,
        -9,
        127,
        300,
        1 << 31,
        (1 << 31) - 1,
        i64::MAX,
        i64::MIN,
    ];
    for expression in [
        "v.wrapping_mul(w).wrapping_add(v) ^ (v | w) & 0x5ff",
        "if w > 0 { v / w + 0 } else { v.min(w) }",
        "if w == 0 { v.max(3) } else { v % (w | 2) }",
        "(v >> (w & 63)) ^ (v << (j & 7)) ^ (v / 8) ^ (v % 16) ^ (v / 7)",
        "v.clamp(0, 0x7fff_ffff) / 7 + w.clamp(0, 0x7fff_ffff) % 1000",
        "v as u8 + w as i8 + v as u32 + w as i32",
        "(v % 5).pow(j)",
        "v * w",
        "v / w",
        "if v < w { i } else { j }",
    ] {
        let text = format!(
            "fn f<I: Int>(x: [I; [L]]) -> [I; [L, L]] {{
                |i, j| {{ let (v, w) = (x[[i]], x[[j]]); {expression} }}
            }}"
        );
        for dtype in [I8, U8, I32, U32, I64] {
            Case::new(&text)
                .ints(dtype, &[values.len()], |at| values[at])
                .check();
        }
    }
}

#[test]
fn a_function_that_feeds_an_index_is_exact() {
    let text = "fn f(x: [f32; [L]]) -> [i64; [L]] {
        |i| ((x[[i]] + i as real / 999.0).exp() * 1e9) as i64 + (x[[i]].tanh() * 1e9) as i64
    }";
    Case::new(text).f32(&[2000]).check();
}

#[test]
fn launch_integers_and_data_choose_indices() {
    let shift = "fn shift(x: [f32; [L]], by: i64) -> [f32; [L]] {
        |i| x.get([i.wrapping_add(by)]).unwrap_or(0.0)
    }";
    for by in [-3, 40, i64::MAX, i64::MIN] {
        Case::with_dynamic(shift, "by").f32(&[50]).int(by).check();
    }
    let lookup = "fn lookup(table: [f32; [V, D]], ids: [i64; [B]]) -> [f32; [B, D]] {
        |b, d| table[[ids[[b]], d]]
    }";
    let with_last_id = |last: i64| {
        let id = move |at| if at == 299 { last } else { at as i64 * 7 % 11 };
        Case::new(lookup).f32(&[11, 20]).ints(I64, &[300], id)
    };
    with_last_id(3).check_with_gradients();
    for bad in [11, -1, i64::MAX, 1 << 62] {
        assert!(matches!(
            with_last_id(bad).check().run(),
            Err(Failure::Fault(..))
        ));
    }
}

#[test]
fn moved_elements_keep_their_bits() {
    let text = "fn f<E: Element>(a: [E; [L]], b: [E; [L]], side: [f64; []]) -> [E; [L]] {
        |i| if i % 2 == 0 || side[[]] > 9.0 { a[[i]] } else { b[[i]] }
    }";
    let signalling = [(F16, 0x7c01_fd55_7c01_8001), (BF16, 0x7f81_ff95_7f81_8001)];
    let signalling: [(DType, u64); 3] =
        [signalling[0], signalling[1], (F32, 0x7f80_0001_ffa0_0000)];
    for (dtype, word) in signalling {
        let shape = [32 / dtype.size()];
        let case = Case::new(text).reals(dtype, &shape).reals(dtype, &shape);
        let request = Request {
            inputs: vec![strided(&[1]), strided(&[1]), strided(&[])],
            outputs: vec![strided(&[1])],
            accumulate: false,
        };
        let executable = Executable::new(&case.reals(F64, &[]).program(), &request);
        let (input, mut output) = ([word; 4], [0_u64; 4]);
        let inputs = [
            cast_slice(&input),
            cast_slice(&input),
            cast_slice(&[0.0_f64]),
        ];
        let outcome = executable.run(&inputs, &mut [cast_slice_mut(&mut output)], &[], &[]);
        assert_eq!((outcome, output), (Ok(()), input));
    }
}

#[test]
fn accumulation_adds_before_rounding() {
    // 1 + 2^-11 is a tie in f16, which the 2^-24 that f16 cannot hold beside 2^-11 breaks.
    let text = "fn f(x: [f16; [L]]) -> [f16; [L]] { |i| x[[i]] + 1.0 / 8388608.0 }";
    let request = Request {
        inputs: vec![strided(&[1])],
        outputs: vec![strided(&[1])],
        accumulate: true,
    };
    let executable = Executable::new(&Case::new(text).reals(F16, &[1]).program(), &request);
    let (input, mut output) = ([half::f16::from_f32(1.0 / 2048.0)], [half::f16::ONE]);
    let outputs = &mut [cast_slice_mut(&mut output)];
    executable
        .run(&[cast_slice(&input)], outputs, &[], &[])
        .unwrap();
    assert_eq!(output[0].to_f32(), 1.0 + 1.0 / 1024.0);
}

#[test]
fn positions_past_32_bits() {
    // Untouched pages of a zeroed allocation cost no memory.
    let (stride, text) = (
        (1 << 31) + 5,
        "fn f(x: [u8; [R, C]]) -> [u8; [R, C]] { |r, c| x[[r, c]] + r + c }",
    );
    let request = Request {
        inputs: vec![strided(&[stride, 1])],
        outputs: vec![strided(&[stride, 1])],
        accumulate: false,
    };
    let program = Case::new(text).ints(U8, &[3, 9], |_| 0).program();
    let (mut input, mut output) = (vec![0; 2 * stride + 9], vec![0; 2 * stride + 9]);
    input[2 * stride + 8] = 100;
    let executable = Executable::new(&program, &request);
    executable
        .run(&[&input], &mut [&mut output], &[], &[])
        .unwrap();
    assert_eq!(output[2 * stride..], [2, 3, 4, 5, 6, 7, 8, 9, 110]);
}

fn run_on_vector(program: &Program, input: &[f32], output: &mut [f32]) -> Result<(), Failure> {
    let request = Request {
        inputs: vec![strided(&[1])],
        outputs: vec![strided(&[1])],
        accumulate: false,
    };
    let outputs = &mut [cast_slice_mut(output)];
    Executable::new(program, &request).run(&[cast_slice(input)], outputs, &[], &[])
}

#[test]
fn a_deep_expression_needs_no_stack() {
    let mut graph = Graph::new(F32);
    let input = graph.new_tensor("x", F32, vec![100], Source::Input(0));
    let vars = vec![graph.new_var(10), graph.new_var(10)];
    let index = graph.flatten_vars(&vars);
    let element = graph.load(input, &[index]);
    let mut value = element;
    for step in 0..20_000 {
        let constant = graph.real(f64::from(step % 2));
        let term = graph.real_op(RealOp::Max, value, constant);
        value = graph.real_op(RealOp::Add, element, term);
    }
    let output = graph.new_map("y", F32, vec![vars], value);
    let mut found = [0.0; 100];
    run_on_vector(&Program::new(graph, vec![output]), &[1.0; 100], &mut found).unwrap();
    assert_eq!(found, [20_001.0; 100]);
}

#[test]
fn a_temporary_that_cannot_be_allocated_is_an_error() {
    let mut graph = Graph::new(F32);
    let (large, small) = (graph.new_var(1 << 58), graph.new_var(2));
    let [at_large, at_small] = [large, small].map(|var| graph.var(var));
    let value = graph.to_real(at_large);
    let temporary = graph.new_map("large", F32, vec![vec![large]], value);
    let value = graph.load(temporary, &[at_small]);
    let output = graph.new_map("small", F32, vec![vec![small]], value);
    let outcome = run_on_vector(&Program::new(graph, vec![output]), &[], &mut [0.0; 2]);
    assert_eq!(outcome, Err(Failure::OutOfMemory(1 << 60)));
}
