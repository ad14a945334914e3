//! The plain evaluator of the op IR: slow, and simple enough to test everything else against.

use crate::ir::{
    Fold, Graph, Id, Node, Program, ReduceOp, Rule, Source, TensorId, Type, Value, Var,
};

/// What a program takes at launch, each kind by position.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    /// Row-major elements, which are rounded or wrapped to the input's dtype as they are read.
    pub tensors: Vec<Vec<Value>>,
    pub ints: Vec<i64>,
    pub reals: Vec<f64>,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// The row-major elements of each output, and then of each input that is written.
    pub outputs: Vec<Vec<Value>>,
    /// The messages of the requirements and checks that failed.
    pub faults: Vec<String>,
}

/// Evaluates a program, prepared or not. Sums of reals are taken in `f64`.
pub fn run(program: &Program, arguments: &Arguments) -> Outcome {
    let graph = &program.graph;
    let mut oracle = Oracle::new(graph, arguments);
    for tensor in program.live_tensors() {
        oracle.tensors[tensor.index()] = oracle.compute(tensor);
    }
    let mut faults = Vec::new();
    for requirement in &program.requirements {
        if !oracle.value(requirement.holds).is_true() {
            faults.push(requirement.message.clone());
        }
    }
    for check in &program.checks {
        let mut found = false;
        oracle.for_each_point(graph.free_vars(check.bad), &mut |oracle| {
            found = found || !matches!(oracle.value(check.bad), Value::Bool(false) | Value::Int(0));
        });
        if found {
            faults.push(check.message.clone());
        }
    }
    let mut changes = Vec::new();
    for write in &program.writes {
        oracle.for_each_source(&write.over, write.guard, &mut |oracle| {
            let at = oracle.position(write.target, &write.index);
            changes.extend(at.map(|at| (write.target, at, oracle.value(write.value))));
        });
    }
    for (target, at, value) in changes {
        oracle.tensors[target.index()][at] = value.stored(graph.tensor(target).dtype);
    }
    let elements = |&output: &TensorId| {
        let places = graph.places(output, &arguments.ints).into_iter();
        places
            .map(|at| oracle.tensors[output.index()][at])
            .collect()
    };
    Outcome {
        outputs: program
            .outputs
            .iter()
            .chain(&program.targets())
            .map(elements)
            .collect(),
        faults,
    }
}

/// Whether the condition, once false, stays false as `var` rises.
fn is_upper_bound(graph: &Graph, condition: Id, var: Var) -> bool {
    graph.as_bound(condition).is_some_and(|(x, allowed)| {
        let mut terms = graph.as_linear(x).terms.into_iter();
        terms.all(|(term, slope)| match *graph.node(term) == Node::Var(var) {
            true if slope > 0 => allowed.low == i64::MIN,
            true => allowed.high == i64::MAX,
            false => !graph.mentions(term, var),
        })
    })
}

/// Whether `a` is strictly the better value for a winner.
fn beats(op: ReduceOp, a: Value, b: Value) -> bool {
    let (lesser, greater) = if op == ReduceOp::Max { (b, a) } else { (a, b) };
    match (lesser, greater) {
        (Value::Int(lesser), Value::Int(greater)) => lesser < greater,
        _ => lesser.real() < greater.real() || a.real().is_nan() && !b.real().is_nan(),
    }
}

struct Oracle<'a> {
    graph: &'a Graph,
    arguments: &'a Arguments,
    tensors: Vec<Vec<Value>>,
    clock: u64,
    /// Each variable's value, and when it was set.
    vars: Vec<(Value, u64)>,
    /// Each node's value, and when it was computed. It holds until one of its variables is set.
    known: Vec<Option<(Value, u64)>>,
}

impl<'a> Oracle<'a> {
    fn new(graph: &'a Graph, arguments: &'a Arguments) -> Self {
        Oracle {
            graph,
            arguments,
            tensors: vec![Vec::new(); graph.tensor_count()],
            clock: 0,
            vars: vec![(Value::Int(0), 0); graph.var_count()],
            known: vec![None; graph.node_count()],
        }
    }

    fn compute(&mut self, id: TensorId) -> Vec<Value> {
        let tensor = self.graph.tensor(id);
        let mut values = Vec::new();
        match &tensor.source {
            _ if tensor.elements() == 0 => {}
            Source::Input(position) => {
                values = vec![Value::zero(Type::of(tensor.dtype)); tensor.elements() as usize];
                let places = self.graph.places(id, &self.arguments.ints).into_iter();
                for (at, &value) in places.zip(&self.arguments.tensors[*position]) {
                    values[at] = value;
                }
            }
            Source::Table(table) => values = table.to_vec(),
            Source::Map { axes, value } => {
                self.for_each_point(&axes.concat(), &mut |oracle| {
                    values.push(oracle.value(*value));
                });
            }
            Source::Scatter {
                over,
                guard,
                index,
                value,
            } => {
                values = vec![Value::zero(Type::of(tensor.dtype)); tensor.elements() as usize];
                self.for_each_source(over, *guard, &mut |oracle| {
                    if let Some(at) = oracle.position(id, index) {
                        let sum = ReduceOp::Sum;
                        values[at] = sum.combine(values[at], oracle.value(*value));
                    }
                });
            }
            &Source::LastPlaces { keys } => {
                values = vec![Value::Int(0); tensor.elements() as usize];
                for (position, key) in (0..).zip(&self.tensors[keys.index()]) {
                    values[key.int() as usize] = Value::Int(position);
                }
            }
            &Source::SortOrder { keys, length } => {
                for keys in self.tensors[keys.index()].chunks(length as usize) {
                    let mut order: Vec<i64> = (0..length).collect();
                    order.sort_by_key(|&position| keys[position as usize].int());
                    values.extend(order.into_iter().map(Value::Int));
                }
            }
        }
        if tensor.has_lengths() && !matches!(tensor.source, Source::Input(_)) {
            // What must not be used is spoilt, so that a use of it shows.
            let mut spoilt = vec![Value::Real(f64::NAN); values.len()];
            for at in self.graph.places(id, &self.arguments.ints) {
                spoilt[at] = values[at];
            }
            values = spoilt;
        }
        let stored = |value: Value| value.stored(tensor.dtype);
        values.into_iter().map(stored).collect()
    }

