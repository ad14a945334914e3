//! Candidate schedules, run by the kernel interpreter, against the oracle.

use opforge_codegen::DType;
use opforge_codegen::gpu::{self, Request};
use opforge_codegen::ir::Value;
use opforge_codegen::oracle;

use crate::subject::{Lying, Subject};

/// The candidates that are tried for each call. `OPFORGE_TEST_SCHEDULES=1000` tries them all.
fn sampled(choices: usize, turn: usize) -> impl Iterator<Item = Option<usize>> {
    let wanted = std::env::var("OPFORGE_TEST_SCHEDULES").map_or(3, |count| count.parse().unwrap());
    let taken = choices.min(wanted);
    (0..taken).map(move |step| Some((step * choices / taken + turn) % choices))
}

fn assert_matches(got: &[Value], expected: &[Value], added: f64, tolerance: f64, context: &str) {
    assert_eq!(got.len(), expected.len(), "{context}");
    let typical = expected.iter().map(|value| value.real().abs()).sum::<f64>() / got.len() as f64;
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let (got, expected) = (got.real(), expected.real() + added);
        let close = (got - expected).abs() <= tolerance * (expected.abs() + typical);
        assert!(close, "{context}: element {at} is {got}, not {expected}");
    }
}

/// Returns the explanations of the plans that were run.
fn check(line: &str) -> String {
    let mut explanations = String::new();
    let variants = [
        (DType::F32, Lying::Contiguous, false),
        (DType::F16, Lying::Contiguous, true),
        (DType::F16, Lying::ChannelsLast, false),
        (DType::F32, Lying::Padded, true),
    ];
    for (turn, (dtype, lying, accumulate)) in variants.into_iter().enumerate() {
        for backward in [false, true] {
            let subject = Subject::new(line, dtype, backward);
            let arguments = subject.arguments();
            let expected = oracle::run(&subject.program, &arguments);
            let mut request = subject.request(lying);
            // A small device makes small inputs take the schedules of large ones.
            (request.target.multiprocessors, request.accumulate) = (2, accumulate);
            let with = |choice, generic| Request {
                choice,
                generic,
                ..request.clone()
            };
            let choices = gpu::plan(&subject.program, &with(Some(0), false))
                .unwrap()
                .choices;
            let requests = sampled(choices, turn).map(|choice| with(choice, false));
            for request in requests.chain([with(None, turn % 2 == 1)]) {
                let plan = gpu::plan(&subject.program, &request).unwrap();
                let context = format!(
                    "{line}, {lying:?}, {:?}\n{}",
                    request.choice, plan.explanation
                );
                let outcome = gpu::interpret(&subject.program, &request, &arguments);
                let outcome = outcome.unwrap_or_else(|error| panic!("{context}{error}"));
                assert_eq!(outcome.faults, expected.faults, "{context}");
                let tolerance = if dtype == DType::F16 { 2e-3 } else { 3e-5 };
                for (got, expected) in outcome.outputs.iter().zip(&expected.outputs) {
                    assert_matches(
                        got,
                        expected,
                        u8::from(accumulate).into(),
                        tolerance,
                        &context,
                    );
                }
                explanations += &plan.explanation;
            }
        }
    }
    explanations
}

/// Each case names a schedule that its candidates must include.
macro_rules! cases {
    ($($name:ident: $line:literal => $seen:literal,)*) => {$(
        #[test]
        fn $name() {
            assert!(check($line).contains($seen), "no plan mentions {:?}", $seen);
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
    long_odd_rows: "log_softmax x=2,1031" => "Teams of",
    strided_rows: "channel_softmax x=1,9,4,10" => "abreast",
    column_sums: "layer_norm x=515,32 gain=32 bias=32" => "column sums",
    summed_batch: "sum_transposed_filters x=64,2,4,3,3" => "Teams of",
    winners_on_chip: "max_pool2d x=1,2,9,16 kernel=3 stride=2 pad=1" => "on chip",
    halos: "depthwise_conv2d x=2,2,7,16 filters=2,3,3 stride=1 pad=1" => "in shared memory",
    map_along_a_walk: "scale_channels x=3,4,9,12 gain=4 bias=4" => "and `grad_x`",
map_along_a_split_walk: "causal_conv1d x=1,2,32771 filters=2,3" => "and `grad_x`",
tabulated_powers: "rope x=16,32,8" => "`table`",
resampled: "upsample_bilinear x=1,2,5,8 factor=2" => "tile of",
    reflected: "pad_reflect x=1,3,6,8 pad=3" => "tile of",
    split_sum: "mean_squared_error x=16411 target=16411" => "parts of",
    lookups: "embedding x=8,12 ids=70" => "checks on the data",
}

#[test]
fn generic_kernels_give_the_same_bits() {
    for line in [
        "layer_norm x=40,72 gain=72 bias=72",
        "causal_conv1d x=2,3,50 filters=3,4",
    ] {
        let subject = Subject::new(line, DType::F32, true);
        let [baked, generic] = [false, true].map(|generic| {
            let request = Request {
                generic,
                ..subject.request(Lying::Contiguous)
            };
            gpu::interpret(&subject.program, &request, &subject.arguments()).unwrap()
        });
        assert_eq!(baked.outputs, generic.outputs, "{line}");
    }
}
