//! Ops on your own cudarc stream and memory, captured into a CUDA graph. This needs a GPU.

use opforge::cudarc::driver::CudaContext;
use opforge::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use opforge::{Device, View, ViewMut, op};

#[op]
fn row_sums<T: Float>(x: [T; [R, D]]) -> [T; [R]] {
    |r| sum(0..D, |d| x[[r, d]])
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics where there is no driver; this gives an error instead.
    Device::cuda(0)?;

    let context = CudaContext::new(0)?;
    // SAFETY: all work is on one stream. A capture cannot wait for events from outside it.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let device = Device::from_stream(stream.clone())?;
    let mut x = stream.clone_htod(&[1.0_f32, 2.0, 3.0, 4.0])?;
    let mut sums = stream.alloc_zeros::<f32>(2)?;

    let mut sum_columns = || {
        let columns = View::from_cuda(&device, &x, &[2, 2])?.permute(&[1, 0])?;
        row_sums::call(&columns).run_into(&mut ViewMut::from_cuda(&device, &mut sums, &[2])?)
    };
    // Only a warm call can be captured, so make it once before.
    sum_columns()?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    sum_columns()?;
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.ok_or("nothing was captured")?;

    stream.memcpy_htod(&[10.0_f32, 20.0, 30.0, 40.0], &mut x)?;
    graph.launch()?;
    let replayed = stream.clone_dtoh(&sums)?;
    device.synchronize()?;
    println!("column sums from the graph: {replayed:?}");
    assert_eq!(replayed, [40.0, 60.0]);
    Ok(())
}
