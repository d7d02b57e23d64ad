//! Which store this host has found at each URL, and what it knows to be there.

use rusqlite::params;

use super::connection::Catalog;
use super::entry::Entry;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::StoreId;

impl Catalog {
    /// The ID of the store that this host has used at a URL, if that store had one.
    pub fn store_id(&self, url: &str) -> Result<Option<StoreId>> {
        let query = "SELECT id FROM stores WHERE url = ?";
        Ok(self.values(query, [url])?.pop())
    }

    /// The generations that this host has pushed to a store or pulled from it, with the highest
    /// numbers first.
    pub fn generations_in(&self, url: &str) -> Result<Vec<Entry>> {
        let condition = "store = ? AND generation > 0 ORDER BY generation DESC, name";
        self.entries(condition, [url])
    }
}

impl Edit<'_> {
    /// Notes the ID of the store at a URL, or that it has none.
    pub fn set_store_id(&self, url: &str, id: Option<StoreId>) -> Result<()> {
        self.touch(Subject::Store(url.into()));
        match id {
            Some(id) => self.run("REPLACE INTO stores VALUES (?, ?)", params![url, id]),
            None => self.run("DELETE FROM stores WHERE url = ?", [url]),
        }
    }
}
