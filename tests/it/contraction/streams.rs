//! Products that the copy engine feeds, and kernels that compute several maps.

use opforge::{Device, Result, bf16, f16};
use opforge_codegen::DType;

use super::subject::{Setting, Subject};

const STREAMED: &str = "streamed by the copy engine";
const PAIRED: &str = "2 to a cluster";
const FILLED_BY_THREADS: &str = "to a multiprocessor";

/// Each has tails, and several tiles for each of a few blocks. The number is that of the pass.
const CASES: [(&str, usize); 14] = [
    ("matmul x=264,200 w=200,136", 0),
    ("matmul x=2,72,136 w=2,136,80", 1),
    ("matmul x=24,2056 w=2056,40", 0),
    ("biased x=3,1032 w=200,1032 bias=200", 0),
    ("biased x=328,72 w=136,72 bias=136", 1),
    ("biased x=90,100 w=75,100 bias=75", 0),
    ("row_sums_too x=136,200 w=264,200", 0),
    ("relu_gate x=136,72 gate=200,72 up=200,72", 0),
    ("relu_gate x=4,1032 gate=136,1032 up=136,1032", 0),
    ("projections x=136,72 a=72,136 b=72,136", 0),
    ("before_and_after x=136,72 w=264,72 skip=136,264", 0),
    ("packed_gate x=136,76 w=272,76", 0),
    ("heads q=2,72,2,40 k=2,80,2,40", 0),
    ("framed x=2400 w=72,80 hop=16", 0),
];

fn on_few_multiprocessors(turn: usize) -> Setting {
    let mut setting = Setting::default();
    setting.options.multiprocessors = Some([2, 3, 16][turn % 3]);
    setting.options.generic = Some(turn % 5 == 4);
    (setting.options.tf32, setting.accumulate) = (true, turn % 7 == 6);
    setting
}

#[test]
fn streamed_kernels_agree_with_the_cpu() -> Result<()> {
    let wanted = std::env::var("OPFORGE_TEST_SCHEDULES").map_or(1, |n| n.parse().unwrap());
    for (turn, (line, pass)) in CASES.into_iter().enumerate() {
        let subject = &Subject::passes(line)?[pass];
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        let dtype = [DType::F16, DType::BF16, DType::F16, DType::F32][turn % 4];
        for (turn, words) in [(turn, STREAMED), (turn + 1, PAIRED)] {
            let mut settings = subject.schedules(dtype, on_few_multiprocessors(turn), words)?;
            for setting in [settings.next().expect(line)]
                .into_iter()
                .chain(settings)
                .take(wanted)
            {
                assert_eq!(
                    subject.interpreted_mismatch(dtype, setting, &expected)?,
                    None
                );
            }
        }
    }
    Ok(())
}

#[test]
fn threads_compute_twins_and_followers_on_each_generation() -> Result<()> {
    let archs = [75, 80, 90, 120];
    for (turn, (line, pass)) in CASES[7..11].iter().enumerate() {
        let subject = &Subject::passes(line)?[*pass];
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        for arch in [archs[turn], archs[(turn + 2) % 4]] {
            let mut setting = Setting::default();
            setting.options.older_arch = Some(arch);
            let setting = subject
                .schedules(DType::F16, setting, FILLED_BY_THREADS)?
                .next();
            let mismatch = subject.interpreted_mismatch(DType::F16, setting.unwrap(), &expected)?;
            assert_eq!(mismatch, None);
        }
    }
    Ok(())
}

/// The second product needs the first's results from other rows.
#[test]
fn products_with_a_map_between_them_keep_apart() -> Result<()> {
    let [subject, _] = Subject::passes("between x=72,64 a=64,64 b=64,64")?;
    let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
    let mut setting = Setting::default();
    setting.options.choice = Some(0);
    assert_eq!(
        subject.interpreted_mismatch(DType::F16, setting, &expected)?,
        None
    );
    Ok(())
}

