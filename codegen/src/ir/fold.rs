//! The fold, which underlies every reduction: a tuple carried through the points of a range.

use std::sync::Arc;

use super::{Graph, Id, IntOp, Interval, Node, ReduceOp, Substitution, Type, Value, Var};

/// Carries a state of integers and reals through all values of some variables, the last fastest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    /// Each variable and how many values it takes: at most its extent, and none if negative.
    /// A count does not mention the variables of its own fold.
    pub over: Box<[(Var, Id)]>,
    /// One expression for each component of the state, which `rule` makes a step of.
    pub body: Box<[Id]>,
    pub rule: Rule,
}

/// A fold's first state, its step, and how two states combine. Under a named rule the first state
/// is the [identity](Graph::identities), and a step [combines](Graph::combine) it with the body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// A sum, maximum or minimum of one value. Passes see it as a [`Reduce`].
    Plain(ReduceOp),
    /// The greatest or least of (value, place). A NaN beats any number, and of equals or of NaNs
    /// the least place wins, so terms may come in any order.
    Winner(ReduceOp),
    /// The body is the next state.
    Written(Written),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Written {
    /// What stands for the state in the body: see [`Graph::new_state`].
    pub state: Box<[Id]>,
    /// Like a count, this mentions none of the fold's own variables.
    pub first: Box<[Id]>,
    /// With none, the steps run in order.
    pub combine: Option<Combine>,
}

/// The state after two runs of terms, from the state after each alone. It is associative, and the
/// first state is its identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Combine {
    pub earlier: Box<[Id]>,
    pub later: Box<[Id]>,
    /// These read no tensor and mention the two states alone, so no pass need visit them.
    pub both: Box<[Id]>,
    pub commutes: bool,
}

/// A view of a fold under [`Rule::Plain`].
#[derive(Clone, Debug)]
pub struct Reduce {
    pub op: ReduceOp,
    pub over: Box<[(Var, Id)]>,
    pub body: Id,
}

impl Reduce {
    pub fn vars(&self) -> Vec<Var> {
        self.over.iter().map(|&(var, _)| var).collect()
    }
}

impl Fold {
    pub fn vars(&self) -> Vec<Var> {
        self.over.iter().map(|&(var, _)| var).collect()
    }

    /// The operation of a plain sum, maximum or minimum.
    pub fn op(&self) -> Option<ReduceOp> {
        match self.rule {
            Rule::Plain(op) => Some(op),
            _ => None,
        }
    }

    pub fn written(&self) -> Option<&Written> {
        match &self.rule {
            Rule::Written(written) => Some(written),
            _ => None,
        }
    }

    /// Whether consecutive runs of terms may be folded apart.
    pub fn combines(&self) -> bool {
        self.written().is_none_or(|rule| rule.combine.is_some())
    }

    /// Whether terms may be taken in any order.
    pub fn commutes(&self) -> bool {
        let commutes = |combine: &Combine| combine.commutes;
        (self.written()).is_none_or(|rule| rule.combine.as_ref().is_some_and(commutes))
    }

    pub fn name(&self) -> &'static str {
        match self.rule {
            Rule::Plain(ReduceOp::Sum) => "sum",
            Rule::Plain(ReduceOp::Max) => "max",
            Rule::Plain(ReduceOp::Min) => "min",
            Rule::Winner(ReduceOp::Max) => "argmax",
            Rule::Winner(_) => "argmin",
            Rule::Written(_) => "fold",
        }
    }

    /// The operands that are computed before the first step: the counts and the first state.
    pub fn header(&self) -> impl Iterator<Item = Id> {
        let first = self.written().into_iter().flat_map(|rule| &rule.first);
        let counts = self.over.iter().map(|(_, count)| count);
        counts.chain(first).copied()
    }

    pub(super) fn header_mut(&mut self) -> impl Iterator<Item = &mut Id> {
        let first: &mut [Id] = match &mut self.rule {
            Rule::Written(written) => &mut written.first,
            _ => &mut [],
        };
        self.over.iter_mut().map(|(_, count)| count).chain(first)
    }
}

impl Graph {
    /// A new variable for one component of a state. `range` matters for integers only, and must
    /// hold after every step.
    pub fn new_state(&mut self, ty: Type, range: Interval) -> Id {
        let var = self.new_var(1);
        self.intern(Node::State(var), ty, range)
    }

    /// Pairs the variable of each component of `state` with its value.
    pub fn state_at<T: Copy>(&self, state: &[Id], values: &[T]) -> Vec<(Var, T)> {
        let vars = state.iter().map(|&id| self.free_vars(id)[0]);
        vars.zip(values.iter().copied()).collect()
    }

