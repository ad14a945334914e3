//! The method of `peers.py`: the median over replays of a graph with one call on each input set.

use std::sync::Arc;

use opforge::cudarc::driver::CudaStream;
use opforge::cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use opforge::{Device, Tensor};

use crate::Result;
use crate::data::{op, random};

/// With this many distinct inputs, the L2 cache does not serve the reads.
pub const SETS: usize = 4;
pub const REPLAYS: usize = 15;

pub fn stream(device: &Device) -> Result<&Arc<CudaStream>> {
    Ok(device.stream().ok_or("the benchmark needs a GPU")?)
}

pub fn architecture(device: &Device) -> Result<u32> {
    let (major, minor) = stream(device)?.context().compute_capability()?;
    Ok((10 * major + minor) as u32)
}

/// Microseconds for each call. `call` is given the number of the input set.
pub fn replay_us(
    device: &Device,
    replays: usize,
    mut call: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    (0..SETS).try_for_each(&mut call)?;
    let stream = stream(device)?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let captured = (0..SETS).try_for_each(&mut call);
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
    captured?;
    let mut times = Vec::new();
    for _ in 0..replays {
        graph.launch()?;
        let start = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        graph.launch()?;
        graph.launch()?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        end.synchronize()?;
        times.push(f64::from(start.elapsed_ms(&end)?) * 1e3 / (2 * SETS) as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[times.len() / 2] * 10.0).round() / 10.0)
}

/// The speed of a copy, counting the bytes read and the bytes written.
pub fn copy_bytes_per_us(device: &Device) -> Result<f64> {
    const LEN: usize = 1 << 27;
    let make = |seed| random::<f32>(device, &[LEN], seed);
    let sources: Vec<Tensor<f32>> = (0..SETS).map(make).collect::<Result<_>>()?;
    let mut targets: Vec<Tensor<f32>> = (0..SETS).map(make).collect::<Result<_>>()?;
    let copy = op("copy")?;
    let time = replay_us(device, REPLAYS, |set| {
        let arguments = copy.arguments().tensor("x", &sources[set]);
        Ok(arguments
            .call::<Tensor<f32>>()?
            .run_into(&mut targets[set])?)
    })?;
    Ok((2 * LEN * size_of::<f32>()) as f64 / time)
}
