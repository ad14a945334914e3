//! Reductions of reals and of integers.

use opforge_codegen::DType;

use super::integers::cast;
use super::reals::literal;
use super::{MOST_POINTS, Place, Writer, list};
use crate::random::reference::{Function, Int, Loop, Real, Term};

pub fn ranges(loops: &[Loop]) -> String {
    list(
        loops
            .iter()
            .map(|each| format!("{}..{}", each.start, each.end)),
    )
}

pub fn vars(loops: &[Loop]) -> String {
    list(loops.iter().map(Loop::var))
}

fn spelling(name: &str, loops: &[Loop], body: impl std::fmt::Display) -> String {
    format!("{name}({}, |{}| {body})", ranges(loops), vars(loops))
}

pub fn reduce(name: &'static str, loops: Vec<Loop>, body: Real) -> Real {
    let text = spelling(name, &loops, &body);
    if name == "min" {
        return reduce("max", loops, body.negated()).negated().spelt(text);
    }
    Term::new(text, move |state| {
        let terms = state.collect(&loops, |state| body.at(state));
        match name {
            "sum" => state.tape.sum(&terms),
            _ => state.tape.greatest(&terms),
        }
    })
}

impl Writer<'_> {
    /// The loops of a reduction, and the places outside and inside them. Leaving out an outer
    /// variable makes the reduction one to hoist.
    fn loops(
        &mut self,
        outer: &Place,
        may_be_empty: bool,
        is_shared: bool,
    ) -> (Vec<Loop>, Place, Place) {
        let mut outer = outer.clone();
        let skipped = self.rng.int(0, 2 * outer.vars.len() as i64) as usize;
        if skipped < outer.vars.len() && outer.vars.len() > 1 {
            let (_, count) = outer.vars.remove(skipped);
            outer.repeats *= if is_shared { 1 } else { count };
        }
        let (mut loops, mut inner) = (Vec::new(), outer.clone());
        for _ in 0..self.rng.pick(&[1, 1, 2]) {
            let room = (MOST_POINTS / inner.points()).max(1);
            let count = self.rng.pick(&[2, 2, 3, 3, 4, 7, 16, 70]).min(room);
            let start = self.var(&outer);
            let (each, count) = match self.rng.int(0, 11) {
                0 => (
                    self.new_loop(start.clone().minus(1), start.plus(count - 1)),
                    count,
                ),
                1 => (self.new_loop(0, start.modulo(count).plus(1)), count),
                2 if may_be_empty && loops.is_empty() && room >= 10 => {
                    let (from, to) = (self.id(start.clone(), 0), self.id(start.plus(1), 9));
                    (self.new_loop(from, to), 10)
                }
                3 if room >= 4 => {
                    let length = self.id(start, 2).modulo(4).plus(1);
                    (self.new_loop(0, length), 4)
                }
                4 if may_be_empty => (self.new_loop(start.modulo(count + 1), count), count),
                _ => (self.new_loop(0, count), count),
            };
            inner.vars.push((each.var(), count));
            loops.push(each);
        }
        (loops, outer, inner)
    }

    pub fn reduction(&mut self, place: &Place, depth: i64) -> Real {
        let name = self.rng.pick(&["sum", "sum", "sum", "max", "min"]);
        let (loops, outer, inner) = self.loops(place, name == "sum", true);
        let body = match self.rng.one_in(3) {
            true => self.value(&inner, 0).times(self.value(&inner, 0)),
            false => self.value(&inner, depth - 1),
        };
        reduce(name, loops, body).shared(self.new_name(), outer.ints())
    }

    /// A local function of one variable, set against its own reductions over that variable.
    pub fn normalised(&mut self, place: &Place, depth: i64) -> Real {
        let mut others = place.clone();
        let along = self.rng.int(0, place.vars.len() as i64 - 1) as usize;
        let (at, count) = others.vars.remove(along);
        let each = self.new_loop(at.low, at.high + 1);
        let mut inner = others.clone();
        inner
            .vars
            .push((each.var(), count.max(at.high + 1 - at.low)));
        let body = self.value(&inner, (depth - 1).min(1));

        let (slot, helper) = (each.slot, format!("h{}", each.slot));
        let definition = format!("let {helper} = |{}| {body};", each.var());
        let call = |at: Int| {
            let body = body.clone();
            Term::new(format!("{helper}({at})"), move |state| {
                state.vars[slot] = at.at(state);
                body.at(state)
            })
        };
        let across = |writer: &mut Self, name, term: &dyn Fn(Real) -> Real| {
            let each = writer.new_loop(each.start.clone(), each.end.clone());
            let term = term(call(each.var()));
            reduce(name, vec![each], term).shared(writer.new_name(), others.ints())
        };
        let exp = |x: Real| x.apply(("exp", Function::Exp));
        let own = call(at);
        let result = match self.rng.int(0, 4) {
            0 => exp(own).over(across(self, "sum", &exp)),
            1 => own.over(across(self, "sum", &Real::abs)),
            2 => {
                let mean = across(self, "sum", &|x| x).over(literal(count as f64));
                let spread = across(self, "sum", &|x| x.minus(mean.clone()).powi(2.into()));
                own.minus(mean)
                    .over(spread.plus(literal(0.01)).apply(("sqrt", Function::Sqrt)))
            }
            form => {
                let peak = across(self, "max", &|x| x);
                let peak = self.rng.pick(&[peak.clone(), peak.detached()]);
                let total = across(self, "sum", &|x| exp(x.minus(peak.clone())));
                match form {
                    3 => exp(own.minus(peak)).over(total),
                    _ => own
                        .minus(self.rng.pick(&[peak, literal(0.0)]))
                        .minus(total.apply(("ln", Function::Ln))),
                }
            }
        };
        result.spelt(format!("({{ {definition} {result} }})"))
    }

    /// `argmax` or `argmin` of reals.
    pub fn place_of_extremum(&mut self, place: &Place) -> Int {
        let (loops, _, inner) = self.loops(place, false, false);
        let (name, tensor) = (
            self.rng.pick(&["argmax", "argmin"]),
            self.tensors[0].clone(),
        );
        let key = self.element_of(&tensor, &inner);
        let text = spelling(name, &loops, &key);
        let key = if name == "argmin" { key.negated() } else { key };
        let places: i64 = inner
            .vars
            .iter()
            .rev()
            .take(loops.len())
            .map(|var| var.1)
            .product();
        Int::new(text, [0, places - 1], move |state| {
            let keys = state.collect(&loops, |state| key.at(state));
            let winners = state.tape.winners(&keys);
            state.decided((winners.len() == 1).then_some(winners[0] as i64))
        })
    }

    pub fn integer_reduction(&mut self, place: &Place, depth: i64) -> Int {
        let name = self
            .rng
            .pick(&["sum", "sum", "max", "min", "argmax", "argmin"]);
        let (loops, _, inner) = self.loops(place, name == "sum", false);
        let body = self.integer(&inner, depth - 1);
        let (body, bounds) = match name {
            "sum" => (cast(body, DType::I32), [-(1 << 48), 1 << 48]),
            "max" | "min" => (body.clone(), body.bounds()),
            _ => (body, [0, MOST_POINTS]),
        };
        Int::new(spelling(name, &loops, &body), bounds, move |state| {
            let terms = state.collect(&loops, |state| body.at(state));
            let extremum = match name {
                "sum" => return terms.iter().sum(),
                "max" | "argmax" => *terms.iter().max().unwrap(),
                _ => *terms.iter().min().unwrap(),
            };
            match name.starts_with("arg") {
                true => terms.iter().position(|&term| term == extremum).unwrap() as i64,
                false => extremum,
            }
        })
    }
}
