//! Reads the entries of a tar in turn, and adds each to a tree.

use std::fs::File;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Context, Result};
use tar::Header;

use super::cursor::{Cursor, END_MARKER};
use super::header::{damaged, device, has_valid_checksum, number};
use super::pax::Extensions;
use super::sparse;
use crate::image::node::{self, Attributes, Bytes, Folder, Kind, Node, Time, Xattr};
use crate::image::quote::quoted;
use crate::image::tree::{Item, Tree};
use crate::progress::Progress;

/// The limit for all the extension headers of one entry together.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_SYMLINK_BYTES: usize = 4095;

// The types of a header that stands for an entry.
const OLD_REGULAR: u8 = 0;
const REGULAR: u8 = b'0';
const HARD_LINK: u8 = b'1';
const SYMLINK: u8 = b'2';
const CHARACTER_DEVICE: u8 = b'3';
const BLOCK_DEVICE: u8 = b'4';
const FOLDER: u8 = b'5';
const FIFO: u8 = b'6';
const CONTIGUOUS: u8 = b'7';
const GNU_SPARSE: u8 = b'S';
/// A folder in an incremental backup, whose data lists the names that it had.
const GNU_DUMPED_FOLDER: u8 = b'D';

// The types of an extension header, which describes the next entry or the whole archive.
const PAX_EXTENSION: u8 = b'x';
const GNU_LONG_PATH: u8 = b'L';
const GNU_LONG_LINK: u8 = b'K';
const PAX_GLOBAL: u8 = b'g';
const GNU_VOLUME_LABEL: u8 = b'V';

/// How a tar has to end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Only the end marker shows that the tar has not been cut short.
    MarkerRequired,
    /// A digest has shown that the tar is whole. Some image builders write no end marker.
    MarkerOptional,
}

/// Adds every entry of the tar in `file` to `tree`.
pub fn apply(tree: &mut Tree, file: File, ending: Ending, progress: &Progress) -> Result<()> {
    for_each_entry(file, ending, progress, |path, item| tree.add(path, item))
}

/// Calls `visit` with the path of each entry of the tar in `file`, and what it puts there.
pub fn for_each_entry(
    file: File,
    ending: Ending,
    progress: &Progress,
    mut visit: impl FnMut(&[u8], Item) -> Result<()>,
) -> Result<()> {
    let mut cursor = Cursor::new(file)?;
    while let Some(entry) = next_entry(&mut cursor, ending)? {
        let context = || format!("entry {}", quoted(&entry.path));
        let item = read_item(&mut cursor, &entry.path, &entry.header, entry.extensions);
        visit(&entry.path, item.context(context)?).context(context)?;
        progress.check_not_interrupted()?;
    }
    Ok(())
}

/// An entry's own header, and what the extension headers before it say.
struct Entry {
    path: Bytes,
    header: Header,
    extensions: Extensions,
}

/// Reads the headers of the next entry, and stops before its data. Returns `None` at the end.
fn next_entry(cursor: &mut Cursor, ending: Ending) -> Result<Option<Entry>> {
    if ending == Ending::MarkerOptional && cursor.is_at_end_of_file() {
        return Ok(None);
    }

    let entry_start = cursor.offset();
    let mut extensions = Extensions::default();
    loop {
        let at = cursor.offset();
        let mut header = Header::new_old();
        cursor.read(header.as_mut_bytes())?;
        if at == entry_start && *header.as_bytes() == END_MARKER {
            return Ok(None);
        }
        if !has_valid_checksum(header.as_bytes()) {
            return Err(damaged(format!("there is no tar header at byte {at}")));
        }

        match type_flag(&header) {
            PAX_EXTENSION => {
                let records = read_extension(cursor, &header, entry_start)?;
                let context = || format!("the PAX header at byte {at}");
                extensions.read(&records).context(context)?;
            }
            GNU_LONG_PATH => {
                let text = read_extension(cursor, &header, entry_start)?;
                extensions.path = Some(until_nul(&text));
            }
            GNU_LONG_LINK => {
                let text = read_extension(cursor, &header, entry_start)?;
                extensions.link = Some(until_nul(&text));
            }
            PAX_GLOBAL | GNU_VOLUME_LABEL => {
                read_extension(cursor, &header, entry_start)?;
                // These describe no entry, so the archive may end after them.
                if cursor.is_at_end_marker() {
                    return Ok(None);
                }
            }
            _ => {
                let path = match extensions.path.take() {
                    Some(path) => path,
                    None => header.path_bytes().into(),
                };
                return Ok(Some(Entry {
                    path,
                    header,
                    extensions,
                }));
            }
        }
    }
}

