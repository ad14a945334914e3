//! The sizes of `|(a, b): (A, B)|` stand where Rust wants types, so a number there stops the parser
//! before the checker can say what is wrong.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use syn::Error;

use super::checker::is_punct;

/// Finds a split's size that is no type, and says what to write.
pub(super) fn size_that_is_no_name(tokens: TokenStream) -> Option<Error> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    (0..tokens.len()).find_map(|place| match &tokens[..=place] {
        [
            ..,
            start,
            TokenTree::Group(parts),
            colon,
            TokenTree::Group(sizes),
        ] if (is_punct(start, '|') || is_punct(start, ','))
            && is_punct(colon, ':')
            && [parts, sizes].map(Group::delimiter) == [Delimiter::Parenthesis; 2] =>
        {
            first_that_is_no_type(sizes)
        }
        [.., TokenTree::Group(group)] => size_that_is_no_name(group.stream()),
        _ => None,
    })
}

fn first_that_is_no_type(sizes: &Group) -> Option<Error> {
    let tokens: Vec<_> = sizes.stream().into_iter().collect();
    let sizes = tokens.split(|token| is_punct(token, ','));
    let mut sizes = sizes.map(|size| size.iter().cloned().collect::<TokenStream>());
    let size = sizes.find(|size| {
        syn::parse2::<syn::Type>(size.clone()).is_err()
            && syn::parse2::<syn::Expr>(size.clone()).is_ok()
    })?;
    let message = format!(
        "Rust allows only names among a split's sizes: write `let size = {size};` before the \
         closure and `size` here, or `_` to infer one size"
    );
    Some(Error::new_spanned(size, message))
}
