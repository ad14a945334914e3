//! Merges tensors whose definitions differ only in the names of their variables.

use rustc_hash::FxHashMap;

use super::build::{extents, set_roots};
use crate::DType;
use crate::ir::{Graph, Id, Node, Program, Rule, Source, Substitution, TensorId, Var, work};

#[derive(PartialEq, Eq, Hash)]
enum Definition {
    Map {
        dtype: DType,
        axes: Vec<Vec<i64>>,
        /// The rule, component and extents of a fold that is the whole value.
        reduction: Option<(Rule, usize, Vec<i64>)>,
        /// The operands of that fold, or else the value.
        parts: Vec<Id>,
    },
    SortOrder(TensorId, i64),
    LastPlaces(TensorId, i64),
}

pub(super) fn share(program: &mut Program) {
    share_from(program, 0);
}

/// Merges only among the tensors made after the `first` so many.
pub(super) fn share_from(program: &mut Program, first: usize) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let mut standard_vars = FxHashMap::default();
    let mut first_with = FxHashMap::default();
    let mut merged: FxHashMap<TensorId, TensorId> = FxHashMap::default();
    for tensor in work::while_allowed(tensors) {
        let definition = match graph.tensor(tensor).source.clone() {
            Source::Map { axes, value } => {
                let value = redirect(graph, value, &merged);
                let source = Source::Map {
                    axes: axes.clone(),
                    value,
                };
                graph.redefine(tensor, source);
                if tensor.index() < first || program.outputs.contains(&tensor) {
                    continue;
                }
                let dtype = graph.tensor(tensor).dtype;
                standardize(graph, dtype, &axes, value, &mut standard_vars)
            }
            Source::SortOrder { keys, length } => {
                let keys = *merged.get(&keys).unwrap_or(&keys);
                graph.redefine(tensor, Source::SortOrder { keys, length });
                Definition::SortOrder(keys, length)
            }
            Source::LastPlaces { keys } => {
                let keys = *merged.get(&keys).unwrap_or(&keys);
                graph.redefine(tensor, Source::LastPlaces { keys });
                Definition::LastPlaces(keys, graph.tensor(tensor).elements())
            }
            source @ Source::Scatter { .. } => {
                let roots = source.roots().into_iter();
                let roots: Vec<Id> = roots.map(|root| redirect(graph, root, &merged)).collect();
                set_roots(graph, tensor, &roots);
                continue;
            }
            Source::Input(_) | Source::Table(_) => continue,
        };
        let lengths = graph.tensor(tensor).lengths.clone();
        let earliest = *first_with.entry((definition, lengths)).or_insert(tensor);
        if earliest != tensor {
            merged.insert(tensor, earliest);
        }
    }
    for check in &mut program.checks {
        check.bad = redirect(graph, check.bad, &merged);
    }
}

fn redirect(graph: &mut Graph, root: Id, merged: &FxHashMap<TensorId, TensorId>) -> Id {
    if merged.is_empty() {
        return root;
    }
    graph.rewrite(&[root], |graph, id| match graph.node(id) {
        Node::Load(tensor, index) if merged.contains_key(tensor) => {
            graph.load(merged[tensor], &index.clone())
        }
        _ => id,
    })[0]
}

/// The definition over variables that depend only on their position and extent.
fn standardize(
    graph: &mut Graph,
    dtype: DType,
    axes: &[Vec<Var>],
    value: Id,
    standard_vars: &mut FxHashMap<(usize, i64), Var>,
) -> Definition {
    let mut vars = axes.concat();
    let (reduction, parts) = match graph.node(value) {
        node @ Node::Fold(fold, component) => {
            let reduced = fold.vars();
            vars.extend(&reduced);
            let reduction = (fold.rule.clone(), *component, extents(graph, &reduced));
            (Some(reduction), node.operands())
        }
        _ => (None, vec![value]),
    };
    let mut pairs = Vec::new();
    for (position, var) in vars.into_iter().enumerate() {
        let extent = graph.extent(var);
        let entry = standard_vars.entry((position, extent));
        let standard = *entry.or_insert_with(|| graph.new_var(extent));
        pairs.push((var, graph.var(standard)));
    }
    let mut renaming = Substitution::new(pairs);
    Definition::Map {
        dtype,
        axes: axes.iter().map(|axis| extents(graph, axis)).collect(),
        reduction,
        parts: (parts.into_iter().map(|id| renaming.apply(graph, id))).collect(),
    }
}
