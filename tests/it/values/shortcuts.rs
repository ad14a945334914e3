//! Which instructions the emitted kernels use.

use opforge::Result;
use opforge_codegen::DType::{self, F16, F32};

use super::Case;

fn source(body: &str, dtype: DType, shape: [usize; 2]) -> Result<String> {
    let source = format!("fn f<T: Float>(x: [T; [R, D]]) -> [T; [R, D]] {{ {body} }}");
    let plan = Case::new(&source)?
        .reals("x", dtype, &shape, &[1.0])
        .plan()?;
    let kernels = plan
        .launches
        .iter()
        .filter_map(|launch| launch.source.split_once("extern \"C\""));
    Ok(kernels.map(|(_prelude, kernel)| kernel).collect())
}

#[test]
fn quick_instructions_serve_only_where_no_step_magnifies_them() -> Result<()> {
    for (element, is_quick) in [
        ("x[[r, d]].exp() / sum(0..D, |k| x[[r, k]].exp())", true),
        ("x[[r, d]] * x[[r, d]].sigmoid()", true),
        ("(x[[r, d]].exp() + 1.0).sqrt()", true),
        ("x[[r, d]].exp() - 1.0", false),
        ("x[[r, d]].exp() + x[[r, 0]]", false),
        ("x[[r, d]].sigmoid().ln()", false),
        ("(x[[r, d]] / x[[r, 0]]).powf(1000.5)", false),
        ("(x[[r, d]] / x[[r, 0]]).floor()", false),
        ("sum(0..D, |k| x[[r, k]] / x[[r, 0]])", false),
        ("sum(0..D, |k| x[[r, k]] * x[[0, k]].exp())", false),
    ] {
        let body = format!("|r, d| {element}");
        assert_eq!(
            source(&body, F16, [64, 256])?.contains("= quick_"),
            is_quick,
            "{element}"
        );
        assert!(
            !source(&body, F32, [64, 256])?.contains("= quick_"),
            "{element}"
        );
    }
    Ok(())
}

/// The sum down so long a column takes kernels of its own.
#[test]
fn a_later_kernel_can_magnify_an_error() -> Result<()> {
    for (element, is_quick) in [
        ("total[[d]] * x[[r, d]]", true),
        ("total[[d]] - x[[r, d]]", false),
    ] {
        let body = format!(
            "let total: [real; [D]] = |d| sum(0..R, |r| x[[r, d]].exp()); |r, d| {element}"
        );
        let source = source(&body, F16, [300_000, 2])?;
        assert!(source.matches("__global__").count() > 1);
        assert_eq!(source.contains("= quick_exp("), is_quick, "{element}");
    }
    Ok(())
}

#[test]
fn a_row_shares_the_work_on_its_divisor() -> Result<()> {
    for (root, function) in [("", "= shared_div("), (".sqrt()", "= moderate_div(")] {
        let body = format!("|r, d| x[[r, d]] / sum(0..D, |k| x[[r, k]]){root} - 1.0");
        for dtype in [F16, F32] {
            assert!(source(&body, dtype, [512, 1024])?.contains(function));
        }
    }
    Ok(())
}
