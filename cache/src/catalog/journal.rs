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
use super::subject::Subject;
use crate::host::lock::Lock;
use crate::layer;
use crate::{Context, Result};

impl Catalog {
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
