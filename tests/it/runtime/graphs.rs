//! Capture into CUDA graphs.

use std::thread;

use opforge::__private::Tune;
use opforge::cudarc::driver::sys::CUgraphInstantiate_flags;
use opforge::cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use opforge::cudarc::driver::{CudaContext, CudaGraph, result};
use opforge::{Counters, Device, Result, Tensor, View};

use super::child::alone;
use super::subjects::{at_squares, lookup, quotient, scale};
use super::{assert_refused, bits, counting, own_stream, ragged};

const MODES: [CUstreamCaptureMode; 3] = [
    CU_STREAM_CAPTURE_MODE_GLOBAL,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    CU_STREAM_CAPTURE_MODE_RELAXED,
];

fn capture<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(CudaGraph, T)> {
    capture_in(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, device, work)
}

fn capture_in<T>(
    mode: CUstreamCaptureMode,
    device: &Device,
    work: impl FnOnce() -> Result<T>,
) -> Result<(CudaGraph, T)> {
    let stream = device.stream().unwrap();
    stream.begin_capture(mode)?;
    let result = work();
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    Ok((graph.unwrap(), result?))
}

/// Does `work` after a captured call, and checks the replay.
fn amid_a_capture(
    mode: CUstreamCaptureMode,
    device: &Device,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let x = counting(device, &[3])?;
    scale(&x, 2.0)?;
    let (graph, y) = capture_in(mode, device, || {
        let doubled = scale(&x, 2.0)?;
        work()?;
        Ok(doubled)
    })?;
    graph.launch()?;
    assert_eq!(y.to_vec()?, [0.0, 2.0, 4.0]);
    Ok(())
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// A first call for each `len`, whose plan has a table.
fn check_a_gradient(device: &Device, len: usize) -> Result<()> {
    let (x, on_cpu) = (counting(device, &[len])?, counting(&Device::cpu(), &[len])?);
    let call = at_squares::vjp(&x, &x).x;
    assert!(!call.plan(None)?.tables.is_empty());
    let expected = at_squares::vjp(&on_cpu, &on_cpu).x.run()?;
    assert_eq!(call.run()?.to_vec()?, expected.to_vec()?);
    Ok(())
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

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_survives_drops_on_any_thread() {
    alone(|| {
        let device = own_stream()?;
        let context = device.stream().unwrap().context();
        for mode in MODES {
            // Each tensor is the last thing to hold its device.
            let tensors = || {
                let per_thread =
                    || counting(&Device::from_stream(context.per_thread_stream())?, &[9]);
                Ok([
                    counting(&own_stream()?, &[9])?,
                    on_another_thread(per_thread)?,
                    counting(&device, &[9])?,
                ])
            };
            let (here, there): (Result<_>, Result<_>) = (tensors(), tensors());
            let (here, there) = (here?, there?);
            amid_a_capture(mode, &device, || {
                drop(here);
                on_another_thread(|| drop(there));
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_survives_first_calls_on_other_streams() {
    alone(|| {
        let device = Device::from_stream(CudaContext::new(0)?.new_stream()?)?;
        for (mode, len) in MODES.into_iter().zip([11, 13, 17]) {
            amid_a_capture(mode, &device, || {
                on_another_thread(|| check_a_gradient(&Device::cuda(0)?, len))?;
                check_a_gradient(&own_stream()?, len + 10)
            })?;
        }
        Ok(())
    });
}

/// Leaves kernels and a table that only old plans hold, and gives the work that evicts those.
fn crowd(device: &Device) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
    const KERNELS: usize = 2048 + 16;
    const PLANS: usize = 4096;
    check_a_gradient(device, 11)?;
    let before = Counters::read().memory_hits;
    let x = counting(device, &[4 * KERNELS + 4])?;
    let compile = |first: usize| {
        (first..KERNELS).step_by(16).try_for_each(|at| {
            let part = x.view().narrow(0, 0, 4 * at + 1)?;
            scale::call(&part, 2.0).generic(Some(false)).compile()
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..16)
            .map(|first| scope.spawn(move || compile(first)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    assert!(Counters::read().memory_hits - before < 16);
    Ok(|| {
        let x = counting(&Device::cpu(), &[PLANS])?;
        (0..PLANS).try_for_each(|len| scale::call(&x.view().narrow(0, 0, len)?, 2.0).compile())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_and_the_current_context_survive_evictions() {
    alone(|| {
        let device = own_stream()?;
        let evict = crowd(&device)?;
        let other = CudaContext::new_non_primary(0, 0)?;
        amid_a_capture(CU_STREAM_CAPTURE_MODE_GLOBAL, &device, || {
            on_another_thread(|| {
                other.bind_to_thread()?;
                evict()?;
                assert_eq!(result::ctx::get_current()?, Some(other.cu_ctx()));
                Ok(())
            })
        })?;
        check_a_gradient(&device, 11)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_refuses_the_calls_of_a_second_thread() -> Result<()> {
    let device = own_stream()?;
    let x = counting(&device, &[3])?;
    let round = || {
        amid_a_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, &device, || {
            let refusal = ["another thread", "captur"];
            assert_refused(on_another_thread(|| scale(&x, 5.0)), &refusal);
            assert_refused(
                on_another_thread(|| Tensor::<f32>::zeros(&device, &[1])),
                &refusal,
            );
            Ok(())
        })
    };
    round()?;
    // Neither the capture nor its thread is remembered.
    on_another_thread(round)?;
    assert_eq!(scale(&x, 5.0)?.to_vec()?, [0.0, 5.0, 10.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_result_of_one_graph_may_be_dropped_in_the_capture_of_another() -> Result<()> {
    let device = own_stream()?;
    let x = counting(&device, &[3])?;
    scale(&x, 2.0)?;
    for launched in [true, false] {
        let (first, older) = capture(&device, || scale(&x, 2.0))?;
        if launched {
            first.launch()?;
        }
        let (second, newer) = capture(&device, || {
            drop(older);
            scale(&x, 3.0)
        })?;
        for _ in 0..3 {
            second.launch()?;
            assert_eq!(newer.to_vec()?, [0.0, 3.0, 6.0]);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_reports_its_faults() -> Result<()> {
    // A new stream often has the handle of the one before, and must not inherit its fault.
    for _ in 0..8 {
        let device = own_stream()?;
        let mut ints = Tensor::from_slice(&device, &[1, 2], &[2])?;
        quotient::call(&ints, &ints).compile()?;
        let (graph, _result) = capture(&device, || quotient(&ints, &ints))?;
        graph.launch()?;
        device.synchronize()?;
        ints.copy_from_slice(&[0, 2])?;
        graph.launch()?;
        assert_refused(device.synchronize(), &["quotient"]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_of_a_framework_takes_first_calls_from_any_thread() {
    alone(|| {
        let context = CudaContext::new(0)?;
        // SAFETY: each slice is used on one stream.
        unsafe { context.disable_event_tracking() };
        for (mode, len) in MODES.into_iter().zip([11, 13, 17]) {
            let stream = context.new_stream()?;
            let on_cpu = counting(&Device::cpu(), &[len])?;
            let x = stream.clone_htod(&on_cpu.to_vec()?)?;
            let zeros = stream.alloc_zeros::<i32>(len)?;
            let device = || Device::from_framework_stream(stream.clone());
            stream.begin_capture(mode)?;
            // In the first round, this is opforge's first sight of the context.
            let ours = device()?;
            let (x, zeros) = (
                View::from_cuda(&ours, &x, &[len])?,
                View::from_cuda(&ours, &zeros, &[len])?,
            );
            let doubled = scale(&x, 2.0)?;
            let gradient = on_another_thread(|| at_squares::vjp(&x, &doubled).x.run())?;
            quotient(&zeros, &zeros)?;
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            let graph = stream.end_capture(flags)?.unwrap();
            graph.launch()?;
            assert!(
                device()?
                    .take_fault()
                    .unwrap()
                    .to_string()
                    .contains("quotient")
            );
            let expected = at_squares::vjp(&on_cpu, &scale(&on_cpu, 2.0)?).x.run()?;
            assert_eq!(gradient.to_vec()?, expected.to_vec()?);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_works_after_a_capture_that_its_caller_ruined() -> Result<()> {
    let device = own_stream()?;
    let x = counting(&device, &[3])?;
    let older = scale(&x, 2.0)?;
    let ruined = capture(&device, || {
        let doubled = scale(&x, 2.0)?;
        assert!(device.stream().unwrap().synchronize().is_err());
        assert!(scale(&x, 2.0).is_err());
        drop((older, doubled));
        Ok(())
    });
    assert!(ruined.is_err());
    assert_eq!(scale(&x, 3.0)?.to_vec()?, [0.0, 3.0, 6.0]);
    amid_a_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, &device, || Ok(()))
}
