//! Bounds on the size of the input, applied before `syn` recurses over it.

use proc_macro2::{TokenStream, TokenTree};
use syn::{Error, Result};

pub(super) use crate::front::decl::MAX_NESTING;

/// The longest source text, with the files of its modules.
pub const MAX_FILE_BYTES: usize = 16 << 20;
pub(super) const MAX_FILES: usize = 4096;
/// How often a module or an import may be consulted. Globs can make each name a search of them all.
pub(super) const MAX_LOOKUPS: usize = 1 << 22;
/// The height of an expression's tree, in which `a + b + c` counts each operator.
pub(super) const MAX_HEIGHT: usize = 1024;
pub(super) const MAX_ARRAY_LEN: usize = 64;
const MAX_TOKENS: usize = 65_536;

/// `syn` may recurse once for each token of an unfinished statement (`- - - x`, `|| || x`), and
/// takes up to 32 KiB each time in a debug build. Untouched stack costs no memory.
const MAX_OPEN_TOKENS: usize = 8192;
pub(super) const STACK_BYTES: usize = MAX_OPEN_TOKENS * (48 << 10);

struct Level {
    tokens: proc_macro2::token_stream::IntoIter,
    /// Open tokens in the enclosing groups, and in all.
    outer: usize,
    open: usize,
    /// After `|` or `<`, a comma may not end what is open.
    in_list: bool,
}

pub(super) fn check_tokens(tokens: TokenStream) -> Result<()> {
    let level = |tokens: TokenStream, outer| Level {
        tokens: tokens.into_iter(),
        outer,
        open: outer,
        in_list: false,
    };
    let mut levels = vec![level(tokens, 0)];
    let mut count = 0;
    while let Some(current) = levels.last_mut() {
        let Some(token) = current.tokens.next() else {
            levels.pop();
            continue;
        };
        let span = token.span();
        count += 1;
        current.open += 1;
        if count > MAX_TOKENS {
            let message = format!("an op may have at most {MAX_TOKENS} tokens");
            return Err(Error::new(span, message));
        }
        if current.open > MAX_OPEN_TOKENS {
            return Err(too_long(span));
        }
        match token {
            TokenTree::Group(group) => {
                let open = current.open;
                if levels.len() > MAX_NESTING {
                    return Err(too_deep(group.span_open()));
                }
                levels.push(level(group.stream(), open));
            }
            TokenTree::Punct(punct) => match punct.as_char() {
                '|' | '<' => current.in_list = true,
                ',' if !current.in_list => current.open = current.outer,
                ';' => (current.open, current.in_list) = (current.outer, false),
                _ => {}
            },
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn too_deep(span: proc_macro2::Span) -> Error {
    Error::new(span, format!("nesting is limited to {MAX_NESTING} levels"))
}

pub(super) fn too_long(span: proc_macro2::Span) -> Error {
    let message =
        "this expression is past the limit on length and nesting; name its parts with `let`";
    Error::new(span, message)
}
