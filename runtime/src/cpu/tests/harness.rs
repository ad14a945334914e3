//! Binds an op from text, and compares the executor with the oracle in several layouts.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use opforge_codegen::front::bind::{self, Arg, Binding, TensorType, Vjp};
use opforge_codegen::front::decl;
use opforge_codegen::front::syntax;
use opforge_codegen::ir::oracle;
use opforge_codegen::ir::{Program, ReduceOp, Value};
use opforge_codegen::plan::Layout;
use opforge_codegen::{DType, transform};

use crate::cpu::plan::Step;
use crate::cpu::{Executable, Failure, Request};

/// A call of the last op in some text.
#[derive(Clone)]
pub struct Case {
    text: String,
    binding: Binding,
    inputs: Vec<(TensorType, Vec<Value>)>,
}

/// A tensor's memory, in words for their alignment.
struct Memory {
    words: Vec<u64>,
    dtype: DType,
    strides: Vec<usize>,
    positions: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Arrangement {
    RowMajor,
    /// The first axis fastest.
    Reversed,
    /// With unused elements between all neighbours.
    Gapped,
}

const UNUSED: u64 = 0x5555_5555_5555_5555;

impl Memory {
    fn new(ty: &TensorType, values: &[Value], arrangement: Arrangement) -> Memory {
        let mut axes: Vec<usize> = (0..ty.shape.len()).collect();
        let gap = usize::from(matches!(arrangement, Arrangement::Gapped));
        if !matches!(arrangement, Arrangement::Reversed) {
            axes.reverse();
        }
        let (mut strides, mut span) = (vec![0; axes.len()], 1 + gap);
        for axis in axes {
            strides[axis] = span;
            span = span * ty.shape[axis].max(1) + gap;
        }
        let mut positions = vec![0];
        for (&size, &stride) in ty.shape.iter().zip(&strides) {
            let along = |start: usize| (0..size).map(move |at| start + at * stride);
            positions = positions.into_iter().flat_map(along).collect();
        }
        let size = ty.dtype.size();
        let mut words = vec![UNUSED; (span * size).div_ceil(8)];
        for (position, value) in positions.iter().zip(values) {
            let mut bytes = Vec::new();
            value.encode(ty.dtype, &mut bytes);
            cast_slice_mut(&mut words)[position * size..][..size].copy_from_slice(&bytes);
        }
        Memory {
            words,
            dtype: ty.dtype,
            strides,
            positions,
        }
    }

