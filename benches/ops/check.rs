//! Checks a call at the benchmark's sizes, which get other schedules than small ones do.

use opforge::__private::codegen::DType;
use opforge::__private::runtime::raw::RawTensor;
use opforge::text::Op;
use opforge::{Device, Tensor};
use serde_json::{Value, json};

use crate::Result;
use crate::batch::Batch;

const RUNS: usize = 100;

/// With no tolerance it compares bits, which the reciprocal does for the two zeros.
const DIFFERENCES: &str = "
#[op]
fn differences<T: Float>(got: [T; [..B]], wanted: [T; [..B]], tolerance: f32) -> [i64; []] {
    let typical: [real; []] = || sum(..B, |..b| wanted[[..b]].abs()) / sum(..B, |..b| 1.0);
    || sum(..B, |..b| {
        let (x, y) = (got[[..b]], wanted[[..b]]);
        let is_close = (x - y).abs() <= tolerance * (y.abs() + typical[[]]);
        !(is_close && (tolerance > 0.0 || 1.0 / x == 1.0 / y)) as i64
    })
}";

/// Fails unless each result agrees with the CPU's, and has the same bits in every run.
pub fn check(batch: &Batch, call: &Value, device: &Device) -> Result<Value> {
    let op = Op::parse(DIFFERENCES, "differences")?;
    let compare = |got: &RawTensor, wanted: &RawTensor, tolerance: f32, what: &str| -> Result<()> {
        let arguments = op.arguments().set("tolerance", tolerance);
        let arguments =
            (arguments.raw_tensor("got", got.view())).raw_tensor("wanted", wanted.view());
        match arguments.call::<Tensor<i64>>()?.run()?.to_vec()?[0] {
            0 => Ok(()),
            count => {
                let shape = got.view().shape().to_vec();
                Err(format!("{count} elements of {shape:?} differ from {what}").into())
            }
        }
    };
    let loaded = batch.load(call, device, 0)?;
    let on_cpu = batch.load(call, &Device::cpu(), 0)?;
    for (pass, reference) in loaded.passes()?.iter().zip(on_cpu.passes()?) {
        let first = pass.run()?;
        for _ in 1..RUNS {
            for (again, first) in pass.run()?.iter().zip(&first) {
                compare(again, first, 0.0, "the first run's")?;
            }
        }
        for (got, wanted) in first.iter().zip(reference.run()?) {
            let (view, dtype) = (wanted.view(), wanted.view().dtype());
            let wanted = RawTensor::from_bytes(device, dtype, view.shape(), &view.read::<u8>()?)?;
            let tolerance = if dtype == DType::F32 { 1e-4 } else { 1.6e-2 };
            compare(got, &wanted, tolerance, "the CPU's")?;
        }
    }
    Ok(json!({"runs": RUNS}))
}
