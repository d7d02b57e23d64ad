//! `files` and the export of files, checked against the kernel, GNU tar and umoci.

mod exporting;
mod kernel;
mod reading;
mod refusing;
mod trees;

use std::fs;

use snapblk_tests::host::{Host, text};

/// The result of `files diff`, as one line for each change.
#[track_caller]
fn changes(host: &Host, from: &str, to: &str) -> Vec<String> {
    let result = host.ok(&format!("files diff {from} {to}"));
    let changes = result["changes"].as_array().unwrap().iter();
    changes
        .map(|change| format!("{} {}", text(&change["change"]), text(&change["path"])))
        .collect()
}

#[track_caller]
fn cat(host: &Host, snapshot: &str, path: &str) -> Vec<u8> {
    let mut command = host.command(&format!("files cat {snapshot}"));
    let output = command.arg(path).output().unwrap();
    assert!(output.status.success(), "{path}: {output:?}");
    output.stdout
}

/// Runs these requests of `debugfs` on the file `fs.img`.
fn edit_image(host: &Host, requests: &str) {
    fs::write(host.path("requests"), requests.replace("; ", "\n")).unwrap();
    host.shell("debugfs -w -f requests fs.img");
}
