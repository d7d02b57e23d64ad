//! Keeps the journal, a second copy of the catalog, in step with it.
//!
//! Each transaction notes its subjects in the table `changes`. Only once it is durable are their facts appended to
//! the journal. So no crash can leave the journal ahead of the catalog: if it is, the catalog has lost transactions,
//! and nothing may be believed or deleted until it has been rebuilt. A crash can leave the journal behind, and then
//! the next transaction, or whoever next opens a disk or deletes a layer, appends what is missing.

use std::collections::BTreeSet;

use super::connection::Catalog;
use super::error::lost;
use super::facts::{Fact, Facts, RecordFact};
use super::journal_file::{self, Journal};
use super::json::{from_json, to_json};
use super::record::Record;
use super::subject::Subject;
use super::transaction::Edit;
use crate::host::lock::Lock;
use crate::layer::{self, State};
use crate::{Context, Result};

impl Catalog {
    /// Fails if the catalog has lost transactions. Returns the last one that the journal has, if there is a journal.
    pub(super) fn check_not_behind(&self) -> Result<Option<i64>> {
        // The journal is read first, so that a transaction which ends meanwhile only puts the catalog further ahead.
        let read = || match Journal::open(&self.root)? {
            Some(journal) => Ok(Some(journal.end.sequence)),
            None => Result::Ok(journal_file::read(&self.root)?.sequence),
        };
        let journaled =
            read().context(|| format!("cannot read {}", self.root.journal().display()))?;
        if journaled > Some(self.sequence()?) {
            return Err(lost("it has lost its latest changes"));
        }
        Ok(journaled)
    }

    /// Fails if any disk's record disagrees with its layers. Without a journal, only that shows lost transactions.
    pub fn check_overlays(&self) -> Result<()> {
        // While this transaction is open, no command can give a disk another overlay.
        self.rehearse(|_| {
            self.disks()?
                .iter()
                .try_for_each(|disk| self.check_overlay(&disk.record))
        })
    }

    /// Fails if the layer that a disk's record has on top is no overlay. The caller keeps the record from changing.
    pub fn check_overlay(&self, disk: &Record) -> Result<()> {
        let Some(&top) = disk.layers.last() else {
            return Ok(());
        };
        let fault = match layer::state(&self.root, top) {
            State::Open => return Ok(()),
            State::Sealed => "has been sealed",
            State::Incomplete => "is missing",
        };
        let name = self
            .local_names(disk.id)?
            .pop()
            .map_or_else(|| disk.id.to_string(), |name| name.to_string());
        Err(lost(&format!(
            "it has layer {top} as the overlay of \"{name}\", and that {fault}"
        )))
    }

    /// Brings the journal up to date, and fails if that cannot be done.
    pub fn check_journal(&self) -> Result<()> {
        self.sync()?;
        self.update_journal(true)
            .context(|| format!("cannot write {}", self.root.journal().display()))
    }

    /// Gives the journal what it lacks. The caller has just made the catalog durable.
    pub(super) fn update_journal(&self, sync: bool) -> Result<()> {
        let _turn = self.lock_journal()?;
        let journal = Journal::open(&self.root)?.filter(|journal| !journal.is_worth_rewriting());
        self.consistently(|| {
            let sequence = self.sequence()?;
            let Some(journal) = journal else {
                return self.rewrite_journal(Keep::UnlistedRecords);
            };
            if journal.end.sequence >= sequence {
                return Ok(());
            }
            let Some(subjects) = self.changed_after(journal.end.sequence)? else {
                return self.rewrite_journal(Keep::UnlistedRecords);
            };
            let mut changes = Vec::new();
            for subject in subjects {
                let fact = self.fact(&subject)?;
                changes.push((subject, fact));
            }
            self.mark_layers_recorded(changes.iter().filter_map(|(_, fact)| fact.as_ref()));
            journal.append(changes, sequence)?;
            if sync { journal.sync() } else { Ok(()) }
        })
    }

