//! From a prepared program to kernel launches.

mod plan;

pub use plan::{Argument, Buffer, Launch, Layout, Plan, Request, Target};

use crate::ir::Program;

/// Schedules a prepared program and emits its kernels.
pub fn plan(_program: &Program, _request: &Request) -> Result<Plan, String> {
    Err("GPU planning is not built yet".into())
}
