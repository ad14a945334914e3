//! The part of a plan that running it needs, in a form that can be saved.

use std::hash::{Hash, Hasher};

use opforge_templates::TEMPLATES;
use serde::{Deserialize, Serialize};

use crate::emit::Launch;
use crate::ir::Program;
use crate::plan::Plan;
use crate::schedule::Request;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Runnable {
    pub launches: Vec<Launch>,
    pub scratch_bytes: usize,
    pub tables: Vec<u8>,
    /// The message of each check.
    pub faults: Vec<String>,
    /// What each launch computes, and its predicted microseconds.
    pub forecasts: Vec<(String, f64)>,
    /// Why the plan is slow, if it is.
    pub warning: Option<String>,
}

impl Runnable {
    /// `plan` must be that of `prepared`.
    pub fn new(prepared: Program, plan: Plan) -> Self {
        let checks = prepared.checks.into_iter();
        Self {
            launches: plan.launches,
            scratch_bytes: plan.scratch_bytes,
            tables: plan.tables,
            faults: checks.map(|check| check.message).collect(),
            forecasts: plan.labels.into_iter().zip(plan.microseconds).collect(),
            warning: plan.warning,
        }
    }

    /// Hashes all that the plan of a bound program depends on, this compiler included.
    pub fn identify(bound: &Program, request: &Request, hasher: &mut impl Hasher) {
        (TEMPLATES, env!("SOURCE_FINGERPRINT"), request, bound).hash(hasher);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("every length is known")
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
