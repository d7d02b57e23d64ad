//! Words the errors that tell the user which images a source has to choose from.

use std::collections::BTreeSet;

use snapblk_cache::{Code, Error};

use crate::image::quote::quoted;

const MAX_CHOICES_SHOWN: usize = 32;

/// The error for a source that has several images, or none with the tag that was asked for.
pub fn no_single_image<'a>(
    wanted_tag: Option<&[u8]>,
    tags: impl IntoIterator<Item = &'a str>,
) -> Error {
    let remedy = format!(
        "end the source with :TAG, for one of its tags: {}",
        list(tags)
    );
    match wanted_tag {
        Some(_) => Code::NotFound.error(format!("it has no image with that tag; {remedy}")),
        None => Code::Usage.error(format!("it does not hold exactly one image; {remedy}")),
    }
}

/// Lists each choice once, in order and in quotes.
pub fn list(choices: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut distinct = BTreeSet::new();
    for choice in choices {
        distinct.insert(quoted(choice.as_ref()));
    }
    if distinct.is_empty() {
        return "none".into();
    }
    let shown: Vec<_> = distinct.into_iter().take(MAX_CHOICES_SHOWN).collect();
    shown.join(", ")
}
