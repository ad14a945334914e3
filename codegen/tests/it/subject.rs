//! Calls of the benchmark's ops, from a line such as `softmax x=4,100`.

use std::sync::{Arc, OnceLock};

use opforge_codegen::bind::{Arg, Binding, TensorType, Vjp, bind};
use opforge_codegen::decl::{Decl, ParamKind, ScalarType, Value};
use opforge_codegen::gpu::{Layout, Request, Target};
use opforge_codegen::ir::{self, Program};
use opforge_codegen::oracle::Arguments;
use opforge_codegen::{DType, passes, syntax};

#[derive(Clone)]
pub struct Subject {
    pub program: Program,
    inputs: Vec<TensorType>,
    reals: Vec<f64>,
}

/// How every tensor of a call lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lying {
    Contiguous,
    ChannelsLast,
    /// Rows with a gap after each, from an odd address.
    Padded,
}

impl Lying {
    fn layout(self, dtype: DType, shape: &[i64]) -> Layout {
        match (self, shape) {
            (Lying::ChannelsLast, &[_, c, h, w]) => Layout {
                strides: vec![c * h * w, 1, c * w, c],
                alignment: 16,
            },
            (Lying::Padded, [outer @ .., last]) => Layout {
                alignment: dtype.size(),
                ..Layout::contiguous(&[outer, &[last + 3]].concat())
            },
            _ => Layout::contiguous(shape),
        }
    }
}

impl Subject {
    pub fn new(line: &str, dtype: DType, backward: bool) -> Subject {
        static OPS: OnceLock<Vec<Arc<Decl>>> = OnceLock::new();
        let ops = OPS
            .get_or_init(|| syntax::parse_file(include_str!("../../../benches/ops.txt")).unwrap());
        let mut words = line.split(' ');
        let name = words.next().unwrap();
        let decl = ops.iter().find(|decl| decl.name() == name).unwrap();
        let given: Vec<(&str, &str)> = words.map(|word| word.split_once('=').unwrap()).collect();
        let mut binding = Binding::default();
        let mut inputs = Vec::new();
        for param in decl.params() {
            let text = given
                .iter()
                .find(|(name, _)| *name == param.name)
                .unwrap()
                .1;
            let numbers = text.split(',').map(|number| number.parse::<f64>().unwrap());
            let mut ints = numbers.clone().map(|number| Value::Int(number as i64));
            binding.args.push(match &param.kind {
                ParamKind::Tensor(_) => {
                    let dtype = match param.name.as_str() {
                        "bounds" => DType::I32,
                        "ids" => DType::I64,
                        _ => dtype,
                    };
                    let shape = numbers.map(|size| size as usize).collect();
                    inputs.push(TensorType { dtype, shape });
                    Arg::Tensor(inputs[inputs.len() - 1].clone())
                }
                ParamKind::Scalar {
                    ty: ScalarType::F64,
                    ..
                } => Arg::Value(Value::Real(text.parse().unwrap())),
                ParamKind::Scalar {
                    array_len: Some(_), ..
                } => Arg::Value(Value::Array(ints.collect())),
                _ => Arg::Value(ints.next().unwrap()),
            });
        }
        let mut program = bind(decl, &binding).unwrap();
        if backward {
            let shape = &program.graph.tensor(program.outputs[0]).shape;
            let shape = shape.iter().map(|&size| size as usize).collect();
            let floats = (0..inputs.len())
                .filter(|&at| inputs[at].dtype.is_float())
                .collect();
            inputs.push(TensorType { dtype, shape });
            binding.vjps.push(Vjp {
                cotangents: vec![inputs.last().cloned()],
                inputs: floats,
            });
            program = bind(decl, &binding).unwrap();
        }
        Subject {
            program: passes::prepare(program).unwrap(),
            inputs,
            reals: binding.reals().collect(),
        }
    }

    pub fn request(&self, lying: Lying) -> Request {
        let input = |ty: &TensorType| {
            let shape: Vec<i64> = ty.shape.iter().map(|&size| size as i64).collect();
            lying.layout(ty.dtype, &shape)
        };
        let outputs = self
            .program
            .outputs
            .iter()
            .map(|&id| self.program.graph.tensor(id));
        Request {
            target: Target::typical(90),
            inputs: self.inputs.iter().map(input).collect(),
            outputs: outputs
                .map(|tensor| lying.layout(tensor.dtype, &tensor.shape))
                .collect(),
            accumulate: false,
            generic: false,
            tf32: false,
            choice: None,
        }
    }

    /// Seeded values. Integers are small, so that they serve as ids and as bounds.
    pub fn arguments(&self) -> Arguments {
        let mut state = 1_u64;
        let mut next = |dtype: DType| {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            match dtype.is_float() {
                true => ir::Value::Real((state >> 54) as f64 / 256.0 - 2.0),
                false => ir::Value::Int((state >> 61) as i64),
            }
        };
        let values = |ty: &TensorType| {
            (0..ty.shape.iter().product())
                .map(|_| next(ty.dtype))
                .collect()
        };
        Arguments {
            tensors: self.inputs.iter().map(values).collect(),
            ints: Vec::new(),
            reals: self.reals.clone(),
        }
    }
}
