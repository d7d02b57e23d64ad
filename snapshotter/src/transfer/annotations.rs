//! The labels and the lifetime that a user gives a new disk or snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Record;

/// What the user gives a new record, beside its name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Annotations {
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How long it is to live.
    pub ttl: Option<Duration>,
}

impl Annotations {
    /// Adds them to a new record. Where they say nothing, the record keeps what it has inherited.
    pub fn apply(&self, record: &mut Record) {
        record.details.labels.extend(self.labels.clone());
        record.set_ttl(self.ttl.or(record.ttl()));
    }
}
