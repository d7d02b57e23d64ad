//! The flags of `serve`, `mount` and `run`, and those that several commands share. The doc comments are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use snapblk_backend::Way;
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::model::units;
use snapblk_snapshotter::jobs::Annotations;

use super::values::{self, one_of, way};
use crate::engine::create::Recipe;
use crate::engine::images::Source;
use crate::engine::persist::milliseconds;
use crate::vm::run::RunOptions;
use crate::vm::vmm::{Machine, VmmKind};

#[derive(Debug, Args)]
pub struct AnnotationFlags {
    /// Give it a label. Repeat for more
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = values::label)]
    labels: Vec<(String, String)>,
    /// Let gc remove it after this time, such as 7d
    #[arg(long, value_name = "T", value_parser = values::period)]
    ttl: Option<Duration>,
}

impl From<AnnotationFlags> for Annotations {
    fn from(AnnotationFlags { labels, ttl }: AnnotationFlags) -> Self {
        Self {
            labels: labels.into_iter().collect(),
            ttl,
        }
    }
}

#[derive(Clone, Copy, Debug, Args)]
pub struct PolicyFlags {
    /// Of a persistent disk, keep only this many generations in the store
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    keep: Option<u64>,
    /// Push a persistent disk this often while its VM runs
    #[arg(long, value_name = "T", value_parser = values::period)]
    persist_every: Option<Duration>,
}

impl From<PolicyFlags> for Policy {
    fn from(
        PolicyFlags {
            keep,
            persist_every,
        }: PolicyFlags,
    ) -> Self {
        Self {
            keep,
            every_ms: persist_every.map(milliseconds),
            ttl_ms: None,
        }
    }
}

#[derive(Debug, Args)]
pub struct Serving {
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// How long a request may wait for free space or for the store before it fails [default: 10m]
    #[arg(long, value_name = "T", value_parser = units::duration)]
    pub io_deadline: Option<Duration>,
    /// What to fetch from the store before the guest asks: everything, what earlier boots read, or nothing [default: all]
    #[arg(long, value_name = "WHAT", value_parser = values::prefetch())]
    pub prefetch: Option<Prefetch>,
    #[command(flatten)]
    pub pushing: PolicyFlags,
    /// Wait to be released, log for people even with --json, and take a persistent disk as caught up
    #[arg(long, hide = true)]
    pub for_run: bool,
}

#[derive(Debug, Args)]
pub struct Mount {
    /// The disk, or with --read-only, a snapshot on this host or in the store
    #[arg(value_name = "NAME")]
    pub reference: Reference,
    /// The file to cover, or to create
    pub file: PathBuf,
    /// What the file shows. The memory and the state of a suspended VM need --read-only
    #[arg(long, default_value = "disk", value_parser = values::part())]
    pub part: Part,
    /// Give the file to this user and group, such as a jailed VMM's
    #[arg(long, value_name = "UID:GID", value_parser = values::owner)]
    pub owner: Option<(u32, u32)>,
    /// Exit once the file has been opened and closed again
    #[arg(long)]
    pub until_unused: bool,
    #[command(flatten)]
    pub serving: Serving,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// The disk
    pub disk: Reference,
    /// Where to listen [default: an inherited socket, else one in the root]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Give the socket to this user and group, such as a jailed VMM's
    #[arg(long, value_name = "UID:GID", value_parser = values::owner)]
    pub socket_owner: Option<(u32, u32)>,
    /// Exit when the first VMM has left
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub serving: Serving,
    /// Firecracker's API socket, through which to tell it when the disk grows
    #[arg(long, value_name = "PATH", requires = "drive_id")]
    pub firecracker_api: Option<PathBuf>,
    /// The disk's drive_id in that Firecracker
    #[arg(long, value_name = "ID", requires = "firecracker_api", value_parser = values::drive_id)]
    pub drive_id: Option<String>,
    /// The longest to look for more requests before sleeping; 0 turns polling off [default: 50us]
    #[arg(long, value_name = "T", value_parser = units::duration)]
    pub poll: Option<Duration>,
    /// Leave the worker without seccomp and Landlock, to debug it
    #[arg(long)]
    pub unconfined: bool,
    /// Turn off ways of speeding up I/O, to measure them or to rule them out
    #[arg(long, value_name = "WAY", value_delimiter = ',', value_parser = way())]
    pub without: Vec<Way>,
}

#[derive(Debug, Args)]
pub struct Run {
    /// The disk
    pub disk: Reference,
    /// If the disk does not exist, create it from this snapshot, or from docker://IMAGE
    #[arg(long, value_name = "SNAPSHOT")]
    pub from: Option<Source>,
    /// If the disk does not exist, resume it from the store or else create it, as a persistent one
    #[arg(long)]
    pub persist: bool,
    /// What to fetch from the store before the guest asks: everything, what earlier boots read, or nothing [default: all]
    #[arg(long, value_name = "WHAT", value_parser = values::prefetch())]
    pub prefetch: Option<Prefetch>,
    #[command(flatten)]
    pub pushing: PolicyFlags,
    #[command(flatten)]
    pub annotations: AnnotationFlags,
    /// The VMM [default: Firecracker where KVM is usable and it is installed, else QEMU]
    #[arg(long, value_parser = one_of(&[("firecracker", VmmKind::Firecracker), ("qemu", VmmKind::Qemu)]))]
    pub vmm: Option<VmmKind>,
    /// A kernel with ext4 and virtio [default: the distribution's cloud kernel]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// The guest's memory
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = values::memory_mib)]
    pub memory: u64,
    /// The guest's CPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    pub cpus: u8,
    /// Firecracker settings to add to ours, such as a network, in the JSON of its --config-file
    #[arg(long, value_name = "FILE")]
    pub vm_config: Option<PathBuf>,
    /// Serve the disk as a file, which is slower, so that "suspend" can capture the VM with its memory
    #[arg(long)]
    pub suspendable: bool,
    /// Boot the disk even if it has a suspended VM, whose memory is then dropped
    #[arg(long)]
    pub boot: bool,
    /// Return once the VM runs, and leave it in the background, for "attach", "stop" and "suspend"
    #[arg(long, short)]
    pub detach: bool,
    /// The command [default: the one that was suspended, else the container image's, else a shell]
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

impl From<Run> for RunOptions {
    fn from(run: Run) -> Self {
        let Run {
            from,
            persist,
            prefetch,
            pushing,
            annotations,
            vmm,
            kernel,
            memory,
            cpus,
            vm_config,
            command,
            ..
        } = run;
        Self {
            recipe: Recipe {
                from,
                size_bytes: None,
                annotations: annotations.into(),
                persist: persist.then(|| pushing.into()),
            },
            machine: Machine {
                vmm,
                kernel,
                memory_mib: memory,
                cpus,
                config: vm_config,
                is_suspendable: run.suspendable,
            },
            boots: run.boot,
            prefetch,
            policy: pushing.into(),
            command,
        }
    }
}
