//! The lazy call, and what its cache keys must tell apart.

use opforge::{Device, Result, Tensor, op, together};

use super::subjects::{conv, lookup, nearest, scale};
use super::{assert_refused, bits, counting, own_stream, ragged};

#[op]
fn extremes<T: Float>(x: [T; [R, D]]) -> ([T; [R]], [i64; [R]]) {
    (
        |r| max(0..D, |d| x[[r, d]]),
        |r| argmax(0..D, |d| x[[r, d]]),
    )
}

#[op(dynamic(start, len))]
fn window(x: [f32; [L]], start: usize, len: usize) -> [f32; [len]] {
    assert!(start + len <= L, "the window must lie within the tensor");
    |i| x[[start + i]]
}

#[op]
fn ramp(len: usize) -> [i32; [len]] {
    |i| i
}

#[op]
fn bilinear<T: Float>(img: [T; [C, H, W]], rows: usize, cols: usize) -> [T; [C, rows, cols]] {
    |c, y, x| {
        let row = (y * (H - 1)) as real / (rows - 1) as real;
        let col = (x * (W - 1)) as real / (cols - 1) as real;
        let (top, left) = (row as i64, col as i64);
        sum(top..top + 2, left..left + 2, |i, j| {
            let weight = (1.0 - (row - i as real).abs()) * (1.0 - (col - j as real).abs());
            weight * img.get([c, i, j]).unwrap_or(0.0)
        })
    }
}

#[op]
fn reflect_pad<T: Float>(img: [T; [C, H, W]], pad: usize) -> [T; [C, H + 2 * pad, W + 2 * pad]] {
    let mirror = |i, len| len - 1 - (len - 1 - (i - pad).abs()).abs();
    |c, y, x| img[[c, mirror(y, H), mirror(x, W)]]
}

mod namesake {
    #[opforge::op]
    pub fn scale<T: Float>(x: [T; [..B]], by: f32) -> [T; [..B]] {
        |..b| 3.0 * by * x[[..b]]
    }
}

on_both_devices! {
    fn a_call_gives_its_shape_and_runs_again(device) {
        let img = counting(device, &[1, 1, 1, 2])?;
        let call = nearest::call(&img, 2);
        assert_eq!(call.shape()?, [1, 1, 2, 4]);
        call.compile()?;
        for _ in 0..2 {
            assert_eq!(call.run()?.to_vec()?, [0.0, 0.0, 1.0, 1.0].repeat(2));
        }
        assert!(call.explain()?.starts_with("nearest"));
        Ok(())
    }

    fn tuples_are_run_and_stored(device) {
        let x = counting(device, &[2, 3])?;
        let call = extremes::call(&x);
        assert_eq!(call.shape()?, (vec![2], vec![2]));
        let (mut values, mut places) = call.run()?;
        call.add_into((&mut values, &mut places))?;
        assert_eq!((values.to_vec()?, places.to_vec()?), (vec![4.0, 10.0], vec![4, 4]));
        Ok(())
    }

    fn gradients_run_together_as_they_do_apart(device) {
        let (img, filters) = (counting(device, &[1, 1, 3, 3])?, counting(device, &[1, 1, 2, 2])?);
        let gradients = conv::vjp(&img, &filters, &filters);
        let apart = (gradients.filters.run()?.to_vec()?, gradients.img.run()?.to_vec()?);
        let joint = together((gradients.filters, gradients.img.clone()))?.run()?;
        assert_eq!((joint.0.to_vec()?, joint.1.to_vec()?), apart);
        let other = conv::vjp(&img, &filters, &filters);
        assert_refused(together((gradients.img, other.filters)), &["conv", "one `vjp`"]);
        Ok(())
    }

    fn launch_time_arguments_are_read_and_checked_at_every_call(device) {
        let x = counting(device, &[6])?;
        for (start, len) in [(0, 2), (3, 2), (3, 3), (1, 2)] {
            let expected: Vec<_> = (start..start + len).map(|at| at as f32).collect();
            assert_eq!(window(&x, start, len)?.to_vec()?, expected);
        }
        assert_refused(window(&x, 5, 2), &["window", "must lie within the tensor", "5"]);
        assert_refused(window::call(&x, 5, 2).shape(), &["must lie within the tensor"]);
        assert_refused(window(&x, usize::MAX, 2), &["window", "start"]);
        for by in [2.0, -3.0] {
            assert_eq!(scale(&x, by)?.to_vec()?[1], by);
        }
        Ok(())
    }

    fn ops_of_one_name_stay_apart(device) {
        let x = counting(device, &[2])?;
        assert_eq!(scale(&x, 2.0)?.to_vec()?, [0.0, 2.0]);
        assert_eq!(namesake::scale(&x, 2.0)?.to_vec()?, [0.0, 6.0]);
        Ok(())
    }

    fn an_op_without_tensors_runs_where_it_is_told(device) {
        let mut out = ramp::call(3).on(device).run()?;
        assert_eq!(out.device(), device);
        ramp::call(3).add_into(&mut out)?;
        assert_eq!(out.to_vec()?, [0, 2, 4]);
        Ok(())
    }

    fn a_hundred_runs_give_the_same_bits(device) {
        let (img, table) = (ragged(device, &[2, 9, 11])?, ragged(device, &[5, 33])?);
        let ids: Vec<_> = (0..300).map(|at| at * at % 5).collect();
        let ids = Tensor::<i32>::from_slice(device, &ids, &[300])?;
        let resized = ragged(device, &[2, 31, 40])?;
        let padded = ragged(device, &[2, 23, 25])?;
        let rows = ragged(device, &[300, 33])?;
        for gradient in [
            bilinear::vjp(&img, 31, 40, &resized).img,
            reflect_pad::vjp(&img, 7, &padded).img,
            lookup::vjp(&table, &ids, &rows).table,
        ] {
            let first = bits(&gradient.run()?)?;
            assert!(first.iter().any(|&bits| bits != 0));
            for _ in 1..100 {
                assert_eq!(bits(&gradient.run()?)?, first, "{gradient:?}");
            }
        }
        Ok(())
    }
}
