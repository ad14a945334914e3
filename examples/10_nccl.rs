//! Averages a gradient over every GPU of the machine with NCCL, one process for each.
//!
//! The all-reduce is queued on the same stream as the op, so nothing waits in between. This needs
//! `libnccl.so` on the loader path.

use std::error::Error;
use std::ffi::c_char;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use cudarc::driver::CudaContext;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, ReduceOp};
use opforge::{Device, Tensor, ViewMut, op};

#[op]
fn correlate<T: Float>(x: [T; [L]], taps: [T; [K]]) -> [T; [L - K + 1]] {
    |i| sum(0..K, |k| taps[[k]] * x[[i + k]])
}

fn nccl(error: NcclError) -> String {
    format!("NCCL: {:?}", error.0)
}

fn work(rank: usize, ranks: usize, id: Id) -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(rank)?;
    let stream = device.stream().ok_or("a GPU has a stream")?;
    let comm = Comm::from_rank(stream.clone(), rank, ranks, id).map_err(nccl)?;

    // Each rank has data of its own, and so a gradient of its own: (rank + 1) × [3, 5].
    let x = Tensor::from_slice(
        &device,
        &[1.0, 2.0, 3.0].map(|x| x * (rank + 1) as f32),
        &[3],
    )?;
    let ones = Tensor::from_slice(&device, &[1.0; 2], &[2])?;
    let mut gradient = stream.alloc_zeros::<f32>(2)?;
    let of_taps = correlate::vjp(&x, &ones, &ones).taps;
    of_taps.run_into(&mut ViewMut::from_cuda(&device, &mut gradient, &[2])?)?;
    comm.all_reduce_in_place(&mut gradient, &ReduceOp::Avg)
        .map_err(nccl)?;

    let mean = stream.clone_dtoh(&gradient)?;
    device.synchronize()?;
    println!("rank {rank} of {ranks}: the mean gradient is {mean:?}");
    let expected = [3.0, 5.0].map(|sum| sum * (ranks + 1) as f32 / 2.0);
    assert!(
        mean.iter()
            .zip(expected)
            .all(|(mean, expected)| (mean - expected).abs() < 1e-4)
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc panics where a library is missing; these give errors instead.
    Device::cuda(0)?;
    // SAFETY: NCCL's initialisers have no preconditions.
    if !unsafe { cudarc::nccl::sys::is_culib_present() } {
        return Err(
            "libnccl.so is not on the loader path; a link of that name to libnccl.so.2 will do"
                .into(),
        );
    }
    let ranks = CudaContext::device_count()? as usize;

    if let Some(rank) = std::env::args().nth(1) {
        let mut id = [0_u8; 128];
        std::io::stdin().read_exact(&mut id)?;
        return work(
            rank.parse()?,
            ranks,
            Id::uninit(id.map(|byte| byte as c_char)),
        );
    }

    // This process is rank 0. It starts the others, and gives each the communicator's id.
    let id = Id::new().map_err(nccl)?;
    let mut others = Vec::new();
    for rank in 1..ranks {
        let mut command = Command::new(std::env::current_exe()?);
        let mut other = command
            .arg(rank.to_string())
            .stdin(Stdio::piped())
            .spawn()?;
        let mut pipe = other.stdin.take().ok_or("stdin was piped")?;
        pipe.write_all(&id.internal().map(|byte| byte as u8))?;
        others.push(other);
    }
    work(0, ranks, id)?;
    for mut other in others {
        assert!(other.wait()?.success());
    }
    Ok(())
}
