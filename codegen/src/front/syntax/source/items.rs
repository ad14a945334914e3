//! Cuts a module's tokens into items without parsing them, so that those which no op needs cost
//! little and may hold any Rust.

use std::collections::VecDeque;
use std::iter::Peekable;

use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};
use rustc_hash::FxHashSet;

use crate::front::syntax::checker::is_punct;

pub(super) struct Item {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    /// What follows the visibility, up to and including the braces or the `;`.
    pub tokens: Vec<TokenTree>,
}

pub(super) struct Attribute {
    /// The last name of its path.
    pub name: String,
    rest: Vec<TokenTree>,
    pub span: Span,
}

pub(super) enum Visibility {
    Private,
    Public,
    /// The names in `pub(..)`, without `in`.
    Within(Vec<Ident>),
}

pub(super) fn split(tokens: TokenStream) -> Vec<Item> {
    let mut tokens = tokens.into_iter().peekable();
    let (mut items, mut attributes) = (Vec::new(), Vec::new());
    while tokens.peek().is_some() {
        if let Some(hash) = tokens.next_if(|token| is_punct(token, '#')) {
            let is_inner = tokens.next_if(|token| is_punct(token, '!')).is_some();
            let brackets = next_group(&mut tokens, Delimiter::Bracket).filter(|_| !is_inner);
            attributes.extend(brackets.map(|group| Attribute::read(hash.span(), &group)));
            continue;
        }
        items.push(Item {
            attributes: std::mem::take(&mut attributes),
            visibility: visibility(&mut tokens),
            tokens: rest_of_item(&mut tokens),
        });
    }
    // An `#[op]` with nothing after it is still a mistake to report.
    items.push(Item {
        attributes,
        visibility: Visibility::Private,
        tokens: Vec::new(),
    });
    items
}

type Tokens = Peekable<proc_macro2::token_stream::IntoIter>;

fn visibility(tokens: &mut Tokens) -> Visibility {
    if tokens.next_if(|token| is_word(token, "pub")).is_none() {
        return Visibility::Private;
    }
    let Some(within) = next_group(tokens, Delimiter::Parenthesis) else {
        return Visibility::Public;
    };
    let names = within.stream().into_iter();
    let names = names.filter_map(|token| as_word(&token).cloned());
    Visibility::Within(names.filter(|name| name != "in").collect())
}

/// An attribute starts the next item, so that no `#[op]` is lost in something unfinished.
fn rest_of_item(tokens: &mut Tokens) -> Vec<TokenTree> {
    let is_use = tokens.peek().is_some_and(|token| is_word(token, "use"));
    let mut item = Vec::new();
    while let Some(token) = tokens.next_if(|token| !is_punct(token, '#')) {
        let ends = is_punct(&token, ';') || !is_use && as_group(&token, Delimiter::Brace).is_some();
        item.push(token);
        if ends {
            break;
        }
    }
    item
}

impl Item {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|found| found.name == name)
    }

    /// Whether a build may leave it out, or find it elsewhere.
    pub fn is_conditional(&self) -> bool {
        self.attribute("cfg")
            .or(self.attribute("cfg_attr"))
            .is_some()
    }

    pub fn is_for_tests(&self) -> bool {
        let mut conditions = self.attributes.iter().filter(|found| found.name == "cfg");
        conditions.any(|cfg| ["test", "doctest"].contains(&cfg.arguments().to_string().as_str()))
    }

    /// The place of the word that says what kind of item this is. A macro's call has none.
    fn keyword_place(&self) -> Option<usize> {
        const KINDS: [&str; 10] = [
            "fn", "struct", "enum", "union", "trait", "type", "mod", "use", "impl", "crate",
        ];
        let first_of = |words: &[&str]| {
            let is_plain =
                |token: &&_| matches!(token, TokenTree::Ident(_) | TokenTree::Literal(_));
            let mut start = self.tokens.iter().take_while(is_plain);
            start.position(|token| words.iter().any(|word| is_word(token, word)))
        };
        first_of(&KINDS).or_else(|| first_of(&["const", "static"]))
    }

    pub fn keyword(&self) -> String {
        let place = self.keyword_place();
        place.map_or_else(String::new, |place| self.tokens[place].to_string())
    }

    pub fn name(&self) -> Option<&Ident> {
        let mut rest = self.tokens[self.keyword_place()? + 1..].iter();
        as_word(rest.find(|token| !is_word(token, "mut"))?)
    }

    pub fn body(&self) -> Option<&Group> {
        as_group(self.tokens.last()?, Delimiter::Brace)
    }

    pub fn stream(&self) -> TokenStream {
        self.tokens.iter().cloned().collect()
    }

    /// Whether it is a function whose result is in brackets, as tensors are, or that has none.
    pub fn gives_tensors(&self) -> bool {
        matches!(
            &self.tokens[..],
            [.., TokenTree::Group(_), TokenTree::Group(_)]
        ) && self.signature().is_some()
    }

    pub fn doc(&self) -> String {
        let docs = self.attributes.iter().filter(|found| found.name == "doc");
        let lines = docs.filter_map(Attribute::string);
        let lines = lines.map(|line| line.strip_prefix(' ').unwrap_or(&line).to_owned());
        lines.collect::<Vec<_>>().join("\n")
    }

    pub fn signature(&self) -> Option<String> {
        let [first, .., last, _] = &self.tokens[..] else {
            return None;
        };
        first.span().join(last.span())?.source_text()
    }
}

