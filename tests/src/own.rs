//! A Firecracker that a user starts, in the jailer or not, with a shell on its console as its init.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::guest::{self, Tree};
use crate::host::{Host, files_in};
use crate::nested;
use crate::process::{Process, tool, wait_until};

/// The size of a guest's memory.
pub const MEMORY_MIB: usize = 192;
const PROMPT: &str = "guest>";
/// Which of the first two needs the other differs between kernels, so the init tries all of them twice.
const MODULES: [&str; 4] = ["virtio", "virtio_ring", "virtio_mmio", "virtio_blk"];
/// Debian's kernel needs modules before it can start the init on the disk.
const INITRD_INIT: &str = "#!/bin/busybox sh
for module in /*.ko /*.ko; do /bin/busybox insmod $module 2>&-; done
/bin/busybox mount -t devtmpfs dev /dev; /bin/busybox mount -t ext4 /dev/vda /disk
/bin/busybox mkdir -p /disk/dev; /bin/busybox mount --move /dev /disk/dev
exec /bin/busybox switch_root /disk /bin/sh";

/// The program at this variable's path, or the copy that a nested guest has.
fn program(variable: &str, name: &str) -> PathBuf {
    if nested::is_nested() {
        return Path::new("/usr/bin").join(name);
    }
    std::env::var_os(variable).expect("it is installed").into()
}

fn firecracker() -> PathBuf {
    program("SNAPBLK_TEST_FIRECRACKER", "firecracker")
}

/// Runs the calling test where Firecracker works. It is given a folder with the files `base.vhs`,
/// `kernel` and `initrd`. `equip` adds to the tree of a nested guest, if there has to be one.
pub fn with_own_guest(equip: impl FnOnce(&Tree), test: impl FnOnce(&Path)) {
    if nested::is_nested() {
        return test(Path::new("/"));
    }
    // This also unpacks the kernel.
    let is_nesting_needed = nested::is_needed();
    let maker = Host::default();
    let files = make_guest(&maker);
    if !is_nesting_needed {
        return test(&maker.path(""));
    }

    let outer = Host::default();
    let tree = nested::tree_for_again(&outer, &["curl", "sqlite3"], &files);
    equip(&tree);
    let thread = std::thread::current();
    let arguments = [
        thread.name().expect("a test has a name"),
        "--exact",
        "--nocapture",
    ];
    let said = tool(&mut nested::run_again(&outer, &arguments));
    assert!(said.contains("1 passed"), "{said}");
}

/// Puts `base.vhs`, `kernel` and `initrd` into a host's scratch folder, and returns their paths.
pub fn make_guest(host: &Host) -> [PathBuf; 3] {
    Tree::new(host).install(host);
    host.ok("export base base.vhs");

    // Only a `run` for Firecracker unpacks the kernel's ELF file. Whether it then boots is no matter.
    let kernel = guest::kernel_cache().join("kernel/boot/uncompressed");
    if !kernel.exists() {
        let mut run = guest::command(host, "disk --vmm firecracker", "true");
        let _run = Process::spawn(run.env("FIRECRACKER", firecracker()).stderr(Stdio::null()));
        wait_until("the kernel to be unpacked", || kernel.exists());
    }
    fs::copy(kernel, host.path("kernel")).expect("there is room");

    let initrd = Tree(host.path("initrd-tree"));
    initrd.copy("/bin/busybox", "bin/busybox");
    for file in files_in(guest::kernel_cache()) {
        let is_file = |module: &&str| file.ends_with(format!("{module}.ko"));
        if let Some(position) = MODULES.iter().position(is_file) {
            initrd.copy(&file, format!("{position}.ko"));
        }
    }
    fs::write(initrd.0.join("init"), INITRD_INIT).expect("there is room");
    let pack = "chmod +x init; mkdir dev disk; find . | /bin/busybox cpio -o -H newc >../initrd";
    tool(
        Command::new("sh")
            .args(["-ec", pack])
            .current_dir(&initrd.0),
    );
    ["base.vhs", "kernel", "initrd"].map(|name| host.path(name))
}

/// Makes a folder for `PATH`, with `firecracker` and `jailer` in it.
///
/// Released builds of Firecracker are static. Any other needs its libraries in the jail, so this
/// `jailer` first copies those. It finds the jail as the real one does.
pub fn tools(host: &Host) -> PathBuf {
    let folder = host.path("tools");
    if folder.exists() {
        return folder;
    }
    fs::create_dir(&folder).expect("there is room");
    std::os::unix::fs::symlink(firecracker(), folder.join("firecracker")).expect("there is room");

    let loader = Command::new(firecracker())
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .arg("--version")
        .output();
    let loader = String::from_utf8(loader.expect("it runs").stdout).expect("it prints text");
    let libraries = Vec::from_iter(
        loader
            .split_whitespace()
            .filter(|word| word.starts_with('/')),
    );
    let script = format!(
        r#"#!/bin/sh
for word; do case $last in --id) id=$word;; --chroot-base-dir) base=$word;; --exec-file) program=$(realpath $word);; esac; last=$word; done
jail=$base/${{program##*/}}/$id/root
for file in {}; do mkdir -p $jail${{file%/*}}; cp $file $jail$file; done
exec {} "$@""#,
        libraries.join(" "),
        program("SNAPBLK_TEST_JAILER", "jailer").display()
    );
    // Another thread's child could inherit a file that we have open for writing, and then it would not run.
    let write = r#"printf '%s\n' "$1" >"$0"; chmod +x "$0""#;
    tool(
        Command::new("sh")
            .args(["-ec", write])
            .arg(folder.join("jailer"))
            .arg(script),
    );
    folder
}

fn exec_name() -> String {
    let program = fs::canonicalize(firecracker()).expect("it exists");
    let name = program.file_name().expect("it is a file");
    name.to_string_lossy().into()
}

/// The folder that a Firecracker works in, before that is started.
pub struct Site {
    /// Its jail, or else its working folder.
    pub folder: PathBuf,
    user: u32,
    is_jail: bool,
}

impl Site {
    /// A jail that only root can enter, until the jailer gives it to `user`.
    pub fn jail(host: &Host, user: u32) -> Self {
        let folder = host.path(format!("jails/{}/{user}/root", exec_name()));
        fs::create_dir_all(&folder).expect("there is room");
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).expect("it is ours");
        Self {
            folder,
            user,
            is_jail: true,
        }
    }

    /// A folder for a Firecracker that runs as root, in no jail.
    pub fn open(host: &Host, name: &str) -> Self {
        let folder = host.path(name);
        fs::create_dir(&folder).expect("there is room");
        Self {
            folder,
            user: 0,
            is_jail: false,
        }
    }

    /// The Firecracker's user and group, as `--owner` takes them.
    pub fn owner(&self) -> String {
        format!("{0}:{0}", self.user)
    }

    /// Mounts a disk on a file of this name.
    pub fn mount(&self, host: &Host, disk: &str, name: &str) -> crate::host::Server {
        let file = self.folder.join(name);
        host.mount(&format!(
            "{disk} {} --owner {}",
            file.display(),
            self.owner()
        ))
    }

    /// Starts a Firecracker that has no VM yet.
    pub fn start(&self, host: &Host) -> OwnVm {
        let mut command;
        if self.is_jail {
            let user = self.user.to_string();
            command = Command::new(tools(host).join("jailer"));
            command.args(["--id", &user, "--uid", &user, "--gid", &user]);
            command.arg("--exec-file").arg(firecracker());
            command
                .arg("--chroot-base-dir")
                .arg(host.path("jails"))
                .arg("--");
        } else {
            command = Command::new(firecracker());
            command.current_dir(&self.folder);
        }
        command.args(["--api-sock", "api", "--level", "Error"]);
        let process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));

        let mut flags = format!("--firecracker-api {}/api", self.folder.display());
        if self.is_jail {
            flags.push_str(&format!(" --jail {}", self.folder.display()));
        }
        OwnVm {
            process,
            folder: self.folder.clone(),
            flags,
        }
    }
}

/// A Firecracker that has been started. Dropping it is `kill -9`.
pub struct OwnVm {
    /// Firecracker itself.
    pub process: Process,
    /// Where its relative paths lead.
    pub folder: PathBuf,
    /// The flags that name it to snapblk.
    pub flags: String,
}

impl OwnVm {
    /// Calls its API, and returns the answer.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        wait_until("the API socket", || self.folder.join("api").exists());
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--unix-socket",
            "api",
            "-X",
            method,
        ]);
        if !body.is_null() {
            curl.args(["-d", &body.to_string()]);
        }
        curl.arg(format!("http://localhost{path}"));
        serde_json::from_str(&tool(curl.current_dir(&self.folder))).unwrap_or_default()
    }

    /// `Not started`, `Running` or `Paused`.
    pub fn state(&self) -> Value {
        self.api("GET", "/", Value::Null)["state"].take()
    }

    /// Adds a writable drive that is a file, and has the file's name as its ID.
    pub fn add_drive(&self, name: &str) {
        let drive = json!({
            "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": false,
            "cache_type": "Writeback",
        });
        self.api("PUT", &format!("/drives/{name}"), drive);
    }

    /// Boots from the first drive, and waits for the shell. `guest` is from [`with_own_guest`].
    pub fn boot(&mut self, guest: &Path) {
        for name in ["kernel", "initrd"] {
            let copy = self.folder.join(name);
            fs::copy(guest.join(name), &copy).expect("there is room");
            fs::set_permissions(copy, fs::Permissions::from_mode(0o644)).expect("it is ours");
        }
        let boot_args = format!(
            "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd PS1={PROMPT}"
        );
        let source = json!({ "kernel_image_path": "kernel", "initrd_path": "initrd", "boot_args": boot_args });
        let machine =
            json!({ "vcpu_count": 1, "mem_size_mib": MEMORY_MIB, "track_dirty_pages": true });
        self.api("PUT", "/boot-source", source);
        self.api("PUT", "/machine-config", machine);
        self.api("PUT", "/actions", json!({ "action_type": "InstanceStart" }));
        self.read_to_prompt();
    }

    /// Types a line on the console, and returns the last line before the next prompt.
    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        let console = self.process.0.stdin.as_mut().expect("it is piped");
        writeln!(console, "{line}").expect("it reads");
        let output = self.read_to_prompt();
        output.lines().nth_back(1).unwrap_or_default().trim().into()
    }

    #[track_caller]
    fn read_to_prompt(&mut self) -> String {
        let console = self.process.0.stdout.as_mut().expect("it is piped");
        let mut output = String::new();
        while !output.ends_with(PROMPT) {
            let mut byte = [0];
            let length = console.read(&mut byte).expect("it can be read");
            assert_eq!(length, 1, "the VM has ended: {output}");
            output.push(byte[0].into());
        }
        output
    }
}
