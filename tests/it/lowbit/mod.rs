//! Products of decoded weights, of 8-bit numbers and of matrices that data choose. The data are such
//! that every factor and sum is exact, so results must equal the oracle's.

mod planning;

use opforge::{Device, Result, bf16, f16};
use opforge_codegen::DType;

use crate::subject::{Setting, Subject};

fn noise(at: usize) -> usize {
    ((at as u64 + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9)
        >> 32) as usize
}

/// A byte of GGUF blocks. Their 16-bit floats are 1/4 or 1/2, and the scales of `Q6K` are small.
fn gguf_byte(line: &str, at: usize) -> usize {
    let (size, floats) = match line.rsplit('=').next().unwrap() {
        "Q4_0" => (18, 0..2),
        "Q8_0" => (34, 0..2),
        "Q4K" => (144, 0..4),
        _ => (210, 208..210),
    };
    match at % size {
        place if floats.contains(&place) => [0, 0x34 + noise(at) % 2 * 4][place % 2],
        192.. => (noise(at) % 15 + 249) % 256,
        _ => noise(at) % 256,
    }
}

/// The forward pass and the gradients, with every bit of the packed tensors in use.
fn passes(line: &'static str) -> Result<[Subject; 2]> {
    let mut passes = Subject::passes(line)?;
    let is_word = line.starts_with("words");
    for subject in &mut passes {
        for name in ["q", "r", "zeros"] {
            subject.set_values(name, |at| match is_word {
                true => f64::from(noise(at) as i32),
                false => (noise(at + name.len()) % 256) as f64,
            });
        }
        for (name, seed) in [("a", 0), ("w", 77)] {
            let range = if line.starts_with("f8") { 15 } else { 256 };
            subject.set_values(name, |at| {
                (noise(at + seed) % range) as f64 - (range / 2) as f64
            });
        }
        for name in ["scales", "left"] {
            subject.set_values(name, |at| [0.25, -0.125, 0.5][noise(at + name.len()) % 3]);
        }
        subject.set("blocks", |at| gguf_byte(line, at));
        // Of five experts, one gets no row and one most.
        subject.set("chosen", |at| {
            [0, 1, 1, 1, 1, 1, 3, 4, 1, 0][noise(at) % 10]
        });
    }
    Ok(passes)
}

fn on_arch(arch: u32, choice: usize) -> Setting {
    let mut setting = Setting::default();
    (setting.options.older_arch, setting.options.choice) = (Some(arch), Some(choice));
    setting
}

/// The narrowest type whose factors are exact.
fn dtype_for(line: &str) -> DType {
    match line.split(' ').next().unwrap() {
        "gguf" => DType::F16,
        "bytes" | "unsigned_across" | "byte_conv" | "byte_blocks" => DType::F32,
        _ => DType::BF16,
    }
}

/// Only the gradient of `x` is exact where the weights are scaled.
fn checked_passes(line: &'static str) -> Result<Vec<Subject>> {
    let is_scaled = line.contains("scales=") || line.contains("book=") || line.contains("gates=");
    Ok(passes(line)?
        .into_iter()
        .take(if is_scaled {
            1
        } else {
            2 - usize::from(!line.contains("x="))
        })
        .collect())
}

fn interpreted(line: &'static str, words: &'static str) -> Result<()> {
    let wanted = std::env::var("OPFORGE_TEST_SCHEDULES").map_or(1, |n| n.parse().unwrap());
    for (pass, subject) in checked_passes(line)?.iter().enumerate() {
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        for (turn, arch) in [75, 80, 89, 90].into_iter().enumerate() {
            let dtype = match dtype_for(line) {
                DType::BF16 if arch == 75 => DType::F16,
                dtype => dtype,
            };
            let words = if pass == 0 { words } else { "matrix product" };
            let settings = Vec::from_iter(
                subject
                    .schedules(dtype, on_arch(arch, 0), words)?
                    .take(wanted + turn),
            );
            assert!(!settings.is_empty(), "{line} on sm_{arch} has no {words}");
            for &setting in settings.iter().rev().take(wanted) {
                assert_eq!(
                    subject.interpreted_mismatch(dtype, setting, &expected)?,
                    None
                );
            }
        }
    }
    Ok(())
}

fn on_device(line: &'static str, device: &Device, settings: &[Setting]) -> Result<()> {
    for (pass, subject) in passes(line)?.iter().enumerate() {
        let expected = subject.expected()?;
        for &setting in settings {
            assert_eq!(subject.mismatch::<f64>(device, setting, &expected)?, None);
            if pass < checked_passes(line)?.len() {
                let mismatch = match dtype_for(line) {
                    DType::F16 => subject.mismatch::<f16>(device, setting, &expected)?,
                    DType::BF16 => subject.mismatch::<bf16>(device, setting, &expected)?,
                    _ => None,
                };
                assert_eq!(
                    mismatch.or(subject.mismatch::<f32>(device, setting, &expected)?),
                    None
                );
            }
        }
    }
    Ok(())
}

fn on_a_gpu(line: &'static str) -> Result<()> {
    let mut settings = vec![Setting::default()];
    for (turn, arch) in [75, 80, 89].into_iter().enumerate() {
        let mut native = Setting::default();
        native.options.choice = Some(3 * turn);
        settings.extend([native, on_arch(arch, turn)]);
    }
    on_device(line, &Device::cuda(0)?, &settings)
}

