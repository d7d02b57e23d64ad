//! Keeps the journal, a second copy of the catalog, in step with it.
//!
//! Each transaction notes its subjects in the table `changes`. Their facts are appended to the
//! journal only once the transaction is durable.
//!
//! So no crash can leave the journal *ahead* of the catalog. If it is ahead, the catalog has lost
//! transactions, and nothing may be trusted or deleted until the catalog has been rebuilt.
//!
//! A crash can leave the journal *behind*. The next transaction then appends what is missing, and
//! so does whoever next opens a disk or deletes a layer.

use std::collections::BTreeSet;

use super::connection::Catalog;
use super::error::behind_journal;
use super::facts::{Fact, Facts, RecordFact};
use super::journal_compaction::{self, Outcome};
use super::journal_file::{self, Contents, Journal, Update};
use super::subject::Subject;
use super::transaction::Durability;
use crate::host::lock::Lock;
use crate::{Context, Result, layer};

/// How much earlier than others a long command compacts the journal.
const EARLY_BYTES: u64 = 512 << 10;

/// What a new journal keeps of the old one, besides what the catalog has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    Nothing,
    /// The records that only the old journal has. They may be the last trace of who owns their
    /// layers.
    UnlistedRecords,
}

impl Catalog {
    /// Brings the journal up to date, and fails if that cannot be done.
    pub fn sync_journal(&self) -> Result<()> {
        self.sync()?;
        self.update_journal(Durability::Synced)
            .context(|| self.cannot_write_journal())
    }

    /// Gives the journal what it lacks. The caller has just made the catalog durable.
    pub(super) fn update_journal(&self, durability: Durability) -> Result<()> {
        let lock = self.lock_journal()?;
        let Some(journal) = Journal::open(&self.root)? else {
            return self.consistently(|| self.rewrite_journal(Keep::UnlistedRecords));
        };
        self.consistently(|| self.catch_up(&journal, durability))?;
        drop(lock);

        if journal_compaction::compact_if_long(&self.root, 0)? == Outcome::FoundDamage {
            let _lock = self.lock_journal()?;
            self.consistently(|| self.rewrite_journal(Keep::UnlistedRecords))?;
        }
        Ok(())
    }

    /// A long command calls this before each of its transactions. It then spends the time of a compaction itself, and
    /// leaves none to a short command beside it.
    pub fn compact_journal_early(&self) {
        // The journal only stays long, and a later transaction tries again.
        let _ = journal_compaction::compact_if_long(&self.root, EARLY_BYTES);
    }

    /// Appends the facts that have changed since the journal's last transaction. The caller holds
    /// the journal's lock.
    fn catch_up(&self, journal: &Journal, durability: Durability) -> Result<()> {
        let sequence = self.sequence()?;
        if journal.sequence() >= sequence {
            return Ok(());
        }
        let Some(subjects) = self.changed_after(journal.sequence())? else {
            return self.rewrite_journal(Keep::UnlistedRecords);
        };

        let mut updates = Vec::new();
        for subject in subjects {
            let fact = self.fact(&subject)?;
            updates.push(Update { subject, fact });
        }
        self.mark_layers_recorded(updates.iter().filter_map(|update| update.fact.as_ref()));

        journal.append(updates, sequence)?;
        if durability == Durability::Synced {
            journal.sync()?;
        }
        Ok(())
    }

    /// Reads all of the journal, and rewrites it unless it says exactly what the catalog does. This
    /// picks up changes by a process of the first release, which keeps no journal.
    ///
    /// The records that only the journal has are dropped, so the caller must know that no layer is
    /// without a record.
    pub fn refresh_journal(&self) -> Result<()> {
        self.sync_journal()?;
        self.rewrite_journal_unless_exact()
            .context(|| self.cannot_write_journal())
    }

    fn rewrite_journal_unless_exact(&self) -> Result<()> {
        if self.is_journal_exact()? {
            return Ok(());
        }
        let _lock = self.lock_journal()?;
        self.consistently(|| self.rewrite_journal(Keep::Nothing))
    }

    /// This takes long, so it locks the journal only to find its end, and compares it with the catalog of that moment.
    fn is_journal_exact(&self) -> Result<bool> {
        self.consistently(|| {
            let lock = self.lock_journal()?;
            let sequence = self.sequence()?;
            let lines = journal_file::present_lines(&self.root)?;
            drop(lock);

            let mut journal = journal_file::parse(lines)?;
            if journal.damaged_lines > 0 {
                return Ok(false);
            }
            let Some(journaled) = journal.sequence.filter(|&journaled| journaled <= sequence)
            else {
                return Ok(false);
            };
            // Other commands are about to append these.
            let Some(changed) = self.changed_after(journaled)? else {
                return Ok(false);
            };
            let mut facts = self.all_facts()?;
            for subject in &changed {
                facts.remove(subject);
                journal.facts.remove(subject);
            }
            Ok(journal.facts == facts)
        })
    }

    /// The records that the journal has and the catalog lacks, although no removal was recorded.
    pub fn unlisted_records(&self) -> Result<Vec<RecordFact>> {
        let _lock = self.lock_journal()?;
        let journal = journal_file::read(&self.root)?;
        self.consistently(|| {
            let mut unlisted = Vec::new();
            for fact in self.unchanged_records(journal)?.into_values() {
                if let Fact::Record(fact) = fact
                    && self.record(fact.record.id)?.is_none()
                {
                    unlisted.push(*fact);
                }
            }
            Ok(unlisted)
        })
    }

    /// The journal's records, except those that a later transaction is known to have changed or
    /// removed.
    fn unchanged_records(&self, journal: Contents) -> Result<Facts> {
        let journaled = journal.sequence.unwrap_or(0);
        let changed = self.changed_after(journaled)?.unwrap_or_default();

        let mut facts = journal.facts;
        facts.retain(|subject, _| {
            matches!(subject, Subject::Record(_)) && !changed.contains(subject)
        });
        Ok(facts)
    }

    /// Replaces the journal with one that has all of the catalog. The caller holds the journal's
    /// lock.
    fn rewrite_journal(&self, keep: Keep) -> Result<()> {
        let old = journal_file::read(&self.root)?;
        let sequence = self.sequence()?;
        if old.sequence.is_some_and(|journaled| journaled > sequence) {
            return Err(behind_journal());
        }

        let current = self.all_facts()?;
        self.mark_layers_recorded(current.values());

        let mut facts = match keep {
            Keep::Nothing => Facts::new(),
            Keep::UnlistedRecords => self.unchanged_records(old)?,
        };
        facts.extend(current);
        journal_file::rewrite(&self.root, facts, sequence)
    }

    /// Once a durable record has a layer, the layer must not be mistaken for one that a killed
    /// command left behind.
    fn mark_layers_recorded<'a>(&self, facts: impl Iterator<Item = &'a Fact>) {
        let mut layers = BTreeSet::new();
        for fact in facts {
            if let Fact::Record(fact) = fact {
                layers.extend(fact.record.all_layers());
            }
        }
        for id in layers {
            layer::mark_recorded(&self.root, id);
        }
    }

    fn lock_journal(&self) -> Result<Lock> {
        Lock::wait(&self.root.journal_lock())
    }

    fn cannot_write_journal(&self) -> String {
        format!("cannot write {}", self.root.journal().display())
    }
}
