//! Writes files as a POSIX tar. The same files give the same bytes.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Context, Result};
use tar::{EntryType, Header};

use super::compare::{Change, Compared, Outcome};
use super::walk::{NamedFile, ROOT_PATH, split};
use crate::image::ext4::FileType;
use crate::image::ext4::view::{Contents, OpenInode, View};
use crate::image::node::{Time, Xattr};
use crate::image::quote::quoted;
use crate::image::tree::WHITEOUT_PREFIX;
use crate::progress::Progress;

const RECORD_BYTES: u64 = 512;
/// The largest numbers that fit a header's fields of 8 and of 12 bytes.
const MAX_SHORT_NUMBER: u64 = 0o7_777_777;
const MAX_LONG_NUMBER: u64 = 0o77_777_777_777;
/// Some programs cannot read a sparse entry, so only a file with more holes than this gets one.
const MAX_FILLED_BYTES: u64 = 16 << 20;
/// So does any file whose holes would bring the zeroes in one tar above this.
const MAX_TOTAL_FILLED_BYTES: u64 = 256 << 20;

/// What a tar is to have.
pub struct Members {
    /// Each path that is to be removed. Its folder is among the files.
    whiteouts: Vec<Vec<u8>>,
    /// Each folder comes before its contents.
    files: Vec<NamedFile>,
}

impl Members {
    /// A tar cannot hold a socket.
    pub fn whole(mut files: Vec<NamedFile>) -> Self {
        files.retain(|file| file.inode.file_type != FileType::Socket);
        Self {
            whiteouts: Vec::new(),
            files,
        }
    }

    /// The layer that turns the old side of a comparison into the new one.
    pub fn changes(mut compared: Vec<Compared>) -> Self {
        const DELETED: Outcome = Outcome::Changed(Change::Deleted);
        for Compared { file, outcome } in &mut compared {
            if file.inode.file_type == FileType::Socket
                && *outcome == Outcome::Changed(Change::Modified)
            {
                // It may have replaced a file that a tar can hold.
                *outcome = DELETED;
            }
        }

        let mut folders = HashSet::new();
        let mut changed_inodes = HashSet::new();
        for Compared { file, outcome } in compared.iter().filter(|one| one.outcome != DELETED) {
            if file.inode.is_folder() {
                folders.insert(file.path.clone());
            }
            // A hard link must lead to a file of its own layer, so all names of an inode go together.
            if *outcome != Outcome::Same {
                changed_inodes.insert(file.inode.number);
            }
        }

        // Going backwards, a folder comes after everything in it.
        let mut needed_folders = HashSet::new();
        let mut whiteouts = Vec::new();
        let mut files = Vec::new();
        for Compared { file, outcome } in compared.into_iter().rev() {
            let parent = split(&file.path).0.to_vec();
            if outcome == DELETED {
                if folders.contains(&parent) {
                    needed_folders.insert(parent);
                    whiteouts.push(file.path);
                }
            } else if changed_inodes.contains(&file.inode.number)
                || needed_folders.contains(&file.path)
            {
                needed_folders.insert(parent);
                files.push(file);
            }
        }
        whiteouts.reverse();
        files.reverse();
        Self {
            whiteouts,
            ..Self::whole(files)
        }
    }

    /// Fails if a file would be taken for a whiteout, once the tar is a container's layer.
    pub fn check_fit_for_layer(&self) -> Result<()> {
        let paths = self.files.iter().map(|file| &file.path);
        for path in paths.chain(&self.whiteouts) {
            if split(path).1.starts_with(WHITEOUT_PREFIX) {
                return Err(Code::Unsupported.error(format!(
                    "in a layer, the name of {} would mean a whiteout; rename it, or export a whole tar",
                    quoted(path)
                )));
            }
        }
        Ok(())
    }
}

/// What a tar has of one inode, beyond its fields.
struct Body {
    xattrs: Vec<Xattr>,
    contents: Contents,
    /// The parts of a regular file that go into the tar.
    parts: Vec<Range<u64>>,
}

impl Body {
    fn is_sparse(&self) -> bool {
        length_of(&self.parts) < self.contents.size_bytes
    }
}

