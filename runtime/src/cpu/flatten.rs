//! Turns indices into positions in memory, and merges the axes that then step as one.

use opforge_codegen::DType;
use opforge_codegen::ir::{
    Comparison, Fold, Graph, Id, Interval, Node, Source, Substitution, TensorId, Var,
};
use opforge_codegen::plan::Layout;
use opforge_codegen::transform::lengths::assuming;
use rustc_hash::FxHashMap;

/// The layouts of the caller's tensors. All others are row-major.
pub type Strides = FxHashMap<TensorId, Layout>;

pub fn layout_of(graph: &Graph, strides: &Strides, tensor: TensorId) -> Layout {
    let row_major = || Layout::contiguous(&graph.tensor(tensor).shape);
    strides.get(&tensor).cloned().unwrap_or_else(row_major)
}

/// A new tensor of rank 1 that stands for the memory of `tensor`, from its first element to its last.
/// Its source is never run, and serves to give the range of its elements.
fn memory_of(graph: &mut Graph, strides: &Strides, tensor: TensorId, source: Source) -> TensorId {
    let (shape, dtype) = (&graph.tensor(tensor).shape, graph.tensor(tensor).dtype);
    let axes = shape.iter().zip(layout_of(graph, strides, tensor).strides);
    let reach = axes.map(|(size, stride)| (size - 1).saturating_mul(stride));
    let span = reach.fold(1, i64::saturating_add);
    graph.new_tensor("memory", dtype, vec![span], source)
}

/// The memory of `tensor` before it is written, when it may hold anything.
pub fn target_of(graph: &mut Graph, strides: &Strides, tensor: TensorId) -> TensorId {
    memory_of(graph, strides, tensor, Source::Input(0))
}

/// Rewrites each load as a guarded load from memory. Also gives each tensor read, with its memory.
pub fn flatten_loads(
    graph: &mut Graph,
    strides: &Strides,
    roots: &[Id],
) -> (Vec<Id>, Vec<(TensorId, TensorId)>) {
    let mut memories = Vec::new();
    for tensor in graph.tensors_read(roots) {
        let source = graph.tensor(tensor).source.clone();
        memories.push((tensor, memory_of(graph, strides, tensor, source)));
    }
    let flat = graph.rewrite(roots, |graph, id| match graph.node(id).clone() {
        Node::Load(tensor, index) => match memories.iter().find(|pair| pair.0 == tensor) {
            Some(&(_, memory)) => {
                let position = position_of(graph, strides, tensor, &index);
                let element = graph.load(memory, &[position]);
                let mut inside = graph.in_bounds(tensor, &index);
                if strides.get(&tensor).is_some_and(Layout::ends_at_lengths) {
                    let exists = graph.within_lengths(tensor, &index, 1);
                    inside = graph.and(inside, exists);
                }
                graph.guarded(inside, element)
            }
            None => id,
        },
        // A loop ends at its length, so its reads need not test that.
        Node::Fold(fold, component) => {
            let mut fold = Fold::clone(&fold);
            for &(var, count) in &fold.over {
                if graph.is_length(count) {
                    let at = graph.var(var);
                    let exists = graph.compare(Comparison::Less, at, count);
                    for step in &mut fold.body {
                        *step = assuming(graph, *step, exists);
                    }
                }
            }
            graph.fold(fold)[component]
        }
        // c ? (d ? a : b) : z = c ? a : z, if c implies d
        Node::Select(condition, then, otherwise) => match *graph.node(then) {
            Node::Select(inner, value, _) => {
                let open = graph.given(inner, condition);
                match graph.as_bool(open) {
                    Some(true) => graph.select(condition, value, otherwise),
                    _ => id,
                }
            }
            _ => id,
        },
        _ => id,
    });
    (flat, memories)
}

/// Where the element at `index` lies, if that is within the tensor.
pub fn position_of(graph: &mut Graph, strides: &Strides, tensor: TensorId, index: &[Id]) -> Id {
    let mut tame = Vec::new();
    for (axis, &at) in index.iter().enumerate() {
        let size = graph.tensor(tensor).shape[axis];
        let near = Interval::of(DType::I32).union(Interval::new(-size, size.saturating_mul(2)));
        // A sum that may wrap would not split into a part for the row and a part for the column.
        let wild = !graph.range(at).within(near);
        tame.push(if wild { graph.clamp(at, -1, size) } else { at });
    }
    layout_of(graph, strides, tensor).address(graph, tensor, &tame)
}

/// [`Graph::substitute`] on several roots, from the leaves up so that depth costs no stack.
pub fn substitute(graph: &mut Graph, roots: &mut [Id], pairs: &[(Var, Id)]) {
    let mut substitution = Substitution::new(pairs.iter().copied());
    for id in graph.reachable(roots) {
        substitution.apply(graph, id);
    }
    for root in roots {
        *root = substitution.apply(graph, *root);
    }
}

/// One variable for the pair, if `roots` use them only as `outer × extent(inner) + inner`.
fn merge(graph: &mut Graph, roots: &mut [Id], outer: Var, inner: Var) -> Option<Var> {
    let size = graph.extent(inner);
    let extent = graph.extent(outer).checked_mul(size)?;
    let pair = [graph.var(outer), graph.var(inner)];
    let in_step = |&id: &Id| match graph.node(id) {
        Node::Linear(sum) => {
            sum.coefficient(pair[1]).checked_mul(size) == Some(sum.coefficient(pair[0]))
        }
        node => !node.operands().iter().any(|operand| pair.contains(operand)),
    };
    if roots.iter().any(|root| pair.contains(root)) || !graph.reachable(roots).iter().all(in_step) {
        return None;
    }
    let merged = graph.new_var(extent);
    let pairs = [(outer, graph.int(0)), (inner, graph.var(merged))];
    substitute(graph, roots, &pairs);
    Some(merged)
}

/// Merges all neighbours among `vars` that can be.
pub fn merge_axes(graph: &mut Graph, roots: &mut [Id], vars: &[Var]) -> Vec<Var> {
    let mut kept: Vec<Var> = Vec::new();
    for &var in vars {
        let merged = kept.last().and_then(|&last| merge(graph, roots, last, var));
        if merged.is_some() {
            kept.pop();
        }
        kept.push(merged.unwrap_or(var));
    }
    kept
}

/// Likewise within each reduction that takes the whole extent of all its variables.
pub fn merge_reduced_axes(graph: &mut Graph, root: Id) -> Id {
    let mut states = FxHashMap::default();
    graph.rewrite(&[root], |graph, id| {
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            return id;
        };
        if !fold.over.iter().all(|&over| is_whole(graph, over)) {
            return id;
        }
        states.entry(fold).or_insert_with_key(|fold| {
            let mut merged = Fold::clone(fold);
            let vars = merge_axes(graph, &mut merged.body, &fold.vars());
            merged.over = graph.whole_extents(&vars);
            graph.fold(merged)
        })[component]
    })[0]
}

pub fn is_whole(graph: &Graph, (var, count): (Var, Id)) -> bool {
    graph.range(count).low >= graph.extent(var)
}
