//! Reading the factors of a product of reals as 8-bit numbers, with a scale for each run of terms.

use super::fits;
use crate::DType;
use crate::ir::{Graph, Id, Node, Var, ceil_div};
use crate::transform::build::unflatten_vars;
use crate::transform::product::{Factor, multiply, take_factors};

/// The terms for which a scale must last: those of one step of a kernel.
const RUN: i64 = 128;

/// `Σ (a · s) (b · t) = Σ over runs of s · t · Σ a · b`
pub struct Bytewise {
    /// Both are 8-bit floats, or both are integers of one 8-bit type.
    pub factors: [Id; 2],
    /// Constant along each run of the summed variables, in their order.
    pub scale: Id,
}

impl Bytewise {
    pub fn of(graph: &mut Graph, factors: [Id; 2], summed: &[Var]) -> Option<Bytewise> {
        let [number, within] = [ceil_div(graph.points(summed), RUN), RUN].map(|n| graph.new_var(n));
        let position = graph.flatten_vars(&[number, within]);
        let pairs = unflatten_vars(graph, summed, position);
        let is_scale = |graph: &mut Graph, factor: Factor| {
            let in_runs = graph.substitute(factor.id, &pairs);
            !graph.mentions(in_runs, within)
        };
        let mut scale = graph.real(1.0);
        let factors = factors.map(|factor| {
            let (guard, value) = graph.as_guarded(factor);
            let (rest, scales) = take_factors(graph, value, is_scale);
            scale = multiply(graph, scale, &scales);
            match *graph.node(rest) {
                Node::ToReal(integer) => graph.guarded(guard, integer),
                _ => graph.guarded(guard, rest),
            }
        });
        let is_of = |id: Id, dtypes: &[DType]| dtypes.iter().any(|&dtype| fits(graph, id, dtype));
        let kinds: [&[DType]; 3] = [&[DType::I8], &[DType::U8], &[DType::F8E4M3, DType::F8E5M2]];
        let are_bytes = (kinds.iter()).any(|kind| factors.iter().all(|&id| is_of(id, kind)));
        are_bytes.then_some(Bytewise { factors, scale })
    }
}
