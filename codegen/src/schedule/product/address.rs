//! How a read or a write walks through memory as each variable steps.

use crate::ir::{Graph, Id, Node, TensorId, Var, ceil_div};
use crate::schedule::Memory;

/// Variables counted as one index, the last fastest. A size above the extent pads with zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order(pub Vec<(Var, i64)>);

impl Order {
    pub fn of(graph: &Graph, vars: &[Var]) -> Order {
        Order(vars.iter().map(|&var| (var, graph.extent(var))).collect())
    }

    /// `vars` with `last` at the end, padded to a multiple of `width`.
    pub fn ending_with(graph: &Graph, vars: &[Var], last: Var, width: i64) -> Order {
        let mut order = Order::of(graph, vars);
        order.0.retain(|&(var, _)| var != last);
        order.0.push((last, round_up(graph.extent(last), width)));
        order
    }

    pub fn size(&self) -> i64 {
        self.0
            .iter()
            .fold(1, |n, &(_, size)| n.saturating_mul(size))
    }

    fn sizes(&self) -> Vec<i64> {
        self.0.iter().map(|&(_, size)| size).collect()
    }

    /// Where the variables stand in this order.
    pub fn position(&self, graph: &mut Graph) -> Id {
        let parts: Vec<Id> = self.0.iter().map(|&(var, _)| graph.var(var)).collect();
        graph.flatten(&parts, &self.sizes())
    }

    /// Each variable's value at `position`.
    pub fn at(&self, graph: &mut Graph, position: Id) -> Vec<(Var, Id)> {
        let vars = self.0.iter().map(|&(var, _)| var);
        vars.zip(graph.unflatten(position, &self.sizes())).collect()
    }

    /// Whether `position` is neither padding nor past the end.
    pub fn holds(&self, graph: &mut Graph, position: Id) -> Id {
        let mut conditions = vec![graph.below(position, self.size())];
        for ((var, value), size) in self.at(graph, position).into_iter().zip(self.sizes()) {
            if size > graph.extent(var) {
                conditions.push(graph.below(value, graph.extent(var)));
            }
        }
        graph.all(conditions)
    }
}

pub fn round_up(value: i64, multiple: i64) -> i64 {
    ceil_div(value, multiple).saturating_mul(multiple)
}

/// The element of `tensor` at `index`, where `guard` holds and the index is in range.
#[derive(Clone, Debug)]
pub struct Address {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    pub guard: Id,
    /// The guard and the range of the index.
    pub valid: Id,
    /// In elements.
    pub offset: Id,
    /// In elements.
    alignment: i64,
}

impl Address {
    pub fn new(
        graph: &mut Graph,
        memory: &Memory,
        tensor: TensorId,
        index: &[Id],
        guard: Id,
    ) -> Address {
        let layout = memory.layout(graph, tensor);
        let inside = graph.in_bounds(tensor, index);
        let exists = memory.exists(graph, tensor, index);
        Address {
            tensor,
            index: index.to_vec(),
            guard,
            valid: graph.all([guard, inside, exists]),
            offset: layout.address(graph, tensor, index),
            alignment: (layout.alignment / graph.tensor(tensor).dtype.size()) as i64,
        }
    }

    /// The read that `factor` is, if it is no more than a guarded read.
    pub fn of(graph: &mut Graph, memory: &Memory, factor: Id) -> Option<Address> {
        let (guard, value) = graph.as_guarded(factor);
        let Node::Load(tensor, index) = graph.node(value).clone() else {
            return None;
        };
        Some(Address::new(graph, memory, tensor, &index, guard))
    }

    /// Whether any way to read this serves for `other` too: that is the same part of a tensor of the
    /// same form, or a part that lies some whole parts away, as the second half does from the first.
    pub fn is_like(&self, graph: &mut Graph, memory: &Memory, other: &Address) -> bool {
        let [form, other_form] = [self, other].map(|read| {
            let tensor = graph.tensor(read.tensor);
            (
                tensor.dtype,
                &tensor.shape,
                memory.layout(graph, read.tensor),
                read.valid,
            )
        });
        if form != other_form {
            return false;
        }
        let is_multiple = |graph: &mut Graph, [a, b]: [Id; 2], unit: i64| {
            let distance = graph.sub(b, a);
            graph.as_int(distance).is_some_and(|by| by % unit == 0)
        };
        is_multiple(graph, [self.offset, other.offset], self.alignment.max(1))
            && (self.index.iter().zip(&other.index)).all(|(&a, &b)| {
                let part = graph.points(graph.free_vars(a));
                is_multiple(graph, [a, b], part)
            })
    }

    /// How far one step of `var` moves; `None` if that varies.
    pub fn stride(&self, graph: &Graph, var: Var) -> Option<i64> {
        linear_in(graph, self.offset, var)
    }

