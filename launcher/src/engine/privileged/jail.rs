//! Gives files to a VMM that is in a jail, or that runs as another user.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use super::hatch::Hatch;
use super::helper::{self, Helper, Task};
use super::mount;
use super::process::ProcessFolder;

/// The name of the file on which a memory is mounted for all users.
pub const SHARED_MEMORY: &str = "shared";

/// The first message, which comes with the VMM's folder in `/proc`.
#[derive(Serialize, Deserialize)]
struct Order {
    /// Where the hatch goes, as the VMM knows it.
    folder: String,
    vmm_user: (u32, u32),
    /// The user and the group that the command runs as from now on.
    command_user: (u32, u32),
}

/// Each is described at the method of [`Jail`] that sends it.
#[derive(Serialize, Deserialize)]
enum Request {
    HasOpen { path: String, device: u64 },
    AddFile,
    AddFuseFile,
    AddHostFile,
    StartMountHelper,
}

/// Our way to one VMM. Its files are taken away when this is dropped.
pub struct Jail {
    helper: Helper,
    vmm_user: (u32, u32),
}

impl Jail {
    /// The files appear below `folder`, which is a path as the VMM knows it.
    pub fn open(
        vmm: &ProcessFolder,
        folder: String,
        vmm_user: (u32, u32),
        command_user: (u32, u32),
    ) -> Result<Self> {
        let helper = Helper::start(Task::Jail)?;
        let order = Order {
            folder,
            vmm_user,
            command_user,
        };
        helper.call::<()>(&order, &[vmm.as_fd()])?;
        Ok(Self { helper, vmm_user })
    }

    /// The VMM's user and group.
    pub fn vmm_user(&self) -> (u32, u32) {
        self.vmm_user
    }

    /// See [`ProcessFolder::has_open`].
    pub fn has_open(&self, path: &str, device: u64) -> Result<bool> {
        let path = path.to_owned();
        let (has_open, _) = self.helper.call(&Request::HasOpen { path, device }, &[])?;
        Ok(has_open)
    }

    /// Returns an empty file that lies in memory, and the VMM's path to it.
    pub fn add_file(&self) -> Result<(File, String)> {
        let (path, files) = self.helper.call(&Request::AddFile, &[])?;
        Ok((helper::only_file(files)?, path))
    }

    /// Returns the connection of a FUSE file for us to serve, and the VMM's path to that file.
    pub fn add_fuse_file(&self) -> Result<(File, String)> {
        let (path, files) = self.helper.call(&Request::AddFuseFile, &[])?;
        Ok((helper::only_file(files)?, path))
    }

    /// Shows the VMM one of our own files, read-only, and returns its path to that.
    pub fn add_host_file(&self, file: &File) -> Result<String> {
        let (path, _) = self.helper.call(&Request::AddHostFile, &[file.as_fd()])?;
        Ok(path)
    }

    /// Starts a helper that mounts on the file [`SHARED_MEMORY`] in one of our own folders. Returns
    /// the channel to that helper, for the backend that is to serve the file.
    pub fn start_mount_helper(&self, folder: &File) -> Result<File> {
        let request = Request::StartMountHelper;
        let ((), files) = self.helper.call(&request, &[folder.as_fd()])?;
        helper::only_file(files)
    }
}

pub fn serve(command: &Channel) -> Result<()> {
    let Some((order, files)) = command.receive_with::<Order>()? else {
        return Ok(());
    };
    let vmm = ProcessFolder::from(helper::only_file(files)?);
    let opened = Hatch::open(&vmm, Path::new(&order.folder), order.vmm_user)
        .context(|| "cannot make a mount in Firecracker's namespace");
    let mut hatch = match opened {
        Ok(hatch) => hatch,
        Err(error) => return helper::answer::<()>(command, Err(error)),
    };
    helper::answer(command, Ok(((), None)))?;

    let user = order.command_user;
    while let Some((request, files)) = command.receive_with()? {
        match request {
            Request::HasOpen { path, device } => {
                let has_open = vmm.has_open(Path::new(&path), device);
                let result = has_open.context(|| "cannot see which files Firecracker has open");
                helper::answer(command, result.map(|has_open| (has_open, None)))?;
            }
            Request::AddFile => answer_with_file(command, hatch.add_file())?,
            Request::AddFuseFile => answer_with_file(command, hatch.add_fuse_file(user))?,
            Request::AddHostFile => {
                let path = add_host_file(&mut hatch, files, user);
                helper::answer(command, path.map(|path| (path, None)))?;
            }
            Request::StartMountHelper => {
                let channel = start_mount_helper(files, user);
                helper::answer(command, channel.map(|channel| ((), Some(channel))))?;
            }
        }
    }
    Ok(())
}

fn answer_with_file(command: &Channel, added: std::io::Result<(File, PathBuf)>) -> Result<()> {
    let added = added.context(|| "cannot make a file in Firecracker's namespace");
    helper::answer(command, added.map(|(file, path)| (path, Some(file))))
}

fn add_host_file(hatch: &mut Hatch, files: Vec<File>, user: (u32, u32)) -> Result<PathBuf> {
    let file = owned_by(user, files)?;
    hatch
        .add_host_file(&file)
        .context(|| "cannot bind a file into Firecracker's namespace")
}

fn start_mount_helper(files: Vec<File>, user: (u32, u32)) -> Result<File> {
    let folder = owned_by(user, files)?;
    mount::start_for_other_process(&folder, SHARED_MEMORY.into(), user)
}

/// The command must not get us to do anything with what is not its own.
fn owned_by((user, _): (u32, u32), files: Vec<File>) -> Result<File> {
    let file = helper::only_file(files)?;
    if file.metadata()?.uid() != user {
        return Err(Code::Failed.error(format!(
            "a file in the root does not belong to user {user}, who owns the root; give it back"
        )));
    }
    Ok(file)
}
