//! Stages that scan, sort, or change a tensor. Their rows are long enough for each method.

use opforge_codegen::DType;

use super::integers::{compare, position};
use super::reals::{literal, read, to_real};
use super::reductions::{ranges, reduce, vars};
use super::tensors::{Body, map};
use super::{Place, Tensor, Writer, list};
use crate::random::reference::{Elements, Function, Id, Int, Loop, Real, State, Term};

/// One result of a scan: its range, and where its steps stand.
struct Walk {
    range: Loop,
    is_reversed: bool,
    inner: Place,
}

impl Walk {
    fn fold(&self, first: &str, state: &str, next: &str) -> String {
        let (range, step) = (ranges(std::slice::from_ref(&self.range)), self.range.var());
        let range = if self.is_reversed {
            format!("({range}).rev()")
        } else {
            range
        };
        format!("fold({range}, {first}, |{state}, {step}| {next})")
    }

    /// The values of each step, in the order of the steps.
    fn steps<const N: usize>(
        &self,
        terms: [Real; N],
    ) -> impl Fn(&mut State) -> Vec<[Id; N]> + use<N> {
        let (range, is_reversed) = ([self.range.clone()], self.is_reversed);
        move |state| {
            let mut steps =
                state.collect(&range, |state| terms.each_ref().map(|term| term.at(state)));
            if is_reversed {
                steps.reverse();
            }
            steps
        }
    }
}

fn squashed(x: Real) -> Real {
    x.apply(("tanh", Function::Tanh))
}

