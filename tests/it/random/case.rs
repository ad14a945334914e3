//! A random op with its arguments, and what the reference allows its results to be.

use opforge::__private::runtime::call::{GradientStep, RawCall};
use opforge::__private::runtime::raw::RawView;
use opforge::text::Op;
use opforge_codegen::front::bind::TensorType;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{Program, Source, Value};
use opforge_codegen::{DType, transform};

use super::data::{self, Spread};
use super::generate::random_op;
use super::reference::{Arithmetic, Elements, Id, Interval, State, round};
use super::rng::Rng;

/// What one element of a result may be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowed {
    /// Before it is rounded to the result's type.
    Real(Interval),
    Int(i64),
    /// The formula overflows, or its rounding errors decide a branch or an integer.
    SetAside,
}

/// The op of one seed, or one of its derivatives.
#[derive(Clone)]
pub struct Case {
    pub seed: u64,
    pub text: String,
    pub spreads: [Spread; 2],
    op: Op,
    names: Vec<String>,
    scalars: Vec<(String, String)>,
    arithmetic: Arithmetic,
    /// The type of each input, cotangents included.
    pub types: Vec<TensorType>,
    pub tensors: Vec<Vec<Value>>,
    /// For each step of differentiation, the input that is each result's cotangent.
    steps: Vec<Vec<Option<usize>>>,
    pub results: Vec<(TensorType, Vec<Allowed>)>,
    /// See [`State::may_spread_nan`].
    may_spread_nan: bool,
}

/// From this seed on, ops also scan, sort and change tensors.
const FIRST_WITH_STATE: u64 = 100_000;

fn count(ty: &TensorType) -> usize {
    ty.shape.iter().product()
}

fn given(state: &mut State, dtype: DType, values: &[Value]) -> Elements {
    match dtype.is_float() {
        true => Elements::Reals(values.iter().map(|x| state.tape.input(x.real())).collect()),
        false => Elements::Ints(values.iter().map(|x| Some(x.int())).collect()),
    }
}

fn allowed(state: &State, elements: &Elements) -> Vec<Allowed> {
    let real = |&id: &Id| match state.tape.value(id) {
        value if value.is_unknown() => Allowed::SetAside,
        value => Allowed::Real(value),
    };
    let int = |int: &Option<i64>| int.map_or(Allowed::SetAside, Allowed::Int);
    match elements {
        Elements::Reals(reals) => reals.iter().map(real).collect(),
        Elements::Ints(ints) => ints.iter().map(int).collect(),
    }
}

impl Case {
    /// The op of a seed, and its derivatives up to `order` for random cotangents.
    pub fn with_derivatives(seed: u64, order: usize) -> Vec<Case> {
        let rng = &mut Rng(seed);
        let dtypes = [DType::F32, DType::F16, DType::F32, DType::F64, DType::BF16];
        let op = random_op(
            rng,
            dtypes[seed as usize % dtypes.len()],
            seed >= FIRST_WITH_STATE,
        );
        let spreads = Spread::random(rng);
        let (names, types): (Vec<_>, Vec<_>) = op.inputs.into_iter().unzip();
        let elements = |(name, ty): (&String, &TensorType)| match name.as_str() {
            "x" => spreads[0].reals(rng, ty.dtype, count(ty)),
            "ids" => data::ids(rng, ty.dtype, count(ty)),
            "wide" => data::integers(rng, ty.dtype, count(ty)),
            _ => spreads[1].reals(rng, ty.dtype, count(ty)),
        };
        let parsed = Op::parse(&op.text, "f");
        let mut case = Case {
            seed,
            spreads,
            op: parsed.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{}", op.text)),
            text: op.text,
            scalars: op.scalars,
            arithmetic: Arithmetic {
                is_quick: types[..2].iter().any(|ty| ty.dtype.size() == 2),
                ..Arithmetic::of(op.working_type)
            },
            tensors: names.iter().zip(&types).map(elements).collect(),
            names,
            types,
            steps: Vec::new(),
            results: Vec::new(),
            may_spread_nan: false,
        };

        let state = &mut State::new(case.arithmetic, op.vars);
        for (ty, values) in case.types.iter().zip(&case.tensors) {
            let input = given(state, ty.dtype, values);
            state.tensors.push(input);
        }
        for stage in &op.stages {
            let elements = stage.at(state);
            state.tensors.push(elements);
        }
        let outputs = op.outputs.into_iter();
        let mut results: Vec<_> = outputs.map(|(term, ty)| (ty, term.at(state))).collect();
        let mut cases = Vec::new();
        loop {
            let bounds = results
                .iter()
                .map(|(ty, elements)| (ty.clone(), allowed(state, elements)));
            case.results = bounds.collect();
            cases.push(case.clone());
            if cases.len() > order {
                return cases;
            }
            results = case.differentiate(rng, state, &results);
        }
    }

