//! Runs prepared programs on the CPU.

use opforge_codegen::ir::{Program, Source, Value};
use opforge_codegen::{DType, oracle};

/// How the caller's tensors lie in memory, and what to do with the results.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The strides of each input, in elements. Those of an input that is not read are ignored.
    pub inputs: Vec<Vec<usize>>,
    /// The strides of each output, which must not overlap itself.
    pub outputs: Vec<Vec<usize>>,
    /// Add the results to what the outputs hold.
    pub accumulate: bool,
}

/// Why a run gave no valid result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The program's check at this position failed.
    Fault(usize),
    /// A temporary of this many bytes could not be allocated.
    OutOfMemory(usize),
}

/// A program compiled for one [`Request`].
pub struct Executable {
    program: Program,
    request: Request,
}

impl Executable {
    /// Compiles a program that `passes::prepare` gave. Its requirements are the caller's to test.
    pub fn new(program: &Program, request: &Request) -> Executable {
        Executable {
            program: program.clone(),
            request: request.clone(),
        }
    }

    /// Runs the program. Each slice starts at its tensor's first element, is aligned for its
    /// dtype, and reaches at least to its last element. An input that is not read may be empty.
    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        ints: &[i64],
        reals: &[f64],
    ) -> Result<(), Failure> {
        let graph = &self.program.graph;
        let mut arguments = oracle::Arguments {
            tensors: vec![Vec::new(); inputs.len()],
            ints: ints.to_vec(),
            reals: reals.to_vec(),
        };
        for id in self.program.live_tensors() {
            let tensor = graph.tensor(id);
            if let Source::Input(at) = tensor.source {
                arguments.tensors[at] = (0..tensor.elements() as usize)
                    .map(|flat| position(&tensor.shape, &self.request.inputs[at], flat))
                    .map(|position| read(tensor.dtype, inputs[at], position))
                    .collect();
            }
        }
        let outcome = oracle::run(&self.program, &arguments);
        let mut checks = self.program.checks.iter();
        if let Some(at) = checks.position(|check| outcome.faults.contains(&check.message)) {
            return Err(Failure::Fault(at));
        }
        for (at, values) in outcome.outputs.into_iter().enumerate() {
            let tensor = graph.tensor(self.program.outputs[at]);
            for (flat, mut value) in values.into_iter().enumerate() {
                let position = position(&tensor.shape, &self.request.outputs[at], flat);
                if self.request.accumulate {
                    let old = read(tensor.dtype, outputs[at], position);
                    value = opforge_codegen::ir::ReduceOp::Sum.combine(old, value);
                }
                let mut bytes = Vec::new();
                value.encode(tensor.dtype, &mut bytes);
                outputs[at][position * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
            }
        }
        Ok(())
    }
}

fn position(shape: &[i64], strides: &[usize], mut flat: usize) -> usize {
    let mut position = 0;
    for (&size, stride) in shape.iter().zip(strides).rev() {
        position += flat % size as usize * stride;
        flat /= size as usize;
    }
    position
}

fn read(dtype: DType, bytes: &[u8], position: usize) -> Value {
    let mut word = [0; 8];
    word[..dtype.size()].copy_from_slice(&bytes[position * dtype.size()..][..dtype.size()]);
    let bits = u64::from_le_bytes(word);
    match dtype {
        DType::F16 => Value::Real(half::f16::from_bits(bits as u16).to_f64()),
        DType::BF16 => Value::Real(half::bf16::from_bits(bits as u16).to_f64()),
        DType::F32 => Value::Real(f32::from_bits(bits as u32).into()),
        DType::F64 => Value::Real(f64::from_bits(bits)),
        _ => Value::Int(dtype.wrap(bits as i64)),
    }
}
