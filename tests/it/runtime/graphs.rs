//! Capture into CUDA graphs.

use opforge::cudarc::driver::CudaGraph;
use opforge::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use opforge::{Device, Result, Tensor};

use super::subjects::{lookup, scale};
use super::{assert_refused, bits, counting, own_stream, ragged};

fn capture<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(CudaGraph, T)> {
    let stream = device.stream().unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let result = work();
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    Ok((graph.unwrap(), result?))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_equals_the_plain_call_and_memory_works_afterwards() -> Result<()> {
    let device = own_stream()?;
    let table = counting(&device, &[7, 40])?;
    let ids = Tensor::from_slice(
        &device,
        &(0..500).map(|at| at % 7).collect::<Vec<i32>>(),
        &[500],
    )?;
    let mut columns = ragged(&device, &[40, 500])?;
    // A strided input, a temporary, scratch memory and a result that outlives the capture.
    let step = |columns: &Tensor<f32>| {
        let rows = scale(&columns.view().permute(&[1, 0])?, 2.0)?;
        lookup::vjp(&table, &ids, &rows).table.run()
    };
    step(&columns)?;
    let (graph, gradient) = capture(&device, || step(&columns))?;
    for round in 1..4 {
        let values: Vec<_> = (0..20_000).map(|at| ((at * round) as f32).cos()).collect();
        columns.copy_from_slice(&values)?;
        graph.launch()?;
        assert_eq!(bits(&gradient)?, bits(&step(&columns)?)?);
    }
    drop(graph);
    drop((gradient, columns));
    assert_eq!(scale(&counting(&device, &[2])?, 2.0)?.to_vec()?, [0.0, 2.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_survives_what_it_refuses() -> Result<()> {
    let device = own_stream()?;
    let (x, older) = (counting(&device, &[3])?, counting(&device, &[5])?);
    scale::call(&x, 2.0).compile()?;
    let (graph, doubled) = capture(&device, || {
        assert_refused(scale(&older, 2.0), &["scale", "before the capture"]);
        assert_refused(x.to_vec(), &["captured"]);
        assert_refused(counting(&device, &[1]), &["captured"]);
        assert_refused(device.synchronize(), &["captured"]);
        drop(older);
        scale(&x, 2.0)
    })?;
    graph.launch()?;
    assert_eq!(doubled.to_vec()?, [0.0, 2.0, 4.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_graph_may_be_dropped_without_a_launch() -> Result<()> {
    let device = own_stream()?;
    let x = counting(&device, &[3])?;
    scale(&x, 2.0)?;
    drop(capture(&device, || scale(&x, 2.0))?);
    assert_eq!(scale(&x, 3.0)?.to_vec()?, [0.0, 3.0, 6.0]);
    Ok(())
}
