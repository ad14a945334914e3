//! From the kernel IR to CUDA C. Decisions are made here; the templates only lay them out.

mod bulk;
mod cluster;
mod expression;
mod fields;
mod flow;
mod launch;
mod matrix;
mod pairs;
mod parameters;
pub mod precision;
mod render;
mod statement;
mod transfer;
mod users;

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tera::Context;

pub use launch::{Argument, Launch, TensorMap};

use crate::DType;
use crate::ir::{Graph, Id, Var};
use crate::kernel::{Kernel, Statement};
use crate::schedule::{Memory, Request};
use bulk::BoxCopy;
use fields::Field;
use matrix::Wrapper;
use parameters::Parameters;
use precision::Shortcut;
use render::render;
use transfer::Transfer;

/// The launch of a kernel.
pub fn emit(
    kernel: &Kernel,
    memory: &mut Memory,
    request: &Request,
    shortcuts: FxHashMap<Id, Shortcut>,
) -> Result<Launch, String> {
    let mut printer = Printer::new(kernel, memory, request, shortcuts);
    printer.declare_ids();
    printer.statements(&kernel.body);

    let shared = printer.shared_arrays();
    let mut context = printer.context();
    context.insert("starts_early", &request.target.overlaps_launches());
    context.insert("shared", &shared);
    context.insert("body", &printer.lines);
    let (blocks, threads) = kernel.geometry();
    Ok(Launch {
        source: render("kernel.cu", &context)?,
        arch_specific: printer.helpers.contains("wgmma"),
        grid: [blocks as u32, 1, 1],
        block: threads as u32,
        shared_bytes: kernel.shared_bytes() as u32,
        arguments: printer.parameters.arguments,
        maps: printer.parameters.maps,
    })
}

/// Writes the body of one kernel, and notes what it needs from the prelude.
struct Printer<'a> {
    kernel: &'a Kernel,
    g: &'a Graph,
    parameters: Parameters,
    shortcuts: FxHashMap<Id, Shortcut>,
    /// The C expression for each value that is in scope.
    texts: FxHashMap<Id, String>,
    /// The encoding in which a value was read, so that a move need not convert it.
    bits: FxHashMap<Id, (DType, String)>,
    /// The word in which several elements were read, so that a move need not take it apart.
    words: FxHashMap<Vec<Id>, String>,
    /// Where in its word each integer was read.
    fields: FxHashMap<Id, Field>,
    /// How many nodes use each value. Empty until it is needed.
    uses: FxHashMap<Id, usize>,
    /// The values whose text is a variable that can be assigned to.
    variables: FxHashSet<Id>,
    /// Elements that were read, and are converted and named at their first use in a scope.
    unnamed: FxHashMap<Id, String>,
    /// Those that have been named so far, with the depth of the scope.
    named: Vec<(usize, Id)>,
    var_names: FxHashMap<Var, String>,
    names_made: usize,
    helpers: BTreeSet<&'static str>,
    /// The 16-bit types that are converted two at a time.
    paired: BTreeSet<&'static str>,
    /// Those that are multiplied two at a time.
    multiplied: BTreeSet<&'static str>,
    arch: u32,
    transfers: BTreeSet<Transfer>,
    wrappers: Vec<Wrapper>,
    box_copies: BTreeSet<BoxCopy>,
    follows_role: bool,
    lines: Vec<String>,
    indent: usize,
}

impl<'a> Printer<'a> {
    fn new(
        kernel: &'a Kernel,
        memory: &mut Memory,
        request: &Request,
        shortcuts: FxHashMap<Id, Shortcut>,
    ) -> Self {
        Printer {
            kernel,
            g: &kernel.graph,
            parameters: Parameters::new(kernel, memory, request.generic),
            shortcuts,
            texts: FxHashMap::default(),
            bits: FxHashMap::default(),
            words: FxHashMap::default(),
            fields: FxHashMap::default(),
            uses: FxHashMap::default(),
            variables: FxHashSet::default(),
            unnamed: FxHashMap::default(),
            named: Vec::new(),
            var_names: FxHashMap::default(),
            names_made: 0,
            helpers: BTreeSet::new(),
            paired: BTreeSet::new(),
            multiplied: BTreeSet::new(),
            arch: request.target.arch,
            transfers: BTreeSet::new(),
            wrappers: Vec::new(),
            box_copies: BTreeSet::new(),
            follows_role: false,
            lines: Vec::new(),
            indent: 0,
        }
    }

    /// What the prelude and the signature need, once all statements are printed.
    fn context(&self) -> Context {
        let mut context = Context::new();
        context.insert("entry", Launch::ENTRY);
        context.insert("threads", &self.kernel.geometry().1);
        context.insert("cluster", &self.kernel.cluster);
        context.insert("peers", &self.kernel.peers);
        context.insert("all_peers", &((1 << self.kernel.peers) - 1));
        context.insert("resident", &self.kernel.resident.unwrap_or(0));
        context.insert("real", self.kernel.graph.precision().name());
        context.insert("ampere", &(self.arch >= 80));
        context.insert("helpers", &self.helpers);
        context.insert("paired", &self.paired);
        context.insert("multiplied", &self.multiplied);
        context.insert("converts_f8", &(self.arch >= 89));
        for (key, writes) in [("reads", false), ("writes", true)] {
            let kind = self.transfers.iter().filter(|t| t.writes == writes);
            let helpers: Vec<_> = kind.map(Transfer::helper).collect();
            context.insert_value(key, helpers.into());
        }
        let wrappers: Vec<_> = self.wrappers.iter().map(Wrapper::helper).collect();
        context.insert_value("wrappers", wrappers.into());
        let box_copies: Vec<_> = self.box_copies.iter().map(BoxCopy::helper).collect();
        context.insert_value("box_copies", box_copies.into());
        context.insert("parameters", &self.parameters.declarations);
        context
    }

    fn line(&mut self, text: String) {
        self.lines.push("    ".repeat(self.indent) + &text);
    }

    /// Names count up in order of appearance, so that kernels of one structure have one text.
    fn new_name(&mut self, prefix: &str) -> String {
        self.names_made += 1;
        format!("{prefix}{}", self.names_made)
    }

    fn declare_ids(&mut self) {
        let (block, thread) = match self.kernel.cluster {
            1 if self.kernel.backwards => ("gridDim.x - 1 - blockIdx.x", "threadIdx.x"),
            1 => ("blockIdx.x", "threadIdx.x"),
            _ => ("cluster_number()", "thread_in_cluster()"),
        };
        let ids = [
            (self.kernel.block, "block", block),
            (self.kernel.thread, "thread", thread),
        ];
        for (var, name, builtin) in ids {
            self.line(format!("const i32 {name} = {builtin};"));
            self.var_names.insert(var, name.into());
        }
        if self.kernel.body.iter().any(Statement::is_role) {
            // The shuffle tells the compiler that the whole warp has one value.
            self.line("const i32 warp = __shfl_sync(~0u, thread / 32, 0);".into());
        }
        for &(id, value) in &self.kernel.constants {
            let name = self.parameters.lifted(self.c_type(id), value);
            self.texts.insert(id, name);
        }
    }

    fn shared_arrays(&mut self) -> Vec<String> {
        self.parameters.follow_sizes(self.kernel.walkers.is_none());
        let mut lines = Vec::new();
        for (position, array) in self.kernel.shared.iter().enumerate() {
            let (dtype, start) = (
                transfer::element_type(array.dtype),
                self.parameters.integer(array.start, false),
            );
            lines.push(format!(
                "{dtype}* const shared{position} = ({dtype}*)(shared_memory + {start});"
            ));
        }
        lines
    }
}
