//! How memory accesses move as index variables do.

use crate::ir::{Graph, Id, IntOp, Node, TensorId, Var, gcd};
use crate::schedule::Memory;
use crate::transform::SHORTEST_DIAGONAL;

/// The slope given to an index that comes from data.
const SCATTERED: f64 = 1024.0;
/// Divisors up to this make an index periodic; larger ones split an axis.
const LONGEST_PERIOD: i64 = 8;

/// A load or a store.
#[derive(Clone, Debug)]
pub struct Access {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    strides: Vec<i64>,
    /// The bytes that the tensor covers, which a broadcast makes fewer than its elements take.
    pub bytes: i64,
    pub element_bytes: i64,
}

impl Access {
    pub fn new(graph: &Graph, memory: &Memory, tensor: TensorId, index: &[Id]) -> Access {
        let definition = graph.tensor(tensor);
        let element_bytes = definition.dtype.size() as i64;
        let elements = definition.elements().min(memory.span(graph, tensor));
        Access {
            tensor,
            index: index.to_vec(),
            strides: memory.layout(graph, tensor).strides,
            bytes: elements.saturating_mul(element_bytes),
            element_bytes,
        }
    }

    /// Every load under `roots`, those from the largest tensors first, and of those the ones that look nothing up.
    pub fn loads(graph: &Graph, memory: &Memory, roots: &[Id]) -> Vec<Access> {
        let load = |id: Id| match graph.node(id) {
            Node::Load(tensor, index) => Some(Access::new(graph, memory, *tensor, index)),
            _ => None,
        };
        let mut loads: Vec<Access> = graph
            .reachable(roots)
            .into_iter()
            .filter_map(load)
            .collect();
        let looks_up = |load: &Access| load.index.iter().any(|&at| !graph.is_known_at_launch(at));
        loads.sort_by_key(|load| (std::cmp::Reverse(load.bytes), looks_up(load)));
        loads
    }

    /// About how many elements apart two accesses are whose `var` differs by one.
    pub fn stride(&self, graph: &Graph, var: Var) -> f64 {
        if let Some(stride) = self.diagonal_stride(graph, var) {
            return stride;
        }
        let axes = self.index.iter().zip(&self.strides);
        let moves = axes.map(|(&at, &stride)| slope(graph, at, var, 0) * stride as f64);
        // Where a variable is split over axes, most of its steps move only the nearest one.
        let moving = moves.filter(|&step| step > 0.0);
        moving.min_by(f64::total_cmp).unwrap_or(0.0)
    }

    /// Whether any of `vars` moves it.
    pub fn moves_with(&self, graph: &Graph, vars: &[Var]) -> bool {
        vars.iter().any(|&var| self.stride(graph, var) > 0.0)
    }

    /// The stride of a long variable that moves several axes with each of its steps.
    fn diagonal_stride(&self, graph: &Graph, var: Var) -> Option<f64> {
        let moved =
            || (self.index.iter().zip(&self.strides)).filter(|axis| graph.mentions(*axis.0, var));
        (graph.extent(var) >= SHORTEST_DIAGONAL && moved().count() > 1).then_some(())?;
        let step = |(&at, &stride): (&Id, &i64)| {
            let mut terms = graph.as_linear(at).terms;
            terms.retain(|term| graph.mentions(term.0, var));
            match terms[..] {
                [(term, k)] if *graph.node(term) == Node::Var(var) => {
                    Some(k as f64 * stride as f64)
                }
                _ => None,
            }
        };
        moved().map(step).sum::<Option<f64>>().map(f64::abs)
    }

    /// Whether `var` shares an axis with another variable, as a window's tap does.
    pub fn slides(&self, graph: &Graph, var: Var) -> bool {
        self.index.iter().any(|&at| {
            let others = graph.free_vars(at).iter().filter(|&&other| other != var);
            let overlaps = |&other: &Var| {
                let (own, theirs) = (slope(graph, at, var, 0), slope(graph, at, other, 0));
                let reach = |step: f64, var: Var| {
                    (step * graph.extent(var) as f64).min(sweep(graph, at, var) + step)
                };
                own < reach(theirs, other) && theirs < reach(own, var)
            };
            graph.mentions(at, var) && others.clone().any(overlaps)
        })
    }

    /// `vars`, with those that move this access least last. Those that leave it still come first.
    pub fn order(&self, graph: &Graph, vars: &[Var]) -> Vec<Var> {
        let rank = |&var: &Var| match self.stride(graph, var) {
            0.0 => f64::INFINITY,
            stride => stride,
        };
        let mut ordered = vars.to_vec();
        ordered.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
        ordered
    }
}

/// How far the terms of a sum that mention `var` can move it.
fn sweep(graph: &Graph, at: Id, var: Var) -> f64 {
    let terms = graph
        .as_linear(at)
        .terms
        .into_iter()
        .filter(|term| graph.mentions(term.0, var));
    let width = |id: Id| graph.range(id).high as f64 - graph.range(id).low as f64;
    terms.map(|(term, k)| width(term) * (k as f64).abs()).sum()
}

/// The typical size of the change in an integer for each step of `var`.
fn slope(graph: &Graph, id: Id, var: Var, depth: usize) -> f64 {
    if !graph.mentions(id, var) {
        return 0.0;
    }
    let of = |operand: Id| slope(graph, operand, var, depth + 1);
    match *graph.node(id) {
        // Shared operands make a deep walk exponential.
        _ if depth > 8 => 1.0,
        Node::Linear(ref sum) => {
            let terms = sum.terms.iter();
            let moves = terms.map(|&(term, k)| of(term) * (k as f64).abs());
            moves.fold(0.0, f64::max)
        }
        Node::IntOp(IntOp::Div, x, divisor) => match graph.as_int(divisor) {
            // Within a long run the quotient stands still, and a remainder elsewhere moves.
            Some(divisor) => of(x) / (divisor as f64).abs(),
            None => of(x),
        },
        Node::IntOp(_, a, b) | Node::Select(_, a, b) => of(a).max(of(b)),
        Node::Wrap(_, x) => of(x),
        Node::Load(..) | Node::Fold(..) => SCATTERED,
        Node::ToInt(x) if graph.reads_data(x) => 2.0,
        _ => 1.0,
    }
}

/// The shortest run of `var` after which every small division of it has moved by a whole number.
pub fn period(graph: &Graph, nodes: &[Id], var: Var) -> i64 {
    let mut period = 1;
    for &id in nodes {
        let division = graph.as_by_constant(IntOp::Div, id);
        if let Some((x, divisor)) = division.or(graph.as_by_constant(IntOp::Mod, id))
            && graph.mentions(x, var)
            && divisor <= LONGEST_PERIOD
        {
            let both = period / gcd(period, divisor) * divisor;
            period = if both <= LONGEST_PERIOD { both } else { period };
        }
    }
    period
}
