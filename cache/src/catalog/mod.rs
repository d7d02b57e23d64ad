//! The catalog: which disks and snapshots this host has, in one SQLite database.
//!
//! A [`Record`] is a disk or a snapshot, and an [`Entry`] is a record under one of its names. A
//! [`Catalog`] answers questions. Changes go through an [`Edit`], which [`Catalog::edit`] hands out
//! for the length of one transaction. Most files here have the reads and the writes of one table.
//!
//! The *journal* is a second copy of the catalog, from which a lost catalog is rebuilt. It groups
//! the rows by *subject*: a record, a layer, a hold or a store. All that is known about one subject
//! is a *fact*.

mod attempts;
mod changes;
mod check;
mod connection;
mod entry;
mod error;
mod facts;
mod filter;
mod holds;
mod image;
mod imports;
mod journal;
mod journal_compaction;
mod journal_file;
mod json;
mod layer_users;
mod limits;
mod lookup;
mod migrate;
mod naming;
mod open;
mod origins;
mod parts;
mod persistence;
mod pins;
mod rebuild;
mod record;
mod record_rows;
mod removed_layers;
mod reserve;
mod stores;
mod subject;
mod transaction;
mod turns;
mod vm;
mod vm_column;

pub use self::attempts::Attempt;
pub use self::connection::Catalog;
pub use self::entry::Entry;
pub use self::facts::RecordFact;
pub use self::filter::NameFilter;
pub use self::holds::Hold;
pub use self::image::Image;
pub use self::lookup::Generation;
pub use self::origins::{Origin, StoreAddress, StoredLayer};
pub use self::parts::StackName;
pub use self::rebuild::Rebuilt;
pub use self::record::{Details, Kind, Record};
pub use self::transaction::Edit;
pub use self::vm::{Attachment, PartContents, Platform, Vm, Volume};
pub use crate::model::disk_limits::Limits;
pub use crate::model::part::Part;
pub use crate::model::units::timestamp;
