//! Marks: small objects that keep every later push from relying on a layer's object.
//!
//! A mark stays for as long as its object does, since a `gc` may be about to act on it. Only its kind can change.
//! Each kind has a different length, so a list shows the kind of every mark without reading any.

use serde::{Deserialize, Serialize};
use snapblk_cache::{Context, Result};

use crate::store::{Store, keys};

/// Why a layer's object is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// Nothing names the object. The grace period runs from when the mark was written.
    Unused,
    /// The object was marked for another reason, and has turned out to be in use.
    InUse,
    /// The object cannot be read. A push from a host that has the layer will repair it.
    Damaged,
}

impl Mark {
    /// The kind of a mark that is this long. An unknown length counts as in use, which lets nothing be deleted.
    pub fn of_length(bytes: u64) -> Self {
        if bytes == Self::Unused.length() {
            Self::Unused
        } else if bytes == Self::Damaged.length() {
            Self::Damaged
        } else {
            Self::InUse
        }
    }

    /// The mark of the object with this key, if it has one.
    pub fn read(store: &dyn Store, object_key: &str) -> Result<Option<Self>> {
        let key = keys::mark(object_key);
        let length = store
            .length(&key)
            .context(|| format!("cannot check {}", store.url_of(&key)))?;
        Ok(length.map(Self::of_length))
    }

    /// Marks the object with this key, in place of any mark that it has.
    pub fn write(self, store: &dyn Store, object_key: &str) -> Result<()> {
        let key = keys::mark(object_key);
        store
            .put(&key, self.body())
            .context(|| format!("cannot write {}", store.url_of(&key)))
    }

    fn length(self) -> u64 {
        self.body().len() as u64
    }

    fn body(self) -> &'static [u8] {
        match self {
            Self::Unused => b"",
            Self::InUse => b"in use\n",
            Self::Damaged => b"damaged\n",
        }
    }
}
