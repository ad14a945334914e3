//! However a formula is spelled, its plan takes few passes over the data, and little work for each element.

use opforge::Result;
use opforge_codegen::DType;

use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU, check_slopes};

/// Each line; how often its plan, and that of its gradients, may move the least bytes; and words from either.
const PLANS: [(&str, [f64; 2], &str); 36] = [
    ("less_group_mean x=64,1024 size=128", [1.0, 1.0], "on chip"),
    (
        "less_mean_from_remainder x=64,1024 size=128",
        [1.0, 1.0],
        "on chip",
    ),
    (
        "less_mean_of_a_stage x=64,1024 size=128",
        [1.0, 1.0],
        "on chip",
    ),
    ("less_group_mean x=64,1000 size=128", [1.6, 1.6], "`group`"),
    ("less_strided_mean x=64,1024 size=32", [1.0, 1.0], "on chip"),
    (
        "group_norm x=8,16,512 gain=16 size=4",
        [1.0, 1.1],
        "parts of grad_gain",
    ),
    ("smoothed_loss x=4,16500", [1.0, 1.5], "parts of"),
    ("smoothed_loss x=4096,32", [1.2, 1.0], "inner sums"),
    ("entropy x=4,16000", [1.0, 1.0], "on chip"),
    ("rows_and_columns x=512,512", [1.3, 1.6], "column sums"),
    (
        "gate_rows_and_columns x=16,64,64",
        [1.7, 2.3],
        "column sums",
    ),
    (
        "cell x=64,1024 state=64,512",
        [1.0, 1.0],
        "and `grad_state`",
    ),
    ("mix_streams x=16,4,1024 mix=16,4,4", [1.0, 1.0], "4×4 rows"),
    (
        "filter_tokens x=1024,64 taps=4,64 bias=64",
        [1.0, 1.0],
        "`parts of grad_bias` (f32 [4, 64])",
    ),
    ("filter_rows x=8,4096 taps=8,31", [1.0, 1.4], "31 rows"),
    (
        "bucket_bias x=64,32,32 table=9 buckets=32,32%9",
        [1.0, 1.8],
        "sums of the batch",
    ),
    (
        "window_bias x=256,16,16 table=49",
        [1.0, 1.7],
        "sums of the batch",
    ),
    (
        "turned_gate x=16,128,128 bias=16",
        [1.0, 1.0],
        "and `grad_x`",
    ),
    (
        "crossed_gate x=64,64,64 bias=64",
        [1.0, 1.0],
        "and `grad_x`",
    ),
    ("channel_norm x=8000,8,1 gain=8", [1.6, 2.1], "`statistic`"),
    ("rectified_norm x=300,8,16 gain=8", [1.5, 2.0], "parts of"),
    (
        "two_norms x=512,64 skip=512,64 gain=64",
        [1.0, 1.1],
        "on chip",
    ),
    (
        "column_softmax_beside_rows x=768,768",
        [2.0, 1.5],
        "parts of",
    ),
    (
        "pixel_loss x=32,4096 labels=4096%32",
        [1.4, 1.0],
        "inner sums",
    ),
    (
        "weighted_loss x=64,1024 weights=1024 labels=64%1024",
        [1.0, 1.5],
        "`sum` (f32 [64])",
    ),
    (
        "margin_loss x=16,2048 labels=16%2048",
        [1.0, 1.0],
        "on chip",
    ),
    (
        "hinges x=64,256 near=64,256 far=64,256",
        [1.0, 1.0],
        "and `grad_far`",
    ),
    (
        "sloped_triangle x=1,256,256 slope=",
        [1.0, 1.5],
        "inner sums of grad_slope",
    ),
    (
        "clamped_bias x=16,64,64 table=17",
        [1.0, 1.2],
        "sums of the batch",
    ),
    (
        "gain_of_a_class x=20,4,512 gains=50,4 labels=20%50",
        [1.0, 1.7],
        "sums of the batch",
    ),
    ("normed_lookup x=100,256 ids=100%100", [1.0, 1.7], "sort"),
    (
        "squashed x=2048,32 scale= gain=32",
        [1.0, 1.7],
        "and `parts of grad_gain`",
    ),
    ("flat_filter x=8,64,64 taps=9", [1.0, 1.0], "3×3 rows"),
    (
        "less_block_mean x=200,200",
        [1.5, 1.6],
        "`group` (f32 [13, 13])",
    ),
    ("mean_around x=8,96,96 reach=1", [1.0, 1.0], "tile of"),
    ("peaks_of_bins x=64,500 bins=111", [1.0, 1.0], "tile of"),
];
/// A warp's instructions for each 32 elements of `x`, at most.
const MOST_INSTRUCTIONS: f64 = 130.0;

fn plans_keep_the_values(executor: Executor) -> Result<()> {
    for (line, ..) in PLANS {
        let trial = Trial::new(line, DType::F32)?;
        for trial in [trial.differentiated()?, trial] {
            trial.expect(&[executor], &trial.run(Executor::Cpu)?, 2e-4)?;
        }
    }
    Ok(())
}

#[test]
fn plans_take_few_passes_and_little_work() -> Result<()> {
    for (line, most, words) in PLANS {
        let (trial, mut explanations) = (Trial::new(line, DType::F32)?, String::new());
        let elements = trial.tensors[0].values.len() as f64;
        for (trial, most) in [trial.clone(), trial.differentiated()?].iter().zip(most) {
            let plan = trial.plan_for(1)?;
            let moved: f64 = plan.ratings.iter().map(|rating| rating.bytes).sum();
            let work: f64 = plan
                .ratings
                .iter()
                .map(|rating| rating.warps * rating.instructions)
                .sum();
            let (passes, work) = (moved / plan.floor_bytes as f64, 32.0 * work / elements);
            assert!(
                passes < most + 0.05 && work <= MOST_INSTRUCTIONS,
                "{line}: {passes}, {work}\n{}",
                plan.explanation
            );
            explanations += &plan.explanation;
        }
        assert!(explanations.contains(words), "{line}: {explanations}");
    }
    Ok(())
}

