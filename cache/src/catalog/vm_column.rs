//! Reads and writes the column `vm` of `records`.
//!
//! The first release ignores JSON fields that it does not know. It would copy, push or resume a VM
//! without its volumes, and would merge a donor away. So the column of such a record has a form at which
//! that release fails, with an error that quotes the reason. Its running servers read no record but their
//! own disk's, and so go on.

use rusqlite::Row;
use serde::{Deserialize, Serialize};

use super::json::{json_column, to_json};
use super::record::Record;
use super::vm::Vm;
use crate::Result;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Column<V> {
    WithFeature {
        /// The first release expects an object here.
        memory: String,
        vm: Option<V>,
    },
    Plain(Option<V>),
}

pub(super) fn write(record: &Record) -> Result<String> {
    let vm = record.vm.as_ref();
    let column = match record.required_feature() {
        Some(feature) => Column::WithFeature {
            memory: format!("this record requires the feature '{feature}'; upgrade snapblk"),
            vm,
        },
        None => Column::Plain(vm),
    };
    to_json(&column)
}

pub(super) fn read(row: &Row<'_>, column: usize) -> Result<Option<Vm>> {
    match json_column(row, column)? {
        Column::WithFeature { vm, .. } | Column::Plain(vm) => Ok(vm),
    }
}
