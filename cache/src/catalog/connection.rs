//! One connection to the catalog.

use std::cell::{Cell, Ref, RefCell};
use std::fs;
use std::os::unix::fs::MetadataExt;

use rusqlite::{Connection, Params, Row};

use crate::Result;
use crate::host::root::Root;

/// One connection to a root's catalog.
#[derive(Debug)]
pub struct Catalog {
    pub(super) root: Root,
    db: RefCell<Connection>,
    /// The inode of the file that `db` has open. A catalog in memory has none.
    pub(super) inode: Cell<Option<u64>>,
}

impl Catalog {
    pub(super) fn over(root: &Root, db: Connection, inode: Option<u64>) -> Self {
        Self {
            root: root.clone(),
            db: RefCell::new(db),
            inode: Cell::new(inode),
        }
    }

    /// The root that it describes.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// The connection. Between transactions it turns to a catalog that has been rebuilt, since a server lives long.
    pub(super) fn db(&self) -> Result<Ref<'_, Connection>> {
        if self.inode.get().is_some()
            && let Ok(mut db) = self.db.try_borrow_mut()
            && let Some(inode) =
                inode_of(&self.root).filter(|&inode| Some(inode) != self.inode.get())
        {
            *db = Self::open(&self.root)?.db.into_inner();
            self.inode.set(Some(inode));
        }
        Ok(self.db.borrow())
    }

    pub(super) fn rows<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self
            .db()?
            .prepare_cached(query)?
            .query_map(parameters, read)?
            .collect::<rusqlite::Result<_>>()?)
    }

    /// Runs several reads against one state of the catalog.
    pub(crate) fn consistently<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let db = self.db()?;
        let _transaction = db
            .is_autocommit()
            .then(|| db.unchecked_transaction())
            .transpose()?;
        read()
    }
}

pub(super) fn inode_of(root: &Root) -> Option<u64> {
    fs::metadata(root.catalog()).ok().map(|file| file.ino())
}

pub(super) fn unsigned(row: &Row<'_>, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}
