//! The front end and the binder, from source text to the oracle's values.

mod binding;
mod fuzz;
mod limits;
mod mistakes;
mod semantics;

use opforge_codegen::DType;
use opforge_codegen::front::bind::{Arg, Binding, TensorType, bind};
use opforge_codegen::front::decl::Value;
use opforge_codegen::front::syntax::parse_file;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{self, Program};

/// A call of the last op in some source text.
#[derive(Default)]
struct Call {
    binding: Binding,
    tensors: Vec<Vec<ir::Value>>,
}

impl Call {
    fn tensor(mut self, dtype: DType, shape: &[usize], values: Vec<ir::Value>) -> Self {
        let shape = shape.to_vec();
        self.binding
            .args
            .push(Arg::Tensor(TensorType { dtype, shape }));
        self.tensors.push(values);
        self
    }

    fn reals(self, shape: &[usize], values: &[f64]) -> Self {
        let values = values.iter().copied().map(ir::Value::Real);
        self.tensor(DType::F32, shape, values.collect())
    }

    fn ints(self, values: &[i64]) -> Self {
        let elements = values.iter().copied().map(ir::Value::Int);
        self.tensor(DType::I64, &[values.len()], elements.collect())
    }

    /// A tensor whose elements are never read.
    fn shape(self, shape: &[usize]) -> Self {
        self.reals(shape, &[])
    }

    fn value(mut self, value: Value) -> Self {
        self.binding.args.push(Arg::Value(value));
        self
    }

    fn int(self, value: i64) -> Self {
        self.value(Value::Int(value))
    }

    fn bind(&self, source: &str) -> Result<Program, String> {
        let decls = parse_file(source).unwrap_or_else(|error| panic!("{error}"));
        let program = bind(decls.last().expect("the source has an op"), &self.binding);
        let program = program.map_err(|error| error.to_string())?;
        assert_eq!(program.verify(), Ok(()));
        Ok(program)
    }

    fn refusal(&self, source: &str) -> String {
        self.bind(source)
            .map(drop)
            .expect_err("the call must be refused")
    }

    /// The elements of the first output, or the first fault.
    fn run(&self, source: &str) -> Result<Vec<f64>, String> {
        let arguments = Arguments {
            tensors: self.tensors.clone(),
            ints: self.binding.ints().collect(),
            reals: self.binding.reals().collect(),
        };
        let outcome = oracle::run(&self.bind(source).unwrap(), &arguments);
        let number = |value: &ir::Value| match *value {
            ir::Value::Int(int) => int as f64,
            real => real.real(),
        };
        match outcome.faults.first() {
            Some(fault) => Err(fault.clone()),
            None => Ok(outcome.outputs[0].iter().map(number).collect()),
        }
    }
}

fn call() -> Call {
    Call::default()
}
