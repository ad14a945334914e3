//! Many sizes must not cause many compiles. Each test has an op of its own, and so its own history.

use std::collections::HashSet;

use opforge::__private::Tune;
use opforge::{Call, Counters, Device, Result, Tensor, View, op};

use super::child::{Child, answer};
use super::subjects::{conv, unfold3x3};
use super::{assert_refused, bits, counting, own_stream, ragged};

/// The distinct kernel sources of the calls so far: each would be one compile.
#[derive(Default)]
struct Sources(HashSet<String>);

impl Sources {
    fn add<O>(&mut self, call: Call<O>) -> Result<()> {
        let launches = call.plan(None)?.launches;
        assert!(!launches.is_empty());
        self.0
            .extend(launches.into_iter().map(|launch| launch.source));
        Ok(())
    }
}

/// Planning is slow without optimisation, so there only the first sizes are tried.
const SIZES: usize = if cfg!(debug_assertions) { 100 } else { 1000 };

#[op]
fn leaky(x: [f32; [L]], slope: f32) -> [f32; [L]] {
    |i| if x[[i]] > 0.0 { x[[i]] } else { slope * x[[i]] }
}

#[test]
fn many_lengths_and_slopes() -> Result<()> {
    let (values, mut sources) = ([0.0; 1000], Sources::default());
    for len in (0..SIZES).map(|at| 1 + at * 383 % 1000) {
        let x = View::from_slice(&values[..len], &[len])?;
        sources.add(leaky::call(&x, 1.0 / len as f32))?;
    }
    assert!(sources.0.len() <= 40, "{} kernels", sources.0.len());
    Ok(())
}

#[op]
fn patches(img: [f32; [N, C, H, W]]) -> [f32; [N, C * 9, H * W]] {
    unfold3x3(img)
}

/// Every pair from 40 heights and 25 widths, shuffled.
fn image_sizes() -> impl Iterator<Item = [usize; 4]> {
    (0..SIZES)
        .map(|at| at * 383 % 1000)
        .map(|at| [1, 3, 100 + 7 * (at / 25), 120 + 11 * (at % 25)])
}

#[test]
fn many_image_sizes() -> Result<()> {
    let (values, mut sources) = (vec![0.0; 1 << 19], Sources::default());
    for shape in image_sizes() {
        let img = View::from_slice(&values[..shape.iter().product()], &shape)?;
        sources.add(patches::call(&img))?;
    }
    assert!(sources.0.len() <= 40, "{} kernels", sources.0.len());
    Ok(())
}

#[op(dynamic(L, shift))]
fn roll(x: [f32; [L]], shift: i64) -> [f32; [L]] {
    |i| x[[(i - shift) % L]]
}

#[test]
fn dynamic_sizes_share_kernels_from_the_start() -> Result<()> {
    let mut sources = Sources::default();
    for step in 0..12 {
        let x = Tensor::zeros(&Device::cpu(), &[10_001 + 2 * step])?;
        sources.add(roll::call(&x, step as i64))?;
    }
    assert!(sources.0.len() <= 2, "{} kernels", sources.0.len());
    Ok(())
}

