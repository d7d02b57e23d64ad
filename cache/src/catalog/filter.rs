//! Selects entries by their names and their labels.

use serde::{Deserialize, Serialize};

use super::entry::Entry;

/// Which entries a command is about.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NameFilter {
    /// What their names start with.
    pub prefix: String,
    /// A record must have each of these keys, with the value if one is given.
    pub labels: Vec<(String, Option<String>)>,
}

impl NameFilter {
    /// Whether it selects this entry.
    pub fn matches(&self, entry: &Entry) -> bool {
        let has_label =
            |(key, wanted): &(String, Option<String>)| match entry.record.details.labels.get(key) {
                Some(value) => wanted.as_ref().is_none_or(|wanted| wanted == value),
                None => false,
            };
        entry.name.as_str().starts_with(&self.prefix) && self.labels.iter().all(has_label)
    }
}
