//! Solves equations in which a launch's length is a divisor or a stride.

use super::affine::as_affine;
use super::problem::{Equation, Problem};
use crate::ir::{Comparison, Graph, Id, IntOp, Interval, Node, Var};

/// Takes one step towards linear equations. False if there is none.
pub(super) fn step(graph: &mut Graph, problem: &mut Problem) -> bool {
    problem.lefts().iter().any(|&left| graph.has_lengths(left))
        && (solve_wrap_around(graph, problem)
            || split_an_unknown(graph, problem)
            || split_an_equation(graph, problem))
}

/// The dividend and the divisor of a quotient or a remainder by a positive length.
fn as_division(graph: &Graph, op: IntOp, id: Id) -> Option<(Id, Id)> {
    match *graph.node(id) {
        Node::IntOp(found, x, by)
            if found == op && graph.is_length(by) && graph.range(by).low > 0 =>
        {
            Some((x, by))
        }
        _ => None,
    }
}

fn length_of(graph: &mut Graph, problem: &Problem, var: Var) -> Option<Id> {
    graph.limit(problem.guard, var, &|_| false)
}

/// `(±y + rest) % m == t`, for `y < m`, gives `y = ±(t - rest) % m`.
fn solve_wrap_around(graph: &mut Graph, problem: &mut Problem) -> bool {
    let found = (0..problem.equations.len()).find_map(|at| {
        let (x, modulus) = as_division(graph, IntOp::Mod, problem.equations[at].left)?;
        let is_modest = graph.range(x).within(Interval::new(-(1 << 62), 1 << 62));
        let mut terms = as_affine(graph, x, &problem.over)?.terms.into_iter();
        let (var, sign) = terms.find(|&(var, sign)| {
            is_modest && sign.abs() == 1 && length_of(graph, problem, var) == Some(modulus)
        })?;
        Some((at, x, modulus, var, sign))
    });
    let Some((at, x, modulus, var, sign)) = found else {
        return false;
    };
    let (target, zero) = (problem.equations.remove(at).right, graph.int(0));
    let rest = graph.substitute(x, &[(var, zero)]);
    let unwrapped = graph.linear(&[(target, sign), (rest, -sign)], 0);
    let value = graph.int_op(IntOp::Mod, unwrapped, modulus);
    problem.replace_unknown(var, &[]);
    problem.substitute(graph, &[(var, value)]);
    let exists = graph.compare(Comparison::Less, target, modulus);
    problem.require(graph, exists);
    true
}

/// Replaces an unknown that an index divides by a length with its quotient and its remainder.
fn split_an_unknown(graph: &mut Graph, problem: &mut Problem) -> bool {
    let found = graph
        .reachable(&problem.lefts())
        .into_iter()
        .find_map(|id| {
            let (x, by) =
                as_division(graph, IntOp::Div, id).or(as_division(graph, IntOp::Mod, id))?;
            match *graph.node(x) {
                Node::Var(var) if problem.over.contains(&var) => Some((var, x, by)),
                _ => None,
            }
        });
    let Some((var, x, by)) = found else {
        return false;
    };
    let (extent, Interval { low, high }) = (graph.extent(var), graph.range(by));
    let vars = [(extent - 1) / low + 1, high].map(|extent| graph.new_var(extent));
    let parts = vars.map(|var| graph.var(var));
    let old = [IntOp::Div, IntOp::Mod].map(|op| graph.int_op(op, x, by));
    problem.replace_nodes(graph, &[(old[0], parts[0]), (old[1], parts[1])]);
    let whole = graph.flatten_by(&parts, &[by, by]);
    problem.replace_unknown(var, &vars);
    problem.substitute(graph, &[(var, whole)]);
    let exists = [
        graph.compare(Comparison::Less, parts[1], by),
        graph.below(whole, extent),
    ];
    let exists = graph.all(exists);
    problem.require(graph, exists);
    true
}

/// `y·w + x == t`, for `x < w`, is `y == t / w` and `x == t % w`.
fn split_an_equation(graph: &mut Graph, problem: &mut Problem) -> bool {
    for at in 0..problem.equations.len() {
        let Equation { left, right, .. } = problem.equations[at];
        let [first, second] = problem.unknowns_in(graph, &[left])[..] else {
            continue;
        };
        for vars in [[first, second], [second, first]] {
            let width = length_of(graph, problem, vars[1]);
            let Some(width) = width.filter(|&width| graph.range(width).low > 0) else {
                continue;
            };
            let [y, x] = vars.map(|var| graph.var(var));
            let spellings = [
                graph.times(y, width),
                graph.mul(y, width),
                graph.mul(width, y),
            ];
            if spellings.contains(&graph.sub(left, x)) {
                let parts = graph.unflatten_by(right, &[width, width]);
                let equations = [y, x].into_iter().zip(parts).map(|(left, right)| Equation {
                    left,
                    right,
                    size: graph.range(right).high + 1,
                });
                problem.equations.splice(at..=at, equations);
                return true;
            }
        }
    }
    false
}
