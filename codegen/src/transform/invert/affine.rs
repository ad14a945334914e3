//! Solves linear equations over the integers, strides included.

use super::problem::{Equation, Problem};
use crate::ir::{Graph, Id, IntOp, Node, Var, ceil_div, gcd};
use crate::transform::build::mentions_any;
use crate::transform::product::factors;

/// A quotient with at most this many values is summed over, which keeps the reads affine: a
/// rotation becomes two shifts.
const FEW_QUOTIENTS: i64 = 3;
/// Solving one test of a stride can leave another, so there has to be an end.
const MOST_DIVISIONS: usize = 8;

/// `Σ coefficient × unknown + offset`, where the offset may be anything that is known, data too.
pub(super) struct Affine {
    pub terms: Vec<(Var, i64)>,
    pub offset: Id,
}

pub(super) fn as_affine(graph: &mut Graph, id: Id, unknowns: &[Var]) -> Option<Affine> {
    if !mentions_any(graph, id, unknowns) {
        let terms = Vec::new();
        return Some(Affine { terms, offset: id });
    }
    let (parts, constant) = match graph.node(id) {
        &Node::Var(var) => {
            let (terms, offset) = (vec![(var, 1)], graph.int(0));
            return Some(Affine { terms, offset });
        }
        Node::Linear(sum) => (sum.terms.clone(), sum.constant),
        // An offset from data may wrap. Subtracting it from both sides wraps alike.
        &Node::IntOp(IntOp::Add, a, b) => (vec![(a, 1), (b, 1)], 0),
        &Node::IntOp(IntOp::Sub, a, b) => (vec![(a, 1), (b, -1)], 0),
        _ => return None,
    };
    let (mut terms, mut offsets): (Vec<(Var, i64)>, _) = (Vec::new(), Vec::new());
    for (part, factor) in parts {
        let inner = as_affine(graph, part, unknowns)?;
        offsets.push((inner.offset, factor));
        for (var, coefficient) in inner.terms {
            let scaled = coefficient.checked_mul(factor)?;
            // Far from overflow, the solver's own arithmetic is exact.
            let reach = scaled.checked_mul(graph.extent(var))?;
            if reach.unsigned_abs() >= 1 << 56 || terms.iter().any(|term| term.0 == var) {
                return None;
            }
            terms.push((var, scaled));
        }
    }
    let offset = graph.linear(&offsets, constant);
    Some(Affine { terms, offset })
}

/// Takes one step that needs no new equation. False if there is none.
pub(super) fn step(graph: &mut Graph, problem: &mut Problem) -> bool {
    step_by_quotient(graph, problem)
        || solve_equations(graph, problem)
        || solve_wrap_around(graph, problem)
}

/// Solves the linear equations with the fewest unknowns, as many as share none. False if there is
/// no linear equation.
fn solve_equations(graph: &mut Graph, problem: &mut Problem) -> bool {
    let forms: Vec<Option<Affine>> = (problem.equations.iter())
        .map(|equation| as_affine(graph, equation.left, &problem.over))
        .collect();
    let Some(fewest) = forms.iter().flatten().map(|form| form.terms.len()).min() else {
        return false;
    };
    let mut solver = Solver::default();
    for (equation, form) in std::mem::take(&mut problem.equations)
        .into_iter()
        .zip(forms)
    {
        let is_free = |&(var, _): &(Var, i64)| !solver.involved.contains(&var);
        match form {
            Some(form) if form.terms.len() == fewest && form.terms.iter().all(is_free) => {
                let total = graph.sub(equation.right, form.offset);
                solver.solve(graph, problem, form.terms, total);
            }
            _ => problem.equations.push(equation),
        }
    }
    problem.substitute(graph, &solver.solved);
    let conditions = graph.all(solver.conditions);
    problem.require(graph, conditions);
    true
}