/// At some of these sizes the first product runs in loops by itself, and would win as a twin.
#[test]
fn a_product_does_not_take_along_one_that_it_reads() -> Result<()> {
    for line in [
        "reads_its_twin x=64,64 u=64,64 w=64,64",
        "reads_its_twin x=48,128 u=48,128 w=48,128",
    ] {
        let [subject, _] = Subject::passes(line)?;
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        let mismatch = subject.interpreted_mismatch(DType::BF16, Setting::default(), &expected)?;
        assert_eq!(mismatch, None);
    }
    Ok(())
}

#[test]
fn what_can_share_a_kernel_does() -> Result<()> {
    for (line, pass, launches, most_scratch) in [
        ("relu_gate x=2048,1024 gate=4096,1024 up=4096,1024", 0, 1, 0),
        ("packed_gate x=2048,1024 w=8192,1024", 0, 1, 0),
        ("projections x=2048,1024 a=1024,4096 b=1024,4096", 0, 1, 0),
        (
            "before_and_after x=2048,1024 w=4096,1024 skip=2048,4096",
            0,
            1,
            0,
        ),
        // Both products, and a last kernel that converts the bias's sums.
        ("biased x=4096,2048 w=4096,2048 bias=4096", 1, 3, 4 * 4096),
    ] {
        let plan = Subject::passes(line)?[pass]
            .planned(DType::BF16)?
            .plan(None)?;
        let text = &plan.explanation;
        assert!(
            text.contains(STREAMED) && !text.contains(FILLED_BY_THREADS),
            "{text}"
        );
        assert_eq!(
            (plan.launches.len(), plan.scratch_bytes),
            (launches, most_scratch),
            "{text}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_streamed_kernels() -> Result<()> {
    use opforge::__private::runtime::cuda::Nvrtc;
    for (turn, (line, pass)) in CASES.into_iter().enumerate() {
        let subject = &Subject::passes(line)?[pass];
        let words = [STREAMED, PAIRED][turn % 2];
        let mut settings = subject.schedules(DType::BF16, on_few_multiprocessors(turn), words)?;
        let mut call = subject.planned(DType::BF16)?;
        call.options = settings.next().unwrap().options;
        for launch in call.plan(None)?.launches {
            let image = Nvrtc::get()?.image(&launch, 90);
            assert!(image.is_ok(), "{line}: {image:?}");
        }
    }
    Ok(())
}

/// Every fourth schedule of each case, from another start. Other GPUs run those that they have.
#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_streamed_kernels_and_companies() -> Result<()> {
    let device = &Device::cuda(0)?;
    let run = |turn: usize, (line, pass): (&'static str, usize)| -> Result<Vec<String>> {
        let subject = &Subject::passes(line)?[pass];
        let expected = subject.run::<f64>(&Device::cpu(), Setting::default())?;
        let mut call = subject.planned(DType::F16)?;
        call.options.choice = Some(0);
        let mut mismatches = Vec::new();
        for (turn, choice) in (turn..).zip((turn % 4..call.plan(None)?.choices).step_by(4)) {
            let mut setting = on_few_multiprocessors(turn);
            setting.options.choice = Some(choice);
            mismatches.extend(match turn % 4 {
                1 => subject.mismatch::<bf16>(device, setting, &expected)?,
                3 => subject.mismatch::<f32>(device, setting, &expected)?,
                _ => subject.mismatch::<f16>(device, setting, &expected)?,
            });
        }
        Ok(mismatches)
    };
    let mismatches = std::thread::scope(|scope| {
        let start = |(turn, case)| scope.spawn(move || run(turn, case));
        let threads = Vec::from_iter(CASES.into_iter().enumerate().map(start));
        let results = threads.into_iter().map(|thread| thread.join().unwrap());
        results.collect::<Result<Vec<_>>>()
    })?
    .concat();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    Ok(())
}
