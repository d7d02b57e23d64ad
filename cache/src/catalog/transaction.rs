//! Transactions.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;

use rusqlite::{Params, Transaction, TransactionBehavior};

use super::connection::{Catalog, inode_of};
use super::error::lost;
use super::migrate;
use super::reserve::{restock, with_reserve};
use super::subject::Subject;
use crate::host::medium;
use crate::model::error::if_present;
use crate::{Code, Context, Error, Result};

/// An open transaction.
#[derive(Debug)]
pub struct Edit<'a> {
    pub(super) catalog: &'a Catalog,
    /// What the journal must be told of.
    pub(super) changed: RefCell<BTreeSet<Subject>>,
    pub(super) syncs_journal: Cell<bool>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        Self {
            catalog,
            changed: RefCell::default(),
            syncs_journal: Cell::new(true),
        }
    }

    /// Spares a sync, in a transaction that lets go of no layer and that another follows before the command answers.
    pub fn leave_journal_unsynced(&self) {
        self.syncs_journal.set(false);
    }

    /// Every change to a subject's rows calls this.
    pub(super) fn touch(&self, subject: Subject) {
        self.changed.borrow_mut().insert(subject);
    }

    pub(super) fn run(&self, statement: &str, parameters: impl Params) -> Result<()> {
        self.catalog
            .db()?
            .prepare_cached(statement)?
            .execute(parameters)?;
        Ok(())
    }
}

impl Catalog {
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
}
