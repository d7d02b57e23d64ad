//! One file of any kind, as an archive describes it and a filesystem is to hold it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use snapblk_cache::model::block::{Extent, index};

use super::stream::Slice;

/// A name, a path or a value, in no particular encoding.
pub type Bytes = Box<[u8]>;

/// Untrusted bytes as a message can show them: escaped, and not too many.
pub fn quoted(bytes: impl AsRef<[u8]>) -> String {
    const MAX_SHOWN_BYTES: usize = 200;
    let bytes = bytes.as_ref();
    let (shown, rest) = bytes.split_at(bytes.len().min(MAX_SHOWN_BYTES));
    format!(
        "{:?}{}",
        String::from_utf8_lossy(shown),
        if rest.is_empty() { "" } else { "…" }
    )
}

pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

pub enum Kind {
    Folder(Folder),
    File(Contents),
    Symlink(Bytes),
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

#[derive(Default)]
pub struct Attributes {
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub xattrs: Vec<(Bytes, Bytes)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

#[derive(Default)]
pub struct Folder {
    pub links: BTreeMap<Bytes, Link>,
    /// Nothing in it is from a layer below this one.
    pub oldest_layer: u32,
}

/// A node's place in its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(pub usize);

/// What a name in a folder leads to.
#[derive(Clone, Copy)]
pub struct Link {
    pub node: NodeId,
    /// The last layer that put something at this name, or below it.
    pub layer: u32,
}

/// Where a regular file's bytes lie in an archive.
pub struct Contents {
    pub archive: Arc<File>,
    pub size_bytes: u64,
    /// In order, and none overlapping another. What they leave out is zeroes.
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub file_offset: u64,
    pub archive_offset: u64,
    pub bytes: u64,
}

impl Contents {
    /// The blocks of the file that may hold more than zeroes, each once.
    pub fn blocks(&self) -> impl Iterator<Item = Extent> {
        let disjoint = self.pieces.iter().scan(Extent::default(), |last, piece| {
            *last = Extent::covering(piece.file_offset, piece.bytes).from(last.end);
            Some(*last)
        });
        disjoint.filter(|extent| !extent.is_empty())
    }

    /// Fills `buffer` from `offset` on. Holes, and whatever lies past the end, read as zeroes.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.fill(0);
        let end = offset + buffer.len() as u64;
        let first = self
            .pieces
            .partition_point(|piece| piece.file_offset + piece.bytes <= offset);
        for piece in self.pieces[first..]
            .iter()
            .take_while(|piece| piece.file_offset < end)
        {
            let (from, to) = (
                piece.file_offset.max(offset),
                (piece.file_offset + piece.bytes).min(end),
            );
            let part = &mut buffer[index(from - offset)..index(to - offset)];
            self.archive
                .read_exact_at(part, piece.archive_offset + from - piece.file_offset)?;
        }
        Ok(())
    }

    /// The bytes that the archive stores, which for a file without holes are the file.
    pub fn stored(&self) -> Slice<'_> {
        let start = self.pieces.first().map_or(0, |first| first.archive_offset);
        let end = self
            .pieces
            .last()
            .map_or(0, |last| last.archive_offset + last.bytes);
        Slice(&self.archive, start..end)
    }
}
