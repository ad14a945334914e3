//! Where a long reduction is cut into parts. That follows from the sizes and the device alone, so the
//! order of summation is the same on every run.

use super::shape::Longest;
use crate::ir::{Fold, Graph, Id, IntOp, Node, Var, ceil_div};

/// The most elements of a float in a vector.
const WIDEST: i64 = 8;

pub struct Cut {
    /// The variables that number the parts, and those that run within one.
    pub parts: Vec<Var>,
    pub inner: Vec<Var>,
    /// The variable that is cut, and the two that it becomes.
    var: Option<(Var, [Var; 2])>,
}

/// A length near `wanted` into which `extent` divides evenly, if there is one.
fn even_cut(extent: i64, wanted: i64, multiple: i64) -> i64 {
    let wanted = ceil_div(wanted, multiple);
    let near = (0..=(wanted / 2).min(256)).flat_map(|gap| [wanted + gap, wanted - gap]);
    let mut near = near.map(|length| length * multiple);
    near.find(|length| extent % length == 0)
        .unwrap_or(wanted * multiple)
}

/// Whether `var` shares an index with another variable.
fn slides(graph: &Graph, fold: &Fold, var: Var) -> bool {
    let is_shared = |&at: &Id| graph.mentions(at, var) && graph.free_vars(at).len() > 1;
    let is_window =
        |id: Id| matches!(graph.node(id), Node::Load(_, index) if index.iter().any(is_shared));
    graph.reachable(&fold.body).into_iter().any(is_window)
}

impl Cut {
    /// Into about so many parts.
    pub fn new(graph: &mut Graph, longest: &Longest, mut wanted: i64) -> Cut {
        let mut cut = Cut {
            parts: Vec::new(),
            inner: Vec::new(),
            var: None,
        };
        wanted = (wanted / graph.points(&longest.interleaved)).max(1);
        for (position, &var) in longest.order.iter().enumerate() {
            let (extent, is_last) = (graph.extent(var), position + 1 == longest.order.len());
            if wanted == 1 {
                cut.inner.push(var);
            } else if extent <= wanted && !is_last {
                cut.parts.push(var);
                wanted /= extent;
            } else {
                let sizes = if longest.order.len() == 1
                    && longest.along_memory
                    && extent % WIDEST != 0
                    && !slides(graph, &longest.fold, var)
                {
                    // A team finds the vectors in a run of odd length, if no condition ends it.
                    let length = (extent / wanted - 1) | 1;
                    [extent / length, length]
                } else {
                    // Parts of the fastest variable start where a vector can.
                    let multiple = if is_last && longest.along_memory {
                        64
                    } else {
                        1
                    };
                    let length = even_cut(extent, ceil_div(extent, wanted), multiple);
                    [ceil_div(extent, length), length]
                };
                let [part, within] = sizes.map(|size| graph.new_var(size));
                cut.parts.push(part);
                cut.inner.push(within);
                (cut.var, wanted) = (Some((var, [part, within])), 1);
            }
        }
        cut.parts.extend(&longest.interleaved);
        cut
    }

    /// The fold of one part's terms.
    pub fn part_of(&self, graph: &mut Graph, whole: &Fold) -> Fold {
        let mut part = whole.clone();
        if let Some((var, both)) = self.var {
            let at = graph.flatten_vars(&both);
            let exists = graph.below(at, graph.extent(var));
            part.body = graph.substitute_all(&part.body, vec![(var, at)]).into();
            graph.skip_unless(&mut part, exists);
        }
        part.over = graph.whole_extents(&self.inner);
        part
    }

    /// How many terms a part has.
    pub fn terms(&self, graph: &mut Graph) -> Id {
        let all = graph.points(&self.inner);
        let Some((var, [part, within])) = self.var else {
            return graph.int(all);
        };
        let (length, part) = (graph.extent(within), graph.var(part));
        let left = graph.linear(&[(part, -length)], graph.extent(var));
        let own = graph.with_constant(IntOp::Min, left, length);
        graph.scale(own, all / length)
    }

    /// The `state` after all parts of `whole`, with the few terms that lie past them.
    pub fn with_rest(&self, graph: &mut Graph, whole: &Fold, state: Vec<Id>) -> Vec<Id> {
        let Some((var, both)) = self
            .var
            .filter(|(var, both)| graph.points(both) < graph.extent(*var))
        else {
            return state;
        };
        let (mut rest, taken) = (whole.clone(), graph.points(&both));
        let further = graph.new_var(graph.extent(var) - taken);
        let at = graph.var(further);
        let at = graph.offset(at, taken);
        rest.body = graph.substitute_all(&rest.body, vec![(var, at)]).into();
        rest.over = graph.whole_extents(&[further]);
        let rest = graph.fold(rest);
        graph.combine(whole, &state, &rest)
    }
}
