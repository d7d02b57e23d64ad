//! Reads the settings that have units.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use super::budget::Budget;
use crate::model::units;

/// A value that is typed as on the command line, where a plain number needs no quotes.
fn typed<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: fn(&str) -> std::result::Result<T, String>,
) -> std::result::Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "write a whole number, or a value with its unit in quotes"
    )]
    enum Typed {
        Number(u64),
        Text(String),
    }
    let text = match Typed::deserialize(deserializer)? {
        Typed::Number(number) => number.to_string(),
        Typed::Text(text) => text,
    };
    parse(&text).map_err(serde::de::Error::custom)
}

pub(super) fn budget<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Budget, D::Error> {
    typed(deserializer, Budget::parse)
}

pub(super) fn size<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Option<u64>, D::Error> {
    typed(deserializer, units::size).map(Some)
}

pub(super) fn duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<Option<Duration>, D::Error> {
    typed(deserializer, units::duration).map(Some)
}
