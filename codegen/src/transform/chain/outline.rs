//! Leaves each reduction of a hidden matrix alone in a map, and along the matrix's rows.

use super::inner::{Inner, Matrices};
use crate::ir::{Graph, Id, Node, Program};
use crate::transform::build::{mentions_any, rewrite_program, stored_over};
use crate::transform::{hoist, share};

const MOST_ELEMENTS: usize = 32;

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
        by_rows(graph, &matrices, id).unwrap_or(id)
    });
    share::share(program);
}

/// A reduction along variables that both factors of a product follow, as one over a map's results.
fn by_rows(graph: &mut Graph, matrices: &Matrices, id: Id) -> Option<Id> {
    let reduce = graph.as_reduce(id).filter(|reduce| reduce.over.len() > 1)?;
    let (mut vars, products) = (reduce.vars(), products_in(graph, matrices, reduce.body)?);
    (*graph.whole_extents(&vars) == *reduce.over).then_some(())?;
    vars.sort_by_key(|&var| graph.extent(var));
    let (mut rows, mut columns) = (Vec::new(), Vec::new());
    for var in vars.into_iter().rev() {
        columns.push(var);
        if !products
            .iter()
            .all(|each| each.between(graph, &columns).is_some())
        {
            rows.extend(columns.pop());
        }
    }
    let row = graph.reduce_all(reduce.op, &columns, reduce.body);
    let (axes, matrix) = (
        graph.free_vars(row).to_vec(),
        graph.free_vars(products.first()?.sum),
    );
    (!rows.is_empty() && !columns.is_empty() && graph.points(&axes) < graph.points(matrix))
        .then_some(())?;
    let row = stored_over(graph, "rows", &axes, row);
    Some(graph.reduce_all(reduce.op, &rows, row))
}

/// The inner products behind the elements of matrices in `root`, unless there are too many.
fn products_in(graph: &mut Graph, matrices: &Matrices, root: Id) -> Option<Vec<Inner>> {
    let (mut elements, mut products) = (matrices.elements_in(graph, root), Vec::new());
    for _ in 0..MOST_ELEMENTS {
        let Some(element) = elements.pop() else {
            return Some(products);
        };
        match graph.node(element).clone() {
            Node::Load(tensor, index) => {
                let value = graph.inline_load(tensor, &index)?;
                elements.extend(matrices.elements_in(graph, value));
            }
            _ => products.extend(Inner::of(graph, element)),
        }
    }
    None
}
