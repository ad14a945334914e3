//! Entries that are assigned or added to a tensor, several of which may have one place.

use super::PrepareError;
use super::build::{mentions_any, new_axes, plus, stored_over, unflatten_vars};
use super::sort::{Keys, by_radix};
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, Node, RealOp, ReduceOp, Source, TensorId, Type, Unary, Var, Write,
};

/// Up to this many entries that may collide are compared with each other, and not sorted.
const FEW_ENTRIES: i64 = 256;
/// With up to this many places for each entry, a table of them all is cheaper than a sort.
const PLACES_FOR_AN_ENTRY: i64 = 32;

/// `value` at `index`, for each point of `over` at which `guard` holds. The index is then in range.
#[derive(Clone)]
pub struct Entries {
    pub over: Vec<Var>,
    pub guard: Id,
    pub index: Vec<Id>,
    pub value: Id,
}

impl Entries {
    /// `base`, with the last entry at each place in that place.
    pub fn assigned_to(&self, graph: &mut Graph, base: TensorId) -> Result<TensorId, PrepareError> {
        let last = self.last_at_each_place(graph, base)?;
        // A sum of one term is that term, but for the sign of a zero. So the count tells that too.
        let [mut mark, two] = [1, 2].map(|int| graph.int(int));
        if graph.ty(last.value) == Type::Real {
            let bits = graph.to_bits(last.value);
            let is_negative_zero = graph.equals(bits, graph.range(bits).low);
            mark = graph.select(is_negative_zero, two, mark);
        }
        let (marks, values) = (
            last.sums(graph, base, mark),
            last.sums(graph, base, last.value),
        );
        Ok(like(graph, base, |graph, index| {
            let [old, mark, mut new] = [base, marks, values].map(|id| graph.load(id, index));
            if graph.ty(new) == Type::Real {
                let opposite = subtracted_from_zero(graph, new);
                let (signed, is_negative) =
                    (graph.unary(Unary::Neg, opposite), graph.at_least(mark, 2));
                new = graph.select(is_negative, signed, new);
            }
            let is_hit = graph.at_least(mark, 1);
            graph.select(is_hit, new, old)
        }))
    }

    /// `base`, plus all entries.
    pub fn added_to(&self, graph: &mut Graph, base: TensorId) -> TensorId {
        let sums = self.sums(graph, base, self.value);
        like(graph, base, |graph, index| {
            let [old, more] = [base, sums].map(|id| graph.load(id, index));
            if graph.ty(old) == Type::Int {
                return graph.add(old, more);
            }
            // Unlike `old + more`, this leaves a −0 that gets no entry as it is.
            let opposite = subtracted_from_zero(graph, more);
            graph.real_op(RealOp::Sub, old, opposite)
        })
    }

    /// The write that makes `target`, which holds what `base` does, either of those.
    pub fn write(
        &self,
        graph: &mut Graph,
        [target, base]: [TensorId; 2],
        adds: bool,
    ) -> Result<Write, PrepareError> {
        let mut last = self.last_at_each_place(graph, base)?;
        if adds {
            if !self.unsettled(graph).is_empty() {
                let sums = self.sums(graph, base, self.value);
                last.value = graph.load(sums, &last.index);
            }
            let old = graph.load(base, &last.index);
            last.value = plus(graph, old, last.value);
        }
        let Entries {
            over,
            guard,
            index,
            value,
        } = last;
        Ok(Write {
            target,
            over,
            guard,
            index,
            value,
            is_whole: false,
        })
    }

    /// A scatter of `value`, in the shape of `base` and at full width.
    fn sums(&self, graph: &mut Graph, base: TensorId, value: Id) -> TensorId {
        let Entries {
            over, guard, index, ..
        } = self.clone();
        let dtype = if graph.ty(value) == Type::Real {
            graph.precision()
        } else {
            DType::I64
        };
        let shape = graph.tensor(base).shape.clone();
        let sums = graph.new_tensor(
            "entries",
            dtype,
            shape,
            Source::Scatter {
                over,
                guard,
                index,
                value,
            },
        );
        graph.copy_lengths(base, sums);
        sums
    }

    /// The variables in which two entries with one index may differ.
    fn unsettled(&self, graph: &Graph) -> Vec<Var> {
        let mut open = self.over.clone();
        open.retain(|&var| graph.extent(var) > 1);
        // An index settles its open variables if they are its digits: each outweighs all lesser ones.
        let digits = |open: &[Var], at: Id| {
            let mut terms = graph.as_linear(at).terms;
            terms.retain(|&(term, _)| mentions_any(graph, term, open));
            terms.sort_by_key(|&(_, k)| k.unsigned_abs());
            let (mut reach, mut vars) = (0_u64, Vec::new());
            for (term, k) in terms {
                let Node::Var(var) = *graph.node(term) else {
                    return None;
                };
                (k.unsigned_abs() > reach).then_some(())?;
                reach = reach.saturating_add(
                    k.unsigned_abs()
                        .saturating_mul(graph.extent(var) as u64 - 1),
                );
                vars.push(var);
            }
            Some(vars).filter(|vars| !vars.is_empty())
        };
        while let Some(settled) = self.index.iter().find_map(|&at| digits(&open, at)) {
            open.retain(|var| !settled.contains(var));
        }
        open
    }

