//! Text resolves names as rustc does.

use std::fs;

use opforge::text::{Op, Source};
use opforge::{Device, Result, Tensor};

use super::{assert_refused, counting};

fn result_of(op: Result<Op>) -> Result<Vec<f32>> {
    let (op, x) = (op?, counting(&Device::cpu(), &[3])?);
    let y: Tensor<f32> = op.arguments().tensor("x", &x).call()?.run()?;
    y.to_vec()
}

/// Gives each source both to rustc and to `Op::parse`. Its op `f` must turn [0, 1, 2] into `$result`.
macro_rules! as_in_rust {
    ($($name:ident == $result:tt { $($source:tt)* })*) => {$(
        #[allow(unused, hidden_glob_reexports, clippy::all)]
        #[rustfmt::skip]
        mod $name {
            $($source)*

            #[test]
            fn in_both() -> opforge::Result<()> {
                let x = super::counting(&opforge::Device::cpu(), &[3])?;
                assert_eq!(f(&x)?.to_vec()?, $result);
                let op = opforge::text::Op::parse(stringify!($($source)*), "f");
                assert_eq!(super::result_of(op)?, $result);
                Ok(())
            }
        }
    )*};
}

as_in_rust! {
    a_path_passes_over_a_namesake == [2.0, 1.0, 0.0] {
        use opforge::op;
        #[op] fn flip(x: [f32; [L]], axis: i64) -> [f32; [L]] { x }
        #[op] fn f(x: [f32; [L]]) -> [f32; [L]] { flip(::opforge::ops::flip(x, 0), 0) }
    }
    an_item_hides_a_glob == [0.0, 1.0, 2.0] {
        use opforge::{op, ops::*};
        #[op] fn flip(x: [f32; [L]], axis: i64) -> [f32; [L]] { x }
        #[op] fn f(x: [f32; [L]]) -> [f32; [L]] { flip(x, 0) }
    }
    a_plain_function_hides_no_op == [2.0, 1.0, 0.0] {
        use opforge::{op, ops::*};
        fn flip() {}
        #[op] fn f(x: [f32; [L]]) -> [f32; [L]] { flip(x, 0) }
    }
    groups_and_renames == [1.0, 0.0, 2.0] {
        use opforge::{op as kernel, ops::{self as std_ops, Roll as By, {flip as mirror}}};
        extern crate opforge as forge;
        #[kernel] fn f(x: [f32; [L]]) -> [f32; [L]] {
            let a: [f32; [L]] = mirror(std_ops::roll(x, By::new(1)), 0);
            forge::ops::flip(mirror(a, 0), 0)
        }
    }
    modules_and_reexports == [321.0, 322.0, 323.0] {
        use opforge::op;
        pub use outer::f;
        use helpers::*;
        use outer::*;
        #[op] fn h() -> i64 { 1 }
        mod outer {
            use super::*;
            #[op] fn h() -> i64 { 20 }
            pub mod helpers {
                pub(in super::super) use self::deep::h as hundreds;
                mod deep { #[opforge::op] pub fn h() -> i64 { 300 } }
            }
            #[op] pub fn f(x: [f32; [L]]) -> [f32; [L]] {
                |i| x[[i]] + (super::h() + self::h() + hundreds()) as real
            }
        }
    }
    a_glob_brings_only_what_is_visible == [2.0, 2.0, 2.0] {
        use {a::*, b::*, c::*};
        mod a { #[opforge::op] fn h() -> i64 { 1 } pub use super::*; }
        mod b { #[opforge::op] pub(super) fn h() -> i64 { 2 } }
        mod c { pub(super) use super::b::h; use super::d::*; }
        mod d { #[opforge::op] pub fn h() -> i64 { 3 } }
        #[opforge::op] fn f(x: [f32; [L]]) -> [f32; [L]] { |i| h() as real }
    }
    an_import_may_meet_itself_through_a_glob == [1.0, 1.0, 1.0] {
        mod a { pub use super::b::h; }
        mod b { pub use {super::c::*, d::*}; mod d { #[opforge::op] pub fn h() -> i64 { 1 } } }
        mod c { pub use super::a::h; }
        #[opforge::op] fn f(x: [f32; [L]]) -> [f32; [L]] { |i| c::h() as real }
    }
    standard_enums_and_options == [1.0, 0.0, 1.0] {
        use opforge::{op, ops};
        type Mode = ops::PadMode;
        enum PadMode { Reflect }
        #[op] fn f(x: [f32; [L]]) -> [f32; [L]] {
            let row: [f32; [1, L]] = |r, i| x[[i]];
            let padded: [f32; [H, W]] =
                ops::pad2d(row, ops::Pad2d::new().cols([1, 0]).mode(Mode::Reflect));
            |i| padded[[0, i]]
        }
    }
    other_rust_is_left_alone == [0.0, 1.0, 2.0] {
        use std::{fmt::{self, Write as _}, io::*};
        use crate::runtime::counting;
        const UNIT: Unit = if true { Unit {} } else { Unit {} };
        struct Unit {}
        macro_rules! make { ($name:ident) => { pub fn $name() {} } }
        mod made { make!(thing); pub const unsafe fn other() {} }
        use made::{other, thing};
        mod unused { #[opforge::op] fn g(x: [f32; [L]]) -> [f32; [L]] { crate::runtime::names::modules_and_reexports::f(x) } }
        #[opforge::op] fn f(x: [f32; [L]]) -> [f32; [L]] { x }
    }
}

/// Writes out `NAME=7` as a public op that gives sevens, and `NAME=path()` as one that calls `path`.
fn expand(short: &str) -> String {
    let words = short.split(' ').map(|word| match word.split_once('=') {
        Some((name, body)) if !name.is_empty() && !body.is_empty() => {
            let body = match body.strip_suffix("()") {
                Some(path) => format!("{path}(x)"),
                None => format!("|i| {body}.0"),
            };
            format!("#[op] pub fn {name}(x: [f32; [L]]) -> [f32; [L]] {{ {body} }}")
        }
        _ => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_wrong_name_is_shown_where_it_stands() {
    for (marked, words) in [
        ("g=1 mod m { f=»g() }", "import `crate::g`"),
        ("f=»flip()", "import `opforge::ops::flip`"),
        ("g=1 f=»other::g()", "no other crate"),
        ("g=1 f=opforge::ops::»g()", "`g` in `opforge::ops`"),
        ("f=»super::g()", "no `super`"),
        ("#[op] fn g() -> i64 { 1 } f=»super::g()", "no `super`"),
        ("g=1 mod m {} f=crate::m::»g()", "`g` in `crate::m`"),
        (
            "use super::*; g=1 f=opforge::ops::»g()",
            "`g` in `opforge::ops`",
        ),
        ("mod m { g=1 } f=::»m::g()", "cannot find a module"),
        ("use opforge::ops::»sofmax;", "cannot find an item"),
        ("use opforge::ops::»conv::conv2d;", "private"),
        ("mod m { g=1 } use m::{g, »h};", "`h` in `crate::m`"),
        ("mod m { mod n { g=1 } } f=m::»n::g()", "private"),
        ("g=1 mod m { use super::*; } f=m::»g()", "private"),
        (
            "mod a { g=1 } mod b { g=2 } use {a::*, b::*}; f=»g()",
            "ambiguous",
        ),
        ("mod m { g=1 } use m::*; use »other::g; f=g()", "`other`"),
        ("use opforge::ops::flip; »flip=1", "declared twice"),
        (
            "mod a { pub use super::b::»g; } mod b { pub use super::a::g; }",
            "`g`",
        ),
        ("fn g() {} f=»g()", "not declared with `#[op]`"),
        ("mod m; f=m::»g()", "load this text by its path"),
        ("mod m { g=»super::f() } f=m::g()", "comes to call itself"),
        (
            "mod m { pub enum E { B, A } } enum E { A, B } #[op] fn f(e: E) -> bool { e == »m::E::A }",
            "found `crate::m::E`",
        ),
        (
            "mod m { pub enum E { A } #[op] pub fn g(e: E) -> i64 { 0 } } enum E { A } \
             #[op] fn f() -> i64 { m::g(»E::A) }",
            "it must be `crate::m::E`",
        ),
    ] {
        let marked = format!("// A comment.\n{}", expand(marked));
        let error = Source::parse(&marked.replace('»', "")).expect_err(&marked);
        let error = error.to_string();
        let column = marked.lines().nth(1).unwrap().find('»').unwrap() + 1;
        assert!(
            error.starts_with(&format!("2:{column}: ")),
            "{marked}\n{error}"
        );
        assert!(error.contains(words), "{marked}\n{error}");
    }
}

#[test]
fn an_error_has_carets_under_its_token() {
    let error = Source::parse("#[op]\nfn f() -> i64 {\n\tlost()\n}").unwrap_err();
    let lines = [
        "3:2: cannot find an `#[op]` called `lost` here",
        " 3 |  lost()",
        "   |  ^^^^",
    ];
    assert_eq!(error.to_string(), lines.join("\n"));
}

#[test]
fn an_op_is_named_by_its_path_or_a_unique_name() -> Result<()> {
    let source = expand(
        "f=1 pub use a::g as k; use opforge::ops::*; #[cfg(test)] mod tests { h=0 } \
         mod a { f=2 g=3 flip=4 mod b { g=5 h=6 } }",
    );
    for (name, value) in [
        ("f", 1),
        ("a::f", 2),
        ("crate::a::b::g", 5),
        ("h", 6),
        ("k", 3),
    ] {
        assert_eq!(result_of(Op::parse(&source, name))?, [value as f32; 3]);
    }
    assert_refused(Op::parse(&source, "g"), &["ambiguous", "a::g, a::b::g"]);
    assert_refused(Op::parse(&source, "flip"), &["a::flip, opforge::ops::flip"]);
    assert_refused(Op::parse(&source, "b::h"), &["no tensor op", "a::b::h"]);
    assert_refused(Op::parse("", "roll"), &["`opforge::ops::roll`"]);
    Op::parse("", "opforge::ops::roll").map(drop)
}

#[test]
fn an_op_in_a_function_sees_the_names_around_it() -> Result<()> {
    let source = expand(
        "g=1 macro_rules! m { () => { no=lost() } } \
         fn main() { g=2 run(|| { a=g() b=self::g() mod m { c=super::g() } }); m! { no=lost() } }",
    );
    assert_eq!(Source::parse(&source)?.checked(), 5);
    for (name, value) in [("g", 1), ("main::g", 2), ("a", 2), ("b", 1), ("c", 1)] {
        assert_eq!(
            result_of(Op::parse(&source, name))?,
            [value as f32; 3],
            "{name}"
        );
    }
    Ok(())
}

fn folder_of(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, expand(text)).unwrap();
    }
    folder
}

#[test]
fn modules_are_read_from_their_files() -> Result<()> {
    let folder = folder_of(&[
        (
            "lib.rs",
            "mod a; mod b; mod i { pub mod j; } #[cfg(unix)] mod absent; f=a::c::f()",
        ),
        (
            "a.rs",
            "pub mod c; #[path = \"x/p.rs\"] mod p; mod i { #[path = \"q.rs\"] mod q; }",
        ),
        ("a/c.rs", "f=crate::i::j::f()"),
        ("a/i/q.rs", "f=2"),
        ("x/p.rs", "mod r;"),
        ("x/r.rs", "f=3"),
        ("b/mod.rs", "mod d; #[path = \"../x\"] mod i { mod r; }"),
        ("b/d.rs", "f=4"),
        ("i/j.rs", "f=1"),
    ]);
    let load = |file, name| result_of(Op::load(folder.path().join(file), name));
    for (name, value) in [
        ("f", 1),
        ("a::i::q::f", 2),
        ("a::p::r::f", 3),
        ("b::d::f", 4),
        ("b::i::r::f", 3),
    ] {
        assert_eq!(load("lib.rs", name)?, [value as f32; 3], "{name}");
    }
    let part = folder_of(&[("a.rs", "mod c; f=c::f()"), ("a/c.rs", "f=5")]);
    assert_eq!(
        result_of(Op::load(part.path().join("a.rs"), "f"))?,
        [5.0; 3]
    );
    Ok(())
}

#[test]
fn a_file_of_a_crate_sees_the_rest_of_it() -> Result<()> {
    let folder = folder_of(&[
        (
            "lib.rs",
            "mod a; mod prelude { pub use crate::a::b::*; } g=1 broken=lost()",
        ),
        ("a/mod.rs", "pub mod b; pub use b::*; h=2"),
        (
            "a/b.rs",
            "g=3 h=4 own=crate::a::b::g() passed_on=super::g() by_prelude=crate::prelude::g() \
             of_the_parent=super::h() of_the_root=crate::g()",
        ),
    ]);
    let file = folder.path().join("a/b.rs");
    assert_eq!(Source::load(&file)?.checked(), 7);
    for (name, value) in [
        ("own", 3),
        ("passed_on", 3),
        ("by_prelude", 3),
        ("of_the_parent", 2),
        ("of_the_root", 1),
    ] {
        assert_eq!(
            result_of(Op::load(&file, name))?,
            [value as f32; 3],
            "{name}"
        );
    }
    assert_refused(Op::load(&file, "broken"), &["b.rs: ", "no tensor op"]);
    Ok(())
}

#[test]
fn without_its_crate_a_path_may_come_back_to_the_source() -> Result<()> {
    for text in [
        "f=crate::kernels::g()",
        "f=super::g()",
        "f=super::kernels::g()",
        "use crate::nn::kernels; f=kernels::g()",
        "mod util {} use crate::util::helper; f=g()",
        "pub enum E { A } #[op] fn is_a(e: crate::kernels::E) -> bool { e == E::A } f=g()",
    ] {
        let text = format!("g=7 {text}");
        assert_eq!(
            result_of(Op::parse(&expand(&text), "f"))?,
            [7.0; 3],
            "{text}"
        );
        for path in ["kernels.rs", "kernels/mod.rs"] {
            let folder = folder_of(&[(path, &text)]);
            assert_eq!(
                result_of(Op::load(folder.path().join(path), "f"))?,
                [7.0; 3],
                "{text}"
            );
        }
    }
    let by_glob = "g=7 use super::*; f=kernels::g()";
    Source::load(
        folder_of(&[("kernels.rs", by_glob)])
            .path()
            .join("kernels.rs"),
    )?;
    assert_refused(Source::parse(&expand(by_glob)), &["no other crate"]);
    for (path, text, words) in [
        ("kernels.rs", "g=7 f=crate::other::g()", "`other`"),
        ("lib.rs", "g=7 f=super::g()", "no `super`"),
    ] {
        assert_refused(
            Source::load(folder_of(&[(path, text)]).path().join(path)),
            &[words],
        );
    }
    Ok(())
}

#[test]
fn a_mistake_among_files_names_the_file() {
    let refused = |files: &[(&str, &str)], words: &[&str]| {
        assert_refused(Source::load(folder_of(files).path().join("lib.rs")), words);
    };
    let root = ("lib.rs", "mod a;");
    refused(&[root], &["lib.rs:1:5: ", "a.rs or ", "mod.rs"]);
    refused(&[root, ("a.rs", ""), ("a/mod.rs", "")], &["in both"]);
    refused(&[root, ("a.rs", "\n f=lost()")], &["a.rs:2:", "`lost`"]);
    refused(&[root, ("a.rs", "\n\n{")], &["a.rs:3:1: ", "not Rust"]);
    let back = ("a/mod.rs", "#[path = \"../lib.rs\"] mod again;");
    refused(&[root, back], &["mod.rs:1:27: ", "cycle"]);
    refused(&[("lib.rs", "mod lib;")], &["cycle"]);
}

#[test]
fn sources_that_multiply_or_nest_without_end_are_refused() {
    let twice = |n| format!("#[path = \"{n}.rs\"] mod a; #[path = \"{n}.rs\"] mod b;");
    let files: Vec<_> = (0..40).map(|n| (format!("{n}.rs"), twice(n + 1))).collect();
    let mut files: Vec<_> = files.iter().map(|(at, text)| (&**at, &**text)).collect();
    files.push(("40.rs", ""));
    assert_refused(
        Source::load(folder_of(&files).path().join("0.rs")),
        &["4096 files"],
    );
    let nested = "mod m {".repeat(1000) + &"}".repeat(1000);
    assert_refused(Source::parse(&nested), &["limited to 128"]);
    let chain: String = (0..1000)
        .map(|n| format!("use a{} as a{n};", n + 1))
        .collect();
    assert_refused(Source::parse(&chain), &["limited to 128"]);
}

#[test]
fn modules_that_all_import_one_another_resolve() -> Result<()> {
    let module = |n| {
        format!(
            "pub use m{n}::*; mod m{n} {{ use crate::op; pub use super::*; g{n}=g{}() }} ",
            n / 2 + 200
        )
    };
    let ends: String = (200..300)
        .map(|n| format!("mod e{n} {{ g{n}={n} }} pub use e{n}::*; "))
        .collect();
    let unknown: String = (0..20)
        .map(|n| format!("mod u{n} {{ pub use crate::lost; }} pub use u{n}::*; "))
        .collect();
    let source = expand(&((0..200).map(module).collect::<String>() + &ends + &unknown));
    assert_eq!(Source::parse(&source)?.checked(), 300);
    assert_eq!(result_of(Op::parse(&source, "g9"))?, [204.0; 3]);
    Ok(())
}

#[test]
fn every_standard_op_is_there_with_its_documentation() -> Result<()> {
    let on_disk = Source::load(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ops/mod.rs"))?;
    let standard = Source::standard()?;
    for op in standard.ops() {
        let name = op.path();
        assert!(!op.doc().is_empty() && op.signature().starts_with(&format!("fn {name}")));
        assert!(
            on_disk
                .ops()
                .any(|other| other.signature() == op.signature())
        );
    }
    let flip = Op::standard("flip")?;
    assert!(standard.ops().any(|op| op.doc() == flip.doc()));
    assert!(
        flip.signature()
            .ends_with("axis: i64) -> [E; [..A, L, ..B]]")
    );
    assert_refused(Op::standard("window_count"), &["no tensor op", "conv2d"]);
    Ok(())
}
