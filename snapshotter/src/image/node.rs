//! One file of any kind, as its source describes it and as the filesystem is to hold it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::contents::Contents;

/// A name, a path or a value, in no particular encoding.
pub type Bytes = Box<[u8]>;

/// The bits of a mode that are not the file's type.
const PERMISSION_BITS: u32 = 0o7777;

pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

impl Node {
    /// An empty folder that root owns.
    pub fn empty_folder(mode: u16) -> Self {
        Self {
            kind: Kind::Folder(Folder::default()),
            attributes: Attributes {
                mode,
                ..Attributes::default()
            },
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder(_))
    }
}

pub enum Kind {
    Folder(Folder),
    File(Contents),
    Symlink(Bytes),
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attributes {
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub xattrs: Vec<Xattr>,
}

/// The part of a full mode that belongs in [`Attributes::mode`].
pub fn permissions(mode: u32) -> u16 {
    (mode & PERMISSION_BITS) as u16
}

/// An extended attribute.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Xattr {
    /// The whole name, such as `user.comment`.
    pub name: Bytes,
    pub value: Bytes,
}

/// A time, counted from 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

#[derive(Default)]
pub struct Folder {
    pub links: BTreeMap<Bytes, Link>,
    /// Nothing in the folder is from a container layer below this one.
    pub oldest_layer: u32,
}

/// A node's index in its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(pub usize);

/// What a name in a folder leads to.
#[derive(Clone, Copy)]
pub struct Link {
    pub node: NodeId,
    /// The last container layer that put something at this name, or below it.
    pub layer: u32,
}
