//! Ops given as text: finds the items of a file, checks each, and links them to one another.

use std::sync::Arc;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use rustc_hash::FxHashMap;
use syn::spanned::Spanned;
use syn::{Error, Result};

use super::checker::{fail, last_name, name_of};
use super::limits::{MAX_FILE_BYTES, MAX_NESTING, STACK_BYTES};
use super::{Attribute, Checked, check, parse_item};
use crate::front::decl::interface::offers;
use crate::front::decl::tree::{Expr, Item};
use crate::front::decl::{Decl, Variant};

/// A mistake in source text. Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}:{column}: {message}")]
pub struct SyntaxError {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

/// The `#[op]` items of Rust source, in order. Items other than those and enums are ignored, and a
/// path is resolved by its last name.
pub fn parse_file(source: &str) -> std::result::Result<Vec<Arc<Decl>>, SyntaxError> {
    let at_start = |message| SyntaxError {
        line: 1,
        column: 1,
        message,
    };
    if source.len() > MAX_FILE_BYTES {
        let (limit, len) = (MAX_FILE_BYTES >> 20, source.len());
        return Err(at_start(format!(
            "a file is limited to {limit} MiB, but this has {len} bytes"
        )));
    }
    let parse = || {
        parse_and_link(source).map_err(|error| SyntaxError {
            line: error.span().start().line,
            column: error.span().start().column + 1,
            message: error.to_string(),
        })
    };
    // proc-macro2 keeps every text that a thread has parsed until the thread ends.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        match thread.spawn_scoped(scope, parse) {
            Ok(thread) => thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(error) => Err(at_start(format!(
                "cannot start the parser's thread: {error}"
            ))),
        }
    })
}

fn parse_and_link(source: &str) -> Result<Vec<Arc<Decl>>> {
    let tokens = source.parse::<TokenStream>().map_err(|error| {
        let message = "this is not Rust: a bracket, string or comment is left open, or a \
                       character is out of place";
        Error::new(error.span(), message)
    })?;
    let mut file = File::default();
    let mut tokens = tokens.into_iter().peekable();
    while let Some(token) = tokens.next() {
        if matches!(&token, TokenTree::Ident(word) if word == "enum") {
            let name = tokens.peek().map(ToString::to_string).unwrap_or_default();
            let name = name.trim_start_matches("r#").to_owned();
            let item = std::iter::once(token).chain(rest_of_item(&mut tokens));
            file.enums.insert(name, item.collect());
        } else if matches!(&token, TokenTree::Punct(hash) if hash.as_char() == '#')
            && let Some(arguments) = tokens.peek().and_then(op_arguments)
        {
            tokens.next();
            file.add(arguments, rest_of_item(&mut tokens).into_iter().collect())
                .map_err(|error| {
                    // An error at the end of the input has no token of its own.
                    match error.span().byte_range().is_empty() {
                        true => Error::new(token.span(), error),
                        false => error,
                    }
                })?;
        }
    }
    let mut linker = Linker {
        states: vec![State::Waiting; file.items.len()],
        variants: FxHashMap::default(),
        file: &file,
    };
    let places = 0..file.items.len();
    places.map(|place| Ok(linker.link(place, 1)?.0)).collect()
}

/// The tokens up to and including the item's braces or `;`.
fn rest_of_item(tokens: &mut impl Iterator<Item = TokenTree>) -> Vec<TokenTree> {
    let mut item = Vec::new();
    for token in tokens {
        let ends = match &token {
            TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
            TokenTree::Punct(punct) => punct.as_char() == ';',
            _ => false,
        };
        item.push(token);
        if ends {
            break;
        }
    }
    item
}

/// What is in the parentheses, if `token` is `[op]`, `[op(..)]` or `[path::op(..)]`.
fn op_arguments(token: &TokenTree) -> Option<TokenStream> {
    let TokenTree::Group(attribute) = token else {
        return None;
    };
    let is_path = |token: &TokenTree| match token {
        TokenTree::Punct(punct) => punct.as_char() == ':',
        other => matches!(other, TokenTree::Ident(_)),
    };
    let mut tokens = attribute.stream().into_iter().peekable();
    let last = std::iter::from_fn(|| tokens.next_if(is_path)).last();
    matches!(last, Some(TokenTree::Ident(name)) if name == "op").then(|| match tokens.next() {
        Some(TokenTree::Group(arguments)) => arguments.stream(),
        other => other.into_iter().collect(),
    })
}

#[derive(Default)]
struct File {
    items: Vec<(Checked, Vec<(u64, u32)>)>,
    places: FxHashMap<String, usize>,
    /// Parsed only if an op uses them.
    enums: FxHashMap<String, TokenStream>,
}

