//! Statements as lines of C.

use super::Printer;
use crate::emit::Argument;
use crate::ir::{Id, Node, Type, Var};
use crate::kernel::{Accumulator, Lane, Place, Statement};

impl Printer<'_> {
    pub(super) fn statements(&mut self, statements: &[Statement]) {
        let is_barrier = |each: &Statement| matches!(each, Statement::Barrier);
        if self.kernel.cluster > 1 && statements.iter().any(is_barrier) {
            return self.in_cluster(statements);
        }
        for statement in statements {
            self.statement(statement);
        }
    }

    /// Whether a statement's constants may differ at other sizes of the tensors.
    fn follows_sizes(&self, statement: &Statement) -> bool {
        let Some(walkers) = &self.kernel.walkers else {
            return true;
        };
        match *statement {
            Statement::Let(id) if self.g.ty(id) == Type::Real => !walkers.is_empty(),
            Statement::Let(id) => walkers.iter().any(|&var| self.g.mentions(id, var)),
            Statement::Loop { var, .. } | Statement::Region { var, .. } => walkers.contains(&var),
            _ => false,
        }
    }

    fn statement(&mut self, statement: &Statement) {
        self.parameters.follow_sizes(self.follows_sizes(statement));
        match *statement {
            Statement::Let(id) if matches!(self.g.node(id), Node::Var(_) | Node::Int(_)) => {}
            Statement::Let(id) => {
                let value = self.expression(id);
                self.constant(id, value);
            }
            Statement::Read(ref place, ref elements) => self.read(place, elements),
            Statement::Write(ref place, ref values) => self.write(place, values),
            Statement::Prefetch(ref place) => self.prefetch(place),
            Statement::Increment(ref place) => {
                self.call_at(place, "atomicAdd", "1");
            }
            Statement::Raise(ref place, value) => {
                let value = self.text(value);
                self.call_at(place, "atomicMax", &value);
            }
            Statement::Post(ref place, value) => {
                let (function, value) = (self.posting("post", value), self.text(value));
                self.call_at(place, &function, &value);
            }
            Statement::Collect(ref place, result) => {
                let (function, pointer) = (self.posting("collect", result), self.pointer(place));
                let guard = self.text(place.guard);
                self.constant(result, format!("{guard} ? {function}({pointer}) : 0"));
            }
            Statement::Copy {
                ref to,
                ref from,
                len,
                reused,
            } => self.copy(to, from, len, reused),
            Statement::CommitCopies => self.call_line("copies", "commit_copies();".into()),
            Statement::AwaitCopies { pending } => {
                self.call_line("copies", format!("await_copies<{pending}>();"));
            }
            Statement::Bulk(ref bulk) => self.bulk(bulk),
            Statement::Role {
                ref threads,
                registers,
                ref body,
            } => self.role(threads, registers, body),
            Statement::Publish => self.call_line("wgmma", "publish();".into()),
            Statement::ReadMatrices {
                ref row,
                transposed,
                ref elements,
            } => self.read_matrices(row, transposed, elements),
            Statement::Multiply(matrix, ref products) => self.multiply(matrix, products),
            Statement::AwaitProducts { pending, ref sums } => self.await_products(pending, sums),
            Statement::Shuffle {
                result,
                value,
                lane,
            } => {
                let value = self.text(value);
                let call = match lane {
                    Lane::Across(distance) => format!("__shfl_xor_sync(~0u, {value}, {distance})"),
                    Lane::At(lane) => format!("__shfl_sync(~0u, {value}, {})", self.text(lane)),
                };
                self.constant(result, call);
            }
            Statement::Vote { result, condition } => {
                let condition = self.text(condition);
                self.constant(result, format!("__ballot_sync(~0u, {condition})"));
            }
            Statement::CountOnes { result, bits } => {
                let bits = self.text(bits);
                self.constant(result, format!("__popc({bits})"));
            }
            Statement::WarpBarrier => self.line("__syncwarp();".into()),
            // Peers share nothing but signals, whose priming has a fence of its own.
            Statement::Barrier if self.kernel.peers > 1 => {
                self.line("announce_start(); __syncthreads(); await_cluster();".into());
            }
            Statement::Barrier => self.line("__syncthreads();".into()),
            Statement::Fault {
                check,
                when,
                numbers,
            } => {
                let flag = self.parameters.at_launch(Argument::FaultFlag);
                let code = self.parameters.at_launch(Argument::FaultCode(check));
                let (when, [report, bound]) = (self.text(when), numbers.map(|id| self.text(id)));
                self.call_line(
                    "fault",
                    format!("if ({when}) raise_fault({flag}, {code}, {report}, {bound});"),
                );
            }
            Statement::Loop {
                var,
                count,
                unroll,
                ref accumulators,
                ref body,
            } => self.repeat((var, count), unroll, accumulators, body),
            Statement::Region {
                var,
                value,
                limit,
                ref body,
            } => {
                let (text, limit) = (self.text(value), self.text(limit));
                let ty = if self.is_wide(value) { "u64" } else { "u32" };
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

    /// Calls a function on a place, where its guard holds.
    fn call_at(&mut self, place: &Place, function: &str, argument: &str) {
        let test = (self.guard(place)).map_or(String::new(), |on| format!("if ({on}) "));
        let pointer = self.pointer(place);
        self.line(format!("{test}{function}({pointer}, {argument});"));
    }

    /// Integers are posted at full width, as the two sides may know different ranges.
    fn posting(&mut self, function: &str, value: Id) -> String {
        self.helpers.insert("posts");
        let is_real = self.g.ty(value) == Type::Real;
        format!("{function}<{}>", if is_real { "real" } else { "i64" })
    }

    /// A line that calls a function from the section `helper` of the prelude.
    fn call_line(&mut self, helper: &'static str, line: String) {
        self.helpers.insert(helper);
        self.line(line);
    }

    pub(super) fn constant(&mut self, id: Id, value: String) {
        let name = self.new_name("v");
        self.line(format!("const {} {name} = {value};", self.c_type(id)));
        self.texts.insert(id, name);
    }

    pub(super) fn close(&mut self) {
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

    fn repeat(
        &mut self,
        (var, count): (Var, Id),
        unroll: i64,
        accumulators: &[Accumulator],
        body: &[Statement],
    ) {
        let follows_sizes = self.kernel.walkers.is_none();
        let count = self.text(count);
        self.parameters.follow_sizes(follows_sizes);
        for sum in accumulators {
            let (name, initial) = (self.new_name("total"), self.text(sum.initial));
            self.line(format!("{} {name} = {initial};", self.c_type(sum.current)));
            self.texts.insert(sum.result, name.clone());
            self.texts.insert(sum.current, name);
            self.variables.extend([sum.current, sum.result]);
        }
        self.line(format!("#pragma unroll {unroll}"));
        let (name, ty) = (self.new_name("step"), self.var_type(var));
        self.line(format!(
            "for ({ty} {name} = 0; {name} < {count}; ++{name}) {{"
        ));
        self.indent += 1;
        self.var_names.insert(var, name);
        self.statements(body);
        self.parameters.follow_sizes(follows_sizes);
        let names = Vec::from_iter(accumulators.iter().map(|sum| self.text(sum.current)));
        let mut updates = Vec::new();
        for (sum, name) in accumulators.iter().zip(&names) {
            let mut next = self.text(sum.next);
            if next == *name {
                continue;
            }
            // Another accumulator's value is set aside, as that may be updated first.
            if names.contains(&next) {
                let other = std::mem::replace(&mut next, self.new_name("v"));
                self.line(format!("const auto {next} = {other};"));
            }
            updates.push(format!("{name} = {next};"));
        }
        updates.into_iter().for_each(|update| self.line(update));
        self.close();
    }
}