/// The outermost braces among `tokens`. Those of a macro hold no items until it is expanded.
pub(super) fn blocks(tokens: &[TokenTree]) -> Vec<Group> {
    let (mut blocks, mut pending) = (Vec::new(), VecDeque::from([tokens.to_vec()]));
    while let Some(tokens) = pending.pop_front() {
        for (place, token) in tokens.iter().enumerate() {
            let is_of_macro = match &tokens[..place] {
                [.., rules, _, _] if is_word(rules, "macro_rules") => true,
                [.., TokenTree::Ident(_), bang] => is_punct(bang, '!'),
                _ => false,
            };
            match token {
                TokenTree::Group(_) if is_of_macro => {}
                TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                    blocks.push(group.clone());
                }
                TokenTree::Group(group) => pending.push_back(group.stream().into_iter().collect()),
                _ => {}
            }
        }
    }
    blocks
}

/// Whether there is an attribute with one of `names` anywhere in `block`.
pub(super) fn has_attribute(block: &Group, names: &FxHashSet<String>) -> bool {
    let mut pending = vec![block.stream()];
    while let Some(tokens) = pending.pop() {
        let mut after_hash = false;
        for token in tokens {
            if let TokenTree::Group(group) = &token {
                if after_hash && names.contains(&Attribute::read(group.span(), group).name) {
                    return true;
                }
                pending.push(group.stream());
            }
            after_hash = is_punct(&token, '#');
        }
    }
    false
}

impl Attribute {
    fn read(span: Span, brackets: &Group) -> Self {
        let mut tokens = brackets.stream().into_iter().peekable();
        let is_path = |token: &TokenTree| is_punct(token, ':') || as_word(token).is_some();
        let last = std::iter::from_fn(|| tokens.next_if(is_path)).last();
        Self {
            name: last.map(|name| name.to_string()).unwrap_or_default(),
            rest: tokens.collect(),
            span,
        }
    }

    /// What is in the parentheses of `#[name(..)]`.
    pub fn arguments(&self) -> TokenStream {
        match self.rest.first() {
            Some(TokenTree::Group(arguments)) => arguments.stream(),
            other => other.cloned().into_iter().collect(),
        }
    }

    /// The string of `#[name = ".."]`.
    pub fn string(&self) -> Option<String> {
        let [_, TokenTree::Literal(literal)] = &self.rest[..] else {
            return None;
        };
        match syn::Lit::new(literal.clone()) {
            syn::Lit::Str(string) => Some(string.value()),
            _ => None,
        }
    }
}

fn next_group(tokens: &mut Tokens, delimiter: Delimiter) -> Option<Group> {
    let group = as_group(tokens.peek()?, delimiter)?.clone();
    tokens.next();
    Some(group)
}

fn as_group(token: &TokenTree, delimiter: Delimiter) -> Option<&Group> {
    match token {
        TokenTree::Group(group) if group.delimiter() == delimiter => Some(group),
        _ => None,
    }
}

fn as_word(token: &TokenTree) -> Option<&Ident> {
    match token {
        TokenTree::Ident(word) => Some(word),
        _ => None,
    }
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    as_word(token).is_some_and(|found| found == word)
}
