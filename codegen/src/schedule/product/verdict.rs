//! Whether a product runs in tiles, or in loops like any other map. The cost model rates both.

use crate::ir::{Graph, Program, Source, TensorId};
use crate::schedule::choose::{Winners, choose};
use crate::schedule::fuse::{LongRows, Work, fuse};
use crate::schedule::{Memory, Request, cost};

/// Rating the loops takes a search. It is skipped where tiles are within this factor of the least
/// time that any loops could take, which those that share little between threads do not approach.
const NEAR_ENOUGH: f64 = 2.0;

/// A map as tiles.
pub struct Offer {
    pub cycles: f64,
    pub multiply_adds: f64,
    /// Its least traffic.
    pub bytes: f64,
}

pub fn tiles_win(
    graph: &Graph,
    memory: &Memory,
    tensor: TensorId,
    offer: &Offer,
    request: &Request,
) -> bool {
    if request.choice.is_some() {
        return true;
    }
    let least = cost::least_in_loops(offer.multiply_adds, offer.bytes, request.target);
    offer.cycles <= NEAR_ENOUGH * least
        || in_loops(graph, memory, tensor, request).is_none_or(|cycles| offer.cycles < cycles)
}

/// The time of the kernels that the map would have by itself.
fn in_loops(graph: &Graph, memory: &Memory, tensor: TensorId, request: &Request) -> Option<f64> {
    let (mut graph, mut memory) = (graph.clone(), memory.clone());
    for producer in graph.producers(tensor) {
        graph.redefine(producer, Source::Input(0));
    }
    let mut program = Program::new(graph, vec![tensor]);
    // The two order their sums differently, so the verdict must not depend on `generic`.
    let request = Request {
        generic: false,
        ..request.clone()
    };
    let works = fuse(
        &mut program,
        &mut memory,
        request.target,
        &Default::default(),
        LongRows::OnChip,
    );
    program.graph.share();
    let winners = &mut Winners::default();
    let cycles = |work: Work| match work {
        Work::Group(group) => Some(
            choose(&program.graph, &memory, &group, &request, winners)?
                .rating
                .cycles,
        ),
        Work::Whole(_) => None,
    };
    works.into_iter().map(cycles).sum()
}
