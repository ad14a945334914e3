//! Which of a source's ops the caller means.

use std::sync::Arc;

use super::error::{Mistake, Result};
use super::link::Linker;
use super::modules::{Def, ModuleId, OPFORGE, SOURCE, STANDARD};
use super::resolve::Resolver;
use super::{Declared, LIBRARY};
use crate::front::decl::Decl;

/// How many ops an error lists.
const MAX_LISTED: usize = 200;

pub(super) fn all(linker: &mut Linker<'_, '_>) -> Result<Vec<Declared>> {
    let ops = listed(&mut linker.names)?;
    let decls = linker.link_all(&ops)?;
    let each = ops.into_iter().zip(decls);
    Ok(each.map(|op| declared(&linker.names, op)).collect())
}

pub(super) fn one(linker: &mut Linker<'_, '_>, name: &str) -> Result<Declared> {
    let mut outermost = listed(&mut linker.names)?;
    let top = linker.names.tree.top;
    outermost.retain(|&op| linker.names.tree.ops[op].module == top && top != STANDARD);
    linker.link_all(&outermost)?;
    let op = find(&mut linker.names, name)?;
    let decl = linker.link_all(&[op])?.remove(0);
    match decl.is_tensor_op() {
        true => Ok(declared(&linker.names, (op, decl))),
        false => Err(Mistake::general(format!("`{name}` gives no tensor"))),
    }
}

/// The source's own `#[op]` items, or those that the library exports.
fn listed(names: &mut Resolver<'_, '_>) -> Result<Vec<usize>> {
    let is_library = names.tree.top == STANDARD;
    if is_library {
        names.read_library()?;
    }
    let mut listed = Vec::new();
    for (place, op) in names.tree.ops.clone().iter().enumerate() {
        let is_listed = match is_library {
            true => names.lookup(STANDARD, &op.name, None)?.types == [Def::Op(place)],
            false => (names.tree.ancestors(op.module)).any(|at| at == names.tree.top),
        };
        listed.extend(is_listed.then_some(place));
    }
    Ok(listed)
}

/// A path to one of the source's own ops settles it. Otherwise a bare name may also mean the op of
/// any module, as long as there is only one.
fn find(names: &mut Resolver<'_, '_>, name: &str) -> Result<usize> {
    let mut own = listed(names)?;
    own.retain(|&op| names.tree.ops[op].item.gives_tensors());
    let mut meant = follow(names, name)?;
    meant.retain(|&op| names.tree.ops[op].item.gives_tensors());
    if !matches!(meant[..], [op] if own.contains(&op)) {
        let is_it = |op: usize| names.tree.ops[op].name == name || path(names, op) == name;
        meant.extend(own.iter().filter(|&&op| is_it(op)));
        meant.sort_unstable();
        meant.dedup();
    }
    let message = match meant[..] {
        [op] => return Ok(op),
        [] => {
            let mut message = format!("there is no tensor op `{name}`; there are: ");
            message += &list(names, &own);
            if let [Def::Op(op)] = names.lookup(STANDARD, name, None)?.types[..]
                && names.tree.ops[op].item.gives_tensors()
            {
                message += &format!("; the standard op is `{LIBRARY}::{name}`");
            }
            message
        }
        _ => format!(
            "`{name}` is ambiguous; name one of: {}",
            list(names, &meant)
        ),
    };
    Err(Mistake::general(message))
}

/// The ops at `path`. The caller may name what is private to the source, but not to the library.
fn follow(names: &mut Resolver<'_, '_>, path: &str) -> Result<Vec<usize>> {
    let mut defs = vec![Def::Module(names.tree.top)];
    for (place, name) in path
        .strip_prefix("::")
        .unwrap_or(path)
        .split("::")
        .enumerate()
    {
        let [Def::Module(module)] = defs[..] else {
            return Ok(Vec::new());
        };
        if place == 0 && ["crate", "self"].contains(&name) {
            continue;
        }
        let viewer = Some(module).filter(|&at: &ModuleId| names.tree.modules[at].root == SOURCE);
        defs = (names.lookup(module, name.trim_start_matches("r#"), viewer)?).types;
        if place == 0 && defs.is_empty() && names.tree.crate_names.contains(name) {
            defs.push(Def::Module(OPFORGE));
        }
    }
    let ops = defs.into_iter().filter_map(|def| match def {
        Def::Op(op) => Some(op),
        _ => None,
    });
    Ok(ops.collect())
}

fn list(names: &Resolver<'_, '_>, ops: &[usize]) -> String {
    let shown = ops.iter().take(MAX_LISTED);
    let paths: Vec<_> = shown.map(|&op| path(names, op)).collect();
    match ops.len() {
        0 => "none".into(),
        1..=MAX_LISTED => paths.join(", "),
        _ => paths.join(", ") + ", and more",
    }
}

fn path(names: &Resolver<'_, '_>, op: usize) -> String {
    let op = &names.tree.ops[op];
    let path = names.path(op.module, &op.name);
    let within = path.strip_prefix(&format!("{}::", names.tree.path(names.tree.top)));
    within.unwrap_or(&path).to_owned()
}

fn declared(names: &Resolver<'_, '_>, (op, decl): (usize, Arc<Decl>)) -> Declared {
    let item = &names.tree.ops[op].item;
    Declared {
        path: path(names, op),
        decl,
        doc: item.doc(),
        signature: item.signature().unwrap_or_default(),
    }
}
