//! Finding a good candidate while lowering few of them.

use rustc_hash::FxHashMap;

use super::{Candidate, Choice};
use crate::schedule::form::Loops;

/// The model cannot tell better kernels apart, so the search ends here.
const GOOD_ENOUGH: f64 = 0.96;
/// Below this efficiency, the best family's knobs are turned a second time.
const POOR: f64 = 0.8;
/// The rest of it is then rated too, if it has no more candidates than this.
const SMALL_FAMILY: usize = 64;
/// One of those wins only by so much, since the likelier settings are the better bet in a near tie.
const CLEAR_GAIN: f64 = 1.04;
/// A family is given up if, its first knob turned, it is this many times slower than the best.
const HOPELESS: f64 = 1.6;

struct Search<'a, F> {
    attempt: F,
    rated: FxHashMap<&'a Loops, f64>,
    best: Option<(&'a Candidate, Choice)>,
}

/// The best candidate that turning one knob at a time finds, starting from each family's first.
pub fn descend(
    candidates: &[Candidate],
    attempt: impl Fn(&Loops) -> Option<Choice>,
) -> Option<Choice> {
    let mut search = Search {
        attempt,
        rated: FxHashMap::default(),
        best: None,
    };
    let mut families = candidates.chunk_by(|a, b| a.knobs[0] == b.knobs[0]);
    for family in families.clone() {
        search.turn_each_knob(family, &family[0]);
    }
    if let Some((leader, _)) = search.best
        && !search.has_reached(POOR)
    {
        let family = families.find(|family| family[0].knobs[0] == leader.knobs[0])?;
        search.turn_each_knob(family, leader);
        if family.len() <= SMALL_FAMILY {
            search.rate_the_rest(family);
        }
    }
    Some(search.best?.1)
}

impl<'a, F: Fn(&Loops) -> Option<Choice>> Search<'a, F> {
    fn has_reached(&self, efficiency: f64) -> bool {
        self.best
            .as_ref()
            .is_some_and(|(_, best)| best.rating.efficiency >= efficiency)
    }

    fn least_cycles(&self) -> f64 {
        self.best
            .as_ref()
            .map_or(f64::INFINITY, |(_, best)| best.rating.cycles)
    }

    fn rate(&mut self, candidate: &'a Candidate) -> f64 {
        if let Some(&cycles) = self.rated.get(&candidate.schedule) {
            return cycles;
        }
        let choice = (self.attempt)(&candidate.schedule);
        let cycles = choice
            .as_ref()
            .map_or(f64::INFINITY, |choice| choice.rating.cycles);
        self.rated.insert(&candidate.schedule, cycles);
        if cycles < self.least_cycles() {
            self.best = choice.map(|choice| (candidate, choice));
        }
        cycles
    }

    /// Some candidates gain only when two knobs turn at once.
    fn rate_the_rest(&mut self, family: &'a [Candidate]) {
        let found = self.best.take();
        family.iter().for_each(|candidate| _ = self.rate(candidate));
        if found
            .as_ref()
            .is_some_and(|(_, found)| found.rating.cycles < CLEAR_GAIN * self.least_cycles())
        {
            self.best = found;
        }
    }

    fn turn_each_knob(&mut self, family: &'a [Candidate], mut current: &'a Candidate) {
        for knob in 1..current.knobs.len() {
            let from = current.knobs;
            let distance = |other: &&Candidate| {
                other
                    .knobs
                    .iter()
                    .zip(from)
                    .filter(|(a, b)| *a != b)
                    .count()
            };
            let last = family.iter().map(|c| c.knobs[knob]).max().unwrap_or(0);
            let mut least = f64::INFINITY;
            for setting in 0..=last {
                if self.has_reached(GOOD_ENOUGH) {
                    return;
                }
                let with_setting = family.iter().filter(|c| c.knobs[knob] == setting);
                if let Some(nearest) = with_setting.min_by_key(distance) {
                    let cycles = self.rate(nearest);
                    if cycles < least {
                        (least, current) = (cycles, nearest);
                    }
                }
            }
            if least > HOPELESS * self.least_cycles() {
                return;
            }
        }
    }
}