/// Returns the length of the files' data.
pub fn write(
    view: &mut View<'_>,
    members: &Members,
    output: &mut dyn Write,
    progress: &Progress,
) -> Result<u64> {
    let mut first_names = HashMap::new();
    let mut inodes = Vec::new();
    for file in &members.files {
        if let Entry::Vacant(vacant) = first_names.entry(file.inode.number) {
            vacant.insert(&file.path);
            inodes.push(&file.inode);
        }
    }
    let bodies = read_bodies(view, &inodes)?;
    let data_bytes = bodies.iter().map(|body| length_of(&body.parts)).sum();
    progress.stage("copying", data_bytes);

    // The whiteouts go first, as the OCI specification advises.
    for path in &members.whiteouts {
        let (folder, name) = split(path);
        let folder = if folder == ROOT_PATH { &[] } else { folder };
        let whiteout = [folder, b"/", WHITEOUT_PREFIX, name].concat();
        let mut head = Head::new(EntryType::Regular);
        head.set_path(&whiteout[1..]);
        head.write(output)?;
    }

    let mut bodies = bodies.iter();
    for file in &members.files {
        let first_name = first_names[&file.inode.number];
        if *first_name == file.path {
            let body = bodies.next().expect("each inode has been read");
            write_file(view, file, body, output, progress)
                .context(|| format!("at {}", quoted(&file.path)))?;
        } else {
            let mut head = Head::of(file, EntryType::Link, &name_in_tar(file));
            head.set_link(&first_name[1..]);
            head.write(output)?;
        }
        progress.check_not_interrupted()?;
    }
    output.write_all(&[0; 2 * index(RECORD_BYTES)])?;
    Ok(data_bytes)
}

fn read_bodies(view: &mut View<'_>, inodes: &[&OpenInode]) -> Result<Vec<Body>> {
    let xattrs = view.xattrs(inodes)?;
    let contents = view.contents(inodes)?;
    view.prefetch(&contents)?;

    let mut fillable_bytes = MAX_TOTAL_FILLED_BYTES;
    let mut bodies = Vec::new();
    for ((inode, xattrs), contents) in inodes.iter().zip(xattrs).zip(contents) {
        let parts = match inode.file_type {
            FileType::Regular => stored_parts(&contents, &mut fillable_bytes),
            _ => Vec::new(),
        };
        bodies.push(Body {
            xattrs,
            contents,
            parts,
        });
    }
    Ok(bodies)
}

fn write_file(
    view: &mut View<'_>,
    file: &NamedFile,
    body: &Body,
    output: &mut dyn Write,
    progress: &Progress,
) -> Result<()> {
    let entry_type = match file.inode.file_type {
        FileType::Regular => EntryType::Regular,
        FileType::Folder => EntryType::Directory,
        FileType::Symlink => EntryType::Symlink,
        FileType::CharacterDevice => EntryType::Char,
        FileType::BlockDevice => EntryType::Block,
        FileType::Fifo => EntryType::Fifo,
        FileType::Socket => unreachable!("no member is a socket"),
    };
    let name = if entry_type == EntryType::Regular && body.is_sparse() {
        made_up_name(file)
    } else {
        name_in_tar(file)
    };
    let mut head = Head::of(file, entry_type, &name);
    for Xattr { name, value } in &body.xattrs {
        if name.contains(&b'=') {
            return Err(Code::Unsupported.error(format!(
                "a tar cannot hold the extended attribute {}, which has \"=\" in its name; remove it",
                quoted(name)
            )));
        }
        head.add_record(&[b"SCHILY.xattr.", &name[..]].concat(), value);
    }
    match entry_type {
        EntryType::Regular => return write_regular(view, head, file, body, output, progress),
        EntryType::Symlink => head.set_link(&view.target(&body.contents)?),
        EntryType::Char | EntryType::Block => {
            let device = file.inode.fields.device();
            head.header.set_device_major(device.major)?;
            head.header.set_device_minor(device.minor)?;
        }
        _ => {}
    }
    head.write(output)
}

fn write_regular(
    view: &mut View<'_>,
    mut head: Head,
    file: &NamedFile,
    body: &Body,
    output: &mut dyn Write,
    progress: &Progress,
) -> Result<()> {
    let (contents, parts) = (&body.contents, &body.parts);
    let mut map = Vec::new();
    if body.is_sparse() {
        // This is GNU's sparse format 1.0. An empty part at the end gives the file its size.
        head.add_record(b"GNU.sparse.major", b"1");
        head.add_record(b"GNU.sparse.minor", b"0");
        head.add_record(b"GNU.sparse.name", &file.path[1..]);
        head.add_record(
            b"GNU.sparse.realsize",
            contents.size_bytes.to_string().as_bytes(),
        );
        writeln!(map, "{}", parts.len() + 1)?;
        for part in parts {
            writeln!(map, "{}\n{}", part.start, part.end - part.start)?;
        }
        writeln!(map, "{}\n0", contents.size_bytes)?;
        map.resize(map.len().next_multiple_of(index(RECORD_BYTES)), 0);
    }

    let stored_bytes = map.len() as u64 + length_of(parts);
    let size = head.number(b"size", stored_bytes, MAX_LONG_NUMBER);
    head.header.set_size(size);
    head.write(output)?;
    output.write_all(&map)?;
    for part in parts {
        view.copy(contents, part.clone(), |bytes| {
            output.write_all(bytes)?;
            progress.advance(bytes.len() as u64)
        })?;
    }
    pad(stored_bytes, output)
}

