//! The invariants of a program, for debug builds to check between passes.

use rustc_hash::FxHashSet;

use super::{Graph, Id, Node, Program, Source, TensorId, Type, Var, work};

impl Program {
    /// Describes the first broken invariant, if any.
    pub fn verify(&self) -> Result<(), String> {
        work::uncounted(|| self.first_broken_invariant())
    }

    fn first_broken_invariant(&self) -> Result<(), String> {
        let graph = &self.graph;
        let mut roots: Vec<Id> = self.checks.iter().map(|check| check.bad).collect();
        if roots.iter().any(|&bad| graph.ty(bad) != Type::Bool) {
            return Err("a check is not a condition".into());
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
        Source::Table(_) | Source::Input(_) | Source::SortOrder { .. } => return Ok(()),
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
        Node::Round(..) | Node::ToInt(_) => all(Type::Real),
        Node::Not(_) | Node::All(_) => all(Type::Bool),
        Node::Compare(..) => all(Type::Real) || all(Type::Int),
        Node::Select(..) => types[0] == Type::Bool && types[1] == types[2],
        Node::Load(tensor, index) => {
            all(Type::Int) && index.len() == graph.tensor(*tensor).shape.len()
        }
        Node::Reduce(reduce) => {
            let counts = &types[..reduce.over.len()];
            counts.iter().all(|&ty| ty == Type::Int) && graph.ty(reduce.body) != Type::Bool
        }
        _ => all(Type::Int),
    }
}
