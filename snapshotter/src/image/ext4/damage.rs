//! The error for a filesystem that breaks the rules of its format.

use snapblk_cache::{Code, Error};

pub fn damaged(why: &str) -> Error {
    Code::Corrupt.error(format!(
        "the filesystem is damaged, since {why}; check it with e2fsck"
    ))
}
