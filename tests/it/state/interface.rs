//! The Rust interface of ops that write in place, and of named gradients.

use opforge::ops::{AdamW, adamw, dropout, write_rows};
use opforge::text::Op;
use opforge::{Device, Result, Tensor, ViewMut, op, testing};

/// Adds to a residual stream, and gives the norm of each new row.
#[op]
fn add_and_measure<T: Float>(stream: &mut [T; [R, D]], x: [T; [R, D]]) -> [T; [R]] {
    const HALF: f64 = 0.5;
    *stream = |r, d| stream[[r, d]] + x[[r, d]];
    |r| sum(0..D, |d| stream[[r, d]] * stream[[r, d]]).powf(HALF)
}

#[op(vjp = clip_gradient)]
fn quantise<T: Float>(x: [T; [L]], scale: Option<[T; []]>, limit: f64) -> ([T; [L]], [i64; [L]]) {
    let scale = if let Some(scale) = scale {
        scale[[]]
    } else {
        1.0
    };
    (|i| x[[i]].round() * scale, |i| x[[i]].round() as i64)
}

#[op]
fn clip_gradient<T: Float>(
    x: [T; [L]],
    scale: Option<[T; []]>,
    limit: f64,
    g: [T; [L]],
) -> ([T; [L]], [T; []]) {
    (
        |i| {
            if x[[i]].abs() <= limit {
                g[[i]] * x[[i]]
            } else {
                0.0
            }
        },
        || sum(0..L, |i| g[[i]]),
    )
}

/// Two calls in a row, beside a path that has neither. Its output is a second derivative.
#[op]
fn twice<T: Float>(x: [T; [L]], g: [T; [L]]) -> ([T; [L]], [T; [L]]) {
    let doubled: [T; [L]] = |i| 2.0 * x[[i]];
    let (once, _): ([T; [L]], [i64; [L]]) = quantise(doubled, None, 100.0);
    let (again, _): ([T; [L]], [i64; [L]]) = quantise(once, None, 100.0);
    let y: [T; [L]] = |i| again[[i]] + 10.0 * x[[i]];
    let slope: [T; [L]] = vjp(y, x, g);
    (slope, vjp(slope, x, g))
}

#[op(vjp = too_short)]
fn mismatched(x: [f32; [L]]) -> [f32; [L]] {
    x
}

#[op]
fn too_short(x: [f32; [L]], g: [f32; [L]]) -> [f32; [L - 1]] {
    |i| g[[i]]
}

fn tensor<T: opforge::Element>(values: &[T], shape: &[usize]) -> Result<Tensor<T>> {
    Tensor::from_slice(&Device::cpu(), values, shape)
}

#[test]
fn a_call_writes_a_strided_view_each_time_that_it_runs() -> Result<()> {
    let (mut memory, x) = (
        [0.0_f32, 9.0, 0.0, 0.0, 9.0, 0.0],
        tensor(&[3.0, 4.0, 0.0, 1.0], &[2, 2])?,
    );
    let mut view = ViewMut::from_slice(&mut memory, &[6])?.as_strided(&[2, 2], &[3, 2], 0)?;
    let call = add_and_measure::call(&mut view, &x);
    assert_eq!(testing::check(&call).unwrap().slopes_checked, 0);
    assert_eq!(call.run()?.to_vec()?, [5.0, 1.0]);
    assert_eq!(call.run()?.to_vec()?, [10.0, 2.0]);
    assert!(
        call.run_saving()
            .unwrap_err()
            .to_string()
            .contains("`stream` is `&mut`")
    );
    drop(call);
    assert_eq!(memory, [6.0, 9.0, 8.0, 0.0, 9.0, 2.0]);
    Ok(())
}

#[test]
fn threads_that_share_a_call_never_write_at_once() -> Result<()> {
    let (mut total, ones) = (
        tensor(&[0.0_f32; 4096], &[1, 4096])?,
        tensor(&[1.0; 4096], &[1, 4096])?,
    );
    let call = add_and_measure::call(&mut total, &ones);
    let runs = || (0..200).filter(|_| call.run().is_ok()).count();
    let done = std::thread::scope(|scope| {
        [scope.spawn(runs), scope.spawn(runs)].map(|each| each.join().unwrap())
    });
    drop(call);
    assert_eq!(total.to_vec()?, [(done[0] + done[1]) as f32; 4096]);
    Ok(())
}

