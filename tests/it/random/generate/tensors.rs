//! Tensor expressions: the named stages and the results.

use opforge_codegen::DType;

use super::integers::{joined, position};
use super::reductions::{ranges, vars};
use super::{INTEGERS, Place, Tensor, Writer, list};
use crate::random::reference::{Bool, Elements, Int, Loop, Real, State, Term, limits, wrap};

/// What is computed at each point.
pub enum Body {
    Real(Real),
    Int(Int),
}

impl Body {
    pub fn text(&self) -> &str {
        match self {
            Body::Real(real) => &real.text,
            Body::Int(int) => &int.term.text,
        }
    }
}

pub fn map(text: String, loops: Vec<Loop>, body: Body, dtype: DType) -> Term<Elements> {
    Term::new(text, move |state| match &body {
        Body::Real(real) => {
            let element = |state: &mut State| {
                let id = state.real_unless_in_doubt(real);
                state.tape.store(dtype, id)
            };
            Elements::Reals(state.collect(&loops, element).into())
        }
        Body::Int(int) => {
            let element =
                |state: &mut State| state.unless_in_doubt(|state| wrap(dtype, int.at(state)));
            Elements::Ints(state.collect(&loops, element).into())
        }
    })
}

/// Sums at each element of `tensor` the entries whose index is its own.
fn scatter(
    state: &mut State,
    tensor: &Tensor,
    loops: &[Loop],
    index: &[Int],
    body: &Body,
) -> Elements {
    let count = tensor.ty().shape.iter().product();
    let (mut reals, mut ints) = (vec![Vec::new(); count], vec![0; count]);
    let mut add = |state: &mut State| match (position(state, &tensor.shape, index), body) {
        (Some(place), Body::Real(real)) => reals[place].push(state.real_unless_in_doubt(real)),
        (Some(place), Body::Int(int)) => ints[place] += int.at(state),
        (None, _) => {}
    };
    let is_sure = state
        .unless_in_doubt(|state| state.for_each(loops, &mut add))
        .is_some();
    let total = |terms: Vec<_>| {
        let sum = if is_sure {
            state.tape.sum(&terms)
        } else {
            state.tape.doubt()
        };
        state.tape.store(tensor.dtype, sum)
    };
    let wrapped = |sum| is_sure.then(|| wrap(tensor.dtype, sum));
    match body {
        Body::Real(_) => Elements::Reals(reals.into_iter().map(total).collect()),
        Body::Int(_) => Elements::Ints(ints.into_iter().map(wrapped).collect()),
    }
}

