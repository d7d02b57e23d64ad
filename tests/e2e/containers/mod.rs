//! Container images, tars and folders in, sound ext4 filesystems out.

mod environment;
mod faults;
mod fidelity;
mod folders;
pub mod images;
mod running;
mod shared;
pub mod siblings;
mod sources;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use snapblk_tests::guest;
use snapblk_tests::host::{Host, binaries};
use snapblk_tests::process::tool;

const NOBODY: u32 = 65534;

/// The command for `line`, run as nobody if we are root, from copies of the binaries that nobody
/// can reach.
fn unprivileged(host: &Host, line: &str) -> Command {
    let usual = host.command(line);
    if !rustix::process::geteuid().is_root() {
        return usual;
    }
    host.shell(&format!(
        "chown -R {NOBODY}:{NOBODY} .; cp {:?}/snapblk {0:?}/snapblk-snapshotter .",
        binaries()
    ));
    let mut command = Command::new(host.path("snapblk"));
    command
        .args(usual.get_args())
        .env_clear()
        .env("SNAPBLK_ROOT", &host.root)
        .current_dir(host.path(""))
        .uid(NOBODY)
        .gid(NOBODY);
    command
}

#[track_caller]
pub fn debugfs(image: &Path, request: &str) -> String {
    tool(Command::new("debugfs").args(["-R", request]).arg(image))
}

/// Imports `source`, checks the filesystem, and returns what its file `/hello` says.
#[track_caller]
fn hello(host: &Host, source: &str) -> String {
    host.ok(&format!("import {source} greeted"));
    let said = debugfs(
        &guest::check_filesystem(host, "greeted", false),
        "cat /hello",
    );
    host.ok("rm greeted");
    said
}

#[track_caller]
fn assert_nothing_is_left(host: &Host) {
    assert!(host.names("").is_empty());
    assert_eq!(
        host.shell("find root/layers root/trash root/run -mindepth 1 ! -path root/run/catalog"),
        ""
    );
}