#[test]
fn a_refused_call_has_written_nothing() -> Result<()> {
    let (mut memory, rows) = ([1.0_f32, 2.0], tensor(&[5.0_f32, 6.0], &[2, 1])?);
    let slots = tensor(&[0_i32, 1], &[2])?;
    let mut repeating = ViewMut::from_slice(&mut memory, &[2])?.as_strided(&[2, 1], &[0, 1], 0)?;
    let error = write_rows(&mut repeating, &rows, &slots).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`cache` is `&mut`, but it may overlap itself"),
        "{error}"
    );
    assert!(
        write_rows(
            &mut ViewMut::from_slice(&mut memory, &[1, 2])?,
            &rows,
            &slots
        )
        .is_err()
    );
    assert_eq!(memory, [1.0, 2.0]);

    let (op, mut cache) = (Op::standard("write_rows")?, tensor(&[0.0_f32; 2], &[2, 1])?);
    let given = op.arguments().tensor("rows", &rows).tensor("slots", &slots);
    let error = given
        .clone()
        .tensor("cache", &cache)
        .call::<()>()?
        .run()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`cache` is `&mut`, but it is given read-only"),
        "{error}"
    );
    let given = given.tensor_mut("cache", &mut cache);
    let error = given.gradients::<Tensor<f32>>(&["rows"]).unwrap_err();
    assert!(error.to_string().contains("has no gradient"), "{error}");
    given.call::<()>()?.run()?;
    drop(given);
    assert_eq!(cache.to_vec()?, [5.0, 6.0]);
    Ok(())
}

#[test]
fn adamw_follows_its_formula_and_dropout_the_position_alone() -> Result<()> {
    let (mut p, mut m, mut v) = (
        tensor(&[1.0_f64], &[1])?,
        tensor(&[0.0_f64], &[1])?,
        tensor(&[0.0_f64], &[1])?,
    );
    let (mut weight, mut mean, mut square) = (1.0, 0.0, 0.0);
    for (step, g) in (1..).zip([0.5_f64, -2.0, 0.25]) {
        adamw(
            &mut p,
            &tensor(&[g], &[1])?,
            &mut m,
            &mut v,
            step,
            AdamW::new().rate(0.1),
        )?;
        (mean, square) = (0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g);
        let [first, second] = [0.9_f64, 0.999].map(|beta| 1.0 - beta.powi(step as i32));
        weight =
            weight * (1.0 - 0.1 * 0.01) - 0.1 * (mean / first) / ((square / second).sqrt() + 1e-8);
        assert!((p.to_vec()?[0] - weight).abs() < 1e-12);
    }
    let (ones, seed) = ([1.0_f32; 60], tensor(&[3_i64], &[])?);
    let flat = dropout(&tensor(&ones, &[60])?, &seed, 0.5)?.to_vec()?;
    assert!(flat.contains(&0.0) && flat.contains(&2.0));
    assert_eq!(
        dropout(&tensor(&ones, &[3, 1, 4, 5])?, &seed, 0.5)?.to_vec()?,
        flat
    );
    assert!(dropout(&tensor(&ones, &[60])?, &seed, 1.5).is_err());
    Ok(())
}

#[test]
fn a_named_gradient_replaces_the_derived_one() -> Result<()> {
    let (x, g, scale) = (
        tensor(&[0.25_f32, 1.5, 7.0], &[3])?,
        tensor(&[1.0, 2.0, 4.0], &[3])?,
        tensor(&[3.0], &[])?,
    );
    assert_eq!(
        quantise(&x, Some(&scale), 2.0)?.0.to_vec()?,
        [0.0, 6.0, 21.0]
    );
    let gradients = quantise::vjp(&x, Some(&scale), 2.0, &g);
    assert_eq!(gradients.x.run()?.to_vec()?, [0.25, 3.0, 0.0]);
    assert_eq!(gradients.scale.unwrap().run()?.to_vec()?, [7.0]);

    // With u = round(2x), the slope is g · u · 2x · 2 + 10 g. Through u, the next has 2x · 2 again.
    let (slope, curvature) = twice(&x, &g)?;
    assert_eq!(slope.to_vec()?, [11.0, 56.0, 1608.0]);
    assert_eq!(curvature.to_vec()?, [5.0, 192.0, 13440.0]);

    let error = mismatched::vjp(&x, &g).x.run().unwrap_err().to_string();
    assert!(
        error.contains("`too_short` gives f32 [2] as the gradient of `x`"),
        "{error}"
    );
    Ok(())
}
