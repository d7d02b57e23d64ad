//! VHS, the format in which a layer is compressed for the store. `docs/formats.md` gives every byte.
//!
//! ```text
//! header   a skippable zstd frame, with the format's name and version
//! frames   independent zstd frames, each with some of the data blocks packed together
//! index    a skippable zstd frame, with the extents, and each frame's length and hash
//! ```
//!
//! The whole is a valid zstd stream. A reader needs only the index to fetch any frame by itself.

mod decode;
mod encode;
mod index;
mod layout;

pub use self::decode::Decoder;
pub use self::encode::{digest, encode, size_bound};
pub use self::index::{Index, MAX_INDEX_BYTES};
pub use self::layout::is_vhs;
