//! Converts between the catalog's rows and facts, the form in which the journal keeps them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::attempts::Attempt;
use super::connection::Catalog;
use super::holds::Hold;
use super::lookup::Generation;
use super::origins::Origin;
use super::record::Record;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::disk_limits::Limits;
use crate::model::id::{LayerId, RecordId, StoreId};
use crate::model::name::Name;
use crate::model::persistence::Persistence;

/// All that is known about one subject. A fact depends on no other, so damage to one leaves the
/// others usable.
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

/// A disk or a snapshot, with its rows in every other table.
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
    /// What is known about a subject, if anything.
    pub(super) fn fact(&self, subject: &Subject) -> Result<Option<Fact>> {
        match subject {
            Subject::Record(id) => self.record_fact(*id),
            Subject::Layer(id) => self.layer_fact(*id),
            Subject::Hold(id) => {
                let hold = self.holds()?.into_iter().find(|hold| hold.id == *id);
                Ok(hold.map(Fact::Hold))
            }
            Subject::Store(url) => {
                let id = self.store_id(url)?;
                Ok(id.map(|id| Fact::Store {
                    url: url.clone(),
                    id,
                }))
            }
        }
    }

    fn record_fact(&self, id: RecordId) -> Result<Option<Fact>> {
        let Some(record) = self.record(id)? else {
            return Ok(None);
        };
        let fact = RecordFact {
            record,
            local_names: self.local_names(id)?,
            generations: self.generations(id)?,
            is_pinned: self.is_pinned(id)?,
            limits: self.limits(id)?,
            persistence: self.persistence(id)?,
            attempts: self.attempts(id)?,
        };
        Ok(Some(Fact::Record(Box::new(fact))))
    }

    fn layer_fact(&self, id: LayerId) -> Result<Option<Fact>> {
        let origins = self.origins(id, "")?;
        let damaged = self.damaged_origins(id)?;
        let is_removed = self.is_removed(id)?;
        if origins.is_empty() && !is_removed {
            return Ok(None);
        }
        Ok(Some(Fact::Layer {
            id,
            origins,
            damaged,
            is_removed,
        }))
    }

    /// Everything that is known.
    pub(super) fn all_facts(&self) -> Result<Facts> {
        let mut facts = Facts::new();
        for subject in self.all_subjects()? {
            if let Some(fact) = self.fact(&subject)? {
                facts.insert(subject, fact);
            }
        }
        Ok(facts)
    }

    fn all_subjects(&self) -> Result<BTreeSet<Subject>> {
        let mut subjects = BTreeSet::new();
        for id in self.values("SELECT id FROM records", [])? {
            subjects.insert(Subject::Record(id));
        }
        let layers = "SELECT layer FROM origins UNION SELECT layer FROM removed_layers";
        for id in self.values(layers, [])? {
            subjects.insert(Subject::Layer(id));
        }
        for hold in self.holds()? {
            subjects.insert(Subject::Hold(hold.id));
        }
        for url in self.values("SELECT url FROM stores", [])? {
            subjects.insert(Subject::Store(url));
        }
        Ok(subjects)
    }
}

impl Edit<'_> {
    /// Puts a fact into a catalog that knows nothing about its subject.
    pub(super) fn restore(&self, fact: &Fact) -> Result<()> {
        match fact {
            Fact::Record(fact) => self.restore_record(fact),
            Fact::Layer {
                id,
                origins,
                damaged,
                is_removed,
            } => {
                // The origin that is added last is listed first, so this keeps their order.
                for origin in origins.iter().rev() {
                    self.add_origin(origin)?;
                }
                for origin in damaged {
                    self.note_damaged(origin)?;
                }
                if *is_removed {
                    self.note_removed(*id)?;
                }
                Ok(())
            }
            Fact::Hold(hold) => self.set_hold(hold),
            Fact::Store { url, id } => self.set_store_id(url, Some(*id)),
        }
    }

    /// Brings back a record. If other records have taken all of its names since, it gets a name
    /// under `recovered/`.
    pub fn restore_record(&self, fact: &RecordFact) -> Result<()> {
        let id = fact.record.id;
        self.insert(&fact.record)?;
        self.restore_names(id, &fact.local_names, &fact.generations)?;

        self.set_pinned(id, fact.is_pinned)?;
        if fact.limits != Limits::default() {
            self.set_limits(id, fact.limits)?;
        }
        for attempt in &fact.attempts {
            self.add_attempt(id, attempt)?;
        }
        if let Some(persistence) = &fact.persistence {
            self.add_persistence(id, persistence)?;
        }
        Ok(())
    }
}
