//! What every kind of store offers.

use std::ops::Range;
use std::time::SystemTime;

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::{Error, Result};

/// The most keys that S3 deletes in one request.
pub const MAX_BATCH_KEYS: usize = 1000;

/// A flat collection of objects. Every call blocks. Keys are relative to the store's prefix.
pub trait Store: Send + Sync {
    /// All that is needed to open this store again.
    fn address(&self) -> &StoreAddress;

    /// Reads a whole object, if it exists. An object longer than `max_bytes` counts as corrupt.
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

    /// Deletes up to [`MAX_BATCH_KEYS`] objects at once and in any order. Returns the keys that it may have left.
    fn delete_batch<'k>(&self, keys: &'k [String]) -> Result<Vec<&'k str>>;

    /// Starts to write an object of at most `max_bytes`, in the place of any other.
    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>>;

    /// Fails unless the store would take a large object under this key. It leaves nothing behind.
    fn try_upload(&self, key: &str) -> Result<()> {
        self.upload(key, 1)?.write(&[0])
    }

    /// The first `limit` objects whose keys start with `prefix`. Not every store gives them in order.
    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>>;

    /// Whether [`Self::list`] gives objects in order, as far as a sample shows.
    fn sorts_lists(&self) -> Result<bool>;

    /// Visits every object whose key starts with `prefix`, in any order, without keeping them in memory.
    fn scan(&self, prefix: &str, visit: &mut dyn FnMut(Listed) -> Result<()>) -> Result<()>;

    /// The uploads that were started, and neither finished nor aborted.
    fn unfinished(&self) -> Result<Vec<Unfinished>>;

    /// Deletes what an unfinished upload has sent.
    fn abort(&self, upload: &Unfinished) -> Result<()>;

    /// Makes reads bypass the mirror for a while, if there is one, since it may have caused this damage.
    fn distrust_mirror(&self, _damage: &Error) {}

    /// Fails if the store itself is missing. A missing directory would otherwise look like an empty store.
    fn check_exists(&self) -> Result<()> {
        Ok(())
    }

    /// The URL by which messages name an object.
    fn url_of(&self, key: &str) -> String {
        format!("{}/{key}", self.address().url)
    }
}

/// The outcome of [`Store::peek`].
pub enum Peeked {
    Bytes(Vec<u8>),
    /// The store works, but the object is missing, too short or archived.
    Unreadable(Error),
}

/// The outcome of [`Store::create`].
pub enum Created {
    Yes,
    /// The key already has an object.
    Taken,
    /// The store refuses this host's write, and would do so again.
    Denied(Error),
}

impl Created {
    /// Whether the object was created. A denial becomes an error.
    pub fn allowed(self) -> Result<bool> {
        match self {
            Self::Yes => Ok(true),
            Self::Taken => Ok(false),
            Self::Denied(error) => Err(error),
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