impl Writer<'_> {
    /// A tensor that is yet to be defined.
    pub fn new_tensor(&mut self, (elem, dtype): (&str, DType), shape: Vec<Int>) -> Tensor {
        Tensor {
            name: format!("t{}", self.new_name()),
            slot: 0,
            shape,
            elem: elem.into(),
            dtype,
            bounds: limits(dtype),
        }
    }

    /// Most are the shape of a tensor that is about to be read.
    fn shape(&mut self) -> Vec<Int> {
        match self.unread.last() {
            Some(next) if !self.rng.one_in(3) => next.shape.clone(),
            _ => self.sizes().into_iter().map(Int::from).collect(),
        }
    }

    pub fn name(&mut self, mut tensor: Tensor, definition: Term<Elements>) -> Tensor {
        self.statements += &format!(
            "    let {}: {} = {definition};\n",
            tensor.name,
            tensor.declared()
        );
        self.stages.push(definition);
        tensor.slot = self.tensors.len();
        self.tensors.push(tensor.clone());
        self.unread
            .extend(tensor.dtype.is_float().then(|| tensor.clone()));
        tensor
    }

    fn define(&mut self, ty: (&str, DType), shape: Vec<Int>, depth: i64) -> Tensor {
        let tensor = self.new_tensor(ty, shape);
        let definition = self.tensor(&tensor, depth);
        self.name(tensor, definition)
    }

    pub fn stage(&mut self) {
        let (real, shape, depth) = (
            ("real", self.working_type),
            self.shape(),
            self.rng.int(0, 2),
        );
        let integer = self.rng.pick(&INTEGERS);
        match self.rng.int(0, 11) {
            0 => self.define((integer.name(), integer), shape, 2),
            1 | 2 => self.define(("T", self.tensors[0].dtype), shape, depth),
            3..=5 => self.call(),
            6 => {
                let by = self.float_tensor();
                self.unread.push(by.clone());
                let of = self.define(real, shape.clone(), 2);
                self.unread.pop();
                let cotangent = self.define(real, shape, 0);
                self.unread.pop();
                self.gradient(&of, &by, &cotangent)
            }
            _ => self.define(real, shape, depth),
        };
    }

    fn gradient(&mut self, of: &Tensor, by: &Tensor, cotangent: &Tensor) -> Tensor {
        let text = format!("vjp({}, {}, {})", of.name, by.name, cotangent.name);
        let (slots, real) = ([of.slot, by.slot, cotangent.slot], self.working_type);
        let definition = Term::new(text, move |state| {
            let [of, by, cotangent] = slots.map(|slot| state.tensors[slot].reals());
            let seeds: Vec<_> = of.iter().copied().zip(cotangent.iter().copied()).collect();
            let may_spread_nan = state.may_spread_nan();
            let gradient = state.tape.gradient(&seeds, &by).into_iter();
            let known = |id| {
                if may_spread_nan {
                    state.tape.doubt()
                } else {
                    id
                }
            };
            Elements::Reals(gradient.map(known).collect())
        });
        let tensor = self.new_tensor(("real", real), by.shape.clone());
        self.name(tensor, definition)
    }

    /// The first is of the type of `x`. The reference leaves the floats unrounded.
    pub fn outputs(&mut self) -> Vec<(Term<Elements>, Tensor)> {
        let mut outputs = Vec::new();
        let (float, integer) = (("T", self.tensors[0].dtype), self.rng.pick(&INTEGERS));
        let seconds = [
            float,
            (integer.name(), integer),
            ("J", self.tensors[3].dtype),
        ];
        let second = self.rng.one_in(2).then(|| self.rng.pick(&seconds));
        for (elem, dtype) in [float].into_iter().chain(second) {
            let mut stages = self
                .tensors
                .iter()
                .filter(|tensor| tensor.name.starts_with('t'));
            let stage = stages.find(|stage| stage.elem == elem).cloned();
            if let Some(stage) = stage.filter(|_| !outputs.is_empty()) {
                let slot = stage.slot;
                outputs.push((
                    Term::new(&stage.name, move |state| state.tensors[slot].clone()),
                    stage,
                ));
                continue;
            }
            let is_scalar = !outputs.is_empty() && dtype.is_float() && self.rng.one_in(3);
            let shape = if is_scalar { Vec::new() } else { self.shape() };
            let tensor = self.new_tensor((elem, dtype), shape);
            let mut unrounded = tensor.clone();
            if dtype.is_float() {
                unrounded.dtype = DType::F64;
            }
            let depth = self.rng.int(1, 3);
            outputs.push((self.tensor(&unrounded, depth), tensor));
        }
        outputs
    }

    fn tensor(&mut self, tensor: &Tensor, depth: i64) -> Term<Elements> {
        match self.rng.int(0, 14) {
            0..=2 if !tensor.shape.is_empty() => self.scatter(tensor, depth.min(1)),
            3 => {
                let (holds, unread) = (self.setting(), self.unread.clone());
                let then = self.map(tensor, depth);
                self.unread = unread;
                let choice = Term::choose(holds, then, self.map(tensor, depth));
                choice.spelt(&choice.text[1..choice.text.len() - 1])
            }
            _ => self.map(tensor, depth),
        }
    }

    /// A value that takes in every tensor that nothing has read, save that a stage may leave one.
    fn real_body(&mut self, place: &Place, depth: i64, leave: usize) -> Real {
        let mut value = match place.vars.is_empty() {
            true => self.reduction(place, depth.max(1)),
            false => self.value(place, depth),
        };
        while self.unread.len() > leave {
            let next = self.value(place, 0);
            value = if self.rng.one_in(2) {
                value.plus(next)
            } else {
                value.times(next)
            };
        }
        value
    }

    fn body(&mut self, tensor: &Tensor, place: &Place, depth: i64) -> Body {
        let is_result = tensor.dtype == DType::F64 && tensor.elem == "T";
        match tensor.dtype.is_float() {
            true => Body::Real(self.real_body(place, depth, if is_result { 0 } else { 2 })),
            false if self.rng.one_in(5) => Body::Int(self.place_of_extremum(place)),
            false => Body::Int(self.integer(place, depth)),
        }
    }

    fn map(&mut self, tensor: &Tensor, depth: i64) -> Term<Elements> {
        let (mut loops, mut params) = (Vec::new(), Vec::new());
        for size in &tensor.shape {
            let part = self.rng.int(2, 4);
            if size.low % part == 0 && size.low > part && self.rng.one_in(3) {
                let parts = [size.low / part, part];
                let parts = self.rng.pick(&[parts, [part, parts[0]]]);
                let split = parts.map(|part| self.new_loop(0, part));
                let name = format!("PART{}", self.new_name());
                self.statements += &format!("    let {name} = {};\n", parts[1]);
                params.push(format!("({}): (_, {name})", vars(&split)));
                loops.extend(split);
            } else {
                loops.push(self.new_loop(0, size.clone()));
                params.push(vars(&loops[loops.len() - 1..]));
            }
        }
        let body = self.body(tensor, &Place::of(&loops), depth);
        map(
            format!("|{}| {}", list(params), body.text()),
            loops,
            body,
            tensor.dtype,
        )
    }

    pub fn in_range(&mut self, index: &[Int], shape: &[Int]) -> Bool {
        let inside = |(at, size): (&Int, &Int)| {
            joined(
                at.clone().is(">=", 0),
                "&&",
                at.clone().is("<", size.clone()),
            )
        };
        let conditions = index.iter().zip(shape).map(inside);
        conditions.reduce(|a, b| joined(a, "&&", b)).unwrap()
    }

    fn scatter(&mut self, tensor: &Tensor, depth: i64) -> Term<Elements> {
        // With fewer sources than targets, most of the result would be zero.
        let elements = |shape: &Vec<i64>| shape.iter().product::<i64>();
        let mut sources: Vec<i64> = tensor.shape.iter().map(|size| size.low).collect();
        let other = self.sizes();
        match elements(&other) >= elements(&sources) && other.len() >= sources.len() {
            true => sources = other,
            false => sources.insert(0, self.rng.int(1, 3)),
        }
        let loops: Vec<Loop> = sources
            .into_iter()
            .map(|size| self.new_loop(0, size))
            .collect();
        let place = Place::of(&loops);
        let index = self.indices(&place, &tensor.shape);
        let body = match self.body(tensor, &place, depth) {
            Body::Int(int) => Body::Int(int.modulo(1 << 40)),
            real => real,
        };
        let mut entry = format!("([{}], {})", list(&index), body.text());
        if !(index.iter().zip(&tensor.shape)).all(|(at, size)| at.is_within(size.low)) {
            let inside = self.in_range(&index, &tensor.shape);
            entry = format!("if {inside} {{ Some({entry}) }} else {{ None }}");
        }
        let text = format!(
            "scatter_sum({}, |{}| {entry})",
            ranges(&loops),
            vars(&loops)
        );
        let tensor = tensor.clone();
        Term::new(text, move |state| {
            scatter(state, &tensor, &loops, &index, &body)
        })
    }
}
