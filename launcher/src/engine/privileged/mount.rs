//! Mounts a file where only the superuser may, and takes the mount away when its server has gone.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::thread;

use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::process::{Gid, Uid};
use serde::{Deserialize, Serialize};
use snapblk_backend::fuse::mounter::{self, MountAccess, Mounted, Mounter};
use snapblk_cache::host::process;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use super::helper::{self, Helper, Task};
use super::place::Place;

/// The first message, which comes with the folder.
#[derive(Serialize, Deserialize)]
struct Order {
    name: OsString,
    /// The user and the group that serve the file.
    server: (u32, u32),
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with the mount's device number and its connection.
    Mount(MountAccess),
    /// This is the last request.
    Detach,
}

/// The server's side.
#[derive(Debug)]
pub struct MountHelper {
    helper: Helper,
    path: PathBuf,
}

impl MountHelper {
    /// Returns `None` if this process can safely mount on `path` by itself, or should find out by
    /// itself that it cannot.
    pub fn start(path: &Path, next_user: Option<(u32, u32)>) -> Result<Option<Self>> {
        let Some(place) = Place::find_if_privileged(path, next_user)? else {
            return Ok(None);
        };
        let path = fs::read_link(process::path_for_us(&place.folder))?.join(&place.name);

        let helper = Helper::start(Task::Mount)?;
        let order = Order {
            name: place.name,
            server: next_user.unwrap_or_else(helper::our_user),
        };
        helper.call::<()>(&order, &[place.folder.as_fd()])?;
        Ok(Some(Self { helper, path }))
    }

    /// Takes over the helper that our parent has had started for `path`.
    pub fn from_stdin(path: PathBuf) -> Result<Self> {
        let helper = Helper::from_stdin()?;
        Ok(Self { helper, path })
    }
}

impl Mounter for MountHelper {
    fn path(&self) -> &Path {
        &self.path
    }

    fn mount(&self, access: MountAccess) -> Result<Mounted> {
        let (device, files) = self.helper.call(&Request::Mount(access), &[])?;
        Ok(Mounted {
            connection: helper::only_file(files)?.into(),
            device,
        })
    }

    fn detach(&self) {
        // If the helper has died, the mount stays until the next one at this path replaces it.
        let _ = self.helper.call::<()>(&Request::Detach, &[]);
    }
}

/// Starts a helper, and returns the channel for [`MountHelper::from_stdin`].
pub fn start_for_other_process(folder: &File, name: OsString, server: (u32, u32)) -> Result<File> {
    let channel = helper::spawn(Task::Mount)?;
    helper::call::<()>(&channel, &Order { name, server }, &[folder.as_fd()])?;
    Ok(OwnedFd::from(channel.0).into())
}

pub fn serve(command: &Channel) -> Result<()> {
    let Some((order, files)) = command.receive_with::<Order>()? else {
        return Ok(());
    };
    let mut cover = Cover {
        place: Place::in_folder(helper::only_file(files)?, order.name),
        owns_file: false,
        device: None,
    };
    helper::answer(command, Ok(((), None)))?;

    if let Some(Request::Mount(access)) = command.receive()? {
        let mounted = cover.mount(access, order.server);
        helper::answer(command, mounted.map(|(device, file)| (device, Some(file))))?;
        command.receive::<Request>()?;
    }
    drop(cover);
    helper::answer(command, Ok(((), None)))
}

/// A file to mount over. Dropping it takes our mount away, and the file too if we made it.
struct Cover {
    place: Place,
    owns_file: bool,
    /// The device number of our mount.
    device: Option<u64>,
}

impl Cover {
    /// Only calls that follow no link at its end may be given this path.
    fn path(&self) -> PathBuf {
        process::path_for_us(&self.place.folder).join(&self.place.name)
    }

    /// Returns the mount's device number and its connection.
    fn mount(&mut self, access: MountAccess, server: (u32, u32)) -> Result<(u64, File)> {
        if is_dead_mount(&self.open()?, server)? {
            // A server was killed together with its helper.
            self.unmount()?;
        }
        let covered = self.open()?;
        let covered_path = process::path_for_us(&covered);
        mounter::check_mount_point(&covered_path)?;
        let covered_device = mounter::device_of(&covered_path)?;

        let connection = mounter::open_connection().context(|| "cannot open /dev/fuse")?;
        mounter::mount_connection(&connection, &covered_path, access, server)?;

        self.device = self
            .device_at_name()
            .filter(|&device| device != covered_device);
        match self.device {
            Some(device) => Ok((device, connection)),
            None => Err(Code::Busy.error("another process has just moved it")),
        }
    }

    /// Returns a path descriptor of the file, which is made if there is none.
    fn open(&mut self) -> io::Result<File> {
        if let Some(file) = self.place.open_path()? {
            return Ok(file);
        }
        File::create_new(self.path())?;
        self.owns_file = true;
        self.place
            .open_path()?
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn device_at_name(&self) -> Option<u64> {
        let found = self.place.open_path().ok()??;
        mounter::device_of(&process::path_for_us(&found)).ok()
    }

    fn unmount(&self) -> io::Result<()> {
        let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        Ok(rustix::mount::unmount(self.path(), flags)?)
    }
}

/// A mount that does not admit us tells us nothing, even if we are the superuser. So we also ask as the
/// user who would have served it.
fn is_dead_mount(file: &File, (user, group): (u32, u32)) -> io::Result<bool> {
    let is_dead = || matches!(rustix::fs::fstatfs(file), Err(Errno::NOTCONN));
    let is_dead_for_server = || {
        // These calls change this thread alone, which then ends.
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
        rustix::thread::set_thread_res_gid(group, group, group)?;
        rustix::thread::set_thread_res_uid(user, user, user)?;
        Ok(is_dead())
    };
    if is_dead() {
        return Ok(true);
    }
    thread::scope(|scope| scope.spawn(is_dead_for_server).join()).expect("it does not panic")
}

impl Drop for Cover {
    fn drop(&mut self) {
        // Someone else may have unmounted it, and whatever is there now must be left alone. If a
        // call fails, the next mount at this path tries again.
        if self.device.is_some() && self.device == self.device_at_name() {
            let _ = self.unmount();
        }
        if self.owns_file {
            let _ = fs::remove_file(self.path());
        }
    }
}
