//! What the forms of the language mean.

use opforge_codegen::DType;
use opforge_codegen::front::bind::{TensorType, Vjp};
use opforge_codegen::front::decl::Value;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::{ir, transform};

use super::call;

/// `formula` of `a` and `b`, both when they come from data and when they are constants.
fn int_formula(formula: &str, a: i64, b: i64) -> Result<f64, String> {
    let from_data = format!(
        "#[op] fn f(x: [i64; [2]]) -> [i64; []] {{ || {{ let (a, b) = (x[[0]], x[[1]]); {formula} }} }}"
    );
    let result = call().ints(&[a, b]).run(&from_data).map(|values| values[0]);
    let baked = format!("#[op] fn f(a: i64, b: i64) -> [i64; []] {{ || {formula} }}");
    let constants = call().int(a).int(b);
    match &result {
        Ok(value) => assert_eq!(constants.run(&baked), Ok(vec![*value]), "{formula}"),
        Err(fault) => {
            let cause = fault.strip_suffix(", at line 1").unwrap();
            assert!(constants.refusal(&baked).contains(cause), "{formula}");
        }
    }
    result
}

#[test]
fn integer_arithmetic() {
    for (formula, a, b, expected) in [
        ("a / b", -7, 2, -4),
        ("a / b", 7, -2, -4),
        ("a % b", -7, 2, 1),
        ("a % b", 7, -2, -1),
        ("a.div_ceil(b)", -7, 2, -3),
        ("a.div_ceil(b)", -7, -2, 4),
        ("a.div_ceil(2)", 7, 0, 4),
        ("a.clamp(b, 3)", 0, 5, 3),
        ("a.abs().pow(b)", -3, 3, 27),
        ("!a ^ b", 5, 1, -5),
        ("(a << b) >> 1", -3, 2, -6),
        ("a as u8 + b as i8", -1, 200, 199),
        ("a.wrapping_add(b) / b", i64::MAX, i64::MAX, -1),
        ("if b == 0 { 9 } else { a / b }", 1, 0, 9),
        ("(b != 0 && a / b > 0) as i64", 1, 0, 0),
        ("(b == 0 || a / b > 0) as i64", 1, 0, 1),
        ("match a { 0 | -1 => 10, 1 => 20, _ => b }", -1, 5, 10),
        ("match a < b { true => 1, false => 2 }", 3, 1, 2),
        (
            "{ let (p, q) = if a < b { (a, b) } else { (b, a) }; q - p }",
            9,
            2,
            7,
        ),
        ("[10, 20, 30][a]", 2, 0, 30),
        (
            "{ let (p, q, r) = split(a, [_, 3, 2]); 100 * p + 10 * q + r }",
            17,
            0,
            221,
        ),
        ("sum(a..=b, |i| i)", 2, 4, 9),
        ("sum(b..a, |i| i)", 2, 4, 0),
        ("max(a..b, |i| -i * i)", 2, 5, -4),
        ("argmin(a..b, 0..3, |i, j| (i + j - 4).abs())", 1, 5, 5),
    ] {
        assert_eq!(
            int_formula(formula, a, b),
            Ok(f64::from(expected)),
            "{formula}"
        );
    }
}

#[test]
fn integer_faults() {
    for (formula, a, b, fault) in [
        ("a / b", 1, 0, "division by zero"),
        ("a % b", 1, 0, "division by zero"),
        ("a / b", i64::MIN, -1, "overflows"),
        ("a + b", i64::MAX, 1, "overflows"),
        ("a.abs()", i64::MIN, 0, "overflows"),
        ("a.pow(b)", 2, 63, "overflows"),
        ("a.pow(b)", 2, -1, "negative exponent"),
        ("a << b", 1, 64, "outside 0..64"),
        ("max(a..b, |i| i)", 2, 2, "empty range"),
        ("argmax(a..b, |i| i as real)", 3, 2, "empty range"),
        ("[10, 20][a]", 2, 0, "no such item"),
        (
            "{ assert!(a < b, \"out of order\"); a }",
            2,
            1,
            "out of order",
        ),
    ] {
        let found = int_formula(formula, a, b).expect_err(formula);
        assert!(found.contains(fault), "{formula}: {found}");
    }
}

