//! Opens the catalog, and creates it in a new root.

use std::fs;
use std::time::Duration;

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::connection::Catalog;
use super::error::needs_recovery;
use super::{migrate, reserve, turns};
use crate::host::lock::Lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::error::if_present;
use crate::{Context, Result, layer};

/// The sleep before a locked database is tried again grows by this much each time, up to the limit.
const BUSY_SLEEP_STEP: Duration = Duration::from_micros(500);
const MAX_BUSY_SLEEP: Duration = Duration::from_millis(20);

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
    db.busy_handler(Some(sleep_while_busy))?;

    // Each command is a process of its own. A checkpoint on every close would triple its syncs, and
    // a long log would slow every open.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA foreign_keys = ON",
    )?;
    Ok(())
}

/// Returns whether to try again. Our own writers take [`turns`], so this seldom runs. SQLite's own back-off sleeps
/// for up to 100 ms, while a transaction takes about 1 ms.
fn sleep_while_busy(earlier_tries: i32) -> bool {
    let tries = earlier_tries.unsigned_abs() + 1;
    std::thread::sleep(MAX_BUSY_SLEEP.min(BUSY_SLEEP_STEP * tries));
    // All but the first few sleeps are of the longest kind.
    let slept_at_most = MAX_BUSY_SLEEP * tries;
    slept_at_most < turns::TIMEOUT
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
