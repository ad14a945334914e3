//! The rows of `workloads.json`, one for each dtype and pass.

use opforge::text::Op;
use serde_json::{Value, json};

use crate::{Options, Result, data, generate};

/// A workload's own fields, with its `dtype` and `pass`.
#[derive(Clone)]
pub struct Row(pub Value);

pub fn rows(suite: &str, options: &Options) -> Result<Vec<Row>> {
    if suite == "generated"
        && let Some(path) = &options.rows
    {
        let rows: Vec<Value> = serde_json::from_slice(&std::fs::read(path)?)?;
        return Ok(rows.into_iter().map(Row).collect());
    }
    if suite == "generated" {
        return Ok(options
            .seeds
            .clone()
            .map(|seed| Row(generate::row(seed)))
            .collect());
    }
    let workloads: Value = serde_json::from_str(include_str!("../workloads.json"))?;
    let mut rows = Vec::new();
    for workload in workloads[suite]
        .as_array()
        .ok_or("there is no such suite")?
    {
        if !options.only.is_empty() && !options.only.iter().any(|op| workload["op"] == **op) {
            continue;
        }
        let usual = vec![json!("f32"), json!("f16")];
        for dtype in workload["dtypes"].as_array().unwrap_or(&usual) {
            for pass in ["forward", "backward"] {
                if workload[pass] != false {
                    let mut row = workload.clone();
                    (row["dtype"], row["pass"]) = (dtype.clone(), json!(pass));
                    rows.push(Row(row));
                }
            }
        }
    }
    Ok(rows)
}

pub fn sizes(list: &Value) -> Vec<usize> {
    let items = list.as_array().into_iter().flatten();
    items
        .filter_map(|size| Some(size.as_u64()? as usize))
        .collect()
}

impl Row {
    pub fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn op(&self) -> Result<Op> {
        match self.text("source") {
            "" => data::op(self.text("op")),
            source => Ok(Op::parse(source, self.text("op"))?),
        }
    }

    /// The float inputs, each with its shape.
    pub fn inputs(&self) -> Vec<(&str, Vec<usize>)> {
        let others = self.0["tensors"].as_object().into_iter().flatten();
        let others = others.map(|(name, shape)| (name.as_str(), sizes(shape)));
        [("x", sizes(&self.0["x"]))]
            .into_iter()
            .chain(others)
            .collect()
    }

    /// The inputs that a backward pass gives gradients of: all, or the one in `gradient`.
    pub fn differentiated(&self) -> Vec<(&str, Vec<usize>)> {
        let mut inputs = self.inputs();
        inputs.retain(|input| ["", input.0].contains(&self.text("gradient")));
        inputs
    }

    /// The same row with another size on one axis of `x`.
    pub fn resized(&self, axis: usize, size: impl Fn(usize) -> usize) -> Row {
        let mut row = self.clone();
        row.0["x"][axis] = json!(size(sizes(&self.0["x"])[axis]));
        row
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [op, dtype, pass] = ["op", "dtype", "pass"].map(|key| self.text(key));
        f.pad(&format!("{op} {} {dtype} {pass}", self.0["x"]))
    }
}