impl File {
    fn add(&mut self, arguments: TokenStream, tokens: TokenStream) -> Result<()> {
        let item = parse_item(tokens)?;
        let checked = check(&Attribute::parse(arguments)?, &item)?;
        let name = checked.item.name.clone();
        if self.places.insert(name.clone(), self.items.len()).is_some() {
            let span = match &item {
                syn::Item::Fn(function) => function.sig.ident.span(),
                other => other.span(),
            };
            return Err(Error::new(span, format!("`{name}` is declared twice")));
        }
        let interface = checked.interface.iter();
        let interface = interface
            .map(|offer| (offer.part.key(), offer.kind.0))
            .collect();
        self.items.push((checked, interface));
        Ok(())
    }
}

#[derive(Clone)]
enum State {
    Waiting,
    Linking,
    /// With the length of its longest chain of calls.
    Linked(Arc<Decl>, usize),
}

struct Linker<'a> {
    file: &'a File,
    states: Vec<State>,
    variants: FxHashMap<String, Vec<Variant>>,
}

impl Linker<'_> {
    fn link(&mut self, place: usize, depth: usize) -> Result<(Arc<Decl>, usize)> {
        if let State::Linked(decl, height) = &self.states[place] {
            return Ok((decl.clone(), *height));
        }
        self.states[place] = State::Linking;
        let file = self.file;
        let checked = &file.items[place].0;
        let (mut links, mut places, mut height) = (Vec::new(), Vec::new(), 1);
        for path in &checked.links {
            let name = last_name(path);
            let Some(&callee) = file.places.get(&name) else {
                return fail(
                    path,
                    format!("cannot find an `#[op]` called `{name}` in this file"),
                );
            };
            if matches!(self.states[callee], State::Linking) {
                return fail(
                    path,
                    format!("`{name}` comes to call itself, but calls are inlined"),
                );
            }
            let too_deep = || {
                fail(
                    path,
                    format!("the nesting of calls is limited to {MAX_NESTING}"),
                )
            };
            if depth >= MAX_NESTING {
                return too_deep();
            }
            let (decl, below) = self.link(callee, depth + 1)?;
            height = height.max(below + 1);
            if height > MAX_NESTING {
                return too_deep();
            }
            links.push(decl);
            places.push(callee);
        }
        for expectation in &checked.expectations {
            let (callee, interface) = &file.items[places[expectation.link]];
            let wanted = &expectation.wanted;
            let is_named = |name: String| {
                let offer = callee
                    .interface
                    .iter()
                    .find(|offer| offer.part == wanted.part);
                offer.and_then(|offer| offer.named.as_ref()).map(last_name) == Some(name)
            };
            if !offers(interface, wanted.part.key(), wanted.kind.0)
                || !wanted.named.as_ref().map(last_name).is_none_or(is_named)
            {
                return Err(Error::new(expectation.span, &expectation.message));
            }
        }
        let decl = Arc::new(Decl::link(self.with_enums(checked)?, links));
        self.states[place] = State::Linked(decl.clone(), height);
        Ok((decl, height))
    }

    /// The item, with every variant of each of its enums in the order of their definition.
    fn with_enums(&mut self, checked: &Checked) -> Result<Item> {
        let mut item = checked.item.clone();
        let mut moved = Vec::new();
        for (of, used) in item.enums.iter_mut().zip(&checked.enums) {
            of.variants = self.variants(&of.name, used.path.span())?;
            let places = used.variants.iter().map(|name| {
                let place = of.variants.iter().position(|v| v.name == name_of(name));
                place.map_or_else(
                    || fail(name, format!("`{}` has no variant `{name}`", of.name)),
                    Ok,
                )
            });
            moved.push(places.collect::<Result<Vec<_>>>()?);
        }
        for expr in &mut item.exprs {
            if let Expr::Variant(of, place) = expr {
                *place = moved[*of][*place];
            }
        }
        for choice in &checked.matches {
            let of = &item.enums[choice.of];
            let covered: Vec<_> = choice.variants.iter().map(name_of).collect();
            if let Some(missing) = of.variants.iter().find(|v| !covered.contains(&v.name)) {
                let message = format!(
                    "this `match` does not cover `{}::{}`",
                    of.name, missing.name
                );
                return Err(Error::new(choice.span, message));
            }
        }
        Ok(item)
    }

    /// A variant's discriminant is its place: text never meets a compiled enum's values.
    fn variants(&mut self, name: &str, used_at: Span) -> Result<Vec<Variant>> {
        if let Some(variants) = self.variants.get(name) {
            return Ok(variants.clone());
        }
        let parsed = self.file.enums.get(name).cloned().map(parse_item);
        let Some(syn::Item::Enum(definition)) = parsed.transpose()? else {
            let message = format!("cannot find an enum called `{name}` in this file");
            return Err(Error::new(used_at, message));
        };
        let mut variants = Vec::new();
        for (place, variant) in definition.variants.iter().enumerate() {
            if !variant.fields.is_empty() {
                return fail(variant, "an enum that an op takes has no fields");
            }
            variants.push(Variant {
                name: name_of(&variant.ident),
                discriminant: place as i64,
            });
        }
        self.variants.insert(name.to_owned(), variants.clone());
        Ok(variants)
    }
}