    /// The same, with the sizes of its first four inputs passed at launch.
    pub fn with_lengths(mut self) -> Case {
        let inputs = self.names.iter().zip(&self.types).take(4);
        let sizes = inputs.flat_map(|(name, ty)| {
            (0..ty.shape.len()).map(move |axis| format!("{}{axis}", name.to_uppercase()))
        });
        let (before, function) = self.text.rsplit_once("]\nfn f<").unwrap();
        let items = before.rsplit_once("#[op").unwrap().0;
        let sizes = Vec::from_iter(sizes).join(", ");
        self.text = format!("{items}#[op(dynamic({sizes}))]\nfn f<{function}");
        self.op = Op::parse(&self.text, "f").unwrap_or_else(|error| self.fail(error));
        self
    }

    /// The places of the op's own float inputs.
    fn floats(&self) -> Vec<usize> {
        let places = 0..self.names.len();
        places
            .filter(|&at| self.types[at].dtype.is_float())
            .collect()
    }

    /// Adds a step of differentiation, and gives its results.
    fn differentiate(
        &mut self,
        rng: &mut Rng,
        state: &mut State,
        results: &[(TensorType, Elements)],
    ) -> Vec<(TensorType, Elements)> {
        let (mut seeds, mut step) = (Vec::new(), Vec::new());
        for (ty, result) in results {
            step.push(ty.dtype.is_float().then_some(self.types.len()));
            if let Elements::Reals(result) = result {
                let values = Spread::Ordinary.reals(rng, ty.dtype, count(ty));
                let cotangent = given(state, ty.dtype, &values).reals();
                seeds.extend(result.iter().copied().zip(cotangent.iter().copied()));
                self.types.push(ty.clone());
                self.tensors.push(values);
            }
        }
        self.steps.push(step);
        self.may_spread_nan = state.may_spread_nan();
        let floats = self.floats();
        let wanted = floats
            .iter()
            .flat_map(|&at| state.tensors[at].reals().to_vec());
        let wanted: Vec<Id> = wanted.collect();
        let mut gradients = state.tape.gradient(&seeds, &wanted).into_iter();
        let gradient = |at: usize| {
            let ty = self.types[at].clone();
            let elements = gradients.by_ref().take(count(&ty)).collect();
            (ty, Elements::Reals(elements))
        };
        floats.into_iter().map(gradient).collect()
    }

    #[track_caller]
    pub fn fail(&self, why: impl std::fmt::Display) -> ! {
        let dtypes: Vec<_> = self.types.iter().map(|ty| (ty.dtype, &ty.shape)).collect();
        panic!(
            "seed {}, derivative {}: {why}\n{dtypes:?}, {:?}, {:?}\n{}",
            self.seed,
            self.steps.len(),
            self.spreads,
            self.scalars,
            self.text
        )
    }

