//! Splitting output variables that occur under a division, until each part has a single role.
//!
//! A channel `o` whose group is `o / 4` becomes a group and a channel within it. A pixel `y` whose
//! taps are those with `(y - i) % 2 == 0` becomes one region for each value of `y % 2`, and each
//! region sums over its own taps alone.

use super::Overhang;
use super::terms::{self, Term};
use crate::ir::{Comparison, Graph, Id, IntOp, Node, Reduce, Substitution, Type, Var, gcd};
use crate::transform::build::times;

const MOST_PHASES: i64 = 64;
/// A summed variable's guard is evaluated at each of its values, up to this many.
const MOST_TAPS: i64 = 4096;

/// Part of a map: `value` at `index`, where `sum` is the sum of the guarded product.
#[derive(Clone, Debug)]
pub(super) struct Region {
    pub outputs: Vec<Var>,
    pub summed: Vec<Var>,
    pub guard: Id,
    pub factors: [Id; 2],
    pub index: Vec<Id>,
    pub sum: Id,
    pub value: Id,
    pub overhang: Option<Overhang>,
}

impl Region {
    /// The whole map, if the terms of `reduction` are products.
    pub fn new(
        graph: &mut Graph,
        axes: &[Vec<Var>],
        value: Id,
        reduction: Id,
        reduce: &Reduce,
    ) -> Option<Region> {
        let (guard, product) = graph.as_guarded(reduce.body);
        let summed: Vec<Var> = reduce.over.iter().map(|&(var, _)| var).collect();
        let Term { scale, factors } = terms::read(graph, product, &axes.concat(), &summed)?;
        let mut guards = stride_tests_around(graph, value, reduction);
        guards.push(guard);
        for &(var, count) in &reduce.over {
            let at = graph.var(var);
            guards.push(graph.compare(Comparison::Less, at, count));
        }
        let sum = graph.external(graph.ty(reduction), graph.range(reduction));
        let mut scaled = times(graph, scale, sum);
        if scaled != sum && graph.ty(sum) == Type::Real {
            // A sum with no term is zero, even if the scale is not finite.
            let zero = graph.real(0.0);
            let is_empty = graph.compare(Comparison::Equal, sum, zero);
            scaled = graph.select(is_empty, zero, scaled);
        }
        let replace = |_: &mut Graph, id| if id == reduction { scaled } else { id };
        Some(Region {
            outputs: axes.concat(),
            summed,
            guard: graph.all(guards),
            factors,
            index: axes.iter().map(|axis| graph.flatten_vars(axis)).collect(),
            sum,
            value: graph.rewrite(&[value], replace)[0],
            overhang: None,
        })
    }

    /// Splits the variables that need no phases. Gives the others, each with its period.
    pub fn factor(&mut self, graph: &mut Graph) -> Vec<(Var, i64)> {
        let mut strided = Vec::new();
        for var in self.outputs.clone() {
            let Some(period) = self.period(graph, var) else {
                continue;
            };
            match self.factored(graph, var, period) {
                Some(factored) => *self = factored,
                None => strided.push((var, period)),
            }
        }
        strided
    }

    /// One region for each remainder of the `strided` variables.
    pub fn split(self, graph: &mut Graph, strided: &[(Var, i64)]) -> Vec<Region> {
        let mut regions = vec![self];
        for &(var, period) in strided {
            let mut finer = Vec::new();
            for region in &regions {
                for first in 0..period.min(graph.extent(var)) {
                    let count = (graph.extent(var) - first - 1) / period + 1;
                    finer.push(region.stepped(graph, var, first, period, count));
                }
            }
            regions = finer;
        }
        if regions.len() > 1 {
            for region in &mut regions {
                let summed = region.summed.clone();
                region.guard_taps(graph, |vars| matches!(vars, [var] if summed.contains(var)));
            }
        }
        let tightened = regions.into_iter().map(|region| region.tightened(graph));
        tightened.collect()
    }

    /// Guards against the taps that lie outside a factor's tensor, by the bounds whose variables
    /// `are_taps`.
    pub fn guard_taps(&mut self, graph: &mut Graph, are_taps: impl Fn(&[Var]) -> bool) {
        for factor in self.factors {
            if let Node::Load(tensor, index) = graph.node(factor).clone() {
                let inside = graph.in_bounds(tensor, &index);
                let mut bounds = graph.conjuncts(inside);
                bounds.retain(|&id| are_taps(graph.free_vars(id)));
                self.guard = graph.all(bounds.into_iter().chain([self.guard]));
            }
        }
    }

    /// The guard, then the factors.
    pub fn term(&self) -> [Id; 3] {
        [self.guard, self.factors[0], self.factors[1]]
    }

    pub fn set_term(&mut self, term: &[Id]) {
        (self.guard, self.factors) = (term[0], [term[1], term[2]]);
    }

    pub fn is_shared(&self, graph: &Graph, var: Var) -> bool {
        self.factors.iter().all(|&id| graph.mentions(id, var))
    }

