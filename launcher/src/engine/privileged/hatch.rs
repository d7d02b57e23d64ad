//! A small filesystem in a VMM's own mount namespace, through which it is given files.
//!
//! The jailer gives each VMM a namespace of its own, which need not see the host's later mounts. So
//! the mounts are made in there. Nobody else sees them, and they end with the jail at the latest.
//!
//! The VMM may rename anything in its jail at any time. But the filesystem is the superuser's, and
//! all work is done from inside it, so no path that the VMM could change is ever followed.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};
use snapblk_backend::fuse::mounter::{self, MountAccess};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_VM_STATE_BYTES;

use super::process::ProcessFolder;
use crate::sys;

/// The VMM's group may pass through the filesystem's top folder, and nobody else.
const FOLDER_MODE: &str = "710";
const FILE_MODE: u32 = 0o600;
/// A suspend that has to start again writes a second state.
const MAX_BYTES: u64 = 2 * MAX_VM_STATE_BYTES;

/// Dropping it takes the filesystem away. Files that the VMM has open stay usable.
pub struct Hatch {
    namespace: File,
    /// The folder that has our mount point.
    parent: File,
    name: String,
    /// The top of the filesystem.
    top: OwnedFd,
    /// The same folder, as the VMM knows it.
    path: PathBuf,
    /// The VMM's user and group.
    vmm_user: (u32, u32),
    files_made: u32,
}

impl Hatch {
    /// `parent` is a folder, as the VMM knows it.
    pub fn open(vmm: &ProcessFolder, parent: &Path, vmm_user: (u32, u32)) -> io::Result<Self> {
        let name = format!(".snapblk-{}", RecordId::random());
        let hatch = Self {
            namespace: File::open(vmm.path("ns/mnt"))?,
            parent: File::open(vmm.resolve(parent))?,
            top: new_filesystem(vmm_user.1)?,
            path: parent.join(&name),
            name,
            vmm_user,
            files_made: 0,
        };

        rustix::fs::mkdirat(&hatch.parent, &hatch.name, Mode::empty())?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mount_point = rustix::fs::openat(&hatch.parent, &hatch.name, flags, Mode::empty())?;
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        hatch.inside(|| {
            Ok(rustix::mount::move_mount(
                &hatch.top,
                "",
                &mount_point,
                "",
                by_descriptors,
            )?)
        })?;
        Ok(hatch)
    }

    /// Makes an empty file that belongs to the VMM. Returns it with the VMM's path to it.
    pub fn add_file(&mut self) -> io::Result<(File, PathBuf)> {
        let name = self.next_name();
        let file = self.inside(|| {
            let mut options = File::options();
            options
                .read(true)
                .write(true)
                .create_new(true)
                .mode(FILE_MODE);
            options.open(&name)
        })?;
        let (user, group) = self.vmm_user;
        fchown(&file, Some(user), Some(group))?;
        Ok((file, self.path.join(name)))
    }

    /// Mounts a FUSE file for `server` to serve. Returns its connection, and the VMM's path to it.
    pub fn add_fuse_file(&mut self, server: (u32, u32)) -> io::Result<(File, PathBuf)> {
        let name = self.next_name();
        let connection = mounter::open_connection()?;
        let access = MountAccess {
            is_read_only: false,
            admits_others: true,
        };
        self.inside(|| {
            fs::write(&name, "")?;
            mounter::mount_connection(&connection, Path::new(&name), access, server)
        })?;
        Ok((connection, self.path.join(name)))
    }

    /// Shows one of the host's files, read-only. Returns the VMM's path to it.
    ///
    /// It is the very same file, so all VMMs that map it share its pages.
    pub fn add_host_file(&mut self, file: &File) -> io::Result<PathBuf> {
        let name = self.next_name();
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        let mount = rustix::mount::open_tree(file, "", flags)?;

        self.inside(|| {
            fs::write(&name, "")?;
            let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            rustix::mount::move_mount(&mount, "", CWD, &name, by_descriptor)?;
            let flags =
                MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
            Ok(rustix::mount::mount_remount(&name, flags, "")?)
        })?;
        Ok(self.path.join(name))
    }

    fn next_name(&mut self) -> String {
        self.files_made += 1;
        self.files_made.to_string()
    }

    /// Does some work in the VMM's namespace, with our filesystem as the working folder.
    fn inside<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                sys::enter_mount_namespace(&self.namespace)?;
                rustix::process::fchdir(&self.top)?;
                work()
            });
            thread.join().expect("no work panics")
        })
    }
}

impl Drop for Hatch {
    fn drop(&mut self) {
        // What stays behind is in the jail, and goes when that does.
        let _ = self.inside(|| Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?));
        let _ = rustix::fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR);
    }
}

/// Makes a tmpfs that is not mounted anywhere yet.
fn new_filesystem(group: u32) -> io::Result<OwnedFd> {
    let settings = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&settings, "size", MAX_BYTES.to_string())?;
    rustix::mount::fsconfig_set_string(&settings, "mode", FOLDER_MODE)?;
    rustix::mount::fsconfig_set_string(&settings, "gid", group.to_string())?;
    rustix::mount::fsconfig_create(&settings)?;

    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(rustix::mount::fsmount(
        &settings,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}
