//! Ranges, and the reductions over them.

use std::collections::BTreeMap;

use super::cut::Terms;
use super::state::{Binder, Result, Val};
use crate::front::decl::tree::{ExprId, Loop, Reduction};
use crate::ir::{Comparison, Graph, Id, IntOp, Node, ReduceOp, Substitution, Type, Var};

/// A range from data may be this long, or as long as an input.
const LONGEST_DATA_RANGE: i64 = 1 << 24;

/// The open loops of a reduction or scatter.
pub(super) struct Nest {
    /// Each variable, and how many values it takes.
    pub over: Vec<(Var, Id)>,
    /// What the declaration calls the index: the variable plus the start of its range.
    pub indices: Vec<Id>,
    /// Of each range that is not a group.
    pub ends: Vec<[Id; 2]>,
    pub first_fault: usize,
}

/// The terms and constant of a sum, looking through additions that may wrap.
pub(super) fn affine_terms(graph: &Graph, sum: &[(Id, i64)]) -> (Vec<(Id, i64)>, i64) {
    let mut pending = BTreeMap::new();
    let add = |pending: &mut BTreeMap<Id, i64>, id, factor: i64| {
        let total = pending.entry(id).or_insert(0_i64);
        *total = total.wrapping_add(factor);
    };
    sum.iter()
        .for_each(|&(id, factor)| add(&mut pending, id, factor));
    let (mut terms, mut constant) = (Vec::new(), 0_i64);
    // Users come before their operands, so each node is taken apart once.
    while let Some((id, factor)) = pending.pop_last() {
        let parts = match *graph.node(id) {
            _ if factor == 0 => continue,
            Node::IntOp(IntOp::Add, a, b) => vec![(a, 1), (b, 1)],
            Node::IntOp(IntOp::Sub, a, b) => vec![(a, 1), (b, -1)],
            Node::IntOp(IntOp::Mul, a, b) if let Some(k) = graph.as_int(b) => vec![(a, k)],
            Node::IntOp(IntOp::Mul, a, b) if let Some(k) = graph.as_int(a) => vec![(b, k)],
            Node::Int(_) | Node::Linear(_) => {
                let linear = graph.as_linear(id);
                constant = constant.wrapping_add(linear.constant.wrapping_mul(factor));
                linear.terms
            }
            _ => {
                terms.push((id, factor));
                continue;
            }
        };
        for (part, k) in parts {
            add(&mut pending, part, factor.wrapping_mul(k));
        }
    }
    (terms, constant)
}

