//! A random op with its arguments, and the properties that need only the oracle.

use std::sync::Arc;

use opforge_codegen::front::bind::{Arg, Binding, TensorType, Vjp, bind};
use opforge_codegen::front::decl::Decl;
use opforge_codegen::front::syntax;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{Program, Source, Value};
use opforge_codegen::{DType, transform};

use super::generate::{Rng, random_op};

/// The positions of the float inputs.
const FLOATS: [usize; 2] = [0, 1];

/// The op of one seed, or one of its derivatives.
#[derive(Clone)]
pub struct Case {
    pub seed: u64,
    pub text: String,
    pub decl: Arc<Decl>,
    pub binding: Binding,
    /// The type of each input, cotangents included.
    pub types: Vec<TensorType>,
    pub arguments: Arguments,
}

fn random_reals(rng: &mut Rng, ty: &TensorType) -> Vec<Value> {
    let element = |_| Value::Real(rng.real()).stored(ty.dtype);
    (0..ty.shape.iter().product::<usize>())
        .map(element)
        .collect()
}

/// Uniform ids, ids that are mostly equal, or rising offsets.
fn random_ids(rng: &mut Rng, count: usize) -> Vec<Value> {
    let (style, common) = (rng.int(0, 2), rng.int(0, 2));
    let mut ids: Vec<i64> = (0..count).map(|_| rng.int(-1, 9)).collect();
    match style {
        0 => ids.sort_unstable(),
        1 => ids
            .iter_mut()
            .filter(|id| **id < 7)
            .for_each(|id| *id = common),
        _ => {}
    }
    ids.into_iter().map(Value::Int).collect()
}

fn dot(left: &[Vec<Value>], right: &[Vec<Value>]) -> (f64, f64) {
    let pairs = left.iter().flatten().zip(right.iter().flatten());
    let products = pairs.map(|(a, b)| a.real() * b.real());
    products.fold((0.0, 0.0), |(sum, size), p| (sum + p, size + p.abs()))
}

impl Case {
    pub fn new(seed: u64, dtype: DType) -> Case {
        let rng = &mut Rng(seed);
        let op = random_op(rng);
        let decls = syntax::parse_file(&op.text);
        let decl = decls.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{}", op.text));
        let dtypes = [dtype, dtype, rng.pick(&[DType::I32, DType::I64, DType::I8])];
        let typed = |(dtype, shape)| TensorType { dtype, shape };
        let types: Vec<TensorType> = dtypes.into_iter().zip(op.shapes).map(typed).collect();
        let mut tensors = FLOATS.map(|at| random_reals(rng, &types[at])).to_vec();
        tensors.push(random_ids(rng, types[2].shape[0]));
        Case {
            seed,
            text: op.text,
            decl: decl[0].clone(),
            binding: Binding {
                args: types.iter().cloned().map(Arg::Tensor).collect(),
                ..Binding::default()
            },
            types,
            arguments: Arguments {
                tensors,
                ..Arguments::default()
            },
        }
    }

    /// The gradients of this case's results, for random cotangents.
    pub fn gradient(&self) -> Case {
        let (program, mut next) = (self.program(), self.clone());
        let rng = &mut Rng(!self.seed ^ self.types.len() as u64);
        let mut cotangents = Vec::new();
        for &output in &program.outputs {
            let output = program.graph.tensor(output);
            let ty = TensorType {
                dtype: output.dtype,
                shape: output.shape.iter().map(|&size| size as usize).collect(),
            };
            next.arguments.tensors.push(random_reals(rng, &ty));
            next.types.push(ty.clone());
            cotangents.push(Some(ty));
        }
        let inputs = FLOATS.to_vec();
        next.binding.vjps.push(Vjp { cotangents, inputs });
        next
    }

    #[track_caller]
    pub fn fail(&self, why: impl std::fmt::Display) -> ! {
        let (seed, order, dtype) = (self.seed, self.binding.vjps.len(), self.types[0].dtype);
        panic!(
            "seed {seed}, {dtype}, derivative {order}: {why}\n{}",
            self.text
        )
    }

    pub fn program(&self) -> Program {
        bind(&self.decl, &self.binding).unwrap_or_else(|error| self.fail(error))
    }

    pub fn prepared(&self) -> Program {
        transform::prepare(self.program()).unwrap_or_else(|error| self.fail(error))
    }

    /// The results of the program as it was bound, before any pass.
    pub fn expected(&self) -> Vec<Vec<Value>> {
        let outcome = oracle::run(&self.program(), &self.arguments);
        match outcome.faults.first() {
            Some(fault) => self.fail(fault),
            None => outcome.outputs,
        }
    }

    #[track_caller]
    pub fn assert_close(&self, what: &str, found: &[Vec<Value>], expected: &[Vec<Value>]) {
        let tolerance = match self.types[0].dtype {
            DType::F64 => 1e-9,
            DType::F32 => 5e-4,
            _ => 2e-2,
        };
        assert_eq!(found.len(), expected.len());
        for (output, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert_eq!(found.len(), expected.len());
            let scale = expected
                .iter()
                .fold(0.1, |most, value| value.real().abs().max(most));
            for (at, (a, b)) in found.iter().zip(expected).enumerate() {
                let (a, b) = (a.real(), b.real());
                if !(a == b || (a - b).abs() <= tolerance * scale) {
                    let place = format!("{what}: element {at} of result {output}");
                    self.fail(format!("{place} is {a}, not {b}\n{}", self.prepared()));
                }
            }
        }
    }

    /// Preparing leaves only maps, and changes no result.
    pub fn check_prepared(&self) {
        let prepared = self.prepared();
        let is_scatter =
            |&id: &_| matches!(prepared.graph.tensor(id).source, Source::Scatter { .. });
        assert!(!prepared.live_tensors().iter().any(is_scatter));
        let outcome = oracle::run(&prepared, &self.arguments);
        assert_eq!(outcome.faults, [""; 0], "seed {}", self.seed);
        self.assert_close("prepared", &outcome.outputs, &self.expected());
    }

    /// `<g, J v> = <Jᵀ g, v>`, with `J v` from central differences. The case must be in `f64`.
    pub fn check_adjoint_identity(&self) {
        let gradient = self.gradient();
        let cotangents = &gradient.arguments.tensors[self.types.len()..];
        let rng = &mut Rng(self.seed.wrapping_mul(31));
        let direction = FLOATS.map(|at| random_reals(rng, &self.types[at]));
        let (derived, size) = dot(&gradient.expected(), &direction);
        let program = self.program();
        let loss = |step: f64| {
            let mut moved = self.arguments.clone();
            for (tensor, direction) in moved.tensors.iter_mut().zip(&direction) {
                for (element, by) in tensor.iter_mut().zip(direction) {
                    *element = Value::Real(element.real() + step * by.real());
                }
            }
            dot(&oracle::run(&program, &moved).outputs, cotangents).0
        };
        // A long step may cross a kink, and a short one is noisy.
        let measured = |step: f64| (loss(step) - loss(-step)) / (2.0 * step);
        let agrees = |step: f64| (measured(step) - derived).abs() <= 1e-5 * (size + 1.0);
        if !agrees(1e-6) && !agrees(1e-8) {
            self.fail(format!("the slope is {}, not {derived}", measured(1e-6)));
        }
    }
}
