//! The formats of a disk image.

use serde::{Deserialize, Serialize};

/// How a file holds a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// Byte for byte.
    Raw,
    /// As one compressed layer.
    Vhs,
}
