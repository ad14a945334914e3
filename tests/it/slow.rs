//! What `explain()` says of a plan's time, and of what makes one slow.

use opforge::__private::runtime::raw::RawView;
use opforge::Result;
use opforge::text::Op;
use opforge_codegen::DType::{self, BF16, F16, F32, I64};

use crate::subject::Subject;

type Tensors<'a> = &'a [(&'a str, DType, &'a [usize])];

fn explain(declaration: &str, tensors: Tensors) -> Result<String> {
    let op = Op::parse(&format!("#[op] fn f{declaration}"), "f")?;
    let mut arguments = op.arguments();
    for &(name, dtype, shape) in tensors {
        arguments = arguments.raw_tensor(name, RawView::placeholder(dtype, shape)?);
    }
    arguments.raw_call()?.explain()
}

#[track_caller]
fn assert_slow(declaration: &str, tensors: Tensors, words: &[&str]) {
    let text = explain(declaration, tensors).unwrap();
    let warning = text.split_once("\nSlow: ").map_or("", |parts| parts.1);
    for word in words.iter().chain(&["What would help: "]) {
        assert!(warning.contains(word), "no `{word}` in {text}");
    }
}

#[test]
fn each_kernel_has_its_arithmetic_its_traffic_and_its_time() -> Result<()> {
    let [subject, _] = Subject::shapes_only("matmul x=4000,2000 w=2000,1000")?;
    let text = subject.planned(BF16)?.explain()?;
    let line = "µs, for 8.0 G multiply-adds and 28.0 MB of traffic.";
    assert!(text.contains(line) && !text.contains("Slow"), "{text}");
    // 132 multiprocessors do 2048 a cycle, at 1755 MHz.
    assert!(text.contains("need at least 17 µs."), "{text}");
    Ok(())
}

#[test]
fn a_product_off_the_tensor_cores_names_its_factor() {
    assert_slow(
        "(x: [bf16; [M, K]], w: [f32; [N, K]]) -> [bf16; [M, N]] {
            |i, j| sum(0..K, |k| x[[i, k]] * w[[j, k]])
        }",
        &[("x", BF16, &[8192, 2048]), ("w", F32, &[2048, 2048])],
        &[
            "compute `f`",
            "off the tensor cores",
            "`w` (f32",
            "not exact in bf16",
        ],
    );
}

#[test]
fn a_product_within_another_reduction_is_named_and_the_advice_works() -> Result<()> {
    let signature = "(x: [f16; [M, K]], w: [f16; [N, K]]) -> [f16; [M]]";
    let product = "sum(0..K, |k| x[[i, k]] * w[[j, k]])";
    let tensors: Tensors = &[("x", F16, &[4096, 3072]), ("w", F16, &[4096, 3072])];
    let nested = format!(
        "{signature} {{ |i| sum(0..N, |j| if j <= i {{ {product}.abs() }} else {{ 0.0 }}) }}"
    );
    assert_slow(&nested, tensors, &["off the tensor cores", "with `let`"]);
    let named = format!(
        "{signature} {{
            let s: [real; [M, N]] = |i, j| {product};
            |i| sum(0..N, |j| if j <= i {{ s[[i, j]].abs() }} else {{ 0.0 }})
        }}"
    );
    let text = explain(&named, tensors)?;
    assert!(text.contains("wgmma") && !text.contains("Slow"), "{text}");
    Ok(())
}

#[test]
fn a_large_intermediate_is_named() {
    assert_slow(
        "(x: [f16; [M, K]], w: [f16; [N, K]]) -> [f16; [M]] {
            let scores: [real; [M, N]] = |i, j| sum(0..K, |k| x[[i, k]] * w[[j, k]]);
            |i| max(0..N, |j| scores[[i, j]] * scores[[j, i]] * scores[[(i + j) % M, j]])
        }",
        &[("x", F16, &[16384, 32]), ("w", F16, &[16384, 32])],
        &["the intermediate `scores`", "1.07 GB"],
    );
}

#[test]
fn a_search_for_each_result_is_named() {
    assert_slow(
        "(ids: [i64; [L]], x: [f32; [L]]) -> [f32; [4096]] {
            |b| sum(0..L, |i| if ids[[i]] == b { x[[i]] } else { 0.0 })
        }",
        &[("ids", I64, &[1 << 20]), ("x", F32, &[1 << 20])],
        &["searches the same", "`scatter_sum`"],
    );
}

#[test]
fn a_quadratic_running_sum_is_named() {
    assert_slow(
        "(x: [f32; [R, L]]) -> [f32; [R, L]] {
            |r, i| sum(0..L, |j| if j <= i && i - j < 3000 { x[[r, j]] } else { 0.0 })
        }",
        &[("x", F32, &[256, 8192])],
        &["a running `sum` is quadratic", "8192 results"],
    );
}

#[test]
fn a_gather_is_named() {
    assert_slow(
        "(table: [f16; [D, V]], ids: [i64; [L]]) -> [f16; [L]] {
            |l| sum(0..D, |d| table[[d, ids[[l]]]])
        }",
        &[("table", F16, &[256, 50000]), ("ids", I64, &[1 << 20])],
        &["`table` (f16 [256, 50000]) is gathered"],
    );
}

#[test]
fn too_little_parallelism_is_named() {
    assert_slow(
        "(x: [f32; [R, L]]) -> [f32; []] {
            || max(0..R, |r| fold(0..L, 0.0, |h, t| (h + x[[r, t]]).tanh()))
        }",
        &[("x", F32, &[8, 1 << 20])],
        &["too little parallelism"],
    );
}

#[test]
fn long_plans_near_their_floor_are_not_called_slow() -> Result<()> {
    for line in [
        "softmax x=32,16,256,1024",
        "im2col x=128,64,56,56 kernel=3 stride=1 pad=1 dilation=1",
        "conv2d x=8,256,64,64 w=256,256,3,3 stride=1 pad=2 dilation=2 groups=1",
    ] {
        for subject in Subject::shapes_only(line)? {
            for dtype in [F16, F32] {
                let plan = subject.planned(dtype)?.plan(None)?;
                assert_eq!(plan.warning, None, "{line}: {}", plan.explanation);
            }
        }
    }
    Ok(())
}

#[test]
fn a_formula_that_is_only_long_is_not_called_slow() -> Result<()> {
    let chain = ".tanh()".repeat(40);
    let declaration = format!("(x: [f32; [L]]) -> [f32; [L]] {{ |i| x[[i]]{chain} }}");
    let text = explain(&declaration, &[("x", F32, &[1 << 25])])?;
    assert!(text.contains("Arithmetic, more than memory"), "{text}");
    assert!(!text.contains("Slow"), "{text}");
    Ok(())
}
