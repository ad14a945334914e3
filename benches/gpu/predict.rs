//! What the cost model expects of each row of a suite. It needs no GPU.

use opforge::__private::codegen::DType;
use opforge::__private::runtime::raw::RawView;
use serde_json::{Value, json};

use crate::rows::{Row, rows};
use crate::suite::summarise;
use crate::{Options, Result, in_parallel};

fn predicted(row: &Row) -> Result<Value> {
    let dtype = DType::from_name(row.text("dtype")).ok_or("there is no such dtype")?;
    let (op, mut row) = (row.op()?, row.clone());
    let inputs = Vec::from_iter(
        row.inputs()
            .into_iter()
            .map(|(name, shape)| (name.to_owned(), shape)),
    );
    let ids = row.0["ids"].as_u64().map(|count| [count as usize]);
    let mut arguments = op.arguments();
    for (name, shape) in &inputs {
        arguments = arguments.raw_tensor(name, RawView::placeholder(dtype, shape)?);
    }
    if let Some(shape) = &ids {
        arguments = arguments.raw_tensor("ids", RawView::placeholder(DType::I64, shape)?);
    }
    let mut call = arguments.clone().raw_call()?;
    let result = call.output_types()?.remove(0).shape;
    if row.text("pass") == "backward" {
        let names = Vec::from_iter(inputs.iter().map(|input| input.0.as_str()));
        call = (arguments.raw_cotangent(0, RawView::placeholder(dtype, &result)?))
            .raw_gradients(&names)?;
    }
    let plan = call.plan(None)?;
    (row.0["opforge"], row.0["floor"]) = (
        json!(plan.microseconds.iter().sum::<f64>()),
        json!(plan.least_microseconds),
    );
    row.0["explanation"] = json!(plan.explanation);
    Ok(row.0)
}

pub fn run(options: &Options) -> Result<Vec<Value>> {
    let threads = std::thread::available_parallelism()?.get();
    let results = in_parallel(&rows("generated", options)?, threads, predicted)?;
    summarise(&results);
    Ok(results)
}
