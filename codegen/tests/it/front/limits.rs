//! Input past a limit is refused, and input within them neither overflows the stack nor blows up.

use opforge_codegen::front::syntax::{MAX_FILE_BYTES, parse_file};

use super::call;

fn scalar(body: &str) -> String {
    format!("#[op] fn f(a: i64) -> [i64; []] {{ || {body} }}")
}

fn refusal(source: &str) -> String {
    parse_file(source)
        .map(drop)
        .expect_err("past a limit")
        .message
}

#[test]
fn deep_or_long_expressions_are_refused() {
    for count in [2000, 8000, 30_000] {
        for body in [
            "-".repeat(count) + "a",
            "|| ".repeat(count) + "a",
            "|a, b| ".repeat(count) + "a",
            "(".repeat(count) + "a" + &")".repeat(count),
            "a".to_owned() + &" + 1".repeat(count),
            "a".to_owned() + &".abs()".repeat(count),
            "if true { 1 } else ".repeat(count) + "{ 0 }",
        ] {
            let message = refusal(&scalar(&body));
            let is_about_size = ["limit", "at most", "closure is"]
                .iter()
                .any(|word| message.contains(word));
            assert!(is_about_size, "{}: {message}", &body[..20]);
        }
        for opener in ["return ", "&", "a = ", "a as A<B, "] {
            refusal(&scalar(&(opener.repeat(count) + "a")));
        }
    }
}

#[test]
fn nesting_within_the_limit_is_accepted() {
    let nested = "(1 + ".repeat(120) + "a" + &")".repeat(120);
    assert_eq!(call().int(1).run(&scalar(&nested)), Ok(vec![121.0]));
    assert_eq!(
        call()
            .int(1)
            .run(&scalar(&("a".to_owned() + &" + 1".repeat(1000)))),
        Ok(vec![1001.0])
    );
    assert!(refusal(&scalar(&("-".repeat(129) + "a"))).contains("limited to 128"));
}

#[test]
fn ranks_tokens_and_files_are_bounded() {
    let rank = format!(
        "#[op] fn f(x: [f32; [{}]]) -> [f32; []] {{ || 0.0 }}",
        "1, ".repeat(33)
    );
    assert!(refusal(&rank).contains("limited to 32"));
    let lets = scalar(&format!("{{ {} a }}", "let a = a;".repeat(14_000)));
    assert!(refusal(&lets).contains("65536 tokens"));
    assert!(refusal(&" ".repeat(MAX_FILE_BYTES + 1)).contains("16 MiB"));
}

#[test]
fn types_that_double_are_refused() {
    let body = format!(
        "{{ {} let b = if true {{ a }} else {{ a }}; 0 }}",
        "let a = (a, a);".repeat(64)
    );
    assert!(refusal(&scalar(&body)).contains("too large"));
}

/// `count` helpers, each of which is `step` of the one before.
fn helpers(count: usize, step: &str) -> String {
    let chain = format!("let h = |i| {step};").repeat(count);
    format!(
        "#[op] fn f(x: [i64; [L]]) -> [i64; [L]] {{ let h = |i| x[[x[[i]]]]; {chain} |i| h(i) }}"
    )
}

#[test]
fn equal_calls_of_a_helper_are_shared() {
    let program = call()
        .ints(&[0, 1])
        .bind(&helpers(60, "if h(i) > 3 { h(i) / 2 } else { h(i) + 1 }"));
    assert!(program.unwrap().graph.node_count() < 20_000);
}

#[test]
fn helpers_that_multiply_or_nest_without_end_are_refused() {
    let source = "#[op] fn f(a: i64) -> [i64; []] { let h = |i| i; ".to_owned()
        + &"let h = |i| h(2 * i) + h(2 * i + 1);".repeat(40)
        + "|| h(a) }";
    assert!(call().int(1).refusal(&source).contains("past the limit"));
    assert!(
        call()
            .ints(&[0])
            .refusal(&helpers(4500, "!h(i)"))
            .contains("past the limit")
    );
}

/// `count` ops, each of which calls the one before twice.
fn chain(count: usize) -> String {
    let next = |n: usize| {
        format!(
            "#[op] fn f{}(x: [f32; [L]]) -> [f32; [L]] {{
                let a: [f32; [L]] = f{n}(x);
                let b: [f32; [L]] = f{n}(x);
                |i| (a[[i]] + b[[i]]) * 0.5 + 1.0
            }}",
            n + 1
        )
    };
    "#[op] fn f0(x: [f32; [L]]) -> [f32; [L]] { x }".to_owned()
        + &(0..count).map(next).collect::<String>()
}

#[test]
fn chained_ops_are_shared() {
    assert_eq!(call().reals(&[1], &[0.5]).run(&chain(100)), Ok(vec![100.5]));
    assert!(refusal(&chain(128)).contains("limited to 128"));
}
