//! What is used of the module `torch`.

use opforge::__private::codegen::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

/// In the order of [`DType::ALL`].
fn dtypes(py: Python<'_>) -> PyResult<&'static [Py<PyAny>]> {
    static DTYPES: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let name = |dtype| match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F32 => "float32",
        DType::F64 => "float64",
        DType::I8 => "int8",
        DType::U8 => "uint8",
        DType::I32 => "int32",
        DType::U32 => "uint32",
        DType::I64 => "int64",
    };
    let find = |dtype| Ok(py.import("torch")?.getattr(name(dtype))?.unbind());
    let all = DTYPES.get_or_try_init(py, || -> PyResult<_> {
        DType::ALL.into_iter().map(find).collect()
    });
    Ok(all?)
}

pub fn from_dtype(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let place = DType::ALL.iter().position(|&other| other == dtype);
    Ok(dtypes(py)?[place.expect("every type is listed")]
        .bind(py)
        .clone())
}

pub fn to_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
    let place = dtypes(dtype.py())?.iter().position(|other| other.is(dtype));
    Ok(place.map(|place| DType::ALL[place]))
}

/// A contiguous tensor from PyTorch's allocator, and its address.
pub fn allocate<'py>(
    device: &Bound<'py, PyAny>,
    dtype: DType,
    shape: &[usize],
) -> PyResult<(Bound<'py, PyAny>, u64)> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = device.py();
    let options = PyDict::new(py);
    options.set_item(intern!(py, "dtype"), from_dtype(py, dtype)?)?;
    options.set_item(intern!(py, "device"), device)?;
    let empty = EMPTY.import(py, "torch", "empty")?;
    let tensor = empty.call((PyTuple::new(py, shape)?,), Some(&options))?;
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((tensor, address))
}

/// The handle of this thread's current stream on a GPU.
pub fn current_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    static STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let stream = STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    stream.call1((ordinal,))?.extract()
}
