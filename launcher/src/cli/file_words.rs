//! The words for a file's type, change and time, which text and JSON share.

use std::time::{Duration, UNIX_EPOCH};

use snapblk_snapshotter::jobs::{Change, FileInfo, FileType};

/// The calendar repeats after this many years, which have this many seconds.
const CYCLE_YEARS: u32 = 400;
const CYCLE_SECONDS: i64 = 146_097 * 86_400;

pub fn change(change: Change) -> &'static str {
    match change {
        Change::Added => "added",
        Change::Modified => "modified",
        Change::Deleted => "deleted",
    }
}

pub fn file_type(file_type: FileType) -> &'static str {
    match file_type {
        FileType::Regular => "file",
        FileType::Folder => "directory",
        FileType::Symlink => "symlink",
        FileType::CharacterDevice => "character_device",
        FileType::BlockDevice => "block_device",
        FileType::Fifo => "fifo",
        FileType::Socket => "socket",
    }
}

/// The last part of a file's path.
pub fn name(file: &FileInfo) -> &[u8] {
    file.path
        .rsplit(|&byte| byte == b'/')
        .next()
        .unwrap_or_default()
}

/// When a file was modified, in RFC 3339 and UTC.
pub fn modified(file: &FileInfo) -> String {
    // A file's time can be from 1901 on, and `humantime` starts at 1970. So it is given a time one cycle later.
    let seconds = (file.modified_seconds + CYCLE_SECONDS).unsigned_abs();
    let later = UNIX_EPOCH + Duration::new(seconds, file.modified_nanoseconds);
    let text = humantime::format_rfc3339(later).to_string();
    let (year, rest) = text.split_once('-').expect("a date starts with its year");
    let year: u32 = year.parse().expect("a year is a number");
    format!("{}-{rest}", year - CYCLE_YEARS)
}
