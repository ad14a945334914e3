//! Evaluating an expression at every point of its variables, while planning.

use rustc_hash::FxHashMap;

use super::{Graph, Id, Node, Value, Var, work};

impl Graph {
    /// The value of an expression at each point of `vars`, the last fastest. `None` if it depends on
    /// anything else or holds a reduction, or if the op has used up its allowance for tables.
    pub fn tabulate(&self, vars: &[Var], expression: Id) -> Option<Vec<Value>> {
        let order = self.reachable(&[expression]);
        let is_unknown = |&id: &Id| match self.node(id) {
            Node::Var(var) => !vars.contains(var),
            node => matches!(node, Node::Fold(..)) || self.reads_data(id),
        };
        if order.iter().any(is_unknown) {
            return None;
        }
        let slots: FxHashMap<Id, usize> = order.iter().copied().zip(0..).collect();
        // For each variable, the nodes to compute again when it steps and the faster ones restart.
        let stale_after = |place: usize| -> Vec<usize> {
            let varies = |&id: &Id| vars[place..].iter().any(|&var| self.mentions(id, var));
            (0..order.len()).filter(|&at| varies(&order[at])).collect()
        };
        let stale: Vec<Vec<usize>> = (0..vars.len()).map(stale_after).collect();
        let points = self.points(vars) as u64;
        let per_point = 1 + stale.last().map_or(0, Vec::len) as u64;
        if !work::afford_table(points.saturating_mul(per_point)) {
            return None;
        }

        let everything: Vec<usize> = (0..order.len()).collect();
        let (mut point, mut changed) = (vec![0; vars.len()], &everything);
        let mut values = vec![Value::Int(0); order.len()];
        let mut table = Vec::with_capacity(points as usize);
        for _ in 0..points {
            for &slot in changed {
                values[slot] = match self.node(order[slot]) {
                    Node::Var(var) => Value::Int(point[vars.iter().position(|own| own == var)?]),
                    _ => self.apply(order[slot], |operand| values[slots[&operand]])?,
                };
            }
            table.push(values[order.len() - 1]);
            for place in (0..vars.len()).rev() {
                (point[place], changed) = (point[place] + 1, &stale[place]);
                if point[place] < self.extent(vars[place]) {
                    break;
                }
                point[place] = 0;
            }
        }
        Some(table)
    }
}
