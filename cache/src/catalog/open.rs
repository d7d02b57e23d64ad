//! Opens the catalog, and creates it in a new root.

use std::fs;
use std::time::Duration;

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::connection::Catalog;
use super::error::needs_recovery;
use super::{migrate, reserve};
use crate::host::lock::Lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::error::if_present;
use crate::{Context, Result, layer};

/// How long to sleep before trying a locked database again.
const BUSY_SLEEP: Duration = Duration::from_micros(500);
/// How often to try, which comes to about a minute.
const MAX_BUSY_TRIES: i32 = 100_000;

impl Catalog {
    /// Opens the catalog, and creates it in a new root. Fails if it has been lost, or has lost
    /// transactions.
    pub fn open(root: &Root) -> Result<Self> {
        Self::connect_and_check(root)
            .context(|| format!("cannot open {}", root.catalog().display()))
    }

    fn connect_and_check(root: &Root) -> Result<Self> {
        let catalog = Self::connect(root)?;
        let journaled = catalog.check_not_behind()?;
        if journaled.is_none() {
            // Without a journal, only the layers can show that transactions were lost. The sync
            // then writes the journal.
            catalog.check_overlays()?;
            catalog.sync()?;
        }
        Ok(catalog)
    }

    /// Opens the catalog without comparing it with the journal or the layers.
    pub(super) fn connect(root: &Root) -> Result<Self> {
        let had_reserve = root.reserve().exists();
        let db = reserve::spend_if_needed(root, || open_database(root))?;
        if had_reserve && !root.reserve().exists() {
            // Opening frees no space, so the next removal will need what is left of the reserve.
            reserve::refill(root);
        }
        Ok(Self::on_disk(root, db))
    }
}

fn open_database(root: &Root) -> Result<Connection> {
    // SQLite would make a new file, and delete a log that may still be worth something. A root gets
    // its catalog before anything else, so asking in this order never takes a new root for one that
    // has lost its catalog.
    if is_in_use(root)? && is_catalog_missing(root)? {
        return Err(needs_recovery("it is missing or empty"));
    }

    let mut db = Connection::open(root.catalog())?;
    configure(&mut db)?;
    if !migrate::is_created(&db)? {
        create_tables(root, &db)?;
    }
    migrate::migrate(&db)?;
    Ok(db)
}

fn configure(db: &mut Connection) -> Result<()> {
    // SQLite's own back-off sleeps for up to 100 ms, while our transactions take about 1 ms.
    db.busy_handler(Some(|tries| {
        std::thread::sleep(BUSY_SLEEP);
        tries < MAX_BUSY_TRIES
    }))?;

    // Each command is a process of its own. A checkpoint on every close would triple its syncs, and
    // a long log would slow every open.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA foreign_keys = ON",
    )?;
    Ok(())
}

fn create_tables(root: &Root, db: &Connection) -> Result<()> {
    let _lock = Lock::wait(&root.run().join("catalog"))?;
    // Another process may have created them while we waited for the lock.
    if migrate::is_created(db)? {
        return Ok(());
    }
    if is_in_use(root)? {
        return Err(needs_recovery("it is empty"));
    }

    migrate::create(db)?;
    medium::sync_folder(root.path())?;
    reserve::refill(root);
    Ok(())
}

/// Whether the root has anything that a catalog must have known of.
fn is_in_use(root: &Root) -> Result<bool> {
    Ok(root.journal().try_exists()? || layer::has_any(root)?)
}

fn is_catalog_missing(root: &Root) -> Result<bool> {
    match if_present(fs::metadata(root.catalog()))? {
        Some(file) => Ok(file.len() == 0),
        None => Ok(true),
    }
}
