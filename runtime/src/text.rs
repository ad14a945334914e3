//! The arguments of an op from text, given by name.

use std::fmt;
use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::front::decl::{Decl, Param, ParamKind, ScalarType, Value, Variant};

use crate::call::{Argument, Call, GradientStep, Outputs, RawCall};
use crate::raw::RawView;
use crate::{AsView, AsViewMut, Element, Error, Result};

/// The arguments of an `Op`, by name. They are checked when the call is made. An `Option` that
/// is not given is `None`, and the field of an option struct takes its default.
#[derive(Clone)]
#[must_use]
pub struct Arguments<'a> {
    decl: &'a Arc<Decl>,
    given: Vec<(String, Given<'a>)>,
    dtypes: Vec<(String, DType)>,
    cotangents: Vec<(usize, RawView<'a>)>,
}

#[derive(Clone)]
enum Given<'a> {
    Tensor(RawView<'a>),
    Text(String),
}

impl<'a> Arguments<'a> {
    /// Gives a tensor.
    pub fn tensor<T: Element>(self, name: &str, tensor: &'a dyn AsView<T>) -> Self {
        self.raw_tensor(name, tensor.view().raw)
    }

    /// Gives the tensor for a `&mut` parameter.
    pub fn tensor_mut<T: Element>(self, name: &str, tensor: &'a mut dyn AsViewMut<T>) -> Self {
        self.raw_tensor(name, tensor.view_mut().raw.lend())
    }

    /// Gives anything else, as it displays: `3`, `0.1`, `true`, `"Reflect"`, or `"2,1"` for an array.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.given
            .push((name.into(), Given::Text(value.to_string())));
        self
    }

    /// Names a type parameter, which is needed only if no input has that type.
    pub fn dtype<T: Element>(self, name: &str) -> Self {
        self.raw_dtype(name, T::DTYPE)
    }

    /// Gives the cotangent of the output at place `output`, for [`gradients`](Self::gradients).
    /// One that is not given counts as zeros.
    pub fn cotangent<T: Element>(self, output: usize, tensor: &'a dyn AsView<T>) -> Self {
        self.raw_cotangent(output, tensor.view().raw)
    }

    /// The call that gives the op's outputs.
    ///
    /// # Errors
    /// If an argument is unknown, missing or does not fit, or the outputs are not of type `O`.
    pub fn call<O: Outputs>(&self) -> Result<Call<'a, O>> {
        typed(self.raw_call()?)
    }

    /// The call that gives the gradients of the named tensors: one [`Tensor`](crate::Tensor), or a
    /// tuple of them.
    ///
    /// # Errors
    /// As [`call`](Self::call), and if no cotangent was given.
    pub fn gradients<O: Outputs>(&self, of: &[&str]) -> Result<Call<'a, O>> {
        typed(self.raw_gradients(of)?)
    }
}

/// For the command, whose types are known only at run time.
#[doc(hidden)]
impl<'a> Arguments<'a> {
    pub fn new(decl: &'a Arc<Decl>) -> Self {
        Self {
            decl,
            given: Vec::new(),
            dtypes: Vec::new(),
            cotangents: Vec::new(),
        }
    }

    pub fn raw_tensor(mut self, name: &str, view: RawView<'a>) -> Self {
        self.given.push((name.into(), Given::Tensor(view)));
        self
    }

    pub fn raw_dtype(mut self, name: &str, dtype: DType) -> Self {
        self.dtypes.push((name.into(), dtype));
        self
    }

    pub fn raw_cotangent(mut self, output: usize, view: RawView<'a>) -> Self {
        self.cotangents.push((output, view));
        self
    }

    pub fn raw_call(&self) -> Result<RawCall<'a>> {
        let (params, type_params) = (self.decl.params(), self.decl.type_params());
        self.check_names(
            "parameter",
            &self.given,
            params.iter().map(|param| &param.name),
        )?;
        self.check_names(
            "type parameter",
            &self.dtypes,
            type_params.iter().map(|param| &param.name),
        )?;
        let dtypes = type_params
            .iter()
            .map(|param| find(&self.dtypes, &param.name).copied());
        let args = params.iter().map(|param| {
            argument(param, find(&self.given, &param.name))
                .map_err(|why| self.refuse(format!("`{}` {why}", param.name)))
        });
        Ok(RawCall::new(
            self.decl,
            dtypes.collect(),
            args.collect::<Result<_>>()?,
        ))
    }

    pub fn raw_gradients(&self, of: &[&str]) -> Result<RawCall<'a>> {
        if let Some(name) = self.decl.first_mutable() {
            return Err(self.refuse(format!("`{name}` is `&mut`, so this op has no gradient")));
        }
        let mut call = self.raw_call()?;
        let inputs = of.iter().map(|name| {
            let param = self
                .decl
                .params()
                .iter()
                .position(|param| param.name == *name);
            param.and_then(|param| call.input_of(param)).ok_or_else(|| {
                self.refuse(format!(
                    "`{name}` has no gradient: it is not one of the tensors given"
                ))
            })
        });
        let inputs = inputs.collect::<Result<_>>()?;
        if self.cotangents.is_empty() {
            return Err(self.refuse("a gradient needs a cotangent".into()));
        }
        let mut cotangents = vec![None; self.decl.outputs().len()];
        for (output, view) in &self.cotangents {
            let slot = cotangents.get_mut(*output);
            *slot.ok_or_else(|| self.refuse(format!("there is no output {output}")))? =
                Some(view.clone());
        }
        call.steps.push(GradientStep { cotangents, inputs });
        Ok(call)
    }

    fn check_names<'n, T>(
        &self,
        kind: &str,
        given: &[(String, T)],
        known: impl Iterator<Item = &'n String> + Clone,
    ) -> Result<()> {
        for (place, (name, _)) in given.iter().enumerate() {
            if !known.clone().any(|known| known == name) {
                let known = list(known.map(String::as_str));
                return Err(self.refuse(format!("there is no {kind} `{name}`; there are: {known}")));
            }
            if find(&given[..place], name).is_some() {
                return Err(self.refuse(format!("`{name}` is given twice")));
            }
        }
        Ok(())
    }

    fn refuse(&self, message: String) -> Error {
        Error::call(self.decl.name(), message)
    }
}

