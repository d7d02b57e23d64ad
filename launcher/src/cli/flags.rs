//! The flags of `serve`, `mount` and `run`, and those that several commands share.
//!
//! The doc comments on the fields are the `--help` text. The structs have none, since clap would
//! take one for the description of the command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use snapblk_backend::{CacheMode, Optimization};
use snapblk_cache::Result;
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::model::units;
use snapblk_snapshotter::jobs::Annotations;

use super::values;
use crate::engine::commands::create::Recipe;
use crate::engine::images::Source;
use crate::engine::memory::VmFiles;
use crate::engine::persist::milliseconds;
use crate::vm::run::{CommandOptions, RunOptions};
use crate::vm::vmm::{Machine, VmmKind, VolumeRequest};

#[derive(Debug, Args)]
pub struct AnnotationFlags {
    /// Put a label on the new disk or snapshot, by which "ls" can find it. Repeat the flag for more
    /// labels
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = values::label)]
    labels: Vec<(String, String)>,
    /// Let "gc" remove the new disk or snapshot after this time, such as 7d
    #[arg(long, value_name = "T", value_parser = values::period)]
    ttl: Option<Duration>,
}

impl From<AnnotationFlags> for Annotations {
    fn from(flags: AnnotationFlags) -> Self {
        Self {
            labels: flags.labels.into_iter().collect(),
            ttl: flags.ttl,
        }
    }
}

#[derive(Clone, Copy, Debug, Args)]
pub struct PolicyFlags {
    /// For a persistent disk, keep only this many of its newest generations in the store
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    keep: Option<u64>,
    /// For a persistent disk, also push it this often while its VM runs, such as every 10m
    #[arg(long, value_name = "T", value_parser = values::period)]
    persist_every: Option<Duration>,
    /// For a persistent disk, leave the blocks that ext4 has freed out of each push but those of a --persist-every
    /// below 1m. A filesystem that is
    /// mounted for writing at that moment is pushed as it is
    #[arg(long)]
    trim: bool,
}

impl From<PolicyFlags> for Policy {
    fn from(flags: PolicyFlags) -> Self {
        Self {
            keep: flags.keep,
            every_ms: flags.persist_every.map(milliseconds),
            ttl_ms: None,
            trim: flags.trim,
        }
    }
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("pages").args(["memory", "memory_diff"]).requires("vm_state")))]
pub struct VmFileFlags {
    /// Also save a VM that you started yourself: this is the memory file of a full Firecracker
    /// snapshot. The VM must still be paused
    #[arg(long, value_name = "FILE")]
    memory: Option<PathBuf>,
    /// Like --memory, for a diff snapshot. It must be the very file that Firecracker created, and
    /// not a copy. After any failure, the next snapshot must be a full one
    #[arg(long, value_name = "FILE", requires = "memory_base")]
    memory_diff: Option<PathBuf>,
    /// The snapshot that the diff applies to: the one that the VM was last saved as or resumed from
    #[arg(
        long,
        value_name = "SNAPSHOT",
        requires = "memory_diff",
        conflicts_with = "memory"
    )]
    memory_base: Option<Reference>,
    /// The state file of that same Firecracker snapshot
    #[arg(long, value_name = "FILE", requires = "pages")]
    vm_state: Option<PathBuf>,
}

impl VmFileFlags {
    /// Returns `None` if no files are named.
    pub fn open(&self) -> Result<Option<VmFiles>> {
        let memory = self.memory.as_ref().or(self.memory_diff.as_ref());
        let (Some(memory), Some(state)) = (memory, &self.vm_state) else {
            return Ok(None);
        };
        VmFiles::open(memory, self.memory_base.clone(), state).map(Some)
    }
}

#[derive(Debug, Args)]
pub struct FirecrackerFlags {
    /// The API socket of your own Firecracker, by its path on the host
    #[arg(long, value_name = "SOCKET")]
    pub firecracker_api: Option<PathBuf>,
    /// The jail of that Firecracker: the folder that it has as "/". This needs root
    #[arg(long, value_name = "DIR", requires = "firecracker_api")]
    pub jail: Option<PathBuf>,
}

