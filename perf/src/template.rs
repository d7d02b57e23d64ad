//! A suspended Debian VM on stock Firecracker, which several suites start from.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use snapblk_tests::host::Host;
use snapblk_tests::process::{Process, tool};
use snapblk_tests::{guest, nested};

use crate::Options;
use crate::distant::Distant;
use crate::report::{RESULTS, Report};

const WARM_UP: &str =
    "python3 -c 'import json, sqlite3, ssl, subprocess'; git --version >/dev/null; sync; echo warm";
/// The least that a guest can be asked.
pub const PING: &str = "echo up";

/// A store that has the snapshots `debian` and `template`.
pub struct Template {
    pub distant: Distant,
    /// The host that has made them. Its folder has the template as the files `disk`, `memory` and `state`.
    pub host: Host,
}

impl Template {
    /// Makes the template and calls `measure`, in an emulated guest if Firecracker cannot run here.
    pub fn with(
        options: &Options,
        report: &mut Report,
        suite: &str,
        measure: impl FnOnce(&Self, &mut Report),
    ) {
        if std::env::var_os("SNAPBLK_TEST_FIRECRACKER").is_none_or(|path| path.is_empty()) {
            return println!(
                "\n{suite}: skipped, since Firecracker is neither on PATH nor named by FIRECRACKER"
            );
        }
        if nested::is_needed() {
            return run_nested(options, report, suite);
        }
        measure(&Self::make(options), report);
        if nested::is_nested() {
            report.hand_out();
        }
    }

    fn make(options: &Options) -> Self {
        let distant = Distant::new();
        import_debian(options, &distant.source);
        distant.source.ok("push debian");

        let mut host = equipped(distant.minio.host());
        host.root.clone_from(&distant.source.root);
        guest::share_kernel(&host);
        let booted = Console::start(&host, "maker --from debian --suspendable").ask(WARM_UP);
        host.ok("suspend maker template --push");
        drop(booted);

        host.ok("export template disk");
        host.ok("export template memory --part memory");
        host.ok("export template state --part vm-state");
        Self { distant, host }
    }

    /// A folder for Firecracker alone, with a link to the template's disk. A VM that only answers
    /// writes nothing to that.
    pub fn linked_copy(&self, name: &str) -> PathBuf {
        let folder = self.folder_with_state(name);
        fs::hard_link(self.host.path("disk"), folder.join("disk")).expect("there is room");
        folder
    }

    /// The same with a disk of its own, which is a reflink or else a copy that keeps the holes.
    pub fn real_copy(&self, name: &str) -> PathBuf {
        let folder = self.folder_with_state(name);
        let mut copy = Command::new("/usr/bin/cp");
        copy.arg("--reflink=auto").arg(self.host.path("disk"));
        tool(copy.arg(&folder));
        folder
    }

    fn folder_with_state(&self, name: &str) -> PathBuf {
        let folder = self.host.path(name);
        fs::create_dir(&folder).expect("there is room");
        fs::copy(self.host.path("state"), folder.join("state")).expect("there is room");
        folder
    }
}

/// What a table's title must add about where it was measured.
pub fn caveat() -> &'static str {
    if nested::is_nested() {
        " (nested in an emulator, on one CPU)"
    } else {
        ""
    }
}

fn import_debian(options: &Options, host: &Host) {
    tool(host.command("import").arg(options.debian()).arg("debian"));
}

/// Runs the whole suite, with its store and its link, in a guest that can run Firecracker.
fn run_nested(options: &Options, report: &mut Report, suite: &str) {
    let host = Host::default();
    import_debian(options, &host);
    host.ok("export debian debian.vhs");

    let line = format!(
        "{suite} --debian /debian.vhs --out /tmp --rounds {}",
        options.rounds
    );
    let mut command = nested::again(
        &host,
        &["cp", "curl", "zstd"],
        &[host.path("debian.vhs")],
        &Vec::from_iter(line.split(' ')),
    );
    relay_nested(&mut command, report);
}

/// Prints the tables of a nested run, and makes its results ours.
pub fn relay_nested(command: &mut Command, report: &mut Report) {
    let mut outer = Process::spawn(command.stdout(Stdio::piped()));
    let output = BufReader::new(outer.0.stdout.take().expect("it is piped"));
    for line in output.lines().map_while(Result::ok) {
        match line.strip_prefix(RESULTS) {
            Some(json) => report.adopt(json),
            None => println!("{line}"),
        }
    }
    assert!(outer.wait().success(), "the nested run failed");
}

/// Has a host's commands find Firecracker.
pub fn equipped(mut host: Host) -> Host {
    if let Some(path) = std::env::var_os("SNAPBLK_TEST_FIRECRACKER") {
        host.environment.push(("FIRECRACKER", path));
    }
    host
}

/// A `run` whose command is a shell. Dropping it ends that in order.
pub struct Console(Process);

impl Console {
    pub fn start(host: &Host, arguments: &str) -> Self {
        let mut command = host.command(&format!("-q run {arguments}"));
        Self(Process::spawn(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()),
        ))
    }

    /// Types a line, and waits for one.
    pub fn ask(mut self, line: &str) -> Self {
        self.answer_to(line);
        self
    }

    /// Types a line, and returns the next that the guest prints.
    pub fn answer_to(&mut self, line: &str) -> String {
        let child = &mut self.0.0;
        let input = child.stdin.as_mut().expect("it is piped");
        input
            .write_all(format!("{line}\n").as_bytes())
            .expect("it reads");

        let mut answer = String::new();
        let mut output = BufReader::new(child.stdout.as_mut().expect("it is piped"));
        output.read_line(&mut answer).expect("it prints text");
        assert!(!answer.is_empty(), "the VM did not answer");
        answer
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = self.0.0.wait();
    }
}