#[test]
fn interpreted_plans_keep_the_values() -> Result<()> {
    plans_keep_the_values(Executor::Interpreter(1))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_plans_keep_the_values() -> Result<()> {
    ON_GPU.into_iter().try_for_each(plans_keep_the_values)
}

/// The oracle sees an op only once its groups are exposed, so these values are worked out here.
#[test]
fn groups_of_any_size_have_their_own_means() -> Result<()> {
    for op in [
        "less_group_mean",
        "less_mean_from_remainder",
        "less_mean_of_a_stage",
    ] {
        for size in [1, 2, 5, 8, 12, 23, 24, 30] {
            let mut trial = Trial::new(&format!("{op} x=3,24 size={size}"), DType::F64)?;
            let groups = trial
                .values("x")
                .chunks(24)
                .flat_map(|row| row.chunks(size));
            let centred = groups.flat_map(|group| {
                group
                    .iter()
                    .map(|x| x - group.iter().sum::<f64>() / size as f64)
            });
            let expected = [Vec::from_iter(centred)];
            trial.expect(&WITHOUT_GPU[..2], &expected, 1e-12)?;
            check_slopes(&trial, Executor::Cpu)?;
        }
    }
    Ok(())
}

#[test]
fn rewritten_gradients_are_slopes() -> Result<()> {
    for line in [
        "less_strided_mean x=3,24 size=8",
        "group_norm x=2,6,5 gain=6 size=3",
        "bucket_bias x=5,8,8 table=9 buckets=8,8%9",
        "window_bias x=5,16,16 table=49",
        "rectified_norm x=5,2,7 gain=2",
        "weighted_loss x=20,64 weights=64 labels=20%64",
        "margin_loss x=3,40 labels=3%40",
        "clamped_bias x=4,32,32 table=17",
        "gain_of_a_class x=20,2,32 gains=50,2 labels=20%50",
        "normed_lookup x=9,8 ids=20%9",
        "less_block_mean x=20,35",
    ] {
        check_slopes(&Trial::new(line, DType::F64)?, Executor::Cpu)?;
    }
    Ok(())
}

#[test]
fn teams_read_the_rows_that_edges_choose() -> Result<()> {
    let trial = Trial::new("edge_scores x=2048,64 ends=16384,2%2048", DType::F32)?;
    let explanation = trial.plan()?.explanation;
    assert!(explanation.contains("Teams of"), "{explanation}");
    Ok(())
}

#[test]
fn a_group_in_a_branch_that_is_not_taken_has_no_gradient() -> Result<()> {
    check_slopes(
        &Trial::new("logs_of_whole_pairs x=3", DType::F64)?,
        Executor::Cpu,
    )?;
    for line in ["products_of_pairs x=4 w=4", "products_of_pairs x=3 w=3"] {
        let mut gradients = Trial::new(line, DType::F32)?.differentiated()?;
        gradients.values("x")[0] = f64::NAN;
        let cotangent = gradients.values("").clone();
        gradients.expect(
            &WITHOUT_GPU[..2],
            &[vec![0.0; cotangent.len()], cotangent],
            1e-6,
        )?;
    }
    Ok(())
}

#[test]
fn a_statistic_that_no_branch_uses_has_no_gradient() -> Result<()> {
    let mut trial = Trial::new("scaled_where_large x=3,40", DType::F64)?;
    let (gradients, _) = check_slopes(&trial, Executor::Cpu)?;
    check_slopes(&gradients, Executor::Cpu)?;
    // The first row's spread is zero, and the second's is NaN.
    trial.values("x")[..80].fill(3.0);
    trial.values("x")[47] = f64::INFINITY;
    let gradients = trial.differentiated()?;
    let expected = gradients.run(Executor::Oracle)?;
    assert_eq!(expected[0][..80], [0.0; 80]);
    gradients.expect(&WITHOUT_GPU, &expected, 1e-12)
}

#[test]
fn a_label_outside_its_row_picks_nothing() -> Result<()> {
    let mut trial = Trial::new("margin_loss x=4,40 labels=4%40", DType::F64)?;
    *trial.values("labels") = vec![-1.0, 0.0, 39.0, 40.0];
    for trial in [trial.differentiated()?, trial] {
        trial.expect(&WITHOUT_GPU, &trial.run(Executor::Oracle)?, 1e-12)?;
    }
    Ok(())
}

#[test]
fn a_condition_within_an_inner_sum_is_no_mask_of_its_chain() -> Result<()> {
    let gradients =
        Trial::new("positive_by_distance x=64,64,64 table=8", DType::F32)?.differentiated()?;
    let explanation = gradients.plan()?.explanation;
    assert!(explanation.contains("never stored"), "{explanation}");
    gradients.expect(&WITHOUT_GPU[..2], &gradients.run(Executor::Oracle)?, 2e-4)
}

#[test]
fn padding_multiplies_nothing_beyond_a_length() -> Result<()> {
    let (gradients, expected) = check_slopes(
        &Trial::new("stretched_softmax x=8,2 w=8,2", DType::F64)?,
        Executor::Cpu,
    )?;
    gradients.expect(&WITHOUT_GPU, &expected, 1e-12)
}