impl Writer<'_> {
    pub fn stateful_stage(&mut self) {
        match self.rng.int(0, 7) {
            0..=3 => self.scan(),
            4 | 5 => self.sort(),
            _ => self.changed(),
        }
    }

    /// The loops over a new tensor's elements, and which of them is the long one.
    fn rows(&mut self, lengths: &[i64]) -> (Vec<Loop>, usize) {
        let mut sizes = self.rng.pick(&[&[][..], &[2], &[3], &[2, 2]]).to_vec();
        let along = self.rng.int(0, sizes.len() as i64) as usize;
        sizes.insert(along, self.rng.pick(lengths));
        (
            sizes
                .into_iter()
                .map(|size| self.new_loop(0, size))
                .collect(),
            along,
        )
    }

    fn name_map(&mut self, ty: (&str, DType), loops: Vec<Loop>, body: Body) -> Tensor {
        let tensor = self.new_tensor(ty, loops.iter().map(|each| each.end.clone()).collect());
        let text = format!("|{}| {}", vars(&loops), body.text());
        self.name(tensor, map(text, loops, body, ty.1))
    }

    /// A term of a walk, which the reference evaluates once for all the results that share it.
    fn term(&mut self, walk: &Walk) -> Real {
        let depth = self.rng.int(0, 1);
        self.value(&walk.inner, depth)
            .shared(self.new_name(), walk.inner.ints())
    }

    fn scan(&mut self) {
        let (loops, along) = self.rows(&[9, 18, 24, 33, 41]);
        let (at, length, mut others) =
            (loops[along].var(), loops[along].end.clone(), loops.clone());
        let form = self.rng.int(0, 6);
        let (start, end) = match form {
            0 | 1 => (0.into(), at.plus(1)),
            2 => (at, length),
            3 => (0.into(), at.over(2).plus(1)),
            4 => (0.into(), at),
            5 => (at.plus(1), length),
            _ => (0.into(), self.id(at, 3).times(2).clamp(0, length.low)),
        };
        others[along] = self.new_loop(start, end);
        let walk = Walk {
            range: others[along].clone(),
            // Mostly away from the end that stays, which makes it a scan.
            is_reversed: matches!(form, 2 | 5) != self.rng.one_in(8),
            inner: Place::of(&others),
        };
        let (term, range) = (self.term(&walk), vec![walk.range.clone()]);
        let mut value = match self.rng.int(0, 10) {
            0 if form < 4 => reduce(self.rng.pick(&["max", "min"]), range, term),
            0..=2 => reduce("sum", range, term),
            3 => product(&walk, literal(1.0).plus(squashed(term).times(literal(0.5)))),
            4..=6 => self.affine_fold(&walk, term),
            7 | 8 => {
                let (name, limit) = self.rng.pick(&[("any", 0.8), ("all", -0.8)]);
                let holds = compare(self.read(&walk.inner), ">", literal(limit));
                let text = format!("{name}({}, |{}| {holds})", ranges(&range), vars(&range));
                let found = Term::new(text, move |state| {
                    let outcomes = state.collect(&range, |state| holds.at(state));
                    outcomes.contains(&(name == "any")) == (name == "any")
                });
                Term::choose(found, literal(2.0), literal(0.5)).times(reduce(
                    "sum",
                    vec![walk.range],
                    term,
                ))
            }
            _ => pair_fold(&walk, term),
        };
        if self.rng.one_in(3) {
            value = value.times(self.value(&Place::of(&loops), 0));
        }
        self.name_map(("real", self.working_type), loops, Body::Real(value));
    }

    /// Its meaning is the sum of each term times the later gates, whose bound holds for any order.
    fn affine_fold(&mut self, walk: &Walk, term: Real) -> Real {
        let gate = match self.rng.one_in(3) {
            true => literal(0.875),
            false => literal(0.75).plus(squashed(self.term(walk)).times(literal(0.25))),
        };
        let first = literal(self.rng.pick(&[0.0, 0.0, 1.5]));
        let forms = [
            format!("{gate} * h + {term}"),
            format!("{term} - h * -{gate}"),
        ];
        let text = walk.fold(&first.text, "h", &self.rng.pick(&forms));
        let steps = walk.steps([gate, term]);
        Term::new(text, move |state| {
            let (mut later, mut shares) = (state.tape.literal(1.0), Vec::new());
            for [gate, term] in steps(state).into_iter().rev() {
                shares.push(state.tape.multiply(later, term));
                later = state.tape.multiply(later, gate);
            }
            let first = first.at(state);
            shares.push(state.tape.multiply(later, first));
            state.tape.sum(&shares)
        })
    }

    /// Places in an order, each added to a value that it picks.
    fn sort(&mut self) {
        let (mut loops, along) = self.rows(&[3, 9, 30, 70, 150]);
        let (mut keyed, count) = (loops.clone(), loops[along].end.low);
        keyed[along] = self.new_loop(0, count);
        let places = self.rng.pick(&[1, 3, 12, count]).min(count);
        loops[along] = self.new_loop(0, places);
        let inner = Place::of(&keyed);
        let key = match self.rng.one_in(3) {
            true => Body::Int(self.integer(&inner, 1)),
            false => Body::Real(self.element_of(&self.tensors[0].clone(), &inner)),
        };
        let (name, range) = (
            self.rng.pick(&["argsort", "argsort_desc"]),
            [keyed.remove(along)],
        );
        let rank = match self.rng.one_in(4) {
            true => Int::from(count - 1).minus(loops[along].var()),
            false => loops[along].var(),
        };
        let text = format!(
            "{name}({}, |{}| {})[{rank}]",
            ranges(&range),
            vars(&range),
            key.text()
        );
        let place = Int::new(text, [0, count - 1], move |state| {
            let keys = state.collect(&range, |state| match &key {
                Body::Int(int) => int.at(state),
                Body::Real(real) => {
                    let id = real.at(state);
                    ordinal(state.tape.value(id).low)
                }
            });
            let mut places = Vec::from_iter(0..count);
            let sign = if name == "argsort" { 1 } else { -1 };
            places.sort_by_key(|&place| sign * i128::from(keys[place as usize]));
            places[rank.at(state) as usize]
        });
        let mut inside = Place::of(&loops);
        inside
            .vars
            .retain(|var| var.0.term.text != loops[along].var().term.text);
        inside.vars.push((place, loops[along].end.low));
        let tensor = self.float_tensor();
        let value = self
            .element_of(&tensor, &inside)
            .plus(inside.ints().pop().map(to_real).unwrap());
        self.name_map(("real", self.working_type), loops, Body::Real(value));
    }

    /// A `let mut`, and statements that may read it while they write it.
    fn changed(&mut self) {
        let (loops, _) = self.rows(&[5, 24, 90]);
        let (value, start) = (self.value(&Place::of(&loops), 0), self.statements.len());
        let mut tensor = self.name_map(("real", self.working_type), loops, Body::Real(value));
        self.statements.insert_str(start + "    let ".len(), "mut ");
        for _ in 0..self.rng.int(1, 3) {
            if self.rng.one_in(2) {
                self.unread.retain(|other| other.name != tensor.name);
            }
            let statement = match self.rng.int(0, 3) {
                0 => self.replacement(&tensor),
                kind => self.entries(&tensor, kind == 1),
            };
            self.statements += &format!("    {statement};\n");
            self.stages.push(statement);
            // From here on the name means the new value.
            tensor.slot = self.tensors.len();
            self.tensors.push(tensor.clone());
            self.tensors
                .iter_mut()
                .filter(|other| other.name == tensor.name)
                .for_each(|other| other.slot = tensor.slot);
            self.unread.retain(|other| other.name != tensor.name);
            self.unread.push(tensor.clone());
        }
    }

    fn replacement(&mut self, tensor: &Tensor) -> Term<Elements> {
        let loops = Vec::from_iter(
            tensor
                .shape
                .iter()
                .map(|size| self.new_loop(0, size.clone())),
        );
        let own = read(tensor, loops.iter().map(Loop::var).collect(), None);
        let value = own.plus(self.value(&Place::of(&loops), 1));
        let text = format!("*{} = |{}| {value}", tensor.name, vars(&loops));
        map(text, loops, Body::Real(value), tensor.dtype)
    }

    fn entries(&mut self, tensor: &Tensor, adds: bool) -> Term<Elements> {
        let loops = Vec::from_iter(self.sizes().into_iter().map(|size| self.new_loop(0, size)));
        let place = Place::of(&loops);
        let (index, value) = (self.indices(&place, &tensor.shape), self.value(&place, 0));
        let value = value.plus(self.element_of(&self.tensors[0].clone(), &place));
        let inside = self.in_range(&index, &tensor.shape);
        let text = format!(
            "{}.{}({}, |{}| if {inside} {{ Some(([{}], {value})) }} else {{ None }})",
            tensor.name,
            if adds { "add" } else { "assign" },
            ranges(&loops),
            vars(&loops),
            list(&index),
        );
        let tensor = tensor.clone();
        Term::new(text, move |state| {
            let mut terms = Vec::from_iter(
                state.tensors[tensor.slot]
                    .reals()
                    .iter()
                    .map(|&id| vec![id]),
            );
            let mut enter = |state: &mut State| {
                if let Some(place) = position(state, &tensor.shape, &index) {
                    terms[place].retain(|_| adds);
                    terms[place].push(state.real_unless_in_doubt(&value));
                }
            };
            let is_sure = state
                .unless_in_doubt(|state| state.for_each(&loops, &mut enter))
                .is_some();
            let total = |terms: &Vec<Id>| {
                if is_sure {
                    state.tape.sum(terms)
                } else {
                    state.tape.doubt()
                }
            };
            Elements::Reals(terms.iter().map(total).collect())
        })
    }
}

