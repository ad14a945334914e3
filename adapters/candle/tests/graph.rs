//! What candle's graph keeps alive, what it locks, and its higher derivatives.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor, Var};
use opforge::op;
use opforge_candle::apply;

const CPU: &Device = &Device::Cpu;
/// Nothing but a weight has the bytes of a square of this many `f32`s.
const WIDTH: usize = 67;

/// Counts the live allocations of a weight's size.
struct Counting;

static WEIGHTS: AtomicIsize = AtomicIsize::new(0);
static MOST_WEIGHTS: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() == 4 * WIDTH * WIDTH {
            MOST_WEIGHTS.fetch_max(WEIGHTS.fetch_add(1, Relaxed) + 1, Relaxed);
        }
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if layout.size() == 4 * WIDTH * WIDTH {
            WEIGHTS.fetch_sub(1, Relaxed);
        }
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[op]
fn cell(h: [f32; [D]], w: [f32; [D, D]]) -> [f32; [D]] {
    |i| sum(0..D, |j| w[[i, j]] * h[[j]]).tanh()
}

#[op]
fn cube(x: [f64; [L]]) -> [f64; [L]] {
    |i| x[[i]].powi(3)
}

#[op]
fn product(x: [f64; [L]], y: [f64; [L]]) -> [f64; [L]] {
    |i| x[[i]] * y[[i]]
}

/// The centred input, a running mean, and how many inputs are positive.
#[op]
fn centre(x: [f64; [L]], mean: [f64; [1]]) -> ([f64; [L]], [f64; [1]], [f64; [1]]) {
    let now = sum(0..L, |k| x[[k]]) / L as real;
    (
        |i| x[[i]] - now,
        |i| detach(0.5 * mean[[i]] + 0.5 * now),
        |i| sum(0..L, |k| if x[[k]] > mean[[i]] { 1.0 } else { 0.0 }),
    )
}

#[op]
fn truncated(state: [f64; [L]], w: [f64; [L]]) -> [f64; [L]] {
    |i| detach(state[[i]]) * w[[i]]
}

fn slope(of: &Tensor, by: &Var) -> Result<Tensor> {
    Ok(of.backward()?.remove(by).unwrap())
}

fn value(tensor: &Tensor) -> Result<f64> {
    tensor.sum_all()?.to_dtype(DType::F64)?.to_scalar()
}

#[test]
fn a_weight_used_at_every_step_has_one_gradient() -> Result<()> {
    let ramp = Tensor::arange(0.0_f32, (WIDTH * WIDTH) as f32, CPU)?;
    let w = Var::from_tensor(&((ramp.sin()? + 0.5)? / 30.0)?.reshape((WIDTH, WIDTH))?)?;
    let start = Tensor::ones(WIDTH, DType::F32, CPU)?;
    // The gradient, and the most tensors of its size that were alive at once.
    let unroll = |weight: &Tensor, steps: usize| {
        let before = WEIGHTS.load(Relaxed);
        MOST_WEIGHTS.store(before, Relaxed);
        let chain = |start| (0..steps).try_fold(start, |h, _| apply::<cell>((&h, weight)));
        // With two chains, no use is sure to be the last that the backward pass meets.
        let ends = (chain(start.clone())? + chain((&start * 2.0)?)?)?;
        Result::Ok((slope(&ends, &w)?, MOST_WEIGHTS.load(Relaxed) - before))
    };
    for weight in [w.as_tensor().clone(), w.t()?] {
        let ((ours, few), (_, many)) = (unroll(&weight, 4)?, unroll(&weight, 40)?);
        assert!(many <= few + 1 && many <= 12, "{few} and {many} tensors");

        let step = |h: Tensor, _| weight.matmul(&h)?.tanh();
        let chain = |start: Tensor| (0..4).try_fold(start.unsqueeze(1)?, step);
        let candles = slope(&(chain(start.clone())? + chain((&start * 2.0)?)?)?, &w)?;
        let error = value(&(ours - &candles)?.abs()?)?;
        assert!(error < 1e-4 * value(&candles.abs()?)?, "{error}");
    }
    Ok(())
}

