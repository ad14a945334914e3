//! Threads, streams and devices, and memory that is the caller's.

use std::sync::Arc;
use std::thread;

use opforge::cudarc::driver::{CudaContext, sys};
use opforge::{Counters, Device, Result, Tensor, View, ViewMut, ops};

use super::child::{Child, alone, answer};
use super::subjects::{conv, nearest, quotient, scale};
use super::{assert_refused, counting, own_stream};

on_both_devices! {
    fn one_thread_compiles_and_another_runs_and_drops(device) {
        let img = counting(device, &[1, 1, 1, 2])?;
        thread::scope(|scope| scope.spawn(|| nearest::call(&img, 3).compile()).join().unwrap())?;
        let out = thread::spawn(move || nearest(&img, 3)).join().unwrap()?;
        assert_eq!(out.to_vec()?, [0.0, 0.0, 0.0, 1.0, 1.0, 1.0].repeat(3));
        thread::spawn(move || drop(out)).join().unwrap();
        device.synchronize()
    }

    fn many_threads_share_a_device(device) {
        let x = counting(device, &[5])?;
        let work = |by: f32| {
            for round in 0..50 {
                let out = scale(&scale(&x, by)?, round as f32)?;
                assert_eq!(out.to_vec()?[4], 4.0 * by * round as f32);
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (1..=8).map(|by| scope.spawn(move || work(by as f32))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_cpu_tensors_cannot_meet() -> Result<()> {
    let img = counting(&Device::cuda(0)?, &[1, 1, 2, 2])?;
    let mut filters = img.to_device(&Device::cpu())?;
    assert_refused(
        conv(&img, &filters),
        &["conv", "`img`", "cuda:0", "`filters`", "cpu"],
    );
    assert_refused(
        scale::call(&img, 2.0).run_into(&mut filters),
        &["scale", "cuda:0", "cpu"],
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_streams_are_devices_of_their_own() -> Result<()> {
    let (first, second) = (own_stream()?, own_stream()?);
    assert_eq!(Device::cuda(0)?, Device::best()?);
    assert_eq!(Device::from_stream(first.stream().unwrap().clone())?, first);
    let (img, filters) = (
        counting(&first, &[1, 1, 2, 2])?,
        counting(&second, &[1, 1, 2, 2])?,
    );
    assert_refused(
        conv(&img, &filters),
        &[&format!("{first:?}"), &format!("{second:?}")],
    );
    let memory = first.stream().unwrap().alloc_zeros::<f32>(4)?;
    assert_refused(View::from_cuda(&second, &memory, &[4]), &["stream"]);
    assert_refused(
        View::from_cuda(&Device::cpu(), &memory, &[4]),
        &["cuda:0", "cpu"],
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_per_thread_stream_is_refused_on_other_threads() {
    let child = Child::doing(|_| {
        let shared = Device::cuda(0)?;
        let device = Device::from_stream(shared.stream().unwrap().context().per_thread_stream())?;
        let x = scale(&counting(&device, &[2])?, 2.0)?;
        assert_eq!(x.to_vec()?, [0.0, 2.0]);
        let refusal = thread::spawn(move || scale(&x, 2.0).unwrap_err()).join();
        device.synchronize()?;
        Ok(refusal.unwrap().to_string())
    });
    assert!(answer(child.command("")).contains("another thread"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_of_the_caller_is_ordered_by_its_events() -> Result<()> {
    const LEN: usize = 1 << 22;
    let device = own_stream()?;
    let stream = device.stream().unwrap();
    let other = stream.context().new_stream()?;
    let (mut x, mut y) = (
        stream.alloc_zeros::<f32>(LEN)?,
        stream.alloc_zeros::<f32>(LEN)?,
    );
    for round in 1..4 {
        other.memcpy_htod(&vec![round as f32; LEN], &mut x)?;
        let input = View::from_cuda(&device, &x, &[LEN])?;
        scale::call(&input, 2.0).run_into(&mut ViewMut::from_cuda(&device, &mut y, &[LEN])?)?;
        assert!(other.clone_dtoh(&y)? == vec![2.0 * round as f32; LEN]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_of_another_context_object_is_ordered_by_its_events() {
    const LEN: usize = 1 << 26;
    alone(|| {
        // Both objects have the one default stream, but only the second tracks events.
        let device = Device::from_stream(CudaContext::new(0)?.default_stream())?;
        let context = CudaContext::new(0)?;
        let (stream, other) = (context.default_stream(), context.new_stream()?);
        let x = stream.clone_htod(&vec![1.0_f32; LEN])?;
        let mut y = stream.alloc_zeros::<f32>(LEN)?;
        for _ in 0..200 {
            let input = View::from_cuda(&device, &x, &[LEN])?;
            scale::call(&input, 1.0).add_into(&mut ViewMut::from_cuda(&device, &mut y, &[LEN])?)?;
        }
        assert_eq!(other.clone_dtoh(&y.slice(LEN - 1..))?, [200.0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_fault_lasts_as_long_as_its_stream_and_plans_outlast_both() {
    alone(|| {
        let context = CudaContext::new(0)?;
        let fault_on = |stream: Arc<_>| {
            let device = || Device::from_stream(Arc::clone(&stream));
            device()?.synchronize()?;
            let ints = Tensor::from_slice(&device()?, &[0, 1], &[2])?;
            quotient(&ints, &ints)?;
            drop(ints);
            assert_refused(device()?.synchronize(), &["quotient"]);
            assert_eq!(Arc::strong_count(&stream), 1);
            Ok::<_, opforge::Error>(())
        };
        // A new stream often has the handle of the one before.
        for _ in 0..20 {
            fault_on(context.new_stream()?)?;
            let on_a_thread = || fault_on(context.per_thread_stream());
            thread::scope(|scope| scope.spawn(on_a_thread).join().unwrap())?;
        }
        assert_eq!(Counters::read().plans, 1);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_slice_too_small_for_a_cluster_still_sums_long_rows() {
    alone(|| {
        let whole = CudaContext::new(0)?;
        let gpu = whole.cu_device();
        // SAFETY: every pointer is to a live value of its type, for which zeros are valid. The
        // green context is never destroyed, and opforge keeps the object that stands for it.
        let slice = unsafe {
            let [mut all, mut part, mut rest]: [sys::CUdevResource; 3] = std::mem::zeroed();
            let (mut description, mut green, mut context) = std::mem::zeroed();
            let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
            sys::cuDeviceGetDevResource(gpu, &mut all, kind).result()?;
            // One group of two multiprocessors, without regard for clusters.
            sys::cuDevSmResourceSplitByCount(&mut part, &mut 1, &all, &mut rest, 1, 2).result()?;
            sys::cuDevResourceGenerateDesc(&mut description, &mut part, 1).result()?;
            sys::cuGreenCtxCreate(&mut green, description, gpu, 1).result()?;
            sys::cuCtxFromGreenCtx(&mut context, green).result()?;
            CudaContext::from_raw_context(0, gpu, context)?
        };
        let device = Device::from_stream(slice.new_stream()?)?;
        let x = Tensor::<f32>::zeros(&device, &[64, 1 << 16])?;
        assert!(ops::softmax(&x, 1)?.to_vec()? == vec![0.5_f32.powi(16); 1 << 22]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_streams_of_a_framework_may_be_null_or_go_before_their_devices() {
    alone(|| {
        let context = CudaContext::new(0)?;
        let mut devices = Vec::new();
        for round in 0..6 {
            let stream = match round % 3 {
                0 => context.default_stream(),
                _ => context.new_stream()?,
            };
            // SAFETY: once the stream has gone, the device is only dropped.
            let borrowed = unsafe { context.wrap_borrowed_stream(stream.cu_stream()) };
            let device = Device::from_framework_stream(borrowed)?;
            let call = || {
                let ints = Tensor::from_slice(&device, &[3, 4], &[2])?;
                quotient(&ints, &ints)?.to_vec()
            };
            assert_eq!(
                thread::scope(|scope| scope.spawn(call).join().unwrap())?,
                [1, 1]
            );
            devices.push(device);
        }
        assert_eq!(Counters::read().plans, 1);
        Ok(())
    });
}
