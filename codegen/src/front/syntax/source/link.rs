//! Checks items as they are needed, and settles what each assumes about the others.

use std::rc::Rc;
use std::sync::Arc;

use proc_macro2::Span;
use rustc_hash::FxHashMap;
use syn::Path;
use syn::spanned::Spanned;

use super::error::{Mistake, Result};
use super::imports::Route;
use super::modules::{Def, ModuleId, SOURCE};
use super::outside;
use super::resolve::Resolver;
use crate::front::decl::interface::offers;
use crate::front::decl::tree::{Expr, Item};
use crate::front::decl::{Decl, Variant};
use crate::front::syntax::checker::{last_name, name_of};
use crate::front::syntax::limits::MAX_NESTING;
use crate::front::syntax::{Attribute, Checked, Expectation, check, parse_item};

const AN_OP: &str = "an `#[op]`";
const AN_ENUM: &str = "an enum";

pub(super) struct Linker<'t, 'a> {
    pub names: Resolver<'t, 'a>,
    checked: FxHashMap<usize, Rc<Unlinked>>,
    /// With the length of its longest chain of calls.
    linked: FxHashMap<usize, (Arc<Decl>, usize)>,
    linking: Vec<usize>,
    variants: FxHashMap<usize, Vec<Variant>>,
}

struct Unlinked {
    module: ModuleId,
    checked: Checked,
    interface: Vec<(u64, u32)>,
}

impl<'t, 'a> Linker<'t, 'a> {
    pub fn new(names: Resolver<'t, 'a>) -> Self {
        Self {
            names,
            checked: FxHashMap::default(),
            linked: FxHashMap::default(),
            linking: Vec::new(),
            variants: FxHashMap::default(),
        }
    }

    /// Checks all of `ops` before it links any: a mistake within one explains those of its callers.
    pub fn link_all(&mut self, ops: &[usize]) -> Result<Vec<Arc<Decl>>> {
        ops.iter().try_for_each(|&op| self.check(op).map(drop))?;
        ops.iter().map(|&op| Ok(self.link(op)?.0)).collect()
    }

    fn check(&mut self, place: usize) -> Result<Rc<Unlinked>> {
        if let Some(unlinked) = self.checked.get(&place) {
            return Ok(unlinked.clone());
        }
        let op = self.names.tree.ops[place].clone();
        let checked = parse_item(op.item.stream())
            .and_then(|item| check(&Attribute::parse(op.arguments.clone())?, &item))
            .map_err(|error| self.names.tree.syntax(op.module, op.span, &error))?;
        // This finds a name that is declared twice.
        self.names.lookup(op.module, &op.name, Some(op.module))?;
        let offers = checked.interface.iter();
        let unlinked = Rc::new(Unlinked {
            module: op.module,
            interface: offers.map(|at| (at.part.key(), at.kind.0)).collect(),
            checked,
        });
        self.checked.insert(place, unlinked.clone());
        Ok(unlinked)
    }

    fn link(&mut self, place: usize) -> Result<(Arc<Decl>, usize)> {
        if let Some(linked) = self.linked.get(&place) {
            return Ok(linked.clone());
        }
        let op = self.check(place)?;
        self.linking.push(place);
        let (mut links, mut callees, mut height) = (Vec::new(), Vec::new(), 1);
        for path in &op.checked.links {
            let Def::Op(callee) = self.resolve(op.module, path, AN_OP)? else {
                let message = format!(
                    "`{}` is not declared with `#[op]`; put that on a `fn` that ops call",
                    last_name(path)
                );
                return Err(self.mistake(&op, path.span(), message));
            };
            if self.linking.contains(&callee) {
                let name = last_name(path);
                let message = format!("`{name}` comes to call itself, but calls are inlined");
                return Err(self.mistake(&op, path.span(), message));
            }
            let linked = (self.linking.len() < MAX_NESTING).then(|| self.link(callee));
            let Some((decl, below @ ..MAX_NESTING)) = linked.transpose()? else {
                let message = format!("the nesting of calls is limited to {MAX_NESTING}");
                return Err(self.mistake(&op, path.span(), message));
            };
            height = height.max(below + 1);
            links.push(decl);
            callees.push(self.check(callee)?);
        }
        let item = self.with_enums(&op)?;
        for expectation in &op.checked.expectations {
            self.settle(&op, expectation, &callees[expectation.link])?;
        }
        self.linking.pop();
        let linked = (Arc::new(Decl::link(item, links)), height);
        self.linked.insert(place, linked.clone());
        Ok(linked)
    }

