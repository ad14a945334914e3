//! The oracle sees a window only once its length is fixed, so these values are worked out here.

use opforge::Result;
use opforge_codegen::DType;

use crate::trial::{Executor, ON_GPU, Trial, WITHOUT_GPU, check_slopes};

#[test]
fn a_window_ends_at_the_borders() -> Result<()> {
    for [height, width, reach] in [[9, 12, 1], [12, 11, 2], [1, 40, 3], [3, 2, 4], [5, 6, 0]] {
        let line = format!("mean_around x=1,{height},{width} reach={reach}");
        let mut trial = Trial::new(&line, DType::F64)?;
        let x = trial.values("x").clone();
        let mean = |at: usize| {
            let is_near = |other: &usize| {
                (other / width).abs_diff(at / width) <= reach
                    && (other % width).abs_diff(at % width) <= reach
            };
            let near = Vec::from_iter((0..x.len()).filter(is_near).map(|other| x[other]));
            near.iter().sum::<f64>() / near.len() as f64
        };
        trial.expect(
            &WITHOUT_GPU[..2],
            &[(0..x.len()).map(mean).collect()],
            1e-12,
        )?;
        check_slopes(&trial, Executor::Cpu)?;
    }
    Ok(())
}

#[test]
fn bins_may_differ_in_length() -> Result<()> {
    for [length, bins] in [[60_usize, 7], [60, 25], [10, 10], [5, 9], [31, 2]] {
        let mut trial = Trial::new(
            &format!("peaks_of_bins x=1,{length} bins={bins}"),
            DType::F64,
        )?;
        let x = trial.values("x").clone();
        let peak = |bin: usize| {
            let own = &x[bin * length / bins..((bin + 1) * length).div_ceil(bins)];
            own.iter().copied().fold(f64::NEG_INFINITY, f64::max)
        };
        trial.expect(&WITHOUT_GPU[..2], &[(0..bins).map(peak).collect()], 0.0)?;
        check_slopes(&trial, Executor::Cpu)?;
    }
    Ok(())
}

#[test]
fn only_a_read_within_the_window_is_a_mistake() -> Result<()> {
    let mut trial = Trial::new("least_before x=20 end=19", DType::F64)?;
    let x = trial.values("x").clone();
    let least = |i: usize| {
        (i.saturating_sub(3)..i.min(18))
            .map(|k| x[k + 2])
            .fold(f64::INFINITY, f64::min)
    };
    trial.expect(&WITHOUT_GPU[..2], &[(0..20).map(least).collect()], 0.0)?;

    let beyond = Trial::new("least_before x=20 end=20", DType::F64)?.outcome(Executor::Cpu);
    let message = beyond.map_or_else(|error| error.to_string(), |outcome| outcome.1.unwrap());
    assert!(message.contains("index 20 into axis 0 of `x`"), "{message}");
    Ok(())
}

#[test]
fn a_tap_beyond_the_border_has_no_part_in_a_gradient() -> Result<()> {
    let mut peaks = Trial::new("peak_around x=6", DType::F64)?.differentiated()?;
    let lowest = f64::NEG_INFINITY;
    *peaks.values("x") = vec![lowest, lowest, 1.0, 2.0, 3.0, 4.0];
    peaks.values("").fill(1.0);
    peaks.expect(&WITHOUT_GPU, &[vec![1.0, 0.0, 1.0, 1.0, 1.0, 2.0]], 0.0)?;

    let mut filter =
        Trial::new("filter_from_the_start x=6 taps=3", DType::F64)?.differentiated()?;
    *filter.values("x") = vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    *filter.values("") = vec![f64::INFINITY, 1.0, 1.0, 1.0, 1.0, 1.0];
    for executor in WITHOUT_GPU {
        assert_eq!(filter.run(executor)?[1], [f64::INFINITY, 15.0, 10.0]);
    }
    Ok(())
}

/// The places in an image of the taps of each window, row by row.
fn windows([height, width]: [usize; 2], k: usize, stride: usize) -> Vec<Vec<usize>> {
    let window = |at: usize| {
        let is_near = |other: &usize| {
            (other / width).abs_diff(at / width * stride) <= k / 2
                && (other % width).abs_diff(at % width) <= k / 2
        };
        (0..height * width).filter(is_near).collect()
    };
    (0..height / stride * width).map(window).collect()
}

fn wide_windows_match(executors: &[Executor]) -> Result<()> {
    for (shape, k, stride, has_stage) in [
        ([14, 11], 5, 1, false),
        ([40, 9], 7, 1, true),
        ([60, 10], 13, 2, true),
        ([3, 20], 31, 1, false),
    ] {
        let line = format!(
            "wide_windows x=1,{},{} k={k} stride={stride}",
            shape[0], shape[1]
        );
        let mut trial = Trial::new(&line, DType::F64)?;
        assert_eq!(
            trial.plan()?.explanation.contains("`rows`"),
            has_stage,
            "{line}"
        );
        let (x, windows) = (trial.values("x").clone(), windows(shape, k, stride));
        let each = |result: fn(f64, f64) -> f64, first: f64| {
            let fold = |taps: &Vec<usize>| taps.iter().map(|&at| x[at]).fold(first, result);
            Vec::from_iter(windows.iter().map(fold))
        };
        let expected = [
            each(|total, x| total + x * x, 0.0),
            each(f64::max, f64::NEG_INFINITY),
        ];
        trial.expect(executors, &expected, 1e-12)?;
        let (gradients, expected) = check_slopes(&trial, Executor::Cpu)?;
        gradients.expect(executors, &expected, 1e-12)?;
    }
    Ok(())
}

fn the_first_of_equal_peaks_wins(executors: &[Executor]) -> Result<()> {
    for k in [3, 5, 9] {
        let mut trial =
            Trial::new(&format!("wide_peaks x=40,12 k={k}"), DType::F64)?.differentiated()?;
        trial
            .values("x")
            .iter_mut()
            .for_each(|x| *x = (*x * 3.0).round());
        trial.values("").fill(1.0);
        let (x, mut wins) = (trial.values("x").clone(), vec![0.0; 40 * 12]);
        for taps in windows([40, 12], k, 1) {
            let first = taps
                .into_iter()
                .reduce(|best, at| if x[at] > x[best] { at } else { best });
            wins[first.unwrap()] += 1.0;
        }
        trial.expect(executors, &[wins], 0.0)?;
    }
    Ok(())
}

#[test]
fn windows_share_their_rows() -> Result<()> {
    wide_windows_match(&WITHOUT_GPU[..2])?;
    the_first_of_equal_peaks_wins(&WITHOUT_GPU[..2])
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_windows_share_their_rows() -> Result<()> {
    wide_windows_match(&ON_GPU[..1])?;
    the_first_of_equal_peaks_wins(&ON_GPU[..1])
}

#[test]
fn a_row_that_wins_no_window_has_no_part_in_a_gradient() -> Result<()> {
    let mut trial = Trial::new("weighted_peaks x=60,20 gain=9", DType::F64)?.differentiated()?;
    trial.values("x")[30 * 20..31 * 20].fill(f64::NEG_INFINITY);
    trial.values("gain").fill(1.0);
    assert!(
        trial.run(Executor::Cpu)?[1]
            .iter()
            .all(|slope| slope.is_finite())
    );
    Ok(())
}

#[test]
fn rows_that_would_dwarf_the_data_are_not_stored() -> Result<()> {
    let plan = Trial::new("lagged x=256,135,16 k=128", DType::F16)?.plan()?;
    assert!(!plan.explanation.contains("`rows`"), "{}", plan.explanation);
    Ok(())
}
