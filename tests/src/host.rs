//! A host: one root, and the command line that works on it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::BLOCK;
use crate::client::Client;
use crate::process::{Process, is_alive, signal, tool, wait_for, wait_until};

/// The folder of the binaries that were built with this program, unless `SNAPBLK_BIN` names another.
pub fn binaries() -> PathBuf {
    std::env::var_os("SNAPBLK_BIN")
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let program = std::env::current_exe().expect("a program has a path");
            let folder = program
                .ancestors()
                .find(|folder| folder.join("snapblk-backend").is_file());
            folder
                .expect("the binaries are built: run \"cargo build\"")
                .into()
        })
}

/// The arguments of `strace` that leave a server no room to give its overlays new IDs, so that their paths stay.
pub const KEEP_OVERLAYS: [&str; 2] = ["-e", "inject=linkat:error=ENOSPC"];

/// Deleted when dropped, along with the mounts that killed servers have left in it.
struct Scratch(TempDir);

impl Drop for Scratch {
    fn drop(&mut self) {
        let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
        let points = mounts
            .lines()
            .filter_map(|line| line.strip_prefix("snapblk ")?.split(' ').next());
        for point in points.filter(|point| Path::new(point).starts_with(self.0.path())) {
            let _ = rustix::mount::unmount(point, rustix::mount::UnmountFlags::DETACH);
        }
    }
}

/// A scratch folder with a root in it. Commands run in that folder, so files can go by bare names.
pub struct Host {
    folder: Scratch,
    /// The root.
    pub root: PathBuf,
    /// The folder of the binaries that it runs.
    pub binaries: PathBuf,
    /// What commands get beside a clean environment.
    pub environment: Vec<(&'static str, OsString)>,
}

impl Default for Host {
    fn default() -> Self {
        Self::below(&std::env::temp_dir())
    }
}

impl Host {
    /// A host whose syncs cannot be held up by what other tests write.
    pub fn in_memory() -> Self {
        Self::below(Path::new("/dev/shm"))
    }

    fn below(parent: &Path) -> Self {
        let folder = tempfile::Builder::new()
            .prefix("snapblk-test-")
            .tempdir_in(parent)
            .expect("there is a temporary folder");
        Self {
            root: folder.path().join("root"),
            folder: Scratch(folder),
            binaries: binaries(),
            environment: Vec::new(),
        }
    }

    /// A host whose root is elsewhere.
    pub fn with_root(root: PathBuf) -> Self {
        Self {
            root,
            ..Self::default()
        }
    }

    /// A host that has the snapshot `base` with these bytes, and the disk `disk` on top of it.
    pub fn with_disk(image: &[u8]) -> Self {
        let host = Self::default();
        host.add_disk(image);
        host
    }

    /// Adds the snapshot `base` with these bytes, and the disk `disk` on top of it.
    pub fn add_disk(&self, image: &[u8]) {
        self.import("base", image);
        self.ok("create disk --from base");
    }

    /// Another, empty host that uses the same store.
    pub fn neighbour(&self) -> Self {
        let mut environment = vec![("SNAPBLK_STORE", self.root.join("store").into())];
        environment.extend(self.environment.clone());
        Self {
            environment,
            ..Self::default()
        }
    }

    /// An empty host whose store is the folder `store` beside its root.
    pub fn with_outside_store() -> Self {
        let mut host = Self::default();
        host.environment
            .push(("SNAPBLK_STORE", host.path("store").into()));
        host
    }

    /// Another host with the same store, whose root is a copy of this one's, as a machine image makes.
    pub fn copy(&self) -> Self {
        let copy = self.neighbour();
        tool(Command::new("cp").arg("-a").args([&self.root, &copy.root]));
        copy
    }

    /// Serves a disk, fills one of its blocks with a byte, and stops in order.
    #[track_caller]
    pub fn write_block(&self, disk: &str, block: usize, fill: u8) {
        let server = self.serve(disk);
        server.connect().write(block * BLOCK, &[fill; BLOCK]);
        server.stop();
    }

    /// A path in the scratch folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.0.path().join(name)
    }