    fn position(&mut self, tensor: TensorId, index: &[Id]) -> Option<usize> {
        let mut position = 0;
        for (&at, &size) in index.iter().zip(&self.graph.tensor(tensor).shape) {
            let at = self.value(at).int();
            if !(0..size).contains(&at) {
                return None;
            }
            position = position * size + at;
        }
        Some(position as usize)
    }

    fn value(&mut self, id: Id) -> Value {
        let graph = self.graph;
        let free = graph.free_vars(id);
        if let Some((value, when)) = self.known[id.index()]
            && free.iter().all(|var| self.vars[var.index()].1 <= when)
        {
            return value;
        }
        let value = match graph.node(id) {
            Node::Var(var) | Node::State(var) => self.vars[var.index()].0,
            Node::IntArg(position) => Value::Int(self.arguments.ints[*position as usize]),
            Node::RealArg(position) => {
                Value::Real(self.arguments.reals[*position as usize]).stored(graph.precision())
            }
            Node::Load(tensor, index) => match self.position(*tensor, index) {
                Some(at) => self.tensors[tensor.index()][at],
                None => Value::zero(graph.ty(id)),
            },
            Node::Fold(fold, component) => self.fold(fold)[*component],
            _ => {
                let value = graph.apply(id, |operand| self.value(operand));
                value.expect("a program has no external values")
            }
        };
        self.known[id.index()] = Some((value, self.clock));
        value
    }

    /// Takes the steps in order, and never combines two states.
    fn fold(&mut self, fold: &Fold) -> Vec<Value> {
        let graph = self.graph;
        let count = |&(var, count): &(Var, Id)| (var, self.value(count).int());
        let over: Vec<(Var, i64)> = fold.over.iter().map(count).collect();
        let mut state = match fold.written() {
            Some(written) => written.first.iter().map(|&id| self.value(id)).collect(),
            None => graph.identities(fold),
        };
        self.repeat(&over, &mut |oracle| match &fold.rule {
            Rule::Plain(op) => state[0] = op.combine(state[0], oracle.value(fold.body[0])),
            &Rule::Winner(op) => {
                let [value, place] = [0, 1].map(|at| oracle.value(fold.body[at]));
                let is_before = place.int() < state[1].int();
                if beats(op, value, state[0]) || is_before && !beats(op, state[0], value) {
                    state.copy_from_slice(&[value, place]);
                }
            }
            Rule::Written(written) => {
                let mut held = graph.state_at(&written.state, &state);
                oracle.exchange(&mut held);
                state = fold.body.iter().map(|&id| oracle.value(id)).collect();
                oracle.exchange(&mut held);
            }
        });
        let rounded = |value: Value| match value {
            Value::Real(_) => value.stored(graph.precision()),
            _ => value,
        };
        state.into_iter().map(rounded).collect()
    }

    /// Sets variables, and leaves their old values in `pairs`.
    fn exchange(&mut self, pairs: &mut [(Var, Value)]) {
        for (var, value) in pairs {
            let new = std::mem::replace(value, self.vars[var.index()].0);
            self.set(*var, new);
        }
    }

    fn for_each_point(&mut self, vars: &[Var], visit: &mut dyn FnMut(&mut Self)) {
        let whole = |&var: &Var| (var, self.graph.extent(var));
        self.repeat(&vars.iter().map(whole).collect::<Vec<_>>(), visit);
    }

    /// Visits the points at which `guard` holds. The extent of a range from data is only a safety
    /// limit, so a loop must end where the guard says.
    fn for_each_source(&mut self, vars: &[Var], guard: Id, visit: &mut dyn FnMut(&mut Self)) {
        let graph = self.graph;
        let Some((&var, inner)) = vars.split_first() else {
            if self.value(guard).is_true() {
                visit(self);
            }
            return;
        };
        let mut ends = graph.conjuncts(guard);
        ends.retain(|&condition| {
            !inner.iter().any(|&later| graph.mentions(condition, later))
                && (!graph.mentions(condition, var) || is_upper_bound(graph, condition, var))
        });
        for value in 0..graph.extent(var) {
            self.set(var, Value::Int(value));
            if !ends.iter().all(|&end| self.value(end).is_true()) {
                break;
            }
            self.for_each_source(inner, guard, visit);
        }
    }

    fn repeat(&mut self, over: &[(Var, i64)], visit: &mut dyn FnMut(&mut Self)) {
        let Some((&(var, count), inner)) = over.split_first() else {
            return visit(self);
        };
        let outer_value = self.vars[var.index()].0;
        for value in 0..count.min(self.graph.extent(var)) {
            self.set(var, Value::Int(value));
            self.repeat(inner, visit);
        }
        self.set(var, outer_value);
    }

    fn set(&mut self, var: Var, value: Value) {
        self.clock += 1;
        self.vars[var.index()] = (value, self.clock);
    }
}
