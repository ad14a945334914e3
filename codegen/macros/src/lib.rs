//! The `#[op]` attribute: a thin shell over the front end in `opforge-codegen`.
//!
//! An op becomes a function and a type of the same name. The type carries `call`, `vjp` and the
//! checked declaration, so that one `use` brings all of them and rustc resolves calls between ops.

#![forbid(unsafe_code)]

mod function;
mod linkage;
mod options;
mod types;

use opforge_codegen::front::syntax::{self, Attribute, Checked};
use proc_macro2::TokenStream;
use quote::quote;

/// Declares an op, a scalar function that ops share, or a struct of options.
#[proc_macro_attribute]
pub fn op(
    attribute: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    syntax::with_large_stack(|| expand(attribute.into(), item.into())).into()
}

/// What every part of an expansion needs.
struct Context<'a> {
    /// The path of the `opforge` crate, and of its hidden module.
    root: TokenStream,
    glue: TokenStream,
    /// `None` after an error. The item then keeps its outward form, so that its users still
    /// compile and the one error stands alone.
    checked: Option<&'a Checked>,
}

fn expand(attribute: TokenStream, item: TokenStream) -> TokenStream {
    let item = match syntax::parse_item(item) {
        Ok(item) => item,
        Err(error) => return error.into_compile_error(),
    };
    let attribute = Attribute::parse(attribute);
    let root = match attribute.as_ref().map(|attribute| &attribute.crate_path) {
        Ok(Some(path)) => quote!(#path),
        _ => quote!(::opforge),
    };
    let mut checked = attribute.and_then(|attribute| syntax::check(&attribute, &item));
    if let Ok(checked) = &mut checked {
        checked
            .item
            .set_file(proc_macro::Span::call_site().file().as_ref());
    }
    let context = Context {
        glue: quote!(#root::__private),
        root,
        checked: checked.as_ref().ok(),
    };
    let mut tokens = match &item {
        syn::Item::Fn(function) => function::expand(&context, function),
        syn::Item::Struct(options) => options::expand(&context, options),
        other => quote!(#other),
    };
    tokens.extend(checked.err().map(syn::Error::into_compile_error));
    tokens
}
