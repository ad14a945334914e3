//! The steps of a fold that finds an extremum and its place.

use super::Lowering;
use super::reduce::State;
use crate::ir::{Comparison, Fold, Graph, Id, ReduceOp, Var};

/// The values of a fold's variables at one term, and whether there is such a term.
pub type Term = (Vec<(Var, Id)>, Id);

impl Lowering<'_> {
    /// Several steps of a winner. Through a run of terms whose places are known to fall, it goes
    /// with no test of a place, which halves the instructions.
    pub(super) fn contest(
        &mut self,
        g: &mut Graph,
        fold: &Fold,
        op: ReduceOp,
        terms: Vec<Term>,
        mut so_far: State,
    ) -> State {
        let idle = g.first_state(fold);
        let mut pairs = Vec::new();
        for (point, valid) in terms.into_iter().rev() {
            if self.over_budget(g) {
                return so_far;
            }
            pairs.push((self.at(&point, |this| this.values(g, &fold.body)), valid));
        }
        let origin = count_from_first(g, &mut pairs);
        // The winner of each run, and the place at which the last run starts.
        let (mut runs, mut start): (Vec<State>, _) = (Vec::new(), None);
        for (term, valid) in pairs {
            let later = start.replace(term[1]);
            let is_before = later.map(|later| g.compare(Comparison::Less, term[1], later));
            match runs.last_mut() {
                Some(best) if is_before.and_then(|id| g.as_bool(id)) == Some(true) => {
                    let wins = g.wins_from_before(op, term[0], best[0]);
                    let wins = g.and(wins, valid);
                    *best = g.select_state(wins, &term, best);
                }
                _ => runs.push(g.select_state(valid, &term, &idle)),
            }
        }
        for best in runs.iter().rev() {
            let best = [best[0], g.add(best[1], origin)];
            so_far = g.combine(fold, &so_far, &best);
        }
        so_far
    }
}

/// Makes the places of a winner's terms, the last first, count from an origin, which it gives. Windows
/// that have a row in common then share its contest.
fn count_from_first(g: &mut Graph, pairs: &mut [(State, Id)]) -> Id {
    let zero = g.int(0);
    let origin = pairs.last().map_or(zero, |(term, _)| term[1]);
    let offset = |(term, valid): &(State, Id)| {
        let offset = g.sub(term[1], origin);
        (g.as_int(offset).is_some() && g.as_bool(*valid) == Some(true)).then_some(offset)
    };
    let Some(offsets) = pairs.iter().map(offset).collect::<Option<Vec<Id>>>() else {
        return zero;
    };
    for ((term, _), offset) in pairs.iter_mut().zip(offsets) {
        term[1] = offset;
    }
    origin
}
