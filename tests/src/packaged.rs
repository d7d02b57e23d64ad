//! A host as the package sets it up: commands start as root, and a service user owns the root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

use crate::host::{Host, binaries};
use crate::process::tool;

/// The user and the group that own the root.
pub const SERVICE_USER: u32 = 65534;

/// A host whose root belongs to [`SERVICE_USER`].
pub fn host() -> Host {
    let mut host = Host::default();
    fs::set_permissions(host.path(""), Permissions::from_mode(0o755)).expect("it is ours");
    host.root = private_folder(&host, "root", SERVICE_USER);

    // The build folder may be out of that user's reach.
    host.binaries = host.path("bin");
    fs::create_dir(&host.binaries).expect("there is room");
    for name in ["snapblk", "snapblk-backend", "snapblk-snapshotter"] {
        let (built, installed) = (binaries().join(name), host.binaries.join(name));
        if fs::hard_link(&built, &installed).is_err() {
            tool(Command::new("cp").arg(built).arg(installed));
        }
    }
    host
}

/// Makes a folder that only `user` can enter, as the jailer does.
pub fn private_folder(host: &Host, name: &str, user: u32) -> PathBuf {
    let folder = host.path(name);
    fs::create_dir_all(&folder).expect("there is room");
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).expect("it is ours");
    chown(&folder, Some(user), Some(user)).expect("we are root");
    folder
}
