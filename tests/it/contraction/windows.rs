//! Strided windows, whose remainders are the columns of one product.

use opforge::{Device, Result};
use opforge_codegen::DType;

use super::subject::{Lying, Setting, Subject};

/// The CPU, and the kernels of the `choices` best schedules, give just what the oracle does.
fn check(subject: &Subject, turn: usize, choices: usize) -> Result<()> {
    let expected = subject.expected()?;
    let mut setting = Setting {
        lying: [Lying::Dense, Lying::Dense, Lying::Padded][turn % 3],
        accumulate: turn % 4 == 3,
        ..Setting::default()
    };
    let on_cpu = subject.mismatch::<f32>(&Device::cpu(), setting, &expected)?;
    assert_eq!(on_cpu, None);
    for choice in 0..choices {
        setting.options.choice = Some(choice);
        let interpreted = subject.interpreted_mismatch(DType::F16, setting, &expected)?;
        assert_eq!(interpreted, None);
    }
    Ok(())
}

/// Seeded transposed convolutions; `OPFORGE_TEST_WINDOWS` says how many.
#[test]
fn any_stride_kernel_padding_and_dilation_agree_with_the_oracle() -> Result<()> {
    let count = std::env::var("OPFORGE_TEST_WINDOWS").map_or(4, |n| n.parse().unwrap());
    let mut state = 7_u64;
    let mut below = |end: usize| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 33) as usize % end
    };
    for turn in 0..count {
        let stride = [3, 6, 8, 12, 20, 65, 72][below(7)];
        let (kernel, pad) = (4 + below(3 * stride), below(2 * stride));
        let (dilation, outputs) = ([1, 1, 1, 2, 3, 4, 5][below(7)], 1 + below(3));
        // Less work than this would run in loops.
        let length = 4 + (1 << 18) / (96 * outputs * kernel);
        let line = format!(
            "spread x=1,96,{length} w=96,{outputs},{kernel} bias={outputs} \
             stride={stride} pad={pad} dilation={dilation}"
        );
        let [forward, backward] = Subject::passes(line.leak())?;
        check(&forward, turn, 1)?;
        if turn % 4 == 0 {
            check(&backward, turn, 1)?;
        }
    }
    Ok(())
}

#[test]
fn an_infinity_reaches_only_the_taps_of_its_window() -> Result<()> {
    for line in [
        "overlap_add x=1,16,24 w=16,1,100 hop=72",
        "overlap_add x=1,80,24 w=80,1,100 hop=72",
        "spread x=1,80,24 w=80,1,100 bias=1 stride=72 pad=50 dilation=1",
    ] {
        let [mut subject, _] = Subject::passes(line)?;
        subject.values[0][12] = f64::INFINITY;
        check(&subject, 0, 1)?;
    }
    Ok(())
}

#[test]
fn long_strides_and_their_gradients_are_on_tensor_cores() -> Result<()> {
    for line in [
        "overlap_add x=4,402,1000 w=402,1,400 hop=160",
        "spread x=1,1026,100 w=1026,1,1024 bias=1 stride=256 pad=512 dilation=1",
        "spread x=4,256,500 w=256,2,200 bias=2 stride=75 pad=7 dilation=2",
        "conv x=8,3,227,230 w=256,3,16,16 stride=10,10 pad=0 dilation=1 groups=1",
        "conv_transpose x=4,256,16,16 w=256,3,32,32 stride=16 pad=8",
    ] {
        for (pass, subject) in Subject::shapes_only(line)?.iter().enumerate() {
            let text = subject.planned(DType::BF16)?.plan(None)?.explanation;
            let products = text.matches("matrix product in bf16 by wgmma").count();
            assert_eq!(products, 1 + pass, "{line}: {text}");
        }
    }
    Ok(())
}

#[test]
fn a_stride_too_long_for_phases_costs_little_more() -> Result<()> {
    let cycles = |line: &'static str| -> Result<f64> {
        let [subject, _] = Subject::shapes_only(line)?;
        let plan = subject.planned(DType::F16)?.plan(None)?;
        Ok(plan.ratings.iter().map(|rating| rating.cycles).sum())
    };
    let short = cycles("overlap_add x=16,512,1000 w=512,1,150 hop=64")?;
    let long = cycles("overlap_add x=16,512,1000 w=512,1,150 hop=65")?;
    assert!(long <= 1.5 * short, "{long} against {short}");
    Ok(())
}