    /// The variables that a fold binds in its body: its indices, and then its state's.
    pub fn bound_vars(&self, fold: &Fold) -> impl Iterator<Item = Var> {
        let state = fold.written().into_iter().flat_map(|rule| &rule.state);
        let indices = fold.over.iter().map(|&(var, _)| var);
        indices.chain(state.map(|&id| self.free_vars(id)[0]))
    }

    pub fn body_mentions(&self, fold: &Fold, var: Var) -> bool {
        fold.body.iter().any(|&id| self.mentions(id, var))
    }

    /// The fold of which `id` is a component.
    pub fn as_fold(&self, id: Id) -> Option<&Arc<Fold>> {
        match self.node(id) {
            Node::Fold(fold, _) => Some(fold),
            _ => None,
        }
    }

    pub fn as_reduce(&self, id: Id) -> Option<Reduce> {
        let fold = self.as_fold(id)?;
        Some(Reduce {
            op: fold.op()?,
            over: fold.over.clone(),
            body: fold.body[0],
        })
    }

    /// Each component of the state after the last step.
    pub fn fold(&mut self, mut fold: Fold) -> Vec<Id> {
        let (mut most, mut surely_some) = (1_i64, true);
        for &(var, count) in &fold.over {
            most = most.saturating_mul(self.range(count).high.clamp(0, self.extent(var)));
            surely_some &= self.range(count).low > 0;
        }
        if most == 0 {
            return self.first_state(&fold);
        }
        let is_sum = fold.op() == Some(ReduceOp::Sum);
        let ignores_repeats = !is_sum && fold.written().is_none();
        let repeats = |&&(var, count): &&(Var, Id)| {
            let once = self.extent(var) == 1 || ignores_repeats && !self.body_mentions(&fold, var);
            !(once && self.range(count).low > 0)
        };
        fold.over = fold.over.iter().filter(repeats).copied().collect();
        if fold.over.is_empty() || is_sum && self.is_zero(fold.body[0]) {
            let first = (fold.written()).map(|rule| self.state_at(&rule.state, &rule.first));
            return self.substitute_all(&fold.body, first.unwrap_or_default());
        }
        // A sum that only counts is the product of its counts.
        let is_given =
            |&(_, count): &(Var, Id)| self.as_int(count).is_some() || self.is_length(count);
        if is_sum
            && self.as_int(fold.body[0]).is_some()
            && most < i64::MAX
            && fold.over.iter().all(is_given)
        {
            let counts = fold
                .over
                .iter()
                .map(|&(var, count)| self.clamp(count, 0, self.extent(var)));
            let counts = Vec::from_iter(counts);
            return vec![
                counts
                    .into_iter()
                    .fold(fold.body[0], |total, count| self.mul(total, count)),
            ];
        }
        let fold = Arc::new(fold);
        let component = |(at, &body): (usize, &Id)| {
            let range = match &fold.rule {
                Rule::Written(written) => self.range(written.state[at]),
                _ if !is_sum => self.range(body),
                _ if most == i64::MAX => Interval::FULL,
                _ => Interval::new(surely_some.into(), most)
                    .apply(IntOp::Mul, self.range(body))
                    .unwrap_or(Interval::FULL),
            };
            self.intern(Node::Fold(fold.clone(), at), self.ty(body), range)
        };
        fold.body.iter().enumerate().map(component).collect()
    }

    /// A sum, maximum or minimum. Over no terms it is the [identity](Graph::identity).
    pub fn reduce(&mut self, op: ReduceOp, over: &[(Var, Id)], body: Id) -> Id {
        self.fold(Fold {
            over: over.into(),
            body: Box::new([body]),
            rule: Rule::Plain(op),
        })[0]
    }

    /// A reduction over the whole extent of each variable.
    pub fn reduce_all(&mut self, op: ReduceOp, vars: &[Var], body: Id) -> Id {
        let over = self.whole_extents(vars);
        self.reduce(op, &over, body)
    }

    pub fn whole_extents(&mut self, vars: &[Var]) -> Box<[(Var, Id)]> {
        let count = |&var: &Var| (var, self.int(self.extent(var)));
        vars.iter().map(count).collect()
    }

    /// What a reduction of `body` starts from, and gives when it is empty.
    pub fn identity(&self, op: ReduceOp, body: Id) -> Value {
        match (self.ty(body), op) {
            (Type::Real, _) => Value::Real(op.real_identity()),
            (_, ReduceOp::Sum) => Value::Int(0),
            (_, ReduceOp::Max) => Value::Int(self.range(body).low),
            (_, ReduceOp::Min) => Value::Int(self.range(body).high),
        }
    }

