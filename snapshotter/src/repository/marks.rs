//! Marks: small objects that keep every later push from relying on a layer's object.
//!
//! A mark is never taken back, since a `gc` may be about to act on it. Its length tells its kind, so a list does too.

use snapblk_cache::{Context, Result};

use crate::store::{Store, keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// Nothing names the object. The grace period runs from when this was written.
    Unused,
    /// Something names it after all.
    InUse,
    /// It cannot be read, and waits for a push from a host that has the layer.
    Damaged,
}

impl Mark {
    pub fn of_length(bytes: u64) -> Self {
        let is_it = |mark: &Self| mark.body().len() as u64 == bytes;
        [Self::Unused, Self::Damaged]
            .into_iter()
            .find(is_it)
            .unwrap_or(Self::InUse)
    }

    /// The mark of the object with this key, if it has one.
    pub fn read(store: &dyn Store, object: &str) -> Result<Option<Self>> {
        let key = keys::mark(object);
        let length = store
            .length(&key)
            .context(|| format!("cannot check {}", store.url_of(&key)))?;
        Ok(length.map(Self::of_length))
    }

    pub fn write(self, store: &dyn Store, object: &str) -> Result<()> {
        let key = keys::mark(object);
        store
            .put(&key, self.body())
            .context(|| format!("cannot write {}", store.url_of(&key)))
    }

    fn body(self) -> &'static [u8] {
        match self {
            Self::Unused => b"",
            Self::InUse => b"in use\n",
            Self::Damaged => b"damaged\n",
        }
    }
}
