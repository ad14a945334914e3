//! Products on the GPU and in the interpreter. Inputs are small integers, so results must be exact.

use opforge::__private::runtime::call::Options;
use opforge::{Device, Result, bf16, f16};
use opforge_codegen::DType;

use super::subject::{Lying, Setting, Subject, first_difference};

/// Settings that take their turns, so that every case meets each with some dtype.
fn setting(turn: usize, tf32: bool) -> Setting {
    Setting {
        options: Options {
            tf32,
            // With no choice, some of these small products would run in loops.
            choice: Some(turn % 2 * (turn * 7 % 23)),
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

/// Each architecture runs both passes, with the dtypes and settings taking their turns. The
/// reference is the CPU path, which shares no kernel with these and is far quicker than the oracle.
fn interpreted_kernels_agree_with_the_cpu(line: &'static str) -> Result<()> {
    let dtypes = [
        DType::F16,
        DType::F32,
        DType::BF16,
        DType::F32,
        DType::F16,
        DType::F64,
        DType::F16,
    ];
    let mut turns = line.len()..;
    for subject in Subject::passes(line)? {
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        let mut call = subject.planned(DType::F16)?;
        call.options.choice = Some(0);
        assert!(call.plan(None)?.explanation.contains("matrix product"));
        for (arch, turn) in [75, 80, 90, 120].into_iter().zip(&mut turns) {
            let mut setting = setting(turn, turn % 7 == 1);
            setting.options.older_arch = Some(arch);
            let mismatch = subject.interpreted_mismatch(dtypes[turn % 7], setting, &expected)?;
            assert_eq!(mismatch, None);
        }
    }
    Ok(())
}

macro_rules! cases {
    ($($name:ident: $line:literal,)*) => {
        pub const CASES: &[&str] = &[$($line),*];
        $(mod $name {
            #[test]
            fn interpreted() -> super::Result<()> {
                super::interpreted_kernels_agree_with_the_cpu($line)
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> super::Result<()> {
                super::agrees_with_the_oracle($line)
            }
        })*
    };
}

cases! {
    whole_tiles: "conv x=1,64,6,16 w=64,64,1,3 stride=1,1 pad=1 dilation=1 groups=1",
    tails_everywhere: "conv x=3,13,11,9 w=37,13,3,3 stride=1,1 pad=1 dilation=1 groups=1",
    one_tap: "conv x=2,72,6,12 w=136,72,1,1 stride=1,1 pad=0 dilation=1 groups=1",
    few_channels: "conv x=2,3,18,18 w=24,3,7,7 stride=2,2 pad=3 dilation=1 groups=1",
    uneven_phases: "conv x=2,24,15,17 w=40,24,3,3 stride=2,3 pad=1 dilation=1 groups=1",
    empty_phases: "conv x=4,40,14,14 w=48,40,1,1 stride=2,2 pad=0 dilation=1 groups=1",
    dilated: "conv x=1,32,7,12 w=24,32,3,3 stride=1,1 pad=2 dilation=2 groups=1",
    groups: "conv x=2,36,5,7 w=60,12,3,3 stride=1,1 pad=1 dilation=1 groups=3",
    small_groups: "conv x=2,32,8,16 w=32,4,3,3 stride=1,1 pad=1 dilation=1 groups=8",
    bias_and_activation: "conv_bias_relu x=2,16,6,6 w=32,16,3,3 bias=32",
    transposed: "conv_transpose x=2,24,5,6 w=24,20,4,4 stride=2 pad=1",
    long_stride: "overlap_add x=2,40,21 w=40,1,176 hop=72",
    long_stride_and_sum: "spread x=1,600,6 w=600,1,130 bias=1 stride=66 pad=9 dilation=1",
    long_strides: "conv x=1,2,41,52 w=48,2,12,12 stride=9,10 pad=2 dilation=1 groups=1",
    reflected_border: "conv_reflect x=2,16,6,7 w=24,16,3,3",
    computed_factor: "conv_of_relu x=2,20,70 w=28,20,5",
    three_factors: "conv_modulated x=3,24,50 w=32,24,3 style=3,24",
    volume: "conv_volume x=1,8,6,8,8 w=24,8,2,3,3",
    batched: "matmul x=2,70,45 w=2,45,51",
    long_sum: "matmul x=12,4100 w=4100,8",
    scaled: "linear x=130,64 w=72,64 bias=72 scale=0.5",
    triangular: "causal x=100,100 w=100,72",
}

/// A sample of the schedules for each kind of instruction, or all with `OPFORGE_TEST_SCHEDULES=1000`.
#[test]
fn the_interpreter_runs_each_instruction_in_many_tiles() -> Result<()> {
    let wanted = std::env::var("OPFORGE_TEST_SCHEDULES").map_or(3, |n| n.parse().unwrap());
    let [subject, _] = Subject::passes("matmul x=72,80 w=80,136")?;
    let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
    let kinds = [DType::F16, DType::F32].map(|dtype| [75, 80, 90].map(|arch| (dtype, arch)));
    for (dtype, arch) in kinds.concat() {
        let mut setting = Setting::default();
        (setting.options.tf32, setting.options.older_arch) = (true, Some(arch));
        let mut call = subject.planned(dtype)?;
        call.options = setting.options;
        call.options.choice = Some(0);
        let choices = call.plan(None)?.choices;
        for step in 0..choices.min(wanted) {
            setting.options.choice = Some(step * choices / choices.min(wanted));
            assert_eq!(
                subject.interpreted_mismatch(dtype, setting, &expected)?,
                None
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_every_schedule() -> Result<()> {
    let device = Device::cuda(0)?;
    let line = "conv x=2,64,12,12 w=72,64,1,3 stride=1,1 pad=1 dilation=1 groups=1";
    let [subject, _] = Subject::passes(line)?;
    let expected = subject.expected()?;
    let mut call = subject.planned(DType::F16)?;
    call.options.choice = Some(0);
    let choices = call.plan(None)?.choices;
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
fn infinities_spread_no_further_than_declared(device: Option<&Device>) -> Result<()> {
    for line in [
        "conv x=2,16,6,6 w=32,16,3,3 stride=1,1 pad=1 dilation=1 groups=1",
        "conv x=2,8,17,17 w=32,8,3,3 stride=2,2 pad=1 dilation=1 groups=1",
        "conv x=2,32,8,16 w=32,4,3,3 stride=1,1 pad=1 dilation=1 groups=8",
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
            let mut setting = Setting::default();
            setting.options.choice = Some(0);
            let mismatches = match device {
                Some(device) => [
                    subject.mismatch::<f16>(device, setting, &expected)?,
                    subject.mismatch::<f32>(device, setting, &expected)?,
                ],
                None => [
                    subject.interpreted_mismatch(DType::F16, setting, &expected)?,
                    None,
                ],
            };
            assert_eq!(mismatches, [None, None]);
        }
    }
    Ok(())
}

#[test]
fn infinities_on_the_cpu() -> Result<()> {
    infinities_spread_no_further_than_declared(Some(&Device::cpu()))
}

#[test]
fn infinities_in_the_interpreter() -> Result<()> {
    infinities_spread_no_further_than_declared(None)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_infinities() -> Result<()> {
    infinities_spread_no_further_than_declared(Some(&Device::cuda(0)?))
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
            (setting.options.tf32, setting.options.choice) = (tf32, Some(0));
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
