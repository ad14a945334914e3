//! What a formula and its gradients may give, worked out with none of the compiler's code.
//!
//! The generator writes each piece of an op as a [`Term`]: its text, and its meaning. Reals are
//! intervals that hold every result that rounding allows, and lie on a tape for differentiation.

mod index;
mod interval;
mod tape;

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

use opforge_codegen::DType;

pub use index::Int;
pub use interval::{Arithmetic, Function, Interval, Relation, round};
pub use tape::{Id, Tape};

pub struct Term<T> {
    pub text: String,
    meaning: Rc<dyn Fn(&mut State) -> T>,
}

pub type Real = Term<Id>;
pub type Bool = Term<bool>;

impl<T> Term<T> {
    pub fn new(text: impl Into<String>, meaning: impl Fn(&mut State) -> T + 'static) -> Self {
        Term {
            text: text.into(),
            meaning: Rc::new(meaning),
        }
    }

    pub fn at(&self, state: &mut State) -> T {
        (self.meaning)(state)
    }

    /// The same meaning in other words.
    pub fn spelt(&self, text: impl Into<String>) -> Self {
        Term {
            text: text.into(),
            meaning: self.meaning.clone(),
        }
    }
}

impl<T: 'static> Term<T> {
    pub fn choose(condition: Bool, then: Self, otherwise: Self) -> Self {
        let text = format!("(if {condition} {{ {then} }} else {{ {otherwise} }})");
        Term::new(text, move |state| match condition.at(state) {
            true => then.at(state),
            false => otherwise.at(state),
        })
    }
}

impl Real {
    /// Evaluates it once for each value of `vars`, which must be all that it depends on.
    pub fn shared(self, key: usize, vars: Vec<Int>) -> Real {
        Term::new(self.text.clone(), move |state| {
            let key = (key, vars.iter().map(|var| var.at(state)).collect());
            let known = state.shared.get(&key).copied();
            let id = known.unwrap_or_else(|| state.real_unless_in_doubt(&self));
            state.shared.insert(key, id);
            id
        })
    }
}

impl<T> Clone for Term<T> {
    fn clone(&self) -> Self {
        self.spelt(&self.text)
    }
}

impl<T> fmt::Display for Term<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The row-major elements of a tensor.
#[derive(Clone)]
pub enum Elements {
    Reals(Rc<[Id]>),
    /// `None` where rounding errors decide the value.
    Ints(Rc<[Option<i64>]>),
}

impl Elements {
    pub fn reals(&self) -> Rc<[Id]> {
        match self {
            Elements::Reals(reals) => reals.clone(),
            Elements::Ints(_) => panic!("not a tensor of reals"),
        }
    }
}

pub struct State {
    pub tape: Tape,
    /// The inputs, and then the named tensors so far.
    pub tensors: Vec<Elements>,
    pub vars: Vec<i64>,
    shared: HashMap<(usize, Vec<i64>), Id>,
    /// Whether rounding errors could have changed a branch or an integer of the element at hand.
    in_doubt: bool,
}

impl State {
    pub fn new(arithmetic: Arithmetic, vars: usize) -> State {
        State {
            tape: Tape::new(arithmetic),
            tensors: Vec::new(),
            vars: vec![0; vars],
            shared: HashMap::new(),
            in_doubt: false,
        }
    }

    /// The outcome, if it is certain. If not, any will do, for the element is set aside.
    pub fn decided<T: Default>(&mut self, outcome: Option<T>) -> T {
        self.in_doubt |= outcome.is_none();
        outcome.unwrap_or_default()
    }

    pub fn unless_in_doubt<T>(&mut self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        let outer = std::mem::take(&mut self.in_doubt);
        let result = work(self);
        (!std::mem::replace(&mut self.in_doubt, outer)).then_some(result)
    }

    pub fn real_unless_in_doubt(&mut self, real: &Real) -> Id {
        let id = self.unless_in_doubt(|state| real.at(state));
        id.unwrap_or_else(|| self.tape.doubt())
    }

    /// Visits each point of the ranges, the last fastest.
    pub fn for_each(&mut self, ranges: &[Loop], visit: &mut dyn FnMut(&mut State)) {
        let Some((first, inner)) = ranges.split_first() else {
            return visit(self);
        };
        for value in first.start.at(self)..first.end.at(self) {
            self.vars[first.slot] = value;
            self.for_each(inner, visit);
        }
    }

    pub fn collect<T>(&mut self, ranges: &[Loop], each: impl Fn(&mut State) -> T) -> Vec<T> {
        let mut all = Vec::new();
        self.for_each(ranges, &mut |state| all.push(each(state)));
        all
    }

    /// Whether some tensor may hold an infinity or a NaN, which a gradient may multiply by the zero
    /// of padding.
    pub fn may_spread_nan(&self) -> bool {
        self.tensors.iter().any(|tensor| match tensor {
            Elements::Reals(reals) => reals.iter().any(|&id| !self.tape.value(id).is_finite()),
            Elements::Ints(_) => false,
        })
    }
}

/// A variable, and the range that it runs over.
#[derive(Clone)]
pub struct Loop {
    pub slot: usize,
    pub start: Int,
    pub end: Int,
}

impl Loop {
    pub fn var(&self) -> Int {
        let (slot, low) = (self.slot, self.start.low);
        let high = self.end.high.saturating_sub(1).max(low);
        Int::new(format!("i{slot}"), [low, high], move |state| {
            state.vars[slot]
        })
    }
}

pub fn wrap(dtype: DType, value: i64) -> i64 {
    let [low, high] = limits(dtype).map(i128::from);
    ((i128::from(value) - low).rem_euclid(high - low + 1) + low) as i64
}

pub fn limits(dtype: DType) -> [i64; 2] {
    match dtype {
        DType::I8 => [-128, 127],
        DType::U8 => [0, 255],
        DType::I16 => [-32768, 32767],
        DType::U16 => [0, 65535],
        DType::I32 => [i32::MIN.into(), i32::MAX.into()],
        DType::U32 => [0, u32::MAX.into()],
        _ => [i64::MIN, i64::MAX],
    }
}
