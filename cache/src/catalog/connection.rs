//! One connection to the catalog, and the ways to query it.

use std::cell::{Cell, Ref, RefCell};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rusqlite::backup::Backup;
use rusqlite::types::FromSql;
use rusqlite::{Connection, Params, Row};
use serde::de::DeserializeOwned;

use super::json::json_column;
use crate::Result;
use crate::host::root::Root;

/// One connection to a root's catalog.
#[derive(Debug)]
pub struct Catalog {
    pub(super) root: Root,
    /// It is borrowed for as long as a query or a transaction is open.
    db: RefCell<Connection>,
    /// The inode of the file that `db` has open. A catalog in memory has none.
    inode: Cell<Option<u64>>,
}

impl Catalog {
    /// Wraps a connection that has just been made to the root's catalog file.
    pub(super) fn on_disk(root: &Root, db: Connection) -> Self {
        Self {
            root: root.clone(),
            db: RefCell::new(db),
            inode: Cell::new(catalog_inode(root)),
        }
    }

    /// Wraps a connection to a database in memory.
    pub(super) fn in_memory(root: &Root, db: Connection) -> Self {
        Self {
            root: root.clone(),
            db: RefCell::new(db),
            inode: Cell::new(None),
        }
    }

    /// The root that the catalog describes.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// The connection to the database.
    pub(super) fn db(&self) -> Result<Ref<'_, Connection>> {
        self.reconnect_if_rebuilt()?;
        Ok(self.db.borrow())
    }

    /// A server lives long, and `recover` may replace the catalog's file in the meantime.
    fn reconnect_if_rebuilt(&self) -> Result<()> {
        let Some(opened_inode) = self.inode.get() else {
            return Ok(());
        };
        // An open transaction must finish on the connection that began it.
        let Ok(mut db) = self.db.try_borrow_mut() else {
            return Ok(());
        };

        if let Some(inode) = catalog_inode(&self.root)
            && inode != opened_inode
        {
            *db = Self::open(&self.root)?.db.into_inner();
            self.inode.set(Some(inode));
        }
        Ok(())
    }

    /// A copy in memory, in which a long change can be tried without holding up other commands.
    pub fn copy_in_memory(&self) -> Result<Self> {
        let mut copy = Connection::open_in_memory()?;
        let pages_at_once = i32::MAX;
        let pause_if_busy = Duration::from_millis(1);
        Backup::new(&*self.db()?, &mut copy)?.run_to_completion(
            pages_at_once,
            pause_if_busy,
            None,
        )?;
        copy.execute_batch("PRAGMA foreign_keys = ON")?;
        Ok(Self::in_memory(&self.root, copy))
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.inode.get().is_none()
    }

    /// Whether the file that is open is still the root's catalog.
    pub(super) fn is_still_in_place(&self) -> bool {
        catalog_inode(&self.root) == self.inode.get()
    }

    /// Runs a query, and converts each row with `read_row`.
    pub(super) fn rows<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read_row: impl Fn(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let db = self.db()?;
        let mut statement = db.prepare_cached(query)?;
        let mut rows = statement.query(parameters)?;

        let mut values = Vec::new();
        while let Some(row) = rows.next()? {
            values.push(read_row(row)?);
        }
        Ok(values)
    }

    /// Runs a query that selects one column.
    pub(super) fn values<T: FromSql>(
        &self,
        query: &str,
        parameters: impl Params,
    ) -> Result<Vec<T>> {
        self.rows(query, parameters, |row| Ok(row.get(0)?))
    }

    /// Runs a query that selects one column, which holds JSON.
    pub(super) fn json_values<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl Params,
    ) -> Result<Vec<T>> {
        self.rows(query, parameters, |row| json_column(row, 0))
    }

    /// Whether a query finds any row.
    pub(super) fn exists(&self, query: &str, parameters: impl Params) -> Result<bool> {
        let db = self.db()?;
        let mut statement = db.prepare_cached(query)?;
        Ok(statement.exists(parameters)?)
    }

    /// Runs several reads against one state of the catalog.
    pub(crate) fn consistently<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let db = self.db()?;
        let is_in_transaction = !db.is_autocommit();
        if is_in_transaction {
            return read();
        }
        let _transaction = db.unchecked_transaction()?;
        read()
    }
}

fn catalog_inode(root: &Root) -> Option<u64> {
    let file = fs::metadata(root.catalog()).ok()?;
    Some(file.ino())
}

/// Reads a column that holds a `u64`. SQLite has only signed integers, so it is stored as an `i64`.
pub(super) fn u64_column(row: &Row<'_>, column: usize) -> Result<u64> {
    let signed: i64 = row.get(column)?;
    Ok(signed.cast_unsigned())
}