    /// Runs a shell script in the scratch folder, and returns its output. It must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        tool(
            Command::new("sh")
                .args(["-ec", script])
                .env("HOME", self.path(""))
                .current_dir(self.path("")),
        )
    }

    /// `snapblk` with the words of `line`. It knows of no store, no keys and no AWS host but those it is given.
    pub fn command(&self, line: &str) -> Command {
        self.wrapped(&[], line)
    }

    /// Like [`Self::command`], run by another program, such as `strace`.
    pub fn wrapped(&self, wrapper: &[&str], line: &str) -> Command {
        let program = self.binaries.join("snapblk");
        let mut words = wrapper.iter().map(Path::new).chain([&*program]);
        let mut command = Command::new(words.next().expect("there is a program"));
        command
            .args(words)
            .args(line.split_whitespace())
            .current_dir(self.folder.0.path())
            .stdin(Stdio::null());
        let inherited = ["PATH", "APT_CONFIG", "http_proxy", "https_proxy"]
            .map(|name| Some(name).zip(std::env::var_os(name)));
        command
            .env_clear()
            .envs(inherited.into_iter().flatten())
            .env("HOME", self.folder.0.path())
            .env("SNAPBLK_ROOT", &self.root);
        command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .envs(self.environment.iter().cloned());
        command
    }

    /// Runs a command with `--json`, and returns its exit status and its one object.
    #[track_caller]
    pub fn attempt(&self, line: &str) -> (i32, Value) {
        let output = self
            .command(&format!("--json {line}"))
            .output()
            .expect("snapblk runs");
        let object = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|error| panic!("{line}: {error} in {output:?}"));
        (output.status.code().expect("it was not killed"), object)
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> Value {
        let (status, object) = self.attempt(line);
        assert_eq!(status, 0, "{line}: {object}");
        object
    }

    /// Runs a command that must fail with this exit status and code, and a message that has `cause` in it.
    #[track_caller]
    pub fn fails(&self, line: &str, (status, code): (i32, &str), cause: &str) -> Value {
        let (actual, object) = self.attempt(line);
        let error = &object["error"];
        assert_eq!(
            (actual, error["code"].as_str()),
            (status, Some(code)),
            "{line}: {object}"
        );
        assert!(
            error["message"]
                .as_str()
                .is_some_and(|message| message.contains(cause)),
            "{line}: no {cause:?} in {object}"
        );
        error.clone()
    }

    /// Makes a snapshot with these bytes.
    #[track_caller]
    pub fn import(&self, name: &str, image: &[u8]) -> Value {
        fs::write(self.path("import.img"), image).expect("there is room");
        self.ok(&format!("import import.img {name}"))
    }

    /// The bytes of a snapshot.
    #[track_caller]
    pub fn export(&self, name: &str) -> Vec<u8> {
        self.ok(&format!("export {name} export.img"));
        fs::read(self.path("export.img")).expect("it was exported")
    }

    /// The names that `ls` shows, given these further arguments.
    pub fn names(&self, arguments: &str) -> Vec<String> {
        let listing = self.ok(&format!("ls {arguments}"));
        let name = |entry: &Value| match (text(&entry["name"]), &entry["generation"]) {
            (name, Value::Null) => name.into(),
            (name, generation) => format!("{name}@{generation}"),
        };
        list(&listing["entries"]).iter().map(name).collect()
    }

    /// The folders of a disk's or a snapshot's layers, bottom first.
    pub fn layers(&self, name: &str) -> Vec<PathBuf> {
        list(&self.ok(&format!("inspect {name}"))["layers"])
            .iter()
            .map(|id| self.root.join("layers").join(text(id)))
            .collect()
    }

    /// Waits until what a pull fetched has been synced and sealed.
    pub fn wait_until_sealed(&self, name: &str) {
        let layers = self.layers(name);
        wait_until("the layers to be sealed", || {
            layers
                .iter()
                .all(|layer| layer.join("extents").exists() && !layer.join("index").exists())
        });
    }

    /// Starts `serve` with these arguments, and returns once it is ready.
    #[track_caller]
    pub fn serve(&self, arguments: &str) -> Server {
        self.serve_wrapped(&[], arguments)
    }

    /// Like [`Self::serve`], run by another program.
    #[track_caller]
    pub fn serve_wrapped(&self, wrapper: &[&str], arguments: &str) -> Server {
        static SERVERS: AtomicU32 = AtomicU32::new(0);
        let socket = self.path(format!("{}.sock", SERVERS.fetch_add(1, Ordering::Relaxed)));
        let mut command = self.wrapped(wrapper, &format!("--json serve {arguments}"));
        Server::start(
            command.arg("--socket").arg(&socket),
            socket.with_extension("log"),
            socket,
        )
    }

    /// Starts `mount` with these arguments, and returns once it is ready.
    #[track_caller]
    pub fn mount(&self, arguments: &str) -> Server {
        self.mount_wrapped(&[], arguments)
    }

    /// Like [`Self::mount`], run by another program.
    #[track_caller]
    pub fn mount_wrapped(&self, wrapper: &[&str], arguments: &str) -> Server {
        Server::start(
            &mut self.wrapped(wrapper, &format!("--json mount {arguments}")),
            self.path("mount.log"),
            PathBuf::new(),
        )
    }

    /// What `inspect` says of a disk's server.
    pub fn status(&self, disk: &str) -> Value {
        self.ok(&format!("inspect {disk}"))["server"].take()
    }

    /// The process of a served disk's worker.
    pub fn worker(&self, disk: &str) -> u32 {
        wait_for("a worker", || {
            u32::try_from(self.status(disk)["worker_pid"].as_u64()?)
                .ok()
                .filter(|&pid| is_alive(pid))
        })
    }
}

