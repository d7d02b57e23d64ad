//! Explains a mistake in the file.

/// serde names an unknown key and then the right ones, each in backquotes.
pub(super) fn suggest(message: &str) -> String {
    let Some((key, right)) = message
        .strip_prefix("unknown field `")
        .and_then(|rest| rest.rsplit_once("`, expected"))
    else {
        return message.into();
    };
    let likeness = |other: &&str| strsim::jaro_winkler(&key.to_lowercase(), other);
    let nearest = right
        .split('`')
        .skip(1)
        .step_by(2)
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    format!(
        "unknown key {key:?}; did you mean {:?}?",
        nearest.unwrap_or_default()
    )
}
