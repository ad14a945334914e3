//! The tree of a source's modules, and the names that each declares or imports.

use std::rc::Rc;

use proc_macro2::{Ident, Span, TokenStream};
use rustc_hash::{FxHashMap, FxHashSet};

use super::error::{Mistake, Result, SyntaxError};
use super::files::{FileId, Files, Folders, Found};
use super::imports::{self, Route};
use super::items::{self, Item, Visibility};
use super::{Root, Source};
use crate::front::syntax::checker::name_of;
use crate::front::syntax::limits::MAX_NESTING;
use crate::front::syntax::{Attribute, parse_item};

pub(super) type ModuleId = usize;

/// The roots of the two crates, and the module of the standard ops.
pub(super) const SOURCE: ModuleId = 0;
pub(super) const OPFORGE: ModuleId = 1;
pub(super) const STANDARD: ModuleId = 2;

pub(super) struct Tree<'a> {
    pub files: Files<'a>,
    /// The module whose ops the caller asks for.
    pub top: ModuleId,
    pub modules: Vec<Module>,
    pub ops: Vec<Rc<Definition>>,
    pub enums: Vec<Rc<Definition>>,
    pub imports: Vec<Rc<Import>>,
    /// The names by which `opforge` is known in every module.
    pub crate_names: FxHashSet<String>,
    /// `op`, and what it has been imported as.
    attribute_names: FxHashSet<String>,
}

#[derive(Default)]
pub(super) struct Module {
    name: String,
    pub parent: Option<ModuleId>,
    /// Whether it is only a pair of braces, such as a function's body, and sees the names around it.
    pub is_block: bool,
    pub root: ModuleId,
    pub file: FileId,
    pub names: FxHashMap<String, Vec<Binding>>,
    /// The modules whose names it imports with `*`, once they are known.
    pub globs: Vec<(ModuleId, Scope)>,
    /// Whether rustc may see names in it that are not listed here, such as those that macros make.
    pub open: bool,
    /// Why its items are not known.
    pub unread: Option<String>,
}

/// The module within which a name is visible; `None` if it is public.
pub(super) type Scope = Option<ModuleId>;

#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub meaning: Meaning,
    pub scope: Scope,
    pub span: Span,
}

#[derive(Clone, Copy)]
pub(super) enum Meaning {
    Here(Def),
    Import(usize),
}

/// What a name stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Def {
    Module(ModuleId),
    Op(usize),
    Enum(usize),
    OtherType,
    /// A plain function or a constant. Ops find one another as types, so it hides none of them.
    Value,
}

pub(super) struct Definition {
    pub module: ModuleId,
    pub name: String,
    pub item: Item,
    /// Where it starts, and the arguments of its `#[op(..)]`.
    pub span: Span,
    pub arguments: TokenStream,
}

pub(super) struct Import {
    pub module: ModuleId,
    pub route: Route,
    pub scope: Scope,
    pub is_glob: bool,
    /// Whether the source may be right even if this leads nowhere.
    pub doubtful: bool,
}

impl<'a> Tree<'a> {
    pub fn new(source: Source<'a>) -> Self {
        let mut tree = Self {
            files: Files::new(source),
            top: match source.root {
                Root::Library => STANDARD,
                _ => SOURCE,
            },
            modules: Vec::new(),
            ops: Vec::new(),
            enums: Vec::new(),
            imports: Vec::new(),
            crate_names: ["opforge".to_owned()].into_iter().collect(),
            attribute_names: ["op".to_owned()].into_iter().collect(),
        };
        // The source may be a part of a larger crate, and `opforge` has more in it than its ops.
        for (root, name) in [(SOURCE, "crate"), (OPFORGE, "opforge")] {
            tree.modules.push(Module {
                name: name.into(),
                root,
                open: true,
                ..Module::default()
            });
        }
        tree.add_module(OPFORGE, &Ident::new("ops", Span::call_site()), None);
        tree
    }

    pub fn shown(&self, mistake: Mistake) -> SyntaxError {
        let is_source = self.top != STANDARD;
        let top = if is_source {
            self.modules[self.top].file
        } else {
            0
        };
        mistake.shown_in(&self.files.all, top)
    }

    pub fn read_root(&mut self) -> Result<()> {
        match self.files.root()? {
            Some((file, folders)) => self.read_file(SOURCE, file, &folders),
            None => Ok(()),
        }
    }

    pub fn read_library(&mut self) -> Result<()> {
        match self.files.library_root() {
            Some(file) => self.read_file(STANDARD, file, &Folders::of_library()),
            None => Ok(()),
        }
    }

    /// `module` and those around it, innermost first.
    pub fn ancestors(&self, module: ModuleId) -> impl Iterator<Item = ModuleId> {
        std::iter::successors(Some(module), |&module| self.modules[module].parent)
    }

