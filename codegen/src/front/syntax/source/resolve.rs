//! What a path stands for, by Rust's rules for the names of types, which is what ops are.

use proc_macro2::Ident;
use rustc_hash::{FxHashMap, FxHashSet};

use super::LIBRARY;
use super::error::{Mistake, Result};
use super::imports::Route;
use super::modules::{Def, Meaning, ModuleId, OPFORGE, SOURCE, STANDARD, Scope, Tree};
use crate::front::syntax::checker::name_of;
use crate::front::syntax::limits::{MAX_LOOKUPS, MAX_NESTING};

pub(super) struct Resolver<'t, 'a> {
    pub tree: &'t mut Tree<'a>,
    resolved: FxHashMap<usize, Result<Def>>,
    /// The imports that are being resolved. None of them can help to resolve itself.
    resolving: Vec<usize>,
    /// The outermost of them that had to be passed over.
    passed_over: usize,
    /// The imports that led only back to those, until one of those is resolved.
    dead_ends: FxHashSet<usize>,
    has_library: bool,
    lookups: usize,
}

/// What a module offers under a name.
#[derive(Default)]
pub(super) struct Lookup {
    /// More than one is ambiguous.
    pub types: Vec<Def>,
    has_value: bool,
    /// Whether rustc may find more.
    open: bool,
}

impl<'t, 'a> Resolver<'t, 'a> {
    /// Refuses an import that is sure to be wrong. The rest matter only if an op uses them, as they
    /// may lead to other crates.
    pub fn new(tree: &'t mut Tree<'a>) -> Result<Self> {
        let count = tree.imports.len();
        let mut resolver = Self {
            tree,
            resolved: FxHashMap::default(),
            resolving: Vec::new(),
            passed_over: usize::MAX,
            dead_ends: FxHashSet::default(),
            has_library: false,
            lookups: 0,
        };
        resolver.settle_globs(0)?;
        for import in 0..count {
            if !resolver.tree.imports[import].doubtful
                && let Some(Err(mistake)) = resolver.import(import)
                && !mistake.doubtful
            {
                return Err(mistake);
            }
        }
        Ok(resolver)
    }

