//! Reads and writes the column `vm` of `records`.
//!
//! The first release ignores JSON fields that it does not know. It would copy, push or resume a VM
//! without its volumes. So such a VM is stored in a form at which that release fails, with an error that
//! quotes the reason. Its running servers read no record but their own disk's, and so go on.

use rusqlite::Row;
use serde::{Deserialize, Serialize};

use super::json::{json_column, to_json};
use super::vm::Vm;
use crate::Result;
use crate::model::format::VOLUMES;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Column<V> {
    WithVolumes {
        /// The first release expects an object here.
        memory: String,
        vm: V,
    },
    Plain(Option<V>),
}

pub(super) fn write(vm: Option<&Vm>) -> Result<String> {
    let column = match vm {
        Some(vm) if !vm.volumes.is_empty() => Column::WithVolumes {
            memory: format!("this VM requires the feature '{VOLUMES}'; upgrade snapblk"),
            vm,
        },
        _ => Column::Plain(vm),
    };
    to_json(&column)
}

pub(super) fn read(row: &Row<'_>, column: usize) -> Result<Option<Vm>> {
    match json_column(row, column)? {
        Column::WithVolumes { vm, .. } => Ok(Some(vm)),
        Column::Plain(vm) => Ok(vm),
    }
}
