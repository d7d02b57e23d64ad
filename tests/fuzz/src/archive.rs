//! Writes tars, spoils them where a reader looks, and checks what an import makes of them.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rustix::fs::MemfdFlags;
use snapblk_cache::Code;
use snapblk_snapshotter::fuzzing::{InodeKind, Listing, Unpacked};

use crate::entry::{Entry, Piece, SECOND};
use crate::spoil;

const RECORD_BYTES: usize = 512;

// The fields of a header.
const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MODIFIED: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..265;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;
/// Four slots of a sparse map. The byte after them says whether a record with 21 more follows.
const SPARSE_SLOTS: Range<usize> = 386..482;
const SPARSE_SIZE: Range<usize> = 483..495;
const SLOT_BYTES: usize = 24;

type Record = [u8; RECORD_BYTES];

/// How an archive says what does not fit in a header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// With long-name entries, numbers in base 256, and sparse maps in the headers.
    Gnu,
    /// With PAX records, and sparse maps of version 1.0.
    Pax,
}

#[derive(Default)]
pub struct Archive {
    pub bytes: Vec<u8>,
    /// Where the headers start.
    headers: Vec<usize>,
    /// Where the long names, PAX records and sparse maps lie.
    extensions: Vec<Range<usize>>,
}

impl Archive {
    pub fn add(&mut self, entry: &Entry, format: Format) {
        match format {
            Format::Gnu => self.add_gnu(entry),
            Format::Pax => self.add_pax(entry, &[]),
        }
    }

    fn add_gnu(&mut self, entry: &Entry) {
        if entry.path.len() > NAME.len() {
            self.add_extension(b'L', &[&entry.path[..], b"\0"].concat());
        }
        if let Some(link) = link_of(entry).filter(|link| link.len() > LINK.len()) {
            self.add_extension(b'K', &[link, b"\0"].concat());
        }
        let mut header = header_of(entry);
        put_text(&mut header[MAGIC], b"ustar  \0");
        put_number(&mut header[UID], entry.inode.uid.into());
        put_number(&mut header[GID], entry.inode.gid.into());
        put_number(&mut header[MODIFIED], entry.inode.modified / SECOND);
        let data = data_of(entry);
        put_number(&mut header[SIZE], data.len() as i128);
        match sparse_size_of(entry) {
            Some(size_bytes) => self.add_sparse_headers(header, size_bytes, &entry.pieces),
            None => self.add_header(header),
        }
        self.add_padded(&data);
    }

    fn add_sparse_headers(&mut self, mut header: Record, size_bytes: u64, pieces: &[Piece]) {
        header[TYPE] = b'S';
        put_number(&mut header[SPARSE_SIZE], size_bytes.into());
        let mut rest = put_slots(&mut header[SPARSE_SLOTS.start..=SPARSE_SLOTS.end], pieces);
        self.add_header(header);
        while !rest.is_empty() {
            let mut record = [0; RECORD_BYTES];
            rest = put_slots(&mut record[..=21 * SLOT_BYTES], rest);
            self.add_extension_body(&record);
        }
    }

