//! Writes a tar from an untrusted sender to its target, and nowhere else.
//!
//! Each file is made by its bare name in a folder that we hold open, and what had that name is replaced
//! and never opened. So no write goes through a link, whether the tar or an earlier copy has made it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, DirBuilder, DirBuilderExt, OpenOptions, OpenOptionsExt};
use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_OMIT};
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::id::random_bits;
use snapblk_cache::{Code, Context, Result};

use super::entry::{Entry, Kind, refuse};
use crate::vm::guest::protocol::{CopyTarget, MAX_DATA_BYTES, Totals, printable};

/// Each folder on the way to a file takes a descriptor.
const MAX_DEPTH: usize = 256;
const OWNER_ONLY_FOLDER: u32 = 0o700;
const OWNER_ONLY_FILE: u32 = 0o600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Host,
    /// Its files lose their set-user-ID and set-group-ID bits, and its folders are never entered through a link.
    Guest,
}

struct Unpacker {
    sender: Sender,
    /// From the top down to the folder of the last entry.
    folders: Vec<OpenFolder>,
    totals: Totals,
}

struct OpenFolder {
    dir: Dir,
    /// Its mode and time are set when we leave it, since filling it needs the one and changes the other.
    entry: Entry,
    /// The folder that the user has named keeps its own, if it was there before.
    keeps_attributes: bool,
}

pub fn unpack(tar: impl Read, target: &CopyTarget, sender: Sender) -> Result<Totals> {
    let mut unpacker = Unpacker {
        sender,
        folders: Vec::new(),
        totals: Totals::default(),
    };
    let mut archive = tar::Archive::new(tar);
    let mut entries = archive.entries()?.raw(true);
    // The crate's messages quote the archive.
    let mut next = || {
        Entry::read(&mut entries).map_err(|error| Code::Failed.error(printable(&error.to_string())))
    };

    let (top, contents) = next()?.ok_or_else(|| refuse("no entry"))?;
    unpacker.add_top(top, contents, target)?;
    while let Some((entry, contents)) = next()? {
        let path = entry.path.clone();
        unpacker
            .add_below_top(entry, contents)
            .context(|| cannot_write(&path))?;
    }
    while !unpacker.folders.is_empty() {
        unpacker.leave_folder()?;
    }
    Ok(unpacker.totals)
}

impl Unpacker {
    fn add_top(&mut self, mut top: Entry, contents: impl Read, target: &CopyTarget) -> Result<()> {
        top.path = ".".into();
        let is_folder = match top.kind {
            Kind::Folder => true,
            Kind::File { .. } => false,
            // A later copy to the same target would be led wherever the link says.
            Kind::Symlink { .. } => return Err(refuse("a symbolic link at its top").into()),
        };

        let named = Path::new(&target.path);
        // With a slash at its end, this follows a link.
        let existing = if_present(fs::symlink_metadata(named)).context(|| cannot_write(named))?;
        let path = match (existing.is_some_and(|found| found.is_dir()), &target.name) {
            (true, Some(name)) => named.join(name),
            (true, None) if is_folder => {
                let dir = open_named_folder(named)?;
                self.folders.push(OpenFolder {
                    dir,
                    entry: top,
                    keeps_attributes: true,
                });
                self.totals.files += 1;
                return Ok(());
            }
            _ if !is_folder && target.path.as_encoded_bytes().ends_with(b"/") => {
                return Err(no_folder(named));
            }
            _ => named.to_owned(),
        };

        let (parent, name) = split(&path)?;
        if let Some(existing) = if_present(parent.symlink_metadata(&name))?
            && !existing.is_file()
            && !existing.is_dir()
        {
            return Err(Code::Usage.error(format!(
                "{path:?} is a symbolic link or a special file; remove it, or if it leads to a \
                 folder, name that folder with a slash at its end"
            )));
        }
        let folder = self
            .add(&parent, &name, top, contents)
            .context(|| cannot_write(&path))?;
        self.folders.extend(folder);
        Ok(())
    }

