//! Parses the values of flags, as people type them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use snapblk_backend::{CacheMode, Optimization};
use snapblk_cache::Error;
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::limits::{MAX_VOLUME_PATH_BYTES, check_disk_size};
use snapblk_cache::model::units;
use snapblk_snapshotter::jobs::Format;

use super::export_format::ExportFormat;

use crate::engine::commands::snapshot::With;
use crate::vm::run::cp::Place;
use crate::vm::vmm::{VmmKind, VolumeRequest};

const SECTOR_BYTES: u64 = 512;
const MIB: u64 = 1 << 20;
const MIN_MEMORY_MIB: u64 = 128;
const MAX_LABEL_KEY_BYTES: usize = 128;
const MAX_LABEL_VALUE_BYTES: usize = 1024;

/// A size that a disk can have. One with a fraction, such as `0.1G`, is rounded up to a sector.
pub fn disk_size(text: &str) -> Result<u64, String> {
    let mut bytes = units::size(text)?;
    if text.contains('.') {
        // A size that overflows here is refused below.
        bytes = bytes
            .checked_next_multiple_of(SECTOR_BYTES)
            .unwrap_or(bytes);
    }
    check_disk_size(bytes).map_err(|error| error.message)?;
    Ok(bytes)
}

/// The size of a guest's memory, rounded up to whole MiB.
pub fn memory_mib(text: &str) -> Result<u64, String> {
    let mib = units::size(text)?.div_ceil(MIB);
    if mib < MIN_MEMORY_MIB {
        return Err(format!(
            "a guest needs at least {MIN_MEMORY_MIB}M; a number without a unit counts bytes"
        ));
    }
    Ok(mib)
}

/// A time that is at least a millisecond, and so not zero in the catalog's unit.
pub fn period(text: &str) -> Result<Duration, String> {
    let time = units::duration(text)?;
    if time < Duration::from_millis(1) {
        return Err("write a time of at least 1ms".into());
    }
    Ok(time)
}

/// The length of a lease.
pub fn lease(text: &str) -> Result<Length, String> {
    Length::new(units::duration(text)?).map_err(|error| error.message)
}

/// The cursor of an event.
pub fn cursor(text: &str) -> Result<u64, String> {
    let parsed = text.trim().parse();
    parsed.map_err(|_| "give the \"cursor\" of an event that this command has printed".into())
}

/// `UID:GID`.
pub fn owner(text: &str) -> Result<(u32, u32), String> {
    if let Some((user, group)) = text.split_once(':')
        && let Ok(user) = user.parse()
        && let Ok(group) = group.parse()
    {
        return Ok((user, group));
    }
    Err("write the user's and the group's numeric IDs, such as 123:100".into())
}

pub fn drive_id(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if text.is_empty() || !text.chars().all(is_allowed) {
        return Err("Firecracker allows only letters, digits and '_' in a drive's ID".into());
    }
    Ok(text.into())
}

/// An environment variable, as `KEY=VALUE`.
pub fn variable(text: &str) -> Result<String, String> {
    match text.split_once('=') {
        Some((key, _)) if !key.is_empty() => Ok(text.into()),
        _ => Err("write the variable as KEY=VALUE".into()),
    }
}

pub fn guest_folder(text: &str) -> Result<String, String> {
    if !text.starts_with('/') {
        return Err("write an absolute path in the guest, such as /work".into());
    }
    Ok(text.into())
}

/// `DISK=SNAPSHOT`.
pub fn with(text: &str) -> Result<With, String> {
    let Some((disk, snapshot)) = text.split_once('=') else {
        return Err("write the disk and its new snapshot's name, such as data=data-1".into());
    };
    Ok(With {
        disk: disk.parse().map_err(|error: Error| error.message)?,
        snapshot: snapshot.parse().map_err(|error: Error| error.message)?,
    })
}

/// `DISK:PATH`, or `DISK:PATH:ro`.
pub fn volume(text: &str) -> Result<VolumeRequest, String> {
    let (disk, path, read_only) = match Vec::from_iter(text.split(':'))[..] {
        [disk, path] => (disk, path, false),
        [disk, path, "ro"] => (disk, path, true),
        _ => return Err("write DISK:PATH or DISK:PATH:ro, such as data:/data".into()),
    };
    Ok(VolumeRequest {
        disk: disk.parse().map_err(|error: Error| error.message)?,
        path: mount_path(path)?,
        read_only,
    })
}

/// Returns the path in its one spelling, by which a resume finds the volume again.
fn mount_path(text: &str) -> Result<String, String> {
    let parts: Vec<&str> = text
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .collect();
    if !text.starts_with('/') || parts.contains(&"..") || text.len() > MAX_VOLUME_PATH_BYTES {
        return Err(format!(
            "write an absolute path without \"..\", of at most {MAX_VOLUME_PATH_BYTES} bytes"
        ));
    }
    if matches!(parts[..], [] | ["dev" | "proc" | "sys", ..]) {
        return Err("a volume cannot be mounted on /, or in /dev, /proc or /sys".into());
    }
    Ok(format!("/{}", parts.join("/")))
}

