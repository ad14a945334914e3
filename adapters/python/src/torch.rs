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
        DType::I16 => "int16",
        DType::U16 => "uint16",
        DType::F8E4M3 => "float8_e4m3fn",
        DType::F8E5M2 => "float8_e5m2",
        DType::Bool => "bool",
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
    on_current_gpu: bool,
    (dtype, shape, strides): (DType, &[usize], &[usize]),
) -> PyResult<(Bound<'py, PyAny>, u64)> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static EMPTY_CUDA: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = device.py();
    let (dtype, shape) = (from_dtype(py, dtype)?, PyTuple::new(py, shape)?);
    let tensor = if on_current_gpu {
        // What Inductor's code calls. It takes a third of the time of `torch.empty`.
        let empty = EMPTY_CUDA.import(py, "torch._C._dynamo.guards", "_empty_strided_cuda")?;
        empty.call1((shape, PyTuple::new(py, strides)?, dtype))?
    } else {
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), dtype)?;
        options.set_item(intern!(py, "device"), device)?;
        EMPTY
            .import(py, "torch", "empty")?
            .call((shape,), Some(&options))?
    };
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((tensor, address))
}

/// The handle of this thread's current stream on a GPU.
pub fn current_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    static STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let stream = STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    stream.call1((ordinal,))?.extract()
}

pub fn current_gpu(py: Python<'_>) -> PyResult<usize> {
    static DEVICE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    DEVICE
        .import(py, "torch._C", "_cuda_getDevice")?
        .call0()?
        .extract()
}
