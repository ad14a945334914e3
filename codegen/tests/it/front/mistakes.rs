//! Each mistake is reported on its token, which `»` marks, in words that name it.

use opforge_codegen::front::syntax::parse_file;

fn check(marked: &str, words: &str) {
    let error = parse_file(&marked.replace('»', ""))
        .map(drop)
        .expect_err(marked);
    let (before, _) = marked.split_once('»').expect("the token is marked");
    let place = (
        before.split('\n').count(),
        before.rsplit('\n').next().unwrap().len() + 1,
    );
    assert_eq!((error.line, error.column), place, "{marked}\n{error}");
    assert!(error.message.contains(words), "{marked}\n{error}");
}

#[test]
fn in_a_formula() {
    for (formula, words) in [
        ("»y[[i]]", "cannot find `y`"),
        ("x[»[i, i]]", "`x` has 1 axis, but this indexes 2 axes"),
        ("x[»i]", "indices go in brackets"),
        ("x[[»x[[i]]]]", "convert with `as i64`"),
        ("x[[»(i, i)]]", "not declared as a product"),
        ("x[[i]] * »2", "convert with `as real`"),
        ("»i * x[[i]]", "convert with `as real`"),
        ("»i", "expected a real, found an integer"),
        ("»x + 1.0", "read an element"),
        ("i as »usize", "casts are to"),
        ("x.»get([i])", "unwrap_or"),
        ("x[[i]].»cbrt()", "a real has no method `cbrt`; it has abs"),
        ("x[[i]].»pow(2)", "`powi` and `powf`"),
        ("x[[i]].»max()", "takes 1 argument, not 0"),
        ("»max(x[[i]], 0.0)", "a.max(b)"),
        ("sum(0..L, 0..L, »|k| 1.0)", "expected 2 indices"),
        ("sum(»0.., |k| 1.0)", "both ends"),
        ("»if i > 0 { 1.0 }", "needs an `else`"),
        ("if »i { 1.0 } else { 0.0 }", "expected a bool"),
        (
            "if i > 0 { 1.0 } else { »true }",
            "expected a real, found a bool",
        ),
        ("match »i { 0 => 1.0 }", "add a `_` arm"),
        ("{ let »mut v = 0.0; v }", "only a named tensor is `mut`"),
        (
            "fold(0..i, 0.0, |h, t| »t)",
            "starts as a real, but this step gives an integer",
        ),
        (
            "fold(0..i, (0.0, 0), |(h, n), t| »(h, n, t)).0",
            "the state starts as",
        ),
        ("fold(0..i, »x, |h, t| h)", "read an element"),
        ("»fold(0..i, |h| h)", "expected `fold(a..b, first"),
        ("»argsort(0..L, |j| x[[j]]) as real", "read at one rank"),
        ("argsort(0..L, |j| »j > 0)[0] as real", "found a bool"),
        ("{ *»x = |j| 0.0; 0.0 }", "only at the top level"),
        (
            "{ let mut t = 0.0; »for k in 1..L { t += 1.0; } t }",
            "`sum(1..L, |k| term)`",
        ),
        (
            "{ let mut t = 0.0; »while t < 1.0 { t += 1.0; } t }",
            "give the most steps",
        ),
        ("x.»iter().sum::<f32>()", "write `sum(0..N, |i| x[[i]])`"),
        (
            "(0..L).»map(|k| x[[k]]).product()",
            "write `product(0..L, |i| term)`",
        ),
        ("»std::f32::consts::PI", "write `PI`"),
        ("»f64::consts::FRAC_PI_2", "write `PI / 2.0`"),
        ("»f32::NEG_INFINITY", "write `NEG_INFINITY`"),
        ("»consts::PI * 2.0", "write `PI` or a literal"),
        ("»EPSILON", "a constant goes inside it"),
        ("{ 1.0»; }", "remove this `;`"),
        (
            "{ let g = |v| »g(v); g(1.0) }",
            "cannot find an `#[op]` called `g`",
        ),
        ("{ let g = |v| v; »g(1.0, 2.0) }", "takes 1 argument, not 2"),
        (
            "{ let t: »[T; [L]] = |k| 0.0; 0.0 }",
            "only at the top level",
        ),
        ("{ »println!(\"{i}\"); 0.0 }", "the only macro is `assert!`"),
        ("k[»2] as real", "an array of 2 has no item 2"),
        ("»b[[i]]", "open it with `if let Some(b) = b`"),
        ("»1.0f32", "needs no suffix"),
        ("»9223372036854775808 as real", "does not fit"),
    ] {
        let signature =
            "fn f<T: Float>(x: [T; [L]], b: Option<[T; [L]]>, k: [usize; 2]) -> [T; [L]]";
        check(&format!("#[op]\n{signature} {{\n|i| {formula}\n}}"), words);
    }
}

