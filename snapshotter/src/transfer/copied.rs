//! The result that import and export have in common.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;

/// The result of an import or an export.
#[derive(Debug, Serialize, Deserialize)]
pub struct Copied {
    /// The snapshot.
    #[serde(flatten)]
    pub entry: Entry,
    /// The length of its blocks that are not zero.
    pub data_bytes: u64,
}