#[test]
fn real_methods() {
    for (formula, v, expected) in [
        ("v.powi(-2)", 2.0, 0.25),
        ("v.powi(5)", -2.0, -32.0),
        ("v.powi(20)", 2.0, 1_048_576.0),
        ("v.round() + v.round_ties_even()", 2.5, 5.0),
        ("v.clamp(3.0, 1.0)", 2.0, 1.0),
        ("v.max(1.0).is_nan() as real", f64::NAN, 1.0),
        ("(v != v) as real", f64::NAN, 1.0),
        ("(v as i64) as real", -2.7, -2.0),
        ("f16::from_bits(0x3e00) + v", 0.0, 1.5),
        ("max(0..0, |i| v)", 0.0, f64::NEG_INFINITY),
    ] {
        let source = format!(
            "#[op] fn f(x: [f32; []]) -> [f32; []] {{ || {{ let v = x[[]]; {formula} }} }}"
        );
        assert_eq!(
            call().reals(&[], &[v]).run(&source),
            Ok(vec![expected]),
            "{formula}"
        );
    }
}

#[test]
fn the_first_nan_wins_argmax() {
    let source = "#[op] fn f(x: [f32; [L]]) -> [i64; []] { || argmax(0..L, |i| x[[i]]) }";
    let run = |values: &[f64]| call().reals(&[values.len()], values).run(source);
    assert_eq!(run(&[1.0, 3.0, 3.0]), Ok(vec![1.0]));
    assert_eq!(run(&[9.0, f64::NAN, f64::NAN]), Ok(vec![1.0]));
    assert_eq!(run(&[f64::NEG_INFINITY; 2]), Ok(vec![0.0]));
}

#[test]
fn a_read_faults_only_where_it_is_reached() {
    let source = "#[op] fn f(x: [f32; [L]], ends: [i64; [M]]) -> [f32; [M]] {
        |m| if ends[[m]] < 100 { sum(0..ends[[m]], |i| x[[i]]) } else { -1.0 }
    }";
    let run = |ends: &[i64]| call().reals(&[2], &[1.0, 2.0]).ints(ends).run(source);
    assert_eq!(run(&[2, -5, 100, i64::MAX]), Ok(vec![3.0, 0.0, -1.0, -1.0]));
    assert_eq!(
        run(&[3]),
        Err("an index into axis 0 of `x` is out of range 0..2, at line 2".into())
    );
}

#[test]
fn a_range_from_data_does_not_run_in_a_branch_not_taken() {
    // Were it run, the oracle would take 2^48 steps.
    let source = "#[op] fn f(n: [i64; [M]]) -> [i64; [M]] {
        |m| (n[[m]] < 9 && sum(0..n[[m]], 0..n[[m]], |i, j| i * j) > 0) as i64
    }";
    assert_eq!(call().ints(&[3, 1 << 24]).run(source), Ok(vec![1.0, 0.0]));
}

#[test]
fn a_range_from_data_is_bounded() {
    let source = "#[op] fn f(n: [i64; [2]]) -> [i64; []] { || sum(n[[0]]..n[[1]], |i| 1) }";
    for ends in [[0, (1 << 24) + 1], [i64::MIN, i64::MAX]] {
        assert!(
            call()
                .ints(&ends)
                .run(source)
                .unwrap_err()
                .contains("longer than 16777216")
        );
    }
    assert_eq!(
        call().ints(&[i64::MAX, i64::MIN]).run(source),
        Ok(vec![0.0])
    );
}

#[test]
fn each_part_of_a_product_axis_has_its_own_bounds() {
    let source =
        "#[op] fn f(x: [f32; [(R, 2)]]) -> [f32; [3]] { |j| x.get([(0, j)]).unwrap_or(-1.0) }";
    assert_eq!(
        call().reals(&[4], &[1.0, 2.0, 3.0, 4.0]).run(source),
        Ok(vec![1.0, 2.0, -1.0])
    );
}

#[test]
fn groups_can_end_at_an_axis_and_be_summed_over() {
    let source = "#[op] fn f(x: [f32; [..A[axis], L, ..B]], axis: i64) -> [f32; [L]] {
        |i| sum(..A, ..B, |..a, ..b| x[[..a, i, ..b]])
    }";
    let along = |axis| call().reals(&[2, 2], &[1.0, 2.0, 3.0, 4.0]).int(axis);
    assert_eq!(along(0).run(source), Ok(vec![3.0, 7.0]));
    assert_eq!(along(-1).run(source), Ok(vec![4.0, 6.0]));
    for axis in [2, -3] {
        assert!(
            along(axis)
                .refusal(source)
                .contains(&format!("axis {axis} is out of range for `x`"))
        );
    }
}

#[test]
fn an_element_may_be_the_literal_zero() {
    let source = "#[op] fn f<E: Element>(x: [E; [L]]) -> [E; [L + 2]] {
        |i| if i == 0 { 0 } else { x.get([i - 1]).unwrap_or(0) }
    }";
    assert_eq!(
        call().reals(&[1], &[0.5]).run(source),
        Ok(vec![0.0, 0.5, 0.0])
    );
    assert_eq!(call().ints(&[7]).run(source), Ok(vec![0.0, 7.0, 0.0]));
}

