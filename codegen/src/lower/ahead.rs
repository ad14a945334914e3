//! Asks the L2 cache for the next row, while a team works on this one.
//!
//! Teams that step through rows are few and hold many registers, so nothing else hides their reads.

use rustc_hash::FxHashSet;

use super::shorten::compute;
use crate::ir::{Graph, Id, IntOp, Node, TensorId, Var};
use crate::kernel::{Kernel, Place, Space, Statement};

/// A tensor that is this many times smaller than the largest is in the cache after its first few reads.
const MUCH_SMALLER: i64 = 8;
/// More than this in a step of all teams would push out of the cache what is yet to be used.
const LARGEST_STEP: i64 = 12 << 20;

pub fn read_ahead(kernel: &mut Kernel, step: Var) {
    let bytes = |tensor: TensorId| kernel.graph.tensor(tensor).bytes();
    let mut tensors = kernel.tensors();
    let largest = tensors.iter().map(|each| bytes(each.0)).fold(0, i64::max);
    tensors.retain(|&(id, _)| bytes(id) > largest / MUCH_SMALLER);
    if tensors
        .iter()
        .map(|each| bytes(each.0) / kernel.graph.extent(step))
        .sum::<i64>()
        <= LARGEST_STEP
    {
        let read = tensors.into_iter().filter(|&(_, is_written)| !is_written);
        let mut ahead = Ahead {
            step,
            streams: read.map(|(id, _)| Space::Global(id)).collect(),
            asked: FxHashSet::default(),
        };
        ahead.add_prefetches(&mut kernel.graph, &mut kernel.body, FxHashSet::default());
    }
}

struct Ahead {
    step: Var,
    streams: Vec<Space>,
    asked: FxHashSet<Place>,
}

impl Ahead {
    fn add_prefetches(
        &mut self,
        g: &mut Graph,
        statements: &mut Vec<Statement>,
        mut computed: FxHashSet<Id>,
    ) {
        for mut statement in std::mem::take(statements) {
            let mut next = None;
            match &mut statement {
                Statement::Let(id) if computed.contains(id) => continue,
                Statement::Read(place, elements) if elements.len() > 1 => {
                    next = self.next_of(g, *place)
                }
                Statement::Loop { body, .. } => self.add_prefetches(g, body, computed.clone()),
                _ => {}
            }
            computed.extend(statement.defines());
            statements.push(statement);
            if let Some(place) = next {
                for root in [place.base, place.guard] {
                    compute(g, root, &mut computed, statements);
                }
                statements.push(Statement::Prefetch(place));
            }
        }
    }

    /// The place that the same read has at the next step. The last step asks for its own again.
    fn next_of(&mut self, g: &mut Graph, place: Place) -> Option<Place> {
        let is_from_data = |id: Id| matches!(g.node(id), Node::External(_));
        let suits = self.streams.contains(&place.space)
            && g.mentions(place.base, self.step)
            && !g
                .reachable(&[place.base, place.guard])
                .into_iter()
                .any(is_from_data)
            && self.asked.insert(place);
        suits.then(|| {
            let now = g.var(self.step);
            let next = g.offset(now, 1);
            let next = g.with_constant(IntOp::Min, next, g.extent(self.step) - 1);
            let [base, guard] =
                [place.base, place.guard].map(|id| g.substitute(id, &[(self.step, next)]));
            Place::new(g, place.space, base, guard).shifted(place.offset)
        })
    }
}
