//! Ops on candle's tensors, against the same formulas in candle's own ops.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use opforge::op;
use opforge_candle::{Settings, apply, apply_with};

/// Makes each function a test on the CPU, and with the `cuda` feature one on the GPU too.
macro_rules! on_both_devices {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn test($device: &Device) -> Result<()> $body

            #[test]
            fn cpu() -> Result<()> {
                test(&Device::Cpu)
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> Result<()> {
                test(&Device::new_cuda(0)?)?;
                test(&Device::new_cuda_with_stream(0)?)
            }
        }
    )*};
}

#[op]
fn product<T: Float>(x: [T; [R, C]], y: [T; [R, C]]) -> [T; [R, C]] {
    |r, c| x[[r, c]] * y[[r, c]]
}

/// The first product is saved, and the second output serves as it is.
#[op]
fn two_layers<T: Float>(x: [T; [M, K]], w: [T; [N, K]]) -> ([T; [M, N]], [T; [M, N]]) {
    (
        |m, n| sum(0..K, |k| x[[m, k]] * w[[n, k]]).sin(),
        |m, n| sum(0..K, |k| x[[m, k]].powi(2) * w[[n, k]]).tanh(),
    )
}

#[op]
fn blend<T: Float>(
    a: [T; [L]],
    b: [T; [L]],
    c: [T; [L]],
    d: [T; [L]],
    e: [T; [L]],
    f: Option<[T; [L]]>,
) -> [T; [L]] {
    |i| {
        let last = if let Some(f) = f { f[[i]] } else { 1.0 };
        a[[i]] * b[[i]] + c[[i]] * d[[i]] * e[[i]] * last
    }
}

#[op]
fn summary<T: Float>(x: [T; [R, C]]) -> ([T; [R]], [i64; [R]], [T; [R]]) {
    (
        |r| max(0..C, |c| x[[r, c]]),
        |r| argmax(0..C, |c| x[[r, c]]),
        |r| sum(0..C, |c| x[[r, c]]),
    )
}

#[op]
fn lookup<T: Float, I: Int>(table: [T; [V]], ids: [I; [L]]) -> [T; [L]] {
    |l| table[[ids[[l]]]]
}

#[op]
fn brighten<T: Float>(pixels: [u8; [L]], by: f64) -> [T; [L]] {
    |l| pixels[[l]] as real * by
}

#[op]
fn accumulate<T: Float>(total: &mut [T; [R, C]], x: [T; [R, C]]) -> [T; [R]] {
    *total = |r, c| total[[r, c]] + x[[r, c]];
    |r| sum(0..C, |c| total[[r, c]])
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1()
}

/// Small whole numbers, which every float type holds exactly.
fn variable(device: &Device, dtype: DType, first: u32, shape: &[usize]) -> Result<Var> {
    let len = shape.iter().product::<usize>() as u32;
    let counting = Tensor::arange(first, first + len, &Device::Cpu)?;
    Var::from_tensor(
        &counting
            .to_dtype(dtype)?
            .reshape(shape)?
            .to_device(device)?,
    )
}

fn assert_same(ours: &Tensor, candles: &Tensor, variables: &[&Var]) -> Result<()> {
    assert_eq!(
        (ours.dtype(), ours.dims()),
        (candles.dtype(), candles.dims())
    );
    assert_eq!(values(ours)?, values(candles)?);
    let (ours, candles) = (ours.backward()?, candles.backward()?);
    for variable in variables {
        assert_eq!(
            values(ours.get(variable).unwrap())?,
            values(candles.get(variable).unwrap())?
        );
    }
    Ok(())
}

