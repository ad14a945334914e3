//! Threads, streams and devices, and memory that is the caller's.

use std::thread;

use opforge::{Device, Result, View, ViewMut};

use super::child::{Child, answer};
use super::subjects::{conv, nearest, scale};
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
    // The drop on the other thread waits for the whole context, which would end others' captures.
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
