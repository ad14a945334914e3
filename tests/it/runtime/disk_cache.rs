//! The disk cache, as fresh processes see it.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use opforge::__private::codegen::plan::Target;
use opforge::__private::raw_call;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::{Counters, Device, Result, op};

use super::child::{Child, answer, answers};
use super::{bits, counting};

#[op]
fn times(x: [f32; [L]], by: i64) -> [f32; [L]] {
    |i| by as real * x[[i]]
}

/// For a task such as "90 2 3", compiles `times` by 2 and by 3 for sm_90; for "gpu 2 3", runs
/// them. Answers with its counts, then a hash of the images or results.
fn build(task: &str) -> Result<String> {
    let mut words = task.split(' ');
    let arch = words.next().unwrap().parse().ok();
    let device = if arch.is_some() {
        Device::cpu()
    } else {
        Device::cuda(0)?
    };
    let (x, mut hasher) = (counting(&device, &[100])?, DefaultHasher::new());
    for by in words {
        let call = times::call(&x, by.parse().unwrap());
        let Some(arch) = arch else {
            let result = call.run()?;
            assert_eq!(result.to_vec()?[1].to_string(), by);
            bits(&result)?.hash(&mut hasher);
            continue;
        };
        for launch in raw_call(&call).plan_ahead(Target::typical(arch))?.launches {
            Nvrtc::get()?.image(&launch, arch)?.0.hash(&mut hasher);
        }
    }
    let Counters {
        compiles,
        disk_hits,
        ..
    } = Counters::read();
    Ok(format!(
        "{compiles} compiled, {disk_hits} cached; {:x}",
        hasher.finish()
    ))
}

struct Cache {
    child: Child,
    folder: tempfile::TempDir,
}

impl Cache {
    fn new() -> Self {
        Self {
            child: Child::doing(build),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn command(&self, task: &str) -> Command {
        let mut command = self.child.command(task);
        command.env("OPFORGE_CACHE_DIR", self.path());
        command
    }

    fn counts(&self, task: &str) -> String {
        counts(self.command(task))
    }

    fn only_file(&self, extension: &str) -> PathBuf {
        let mut files = self.files();
        files.retain(|file| file.extension().unwrap() == extension);
        assert_eq!(files.len(), 1);
        files.remove(0)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }
}

fn counts(command: Command) -> String {
    answer(command).split(';').next().unwrap().to_owned()
}

fn eight_processes_fill_one_folder(place: &str) {
    let cache = Cache::new();
    let task = format!("{place} 2 3 4 5 6 7 8 9");
    let answers = answers((0..8).map(|_| cache.command(&task)));
    let hashes: Vec<_> = answers
        .iter()
        .map(|answer| answer.split(';').nth(1))
        .collect();
    assert_eq!(hashes, [hashes[0]; 8]);
    assert_eq!(cache.files().len(), 16, "a kernel and a plan for each");
    assert_eq!(cache.counts(&task), "0 compiled, 8 cached");
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_in_eight_processes_fills_one_folder() {
    eight_processes_fill_one_folder("90");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_in_eight_processes_fills_one_folder() {
    eight_processes_fill_one_folder("gpu");
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_mends_a_damaged_entry() {
    let cache = Cache::new();
    cache.counts("90 2");
    for (extension, counts) in [
        ("opforge-kernel", "1 compiled, 0 cached"),
        ("opforge-plan", "0 compiled, 1 cached"),
    ] {
        let entry = &cache.only_file(extension);
        let whole = fs::read(entry).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() / 2] ^= 1;
        for damaged in [&[], &whole[..whole.len() / 2], &changed] {
            fs::write(entry, damaged).unwrap();
            assert_eq!(cache.counts("90 2"), counts);
            assert!(fs::read(entry).unwrap() == whole);
        }
    }
}

#[cfg(unix)]
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_gets_the_same_source_from_a_saved_plan() {
    use std::os::unix::fs::MetadataExt;

    let cache = Cache::new();
    let run = || {
        let images = answer(cache.command("90 2"))
            .split(';')
            .nth(1)
            .unwrap()
            .to_owned();
        fs::remove_file(cache.only_file("opforge-kernel")).unwrap();
        // A plan that was made afresh would be published as a new file.
        (
            images,
            cache.only_file("opforge-plan").metadata().unwrap().ino(),
        )
    };
    assert_eq!(run(), run());
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_runs_only_for_another_body_or_architecture() {
    let cache = Cache::new();
    for task in ["90 2", "90 3", "80 2"] {
        assert_eq!(cache.counts(task), "1 compiled, 0 cached", "{task}");
    }
    for _ in 0..2 {
        assert_eq!(cache.counts("90 2 3"), "0 compiled, 2 cached");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_evicts_down_to_the_cap_and_zero_turns_the_cache_off() {
    let cache = Cache::new();
    let capped = |megabytes| {
        let mut command = cache.command("90 2");
        command.env("OPFORGE_CACHE_MB", megabytes);
        counts(command)
    };
    assert_eq!(capped("0"), "1 compiled, 0 cached");
    assert!(cache.files().is_empty());
    for number in 0..1000 {
        fs::write(
            cache.path().join(format!("{number}.opforge-kernel")),
            [0; 4000],
        )
        .unwrap();
    }
    assert_eq!(capped("1"), "1 compiled, 0 cached");
    let bytes: u64 = cache
        .files()
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    assert!((1 << 19..=1 << 20).contains(&bytes), "{bytes} bytes");
    assert_eq!(capped("1"), "0 compiled, 1 cached");
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_needs_no_usable_disk() {
    let cache = Cache::new();
    let expected = answer(cache.command("90 2"));
    for file in cache.files() {
        fs::remove_file(file).unwrap();
    }

    // Not even root can create a folder in /proc.
    let mut read_only = cache.child.command("90 2");
    read_only
        .env_remove("OPFORGE_CACHE_DIR")
        .env_remove("XDG_CACHE_HOME")
        .env("HOME", "/proc");
    let mut homeless = cache.child.command("90 2");
    homeless
        .env_remove("OPFORGE_CACHE_DIR")
        .env_remove("HOME")
        .env("XDG_CACHE_HOME", "/proc");
    // With a file size limit of zero, files can be created but not written, as on a full disk.
    let plain = cache.command("90 2");
    let mut full = Command::new("sh");
    full.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "sh"]);
    full.arg(plain.get_program())
        .args(plain.get_args())
        .env_remove("OPFORGE_CACHE_MB");
    full.envs(
        plain
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );

    assert_eq!(answers([read_only, homeless, full]), [expected.as_str(); 3]);
    assert!(cache.files().is_empty());
}
