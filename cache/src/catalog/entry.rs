//! A record under one of its names.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::record::{Kind, Record};
use crate::model::name::{Name, Reference};
use crate::{Code, Error, Result};

/// A record under one of its names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The name.
    pub name: Name,
    /// The generation of the name in a store, or `None` for a local name.
    pub generation: Option<u64>,
    /// The record.
    #[serde(flatten)]
    pub record: Record,
}

impl Entry {
    /// A record under a local name.
    pub fn local(name: Name, record: Record) -> Self {
        Self {
            name,
            generation: None,
            record,
        }
    }

    /// The reference to this name of it.
    pub fn reference(&self) -> Reference {
        let name = self.name.clone();
        self.generation
            .map_or(Reference::Name(name.clone()), |generation| {
                Reference::Generation(name, generation)
            })
    }

    /// Fails unless the record is of this kind.
    pub fn expect(self, kind: Kind) -> Result<Self> {
        let remedy = match kind {
            _ if self.record.kind == kind => return Ok(self),
            Kind::Disk => format!("make a disk from it with \"snapblk create DISK --from {self}\""),
            Kind::Snapshot => {
                format!("take a snapshot of it with \"snapblk snapshot {self} SNAPSHOT\"")
            }
        };
        Err(Code::Usage.error(format!(
            "\"{self}\" is a {}, not a {kind}; {remedy}",
            self.record.kind
        )))
    }

    /// The error for a command that wanted this entry's name.
    pub fn taken(&self, remedy: &str) -> Error {
        let message = format!(
            "the name \"{}\" is taken by {} {}; {remedy}",
            self.name, self.record.kind, self.record.id
        );
        Error {
            existing: serde_json::to_value(self).ok().map(Box::new),
            ..Code::Exists.error(message)
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)?;
        self.generation
            .map_or(Ok(()), |generation| write!(f, "@{generation}"))
    }
}