#[derive(Default)]
struct Solver {
    involved: Vec<Var>,
    solved: Vec<(Var, Id)>,
    conditions: Vec<Id>,
}

impl Solver {
    /// Solves `Σ terms == total`, taking out one unknown at a time until one is determined.
    fn solve(
        &mut self,
        graph: &mut Graph,
        problem: &mut Problem,
        mut terms: Vec<(Var, i64)>,
        mut total: Id,
    ) {
        self.involved.extend(terms.iter().map(|&(var, _)| var));
        if terms.iter().all(|&(_, coefficient)| coefficient < 0) {
            terms.iter_mut().for_each(|term| term.1 = -term.1);
            total = graph.scale(total, -1);
        }
        while terms.len() > 1 {
            let stride_without = |at: usize| {
                let others = terms.iter().enumerate().filter(|&(other, _)| other != at);
                others.fold(0, |stride, (_, term)| gcd(stride, term.1))
            };
            let terms_to_sum = |&at: &usize| {
                let ((var, coefficient), stride) = (terms[at], stride_without(at));
                let extent = graph.extent(var);
                let is_few = problem.quotients.contains(&var) && extent <= FEW_QUOTIENTS;
                let period = stride / gcd(stride, coefficient);
                let count = if is_few { 0 } else { (extent - 1) / period + 1 };
                // Of equals the later is solved for: it runs along memory, as the targets then do.
                (count, coefficient.abs(), var)
            };
            let at = (0..terms.len()).min_by_key(terms_to_sum).unwrap_or(0);
            let stride = stride_without(at);
            let (var, coefficient) = terms.remove(at);
            total = self.take_out(graph, problem, var, [stride, coefficient], total);
            terms.iter_mut().for_each(|term| term.1 /= stride);
        }
        let (var, coefficient) = terms[0];
        let signed = graph.scale(total, coefficient.signum());
        let value = self.divide_exactly(graph, signed, coefficient.abs());
        self.assign(graph, problem, var, value, &[]);
    }

    /// In `s·y + d·var == total`, restricts `var` to the values that leave a multiple of `s`, and
    /// returns `y`.
    fn take_out(
        &mut self,
        graph: &mut Graph,
        problem: &mut Problem,
        var: Var,
        [s, d]: [i64; 2],
        total: Id,
    ) -> Id {
        let common = gcd(s, d);
        let total = self.divide_exactly(graph, total, common);
        let (s, d) = (s / common, d / common);
        let (first, y_at_first) = match d {
            _ if s == 1 || (d.abs() > 1 && s.max(d.abs()) >= 1 << 31) => {
                let at = graph.var(var);
                let rest = graph.linear(&[(total, 1), (at, -d)], 0);
                return self.divide_exactly(graph, rest, s);
            }
            // s·y - var == total: the least y is total / s, rounded up.
            -1 => {
                let raised = graph.offset(total, s - 1);
                let remainder = graph.mod_by(raised, s);
                let first = graph.linear(&[(remainder, -1)], s - 1);
                (first, graph.div_by(raised, s))
            }
            // d·var ≡ total (mod s)
            _ => {
                let (quotient, remainder) = (graph.div_by(total, s), graph.mod_by(total, s));
                let scaled = graph.scale(remainder, inverse(d, s));
                let first = graph.mod_by(scaled, s);
                let excess = graph.linear(&[(remainder, 1), (first, -d)], 0);
                let carry = graph.div_by(excess, s);
                (first, graph.add(quotient, carry))
            }
        };
        let step = graph.new_var((graph.extent(var) - 1) / s + 1);
        let steps = graph.var(step);
        let value = graph.linear(&[(first, 1), (steps, s)], 0);
        self.assign(graph, problem, var, value, &[step]);
        graph.linear(&[(y_at_first, 1), (steps, -d)], 0)
    }

    fn divide_exactly(&mut self, graph: &mut Graph, x: Id, divisor: i64) -> Id {
        let remainder = graph.mod_by(x, divisor);
        self.conditions.push(graph.equals(remainder, 0));
        graph.div_by(x, divisor)
    }

