//! Container images and tars in, sound ext4 filesystems out.

mod faults;
mod fidelity;
pub mod images;
mod running;
mod sources;

use std::path::Path;
use std::process::Command;

use snapblk_tests::guest;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

/// Runs a script that must succeed, in the host's folder.
#[track_caller]
fn shell(host: &Host, script: &str) -> String {
    tool(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(host.path(""))
            .env("HOME", host.path("")),
    )
}

#[track_caller]
fn debugfs(image: &Path, request: &str) -> String {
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
        shell(
            host,
            "find root/layers root/trash root/run -mindepth 1 ! -path root/run/catalog"
        ),
        ""
    );
}