impl fmt::Debug for Arguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given: Vec<_> = self.given.iter().map(|(name, _)| name).collect();
        f.debug_struct("Arguments")
            .field("op", &self.decl.name())
            .field("given", &given)
            .finish_non_exhaustive()
    }
}

fn typed<O: Outputs>(raw: RawCall<'_>) -> Result<Call<'_, O>> {
    let dtypes: Vec<_> = raw
        .output_types()?
        .iter()
        .map(|output| output.dtype)
        .collect();
    if dtypes != O::DTYPES {
        let [found, wanted] =
            [&dtypes, O::DTYPES].map(|dtypes| list(dtypes.iter().map(|dtype| dtype.name())));
        return Err(raw.refuse(format!("the results are of {found}, not of {wanted}")));
    }
    Ok(Call::new(raw, 0))
}

fn find<'v, T>(pairs: &'v [(String, T)], name: &str) -> Option<&'v T> {
    pairs
        .iter()
        .find(|(given, _)| given == name)
        .map(|(_, value)| value)
}

fn list<'n>(names: impl Iterator<Item = &'n str>) -> String {
    match names.collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => "none".into(),
        names => names,
    }
}

/// An error completes a sentence that starts with the parameter's name.
fn argument<'a>(param: &Param, given: Option<&Given<'a>>) -> Result<Argument<'a>, String> {
    let value = match (&param.kind, given) {
        (_, None) => (param.default.clone())
            .or(param.optional.then_some(Value::None))
            .ok_or("is missing")?,
        (ParamKind::Tensor(_), Some(Given::Tensor(view))) if view.is_lent() && !param.mutable => {
            return Err("is not `&mut`; give it with `tensor`".into());
        }
        (ParamKind::Tensor(_), Some(Given::Tensor(view))) => {
            return Ok(Argument::Tensor(view.clone()));
        }
        (ParamKind::Tensor(_), Some(Given::Text(_))) => return Err("is a tensor".into()),
        (ParamKind::Scalar { .. }, Some(Given::Tensor(_))) => return Err("is not a tensor".into()),
        (
            ParamKind::Scalar {
                ty,
                array_len,
                variants,
            },
            Some(Given::Text(text)),
        ) => match array_len {
            None => scalar(text, *ty, variants)?,
            Some(len) => {
                let items: Vec<_> = text.split_terminator(',').collect();
                if items.len() != *len {
                    return Err(format!(
                        "takes {len} values, not the {} of `{text}`",
                        items.len()
                    ));
                }
                let items = items.iter().map(|item| scalar(item, *ty, variants));
                Value::Array(items.collect::<Result<_, _>>()?)
            }
        },
    };
    Ok(Argument::Value(value))
}

fn scalar(text: &str, ty: ScalarType, variants: &[Variant]) -> Result<Value, String> {
    let text = text.trim();
    let int = text.parse::<i64>().ok();
    let (value, expected) = match ty {
        ScalarType::Usize => (
            int.filter(|&int| int >= 0).map(Value::Int),
            "an integer from 0 to 2^63 - 1".into(),
        ),
        ScalarType::Int(dtype) => (
            int.filter(|&int| dtype.wrap(int) == int).map(Value::Int),
            format!("an integer that fits {dtype}"),
        ),
        ScalarType::F32 => (
            text.parse::<f32>()
                .ok()
                .map(|real| Value::Real(real.into())),
            "a number".into(),
        ),
        ScalarType::F64 => (text.parse().ok().map(Value::Real), "a number".into()),
        ScalarType::Bool => (text.parse().ok().map(Value::Bool), "true or false".into()),
        ScalarType::Enum(_) => (
            (variants.iter().find(|variant| variant.name == text))
                .map(|variant| Value::Variant(variant.discriminant)),
            format!(
                "one of {}",
                list(variants.iter().map(|variant| variant.name.as_str()))
            ),
        ),
    };
    value.ok_or_else(|| format!("takes {expected}, not `{text}`"))
}
