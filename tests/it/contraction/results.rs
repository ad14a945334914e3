//! The GPU's products against the oracle. Inputs are small integers, so they must agree exactly.

use opforge::__private::runtime::call::Options;
use opforge::{Device, Result, bf16, f16};

use super::subject::{Lying, Setting, Subject, first_difference};

/// Settings that take their turns, so that every case meets each with some dtype.
fn setting(turn: usize, tf32: bool) -> Setting {
    Setting {
        options: Options {
            tf32,
            choice: (turn % 2 == 1).then_some(turn * 7 % 23),
            generic: Some(turn % 11 == 3),
            older_arch: [None, None, Some(80), None, None, Some(75), None][turn % 7],
            multiprocessors: None,
        },
        lying: [Lying::Dense, Lying::ChannelsLast, Lying::Padded][turn % 4 % 3],
        accumulate: turn % 5 == 4,
    }
}

fn agrees_with_the_oracle(line: &'static str) -> Result<()> {
    let device = Device::cuda(0)?;
    let mut turns = line.len()..;
    let mut mismatches = Vec::new();
    for subject in Subject::passes(line)? {
        let expected = subject.expected()?;
        let mut next = |tf32| setting(turns.next().unwrap(), tf32);
        mismatches.extend([
            subject.mismatch::<f16>(&device, Setting::default(), &expected)?,
            subject.mismatch::<f16>(&device, next(false), &expected)?,
            subject.mismatch::<bf16>(&device, next(false), &expected)?,
            subject.mismatch::<f32>(&device, next(false), &expected)?,
            subject.mismatch::<f32>(&device, next(true), &expected)?,
            subject.mismatch::<f64>(&device, next(false), &expected)?,
        ]);
    }
    let mismatches: Vec<String> = mismatches.into_iter().flatten().collect();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    Ok(())
}

macro_rules! cases {
    ($($name:ident: $line:literal,)*) => {
        pub const CASES: &[&str] = &[$($line),*];
        $(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() -> Result<()> {
                agrees_with_the_oracle($line)
            }
        )*
    };
}

cases! {
    gpu_whole_tiles: "conv x=1,64,16,16 w=64,64,1,3 stride=1,1 pad=1 dilation=1 groups=1",
    gpu_tails_everywhere: "conv x=3,13,11,9 w=37,13,3,3 stride=1,1 pad=1 dilation=1 groups=1",
    gpu_one_tap: "conv x=2,72,12,12 w=136,72,1,1 stride=1,1 pad=0 dilation=1 groups=1",
    gpu_few_channels: "conv x=2,3,30,30 w=24,3,7,7 stride=2,2 pad=3 dilation=1 groups=1",
    gpu_uneven_phases: "conv x=2,24,15,17 w=40,24,3,3 stride=2,3 pad=1 dilation=1 groups=1",
    gpu_empty_phases: "conv x=4,40,14,14 w=48,40,1,1 stride=2,2 pad=0 dilation=1 groups=1",
    gpu_dilated: "conv x=1,32,14,16 w=24,32,3,3 stride=1,1 pad=2 dilation=2 groups=1",
    gpu_groups: "conv x=2,36,10,10 w=60,12,3,3 stride=1,1 pad=1 dilation=1 groups=3",
    gpu_small_groups: "conv x=3,32,16,16 w=32,4,3,3 stride=1,1 pad=1 dilation=1 groups=8",
    gpu_bias_and_activation: "conv_bias_relu x=2,16,12,12 w=32,16,3,3 bias=32",
    gpu_transposed: "conv_transpose x=2,24,7,8 w=24,20,4,4 stride=2 pad=1",
    gpu_reflected_border: "conv_reflect x=2,16,9,10 w=24,16,3,3",
    gpu_computed_factor: "conv_of_relu x=2,20,150 w=28,20,5",
    gpu_three_factors: "conv_modulated x=3,24,130 w=32,24,3 style=3,24",
    gpu_volume: "conv_volume x=1,8,6,8,8 w=24,8,2,3,3",
    gpu_batched: "matmul x=3,70,45 w=3,45,83",
    gpu_long_sum: "matmul x=20,4100 w=4100,24",
    gpu_scaled: "linear x=130,64 w=72,64 bias=72 scale=0.5",
    gpu_triangular: "causal x=100,100 w=100,72",
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_every_schedule() -> Result<()> {
    let device = Device::cuda(0)?;
    let line = "conv x=2,64,12,12 w=72,64,1,3 stride=1,1 pad=1 dilation=1 groups=1";
    let [subject, _] = Subject::passes(line)?;
    let expected = subject.expected()?;
    let choices = subject
        .planned(opforge_codegen::DType::F16)?
        .plan(None)?
        .choices;
    let run = |choice| {
        let mut setting = Setting::default();
        setting.options.choice = Some(choice);
        let mismatch = subject.mismatch::<f16>(&device, setting, &expected);
        assert_eq!(mismatch.unwrap(), None);
    };
    // Each takes a compile, so threads share them out.
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for first in 0..threads {
            scope.spawn(move || (first..choices).step_by(threads).for_each(run));
        }
    });
    Ok(())
}

