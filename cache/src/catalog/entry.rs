//! A record under one of its names.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::record::{Kind, Record};
use crate::model::name::{Name, Reference};
use crate::{Code, Error, Result};

/// A record under one of its names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The name, without a generation.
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

    /// The reference that leads to this entry.
    pub fn reference(&self) -> Reference {
        let name = self.name.clone();
        match self.generation {
            Some(generation) => Reference::Generation(name, generation),
            None => Reference::Name(name),
        }
    }

    /// Fails unless the record is of the `wanted` kind.
    pub fn require_kind(self, wanted: Kind) -> Result<Self> {
        let actual = self.record.kind;
        if actual == wanted {
            return Ok(self);
        }

        let remedy = match wanted {
            Kind::Disk => format!("make a disk from it with \"snapblk create DISK --from {self}\""),
            Kind::Snapshot => {
                format!("take a snapshot of it with \"snapblk snapshot {self} SNAPSHOT\"")
            }
        };
        let message = format!("\"{self}\" is a {actual}, not a {wanted}; {remedy}");
        Err(Code::Usage.error(message))
    }

    /// The error for a command that wanted this entry's name.
    pub fn name_taken_error(&self, remedy: &str) -> Error {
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
        if let Some(generation) = self.generation {
            write!(f, "@{generation}")?;
        }
        Ok(())
    }
}
