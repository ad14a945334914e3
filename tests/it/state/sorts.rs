//! Sorts against the standard library's stable sort.

use opforge::Result;
use opforge_codegen::DType;

use super::scans::gradients_match;
use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU};

/// A row's length, how many places are read, and what the plan must then have.
const CASES: [(usize, usize, &str); 9] = [
    (1, 1, "1 launch"),
    (300, 1, "1 launch"),
    (7, 7, "Computes"),
    (32, 20, "Computes"),
    (200, 5, "Computes"),
    (65, 65, "by all"),
    (2100, 2100, "orders them by"),
    (1301, 17, "Computes"),
    (9001, 3, "Computes"),
];

fn order(keys: &[f64], is_falling: bool) -> Vec<f64> {
    let rising = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut places = Vec::from_iter(0..keys.len());
    places.sort_by(|&a, &b| {
        let order = rising(keys[a], keys[b]);
        if is_falling { order.reverse() } else { order }
    });
    places.into_iter().map(|place| place as f64).collect()
}

/// Gives the first row ties, and values of every kind.
fn roughen(trial: &mut Trial) {
    let given = &mut trial.tensors[0];
    let (length, tiny) = (
        given.values.len() / given.shape[0],
        f64::from(f32::MIN_POSITIVE) / 4.0,
    );
    let kinds = match given.dtype.is_float() {
        true => [
            0.0,
            -0.0,
            f64::NAN,
            -f64::NAN,
            f64::INFINITY,
            f64::NEG_INFINITY,
            tiny,
            -tiny,
            6e-8,
            6e4,
            0.5,
        ],
        false => [
            0.0,
            -1.0,
            1.0,
            9.3e18,
            -9.3e18,
            4294967296.0,
            -4294967296.0,
            16777216.0,
            3.0,
            3.0,
            3.0,
        ],
    };
    for value in &mut given.values[..length] {
        let kind = kinds[((value.abs() * 997.0) as usize) % kinds.len()];
        *value = if given.dtype.is_float() {
            given.dtype.round(kind)
        } else {
            kind
        };
    }
}

fn places_match(executors: &[Executor]) -> Result<()> {
    let kinds = [
        ("ranked", "", DType::F32),
        ("ranked", "", DType::F16),
        ("ranked", "", DType::BF16),
        ("ranked", "", DType::F64),
        ("ranked_ints", "%1000", DType::F32),
        ("ranked_any_length", "", DType::F32),
    ];
    for (number, (length, k, words)) in CASES.into_iter().enumerate() {
        for (kind, (op, limit, dtype)) in kinds.into_iter().enumerate() {
            let falling = (number + kind) % 2 == 0;
            let mut trial = Trial::new(
                &format!("{op} x=2,{length}{limit} k={k} falling={falling}"),
                dtype,
            )?;
            roughen(&mut trial);
            let rows = trial.tensors[0].values.chunks(length);
            let expected = rows.flat_map(|row| order(row, falling).into_iter().take(k));
            // Interpreting a radix sort is slow.
            let some = if length > 2000 && kind > 0 {
                &executors[..1]
            } else {
                executors
            };
            trial.expect(some, &[expected.collect()], 0.0)?;
            assert!(
                kind > 0 || trial.plan()?.explanation.contains(words),
                "{}",
                trial.line
            );
        }
    }
    for (sizes, length) in [
        ("1,2", 2),
        ("3,3", 9),
        ("5,5", 25),
        ("4,8", 32),
        ("7,7", 49),
    ] {
        for (rank, dtype) in [
            (1, DType::F32),
            (length / 2, DType::F32),
            (length - 1, DType::F16),
            (length / 3, DType::F64),
        ] {
            let mut trial = Trial::new(&format!("one_rank x=40,{sizes} rank={rank}"), dtype)?;
            roughen(&mut trial);
            let expected = trial.tensors[0]
                .values
                .chunks(length)
                .map(|row| order(row, false)[rank]);
            trial.expect(executors, &[expected.collect()], 0.0)?;
        }
    }
    Ok(())
}

fn data_decides(executors: &[Executor]) -> Result<()> {
    for length in [12, 70] {
        let mut trial = Trial::new(
            &format!("rank_from_data x=9,{length} ends=9%{} rank=9%5", length - 5),
            DType::F32,
        )?;
        trial.values("ends").iter_mut().for_each(|end| *end += 6.0);
        let [x, ends, rank] = [0, 1, 2].map(|at| &trial.tensors[at].values);
        let expected =
            (0..9).map(|r| order(&x[r * length..][1..ends[r] as usize], false)[rank[r] as usize]);
        trial.expect(executors, &[expected.collect()], 0.0)?;
        trial.values("rank")[4] = trial.values("ends")[4] - 1.0;
        for &executor in executors {
            assert!(
                trial
                    .outcome(executor)?
                    .1
                    .unwrap()
                    .contains("a rank in a sort is out of range")
            );
        }
    }
    let trial = Trial::new("second_nearest x=3,40", DType::F64)?;
    let nearest = |row: &[f64], at: f64, rank: usize| {
        0.75 * row[order(&Vec::from_iter(row.iter().map(|x| (x - at).abs())), false)[rank] as usize]
    };
    let rows = trial.tensors[0].values.chunks(40);
    let expected = rows.map(|row| (1..4).fold(0.0, |at, rank| nearest(row, at, rank)));
    trial.expect(executors, &[expected.collect()], 0.0)
}

#[test]
fn places() -> Result<()> {
    places_match(&WITHOUT_GPU[..2])
}

#[test]
fn ranges_ranks_and_keys_from_data() -> Result<()> {
    data_decides(&WITHOUT_GPU[..2])
}

#[test]
fn gradients() -> Result<()> {
    let lines = [
        "top_values x=3,9 k=4",
        "top_values x=2,150 k=40",
        "second_nearest x=2,9",
    ];
    lines
        .into_iter()
        .try_for_each(|line| gradients_match(line, &WITHOUT_GPU[..2]))
}

#[test]
fn a_selection_stores_little_and_a_median_nothing() -> Result<()> {
    let plan = Trial::new("top_values x=8,131072 k=50", DType::F32)?.plan()?;
    assert!(plan.scratch_bytes < 8 * 131_072, "{}", plan.explanation);
    assert_eq!(
        Trial::new("one_rank x=1000,3,3 rank=4", DType::F32)?
            .plan()?
            .scratch_bytes,
        0
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sorts() -> Result<()> {
    places_match(&ON_GPU[..1])?;
    data_decides(&ON_GPU[..1])
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_sorts() -> Result<()> {
    for line in [
        "top_values x=4,9001 k=20",
        "top_values x=4,200 k=4",
        "one_rank x=40,3,3 rank=4",
    ] {
        Trial::new(line, DType::F32)?.compile()?;
    }
    Trial::new("top_values x=4,20 k=20", DType::F64)?.compile()
}