// The flags that `serve` and `mount` share.
#[derive(Debug, Args)]
pub struct ServerFlags {
    /// Refuse all writes
    #[arg(long)]
    pub read_only: bool,
    /// How long an I/O request may wait for free space, or for the store, before it fails
    /// [default: 10m]
    #[arg(long, value_name = "T", value_parser = units::duration)]
    pub io_deadline: Option<Duration>,
    /// What to download from the store before the guest reads it: all blocks, the blocks that
    /// earlier boots read (hints), or none [default: all]
    #[arg(long, value_name = "WHAT", value_parser = values::prefetch())]
    pub prefetch: Option<Prefetch>,
    #[command(flatten)]
    pub policy: PolicyFlags,
    /// If the disk has a lease, take it without waiting to see that its holder is dead. Use this
    /// only if you know so
    #[arg(long)]
    pub take_over: bool,
    /// How long to keep polling for the next request before sleeping, at most. Polling lowers
    /// latency but uses CPU, and 0 turns it off [default: 50us]
    #[arg(long, value_name = "T", value_parser = units::duration)]
    pub poll: Option<Duration>,
    /// Run the worker process, which does the I/O, without its seccomp and Landlock sandbox. This
    /// is for debugging
    #[arg(long)]
    pub unconfined: bool,
    /// Turn off these I/O optimisations, to measure them or to rule them out as a cause. Only the
    /// speed changes
    #[arg(long, value_name = "WAY", value_delimiter = ',', value_parser = values::optimization())]
    pub without: Vec<Optimization>,
    /// This backend belongs to a "run": wait until that releases it, log as text even with --json,
    /// and do not compare a persistent disk with its store again
    #[arg(long, hide = true)]
    pub for_run: bool,
}

#[derive(Debug, Args)]
pub struct Mount {
    /// The disk to mount. With --read-only, it may also be a snapshot on this host or in the store
    #[arg(value_name = "NAME")]
    pub reference: Reference,
    /// The file to mount it on, which is created if it does not exist
    pub file: PathBuf,
    /// What the file holds: the disk, or the memory or the device state of a suspended VM. The last
    /// two need --read-only
    #[arg(long, default_value = "disk", value_parser = values::part())]
    pub part: Part,
    /// Make this user and group the owners of the file, for example those of a jailed Firecracker
    #[arg(long, value_name = "UID:GID", value_parser = values::owner)]
    pub owner: Option<(u32, u32)>,
    /// What the kernel may cache of a disk: nothing, what was read, or also writes that have not
    /// been synced yet. It always caches what is read of a snapshot
    #[arg(long, value_name = "MODE", default_value = "none", value_parser = values::cache_mode())]
    pub cache: CacheMode,
    /// Let every user who can reach the file read it, so that it can be bound into the jails of
    /// several users. This needs --read-only
    #[arg(long, requires = "read_only")]
    pub shared: bool,
    /// Standard input leads to a helper that mounts the file
    #[arg(long, hide = true)]
    pub helper_on_stdin: bool,
    /// Unmount and exit once the file has been opened and then closed by all of its users
    #[arg(long)]
    pub until_unused: bool,
    #[command(flatten)]
    pub server_flags: ServerFlags,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// The disk to serve
    pub disk: Reference,
    /// The socket to listen on [default: a socket that systemd has passed, else one in the root]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Make this user and group the owners of the socket, for example those of a jailed Firecracker
    #[arg(long, value_name = "UID:GID", value_parser = values::owner)]
    pub socket_owner: Option<(u32, u32)>,
    /// Exit when the first VM has disconnected
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub server_flags: ServerFlags,
    /// The API socket of the Firecracker that uses the disk, so that it can be told when the disk
    /// grows
    #[arg(long, value_name = "PATH", requires = "drive_id")]
    pub firecracker_api: Option<PathBuf>,
    /// The drive_id that the disk has in that Firecracker
    #[arg(long, value_name = "ID", requires = "firecracker_api", value_parser = values::drive_id)]
    pub drive_id: Option<String>,
}

// The flags that `run` and `exec` share.
#[derive(Debug, Args)]
pub struct CommandFlags {
    /// Set a variable in the command's environment. Repeat the flag for more variables
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::variable)]
    env: Vec<String>,
    /// The folder to start the command in [default: for run, the container image's, else /; for exec,
    /// that of the VM's command]
    #[arg(long, value_name = "DIR", value_parser = values::guest_folder)]
    workdir: Option<String>,
    /// Run the command as USER[:GROUP], each a name in the guest or an ID. The word "image" means
    /// the container image's USER [default: for run, root; for exec, that of the VM's command]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// Kill the command and its process group after this time, such as 30s, and exit with 124
    #[arg(long, value_name = "T", value_parser = values::period)]
    timeout: Option<Duration>,
}

