//! Statements as lines of C.

use super::Printer;
use crate::emit::Argument;
use crate::ir::{Id, Node, Var};
use crate::kernel::{Accumulator, Statement, steps_at_once};

impl Printer<'_> {
    pub(super) fn statements(&mut self, statements: &[Statement]) {
        for statement in statements {
            self.statement(statement);
        }
    }

    fn statement(&mut self, statement: &Statement) {
        match *statement {
            Statement::Let(id) if matches!(self.g.node(id), Node::Var(_) | Node::Int(_)) => {}
            Statement::Let(id) => {
                let value = self.expression(id);
                self.constant(id, value);
            }
            Statement::Read(ref place, ref elements) => self.read(place, elements),
            Statement::Write(ref place, ref values) => self.write(place, values),
            Statement::Shuffle {
                result,
                value,
                distance,
            } => {
                let value = self.text(value);
                self.constant(result, format!("__shfl_xor_sync(~0u, {value}, {distance})"));
            }
            Statement::Barrier if self.kernel.cluster > 1 => self.line("sync_cluster();".into()),
            Statement::Barrier => self.line("__syncthreads();".into()),
            Statement::Fault { check, when } => {
                let flag = self.parameters.at_launch(Argument::FaultFlag);
                let code = self.parameters.at_launch(Argument::FaultCode(check));
                let when = self.text(when);
                // The first fault is kept until the host has taken it.
                self.line(format!("if ({when} && *{flag} == 0) *{flag} = {code};"));
            }
            Statement::Loop {
                var,
                count,
                ref accumulators,
                ref body,
            } => self.repeat(var, count, accumulators, body),
            Statement::Region {
                var,
                value,
                ref body,
            } => {
                let (text, extent) = (self.text(value), self.g.extent(var));
                let ty = if self.is_wide(value) { "u64" } else { "u32" };
                let limit = self.parameters.integer(extent, false);
                self.line(format!("if (({ty}){text} < {limit}) {{"));
                self.indent += 1;
                let name = self.new_name("tile");
                self.line(format!("const {} {name} = {text};", self.var_type(var)));
                self.var_names.insert(var, name);
                self.statements(body);
                self.close();
            }
        }
    }

    pub(super) fn constant(&mut self, id: Id, value: String) {
        let name = self.new_name("v");
        self.line(format!("const {} {name} = {value};", self.c_type(id)));
        self.texts.insert(id, name);
    }

    fn close(&mut self) {
        while let Some((_, id)) = self.named.pop_if(|(depth, _)| *depth == self.indent) {
            self.texts.remove(&id);
        }
        self.indent -= 1;
        self.line("}".into());
    }

    fn var_type(&self, var: Var) -> &'static str {
        let wide = self.g.extent(var) - 1 > i32::MAX.into();
        if wide { "i64" } else { "i32" }
    }

    fn repeat(&mut self, var: Var, count: Id, accumulators: &[Accumulator], body: &[Statement]) {
        for sum in accumulators {
            let (name, initial) = (self.new_name("total"), self.text(sum.initial));
            self.line(format!("{} {name} = {initial};", self.c_type(sum.current)));
            self.texts.insert(sum.result, name.clone());
            self.texts.insert(sum.current, name);
        }
        let count = self.text(count);
        self.line(format!("#pragma unroll {}", steps_at_once(body)));
        let (name, ty) = (self.new_name("step"), self.var_type(var));
        self.line(format!(
            "for ({ty} {name} = 0; {name} < {count}; ++{name}) {{"
        ));
        self.indent += 1;
        self.var_names.insert(var, name);
        self.statements(body);
        for sum in accumulators {
            let (name, next) = (self.text(sum.current), self.text(sum.next));
            self.line(format!("{name} = {next};"));
        }
        self.close();
    }
}
