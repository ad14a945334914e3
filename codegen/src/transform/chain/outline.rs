//! Leaves each reduction of a hidden matrix alone in a map, and along the matrix's rows.

use super::inner::{Inner, Matrices};
use crate::ir::{Graph, Id, Node, Program, Var};
use crate::transform::build::{mentions_any, rewrite_program, stored_over};
use crate::transform::{hoist, share};

pub(super) fn outline(program: &mut Program) {
    let tensors = program.live_tensors();
    let matrices = Matrices::of(&mut program.graph, &tensors, &|_, _| true);
    let element_in = |graph: &mut Graph, id: Id| {
        let fold = graph.as_fold(id)?.clone();
        let mut elements = matrices.elements_in(graph, fold.body[0]).into_iter();
        elements.find(|&element| mentions_any(graph, element, &fold.vars()))
    };
    hoist::move_reductions(program, false, |graph, site| {
        !site.is_root && element_in(graph, site.id).is_some()
    });
    rewrite_program(program, |graph, id| {
        let by_rows = element_in(graph, id).and_then(|element| by_rows(graph, id, element));
        by_rows.unwrap_or(id)
    });
    share::share(program);
}

/// A reduction over rows and columns alike, as one over the results of the rows.
fn by_rows(graph: &mut Graph, id: Id, element: Id) -> Option<Id> {
    let reduce = graph.as_reduce(id)?;
    let vars = Some(reduce.vars()).filter(|vars| vars.len() > 1)?;
    let inner = product_at(graph, element)?;
    if inner.between(graph, &vars).is_some() || *graph.whole_extents(&vars) != *reduce.over {
        return None;
    }
    let column = *(vars.iter().rev()).find(|&&var| inner.between(graph, &[var]).is_some())?;
    // A range from data is far shorter than its variable's extent.
    let is_dense = |&var: &Var| graph.mentions(inner.sum, var);
    graph.free_vars(id).iter().all(is_dense).then_some(())?;
    let rows = Vec::from_iter(vars.into_iter().filter(|&var| var != column));
    let row = graph.reduce_all(reduce.op, &[column], reduce.body);
    let axes = graph.free_vars(row).to_vec();
    let row = stored_over(graph, "rows", &axes, row);
    Some(graph.reduce_all(reduce.op, &rows, row))
}

/// The inner product behind an element of a matrix.
fn product_at(graph: &mut Graph, mut element: Id) -> Option<Inner> {
    while let Node::Load(tensor, index) = graph.node(element).clone() {
        let value = graph.inline_load(tensor, &index)?;
        let matrices = Matrices::of(graph, &graph.tensors_read(&[value]), &|_, _| true);
        element = *matrices.elements_in(graph, value).first()?;
    }
    Inner::of(graph, element)
}
