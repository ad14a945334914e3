//! The kernel IR as text, for dumps and test failures.

use std::fmt::{self, Display, Formatter};

use rustc_hash::FxHashMap;

use super::{Bulk, Corner, Factor, Kernel, Lane, Place, Space, Statement};
use crate::ir::{Id, Node, Var};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut printer = Printer {
            kernel: self,
            values: FxHashMap::default(),
            vars: FxHashMap::from_iter([
                (self.block, "block".into()),
                (self.thread, "thread".into()),
            ]),
            names_made: 0,
        };
        write!(f, "kernel block < {}, ", self.blocks())?;
        write!(f, "thread < {}", self.threads())?;
        if self.cluster > 1 {
            write!(f, ", in clusters of {}", self.cluster)?;
        }
        if self.peers > 1 {
            write!(f, ", {} peers at a time", self.peers)?;
        }
        writeln!(f)?;
        for (number, array) in self.shared.iter().enumerate() {
            let (dtype, len, start) = (array.dtype, array.len, array.start);
            writeln!(f, "  shared{number}: [{dtype}; {len}] at byte {start}")?;
        }
        for &(id, value) in &self.constants {
            writeln!(f, "  {} = {value} at launch", printer.define(&[id]))?;
        }
        printer.body(f, &self.body, 1)
    }
}

/// Names count up in order of appearance, so that the text does not depend on the graph's history.
struct Printer<'a> {
    kernel: &'a Kernel,
    values: FxHashMap<Id, String>,
    vars: FxHashMap<Var, String>,
    names_made: usize,
}