/// Padding and the taps that a phase lacks are no terms at all, though a tile holds zeros for them.
fn infinities_spread_no_further_than_declared(device: &Device) -> Result<()> {
    for line in [
        "conv x=2,16,12,12 w=32,16,3,3 stride=1,1 pad=1 dilation=1 groups=1",
        "conv x=2,8,21,21 w=32,8,3,3 stride=2,2 pad=1 dilation=1 groups=1",
        "conv x=3,32,16,16 w=32,4,3,3 stride=1,1 pad=1 dilation=1 groups=8",
        "causal x=100,100 w=100,72",
    ] {
        let [forward, backward] = Subject::passes(line)?;
        // A convolution's gradient multiplies its filters by padding, as docs/gradients.md says.
        let filters = line.starts_with("conv").then_some(1);
        for (mut subject, finite) in [(forward, None), (backward, filters)] {
            for (place, values) in subject.values.iter_mut().enumerate() {
                if Some(place) != finite {
                    let middle = values.len() / 2;
                    values[middle] = f64::INFINITY;
                }
            }
            let expected = subject.expected()?;
            let setting = Setting::default();
            assert_eq!(subject.mismatch::<f16>(device, setting, &expected)?, None);
            assert_eq!(subject.mismatch::<f32>(device, setting, &expected)?, None);
        }
    }
    Ok(())
}

#[test]
fn infinities_on_the_cpu() -> Result<()> {
    infinities_spread_no_further_than_declared(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_infinities() -> Result<()> {
    infinities_spread_no_further_than_declared(&Device::cuda(0)?)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_f32_is_rounded_to_tf32_only_if_asked_and_bits_repeat() -> Result<()> {
    let device = Device::cuda(0)?;
    let line = "conv x=8,16,14,14 w=32,16,3,3 stride=1,1 pad=1 dilation=1 groups=1";
    for mut subject in Subject::passes(line)? {
        for (at, value) in subject.values.iter_mut().flatten().enumerate() {
            *value = f64::from((*value as f32) + (at as f32).sin());
        }
        let expected = subject.expected()?.concat();
        for (tf32, bounds) in [(false, 0.0..2e-6), (true, 1e-5..1.5e-3)] {
            let mut setting = Setting::default();
            setting.options.tf32 = tf32;
            let found = subject.run::<f32>(&device, setting)?;
            let errors = found
                .iter()
                .flatten()
                .zip(&expected)
                .map(|(a, b)| (a - b).powi(2));
            let size: f64 = expected.iter().map(|value| value * value).sum();
            let error = (errors.sum::<f64>() / size).sqrt();
            assert!(bounds.contains(&error), "{error} with tf32: {tf32}");
            for _ in 0..10 {
                let again = subject.run::<f32>(&device, setting)?;
                assert_eq!(first_difference(&again, &found), None);
            }
        }
    }
    Ok(())
}