    /// Reads all of the journal, and writes it afresh unless it says exactly what the catalog does. That takes in
    /// what a process of the first release has changed, which keeps no journal.
    ///
    /// The caller knows that no layer is without a record, so the records that only the journal has are dropped.
    pub fn refresh_journal(&self) -> Result<()> {
        self.sync()?;
        let refresh = || {
            let _turn = self.lock_journal()?;
            let journal = journal_file::read(&self.root)?;
            self.consistently(|| {
                let is_exact = journal.damaged_lines == 0
                    && journal.sequence == Some(self.sequence()?)
                    && journal.facts == self.all_facts()?;
                if is_exact {
                    Ok(())
                } else {
                    self.rewrite_journal(Keep::Nothing)
                }
            })
        };
        refresh().context(|| format!("cannot write {}", self.root.journal().display()))
    }

    /// The records that the journal has and the catalog lacks, although no removal was recorded.
    pub fn unlisted_records(&self) -> Result<Vec<RecordFact>> {
        let _turn = self.lock_journal()?;
        let journal = journal_file::read(&self.root)?;
        self.consistently(|| {
            let pending = self
                .changed_after(journal.sequence.unwrap_or(0))?
                .unwrap_or_default();
            let mut unlisted = Vec::new();
            for (subject, fact) in journal.facts {
                if let Fact::Record(fact) = fact
                    && !pending.contains(&subject)
                    && self.record(fact.record.id)?.is_none()
                {
                    unlisted.push(*fact);
                }
            }
            Ok(unlisted)
        })
    }

    /// The caller holds the journal's lock.
    fn rewrite_journal(&self, keep: Keep) -> Result<()> {
        let old = journal_file::read(&self.root)?;
        let sequence = self.sequence()?;
        if old.sequence > Some(sequence) {
            return Err(lost("it has lost its latest changes"));
        }
        let current = self.all_facts()?;
        self.mark_layers_recorded(current.values());
        let mut facts = Facts::new();
        if keep == Keep::UnlistedRecords {
            let pending = self
                .changed_after(old.sequence.unwrap_or(0))?
                .unwrap_or_default();
            facts = old.facts;
            facts.retain(|subject, _| {
                matches!(subject, Subject::Record(_)) && !pending.contains(subject)
            });
        }
        facts.extend(current);
        journal_file::rewrite(&self.root, facts, sequence)
    }

    /// Once a durable record has a layer, nothing may take that for the litter of a killed command.
    fn mark_layers_recorded<'a>(&self, facts: impl Iterator<Item = &'a Fact>) {
        let mut layers = BTreeSet::new();
        for fact in facts {
            if let Fact::Record(fact) = fact {
                layers.extend(fact.record.all_layers());
            }
        }
        layers
            .into_iter()
            .for_each(|id| layer::mark_recorded(&self.root, id));
    }

    /// The subjects of the transactions after `sequence`, or `None` if the table no longer goes back so far.
    fn changed_after(&self, sequence: i64) -> Result<Option<BTreeSet<Subject>>> {
        let query = "SELECT sequence, subjects FROM changes WHERE sequence > ? ORDER BY sequence";
        let rows: Vec<(i64, String)> =
            self.rows(query, [sequence], |row| Ok((row.get(0)?, row.get(1)?)))?;
        if rows
            .first()
            .is_some_and(|(first, _)| *first != sequence + 1)
        {
            return Ok(None);
        }
        let mut subjects = BTreeSet::new();
        for (_, text) in rows {
            subjects.extend(from_json::<Vec<Subject>>(&text)?);
        }
        Ok(Some(subjects))
    }

    /// The number of the catalog's last transaction.
    fn sequence(&self) -> Result<i64> {
        Ok(self.rows(
            "SELECT coalesce(max(sequence), 0) FROM changes",
            [],
            |row| row.get(0),
        )?[0])
    }

    pub(super) fn lock_journal(&self) -> Result<Lock> {
        Lock::wait(&self.root.journal_lock())
    }
}

/// What a new journal keeps of the old one, beside what the catalog has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    Nothing,
    /// They may be all that says whose some layers are.
    UnlistedRecords,
}

impl Edit<'_> {
    /// Notes this transaction's subjects, and drops the notes from before `journaled`. Says whether it had any.
    pub(super) fn note_changes(&self, journaled: Option<i64>) -> Result<bool> {
        let subjects = self.changed.take();
        if subjects.is_empty() {
            return Ok(false);
        }
        self.run(
            "INSERT INTO changes (subjects) VALUES (?)",
            [to_json(&subjects)?],
        )?;
        self.run(
            "DELETE FROM changes WHERE sequence <= ?",
            [journaled.unwrap_or(0)],
        )?;
        Ok(true)
    }
}
