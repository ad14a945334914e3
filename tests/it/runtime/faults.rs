//! Faults in the data, and running out of memory. The device must work afterwards.

use opforge::{Device, Error, Result, Tensor};

use super::subjects::{lookup, quotient, scale};
use super::{assert_refused, counting, own_stream};

#[test]
fn a_cpu_call_returns_its_own_fault() -> Result<()> {
    let device = Device::cpu();
    let table = counting(&device, &[3, 1])?;
    let ids = |ids: &[i64]| Tensor::from_slice(&device, ids, &[2]);
    let fault = lookup(&table, &ids(&[1, 3])?).unwrap_err();
    assert!(
        matches!(&fault, Error::Fault { op, .. } if op == "lookup"),
        "{fault}"
    );
    assert_eq!(device.take_fault(), None);
    assert_eq!(lookup(&table, &ids(&[1, 2])?)?.to_vec()?, [1.0, 2.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_faults_are_reported_until_taken() -> Result<()> {
    let (device, bystander) = (own_stream()?, own_stream()?);
    let table = counting(&device, &[3, 1])?;
    let rows = lookup(
        &table,
        &Tensor::from_slice(&device, &[2_i64, 1 << 40], &[2])?,
    )?;
    assert_refused(rows.to_vec(), &["lookup", "table"]);
    assert_refused(table.to_vec(), &["lookup"]);
    assert_refused(device.synchronize(), &["lookup"]);
    bystander.synchronize()?;
    assert!(matches!(device.take_fault(), Some(Error::Fault { op, .. }) if op == "lookup"));
    assert_eq!(device.take_fault(), None);
    assert_eq!(rows.to_vec()?, [2.0, 0.0]);

    let ints = Tensor::from_slice(&device, &[0, 1], &[2])?;
    quotient(&ints, &ints)?;
    assert_refused(device.synchronize(), &["quotient"]);
    Ok(())
}

on_both_devices! {
    fn a_zero_divisor_in_the_data_names_the_op(device) {
        let ints = Tensor::from_slice(device, &[0, 1], &[2])?;
        assert_refused(quotient(&ints, &ints).and_then(|result| result.to_vec()), &["quotient"]);
        Ok(())
    }

    fn running_out_of_memory_gives_the_size(device) {
        let one = counting(device, &[1])?;
        let huge = one.view().broadcast(&[1 << 24, 1 << 24])?;
        for result in [Tensor::zeros(device, huge.shape()), scale(&huge, 2.0)] {
            assert_refused(result, &["out of memory", &(1_u64 << 50).to_string()]);
        }
        assert_eq!(scale(&counting(device, &[2])?, 2.0)?.to_vec()?, [0.0, 2.0]);
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_works_after_the_driver_refuses_memory() -> Result<()> {
    let device = own_stream()?;
    // Not more than the card has, so the driver is asked; but the context holds some of it.
    let bytes = device.stream().unwrap().context().total_mem()?;
    assert_refused(
        Tensor::<u8>::zeros(&device, &[bytes]),
        &["cuda:0", &bytes.to_string()],
    );
    assert_eq!(scale(&counting(&device, &[2])?, 2.0)?.to_vec()?, [0.0, 2.0]);
    Ok(())
}
