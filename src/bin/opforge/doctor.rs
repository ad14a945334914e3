//! `doctor`: what this machine has. It fails only if there is a GPU that cannot be used.

use opforge::__private::runtime::cache::DiskCache;
use opforge::__private::runtime::cuda::{self, Nvrtc};
use opforge::text::Op;
use opforge::{Device, Tensor};

use crate::Result;

const TRIAL: &str = "#[op] fn double(x: [f32; [L]]) -> [f32; [L]] { |i| 2.0 * x[[i]] }";

pub fn report() -> Result<String> {
    let mut text = String::new();
    let mut note = |topic: &str, finding: Result<String>| {
        let found = finding.is_ok();
        text += &format!(
            "{topic:<7} {}\n",
            finding.unwrap_or_else(|error| error.to_string())
        );
        found
    };
    note("driver", driver());
    note("NVRTC", nvrtc());
    note("cache", cache());
    let usable = match cuda::gpu_count() {
        Ok(0) => note("GPU", Ok("none: ops run on the CPU".into())),
        Ok(count) => {
            let works = (0..count).filter(|&ordinal| note(&format!("GPU {ordinal}"), gpu(ordinal)));
            works.count() == count
        }
        Err(error) => note("GPU", Err(error.into())),
    };
    match usable {
        true => Ok(text),
        false => Err(format!("a GPU cannot be used\n{}", text.trim_end()).into()),
    }
}

fn driver() -> Result<String> {
    Ok(format!("supports CUDA {}", cuda::driver_version()?))
}

fn nvrtc() -> Result<String> {
    let Nvrtc {
        place,
        version,
        architectures,
        ..
    } = Nvrtc::get()?;
    Ok(format!(
        "{version}, {place}; knows the architectures {architectures:?}"
    ))
}

fn cache() -> Result<String> {
    let disk = DiskCache::configured().map_err(|why| format!("off: {why}"))?;
    let folder = disk.folder().display();
    let files = disk.temporary_file().map(drop).and_then(|()| disk.files()).map_err(|error| {
        format!("cannot write to {folder}: {error}. Set OPFORGE_CACHE_DIR, or every process compiles afresh")
    })?;
    let used = files
        .iter()
        .map(|(_, size, _)| size)
        .sum::<u64>()
        .div_ceil(1 << 20);
    Ok(format!(
        "{folder}: {} files, {used} of {} MiB",
        files.len(),
        disk.capacity() >> 20
    ))
}

fn gpu(ordinal: usize) -> Result<String> {
    let device = Device::cuda(ordinal)?;
    let x = Tensor::from_slice(&device, &[1.0_f32, 2.0], &[2])?;
    let op = Op::parse(TRIAL, "double")?;
    let doubled: Tensor<f32> = op.arguments().tensor("x", &x).call()?.run()?;
    let doubled = doubled.to_vec()?;
    if doubled != [2.0, 4.0] {
        return Err(format!("a trial kernel gave {doubled:?} for twice [1, 2]").into());
    }
    let context = device.stream().ok_or("a GPU has a stream")?.context();
    let (major, minor) = context.compute_capability()?;
    Ok(format!(
        "{}, sm_{major}{minor}: a trial kernel ran",
        context.name()?
    ))
}