    /// Says where a bare name that is not in scope could be imported from.
    fn resolve(&mut self, from: ModuleId, path: &Path, wanted: &str) -> Result<Def> {
        let route = Route::of(path);
        let resolved = self.names.resolve(from, &route, wanted);
        resolved.or_else(|mut mistake| {
            if from == SOURCE
                && let Some(def) = outside::own_item(&mut self.names, &route)
            {
                return Ok(def);
            }
            if let Some(name) = path.get_ident().map(name_of)
                && (self.names.lookup(from, &name, Some(from))).is_ok_and(|at| at.types.is_empty())
                && let Some(&def) = self.names.namesakes(&name).first()
            {
                mistake.message += &format!("; import {}", self.names.describe(def));
            }
            Err(mistake)
        })
    }

    fn settle(&mut self, op: &Unlinked, expectation: &Expectation, of: &Unlinked) -> Result<()> {
        let wanted = &expectation.wanted;
        let mut message = expectation.message.clone();
        if offers(&of.interface, wanted.part.key(), wanted.kind.0) {
            let Some(given) = &wanted.named else {
                return Ok(());
            };
            let offer = (of.checked.interface.iter()).find(|offer| offer.part == wanted.part);
            if let Some(taken) = offer.and_then(|offer| offer.named.as_ref()) {
                let taken = self.resolve(of.module, taken, "a type")?;
                if taken == self.resolve(op.module, given, "a type")? {
                    return Ok(());
                }
                message += &format!("; it must be {}", self.names.describe(taken));
            }
        }
        Err(self.mistake(op, expectation.span, message))
    }

    /// The item, with every variant of each of its enums in the order of their definition.
    fn with_enums(&mut self, op: &Unlinked) -> Result<Item> {
        let checked = &op.checked;
        let mut item = checked.item.clone();
        item.set_file(self.names.tree.file_of(op.module));
        let (mut defs, mut moved) = (Vec::new(), Vec::new());
        for (of, used) in item.enums.iter_mut().zip(&checked.enums) {
            let def @ Def::Enum(place) = self.resolve(op.module, &used.path, AN_ENUM)? else {
                let message = format!("`{}` is not an enum", of.name);
                return Err(self.mistake(op, used.path.span(), message));
            };
            of.variants = self.variants(place)?;
            let places = used.variants.iter().map(|name| {
                let place = of.variants.iter().position(|v| v.name == name_of(name));
                let message = || format!("`{}` has no variant `{name}`", of.name);
                place.ok_or_else(|| self.mistake(op, name.span(), message()))
            });
            moved.push(places.collect::<Result<Vec<_>>>()?);
            defs.push(def);
        }
        for &[first, second] in &checked.same_enums {
            if defs[first] != defs[second] {
                let [wanted, found] = [first, second].map(|of| self.names.describe(defs[of]));
                let message = format!("expected the enum {wanted}, found {found}");
                return Err(self.mistake(op, checked.enums[second].path.span(), message));
            }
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
                return Err(self.mistake(op, choice.span, message));
            }
        }
        Ok(item)
    }

    /// A variant's discriminant is its place: text never meets a compiled enum's values.
    fn variants(&mut self, place: usize) -> Result<Vec<Variant>> {
        if let Some(variants) = self.variants.get(&place) {
            return Ok(variants.clone());
        }
        let tree = &self.names.tree;
        let of = &tree.enums[place];
        let parsed = parse_item(of.item.stream());
        let parsed = parsed.map_err(|error| tree.syntax(of.module, of.span, &error))?;
        let syn::Item::Enum(definition) = parsed else {
            return Err(tree.mistake(of.module, of.span, "expected an enum"));
        };
        let mut variants = Vec::new();
        for (place, variant) in definition.variants.iter().enumerate() {
            if !variant.fields.is_empty() {
                let message = "an enum that an op takes has no fields";
                return Err(tree.mistake(of.module, variant.span(), message));
            }
            variants.push(Variant {
                name: name_of(&variant.ident),
                discriminant: place as i64,
            });
        }
        self.variants.insert(place, variants.clone());
        Ok(variants)
    }

    fn mistake(&self, op: &Unlinked, span: Span, message: String) -> Mistake {
        self.names.tree.mistake(op.module, span, message)
    }
}