    /// `more_records` go after the entry's own, and so override them.
    pub fn add_pax(&mut self, entry: &Entry, more_records: &[u8]) {
        let inode = &entry.inode;
        let mut records = Vec::new();
        let mut map = String::new();
        if let Some(size_bytes) = sparse_size_of(entry) {
            records.extend(pax_record(b"GNU.sparse.major", b"1"));
            records.extend(pax_record(b"GNU.sparse.minor", b"0"));
            records.extend(pax_record(b"GNU.sparse.name", &entry.path));
            records.extend(pax_record(
                b"GNU.sparse.realsize",
                size_bytes.to_string().as_bytes(),
            ));
            records.extend(pax_record(b"path", b"GNUSparseFile.0/file"));
            map = format!("{}\n", entry.pieces.len());
            for piece in &entry.pieces {
                map += &format!("{}\n{}\n", piece.offset, piece.bytes.len());
            }
        } else {
            records.extend(pax_record(b"path", &entry.path));
        }
        if let Some(link) = link_of(entry) {
            records.extend(pax_record(b"linkpath", link));
        }
        let data = data_of(entry);
        let stored_bytes = map.len().next_multiple_of(RECORD_BYTES) + data.len();
        records.extend(pax_record(b"size", stored_bytes.to_string().as_bytes()));
        records.extend(pax_record(b"uid", inode.uid.to_string().as_bytes()));
        records.extend(pax_record(b"gid", inode.gid.to_string().as_bytes()));
        records.extend(pax_record(b"mtime", pax_time(inode.modified).as_bytes()));
        for (name, value) in &inode.xattrs {
            records.extend(pax_record(&[b"SCHILY.xattr.", &name[..]].concat(), value));
        }
        records.extend(more_records);

        self.add_extension(b'x', &records);
        self.add_header(header_of(entry));
        self.add_extension_body(map.as_bytes());
        self.add_padded(&data);
    }

    /// Adds a header that is no entry, with its body.
    pub fn add_extension(&mut self, kind: u8, body: &[u8]) {
        let mut header = [0; RECORD_BYTES];
        header[TYPE] = kind;
        put_number(&mut header[SIZE], body.len() as i128);
        self.add_header(header);
        self.add_extension_body(body);
    }

    pub fn add_end_marker(&mut self) {
        self.add_padded(&[0; RECORD_BYTES]);
    }

    /// Overwrites some bytes of one header, and gives it the checksum that it then needs.
    pub fn spoil_header(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let start = *input.choose(&self.headers)?;
        let header = &mut self.bytes[start..][..RECORD_BYTES];
        spoil(header, &input.arbitrary::<[u8; 4]>()?);
        put_checksum(header);
        Ok(())
    }

    /// Overwrites some bytes of one long name, set of PAX records or sparse map, if there is any.
    pub fn spoil_extension(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        if !self.extensions.is_empty() {
            let place = input.choose(&self.extensions)?.clone();
            spoil(&mut self.bytes[place], &input.arbitrary::<[u8; 4]>()?);
        }
        Ok(())
    }

    fn add_header(&mut self, mut header: Record) {
        put_checksum(&mut header);
        self.headers.push(self.bytes.len());
        self.add_padded(&header);
    }

    fn add_extension_body(&mut self, body: &[u8]) {
        if !body.is_empty() {
            self.extensions
                .push(self.bytes.len()..self.bytes.len() + body.len());
            self.add_padded(body);
        }
    }

    fn add_padded(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.bytes
            .resize(self.bytes.len().next_multiple_of(RECORD_BYTES), 0);
    }
}

/// The tree that an import makes of a plain tar, or `None` if it rightly blames the tar.
pub fn unpack(bytes: &[u8]) -> Option<Listing> {
    let mut file = memory_file();
    file.write_all(bytes).unwrap();
    match Unpacked::from_tar(file) {
        Ok(unpacked) => Some(unpacked.list()),
        Err(error) => {
            assert!(
                matches!(error.code, Code::Corrupt | Code::Unsupported),
                "{error:?}"
            );
            None
        }
    }
}

/// A sound archive must give exactly its tree, and must be refused if it is cut short anywhere.
pub fn check_sound(
    archive: &Archive,
    expected: &Listing,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    let found = unpack(&archive.bytes).expect("a sound archive is accepted");
    assert!(found.keys().eq(expected.keys()), "it has other paths");
    for (path, inode) in expected {
        assert!(found[path] == *inode, "{} has changed", path.escape_ascii());
    }
    let length = input.choose_index(archive.bytes.len())?;
    assert!(
        unpack(&archive.bytes[..length]).is_none(),
        "it is accepted with only {length} bytes"
    );
    Ok(())
}

pub fn memory_file() -> File {
    rustix::fs::memfd_create("fuzz", MemfdFlags::CLOEXEC)
        .unwrap()
        .into()
}

