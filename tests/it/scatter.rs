//! Sums at places that the data chooses, at sizes that take each way of sorting and summing.

use opforge::__private::codegen::DType;
use opforge::__private::runtime::raw::RawView;
use opforge::ops::{RoiAlign, roi_align};
use opforge::text::Op;
use opforge::{Device, Tensor, op};
use opforge_codegen::front::bind::bind;
use opforge_codegen::ir::Value;
use opforge_codegen::ir::oracle::Arguments;
use opforge_codegen::plan::{self, Layout, Request, Target};
use opforge_codegen::transform;

#[op]
fn tally(ids: [i32; [B, K]], values: [f32; [B, K, D]], V: usize) -> [f32; [B, V, D]] {
    scatter_sum(0..B, 0..K, 0..D, |b, k, d| {
        if ids[[b, k]] >= 0 {
            Some(([b, ids[[b, k]], d], values[[b, k, d]]))
        } else {
            None
        }
    })
}

/// Batches, ids in each, features and targets.
const SIZES: [[usize; 4]; 9] = [
    [1, 17, 1, 5],
    [301, 40, 1, 1000],
    [7, 700, 3, 90],
    [3, 2048, 8, 300],
    [1, 100, 9, 70_000],
    [5, 2049, 1, 70_000],
    [1, 20_000, 8, 200],
    [1, 70_000, 1, 100_000],
    [2, 270_000, 1, 3000],
];

/// The values are small integers, so every order of summation gives the same result.
fn check_sums(
    device: &Device,
    sizes: &[[usize; 4]],
    run: impl Fn(&Tensor<i32>, &Tensor<f32>, usize) -> opforge::Result<Vec<f32>>,
) -> opforge::Result<()> {
    for &[batches, count, features, targets] in sizes {
        let id = |at: usize| match at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32 {
            hash if hash % 11 == 0 => -1,
            hash if hash % 3 == 0 => targets as i32 - 1,
            hash => (hash / 33 % targets) as i32,
        };
        let ids: Vec<i32> = (0..batches * count).map(id).collect();
        let values = (0..ids.len() * features).map(|at| (at % 13) as f32);
        let values: Vec<f32> = values.collect();
        let mut expected = vec![0.0; batches * targets * features];
        for (at, value) in values.iter().enumerate() {
            let (source, feature) = (at / features, at % features);
            if let Ok(id) = usize::try_from(ids[source]) {
                expected[(source / count * targets + id) * features + feature] += value;
            }
        }
        let ids = Tensor::from_slice(device, &ids, &[batches, count])?;
        let values = Tensor::from_slice(device, &values, &[batches, count, features])?;
        let found = run(&ids, &values, targets)?;
        assert!(found == expected, "{values:?} into {targets} targets");
    }
    Ok(())
}

fn on_their_device(
    ids: &Tensor<i32>,
    values: &Tensor<f32>,
    targets: usize,
) -> opforge::Result<Vec<f32>> {
    tally(ids, values, targets)?.to_vec()
}

fn interpreted(
    arch: u32,
    ids: &Tensor<i32>,
    values: &Tensor<f32>,
    targets: usize,
) -> opforge::Result<Vec<f32>> {
    let call = tally::call(ids, values, targets);
    let raw = opforge::__private::raw_call(&call);
    let program = transform::prepare(bind(raw.decl, &raw.binding()).unwrap()).unwrap();
    let dense =
        |shape: &[usize]| Layout::contiguous(&Vec::from_iter(shape.iter().map(|&n| n as i64)));
    let request = Request {
        target: Target::typical(arch),
        inputs: vec![dense(ids.shape()), dense(values.shape())],
        outputs: vec![dense(&call.shape()?)],
        accumulate: false,
        generic: false,
        tf32: false,
        choice: None,
    };
    let ids = ids.to_vec()?.into_iter().map(|id| Value::Int(id.into()));
    let values = values.to_vec()?.into_iter().map(|x| Value::Real(x.into()));
    let arguments = Arguments {
        tensors: vec![ids.collect(), values.collect()],
        ..Arguments::default()
    };
    let found = plan::interpret(&program, &request, &arguments).unwrap();
    Ok(found.outputs[0].iter().map(|x| x.real() as f32).collect())
}

