//! The IR as text, for dumps and test failures.

use std::fmt::{self, Display, Formatter};

use rustc_hash::FxHashMap;

use super::{Fold, Graph, Id, Node, Program, Source, TensorId, Var};

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "i{}", self.0)
    }
}

impl Display for TensorId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "t{}", self.0)
    }
}

/// An expression longer than this gets a line of its own, so that sharing cannot blow text up.
const LONGEST_INLINE: usize = 60;

impl Graph {
    /// The expression, after definitions of its longer parts.
    pub fn show(&self, root: Id) -> String {
        let mut lines = String::new();
        let mut texts: FxHashMap<Id, String> = FxHashMap::default();
        for id in self.reachable(&[root]) {
            let mut text = self.show_node(id, |operand| &texts[&operand]);
            if text.len() > LONGEST_INLINE && id != root {
                lines += &format!("%{} = {text}\n    ", id.0);
                text = format!("%{}", id.0);
            }
            texts.insert(id, text);
        }
        lines + &texts[&root]
    }

    /// One node, given the `text` of each operand.
    pub fn show_node<'a>(&self, id: Id, text: impl Fn(Id) -> &'a str) -> String {
        let node = self.node(id);
        let operands: Vec<&str> = node.operands().into_iter().map(&text).collect();
        let call = |name: String| format!("{}({})", name.to_lowercase(), operands.join(", "));
        match node {
            Node::Int(value) => value.to_string(),
            Node::Real(bits) => format!("{:?}", f64::from_bits(*bits)),
            Node::Bool(value) => value.to_string(),
            Node::Var(var) => var.to_string(),
            Node::State(var) => format!("state{}", var.0),
            Node::IntArg(position) => format!("int_arg{position}"),
            Node::RealArg(position) => format!("real_arg{position}"),
            Node::External(number) => format!("external{number}"),
            Node::Linear(sum) => {
                let term = |&(term, k): &(Id, i64)| match k {
                    1 => text(term).to_owned(),
                    _ => format!("{k}*{}", text(term)),
                };
                let mut parts: Vec<String> = sum.terms.iter().map(term).collect();
                parts.extend((sum.constant != 0).then(|| sum.constant.to_string()));
                format!("({})", parts.join(" + "))
            }
            Node::IntOp(op, ..) => call(format!("{op:?}")),
            Node::Unary(op, _) => call(format!("{op:?}")),
            Node::RealOp(op, ..) => call(format!("{op:?}")),
            Node::Compare(comparison, ..) => call(format!("{comparison:?}")),
            Node::Overflows(op, ..) => call(format!("{op:?}_overflows")),
            Node::Wrap(dtype, _) | Node::Round(dtype, _) => call(dtype.to_string()),
            Node::FromBits(dtype, _) => call(format!("{dtype}_from_bits")),
            Node::ToInt(_) => call("int".into()),
            Node::ToBits(_) => call("bits".into()),
            Node::ToReal(_) => call("real".into()),
            Node::MulAdd(..) => call("mul_add".into()),
            Node::Select(..) => call("select".into()),
            Node::AtLeast(x, bound) => format!("({} >= {bound})", text(*x)),
            Node::Equals(x, value) => format!("({} == {value})", text(*x)),
            Node::Not(x) => format!("!{}", text(*x)),
            Node::All(_) => format!("({})", operands.join(" && ")),
            Node::Load(tensor, _) => format!("{tensor}[{}]", operands.join(", ")),
            Node::Fold(fold, _) if fold.op().is_some() => self.show_fold(fold, &text),
            Node::Fold(fold, component) => format!("{}.{component}", self.show_fold(fold, &text)),
        }
    }

    fn show_fold<'a>(&self, fold: &Fold, text: &dyn Fn(Id) -> &'a str) -> String {
        let range = |&(var, count): &(Var, Id)| format!("{var} < {}", text(count));
        let mut header: Vec<String> = fold.over.iter().map(range).collect();
        let mut body = Vec::from_iter(fold.body.iter().map(|&id| text(id))).join(", ");
        if let Some(written) = fold.written() {
            let start = |(&state, &first)| format!("{} = {}", self.show(state), text(first));
            header.extend(written.state.iter().zip(&written.first).map(start));
            if let Some(combine) = &written.combine {
                let [earlier, later, both] = [&combine.earlier, &combine.later, &combine.both]
                    .map(|ids| Vec::from_iter(ids.iter().map(|&id| self.show(id))).join(", "));
                let joint = if combine.commutes { "and" } else { "then" };
                body += &format!("; {earlier} {joint} {later}: {both}");
            }
        }
        format!("{}({}: {body})", fold.name(), header.join(", "))
    }

    fn show_vars(&self, vars: &[Var]) -> String {
        let bounded = vars
            .iter()
            .map(|&var| format!("{var} < {}", self.extent(var)));
        bounded.collect::<Vec<_>>().join(", ")
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let graph = &self.graph;
        for id in self.live_tensors() {
            let tensor = graph.tensor(id);
            let (name, dtype, shape) = (&tensor.name, tensor.dtype, &tensor.shape);
            write!(f, "{id} {name}: {dtype} {shape:?} = ")?;
            match &tensor.source {
                Source::Input(position) => writeln!(f, "input {position}")?,
                Source::Table(_) => writeln!(f, "table")?,
                Source::LastPlaces { keys } => writeln!(f, "last places in {keys}")?,
                Source::SortOrder { keys, length } => {
                    writeln!(f, "sort order of each {length} of {keys}")?
                }
                Source::Map { axes, value } => {
                    let axes: Vec<String> = axes.iter().map(|axis| graph.show_vars(axis)).collect();
                    writeln!(f, "|{}|\n    {}", axes.join("; "), graph.show(*value))?;
                }
                Source::Scatter {
                    over,
                    guard,
                    index,
                    value,
                } => {
                    let index: Vec<String> = index.iter().map(|&at| graph.show(at)).collect();
                    writeln!(f, "scatter |{}|", graph.show_vars(over))?;
                    writeln!(f, "    if {}", graph.show(*guard))?;
                    writeln!(f, "    [{}] += {}", index.join(", "), graph.show(*value))?;
                }
            }
        }
        for check in &self.checks {
            writeln!(
                f,
                "fault {:?} if\n    {}",
                check.message,
                graph.show(check.bad)
            )?;
        }
        for write in &self.writes {
            let index = Vec::from_iter(write.index.iter().map(|&at| graph.show(at)));
            writeln!(
                f,
                "write {} |{}|",
                write.target,
                graph.show_vars(&write.over)
            )?;
            writeln!(f, "    if {}", graph.show(write.guard))?;
            writeln!(
                f,
                "    [{}] = {}",
                index.join(", "),
                graph.show(write.value)
            )?;
        }
        let outputs: Vec<String> = self.outputs.iter().map(TensorId::to_string).collect();
        writeln!(f, "return {}", outputs.join(", "))
    }
}
