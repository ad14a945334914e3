//! What needs no GPU: plans, the program that they leave, and their compiling.

use opforge::__private::runtime::cuda::Nvrtc;
use opforge::__private::runtime::raw::RawView;
use opforge::Result;
use opforge::text::Op;
use opforge_codegen::DType;
use opforge_codegen::plan::{Plan, Target};

use super::results::CASES;
use super::subject::Subject;

fn plan(subject: &Subject, dtype: DType, tf32: bool, arch: u32) -> Result<Plan> {
    let mut call = subject.planned(dtype)?;
    call.options.tf32 = tf32;
    call.plan(Some(Target::typical(arch)))
}

fn products(plan: &Plan) -> usize {
    plan.explanation.matches("matrix product").count()
}

#[test]
fn each_dtype_takes_the_best_instructions_that_it_may() -> Result<()> {
    let [subject, _] = Subject::passes("matmul x=256,128 w=128,256")?;
    for (dtype, tf32, arch, instruction) in [
        (DType::F16, false, 75, "mma.sync.aligned.m16n8k8"),
        (DType::F16, false, 80, "mma.sync.aligned.m16n8k16"),
        (DType::BF16, false, 90, "wgmma.mma_async"),
        (DType::BF16, false, 120, "mma.sync.aligned.m16n8k16"),
        (DType::F32, true, 80, "tf32.tf32"),
        (DType::F32, true, 90, "tf32.tf32"),
        (DType::BF16, false, 75, "fmaf("),
        (DType::F32, true, 75, "fmaf("),
        (DType::F32, false, 90, "fmaf("),
        (DType::F64, true, 90, "fma("),
    ] {
        let launches = plan(&subject, dtype, tf32, arch)?.launches;
        let uses = |text| launches.iter().any(|launch| launch.source.contains(text));
        assert!(uses(instruction), "{dtype} on sm_{arch}");
        assert_eq!(
            uses("mma"),
            !instruction.starts_with("fma"),
            "{dtype} on sm_{arch}"
        );
    }
    Ok(())
}

#[test]
fn large_convolutions_are_products_within_the_bound_on_scratch() -> Result<()> {
    for line in [
        "conv x=32,3,224,224 w=64,3,7,7 stride=2,2 pad=3 dilation=1 groups=1",
        "conv x=64,512,7,7 w=512,512,3,3 stride=1,1 pad=1 dilation=1 groups=1",
        "conv_transpose x=16,128,32,32 w=128,64,4,4 stride=2 pad=1",
        "conv_volume x=2,32,32,64,64 w=32,32,2,3,3",
    ] {
        for (pass, subject) in Subject::passes(line)?.iter().enumerate() {
            let plan = plan(subject, DType::F16, false, 90)?;
            assert_eq!(products(&plan), 1 + pass, "{}", plan.explanation);
            let most = 2 * plan.floor_bytes + (32 << 20);
            assert!(plan.scratch_bytes as u64 <= most, "{}", plan.explanation);
        }
    }
    Ok(())
}

#[test]
fn depthwise_and_tiny_convolutions_are_not_products() -> Result<()> {
    for line in [
        "conv x=4,16,16,16 w=16,1,3,3 stride=1,1 pad=1 dilation=1 groups=16",
        "conv x=1,8,6,6 w=8,8,3,3 stride=1,1 pad=1 dilation=1 groups=1",
    ] {
        let [subject, _] = Subject::passes(line)?;
        assert_eq!(products(&plan(&subject, DType::F32, false, 90)?), 0);
    }
    Ok(())
}

#[test]
fn a_small_change_of_shape_makes_a_small_change_of_predicted_time() -> Result<()> {
    let cycles = |line: &'static str| -> Result<f64> {
        let plan = plan(&Subject::passes(line)?[0], DType::F16, false, 90)?;
        Ok(plan.ratings.iter().map(|rating| rating.cycles).sum())
    };
    let few = cycles("matmul x=4,4096 w=4096,4096")?;
    let more = cycles("matmul x=6,4096 w=4096,4096")?;
    assert!(few <= 1.1 * more, "{few} against {more}");
    Ok(())
}

#[test]
fn integer_factors_keep_the_bound_on_scratch() -> Result<()> {
    let dims = "(x: [i8; [N, C, H, W]], w: [f16; [O, C, 3, 3]]) -> [f16; [N, O, H - 2, W - 2]]";
    for factor in ["v", "(0.1 * v)"] {
        let term =
            format!("let v = x[[n, c, y + i, z + j]] as real; w[[o, c, i, j]] * {factor}.max(0.0)");
        let source = format!(
            "#[op] fn f{dims} {{ |n, o, y, z| sum(0..C, 0..3, 0..3, |c, i, j| {{ {term} }}) }}"
        );
        let op = Op::parse(&source, "f")?;
        let plan = (op.arguments())
            .raw_tensor("x", RawView::placeholder(DType::I8, &[32, 512, 64, 64])?)
            .raw_tensor("w", RawView::placeholder(DType::F16, &[64, 512, 3, 3])?)
            .raw_call()?
            .plan(None)?;
        assert!(plan.explanation.contains("wgmma"), "{}", plan.explanation);
        let most = plan.floor_bytes + (16 << 20);
        assert!(plan.scratch_bytes as u64 <= most, "{}", plan.explanation);
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_products_for_each_generation() -> Result<()> {
    let dtypes = [DType::F16, DType::F32, DType::BF16, DType::F32, DType::F64];
    for (turn, line) in CASES.iter().enumerate() {
        let (arch, dtype) = ([75, 80, 90, 120][turn % 4], dtypes[turn % 5]);
        let subject = &Subject::passes(line)?[turn / 4 % 2];
        for launch in plan(subject, dtype, turn % 5 == 1, arch)?.launches {
            let image = Nvrtc::get()?.image(&launch, arch);
            assert!(image.is_ok(), "{line} for sm_{arch}: {image:?}");
        }
    }
    Ok(())
}

#[test]
fn batch_axes_of_the_standard_products_merge_with_their_rows() -> Result<()> {
    let shapes: [(_, [(_, &[usize]); 2], _); 3] = [
        (
            "linear",
            [("x", &[4, 8, 64, 512]), ("weight", &[768, 512])],
            ["1 × rows", "s 2048 (", "2048 terms"],
        ),
        (
            "matmul",
            [("a", &[32, 64, 512]), ("b", &[512, 768])],
            ["1 × rows", "s 2048 (", "2048 terms"],
        ),
        (
            "matmul",
            [("a", &[4, 8, 128, 256]), ("b", &[8, 256, 768])],
            ["8 × rows", "s 512 (", "512 terms"],
        ),
    ];
    for (name, tensors, [batches, rows, terms]) in shapes {
        let op = Op::standard(name)?;
        let mut arguments = op.arguments();
        for (name, shape) in tensors {
            arguments = arguments.raw_tensor(name, RawView::placeholder(DType::BF16, shape)?);
        }
        let forward = arguments.raw_call()?;
        let cotangent = RawView::placeholder(DType::BF16, &forward.output_types()?[0].shape)?;
        let arguments = arguments.raw_cotangent(0, cotangent);
        let backward = arguments.raw_gradients(&tensors.map(|tensor| tensor.0))?;
        let text = forward.plan(None)?.explanation + &backward.plan(None)?.explanation;
        for (words, count) in [(batches, 3), (rows, 2), (terms, 1), ("read in place", 6)] {
            assert_eq!(text.matches(words).count(), count, "{words}: {text}");
        }
    }
    Ok(())
}
