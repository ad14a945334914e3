//! Sums at places that the data chooses, at sizes that take each way of sorting and summing.

use opforge::{Device, Tensor, op};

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
fn check_sums(device: &Device) -> opforge::Result<()> {
    for [batches, count, features, targets] in SIZES {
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
        let found = tally(&ids, &values, targets)?.to_vec()?;
        assert!(found == expected, "{values:?} into {targets} targets");
    }
    Ok(())
}

#[test]
fn the_cpu_sums_each_value_at_its_id() -> opforge::Result<()> {
    check_sums(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_sums_each_value_at_its_id() -> opforge::Result<()> {
    check_sums(&Device::cuda(0)?)
}