on_both_devices! {
    fn a_variable_is_written_in_place(device) {
        let total = variable(device, DType::F32, 0, &[2, 2])?;
        let (alias, x) = (total.t()?, variable(device, DType::F32, 10, &[2, 2])?);
        let sums = apply::<accumulate>((&total, &x.t()?))?;
        assert_eq!(values(&alias)?, [10.0, 13.0, 13.0, 16.0]);
        assert_eq!(values(&sums)?, [23.0, 29.0]);
        assert!(!sums.track_op());

        let slots = Tensor::new(&[1_i64], device)?;
        apply::<opforge::ops::write_rows>((&total, &x.narrow(0, 0, 1)?, &slots))?;
        assert_eq!(values(&total)?, [10.0, 13.0, 10.0, 11.0]);

        let error = apply::<accumulate>((&total, &alias)).unwrap_err().to_string();
        assert!(error.contains("`total` is `&mut`") && error.contains("`x`"), "{error}");
        assert!(apply::<accumulate>((&total, &x.narrow(1, 0, 1)?)).is_err());
        assert_eq!(values(&total)?, [10.0, 13.0, 10.0, 11.0]);
        Ok(())
    }

    fn strided_offset_and_broadcast_inputs_of_every_float_type(device) {
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let (x, y) = (variable(device, dtype, 0, &[4, 2])?, variable(device, dtype, 1, &[3])?);
            let (part, rows) = (x.narrow(0, 1, 3)?.t()?, y.broadcast_as((2, 3))?);
            let ours = apply::<product>((&part, &rows))?;
            assert_same(&ours, &(part * rows)?, &[&x, &y])?;
        }
        Ok(())
    }

    fn up_to_six_inputs_some_of_them_constant(device) {
        let all = (1..7).map(|first| variable(device, DType::F32, first, &[3])).collect::<Result<Vec<_>>>()?;
        for count in 1..=6 {
            let [a, b, c, d, e, f] = std::array::from_fn(|at| match at < count {
                true => all[at].as_tensor().clone(),
                false => all[at].detach(),
            });
            let ours = apply::<blend>((&a, &b, &c, &d, &e, Some(&f)))?;
            let candles = ((&a * &b)? + (((&c * &d)? * &e)? * &f)?)?;
            assert_same(&ours, &candles, &all[..count].iter().collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn one_tensor_given_many_times_and_differentiated_twice(device) {
        let x = variable(device, DType::F64, 1, &[2])?;
        let arg = x.as_tensor();
        let y = apply::<blend>((arg, arg, arg, arg, arg, None))?;
        let slope = y.backward()?.remove(&x).unwrap();
        assert_eq!(values(&slope)?, [2.0 + 3.0, 4.0 + 12.0]);
        assert_eq!(values(slope.backward()?.get(&x).unwrap())?, [2.0 + 6.0, 2.0 + 12.0]);
        Ok(())
    }

    fn a_tuple_of_outputs(device) {
        let x = variable(device, DType::F32, 0, &[2, 3])?;
        let (largest, place, total) = apply::<summary>((x.as_tensor(),))?;
        assert_eq!(place.to_vec1::<i64>()?, [2, 2]);
        assert_same(&(largest * total)?, &(x.max(D::Minus1)? * x.sum(D::Minus1)?)?, &[&x])
    }

    fn integer_inputs_and_faults(device) {
        let table = variable(device, DType::F32, 5, &[3])?;
        let ids = Tensor::new(&[2_u32, 0, 2], device)?;
        let ours = apply::<lookup>((table.as_tensor(), &ids))?;
        assert_same(&ours, &table.index_select(&ids, 0)?, &[&table])?;

        let past_the_end = Tensor::new(&[3_i64], device)?;
        let fault = match apply::<lookup>((table.as_tensor(), &past_the_end)) {
            Ok(_) => opforge_candle::device(device)?.take_fault().unwrap().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(fault.contains("lookup: fault"), "{fault}");
        Ok(())
    }

    fn a_step_with_saved_values(device) {
        let x = Var::randn(0.0_f64, 0.1, (64, 96), device)?;
        let w = Var::randn(0.0_f64, 1.0, (48, 96), device)?;
        let (waves, squashed) = apply::<two_layers>((x.as_tensor(), w.as_tensor()))?;
        let found = (waves * squashed)?.sum_all()?.backward()?;
        let (z, squares) = (x.matmul(&w.t()?)?, x.sqr()?.matmul(&w.t()?)?);
        let expected = (z.sin()? * squares.tanh()?)?.sum_all()?.backward()?;
        for input in [&x, &w] {
            let difference = (found.get(input).unwrap() - expected.get(input).unwrap())?;
            assert!(difference.abs()?.max_all()?.to_scalar::<f64>()? < 1e-10);
        }
        Ok(())
    }

    fn an_output_type_of_the_callers_choice(device) {
        let pixels = Tensor::new(&[1_u8, 2], device)?;
        let settings = Settings::default().output_dtype(DType::F64);
        let bright = apply_with::<brighten>((&pixels, 1.5), settings)?;
        assert_eq!(bright.to_vec1::<f64>()?, [1.5, 3.0]);
        let empty = apply_with::<brighten>((&pixels.narrow(0, 0, 0)?, 1.5), settings)?;
        assert_eq!(empty.dims(), [0]);
        Ok(())
    }
}

#[test]
fn what_does_not_fit_is_an_error_naming_the_op() -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::Cpu);
    let right = zeros(&[2, 2], DType::F32)?;
    for (wrong, word) in [
        (zeros(&[4], DType::F32)?, "[4]"),
        (zeros(&[2, 2], DType::F64)?, "f64"),
        (zeros(&[2, 2], DType::U32)?, "u32"),
        (zeros(&[2, 2], DType::F8E4M3)?, "f8e4m3"),
    ] {
        let error = apply::<product>((&right, &wrong)).unwrap_err().to_string();
        assert!(
            error.contains("product: ") && error.contains(word),
            "{error}"
        );
    }
    let error = apply::<brighten>((&zeros(&[2], DType::U8)?, 1.0))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("brighten: ") && error.contains("`T`"),
        "{error}"
    );
    Ok(())
}
