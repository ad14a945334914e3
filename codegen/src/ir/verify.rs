//! The invariants of a program, for debug builds to check between passes.

use rustc_hash::FxHashSet;

use super::{
    Combine, Fold, Graph, Id, Node, Program, ReduceOp, Rule, Source, TensorId, Type, Var, work,
};

impl Program {
    /// Describes the first broken invariant, if any.
    pub fn verify(&self) -> Result<(), String> {
        work::uncounted(|| self.first_broken_invariant())
    }

    fn first_broken_invariant(&self) -> Result<(), String> {
        let graph = &self.graph;
        let mut roots: Vec<Id> = self.checks.iter().map(|check| check.bad).collect();
        if roots.iter().any(|&bad| graph.ty(bad) == Type::Real) {
            return Err("a check is no report".into());
        }
        for write in &self.writes {
            let target = graph.tensor(write.target);
            let is_bound =
                |&root: &Id| graph.free_vars(root).iter().all(|v| write.over.contains(v));
            let fits = matches!(target.source, Source::Input(_))
                && write.index.len() == target.shape.len()
                && graph.ty(write.value) == Type::of(target.dtype);
            if !fits || !write.roots().iter().all(is_bound) {
                return Err(format!("a write does not suit {}", write.target));
            }
            roots.extend(write.roots());
        }
        let mut defined = FxHashSet::default();
        for tensor in self.live_tensors() {
            if !graph.producers(tensor).iter().all(|p| defined.contains(p)) {
                return Err(format!("{tensor} depends on itself"));
            }
            verify_tensor(graph, tensor).map_err(|why| format!("{tensor} {why}"))?;
            roots.extend(graph.tensor(tensor).source.roots());
            defined.insert(tensor);
        }
        let mut nodes = graph.reachable(&roots).into_iter();
        match nodes.find(|&id| !well_typed(graph, id)) {
            Some(id) => Err(format!("ill-typed: {}", graph.show(id))),
            None => Ok(()),
        }
    }
}

fn verify_tensor(graph: &Graph, id: TensorId) -> Result<(), &'static str> {
    let tensor = graph.tensor(id);
    let (vars, value, shaped): (Vec<Var>, _, _) = match &tensor.source {
        Source::Map { axes, value } => {
            let sizes = axes.iter().map(|axis| graph.points(axis));
            (axes.concat(), value, sizes.eq(tensor.shape.iter().copied()))
        }
        Source::Scatter {
            over, index, value, ..
        } => (over.clone(), value, index.len() == tensor.shape.len()),
        Source::Table(values) if values.len() as i64 != tensor.elements() => {
            return Err("has a table of another size");
        }
        Source::Table(_)
        | Source::Input(_)
        | Source::SortOrder { .. }
        | Source::LastPlaces { .. } => return Ok(()),
    };
    let bound = |&root: &Id| graph.free_vars(root).iter().all(|var| vars.contains(var));
    if !shaped {
        Err("does not match its shape")
    } else if graph.ty(*value) != Type::of(tensor.dtype) {
        Err("does not match its dtype")
    } else if !tensor.source.roots().iter().all(bound) {
        Err("mentions a variable that it does not bind")
    } else {
        Ok(())
    }
}

fn well_typed(graph: &Graph, id: Id) -> bool {
    let node = graph.node(id);
    let types: Vec<Type> = node.operands().iter().map(|&id| graph.ty(id)).collect();
    let all = |ty: Type| types.iter().all(|&found| found == ty);
    match node {
        Node::External(_) => false,
        Node::Unary(..) | Node::RealOp(..) | Node::MulAdd(..) => all(Type::Real),
        Node::Round(..) | Node::ToInt(_) | Node::ToBits(_) => all(Type::Real),
        Node::Not(_) | Node::All(_) => all(Type::Bool),
        Node::Compare(..) => all(Type::Real) || all(Type::Int),
        Node::Select(..) => types[0] == Type::Bool && types[1] == types[2],
        Node::Load(tensor, index) => {
            all(Type::Int) && index.len() == graph.tensor(*tensor).shape.len()
        }
        Node::Fold(fold, _) => is_well_formed(graph, fold),
        _ => all(Type::Int),
    }
}

fn is_well_formed(graph: &Graph, fold: &Fold) -> bool {
    let types = |ids: &[Id]| Vec::from_iter(ids.iter().map(|&id| graph.ty(id)));
    let carried = types(&fold.body);
    let is_state = |ids: &[Id]| {
        let is_variable = |&id: &Id| matches!(graph.node(id), Node::State(_));
        types(ids) == carried && ids.iter().all(is_variable)
    };
    let is_closed = |combine: &Combine| {
        let is_allowed = |id: Id| match graph.node(id) {
            Node::State(_) => combine.earlier.contains(&id) || combine.later.contains(&id),
            Node::Var(_) | Node::Load(..) | Node::Fold(..) => false,
            _ => well_typed(graph, id),
        };
        is_state(&combine.earlier)
            && is_state(&combine.later)
            && types(&combine.both) == carried
            && graph.reachable(&combine.both).into_iter().all(is_allowed)
    };
    let suits_rule = match &fold.rule {
        Rule::Plain(_) => carried.len() == 1,
        Rule::Winner(op) => *op != ReduceOp::Sum && matches!(carried[..], [_, Type::Int]),
        Rule::Written(written) => {
            is_state(&written.state)
                && types(&written.first) == carried
                && written.combine.as_ref().is_none_or(is_closed)
        }
    };
    let is_count = |&(_, count): &(Var, Id)| graph.ty(count) == Type::Int;
    suits_rule && !carried.contains(&Type::Bool) && fold.over.iter().all(is_count)
}