/// A running `serve` or `mount`. Dropping it is `kill -9`.
pub struct Server {
    /// The process that was started.
    pub process: Process,
    /// The keeper, which is that same process unless there is a wrapper.
    pub keeper: u32,
    /// Where it listens, unless it is a mount.
    pub socket: PathBuf,
    log: PathBuf,
}

impl Server {
    #[track_caller]
    fn start(command: &mut Command, log: PathBuf, socket: PathBuf) -> Self {
        command
            .stdout(Stdio::piped())
            .stderr(File::create(&log).expect("there is room"));
        let (mut process, mut line) = (Process::spawn(command), String::new());
        BufReader::with_capacity(1, process.0.stdout.as_mut().expect("it is piped"))
            .read_line(&mut line)
            .expect("it prints text");
        let ready: Value = serde_json::from_str(&line)
            .unwrap_or_else(|_| panic!("the server said {line:?}: {:?}", fs::read_to_string(&log)));
        assert_eq!(ready["event"], "ready", "{ready}");
        Self {
            keeper: number(&ready["pid"])
                .try_into()
                .expect("it is a process ID"),
            process,
            socket,
            log,
        }
    }

    /// Connects as stock Firecracker does.
    pub fn connect(&self) -> Client {
        Client::connect(&self.socket)
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).expect("the log is text")
    }

    /// Stops it in the orderly way, which must succeed.
    #[track_caller]
    pub fn stop(mut self) {
        signal(self.keeper, Signal::TERM);
        assert!(self.process.wait().success(), "{}", self.log());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self
            .process
            .0
            .try_wait()
            .is_ok_and(|status| status.is_none())
        {
            signal(self.keeper, Signal::KILL);
        }
        if std::thread::panicking() {
            eprintln!(
                "the server's log:\n{}",
                fs::read_to_string(&self.log).unwrap_or_default()
            );
        }
    }
}

/// A JSON string.
#[track_caller]
pub fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is no string"))
}

/// A JSON whole number.
#[track_caller]
pub fn number(value: &Value) -> usize {
    value
        .as_u64()
        .and_then(|number| number.try_into().ok())
        .unwrap_or_else(|| panic!("{value} is no whole number"))
}

/// A JSON array.
#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is no array"))
}

/// Every file below a folder, in order.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .flatten();
    entries
        .filter(|entry| entry.file_type().is_file())
        .map(walkdir::DirEntry::into_path)
        .collect()
}