macro_rules! cases {
    ($($name:ident: $line:literal => $words:literal,)*) => {
        const CASES: &[&str] = &[$($line),*];
        $(mod $name {
            #[test]
            fn interpreted() -> super::Result<()> {
                super::interpreted($line, $words)
            }

            #[test]
            fn cpu() -> super::Result<()> {
                super::on_device($line, &super::Device::cpu(), &[super::Setting::default()])
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> super::Result<()> {
                super::on_a_gpu($line)
            }
        })*
    };
}

cases! {
    one_row: "nibbles x=1,1024 q=72,512 scales=72,8" => "decoded",
    sliced_steps: "nibbles x=12,2048 q=40,1024 scales=40,16" => "slices",
    sliced_blocks: "gguf x=1,1024 blocks=65,576 format=Q4K" => "slices",
    many_rows: "nibbles x=70,256 q=40,128 scales=40,2" => "decoded",
    last_step_short: "nibbles x=5,352 q=67,176 scales=67,11" => "decoded",
    named_stage: "named_nibbles x=9,256 q=64,128 scales=64,4 bias=64" => "decoded",
    nested_sums: "by_blocks x=4,256 q=80,8,16 scales=80,8" => "decoded",
    words_across: "words_across x=4,256 q=32,72 zeros=2,9 scales=2,72" => "decoded",
    codebook: "codebook x=8,256 q=64,128 book=16 scales=64,4" => "decoded",
    tiny_floats: "tiny_floats x=8,256 q=64,128 powers=64,8" => "decoded",
    ternary: "ternary x=3,512 q=64,128 scales=64" => "decoded",
    byte_weights: "byte_weights x=8,192 w=64,192 scales=64" => "decoded",
    f8_weights: "f8_weights x=8,192 w=64,192" => "decoded",
    q4_0: "gguf x=3,352 blocks=72,198 format=Q4_0" => "decoded",
    q8_0: "gguf x=8,256 blocks=64,272 format=Q8_0" => "decoded",
    q4_k: "gguf x=2,512 blocks=65,288 format=Q4K" => "decoded",
    q6_k: "gguf x=2,768 blocks=66,630 format=Q6K" => "decoded",
    zero_points: "zero_points x=4,256 q=64,128 scales=64,4 points=64,4" => "decoded",
    bytes: "bytes a=25,272 w=40,272 scales=40" => "in i8",
    unsigned_across: "unsigned_across q=50,150 r=150,36 scales=36" => "in u8",
    byte_conv: "byte_conv a=32,120 w=24,32,3 scales=24" => "in i8",
    f8_rows: "f8_rows e=24,272 f=40,272 left=24 scales=40" => "matrix product",
    f8_blocks: "f8_blocks e=9,320 f=136,320 left=9,3 scales=2,3" => "added up in f32",
    byte_blocks: "byte_blocks a=24,256 w=24,256 left=24,2 scales=24,2" => "added up in f32",
    experts: "experts x=150,64 v=5,32,64 chosen=150" => "grouped products",
    mixture: "mixture x=50,64 v=5,64,32 chosen=50,3 gates=50,3" => "grouped products",
    flat_mixture: "flat_mixture x=50,64 v=5,32,64 chosen=50,3 gates=50,3" => "grouped products",
    gated_experts: "gated_experts x=130,64 u=5,32,64 v=5,32,64 chosen=130" => "shares a factor",
    some_experts: "some_experts x=150,64 v=3,32,64 chosen=150" => "grouped products",
    packed_experts: "packed_experts x=40,128 q=5,64,64 scales=5,64,4 chosen=40" => "grouped products",
    few_tokens: "packed_experts x=6,256 q=5,64,128 scales=5,64,8 chosen=6" => "decoded",
    f8_experts: "f8_experts e=40,256 f=5,32,256 left=40,2 scales=5,2 chosen=40" => "added up in f32",
}

#[test]
fn rows_with_no_expert_may_still_have_terms() -> Result<()> {
    let line = "default_expert x=150,64 v=3,32,64 chosen=150";
    on_device(line, &Device::cpu(), &[Setting::default()])
}

fn long_sums_of_bytes_are_exact(device: Option<&Device>) -> Result<()> {
    let [mut subject, _] = passes("low_bits a=2,140000 w=3,140000 scales=3")?;
    for name in ["a", "w"] {
        subject.set_values(name, |at| {
            if noise(at).is_multiple_of(99) {
                5.0
            } else {
                -128.0
            }
        });
    }
    let (expected, mut setting) = (subject.expected()?, Setting::default());
    setting.options.choice = Some(0);
    let mismatch = match device {
        Some(device) => subject.mismatch::<f32>(device, setting, &expected)?,
        None => {
            setting.options.multiprocessors = Some(1);
            subject.interpreted_mismatch(DType::F32, setting, &expected)?
        }
    };
    assert_eq!(mismatch, None);
    Ok(())
}

#[test]
fn long_sums_of_bytes_are_exact_on_the_cpu() -> Result<()> {
    long_sums_of_bytes_are_exact(Some(&Device::cpu()))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_long_sums_of_bytes_are_exact() -> Result<()> {
    long_sums_of_bytes_are_exact(Some(&Device::cuda(0)?))
}
