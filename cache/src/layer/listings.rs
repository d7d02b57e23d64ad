//! What later imports need to know of a layer: its listings, and whether it is damaged. Both lie in its folder, so
//! that they go when it does.
//!
//! A listing only lets later imports share the layer. It is never synced, and has a checksum of its own.

use std::fs;
use std::path::PathBuf;

use super::file_names::{DAMAGED, LISTING_PREFIX};
use super::folder::Layer;
use crate::Result;
use crate::model::error::if_present;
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

    /// Notes whether the layer's data has been found damaged. No import shares such a layer, so importing an image
    /// again makes a sound one.
    pub fn set_damaged(&self, is_damaged: bool) -> Result<()> {
        let marker = self.path.join(DAMAGED);
        if is_damaged {
            fs::write(marker, [])?;
        } else {
            if_present(fs::remove_file(marker))?;
        }
        Ok(())
    }

    /// Whether [`Self::set_damaged`] has said so.
    pub fn is_known_damaged(&self) -> bool {
        self.path.join(DAMAGED).exists()
    }

    fn listing_path(&self, key: ImportKey) -> PathBuf {
        self.path.join(format!("{LISTING_PREFIX}{key}"))
    }
}
