//! Candidate schedules against the oracle, in the kernel interpreter and on the GPU.

use opforge::__private::runtime::call::Options;
use opforge::{Device, Result, f16};
use opforge_codegen::plan;
use opforge_codegen::{DType, transform};

use crate::subject::{Lying, Setting, Subject, reals};

/// A small device makes small inputs take the schedules of large ones.
const MULTIPROCESSORS: u32 = 2;

const VARIANTS: [(DType, Lying, bool); 4] = [
    (DType::F32, Lying::Dense, false),
    (DType::F16, Lying::Dense, true),
    (DType::F16, Lying::ChannelsLast, false),
    (DType::F32, Lying::Padded, true),
];

/// Candidates spread over all there are, and the chosen one. `OPFORGE_TEST_SCHEDULES=1000` tries all.
fn sampled(choices: usize, wanted: usize, turn: usize) -> impl Iterator<Item = Options> {
    let taken = choices.min(wanted);
    let ranks = (1..=taken).map(move |step| Some((step * choices / taken - 1 + turn) % choices));
    ranks.chain([None]).map(move |choice| Options {
        choice,
        generic: Some(choice.is_none() && turn % 2 == 1),
        multiprocessors: Some(MULTIPROCESSORS),
        ..Options::default()
    })
}

fn on_a_small_device() -> Setting {
    let mut setting = Setting::default();
    setting.options.multiprocessors = Some(MULTIPROCESSORS);
    setting
}

fn assert_close(got: &[f64], expected: &[f64], added: f64, tolerance: f64, context: &str) {
    assert_eq!(got.len(), expected.len(), "{context}");
    let typical = expected.iter().map(|value| value.abs()).sum::<f64>() / got.len() as f64;
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let expected = expected + added;
        let close = (got - expected).abs() <= tolerance * (expected.abs() + typical + added);
        assert!(close, "{context}: element {at} is {got}, not {expected}");
    }
}

/// Runs a sample of the candidates, and if none of them mentions `seen`, then those that do.
fn check(line: &'static str, seen: &str, gpu: Option<&Device>) -> Result<()> {
    if !run(line, None, gpu)?.contains(seen) {
        assert_ne!(run(line, Some(seen), gpu)?, "", "no plan mentions {seen:?}");
    }
    Ok(())
}

/// Runs on `gpu`, or else in the interpreter. Returns the explanations of the plans.
fn run(line: &'static str, only: Option<&str>, gpu: Option<&Device>) -> Result<String> {
    let mut explanations = String::new();
    for mut subject in Subject::passes(line)? {
        subject.add_fractions();
        let expected = subject.expected()?;
        for (turn, (dtype, lying, accumulate)) in VARIANTS.into_iter().enumerate() {
            let (program, arguments) = subject.program(dtype)?;
            let program = transform::prepare(program).unwrap();
            let with = |options| Setting {
                options,
                lying,
                accumulate,
            };
            let mut first = subject.request(dtype, with(Options::default()))?;
            first.choice = Some(0);
            let choices = plan::plan(&program, &first).unwrap().choices;
            let wanted =
                std::env::var("OPFORGE_TEST_SCHEDULES").map_or(3, |count| count.parse().unwrap());
            for setting in sampled(choices, only.map_or(wanted, |_| choices), turn).map(with) {
                let request = subject.request(dtype, setting)?;
                let explanation = plan::plan(&program, &request).unwrap().explanation;
                if only.is_some_and(|words| !explanation.contains(words)) {
                    continue;
                }
                let context = format!("{line}, {setting:?}\n{explanation}");
                let results = match (gpu, dtype) {
                    (Some(gpu), DType::F16) => subject.run::<f16>(gpu, setting)?,
                    (Some(gpu), _) => subject.run::<f32>(gpu, setting)?,
                    (None, _) => {
                        let outcome = plan::interpret(&program, &request, &arguments);
                        let outcome = outcome.unwrap_or_else(|error| panic!("{context}{error}"));
                        assert_eq!(outcome.faults, [""; 0], "{context}");
                        reals(&outcome.outputs)
                    }
                };
                let tolerance = if dtype == DType::F16 { 2e-3 } else { 3e-5 };
                let added = u8::from(accumulate).into();
                assert_eq!(results.len(), expected.len(), "{context}");
                for (got, expected) in results.iter().zip(&expected) {
                    assert_close(got, expected, added, tolerance, &context);
                }
                explanations += &explanation;
            }
        }
    }
    Ok(explanations)
}

