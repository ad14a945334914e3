//! The items that give a name to something declared elsewhere: `use`, `type` and `extern crate`.

use proc_macro2::Ident;
use syn::{Result, UseTree};

use crate::front::syntax::checker::fail;
use crate::front::syntax::limits::MAX_NESTING;
use crate::front::syntax::ungroup_type;

/// A path, as its names alone.
#[derive(Clone)]
pub(super) struct Route {
    /// Whether it starts with `::`.
    pub global: bool,
    pub names: Vec<Ident>,
}

impl Route {
    pub fn of(path: &syn::Path) -> Self {
        Self {
            global: path.leading_colon.is_some(),
            names: path.segments.iter().map(|s| s.ident.clone()).collect(),
        }
    }
}

/// A path and the name that it is given; none for `path::*`.
pub(super) type Leaf = (Route, Option<Ident>);

pub(super) fn leaves(item: &syn::Item) -> Result<Vec<Leaf>> {
    let mut leaves = Vec::new();
    match item {
        syn::Item::Use(import) => {
            let (global, names) = (import.leading_colon.is_some(), Vec::new());
            flatten(&import.tree, Route { global, names }, &mut leaves)?;
        }
        syn::Item::ExternCrate(import) => {
            let (global, names) = (true, vec![import.ident.clone()]);
            let name = import.rename.as_ref().map_or(&import.ident, |(_, to)| to);
            leaves.push((Route { global, names }, Some(name.clone())));
        }
        syn::Item::Type(alias) => {
            if let syn::Type::Path(ty) = ungroup_type(&alias.ty) {
                leaves.push((Route::of(&ty.path), Some(alias.ident.clone())));
            }
        }
        _ => {}
    }
    Ok(leaves)
}

fn flatten(tree: &UseTree, mut route: Route, leaves: &mut Vec<Leaf>) -> Result<()> {
    let (last, rename) = match tree {
        UseTree::Path(path) if route.names.len() >= MAX_NESTING => {
            let message = format!("a path is limited to {MAX_NESTING} names");
            return fail(&path.ident, message);
        }
        UseTree::Path(path) => {
            route.names.push(path.ident.clone());
            return flatten(&path.tree, route, leaves);
        }
        UseTree::Group(group) => {
            return (group.items.iter()).try_for_each(|tree| flatten(tree, route.clone(), leaves));
        }
        UseTree::Glob(glob) if route.names.is_empty() => return fail(glob, "expected a path"),
        UseTree::Glob(_) => {
            leaves.push((route, None));
            return Ok(());
        }
        UseTree::Name(name) => (&name.ident, None),
        UseTree::Rename(rename) => (&rename.ident, Some(&rename.rename)),
    };
    if last != "self" || route.names.is_empty() {
        route.names.push(last.clone());
    }
    let name = rename.or(route.names.last()).cloned();
    leaves.push((route, name));
    Ok(())
}
