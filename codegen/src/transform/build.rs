//! Ways of building and editing IR that several passes use.

use rustc_hash::FxHashMap;

use crate::DType;
use crate::ir::{
    Graph, Id, Interval, Length, Node, Program, RealOp, Source, TensorId, Type, Unary, Var,
};

/// A new map that holds the elements of `tensor` as `dtype`.
pub fn convert(graph: &mut Graph, tensor: TensorId, dtype: DType) -> TensorId {
    let axes = new_axes(graph, tensor);
    let index: Vec<Id> = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
    let (name, value) = (
        graph.tensor(tensor).name.clone(),
        graph.load(tensor, &index),
    );
    let copy = graph.new_map(name, dtype, axes, value);
    graph.copy_lengths(tensor, copy);
    copy
}

/// The tensor of fixed shape of which `copy` is one.
pub fn copied(graph: &mut Graph, copy: TensorId) -> Option<TensorId> {
    let Source::Map { axes, value } = graph.tensor(copy).source.clone() else {
        return None;
    };
    let Node::Load(original, index) = graph.node(value).clone() else {
        return None;
    };
    let in_place = axes.iter().map(|axis| graph.flatten_vars(axis)).eq(index);
    let [a, b] = [copy, original].map(|id| graph.tensor(id));
    let are_alike =
        (a.dtype, &a.shape) == (b.dtype, &b.shape) && !a.has_lengths() && !b.has_lengths();
    (in_place && are_alike).then_some(original)
}

/// A copy through which no gradient passes.
pub fn detached(graph: &mut Graph, tensor: TensorId) -> TensorId {
    let copy = convert(graph, tensor, graph.tensor(tensor).dtype);
    let value = graph.tensor(copy).source.roots()[0];
    if graph.ty(value) == Type::Real {
        let value = graph.unary(Unary::Detach, value);
        set_roots(graph, copy, &[value]);
    }
    copy
}

/// Variables for a map of the tensor's shape, one for each part of an axis.
pub fn new_axes(graph: &mut Graph, tensor: TensorId) -> Vec<Vec<Var>> {
    let rank = graph.tensor(tensor).shape.len();
    let axis = |axis| {
        let parts = graph.parts(tensor, axis).into_iter();
        parts.map(|part| graph.new_var(part.capacity)).collect()
    };
    (0..rank).map(axis).collect()
}

pub(super) fn new_vars(graph: &mut Graph, extents: &[i64]) -> Vec<Var> {
    extents.iter().map(|&size| graph.new_var(size)).collect()
}

pub fn extents(graph: &Graph, vars: &[Var]) -> Vec<i64> {
    vars.iter().map(|&var| graph.extent(var)).collect()
}

pub fn as_index(graph: &mut Graph, vars: &[Var]) -> Vec<Id> {
    vars.iter().map(|&var| graph.var(var)).collect()
}

pub fn one_per_axis(vars: &[Var]) -> Vec<Vec<Var>> {
    vars.iter().map(|&var| vec![var]).collect()
}

pub fn load_at(graph: &mut Graph, tensor: TensorId, vars: &[Var]) -> Id {
    let index = as_index(graph, vars);
    graph.load(tensor, &index)
}

/// Pairs each variable with its part of a row-major `position` among them.
pub fn unflatten_vars(graph: &mut Graph, vars: &[Var], position: Id) -> Vec<(Var, Id)> {
    let parts = graph.unflatten(position, &extents(graph, vars));
    vars.iter().copied().zip(parts).collect()
}

pub fn mentions_any(graph: &Graph, id: Id, vars: &[Var]) -> bool {
    graph.free_vars(id).iter().any(|var| vars.contains(var))
}

pub fn mentions_only(graph: &Graph, id: Id, vars: &[Var]) -> bool {
    graph.free_vars(id).iter().all(|var| vars.contains(var))
}

/// Those of `vars` that some of the expressions mention, in the same order.
pub fn mentioned(graph: &Graph, vars: &[Var], ids: &[Id]) -> Vec<Var> {
    let occurs = |&var: &Var| ids.iter().any(|&id| graph.mentions(id, var));
    vars.iter().copied().filter(occurs).collect()
}

/// The narrowest type that stores every value of the expression exactly.
pub(super) fn holding_dtype(graph: &Graph, value: Id) -> DType {
    if graph.ty(value) == Type::Real {
        return graph.precision();
    }
    let holds = |dtype: &DType| graph.range(value).within(Interval::of(*dtype));
    let narrow = [DType::U8, DType::I8, DType::I32].into_iter().find(holds);
    narrow.unwrap_or(DType::I64)
}

/// A new map with one axis per variable, which holds `value` exactly.
pub(super) fn store(graph: &mut Graph, name: &str, vars: &[Var], value: Id) -> TensorId {
    graph.new_map(name, holding_dtype(graph, value), one_per_axis(vars), value)
}

/// `value`, as a read from a new map over `vars`.
pub(super) fn stored_over(graph: &mut Graph, name: &str, vars: &[Var], value: Id) -> Id {
    let tensor = store(graph, name, vars, value);
    load_at(graph, tensor, vars)
}

pub(super) fn set_lengths(graph: &mut Graph, tensor: TensorId, axes: &[Vec<Length>]) {
    for (axis, parts) in axes.iter().enumerate() {
        graph.set_parts(tensor, axis, parts);
    }
}

/// How far the variables in a tensor's definition run, where the launch's lengths decide that.
#[derive(Default)]
pub(super) struct VarLengths(FxHashMap<Var, Option<Id>>);