    /// The same entries, perhaps in another order, but for those that a later one overwrites.
    fn last_at_each_place(
        &self,
        graph: &mut Graph,
        base: TensorId,
    ) -> Result<Entries, PrepareError> {
        let open = self.unsettled(graph);
        if open.is_empty() || graph.points(&self.over) == 0 {
            return Ok(self.clone());
        }
        // Only what mentions the open variables counts: the rows of a cache, and not their columns.
        let (mut parts, mut sizes) = (Vec::new(), Vec::new());
        for (&at, size) in self.index.iter().zip(graph.tensor(base).shape.clone()) {
            if mentions_any(graph, at, &open) {
                parts.push(graph.clamp(at, 0, size.max(1) - 1));
                sizes.push(size.max(1));
            }
        }
        let mut conditions = graph.conjuncts(self.guard);
        conditions.retain(|&id| mentions_any(graph, id, &open));
        let (exists, place, none) = (
            graph.all(conditions),
            graph.flatten(&parts, &sizes),
            graph.int(-1),
        );
        let (key, count) = (graph.select(exists, place, none), graph.points(&open));

        let var = graph.new_var(count);
        let own = graph.var(var);
        let point = unflatten_vars(graph, &open, own);
        let keys = Keys {
            var,
            key: graph.substitute(key, &point),
        };
        let (source, is_last) = if !graph.mentions(keys.key, var) {
            (own, graph.equals(own, count - 1))
        } else if count <= FEW_ENTRIES {
            let other = graph.new_var(count);
            let theirs = graph.var(other);
            let (rival, one) = (keys.at(graph, theirs), graph.int(1));
            let overwrites = [
                graph.compare(Comparison::Less, own, theirs),
                graph.compare(Comparison::Equal, rival, keys.key),
            ];
            let overwrites = graph.all(overwrites);
            let term = graph.guarded(overwrites, one);
            let later = graph.reduce_all(ReduceOp::Sum, &[other], term);
            (own, graph.below(later, 1))
        } else if let Some(is_last) = by_table(graph, keys) {
            (own, is_last)
        } else {
            // The sort is stable, so the last entry to a place ends that place's run.
            let order = by_radix(graph, keys)?;
            let (sorted, vars) = (
                keys.at(graph, order.key),
                graph.free_vars(order.key).to_vec(),
            );
            let sorted = Keys {
                var,
                key: stored_over(graph, "sorted places", &vars, sorted),
            };
            let next = graph.offset(own, 1);
            let next = sorted.at(graph, next);
            let goes_on = [
                graph.below(own, count - 1),
                graph.compare(Comparison::Equal, next, sorted.key),
            ];
            let goes_on = graph.all(goes_on);
            (order.key, graph.not(goes_on))
        };

        let point = unflatten_vars(graph, &open, source);
        let roots = [&[self.guard, self.value], &self.index[..]].concat();
        let roots = graph.substitute_all(&roots, point);
        let renamed = |&own: &Var| {
            if own == open[0] {
                Some(var)
            } else {
                Some(own).filter(|own| !open.contains(own))
            }
        };
        Ok(Entries {
            over: self.over.iter().filter_map(renamed).collect(),
            guard: graph.and(roots[0], is_last),
            index: roots[2..].to_vec(),
            value: roots[1],
        })
    }
}

/// Whether no later key of its row equals a key, unless a table of all their values is too large.
fn by_table(graph: &mut Graph, keys: Keys) -> Option<Id> {
    let (vars, range) = (keys.rows_and(graph, keys.var), graph.range(keys.key));
    let (rows, values) = (
        &vars[..vars.len() - 1],
        range.high.checked_sub(range.low)?.checked_add(1)?,
    );
    let len = graph.points(rows).saturating_mul(values);
    let is_small = values / PLACES_FOR_AN_ENTRY <= graph.extent(keys.var)
        && len.max(graph.points(&vars)) < i32::MAX.into();
    is_small.then(|| {
        let (row, position) = (graph.flatten_vars(rows), graph.flatten_vars(&vars));
        let key = graph.linear(&[(row, values), (keys.key, 1)], -range.low);
        let keys = graph.new_map("keys", DType::I32, vec![vars.clone()], key);
        let table = graph.new_tensor(
            "last entries",
            DType::I32,
            vec![len],
            Source::LastPlaces { keys },
        );
        let last = graph.load(table, &[key]);
        graph.compare(Comparison::Equal, last, position)
    })
}

/// A map with the name, the type and the shape of `base`.
fn like(
    graph: &mut Graph,
    base: TensorId,
    value: impl FnOnce(&mut Graph, &[Id]) -> Id,
) -> TensorId {
    let axes = new_axes(graph, base);
    let index = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
    let (value, definition) = (value(graph, &index), graph.tensor(base));
    let map = graph.new_map(definition.name.clone(), definition.dtype, axes, value);
    graph.copy_lengths(base, map);
    map
}

/// `-x`, but +0 for either zero.
fn subtracted_from_zero(graph: &mut Graph, x: Id) -> Id {
    let zero = graph.real(0.0);
    graph.real_op(RealOp::Sub, zero, x)
}
