//! Runs transactions, and makes them durable.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;

use rusqlite::{Params, Transaction, TransactionBehavior};

use super::connection::Catalog;
use super::error::needs_recovery;
use super::subject::Subject;
use super::turns::Turn;
use super::{migrate, reserve};
use crate::host::medium;
use crate::model::error::if_present;
use crate::{Code, Context, Error, Result};

/// Whether lines that are appended to the journal are synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Durability {
    Synced,
    Unsynced,
}

/// An open transaction, through which the catalog is changed.
#[derive(Debug)]
pub struct Edit<'a> {
    pub(super) catalog: &'a Catalog,
    /// The subjects whose facts must be written to the journal after the commit.
    changed: RefCell<BTreeSet<Subject>>,
    journal_durability: Cell<Durability>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        Self {
            catalog,
            changed: RefCell::default(),
            journal_durability: Cell::new(Durability::Synced),
        }
    }

    /// The catalog, whose reads see this transaction's changes.
    pub fn catalog(&self) -> &'a Catalog {
        self.catalog
    }

    /// Skips the sync of the journal after this transaction.
    ///
    /// That is safe only if the transaction lets go of no layer, and another transaction follows
    /// before the command answers.
    pub fn leave_journal_unsynced(&self) {
        self.journal_durability.set(Durability::Unsynced);
    }

    /// Notes that a subject's rows change. Every write must call this, or the journal will miss it.
    pub(super) fn touch(&self, subject: Subject) {
        self.changed.borrow_mut().insert(subject);
    }

    /// Runs one statement that returns no rows.
    pub(super) fn run(&self, statement: &str, parameters: impl Params) -> Result<()> {
        let db = self.catalog.db()?;
        db.prepare_cached(statement)?.execute(parameters)?;
        Ok(())
    }
}

impl Catalog {
    /// Makes changes in one durable transaction. Reads inside `change` see them.
    pub fn edit<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let turn = self.wait_for_turn()?;
        let db = self.db()?;
        let transaction = Transaction::new_unchecked(&db, TransactionBehavior::Immediate)?;
        let journaled = self.check_current()?;

        let edit = Edit::new(self);
        let value = change(&edit)?;
        let changed = edit.changed.take();
        if changed.is_empty() {
            transaction.commit()?;
            return Ok(value);
        }

        edit.note_changes(&changed, journaled)?;
        transaction.commit()?;
        drop(turn);
        self.try_to_update_journal(edit.journal_durability.get());
        Ok(value)
    }

    /// Makes changes in a transaction that is then rolled back.
    pub fn edit_and_roll_back<T>(&self, change: impl FnOnce(&Edit<'_>) -> Result<T>) -> Result<T> {
        let _turn = self.wait_for_turn()?;
        let db = self.db()?;
        let _transaction = Transaction::new_unchecked(&db, TransactionBehavior::Immediate)?;
        change(&Edit::new(self))
    }

    /// Like [`Self::edit`], for a change that frees space, and so must work on a full disk. It may
    /// spend the reserve, and then runs `change` a second time.
    pub fn edit_to_free<T>(&self, change: impl Fn(&Edit<'_>) -> Result<T>) -> Result<T> {
        reserve::spend_if_needed(&self.root, || self.edit(&change))
    }

    /// Like [`Self::edit`], for a change that can be left out while the disk is full.
    pub fn edit_if_room(&self, change: impl FnOnce(&Edit<'_>) -> Result<()>) -> Result<()> {
        match self.edit(change) {
            Err(error) if error.code == Code::NoSpace => Ok(()),
            result => result,
        }
    }

    /// Sets the reserve aside again, if it was spent and there is room.
    pub fn refill_reserve(&self) {
        reserve::refill(&self.root);
    }

    /// Makes sure that any crash comes back to the state that can be read now.
    ///
    /// A commit that was killed, or whose sync failed, leaves its transaction in SQLite's log. Then
    /// one of two things happens:
    ///
    /// - If the next process is the only one, it sees the transaction, although a power cut would
    ///   still undo it.
    /// - Otherwise nobody sees the transaction until every process has exited, and then it takes
    ///   effect.
    ///
    /// So this commits a write that changes nothing. That syncs the transaction in the first case,
    /// and overwrites it in the second.
    pub fn sync(&self) -> Result<()> {
        let turn = self.wait_for_turn()?;
        let db = self.db()?;
        self.check_current()?;

        let empty_write = format!("PRAGMA application_id = {}", migrate::APPLICATION_ID);
        match db.execute_batch(&empty_write).map_err(Error::from) {
            Ok(()) => {}
            // Overwriting takes no space, unless the filesystem copies on write. So there was
            // nothing to overwrite, and a sync is enough.
            Err(error) if error.code == Code::NoSpace => self.sync_log()?,
            Err(error) => return Err(error),
        }
        drop(turn);
        self.try_to_update_journal(Durability::Synced);
        Ok(())
    }

    /// A transaction that is open has had its turn, and a catalog in memory has no other writer.
    fn wait_for_turn(&self) -> Result<Option<Turn>> {
        if self.is_in_memory() || !self.db()?.is_autocommit() {
            return Ok(None);
        }
        Ok(Some(Turn::wait(&self.root)?))
    }

    /// Only the log can hold unsynced transactions. The database itself is not opened, since
    /// closing any descriptor of it would drop SQLite's locks.
    fn sync_log(&self) -> Result<()> {
        let path = self.root.catalog().with_extension("db-wal");
        let failed = || format!("cannot sync {}", path.display());
        if let Some(log) = if_present(File::open(&path)).context(failed)? {
            medium::sync(&log).context(failed)?;
        }
        Ok(())
    }

    fn try_to_update_journal(&self, durability: Durability) {
        // The transaction has taken effect whatever happens here. The next one makes up for a
        // failure, and `doctor` reports a failure that lasts.
        let _ = self.update_journal(durability);
    }

    /// Fails unless this is still the root's catalog, with all of its transactions. Returns the
    /// last transaction that the journal has.
    fn check_current(&self) -> Result<Option<i64>> {
        if !self.is_still_in_place() {
            return Err(needs_recovery("its file has been deleted or replaced"));
        }
        self.check_not_behind()
    }
}
