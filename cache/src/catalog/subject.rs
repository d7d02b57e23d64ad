//! The subjects by which the journal groups the catalog's rows.

use serde::{Deserialize, Serialize};

use crate::model::id::{HoldId, LayerId, RecordId};

/// Something that the catalog has rows about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Subject {
    Record(RecordId),
    Layer(LayerId),
    Hold(HoldId),
    /// A store, named by its URL.
    Store(String),
}
