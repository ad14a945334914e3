//! What the plans of long sequences store.

use opforge::__private::runtime::raw::RawView;
use opforge::Result;
use opforge_codegen::DType;

use crate::subject::{Subject, given, saving};

/// The scores alone would take 34 GB.
const LONG: [&str; 12] = [
    "in_stages q=8,32768,64 k=8,32768,64 v=8,32768,64 causal=true",
    "normalised_first q=32768,8,64 k=32768,2,64 v=32768,2,64 causal=false",
    "documents q=32768,8,64 k=32768,8,64 v=32768,8,64 starts=32768",
    "sliding q=131072,64 k=131072,64 v=131072,64 width=512 scale=0.125",
    "allowed q=8,32768,64 k=8,32768,64 v=8,32768,64 allows=32768,32768",
    "with_sinks q=8,32768,64 k=8,32768,64 v=8,32768,64 sinks=8 width=512",
    "with_slopes q=8,32768,64 k=8,32768,64 v=8,32768,64 slopes=8",
    "no_softmax q=131072,64 k=65536,64 v=65536,256",
    "contrast a=131072,256 b=131072,256",
    "in_base_two q=8,32768,64 k=8,32768,64 v=8,32768,64 heat=8",
    "two_parts q=8,32768,64 k=8,32768,64 more=8,32768,32 shared=32768,32",
    "with_gains q=131072,64 k=131072,64 gains=131072,64",
];

#[test]
fn scratch_grows_with_the_length_alone() -> Result<()> {
    let mut faults = Vec::new();
    for (turn, line) in LONG.into_iter().enumerate() {
        let [forward, backward] = Subject::shapes_only(line)?;
        for (dtype, arch) in [
            (DType::BF16, [90, 86][turn % 2]),
            (DType::F32, [86, 90][turn % 2]),
        ] {
            let gradients = backward.planned(dtype)?;
            let save = saving(&gradients, false);
            let results = save.output_types()?.into_iter();
            let results = results.map(|ty| RawView::placeholder(ty.dtype, &ty.shape).unwrap());
            let with_saved = given(&gradients, &save, results)?;
            for mut call in [forward.planned(dtype)?, gradients, save, with_saved] {
                call.options.older_arch = Some(arch);
                let plan = call.plan(None)?;
                if plan.scratch_bytes > 400_000_000 || !plan.explanation.contains("never stored") {
                    faults.push(format!("{line} in {dtype}: {}", plan.explanation));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[test]
fn every_spelling_takes_one_pass() -> Result<()> {
    for line in LONG {
        let plan = Subject::shapes_only(line)?[0]
            .planned(DType::BF16)?
            .plan(None)?;
        let passes = plan.explanation.matches("never stored").count();
        assert_eq!(passes, 1, "{line}: {}", plan.explanation);
    }
    Ok(())
}

#[test]
fn a_sum_follows_only_a_shift_of_its_own_row() -> Result<()> {
    for line in [
        "other_peak q=8192,64 k=8192,64 v=8192,64",
        "below_peak q=8192,64 k=8192,64 v=8192,64",
    ] {
        let plan = Subject::shapes_only(line)?[0]
            .planned(DType::F16)?
            .plan(None)?;
        let text = &plan.explanation;
        assert_eq!(text.matches("never stored").count(), 2, "{text}");
        assert!(!text.contains("running maximum"), "{text}");
    }
    Ok(())
}
