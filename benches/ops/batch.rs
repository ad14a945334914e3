//! The calls in a folder that `driver.py` wrote, and their tensors on a device.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use opforge::__private::codegen::DType;
use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::{RawTensor, RawView};
use opforge::text::Op;
use opforge::{Device, Float, Tensor, bf16, f16};
use serde_json::{Value, from_value};

use crate::{Result, data};

/// A tensor of any element type.
trait Held {
    fn raw(&self) -> RawView<'_>;
}

impl Held for RawTensor {
    fn raw(&self) -> RawView<'_> {
        self.view()
    }
}

impl<T: Float> Held for Tensor<T> {
    fn raw(&self) -> RawView<'_> {
        opforge::__private::view(self)
    }
}

pub struct Batch {
    pub calls: Vec<Value>,
    ops: HashMap<String, Op>,
    inputs: Vec<u8>,
}

/// One call of the batch, with its tensors on a device.
pub struct Loaded<'a> {
    op: &'a Op,
    call: &'a Value,
    tensors: Vec<(&'a str, Box<dyn Held>)>,
    cotangent: Option<Box<dyn Held>>,
}

fn text(value: &Value) -> Result<&str> {
    Ok(value.as_str().ok_or("expected a string in calls.json")?)
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

impl Batch {
    pub fn read(folder: &Path) -> Result<Batch> {
        let calls: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("calls.json"))?)?;
        let mut ops = HashMap::new();
        for call in &calls {
            let name = text(&call["op"])?;
            if !ops.contains_key(name) {
                ops.insert(name.to_owned(), Op::standard(name)?);
            }
        }
        let inputs = fs::read(folder.join("inputs.bin"))?;
        Ok(Batch { calls, ops, inputs })
    }

    /// Tensors without bytes are random: alike on all devices, and different for each `set`.
    pub fn load<'a>(&'a self, call: &'a Value, device: &Device, set: usize) -> Result<Loaded<'a>> {
        let tensor = |entry, place: usize| self.tensor(entry, device, 16 * set + place);
        let tensors = entries(&call["tensors"]).enumerate();
        let tensors = tensors.map(|(place, (name, entry))| Ok((&name[..], tensor(entry, place)?)));
        let cotangent = Some(&call["cotangent"]).filter(|entry| !entry.is_null());
        Ok(Loaded {
            op: &self.ops[text(&call["op"])?],
            call,
            tensors: tensors.collect::<Result<_>>()?,
            cotangent: cotangent.map(|entry| tensor(entry, 15)).transpose()?,
        })
    }

    fn tensor(&self, entry: &Value, device: &Device, seed: usize) -> Result<Box<dyn Held>> {
        let dtype = DType::from_name(text(&entry["dtype"])?).ok_or("unknown dtype")?;
        let shape: Vec<usize> = from_value(entry["shape"].clone())?;
        let range: Option<[usize; 2]> = from_value(entry["bytes"].clone())?;
        let bytes = range.map(|[start, end]| &self.inputs[start..end]);
        Ok(match (bytes, dtype) {
            (Some(bytes), _) => Box::new(RawTensor::from_bytes(device, dtype, &shape, bytes)?),
            (None, DType::F16) => Box::new(data::random::<f16>(device, &shape, seed)?),
            (None, DType::BF16) => Box::new(data::random::<bf16>(device, &shape, seed)?),
            (None, _) => Box::new(data::random::<f32>(device, &shape, seed)?),
        })
    }
}

impl Loaded<'_> {
    /// The forward call, and the gradients' if there is a cotangent.
    pub fn passes(&self) -> Result<Vec<RawCall<'_>>> {
        let mut arguments = self.op.arguments();
        for (name, tensor) in &self.tensors {
            arguments = arguments.raw_tensor(name, tensor.raw());
        }
        for (name, value) in entries(&self.call["values"]) {
            arguments = arguments.set(name, text(value)?);
        }
        let mut passes = vec![arguments.raw_call()?];
        if let Some(cotangent) = &self.cotangent {
            let grads = self.call["grads"].as_array().into_iter().flatten();
            let grads = grads.map(text).collect::<Result<Vec<_>>>()?;
            let arguments = arguments.raw_cotangent(0, cotangent.raw());
            passes.push(arguments.raw_gradients(&grads)?);
        }
        Ok(passes)
    }
}
