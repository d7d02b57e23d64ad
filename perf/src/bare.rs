//! Firecracker by itself, on plain files, with a guest that `run` has once booted.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use snapblk_tests::process::{Process, wait_for};

/// The tags of the frames that the guest's init speaks.
const INPUT: u8 = 0;
const OUTPUT: u8 = 1;
const JSON: u8 = 3;

pub struct Bare {
    folder: PathBuf,
    console: UnixStream,
    _process: Process,
}

impl Bare {
    /// Resumes the VM of the files `disk` and `state` in a folder, and a memory file.
    pub fn load(folder: &Path, memory: &Path) -> Self {
        let mut command = Command::new(
            std::env::var_os("SNAPBLK_TEST_FIRECRACKER").expect("Firecracker is installed"),
        );
        // The state names its drive as a file in this folder.
        command
            .arg("--api-sock")
            .arg(folder.join("api"))
            .stdin(File::open(folder).expect("it exists"));
        let _process = Process::spawn(command.stdout(Stdio::null()));
        let load = json!({
            "snapshot_path": folder.join("state"),
            "mem_backend": { "backend_type": "File", "backend_path": memory },
            "resume_vm": true,
            "vsock_override": { "uds_path": folder.join("vsock") },
        });
        call(folder, "PUT /snapshot/load", &load);
        let mut console = wait_for("the guest", || {
            let (mut console, mut answer) = (
                UnixStream::connect(folder.join("vsock")).ok()?,
                String::new(),
            );
            console
                .write_all(b"CONNECT 1077\n")
                .and_then(|()| BufReader::new(&console).read_line(&mut answer))
                .ok()?;
            answer.starts_with("OK").then_some(console)
        });
        let greeting = json!({ "hostname": "bare", "now": std::time::SystemTime::now(), "seed": vec![0; 16], "start": null });
        send(
            &mut console,
            JSON,
            json!({ "Greet": greeting }).to_string().as_bytes(),
        );
        Self {
            folder: folder.into(),
            console,
            _process,
        }
    }

    /// Types a line for its shell, and waits for output.
    pub fn ask(&mut self, line: &str) {
        send(&mut self.console, INPUT, format!("{line}\n").as_bytes());
        loop {
            let mut head = [0; 5];
            self.console
                .read_exact(&mut head)
                .expect("the guest answers");
            let [tag, length @ ..] = head;
            self.console
                .read_exact(&mut vec![0; u32::from_le_bytes(length) as usize])
                .expect("the frame is whole");
            if tag == OUTPUT {
                return;
            }
        }
    }

    /// Pauses it, and takes a full snapshot into the files `state` and `memory` of its folder.
    pub fn save(self) {
        call(&self.folder, "PATCH /vm", &json!({ "state": "Paused" }));
        let files = json!({ "snapshot_path": self.folder.join("state"), "mem_file_path": self.folder.join("memory") });
        call(&self.folder, "PUT /snapshot/create", &files);
    }
}

fn send(console: &mut UnixStream, tag: u8, body: &[u8]) {
    console
        .write_all(&[&[tag], &body.len().to_le_bytes()[..4], body].concat())
        .expect("the guest listens");
}

fn call(folder: &Path, request: &str, body: &Value) {
    let (mut api, body) = (
        wait_for("the API", || UnixStream::connect(folder.join("api")).ok()),
        body.to_string(),
    );
    api.write_all(
        format!(
            "{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .as_bytes(),
    )
    .expect("it listens");
    let mut answer = [0; 1024];
    let length = api.read(&mut answer).expect("it answers");
    let answer = String::from_utf8_lossy(&answer[..length]);
    assert!(answer.contains(" 204"), "{request}: {answer}");
}