    /// The first state under a named rule; nothing under a written one.
    pub fn identities(&self, fold: &Fold) -> Vec<Value> {
        let ops: &[ReduceOp] = match fold.rule {
            Rule::Plain(op) => &[op],
            Rule::Winner(op) => &[op, ReduceOp::Min],
            Rule::Written(_) => &[],
        };
        let components = ops.iter().zip(&fold.body);
        components.map(|(&op, &id)| self.identity(op, id)).collect()
    }

    pub fn first_state(&mut self, fold: &Fold) -> Vec<Id> {
        if let Some(written) = fold.written() {
            return written.first.to_vec();
        }
        let values = self.identities(fold).into_iter();
        values.map(|value| self.constant(value)).collect()
    }

    /// The state after two runs of terms, from the state after each alone.
    ///
    /// # Panics
    /// Unless the fold [combines](Fold::combines).
    pub fn combine(&mut self, fold: &Fold, earlier: &[Id], later: &[Id]) -> Vec<Id> {
        match &fold.rule {
            &Rule::Plain(op) => vec![self.combine_by(op, earlier[0], later[0])],
            Rule::Winner(_) if self.first_state(fold) == earlier => later.to_vec(),
            &Rule::Winner(op) => self.better_of(op, earlier, later),
            Rule::Written(written) => {
                let combine = written.combine.as_ref().expect("the fold combines");
                let mut sides = self.state_at(&combine.earlier, earlier);
                sides.extend(self.state_at(&combine.later, later));
                self.substitute_all(&combine.both, sides)
            }
        }
    }

    pub fn combine_by(&mut self, op: ReduceOp, so_far: Id, next: Id) -> Id {
        let is_identity = op != ReduceOp::Sum && self.as_real(so_far) == Some(op.real_identity());
        match (self.ty(so_far), self.node(next)) {
            (Type::Real, _) if is_identity => next,
            (Type::Real, _) => self.real_op(op.on_reals(), so_far, next),
            // min(x, c ? a : b) = c ? a : x, for a <= x <= b
            (_, &Node::Select(condition, a, b))
                if op == ReduceOp::Min
                    && (self.range(so_far))
                        .within(Interval::new(self.range(a).high, self.range(b).low)) =>
            {
                self.select(condition, a, so_far)
            }
            _ => self.int_op(op.on_ints(), so_far, next),
        }
    }

    /// One of two states.
    pub fn select_state(&mut self, condition: Id, then: &[Id], otherwise: &[Id]) -> Vec<Id> {
        let components = then.iter().zip(otherwise);
        (components.map(|(&a, &b)| self.select(condition, a, b))).collect()
    }

    /// Makes the steps at which `condition` fails leave the state as it is.
    pub fn skip_unless(&mut self, fold: &mut Fold, condition: Id) {
        let idle = match fold.written() {
            Some(written) => written.state.to_vec(),
            None => self.first_state(fold),
        };
        fold.body = self.select_state(condition, &fold.body, &idle).into();
    }

    /// The result of `whole`, given the `state` after each `part` of its terms alone.
    pub fn fold_parts(&mut self, whole: &Fold, part: Var, state: &[Id]) -> Vec<Id> {
        let body = match whole.written() {
            Some(written) => self.combine(whole, &written.state, state).into(),
            None => state.into(),
        };
        let (over, rule) = (self.whole_extents(&[part]), whole.rule.clone());
        self.fold(Fold { over, body, rule })
    }

    /// The same fold over new variables.
    pub fn renamed(&mut self, fold: &Fold) -> Fold {
        let mut copy = fold.clone();
        let bound: Vec<Var> = self.bound_vars(fold).collect();
        let rebind = |var: Var| (var, self.rebind(&mut copy, var));
        let pairs = bound.into_iter().map(rebind).collect();
        copy.body = self.substitute_all(&fold.body, pairs).into();
        copy
    }

    /// Makes a fold bind a new variable in the place of `old`, and gives what its body must now say.
    pub(super) fn rebind(&mut self, fold: &mut Fold, old: Var) -> Id {
        if let Rule::Written(written) = &mut fold.rule
            && let Some(state) = written.state.iter_mut().find(|id| self.mentions(**id, old))
        {
            *state = self.new_state(self.ty(*state), self.range(*state));
            return *state;
        }
        let new = self.new_var(self.extent(old));
        let indices = fold.over.iter_mut().filter(|(var, _)| *var == old);
        indices.for_each(|(var, _)| *var = new);
        self.var(new)
    }

    /// One [`Substitution`] in several expressions.
    pub fn substitute_all(&mut self, ids: &[Id], pairs: Vec<(Var, Id)>) -> Vec<Id> {
        let mut substitution = Substitution::new(pairs);
        ids.iter().map(|&id| substitution.apply(self, id)).collect()
    }
}
