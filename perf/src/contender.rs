//! A backend to measure: ours, or any command that serves an image on a socket.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, files_in};
use snapblk_tests::process::{Process, descendants, stat_fields, tool};
use snapblk_tests::{MIB, noise};

/// qemu-storage-daemon, for an `aio` mode and a format.
pub fn qemu_command(aio: &str, format: &str) -> String {
    format!(
        "qemu-storage-daemon --blockdev driver=file,node-name=f,filename={{image}},aio={aio} --blockdev driver={format},node-name=d,file=f \
         --export type=vhost-user-blk,id=e,node-name=d,addr.type=unix,addr.path={{socket}},writable=on"
    )
}

pub fn qemu_version() -> String {
    tool(Command::new("qemu-storage-daemon").arg("--version"))
        .split(" (")
        .next()
        .unwrap_or_default()
        .into()
}

/// Starts a backend's command line.
pub fn spawn(wrapper: &[&str], command: &str, image: &Path, socket: &Path) -> Process {
    let fill = |word: &str| {
        word.replace("{image}", &image.to_string_lossy())
            .replace("{socket}", &socket.to_string_lossy())
    };
    let mut words = wrapper
        .iter()
        .map(|&word| word.to_owned())
        .chain(command.split_whitespace().map(fill));
    Process::spawn(
        Command::new(words.next().expect("a peer has a command"))
            .args(words)
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    )
}

pub fn create_qcow2(backing: &Path, format: &str, overlay: &Path) {
    tool(
        Command::new("qemu-img")
            .args(["create", "-q", "-f", "qcow2", "-F", format, "-b"])
            .arg(backing)
            .arg(overlay),
    );
}

/// Writes a file of `size` bytes, of which the first `data_bytes` do not compress and the rest is a hole.
pub fn write_image(path: &Path, size: usize, data_bytes: usize) {
    let mut file = File::create(path).expect("there is room");
    (0..data_bytes / MIB)
        .try_for_each(|seed| file.write_all(&noise(seed as u64, MIB)))
        .and_then(|()| file.set_len(size as u64))
        .expect("there is room");
}

/// Syncs the files below a folder, and drops them from the page cache.
pub fn evict(folder: &Path) {
    for file in files_in(folder).iter().flat_map(File::open) {
        file.sync_all().expect("the disk works");
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).expect("it is a file");
    }
}

/// The CPU time that a process and its descendants have used.
pub fn cpu_seconds(pid: u32) -> f64 {
    let ticks = |pid| {
        stat_fields(pid).map_or(0.0, |fields| {
            fields[11..13]
                .iter()
                .flat_map(|field| field.parse::<f64>())
                .sum()
        })
    };
    descendants(pid)
        .into_iter()
        .chain([pid])
        .map(ticks)
        .sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
}

/// A figure in kB from a file in `/proc/PID`, in MiB.
pub fn proc_mib(pid: u32, file: &str, key: &str) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    Some(
        text.lines()
            .find_map(|line| line.strip_prefix(key))?
            .trim()
            .strip_suffix(" kB")?
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

#[derive(Clone, Debug)]
pub enum Contender {
    /// With these arguments to `serve`.
    Ours(String),
    /// Ours, from the binaries in this folder.
    Build(PathBuf),
    Raw(String),
    /// On a qcow2 overlay of the image.
    Qcow2(String),
}

/// A backend on a disk of its own, with a client attached.
pub struct Attached {
    pub client: Client,
    pub process: Process,
    _limit: Option<MemoryLimit>,
    _host: Host,
}

impl Contender {
    /// Starts with nothing in the page cache.
    pub fn attach(&self, size: usize, data_bytes: usize, memory_mib: Option<usize>) -> Attached {
        let mut host = Host::default();
        if let Self::Build(folder) = self {
            host.binaries.clone_from(folder);
        }
        let (mut image, socket, limit) = (
            host.path("image"),
            host.path("socket"),
            memory_mib.map(MemoryLimit::new),
        );
        write_image(&image, size, data_bytes);
        let enter = limit.as_ref().map(|limit| {
            format!(
                "echo $$ >{}/cgroup.procs && exec \"$0\" \"$@\"",
                limit.0.display()
            )
        });
        let wrapper = enter
            .as_ref()
            .map_or(Vec::new(), |enter| vec!["sh", "-c", enter]);
        match self {
            Self::Ours(_) | Self::Build(_) => drop((
                host.ok("import image base"),
                host.ok("create disk --from base"),
                fs::remove_file(&image),
            )),
            Self::Qcow2(_) => create_qcow2(
                &std::mem::replace(&mut image, host.path("overlay")),
                "raw",
                &host.path("overlay"),
            ),
            Self::Raw(_) => {}
        }
        evict(&host.path(""));
        let process = match self {
            Self::Ours(arguments) => Process::spawn(&mut host.wrapped(
                &wrapper,
                &format!("serve disk -q --socket socket {arguments}"),
            )),
            Self::Build(_) => {
                Process::spawn(&mut host.wrapped(&wrapper, "serve disk -q --socket socket"))
            }
            Self::Raw(command) | Self::Qcow2(command) => spawn(&wrapper, command, &image, &socket),
        };
        Attached {
            client: Client::connect(&socket),
            process,
            _limit: limit,
            _host: host,
        }
    }
}

/// A control group with a limit on its memory.
struct MemoryLimit(PathBuf);

impl MemoryLimit {
    fn new(mib: usize) -> Self {
        let (parent, file) = [
            ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            ("/sys/fs/cgroup", "memory.max"),
        ]
        .into_iter()
        .find(|(parent, _)| Path::new(parent).join("cgroup.procs").exists())
        .expect("control groups are mounted");
        let group = Self(Path::new(parent).join(format!("snapblk-perf-{}", std::process::id())));
        fs::create_dir_all(&group.0)
            .and_then(|()| fs::write(group.0.join(file), (mib * MIB).to_string()))
            .expect("we may limit memory");
        group
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        snapblk_tests::process::wait_until("the control group to empty", || {
            fs::remove_dir(&self.0).is_ok()
        });
    }
}