    /// What `self` means in `module`.
    pub fn outside_blocks(&self, module: ModuleId) -> ModuleId {
        let named = self
            .ancestors(module)
            .find(|&at| !self.modules[at].is_block);
        named.expect("a root is no block")
    }

    /// What `super` means in `module`.
    pub fn above(&self, module: ModuleId) -> Option<ModuleId> {
        Some(self.outside_blocks(self.modules[self.outside_blocks(module)].parent?))
    }

    /// The path of a module, from `crate` or `opforge`.
    pub fn path(&self, module: ModuleId) -> String {
        let names = self.ancestors(module).map(|at| &*self.modules[at].name);
        let mut names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        names.reverse();
        names.join("::")
    }

    /// Empty for text that has no file.
    pub fn file_of(&self, module: ModuleId) -> &std::path::Path {
        let path = &self.files.all[self.modules[module].file].path;
        path.as_deref().unwrap_or("".as_ref())
    }

    pub fn mistake(&self, module: ModuleId, span: Span, message: impl ToString) -> Mistake {
        Mistake::new(self.modules[module].file, span, message)
    }

    pub fn syntax(&self, module: ModuleId, start: Span, error: &syn::Error) -> Mistake {
        Mistake::of_syntax(self.modules[module].file, start, error)
    }

    fn read_file(&mut self, module: ModuleId, file: FileId, folders: &Folders) -> Result<()> {
        self.modules[module].file = file;
        let tokens = self.files.tokens(file)?;
        self.read_items(module, tokens, folders)
    }

    /// Imports come first, since one may rename the attribute.
    fn read_items(&mut self, module: ModuleId, tokens: TokenStream, at: &Folders) -> Result<()> {
        let items = items::split(tokens);
        for item in &items {
            if ["use", "crate", "type"].contains(&&*item.keyword()) {
                self.import(module, item)?;
            }
        }
        let (mut children, mut blocks) = (Vec::new(), Vec::new());
        for item in items {
            if self.op_attribute(&item).is_none() && item.keyword() != "mod" {
                let name = item.name().map(name_of).unwrap_or_default();
                let each = items::blocks(&item.tokens).into_iter();
                blocks.extend(each.map(|block| (name.clone(), block)));
            }
            children.extend(self.declare(module, item));
        }
        for (child, item) in &children {
            self.read_module(*child, item, at)?;
        }
        for (name, block) in blocks {
            if items::has_attribute(&block, &self.attribute_names) {
                let child = self.add_child(module, name, true);
                self.refuse_depth(child, block.span_open())?;
                self.read_items(child, block.stream(), at)?;
            }
        }
        Ok(())
    }

    fn op_attribute(&self, item: &Item) -> Option<(Span, TokenStream)> {
        let mut attributes = item.attributes.iter();
        let op = attributes.find(|found| self.attribute_names.contains(&found.name))?;
        Some((op.span, op.arguments()))
    }

    fn refuse_depth(&self, module: ModuleId, at: Span) -> Result<()> {
        if self.ancestors(module).count() <= MAX_NESTING {
            return Ok(());
        }
        let message = format!("the nesting of modules and blocks is limited to {MAX_NESTING}");
        Err(self.mistake(module, at, message))
    }

    fn import(&mut self, module: ModuleId, item: &Item) -> Result<()> {
        let scope = self.scope(module, &item.visibility);
        let is_use = item.keyword() == "use";
        let leaves = match parse_item(item.stream()).and_then(|item| imports::leaves(&item)) {
            Ok(leaves) => leaves,
            Err(error) if is_use => return Err(self.syntax(module, item.tokens[0].span(), &error)),
            Err(_) => Vec::new(),
        };
        if leaves.is_empty() && !is_use {
            self.modules[module].open = true;
        }
        for (route, name) in leaves {
            if let Some(name) = &name {
                self.bind(module, name, Meaning::Import(self.imports.len()), scope);
                match (&*item.keyword(), &route.names[..]) {
                    ("use", [.., op]) if op == "op" => self.attribute_names.insert(name_of(name)),
                    ("crate", [of]) if of == "opforge" => self.crate_names.insert(name_of(name)),
                    _ => false,
                };
            }
            // The source's root need not be the crate's.
            let from_the_root = route.names[0] == "crate";
            self.imports.push(Rc::new(Import {
                module,
                route,
                scope,
                is_glob: name.is_none(),
                doubtful: !is_use || from_the_root || item.is_conditional(),
            }));
        }
        Ok(())
    }

