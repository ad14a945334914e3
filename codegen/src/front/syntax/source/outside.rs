//! A source that is one module of a larger crate, and names it with `crate::` or `super::`.

use std::path::{Path, PathBuf};

use super::imports::Route;
use super::items::Visibility;
use super::modules::{Def, Meaning, SOURCE, Tree};
use super::resolve::Resolver;
use super::{Root, Source};
use crate::front::syntax::checker::name_of;

const ROOTS: [&str; 2] = ["lib.rs", "main.rs"];

fn is_root(path: &Path) -> bool {
    ROOTS.iter().any(|root| path.ends_with(root))
}

/// Where the root of the crate around a file may be, nearest first, if that could matter.
pub(super) fn possible_roots(alone: &Tree<'_>) -> Vec<PathBuf> {
    let file = &alone.files.all[0];
    let looks_out = ["crate", "super"].map(|word| file.text().contains(word));
    if !looks_out.contains(&true) || is_root(&file.identity) {
        return Vec::new();
    }
    let folders = file.identity.ancestors().skip(1);
    folders
        .flat_map(|folder| ROOTS.map(|root| folder.join(root)))
        .collect()
}

/// The crate at `root`, if the file of `alone` is a module of it. That module is then its top.
pub(super) fn enclosing<'a>(alone: &Tree<'a>, root: &'a Path) -> Option<Tree<'a>> {
    let Root::File(_, load) = alone.files.source.root else {
        return None;
    };
    let mut whole = Tree::new(Source {
        root: Root::File(root, load),
        ..alone.files.source
    });
    whole.read_root().ok()?;
    let own = &alone.files.all[0];
    let file = (whole.files.all.iter()).position(|file| file.identity == own.identity)?;
    whole.files.all[file].path.clone_from(&own.path);
    whole.top = whole.modules.iter().position(|at| at.file == file)?;
    Some(whole)
}

/// With no crate to look in, the source's own item that a path which leaves it may come back to.
pub(super) fn own_item(names: &mut Resolver<'_, '_>, route: &Route) -> Option<Def> {
    let [.., module, name] = &route.names[..] else {
        return None;
    };
    let [def] = names
        .lookup(SOURCE, &name_of(name), Some(SOURCE))
        .ok()?
        .types[..]
    else {
        return None;
    };
    let tree = &*names.tree;
    let own = match def {
        Def::Op(place) => &tree.ops[place],
        Def::Enum(place) => &tree.enums[place],
        _ => return None,
    };
    let comes_back = match (tree.files.source.root, &*name_of(module)) {
        (Root::File(path, _), _) if is_root(path) => false,
        // Only the parent's import of it could lead back.
        (_, "super") => !matches!(own.item.visibility, Visibility::Private),
        (Root::File(..), module) => module_name(&tree.files.all[0].identity) == Some(module),
        _ => true,
    };
    (comes_back && tree.top == SOURCE && own.module == SOURCE && leaves(tree, route)).then_some(def)
}

fn module_name(file: &Path) -> Option<&str> {
    let named = if file.ends_with("mod.rs") {
        file.parent()?
    } else {
        file
    };
    named.file_stem()?.to_str()
}

/// Whether a path from the top starts in the rest of the crate, by itself or through an import.
fn leaves(tree: &Tree<'_>, route: &Route) -> bool {
    let top = &tree.modules[SOURCE];
    let starts_outside = |route: &Route| match &route.names[..] {
        [first, second, ..] if first == "crate" => {
            !top.names.get(&name_of(second)).is_some_and(|bindings| {
                bindings
                    .iter()
                    .any(|at| matches!(at.meaning, Meaning::Here(_)))
            })
        }
        names => names[0] == "super",
    };
    let is_outside =
        |meaning| matches!(meaning, Meaning::Import(at) if starts_outside(&tree.imports[at].route));
    starts_outside(route)
        || match top.names.get(&name_of(&route.names[0])) {
            Some(bindings) => bindings.iter().any(|binding| is_outside(binding.meaning)),
            // Only a file's name tells a module that a glob brings from another crate.
            None => {
                (tree.imports.iter())
                    .any(|at| at.module == SOURCE && at.is_glob && starts_outside(&at.route))
                    && matches!(tree.files.source.root, Root::File(..))
                    && !tree.crate_names.contains(&name_of(&route.names[0]))
            }
        }
}
