//! What `#[op]` generates, as a user's crate meets it. Any warning from it fails the build here.

#![deny(warnings)]

use opforge::ops::{Pad2d, PadMode};
use opforge::{Device, Element, Float, Result, Tensor, f16, op};

fn tensor<T: Element>(values: &[T]) -> Tensor<T> {
    Tensor::from_slice(&Device::cpu(), values, &[values.len()]).unwrap()
}

#[test]
fn mistakes_are_compile_errors_on_their_tokens() {
    trybuild::TestCases::new().compile_fail("tests/it/ui/*.rs");
}

#[op]
fn affine<T: Float>(x: [T; [L]], scale: f32, bias: Option<[T; [L]]>) -> [T; [L]] {
    |i| match bias {
        Some(bias) => scale * x[[i]] + bias[[i]],
        None => scale * x[[i]],
    }
}

#[test]
fn an_optional_tensor_has_an_optional_gradient() -> Result<()> {
    let (x, bias) = (tensor(&[1.0_f32, 2.0]), tensor(&[10.0_f32, 20.0]));
    assert_eq!(affine(&x, 3.0, None)?.to_vec()?, [3.0, 6.0]);
    assert_eq!(affine(&x.view(), 3.0, Some(&bias))?.to_vec()?, [13.0, 26.0]);
    assert!(affine::vjp(&x, 3.0, None, &x).bias.is_none());
    let gradients = affine::vjp(&x, 3.0, Some(&bias), &bias);
    assert_eq!(gradients.x.run()?.to_vec()?, [30.0, 60.0]);
    assert_eq!(gradients.bias.unwrap().run()?.to_vec()?, [10.0, 20.0]);
    Ok(())
}

#[test]
fn a_tuple_takes_a_cotangent_for_each_float_output() -> Result<()> {
    #[op]
    fn parts(x: [f32; [L]]) -> ([i32; [L]], [f32; [L]], [f16; [L]]) {
        (|i| x[[i]] as i64, |i| x[[i]] * x[[i]], |i| -x[[i]])
    }
    let x = tensor(&[2.5_f32]);
    let (whole, square, negated) = parts(&x)?;
    assert_eq!((whole.to_vec()?, square.to_vec()?), (vec![2], vec![6.25]));
    assert_eq!(negated.to_vec()?, [f16::from_f32(-2.5)]);
    assert_eq!(parts::vjp(&x, &x, &negated).x.run()?.to_vec()?, [15.0]);
    Ok(())
}

#[test]
fn a_type_that_only_the_output_uses_is_the_callers() -> Result<()> {
    #[op]
    fn count<I: opforge::Int>(len: usize) -> [I; [len]] {
        |i| 127 + i
    }
    #[op]
    fn narrow_then_wide() -> [i64; [2]] {
        count::<i8>(2)
    }
    assert_eq!(count::<u8>(2)?.to_vec()?, [127, 128]);
    assert_eq!(narrow_then_wide()?.to_vec()?, [127, -128]);
    Ok(())
}

mod elsewhere {
    /// Neither `Copy` nor numbered from zero.
    pub enum Turn {
        Left = 7,
        Straight = -2,
        Right = 3,
    }

    #[opforge::op]
    pub fn steer(turn: Turn) -> i64 {
        match turn {
            Turn::Right => 1,
            Turn::Left => -1,
            _ => 0,
        }
    }
}

#[test]
fn enums_pass_between_ops_by_their_discriminants() -> Result<()> {
    use elsewhere::{Turn, steer as renamed};
    #[op]
    fn route(turns: [Turn; 2], last: Option<Turn>) -> [i64; [3]] {
        |i| {
            if i < 2 {
                renamed(turns[i])
            } else {
                elsewhere::steer(last.unwrap_or(Turn::Right))
            }
        }
    }
    assert_eq!(
        route([Turn::Left, Turn::Straight], None)?.to_vec()?,
        [-1, 0, 1]
    );
    assert_eq!(
        route([Turn::Right, Turn::Left], Some(Turn::Left))?.to_vec()?,
        [1, -1, -1]
    );
    Ok(())
}

#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
struct Ramp {
    len: usize,
    #[default([0.0, 1.0])]
    line: [f64; 2],
    cap: Option<real>,
}

#[op]
fn ramp(#[options] ramp: Ramp, weights: [f32; [ramp.len]]) -> [f32; [ramp.len]] {
    let [start, step] = ramp.line;
    |i| weights[[i]] * (start + step * i as real).min(ramp.cap.unwrap_or(INFINITY))
}

#[test]
fn option_structs_have_defaults_and_setters() -> Result<()> {
    let (ones, options) = (tensor(&[1.0_f32; 3]), Ramp::new(3));
    assert_eq!(
        (options.len, options.line, options.cap),
        (3, [0.0, 1.0], None)
    );
    assert_eq!(ramp(options, &ones)?.to_vec()?, [0.0, 1.0, 2.0]);
    let capped = options.line([1.0, 2.0]).cap(4.0);
    assert_eq!(
        ramp::vjp(capped, &ones, &ones).weights.run()?.to_vec()?,
        [1.0, 3.0, 4.0]
    );
    let refusal = ramp(options.len(2), &ones).unwrap_err().to_string();
    assert!(
        refusal.contains("`weights` has shape [3], but its axis 0 must be 2 (len = 2)"),
        "{refusal}"
    );
    Ok(())
}

#[test]
fn an_op_calls_ops_of_another_crate() -> Result<()> {
    #[op]
    fn framed<T: Float>(img: [T; [H, W]], mode: PadMode) -> [T; [H, W + 2]] {
        opforge::ops::flip(
            opforge::ops::pad2d(img, Pad2d::new().cols([2, 0]).mode(mode)),
            -1,
        )
    }
    let img = tensor(&[1.0_f64, 2.0, 3.0]).reshape(&[1, 3])?;
    assert_eq!(
        framed(&img, PadMode::Reflect)?.to_vec()?,
        [3.0, 2.0, 1.0, 2.0, 3.0]
    );
    Ok(())
}

#[test]
fn a_macro_fragment_keeps_its_grouping() -> Result<()> {
    macro_rules! doubled {
        ($name:ident, $ty:ty, $value:expr) => {
            #[op]
            fn $name() -> [$ty; []] {
                || $value * 2
            }
        };
    }
    doubled!(six, i32, 2 + 1);
    assert_eq!(six()?.to_vec()?, [6]);
    Ok(())
}

#[test]
fn the_crate_may_be_renamed_and_names_may_be_anything() -> Result<()> {
    use opforge as forge;
    #[op(crate = forge)]
    fn r#type(cotangent: [f32; [L]], r#in: f64, K: usize) -> [f32; [K]] {
        |i| r#in * cotangent[[i]]
    }
    let x = tensor(&[2.0_f32]);
    assert_eq!(
        r#type::vjp(&x, 3.0, 1, &x).cotangent.run()?.to_vec()?,
        [6.0]
    );
    Ok(())
}
