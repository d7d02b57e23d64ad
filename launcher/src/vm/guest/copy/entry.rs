//! What a tar says about one file, and how that is written and read.
//!
//! The `tar` crate would read a long name or a PAX record of any length into memory, so we take the
//! raw entries from it, and apply a limit.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rustix::fs::Timespec;
use tar::{Builder, Entries, EntryType, Header, PaxExtensions};

const MAX_EXTENSION_BYTES: u64 = 8 << 10;
/// An entry has at most a time, a name and a link's target before it.
const MAX_EXTENSIONS: usize = 3;
/// The time of the last change, as `SECONDS NANOSECONDS`. A header has room only for seconds after 1970.
const TIME_KEY: &str = "SNAPBLK.mtime";
const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

pub struct Entry {
    /// Its path below the top of the copy.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub modified: Timespec,
}

pub enum Kind {
    File { length: u64 },
    Folder,
    Symlink { target: PathBuf },
}

impl Entry {
    /// `contents` must have exactly a file's length.
    pub fn write(&self, tar: &mut Builder<impl Write>, contents: impl Read) -> io::Result<()> {
        let time = format!("{} {}", self.modified.tv_sec, self.modified.tv_nsec);
        tar.append_pax_extensions([(TIME_KEY, time.as_bytes())])?;
        write_name(
            tar,
            EntryType::GNULongName,
            self.path.as_os_str().as_bytes(),
        )?;

        let (entry_type, length) = match &self.kind {
            Kind::File { length } => (EntryType::Regular, *length),
            Kind::Folder => (EntryType::Directory, 0),
            Kind::Symlink { target } => {
                write_name(tar, EntryType::GNULongLink, target.as_os_str().as_bytes())?;
                (EntryType::Symlink, 0)
            }
        };
        tar.append(&header(entry_type, self.mode, length), contents)
    }

    /// Returns the next entry and its contents, or `None` at the end. `entries` must be raw.
    pub fn read<'a, R: Read>(
        entries: &mut Entries<'a, R>,
    ) -> io::Result<Option<(Self, tar::Entry<'a, R>)>> {
        let mut path = PathBuf::new();
        let mut target = PathBuf::new();
        let mut modified = Timespec::default();

        for _ in 0..=MAX_EXTENSIONS {
            let Some(mut raw) = entries.next().transpose()? else {
                return Ok(None);
            };
            let kind = match raw.header().entry_type() {
                EntryType::XHeader => {
                    let time = parse_time(&read_extension(&mut raw)?);
                    modified = time.ok_or_else(|| refuse("a time that is not valid"))?;
                    continue;
                }
                EntryType::GNULongName => {
                    path = OsString::from_vec(read_extension(&mut raw)?).into();
                    continue;
                }
                EntryType::GNULongLink => {
                    target = OsString::from_vec(read_extension(&mut raw)?).into();
                    continue;
                }
                EntryType::Regular => Kind::File { length: raw.size() },
                EntryType::Directory => Kind::Folder,
                EntryType::Symlink => Kind::Symlink { target },
                _ => return Err(refuse("a hard link, a device or another special file")),
            };
            let mode = raw.header().mode()?;
            return Ok(Some((
                Self {
                    path,
                    kind,
                    mode,
                    modified,
                },
                raw,
            )));
        }
        Err(refuse("too many headers for one file"))
    }
}

/// The error for an archive that no sender of ours would write.
pub fn refuse(what: &str) -> io::Error {
    io::Error::other(format!("the archive was refused, since it has {what}"))
}

fn header(entry_type: EntryType, mode: u32, length: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry_type);
    header.set_mode(mode);
    header.set_size(length);
    header.set_cksum();
    header
}

fn write_name(tar: &mut Builder<impl Write>, entry_type: EntryType, name: &[u8]) -> io::Result<()> {
    tar.append(&header(entry_type, 0, name.len() as u64), name)
}

fn read_extension(raw: &mut tar::Entry<'_, impl Read>) -> io::Result<Vec<u8>> {
    if raw.size() > MAX_EXTENSION_BYTES {
        return Err(refuse("a name or a header of more than 8 KiB"));
    }
    let mut bytes = Vec::new();
    raw.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse_time(records: &[u8]) -> Option<Timespec> {
    let record = PaxExtensions::new(records).next()?.ok()?;
    let (seconds, nanoseconds) = record.value().ok()?.split_once(' ')?;
    let time = Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: nanoseconds.parse().ok()?,
    };
    let is_valid = (0..NANOSECONDS_PER_SECOND).contains(&time.tv_nsec);
    (record.key() == Ok(TIME_KEY) && is_valid).then_some(time)
}
