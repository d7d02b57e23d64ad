//! Small root filesystems for real guests, made of busybox and of programs from this machine.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Output, Stdio};

use crate::host::{Host, binaries};
use crate::process::{Process, tool};

/// Where the guest's kernel is unpacked, once for all tests.
pub fn kernel_cache() -> PathBuf {
    let cache = binaries().join("../guest");
    fs::create_dir_all(&cache).expect("the build folder is writable");
    cache
}

/// A folder that becomes a guest's root filesystem.
pub struct Tree(pub PathBuf);

impl Tree {
    /// A tree with busybox in it, in the host's scratch folder.
    pub fn new(host: &Host) -> Self {
        let tree = Self(host.path("tree"));
        tree.copy("/bin/busybox", "bin/busybox");
        for applet in tool(Command::new("/bin/busybox").arg("--list"))
            .lines()
            .filter(|&applet| applet != "busybox")
        {
            symlink("busybox", tree.0.join("bin").join(applet)).expect("there is room");
        }
        ["tmp", "root"]
            .iter()
            .for_each(|folder| fs::create_dir(tree.0.join(folder)).expect("there is room"));
        tree
    }

    /// Copies a file to a path that is relative to the tree.
    #[track_caller]
    pub fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) {
        let (from, to) = (from.as_ref(), self.0.join(to));
        fs::create_dir_all(to.with_file_name(""))
            .and_then(|()| fs::copy(from, to))
            .unwrap_or_else(|error| panic!("{}: {error}", from.display()));
    }

    /// Puts a program into `/usr/bin` under `name`, with its libraries.
    pub fn add_program(&self, program: impl AsRef<Path>, name: &str) {
        self.copy(&program, format!("usr/bin/{name}"));
        // For a static program it fails, and names no library.
        let needed = Command::new("ldd")
            .arg(program.as_ref())
            .output()
            .expect("ldd runs")
            .stdout;
        for library in String::from_utf8_lossy(&needed)
            .split_whitespace()
            .filter_map(|word| word.strip_prefix('/'))
        {
            self.copy(format!("/{library}"), library);
        }
    }

    /// Imports it as the snapshot `base`, and makes the disk `disk` on top.
    pub fn install(self, host: &Host) {
        host.ok("import tree base");
        host.ok("create disk --from base");
    }
}

/// Has a host boot the kernel that all tests share.
pub fn share_kernel(host: &Host) {
    let _ = fs::create_dir_all(&host.root)
        .and_then(|()| symlink(kernel_cache(), host.root.join("guest")));
}

/// `snapblk run` with these arguments and a shell script, on that kernel.
pub fn command(host: &Host, arguments: &str, script: &str) -> Command {
    share_kernel(host);
    let mut command = host.command(&format!("run {arguments} -- sh -ec"));
    command.arg(script);
    command
}

/// Runs a script that must succeed in a guest, and returns its output.
#[track_caller]
pub fn run(host: &Host, arguments: &str, script: &str) -> String {
    tool(&mut command(host, arguments, script))
}

/// Runs a script in a guest, whatever comes of it.
pub fn attempt(host: &Host, arguments: &str, script: &str) -> Output {
    command(host, arguments, script)
        .output()
        .expect("snapblk runs")
}

/// Starts a script in a guest, with pipes for its input and output. Its errors go to the file `run.log`.
pub fn start(
    host: &Host,
    arguments: &str,
    script: &str,
) -> (Process, Lines<BufReader<ChildStdout>>) {
    let log = fs::File::create(host.path("run.log")).expect("there is room");
    let mut process = Process::spawn(
        command(host, arguments, script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log),
    );
    let lines = BufReader::new(process.0.stdout.take().expect("it is piped")).lines();
    (process, lines)
}

/// Exports a snapshot, and returns the image if `e2fsck` finds it sound. With `replay`, its journal is replayed first.
#[track_caller]
pub fn check_filesystem(host: &Host, snapshot: &str, replay: bool) -> PathBuf {
    host.ok(&format!("export {snapshot} check.img"));
    let image = host.path("check.img");
    if replay {
        tool(
            Command::new("e2fsck")
                .args(["-p", "-E", "journal_only"])
                .arg(&image),
        );
    }
    let header = tool(Command::new("dumpe2fs").arg("-h").arg(&image));
    assert!(
        !header.contains("needs_recovery"),
        "the journal of {snapshot} is not empty"
    );
    tool(Command::new("e2fsck").arg("-fn").arg(&image));
    image
}
