//! What chains compute, beside the same op in `f64`, which has none.

use opforge::{Device, Result, bf16, f16};
use opforge_codegen::DType;

use crate::subject::{Setting, Subject};

const CHAINED: &str = "never stored";

/// Each has tails in its rows and its columns, and several steps.
const CASES: [&str; 21] = [
    "in_stages q=2,70,16 k=1,150,16 v=1,150,24 causal=true",
    "in_stages q=1,40,40 k=1,139,40 v=1,139,72 causal=false",
    "normalised_first q=75,2,20 k=75,1,20 v=75,1,12 causal=true",
    "normalised_first q=1,4,16 k=520,2,16 v=520,2,16 causal=false",
    "documents q=150,1,16 k=150,1,16 v=150,1,16 starts=150",
    "sliding q=200,16 k=200,16 v=200,16 width=40 scale=0.25",
    "in_pages q=3,4,16 cache=30,2,16,16 pages=3,10 lengths=3",
    "allowed q=2,40,16 k=2,270,16 v=2,270,16 allows=40,270",
    "with_sinks q=1,270,16 k=1,270,16 v=1,270,16 sinks=1 width=20",
    "with_slopes q=2,70,16 k=2,70,16 v=2,70,16 slopes=2",
    "with_bias q=2,40,16 k=2,90,16 v=2,90,16 bias=40,90",
    "by_distance q=2,70,16 k=2,70,16 v=2,70,16 table=2,70",
    "no_softmax q=70,24 k=150,24 v=150,8",
    "contrast a=140,16 b=140,16",
    "density x=70,10 centres=150,10",
    "other_peak q=70,16 k=90,16 v=90,16",
    "below_peak q=70,16 k=90,16 v=90,16",
    "in_stages q=1,20,256 k=1,40,256 v=1,40,256 causal=true",
    "in_base_two q=2,70,16 k=2,70,16 v=2,70,16 heat=2",
    "two_parts q=2,70,16 k=2,70,16 more=2,70,8 shared=70,8",
    "with_gains q=90,16 k=90,16 gains=90,16",
];

/// The forward pass and the gradients, on values with no ties and on integers that suit the op.
fn passes(line: &'static str) -> Result<[Subject; 2]> {
    Ok(Subject::passes(line)?.map(|mut subject| {
        subject.add_fractions();
        subject.set("starts", |i| {
            [0, 37, 38, 110]
                .into_iter()
                .rfind(|&start| start <= i)
                .unwrap()
        });
        subject.set("pages", |at| at * 7 % 30);
        subject.set("lengths", |b| [150, 1, 77][b]);
        // Some rows see nothing, and no row sees the middle.
        subject.set("allows", |at| {
            let (i, j) = (at / 270, at % 270);
            usize::from(i % 9 != 4 && !(100..260).contains(&j) && (j >= 64 || i < 20 || at % 3 > 0))
        });
        subject
    }))
}

/// Rounding each factor of a sum moves it by a share of the largest results, not of its own.
fn mismatch(dtype: DType, found: &[Vec<f64>], expected: &[Vec<f64>]) -> Option<String> {
    let share = match dtype {
        DType::BF16 => 3e-2,
        DType::F16 => 4e-3,
        _ => 1e-5,
    };
    assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    let mut results = found.iter().zip(expected).enumerate();
    results.find_map(|(result, (found, expected))| {
        let bound = share * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        let agrees = |(x, y): (&f64, &f64)| (x - y).abs() <= bound || x.is_nan() && y.is_nan();
        let at = found.iter().zip(expected).position(|pair| !agrees(pair))?;
        let (found, expected) = (found[at], expected[at]);
        Some(format!(
            "element {at} of result {result} is {found}, not {expected}"
        ))
    })
}

fn reference(subject: &Subject) -> Result<Vec<Vec<f64>>> {
    subject.run::<f64>(&Device::cpu(), Setting::default())
}

/// A GPU of each generation in turn, and a schedule further down the list each time.
fn setting(turn: usize) -> (DType, Setting) {
    let (arch, dtype) = [
        (90, DType::F16),
        (80, DType::BF16),
        (86, DType::F32),
        (90, DType::BF16),
        (75, DType::F16),
        (120, DType::F16),
        (75, DType::BF16),
    ][turn % 7];
    let mut setting = Setting::default();
    (setting.options.older_arch, setting.options.choice) = (Some(arch), Some(turn));
    setting.options.multiprocessors = Some([1, 16, 2][turn % 3]);
    (dtype, setting)
}

fn rounds() -> usize {
    std::env::var("OPFORGE_TEST_SCHEDULES").map_or(1, |n| n.parse().unwrap())
}