#[test]
fn in_an_item() {
    for (item, words) in [
        ("fn f<»T>(x: [T; [L]]) -> [T; [L]] { x }", "needs one bound"),
        (
            "fn f(x: [»U; [L]]) -> [f32; [L]] { x }",
            "expected a type parameter",
        ),
        (
            "fn f(x: [»real; [L]]) -> [f32; [L]] { x }",
            "`real` is for tensors named inside",
        ),
        (
            "fn f(x: [f32; »L]) -> [f32; []] { || 0.0 }",
            "a tensor's sizes go in brackets",
        ),
        (
            "fn f(x: [f32; [L]]) -> [f32; [»M]] { x }",
            "cannot find `M`",
        ),
        (
            "fn f(x: [f32; [»(A, B)]]) -> [f32; [A]] { x }",
            "only one new name",
        ),
        (
            "fn f(x: [f32; [..A, »..B]]) -> [f32; []] { || 0.0 }",
            "one group of axes",
        ),
        ("fn f(a: i64, »a: i64) -> i64 { a }", "bound twice"),
        ("fn f(s: »&str) -> i64 { 0 }", "expected a tensor"),
        ("fn »f(a: i64) { a }", "needs a result type"),
        ("fn f(x: [f32; [L]]) -> »real { 0.0 }", "rank 0"),
        (
            "fn f(x: [f32; [L]]) -> [f32; [L, L]] { »|i| 0.0 }",
            "2 axes, but the closure has 1 parameter",
        ),
        (
            "fn f(x: [f32; [..B]]) -> [f32; [..B]] { »|i| 0.0 }",
            "has `..B`",
        ),
        (
            "fn f(x: [f32; [L]]) -> [f32; [L]] { |»(i, j)| 0.0 }",
            "needs its sizes",
        ),
        (
            "fn f(x: [f32; [L]]) -> ([f32; [L]], [f32; [L]]) { »x }",
            "a tuple of 2 tensors",
        ),
        (
            "fn f(n: [i64; []]) -> [f32; [»m]] { let m = n[[]]; |i| 0.0 }",
            "a size may depend only on",
        ),
        (
            "fn f(r: f64) -> [f32; [»r as i64]] { |i| 0.0 }",
            "a size may depend only on",
        ),
        (
            "fn f(x: [f32; []]) -> [f32; []] { if »x[[]] > 0.0 { x } else { x } }",
            "a choice between tensors",
        ),
        (
            "fn f<E: Element>(x: [E; []]) -> [E; []] { || »x[[]] + x[[]] }",
            "can only be moved",
        ),
        (
            "fn f(x: [i64; []]) -> [f32; []] { vjp(»x, x, x) }",
            "integers",
        ),
        (
            "fn f(x: [f32; [L]]) -> [f32; [L]] { *»x = |i| 0.0; x }",
            "declare it `x: &mut [..]`",
        ),
        (
            "fn f(x: &mut [f32; [L]]) { »x[[0]] = 1.0; }",
            "an element is not assigned alone",
        ),
        ("fn f(x: »Option<&mut [f32; [L]]>) {}", "not optional"),
        ("fn f(a: i64) -> i64 { »f(a) }", "cannot call itself"),
        (
            "fn f(a: i64) -> i64 { »assert!(a > 0); a }",
            "say what went wrong",
        ),
        (
            "struct S { #[default(»1 + 1)] a: i64 }",
            "a default is a literal",
        ),
    ] {
        check(&format!("#[op] {item}"), words);
    }
    check(
        "#[op(dynamic(»r))] fn f(r: f64) -> [f32; []] { || r }",
        "not a size or an integer",
    );
    check(
        "#[op(»fast)] fn f(a: i64) -> i64 { a }",
        "expected `dynamic",
    );
    check(
        "#[op(vjp = »g)] fn f(x: &mut [f32; [L]]) -> [f32; [L]] { x }",
        "`x` is `&mut`, so this op has no gradient",
    );
    check("#[op] fn f(a: i64) -> i64 »{ a", "not Rust");
}

