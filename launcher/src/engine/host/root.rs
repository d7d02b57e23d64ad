//! Chooses the root folder, and opens it as the user who owns it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::{DumpableBehavior, Gid, Uid};
use snapblk_cache::host::root::Root;
use snapblk_cache::host::store_url;
use snapblk_cache::{Code, Context, Result};

const SYSTEM_ROOT: &str = "/var/lib/snapblk";
const SYSTEM_ROOT_PARENT: &str = "/var/lib";

/// Opens the root. If the superuser opens another user's root, this process becomes that user.
pub fn open_root(requested: Option<&Path>) -> Result<Root> {
    let path = root_path(requested)?;
    if let Some((user, group)) = other_owner(&path) {
        become_user(user, group)
            .context(|| format!("cannot become user {user}, who owns {}", path.display()))?;
    }
    Root::open(&path)
}

/// The root that was requested, or else the system's if we can use it, or else the user's own.
pub fn root_path(requested: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = requested {
        store_url::check_typed_path(path, "root")?;
        return Ok(path.into());
    }
    if can_use_system_root() {
        return Ok(SYSTEM_ROOT.into());
    }
    match user_data_folder() {
        Some(folder) => Ok(folder.join("snapblk")),
        None => Err(Code::Usage.error("there is no home folder to keep the root in; pass --root")),
    }
}

fn can_use_system_root() -> bool {
    if is_writable(SYSTEM_ROOT) {
        return true;
    }
    !Path::new(SYSTEM_ROOT).exists() && is_writable(SYSTEM_ROOT_PARENT)
}

fn is_writable(folder: &str) -> bool {
    rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}

fn user_data_folder() -> Option<PathBuf> {
    if let Some(folder) = absolute_path_in("XDG_DATA_HOME") {
        return Some(folder);
    }
    let home = absolute_path_in("HOME")?;
    Some(home.join(".local/share"))
}

fn absolute_path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(variable)?);
    path.is_absolute().then_some(path)
}

/// The user and the group that own the root, if we are the superuser and the owner is not.
pub fn other_owner(root: &Path) -> Option<(u32, u32)> {
    let folder = std::fs::metadata(root).ok()?;
    if rustix::process::geteuid().is_root() && folder.uid() != 0 {
        Some((folder.uid(), folder.gid()))
    } else {
        None
    }
}

/// These calls change only the calling thread, so they must come before any other is started.
fn become_user(user: u32, group: u32) -> rustix::io::Result<()> {
    rustix::thread::set_thread_groups(&[])?;
    crate::sys::join_groups_of(user, group);

    let gid = Gid::from_raw(group);
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    let uid = Uid::from_raw(user);
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;

    // Otherwise /proc/self would still belong to the superuser, and long socket paths go through
    // it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)
}
