//! Follows a path as the superuser, without letting another user's symbolic link lead it astray.
//!
//! A jailed process owns its jail. It could put a link where we expect a file, and so have us read
//! another VM's memory, or replace any file on the host.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;
use snapblk_cache::host::process;
use snapblk_cache::ipc::socket;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Result};

pub const SUDO_USER_VARIABLE: &str = "SUDO_UID";
/// The kernel's own limit.
const MAX_LINKS: usize = 40;
const LOCATE_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Finds a file without opening it, so that even a FIFO or a device does no harm. Returns a path
/// descriptor, or `None` if there is no such file.
pub fn open_path(path: &Path) -> Result<Option<File>> {
    if !rustix::process::geteuid().is_root() {
        let found = rustix::fs::open(path, LOCATE_ONLY, Mode::empty());
        return Ok(if_present(found.map(File::from).map_err(io::Error::from))?);
    }
    match Place::find(path)? {
        Some(place) => Ok(place.open_path()?),
        None => Ok(None),
    }
}

/// Connects to the socket at `path`, or returns `None` if nobody listens there.
pub fn connect(path: &Path) -> Result<Option<UnixStream>> {
    let Some(found) = open_path(path)? else {
        return Ok(None);
    };
    Ok(socket::connect(&process::path_for_us(&found))?)
}

/// A name in a folder that is held open, so that nobody can put another folder in its place.
pub struct Place {
    /// A path descriptor.
    pub folder: File,
    /// The file need not exist. It was no symbolic link when we looked, unless it is in `/proc`.
    pub name: OsString,
    /// Whether another user owns a folder on the way, and so can change where the path leads.
    is_exposed: bool,
}

impl Place {
    pub fn in_folder(folder: File, name: OsString) -> Self {
        Self {
            folder,
            name,
            is_exposed: false,
        }
    }

    /// Returns the place only if it takes a helper to write there: if this process is about to
    /// become `next_user`, or if it stays the superuser and another user could lead it astray.
    pub fn find_if_privileged(path: &Path, next_user: Option<(u32, u32)>) -> Result<Option<Self>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        let place = Self::find(path)?;
        Ok(place.filter(|place| next_user.is_some() || place.is_exposed))
    }

    /// Returns `None` if a folder on the way does not exist.
    fn find(path: &Path) -> Result<Option<Self>> {
        let working_folder = rustix::fs::open(".", LOCATE_ONLY, Mode::empty())?;
        let mut place = Self::in_folder(working_folder.into(), ".".into());
        // The names that are still to come, with the next one last.
        let mut names = names_in_reverse(path);
        let mut links = 0;

        while let Some(name) = names.pop() {
            place.name = name;
            // An absolute path owes nothing to the folder that it starts from.
            if place.name != "/" {
                place.is_exposed |= !is_trusted(&place.folder)?;
            }

            let found = place.open_path()?;
            if let Some(target) = place.link_target(found.as_ref())? {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP.into());
                }
                names.extend(names_in_reverse(&target));
            } else if !names.is_empty() {
                let Some(folder) = found else {
                    return Ok(None);
                };
                place.folder = folder;
            }
        }
        Ok(Some(place))
    }

    /// A path descriptor of whatever has the name now, which may be a symbolic link.
    pub fn open_path(&self) -> io::Result<Option<File>> {
        // The links in /proc are the kernel's, and many lead to files that have no path.
        let is_in_proc = rustix::fs::fstatfs(&self.folder)?.f_type == PROC_SUPER_MAGIC;
        let mut flags = LOCATE_ONLY;
        flags.set(OFlags::NOFOLLOW, !is_in_proc);

        let found = rustix::fs::openat(&self.folder, &self.name, flags, Mode::empty());
        if_present(found.map(File::from).map_err(io::Error::from))
    }

    /// Returns `None` unless `found` is a symbolic link, and fails if that must not be followed.
    fn link_target(&self, found: Option<&File>) -> Result<Option<PathBuf>> {
        let Some(link) = found else {
            return Ok(None);
        };
        // A mount that is dead or another user's has no metadata for us, and is no link either.
        if !link.metadata().is_ok_and(|metadata| metadata.is_symlink()) {
            return Ok(None);
        }
        // The owner of the folder could have given this name to any link in it.
        if !is_trusted(link)? || !is_trusted(&self.folder)? {
            return Err(Code::Usage.error(format!(
                "{} is a symbolic link that another user could have made, and snapblk does not \
                 follow those as root; if you trust it, give the path that it leads to",
                self.name.display()
            )));
        }
        let target = rustix::fs::readlinkat(link, "", Vec::new())?;
        Ok(Some(OsString::from_vec(target.into_bytes()).into()))
    }
}

/// The first name of an absolute path is `/`, which leads to the same folder from any other.
fn names_in_reverse(path: &Path) -> Vec<OsString> {
    path.iter().rev().map(OsStr::to_owned).collect()
}

fn is_trusted(file: &File) -> io::Result<bool> {
    Ok(is_trusted_user(file.metadata()?.uid()))
}

/// Whether this is the superuser, or the user who has become that through `sudo`.
pub fn is_trusted_user(user: u32) -> bool {
    user == 0 || std::env::var(SUDO_USER_VARIABLE).is_ok_and(|caller| caller == user.to_string())
}
