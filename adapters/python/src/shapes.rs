//! The types and shapes of a call's results, where its sizes and integers may be `torch.SymInt`s.

use std::collections::HashMap;

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::bind::{Arg, Binding, TensorType, formulas};
use opforge::__private::codegen::ir::{Comparison, Graph, Id, IntOp, Node};
use opforge::__private::runtime::raw::RawView;
use pyo3::IntoPyObjectExt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::Result;
use crate::operands::{Object, Operands, is_tensor};
use crate::torch;

/// A `torch.dtype` and a shape.
pub type ResultType<'py> = (Object<'py>, Vec<Object<'py>>);

/// To read a symbol's value makes the traced graph hold for that value alone. So values are read
/// only where no formula does without them: first those of integer arguments, then all.
pub fn result_types<'py>(operands: &Operands<'_, 'py>) -> Result<Vec<ResultType<'py>>> {
    for symbolic_ints in [true, false] {
        if let Some(types) = symbolic(operands, symbolic_ints)? {
            return Ok(types);
        }
    }
    concrete_types(operands, &[])
}

/// The places among the results of the values that a call with these `steps` saves. Sizes decide
/// which they are, so a call with symbolic ones saves none.
pub fn saved_places(operands: &Operands<'_, '_>, steps: &[usize]) -> Result<Vec<usize>> {
    let is_plain = |int: PyResult<Object<'_>>| int.is_ok_and(|int| int.is_instance_of::<PyInt>());
    let mut is_concrete = true;
    for (param, arg) in operands.params() {
        if is_tensor(param, arg) {
            is_concrete &= arg
                .getattr(intern!(arg.py(), "shape"))?
                .try_iter()?
                .all(is_plain);
        } else {
            operands.value(param, arg, &mut |int| {
                is_concrete &= int.is_instance_of::<PyInt>();
                Ok(0)
            })?;
        }
    }
    if !is_concrete {
        return Ok(Vec::new());
    }
    let summary = operands
        .recipe(steps)?
        .call(placeholders(operands)?)
        .summary()?;
    Ok(summary.saved().to_vec())
}

fn placeholders(operands: &Operands<'_, '_>) -> Result<Vec<RawView<'static>>> {
    let py = operands.device.py();
    let views = operands.tensors().map(|(name, tensor)| {
        let dtype = operands.dtype(name, &tensor.getattr(intern!(py, "dtype"))?)?;
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        Ok(RawView::placeholder(dtype, &shape)?)
    });
    views.collect()
}

/// From the value of every size and integer.
pub fn concrete_types<'py>(
    operands: &Operands<'_, 'py>,
    steps: &[usize],
) -> Result<Vec<ResultType<'py>>> {
    let py = operands.device.py();
    let outputs = operands
        .recipe(steps)?
        .call(placeholders(operands)?)
        .output_types()?;
    let types = outputs.into_iter().map(|TensorType { dtype, shape }| {
        let sizes = shape.iter().map(|size| size.into_bound_py_any(py));
        Ok((
            torch::from_dtype(py, dtype)?,
            sizes.collect::<PyResult<_>>()?,
        ))
    });
    types.collect()
}

fn symbolic<'py>(
    operands: &Operands<'_, 'py>,
    symbolic_ints: bool,
) -> PyResult<Option<Vec<ResultType<'py>>>> {
    let mut symbols = Vec::new();
    let mut read = |int: &Object<'py>, may_stay: bool| {
        let stays = may_stay && !int.is_instance_of::<PyInt>();
        symbols.push(stays.then(|| int.clone()));
        if stays { Ok(0) } else { int.extract::<i64>() }
    };
    let mut binding = Binding {
        dtypes: operands.dtypes()?,
        ..Binding::default()
    };
    for (param, arg) in operands.params() {
        binding.args.push(if is_tensor(param, arg) {
            let sizes = arg.getattr("shape")?.try_iter()?;
            let sizes = sizes.map(|size| Ok(read(&size?, true)? as usize));
            Arg::Tensor(TensorType {
                shape: sizes.collect::<PyResult<_>>()?,
                dtype: operands.dtype(&param.name, &arg.getattr("dtype")?)?,
            })
        } else {
            Arg::Value(operands.value(param, arg, &mut |int| read(int, symbolic_ints))?)
        });
    }
    let is_symbol: Vec<_> = symbols.iter().map(Option::is_some).collect();
    let found = (is_symbol.contains(&true)).then(|| formulas(operands.decl, &binding, &is_symbol));
    let Some(found) = found.flatten() else {
        return Ok(None);
    };
    let sizes: Vec<_> = (found.outputs.iter())
        .flat_map(|(_, sizes)| sizes.clone())
        .collect();
    let mut needed = found.graph.reachable(&sizes).into_iter();
    if !needed.all(|id| is_symbolic_arithmetic(found.graph.node(id))) {
        return Ok(None);
    }
    let mut evaluator = Evaluator {
        py: operands.device.py(),
        graph: &found.graph,
        symbols,
        known: HashMap::new(),
    };
    let types = found
        .outputs
        .iter()
        .map(|(dtype, sizes)| evaluator.result(*dtype, sizes));
    types.collect::<PyResult<_>>().map(Some)
}

