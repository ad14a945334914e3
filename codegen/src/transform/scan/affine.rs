//! Steps of the form `state ← slopes × state + offsets`, which compose into one of the same form.

use rustc_hash::FxHashMap;

use crate::ir::{Comparison, Graph, Id, IntOp, Node, RealOp, Type, Unary};
use crate::transform::build::{mentions_any, plus, times};

/// With more values than this to a run, composing runs costs more than it gains.
const MOST_VALUES: usize = 24;

/// For each component of the state its slope, and then the offset; `None` where there is none.
type Row = Vec<Option<Id>>;

/// A slope or an offset, in all runs of steps.
#[derive(Clone, Copy, PartialEq)]
enum Entry {
    Zero,
    One,
    /// By its place among the run's values.
    Value(usize),
}

pub(super) struct Affine {
    rows: Vec<Vec<Entry>>,
    types: Vec<Type>,
    /// Whether a slope of zero may stand for a branch that does not read the state at all.
    has_branches: bool,
}

impl Affine {
    /// The form of a fold's `next` state, and the values of one step.
    pub fn of(graph: &mut Graph, state: &[Id], next: &[Id]) -> Option<(Affine, Vec<Id>)> {
        let size = Some(state.len()).filter(|&size| size <= MOST_VALUES)?;
        let (steps, has_branches) = rows(graph, state, next)?;
        // A run has an entry wherever a path of steps leads from one component to another.
        let row = |row: &Row| Vec::from_iter(row.iter().map(Option::is_some));
        let mut reaches = Vec::from_iter(steps.iter().map(row));
        for via in 0..size {
            let onward = reaches[via].clone();
            for row in reaches.iter_mut().filter(|row| row[via]) {
                row.iter_mut()
                    .zip(&onward)
                    .for_each(|(own, &more)| *own |= more);
            }
        }
        let types = Vec::from_iter(state.iter().map(|&id| graph.ty(id)));
        let (mut rows, mut values) = (vec![Vec::new(); size], Vec::new());
        for (to, row) in rows.iter_mut().enumerate() {
            let is_in_cycle =
                (0..size).any(|via| via != to && reaches[to][via] && reaches[via][to]);
            let keeps_itself = steps[to][to] == Some(one(graph, types[to])) && !is_in_cycle;
            for from in 0..=size {
                row.push(if from == to && keeps_itself {
                    Entry::One
                } else if from == to || reaches[to][from] {
                    values.push(steps[to][from].unwrap_or_else(|| graph.zero(types[to])));
                    Entry::Value(values.len() - 1)
                } else {
                    Entry::Zero
                });
            }
        }
        (1..=MOST_VALUES).contains(&values.len()).then_some((
            Affine {
                rows,
                types,
                has_branches,
            },
            values,
        ))
    }

    /// Each value's component, and the one whose slope it is or else the number of them.
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let size = self.rows.len();
        let all = (0..size).flat_map(move |to| (0..=size).map(move |from| (to, from)));
        all.filter(|&(to, from)| matches!(self.rows[to][from], Entry::Value(_)))
    }

    pub fn only_adds(&self) -> bool {
        self.places().all(|(_, from)| from == self.rows.len())
    }

    pub fn identity(&self, graph: &mut Graph) -> Vec<Id> {
        let value = |(to, from): (usize, usize)| match to == from {
            true => one(graph, self.types[to]),
            false => graph.zero(self.types[to]),
        };
        self.places().map(value).collect()
    }

    pub fn compose(&self, graph: &mut Graph, earlier: &[Id], later: &[Id]) -> Vec<Id> {
        let value = |(to, from): (usize, usize)| {
            let entry = |(row, &ty): (&Vec<Entry>, &Type)| match row[from] {
                Entry::Zero => None,
                Entry::One => Some(one(graph, ty)),
                Entry::Value(at) => Some(earlier[at]),
            };
            let mut column = Vec::from_iter(self.rows.iter().zip(&self.types).map(entry));
            column.push((from == self.rows.len()).then(|| one(graph, self.types[to])));
            self.product(graph, to, later, &column)
        };
        self.places().map(value).collect()
    }

    pub fn apply(&self, graph: &mut Graph, state: &[Id], run: &[Id]) -> Vec<Id> {
        let component = |to: usize| {
            let column = state.iter().copied().chain([one(graph, self.types[to])]);
            self.product(graph, to, run, &Vec::from_iter(column.map(Some)))
        };
        (0..state.len()).map(component).collect()
    }

    /// One row of a run, times a column.
    fn product(&self, graph: &mut Graph, to: usize, run: &[Id], column: &[Option<Id>]) -> Id {
        let mut total = graph.zero(self.types[to]);
        for (&entry, &factor) in self.rows[to].iter().zip(column) {
            let term = match (entry, factor) {
                (Entry::Zero, _) | (_, None) => continue,
                (Entry::One, Some(factor)) => factor,
                (Entry::Value(at), Some(factor)) => self.scaled(graph, run[at], factor),
            };
            total = plus(graph, total, term);
        }
        total
    }

    /// `slope × value`, without the NaNs that the steps themselves would not make: a product of
    /// slopes may overflow where the state is zero, and a branch may drop a state that is not finite.
    fn scaled(&self, graph: &mut Graph, slope: Id, value: Id) -> Id {
        let product = times(graph, slope, value);
        if graph.ty(slope) != Type::Real || product == slope || product == value {
            return product;
        }
        let [zero, infinity] = [0.0, f64::INFINITY].map(|real| graph.real(real));
        let mut vanishes = Vec::new();
        if self.has_branches {
            vanishes.push(graph.compare(Comparison::Equal, slope, zero));
        }
        if self.has_branches || self.places().any(|(_, from)| from == self.rows.len()) {
            let size = graph.unary(Unary::Abs, slope);
            let tests = [(size, infinity), (value, zero)];
            let tests = tests.map(|(a, b)| graph.compare(Comparison::Equal, a, b));
            vanishes.push(graph.all(tests));
        }
        let vanishes = graph.any(vanishes);
        graph.select(vanishes, zero, product)
    }
}

