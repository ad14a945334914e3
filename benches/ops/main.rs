//! Runs or times batches of calls of the standard ops, for `tests/pytorch/compare.py` and for
//! `bench.py` beside this file. `tests/pytorch/driver.py` writes the folder that it reads.

// The method of timing is that of the other GPU benchmarks, which use more of these modules.
#[allow(dead_code)]
#[path = "../gpu/data.rs"]
mod data;
#[allow(dead_code)]
#[path = "../gpu/timing.rs"]
mod timing;

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

use opforge::__private::codegen::DType;
use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::{RawTensor, RawView};
use opforge::text::Op;
use opforge::{Device, Float, Tensor, bf16, f16};
use serde_json::{Value, from_value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str =
    "usage: ops run|time cpu|cuda FOLDER; see tests/pytorch/compare.py and benches/ops/bench.py";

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

struct Batch {
    device: Device,
    ops: HashMap<String, Op>,
    inputs: Vec<u8>,
}

/// One call of the batch, with its tensors on the device.
struct Loaded<'a> {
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
    fn tensor(&self, entry: &Value, seed: usize) -> Result<Box<dyn Held>> {
        let dtype = DType::from_name(text(&entry["dtype"])?).ok_or("unknown dtype")?;
        let (device, shape) = (
            &self.device,
            from_value::<Vec<usize>>(entry["shape"].clone())?,
        );
        Ok(
            match (
                from_value::<Option<[usize; 2]>>(entry["bytes"].clone())?,
                dtype,
            ) {
                (Some([start, end]), _) => Box::new(RawTensor::from_bytes(
                    device,
                    dtype,
                    &shape,
                    &self.inputs[start..end],
                )?),
                (None, DType::F16) => Box::new(data::random::<f16>(device, &shape, seed)?),
                (None, DType::BF16) => Box::new(data::random::<bf16>(device, &shape, seed)?),
                (None, _) => Box::new(data::random::<f32>(device, &shape, seed)?),
            },
        )
    }

    fn load<'a>(&'a self, call: &'a Value, set: usize) -> Result<Loaded<'a>> {
        let tensors = entries(&call["tensors"]).enumerate();
        let tensors = tensors
            .map(|(place, (name, entry))| Ok((&name[..], self.tensor(entry, 16 * set + place)?)));
        let cotangent = Some(&call["cotangent"]).filter(|entry| !entry.is_null());
        Ok(Loaded {
            op: &self.ops[text(&call["op"])?],
            call,
            tensors: tensors.collect::<Result<_>>()?,
            cotangent: cotangent
                .map(|entry| self.tensor(entry, 16 * set + 15))
                .transpose()?,
        })
    }

    /// The outputs and then the gradients, whose bytes are appended to `outputs`.
    fn run(&self, call: &Value, outputs: &mut Vec<u8>) -> Result<Value> {
        let mut described = Vec::new();
        for pass in self.load(call, 0)?.passes()? {
            for tensor in pass.run()? {
                let (view, start) = (tensor.view(), outputs.len());
                outputs.extend(view.read::<u8>()?);
                let (dtype, bytes) = (view.dtype().name(), [start, outputs.len()]);
                described.push(json!({"dtype": dtype, "shape": view.shape(), "bytes": bytes}));
            }
        }
        self.device.synchronize()?;
        Ok(json!({"tensors": described}))
    }

    /// Microseconds for the outputs, and for all the gradients together.
    fn time(&self, call: &Value) -> Result<Value> {
        let sets = (0..timing::SETS).map(|set| self.load(call, set));
        let sets = sets.collect::<Result<Vec<_>>>()?;
        let sets = sets
            .iter()
            .map(Loaded::passes)
            .collect::<Result<Vec<_>>>()?;
        let mut times = Vec::new();
        for pass in 0..sets[0].len() {
            let results = sets.iter().map(|passes| passes[pass].run());
            let mut results = results.collect::<opforge::Result<Vec<_>>>()?;
            times.push(timing::replay_us(&self.device, timing::REPLAYS, |set| {
                let mut views: Vec<_> = results[set].iter_mut().map(RawTensor::view_mut).collect();
                Ok(sets[set][pass].run_into(&mut views, false)?)
            })?);
        }
        self.device.synchronize()?;
        Ok(json!({"times": times}))
    }

    /// Compiles on every core. A call that fails here fails again when it is timed, and says why.
    fn warm(&self, calls: &[Value]) {
        let compile = |call| -> Result<()> {
            let loaded = self.load(call, 0)?;
            Ok(loaded.passes()?.iter().try_for_each(RawCall::compile)?)
        };
        std::thread::scope(|scope| {
            for call in calls {
                scope.spawn(move || compile(call).ok());
            }
        });
    }
}

impl Loaded<'_> {
    /// The forward call, and the gradients' if there is a cotangent.
    fn passes(&self) -> Result<Vec<RawCall<'_>>> {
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
            passes.push(
                arguments
                    .raw_cotangent(0, cotangent.raw())
                    .raw_gradients(&grads)?,
            );
        }
        Ok(passes)
    }
}

fn run() -> Result<()> {
    let words: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let [mode, device, folder] = &words[..] else {
        return Err(USAGE.into());
    };
    let folder = Path::new(folder);
    let calls: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("calls.json"))?)?;
    let source = fs::read_to_string(folder.join("ops.rs"))?;
    let mut batch = Batch {
        device: if device == "cuda" {
            Device::cuda(0)?
        } else {
            Device::cpu()
        },
        ops: HashMap::new(),
        inputs: fs::read(folder.join("inputs.bin"))?,
    };
    for call in &calls {
        let name = text(&call["op"])?;
        if !batch.ops.contains_key(name) {
            batch.ops.insert(name.to_owned(), Op::parse(&source, name)?);
        }
    }
    if mode == "time" {
        batch.warm(&calls);
    }
    let (mut results, mut outputs) = (Vec::new(), Vec::new());
    for call in &calls {
        let result = match mode.as_str() {
            "run" => batch.run(call, &mut outputs),
            "time" => batch.time(call),
            _ => return Err(USAGE.into()),
        };
        batch.device.take_fault();
        results.push(result.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    fs::write(folder.join("outputs.bin"), outputs)?;
    Ok(fs::write(
        folder.join("results.json"),
        Value::from(results).to_string(),
    )?)
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("{error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
