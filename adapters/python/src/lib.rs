//! `opforge._native`: declarations, and calls on the memory of PyTorch's tensors.
//!
//! The Python half binds arguments, and decides when autograd or the dispatcher must see a call.

#![cfg(feature = "extension")]

mod declaration;
mod devices;
mod error;
mod execute;
mod operands;
mod shapes;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::declaration::{Declaration, load, parse, standard};
    #[pymodule_export]
    use crate::devices::check_faults;
    #[pymodule_export]
    use crate::error::{DeclarationError, Fault, Unreadable, provoke_panic};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
