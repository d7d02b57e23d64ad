//! The catalog: which disks and snapshots this host has, in one SQLite database.

mod attempts;
mod facts;
mod holds;
mod image;
mod journal;
mod journal_file;
mod limits;
mod migrate;
mod origins;
mod persistence;
mod read;
mod rebuild;
mod record;
mod stores;
mod vm;
mod write;

use std::cell::{Cell, Ref, RefCell};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior, ffi};

pub use self::attempts::Attempt;
pub use self::facts::RecordFact;
pub use self::holds::Hold;
pub use self::image::Image;
pub use self::limits::Limits;
pub use self::origins::{Origin, StoreAddress, StoredLayer};
pub use self::read::Generation;
pub use self::rebuild::Rebuilt;
pub use self::record::{Details, Entry, Kind, Record, timestamp};
pub use self::vm::{Layered, Platform, Vm};
pub use self::write::Edit;
use crate::host::lock::Lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::error::if_present;
pub use crate::model::part::Part;
use crate::{Code, Context, Error, Result, layer};

/// Enough for the log of a large removal, and for SQLite's shared index.
const RESERVE_BYTES: u64 = 4 << 20;
const BUSY_POLL: Duration = Duration::from_micros(500);
/// About a minute.
const BUSY_POLLS: i32 = 100_000;

/// What to do about a catalog that is lost, or that disagrees with the layers.
const RECOVER_REMEDY: &str = "nothing has been deleted; run \"snapblk recover\"";

/// One connection to a root's catalog.
#[derive(Debug)]
pub struct Catalog {
    root: Root,
    db: RefCell<Connection>,
    /// The inode of the file that `db` has open. A catalog in memory has none.
    inode: Cell<Option<u64>>,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let failure = error
            .sqlite_error()
            .map(|failure| (failure.code, failure.extended_code.get()));
        let (code, remedy) = match failure {
            Some((ErrorCode::DiskFull, _) | (_, ffi::SQLITE_IOERR_SHMSIZE)) => {
                (Code::NoSpace, "; free some space and try again")
            }
            Some((ErrorCode::DatabaseBusy, _)) => {
                (Code::Busy, "; a stopped snapblk process may hold it")
            }
            Some(
                (ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase, _)
                | (_, ffi::SQLITE_IOERR_SHORT_READ),
            ) => {
                return lost(&error.to_string());
            }
            _ => (Code::Failed, ""),
        };
        code.error(format!("catalog: {error}{remedy}"))
    }
}

/// The error for a catalog that cannot be believed.
fn lost(why: &str) -> Error {
    Code::Corrupt.error(format!(
        "the catalog cannot be used, since {why}; {RECOVER_REMEDY}"
    ))
}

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

    fn connect(root: &Root) -> Result<Self> {
        let had_reserve = root.reserve().exists();
        let db = with_reserve(root, || connect(root))?;
        if had_reserve && !root.reserve().exists() {
            // Opening frees nothing, and the next removal will need what is left.
            restock(root);
        }
        Ok(Self::over(root, db, inode_of(root)))
    }

    fn over(root: &Root, db: Connection, inode: Option<u64>) -> Self {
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

    /// Makes changes in one durable transaction. Reads inside `change` see them.
    pub fn edit<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let db = self.db()?;
        let transaction = Transaction::new_unchecked(&db, TransactionBehavior::Immediate)?;
        let journaled = self.check_current()?;
        let edit = Edit::new(self);
        let value = change(&edit)?;
        let has_changed = edit.note_changes(journaled)?;
        transaction.commit()?;
        if has_changed {
            self.try_to_update_journal(edit.syncs_journal.get());
        }
        Ok(value)
    }

    /// Makes changes, and takes them back.
    pub fn rehearse<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let db = self.db()?;
        let _transaction = Transaction::new_unchecked(&db, TransactionBehavior::Immediate)?;
        change(&Edit::new(self))
    }

    /// Like [`Self::edit`], for a change that frees space, and so must work on a full disk.
    pub fn edit_to_free<T>(&self, change: impl Fn(&Edit<'_>) -> Result<T>) -> Result<T> {
        with_reserve(&self.root, || self.edit(&change))
    }

    /// Like [`Self::edit`], for a change that can wait while the disk is full.
    pub fn edit_if_room(&self, change: impl FnOnce(&Edit<'_>) -> Result<()>) -> Result<()> {
        match self.edit(change) {
            Err(error) if error.code == Code::NoSpace => Ok(()),
            other => other,
        }
    }

    /// Sets the reserve aside again, as far as it was spent and there is room.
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
        let db = self.db()?;
        self.check_current()?;
        let commit = format!("PRAGMA application_id = {}", migrate::APPLICATION_ID);
        match db.execute_batch(&commit).map_err(Error::from) {
            // Unless the filesystem copies on write, overwriting takes no room: there was nothing to overwrite.
            Err(error) if error.code == Code::NoSpace => self.sync_log()?,
            committed => committed?,
        }
        self.try_to_update_journal(true);
        Ok(())
    }

    /// Only the log can hold unsynced transactions. Closing a descriptor of the database itself
    /// would drop SQLite's locks on it.
    fn sync_log(&self) -> Result<()> {
        let path = self.root.catalog().with_extension("db-wal");
        let sync = || if_present(File::open(&path))?.map_or(Ok(()), |log| medium::sync(&log));
        sync().context(|| format!("cannot sync {}", path.display()))
    }

    /// Reads every page, and fails if any is damaged.
    pub fn check_pages(&self) -> Result<()> {
        match self
            .rows::<String>("PRAGMA integrity_check(1)", [], |row| row.get(0))?
            .pop()
        {
            Some(verdict) if verdict != "ok" => {
                Err(lost(&format!("it is damaged ({})", verdict.escape_debug())))
            }
            _ => Ok(()),
        }
    }

    /// The transaction has taken effect whatever comes of this. The next one makes up for a failure, and
    /// `doctor` reports one that lasts.
    fn try_to_update_journal(&self, sync: bool) {
        let _ = self.update_journal(sync);
    }

    /// Fails unless this is still the root's catalog, with all of its transactions. Returns the journal's last.
    fn check_current(&self) -> Result<Option<i64>> {
        if inode_of(&self.root) != self.inode.get() {
            return Err(lost("its file has been deleted or replaced"));
        }
        self.check_not_behind()
    }

    /// The connection. Between transactions it turns to a catalog that has been rebuilt, since a server lives long.
    fn db(&self) -> Result<Ref<'_, Connection>> {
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

fn inode_of(root: &Root) -> Option<u64> {
    fs::metadata(root.catalog()).ok().map(|file| file.ino())
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(std::io::Error::from)?)
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| lost(&format!("a row is damaged ({error})")))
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
    let Ok(file) = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(root.reserve())
    else {
        return;
    };
    let has_room_for =
        |bytes| rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes).is_ok();
    let shares = [1, 2, 4, 8].map(|parts| RESERVE_BYTES / parts);
    let is_whole = file
        .metadata()
        .is_ok_and(|file| file.len() >= RESERVE_BYTES);
    if !is_whole && !shares.into_iter().any(has_room_for) {
        let _ = fs::remove_file(root.reserve());
    }
}
