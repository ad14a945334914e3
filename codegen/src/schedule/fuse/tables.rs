//! Looking up costly functions of an index, such as a positional encoding's frequencies.

use super::{Fuser, Stage};
use crate::ir::{Graph, Id, Node, RealOp, Source, Unary};

const LONGEST_TABLE: i64 = 4096;
/// How many elements must use each entry, for the table to be worth making and copying.
const LEAST_USES: i64 = 1024;

fn is_costly(graph: &Graph, id: Id) -> bool {
    use Unary::{Abs, Ceil, Detach, Floor, Neg, Round, RoundTiesEven, Sqrt};
    match graph.node(id) {
        Node::Unary(Abs | Ceil | Detach | Floor | Neg | Round | RoundTiesEven | Sqrt, _) => false,
        node => matches!(
            node,
            Node::Unary(..) | Node::RealOp(RealOp::Pow | RealOp::Atan2, ..)
        ),
    }
}

impl Fuser<'_> {
    pub(super) fn tabulate_costly_constants(&mut self, mut stage: Stage) {
        let graph = &mut self.program.graph;
        // What decides an index or a branch must be the same in every kernel that computes it.
        let nodes = graph.reachable(&[stage.value]).into_iter();
        let deciders = nodes.filter(|&id| !is_costly(graph, id));
        let deciding: Vec<Id> = deciders.flat_map(|id| graph.jumps_on(id)).collect();
        let deciding = graph.reachable(&deciding);
        let longest = LONGEST_TABLE.min(graph.points(&stage.vars) / LEAST_USES);
        let value = graph.rewrite(&[stage.value], |graph, id| {
            let vars = graph.free_vars(id).to_vec();
            let wanted = is_costly(graph, id)
                && !graph.reads_data(id)
                && deciding.binary_search(&id).is_err();
            if !wanted || !(2..=longest).contains(&graph.points(&vars)) {
                return id;
            }
            let Some(entries) = graph.tabulate(&vars, id) else {
                return id;
            };
            let entries = Source::Table(entries.into());
            let shape = vec![graph.points(&vars)];
            let table = graph.new_tensor("table", graph.precision(), shape, entries);
            let position = graph.flatten_vars(&vars);
            graph.load(table, &[position])
        });
        self.redefine(&mut stage, value[0]);
    }
}
