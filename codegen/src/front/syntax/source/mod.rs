//! Ops given as text: finds the items of a source and its modules, checks them, and links them to
//! one another, as rustc does for the macro.

mod error;
mod files;
mod imports;
mod items;
mod link;
mod modules;
mod outside;
mod resolve;
mod select;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::limits::STACK_BYTES;
use crate::front::decl::Decl;
pub use error::SyntaxError;

/// The path under which a source finds the standard ops.
pub const LIBRARY: &str = "opforge::ops";

/// Rust source: a module of the crate around its file, or else the root of a crate.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub root: Root<'a>,
    /// The paths and texts of the files of [`LIBRARY`], from `mod.rs` down. They are read only if a
    /// name leads there, and their ops are checked only if they are used.
    pub library: &'a [(&'a str, &'a str)],
}

#[derive(Clone, Copy)]
pub enum Root<'a> {
    /// It has no folder, so a `mod x;` stays unread.
    Text(&'a str),
    File(&'a Path, Loader<'a>),
    /// What [`LIBRARY`] exports.
    Library,
}

/// Reads a file, since this crate does no I/O.
pub type Loader<'a> = &'a (dyn Fn(&Path) -> io::Result<Loaded> + Sync);

pub struct Loaded {
    pub text: String,
    /// The same for every path to this file.
    pub identity: PathBuf,
}

/// An `#[op]` item, checked and linked.
#[derive(Clone, Debug)]
pub struct Declared {
    /// From the source's root, as in `m::f`.
    pub path: String,
    pub decl: Arc<Decl>,
    /// The doc comment, without its slashes.
    pub doc: String,
    /// As written, from `fn` or `struct` up to the braces.
    pub signature: String,
}

impl Source<'_> {
    /// Every `#[op]` item, those of a module before those of its children.
    pub fn all(self) -> Result<Vec<Declared>, SyntaxError> {
        self.read(select::all)
    }

    /// The tensor op with this path, or else the only one with this name. Of the others, only those
    /// that it uses and those at the source's top level are checked.
    pub fn one(self, name: &str) -> Result<Declared, SyntaxError> {
        self.read(|linker| select::one(linker, name))
    }

    fn read<R: Send>(
        self,
        select: impl FnOnce(&mut link::Linker<'_, '_>) -> error::Result<R> + Send,
    ) -> Result<R, SyntaxError> {
        let read = || {
            let mut alone = modules::Tree::new(self);
            (alone.read_root()).map_err(|mistake| alone.shown(mistake))?;
            for root in outside::possible_roots(&alone) {
                if let Some(mut whole) = outside::enclosing(&alone, &root)
                    && let Ok(names) = resolve::Resolver::new(&mut whole)
                {
                    let result = select(&mut link::Linker::new(names));
                    return result.map_err(|mistake| whole.shown(mistake));
                }
            }
            let names = resolve::Resolver::new(&mut alone);
            let result = names.and_then(|names| select(&mut link::Linker::new(names)));
            result.map_err(|mistake| alone.shown(mistake))
        };
        // proc-macro2 keeps every text that a thread has parsed until the thread ends.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
            match thread.spawn_scoped(scope, read) {
                Ok(thread) => thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(error) => {
                    let message = format!("cannot start the parser's thread: {error}");
                    Err(error::Mistake::general(message).shown_in(&[], 0))
                }
            }
        })
    }
}

/// The `#[op]` items of a text that stands alone, with no files and no standard ops.
pub fn parse_file(text: &str) -> Result<Vec<Arc<Decl>>, SyntaxError> {
    let (root, library) = (Root::Text(text), &[]);
    let all = Source { root, library }.all()?;
    Ok(all.into_iter().map(|declared| declared.decl).collect())
}
