//! Ops with `dynamic`, beside the same ops without it, at lengths across one class.

use opforge::text::Op;
use opforge::{Device, Tensor, View, f16};
use serde_json::{Value, json};

use crate::data::random;
use crate::timing::{REPLAYS, SETS, replay_us};
use crate::{Options, Result};

const LENGTHS: [usize; 4] = [1040, 1537, 1552, 2048];
/// Stands for the length in a shape.
const L: usize = 0;

/// An op with a size `L`, and the shape of each of its tensors.
const ROWS: [(&str, &[&[usize]]); 6] = [
    (
        "fn scale<T: Float>(x: [T; [R, L]]) -> [T; [R, L]] { |r, t| x[[r, t]] * x[[r, t]] }",
        &[&[8192, L]],
    ),
    (
        "fn softmax<T: Float>(x: [T; [R, L]]) -> [T; [R, L]] { |r, s| {
            let peak = max(0..L, |t| x[[r, t]]);
            (x[[r, s]] - peak).exp() / sum(0..L, |t| (x[[r, t]] - peak).exp())
        } }",
        &[&[8192, L]],
    ),
    (
        "fn norm<T: Float>(x: [T; [B, L, D]], w: [T; [D]]) -> [T; [B, L, D]] {
            |b, t, d| x[[b, t, d]] / (sum(0..D, |k| x[[b, t, k]].powi(2)) / D as real).sqrt() * w[[d]]
        }",
        &[&[4, L, 2048], &[2048]],
    ),
    (
        "fn linear<T: Float>(x: [T; [L, K]], w: [T; [N, K]]) -> [T; [L, N]] {
            |t, n| sum(0..K, |k| x[[t, k]] * w[[n, k]])
        }",
        &[&[L, 2048], &[4096, 2048]],
    ),
    (
        "fn mix<T: Float>(p: [T; [H, L]], v: [T; [H, L, D]]) -> [T; [H, D]] {
            |h, d| sum(0..L, |t| p[[h, t]] * v[[h, t, d]])
        }",
        &[&[128, L], &[128, L, 128]],
    ),
    (
        "fn im2col<T: Float>(x: [T; [C, H, L]]) -> [T; [C * 9, H * L]] {
            let k = 3;
            |(c, i, j): (_, k, k), (y, z): (H, L)| x.get([c, y + i - 1, z + j - 1]).unwrap_or(0.0)
        }",
        &[&[16, 64, L]],
    ),
];

pub fn run(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    options.await_turn()?;
    for (text, shapes) in ROWS {
        let name = text[3..].split('<').next().unwrap_or_default();
        if !options.only.is_empty() && !options.only.iter().any(|op| op == name) {
            continue;
        }
        let fixed = Op::parse(&format!("#[op] {text}"), name)?;
        let dynamic = Op::parse(&format!("#[op(dynamic(L))] {text}"), name)?;
        for (length, backward) in LENGTHS.into_iter().flat_map(|n| [(n, false), (n, true)]) {
            let sized = |shape: &&[usize]| {
                shape
                    .iter()
                    .map(|&n| if n == L { length } else { n })
                    .collect()
            };
            let shapes: Vec<Vec<usize>> = shapes.iter().map(sized).collect();
            let fixed = time(device, &fixed, shapes.clone(), backward)?;
            let dynamic = time(device, &dynamic, shapes, backward)?;
            let (pass, percent) = (
                if backward { "backward" } else { "forward" },
                100.0 * fixed / dynamic,
            );
            println!(
                "{name:8} {length} {pass:8} {fixed:8.1} µs, dynamic {dynamic:8.1} µs {percent:4.0}%"
            );
            rows.push(json!({"op": name, "length": length, "pass": pass, "fixed": fixed, "dynamic": dynamic}));
        }
    }
    Ok(rows)
}

fn time(device: &Device, op: &Op, mut shapes: Vec<Vec<usize>>, backward: bool) -> Result<f64> {
    let names: Vec<&str> = op
        .decl()
        .params()
        .iter()
        .map(|param| &*param.name)
        .collect();
    let fill = |shapes: &[Vec<usize>], set: usize| -> Result<Vec<Tensor<f16>>> {
        shapes
            .iter()
            .map(|shape| random(device, shape, set))
            .collect()
    };
    let first = fill(&shapes, 0)?;
    let arguments =
        (names.iter().zip(&first)).fold(op.arguments(), |all, (name, x)| all.tensor(name, x));
    let mut written = vec![arguments.call::<Tensor<f16>>()?.shape()?];
    if backward {
        let cotangent = std::mem::replace(&mut written, shapes.clone());
        shapes.extend(cotangent);
    }
    let sets = (0..SETS).map(|set| Ok((fill(&shapes, set)?, fill(&written, set)?)));
    let mut sets = sets.collect::<Result<Vec<_>>>()?;
    replay_us(device, REPLAYS, |set| {
        let (inputs, outputs) = &mut sets[set];
        let views: Vec<View<f16>> = inputs.iter().map(Tensor::view).collect();
        let arguments =
            (names.iter().zip(&views)).fold(op.arguments(), |all, (name, x)| all.tensor(name, x));
        let arguments = views[names.len()..]
            .iter()
            .fold(arguments, |all, x| all.cotangent(0, x));
        let call = match backward {
            true => arguments.raw_gradients(&names)?,
            false => arguments.raw_call()?,
        };
        let mut outputs: Vec<_> = outputs
            .iter_mut()
            .map(|x| x.view_mut().into_raw())
            .collect();
        Ok(call.run_into(&mut outputs, false)?)
    })
}
