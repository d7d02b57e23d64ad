//! Reads and writes the columns that hold JSON.

use std::io;

use rusqlite::Row;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::needs_recovery;
use crate::Result;

pub(super) fn to_json(value: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(value).map_err(io::Error::from)?;
    Ok(text)
}

pub(super) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| needs_recovery(&format!("a row is damaged ({error})")))
}

pub(super) fn json_column<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T> {
    let text: String = row.get(column)?;
    from_json(&text)
}