#[test]
fn a_dynamic_integer_needs_one_plan() {
    let child = Child::doing(|_| {
        let x = counting(&Device::cpu(), &[7])?;
        for shift in 0..100 {
            assert_eq!(roll(&x, shift)?.to_vec()?[shift as usize % 7], 0.0);
        }
        let counters = Counters::read();
        Ok(format!(
            "{} planned, {} warm",
            counters.plans, counters.warm_calls
        ))
    });
    assert_eq!(answer(child.command("")), "1 planned, 99 warm");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_compiles_for_many_image_sizes() {
    let child = Child::doing(|_| {
        let pixels = counting(&Device::cuda(0)?, &[1 << 19])?;
        for shape in image_sizes() {
            let len = shape.iter().product();
            let cols = patches(&pixels.view().narrow(0, 0, len)?.reshape(&shape)?)?;
            // The middle tap of the last window is the last pixel.
            let last = cols.view().narrow(1, 22, 1)?.narrow(2, len / 3 - 1, 1)?;
            assert_eq!(last.to_vec()?, [(len - 1) as f32], "{shape:?}");
        }
        Ok(Counters::read().compiles.to_string())
    });
    let mut command = child.command("");
    command.env("OPFORGE_CACHE_MB", "0");
    let compiles: usize = answer(command).parse().unwrap();
    assert!((1..=40).contains(&compiles), "{compiles} compiles");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_threads_that_ask_at_once_cause_one_compile() {
    let child = Child::doing(|_| {
        let start = std::sync::Barrier::new(8);
        let work = || {
            let x = counting(&own_stream().unwrap(), &[64]).unwrap();
            start.wait();
            assert_eq!(leaky(&x, 0.5).unwrap().to_vec().unwrap()[63], 63.0);
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(work))));
        Ok(Counters::read().compiles.to_string())
    });
    let mut command = child.command("");
    command.env("OPFORGE_CACHE_MB", "0");
    assert_eq!(answer(command), "1");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sizes_at_launch_give_the_same_bits() -> Result<()> {
    let device = own_stream()?;
    let (img, filters) = (
        ragged(&device, &[2, 3, 37, 41])?,
        ragged(&device, &[5, 3, 3, 2])?,
    );
    let (out, cols) = (conv(&img, &filters)?, unfold3x3(&img)?);
    let gradients = conv::vjp(&img, &filters, &out);
    for call in [
        conv::call(&img, &filters),
        gradients.img,
        gradients.filters,
        unfold3x3::vjp(&img, &cols).img,
    ] {
        let baked = call.clone().generic(Some(false)).run()?;
        assert_eq!(bits(&call.generic(Some(true)).run()?)?, bits(&baked)?);
    }
    Ok(())
}

#[op(dynamic(S, skip))]
fn windows(x: [f32; [2, S]], cache: [f32; [2, S, 3]], skip: usize) -> [f32; [2, S - 2 - skip]] {
    |r, i| sum(0..3, |k| x[[r, i + skip + k]] * cache[[r, i, k]]).tanh()
}

/// How many plans the calls at each length need, after `compile_for`.
fn plans_after_a_warm_start(device: &Device) -> Result<String> {
    let cache = ragged(device, &[2, 80, 3])?;
    let at = |length: usize, skip: usize, warms: bool| {
        let (x, seen) = (
            ragged(device, &[2, length])?,
            cache.view().narrow(1, 0, length)?,
        );
        let cotangent = ragged(device, &[2, length - 2 - skip])?;
        for call in [
            windows::call(&x, &seen, skip),
            windows::vjp(&x, &seen, skip, &cotangent).x,
        ] {
            match warms {
                true => call.compile_for(&[("S", 0..=70), ("skip", 0..=1)])?,
                false => drop(call.run()?),
            }
        }
        Result::<()>::Ok(())
    };
    at(5, 0, true)?;
    let before = Counters::read();
    (4..=70).try_for_each(|length| at(length, length % 2, false))?;
    Ok((Counters::read().plans - before.plans).to_string())
}

#[test]
fn a_range_of_lengths_is_planned_ahead() {
    let child = Child::doing(|_| plans_after_a_warm_start(&Device::cpu()));
    assert_eq!(answer(child.command("")), "0");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_range_of_lengths_is_compiled_ahead() {
    let child = Child::doing(|_| plans_after_a_warm_start(&own_stream()?));
    assert_eq!(answer(child.command("")), "0");
}

#[test]
fn a_range_that_cannot_be_planned_ahead_is_refused() -> Result<()> {
    let (x, cache) = (
        ragged(&Device::cpu(), &[2, 9])?,
        ragged(&Device::cpu(), &[2, 9, 3])?,
    );
    let call = windows::call(&x, &cache, 0);
    assert_refused(call.compile_for(&[("R", 1..=9)]), &["dynamic(R)"]);
    assert_refused(call.compile_for(&[("S", 0..=1)]), &["negative size"]);
    assert_refused(call.compile_for(&[("S", 0..=usize::MAX)]), &["2^40"]);
    Ok(())
}
