//! Explains a mistake in the settings, and suggests what was meant.

use crate::{Code, Error};

/// The error for a `text` that cannot be parsed, with the line of the mistake.
pub(super) fn explain(text: &str, error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    let line = line_at(text, offset);
    let message = error.message();
    let message = explain_unknown_key(message).unwrap_or_else(|| message.into());
    Code::Usage.error(format!("line {line}: {message}"))
}

/// Whether `typed` differs from `name` by at most one letter or one swap, ignoring case.
pub(super) fn is_typo_of(typed: &str, name: &str) -> bool {
    strsim::damerau_levenshtein(&name.to_lowercase(), &typed.to_lowercase()) <= 1
}

/// The number of the line that has the byte at `offset`, counted from 1.
fn line_at(text: &str, offset: usize) -> usize {
    let before = text.as_bytes().get(..offset).unwrap_or_default();
    let line_breaks = before.iter().filter(|&&byte| byte == b'\n').count();
    line_breaks + 1
}

/// Suggests the nearest valid key, if serde's message is of this form:
///
/// ```text
/// unknown field `chache`, expected one of `store`, `stores`, `cache`, `serve`
/// ```
fn explain_unknown_key(message: &str) -> Option<String> {
    let rest = message.strip_prefix("unknown field `")?;
    let (key, expected) = rest.rsplit_once("`, expected")?;
    // Every second piece lies between two backquotes.
    let valid_keys = expected.split('`').skip(1).step_by(2);

    let similarity = |valid: &str| strsim::jaro_winkler(&key.to_lowercase(), valid);
    let nearest = valid_keys.max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    let nearest = nearest.unwrap_or_default();
    Some(format!("unknown key {key:?}; did you mean {nearest:?}?"))
}
