//! The values of flags, as people type them.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use snapblk_backend::Way;
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::limits::check_disk_size;
use snapblk_cache::model::units::{duration, size};
use snapblk_snapshotter::jobs::Format;

const LEAST_MEMORY_MIB: u64 = 128;
const MAX_LABEL_KEY_BYTES: usize = 128;
const MAX_LABEL_VALUE_BYTES: usize = 1024;
/// A size that a disk can have. One with a fraction is rounded up to whole sectors.
pub fn disk_size(text: &str) -> Result<u64, String> {
    let bytes = size(text)?;
    let bytes = if text.contains('.') {
        bytes.checked_next_multiple_of(512).unwrap_or(bytes)
    } else {
        bytes
    };
    check_disk_size(bytes)
        .map(|()| bytes)
        .map_err(|error| error.message)
}

pub fn memory_mib(text: &str) -> Result<u64, String> {
    match size(text)?.div_ceil(1 << 20) {
        mib @ LEAST_MEMORY_MIB.. => Ok(mib),
        _ => Err(format!(
            "a guest needs at least {LEAST_MEMORY_MIB}M; a number without a unit counts bytes"
        )),
    }
}

pub fn owner(text: &str) -> Result<(u32, u32), String> {
    let ids = text
        .split_once(':')
        .and_then(|(user, group)| user.parse().ok().zip(group.parse().ok()));
    ids.ok_or_else(|| "write two numbers, such as 123:100".into())
}

pub fn drive_id(text: &str) -> Result<String, String> {
    let is_valid = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_valid
        .then(|| text.into())
        .ok_or_else(|| "Firecracker allows only letters, digits and '_' there".into())
}

/// Any path. clap's own parser refuses an empty one, which is how a shell unsets a variable for one command.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let find = |name: String| {
        choices
            .iter()
            .find(|choice| choice.0 == name)
            .map(|choice| choice.1)
            .ok_or("not a choice")
    };
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(find)
}

pub fn format() -> impl TypedValueParser<Value = Format> {
    one_of(&[("raw", Format::Raw), ("vhs", Format::Vhs)])
}

pub fn part() -> impl TypedValueParser<Value = Part> {
    // JSON spells the last with an underscore, and a script may pass that on.
    let state = PossibleValue::new("vm-state").alias("vm_state");
    PossibleValuesParser::new(["disk".into(), "memory".into(), state]).try_map(|name| {
        Part::ALL
            .into_iter()
            .find(|part| part.to_string() == name.replace('-', "_"))
            .ok_or("not a choice")
    })
}

pub fn way() -> impl TypedValueParser<Value = Way> {
    one_of(&[
        ("mapped", Way::Mapped),
        ("ring", Way::Ring),
        ("fixed-buffers", Way::FixedBuffers),
        ("readahead", Way::Readahead),
    ])
}

pub fn prefetch() -> impl TypedValueParser<Value = Prefetch> {
    one_of(&[
        ("all", Prefetch::All),
        ("hints", Prefetch::Hints),
        ("none", Prefetch::None),
    ])
}

/// `KEY=VALUE`.
pub fn label(text: &str) -> Result<(String, String), String> {
    match label_filter(text)? {
        (key, Some(value)) => Ok((key, value)),
        _ => Err("write KEY=VALUE".into()),
    }
}

/// `KEY=VALUE`, or only `KEY`.
pub fn label_filter(text: &str) -> Result<(String, Option<String>), String> {
    let (key, value) = text
        .split_once('=')
        .map_or((text, None), |(key, value)| (key, Some(value)));
    if key.is_empty()
        || key.len() > MAX_LABEL_KEY_BYTES
        || value.is_some_and(|value| value.len() > MAX_LABEL_VALUE_BYTES)
    {
        return Err(format!(
            "a key has 1 to {MAX_LABEL_KEY_BYTES} bytes, and a value at most {MAX_LABEL_VALUE_BYTES}"
        ));
    }
    Ok((key.into(), value.map(String::from)))
}

/// A time that is not zero.
pub fn period(text: &str) -> Result<Duration, String> {
    duration(text).and_then(|time| {
        if time < Duration::from_millis(1) {
            Err("write at least 1ms".into())
        } else {
            Ok(time)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_has_whole_sectors_and_at_most_8_tib() {
        assert_eq!(disk_size("0.1G"), Ok(107_374_592));
        for bad in ["0", "1000", "9T"] {
            assert!(disk_size(bad).is_err(), "{bad}");
        }
    }
}
