//! The catalog: which disks and snapshots this host has, in one SQLite database.

mod holds;
mod image;
mod limits;
mod persistence;
mod read;
mod record;
mod vm;
mod write;

use std::fs::{self, File};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

pub use self::holds::Hold;
pub use self::image::Image;
pub use self::limits::Limits;
pub use self::persistence::{Persistence, Policy, Standing};
pub use self::read::Generation;
pub use self::record::{Details, Entry, Kind, Origin, Record, StoreAddress, StoredLayer, timestamp};
pub use self::vm::{Layered, Part, Platform, Vm};
pub use self::write::Edit;
use crate::error::if_present;
use crate::lock::Lock;
use crate::root::Root;
use crate::{Code, Context, Error, Result, format, medium};

/// "SBLK", so that `file` and we can tell the database from any other.
const APPLICATION_ID: u32 = 0x5342_4c4b;
/// Enough for the log of a large removal, and for SQLite's shared index.
const RESERVE_BYTES: u64 = 4 << 20;
const BUSY_POLL: Duration = Duration::from_micros(500);
/// About a minute.
const BUSY_POLLS: i32 = 100_000;

/// One connection to a root's catalog.
#[derive(Debug)]
pub struct Catalog {
    root: Root,
    db: Connection,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let failure = error.sqlite_error().map(|failure| (failure.code, failure.extended_code.get()));
        let (code, remedy) = match failure {
            Some((ErrorCode::DiskFull, _) | (_, rusqlite::ffi::SQLITE_IOERR_SHMSIZE)) => {
                (Code::NoSpace, "; free some space and try again")
            }
            Some((ErrorCode::DatabaseBusy, _)) => (Code::Busy, "; a stopped snapblk process may hold it"),
            Some((ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase, _)) => (Code::Corrupt, ""),
            _ => (Code::Failed, ""),
        };
        code.error(format!("catalog: {error}{remedy}"))
    }
}

impl Catalog {
    /// Opens the catalog, creating it if need be.
    pub fn open(root: &Root) -> Result<Self> {
        let db = with_reserve(root, || connect(root))
            .context(|| format!("cannot open {}", root.catalog().display()))?;
        Ok(Self { root: root.clone(), db })
    }

    /// The root that it describes.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Makes changes in one durable transaction. Reads inside `change` see them.
    pub fn edit<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let transaction = Transaction::new_unchecked(&self.db, TransactionBehavior::Immediate)?;
        let value = change(&Edit(self))?;
        transaction.commit()?;
        Ok(value)
    }

    /// Makes changes, and takes them back.
    pub fn rehearse<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let _transaction = Transaction::new_unchecked(&self.db, TransactionBehavior::Immediate)?;
        change(&Edit(self))
    }

    /// Like [`Self::edit`], for a change that frees space, and so must work on a full disk.
    pub fn edit_to_free<T>(&self, change: impl Fn(&Edit<'_>) -> Result<T>) -> Result<T> {
        with_reserve(&self.root, || self.edit(&change))
    }

    /// Sets the reserve aside again, if it was spent and there is room.
    pub fn restock(&self) {
        restock(&self.root);
    }

    /// Makes what can be read now the state that any crash comes back to.
    ///
    /// A commit that was killed, or whose sync failed, leaves its transaction in the log. If the next
    /// process is the only one, it reads that, though a power cut would still take it back. If not, nobody
    /// sees it until all have exited, and then it takes effect. A commit of ours syncs the one and
    /// overwrites the other.
    pub fn sync(&self) -> Result<()> {
        match self.db.execute_batch(&format!("PRAGMA application_id = {APPLICATION_ID}")).map_err(Error::from)
        {
            // Unless the filesystem copies on write, overwriting takes no room: there was nothing to overwrite.
            Err(error) if error.code == Code::NoSpace => {}
            committed => return committed,
        }
        // Only the log can hold unsynced transactions. Closing a descriptor of the database itself
        // would drop SQLite's locks on it.
        let path = self.root.catalog().with_extension("db-wal");
        let sync = || if_present(File::open(&path))?.map_or(Ok(()), |log| medium::sync(&log));
        sync().context(|| format!("cannot sync {}", path.display()))
    }

    /// Runs several reads against one state of the catalog.
    fn consistently<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let _transaction = self.db.is_autocommit().then(|| self.db.unchecked_transaction()).transpose()?;
        read()
    }
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(std::io::Error::from)?)
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Code::Corrupt.error(format!("catalog: a row is damaged: {error}")))
}

fn connect(root: &Root) -> Result<Connection> {
    let mut db = Connection::open(root.catalog())?;
    // SQLite's own back-off sleeps for up to 100 ms, and our transactions take one.
    db.busy_handler(Some(|polls| {
        std::thread::sleep(BUSY_POLL);
        polls < BUSY_POLLS
    }))?;
    // Each command is a process of its own. A checkpoint on every close would triple its syncs, and
    // a long log would slow every open.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA foreign_keys = ON")?;
    let version = || db.query_row("PRAGMA user_version", [], |row| row.get::<_, u32>(0));
    if version()? == 0 {
        let _creating = Lock::wait(&root.run().join("catalog"))?;
        if version()? == 0 {
            db.execute_batch(&format!(
                "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {}
                 PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {}; COMMIT",
                include_str!("schema.sql"),
                format::CATALOG.0
            ))?;
            medium::sync_folder(root.path())?;
            restock(root);
        }
    }
    let requires: Vec<String> = db
        .prepare("SELECT feature FROM requires")?
        .query_map([], |row| row.get(0))?
        .collect::<rusqlite::Result<_>>()?;
    format::CATALOG.check(version()?, requires)?;
    Ok(db)
}

fn with_reserve<T>(root: &Root, attempt: impl Fn() -> Result<T>) -> Result<T> {
    match attempt() {
        Err(error) if error.code == Code::NoSpace && fs::remove_file(root.reserve()).is_ok() => {
            // Some filesystems hand freed blocks out only after their next commit.
            rustix::fs::syncfs(File::open(root.path())?)?;
            attempt()
        }
        other => other,
    }
}

fn restock(root: &Root) {
    if let Ok(file) = File::create_new(root.reserve())
        && rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES).is_err()
    {
        let _ = fs::remove_file(root.reserve());
    }
}
