//! Reads the settings that have units. They are written as on the command line.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::budget::Budget;
use crate::model::units;

pub(super) fn budget<'de, D: Deserializer<'de>>(input: D) -> Result<Budget, D::Error> {
    let text = as_text(input)?;
    Budget::parse(&text).map_err(D::Error::custom)
}

pub(super) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let text = as_text(input)?;
    let bytes = units::size(&text).map_err(D::Error::custom)?;
    Ok(Some(bytes))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let text = as_text(input)?;
    let time = units::duration(&text).map_err(D::Error::custom)?;
    Ok(Some(time))
}

/// Reads a string, or a plain number, which needs no quotes.
fn as_text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "write a whole number, or a value with its unit in quotes"
    )]
    enum Value {
        Number(u64),
        Text(String),
    }

    match Value::deserialize(input)? {
        Value::Number(number) => Ok(number.to_string()),
        Value::Text(text) => Ok(text),
    }
}
