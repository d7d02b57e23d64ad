//! The errors that every kind of store gives for an object that cannot be read.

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
