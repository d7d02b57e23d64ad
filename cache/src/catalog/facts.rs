//! All that the catalog knows of one subject, in the form that the journal keeps.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::attempts::Attempt;
use super::connection::Catalog;
use super::holds::Hold;
use super::limits::Limits;
use super::lookup::Generation;
use super::origins::Origin;
use super::record::Record;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::{LayerId, StoreId};
use crate::model::name::Name;
use crate::model::persistence::Persistence;

/// What is known of a subject. It stands by itself, so damage to one leaves the others whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fact {
    Record(Box<RecordFact>),
    Layer {
        id: LayerId,
        origins: Vec<Origin>,
        damaged: Vec<Origin>,
        is_removed: bool,
    },
    Hold(Hold),
    Store {
        url: String,
        id: StoreId,
    },
}

pub(super) type Facts = BTreeMap<Subject, Fact>;

/// A disk or a snapshot, with all that hangs on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordFact {
    /// The record.
    pub record: Record,
    local_names: Vec<Name>,
    generations: Vec<Generation>,
    is_pinned: bool,
    limits: Limits,
    persistence: Option<Persistence>,
    attempts: Vec<Attempt>,
}

impl Catalog {
    /// What is known of a subject, if anything.
    pub(super) fn fact(&self, subject: &Subject) -> Result<Option<Fact>> {
        match *subject {
            Subject::Record(id) => {
                let Some(record) = self.record(id)? else {
                    return Ok(None);
                };
                Ok(Some(Fact::Record(Box::new(RecordFact {
                    record,
                    local_names: self.local_names(id)?,
                    generations: self.generations(id)?,
                    is_pinned: self.is_pinned(id)?,
                    limits: self.limits(id)?,
                    persistence: self.persistence(id)?,
                    attempts: self.attempts(id)?,
                }))))
            }
            Subject::Layer(id) => {
                let origins = self.origins(id, "")?;
                let damaged = self.damaged_origins(id)?;
                let is_removed = self.is_removed(id)?;
                let is_known = is_removed || !origins.is_empty();
                Ok(is_known.then_some(Fact::Layer {
                    id,
                    origins,
                    damaged,
                    is_removed,
                }))
            }
            Subject::Hold(id) => Ok(self
                .holds()?
                .into_iter()
                .find(|hold| hold.id == id)
                .map(Fact::Hold)),
            Subject::Store(ref url) => Ok(self.store_id(url)?.map(|id| Fact::Store {
                url: url.clone(),
                id,
            })),
        }
    }

    /// Everything that is known.
    pub(super) fn all_facts(&self) -> Result<Facts> {
        let mut subjects = BTreeSet::new();
        subjects.extend(self.rows("SELECT id FROM records", [], |row| {
            row.get(0).map(Subject::Record)
        })?);
        let layers = "SELECT layer FROM origins UNION SELECT layer FROM removed_layers";
        subjects.extend(self.rows(layers, [], |row| row.get(0).map(Subject::Layer))?);
        subjects.extend(self.holds()?.iter().map(|hold| Subject::Hold(hold.id)));
        subjects.extend(self.rows("SELECT url FROM stores", [], |row| {
            row.get(0).map(Subject::Store)
        })?);
        let mut facts = Facts::new();
        for subject in subjects {
            if let Some(fact) = self.fact(&subject)? {
                facts.insert(subject, fact);
            }
        }
        Ok(facts)
    }
}

impl Edit<'_> {
    /// Puts a fact into a catalog that knows nothing of its subject.
    pub(super) fn restore(&self, fact: &Fact) -> Result<()> {
        match fact {
            Fact::Record(fact) => self.restore_record(fact),
            Fact::Layer {
                id,
                origins,
                damaged,
                is_removed,
            } => {
                origins
                    .iter()
                    .rev()
                    .try_for_each(|origin| self.add_origin(origin))?;
                damaged
                    .iter()
                    .try_for_each(|origin| self.note_damaged(origin))?;
                if *is_removed {
                    self.note_removed(*id)
                } else {
                    Ok(())
                }
            }
            Fact::Hold(hold) => self.set_hold(hold),
            Fact::Store { url, id } => self.set_store_id(url, Some(*id)),
        }
    }

    /// Brings back a record. If others have taken all of its names since, it gets one under `recovered/`.
    pub fn restore_record(&self, fact: &RecordFact) -> Result<()> {
        let id = fact.record.id;
        self.insert(&fact.record)?;
        let add_name = "INSERT OR IGNORE INTO names VALUES (?, ?, ?, ?)";
        for name in &fact.local_names {
            self.run(add_name, params![name.as_str(), 0, "", id])?;
        }
        for Generation {
            store,
            name,
            generation,
        } in &fact.generations
        {
            self.run(add_name, params![name, generation.cast_signed(), store, id])?;
        }
        self.name_if_nameless(id)?;
        self.set_pinned(id, fact.is_pinned)?;
        if fact.limits != Limits::default() {
            self.set_limits(id, fact.limits)?;
        }
        fact.attempts
            .iter()
            .try_for_each(|attempt| self.add_attempt(id, attempt))?;
        fact.persistence
            .iter()
            .try_for_each(|persistence| self.add_persistence(id, persistence))
    }
}
