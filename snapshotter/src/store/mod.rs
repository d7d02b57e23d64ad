//! Where snapshots last: an S3 bucket or a directory, behind one blocking interface.

mod directory;
mod hedge;
pub mod keys;
mod mirror;
mod multipart;
mod opener;
mod s3;
mod s3_error;
mod s3_range;

use std::ops::Range;
use std::time::SystemTime;

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::{Code, Error, Result};

pub use self::directory::FileBody;
pub use self::opener::Stores;

/// Keys are relative to the store's prefix, and made by [`keys`].
pub trait Store: Send + Sync {
    /// How to reach it again.
    fn address(&self) -> &StoreAddress;

    /// A whole object, if it exists. One longer than `max_bytes` is corrupt.
    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>>;

    /// An object's length, if it exists.
    fn length(&self, key: &str) -> Result<Option<u64>>;

    /// Starts to read part of an object that must exist.
    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>>;

    /// Reads a few bytes of an object from the store itself, and never from a mirror.
    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked>;

    /// Writes an object whole, unless it exists.
    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created>;

    /// Writes an object whole, in the place of any other.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// Deletes an object, if it exists.
    fn delete(&self, key: &str) -> Result<()>;

    /// Starts to write an object of at most `max_bytes`, in the place of any other.
    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>>;

    /// The first `limit` objects whose keys start with `prefix`. Not every store gives them in order.
    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>>;

    /// The uploads that were started, and neither finished nor aborted.
    fn unfinished(&self) -> Result<Vec<Unfinished>>;

    /// Deletes what such an upload has sent.
    fn abort(&self, upload: &Unfinished) -> Result<()>;

    /// Has reads bypass the mirror for a while, if there is one, since it may have caused this damage.
    fn distrust_mirror(&self, _damage: &Error) {}

    /// Fails if the store itself is not there, where finding nothing in it would not have said so.
    fn check_exists(&self) -> Result<()> {
        Ok(())
    }

    /// An object, as a message names it.
    fn url_of(&self, key: &str) -> String {
        format!("{}/{key}", self.address().url)
    }
}

/// What came of a look into an object.
pub enum Peeked {
    Bytes(Vec<u8>),
    /// The store works, but the object is missing, too short or archived.
    Unreadable(Error),
}

/// What came of creating an object.
pub enum Created {
    Yes,
    /// The key has one already.
    Taken,
    /// We may read the store, perhaps, but not write to it.
    Denied(Error),
}

impl Created {
    /// Whether it was created, where a denial is an error.
    pub fn allowed(self) -> Result<bool> {
        match self {
            Self::Denied(error) => Err(error),
            created => Ok(matches!(created, Self::Yes)),
        }
    }
}

/// An object, as a list shows it.
pub struct Listed {
    pub key: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

/// An upload that is under way, or was abandoned.
pub struct Unfinished {
    /// The key that it is for, or one in the same folder.
    pub key: String,
    /// The store's name for it.
    pub id: String,
    pub started: SystemTime,
}

/// The bytes of a range, as they arrive.
pub trait Body {
    /// Fills `bytes`, or fails.
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()>;
}

/// An object that nobody sees until it is finished. Dropping it leaves nothing behind.
pub trait Upload {
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Returns once the object is durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

fn missing() -> Error {
    Code::Corrupt.error("the object is missing")
}

/// The error for an object that a lifecycle rule has moved out of reach.
pub fn archived() -> Error {
    Code::Unavailable.error(
        "the object is in an archive storage class such as GLACIER (InvalidObjectState); restore it, or push it \
         again from a host that has it, and keep lifecycle rules away from the store",
    )
}

fn truncated() -> Error {
    Code::Corrupt.error("the object is truncated")
}

fn too_long(max_bytes: u64) -> Error {
    Code::Corrupt.error(format!("the object is longer than {max_bytes} bytes"))
}