    /// The step of `var` under which the divisions that mix up its role are linear.
    fn period(&self, graph: &mut Graph, var: Var) -> Option<i64> {
        let at = graph.var(var);
        let shared = self.is_shared(graph, var);
        let roots = self.term();
        let mut period = 1_i64;
        for id in graph.reachable(if shared { &roots } else { &roots[..1] }) {
            let quotient = graph.as_by_constant(IntOp::Div, id).filter(|_| shared);
            if let Some((x, divisor)) = graph.as_by_constant(IntOp::Mod, id).or(quotient) {
                let step = divisor / gcd(divisor, graph.as_linear(x).coefficient(at));
                period = period.checked_mul(step / gcd(period, step))?;
            }
        }
        (period > 1).then_some(period)
    }

    /// With `var = period × outer + inner`, if that leaves `inner` to one factor and no guard.
    fn factored(&self, graph: &mut Graph, var: Var, period: i64) -> Option<Region> {
        let extent = graph.extent(var);
        if extent % period != 0 {
            return None;
        }
        let [outer, inner] = [extent / period, period].map(|extent| graph.new_var(extent));
        let joined = graph.flatten_vars(&[outer, inner]);
        let region = self.replaced(graph, var, &[outer, inner], joined);
        let shared = region.is_shared(graph, inner);
        (!shared && !graph.mentions(region.guard, inner)).then_some(region)
    }

    /// Restricted to `count` values of `var`: `first`, `first + step` and so on.
    fn stepped(&self, graph: &mut Graph, var: Var, first: i64, step: i64, count: i64) -> Region {
        let fewer = graph.new_var(count);
        let at = graph.var(fewer);
        let at = graph.linear(&[(at, step)], first);
        self.replaced(graph, var, &[fewer], at)
    }

    pub fn replaced(&self, graph: &mut Graph, var: Var, parts: &[Var], by: Id) -> Region {
        let splice = |vars: &[Var]| -> Vec<Var> {
            let each = |&old: &Var| {
                if old == var {
                    parts.to_vec()
                } else {
                    vec![old]
                }
            };
            vars.iter().flat_map(each).collect()
        };
        let mut substitution = Substitution::new([(var, by)]);
        let mut apply = |id| substitution.apply(graph, id);
        Region {
            outputs: splice(&self.outputs),
            summed: splice(&self.summed),
            guard: apply(self.guard),
            factors: self.factors.map(&mut apply),
            index: self.index.iter().copied().map(&mut apply).collect(),
            sum: self.sum,
            value: apply(self.value),
            overhang: self.overhang.clone(),
        }
    }

    /// With each summed variable running over just the values that its own guards let through.
    pub fn tightened(mut self, graph: &mut Graph) -> Region {
        for var in self.summed.clone() {
            let conjuncts = graph.conjuncts(self.guard).into_iter();
            let (own, others): (Vec<Id>, Vec<Id>) =
                conjuncts.partition(|&id| graph.free_vars(id) == [var] && !graph.reads_data(id));
            if own.is_empty() || graph.extent(var) > MOST_TAPS {
                continue;
            }
            let own = graph.all(own);
            let Some(holds) = graph.tabulate(&[var], own) else {
                continue;
            };
            let holds = (0..).zip(holds);
            let taps: Vec<i64> = holds.filter(|at| at.1.is_true()).map(|at| at.0).collect();
            let Some(&first) = taps.first() else {
                self.guard = graph.bool(false);
                break;
            };
            let step = taps.iter().fold(0, |step, tap| gcd(step, tap - first));
            let count = (taps[taps.len() - 1] - first) / step.max(1) + 1;
            if count == taps.len() as i64 {
                self.guard = graph.all(others);
            }
            self = self.stepped(graph, var, first, step, count);
        }
        self
    }
}

/// Those of the `strided` variables whose phases are few enough, all together.
pub(super) fn affordable(graph: &Graph, strided: &[(Var, i64)]) -> Vec<(Var, i64)> {
    let mut room = MOST_PHASES;
    let fits = |&(var, period): &(Var, i64)| {
        let left = room / period.min(graph.extent(var));
        room = if left > 0 { left } else { room };
        left > 0
    };
    strided.iter().copied().filter(fits).collect()
}

/// The tests of a remainder without which `value` has no use for `reduction`. As guards of its
/// terms, they leave phases with nothing to multiply.
fn stride_tests_around(graph: &mut Graph, value: Id, reduction: Id) -> Vec<Id> {
    let mut users = graph.reachable(&[value]);
    users.retain(|&id| graph.node(id).operands().contains(&reduction));
    let [user] = users[..] else { return Vec::new() };
    let (guard, guarded) = graph.as_guarded(user);
    let mut tests = graph.conjuncts(guard);
    tests.retain(|&test| match *graph.node(test) {
        Node::Equals(x, _) if guarded == reduction && !graph.reads_data(x) => {
            graph.as_by_constant(IntOp::Mod, x).is_some() && graph.free_vars(x).len() == 1
        }
        _ => false,
    });
    tests
}
