//! What a call is refused for, and what is left to the launch.

use opforge_codegen::DType;
use opforge_codegen::front::decl::Value;
use opforge_codegen::ir::Held;
use opforge_codegen::ir::{Node, Source};

use super::call;

#[test]
fn a_wrong_shape_is_told_with_its_numbers() {
    let source = "#[op] fn f<T: Float>(x: [T; [..B, (C, r)]], y: [T; [..B, C + 1]], r: usize) -> [T; []] { || 0.0 }";
    let refusal = |x: &[usize], y: &[usize], r| call().shape(x).shape(y).int(r).refusal(source);
    for (found, expected) in [
        (
            refusal(&[], &[3], 2),
            "`x` has shape [], but must have rank 1 or more",
        ),
        (
            refusal(&[5], &[3], 2),
            "`x` has shape [5], but its axis 0 must be a multiple of 2 (r = 2)",
        ),
        (
            refusal(&[4], &[3], 0),
            "`x` has shape [4], but its axis 0 cannot be divided into parts of 0 (r = 0)",
        ),
        (
            refusal(&[4], &[2], 2),
            "`y` has shape [2], but its axis 0 must be 3 (C = 2)",
        ),
        (
            refusal(&[7, 4], &[3], 2),
            "`y` has shape [3], but must have rank 2 (..B = [7])",
        ),
        (
            refusal(&[7, 4], &[6, 3], 2),
            "`y` has shape [6, 3], but `..B` is [7], not [6]",
        ),
        (
            refusal(&[1; 33], &[3], 1),
            "`x` has rank 33, but the limit is 32",
        ),
    ] {
        assert_eq!(found, format!("f: {expected}"));
    }
}

#[test]
fn a_size_may_come_from_a_later_parameter() {
    let source =
        "#[op] fn f(x: [f32; [(A, B + 0)]], y: [f32; [(2, B)]]) -> [i64; []] { || 10 * A + B }";
    assert_eq!(call().shape(&[12]).shape(&[6]).run(source), Ok(vec![43.0]));
}

#[test]
fn types_must_agree_and_be_known() {
    let source = "#[op] fn f<T: Float, U: Int>(x: [T; [L]], y: [T; [L]]) -> [U; []] { || 0 }";
    let halves = || call().tensor(DType::F16, &[1], Vec::new());
    assert_eq!(
        halves().shape(&[1]).refusal(source),
        "f: `y` is f32, but `T` is f16"
    );
    assert!(
        call()
            .ints(&[1])
            .ints(&[1])
            .refusal(source)
            .contains("`T` is bound by `Float`")
    );
    assert!(
        call()
            .shape(&[1])
            .shape(&[1])
            .refusal(source)
            .contains("no input settles the type `U`")
    );
}

#[test]
fn a_bad_size_is_told_by_its_first_cause() {
    let source = "#[op] fn f(a: i64, b: i64) -> [f32; [a / b - 1, a]] { |i, j| 0.0 }";
    let refusal = |a, b| call().int(a).int(b).refusal(source);
    assert_eq!(refusal(4, 0), "f: division by zero (a = 4, b = 0)");
    assert_eq!(
        refusal(1, 2),
        "f: the result would have the negative size -1 (a = 1, b = 2)"
    );
    assert!(refusal(1 << 40, 1).contains("the size of the result overflows"));
}

#[test]
fn a_callee_is_named_in_its_refusals() {
    let source =
        "#[op] fn inner(n: usize) -> [f32; [n]] { assert!(n != 3, \"not three\"); |i| 0.0 }
        #[op] fn f(n: i64) -> [f32; [n]] { inner(n) }";
    assert_eq!(
        call().int(3).refusal(source),
        "f: in `inner`: not three (n = 3)"
    );
    assert_eq!(
        call().int(-1).refusal(source),
        "f: in `inner`: `n` must not be negative, but is -1"
    );
}

#[test]
fn arguments_must_be_of_their_kind() {
    let source = "#[op] fn f(k: [usize; 2]) -> [f32; []] { || 0.0 }";
    let pair = |a, b| Value::Array(vec![a, b]);
    assert!(call().refusal(source).contains("takes 1 arguments"));
    assert!(
        call()
            .int(1)
            .refusal(source)
            .contains("must have 2 items, not 1")
    );
    assert!(
        call()
            .value(Value::None)
            .refusal(source)
            .contains("`k` is missing")
    );
    assert!(
        call()
            .shape(&[2])
            .refusal(source)
            .contains("`k` is not a tensor")
    );
    let huge = call().value(pair(Value::Int(1), Value::Int(-1)));
    assert!(huge.refusal(source).contains("not 18446744073709551615"));
}

#[test]
fn nothing_faults_in_an_empty_tensor() {
    let source = "#[op] fn f(x: [f32; [L]], n: usize) -> [f32; [n]] { |i| x[[i * L / n]] }";
    assert_eq!(call().shape(&[0]).int(0).run(source), Ok(vec![]));
}

#[test]
fn a_dynamic_integer_is_tested_on_the_host() {
    let source = "#[op(dynamic(start, len))]
        fn f(x: [f32; [L]], start: usize, len: usize) -> [f32; [len]] { |i| x[[start + i]] }";
    let rows = |start| call().reals(&[3], &[1.0, 2.0, 3.0]).int(start).int(2);
    let program = rows(0).bind(source).unwrap();
    assert!(program.checks.is_empty());
    assert_eq!(
        program.dynamic.held,
        [Held::Nothing, Held::Class(1), Held::Value],
        "`len` is a size, so it has a class"
    );
    assert_eq!(rows(1).run(source), Ok(vec![2.0, 3.0]));
    assert!(
        rows(2)
            .run(source)
            .unwrap_err()
            .contains("out of range 0..3")
    );
}

#[test]
fn reads_that_are_plainly_in_range_are_not_checked() {
    let source = "#[op] fn f(x: [f32; [N, L]], ids: [i64; [K]]) -> [f32; [N, K, L]] {
        |n, k, i| x[[n, L - 1 - i]] + x[[ids[[k]], i / 2]]
    }";
    let program = call().shape(&[4, 6]).ints(&[0, 1]).bind(source).unwrap();
    let [check] = &program.checks[..] else {
        panic!("{:?}", program.checks);
    };
    assert_eq!(program.graph.free_vars(check.bad).len(), 1);
}

#[test]
fn split_axes_stay_split() {
    let source = "#[op] fn f(r: usize) -> [i64; [12]] { |(i, j): (_, r)| 10 * i + j }";
    let program = call().int(4).bind(source).unwrap();
    let Source::Map { axes, .. } = &program.graph.tensor(program.outputs[0]).source else {
        panic!("a closure is a map");
    };
    let extents: Vec<_> = axes[0]
        .iter()
        .map(|&var| program.graph.extent(var))
        .collect();
    assert_eq!(extents, [3, 4]);
    assert!(
        call()
            .int(5)
            .refusal(source)
            .contains("an axis of 12 does not split")
    );
}

#[test]
fn a_moving_window_has_a_constant_length() {
    let source = "#[op] fn f(x: [f32; [L]]) -> [f32; [L]] {
        |i| { let top = x[[i]] as i64 - 1; sum(top..top + 4, |k| x.get([k]).unwrap_or(0.0)) }
    }";
    let program = call().shape(&[9]).bind(source).unwrap();
    let value = program.graph.tensor(program.outputs[0]).source.roots()[0];
    let Node::Fold(sum, _) = program.graph.node(value) else {
        panic!("the value is a sum");
    };
    assert_eq!(program.graph.as_int(sum.over[0].1), Some(4));
}
