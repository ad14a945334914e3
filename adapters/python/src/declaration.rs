//! Parsed ops, as Python sees them.

use std::collections::HashMap;

use opforge::__private::codegen::front::decl::tree::Item;
use std::path::PathBuf;

use opforge::__private::codegen::front::decl::{
    Decl, Elem, Param, ParamKind, ScalarType, Value, Variant,
};
use opforge::text::{Op, Source};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::guarded;
use crate::operands::Operands;
use crate::{execute, shapes, torch};

#[pyfunction]
pub fn parse(py: Python<'_>, text: &str) -> PyResult<Vec<Declaration>> {
    declarations(py, || Source::parse(text))
}

#[pyfunction]
pub fn load(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Declaration>> {
    declarations(py, || Source::load(path))
}

#[pyfunction]
pub fn standard(py: Python<'_>) -> PyResult<Vec<Declaration>> {
    declarations(py, Source::standard)
}

fn declarations(
    py: Python<'_>,
    read: impl FnOnce() -> opforge::Result<Source> + Send,
) -> PyResult<Vec<Declaration>> {
    guarded(|| {
        let (source, mut known) = (py.detach(read)?, HashMap::new());
        let declarations = source.ops().map(|op| Declaration {
            fingerprint: fingerprint(op.decl(), &mut known).to_hex()[..16].to_owned(),
            op: op.clone(),
        });
        Ok(declarations.collect())
    })
}

fn fingerprint(decl: &Decl, known: &mut HashMap<*const Decl, blake3::Hash>) -> blake3::Hash {
    if let Some(&hash) = known.get(&std::ptr::from_ref(decl)) {
        return hash;
    }
    let (item, links) = decl.parts();
    let mut hasher = blake3::Hasher::new();
    hasher.update(env!("CARGO_PKG_VERSION").as_bytes());
    // A declaration is the same op in any file.
    hasher.update(
        &Item {
            file: String::new(),
            ..item.clone()
        }
        .to_bytes(),
    );
    for link in links {
        hasher.update(fingerprint(link, known).as_bytes());
    }
    *known.entry(decl).or_insert(hasher.finalize())
}

/// `_native.pyi` describes the methods.
#[pyclass(frozen, module = "opforge._native")]
pub struct Declaration {
    op: Op,
    #[pyo3(get)]
    fingerprint: String,
}

#[pymethods]
impl Declaration {
    #[getter]
    fn path(&self) -> &str {
        self.op.path()
    }

    #[getter]
    fn name(&self) -> &str {
        self.op.decl().name()
    }

    #[getter]
    fn doc(&self) -> &str {
        self.op.doc()
    }

    #[getter]
    fn signature(&self) -> &str {
        self.op.signature()
    }

    #[getter]
    fn output_count(&self) -> usize {
        self.op.decl().outputs().len()
    }

    #[getter]
    fn type_names(&self) -> Vec<&str> {
        let types = self.op.decl().type_params().iter();
        types.map(|param| param.name.as_str()).collect()
    }

    #[getter]
    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let params = self.op.decl().params().iter();
        params.map(|param| describe(py, param)).collect()
    }

    #[pyo3(signature = (operands, steps, stage = None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        operands: Vec<Bound<'py, PyAny>>,
        steps: Vec<usize>,
        stage: Option<String>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let run = || execute::run(&Operands::new(self.op.decl(), &operands)?, &steps, stage);
        PyTuple::new(py, guarded(run)?)
    }

    fn profile(&self, operands: Vec<Bound<'_, PyAny>>, steps: Vec<usize>) -> PyResult<String> {
        guarded(|| execute::profile(&Operands::new(self.op.decl(), &operands)?, &steps))
    }

    fn describe(
        &self,
        operands: Vec<Bound<'_, PyAny>>,
        steps: Vec<usize>,
        as_source: bool,
    ) -> PyResult<String> {
        guarded(|| {
            execute::describe(
                &Operands::new(self.op.decl(), &operands)?,
                &steps,
                as_source,
            )
        })
    }

    fn result_types<'py>(
        &self,
        operands: Vec<Bound<'py, PyAny>>,
        steps: Vec<usize>,
    ) -> PyResult<Vec<shapes::ResultType<'py>>> {
        guarded(|| {
            let operands = Operands::new(self.op.decl(), &operands)?;
            match steps[..] {
                [] => shapes::result_types(&operands),
                _ => shapes::concrete_types(&operands, &steps),
            }
        })
    }

    fn saved_places(
        &self,
        operands: Vec<Bound<'_, PyAny>>,
        steps: Vec<usize>,
    ) -> PyResult<Vec<usize>> {
        guarded(|| shapes::saved_places(&Operands::new(self.op.decl(), &operands)?, &steps))
    }
}

/// The arguments of `_parameters.Parameter`.
fn describe<'py>(py: Python<'py>, param: &Param) -> PyResult<Bound<'py, PyDict>> {
    let entries = PyDict::new(py);
    entries.set_item("name", &param.name)?;
    entries.set_item("optional", param.optional)?;
    entries.set_item("keyword_only", param.is_field)?;
    match &param.kind {
        ParamKind::Tensor(tensor) => {
            entries.set_item("kind", "tensor")?;
            entries.set_item("mutable", param.mutable)?;
            match tensor.elem {
                Elem::Param(place) => entries.set_item("element", place)?,
                Elem::Fixed(dtype) => entries.set_item("element", torch::from_dtype(py, dtype)?)?,
                Elem::Real => {}
            }
        }
        ParamKind::Scalar {
            ty,
            array_len,
            variants,
        } => {
            let kind = match ty {
                ScalarType::Usize | ScalarType::Int(_) => "int",
                ScalarType::F32 | ScalarType::F64 => "float",
                ScalarType::Bool => "bool",
                ScalarType::Enum(_) => "variant",
            };
            let names = variants.iter().map(|variant| &variant.name);
            entries.set_item("kind", kind)?;
            entries.set_item("length", array_len)?;
            entries.set_item("variants", PyTuple::new(py, names)?)?;
            if let Some(default) = &param.default {
                entries.set_item("default", object_of(py, default, variants)?)?;
            }
        }
    }
    Ok(entries)
}

fn object_of<'py>(
    py: Python<'py>,
    value: &Value,
    variants: &[Variant],
) -> PyResult<Bound<'py, PyAny>> {
    match *value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Int(int) => int.into_bound_py_any(py),
        Value::Real(real) => real.into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Variant(number) => {
            let variant = (variants.iter()).find(|variant| variant.discriminant == number);
            variant.map(|variant| &variant.name).into_bound_py_any(py)
        }
        Value::Array(ref items) => {
            let items = items.iter().map(|item| object_of(py, item, variants));
            Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
    }
}
