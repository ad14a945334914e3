//! A call's Python objects, in the one order in which every layer passes them on: the parameters,
//! the type parameters, the device, whether TF32 is allowed, any cotangents, and then any saved values.

use std::fmt::Display;
use std::sync::Arc;

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::{Decl, Param, ParamKind, ScalarType, Value};
use opforge::__private::runtime::call::{Argument, Recipe};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::torch;

pub type Object<'py> = Bound<'py, PyAny>;

/// Reads an integer, which may be symbolic.
pub type ReadInt<'r, 'py> = &'r mut dyn FnMut(&Object<'py>) -> PyResult<i64>;

pub struct Operands<'a, 'py> {
    pub decl: &'a Arc<Decl>,
    args: &'a [Object<'py>],
    types: &'a [Object<'py>],
    /// Or `None`.
    pub device: &'a Object<'py>,
    allow_tf32: &'a Object<'py>,
    cotangents: &'a [Object<'py>],
}

impl<'a, 'py> Operands<'a, 'py> {
    pub fn new(decl: &'a Arc<Decl>, all: &'a [Object<'py>]) -> PyResult<Self> {
        let (args, types) = (decl.params().len(), decl.type_params().len());
        let Some([device, allow_tf32, cotangents @ ..]) = all.get(args + types..) else {
            return Err(PyTypeError::new_err("there are too few operands"));
        };
        Ok(Self {
            decl,
            args: &all[..args],
            types: &all[args..args + types],
            device,
            allow_tf32,
            cotangents,
        })
    }

    /// A message about the operand called `name`.
    pub fn about(&self, name: &str, what: impl Display) -> String {
        format!("{}: `{name}` {what}", self.decl.name())
    }

    pub fn params(&self) -> impl Iterator<Item = (&'a Param, &'a Object<'py>)> + use<'a, 'py> {
        self.decl.params().iter().zip(self.args)
    }

    /// The call's tensors in order, with their names.
    pub fn tensors(&self) -> impl Iterator<Item = (&'a str, &'a Object<'py>)> {
        let given = self.params().filter(|&(param, arg)| is_tensor(param, arg));
        let cotangents = self.cotangents.iter().map(|tensor| ("cotangent", tensor));
        (given.map(|(param, tensor)| (param.name.as_str(), tensor))).chain(cotangents)
    }

    pub fn is_written(&self, name: &str) -> bool {
        (self.decl.params().iter()).any(|param| param.mutable && param.name == name)
    }

    pub fn dtype(&self, name: &str, dtype: &Object<'py>) -> PyResult<DType> {
        torch::to_dtype(dtype)?.ok_or_else(|| {
            let known = DType::ALL.map(DType::name).join(", ");
            PyTypeError::new_err(self.about(name, format!("is {dtype}, but ops take only {known}")))
        })
    }

    pub fn dtypes(&self) -> PyResult<Vec<Option<DType>>> {
        let named = self.decl.type_params().iter().zip(self.types);
        let dtypes = named.map(|(param, dtype)| match dtype.is_none() {
            true => Ok(None),
            false => self.dtype(&param.name, dtype).map(Some),
        });
        dtypes.collect()
    }

    /// `steps` has two lists for each order of gradient, each after its length: the results that
    /// have cotangents, and the tensors whose gradients are the new results. A first step with no
    /// results stands for saving values for the gradients of its tensors.
    pub fn recipe(&self, mut steps: &[usize]) -> PyResult<Recipe> {
        let (mut args, mut places) = (Vec::with_capacity(self.args.len()), Vec::new());
        for (param, arg) in self.params() {
            if is_tensor(param, arg) {
                places.push(args.len());
            }
            args.push(Argument::Value(
                self.value(param, arg, &mut |int| int.extract())?,
            ));
        }
        let mut recipe = Recipe::new(self.decl, self.dtypes()?, args, places);
        recipe.options.tf32 = self.allow_tf32.is_truthy()?;
        let mut next_list = || {
            let len = *steps.split_off_first()?;
            steps.split_off(..len)
        };
        while let (Some(results), Some(inputs)) = (next_list(), next_list()) {
            recipe = match results {
                [] => recipe.saving(inputs),
                _ => recipe.gradients(results, inputs),
            };
        }
        Ok(recipe)
    }

    /// [`Value::None`] for a tensor.
    pub fn value(
        &self,
        param: &Param,
        arg: &Object<'py>,
        int: ReadInt<'_, 'py>,
    ) -> PyResult<Value> {
        let (
            ParamKind::Scalar {
                ty,
                array_len,
                variants,
            },
            false,
        ) = (&param.kind, arg.is_none())
        else {
            return Ok(Value::None);
        };
        let refuse = |what: String| PyValueError::new_err(self.about(&param.name, what));
        let mut scalar = |item: &Object<'py>| match ty {
            ScalarType::Usize | ScalarType::Int(_) => match int(item) {
                Ok(..0) if *ty == ScalarType::Usize => {
                    Err(refuse(format!("must not be negative, but is {arg}")))
                }
                Err(error) if error.is_instance_of::<PyOverflowError>(item.py()) => {
                    Err(refuse("does not fit in 64 bits".into()))
                }
                read => read.map(Value::Int),
            },
            ScalarType::F32 | ScalarType::F64 => item.extract().map(Value::Real),
            ScalarType::Bool => item.extract().map(Value::Bool),
            ScalarType::Enum(_) => {
                let name: &str = item.extract()?;
                let variant = variants.iter().find(|variant| variant.name == name);
                let variant = variant.ok_or_else(|| refuse(format!("has no variant {name:?}")))?;
                Ok(Value::Variant(variant.discriminant))
            }
        };
        match array_len {
            None => scalar(arg),
            Some(_) => {
                let items = arg.try_iter()?.map(|item| scalar(&item?));
                items.collect::<PyResult<_>>().map(Value::Array)
            }
        }
    }
}

pub fn is_tensor(param: &Param, arg: &Object<'_>) -> bool {
    matches!(param.kind, ParamKind::Tensor(_)) && !arg.is_none()
}
