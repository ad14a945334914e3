//! The state of checking one item: the tree so far, the names in scope and their types.

use std::fmt::Display;

use proc_macro2::{Span, TokenTree};
use quote::ToTokens;
use rustc_hash::FxHashMap;
use syn::ext::IdentExt;
use syn::{Error, Ident, Path, Result};

use super::calls::Assumption;
use super::types::{self, Classes, Rank, Ty, Unifier};
use super::{EnumUse, Match};
use crate::DType;
use crate::front::decl::tree::{Body, Expr, ExprId, Item, Link, Slot, TensorSpec};
use crate::front::decl::{Bound, Elem, Enum, Variant};

pub(super) struct Checker {
    pub item: Item,
    pub types: Unifier,
    pub locals: Vec<Local>,
    /// For each name, the slots that it has stood for, innermost last.
    names: FxHashMap<String, Vec<Slot>>,
    in_scope: Vec<Slot>,
    pub links: Vec<Path>,
    link_places: FxHashMap<String, Link>,
    pub enums: Vec<EnumUse>,
    enum_places: FxHashMap<String, usize>,
    pub assumptions: Vec<Assumption>,
    pub fields: FxHashMap<(Link, String), Ty>,
    pub matches: Vec<Match>,
    /// The first thing met, in the expression being watched, that a size cannot depend on.
    pub varying: Option<Span>,
    /// That of the innermost expression being lowered.
    pub line: u32,
    /// The items that are taken from values whose type only another op knows: `whole.place`.
    pub projections: Vec<(Ty, usize, Ty)>,
    pub height: usize,
    pub nesting: usize,
}

pub(super) struct Local {
    pub ty: Ty,
    /// Whether it depends on data, an index or a real argument.
    pub varying: bool,
    /// The declared type of a tensor that statements may change.
    pub mutable: Option<TensorSpec>,
}

/// A lowered expression and its type.
pub(super) type Typed = (ExprId, Ty);

pub(super) fn fail<T>(at: impl ToTokens, message: impl Display) -> Result<T> {
    Err(Error::new_spanned(at, message))
}

pub(super) fn name_of(ident: &Ident) -> String {
    ident.unraw().to_string()
}

pub(super) fn last_name(path: &Path) -> String {
    let last = path.segments.last();
    last.map_or_else(String::new, |segment| name_of(&segment.ident))
}

pub(super) fn is_punct(token: &TokenTree, punct: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == punct)
}

pub(super) fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// Looks through parentheses, and through the invisible ones around a `macro_rules!` fragment.
pub(super) fn ungroup(mut expr: &syn::Expr) -> &syn::Expr {
    loop {
        expr = match expr {
            syn::Expr::Paren(inner) => &inner.expr,
            syn::Expr::Group(inner) => &inner.expr,
            _ => return expr,
        };
    }
}

pub fn ungroup_type(mut ty: &syn::Type) -> &syn::Type {
    loop {
        ty = match ty {
            syn::Type::Paren(inner) => &inner.elem,
            syn::Type::Group(inner) => &inner.elem,
            _ => return ty,
        };
    }
}

