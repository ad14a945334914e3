//! The front end: parses and checks `#[op]` items, for the macro and for text alike.
//!
//! An item is checked alone. What it assumes about other items comes out as [`Expectation`]s and
//! [`Match`]es, which the macro hands to rustc and [`source`] settles for text.

mod builtins;
mod calls;
mod checker;
mod control;
mod folds;
mod habits;
mod limits;
mod shapes;
mod signature;
pub mod source;
mod splits;
mod statements;
mod tensors;
mod types;
mod updates;
mod values;

use proc_macro2::{Span, TokenStream};
use syn::parse::Parser;
use syn::{Error, Ident, Path, Result};

use crate::front::decl::interface::{Kind, Part};
use crate::front::decl::tree::{Item, Link};
pub use checker::{type_ident, ungroup_type};
pub use limits::MAX_FILE_BYTES;
pub use shapes::TensorSyntax;
pub use signature::{strip_mut, strip_option};
pub use source::{SyntaxError, parse_file};

/// One checked item, with the tokens by which it refers to others.
pub struct Checked {
    pub item: Item,
    /// The callees and option structs, by [`Link`].
    pub links: Vec<Path>,
    /// One for each of [`Item::enums`].
    pub enums: Vec<EnumUse>,
    /// Pairs of places in `enums`, which are spelled differently but must be one enum.
    pub same_enums: Vec<[usize; 2]>,
    /// What the item offers to others.
    pub interface: Vec<Offer>,
    pub expectations: Vec<Expectation>,
    pub matches: Vec<Match>,
}

pub struct EnumUse {
    pub path: Path,
    pub variants: Vec<Ident>,
}

pub struct Offer {
    pub part: Part,
    pub kind: Kind,
    /// The type, if it is an enum or an option struct.
    pub named: Option<Path>,
}

/// An [`Offer`] that another item must make.
pub struct Expectation {
    pub link: Link,
    pub wanted: Offer,
    pub span: Span,
    pub message: String,
}

/// A `match` with no `_` arm, which must cover its enum.
pub struct Match {
    /// A place in [`Checked::enums`].
    pub of: usize,
    pub variants: Vec<Ident>,
    pub span: Span,
}

/// The arguments of `#[op(..)]`.
#[derive(Default)]
pub struct Attribute {
    pub dynamic: Vec<Ident>,
    pub vjp: Option<Path>,
    pub crate_path: Option<Path>,
}

impl Attribute {
    /// Call this within [`with_large_stack`].
    pub fn parse(tokens: TokenStream) -> Result<Attribute> {
        limits::check_tokens(tokens.clone())?;
        let mut attribute = Attribute::default();
        let parser = syn::meta::parser(|meta| {
            if meta.path.is_ident("crate") {
                attribute.crate_path = Some(meta.value()?.call(Path::parse_mod_style)?);
                Ok(())
            } else if meta.path.is_ident("vjp") {
                attribute.vjp = Some(meta.value()?.call(Path::parse_mod_style)?);
                Ok(())
            } else if meta.path.is_ident("dynamic") {
                meta.parse_nested_meta(|name| {
                    attribute.dynamic.push(name.path.require_ident()?.clone());
                    Ok(())
                })
            } else {
                Err(meta.error("expected `dynamic(name, ..)`, `vjp = op` or `crate = path`"))
            }
        });
        parser.parse2(tokens)?;
        Ok(attribute)
    }
}

/// Parses an item, unless it is past a limit. Call this within [`with_large_stack`].
pub fn parse_item(tokens: TokenStream) -> Result<syn::Item> {
    limits::check_tokens(tokens.clone())?;
    syn::parse2(tokens.clone())
        .map_err(|error| splits::size_that_is_no_name(tokens).unwrap_or(error))
}

/// Checks a function or an option struct. Call this within [`with_large_stack`].
pub fn check(attribute: &Attribute, item: &syn::Item) -> Result<Checked> {
    match item {
        syn::Item::Fn(function) => signature::check_function(attribute, function),
        syn::Item::Struct(options) => signature::check_struct(attribute, options),
        _ => Err(Error::new(
            Span::call_site(),
            "`#[op]` goes on a function, or on a struct of options",
        )),
    }
}

/// Runs `work` on a stack that any item within the limits fits in. The thread stays the same, since
/// a macro's tokens cannot leave theirs.
pub fn with_large_stack<R>(work: impl FnOnce() -> R) -> R {
    stacker::grow(limits::STACK_BYTES, work)
}