    /// The call on a view of each input.
    pub fn call<'a>(&'a self, views: &[RawView<'a>]) -> RawCall<'a> {
        let mut arguments = self.op.arguments();
        for (name, view) in self.names.iter().zip(views) {
            arguments = arguments.raw_tensor(name, view.clone());
        }
        for (name, value) in &self.scalars {
            arguments = arguments.set(name, value);
        }
        let mut call = arguments
            .raw_call()
            .unwrap_or_else(|error| self.fail(error));
        let step = |cotangents: &Vec<Option<usize>>| GradientStep {
            cotangents: cotangents
                .iter()
                .map(|at| at.map(|at| views[at].clone()))
                .collect(),
            inputs: self.floats(),
        };
        call.steps = self.steps.iter().map(step).collect();
        call
    }

    /// The program as it is bound, before any pass, and what it takes at launch.
    fn bound(&self) -> (Program, Arguments) {
        let placeholder = |ty: &TensorType| RawView::placeholder(ty.dtype, &ty.shape).unwrap();
        let call = self.call(&Vec::from_iter(self.types.iter().map(placeholder)));
        let problem = call.to_be_planned(None);
        let (program, _, ints) = problem.unwrap_or_else(|error| self.fail(error));
        let arguments = Arguments {
            tensors: self.tensors.clone(),
            ints,
            reals: call.binding().reals().collect(),
        };
        (program, arguments)
    }

    pub fn prepared(&self) -> (Program, Arguments) {
        let (program, arguments) = self.bound();
        let program = transform::prepare(program).unwrap_or_else(|error| self.fail(error));
        (program, arguments)
    }

    /// Whether the results can be added to ones, with no integer to overflow.
    pub fn can_accumulate(&self) -> bool {
        self.results.iter().all(|(ty, _)| ty.dtype.is_float())
    }

    fn allows(&self, allowed: Allowed, dtype: DType, added_to_one: bool, found: Value) -> bool {
        let mut value = match allowed {
            Allowed::SetAside => return true,
            Allowed::Int(int) => return found == Value::Int(int),
            Allowed::Real(value) => value,
        };
        if added_to_one {
            // The result may or may not be rounded to its type before it is added.
            let ends = Arithmetic::of(dtype);
            let rounding = (value.magnitude().min(ends.greatest) * ends.epsilon + ends.least) / 2.0;
            let terms = [
                value.hull(value.stored(dtype)),
                Interval::new(-rounding, rounding),
                Interval::exactly(1.0),
            ];
            value = self.arithmetic.sum(terms.into_iter());
        }
        let stored = Interval::new(round(dtype, value.low), round(dtype, value.high));
        stored.allows(found.real()) || (self.may_spread_nan && found.real().is_nan())
    }

    #[track_caller]
    pub fn check(&self, what: &str, found: &[Vec<Value>], added_to_one: bool) {
        assert_eq!(found.len(), self.results.len());
        for (result, (found, (ty, allowed))) in found.iter().zip(&self.results).enumerate() {
            assert_eq!(found.len(), allowed.len());
            let is_wrong =
                |&at: &usize| !self.allows(allowed[at], ty.dtype, added_to_one, found[at]);
            let wrong: Vec<usize> = (0..found.len()).filter(is_wrong).collect();
            if let Some(&at) = wrong.first() {
                self.fail(format!(
                    "element {at} of result {result} is {:?}, not {:?}; {} of {} are wrong\n{what}",
                    found[at],
                    allowed[at],
                    wrong.len(),
                    found.len()
                ));
            }
        }
    }

    /// Preparing leaves only maps. The oracle, which other tests rely on, runs them rightly.
    pub fn check_prepared(&self) {
        let (program, arguments) = self.prepared();
        let is_scatter =
            |&id: &_| matches!(program.graph.tensor(id).source, Source::Scatter { .. });
        assert!(!program.live_tensors().iter().any(is_scatter));
        let outcome = oracle::run(&program, &arguments);
        if let Some(fault) = outcome.faults.first() {
            self.fail(fault);
        }
        self.check("prepared", &outcome.outputs, false);
    }
}
