//! Counting the arithmetic that expressions ask for, however they are scheduled.
//!
//! A node counts once for each value of the indices that it mentions. So a running sum counts each
//! term once, though a plan may add it many times.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Fold, Graph, Id, IntOp, Node, RealOp, ReduceOp, Var};
use crate::schedule::cost::instructions;

/// The steps of a loop that data ends, as the cost model takes them.
const STEPS_BY_DATA: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    /// The terms of sums of products.
    pub multiply_adds: f64,
    /// All other work on values, in instructions. Index math is not the op's own.
    pub operations: f64,
}

impl Arithmetic {
    pub fn of(graph: &Graph, roots: &[Id]) -> Arithmetic {
        let mut total = Arithmetic::default();
        let (mut loops, mut fused) = (Loops::default(), FxHashSet::default());
        for id in graph.reachable(roots).into_iter().rev() {
            match graph.node(id) {
                Node::Fold(fold, _) => {
                    let steps = loops.enter(graph, fold);
                    if as_products(graph, fold).is_some() {
                        fused.insert(unguarded(graph, fold.body[0]));
                        total.multiply_adds += steps;
                    } else {
                        total.operations += steps;
                    }
                }
                Node::IntOp(IntOp::Div | IntOp::Mod | IntOp::Min | IntOp::Max, ..) => {}
                Node::IntOp(..)
                | Node::RealOp(..)
                | Node::Unary(..)
                | Node::MulAdd(..)
                | Node::Compare(..)
                    if !fused.contains(&id) =>
                {
                    let times = loops.points(graph, graph.free_vars(id));
                    total.operations += times * instructions(graph, id);
                }
                _ => {}
            }
        }
        total
    }
}

/// The two factors, if the fold is a sum of products.
pub fn as_products(graph: &Graph, fold: &Fold) -> Option<[Id; 2]> {
    match *graph.node(unguarded(graph, fold.body[0])) {
        Node::RealOp(RealOp::Mul, a, b) | Node::IntOp(IntOp::Mul, a, b)
            if fold.op() == Some(ReduceOp::Sum) =>
        {
            Some([a, b])
        }
        _ => None,
    }
}

/// The variables on which a fold's steps depend, apart from which of them are taken.
pub fn stepped_by(graph: &Graph, fold: &Fold) -> Vec<Var> {
    let first = fold.written().into_iter().flat_map(|rule| &rule.first);
    let parts = fold.body.iter().chain(first);
    let mut vars = fold.vars();
    vars.extend(parts.flat_map(|&id| graph.free_vars(unguarded(graph, id))));
    vars
}

fn unguarded(graph: &Graph, id: Id) -> Id {
    match *graph.node(id) {
        Node::Select(_, term, idle) if graph.as_constant(idle).is_some() => term,
        _ => id,
    }
}

/// What is known of the folds around a node.
#[derive(Default)]
struct Loops {
    ended_by_data: FxHashSet<Var>,
    /// For each component of a state, the indices with which it changes.
    states: FxHashMap<Var, Vec<Var>>,
}

impl Loops {
    /// Gives the fold's distinct steps.
    fn enter(&mut self, graph: &Graph, fold: &Fold) -> f64 {
        // A count that is all or none is taken to be all.
        let by_data =
            (fold.over.iter()).filter(|over| !graph.is_known_at_launch(unguarded(graph, over.1)));
        self.ended_by_data.extend(by_data.map(|over| over.0));
        let (own, vars) = (fold.vars(), self.indices(&stepped_by(graph, fold)));
        for state in graph.bound_vars(fold).filter(|var| !own.contains(var)) {
            self.states.insert(state, vars.clone());
        }
        self.points(graph, &vars)
    }

    fn indices(&self, vars: &[Var]) -> Vec<Var> {
        let mut all = vars.to_vec();
        all.extend(vars.iter().filter_map(|var| self.states.get(var)).flatten());
        all.sort_unstable();
        all.dedup();
        all
    }

    fn points(&self, graph: &Graph, vars: &[Var]) -> f64 {
        let count = |var: Var| match graph.extent(var) as f64 {
            extent if self.ended_by_data.contains(&var) => extent.min(STEPS_BY_DATA),
            extent => extent,
        };
        self.indices(vars).into_iter().map(count).product()
    }
}