/// Reads the data of an extension header.
fn read_extension(cursor: &mut Cursor, header: &Header, entry_start: u64) -> Result<Vec<u8>> {
    let size: u64 = number(&header.as_old().size, "size")?;
    if cursor.offset() - entry_start + size > MAX_EXTENSION_BYTES {
        return Err(damaged(format!(
            "the extension headers at byte {entry_start} take more than 1 MiB"
        )));
    }
    let mut data = vec![0; index(size)];
    cursor.read(&mut data)?;
    Ok(data)
}

/// Works out what an entry puts at its path, and moves the cursor past the entry's data.
fn read_item(
    cursor: &mut Cursor,
    path: &[u8],
    header: &Header,
    extensions: Extensions,
) -> Result<Item> {
    let kind = match type_flag(header) {
        HARD_LINK => return Ok(Item::HardLink(link_target(header, &extensions))),
        SYMLINK => symlink(link_target(header, &extensions))?,
        CHARACTER_DEVICE => Kind::CharacterDevice(device(header)?),
        BLOCK_DEVICE => Kind::BlockDevice(device(header)?),
        FOLDER => Kind::Folder(Folder::default()),
        GNU_DUMPED_FOLDER => {
            cursor.skip(number(&header.as_old().size, "size")?)?;
            Kind::Folder(Folder::default())
        }
        FIFO => Kind::Fifo,
        // The oldest format has no other way to mark a folder.
        OLD_REGULAR | REGULAR if path.ends_with(b"/") => Kind::Folder(Folder::default()),
        OLD_REGULAR | REGULAR | CONTIGUOUS | GNU_SPARSE => {
            Kind::File(sparse::locate_contents(cursor, header, &extensions)?)
        }
        other => {
            return Err(Code::Unsupported.error(format!(
                "its type is {}; make the tar again with --format=posix",
                quoted([other])
            )));
        }
    };
    let attributes = attributes(header, extensions)?;
    Ok(Item::Node(Node { kind, attributes }))
}

/// A field of the header is not read if an extension overrides it, since it may then hold anything.
fn attributes(header: &Header, extensions: Extensions) -> Result<Attributes> {
    let fields = header.as_old();
    let mode = node::permissions(number(&fields.mode, "mode")?);
    let uid = match extensions.uid {
        Some(uid) => uid,
        None => number(&fields.uid, "owner")?,
    };
    let gid = match extensions.gid {
        Some(gid) => gid,
        None => number(&fields.gid, "group")?,
    };
    let modified = match extensions.modified {
        Some(time) => time,
        None => Time {
            seconds: number(&fields.mtime, "time")?,
            nanoseconds: 0,
        },
    };

    let xattrs = extensions.xattrs.into_iter();
    Ok(Attributes {
        mode,
        uid,
        gid,
        modified,
        xattrs: xattrs.map(|(name, value)| Xattr { name, value }).collect(),
    })
}

fn link_target(header: &Header, extensions: &Extensions) -> Bytes {
    match &extensions.link {
        Some(target) => target.clone(),
        None => header.link_name_bytes().unwrap_or_default().into(),
    }
}

/// Fails unless Linux allows this target.
pub fn symlink(target: Bytes) -> Result<Kind> {
    if target.is_empty() || target.len() > MAX_SYMLINK_BYTES || target.contains(&0) {
        return Err(damaged(
            "its target is empty, has a NUL in it, or is over 4095 bytes",
        ));
    }
    Ok(Kind::Symlink(target))
}

fn type_flag(header: &Header) -> u8 {
    header.as_old().linkflag[0]
}

fn until_nul(text: &[u8]) -> Bytes {
    let end = text.iter().position(|&byte| byte == 0);
    text[..end.unwrap_or(text.len())].into()
}
