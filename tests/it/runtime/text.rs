//! Ops from text.

use opforge::text::Op;
use opforge::{Device, Result, Tensor, f16};

use super::{assert_refused, counting};

const SOURCE: &str = "
    enum Sign { Plus, Minus }

    #[op]
    fn affine<T: Float, U: Float>(x: [T; [L]], bias: Option<[T; [L]]>, by: [f64; 2], sign: Sign) -> [U; [L]] {
        |i| {
            let sum = by[0] * x[[i]] + if let Some(bias) = bias { bias[[i]] } else { by[1] };
            match sign { Sign::Plus => sum, Sign::Minus => -sum }
        }
    }";

#[test]
fn outputs_and_gradients() -> Result<()> {
    let (op, x) = (
        Op::parse(SOURCE, "affine")?,
        counting(&Device::cpu(), &[2])?,
    );
    let given = op
        .arguments()
        .tensor("x", &x)
        .set("by", "2,0.5")
        .set("sign", "Minus")
        .dtype::<f32>("U");
    assert_eq!(given.call::<Tensor<f32>>()?.run()?.to_vec()?, [-0.5, -2.5]);
    let given = given.tensor("bias", &x).cotangent(0, &x);
    let (of_bias, of_x): (Tensor<f32>, Tensor<f32>) = given.gradients(&["bias", "x"])?.run()?;
    assert_eq!(
        (of_bias.to_vec()?, of_x.to_vec()?),
        (vec![0.0, -1.0], vec![0.0, -2.0])
    );
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    assert_refused(Op::parse(SOURCE, "linear"), &["`linear`", "affine"]);
    assert_refused(
        Op::parse(&SOURCE.replace("x[[i]]", "y[[i]]"), "affine"),
        &["7:", "`y`"],
    );
    let (op, x) = (
        Op::parse(SOURCE, "affine")?,
        counting(&Device::cpu(), &[2])?,
    );
    let start = op
        .arguments()
        .tensor("x", &x)
        .dtype::<f32>("U")
        .set("sign", "Plus");
    let whole = start.clone().set("by", "1,1");
    for (given, words) in [
        (start.clone(), "`by` is missing"),
        (start.clone().set("by", 1), "`by` takes 2 values"),
        (
            start.clone().set("by", "1,one"),
            "`by` takes a number, not `one`",
        ),
        (start.tensor("by", &x), "`by` is not a tensor"),
        (whole.clone().set("sign", "Minus"), "`sign` is given twice"),
        (whole.clone().set("k", 3), "no parameter `k`"),
        (whole.clone().dtype::<f32>("V"), "no type parameter `V`"),
    ] {
        assert_refused(given.call::<Tensor<f32>>(), &["affine", words]);
    }
    assert_refused(whole.call::<Tensor<f16>>(), &["of f32, not of f16"]);
    assert_refused(
        whole.gradients::<Tensor<f32>>(&["x"]),
        &["needs a cotangent"],
    );
    assert_refused(
        whole.gradients::<Tensor<f32>>(&["bias"]),
        &["`bias` has no gradient"],
    );
    Ok(())
}
