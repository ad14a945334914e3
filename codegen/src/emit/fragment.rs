//! Printing the fragments of a kernel whose loops a template supplies.

use tera::Context;

use super::Printer;
use crate::emit::Argument;
use crate::ir::TensorId;
use crate::kernel::Kernel;
use crate::lower::Fragment;
use crate::schedule::{Memory, Request};

pub struct FragmentPrinter<'a>(Printer<'a>);

impl<'a> FragmentPrinter<'a> {
    /// The body of `kernel` is not printed. It must access every tensor that the kernel does.
    pub fn new(kernel: &'a Kernel, memory: &mut Memory, request: &Request) -> Self {
        let mut printer = Printer::new(kernel, memory, request, Default::default());
        printer.indent = 2;
        FragmentPrinter(printer)
    }

    /// The fragment's lines, and the C expression of each of its results.
    pub fn print(&mut self, fragment: &Fragment) -> (String, Vec<String>) {
        let printer = &mut self.0;
        let names = fragment.vars.iter().map(|&(var, name)| (var, name.into()));
        printer.var_names.extend(names);
        printer.texts.extend(fragment.inputs.iter().cloned());
        printer.statements(&fragment.body);
        let results = fragment.results.iter().map(|&id| match fragment.encoding {
            Some(dtype) => printer.encoded(id, dtype),
            None => printer.text(id),
        });
        let results = results.collect();
        (std::mem::take(&mut printer.lines).join("\n"), results)
    }

    pub fn tensor(&self, tensor: TensorId) -> &str {
        self.0.parameters.tensor(tensor)
    }

    /// What the prelude and the signature need, and the arguments.
    pub fn finish(self, request: &Request) -> (Context, Vec<Argument>) {
        (self.0.context(request), self.0.parameters.arguments)
    }
}
