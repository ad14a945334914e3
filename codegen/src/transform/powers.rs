//! Turns small whole powers into products.
//!
//! Negative ones wait until after differentiation: the slope of `1 / x²` would pass through `x⁻⁴`.

use super::build::{rewrite_program, times};
use crate::ir::{Comparison, Graph, Id, Node, Program, RealOp, Unary};

/// `powi(-16)`, and its first few derivatives.
const LOWEST: f64 = -20.0;
/// Brings the square of any real whose reciprocal is not zero back into range.
const SHRINK: f64 = 1.0 / (1_u128 << 64) as f64;

pub(super) fn expand_powers(program: &mut Program) {
    rewrite_program(program, |graph, id| {
        let Node::RealOp(RealOp::Pow, base, exponent) = *graph.node(id) else {
            return id;
        };
        match graph.as_real(exponent) {
            Some(power @ (0.0 | 1.0 | 2.0 | 3.0)) => graph.whole_power(base, power as u32),
            Some(power @ LOWEST..0.0) if power.fract() == 0.0 => {
                inverse_power(graph, base, -power as u32)
            }
            _ => id,
        }
    });
}

/// `1 / xⁿ = s / (s · xᵃ · xᵇ)`, where `s` keeps `xⁿ` from overflowing while the result is not zero.
fn inverse_power(graph: &mut Graph, x: Id, n: u32) -> Id {
    let one = graph.real(1.0);
    if n == 1 {
        return graph.real_op(RealOp::Div, one, x);
    }
    let (size, shrink) = (graph.unary(Unary::Abs, x), graph.real(SHRINK));
    let is_large = graph.compare(Comparison::Less, one, size);
    let scale = graph.select(is_large, shrink, one);
    let halves = [n / 2, n - n / 2].map(|power| graph.whole_power(x, power));
    let scaled = (halves.into_iter()).fold(scale, |product, half| times(graph, product, half));
    graph.real_op(RealOp::Div, scale, scaled)
}
