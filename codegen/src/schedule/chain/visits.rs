//! Which steps of the columns a tile of rows must visit, where a mask decides that.
//!
//! The mask seldom depends on all variables, so looking at each of its values once costs little.

use super::Shape;
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, ReduceOp, Var, ceil_div};
use crate::schedule::product::Order;
use crate::transform::chain::Chain;

#[derive(Clone, Copy, Debug)]
pub struct Visits {
    pub tile: Var,
    pub visit: Var,
    /// Of the batch and the tile.
    pub count: Id,
    /// Twice the number of the visit's step, plus 1 if the mask holds throughout it.
    pub entry: Id,
}

impl Visits {
    pub fn of(g: &mut Graph, chain: &Chain, shape: &Shape) -> Visits {
        let (order, columns) = (Order::of(g, &chain.rows), g.extent(chain.column()));
        let steps = ceil_div(columns, shape.step());
        let tiles = ceil_div(order.size(), shape.rows);
        let [tile, row, step, column] =
            [tiles, shape.rows, steps, shape.step()].map(|extent| g.new_var(extent));
        let [of_row, of_column] =
            [([tile, row], order.size()), ([step, column], columns)].map(|(vars, size)| {
                let position = g.flatten_vars(&vars);
                g.with_constant(IntOp::Min, position, size - 1)
            });
        let pairs = [order.at(g, of_row), vec![(chain.column(), of_column)]].concat();
        let (counts, fails) = (chain.counts(g), g.not(chain.mask));
        let [counts, fails] = [counts, fails].map(|condition| {
            let condition = g.substitute(condition, &pairs);
            let flag = flag(g, condition);
            let anywhere = g.reduce_all(
                ReduceOp::Max,
                &[chain.laps(), &[row, column]].concat(),
                flag,
            );
            stored(g, "tiles", anywhere, step)
        });
        let so_far = {
            let earlier = g.new_var(steps);
            let [at, own] = [earlier, step].map(|var| g.var(var));
            let (has_come, counts) = (
                g.compare(Comparison::LessOrEqual, at, own),
                g.substitute(counts, &[(step, at)]),
            );
            let term = g.guarded(has_come, counts);
            let sum = g.reduce_all(ReduceOp::Sum, &[earlier], term);
            stored(g, "visits so far", sum, step)
        };
        // The first step by which there have been more visits than this one's number.
        let visit = g.new_var(steps);
        let [number, at] = [visit, step].map(|var| g.var(var));
        let is_later = g.compare(Comparison::Less, number, so_far);
        let (own, none) = (g.linear(&[(at, 2), (fails, -1)], 1), g.int(2 * steps - 1));
        let term = g.select(is_later, own, none);
        let entry = g.reduce_all(ReduceOp::Min, &[step], term);
        let last = g.int(steps - 1);
        Visits {
            tile,
            visit,
            count: g.substitute(so_far, &[(step, last)]),
            entry: stored(g, "visits", entry, visit),
        }
    }
}

fn flag(g: &mut Graph, condition: Id) -> Id {
    let one = g.int(1);
    g.guarded(condition, one)
}

/// A read of a new map of `value`, in which `last` runs fastest.
fn stored(g: &mut Graph, name: &str, value: Id, last: Var) -> Id {
    let mut vars = g.free_vars(value).to_vec();
    vars.sort_by_key(|&var| var == last);
    let axes = vars.iter().map(|&var| vec![var]).collect();
    let map = g.new_map(name, DType::I32, axes, value);
    let index = Vec::from_iter(vars.iter().map(|&var| g.var(var)));
    g.load(map, &index)
}