pub(super) fn as_ident(expr: &syn::Expr) -> Option<&Ident> {
    match ungroup(expr) {
        syn::Expr::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

pub fn type_ident(ty: &syn::Type) -> Option<&Ident> {
    match ungroup_type(ty) {
        syn::Type::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

impl Checker {
    pub fn new(name: &Ident) -> Self {
        Self {
            item: Item {
                name: name_of(name),
                type_params: Vec::new(),
                formals: Vec::new(),
                dynamic: Vec::new(),
                gradient: None,
                body: Body::Fields,
                exprs: Vec::new(),
                lines: Vec::new(),
                file: String::new(),
                locals: Vec::new(),
                enums: Vec::new(),
            },
            types: Unifier::new(),
            locals: Vec::new(),
            names: FxHashMap::default(),
            in_scope: Vec::new(),
            links: Vec::new(),
            link_places: FxHashMap::default(),
            enums: Vec::new(),
            enum_places: FxHashMap::default(),
            assumptions: Vec::new(),
            fields: FxHashMap::default(),
            matches: Vec::new(),
            varying: None,
            line: 0,
            projections: Vec::new(),
            height: 0,
            nesting: 0,
        }
    }

    pub fn push(&mut self, expr: Expr) -> ExprId {
        self.item.exprs.push(expr);
        self.item.lines.push(self.line);
        self.item.exprs.len() - 1
    }

    pub fn declare(&mut self, name: String, ty: Ty, varying: bool) -> Slot {
        let slot = self.locals.len();
        self.locals.push(Local {
            ty,
            varying,
            mutable: None,
        });
        self.names.entry(name.clone()).or_default().push(slot);
        self.item.locals.push(name);
        self.in_scope.push(slot);
        slot
    }

    pub fn find(&self, name: &Ident) -> Option<Slot> {
        self.names.get(&name_of(name))?.last().copied()
    }

    /// Refuses a name that has been declared since slot `first`, as in `|i, i|`.
    pub fn refuse_repeat(&self, name: &Ident, first: Slot) -> Result<()> {
        match self.find(name) {
            Some(slot) if slot >= first => fail(name, format!("`{name}` is bound twice here")),
            _ => Ok(()),
        }
    }

    pub fn lookup(&mut self, name: &Ident) -> Result<(Slot, Ty)> {
        let Some(slot) = self.find(name) else {
            return fail(name, format!("cannot find `{name}` in this op"));
        };
        if self.locals[slot].varying {
            self.varying.get_or_insert(name.span());
        }
        Ok((slot, self.types.resolve(&self.locals[slot].ty)))
    }

    /// Runs `work`, and forgets the names that it declares.
    pub fn scoped<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let outer = self.in_scope.len();
        let result = work(self);
        for slot in self.in_scope.drain(outer..) {
            let slots = self.names.get_mut(&self.item.locals[slot]);
            slots.expect("declared with its name").pop();
        }
        result
    }

    /// Runs `work`, and also says where it met something that a size cannot depend on.
    pub fn watched<R>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<(R, Option<Span>)> {
        let outer = self.varying.take();
        let result = work(self)?;
        Ok((result, std::mem::replace(&mut self.varying, outer)))
    }

    /// Runs `work` on an expression that must be settled before the launch.
    pub fn settled<R>(
        &mut self,
        what: &str,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        match self.watched(work)? {
            (result, None) => Ok(result),
            (_, Some(span)) => Err(Error::new(
                span,
                format!("{what} may depend only on sizes and on integer, bool and enum arguments"),
            )),
        }
    }

    pub fn link(&mut self, path: &Path) -> Link {
        let key = path.to_token_stream().to_string();
        *self.link_places.entry(key).or_insert_with(|| {
            self.links.push(path.clone());
            self.links.len() - 1
        })
    }

    pub fn enum_place(&mut self, path: &Path) -> usize {
        let key = path.to_token_stream().to_string();
        *self.enum_places.entry(key).or_insert_with(|| {
            self.enums.push(EnumUse {
                path: path.clone(),
                variants: Vec::new(),
            });
            self.item.enums.push(Enum {
                name: last_name(path),
                variants: Vec::new(),
            });
            self.enums.len() - 1
        })
    }

    pub fn enum_ty(&self, place: usize) -> Ty {
        Ty::Enum(self.item.enums[place].name.as_str().into(), place)
    }

    /// Lowers `Enum::Variant`. Linking fills in the discriminant.
    pub fn variant(&mut self, of: &Path, name: &Ident) -> Typed {
        let of = self.enum_place(of);
        let known = &mut self.enums[of].variants;
        let place = known.iter().position(|other| other == name);
        let place = place.unwrap_or_else(|| {
            known.push(name.clone());
            self.item.enums[of].variants.push(Variant {
                name: name_of(name),
                discriminant: 0,
            });
            known.len() - 1
        });
        (self.push(Expr::Variant(of, place)), self.enum_ty(of))
    }

    /// The type of the values that a tensor of `elem` is read as, and stores.
    pub fn element_ty(&self, elem: Elem) -> Ty {
        match elem {
            Elem::Real => Ty::Real,
            Elem::Fixed(dtype) if dtype.is_float() => Ty::Real,
            Elem::Fixed(DType::Bool) => Ty::Bool,
            Elem::Fixed(_) => Ty::Int,
            Elem::Param(place) => match self.item.type_params[place].bound {
                Bound::Float => Ty::Real,
                Bound::Int => Ty::Int,
                Bound::Element => Ty::Opaque(place),
            },
        }
    }

    pub fn expect(&mut self, at: impl ToTokens, found: &Ty, wanted: &Ty) -> Result<()> {
        if self.types.unify(found, wanted) {
            Ok(())
        } else if self.types.exhausted() {
            fail(at, "the types in this op are too large")
        } else {
            self.mismatch(at, found, self.describe(wanted), self.types.classes(wanted))
        }
    }

    pub fn expect_class(&mut self, at: impl ToTokens, found: &Ty, wanted: Classes) -> Result<()> {
        match self.types.restrict(found, wanted) {
            true => Ok(()),
            false => self.mismatch(at, found, types::describe_classes(wanted), wanted),
        }
    }

    fn mismatch(&self, at: impl ToTokens, found: &Ty, wanted: String, of: Classes) -> Result<()> {
        let classes = self.types.classes(found);
        let hint = if classes == types::OPAQUE && of != types::OPAQUE {
            "; an `Element` can only be moved, so bound its type by `Float` or `Int`"
        } else if matches!(self.types.resolve(found), Ty::Enum(name, _) if &*name == "consts") {
            "; an op does not see Rust's constants, so write `PI` or a literal"
        } else if classes & types::INT != 0 && of & types::REAL != 0 {
            "; convert with `as real`, or write a literal with a point"
        } else if classes == types::REAL && of & types::INT != 0 {
            "; convert with `as i64`"
        } else if matches!(self.types.resolve(found), Ty::Tensor(_)) && of != types::COMPOUND {
            "; read an element with `x[[i, j]]`"
        } else {
            ""
        };
        let found = self.describe(found);
        fail(at, format!("expected {wanted}, found {found}{hint}"))
    }

    pub fn describe(&self, ty: &Ty) -> String {
        self.describe_within(ty, 2)
    }

    fn describe_within(&self, ty: &Ty, depth: usize) -> String {
        let holding = |inner: &Ty| match depth {
            0 => "values".to_owned(),
            _ => self.describe_within(inner, depth - 1),
        };
        match self.types.resolve(ty) {
            Ty::Unknown(_) | Ty::Int | Ty::Real | Ty::Bool => {
                types::describe_classes(self.types.classes(ty))
            }
            Ty::Opaque(place) => format!("an element of `{}`", self.item.type_params[place].name),
            Ty::Enum(name, _) => format!("the enum `{name}`"),
            Ty::Options(link) => format!("the options `{}`", last_name(&self.links[link])),
            Ty::Tuple(items) if items.len() > 4 => format!("a tuple of {}", items.len()),
            Ty::Tuple(items) => {
                let items: Vec<_> = items.iter().map(holding).collect();
                format!("a tuple ({})", items.join(", "))
            }
            Ty::Array(item, Some(len)) => format!("an array of {len}, each {}", holding(&item)),
            Ty::Array(..) => "an array".to_owned(),
            Ty::Option(inner) => format!("an `Option` of {}", holding(&inner)),
            Ty::Tensor(tensor) => {
                format!(
                    "a tensor of {}",
                    self.describe_rank(&Rank::of(&tensor.axes))
                )
            }
            Ty::Sizes => "a group of sizes".to_owned(),
            Ty::Indices(_) => "a group of indices".to_owned(),
            Ty::Helper(..) => "a helper".to_owned(),
        }
    }

    pub fn describe_rank(&self, rank: &Rank) -> String {
        let groups = rank.groups.iter();
        let mut parts: Vec<_> = groups
            .map(|&slot| format!("`..{}`", self.item.locals[slot]))
            .collect();
        if rank.single > 0 || parts.is_empty() {
            parts.push(counted(rank.single, "axis", "axes"));
        }
        parts.join(" and ")
    }
}