    /// The elements, after checking that nothing between them was written.
    fn take_values(mut self) -> Vec<Value> {
        let (dtype, size) = (self.dtype, self.dtype.size());
        let mut take = |position: &usize| {
            let element = &mut cast_slice_mut(&mut self.words)[position * size..][..size];
            let mut word = [0; 8];
            word[..size].copy_from_slice(element);
            element.fill(UNUSED as u8);
            let bits = u64::from_le_bytes(word);
            match dtype {
                DType::F16 => Value::Real(f16::from_bits(bits as u16).into()),
                DType::BF16 => Value::Real(bf16::from_bits(bits as u16).into()),
                DType::F32 => Value::Real(f32::from_bits(bits as u32).into()),
                DType::F64 => Value::Real(f64::from_bits(bits)),
                _ => Value::Int(dtype.wrap(bits as i64)),
            }
        };
        let values = self.positions.iter().map(&mut take).collect();
        assert!(self.words.iter().all(|&word| word == UNUSED));
        values
    }
}

/// Seeded multiples of 1/16 between -2 and 2, whose products and short sums are exact.
pub fn noise(seed: usize, at: usize) -> f64 {
    let mixed = (at as u64 + 1 + ((seed as u64) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed >> 58) as f64 / 16.0 - 2.0
}

impl Case {
    pub fn new(text: &str) -> Case {
        Case {
            text: text.replace("fn ", "#[op] fn "),
            binding: Binding::default(),
            inputs: Vec::new(),
        }
    }

    /// As [`Case::new`], for one op with this integer passed at launch.
    pub fn with_dynamic(text: &str, name: &str) -> Case {
        let text = format!("#[op(dynamic({name}))] {text}");
        Case {
            text,
            ..Case::new("")
        }
    }

    pub fn tensor(mut self, dtype: DType, shape: &[usize], value: impl Fn(usize) -> Value) -> Case {
        let shape = shape.to_vec();
        let values = (0..shape.iter().product()).map(value).collect();
        let ty = TensorType { dtype, shape };
        self.binding.args.push(Arg::Tensor(ty.clone()));
        self.inputs.push((ty, values));
        self
    }

    pub fn reals(self, dtype: DType, shape: &[usize]) -> Case {
        let seed = self.inputs.len();
        self.tensor(dtype, shape, |at| Value::Real(noise(seed, at)))
    }

    pub fn f32(self, shape: &[usize]) -> Case {
        self.reals(DType::F32, shape)
    }

    pub fn ints(self, dtype: DType, shape: &[usize], value: impl Fn(usize) -> i64) -> Case {
        self.tensor(dtype, shape, |at| Value::Int(value(at)))
    }

    pub fn int(mut self, value: i64) -> Case {
        self.binding.args.push(Arg::Value(decl::Value::Int(value)));
        self
    }

    pub fn real(mut self, value: f64) -> Case {
        self.binding.args.push(Arg::Value(decl::Value::Real(value)));
        self
    }

    /// The gradients of all float inputs.
    pub fn gradients(&self) -> Case {
        let mut case = self.clone();
        let mut cotangents = Vec::new();
        for ty in output_types(&self.program()) {
            if ty.dtype.is_float() {
                case = case.reals(ty.dtype, &ty.shape);
                case.binding.args.pop();
            }
            cotangents.push(ty.dtype.is_float().then_some(ty));
        }
        let mut inputs: Vec<usize> = (0..self.inputs.len()).collect();
        inputs.retain(|&at| self.inputs[at].0.dtype.is_float());
        case.binding.vjps.push(Vjp { cotangents, inputs });
        case
    }

    fn bound(&self) -> Program {
        let decls = syntax::parse_file(&self.text).unwrap();
        bind::bind(decls.last().unwrap(), &self.binding).unwrap()
    }

    pub fn program(&self) -> Program {
        transform::prepare_for_cpu(self.bound()).unwrap()
    }

    /// What each step computes, in words.
    pub fn labels(&self) -> Vec<String> {
        self.compile(&self.program(), [Arrangement::RowMajor; 2], false)
            .0
            .plan
            .labels
    }

    /// How many of the steps are matrix products.
    pub fn products(&self) -> usize {
        let program = self.program();
        let (executable, ..) = self.compile(&program, [Arrangement::RowMajor; 2], false);
        let steps = executable.plan.steps.iter();
        steps
            .filter(|step| matches!(step.0, Step::Product(..)))
            .count()
    }

    fn compile(
        &self,
        program: &Program,
        [read, written]: [Arrangement; 2],
        accumulate: bool,
    ) -> (Executable, Vec<Memory>, Vec<Memory>) {
        let input = |(ty, values): &(_, Vec<_>)| Memory::new(ty, values, read);
        let output = |ty: &TensorType| {
            let held: Vec<Value> = (0..ty.shape.iter().product()).map(held).collect();
            Memory::new(ty, &held, written)
        };
        let inputs: Vec<Memory> = self.inputs.iter().map(input).collect();
        let outputs: Vec<Memory> = output_types(program).iter().map(output).collect();
        let layout = |memory: &Memory| strided(&memory.strides);
        let strides = |all: &[Memory]| all.iter().map(layout).collect();
        let request = Request {
            inputs: strides(&inputs),
            outputs: strides(&outputs),
            accumulate,
        };
        (Executable::new(program, &request), inputs, outputs)
    }

    fn run_as(
        &self,
        program: &Program,
        arrangements: [Arrangement; 2],
        accumulate: bool,
    ) -> Result<Vec<Vec<Value>>, Failure> {
        let (executable, inputs, mut outputs) = self.compile(program, arrangements, accumulate);
        let read: Vec<&[u8]> = inputs
            .iter()
            .map(|input| cast_slice(&input.words))
            .collect();
        let written = outputs.iter_mut().map(|out| cast_slice_mut(&mut out.words));
        let ints: Vec<i64> = self.binding.ints().collect();
        let reals: Vec<f64> = self.binding.reals().collect();
        executable.run(&read, &mut written.collect::<Vec<_>>(), &ints, &reals)?;
        Ok(outputs.into_iter().map(Memory::take_values).collect())
    }

    pub fn run(&self) -> Result<Vec<Vec<Value>>, Failure> {
        self.run_as(&self.program(), [Arrangement::RowMajor; 2], false)
    }

    /// Asserts that the outputs, or the fault, are the oracle's.
    #[track_caller]
    pub fn check(&self) -> &Case {
        use Arrangement::{Gapped, Reversed, RowMajor};
        let program = self.program();
        let arguments = oracle::Arguments {
            tensors: self.inputs.iter().map(|input| input.1.clone()).collect(),
            ints: self.binding.ints().collect(),
            reals: self.binding.reals().collect(),
        };
        // This has no scatter left, so it shares little with a program that has.
        let expected = oracle::run(&transform::prepare(self.bound()).unwrap(), &arguments);
        let ways = [
            ([RowMajor, RowMajor], false),
            ([Reversed, RowMajor], true),
            ([Gapped, Reversed], false),
            ([RowMajor, Gapped], true),
        ];
        for way @ (arrangements, accumulate) in ways {
            let found = match self.run_as(&program, arrangements, accumulate) {
                Err(Failure::Fault(at, _)) => {
                    assert_eq!(Some(&program.checks[at].message), expected.faults.first());
                    continue;
                }
                outcome => outcome.unwrap(),
            };
            assert_eq!(expected.faults, [""; 0]);
            for (output, ty) in output_types(&program).iter().enumerate() {
                for (at, &found) in found[output].iter().enumerate() {
                    let mut expected = expected.outputs[output][at];
                    if accumulate {
                        expected = ReduceOp::Sum.combine(expected, held(at)).stored(ty.dtype);
                    }
                    assert!(
                        close(found, expected, ty.dtype),
                        "{way:?}: output {output} has {found:?} at {at}, not {expected:?}\n{program}"
                    );
                }
            }
        }
        self
    }

    #[track_caller]
    pub fn check_with_gradients(&self) {
        self.check().gradients().check();
    }
}

/// What an output holds before the call.
fn held(at: usize) -> Value {
    Value::Int(at as i64 % 3)
}

fn output_types(program: &Program) -> Vec<TensorType> {
    let tensors = program.outputs.iter().map(|&id| program.graph.tensor(id));
    let types = tensors.map(|tensor| TensorType {
        dtype: tensor.dtype,
        shape: tensor.shape.iter().map(|&size| size as usize).collect(),
    });
    types.collect()
}

fn close(found: Value, expected: Value, dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::F16 => 2e-3,
        DType::BF16 => 2e-2,
        DType::F32 => 1e-5,
        DType::F64 => 1e-12,
        _ => return found == expected,
    };
    let (found, expected) = (found.real(), expected.real());
    let near = (found - expected).abs() <= tolerance * (1.0 + expected.abs().min(f64::MAX));
    near && expected.is_finite() || found == expected || found.is_nan() && expected.is_nan()
}

pub fn strided(strides: &[usize]) -> Layout {
    Layout {
        strides: strides.iter().map(|&stride| stride as i64).collect(),
        ..Layout::contiguous(&[])
    }
}