/// An integer in the order of the reals, with one zero and NaN last.
fn ordinal(x: f64) -> i64 {
    match x.abs().to_bits() as i64 {
        _ if x.is_nan() => i64::MAX,
        size if x < 0.0 => -size,
        size => size,
    }
}

fn product(walk: &Walk, factor: Real) -> Real {
    let range = std::slice::from_ref(&walk.range);
    let text = format!("product({}, |{}| {factor})", ranges(range), vars(range));
    let steps = walk.steps([factor]);
    Term::new(text, move |state| {
        let one = state.tape.literal(1.0);
        (steps(state).into_iter()).fold(one, |so_far, [factor]| state.tape.multiply(so_far, factor))
    })
}

/// Two states that do not enter affinely, so that the order of the steps is the written one.
fn pair_fold(walk: &Walk, term: Real) -> Real {
    let next = format!("((0.5 * h + {term}).sin(), 0.5 * g + h)");
    let text = format!("{}.1", walk.fold("(0.25, 0.0)", "(h, g)", &next));
    let steps = walk.steps([term]);
    Term::new(text, move |state| {
        let steps = steps(state);
        let tape = &mut state.tape;
        let [half, mut h, mut g] = [0.5, 0.25, 0.0].map(|value| tape.literal(value));
        for [term] in steps {
            let [half_h, half_g] = [h, g].map(|x| tape.multiply(half, x));
            let angle = tape.add(half_h, term);
            (h, g) = (tape.apply(Function::Sin, angle), tape.add(half_g, h));
        }
        g
    })
}