/// `LENGTH KEY=VALUE\n`, where the length counts its own digits.
pub fn pax_record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = [b" ", key, b"=", value, b"\n"].concat();
    let mut length = rest.len();
    while length != rest.len() + length.to_string().len() {
        length += 1;
    }
    [length.to_string().as_bytes(), &rest].concat()
}

fn pax_time(nanoseconds: i128) -> String {
    let sign = if nanoseconds < 0 { "-" } else { "" };
    let text = format!(
        "{sign}{}.{:09}",
        nanoseconds.abs() / SECOND,
        nanoseconds.abs() % SECOND
    );
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// The fields that both formats keep in the header itself.
fn header_of(entry: &Entry) -> Record {
    let mut header = [0; RECORD_BYTES];
    put_text(&mut header[NAME], &entry.path);
    put_text(&mut header[LINK], link_of(entry).unwrap_or_default());
    put_text(&mut header[MAGIC], b"ustar\x0000");
    put_number(&mut header[MODE], entry.inode.mode.into());
    header[TYPE] = match entry.inode.kind {
        _ if entry.hard_link.is_some() => b'1',
        InodeKind::File { .. } => b'0',
        InodeKind::Symlink(_) => b'2',
        InodeKind::CharacterDevice(..) => b'3',
        InodeKind::BlockDevice(..) => b'4',
        InodeKind::Folder => b'5',
        InodeKind::Fifo => b'6',
    };
    if let InodeKind::CharacterDevice(major, minor) | InodeKind::BlockDevice(major, minor) =
        entry.inode.kind
    {
        put_number(&mut header[MAJOR], major.into());
        put_number(&mut header[MINOR], minor.into());
    }
    header
}

fn link_of(entry: &Entry) -> Option<&[u8]> {
    match (&entry.hard_link, &entry.inode.kind) {
        (Some(target), _) | (None, InodeKind::Symlink(target)) => Some(target),
        _ => None,
    }
}

fn data_of(entry: &Entry) -> Vec<u8> {
    let mut data = Vec::new();
    if entry.hard_link.is_none() {
        for piece in &entry.pieces {
            data.extend(&piece.bytes);
        }
    }
    data
}

/// The length of a regular file, if it has holes.
fn sparse_size_of(entry: &Entry) -> Option<u64> {
    let InodeKind::File { size_bytes, .. } = entry.inode.kind else {
        return None;
    };
    let stored_bytes: usize = entry.pieces.iter().map(|piece| piece.bytes.len()).sum();
    (entry.hard_link.is_none() && size_bytes != stored_bytes as u64).then_some(size_bytes)
}

/// Fills slots with as many pieces as fit, says in the last byte whether any are left, and returns those.
fn put_slots<'a>(space: &mut [u8], pieces: &'a [Piece]) -> &'a [Piece] {
    let (fitting, rest) = pieces.split_at(pieces.len().min(space.len() / SLOT_BYTES));
    for (slot, piece) in space.chunks_exact_mut(SLOT_BYTES).zip(fitting) {
        put_number(&mut slot[..SLOT_BYTES / 2], piece.offset.into());
        put_number(&mut slot[SLOT_BYTES / 2..], piece.bytes.len() as i128);
    }
    space[space.len() - 1] = u8::from(!rest.is_empty());
    rest
}

fn put_text(field: &mut [u8], text: &[u8]) {
    let length = text.len().min(field.len());
    field[..length].copy_from_slice(&text[..length]);
}

/// In octal where that fits, and otherwise in base 256.
fn put_number(field: &mut [u8], number: i128) {
    let digits = field.len() - 1;
    if (0..1 << (3 * digits)).contains(&number) {
        put_text(field, format!("{number:0digits$o}\0").as_bytes());
    } else {
        put_text(
            field,
            &number.to_be_bytes()[size_of::<i128>() - field.len()..],
        );
        field[0] |= 0x80;
    }
}

fn put_checksum(header: &mut [u8]) {
    header[CHECKSUM].fill(b' ');
    let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
    put_number(&mut header[CHECKSUM], sum.into());
}