fn is_symbolic_arithmetic(node: &Node) -> bool {
    use IntOp::{Add, Div, Max, Min, Mod, Mul, Sub};
    matches!(
        node,
        Node::Int(_)
            | Node::IntArg(_)
            | Node::Linear(_)
            | Node::IntOp(Add | Sub | Mul | Div | Mod | Min | Max, ..)
            | Node::Select(..)
            | Node::AtLeast(..)
            | Node::Equals(..)
            | Node::Compare(..)
            | Node::Not(_)
            | Node::All(_)
    )
}

struct Evaluator<'g, 'py> {
    py: Python<'py>,
    graph: &'g Graph,
    symbols: Vec<Option<Object<'py>>>,
    known: HashMap<Id, Object<'py>>,
}

impl<'py> Evaluator<'_, 'py> {
    fn result(&mut self, dtype: DType, sizes: &[Id]) -> PyResult<ResultType<'py>> {
        let sizes = sizes.iter().map(|&size| self.value(size));
        let sizes = sizes.collect::<PyResult<_>>()?;
        Ok((torch::from_dtype(self.py, dtype)?, sizes))
    }

    /// Each condition that is tested becomes a guard of the traced graph.
    fn value(&mut self, id: Id) -> PyResult<Object<'py>> {
        if let Some(known) = self.known.get(&id) {
            return Ok(known.clone());
        }
        let py = self.py;
        let flag = |flag: bool| flag.into_bound_py_any(py);
        let value = match *self.graph.node(id) {
            Node::Int(int) => int.into_bound_py_any(py),
            Node::IntArg(place) => self.symbols[place as usize].as_ref().into_bound_py_any(py),
            Node::Linear(ref sum) => {
                let constant = sum.constant.into_bound_py_any(py)?;
                (sum.terms.iter()).try_fold(constant, |sum, &(term, factor)| {
                    self.value(term)?.mul(factor)?.add(sum)
                })
            }
            Node::IntOp(op, a, b) => {
                let (a, b) = (self.value(a)?, self.value(b)?);
                match op {
                    IntOp::Add => a.add(b),
                    IntOp::Sub => a.sub(b),
                    IntOp::Mul => a.mul(b),
                    IntOp::Div => a.floor_div(b),
                    IntOp::Mod => a.rem(b),
                    IntOp::Min => py.import("torch")?.call_method1("sym_min", (a, b)),
                    IntOp::Max => py.import("torch")?.call_method1("sym_max", (a, b)),
                    _ => unreachable!("{CHECKED}"),
                }
            }
            Node::Select(condition, then, otherwise) => match self.holds(condition)? {
                true => self.value(then),
                false => self.value(otherwise),
            },
            Node::AtLeast(a, bound) => flag(self.value(a)?.ge(bound)?),
            Node::Equals(a, other) => flag(self.value(a)?.eq(other)?),
            Node::Compare(comparison, a, b) => {
                let (a, b) = (self.value(a)?, self.value(b)?);
                flag(match comparison {
                    Comparison::Less => a.lt(b)?,
                    Comparison::LessOrEqual => a.le(b)?,
                    Comparison::Equal => a.eq(b)?,
                })
            }
            Node::Not(condition) => flag(!self.holds(condition)?),
            Node::All(ref conditions) => flag(
                conditions
                    .iter()
                    .try_fold(true, |all, &next| PyResult::Ok(all && self.holds(next)?))?,
            ),
            _ => unreachable!("{CHECKED}"),
        }?;
        self.known.insert(id, value.clone());
        Ok(value)
    }

    fn holds(&mut self, condition: Id) -> PyResult<bool> {
        self.value(condition)?.is_truthy()
    }
}

const CHECKED: &str = "only symbolic arithmetic is evaluated";