impl CommandFlags {
    pub fn for_command(self, words: Vec<OsString>) -> CommandOptions {
        CommandOptions {
            words,
            env: self.env,
            workdir: self.workdir,
            user: self.user,
            timeout: self.timeout,
        }
    }
}

#[derive(Debug, Args)]
pub struct Run {
    /// The disk to run the VM on
    pub disk: Reference,
    /// If the disk does not exist, create it from this snapshot, or from a container image as
    /// docker://IMAGE, oci:DIR[:TAG] or docker-archive:FILE
    #[arg(long, value_name = "SNAPSHOT")]
    pub from: Option<Source>,
    /// If the disk does not exist, create it with this size. The guest grows its filesystem to match
    /// [default: the size of the snapshot]
    #[arg(long, value_parser = values::disk_size, requires = "from")]
    pub size: Option<u64>,
    /// If the disk does not exist, create it as a persistent disk, which is pushed to the store
    /// whenever its VM stops. If the store already has this name, the disk starts from the newest
    /// generation there
    #[arg(long)]
    pub persist: bool,
    /// Let only one host at a time run the persistent disk. Another takes over once this one has
    /// shown no life for this long, such as 30s. The name keeps its lease on every host
    #[arg(long, value_name = "T", value_parser = values::lease, requires = "persist")]
    pub lease: Option<Length>,
    /// If the disk has a lease, take it without waiting to see that its holder is dead. Use this
    /// only if you know so
    #[arg(long)]
    pub take_over: bool,
    /// What to download from the store before the guest reads it: all blocks, the blocks that
    /// earlier boots read (hints), or none [default: all]
    #[arg(long, value_name = "WHAT", value_parser = values::prefetch())]
    pub prefetch: Option<Prefetch>,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    pub annotations: AnnotationFlags,
    /// The program that runs the VM [default: firecracker if it is installed and KVM is usable,
    /// else qemu]
    #[arg(long, value_parser = values::vmm())]
    pub vmm: Option<VmmKind>,
    /// The kernel to boot, which must support ext4 and virtio [default: Debian's cloud kernel,
    /// downloaded on first use]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// The size of the guest's memory
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = values::memory_mib)]
    pub memory: u64,
    /// The number of the guest's CPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=32))]
    pub cpus: u8,
    /// A file of extra Firecracker settings, such as a network interface, in the JSON format of
    /// Firecracker's --config-file
    #[arg(long, value_name = "FILE")]
    pub vm_config: Option<PathBuf>,
    /// Attach another disk, and mount its ext4 filesystem on PATH in the guest. With ":ro" it is
    /// read-only. Repeat the flag for more volumes
    #[arg(long = "volume", value_name = "DISK:PATH[:ro]", value_parser = values::volume)]
    pub volumes: Vec<VolumeRequest>,
    /// Allow "suspend" to save this VM with its memory. This needs Firecracker, and makes the disk
    /// slower, since it is then served as a file
    #[arg(long)]
    pub suspendable: bool,
    /// Boot even if the disk has a suspended VM. The disk then loses that VM's memory
    #[arg(long)]
    pub boot: bool,
    /// Leave the VM in the background, and return as soon as it runs. Use "attach", "stop" or
    /// "suspend" to reach it
    #[arg(long, short)]
    pub detach: bool,
    /// Remove the disk when the VM has ended. Its snapshots and the VM's volumes stay
    #[arg(long)]
    pub rm: bool,
    #[command(flatten)]
    pub command_flags: CommandFlags,
    /// The command to run in the guest [default: the command that was suspended, else the
    /// container image's command, else a shell]
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

impl From<Run> for RunOptions {
    fn from(run: Run) -> Self {
        let policy = Policy::from(run.policy);
        Self {
            recipe: Recipe {
                from: run.from,
                size_bytes: run.size,
                annotations: run.annotations.into(),
                persist: run.persist.then_some(policy),
                lease: run.lease,
            },
            machine: Machine {
                vmm: run.vmm,
                kernel: run.kernel,
                memory_mib: run.memory,
                cpus: run.cpus,
                config: run.vm_config,
                is_suspendable: run.suspendable,
                volumes: run.volumes,
            },
            always_boots: run.boot,
            removes_disk: run.rm,
            take_over: run.take_over,
            prefetch: run.prefetch,
            policy,
            command: run.command_flags.for_command(run.command),
        }
    }
}