    fn assign(
        &mut self,
        graph: &mut Graph,
        problem: &mut Problem,
        var: Var,
        value: Id,
        new_unknowns: &[Var],
    ) {
        // A quotient too: the conditions on its dividend may have been simplified by its range.
        self.conditions
            .push(graph.in_range(value, graph.extent(var)));
        self.solved.push((var, value));
        problem.replace_unknown(var, new_unknowns);
    }
}

/// The `x` in `0..modulus` with `value·x ≡ 1`, by Euclid's algorithm. The two are coprime.
fn inverse(value: i64, modulus: i64) -> i64 {
    let (mut older, mut newer) = ((modulus, 0), (value.rem_euclid(modulus), 1));
    while newer.0 != 0 {
        let times = older.0 / newer.0;
        (older, newer) = (
            newer,
            (older.0 - times * newer.0, older.1 - times * newer.1),
        );
    }
    i64::rem_euclid(older.1, modulus)
}

/// The dividend and the divisor, if `id` is a quotient or remainder that [`name_division`] can name.
pub(super) fn as_division(graph: &Graph, id: Id) -> Option<(Id, i64)> {
    let (x, divisor) =
        (graph.as_by_constant(IntOp::Div, id)).or_else(|| graph.as_by_constant(IntOp::Mod, id))?;
    let range = graph.range(x);
    let is_modest = |n: i64| n.unsigned_abs() < 1 << 52;
    [range.low, range.high, divisor]
        .into_iter()
        .all(is_modest)
        .then_some((x, divisor))
}

/// Gives `x / divisor` and `x % divisor` unknowns of their own, tied to `x` by a linear equation.
pub(super) fn name_division(graph: &mut Graph, problem: &mut Problem, x: Id, divisor: i64) {
    let range = graph.range(x);
    let least = range.low.div_euclid(divisor);
    let vars = [range.high.div_euclid(divisor) - least + 1, divisor].map(|n| graph.new_var(n));
    let [above_least, remainder] = vars.map(|var| graph.var(var));
    let quotient = graph.offset(above_least, least);
    let old = [graph.div_by(x, divisor), graph.mod_by(x, divisor)];
    problem.replace_nodes(graph, &[(old[0], quotient), (old[1], remainder)]);
    problem.equations.push(Equation {
        left: graph.linear(&[(x, 1), (quotient, -divisor), (remainder, -1)], 0),
        right: graph.int(0),
        size: 1,
    });
    problem.over.extend(vars);
    problem.quotients.push(vars[0]);
    problem.divisions += 1;
}

/// Solves an equation `(±y + rest) % m == t` for a `y` of at most `m` values, where `rest` varies:
/// `y = ±(t - rest) % m`. A sum over the quotient would read a circular stencil's taps three times
/// on each axis. False if there is no such equation.
fn solve_wrap_around(graph: &mut Graph, problem: &mut Problem) -> bool {
    let found = (0..problem.equations.len()).find_map(|at| {
        let left = problem.equations[at].left;
        graph.as_by_constant(IntOp::Mod, left)?;
        let (x, modulus) = as_division(graph, left)?;
        let form = as_affine(graph, x, &problem.over)?;
        let varies = form.terms.len() > 1 || graph.as_int(form.offset).is_none();
        let (var, sign) = (form.terms.into_iter()).max_by_key(|&(var, _)| graph.extent(var))?;
        let fits = sign.abs() == 1 && graph.extent(var) <= modulus;
        // Each target tests one value of `y`, which is a waste unless most have a source.
        (varies && fits && 2 * graph.extent(var) > modulus).then_some((at, x, modulus, var, sign))
    });
    let Some((at, x, modulus, var, sign)) = found else {
        return false;
    };
    let target = problem.equations.remove(at).right;
    let zero = graph.int(0);
    let rest = graph.substitute(x, &[(var, zero)]);
    let unwrapped = graph.linear(&[(target, sign), (rest, -sign)], 0);
    let value = graph.mod_by(unwrapped, modulus);
    problem.replace_unknown(var, &[]);
    problem.substitute(graph, &[(var, value)]);
    let exists = [
        graph.below(target, modulus),
        graph.below(value, graph.extent(var)),
    ];
    let exists = graph.all(exists);
    problem.require(graph, exists);
    true
}