/// Each case names a schedule that its candidates must include.
macro_rules! cases {
    ($($name:ident: $line:literal => $seen:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn interpreted() -> Result<()> {
                check($line, $seen, None)
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> Result<()> {
                check($line, $seen, Some(&Device::cuda(0)?))
            }
        }
    )*};
}

cases! {
    window_in_a_thread: "im2col x=1,2,6,16 kernel=3 stride=1 pad=1 dilation=1" => "tile of 3×3",
    odd_rows: "im2col x=1,2,7,9 kernel=3 stride=1 pad=2 dilation=2" => "stored aligned",
    stride_phases: "im2col x=1,2,9,16 kernel=3 stride=2 pad=1 dilation=1" => "tile of",
    repeated_pixels: "upsample_nearest x=2,3,5,5 factor=3" => "stored aligned",
    flat_tail: "leaky_relu x=1,3,7,13 slope=0.1" => "by 16",
    bounds_from_data: "scale_sub_region x=2,4,6,12 bounds=2,6 value=2.5" => "by 16",
    transposed: "nchw_to_nhwc x=1,24,4,8" => "in registers",
    transposed_odd: "transpose x=37,67" => "through shared memory",
    short_rows: "softmax x=5,40" => "on chip",
    long_odd_rows: "log_softmax x=3,1031" => "`x` by 16",
    odd_planes: "instance_norm x=2,3,13,11" => "`x` by 16",
    rows_across_blocks: "softmax x=2,20486" => "clusters of",
    planes_across_blocks: "batch_norm x=2,2,96,108 gain=2 bias=2" => "clusters of",
    interleaved_channels: "mix_colours x=2000,3 matrix=3,3" => "tile of 3×3 rows",
    nonlinear_stencil: "sobel x=1,7,12" => "`adjoint`",
    strided_rows: "channel_softmax x=1,9,4,10" => "abreast",
    column_sums: "layer_norm x=515,32 gain=32 bias=32" => "column sums",
    column_sums_with_a_tail: "layer_norm x=512,136 gain=136 bias=136" => "column sums",
    diagonal_sums: "distance_bias x=4,1,66,66 table=1,131" => "Teams of",
    summed_batch: "sum_transposed_filters x=64,2,4,3,3" => "Teams of",
    winners_on_chip: "max_pool2d x=1,2,9,16 kernel=3 stride=2 pad=1" => "on chip",
    whole_planes: "depthwise_conv2d x=2,4,5,5 filters=4,3,3 stride=1 pad=1" => "tiles of 5×5",
    odd_rows_staged: "avg_pool2d x=1,8,13,13 kernel=3 stride=1 pad=1" => "in shared memory, staged",
    pieces_of_rows: "group_norm x=2,8,8,8 gain=8 groups=2" => "and `parts of grad_gain`",
    columns_abreast: "batch_norm x=1024,8,1,1 gain=8 bias=8" => "abreast",
    whole_warps: "layer_norm x=3,384 gain=384 bias=384" => "Teams of 96",
    long_windows: "causal_conv1d x=1,2,64 filters=2,19" => "tile of",
    halos: "depthwise_conv2d x=2,2,7,16 filters=2,3,3 stride=1 pad=1" => "in shared memory",
    map_along_a_walk: "scale_channels x=3,4,9,12 gain=4 bias=4" => "and `grad_x`",
    map_along_a_split_walk: "causal_conv1d x=1,2,32771 filters=2,3" => "and `grad_x`",
    tabulated_powers: "rope x=64,32,8" => "`table`",
    ragged_rows: "causal_softmax x=2,48,48" => "on chip",
    resampled: "upsample_bilinear x=1,2,5,8 factor=2" => "tile of",
    reflected: "pad_reflect x=1,3,6,8 pad=3" => "tile of",
    split_sum: "mean_squared_error x=65537 target=65537" => "parts of",
    lookups: "embedding x=8,12 ids=70" => "checks on the data",
}

