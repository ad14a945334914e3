//! Timing candle and opforge on the same work.

use std::time::Instant;

use candle_core::{Device, Result, Tensor, bail};

/// The result of a first call, and the median milliseconds of the later ones.
fn time(device: &Device, work: &dyn Fn() -> Result<Tensor>) -> Result<(Tensor, f64)> {
    // A GPU runs calls one behind the other, as in a model, so that a wait is not charged to each.
    let (first, calls) = (work()?, if device.is_cpu() { 1 } else { 16 });
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.len() < 3 || times.len() < 50 && began.elapsed().as_secs_f64() < 0.5 {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| work().map(drop))?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e3 / f64::from(calls));
    }
    times.sort_by(f64::total_cmp);
    Ok((first, times[times.len() / 2]))
}

/// Prints both times, if the results agree within `tolerance` of the largest element.
pub fn row(
    name: &str,
    device: &Device,
    tolerance: f32,
    candle: &dyn Fn() -> Result<Tensor>,
    ours: &dyn Fn() -> Result<Tensor>,
) -> Result<()> {
    let ((expected, theirs), (found, ours)) = (time(device, candle)?, time(device, ours)?);
    let largest = |tensor: Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
    let error = largest((found.to_dtype(expected.dtype())? - &expected)?)? / largest(expected)?;
    if error.is_nan() || error > tolerance {
        bail!("{name}: the results differ by {error} of the largest element");
    }
    println!(
        "| {name} | {theirs:.4} | {ours:.4} | {:.2}× |",
        theirs / ours
    );
    Ok(())
}