fn one(graph: &mut Graph, ty: Type) -> Id {
    match ty {
        Type::Real => graph.real(1.0),
        _ => graph.int(1),
    }
}

/// The row of each component of `next`, and whether a branch chooses among rows.
fn rows(graph: &mut Graph, state: &[Id], next: &[Id]) -> Option<(Vec<Row>, bool)> {
    let vars = Vec::from_iter(state.iter().map(|&id| graph.free_vars(id)[0]));
    let (mut known, mut has_branches) = (FxHashMap::<Id, Row>::default(), false);
    let row_of = |known: &FxHashMap<Id, Row>, id: Id| {
        let offset = || [vec![None; state.len()], vec![Some(id)]].concat();
        known.get(&id).cloned().unwrap_or_else(offset)
    };
    for id in graph.reachable(next) {
        if !mentions_any(graph, id, &vars) {
            continue;
        }
        let is_free = |id: Id| !known.contains_key(&id);
        let each = |graph: &mut Graph, of: Id, change: &dyn Fn(&mut Graph, Id) -> Id| {
            let entries = row_of(&known, of).into_iter();
            Row::from_iter(entries.map(|entry| Some(change(graph, entry?))))
        };
        let scaled = |graph: &mut Graph, of: Id, by: Id| each(graph, of, &|g, x| times(g, x, by));
        let row = match graph.node(id).clone() {
            Node::State(_) => {
                let slope = |&own: &Id| (own == id).then(|| one(graph, graph.ty(id)));
                state.iter().map(slope).chain([None]).collect()
            }
            Node::Unary(Unary::Neg, x) => each(graph, x, &negated),
            Node::RealOp(RealOp::Add, a, b) | Node::IntOp(IntOp::Add, a, b) => {
                sum(graph, row_of(&known, a), row_of(&known, b))
            }
            Node::RealOp(RealOp::Sub, a, b) | Node::IntOp(IntOp::Sub, a, b) => {
                let opposite = each(graph, b, &negated);
                sum(graph, row_of(&known, a), opposite)
            }
            Node::RealOp(RealOp::Mul, a, b) | Node::IntOp(IntOp::Mul, a, b) if is_free(a) => {
                scaled(graph, b, a)
            }
            Node::RealOp(RealOp::Mul, a, b) | Node::IntOp(IntOp::Mul, a, b) if is_free(b) => {
                scaled(graph, a, b)
            }
            Node::RealOp(RealOp::Div, a, b) if is_free(b) => {
                each(graph, a, &|graph, x| graph.real_op(RealOp::Div, x, b))
            }
            Node::Linear(linear) => {
                let constant = graph.int(linear.constant);
                (linear.terms.iter()).fold(row_of(&known, constant), |so_far, &(term, k)| {
                    let multiple = each(graph, term, &|graph, x| graph.scale(x, k));
                    sum(graph, so_far, multiple)
                })
            }
            Node::Select(condition, a, b) if is_free(condition) => {
                let zero = graph.zero(graph.ty(id));
                let sides = row_of(&known, a).into_iter().zip(row_of(&known, b));
                has_branches = true;
                Row::from_iter(sides.map(|(a, b)| {
                    a.or(b)
                        .map(|_| graph.select(condition, a.unwrap_or(zero), b.unwrap_or(zero)))
                }))
            }
            _ => return None,
        };
        known.insert(id, row);
    }
    Some((
        next.iter().map(|&id| row_of(&known, id)).collect(),
        has_branches,
    ))
}

fn negated(graph: &mut Graph, x: Id) -> Id {
    match graph.ty(x) {
        Type::Real => graph.unary(Unary::Neg, x),
        _ => graph.scale(x, -1),
    }
}

fn sum(graph: &mut Graph, a: Row, b: Row) -> Row {
    let entry = |(a, b): (Option<Id>, Option<Id>)| match (a, b) {
        (Some(a), Some(b)) => Some(plus(graph, a, b)),
        _ => a.or(b),
    };
    a.into_iter().zip(b).map(entry).collect()
}
