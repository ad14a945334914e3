//! The files of a source, and where Rust looks for a module's.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use proc_macro2::TokenStream;

use super::error::{Mistake, Result};
use super::{Loaded, Root, Source};
use crate::front::syntax::limits::{MAX_FILE_BYTES, MAX_FILES};

pub(super) type FileId = usize;

pub(super) struct Files<'a> {
    pub source: Source<'a>,
    /// The root comes first.
    pub all: Vec<File>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct File {
    pub path: Option<PathBuf>,
    text: String,
    pub identity: PathBuf,
    /// The file that has its `mod`.
    parent: Option<FileId>,
    in_library: bool,
}

/// Where the files of a module's children are.
pub(super) struct Folders {
    /// For `mod x;`, in the order in which they are tried.
    children: Vec<PathBuf>,
    /// What a `#[path]` is relative to.
    base: PathBuf,
}

pub(super) enum Found {
    File(FileId, Folders),
    Missing(String),
    NoFolder(String),
}

impl File {
    /// Without a byte order mark, which takes no column.
    pub fn text(&self) -> &str {
        self.text.trim_start_matches('\u{feff}')
    }
}

impl Folders {
    pub fn of_library() -> Self {
        Self::only(PathBuf::new())
    }

    pub fn inline(&self, name: &str, path: Option<&str>) -> Self {
        if let Some(path) = path {
            return Self::only(self.base.join(path));
        }
        Self {
            children: self.children.iter().map(|at| at.join(name)).collect(),
            base: self.children[0].join(name),
        }
    }

    fn only(base: PathBuf) -> Self {
        let children = vec![base.clone()];
        Self { children, base }
    }

    fn beside(file: &Path) -> Self {
        Self::only(file.parent().map(Path::to_owned).unwrap_or_default())
    }
}

impl<'a> Files<'a> {
    pub fn new(source: Source<'a>) -> Self {
        Self {
            source,
            all: vec![File::default()],
            bytes: 0,
        }
    }

    pub fn root(&mut self) -> Result<Option<(FileId, Folders)>> {
        let folders = match self.source.root {
            Root::Library => return Ok(None),
            Root::Text(text) => {
                self.count(text).map_err(Mistake::general)?;
                self.all[0].text = text.to_owned();
                Folders::only(PathBuf::new())
            }
            Root::File(path, load) => {
                self.all[0].path = Some(path.to_owned());
                let Loaded { text, identity } = load(path).map_err(Mistake::general)?;
                self.count(&text).map_err(Mistake::general)?;
                (self.all[0].text, self.all[0].identity) = (text, identity);
                // `a.rs` may itself be a module of a larger crate, with its children in `a/`.
                let mut folders = Folders::beside(path);
                folders.children.push(path.with_extension(""));
                folders
            }
        };
        Ok(Some((0, folders)))
    }

    pub fn library_root(&mut self) -> Option<FileId> {
        let path = PathBuf::from("mod.rs");
        let loaded = self.load(true, &path).ok()?;
        Some(self.add(path, loaded, None))
    }

    /// The file of `mod name;`, which stands in `parent`.
    pub fn module(
        &mut self,
        parent: FileId,
        folders: &Folders,
        name: &str,
        path: Option<&str>,
    ) -> std::result::Result<Found, String> {
        let in_library = self.all[parent].in_library;
        if self.all[parent].path.is_none() {
            let why = format!("`{name}` is in a file of its own, so load this text by its path");
            return Ok(Found::NoFolder(why));
        }
        let usual =
            |at: &PathBuf| vec![at.join(format!("{name}.rs")), at.join(name).join("mod.rs")];
        let choices = match path {
            Some(path) => vec![vec![folders.base.join(path)]],
            None => folders.children.iter().map(usual).collect(),
        };
        for paths in &choices {
            let mut present = Vec::new();
            for path in paths {
                match self.load(in_library, path) {
                    Ok(loaded) => present.push((path, loaded)),
                    Err(error) if is_absent(&error) => {}
                    Err(error) => return Err(format!("cannot read {}: {error}", path.display())),
                }
            }
            if present.len() > 1 {
                return Err(format!("module `{name}` is in both {}", join(paths, "and")));
            }
            let Some((file, loaded)) = present.pop() else {
                continue;
            };
            let mut around = std::iter::successors(Some(parent), |&at| self.all[at].parent);
            if around.any(|at| self.all[at].identity == loaded.identity) {
                let file = file.display();
                return Err(format!("the modules form a cycle: {file} contains itself"));
            }
            if !in_library {
                self.count(&loaded.text)?;
            }
            let mut folders = Folders::beside(file);
            if path.is_none() && !file.ends_with("mod.rs") {
                folders.children[0].push(name);
            }
            let file = self.add(file.clone(), loaded, Some(parent));
            return Ok(Found::File(file, folders));
        }
        let tried = join(&choices[0], "or");
        let why = format!("cannot find the file of module `{name}`: there is no {tried}");
        Ok(Found::Missing(why))
    }

    pub fn tokens(&self, file: FileId) -> Result<TokenStream> {
        let text = self.all[file].text();
        let parsed = match text.strip_prefix("#!/") {
            Some(script) => format!("// {script}").parse::<TokenStream>(),
            None => text.parse(),
        };
        parsed.map_err(|error| {
            let message = "this is not Rust: a bracket, string or comment is left open, or a \
                           character is out of place";
            Mistake::new(file, error.span(), message)
        })
    }

    fn load(&self, in_library: bool, path: &Path) -> io::Result<Loaded> {
        if let (Root::File(_, load), false) = (self.source.root, in_library) {
            return load(path);
        }
        let mut library = self.source.library.iter();
        let (_, text) =
            (library.find(|(at, _)| Path::new(at) == path)).ok_or(ErrorKind::NotFound)?;
        Ok(Loaded {
            text: (*text).to_owned(),
            identity: path.to_owned(),
        })
    }

    fn add(&mut self, path: PathBuf, loaded: Loaded, parent: Option<FileId>) -> FileId {
        self.all.push(File {
            path: Some(path),
            text: loaded.text,
            identity: loaded.identity,
            parent,
            in_library: parent.is_none_or(|parent| self.all[parent].in_library),
        });
        self.all.len() - 1
    }

    /// A file counts each time that it is a module.
    fn count(&mut self, text: &str) -> std::result::Result<(), String> {
        self.bytes += text.len();
        if self.bytes <= MAX_FILE_BYTES && self.all.len() < MAX_FILES {
            return Ok(());
        }
        let mebibytes = MAX_FILE_BYTES >> 20;
        Err(format!(
            "a source, with its modules, is limited to {mebibytes} MiB and {MAX_FILES} files"
        ))
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn join(paths: &[PathBuf], word: &str) -> String {
    let paths: Vec<_> = paths.iter().map(|at| at.display().to_string()).collect();
    paths.join(&format!(" {word} "))
}