#[test]
fn between_items() {
    let others = "enum Mode { A, B } enum Other { A }
        #[op] struct S { #[default(1)] k: usize }
        #[op] fn half(v: real) -> real { v * 0.5 }
        #[op] fn pick(mode: Mode) -> bool { mode == Mode::A }
        #[op] fn row(x: [f32; [L]]) -> [f32; [L]] { x }";
    for (item, words) in [
        (
            "fn f() -> real { »half(1.0, 2.0) }",
            "`half` does not take 2 arguments",
        ),
        (
            "fn f() -> real { half(»1) }",
            "argument 1 of `half` cannot be an integer",
        ),
        (
            "fn f() -> i64 { »half(1.0) }",
            "the result of `half` cannot be an integer",
        ),
        (
            "fn f() -> bool { pick(»Other::A) }",
            "cannot be the enum `Other`",
        ),
        (
            "fn f(x: [f32; [A, B]]) -> [f32; [A]] { row(»x) }",
            "cannot be a tensor of 2 axes",
        ),
        (
            "fn f(x: [f32; [A]]) -> [f32; [A, A]] { »row(x) }",
            "the result of `row` cannot be",
        ),
        (
            "fn f(x: [f32; [A]]) -> [f32; [A]] { let y = »row(x); y }",
            "name a tensor with its type",
        ),
        (
            "fn f(m: Mode) -> i64 { match »m { Mode::A => 1 } }",
            "does not cover `Mode::B`",
        ),
        (
            "fn f(m: Mode) -> bool { m == Mode::»C }",
            "`Mode` has no variant `C`",
        ),
        (
            "fn f(m: »Missing) -> i64 { 0 }",
            "cannot find an enum called `Missing`",
        ),
        (
            "fn f(s: S) -> i64 { »s.k }",
            "mark its parameter `#[options]`",
        ),
        (
            "fn f(#[options] s: S) -> i64 { s.»j }",
            "`S` has no field `j`",
        ),
        (
            "fn f(#[options] s: S) -> real { s.»k }",
            "`k` cannot be a real",
        ),
        (
            "fn f() -> i64 { g() } #[op] fn g() -> i64 { »f() }",
            "comes to call itself",
        ),
        ("fn »half() -> i64 { 0 }", "declared twice"),
    ] {
        check(&format!("{others}\n#[op] {item}"), words);
    }
}

#[test]
fn in_the_sizes_of_a_split() {
    for (sizes, words) in [
        ("(»2, P)", "write `let size = 2;`"),
        ("(P, »2)", "write `let size = 2;`"),
        ("(»L / P, _)", "write `let size = L / P;`"),
        ("(_, »(P - 1))", "write `let size = (P - 1);`"),
        ("(»P.min(2), _)", "only names"),
    ] {
        let signature = "#[op] fn f(x: [f32; [L]], P: usize) -> [f32; [L]]";
        check(&format!("{signature} {{ |(a, b): {sizes}| 0.0 }}"), words);
    }
}

#[test]
fn other_items_are_ignored() {
    let source = "use std::fmt; const K: usize = 3; fn plain() { loop {} } enum Data { Some(u8) }
        #[derive(Debug)] struct Unit; #[opforge::op] pub(crate) fn one() -> i64 { 1 }";
    let names: Vec<_> = parse_file(source)
        .unwrap()
        .iter()
        .map(|decl| decl.name().to_owned())
        .collect();
    assert_eq!(names, ["one"]);
}