    /// Gives a module back, for its items to be read.
    fn declare(&mut self, module: ModuleId, item: Item) -> Option<(ModuleId, Item)> {
        let scope = self.scope(module, &item.visibility);
        let (keyword, name) = (item.keyword(), item.name().cloned());
        let op = self.op_attribute(&item);
        let may_make_items = item.attributes.iter().any(|found| found.name != "doc");
        let define = |item, (span, arguments)| {
            Rc::new(Definition {
                module,
                name: name.as_ref().map(name_of).unwrap_or_default(),
                item,
                span,
                arguments,
            })
        };
        let def = match (op, &*keyword, &name) {
            (Some(op), ..) => {
                self.note_crate_name(op.1.clone());
                self.ops.push(define(item, op));
                Def::Op(self.ops.len() - 1)
            }
            (_, "mod", Some(name)) => return Some((self.add_module(module, name, scope), item)),
            (_, "enum", Some(name)) => {
                (self.enums).push(define(item, (name.span(), TokenStream::new())));
                Def::Enum(self.enums.len() - 1)
            }
            (_, "struct" | "union" | "trait", _) => Def::OtherType,
            (_, "fn" | "const" | "static", _) => Def::Value,
            (_, "use" | "impl" | "type" | "crate", _) => return None,
            _ => {
                self.modules[module].open |= item.tokens.len() > 1;
                return None;
            }
        };
        let module_is_ours = self.modules[module].root == OPFORGE;
        self.modules[module].open |=
            may_make_items && !matches!(def, Def::Op(_)) && !module_is_ours;
        self.bind(module, &name?, Meaning::Here(def), scope);
        None
    }

    /// `#[op(crate = name)]` tells of a dependency that is renamed.
    fn note_crate_name(&mut self, arguments: TokenStream) {
        if let Ok(Attribute { crate_path, .. }) = Attribute::parse(arguments)
            && let Some(path) = crate_path
            && let [name] = &Route::of(&path).names[..]
        {
            self.crate_names.insert(name_of(name));
        }
    }

    fn add_module(&mut self, parent: ModuleId, name: &Ident, scope: Scope) -> ModuleId {
        let module = self.add_child(parent, name_of(name), false);
        self.bind(parent, name, Meaning::Here(Def::Module(module)), scope);
        module
    }

    fn add_child(&mut self, parent: ModuleId, name: String, is_block: bool) -> ModuleId {
        self.modules.push(Module {
            name,
            parent: Some(parent),
            is_block,
            root: self.modules[parent].root,
            file: self.modules[parent].file,
            ..Module::default()
        });
        self.modules.len() - 1
    }

    fn read_module(&mut self, module: ModuleId, item: &Item, outer: &Folders) -> Result<()> {
        let ident = item.name().expect("a module is declared by its name");
        let (name, file) = (name_of(ident), self.modules[module].file);
        let refuse = |message| Mistake::new(file, ident.span(), message);
        self.refuse_depth(module, ident.span())?;
        let path = item.attribute("path").map(|attribute| {
            let message = "expected a string, as in `#[path = \"file.rs\"]`";
            (attribute.string()).ok_or_else(|| Mistake::new(file, attribute.span, message))
        });
        let path = path.transpose()?;
        let why = if item.is_for_tests() {
            format!("`{name}` is only for tests")
        } else if let Some(body) = item.body() {
            let folders = outer.inline(&name, path.as_deref());
            return self.read_items(module, body.stream(), &folders);
        } else {
            let found = self.files.module(file, outer, &name, path.as_deref());
            match found.map_err(refuse)? {
                Found::File(file, folders) => return self.read_file(module, file, &folders),
                Found::Missing(why) if !item.is_conditional() => return Err(refuse(why)),
                Found::Missing(why) | Found::NoFolder(why) => why,
            }
        };
        (self.modules[module].open, self.modules[module].unread) = (true, Some(why));
        Ok(())
    }

    fn bind(&mut self, module: ModuleId, name: &Ident, meaning: Meaning, scope: Scope) {
        let bindings = self.modules[module].names.entry(name_of(name)).or_default();
        bindings.push(Binding {
            meaning,
            scope,
            span: name.span(),
        });
    }

    /// `pub(in path)` names a module around the item; one above the source's root counts as the root.
    fn scope(&self, module: ModuleId, visibility: &Visibility) -> Scope {
        let names = match visibility {
            Visibility::Public => return None,
            Visibility::Private => return Some(module),
            Visibility::Within(names) => names,
        };
        let step = |at: ModuleId, name: &Ident| match &*name_of(name) {
            "self" => at,
            "crate" => self.modules[at].root,
            "super" => self.above(at).unwrap_or(at),
            name => (self.ancestors(module))
                .find(|&m| self.modules[m].parent == Some(at) && self.modules[m].name == name)
                .unwrap_or(at),
        };
        Some(names.iter().fold(module, step))
    }
}
