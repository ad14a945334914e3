//! `opforge::testing`.

use opforge::testing::{Failure, check, check_devices};
use opforge::{Device, Result, Tensor, f16, op};

use super::subjects::{conv, lookup};
use super::{own_stream, ragged};

#[op]
fn rectify<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[i]].max(0.0)
}

#[op]
fn wave(x: [f32; [L]]) -> [f32; [L]] {
    |i| x[[i]].sin()
}

/// Its derived gradient is half of its slope at one element.
#[op]
fn half_detached<T: Float>(x: [T; [R, D]]) -> [T; [R, D]] {
    |r, d| {
        let v = x[[r, d]];
        v * if r == 1 && d == 2 { detach(v) } else { v }
    }
}

on_both_devices! {
    fn right_gradients_pass(device) {
        let (img, filters) = (ragged(device, &[1, 2, 6, 6])?, ragged(device, &[1, 2, 2, 2])?);
        let report = check(&conv::call(&img, &filters)).unwrap();
        assert_eq!(report.slopes_checked, 64 + 8);
        assert_eq!(report.gpu.is_some(), Device::best()? != Device::cpu());

        let at_a_kink = Tensor::from_slice(device, &[-1.0, 0.0, 1.0].map(f16::from_f32), &[3])?;
        assert_eq!(check(&rectify::call(&at_a_kink)).unwrap().slopes_checked, 3);
        assert_eq!(check(&wave::call(&ragged(device, &[9])?)).unwrap().slopes_checked, 9);

        let (table, ids) = (ragged(device, &[3, 2])?, Tensor::from_slice(device, &[2_u8, 2], &[2])?);
        assert_eq!(check(&lookup::call(&table, &ids)).unwrap().slopes_checked, 6);
        Ok(())
    }
}

#[test]
fn a_wrong_gradient_shows_its_index_and_both_values() -> Result<()> {
    let x = ragged(&Device::cpu(), &[2, 4])?;
    check_devices(&half_detached::call(&x)).unwrap();
    let failure = check(&half_detached::call(&x)).unwrap_err();
    let Failure::Mismatch {
        index,
        found,
        expected,
        ..
    } = &failure
    else {
        panic!("{failure}")
    };
    assert_eq!(index, &[1, 2]);
    assert!((expected / found - 2.0).abs() < 1e-6);
    let message = failure.to_string();
    for part in [
        "half_detached",
        "`x`",
        "[1, 2]",
        &found.to_string(),
        &expected.to_string(),
    ] {
        assert!(message.contains(part), "{message}");
    }
    Ok(())
}
