//! Suspending, resuming and forking real VMs on stock Firecracker, through MinIO behind a slow link.

mod compatibility;
mod hints;
mod moving;
mod refusals;
mod tasks;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, files_in, text};
use snapblk_tests::link::Link;
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::nested;
use snapblk_tests::process::tool;

use crate::detaching::visit;
use crate::released;

/// `run` exits with 125 for any error of its own.
const RUN_UNSUPPORTED: (i32, &str) = (125, "unsupported");

/// Runs the calling test where Firecracker works, with a tree of busybox as the snapshot `base`.
pub fn with_firecracker(test: impl FnOnce(&dyn Fn() -> Host)) {
    with_firecracker_and(Vec::new(), test);
}

/// Like [`with_firecracker`]. The test also gets the folder of the first release's programs.
fn with_first_release(test: impl FnOnce(&dyn Fn() -> Host, PathBuf)) {
    let (release, programs) = if nested::is_nested() {
        (PathBuf::from("/"), Vec::new())
    } else {
        (released::release(), files_in(released::release()))
    };
    with_firecracker_and(programs, |new_host| test(new_host, release));
}

/// Like [`with_firecracker`]. If the test has to run in a guest, that has `files` in `/`.
fn with_firecracker_and(mut files: Vec<PathBuf>, test: impl FnOnce(&dyn Fn() -> Host)) {
    let (outside, mut image) = (Host::default(), Path::new("/base.vhs").to_owned());
    if !nested::is_nested() {
        Tree::new(&outside).install(&outside);
        outside.ok("export base base.vhs");
        image = outside.path("base.vhs");
    }
    if nested::is_needed() {
        let (thread, outer) = (std::thread::current(), Host::default());
        files.push(image);
        let said = tool(&mut nested::again(
            &outer,
            &["curl", "sqlite3"],
            &files,
            &[thread.name().unwrap(), "--exact", "--nocapture"],
        ));
        return assert!(said.contains("1 passed"), "{said}");
    }
    let minio = Minio::start();
    let link = Link::like_s3(minio.address);
    tool(
        minio
            .host()
            .wrapped(&["sh", "-ec", "$0 import \"$1\" base; $0 push base"], "")
            .arg(image),
    );
    test(&|| {
        let mut host = host_at(link.address);
        host.environment.push((
            "FIRECRACKER",
            std::env::var_os("SNAPBLK_TEST_FIRECRACKER").unwrap(),
        ));
        guest::share_kernel(&host);
        host
    });
}

pub fn sql(host: &Host, statement: &str) {
    tool(
        Command::new("sqlite3")
            .args(["-cmd", ".timeout 60000"])
            .arg(host.root.join("catalog.db"))
            .arg(statement),
    );
}

pub fn ask(host: &Host, disk: &str, line: &str) -> String {
    visit(host, disk, line, 1).1
}

/// Has the host start a shell script in place of Firecracker.
fn replace_firecracker(host: &mut Host, script: &str) {
    let path = host.path("firecracker");
    // Another thread's child could inherit a file that we have open for writing, and then it would not run.
    tool(
        Command::new("sh")
            .args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\""])
            .arg(&path)
            .arg(script),
    );
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    host.environment.push(("FIRECRACKER", path.into()));
}

/// A host with the snapshot `base`, whose Firecracker does nothing but give this version.
pub fn host_with_version(version: &str) -> Host {
    let mut host = Host::with_disk(&[1; 512]);
    replace_firecracker(&mut host, &format!("echo Firecracker v{version}"));
    host
}

/// The file that has the hints for a snapshot's memory.
fn memory_hints(host: &Host, snapshot: &Value) -> PathBuf {
    let id = text(&snapshot["id"]);
    host.root.join(format!("hints/{id}.memory"))
}
