//! The numbers of a step that follow from the launch's lengths.

use std::borrow::Cow;

use opforge_codegen::ir::{Formulas, Graph, Id, TensorId, Var};

pub enum Numbers {
    Fixed(Vec<usize>),
    AtLaunch(Box<Graph>, Formulas),
}

impl Numbers {
    /// None of the expressions may be negative.
    pub fn new(graph: &Graph, ids: &[Id]) -> Numbers {
        let fixed = ids.iter().map(|&id| Some(graph.as_int(id)? as usize));
        match fixed.collect() {
            Some(fixed) => Numbers::Fixed(fixed),
            None => Numbers::AtLaunch(Box::new(graph.clone()), Formulas::new(graph, ids)),
        }
    }

    pub fn at(&self, ints: &[i64]) -> Cow<'_, [usize]> {
        match self {
            Numbers::Fixed(numbers) => Cow::Borrowed(numbers),
            Numbers::AtLaunch(graph, formulas) => {
                let values = formulas.evaluate(graph, ints).into_iter();
                values.map(|value| value as usize).collect()
            }
        }
    }
}

/// How many values of `var` the lengths in `condition` leave.
pub fn count(graph: &mut Graph, condition: Id, var: Var) -> Id {
    let limit = graph.limit(condition, var, &|_| false);
    limit.unwrap_or_else(|| graph.int(graph.extent(var)))
}

/// Whether a [`count`] for each variable of `index` keeps it within the tensor's lengths.
pub fn is_box(graph: &mut Graph, tensor: TensorId, index: &[Id]) -> bool {
    let inside = graph.within_lengths(tensor, index, 1);
    let mut conditions = graph.conjuncts(inside).into_iter();
    conditions.all(|condition| match *graph.free_vars(condition) {
        [var] => graph.limit(condition, var, &|_| false).is_some(),
        _ => false,
    })
}
