//! Creates or replaces a file where only the superuser may, for `export` to fill.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::Mode;
use serde::{Deserialize, Serialize};
use snapblk_cache::host::{medium, process};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Result};
use tempfile::NamedTempFile;

use super::helper::{self, Helper, Task};
use super::place::{self, Place};

/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;
const ALL_PERMISSIONS: u32 = 0o777;

/// The first message, which comes with the folder.
#[derive(Serialize, Deserialize)]
struct Order {
    name: OsString,
    /// The user and the group that the command is about to become.
    next_user: Option<(u32, u32)>,
}

/// The only other message.
#[derive(Serialize, Deserialize)]
struct Finish;

/// An empty file with a temporary name. It is deleted if this is dropped before [`Self::finish`].
pub struct NewFile {
    file: File,
    helper: Helper,
}

impl NewFile {
    /// Returns `None` if the command can safely write to `path` by itself, or should find out by
    /// itself that it cannot.
    pub fn begin(path: &Path, next_user: Option<(u32, u32)>) -> Result<Option<Self>> {
        let Some(place) = Place::find_if_privileged(path, next_user)? else {
            return Ok(None);
        };
        if let Some(existing) = place.open_path()?
            && !existing.metadata()?.is_file()
        {
            // A device or a pipe is written with the rights of the root's owner, and no more.
            return match next_user {
                Some(_) => Ok(None),
                None => Err(Code::Usage.error(
                    "it is no regular file, and lies in another user's folder; name a file",
                )),
            };
        }

        let helper = Helper::start(Task::NewFile)?;
        let order = Order {
            name: place.name,
            next_user,
        };
        let ((), files) = helper.call(&order, &[place.folder.as_fd()])?;
        Ok(Some(Self {
            file: helper::only_file(files)?,
            helper,
        }))
    }

    /// Durably gives the file its name. The caller has synced its contents.
    pub fn finish(self) -> Result<()> {
        self.helper.call::<()>(&Finish, &[])?;
        Ok(())
    }
}

impl AsFd for NewFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub fn serve(command: &Channel) -> Result<()> {
    let Some((order, files)) = command.receive_with::<Order>()? else {
        return Ok(());
    };
    let handle = helper::only_file(files)?;
    let folder = process::path_for_us(&handle);

    let temporary = match create(&folder, &order) {
        Ok(temporary) => temporary,
        Err(error) => return helper::answer::<()>(command, Err(error)),
    };
    helper::answer(command, Ok(((), Some(temporary.as_file().try_clone()?))))?;

    if command.receive::<Finish>()?.is_none() {
        return Ok(());
    }
    let renamed = rename(temporary, &folder, &order);
    helper::answer(command, renamed.map(|()| ((), None)))
}

/// The file gets the owner and the mode of the one that it replaces. If there is none, it goes to
/// the folder's owner, such as a jailed VMM, unless that is the superuser.
fn create(folder_path: &Path, order: &Order) -> Result<NamedTempFile> {
    let folder = fs::metadata(folder_path)?;
    let old = if_present(fs::symlink_metadata(folder_path.join(&order.name)))?;
    let (owner, mode) = match old.filter(Metadata::is_file) {
        Some(old) => {
            check_not_planted(&old, &folder, order)?;
            (
                Some((old.uid(), old.gid())),
                Some(old.mode() & ALL_PERMISSIONS),
            )
        }
        None if folder.uid() != 0 => (Some((folder.uid(), folder.gid())), None),
        None => (order.next_user, None),
    };

    // It never has a wider mode than its final one, not even while it is empty.
    let temporary = tempfile::Builder::new()
        .prefix(".snapblk-")
        .permissions(Permissions::from_mode(mode.unwrap_or(NEW_FILE_MODE)))
        .tempfile_in(folder_path)?;
    let file = temporary.as_file();
    if let Some((user, group)) = owner {
        fchown(file, Some(user), Some(group))?;
    }
    // The umask may have narrowed the old file's mode.
    if let Some(mode) = mode {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    Ok(temporary)
}

/// In a folder such as `/tmp`, anyone could have taken the name in order to be given the contents.
fn check_not_planted(old: &Metadata, folder: &Metadata, order: &Order) -> Result<()> {
    let is_shared_folder = Mode::from_raw_mode(folder.mode()).contains(Mode::SVTX);
    let is_expected_owner = place::is_trusted_user(old.uid())
        || old.uid() == folder.uid()
        || order.next_user.is_some_and(|(user, _)| user == old.uid());
    if is_shared_folder && !is_expected_owner {
        return Err(Code::Usage.error(
            "another user has made it, in a folder that is shared; remove it, or choose another name",
        ));
    }
    Ok(())
}

/// If a symbolic link has been put at the name meanwhile, this replaces the link itself.
fn rename(temporary: NamedTempFile, folder: &Path, order: &Order) -> Result<()> {
    temporary
        .persist(folder.join(&order.name))
        .map_err(|failed| failed.error)?;
    Ok(medium::sync_folder(folder)?)
}
