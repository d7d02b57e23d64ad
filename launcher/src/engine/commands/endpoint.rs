//! What `import` reads from, and what `export` writes to.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

pub struct Endpoint<'a> {
    /// A path, or an image's reference. If there is a `stream`, this only names it in messages.
    pub name: OsString,
    /// A pipe or a file that the caller has open.
    pub stream: Option<BorrowedFd<'a>>,
}

impl Endpoint<'_> {
    pub fn named(name: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            stream: None,
        }
    }
}