/// `KEY=VALUE`.
pub fn label(text: &str) -> Result<(String, String), String> {
    match label_filter(text)? {
        (key, Some(value)) => Ok((key, value)),
        (_, None) => Err("write the label as KEY=VALUE".into()),
    }
}

/// `KEY=VALUE`, or only `KEY`.
pub fn label_filter(text: &str) -> Result<(String, Option<String>), String> {
    let (key, value) = match text.split_once('=') {
        Some((key, value)) => (key, Some(value)),
        None => (text, None),
    };
    let is_key_valid = (1..=MAX_LABEL_KEY_BYTES).contains(&key.len());
    let is_value_valid = value.is_none_or(|value| value.len() <= MAX_LABEL_VALUE_BYTES);
    if !is_key_valid || !is_value_valid {
        return Err(format!(
            "a key has 1 to {MAX_LABEL_KEY_BYTES} bytes, \
             and a value at most {MAX_LABEL_VALUE_BYTES}"
        ));
    }
    Ok((key.into(), value.map(String::from)))
}

/// Any path, even an empty one, which clap's own parser refuses.
///
/// An empty value is how a shell unsets a variable for one command.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

/// `DISK:PATH`, or a path on the host.
pub fn place() -> impl TypedValueParser<Value = Place> {
    OsStringValueParser::new().try_map(parse_place)
}

fn parse_place(text: OsString) -> Result<Place, String> {
    const HINT: &str = "write DISK:/PATH, or begin a path on the host with ./";
    let bytes = text.as_bytes();
    let colon = match (bytes.first(), bytes.iter().position(|&byte| byte == b':')) {
        (None, _) => return Err(HINT.into()),
        (Some(b'/' | b'.'), _) | (_, None) => return Ok(Place::Host(text.into())),
        (_, Some(colon)) => colon,
    };

    let disk = String::from_utf8_lossy(&bytes[..colon]).parse();
    let disk = disk.map_err(|error: Error| format!("{error}; {HINT}"))?;
    let path = PathBuf::from(OsStr::from_bytes(&bytes[colon + 1..]));
    if !path.is_absolute() {
        return Err(format!("a path in the guest must be absolute; {HINT}"));
    }
    Ok(Place::Guest { disk, path })
}

pub fn format() -> impl TypedValueParser<Value = Format> {
    one_of([("raw", Format::Raw), ("vhs", Format::Vhs)])
}

pub fn export_format() -> impl TypedValueParser<Value = ExportFormat> {
    one_of(ExportFormat::NAMED)
}

pub fn part() -> impl TypedValueParser<Value = Part> {
    // Our JSON spells this with an underscore, and a script may pass that on.
    let vm_state = PossibleValue::new("vm-state").alias("vm_state");
    one_of([
        (PossibleValue::new("disk"), Part::Disk),
        (PossibleValue::new("memory"), Part::Memory),
        (vm_state, Part::VmState),
    ])
}

pub fn prefetch() -> impl TypedValueParser<Value = Prefetch> {
    one_of([
        ("all", Prefetch::All),
        ("hints", Prefetch::Hints),
        ("none", Prefetch::None),
    ])
}

pub fn cache_mode() -> impl TypedValueParser<Value = CacheMode> {
    one_of([
        ("none", CacheMode::None),
        ("read", CacheMode::Read),
        ("writeback", CacheMode::Writeback),
    ])
}

pub fn vmm() -> impl TypedValueParser<Value = VmmKind> {
    one_of([
        ("firecracker", VmmKind::Firecracker),
        ("qemu", VmmKind::Qemu),
    ])
}

pub fn optimization() -> impl TypedValueParser<Value = Optimization> {
    one_of([
        ("mapped", Optimization::Mapped),
        ("ring", Optimization::Ring),
        ("fixed-buffers", Optimization::FixedBuffers),
        ("readahead", Optimization::Readahead),
        ("write-thread", Optimization::WriteThread),
    ])
}

/// A parser that takes one of these names, and gives the value beside it.
fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(impl Into<PossibleValue>, T); N],
) -> impl TypedValueParser<Value = T> {
    let choices: [(PossibleValue, T); N] = choices.map(|(name, value)| (name.into(), value));
    let names = choices.clone().map(|(name, _)| name);

    PossibleValuesParser::new(names).try_map(move |typed| {
        let ignore_case = false;
        for (name, value) in &choices {
            if name.matches(&typed, ignore_case) {
                return Ok(*value);
            }
        }
        Err("this is not one of the choices")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volumes_path_has_one_spelling_and_a_mistyped_option_is_no_part_of_it() {
        let parsed = volume("team/data://var/./my lib/:ro").unwrap();
        assert_eq!(
            (parsed.path.as_str(), parsed.read_only),
            ("/var/my lib", true)
        );
        for bad in [
            "d",
            "d:",
            "d:data",
            "d:/",
            "d:/a/../dev",
            "d:/dev/x",
            "d:/a:readonly",
            ":/a",
        ] {
            assert!(volume(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_disk_has_whole_sectors_and_at_most_8_tib() {
        assert_eq!(disk_size("0.1G"), Ok(107_374_592));
        for bad in ["0", "1000", "9T"] {
            assert!(disk_size(bad).is_err(), "{bad}");
        }
    }
}