fn name_in_tar(file: &NamedFile) -> Vec<u8> {
    match &file.path[1..] {
        [] => b"./".to_vec(),
        path if file.inode.is_folder() => [path, b"/"].concat(),
        path => path.to_vec(),
    }
}

/// A program that knows nothing of sparse entries unpacks the map and the packed data under this name.
fn made_up_name(file: &NamedFile) -> Vec<u8> {
    let name = split(&file.path).1;
    let folder = &file.path[1..file.path.len() - name.len()];
    [folder, b"GNUSparseFile.0/", name].concat()
}

/// The parts of a file that go into the tar. The holes among them are taken from `fillable_bytes`.
fn stored_parts(contents: &Contents, fillable_bytes: &mut u64) -> Vec<Range<u64>> {
    let data = contents.data();
    let hole_bytes = contents.size_bytes - length_of(&data);
    if hole_bytes > MAX_FILLED_BYTES.min(*fillable_bytes) {
        return data;
    }
    *fillable_bytes -= hole_bytes;
    let whole = 0..contents.size_bytes;
    vec![whole]
}

fn length_of(parts: &[Range<u64>]) -> u64 {
    parts.iter().map(|part| part.end - part.start).sum()
}

fn pad(written_bytes: u64, output: &mut dyn Write) -> Result<()> {
    let padding = written_bytes.next_multiple_of(RECORD_BYTES) - written_bytes;
    Ok(output.write_all(&[0; index(RECORD_BYTES)][..index(padding)])?)
}

/// An entry's header, and the PAX records for what that cannot hold.
struct Head {
    header: Header,
    records: Vec<u8>,
}

impl Head {
    fn new(entry_type: EntryType) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(entry_type);
        header.set_mode(0);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        Self {
            header,
            records: Vec::new(),
        }
    }

    fn of(file: &NamedFile, entry_type: EntryType, name: &[u8]) -> Self {
        let mut head = Self::new(entry_type);
        head.set_path(name);
        let fields = &file.inode.fields;
        let uid = head.number(b"uid", fields.uid().into(), MAX_SHORT_NUMBER);
        let gid = head.number(b"gid", fields.gid().into(), MAX_SHORT_NUMBER);
        head.header.set_uid(uid);
        head.header.set_gid(gid);
        head.header.set_mode(fields.permissions().into());
        head.set_time(fields.modified());
        head
    }

    fn set_path(&mut self, path: &[u8]) {
        if !fill(&mut self.header.as_old_mut().name, path) {
            self.add_record(b"path", path);
        }
    }

    fn set_link(&mut self, target: &[u8]) {
        if !fill(&mut self.header.as_old_mut().linkname, target) {
            self.add_record(b"linkpath", target);
        }
    }

    fn set_time(&mut self, time: Time) {
        const NANOSECONDS: u64 = 1_000_000_000;
        let seconds = u64::try_from(time.seconds)
            .unwrap_or(0)
            .min(MAX_LONG_NUMBER);
        self.header.set_mtime(seconds);
        if time.nanoseconds == 0 && seconds.cast_signed() == time.seconds {
            return;
        }
        let exact =
            i128::from(time.seconds) * i128::from(NANOSECONDS) + i128::from(time.nanoseconds);
        let sign = if exact < 0 { "-" } else { "" };
        let whole = exact.unsigned_abs() / u128::from(NANOSECONDS);
        let fraction = exact.unsigned_abs() % u128::from(NANOSECONDS);
        self.add_record(b"mtime", format!("{sign}{whole}.{fraction:09}").as_bytes());
    }

    /// Returns what the header's own field is to have.
    fn number(&mut self, key: &[u8], value: u64, max: u64) -> u64 {
        if value > max {
            self.add_record(key, value.to_string().as_bytes());
        }
        value.min(max)
    }

    /// A record is `LENGTH KEY=VALUE\n`, where the length counts its own digits.
    fn add_record(&mut self, key: &[u8], value: &[u8]) {
        let rest = [b" ", key, b"=", value, b"\n"].concat();
        let digits = |number: usize| number.to_string().len();
        let length = rest.len() + digits(rest.len() + digits(rest.len()));
        self.records.extend(length.to_string().as_bytes());
        self.records.extend(rest);
    }

    fn write(mut self, output: &mut dyn Write) -> Result<()> {
        if !self.records.is_empty() {
            let mut extension = Self::new(EntryType::XHeader);
            extension.set_path(b"PaxHeader");
            extension.header.set_size(self.records.len() as u64);
            extension.write(output)?;
            output.write_all(&self.records)?;
            pad(self.records.len() as u64, output)?;
        }
        self.header.set_cksum();
        Ok(output.write_all(self.header.as_bytes())?)
    }
}

/// Copies as much of `text` as fits, and returns whether that was all of it.
fn fill(field: &mut [u8], text: &[u8]) -> bool {
    let length = text.len().min(field.len());
    field[..length].copy_from_slice(&text[..length]);
    length == text.len()
}
