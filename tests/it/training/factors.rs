//! Products on 16-bit data read 16-bit factors, however they are spelled.

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawView;
use opforge::text::Op;
use opforge::{Device, Result, Tensor, bf16, f16};
use opforge_codegen::DType;
use opforge_codegen::front::bind::bind;
use opforge_codegen::ir::{Node, Program, RealOp};
use opforge_codegen::transform;

use super::errors;
use crate::subject::{Real, Setting, Subject};

/// Each with the products of its forward pass, and of its gradients with nothing saved.
pub const CASES: [(&str, [usize; 2]); 18] = [
    ("gated x=48,40 gate=56,40 up=56,40", [2, 6]),
    ("two_layers x=48,40 up=56,40 down=40,56", [2, 5]),
    ("real_stage x=48,40 up=56,40 down=40,56", [2, 5]),
    ("nested_layers x=48,40 up=56,40 down=40,56", [2, 5]),
    ("written_twice x=48,40 w=56,40", [1, 3]),
    ("scaled_after x=48,40 w=56,40 s=56", [1, 3]),
    ("scaled_within x=48,40 w=56,40 s=48", [1, 3]),
    ("by_argument x=48,40 w=56,40 by=0.3", [1, 2]),
    ("rectified x=48,40 w=56,40 b=56", [1, 3]),
    ("soft_layer x=48,40 w=56,40", [1, 3]),
    ("gated_before g=48,40 u=48,40 w=56,40", [1, 2]),
    ("normed_before x=48,40 gain=40 w=56,40", [1, 2]),
    ("filtered x=1,8,16,16 w=16,8,3,3 b=16 s=2", [1, 3]),
    ("squashed_windows x=2,24,30 w=24,24,3", [1, 2]),
    ("spread_out x=24,70 w=24,24,2", [1, 2]),
    ("penalty x=48,40 w=56,40", [2, 5]),
    ("any_length x=3,16,37 w=24,16,3 s=3,16", [1, 3]),
    ("any_rows x=43,40 up=56,40 down=40,56", [2, 5]),
];

pub fn prepared(call: &RawCall) -> Program {
    transform::prepare(bind(call.decl, &call.binding()).unwrap()).unwrap()
}

/// For each sum with as many terms as a product has, the types of its two reads, if that is all it is.
pub fn products(call: &RawCall) -> Vec<Option<[DType; 2]>> {
    let mut program = prepared(call);
    let mut found = Vec::new();
    for tensor in program.live_tensors() {
        let graph = &mut program.graph;
        for id in graph.reachable(&graph.tensor(tensor).source.roots()) {
            let Some(sum) = graph.as_reduce(id) else {
                continue;
            };
            if graph.points(graph.free_vars(id)) * graph.points(&sum.vars()) < 1 << 16 {
                continue;
            }
            let (_, term) = graph.as_guarded(sum.body);
            let Node::RealOp(RealOp::Mul, a, b) = *graph.node(term) else {
                found.push(None);
                continue;
            };
            let reads = [a, b].map(|id| graph.as_guarded(id).1);
            let [a, b] = reads.map(|id| match *graph.node(id) {
                Node::Load(tensor, _) => Some(graph.tensor(tensor).dtype),
                _ => None,
            });
            found.push(a.zip(b).map(Into::into));
        }
    }
    found
}

#[test]
fn each_product_is_computed_once_from_16_bit_tensors() -> Result<()> {
    for (turn, (line, counts)) in CASES.into_iter().enumerate() {
        let dtype = [DType::BF16, DType::F16][turn % 2];
        for (subject, count) in Subject::passes(line)?.iter().zip(counts) {
            let call = subject.planned(dtype)?;
            let expected = vec![Some([dtype; 2]); count];
            assert_eq!(products(&call), expected, "{line}\n{}", prepared(&call));
        }
    }
    Ok(())
}

#[test]
fn a_large_step_runs_on_the_tensor_cores() -> Result<()> {
    let [_, gradients] = Subject::passes("gated x=512,256 gate=384,256 up=384,256")?;
    let explanation = gradients.planned(DType::BF16)?.plan(None)?.explanation;
    assert!(explanation.contains("wgmma"), "{explanation}");
    assert!(!explanation.contains("scalar"), "{explanation}");
    Ok(())
}