/// The dividend and the divisor of a condition `x % divisor == k` with `x` linear in the unknowns.
pub(super) fn stride_test(graph: &mut Graph, problem: &Problem) -> Option<(Id, i64)> {
    if problem.divisions >= MOST_DIVISIONS {
        return None;
    }
    graph.conjuncts(problem.guard).into_iter().find_map(|id| {
        let Node::Equals(remainder, _) = *graph.node(id) else {
            return None;
        };
        graph.as_by_constant(IntOp::Mod, remainder)?;
        let (x, divisor) = as_division(graph, remainder)?;
        let form = as_affine(graph, x, &problem.over)?;
        let shortens = |&(var, k): &(Var, i64)| k % divisor != 0 && graph.extent(var) > 1;
        form.terms.iter().any(shortens).then_some((x, divisor))
    })
}

/// Under `x % s == k`, sums over `x / s` in place of an unknown of `x` that takes more values. The
/// adjoint of a transposed convolution is then a strided one. False if there is no such unknown.
fn step_by_quotient(graph: &mut Graph, problem: &mut Problem) -> bool {
    let used = graph.reachable(&[problem.lefts(), vec![problem.value]].concat());
    let found = graph.conjuncts(problem.guard).into_iter().find_map(|id| {
        let Node::Equals(remainder, k) = *graph.node(id) else {
            return None;
        };
        graph.as_by_constant(IntOp::Mod, remainder)?;
        let (x, s) = as_division(graph, remainder)?;
        let range = graph.range(x);
        let least = (range.low - k + s - 1).div_euclid(s);
        let count = (range.high - k).div_euclid(s) - least + 1;
        let terms = as_affine(graph, x, &problem.over)?.terms;
        let is_longer = |&(var, sign): &(Var, i64)| {
            let is_plain = sign.abs() == 1 && !problem.quotients.contains(&var);
            // Stepping through the unknown by the stride is the other way.
            let steps = ceil_div(graph.extent(var), s);
            is_plain && (1..graph.extent(var)).contains(&count) && count / 2 <= steps
        };
        let (var, sign) = terms.into_iter().find(is_longer)?;
        let is_used = used.contains(&graph.div_by(x, s)) && graph.is_known_at_launch(x);
        is_used.then_some((x, s, s * least + k, count, var, sign))
    });
    let Some((x, s, first, count, var, sign)) = found else {
        return false;
    };
    let quotient = graph.new_var(count);
    let [old, new] = [var, quotient].map(|var| graph.var(var));
    let value = graph.linear(&[(new, sign * s), (x, -sign), (old, 1)], sign * first);
    if graph.mentions(value, var) {
        return false;
    }
    problem.replace_unknown(var, &[quotient]);
    problem.substitute(graph, &[(var, value)]);
    let inside = graph.in_range(value, graph.extent(var));
    problem.require(graph, inside);
    // Padding gives the quotient values at which a read has no element.
    for factor in factors(graph, problem.value) {
        if let (Node::Load(tensor, index), false) = (graph.node(factor.id).clone(), factor.divides)
        {
            let inside = graph.in_bounds(tensor, &index);
            let mut bounds = graph.conjuncts(inside);
            bounds.retain(|&id| graph.free_vars(id) == [quotient] && !graph.reads_data(id));
            let bounds = graph.all(bounds);
            problem.require(graph, bounds);
        }
    }
    true
}
