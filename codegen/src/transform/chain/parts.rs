//! The parts of a chain's terms, by what they vary with.

use super::Chain;
use crate::ir::{Graph, Id, Var};

#[derive(Clone, Copy, PartialEq)]
pub enum Varies {
    Row,
    Column,
    Element,
}

pub fn varies(graph: &Graph, chain: &Chain, id: Id) -> Varies {
    let mentions = |vars: &[Var]| vars.iter().any(|&var| graph.mentions(id, var));
    let has_sums = || {
        graph
            .reachable(&[id])
            .iter()
            .any(|&id| graph.as_fold(id).is_some())
    };
    match mentions(&chain.columns) {
        false => Varies::Row,
        true if mentions(&chain.rows) || has_sums() => Varies::Element,
        true => Varies::Column,
    }
}

/// The largest parts of the terms that vary with a row or a column alone, or all nodes above those.
pub fn parts(graph: &Graph, chain: &Chain, wanted: Varies) -> Vec<Id> {
    let mut pending = Vec::from_iter(chain.reductions.iter().map(|each| each.term));
    let (mut seen, mut found) = (Vec::new(), Vec::new());
    while let Some(id) = pending.pop() {
        if seen.contains(&id) || graph.as_fold(id).is_some() {
            continue;
        }
        seen.push(id);
        let own = varies(graph, chain, id);
        found.extend((own == wanted).then_some(id));
        if own == Varies::Element {
            pending.extend(graph.node(id).operands());
        }
    }
    found
}