fn interpret_each(pass: usize) -> Result<()> {
    let mut mismatches = Vec::new();
    for (first, line) in CASES.into_iter().enumerate() {
        let subject = &passes(line)?[pass];
        let expected = reference(subject)?;
        for turn in (first + 3 * pass..).take(rounds()) {
            let (dtype, setting) = setting(turn);
            let fault = match subject.interpreted(dtype, setting)? {
                Ok(found) => mismatch(dtype, &found, &expected),
                Err(fault) => Some(fault),
            };
            mismatches.extend(fault.map(|fault| subject.describe(dtype, setting, &fault)));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    Ok(())
}

#[test]
fn kernels_agree_with_the_cpu() -> Result<()> {
    interpret_each(0)
}

#[test]
fn so_do_those_of_gradients() -> Result<()> {
    interpret_each(1)
}

/// It takes the least sizes at which such a product is worth hiding.
const LONG_PRODUCT: &str = "vocabulary x=530,260 w=525,260";

#[test]
fn a_long_product_passes_in_pieces() -> Result<()> {
    let [subject, _] = passes(LONG_PRODUCT)?;
    let expected = reference(&subject)?;
    for (dtype, setting) in (0..rounds()).map(setting) {
        assert!(subject.schedules(dtype, setting, CHAINED)?.next().is_some());
        let found = subject.interpreted(dtype, setting)?.unwrap();
        assert_eq!(mismatch(dtype, &found, &expected), None, "{setting:?}");
    }
    Ok(())
}

/// Long enough that the CPU hides the product too.
const LONG_CASES: [&str; 8] = [
    "in_stages q=2,300,8 k=1,450,8 v=1,450,8 causal=true",
    "normalised_first q=390,2,8 k=390,1,8 v=390,1,9 causal=true",
    "documents q=150,2,16 k=150,2,16 v=150,2,16 starts=150",
    "sliding q=300,16 k=300,16 v=300,16 width=40 scale=0.25",
    "in_pages q=3,4,16 cache=30,2,16,16 pages=3,10 lengths=3",
    "with_sinks q=2,400,8 k=2,400,8 v=2,400,8 sinks=2 width=20",
    "no_softmax q=400,8 k=500,8 v=500,8",
    "contrast a=400,8 b=400,8",
];

#[test]
fn the_cpu_agrees_with_itself_in_blocks() -> Result<()> {
    let cpu = &Device::cpu();
    for line in LONG_CASES {
        for subject in passes(line)? {
            let expected = reference(&subject)?;
            let found = subject.run::<f32>(cpu, Setting::default())?;
            assert_eq!(mismatch(DType::F32, &found, &expected), None, "{line}");
            let found = subject.run::<f16>(cpu, Setting::default())?;
            assert_eq!(mismatch(DType::F16, &found, &expected), None, "{line}");
        }
    }
    Ok(())
}

fn take_steps(device: &Device) -> Result<()> {
    for line in LONG_CASES {
        let [forward, backward] = passes(line)?;
        let expected = [reference(&forward)?, reference(&backward)?].concat();
        let found = backward.run_step::<f32>(device)?.concat();
        assert_eq!(mismatch(DType::F32, &found, &expected), None, "{line}");
        let found = backward.run_step::<f16>(device)?.concat();
        assert_eq!(mismatch(DType::F16, &found, &expected), None, "{line}");
    }
    Ok(())
}

#[test]
fn saved_values_give_the_same_gradients() -> Result<()> {
    take_steps(&Device::cpu())
}

/// One token of the second document is NaN in every tensor, and so is all of the cache beyond the lengths.
fn with_rubbish() -> Result<Vec<Subject>> {
    let mut subjects = Vec::from(passes(
        "documents q=150,1,16 k=150,1,16 v=150,1,16 starts=150",
    )?);
    for subject in &mut subjects {
        for values in &mut subject.values[..3] {
            values[37 * 16..38 * 16].fill(f64::NAN);
        }
    }
    let [mut paged, _] = passes("in_pages q=3,4,16 cache=30,2,16,16 pages=3,10 lengths=3")?;
    for (at, value) in paged.values[1].iter_mut().enumerate() {
        let entry = (0..30).find(|entry| entry * 7 % 30 == at / 512).unwrap();
        if entry % 10 * 16 + at / 16 % 16 >= [150, 1, 77][entry / 10] {
            *value = f64::NAN;
        }
    }
    paged.set("pages", |at| {
        if (11..20).contains(&at) {
            1 << 20
        } else {
            at * 7 % 30
        }
    });
    subjects.push(paged);
    Ok(subjects)
}

#[test]
fn what_lies_outside_a_range_is_never_used() -> Result<()> {
    for (number, subject) in with_rubbish()?.iter().enumerate() {
        let expected = reference(subject)?;
        let nans = expected.concat().iter().filter(|x| x.is_nan()).count();
        assert_eq!(nans, [16, 48, 0][number]);
        let found = subject.run::<f32>(&Device::cpu(), Setting::default())?;
        assert_eq!(mismatch(DType::F32, &found, &expected), None);
        for (dtype, setting) in [number, number + 2].map(setting) {
            let found = subject.interpreted(dtype, setting)?.unwrap();
            assert_eq!(mismatch(dtype, &found, &expected), None, "{setting:?}");
        }
    }
    Ok(())
}

#[test]
fn weights_are_rounded_where_they_suit_f16() -> Result<()> {
    for line in [
        "no_peak q=70,16 k=90,16 v=90,16 shift=10",
        "no_peak q=70,16 k=90,16 v=90,16 shift=-22",
        "masked_by_factor q=70,16 k=90,16 v=90,16",
    ] {
        let ([subject, _], (dtype, setting)) = (passes(line)?, setting(0));
        let found = subject.interpreted(dtype, setting)?.unwrap();
        assert_eq!(
            mismatch(dtype, &found, &reference(&subject)?),
            None,
            "{line}"
        );
    }
    Ok(())
}

/// The values are small integers, so many columns tie.
#[test]
fn the_first_extremum_and_the_first_nan_win() -> Result<()> {
    let lines = [
        "closest x=70,9 centres=150,9",
        "most_alike x=70,16 items=150,16",
    ];
    for (turn, line) in lines.into_iter().cycle().take(6).enumerate() {
        let [mut subject, _] = Subject::passes(line)?;
        if turn >= 4 {
            let width = subject.values[1].len() / 150;
            [101, 131]
                .into_iter()
                .for_each(|at| subject.values[1][at * width] = f64::NAN);
        }
        let (dtype, setting) = setting(turn);
        assert!(subject.schedules(dtype, setting, CHAINED)?.next().is_some());
        let expected = reference(&subject)?;
        assert_eq!(
            subject.interpreted_mismatch(dtype, setting, &expected)?,
            None
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_chains() -> Result<()> {
    use opforge::__private::runtime::cuda::Nvrtc;
    for (turn, line) in CASES.into_iter().cycle().enumerate().take(9 * rounds()) {
        let (subject, (dtype, setting)) =
            (&passes(line)?[turn % 2], setting(turn + turn / CASES.len()));
        let mut call = subject.planned(dtype)?;
        call.options = setting.options;
        let target = subject.request(dtype, setting)?.target;
        for launch in call.plan(Some(target))?.launches {
            let image = Nvrtc::get()?.image(&launch, target.arch);
            assert!(image.is_ok(), "{line}: {image:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_chains() -> Result<()> {
    let device = &Device::cuda(0)?;
    let mut subjects = with_rubbish()?;
    for line in CASES.into_iter().chain([LONG_PRODUCT]) {
        subjects.extend(passes(line)?);
    }
    for line in [
        "closest x=70,9 centres=150,9",
        "most_alike x=70,16 items=150,16",
    ] {
        subjects.extend(Subject::passes(line)?.into_iter().take(1));
    }
    let run = |first: usize, subject: &Subject| -> Result<Vec<String>> {
        let (expected, mut mismatches) = (reference(subject)?, Vec::new());
        for turn in (first..).take(3 * rounds()) {
            let (dtype, mut setting) = setting(turn);
            setting.options.older_arch.take_if(|arch| *arch >= 90);
            let run = || match dtype {
                DType::F16 => subject.run::<f16>(device, setting),
                DType::BF16 => subject.run::<bf16>(device, setting),
                _ => subject.run::<f32>(device, setting),
            };
            let (found, again) = match (run(), run()) {
                (Ok(found), Ok(again)) => (found, again),
                (Err(error), _) | (_, Err(error)) => {
                    mismatches.push(subject.describe(dtype, setting, &error.to_string()));
                    continue;
                }
            };
            let bits = |results: &[Vec<f64>]| {
                Vec::from_iter(results.concat().into_iter().map(f64::to_bits))
            };
            let fault = mismatch(dtype, &found, &expected)
                .or((bits(&found) != bits(&again)).then(|| "two runs differ".into()));
            mismatches.extend(fault.map(|fault| subject.describe(dtype, setting, &fault)));
        }
        Ok(mismatches)
    };
    let mismatches = std::thread::scope(|scope| {
        let start = |(turn, subject)| scope.spawn(move || run(turn, subject));
        let threads = Vec::from_iter(subjects.iter().enumerate().map(start));
        let results = threads.into_iter().map(|thread| thread.join().unwrap());
        results.collect::<Result<Vec<_>>>()
    })?
    .concat();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    take_steps(device)
}