    pub fn read_library(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_library, true) {
            return Ok(());
        }
        let first = self.tree.imports.len();
        self.tree.read_library()?;
        self.settle_globs(first)
    }

    /// One glob may bring the module that another starts from, so they are tried until none is new.
    fn settle_globs(&mut self, first: usize) -> Result<()> {
        let mut waiting: Vec<_> = (first..self.tree.imports.len()).collect();
        waiting.retain(|&import| self.tree.imports[import].is_glob);
        loop {
            let before = waiting.len();
            waiting.retain(|&import| {
                let Some(Ok(Def::Module(target))) = self.import(import) else {
                    return true;
                };
                let import = &self.tree.imports[import];
                (self.tree.modules[import.module].globs).push((target, import.scope));
                false
            });
            if waiting.len() == before {
                break;
            }
            self.resolved.clear();
            self.count_lookup()?;
        }
        for import in waiting {
            self.tree.modules[self.tree.imports[import].module].open = true;
        }
        self.resolved.clear();
        Ok(())
    }

    /// `wanted` says what the last name should be, as in "an enum".
    pub fn resolve(&mut self, from: ModuleId, route: &Route, wanted: &str) -> Result<Def> {
        let mut def = Def::Module(from);
        for (place, name) in route.names.iter().enumerate() {
            let refuse = |tree: &Tree<'_>, message| tree.mistake(from, name.span(), message);
            let Def::Module(module) = def else {
                let message = format!("`{}` is not a module", route.names[place - 1]);
                return Err(refuse(self.tree, message).doubtful_if(true));
            };
            let is_last = place + 1 == route.names.len();
            let wanted = if is_last { wanted } else { "a module" };
            def = match (&*name.to_string(), place) {
                ("self", 0) => Def::Module(self.tree.outside_blocks(from)),
                ("crate", 0) => Def::Module(self.tree.modules[from].root),
                ("super", _) => Def::Module(self.tree.above(module).ok_or_else(|| {
                    let message = "there is no `super` here: the source is taken as a crate's root";
                    refuse(self.tree, message.into()).doubtful_if(true)
                })?),
                (_, 0) => self.first(from, name, route.global, wanted)?,
                _ => self.member(from, module, name, wanted)?,
            };
        }
        Ok(def)
    }

    /// The first name of a path: one in the blocks or the module around it, or else a crate.
    fn first(&mut self, from: ModuleId, name: &Ident, global: bool, wanted: &str) -> Result<Def> {
        let (mut found, mut next) = (Lookup::default(), Some(from).filter(|_| !global));
        while let Some(module) = next.filter(|_| found.types.is_empty()) {
            let has_value = found.has_value;
            found = self.lookup(module, &name_of(name), Some(from))?;
            found.has_value |= has_value;
            let module = &self.tree.modules[module];
            next = module.parent.filter(|_| module.is_block);
        }
        if found.types.is_empty() && self.tree.crate_names.contains(&name_of(name)) {
            return Ok(Def::Module(OPFORGE));
        }
        self.choose(from, name, &found)?.ok_or_else(|| {
            let mut message = format!("cannot find {wanted} called `{name}` here");
            if wanted == "a module" {
                message +=
                    &format!("; text sees its own modules and `{LIBRARY}`, and no other crate");
            }
            (self.tree.mistake(from, name.span(), message)).doubtful_if(true)
        })
    }

    fn member(&mut self, from: ModuleId, of: ModuleId, name: &Ident, wanted: &str) -> Result<Def> {
        let found = self.lookup(of, &name_of(name), Some(from))?;
        if let Some(def) = self.choose(from, name, &found)? {
            return Ok(def);
        }
        let hidden = self.lookup(of, &name_of(name), Some(of));
        let is_private = hidden.is_ok_and(|hidden| !hidden.types.is_empty());
        let module = self.tree.path(of);
        let message = match &self.tree.modules[of].unread {
            Some(why) => format!("cannot look for `{name}`: {why}"),
            None if is_private => format!("`{name}` is private to `{module}`; declare it `pub`"),
            None => format!("cannot find {wanted} called `{name}` in `{module}`"),
        };
        Err((self.tree.mistake(from, name.span(), message)).doubtful_if(found.open))
    }

    fn choose(&self, from: ModuleId, name: &Ident, found: &Lookup) -> Result<Option<Def>> {
        let [first, second, ..] = found.types[..] else {
            let value = found.has_value.then_some(Def::Value);
            return Ok(found.types.first().copied().or(value));
        };
        let (first, second) = (self.describe(first), self.describe(second));
        let message = format!(
            "`{name}` is ambiguous: `*` imports both {first} and {second}; import one by name"
        );
        Err(self
            .tree
            .mistake(from, name.span(), message)
            .doubtful_if(true))
    }

    /// Follows globs from `module`, up to the first module on each way that has the name itself.
    /// `viewer` is where the name is wanted; `None` sees only what is public.
    pub fn lookup(&mut self, module: ModuleId, name: &str, viewer: Scope) -> Result<Lookup> {
        let mut found = Lookup::default();
        let (mut pending, mut seen) = (vec![(module, viewer)], FxHashSet::default());
        while let Some((module, viewer)) = pending.pop() {
            self.count_lookup()?;
            if !seen.insert((module, viewer)) {
                continue;
            }
            if module == STANDARD {
                self.read_library()?;
            }
            if self.own(module, name, viewer, &mut found)? {
                continue;
            }
            let here = &self.tree.modules[module];
            found.open |= here.open;
            // A name must be visible to every module that passes it on.
            let onward = self.around_both(viewer, module);
            let globs = here.globs.iter().rev();
            let globs = globs.filter(|(_, scope)| self.is_visible(*scope, viewer));
            pending.extend(globs.map(|&(target, _)| (target, onward)));
        }
        Ok(found)
    }

    /// Adds what `module` declares or imports by name, and says whether that hides its globs.
    fn own(&mut self, module: ModuleId, name: &str, by: Scope, found: &mut Lookup) -> Result<bool> {
        let bindings = self.tree.modules[module].names.get(name).cloned();
        let (mut own, mut failure, mut is_hidden) = (None, None, false);
        for binding in bindings.unwrap_or_default() {
            self.count_lookup()?;
            let is_visible = self.is_visible(binding.scope, by);
            let def = match binding.meaning {
                Meaning::Here(def) => Some(Ok(def)),
                // Wherever it leads, it only hides the globs.
                Meaning::Import(_) if !is_visible => {
                    is_hidden = true;
                    None
                }
                Meaning::Import(import) => self.import(import),
            };
            let Some(def) = def else { continue };
            match (def, own) {
                (Err(mistake), _) => failure = failure.or(Some(mistake)),
                (Ok(Def::Value), _) => found.has_value |= is_visible,
                (Ok(def), Some((other, _))) if def != other => {
                    let message = format!("`{name}` is declared twice");
                    return Err(
                        (self.tree.mistake(module, binding.span, message)).doubtful_if(true)
                    );
                }
                (Ok(def), _) => own = Some((def, is_visible)),
            }
        }
        match (own, failure) {
            (Some((def, true)), _) if !found.types.contains(&def) => found.types.push(def),
            // It may be another crate's op, which no glob must stand in for.
            (None, Some(mistake)) => return Err(mistake),
            (None, None) => return Ok(is_hidden),
            _ => {}
        }
        Ok(true)
    }

    /// `None` if it leads only back to an import that is waiting for it.
    fn import(&mut self, place: usize) -> Option<Result<Def>> {
        if let Some(result) = self.resolved.get(&place) {
            return Some(result.clone());
        }
        let waiting = self.resolving.iter().position(|&other| other == place);
        if let Some(waiting) = waiting.or(self.dead_ends.contains(&place).then_some(0)) {
            self.passed_over = self.passed_over.min(waiting);
            return None;
        }
        let (import, depth) = (self.tree.imports[place].clone(), self.resolving.len());
        if depth >= MAX_NESTING {
            let message = format!("a chain of imports is limited to {MAX_NESTING}");
            let span = import.route.names[0].span();
            return Some(Err(self.tree.mistake(import.module, span, message)));
        }
        let outer = std::mem::replace(&mut self.passed_over, usize::MAX);
        self.resolving.push(place);
        let result = (self.count_lookup())
            .and_then(|()| self.resolve(import.module, &import.route, "an item"));
        self.resolving.pop();
        let is_final = self.passed_over >= depth || result.is_ok();
        self.passed_over = self.passed_over.min(outer);
        if !is_final {
            self.dead_ends.insert(place);
            return None;
        }
        self.dead_ends.clear();
        self.resolved.insert(place, result.clone());
        Some(result)
    }

    fn count_lookup(&mut self) -> Result<()> {
        self.lookups += 1;
        match self.lookups > MAX_LOOKUPS {
            true => Err(Mistake::general(format!(
                "resolving the names is limited to {MAX_LOOKUPS} steps; import by name, not with `*`"
            ))),
            false => Ok(()),
        }
    }

    fn is_visible(&self, scope: Scope, viewer: Scope) -> bool {
        let is_within = |scope| viewer.is_some_and(|v| self.tree.ancestors(v).any(|m| m == scope));
        scope.is_none_or(is_within)
    }

    /// The innermost module around both, which sees just what both see. A child is numbered after
    /// its parent.
    fn around_both(&self, viewer: Scope, mut other: ModuleId) -> Scope {
        let mut one = viewer?;
        while one != other {
            (one, other) = (self.tree.modules[one.max(other)].parent?, one.min(other));
        }
        Some(one)
    }

    /// The path by which the source would name an op or an enum.
    pub fn path(&self, module: ModuleId, name: &str) -> String {
        match self.tree.modules[module].root {
            SOURCE => format!("{}::{name}", self.tree.path(module)),
            _ => format!("{LIBRARY}::{name}"),
        }
    }

    pub fn describe(&self, def: Def) -> String {
        let definition = match def {
            Def::Op(place) => &self.tree.ops[place],
            Def::Enum(place) => &self.tree.enums[place],
            Def::Module(module) => return format!("`{}`", self.tree.path(module)),
            Def::OtherType | Def::Value => return "an item that is no `#[op]`".into(),
        };
        format!("`{}`", self.path(definition.module, &definition.name))
    }

    /// What is called `name` in any of the source's modules, or among the standard ops.
    pub fn namesakes(&mut self, name: &str) -> Vec<Def> {
        let standard = self.lookup(STANDARD, name, None).unwrap_or_default();
        let modules = self.tree.modules.iter().filter(|at| at.root == SOURCE);
        let bindings = modules.filter_map(|at| at.names.get(name)).flatten();
        let own = bindings.filter_map(|binding| match binding.meaning {
            Meaning::Here(def @ (Def::Op(_) | Def::Enum(_))) => Some(def),
            _ => None,
        });
        own.chain(standard.types).collect()
    }
}
