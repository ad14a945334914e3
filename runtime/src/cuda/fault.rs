//! The meaning of the codes that kernels store when they meet a fault.
//!
//! Codes are kept for the life of the process, since a fault may be read after its plan has gone.

use std::sync::{Mutex, PoisonError};

use opforge_codegen::ir::Check;

use crate::Error;

/// What a kernel stores: a fault's code, and then its numbers. All zero while there is none.
pub type Flag = [i64; 3];

/// The op and the message of each code.
static FAULTS: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

/// Never zero.
pub fn code(op: &str, message: &str) -> u32 {
    let fault = (op.to_owned(), message.to_owned());
    let mut faults = FAULTS.lock().unwrap_or_else(PoisonError::into_inner);
    let place = faults
        .iter()
        .position(|known| *known == fault)
        .unwrap_or_else(|| {
            faults.push(fault);
            faults.len() - 1
        });
    place as u32 + 1
}

pub fn meaning([code, report, bound]: Flag) -> Option<Error> {
    let faults = FAULTS.lock().unwrap_or_else(PoisonError::into_inner);
    let (op, message) = faults.get((code as usize).checked_sub(1)?)?;
    Some(Error::fault(op, Check::describe(message, [report, bound])))
}