#[test]
fn an_output_that_takes_no_gradient_is_untracked() -> Result<()> {
    let x = Var::new(&[1.0_f64, 3.0], CPU)?;
    let mean = Var::new(&[0.0_f64], CPU)?;
    let (centred, running, count) = apply::<centre>((x.as_tensor(), mean.as_tensor()))?;
    assert_eq!((value(&running)?, value(&count)?), (1.0, 2.0));
    assert!(!running.track_op() && !count.track_op());
    assert_eq!(slope(&centred.sqr()?, &x)?.to_vec1::<f64>()?, [-2.0, 2.0]);
    Ok(())
}

#[test]
fn a_detached_input_does_not_keep_its_history() -> Result<()> {
    let w = Var::new(&[2.0_f64], CPU)?;
    let step = |state: Tensor, _| apply::<truncated>((&state, w.as_tensor()));
    let state = (0..10).try_fold(Tensor::new(&[1.0_f64], CPU)?, step)?;
    assert!(state.sorted_nodes().len() <= 3);
    assert_eq!(value(&slope(&state, &w)?)?, 512.0);
    Ok(())
}

#[test]
fn an_empty_variable_still_has_a_gradient() -> Result<()> {
    let x = Var::zeros(0, DType::F64, CPU)?;
    assert_eq!(slope(&apply::<cube>((x.as_tensor(),))?, &x)?.dims(), [0]);
    Ok(())
}

#[test]
fn a_variable_of_many_calls_is_differentiated_again() -> Result<()> {
    let (x, y) = (Var::new(&[2.0_f64], CPU)?, Var::new(&[5.0_f64], CPU)?);
    let (a, b) = (x.as_tensor(), y.as_tensor());
    // 4 (x³ + x y), in which every cotangent is a constant.
    let terms = (0..4).map(|_| apply::<cube>((a,))? + apply::<product>((a, b))?);
    let total = Tensor::cat(&terms.collect::<Result<Vec<_>>>()?, 0)?;
    let _unused = apply::<cube>((a,))?;
    for _ in 0..2 {
        let first = slope(&total, &x)?;
        assert_eq!(value(&first)?, 68.0);
        assert_eq!(value(&slope(&first, &y)?)?, 4.0);
        let second = slope(&first, &x)?;
        assert_eq!(value(&second)?, 48.0);
        assert_eq!(value(&slope(&second, &x)?)?, 24.0);
    }
    Ok(())
}

#[test]
fn a_chain_is_differentiated_twice_if_candle_keeps_its_cotangents() -> Result<()> {
    const KEEP: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    let x = Var::new(&[1.0_f64], CPU)?;
    let ninth = apply::<cube>((&apply::<cube>((x.as_tensor(),))?,))?;
    let tenth = apply::<product>((&ninth, x.as_tensor()))?;
    let second = |y| value(&slope(&slope(y, &x)?, &x)?);
    if std::env::var_os(KEEP).is_some() {
        assert_eq!((second(&ninth)?, second(&tenth)?), (72.0, 90.0));
        return Ok(());
    }
    assert_eq!(second(&ninth)?, 18.0);
    let name = thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe()?);
    let output = child.args([&name, "--exact"]).env(KEEP, "1").output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains(" 1 passed"), "{printed}");
    Ok(())
}

#[test]
fn a_storage_is_locked_once_while_another_thread_sets_it() -> Result<()> {
    const ROUNDS: usize = 300;
    let x = Var::new(&[1.0_f64, 1.0], CPU)?;
    let (setter, ones) = (x.clone(), x.ones_like()?);
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = Arc::clone(&stop);
    thread::spawn(move || {
        while !stopped.load(Relaxed) {
            setter.set(&ones).unwrap();
        }
    });
    let (sender, progress) = mpsc::channel();
    thread::spawn(move || {
        for _ in 0..ROUNDS {
            let halves = (x.narrow(0, 0, 1)?, x.narrow(0, 1, 1)?);
            let results = [
                apply::<cube>((x.as_tensor(),))?,
                apply::<product>((x.as_tensor(), x.as_tensor()))?,
                apply::<product>((&halves.0, &halves.1))?,
            ];
            _ = sender.send(value(&Tensor::cat(&results, 0)?)?);
        }
        Result::Ok(())
    });
    for _ in 0..ROUNDS {
        assert_eq!(progress.recv_timeout(Duration::from_secs(30)), Ok(5.0));
    }
    stop.store(true, Relaxed);
    Ok(())
}
