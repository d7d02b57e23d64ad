//! What a command prints when it fails.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use snapblk_cache::Code;
use snapblk_cache::catalog::Entry;

use super::record::Record;

#[derive(Serialize)]
pub struct Failure {
    error: Error,
}

#[derive(Serialize)]
struct Error {
    code: Code,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    existing: Option<AttachedRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    saved: Option<AttachedRecord>,
}

impl From<&snapblk_cache::Error> for Failure {
    fn from(error: &snapblk_cache::Error) -> Self {
        let error = Error {
            code: error.code,
            message: error.message.clone(),
            existing: error.existing.as_deref().map(AttachedRecord::from),
            saved: error.saved.as_deref().map(AttachedRecord::from),
        };
        Self { error }
    }
}

/// A record that an error refers to. An error carries it in the catalog's form.
#[derive(Serialize)]
#[serde(untagged)]
enum AttachedRecord {
    Known(Box<Record>),
    /// A process of another release has sent a form that we cannot read, so it is shown as it came.
    Unknown(Value),
}

impl From<&Value> for AttachedRecord {
    fn from(value: &Value) -> Self {
        match Entry::deserialize(value) {
            Ok(entry) => Self::Known(Box::new(Record::from(&entry))),
            Err(_) => Self::Unknown(value.clone()),
        }
    }
}