    /// How far one step through the positions of `order` moves, if that is always the same.
    pub fn stride_through(&self, graph: &Graph, order: &Order) -> Option<i64> {
        let (&(fastest, _), mut run) = (order.0.last()?, 1_i64);
        let step = self.stride(graph, fastest)?;
        for &(var, size) in order.0.iter().rev() {
            (self.stride(graph, var) == step.checked_mul(run)).then_some(())?;
            run = run.saturating_mul(size);
        }
        Some(step)
    }

    /// The stride of the fastest variable of `order`, to compare directions by.
    pub fn pace(&self, graph: &Graph, order: &Order) -> i64 {
        // A stride that is passed at launch steps over a whole axis.
        let unknown = if graph.has_lengths(self.offset) {
            1 << 32
        } else {
            1
        };
        let stride = |&(var, _): &(Var, i64)| self.stride(graph, var).map_or(unknown, i64::abs);
        let pace = order.0.last().map(stride).filter(|&stride| stride != 0);
        pace.unwrap_or(i64::MAX)
    }

    /// `vars` from the longest stride to the shortest.
    pub fn by_stride(&self, graph: &Graph, vars: &[Var]) -> Order {
        let mut order = Order::of(graph, vars);
        let stride = |var| self.stride(graph, var).filter(|&stride| stride != 0);
        order
            .0
            .sort_by_key(|&(var, _)| stride(var).map(|stride| -stride.abs()));
        order
    }

    /// Whether each `width` positions of `order` are one aligned run, valid or not as a whole.
    pub fn runs_along(&self, graph: &Graph, order: &Order, width: i64) -> bool {
        let (mut run, mut vars) = (1, Vec::new());
        for &(var, size) in order.0.iter().rev() {
            if run % width == 0 {
                break;
            }
            let follows = self.stride(graph, var) == Some(run) && size == graph.extent(var);
            let cuts_a_run = |&condition: &Id| {
                graph.mentions(condition, var)
                    && (run > 1 || !keeps_runs(graph, condition, var, width))
            };
            if !follows || graph.conjuncts(self.valid).iter().any(cuts_a_run) {
                return false;
            }
            run *= size;
            vars.push(Node::Var(var));
        }
        let sum = graph.as_linear(self.offset);
        let aligned = |&(term, k): &(Id, i64)| k % width == 0 || vars.contains(graph.node(term));
        let whole = [run, sum.constant, self.alignment]
            .iter()
            .all(|n| n % width == 0);
        whole && sum.terms.iter().all(aligned)
    }

    /// The axis that `var` alone walks in whole stretches, so that a copy of the tensor can have
    /// those stretches innermost. Its index is `extent × stretch + var`.
    pub fn axis_of(&self, graph: &Graph, var: Var) -> Option<usize> {
        let mut axes = (0..self.index.len()).filter(|&axis| graph.mentions(self.index[axis], var));
        let (axis, extent) = (axes.next()?, graph.extent(var));
        let sum = graph.as_linear(self.index[axis]);
        let steps = |&(term, k): &(Id, i64)| *graph.node(term) == Node::Var(var) || k % extent == 0;
        let whole =
            sum.constant % extent == 0 && graph.tensor(self.tensor).shape[axis] % extent == 0;
        let alone = axes.next().is_none() && !graph.mentions(self.guard, var);
        let unit = linear_in(graph, self.index[axis], var) == Some(1);
        (alone && unit && whole && sum.terms.iter().all(steps)).then_some(axis)
    }
}

/// Whether the condition is a bound that falls between runs of `width` values of `var`.
fn keeps_runs(graph: &Graph, condition: Id, var: Var, width: i64) -> bool {
    let bound = match *graph.node(condition) {
        Node::Not(bound) => bound,
        _ => condition,
    };
    let Node::AtLeast(x, least) = *graph.node(bound) else {
        return false;
    };
    let is_whole = |&(term, k): &(Id, i64)| k % width == 0 || *graph.node(term) == Node::Var(var);
    let first_beyond = match linear_in(graph, x, var) {
        Some(1) => least,
        Some(-1) => least - 1,
        _ => return false,
    };
    graph.as_linear(x).terms.iter().all(is_whole)
        && [first_beyond, graph.extent(var)]
            .iter()
            .all(|n| n % width == 0)
}

/// The coefficient of `var` in `id`, if it occurs in no other way.
fn linear_in(graph: &Graph, id: Id, var: Var) -> Option<i64> {
    let mut coefficient = 0;
    for (term, k) in graph.as_linear(id).terms {
        if *graph.node(term) == Node::Var(var) {
            coefficient = k;
        } else if graph.mentions(term, var) {
            return None;
        }
    }
    Some(coefficient)
}