#[test]
fn an_f64_tensor_in_a_callee_widens_the_reals() {
    let narrow = "#[op] fn f(x: [f32; []]) -> [f32; []] { || x[[]] + 1e-9 - x[[]] }";
    let wide = "#[op] fn widen<T: Float>(x: [f32; []]) -> [T; []] { || x[[]] }
        #[op] fn f(x: [f32; []]) -> [f32; []] {
            let y: [f64; []] = widen(x);
            || x[[]] + 1e-9 - y[[]]
        }";
    assert_eq!(call().reals(&[], &[1.0]).run(narrow), Ok(vec![0.0]));
    assert!(call().reals(&[], &[1.0]).run(wide).unwrap()[0] > 0.0);
}

#[test]
fn a_named_tensor_rounds_to_its_type_from_any_other() {
    // Each type loses one of these: f16 the range, bf16 and f32 the last bit.
    let values = [131_072.0, 1.0 + 1.0 / 1024.0, 1.0 + 1e-12];
    let floats = [DType::F16, DType::BF16, DType::F32, DType::F64];
    for (from, to) in floats.iter().flat_map(|&from| floats.map(|to| (from, to))) {
        let source = format!(
            "#[op] fn f(x: [{from}; [L]]) -> [f64; [L]] {{
                let y: [{to}; [L]] = |i| x[[i]];
                |i| y[[i]]
            }}"
        );
        let values = values.map(|value| from.round(value));
        let call = call().tensor(from, &[3], values.map(ir::Value::Real).to_vec());
        let arguments = Arguments {
            tensors: call.tensors.clone(),
            ..Arguments::default()
        };
        // Only inlining makes the rounding a node, which the builder may then drop.
        let program = transform::prepare(call.bind(&source).unwrap()).unwrap();
        let rounded = values.map(|value| ir::Value::Real(to.round(value)));
        assert_eq!(
            oracle::run(&program, &arguments).outputs,
            [rounded],
            "{from} as {to}"
        );
    }
}

#[test]
fn a_callee_differentiates_by_its_own_parameter() {
    let source = "#[op] fn by_a(a: [f32; []], b: [f32; []]) -> [f32; []] {
            let y: [f32; []] = || a[[]] * b[[]];
            let one: [f32; []] = || 1.0;
            vjp(y, a, one)
        }
        #[op] fn f(x: [f32; []]) -> [f32; []] { by_a(x, x) }";
    assert_eq!(call().reals(&[], &[3.0]).run(source), Ok(vec![3.0]));
}

#[test]
fn a_gradient_can_be_differentiated_again() {
    let source = "#[op] fn f(x: [f32; []]) -> [f32; []] { || x[[]].powi(3) }";
    let mut call = call().reals(&[], &[2.0]);
    for (cotangent, by, expected) in [(5.0, 0, 60.0), (1.0, 0, 60.0), (1.0, 1, 12.0)] {
        let (dtype, shape) = (DType::F32, Vec::new());
        call.binding.vjps.push(Vjp {
            cotangents: vec![Some(TensorType { dtype, shape })],
            inputs: vec![by],
        });
        call.tensors.push(vec![ir::Value::Real(cotangent)]);
        assert_eq!(call.run(source), Ok(vec![expected]));
    }
}

#[test]
fn options_are_built_and_passed_between_ops() {
    let source = "enum Sign { Plus, Minus }
        #[op] struct Line { len: usize, #[default(2)] step: i64, #[default(Sign::Plus)] sign: Sign, first: Option<i64> }
        #[op] fn line(#[options] o: Line) -> [i64; [o.len]] {
            let step = match o.sign { Sign::Plus => o.step, Sign::Minus => -o.step };
            |i| o.first.unwrap_or(0) + i * step
        }
        #[op] fn f(sign: Sign) -> [i64; [3]] { line(Line::new(3).first(1).sign(sign)) }";
    assert_eq!(
        call().value(Value::Variant(1)).run(source),
        Ok(vec![1.0, -1.0, -3.0])
    );
}

#[test]
fn calls_nest_and_give_tuples() {
    let source = "#[op] fn twice(x: [f32; [L]]) -> [f32; [2 * L]] { |i| x[[i % L]] }
        #[op] fn ends(x: [f32; [L]]) -> ([f32; []], [i64; []]) { (|| x[[L - 1]], || L) }
        #[op] fn f(x: [f32; [L]]) -> [f32; []] {
            let (last, len): ([f32; []], [i64; []]) = ends(twice(twice(x)));
            || last[[]] * len[[]] as real
        }";
    assert_eq!(call().reals(&[2], &[1.0, 3.0]).run(source), Ok(vec![24.0]));
}
