//! Keeps the listings of an imported layer in its folder, so that they go when it does.
//!
//! A listing only lets later imports share the layer. It is never synced, and has a checksum of its own.

use std::fs;
use std::path::PathBuf;

use super::file_names::LISTING_PREFIX;
use super::folder::Layer;
use crate::Result;
use crate::model::id::ImportKey;

impl Layer {
    /// Keeps a listing, in place of any other with this key.
    pub fn write_listing(&self, key: ImportKey, bytes: &[u8]) -> Result<()> {
        if self.read_listing(key).as_deref() != Some(bytes) {
            fs::write(self.listing_path(key), bytes)?;
        }
        Ok(())
    }

    /// The listing with this key, if it can be read.
    pub fn read_listing(&self, key: ImportKey) -> Option<Vec<u8>> {
        fs::read(self.listing_path(key)).ok()
    }

    /// The keys of its listings.
    pub fn listing_keys(&self) -> Result<Vec<ImportKey>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            if let Some(key) = name.to_string_lossy().strip_prefix(LISTING_PREFIX) {
                keys.extend(key.parse::<ImportKey>());
            }
        }
        Ok(keys)
    }

    /// Keeps later imports from sharing the layer.
    pub fn remove_listings(&self) -> Result<()> {
        for key in self.listing_keys()? {
            fs::remove_file(self.listing_path(key))?;
        }
        Ok(())
    }

    fn listing_path(&self, key: ImportKey) -> PathBuf {
        self.path.join(format!("{LISTING_PREFIX}{key}"))
    }
}
