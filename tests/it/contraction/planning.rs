//! What needs no GPU: plans, the program that they leave, and their compiling.

use opforge::__private::runtime::cuda::Nvrtc;
use opforge::{Device, Result};
use opforge_codegen::plan::{self, Layout, Plan, Request, Target};
use opforge_codegen::{DType, transform};

use super::results::CASES;
use super::subject::{Setting, Subject, first_difference, reals};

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
        (DType::BF16, false, 75, "fma("),
        (DType::F32, true, 75, "fma("),
        (DType::F32, false, 90, "fma("),
        (DType::F64, true, 90, "fma("),
    ] {
        let launches = plan(&subject, dtype, tf32, arch)?.launches;
        let uses = |text| launches.iter().any(|launch| launch.source.contains(text));
        assert!(uses(instruction), "{dtype} on sm_{arch}");
        assert_eq!(uses("mma"), instruction != "fma(", "{dtype} on sm_{arch}");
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

/// The oracle runs each product as it is redefined, with its repacking, joined phases and split.
#[test]
fn planning_keeps_the_values_and_so_does_the_cpu() -> Result<()> {
    for (line, pass, choice) in [
        (
            "conv x=1,13,10,9 w=25,13,3,3 stride=1,1 pad=1 dilation=1 groups=1",
            0,
            0,
        ),
        ("conv_transpose x=1,24,8,8 w=24,24,3,3 stride=2 pad=1", 0, 0),
        (
            "conv_transpose x=1,40,12,12 w=40,3,4,4 stride=2 pad=1",
            0,
            1,
        ),
        ("matmul x=12,2100 w=2100,12", 0, 0),
    ] {
        let subject = &Subject::passes(line)?[pass];
        let (program, arguments) = subject.program(DType::F32)?;
        let program = transform::prepare(program).unwrap();
        let dense = |shape: &[usize]| {
            Layout::contiguous(&shape.iter().map(|&size| size as i64).collect::<Vec<_>>())
        };
        let call = subject.planned(DType::F32)?;
        let request = Request {
            target: Target::typical(90),
            inputs: call.inputs().map(|input| dense(input.shape())).collect(),
            outputs: (call
                .output_types()?
                .iter()
                .map(|output| dense(&output.shape)))
            .collect(),
            accumulate: false,
            generic: false,
            tf32: true,
            choice: Some(choice),
        };
        assert!(
            products(&plan::plan(&program, &request).unwrap()) > 0,
            "{line}"
        );
        let found = plan::interpret(&program, &request, &arguments).unwrap();
        let on_cpu = subject.run::<f32>(&Device::cpu(), Setting::default())?;
        assert_eq!(
            first_difference(&reals(&found.outputs), &on_cpu),
            None,
            "{line}"
        );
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
