//! The words for counts, names, times and states that several results share.

use std::fmt::Display;

use indicatif::BinaryBytes;
use snapblk_cache::model::persistence::{Persistence, PushState};
use snapblk_cache::space::safety::Stored;

use crate::engine::location::{LayerState, Location};

/// Such as "1 layer" or "2 layers".
pub fn count(number: usize, noun: &str) -> String {
    if number == 1 {
        format!("1 {noun}")
    } else {
        format!("{number} {noun}s")
    }
}

pub fn names(entries: &[impl Display]) -> String {
    if entries.is_empty() {
        return "nothing".into();
    }
    let names: Vec<String> = entries.iter().map(ToString::to_string).collect();
    names.join(", ")
}

pub fn yes_or_no(is_so: bool) -> &'static str {
    if is_so { "yes" } else { "no" }
}

pub fn size_or_dash(bytes: Option<u64>) -> String {
    match bytes {
        Some(bytes) => BinaryBytes(bytes).to_string(),
        None => "-".into(),
    }
}

/// Cuts the fraction of a second off a time in RFC 3339 and UTC.
pub fn whole_seconds(time: &str) -> String {
    let seconds = time.split(['.', 'Z']).next().unwrap_or_default();
    format!("{seconds}Z")
}

/// Answers whether a record has been pushed.
pub fn push_state(location: &Location) -> &'static str {
    let state = location.persistence.as_ref().map(Persistence::shown_state);
    match state {
        Some(PushState::Owed) => "owed",
        Some(PushState::Diverged) => "diverged",
        Some(PushState::Clean) | None => match location.stored {
            Stored::Outside => "yes",
            Stored::InRoot => "in root",
            Stored::Nowhere => "no",
        },
    }
}

pub fn layer_state(state: LayerState) -> &'static str {
    match state {
        LayerState::Sealed => "sealed",
        LayerState::Overlay => "overlay",
        LayerState::NotCached => "not_cached",
        LayerState::Filling => "filling",
    }
}