/// One rounding gives an error of about a fifth of `epsilon`, and PyTorch makes two or more.
fn is_as_accurate_as_its_type<T: Real>(device: &Device, epsilon: f64) -> Result<()> {
    for (line, _) in CASES {
        for mut subject in Subject::passes(line)? {
            subject.add_fractions();
            let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
            let errors = errors(&subject.run::<T>(device, Setting::default())?, &expected);
            let is_close = |&error: &f64| error < 0.7 * epsilon;
            assert!(errors.iter().all(is_close), "{line}: {errors:?}");
        }
    }
    Ok(())
}

#[test]
fn rounded_factors_cost_little_accuracy() -> Result<()> {
    is_as_accurate_as_its_type::<bf16>(&Device::cpu(), bf16::EPSILON.into())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rounded_factors_cost_little_accuracy() -> Result<()> {
    is_as_accurate_as_its_type::<bf16>(&Device::cuda(0)?, bf16::EPSILON.into())?;
    is_as_accurate_as_its_type::<f16>(&Device::cuda(0)?, f16::EPSILON.into())
}

#[test]
fn a_scale_beyond_the_range_of_f16_comes_after_the_sum() -> Result<()> {
    let op = Op::parse(include_str!("ops.txt"), "by_argument")?;
    let filled =
        |value| Tensor::from_slice(&Device::cpu(), &[f16::from_f32(value); 4096], &[64, 64]);
    for (by, w, dy) in [
        (2.0_f32.powi(-30), 16384.0, 1.0),
        (2.0_f32.powi(20), 2.0_f32.powi(-14), 2.0),
    ] {
        let expected = f16::from_f32(64.0 * by * w * dy);
        let (w, dy) = (filled(w)?, filled(dy)?);
        let arguments = op.arguments().tensor("x", &w).tensor("w", &w);
        let arguments = arguments.set("by", by).cotangent(0, &dy);
        let dx: Tensor<f16> = arguments.gradients(&["x"])?.run()?;
        assert_eq!(dx.to_vec()?, [expected; 4096]);
    }
    Ok(())
}

#[test]
fn only_products_of_narrow_data_are_rounded() -> Result<()> {
    use DType::{BF16, F16, F32};
    // The types of `x`, `w` and the result, and whether the cotangent may be rounded.
    for (types @ [x, w, y], is_rounded) in [
        ([BF16, BF16, F32], true),
        ([BF16, F32, BF16], false),
        ([F32, BF16, F32], false),
        ([F16, BF16, F32], false),
        ([F32, F32, BF16], false),
    ] {
        let source = format!(
            "#[op] fn f(x: [{x}; [M, K]], w: [{w}; [N, K]], s: [f32; [N]]) -> [{y}; [M, N]] {{
                |m, n| (sum(0..K, |k| x[[m, k]] * w[[n, k]]) * s[[n]]).tanh()
            }}"
        );
        let op = Op::parse(&source, "f")?;
        let matrix = |dtype| RawView::placeholder(dtype, &[64, 64]);
        let arguments = (op.arguments().raw_tensor("x", matrix(x)?))
            .raw_tensor("w", matrix(w)?)
            .raw_tensor("s", RawView::placeholder(F32, &[64])?)
            .raw_cotangent(0, matrix(y)?);
        let found = products(&arguments.raw_gradients(&["x", "w"])?);
        let reads_f32 = |types: &Option<[DType; 2]>| types.unwrap().contains(&F32);
        assert_eq!(found.len(), 3);
        assert!(
            found[1..]
                .iter()
                .all(|product| reads_f32(product) != is_rounded),
            "{types:?}: {found:?}"
        );
    }
    // With one filter, no pixel is used by many.
    let [subject, _] = Subject::passes("squashed_windows x=8,24,300 w=1,24,3")?;
    assert_eq!(products(&subject.planned(BF16)?), [None]);
    Ok(())
}