    fn add_below_top(&mut self, entry: Entry, contents: impl Read) -> io::Result<()> {
        let path = entry.path.clone();
        let mut components = path.components();
        let Some(Component::Normal(name)) = components.next_back() else {
            return Err(refuse("a path that does not end in a name"));
        };
        // Only the path of a folder that we have made can match, so no other needs a check.
        while self
            .folders
            .last()
            .is_some_and(|folder| folder.entry.path != components.as_path())
        {
            self.leave_folder()?;
        }
        if self.folders.len() > MAX_DEPTH {
            return Err(refuse(&format!("folders more than {MAX_DEPTH} deep")));
        }
        let Some(parent) = self.folders.pop() else {
            return Err(refuse("a path that is not in one of its folders"));
        };

        let folder = self.add(&parent.dir, name, entry, contents)?;
        self.folders.push(parent);
        self.folders.extend(folder);
        Ok(())
    }

    /// Returns the new folder, if the entry is one.
    fn add(
        &mut self,
        parent: &Dir,
        name: &OsStr,
        entry: Entry,
        contents: impl Read,
    ) -> io::Result<Option<OpenFolder>> {
        self.totals.files += 1;
        match &entry.kind {
            Kind::Folder => {
                let dir = make_folder(parent, name, self.sender)?;
                return Ok(Some(OpenFolder {
                    dir,
                    entry,
                    keeps_attributes: false,
                }));
            }
            Kind::File { length } => {
                replace_file(parent, name, |file| {
                    if copy_contents(contents, file)? != *length {
                        return Err(refuse("a file that is cut short"));
                    }
                    self.set_attributes(file, &entry)
                })?;
                self.totals.bytes += length;
            }
            Kind::Symlink { target } => {
                if_present(parent.remove_file(name))?;
                parent.symlink_contents(target, name)?;
                rustix::fs::utimensat(parent, name, &times(&entry), AtFlags::SYMLINK_NOFOLLOW)?;
            }
        }
        Ok(None)
    }

    fn leave_folder(&mut self) -> io::Result<()> {
        match self.folders.pop() {
            Some(folder) if !folder.keeps_attributes => {
                // A `Dir` is open only as a path, through which nothing can be set.
                self.set_attributes(folder.dir.open(".")?, &folder.entry)
            }
            _ => Ok(()),
        }
    }

    fn set_attributes(&self, file: impl AsFd, entry: &Entry) -> io::Result<()> {
        let kept_bits = match self.sender {
            Sender::Host => 0o7777,
            Sender::Guest => 0o1777,
        };
        rustix::fs::futimens(&file, &times(entry))?;
        rustix::fs::fchmod(&file, (entry.mode & kept_bits).into())?;
        Ok(())
    }
}

/// What had the name stays until the new file is whole.
fn replace_file(
    parent: &Dir,
    name: &OsStr,
    fill: impl FnOnce(&mut fs::File) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = format!(".snapblk-{:x}", random_bits());
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(OWNER_ONLY_FILE);
    let mut file = parent.open_with(&temporary, &options)?.into_std();
    let replaced = fill(&mut file).and_then(|()| parent.rename(&temporary, parent, name));
    if replaced.is_err() {
        // The first error is the one to report.
        let _ = parent.remove_file(&temporary);
    }
    replaced
}

fn copy_contents(contents: impl Read, file: &mut fs::File) -> io::Result<u64> {
    io::copy(
        &mut io::BufReader::with_capacity(MAX_DATA_BYTES, contents),
        file,
    )
}

/// A folder that exists is kept. For the host's copy, so is a link that leads to one without leaving `parent`.
fn make_folder(parent: &Dir, name: &OsStr, sender: Sender) -> io::Result<Dir> {
    match parent.create_dir_with(name, DirBuilder::new().mode(OWNER_ONLY_FOLDER)) {
        Ok(()) => return parent.open_dir(name),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    if sender == Sender::Guest && parent.symlink_metadata(name)?.is_symlink() {
        return Err(io::Error::other(
            "a symbolic link is in the folder's place; remove it",
        ));
    }
    let dir = parent.open_dir(name)?;
    // An earlier copy may have left it read-only.
    let itself = dir.open(".")?.into_std();
    let mode = itself.metadata()?.mode();
    if mode & OWNER_ONLY_FOLDER != OWNER_ONLY_FOLDER {
        itself.set_permissions(Permissions::from_mode(mode | OWNER_ONLY_FOLDER))?;
    }
    Ok(dir)
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: entry.modified,
    }
}

