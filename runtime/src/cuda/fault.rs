//! The meaning of the codes that kernels store when they meet a fault.
//!
//! Codes are kept for the life of the process, since a fault may be read after its plan has gone.

use std::sync::{Mutex, PoisonError};

use crate::Error;

static FAULTS: Mutex<Vec<Error>> = Mutex::new(Vec::new());

/// Never zero.
pub fn code(op: &str, message: &str) -> u32 {
    let fault = Error::fault(op, message);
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

pub fn meaning(code: u32) -> Option<Error> {
    let faults = FAULTS.lock().unwrap_or_else(PoisonError::into_inner);
    faults.get(code.checked_sub(1)? as usize).cloned()
}
