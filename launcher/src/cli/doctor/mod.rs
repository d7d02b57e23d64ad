//! `doctor`: checks the machine, the root and the store, and says how to fix each problem.
//!
//! The names of the checks are part of the public JSON.

mod check;
mod machine;
mod root;
mod store;

use snapblk_cache::Result;

pub use self::check::{Check, Verdict};
use crate::engine::host::Host;

#[derive(Debug)]
pub struct Diagnosis {
    /// Whether no check has failed.
    pub healthy: bool,
    pub checks: Vec<Check>,
}

/// `host` is an error if the root or its settings cannot be used. The machine is checked even then.
pub fn doctor(host: Result<Host>) -> Diagnosis {
    let mut checks = machine::checks(host.as_ref().ok().map(Host::root));
    match host {
        Ok(host) => {
            checks.extend(root::checks(&host));
            checks.extend(store::checks(&host));
        }
        Err(error) => checks.push(root::cannot_open(&error)),
    }
    Diagnosis {
        healthy: checks.iter().all(|check| check.status != Verdict::Failed),
        checks,
    }
}
