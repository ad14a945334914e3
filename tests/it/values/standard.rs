//! The standard ops on rows far from zero, and at coordinates that are not finite.

use opforge::Result;
use opforge::text::Op;
use opforge_codegen::DType::{self, BF16, F16, F32, F64};

use super::{Case, Executor, assert_close, on_each_executor, within};

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

fn layer_norm(dtype: DType, shape: [usize; 2], values: &[f64]) -> Result<Case> {
    let case = Case::of(Op::standard("layer_norm")?).set("eps", 1e-5);
    Ok(case.reals("x", dtype, &shape, values))
}

fn a_constant_row_gives_the_bias(executor: Executor) -> Result<()> {
    let sizes = [0.1, 777.7, 12345.678, 1e7 / 3.0, -7e15, 1e30, 3e38];
    for (dtype, sizes) in [
        (F16, &sizes[..3]),
        (BF16, &sizes),
        (F32, &sizes),
        (F64, &[1e300, 1e17 / 3.0]),
    ] {
        for len in [7, 1000] {
            let rows: Vec<f64> = sizes.iter().flat_map(|&size| vec![size; len]).collect();
            let case = layer_norm(dtype, [sizes.len(), len], &rows)?;
            let found = case.reals("bias", dtype, &[len], &[0.25]).run(executor)?;
            assert!(found[0].iter().all(|&x| x == 0.25), "{len} of {dtype}");
        }
    }
    Ok(())
}

fn a_row_far_from_zero_is_normalised(executor: Executor) -> Result<()> {
    let shape = [1, 290];
    for (centre, spread, first) in [
        (1e4, 1.0, 0.0),
        (1e6, 1.0, 0.0),
        (-3e7, 4.0, 0.0),
        (0.0, 1.0, 1e4),
    ] {
        let mut row: Vec<f64> = within(spread)
            .repeat(10)
            .iter()
            .map(|x| x + centre)
            .collect();
        row[0] += first;
        let forward = layer_norm(F32, shape, &row)?;
        let backward = forward.clone().reals("", F32, &shape, &within(1.0)[3..]);
        for case in [forward, backward.gradients(&["x"])] {
            let (found, expected) = (case.run(executor)?, case.widened().run(Executor::Cpu)?);
            assert_close(&found, &expected, 1e-5, &format!("around {centre}"));
        }
    }
    Ok(())
}

#[track_caller]
fn assert_same(found: &[f64], expected: &[f64]) {
    assert_eq!(format!("{found:?}"), format!("{expected:?}"));
}

/// The values are PyTorch's on the CPU, but for bilinear zeros at infinity, which are its GPU's.
fn grid_sample_at_coordinates_that_are_not_finite(executor: Executor) -> Result<()> {
    let image: Vec<f64> = (1..=12).map(f64::from).collect();
    let grid = [NAN, 0.0, 0.0, NAN, NAN, NAN, INFINITY, 0.0, -INFINITY, 0.0];
    for (interpolation, border, expected) in [
        ("Nearest", "Zeros", [0.0; 5]),
        ("Nearest", "Replicate", [5.0, 3.0, 1.0, 8.0, 5.0]),
        ("Nearest", "Reflect", [5.0, 3.0, 1.0, 5.0, 5.0]),
        ("Bilinear", "Zeros", [NAN, NAN, NAN, 0.0, 0.0]),
        ("Bilinear", "Replicate", [5.0, 2.5, 1.0, 8.0, 5.0]),
        ("Bilinear", "Reflect", [5.0, 2.5, 1.0, 5.0, 5.0]),
    ] {
        let case = Case::of(Op::standard("grid_sample")?);
        let case = case
            .set("interpolation", interpolation)
            .set("border", border);
        let case = case.reals("img", F32, &[1, 1, 3, 4], &image);
        let case = case.reals("grid", F32, &[1, 1, 5, 2], &grid);
        assert_same(&case.run(executor)?[0], &expected);
        let case = case
            .reals("", F32, &[1, 1, 1, 5], &[1.0])
            .gradients(&["img"]);
        let total: f64 = case.run(executor)?[0].iter().sum();
        assert_eq!(total, if border == "Zeros" { 0.0 } else { 5.0 });
    }
    Ok(())
}

fn deform_conv2d_reads_no_pixel_at_offsets_that_are_not_finite(executor: Executor) -> Result<()> {
    let case = Case::of(Op::standard("deform_conv2d")?);
    let case = case.reals("img", F32, &[1, 1, 1, 4], &[1.0, 2.0, 3.0, 4.0]);
    let offsets = [NAN, 0.0, INFINITY, 0.0, 0.0, NAN, 0.0, 0.0];
    let case = case.reals("offsets", F32, &[1, 2, 1, 4], &offsets);
    let case = case.reals("filters", F32, &[1; 4], &[1.0]);
    assert_same(&case.run(executor)?[0], &[NAN, NAN, 0.0, 4.0]);
    let case = case
        .reals("", F32, &[1, 1, 1, 4], &[1.0])
        .gradients(&["img"]);
    assert_eq!(case.run(executor)?, [[0.0, 0.0, 0.0, 1.0]]);
    Ok(())
}

fn roi_align_of_a_box_that_is_not_finite(executor: Executor) -> Result<()> {
    let pooled = |corners: [f64; 5]| {
        let case = Case::of(Op::standard("roi_align")?).set("size", "1,1");
        let case = case
            .set("sampling_ratio", 2)
            .reals("img", F32, &[1, 1, 3, 4], &[1.0]);
        case.reals("boxes", F32, &[1, 5], &corners)
            .outcome(executor)
    };
    let fault = pooled([NAN, 0.0, 0.0, 2.0, 2.0])?.unwrap_err();
    assert!(fault.contains("must name an image"), "{fault}");
    for edge in [NAN, INFINITY, -INFINITY] {
        assert_eq!(
            pooled([0.0, edge, 0.0, 2.0, 2.0])?.unwrap()[0][0].real(),
            0.0
        );
    }
    Ok(())
}

on_each_executor! {
    a_constant_row_gives_the_bias, a_row_far_from_zero_is_normalised,
    grid_sample_at_coordinates_that_are_not_finite,
    deform_conv2d_reads_no_pixel_at_offsets_that_are_not_finite, roi_align_of_a_box_that_is_not_finite,
}
