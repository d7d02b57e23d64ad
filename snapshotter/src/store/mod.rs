//! Where snapshots last: an S3 bucket or a directory, behind one blocking interface.

mod directory;
pub mod keys;
mod multipart;
mod s3;
mod s3_error;
mod s3_range;

use std::ops::Range;
use std::sync::Arc;

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::{Code, Error, Result};

use self::directory::Directory;
pub use self::directory::FileBody;
use self::s3::S3;
use crate::process::Work;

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

    /// Writes an object whole, unless it exists. Returns false if it does.
    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool>;

    /// Starts to write an object of at most `max_bytes`, under a key that nobody else will use.
    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>>;

    /// The first `limit` keys that start with `prefix`, in order.
    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<String>>;

    /// Fails if the store itself is not there, where finding nothing in it would not have said so.
    fn check_exists(&self) -> Result<()> {
        Ok(())
    }

    /// An object, as a message names it.
    fn url_of(&self, key: &str) -> String {
        format!("{}/{key}", self.address().url)
    }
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

/// The store that the command named, reached as its environment says.
pub fn open_current(work: &Work<'_>) -> Result<Arc<dyn Store>> {
    open(work, &StoreAddress { url: work.store_url.clone(), endpoint: None, region: None, profile: None })
}

/// What `address` leaves open comes from the environment.
pub fn open(work: &Work<'_>, address: &StoreAddress) -> Result<Arc<dyn Store>> {
    let root = work.catalog.root();
    Ok(match address.url.strip_prefix("s3://") {
        Some(location) => Arc::new(S3::connect(address, location, root.run())?),
        None => Arc::new(Directory::new(address.clone(), root.default_store() == *address.url)),
    })
}

fn missing() -> Error {
    Code::Corrupt.error("the object is missing")
}

fn truncated() -> Error {
    Code::Corrupt.error("the object is truncated")
}

fn too_long(max_bytes: u64) -> Error {
    Code::Corrupt.error(format!("the object is longer than {max_bytes} bytes"))
}
