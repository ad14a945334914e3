//! Cuts a scan into stages whose walks run side by side, as the lanes of a tile.

use opforge_codegen::ir::{Graph, Node, Var};
use opforge_codegen::transform::scan::Scan;

/// With fewer rows than this, dispatching a step costs more than taking it.
const FEW_ROWS: i64 = 32;
/// The chunks of a row, if it is long enough for that.
const CHUNKS: i64 = 256;
/// These are odd multiples of a cache line, so that the lanes of a tile spread over the cache's sets.
const SHORTEST_CHUNK: i64 = 48;
const LONGEST_CHUNK: i64 = 1040;
/// The most terms that are added up in a row.
const LONGEST_SUM: i64 = 4096;

/// Scans with no guard, that together do what `scan` does. No row's index falls as its variables rise.
pub fn pieces(graph: &mut Graph, scan: Scan) -> Vec<Scan> {
    let (rows, steps) = (graph.points(&scan.rows()), graph.extent(scan.position));
    let is_idle = rows < FEW_ROWS && steps >= 16 * SHORTEST_CHUNK;
    let length = (steps / CHUNKS / 32 * 32 + 16).clamp(SHORTEST_CHUNK, LONGEST_CHUNK);
    let wants_cut = is_idle || scan.adds_reals(graph) && steps > LONGEST_SUM;
    let Some(cut) = wants_cut.then(|| scan.cut(graph, length)).flatten() else {
        return vec![scan];
    };
    let chunk = cut.rows().into_iter().find(|var| !scan.vars.contains(var));
    let chunk = chunk.expect("a cut scan has a variable for its chunks");
    let is_falling = cut.index.iter().any(|&at| {
        let own = |&(term, k): &(_, i64)| k < 0 && *graph.node(term) == Node::Var(chunk);
        graph.as_linear(at).terms.iter().any(own)
    });
    let (whole, left) = (steps / length, steps % length);
    let mut piece = |first: i64, count: i64, length: i64| {
        let [number, position] = [count, length].map(|extent| graph.new_var(extent));
        let (at, step) = (graph.var(number), graph.var(position));
        let at = match is_falling {
            true => graph.linear(&[(at, -1)], first + count - 1),
            false => graph.offset(at, first),
        };
        let pairs = vec![(chunk, at), (cut.position, step)];
        let renamed = |&var: &Var| match var {
            _ if var == chunk => number,
            _ if var == cut.position => position,
            _ => var,
        };
        Scan {
            tensor: cut.tensor,
            vars: cut.vars.iter().map(renamed).collect(),
            position,
            across: None,
            guard: scan.guard,
            index: graph.substitute_all(&cut.index, pairs.clone()),
            value: graph.substitute(cut.value, &pairs),
        }
    };
    let sizes = [(0, whole, length), (whole, 1, left)]
        .into_iter()
        .filter(|size| size.2 > 0);
    sizes
        .map(|(first, count, length)| piece(first, count, length))
        .collect()
}