impl VarLengths {
    pub fn of(graph: &mut Graph, tensor: TensorId) -> VarLengths {
        let mut lengths = FxHashMap::default();
        let source = graph.tensor(tensor).source.clone();
        match &source {
            Source::Map { axes, .. } => {
                for (axis, vars) in axes.iter().enumerate() {
                    let parts = graph.tensor(tensor).parts(axis);
                    let capacities = parts.iter().map(|part| part.capacity);
                    let are_alike = capacities.eq(extents(graph, vars));
                    let length =
                        |(at, &var): (usize, &Var)| (var, are_alike.then(|| parts[at].value));
                    lengths.extend(
                        vars.iter()
                            .enumerate()
                            .map(length)
                            .filter(|_| !parts.is_empty()),
                    );
                }
            }
            &Source::Scatter {
                ref over, guard, ..
            } if graph.has_lengths(guard) => {
                for &var in over {
                    lengths
                        .extend((graph.limit(guard, var, &|_| false)).map(|end| (var, Some(end))));
                }
            }
            _ => {}
        }
        let is_dynamic = !lengths.is_empty();
        for id in graph.reachable(&source.roots()) {
            for &(var, count) in graph.as_fold(id).map_or(&[][..], |fold| &fold.over) {
                if graph.is_length(count) {
                    lengths.insert(var, Some(count));
                } else if graph.as_int(count).is_none() && (is_dynamic || graph.has_lengths(count))
                {
                    lengths.insert(var, None);
                }
            }
        }
        VarLengths(lengths)
    }

    /// The lengths of a map with one axis for each variable; `None` if some have no one length.
    pub fn axes(&self, graph: &Graph, vars: &[Var]) -> Option<Vec<Vec<Length>>> {
        let axis = |&var: &Var| match self.0.get(&var) {
            Some(&length) => length.map(|value| {
                vec![Length {
                    capacity: graph.extent(var),
                    value,
                }]
            }),
            None => Some(Vec::new()),
        };
        vars.iter().map(axis).collect()
    }
}

/// The sum of two integers or two reals; a constant zero is left out.
pub(super) fn plus(graph: &mut Graph, a: Id, b: Id) -> Id {
    match graph.ty(a) {
        _ if graph.is_zero(a) => b,
        _ if graph.is_zero(b) => a,
        Type::Real => graph.real_op(RealOp::Add, a, b),
        _ => graph.add(a, b),
    }
}

/// The product of two integers or two reals.
pub fn times(graph: &mut Graph, a: Id, b: Id) -> Id {
    match graph.ty(a) {
        Type::Real => graph.real_op(RealOp::Mul, a, b),
        _ => graph.mul(a, b),
    }
}

/// Whether the host computes the very bits that any device would, knowing only the variables.
pub(super) fn is_known_exactly(graph: &Graph, id: Id) -> bool {
    use Unary::{Abs, Ceil, Floor, Neg, Round, RoundTiesEven, Sqrt};
    let exact = |&id: &Id| match graph.node(id) {
        Node::Unary(op, _) => matches!(op, Neg | Abs | Floor | Ceil | Round | RoundTiesEven | Sqrt),
        Node::RealOp(RealOp::Pow | RealOp::Atan2 | RealOp::Hypot, ..) | Node::Fold(..) => false,
        _ => true,
    };
    !graph.reads_data(id) && graph.reachable(&[id]).iter().all(exact)
}

/// Gives a tensor new expressions, in the order of [`Source::roots`].
pub(super) fn set_roots(graph: &mut Graph, tensor: TensorId, roots: &[Id]) {
    let mut source = graph.tensor(tensor).source.clone();
    match &mut source {
        Source::Map { value, .. } => *value = roots[0],
        Source::Scatter {
            guard,
            index,
            value,
            ..
        } => (*guard, *value, *index) = (roots[0], roots[1], roots[2..].to_vec()),
        Source::Input(_)
        | Source::Table(_)
        | Source::SortOrder { .. }
        | Source::LastPlaces { .. } => return,
    }
    graph.redefine(tensor, source);
}

/// `roots` with each key of `by` replaced, even one that has another within it.
pub fn replaced(graph: &mut Graph, roots: &[Id], by: &FxHashMap<Id, Id>) -> Vec<Id> {
    let mut done = FxHashMap::default();
    for id in graph.reachable(roots) {
        let new = match by.get(&id) {
            Some(&new) => new,
            None => graph.rebuild(id, |_, operand| done[&operand]),
        };
        done.insert(id, new);
    }
    roots.iter().map(|root| done[root]).collect()
}

/// Runs a pass on the part of a graph that `outputs` need, while it is still being bound.
pub(super) fn with_program(
    graph: &mut Graph,
    outputs: &[TensorId],
    pass: impl FnOnce(&mut Program),
) {
    let own = std::mem::replace(graph, Graph::new(graph.precision()));
    let mut program = Program::new(own, outputs.to_vec());
    pass(&mut program);
    *graph = program.graph;
}

/// Applies [`Graph::rewrite`] to every live tensor and check.
pub(super) fn rewrite_program(program: &mut Program, rule: impl FnMut(&mut Graph, Id) -> Id) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let roots_of = |&tensor: &TensorId| graph.tensor(tensor).source.roots();
    let mut groups: Vec<Vec<Id>> = tensors.iter().map(roots_of).collect();
    groups.push(program.checks.iter().map(|check| check.bad).collect());
    let mut rewritten = graph.rewrite(&groups.concat(), rule).into_iter();
    for (&tensor, old) in tensors.iter().zip(&groups) {
        let roots: Vec<Id> = rewritten.by_ref().take(old.len()).collect();
        set_roots(graph, tensor, &roots);
    }
    for (check, bad) in program.checks.iter_mut().zip(rewritten) {
        check.bad = bad;
    }
}
