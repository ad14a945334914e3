//! Views of every kind, empty tensors, and tensors past 32 bits.

use opforge::{Device, Result, Tensor, View, ViewMut, f16, op};

use super::subjects::{conv, nearest, scale, unfold3x3};
use super::{assert_refused, counting, own_stream};

on_both_devices! {
    fn filters_may_be_a_transposed_part_of_a_tensor(device) {
        let (img, filters) = (counting(device, &[1, 1, 2, 2])?, counting(device, &[2, 1, 2, 2])?);
        let second = filters.view().narrow(0, 1, 1)?.permute(&[0, 1, 3, 2])?;
        assert_eq!(conv(&img, &second)?.to_vec()?, [37.0]);
        Ok(())
    }

    fn filters_and_cotangents_may_be_broadcast(device) {
        let img = Tensor::from_slice(device, &[1.0_f32, 2.0, 3.0], &[1, 1, 1, 3])?;
        let two = Tensor::from_slice(device, &[2.0], &[])?;
        let twos = two.view().broadcast(&[1, 1, 1, 2])?;
        assert_eq!(conv(&img, &twos)?.to_vec()?, [6.0, 10.0]);
        let dense = Tensor::from_slice(device, &[2.0; 2], &[1, 1, 1, 2])?;
        for gradients in [conv::vjp(&img, &twos, &twos), conv::vjp(&img, &dense, &dense)] {
            assert_eq!(gradients.img.run()?.to_vec()?, [4.0, 8.0, 4.0]);
            assert_eq!(gradients.filters.run()?.to_vec()?, [6.0, 10.0]);
        }
        Ok(())
    }

    fn a_view_may_start_at_any_element(device) {
        let halves = Tensor::from_slice(device, &[0.0, 1.0, 2.0, 3.0].map(f16::from_f32), &[1, 4])?;
        let doubled = scale(&halves.view().narrow(1, 1, 3)?, 2.0)?;
        assert_eq!(doubled.to_vec()?, [2.0, 4.0, 6.0].map(f16::from_f32));
        // One shape at each alignment, in and out: none may be given the plan of another.
        let x = counting(device, &[1032])?;
        for len in [1027, 1024] {
            for (from, to) in [(0, 0), (1, 0), (0, 1), (2, 3), (4, 4)] {
                let mut out = Tensor::<f32>::zeros(device, &[1032])?;
                let part = x.view().narrow(0, from, len)?;
                scale::call(&part, 2.0).run_into(&mut out.view_mut().narrow(0, to, len)?)?;
                let mut expected = vec![0.0; 1032];
                (0..len).for_each(|at| expected[to + at] = 2.0 * (from + at) as f32);
                assert_eq!(out.to_vec()?, expected, "{len} from {from} to {to}");
            }
        }
        Ok(())
    }

    fn empty_tensors_give_empty_results_and_zero_gradients(device) {
        let (img, filters) = (counting(device, &[0, 1, 3, 3])?, counting(device, &[1, 1, 2, 2])?);
        let out = conv(&img, &filters)?;
        assert_eq!((out.shape(), out.to_vec()?), (&[0, 1, 2, 2][..], vec![]));
        let mut gradient = counting(device, &[1, 1, 2, 2])?;
        conv::vjp(&img, &filters, &out).filters.run_into(&mut gradient)?;
        assert_eq!(gradient.to_vec()?, [0.0; 4]);
        assert_eq!(scale(&counting(device, &[3, 0, 2])?, 2.0)?.shape(), [3, 0, 2]);
        assert_eq!(scale(&filters, 2.0)?.to_vec()?, [0.0, 2.0, 4.0, 6.0]);
        Ok(())
    }

    fn results_are_stored_or_added_through_strides(device) {
        let (x, mut out) = (counting(device, &[2, 2])?, counting(device, &[2, 3])?);
        let call = scale::call(&x, 10.0);
        call.add_into(&mut out.view_mut().narrow(1, 1, 2)?.permute(&[1, 0])?)?;
        assert_eq!(out.to_vec()?, [0.0, 1.0, 22.0, 3.0, 14.0, 35.0]);
        call.run_into(&mut out.view_mut().narrow(1, 0, 2)?)?;
        assert_eq!(out.to_vec()?, [0.0, 10.0, 22.0, 20.0, 30.0, 35.0]);
        assert_eq!(out.view().narrow(1, 1, 2)?.permute(&[1, 0])?.to_vec()?, [10.0, 30.0, 22.0, 35.0]);
        Ok(())
    }

    fn an_output_that_does_not_fit_is_refused_untouched(device) {
        let (x, mut out) = (counting(device, &[2, 2])?, counting(device, &[4])?);
        let call = scale::call(&x, 2.0);
        assert_refused(call.run_into(&mut out), &["scale", "[4]", "[2, 2]"]);
        let mut overlapping = out.view_mut().as_strided(&[2, 2], &[1, 1], 0)?;
        assert_refused(call.add_into(&mut overlapping), &["scale", "overlap", "[1, 1]"]);
        assert_eq!(out.to_vec()?, [0.0, 1.0, 2.0, 3.0]);
        Ok(())
    }
}

#[test]
fn slices_are_read_and_written_in_place() -> Result<()> {
    let mut out = [0.0_f64; 3];
    scale::call(&View::from_slice(&[1.0, 2.0, 3.0], &[3])?, 2.0)
        .run_into(&mut ViewMut::from_slice(&mut out, &[3])?)?;
    assert_eq!(out, [2.0, 4.0, 6.0]);
    assert_refused(View::from_slice(&out, &[2, 2]), &["[2, 2]", "4", "3"]);
    Ok(())
}

#[op]
fn largest_distance(x: [f16; [N, C, H, W]], from: f32) -> [f32; []] {
    || {
        max(0..N, 0..C, 0..H, 0..W, |n, c, y, w| {
            (x[[n, c, y, w]] - from).abs()
        })
    }
}

fn ones(device: &Device, shape: &[usize]) -> Result<Tensor<f16>> {
    let one = Tensor::from_slice(device, &[f16::ONE], &[])?;
    scale(&one.view().broadcast(shape)?, 1.0)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_output_past_32_bits() -> Result<()> {
    const SIDE: usize = 2800;
    let img = ones(&own_stream()?, &[1, 32, SIDE, SIDE])?;
    let cols = unfold3x3(&img)?;
    assert!(cols.shape().iter().product::<usize>() > 1 << 31);
    let last_column = scale(&cols.view().narrow(2, SIDE * SIDE - 1, 1)?, 1.0)?;
    let corner = [1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0].map(f16::from_f32);
    assert_eq!(last_column.to_vec()?, corner.repeat(32));
    let folded = unfold3x3::vjp(&img, &cols).img.run()?;
    let inside = folded
        .view()
        .narrow(2, 1, SIDE - 2)?
        .narrow(3, 1, SIDE - 2)?;
    assert_eq!(largest_distance(&inside, 9.0)?.to_vec()?, [0.0]);
    assert_eq!(largest_distance(&folded, 9.0)?.to_vec()?, [5.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cotangent_past_32_bits() -> Result<()> {
    let device = own_stream()?;
    let img = Tensor::zeros(&device, &[1025, 2, 256, 256])?;
    let cotangent = ones(&device, &[1025, 2, 1024, 1024])?;
    let gradient = nearest::vjp(&img, 4, &cotangent).img.run()?;
    assert_eq!(largest_distance(&gradient, 16.0)?.to_vec()?, [0.0]);
    assert_eq!(largest_distance(&gradient, 0.0)?.to_vec()?, [16.0]);
    Ok(())
}
