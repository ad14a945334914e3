//! What is planned at the sizes of real models, and what is refused.

use opforge::__private::runtime::cuda::Nvrtc;
use opforge::ops::{Quantization, expert_linear, quantized_linear};
use opforge::{Device, Result, Tensor};
use opforge_codegen::DType;
use opforge_codegen::plan::{Plan, Target};

use super::{CASES, dtype_for, on_arch};
use crate::subject::Subject;

fn plan(line: &'static str, pass: usize) -> Result<Plan> {
    Subject::shapes_only(line)?[pass]
        .planned(DType::BF16)?
        .plan(None)
}

#[test]
fn packed_weights_are_not_expanded_for_few_rows() -> Result<()> {
    for line in [
        "nibbles x=1,4096 q=14336,2048 scales=14336,32",
        "nibbles x=5,2880 q=14335,1440 scales=14335,90",
        "named_nibbles x=64,4096 q=4096,2048 scales=4096,32 bias=4096",
        "by_blocks x=16,4096 q=14336,128,16 scales=14336,128",
        "words_across x=4,4096 q=512,14336 zeros=32,1792 scales=32,14336",
        "tiny_floats x=8,4096 q=14336,2048 powers=14336,128",
        "gguf x=2,4096 blocks=14336,3360 format=Q6K",
        "packed_experts x=256,2048 q=32,1536,1024 scales=32,1536,64 chosen=256",
    ] {
        let Plan {
            explanation,
            scratch_bytes,
            ..
        } = plan(line, 0)?;
        assert!(
            explanation.contains("decoded in registers"),
            "{line}: {explanation}"
        );
        assert!(
            scratch_bytes < 16 << 20 && !explanation.contains("Slow"),
            "{line}: {explanation}"
        );
    }
    Ok(())
}

#[test]
fn many_rows_store_no_more_than_the_decoded_factor() -> Result<()> {
    use opforge::ops::{Quantization, quantized_linear};
    use opforge::{Device, Tensor, bf16};
    let cpu = Device::cpu();
    let (x, scales) = (
        Tensor::<bf16>::zeros(&cpu, &[4096, 1024])?,
        Tensor::zeros(&cpu, &[1024, 8])?,
    );
    let (codes, zeros) = (
        Tensor::zeros(&cpu, &[1024, 512])?,
        Tensor::zeros(&cpu, &[1024, 8])?,
    );
    let call = quantized_linear::call(
        &x,
        &codes,
        Quantization::Grouped4,
        Some(&scales),
        Some(&zeros),
        None,
    );
    let text = call.explain()?;
    assert!(
        text.contains("matrix product") && !text.contains("(i16"),
        "{text}"
    );
    Ok(())
}

#[test]
fn a_code_with_a_costly_meaning_is_looked_up() -> Result<()> {
    let plan = plan("tiny_floats x=8,4096 q=14336,2048 powers=14336,128", 0)?;
    assert_eq!(plan.tables.len(), 16 * size_of::<f32>());
    Ok(())
}

#[test]
fn experts_and_their_gradients_are_streamed_from_where_the_weights_lie() -> Result<()> {
    for (line, products) in [
        ("experts x=256,2048 v=32,1536,2048 chosen=256", [1, 2]),
        ("experts x=8192,2048 v=32,1536,2048 chosen=8192", [1, 2]),
        (
            "mixture x=2048,2048 v=64,2048,1024 chosen=2048,8 gates=2048,8",
            [1, 3],
        ),
    ] {
        for (pass, products) in products.into_iter().enumerate() {
            let text = plan(line, pass)?.explanation;
            let kernels =
                Vec::from_iter(text.lines().filter(|line| line.contains("matrix product")));
            let is_in_place = |kernel: &&str| kernel.matches("read in place").count() == 2;
            assert_eq!(kernels.len(), products, "{text}");
            assert!(
                kernels.iter().all(is_in_place) && text.contains("streamed"),
                "{text}"
            );
            assert!(!text.contains("Slow"), "{text}");
        }
    }
    Ok(())
}

#[test]
fn a_sum_of_bytes_is_split_before_it_can_overflow() -> Result<()> {
    let [subject, _] = Subject::shapes_only("low_bits a=4096,140000 w=4096,140000 scales=4096")?;
    let text = subject.planned(DType::F32)?.explain()?;
    assert!(
        text.contains("in i8") && !text.contains("split 1 ways"),
        "{text}"
    );
    Ok(())
}

#[test]
fn a_row_of_no_whole_blocks_is_refused_with_the_numbers() -> Result<()> {
    let cpu = Device::cpu();
    for (terms, bytes, numbers) in [(256, 143, ["143", "144"]), (300, 144, ["300", "256"])] {
        let (x, weight) = (
            Tensor::<f32>::zeros(&cpu, &[terms])?,
            Tensor::zeros(&cpu, &[2, bytes])?,
        );
        let error = quantized_linear(&x, &weight, Quantization::Q4K, None, None, None).unwrap_err();
        assert!(
            numbers
                .iter()
                .all(|number| error.to_string().contains(number)),
            "{error}"
        );
    }
    let (x, weight) = (
        Tensor::<f32>::zeros(&cpu, &[96])?,
        Tensor::zeros(&cpu, &[2, 48])?,
    );
    let scales = Tensor::zeros(&cpu, &[2, 5])?;
    let error = quantized_linear(
        &x,
        &weight,
        Quantization::Grouped4,
        Some(&scales),
        None,
        None,
    )
    .unwrap_err();
    assert!(
        ["48", "5"]
            .iter()
            .all(|number| error.to_string().contains(number)),
        "{error}"
    );
    Ok(())
}

#[test]
fn an_expert_out_of_range_is_a_fault() -> Result<()> {
    let cpu = Device::cpu();
    let (x, weight) = (
        Tensor::<f32>::zeros(&cpu, &[200, 64])?,
        Tensor::zeros(&cpu, &[4, 32, 64])?,
    );
    for wrong in [-1, 4, i64::MAX] {
        let chosen = Vec::from_iter((0..200).map(|row| if row == 77 { wrong } else { row % 4 }));
        let error =
            expert_linear(&x, &weight, &Tensor::from_slice(&cpu, &chosen, &[200])?).unwrap_err();
        assert!(
            error.to_string().contains("`weight` is out of range"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_each_case_for_some_generation() -> Result<()> {
    for (&line, arch) in CASES
        .iter()
        .zip([90, 75, 89, 90, 80, 120].into_iter().cycle())
    {
        let [subject, _] = Subject::shapes_only(line)?;
        let mut call = subject.planned(dtype_for(line))?;
        call.options = on_arch(arch, 0).options;
        for launch in &call.plan(Some(Target::typical(arch)))?.launches {
            let image = Nvrtc::get()?.image(launch, arch);
            assert!(image.is_ok(), "{line} for sm_{arch}: {image:?}");
        }
    }
    Ok(())
}