impl Printer<'_> {
    fn new_name(&mut self, prefix: &str) -> String {
        self.names_made += 1;
        format!("{prefix}{}", self.names_made)
    }

    fn define(&mut self, ids: &[Id]) -> String {
        for &id in ids {
            let name = self.new_name("%");
            self.values.insert(id, name);
        }
        self.list(ids)
    }

    fn bind(&mut self, var: Var) -> String {
        let name = self.new_name("i");
        self.vars.insert(var, name.clone());
        name
    }

    fn value(&self, id: Id) -> String {
        let graph = &self.kernel.graph;
        let named = match graph.node(id) {
            Node::Var(var) => self.vars.get(var),
            _ => self.values.get(&id),
        };
        named.cloned().unwrap_or_else(|| graph.show(id))
    }

    fn list(&self, ids: &[Id]) -> String {
        let names: Vec<String> = ids.iter().map(|&id| self.value(id)).collect();
        names.join(", ")
    }

    fn place(&self, place: &Place) -> String {
        let graph = &self.kernel.graph;
        let space = match place.space {
            Space::Global(tensor) => format!("`{}`", graph.tensor(tensor).name),
            Space::Shared(array) => format!("shared{array}"),
        };
        let offset = match place.offset {
            0 => String::new(),
            offset => format!(" + {offset}"),
        };
        let guard = match graph.as_bool(place.guard) {
            Some(true) => String::new(),
            _ => format!(" if {}", self.value(place.guard)),
        };
        format!("{space}[{}{offset}{guard}]", self.value(place.base))
    }

    fn factor(&self, factor: &Factor) -> String {
        match factor {
            Factor::Registers(values) => format!("({})", self.list(values)),
            Factor::Shared { start, panel: None } => self.place(start),
            Factor::Shared { start, .. } => format!("transposed {}", self.place(start)),
        }
    }

    fn corner(&self, Corner { window, at }: &Corner) -> String {
        let name = &self.kernel.graph.tensor(window.tensor).name;
        format!("{} lines of `{name}` at ({})", window.lines, self.list(at))
    }

    fn bulk(&self, bulk: &Bulk) -> String {
        match bulk {
            Bulk::Prime { signals, arrivals } => {
                format!("prime {signals:?} for {arrivals} arrivals")
            }
            Bulk::Arrive(signal) => format!("arrive at {}", self.place(signal)),
            Bulk::Expect { signal, bytes } => {
                format!("expect {bytes} bytes at {}", self.place(signal))
            }
            Bulk::Await { signal, parity } => {
                format!("await {} of {}", self.value(*parity), self.place(signal))
            }
            Bulk::Fetch {
                from,
                to,
                signal,
                for_all,
            } => {
                let verb = if *for_all { "multicast" } else { "fetch" };
                let (to, signal) = (self.place(to), self.place(signal));
                format!("{verb} {} to {to}, signal {signal}", self.corner(from))
            }
            Bulk::Store { from, to } => {
                format!("store {} from {}", self.corner(to), self.place(from))
            }
            Bulk::AwaitStores { pending } => format!("await stores but {pending}"),
        }
    }

    fn body(&mut self, f: &mut Formatter<'_>, body: &[Statement], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for statement in body {
            for line in self.heading(statement).lines() {
                writeln!(f, "{indent}{line}")?;
            }
            self.body(f, statement.body(), depth + 1)?;
            if let Statement::Loop { accumulators, .. } = statement
                && !accumulators.is_empty()
            {
                let next: Vec<Id> = accumulators.iter().map(|sum| sum.next).collect();
                writeln!(f, "{indent}  carry {}", self.list(&next))?;
                for sum in accumulators {
                    self.values.insert(sum.result, self.value(sum.current));
                }
            }
        }
        Ok(())
    }

    /// The statement without its body.
    fn heading(&mut self, statement: &Statement) -> String {
        let graph = &self.kernel.graph;
        match *statement {
            Statement::Let(id) => {
                let operands = graph.node(id).operands().into_iter();
                let texts: FxHashMap<Id, String> =
                    operands.map(|id| (id, self.value(id))).collect();
                let text = graph.show_node(id, |operand| &texts[&operand]);
                format!("{} = {text}", self.define(&[id]))
            }
            Statement::Read(ref place, ref elements) => {
                let name = |id: &Option<Id>| id.map_or("_".into(), |id| self.define(&[id]));
                let names: Vec<String> = elements.iter().map(name).collect();
                format!("{} = {}", names.join(", "), self.place(place))
            }
            Statement::Write(ref place, ref values) => {
                format!("{} = {}", self.place(place), self.list(values))
            }
            Statement::Prefetch(ref place) => format!("prefetch {}", self.place(place)),
            Statement::Increment(ref place) => format!("increment {}", self.place(place)),
            Statement::Raise(ref place, value) => {
                format!("raise {} to {}", self.place(place), self.list(&[value]))
            }
            Statement::Post(ref place, value) => {
                format!("post {} at {}", self.list(&[value]), self.place(place))
            }
            Statement::Collect(ref place, result) => {
                format!("{} = collect {}", self.define(&[result]), self.place(place))
            }
            Statement::Copy { to, from, len, .. } => {
                format!(
                    "copy {len} to {} from {}",
                    self.place(&to),
                    self.place(&from)
                )
            }
            Statement::CommitCopies => "commit copies".into(),
            Statement::AwaitCopies { pending } => format!("await copies but {pending}"),
            Statement::Bulk(ref bulk) => self.bulk(bulk),
            Statement::Role {
                ref threads,
                registers,
                ..
            } => match registers {
                Some(registers) => format!("threads {threads:?}, with {registers} registers"),
                None => format!("threads {threads:?}"),
            },
            Statement::Publish => "publish".into(),
            Statement::ReadMatrices {
                ref row,
                transposed,
                ref elements,
            } => {
                let how = if transposed { "transposed " } else { "" };
                let names = self.define(elements);
                format!("{names} = {how}matrices at {}", self.place(row))
            }
            Statement::Multiply(matrix, ref products) => {
                let mut text = format!("{} {matrix} in {}", matrix.engine, matrix.element);
                for product in products {
                    let [left, right] = product.factors.each_ref().map(|each| self.factor(each));
                    let (sums, results) = (self.list(&product.sums), self.define(&product.results));
                    text += &format!("\n  {results} = ({sums}) + {left} × {right}");
                }
                text
            }
            Statement::AwaitProducts { pending, ref sums } => {
                format!("await products but {pending} ({})", self.list(sums))
            }
            Statement::Shuffle {
                result,
                value,
                lane,
            } => {
                let lane = match lane {
                    Lane::Across(distance) => format!("^ {distance}"),
                    Lane::At(lane) => self.value(lane),
                };
                let result = self.define(&[result]);
                format!("{result} = {} of lane {lane}", self.value(value))
            }
            Statement::Vote { result, condition } => {
                format!(
                    "{} = vote {}",
                    self.define(&[result]),
                    self.value(condition)
                )
            }
            Statement::CountOnes { result, bits } => {
                format!("{} = ones in {}", self.define(&[result]), self.value(bits))
            }
            Statement::WarpBarrier => "warp barrier".into(),
            Statement::Barrier => "barrier".into(),
            Statement::Fault { check, when, .. } => {
                format!("fault {check} if {}", self.value(when))
            }
            Statement::Loop {
                var,
                count,
                ref accumulators,
                ..
            } => {
                let mut text = format!("for {} < {}", self.bind(var), self.value(count));
                for sum in accumulators {
                    let initial = self.value(sum.initial);
                    text += &format!(", {} = {initial}", self.define(&[sum.current]));
                }
                text
            }
            Statement::Region {
                var, value, limit, ..
            } => {
                let (value, limit) = (self.value(value), self.value(limit));
                format!("if {} = {value} in 0..{limit}", self.bind(var))
            }
        }
    }
}
