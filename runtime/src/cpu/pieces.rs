//! Cuts a map where an index decides between two formulas, since a tile would compute both.

use opforge_codegen::ir::{Graph, Id, Node, Var};

/// With fewer points, a further stage costs more than it spares.
const FEWEST_POINTS: i64 = 1 << 14;
/// No piece has fewer values of the variable than this, times what lies within one value.
const NARROWEST: i64 = 32;
const MOST_CUTS: usize = 3;

/// Its variables, and what the map's own are in terms of those.
type Piece = (Vec<Var>, Vec<(Var, Id)>);

pub fn of(graph: &mut Graph, vars: &[Var], value: Id) -> Vec<Piece> {
    let is_large = graph.points(vars) >= FEWEST_POINTS && !graph.has_lengths(value);
    let nodes = graph.reachable(&[value]);
    let cuts_of = |place: usize| {
        let mut ends = vec![0, graph.extent(vars[place])];
        let is_own = |x: Id| *graph.node(x) == Node::Var(vars[place]);
        for &id in &nodes {
            match *graph.node(id) {
                Node::AtLeast(x, bound) if is_own(x) => ends.push(bound),
                Node::Equals(x, value) if is_own(x) => ends.extend([value, value + 1]),
                _ => {}
            }
        }
        // A reduction that is the same all along the variable is then computed only where it is used.
        let repeats = |&id: &Id| graph.as_fold(id).is_some() && !graph.mentions(id, vars[place]);
        let narrowest = if nodes.iter().any(repeats) {
            1
        } else {
            NARROWEST
        };
        ends.sort_unstable();
        ends.dedup();
        let is_wide = |pair: &[i64]| {
            (pair[1] - pair[0]).saturating_mul(graph.points(&vars[place + 1..])) >= narrowest
        };
        ((3..=MOST_CUTS + 2).contains(&ends.len()) && ends.windows(2).all(is_wide))
            .then_some((place, ends))
    };
    let Some((place, ends)) = (0..vars.len()).rev().filter(|_| is_large).find_map(cuts_of) else {
        return vec![(vars.to_vec(), Vec::new())];
    };
    let piece = |pair: &[i64]| {
        let mut own = vars.to_vec();
        own[place] = graph.new_var(pair[1] - pair[0]);
        let within = graph.var(own[place]);
        (own, vec![(vars[place], graph.offset(within, pair[0]))])
    };
    ends.windows(2).map(piece).collect()
}
