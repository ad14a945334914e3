//! What a forward call saves, and the gradients that read it.

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawView;
use opforge::text::Op;
use opforge::{Device, Result, Tensor, bf16, op, together};
use opforge_codegen::DType::{self, BF16, F32, U8};
use opforge_codegen::ir::Value;
use opforge_codegen::ir::oracle;
use opforge_codegen::plan;

use super::errors;
use super::factors::{CASES, prepared, products};
use crate::subject::{Real, Setting, Subject, given, reals, saving};

/// The forward call and the gradients of a step, to plan with.
fn planned(gradients: &Subject, dtype: DType, everything: bool) -> Result<[RawCall<'_>; 2]> {
    let gradients = gradients.planned(dtype)?;
    let forward = saving(&gradients, everything);
    let results = forward.output_types()?.into_iter();
    let results = results.map(|ty| RawView::placeholder(ty.dtype, &ty.shape).unwrap());
    let gradients = given(&gradients, &forward, results)?;
    Ok([forward, gradients])
}

#[test]
fn values_are_saved_where_they_pay() -> Result<()> {
    // The type and rank of each value beyond the outputs, and the products of the whole step.
    let cases: [(_, _, &[(DType, usize)], _); 15] = [
        (
            "gated x=64,512 gate=96,512 up=96,512",
            BF16,
            &[(BF16, 2); 2],
            6,
        ),
        (
            "gated x=64,512 gate=96,512 up=96,512",
            F32,
            &[(F32, 2); 2],
            6,
        ),
        ("gated x=512,32 gate=512,32 up=512,32", BF16, &[], 8),
        ("gated x=8,8 gate=8,8 up=8,8", F32, &[], 0),
        (
            "two_layers x=256,256 up=1024,256 down=256,1024",
            BF16,
            &[(BF16, 2); 2],
            6,
        ),
        (
            "real_stage x=256,256 up=1024,256 down=256,1024",
            BF16,
            &[(BF16, 2)],
            6,
        ),
        (
            "any_rows x=200,256 up=128,256 down=256,128",
            BF16,
            &[(BF16, 2); 3],
            6,
        ),
        ("written_twice x=64,512 w=96,512", BF16, &[(BF16, 2)], 3),
        ("by_argument x=64,512 w=96,512 by=2", BF16, &[], 3),
        ("squashed x=64,512 w=96,512", BF16, &[], 3),
        ("filtered x=2,64,16,16 w=64,64,3,3 b=64 s=1", BF16, &[], 3),
        ("soft_layer x=1024,512 w=96,512", BF16, &[(BF16, 2)], 3),
        ("pooled_layer x=1024,512 w=96,512", BF16, &[(U8, 1)], 3),
        ("normed_rows x=96,512 gain=512", BF16, &[(F32, 1); 2], 0),
        ("scored q=4096,256 k=4096,256", BF16, &[], 7),
    ];
    let mut wrong = Vec::new();
    for (line, dtype, values, count) in cases {
        let [_, subject] = Subject::passes(line)?;
        let calls = planned(&subject, dtype, false)?;
        let results = calls[0].output_types()?;
        let found = Vec::from_iter(results[1..].iter().map(|ty| (ty.dtype, ty.shape.len())));
        let all = calls.iter().flat_map(products).flatten();
        let found_count = all.filter(|&types| types == [dtype; 2]).count();
        if found != values || (count > 0 && found_count != count) {
            wrong.push(format!(
                "{line} in {dtype}: {found:?} and {found_count} products"
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

#[test]
fn saving_adds_no_kernel_to_a_norm_and_no_copy_of_a_factor() -> Result<()> {
    for (line, kernels) in [
        ("normed_rows x=8192,1024 gain=1024", 1),
        ("gated_before g=2048,1024 u=2048,1024 w=1024,1024", 2),
    ] {
        let [_, subject] = Subject::passes(line)?;
        let [forward, _] = planned(&subject, BF16, false)?;
        let plan = forward.plan(None)?;
        assert!(!forward.summary()?.saved().is_empty());
        assert_eq!(plan.launches.len(), kernels, "{}", plan.explanation);
    }
    Ok(())
}

#[test]
fn kernels_write_a_saved_factor_where_the_product_reads_it() -> Result<()> {
    let [plain, subject] = Subject::passes("gated_before g=72,64 u=72,64 w=64,64")?;
    let [forward, _] = planned(&subject, BF16, true)?;
    let (mut arguments, program) = (plain.program(BF16)?.1, prepared(&forward));
    // The sigmoid of these is 1, so that every sum is exact.
    arguments.tensors[0].fill(Value::Real(32.0));
    let (_, mut request, _) = forward.to_be_planned(None)?;
    request.choice = Some(0);
    let found = plan::interpret(&program, &request, &arguments)
        .unwrap()
        .outputs;
    assert_eq!(found.len(), 2);
    assert_eq!(
        reals(&found),
        reals(&oracle::run(&program, &arguments).outputs)
    );
    Ok(())
}

fn steps_agree_with_unsaved_ones<T: Real>(device: &Device, tolerance: f64) -> Result<()> {
    let long = [
        "gated x=48,400 gate=56,400 up=56,400",
        "two_layers x=48,400 up=56,400 down=400,56",
        "rectified x=48,400 w=56,400 b=56",
        "squashed x=48,400 w=56,400",
        "soft_layer x=48,400 w=56,400",
        "pooled_layer x=48,400 w=56,400",
        "filtered x=1,48,16,16 w=24,48,3,3 b=24 s=2",
        "any_length x=3,128,37 w=24,128,3 s=3,128",
        "normed_rows x=96,512 gain=512",
    ];
    for line in long.into_iter().chain(CASES.map(|case| case.0)) {
        let [mut forward, mut gradients] = Subject::passes(line)?;
        forward.add_fractions();
        gradients.add_fractions();
        let [outputs, found] = gradients.run_step::<T>(device)?;
        let plain = forward.run::<T>(device, Setting::default())?;
        // A GPU may order the sums of the two forward passes differently.
        let drift = if device.stream().is_some() {
            tolerance
        } else {
            0.0
        };
        assert!(errors(&outputs, &plain)[0] <= drift, "{line}");
        let errors = errors(
            &found,
            &gradients.run::<f64>(&Device::cpu(), Setting::default())?,
        );
        assert!(
            errors.iter().all(|&error| error < tolerance),
            "{line}: {errors:?}"
        );
    }
    Ok(())
}

#[test]
fn saved_steps_agree_with_unsaved_ones() -> Result<()> {
    steps_agree_with_unsaved_ones::<f64>(&Device::cpu(), 1e-12)?;
    steps_agree_with_unsaved_ones::<bf16>(&Device::cpu(), 1e-2)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_saved_steps_agree_with_unsaved_ones() -> Result<()> {
    steps_agree_with_unsaved_ones::<f32>(&Device::cuda(0)?, 1e-4)?;
    steps_agree_with_unsaved_ones::<bf16>(&Device::cuda(0)?, 1e-2)
}

#[op]
fn layer(x: [f32; [M, K]], w: [f32; [N, K]]) -> ([f32; [M, N]], [f32; [M, N]]) {
    (
        |m, n| sum(0..K, |k| x[[m, k]] * w[[n, k]]).sin(),
        |m, n| sum(0..K, |k| x[[m, k]] + w[[n, k]]).tanh(),
    )
}

#[test]
fn typed_calls_give_and_take_saved_values() -> Result<()> {
    let values = Vec::from_iter((0..64 * 96).map(|at| (at % 13 - 6) as f32 / 16.0));
    let x = Tensor::from_slice(&Device::cpu(), &values, &[64, 96])?;
    let saved = layer::call(&x, &x).run_saving()?;
    let (y, z) = saved.outputs();
    assert_eq!(y.to_vec()?, layer(&x, &x)?.0.to_vec()?);
    assert_eq!(saved.bytes(), 64 * 64 * 4);

    let gradients = layer::vjp(&x, &x, y, z);
    let expected = gradients.w.run()?.to_vec()?;
    let alone = gradients.w.clone().with_saved(&saved)?;
    assert!(alone.explain()?.contains("saved1"));
    assert_eq!(alone.run()?.to_vec()?, expected);
    let both = together((gradients.x, gradients.w))?.with_saved(&saved)?;
    assert_eq!(both.run()?.1.to_vec()?, expected);

    let other = Op::parse(include_str!("ops.txt"), "squashed")?;
    let arguments = other.arguments().tensor("x", &x).tensor("w", &x);
    let of_other = arguments.call::<Tensor<f32>>()?.run_saving()?;
    let tall = Tensor::from_slice(&Device::cpu(), &values, &[96, 64])?;
    let of_tall = layer::call(&tall, &tall).run_saving()?;
    for (error, cause) in [
        (both.run_saving().err(), "a gradient saves no values"),
        (
            layer::call(&x, &x).with_saved(&saved).err(),
            "only a gradient",
        ),
        (
            both.clone().with_saved(&of_other).err(),
            "another op, `squashed`",
        ),
        (
            both.with_saved(&of_tall)?.run().err(),
            "must be f32 [64, 64]",
        ),
    ] {
        let error = error.unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn a_product_is_saved_before_a_wider_bias() -> Result<()> {
    let op = Op::parse(include_str!("ops.txt"), "far_wave")?;
    let cpu = Device::cpu();
    let filled = |value: f32, shape: [usize; 2]| {
        Tensor::from_slice(
            &cpu,
            &vec![bf16::from_f32(value); shape[0] * shape[1]],
            &shape,
        )
    };
    let (x, w) = (
        filled(1.0 / 32.0, [64, 512])?,
        filled(1.0 / 16.0, [96, 512])?,
    );
    let (phase, dy) = (
        Tensor::from_slice(&cpu, &[1000.5_f32; 96], &[96])?,
        filled(1.0, [64, 96])?,
    );
    let arguments = || {
        op.arguments()
            .tensor("x", &x)
            .tensor("w", &w)
            .tensor("phase", &phase)
    };
    let saved = arguments().call::<Tensor<bf16>>()?.run_saving()?;
    let gradient = arguments()
        .cotangent(0, &dy)
        .gradients::<Tensor<bf16>>(&["x"])?;
    let found = gradient.with_saved(&saved)?.run()?.to_vec()?[0].to_f32();
    assert!((found - 6.0 * 1001.5_f32.cos()).abs() < 0.05, "{found}");
    Ok(())
}

#[test]
fn the_gradient_of_a_sort_takes_the_places_from_its_output() -> Result<()> {
    use opforge::ops::sort;
    let values = (0..8 * 512).map(|at| (at * 37 % 509) as f32);
    let x = Tensor::from_vec(&Device::cpu(), values.collect(), &[8, 512])?;
    let saved = sort::call(&x, -1, false).run_saving()?;
    assert_eq!(saved.bytes(), 0);
    let gradient = || sort::vjp(&x, -1, false, &x).x;
    let (alone, given) = (gradient(), gradient().with_saved(&saved)?);
    assert!(alone.profile()?.contains("by a sort") && !given.profile()?.contains("by a sort"));
    assert_eq!(given.run()?.to_vec()?, alone.run()?.to_vec()?);
    Ok(())
}
