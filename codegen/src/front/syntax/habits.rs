//! What people write out of habit from ordinary Rust, each with what to write in an op.

use quote::ToTokens;
use syn::{Path, Result, Stmt};

use super::checker::{as_ident, fail, ungroup};

/// A loop comes after its `let mut`, whose own error would say less.
pub(super) fn refuse_loops(statements: &[Stmt]) -> Result<()> {
    statements.iter().try_for_each(|statement| match statement {
        Stmt::Expr(expr, _) => refuse_loop(ungroup(expr)),
        _ => Ok(()),
    })
}

pub(super) fn refuse_loop(expr: &syn::Expr) -> Result<()> {
    const ENDLESS: &str = "an op has no loop without a range; give the most steps, as in \
        `fold(0..N, first, |state, _| if done { state } else { next })`";
    match expr {
        syn::Expr::ForLoop(each) => {
            let (range, index) = (range_text(&each.expr), short_text(&each.pat, "i"));
            let message = format!(
                "an op has no `for`; a tensor is `|{index}| element`, a total is \
                 `sum({range}, |{index}| term)`, and any other running value is \
                 `fold({range}, first, |state, {index}| next)`"
            );
            fail(each.for_token, message)
        }
        syn::Expr::While(until) => fail(until.while_token, ENDLESS),
        syn::Expr::Loop(forever) => fail(forever.loop_token, ENDLESS),
        _ => Ok(()),
    }
}

/// Refuses a chain of methods that starts from a range, or from `iter()`.
pub(super) fn refuse_iterator(last: &syn::ExprMethodCall) -> Result<()> {
    const REDUCTIONS: [&str; 6] = ["sum", "product", "max", "min", "any", "all"];
    let mut first = last;
    let starts = |call: &syn::ExprMethodCall| {
        call.args.is_empty() && (call.method == "iter" || call.method == "into_iter")
            || matches!(ungroup(&call.receiver), syn::Expr::Range(_))
    };
    while !starts(first) {
        let syn::Expr::MethodCall(earlier) = ungroup(&first.receiver) else {
            return Ok(());
        };
        first = earlier;
    }
    let range = range_text(&first.receiver);
    let term = as_ident(&first.receiver).map_or("term".into(), |name| format!("{name}[[i]]"));
    let reduction = REDUCTIONS.into_iter().find(|name| last.method == name);
    let instead = match reduction {
        None if last.method == "fold" => format!("fold({range}, first, |state, i| next)"),
        _ => format!("{}({range}, |i| {term})", reduction.unwrap_or("sum")),
    };
    fail(
        &first.method,
        format!("an op has no iterators; write `{instead}`"),
    )
}

/// Refuses a constant of `f32` or `f64`, such as `std::f32::consts::PI`.
pub(super) fn refuse_float_constant(path: &Path) -> Result<()> {
    use std::f64::consts;
    let names = Vec::from_iter(path.segments.iter().map(|part| part.ident.to_string()));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let ([.., "f32" | "f64", "consts", name]
    | ["std" | "core", "f32" | "f64", name]
    | ["f32" | "f64", name]) = names[..]
    else {
        return Ok(());
    };
    let literal = |value: f64| format!("{value:?}");
    let instead = match name {
        "PI" | "INFINITY" | "NEG_INFINITY" | "NAN" => name.to_owned(),
        "TAU" => "2.0 * PI".into(),
        "MAX" => "INFINITY".into(),
        "MIN" => "NEG_INFINITY".into(),
        _ if let Some(parts) = name.strip_prefix("FRAC_PI_") => format!("PI / {parts}.0"),
        "E" => literal(consts::E),
        "LN_2" => literal(consts::LN_2),
        "LN_10" => literal(consts::LN_10),
        "LOG2_E" => literal(consts::LOG2_E),
        "SQRT_2" => literal(consts::SQRT_2),
        "FRAC_1_SQRT_2" => literal(consts::FRAC_1_SQRT_2),
        "FRAC_2_SQRT_PI" => literal(consts::FRAC_2_SQRT_PI),
        _ => {
            return fail(
                path,
                "an op does not see Rust's constants; write its value as a literal",
            );
        }
    };
    fail(
        path,
        format!("an op does not see Rust's constants; write `{instead}`"),
    )
}

fn range_text(expr: &syn::Expr) -> String {
    match ungroup(expr) {
        syn::Expr::Range(range) => short_text(range, "0..N").replace(" .. ", ".."),
        _ => "0..N".into(),
    }
}

/// The tokens as text, if they are few enough to read in a message.
fn short_text(tokens: &impl ToTokens, otherwise: &str) -> String {
    let text = Some(tokens.to_token_stream().to_string()).filter(|text| text.len() <= 24);
    text.unwrap_or_else(|| otherwise.to_owned())
}
