//! The errors that are the same for every kind of store.

use snapblk_cache::{Code, Error};

pub fn missing() -> Error {
    Code::Corrupt.error("the object is missing")
}

/// The error for an object that a lifecycle rule has moved out of reach.
pub fn archived() -> Error {
    Code::Unavailable.error(
        "the object is in an archive storage class such as GLACIER (InvalidObjectState); restore it, or push it \
         again from a host that has it, and keep lifecycle rules away from the store",
    )
}

pub fn truncated() -> Error {
    Code::Corrupt.error("the object is truncated")
}

pub fn too_long(max_bytes: u64) -> Error {
    Code::Corrupt.error(format!("the object is longer than {max_bytes} bytes"))
}

/// For a store that ignores or refuses `If-None-Match`.
pub fn no_conditions(url: &str) -> Error {
    Code::Unsupported.error(format!(
        "{url} ignores conditional writes (If-None-Match) or refuses them, so two hosts could overwrite each \
         other's generation; if only one host ever pushes a name, set allow_overwrites = true for this store in \
         snapblk.toml"
    ))
}