/// Several stretches in a tile; one; several tiles and digits; and enough tiles to scan their counts.
#[test]
fn the_interpreter_sums_each_value_at_its_id() -> opforge::Result<()> {
    let small = [
        [1, 17, 1, 5],
        [61, 40, 1, 300],
        [1, 2048, 2, 300],
        [2, 2049, 1, 300],
    ];
    for (arch, sizes) in [75, 80, 90, 120]
        .map(|arch| (arch, &small[..]))
        .into_iter()
        .chain([(
            90,
            &[[1, 2500, 1, 70_000], [2, 4500, 1, 400], [1, 263_000, 1, 9]][..],
        )])
    {
        check_sums(&Device::cpu(), sizes, |ids, values, targets| {
            interpreted(arch, ids, values, targets)
        })?;
    }
    Ok(())
}

#[test]
fn the_cpu_sums_each_value_at_its_id() -> opforge::Result<()> {
    check_sums(&Device::cpu(), &SIZES, on_their_device)
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_sums_each_value_at_its_id() -> opforge::Result<()> {
    check_sums(&Device::cuda(0)?, &SIZES, on_their_device)
}

#[test]
fn a_row_of_a_table_does_not_walk_through_every_bag() -> opforge::Result<()> {
    let op = Op::standard("embedding_bag")?;
    let bags = 4096;
    let plan = (op.arguments())
        .raw_tensor("table", RawView::placeholder(DType::F32, &[200_000, 128])?)
        .raw_tensor("ids", RawView::placeholder(DType::I64, &[20 * bags])?)
        .raw_tensor("offsets", RawView::placeholder(DType::I64, &[bags])?)
        .raw_cotangent(0, RawView::placeholder(DType::F32, &[bags, 128])?)
        .raw_gradients(&["table"])?
        .plan(None)?;
    let gradient = plan.ratings.last().unwrap();
    assert!(gradient.instructions < bags as f64, "{gradient:?}");
    Ok(())
}

/// Ranges from data that are too many to sort are searched, among the boxes listed for each row and
/// column. The gradient is the op's adjoint.
fn check_many_ranges(device: &Device) -> opforge::Result<()> {
    let tensor = |shape: &[usize], value: &dyn Fn(usize) -> f64| {
        let values: Vec<f64> = (0..shape.iter().product()).map(value).collect();
        Tensor::from_slice(device, &values, shape)
    };
    let wave = |at: usize| (at as f64).sin();
    let corner = |at: usize| match at % 5 {
        0 => (at % 2) as f64,
        1 | 2 => 10.0 + 14.0 * wave(at),
        _ => 34.0 + 10.0 * wave(at),
    };
    let (img, boxes) = (tensor(&[2, 32, 40, 40], &wave)?, tensor(&[64, 5], &corner)?);
    let (options, cotangent) = (RoiAlign::new([7, 7]), tensor(&[64, 32, 7, 7], &wave)?);
    let dot = |a: &Tensor<f64>, b: &Tensor<f64>| -> opforge::Result<f64> {
        Ok((a.to_vec()?.iter().zip(b.to_vec()?).map(|(a, b)| a * b)).sum())
    };
    let forward = dot(&roi_align(&img, &boxes, options)?, &cotangent)?;
    let gradient = roi_align::vjp(&img, &boxes, options, &cotangent).img;
    assert!(gradient.explain()?.contains("members"));
    let backward = dot(&gradient.run()?, &img)?;
    assert!(
        forward != 0.0 && (forward - backward).abs() < 1e-9,
        "{forward}, {backward}"
    );
    Ok(())
}

#[test]
fn the_cpu_searches_many_ranges() -> opforge::Result<()> {
    check_many_ranges(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_searches_many_ranges() -> opforge::Result<()> {
    check_many_ranges(&Device::cuda(0)?)
}
