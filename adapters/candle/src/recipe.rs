//! The making and running of a call on candle's tensors.

use std::sync::Arc;

use candle_core::{Device, Error, Layout, Result, Shape, Tensor};
use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::decl::{Decl, Elem, ParamKind};
use opforge::__private::runtime::call::{Argument, RawCall, Recipe, Summary};
use opforge::__private::runtime::raw::RawView;

use crate::Settings;
use crate::storage::{self, Locks, Value, Writable};

/// `places` says where among `args` the tensors go.
pub fn new(
    decl: &Arc<Decl>,
    args: Vec<Argument<'static>>,
    places: Vec<usize>,
    settings: Settings,
) -> Result<Recipe> {
    let named = settings.output_dtype.map(|dtype| {
        DType::from_name(dtype.as_str())
            .ok_or_else(|| Error::msg(format!("{}: no op gives {}", decl.name(), dtype.as_str())))
    });
    let mut dtypes = vec![named.transpose()?; decl.type_params().len()];
    for &given in &places {
        if let ParamKind::Tensor(tensor) = &decl.params()[given].kind
            && let Elem::Param(place) = tensor.elem
        {
            dtypes[place] = None;
        }
    }
    let mut recipe = Recipe::new(decl, dtypes, args, places);
    recipe.options.tf32 = settings.tf32;
    Ok(recipe)
}

/// What binding tells of a call on `tensors`; nothing if it is wrong, as running it will say.
pub fn summary(recipe: &Recipe, tensors: &[Tensor]) -> Option<Arc<Summary>> {
    let placeholder = |tensor: &Tensor| {
        RawView::placeholder(DType::from_name(tensor.dtype().as_str())?, tensor.dims()).ok()
    };
    let views: Option<Vec<_>> = tensors.iter().map(placeholder).collect();
    recipe.call(views?).summary().ok()
}

pub fn refusal(recipe: &Recipe, error: Error) -> Error {
    Error::msg(format!("{}: {error}", recipe.decl.name()))
}

/// The one device of `tensors`, as candle's and as opforge's.
pub fn home<'a>(recipe: &Recipe, tensors: &'a [Tensor]) -> Result<(&'a Device, opforge::Device)> {
    let home = tensors.first().map_or(&Device::Cpu, Tensor::device);
    if let Some(stray) = tensors
        .iter()
        .find(|tensor| !tensor.device().same_device(home))
    {
        let message = format!(
            "one tensor is on {home:?}, and another on {:?}",
            stray.device()
        );
        return Err(refusal(recipe, Error::Msg(message)));
    }
    Ok((
        home,
        crate::device(home).map_err(|error| refusal(recipe, error))?,
    ))
}

/// Runs on the device of `tensors`.
pub fn run(recipe: &Recipe, tensors: &[Tensor]) -> Result<(Vec<Value>, Arc<Summary>)> {
    let ((home, device), locks) = (home(recipe, tensors)?, Locks::new(tensors));
    let views = (tensors.iter().enumerate())
        .map(|(place, tensor)| storage::view(&device, locks.storage(place), tensor.layout()));
    let call = recipe.call(
        views
            .collect::<Result<Vec<_>>>()
            .map_err(|error| refusal(recipe, error))?,
    );
    let summary = call.summary().map_err(Error::wrap)?;
    Ok((results(&call, home, &device)?, summary))
}

/// Runs `call` into memory of candle's.
pub fn results(call: &RawCall<'_>, home: &Device, device: &opforge::Device) -> Result<Vec<Value>> {
    let mut results = Vec::new();
    for output in &call.output_types().map_err(Error::wrap)? {
        let storage = storage::allocate(home, output.dtype, &output.shape);
        results.push((
            storage.map_err(|error| Error::wrap(call.refuse(error)))?,
            Shape::from_dims(&output.shape),
        ));
    }
    let outputs = results.iter_mut().map(|(storage, shape)| {
        storage::view_mut(device, Writable::of(storage), &Layout::contiguous(&*shape))
    });
    call.run_into(&mut outputs.collect::<Result<Vec<_>>>()?, false)
        .map_err(Error::wrap)?;
    Ok(results)
}