impl Binder<'_> {
    /// Works out the ranges and gives their indices values.
    pub fn open_loops(&mut self, loops: &[Loop]) -> Result<Nest> {
        let (mut over, mut indices, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        for each in loops {
            match *each {
                Loop::Range(slot, start, end) => {
                    let (start, end) = (self.typed(start, Type::Int)?, self.typed(end, Type::Int)?);
                    let (count, extent) = self.count(start, end)?;
                    let var = self.graph.new_var(extent);
                    let offset = self.graph.var(var);
                    let index = self.graph.add(start, offset);
                    self.frame.slots[slot] = Some(Val::Scalar(index));
                    over.push((var, count));
                    indices.push(index);
                    ends.push([start, end]);
                }
                Loop::Group(slot, sizes) => {
                    let first = indices.len();
                    for size in self.group(sizes)? {
                        let var = self.new_index(size);
                        over.push((var, size));
                        indices.push(self.graph.var(var));
                    }
                    self.set_group(slot, indices[first..].iter().copied());
                }
            }
        }
        Ok(Nest {
            over,
            indices,
            ends,
            first_fault: self.faults.len(),
        })
    }

    /// The length of `start..end`, and the most that it can be.
    fn count(&mut self, start: Id, end: Id) -> Result<(Id, i64)> {
        let graph = &mut self.graph;
        let constant = match (graph.as_int(start), graph.as_int(end)) {
            (Some(start), Some(end)) => Some(end.saturating_sub(start)),
            // `top..top + 4` has 4, since an overflow in it is a fault of its own.
            _ => match affine_terms(graph, &[(end, 1), (start, -1)]) {
                (terms, constant) if terms.is_empty() => Some(constant),
                _ => None,
            },
        };
        if let Some(count) = constant {
            return Ok((graph.int(count.max(0)), count.max(0)));
        }
        let count = graph.sub(end, start);
        let wraps = graph.overflows(IntOp::Sub, end, start);
        self.bound(count)?;

        let graph = &mut self.graph;
        let inputs = self
            .inputs
            .iter()
            .map(|&input| graph.tensor(input).elements());
        let longest = inputs.fold(LONGEST_DATA_RANGE, i64::max);
        let most = graph.range(count).high.max(0);
        let is_exact = graph.as_bool(wraps) == Some(false);
        if is_exact && (most <= longest || (graph.is_known_at_launch(count) && most < 1 << 48)) {
            return Ok((count, graph.length(count).capacity));
        }
        let forward = graph.compare(Comparison::Less, start, end);
        let fits = graph.in_range(count, longest.saturating_add(1));
        let (good, too_long) = (graph.and(forward, fits), graph.not(fits));
        let bad = graph.and(forward, too_long);
        let count = graph.guarded(good, count);
        let count = graph.clamp(count, 0, longest);
        self.fault(bad, |_| {
            format!("a range from data is longer than {longest}")
        });
        Ok((count, longest))
    }

    /// Ends the loops around `values`, which may be rewritten in terms of new variables.
    pub fn close_loops(&mut self, nest: &mut Nest, values: &mut [Id], terms: Terms) {
        let mut outside = Vec::new();
        for (place, &index) in nest.indices.iter().enumerate() {
            let (var, count) = nest.over[place];
            let reads = self.faults[nest.first_fault..].iter();
            let rooms = reads.filter_map(|fault| fault.room(&self.graph, index).zip(Some(fault)));
            let Some((size, fault)) = rooms.min_by_key(|&(size, _)| size) else {
                continue;
            };
            let is_fixed = self.graph.as_int(count).is_some() || self.graph.is_length(count);
            if is_fixed || size >= self.graph.extent(var) {
                continue;
            }
            // More steps than `size` cannot all read in range, so such a loop is a fault and need
            // not run. That also gives the variable an extent that a gradient can afford.
            let mut fault = fault.clone();
            let others = nest
                .over
                .iter()
                .map(|&(_, count)| self.graph.at_least(count, 1));
            let mut conditions: Vec<_> = others.collect();
            let fits = self.graph.below(count, size + 1);
            conditions.push(self.graph.not(fits));
            (fault.bad, fault.confines) = (self.graph.all(conditions), None);
            outside.push(fault);

            let (narrow, count) = (self.graph.new_var(size), self.graph.guarded(fits, count));
            nest.over[place] = (narrow, self.graph.clamp(count, 0, size));
            let mut rename = Substitution::new([(var, self.graph.var(narrow))]);
            let bads = self.faults[nest.first_fault..]
                .iter_mut()
                .map(|fault| &mut fault.bad);
            for id in bads.chain(values.iter_mut()) {
                *id = rename.apply(&mut self.graph, *id);
            }
        }
        self.cut_loops(nest, values, terms);
        self.close_faults(nest.first_fault, &nest.over);
        self.faults.extend(outside);
    }

    /// Empties ranges from data where the enclosing `if`s fail, since both sides of a `Select` may
    /// be evaluated. A condition on further indices is left out: it would repeat the reduction.
    pub fn guard_counts(&mut self, over: &mut [(Var, Id)], body: &[Id]) {
        let graph = &mut self.graph;
        if over
            .iter()
            .all(|&(_, count)| graph.is_known_at_launch(count))
        {
            return;
        }
        self.path_uses += 1;
        let parts: Vec<_> = over
            .iter()
            .map(|&(_, count)| count)
            .chain(body.iter().copied())
            .collect();
        let mentioned = |var: &Var| parts.iter().any(|&part| graph.mentions(part, *var));
        let conditions = self
            .path
            .iter()
            .flat_map(|&condition| graph.conjuncts(condition));
        let conditions =
            conditions.filter(|&condition| graph.free_vars(condition).iter().all(mentioned));
        let conditions: Vec<_> = conditions.collect();
        let taken = graph.all(conditions);
        for (_, count) in over {
            if !graph.is_known_at_launch(*count) {
                *count = graph.guarded(taken, *count);
            }
        }
    }

    pub fn reduce(&mut self, reduction: Reduction, loops: &[Loop], body: ExprId) -> Result<Id> {
        let mut nest = self.open_loops(loops)?;
        let body = self.eval(body)?;
        let mut body = [self.scalar(&body)?];
        let (op, name, terms) = match reduction {
            Reduction::Product => return self.product(nest, body[0]),
            Reduction::Sum => (ReduceOp::Sum, "sum", Terms::Summed),
            Reduction::Max => (ReduceOp::Max, "max", Terms::Compared),
            Reduction::Min => (ReduceOp::Min, "min", Terms::Compared),
            Reduction::ArgMax => (ReduceOp::Max, "argmax", Terms::Counted),
            Reduction::ArgMin => (ReduceOp::Min, "argmin", Terms::Counted),
        };
        let wants_place = matches!(reduction, Reduction::ArgMax | Reduction::ArgMin);
        if !wants_place {
            if let Some(wide) = self.widened(op, &nest, body[0]) {
                return Ok(wide);
            }
            body[0] = self.fix_windows(op, &mut nest, body[0]);
        }
        self.close_loops(&mut nest, &mut body, terms);
        let ([body], mut over) = (body, nest.over);
        let ty = self.graph.ty(body);
        if ty == Type::Bool {
            return self.mistyped("a number");
        }
        if wants_place || (ty == Type::Int && op != ReduceOp::Sum) {
            let empty: Vec<_> = over
                .iter()
                .map(|&(_, count)| self.graph.below(count, 1))
                .collect();
            let empty = self.graph.any(empty);
            self.fault(empty, |_| {
                format!("`{name}` has an empty range, so it has no value")
            });
        }
        self.guard_counts(&mut over, &[body]);
        if op == ReduceOp::Sum {
            let vars: Vec<Var> = over.iter().map(|&(var, _)| var).collect();
            let terms = self.graph.points(&vars);
            self.check_sum(body, terms, |graph, limb| graph.reduce(op, &over, limb));
        }
        if !wants_place {
            return Ok(self.graph.reduce(op, &over, body));
        }
        let place = self.place_among(&over);
        Ok(self.graph.winner(op, &over, body, place)[1])
    }

    /// The row-major position of the current term.
    fn place_among(&mut self, over: &[(Var, Id)]) -> Id {
        let graph = &mut self.graph;
        over.iter().fold(graph.int(0), |place, &(var, count)| {
            let (index, stride) = (graph.var(var), graph.clamp(count, 0, graph.extent(var)));
            let before = graph.mul(place, stride);
            graph.add(before, index)
        })
    }
}
