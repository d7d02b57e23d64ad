//! The JSON of the `files` commands.

use serde::Serialize;
use snapblk_cache::catalog::Entry;
use snapblk_snapshotter::jobs::{ChangedFile, FileInfo};

use super::record::Record;
use crate::cli::file_words;
use crate::engine::commands::files;

/// One of the `entries` of `files ls`.
#[derive(Serialize)]
pub struct File {
    name: String,
    path: String,
    path_hex: Option<String>,
    #[serde(rename = "type")]
    file_type: &'static str,
    mode: u16,
    uid: u32,
    gid: u32,
    size_bytes: u64,
    modified: String,
    inode: u32,
    links: u16,
    target: Option<String>,
    target_hex: Option<String>,
}

impl From<&FileInfo> for File {
    fn from(file: &FileInfo) -> Self {
        Self {
            name: text(file_words::name(file)),
            path: text(&file.path),
            path_hex: hex_unless_text(&file.path),
            file_type: file_words::file_type(file.file_type),
            mode: file.mode,
            uid: file.uid,
            gid: file.gid,
            size_bytes: file.size_bytes,
            modified: file_words::modified(file),
            inode: file.inode,
            links: file.links,
            target: file.target.as_deref().map(text),
            target_hex: file.target.as_deref().and_then(hex_unless_text),
        }
    }
}

/// The result of `files ls`, after its `entries`.
#[derive(Serialize)]
pub struct FilesListed {
    snapshot: Record,
}

impl FilesListed {
    pub fn new(snapshot: &Entry) -> Self {
        Self {
            snapshot: Record::from(snapshot),
        }
    }
}

/// The result of `files cat`.
#[derive(Serialize)]
pub struct FileRead {
    snapshot: Record,
    size_bytes: Option<u64>,
}

impl From<&files::FileRead> for FileRead {
    fn from(read: &files::FileRead) -> Self {
        Self {
            snapshot: Record::from(&read.snapshot),
            size_bytes: read.size_bytes,
        }
    }
}

/// One of the `changes` of `files diff`.
#[derive(Serialize)]
pub struct FileChange {
    path: String,
    path_hex: Option<String>,
    change: &'static str,
    #[serde(rename = "type")]
    file_type: &'static str,
}

impl From<&ChangedFile> for FileChange {
    fn from(changed: &ChangedFile) -> Self {
        Self {
            path: text(&changed.path),
            path_hex: hex_unless_text(&changed.path),
            change: file_words::change(changed.change),
            file_type: file_words::file_type(changed.file_type),
        }
    }
}

/// The result of `files diff`, after its `changes`.
#[derive(Serialize)]
pub struct FilesCompared {
    from: Record,
    to: Record,
}

impl FilesCompared {
    pub fn new(compared: &files::Compared) -> Self {
        Self {
            from: Record::from(&compared.from),
            to: Record::from(&compared.to),
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The exact bytes of a name that is not UTF-8.
fn hex_unless_text(bytes: &[u8]) -> Option<String> {
    let digits = bytes.iter().map(|byte| format!("{byte:02x}"));
    str::from_utf8(bytes).is_err().then(|| digits.collect())
}
