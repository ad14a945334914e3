//! Calls on the memory of PyTorch's tensors, and on its streams.

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::bind::Probe;
use opforge::__private::runtime::call::{RawCall, Recipe, listing};
use opforge::__private::runtime::raw::RawView;
use opforge::Device;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::devices::Home;
use crate::error::{Failure, Result, Unreadable};
use crate::operands::{Object, Operands};
use crate::torch;

/// With a `stage`, that named tensor is the one result.
pub fn run<'py>(
    operands: &Operands<'_, 'py>,
    steps: &[usize],
    stage: Option<String>,
) -> Result<Vec<Object<'py>>> {
    let py = operands.device.py();
    let (recipe, home) = (operands.recipe(steps)?, home(operands, operands.tensors())?);
    let mut call = runnable(operands, &recipe, &home.device)?;
    call.probe = stage.map(|name| Probe { name, dtype: None });
    let named = home.named.as_unbound();
    let on_current_gpu = match home.device.stream() {
        Some(stream) => stream.context().ordinal() == torch::current_gpu(py)?,
        None => false,
    };
    let mut allocated = SmallVec::<[_; 4]>::new();
    let allocate = |dtype: DType, shape: &[usize], strides: &[usize]| {
        let allocate = |py: Python<'_>| {
            let (tensor, address) =
                torch::allocate(named.bind(py), on_current_gpu, (dtype, shape, strides))?;
            allocated.push(tensor.unbind());
            Ok::<_, Failure>(address)
        };
        Python::attach(allocate)
    };
    // SAFETY: PyTorch's allocators align as needed, and reuse memory only in the order of the
    // current stream, which is the device's.
    let results = py.detach(|| unsafe { call.run_hosted(allocate) })?;
    let tensors = allocated.into_iter().map(|tensor| tensor.into_bound(py));
    Ok(tensors.take(results).collect())
}

pub fn profile(operands: &Operands<'_, '_>, steps: &[usize]) -> Result<String> {
    let (recipe, home) = (operands.recipe(steps)?, home(operands, operands.tensors())?);
    let call = runnable(operands, &recipe, &home.device)?;
    Ok(operands.device.py().detach(|| call.profile())?)
}

fn runnable<'a>(
    operands: &Operands<'_, '_>,
    recipe: &'a Recipe,
    device: &'a Device,
) -> Result<RawCall<'a>> {
    let views = (operands.tensors()).map(|(name, tensor)| {
        let (view, address) = view(operands, name, tensor, device)?;
        // A storage that has been freed, as FSDP's are between uses, starts at address 0.
        let offset: u64 = tensor
            .call_method0(intern!(tensor.py(), "storage_offset"))?
            .extract()?;
        match address == offset * view.dtype().size() as u64 && !view.shape().contains(&0) {
            true => Err(unreadable(operands, name, "has no memory behind it")),
            // SAFETY: the call refuses a tensor that shares memory with another of its own. As with
            // PyTorch's ops, it is for the program to keep its other threads away.
            false if operands.is_written(name) => Ok(unsafe { view.lent_by_host() }),
            false => Ok(view),
        }
    });
    let mut call = recipe.call(views.collect::<Result<SmallVec<[_; 4]>>>()?);
    call.device = Some(device);
    Ok(call)
}

/// `meta` tensors may stand for those of any device.
pub fn describe(operands: &Operands<'_, '_>, steps: &[usize], as_source: bool) -> Result<String> {
    let py = operands.device.py();
    let recipe = operands.recipe(steps)?;
    let is_real = |(_, tensor): &(_, &Object<'_>)| {
        !(tensor.getattr("is_meta")).is_ok_and(|meta| meta.is_truthy().unwrap_or(false))
    };
    let home = home(operands, operands.tensors().filter(is_real))?;
    let views = (operands.tensors())
        .map(|(name, tensor)| Ok(view(operands, name, tensor, &home.device)?.0));
    let mut call = recipe.call(views.collect::<Result<Vec<_>>>()?);
    call.device = Some(&home.device);
    Ok(py.detach(|| match as_source {
        true => call.plan(None).map(|plan| listing(&plan)),
        false => call.explain(),
    })?)
}

/// The one device of `tensors` and of the operand `device`; the CPU if there is nothing to go by.
fn home<'a, 'py: 'a>(
    operands: &Operands<'_, 'py>,
    tensors: impl Iterator<Item = (&'a str, &'a Object<'py>)>,
) -> Result<Home<'py>> {
    let py = operands.device.py();
    let mut first = (!operands.device.is_none()).then(|| ("device", operands.device.clone()));
    for (name, tensor) in tensors {
        let device = tensor.getattr(intern!(py, "device"))?;
        match &first {
            None => first = Some((name, device)),
            Some((first, other)) if device.ne(other)? => {
                let what = format!("is on {device}, but `{first}` is on {other}");
                return Err(PyValueError::new_err(operands.about(name, what)).into());
            }
            Some(_) => {}
        }
    }
    let (name, device) = match first {
        Some(first) => first,
        None => (
            "device",
            py.import("torch")?.call_method1("device", ("cpu",))?,
        ),
    };
    Home::of(&device)?.ok_or_else(|| {
        let what = format!("is on {device}, but ops run only on the CPU and on CUDA");
        unreadable(operands, name, &what)
    })
}

/// The view and its address. The tensor must outlive it, and be on `device` if it is to be read.
fn view<'a>(
    operands: &Operands<'_, '_>,
    name: &str,
    tensor: &Object<'_>,
    device: &'a Device,
) -> Result<(RawView<'a>, u64)> {
    let py = tensor.py();
    let dtype = operands.dtype(name, &tensor.getattr(intern!(py, "dtype"))?)?;
    let numbers = |tuple: Object<'_>| -> PyResult<SmallVec<[usize; 8]>> {
        let items = tuple.cast::<PyTuple>()?.iter_borrowed();
        items.map(|item| item.extract()).collect()
    };
    let read = || -> PyResult<(u64, _, _)> {
        Ok((
            tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            numbers(tensor.getattr(intern!(py, "shape"))?)?,
            numbers(tensor.call_method0(intern!(py, "stride"))?)?,
        ))
    };
    let (address, shape, strides) = read()
        .map_err(|error| unreadable(operands, name, &format!("has no strided memory ({error})")))?;
    // SAFETY: PyTorch keeps a tensor's elements within its storage, which the tensor keeps alive.
    let view = unsafe { RawView::hosted(device, dtype, address, &shape, &strides) };
    view.map(|view| (view, address)).map_err(|error| {
        PyValueError::new_err(operands.about(name, format!("does not fit: {error}"))).into()
    })
}

fn unreadable(operands: &Operands<'_, '_>, name: &str, what: &str) -> Failure {
    Unreadable::new_err(operands.about(name, what)).into()
}