/// Opens the folder that holds a path of the user's, and returns it with the path's last name.
fn split(path: &Path) -> Result<(Dir, OsString)> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(no_folder(path));
    };
    Ok((
        open_named_folder(&PathBuf::from(".").join(parent))?,
        name.into(),
    ))
}

fn open_named_folder(path: &Path) -> Result<Dir> {
    let opened = if_present(Dir::open_ambient_dir(path, ambient_authority()));
    opened
        .context(|| cannot_write(path))?
        .ok_or_else(|| no_folder(path))
}

fn no_folder(path: &Path) -> snapblk_cache::Error {
    Code::NotFound.error(format!("there is no folder {path:?}; make it first"))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {path:?}")
}

#[cfg(test)]
mod tests {
    use tar::{Builder, EntryType, Header};

    use super::*;

    fn tar_of(entries: Vec<(&str, Kind)>) -> Builder<Vec<u8>> {
        let mut tar = Builder::new(Vec::new());
        for (path, kind) in entries {
            let entry = Entry {
                path: path.into(),
                kind,
                mode: 0o6755,
                modified: Timespec::default(),
            };
            entry.write(&mut tar, io::empty()).unwrap();
        }
        tar
    }

    fn unpack_into(folder: &Path, tar: Builder<Vec<u8>>) -> Result<Totals> {
        let target = CopyTarget {
            path: folder.join("target").into(),
            name: None,
        };
        unpack(&tar.into_inner().unwrap()[..], &target, Sender::Guest)
    }

    #[test]
    fn no_path_or_link_leads_a_write_out_of_the_target() {
        let scratch = tempfile::tempdir().unwrap();
        let outside = scratch.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("file"), "precious").unwrap();
        let absolute = outside.join("file");
        let file = || Kind::File { length: 0 };
        let link = |target: &Path| Kind::Symlink {
            target: target.into(),
        };

        for (is_accepted, below_top) in [
            (false, vec![("./../outside/file", file())]),
            (false, vec![("./..", Kind::Folder), ("./../new", file())]),
            (false, vec![(absolute.to_str().unwrap(), file())]),
            (false, vec![("./a", link(&outside)), ("./a/file", file())]),
            (false, vec![("./a", Kind::Folder), ("./a/file", file())]),
            (
                false,
                vec![
                    ("./b", link(Path::new("../outside"))),
                    ("./b", Kind::Folder),
                ],
            ),
            (
                false,
                vec![("./d", link(Path::new("."))), ("./d", Kind::Folder)],
            ),
            (true, vec![("./c", link(&absolute)), ("./c", file())]),
        ] {
            let entries = [(".", Kind::Folder)].into_iter().chain(below_top).collect();
            let result = unpack_into(scratch.path(), tar_of(entries));
            assert_eq!(result.is_ok(), is_accepted, "{result:?}");
            assert_eq!(fs::read(&absolute).unwrap(), b"precious");
            assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
        }
        let replaced = fs::symlink_metadata(scratch.path().join("target/c")).unwrap();
        assert_eq!(replaced.mode(), libc::S_IFREG | 0o755);

        let empty = tempfile::tempdir().unwrap();
        assert!(unpack_into(empty.path(), tar_of(vec![(".", link(&outside))])).is_err());
    }

    #[test]
    fn a_file_that_is_cut_short_replaces_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("target");
        fs::write(&path, "precious").unwrap();
        let cut_short = tar_of(vec![(".", Kind::File { length: 1 << 20 })]);
        assert!(unpack_into(scratch.path(), cut_short).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    }

    #[test]
    fn special_files_and_huge_names_are_refused_by_their_headers() {
        let scratch = tempfile::tempdir().unwrap();
        for (entry_type, size, cause) in [
            (EntryType::Link, 0, "hard link"),
            (EntryType::Block, 0, "device"),
            (EntryType::GNULongName, 1 << 40, "8 KiB"),
            (EntryType::XHeader, 1 << 40, "8 KiB"),
        ] {
            let mut tar = tar_of(vec![(".", Kind::Folder)]);
            let mut header = Header::new_gnu();
            header.set_entry_type(entry_type);
            header.set_size(size);
            tar.append_data(&mut header, "name", io::empty()).unwrap();
            let error = unpack_into(scratch.path(), tar).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
    }
}
