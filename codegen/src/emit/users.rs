//! Uses of a value that hide some kind of error in it.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, Node, RealOp, Unary};
use crate::kernel::Statement;

pub struct Users<'a> {
    graph: &'a Graph,
    /// The nodes that use each value; `None` stands for any other statement.
    users: FxHashMap<Id, Vec<Option<Id>>>,
    /// The values that have another use than to be shifted, clamped and rounded to the nearest integer.
    unrounded: FxHashSet<Id>,
}

impl<'a> Users<'a> {
    pub fn of(graph: &'a Graph, statements: &[&Statement]) -> Self {
        use RealOp::{Add, Max, Min, Sub};
        let (mut users, mut unrounded) = (FxHashMap::<Id, Vec<_>>::default(), FxHashSet::default());
        let loops = statements.iter().filter(|each| !each.body().is_empty());
        unrounded.extend(loops.flat_map(|each| each.uses(graph)));
        for statement in statements.iter().rev() {
            let user = match **statement {
                Statement::Let(id) => Some(id),
                _ => None,
            };
            let hides = user.is_some_and(|id| match graph.node(id) {
                Node::Unary(Unary::Round | Unary::RoundTiesEven, _) | Node::ToInt(_) => true,
                Node::RealOp(Add | Sub | Min | Max, ..) => !unrounded.contains(&id),
                _ => false,
            });
            for used in statement.uses(graph) {
                users.entry(used).or_default().push(user);
                unrounded.extend((!hides).then_some(used));
            }
        }
        Users {
            graph,
            users,
            unrounded,
        }
    }

    fn all(&self, id: Id, hides: impl Fn(Id) -> bool) -> bool {
        (self.users.get(&id).into_iter().flatten()).all(|user| user.is_some_and(&hides))
    }

    pub fn only_round(&self, id: Id) -> bool {
        !self.unrounded.contains(&id)
    }

    /// Whether the value is only ever a term of a sum.
    pub fn only_total(&self, id: Id) -> bool {
        self.all(id, |user| {
            matches!(self.graph.node(user), Node::RealOp(RealOp::Add, ..))
        })
    }

    /// Whether a value within ±1, its square or a multiple of it, only meets a constant that is no smaller.
    pub fn only_offset(&self, id: Id) -> bool {
        let constant = |user: Id, of: Id| match *self.graph.node(user) {
            Node::RealOp(op, a, b) => {
                Some((op, self.graph.as_real(if a == of { b } else { a })?.abs()))
            }
            _ => None,
        };
        let offsets = |user: Id, of: Id, least: f64| matches!(constant(user, of), Some((RealOp::Add | RealOp::Sub, size)) if size >= least);
        self.all(id, |user| match constant(user, id) {
            Some((RealOp::Mul, scale)) => self.all(user, |next| offsets(next, user, scale)),
            _ if *self.graph.node(user) == Node::RealOp(RealOp::Mul, id, id) => {
                self.all(user, |next| offsets(next, user, 1.0))
            }
            _ => offsets(user, id, 1.0),
        })
    }
}
