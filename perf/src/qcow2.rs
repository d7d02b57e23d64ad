//! qemu-storage-daemon on a chain of qcow2 files, which an external snapshot makes longer.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use snapblk_tests::client::Client;
use snapblk_tests::process::{Process, tool, wait_for};
use tempfile::TempDir;

use crate::contender::{self, qemu_command};

/// A running daemon.
pub struct Qcow2Chain {
    _daemon: Process,
    monitor: BufReader<UnixStream>,
    size_bytes: u64,
    snapshot_count: usize,
    folder: TempDir,
}

impl Qcow2Chain {
    /// Serves a new overlay of a raw image, with one of QEMU's `aio` modes.
    pub fn serve(image: &Path, aio: &str) -> Self {
        let folder = TempDir::new().expect("there is a temporary folder");
        let overlay = overlay_path(folder.path(), 0);
        contender::create_qcow2(image, "raw", &overlay);

        let monitor_path = folder.path().join("monitor");
        let command = format!(
            "{} --chardev socket,id=m,path={},server=on,wait=off --monitor chardev=m",
            qemu_command(aio, "qcow2"),
            monitor_path.display()
        );
        let daemon = contender::spawn(&[], &command, &overlay, &folder.path().join("socket"));
        let monitor = wait_for("QEMU's monitor", || UnixStream::connect(&monitor_path).ok());

        let mut chain = Self {
            _daemon: daemon,
            monitor: BufReader::new(monitor),
            size_bytes: fs::metadata(image).expect("the image exists").len(),
            snapshot_count: 0,
            folder,
        };
        chain.execute("qmp_capabilities", json!({}));
        chain
    }

    pub fn connect(&self) -> Client {
        Client::connect(&self.folder.path().join("socket"))
    }

    /// Puts a new overlay on top.
    pub fn snapshot(&mut self) {
        let old = self.snapshot_count;
        let new = old + 1;
        let new_path = overlay_path(self.folder.path(), new);
        tool(
            Command::new("qemu-img")
                .args(["create", "-q", "-u", "-f", "qcow2", "-F", "qcow2", "-b"])
                .arg(overlay_path(self.folder.path(), old))
                .arg(&new_path)
                .arg(self.size_bytes.to_string()),
        );

        let file = json!({ "driver": "file", "filename": new_path });
        self.execute(
            "blockdev-add",
            json!({ "driver": "qcow2", "node-name": node_name(new), "backing": null, "file": file }),
        );
        self.execute(
            "blockdev-snapshot",
            json!({ "node": node_name(old), "overlay": node_name(new) }),
        );
        self.snapshot_count = new;
    }

    fn execute(&mut self, command: &str, arguments: Value) {
        let request = json!({ "execute": command, "arguments": arguments });
        writeln!(self.monitor.get_ref(), "{request}").expect("QEMU listens");

        // The greeting and events come between the answers.
        for line in self.monitor.by_ref().lines() {
            let message: Value =
                serde_json::from_str(&line.expect("QEMU answers")).expect("it is JSON");
            assert!(message.get("error").is_none(), "{command}: {message}");
            if message.get("return").is_some() {
                return;
            }
        }
        panic!("QEMU has hung up at {command}");
    }
}

fn overlay_path(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("overlay-{number}"))
}

/// [`qemu_command`] names the first node.
fn node_name(number: usize) -> String {
    match number {
        0 => "d".into(),
        _ => format!("overlay{number}"),
    }
}