#[test]
fn generic_kernels_give_the_same_bits() -> Result<()> {
    for line in [
        "layer_norm x=40,72 gain=72 bias=72",
        "causal_conv1d x=2,3,50 filters=3,4",
    ] {
        let [_, mut subject] = Subject::passes(line)?;
        subject.add_fractions();
        let (program, arguments) = subject.program(DType::F32)?;
        let program = transform::prepare(program).unwrap();
        let mut request = subject.request(DType::F32, on_a_small_device())?;
        let [baked, generic] = [false, true].map(|generic| {
            request.generic = generic;
            plan::interpret(&program, &request, &arguments).unwrap()
        });
        assert_eq!(baked.outputs, generic.outputs, "{line}");
    }
    Ok(())
}

/// With one barrier in a step, only another at its end keeps the next step's writes from this one's
/// reads. The interpreter refuses a race.
#[test]
fn warps_that_step_through_rows_together_do_not_race() -> Result<()> {
    let [_, subject] = Subject::passes("centre_rows x=512,132 gain=132")?;
    let (program, arguments) = subject.program(DType::F32)?;
    let program = transform::prepare(program).unwrap();
    let mut request = subject.request(DType::F32, on_a_small_device())?;
    let steps_with_two_warps = |choice: usize| {
        request.choice = Some(choice);
        let plan = plan::plan(&program, &request).unwrap();
        let mut lines = plan.explanation.lines();
        lines.any(|line| line.contains("Teams of 64 ") && line.contains("column sums"))
    };
    assert!((0..40).any(steps_with_two_warps));
    let outcome = plan::interpret(&program, &request, &arguments);
    assert_eq!(outcome.map(|outcome| outcome.faults), Ok(Vec::new()));
    Ok(())
}

/// The terms and their extremum come from different kernels, whose sums differ in the last bits.
fn check_extrema_of_sums(gpu: Option<&Device>) -> Result<()> {
    let lines = [
        "best_match x=1,210 w=7,210",
        "best_match x=6,100 w=5,100",
        "best_match x=3,300 w=40,300",
        "best_match x=64,32 w=48,32",
    ];
    for line in lines {
        for mut subject in Subject::passes(line)? {
            for (at, value) in subject.values.iter_mut().flatten().enumerate() {
                *value = ((at * at) as f32).sin().into();
            }
            let (program, arguments) = subject.program(DType::F32)?;
            let program = transform::prepare(program).unwrap();
            let request = subject.request(DType::F32, on_a_small_device())?;
            let results = match gpu {
                Some(gpu) => subject.run::<f32>(gpu, Setting::default())?,
                None => reals(
                    &plan::interpret(&program, &request, &arguments)
                        .unwrap()
                        .outputs,
                ),
            };
            for (got, expected) in results.iter().zip(subject.expected()?) {
                assert_close(got, &expected, 0.0, 1e-5, line);
            }
        }
    }
    Ok(())
}

#[test]
fn an_extremum_of_sums_finds_its_winner() -> Result<()> {
    check_extrema_of_sums(None)
}

#[test]
#[ignore = "needs a GPU"]
fn an_extremum_of_sums_finds_its_winner_on_the_gpu() -> Result<()> {
    check_extrema_of_sums(Some(&Device::cuda(0)?))
}

#[test]
fn a_kernel_that_spills_may_use_all_its_registers() -> Result<()> {
    let [_, subject] = Subject::shapes_only("softmax x=256,128256")?;
    let (mut call, mut spilling) = (subject.planned(DType::F16)?, 0);
    for choice in 0..12 {
        call.options.choice = Some(choice);
        let plan = call.plan(Some(plan::Target::typical(90)))?;
        for (launch, _) in
            (plan.launches.iter().zip(&plan.ratings)).filter(|each| each.1.spilled > 0.0)
        {
            let bounds = launch.source.split_once("__launch_bounds__(").unwrap().1;
            assert!(
                bounds.split_once(')').unwrap().0.contains(','),
                "{}",
                plan.explanation
            );
            spilling += 1;
        }
    }
    assert!(spilling > 0);
    Ok(())
}
