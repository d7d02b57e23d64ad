//! Opening the catalog.

use std::fs;
use std::time::Duration;

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::connection::{Catalog, inode_of};
use super::error::lost;
use super::migrate;
use super::reserve::{restock, with_reserve};
use crate::host::lock::Lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::error::if_present;
use crate::{Context, Result, layer};

const BUSY_POLL: Duration = Duration::from_micros(500);

/// About a minute.
const BUSY_POLLS: i32 = 100_000;

impl Catalog {
    /// Opens the catalog, and creates it in a new root. Fails if it has been lost, or has lost transactions.
    pub fn open(root: &Root) -> Result<Self> {
        let open = || {
            let catalog = Self::connect(root)?;
            if catalog.check_not_behind()?.is_none() {
                catalog.check_overlays()?;
                catalog.sync()?;
            }
            Result::Ok(catalog)
        };
        open().context(|| format!("cannot open {}", root.catalog().display()))
    }

    pub(super) fn connect(root: &Root) -> Result<Self> {
        let had_reserve = root.reserve().exists();
        let db = with_reserve(root, || connect(root))?;
        if had_reserve && !root.reserve().exists() {
            // Opening frees nothing, and the next removal will need what is left.
            restock(root);
        }
        Ok(Self::over(root, db, inode_of(root)))
    }
}

fn connect(root: &Root) -> Result<Connection> {
    // SQLite would make the file anew, and delete a log that may still be worth something. A root has its catalog
    // before it has anything else, so asking in this order never takes a new one for a lost one.
    if is_in_use(root)?
        && if_present(fs::metadata(root.catalog()))?.is_none_or(|file| file.len() == 0)
    {
        return Err(lost("it is missing or empty"));
    }
    let mut db = Connection::open(root.catalog())?;
    // SQLite's own back-off sleeps for up to 100 ms, and our transactions take one.
    db.busy_handler(Some(|polls| {
        std::thread::sleep(BUSY_POLL);
        polls < BUSY_POLLS
    }))?;
    // Each command is a process of its own. A checkpoint on every close would triple its syncs, and
    // a long log would slow every open.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA foreign_keys = ON",
    )?;
    if !migrate::is_created(&db)? {
        let _creating = Lock::wait(&root.run().join("catalog"))?;
        if !migrate::is_created(&db)? {
            if is_in_use(root)? {
                return Err(lost("it is empty"));
            }
            migrate::create(&db)?;
            medium::sync_folder(root.path())?;
            restock(root);
        }
    }
    migrate::migrate(&db)?;
    Ok(db)
}

/// Whether the root has anything that a catalog must have known of.
fn is_in_use(root: &Root) -> Result<bool> {
    Ok(root.journal().try_exists()? || layer::has_any(root)?)
}
