//! The command line, as clap parses it. The doc comments here are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use snapblk_backend::Way;
use snapblk_cache::name::{Name, Reference};
use snapblk_snapshotter::job::Format;

use super::values;
use crate::vmm::Choice;

const AFTER_HELP: &str = "\
Sizes such as 10G and 10GiB are powers of 1024. A snapshot is NAME, NAME@N, NAME@latest or an ID.
Exit codes: 1 other, 2 usage, 3 not found, 4 conflict, 5 corrupt, 6 unavailable, 7 no space.";

/// Copy-on-write disks with S3 snapshots, for sandboxes on stock Firecracker
#[derive(Debug, Parser)]
#[command(name = "snapblk", bin_name = "snapblk", version, after_help = AFTER_HELP, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// This host's catalog and cache [default: /var/lib/snapblk, else ~/.local/share/snapblk]
    #[arg(long, global = true, env = "SNAPBLK_ROOT", value_name = "DIR", value_parser = values::path())]
    pub root: Option<PathBuf>,
    /// Where snapshots last: s3://BUCKET/PREFIX or a directory [default: "store" in the root]
    #[arg(long, global = true, env = "SNAPBLK_STORE", value_name = "URL|DIR")]
    pub store: Option<String>,
    /// Print the result, or the error, as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Print no progress and no confirmations
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a snapshot from a raw disk image, a .vhs file or a directory
    Import {
        /// The image or the directory, or - for standard input
        source: OsString,
        /// The new snapshot's name
        snapshot: Name,
        /// The disk's size [default: an image's own; for a directory, twice its files plus 1 GiB]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
        /// Take the file for this, whatever it looks like
        #[arg(long, value_parser = format())]
        format: Option<Format>,
    },
    /// Make a disk, empty or on top of a snapshot
    Create {
        /// The new disk's name
        disk: Name,
        /// The snapshot to start from, on this host or in the store
        #[arg(long, value_name = "SNAPSHOT", required_unless_present = "size")]
        from: Option<Reference>,
        /// The disk's size [default: the snapshot's]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
    },
    /// Serve a disk to one VMM after another, over vhost-user
    ///
    /// SIGHUP replaces the worker with the installed binary, under a running guest. SIGTERM flushes and waits
    /// for the VMM to leave; a second one stops at once.
    Serve(Serve),
    /// Boot a VM on a disk, and run a command or a shell in it
    ///
    /// Exits with the command's code, or with 125 if snapblk itself fails.
    Run(Run),
    /// Take a snapshot of a disk, served or not
    Snapshot {
        /// The disk
        disk: Reference,
        /// The new snapshot's name
        snapshot: Name,
        /// Then push it
        #[arg(long)]
        push: bool,
    },
    /// Put a disk that has no VMM attached back to a snapshot, dropping its changes
    Revert {
        /// The disk
        disk: Reference,
        /// The snapshot, on this host or in the store
        snapshot: Reference,
    },
    /// Grow a disk, even under a running guest
    Resize {
        /// The disk
        disk: Reference,
        /// Its new size
        #[arg(value_parser = values::disk_size)]
        size: u64,
    },
    /// Copy a snapshot into a new one that has a single layer
    Flatten {
        /// The snapshot
        snapshot: Reference,
        /// The new snapshot's name
        new: Name,
    },
    /// Upload the layers of a snapshot that the store lacks, and publish it there
    Push {
        /// The snapshot
        snapshot: Reference,
        /// Publish it as the next generation of this name
        #[arg(long = "as", value_name = "NAME")]
        name: Option<Name>,
    },
    /// Ask the store for a snapshot, and download the layers that this host lacks
    Pull {
        /// The snapshot
        snapshot: Reference,
    },
    /// Write a snapshot as a sparse raw image, or as one compressed .vhs file
    Export {
        /// The snapshot, on this host or in the store
        snapshot: Reference,
        /// The file to write or replace, or - for standard output
        file: OsString,
        /// What to write [default: vhs if FILE is - or ends in .vhs, else raw]
        #[arg(long, value_parser = format())]
        format: Option<Format>,
    },
    /// List disks and snapshots
    Ls {
        /// Only names that start with this
        prefix: Option<String>,
        /// List the store's snapshots instead of this host's
        #[arg(long)]
        remote: bool,
        /// Show which was made from which
        #[arg(long)]
        tree: bool,
    },
    /// Show a disk or a snapshot: its layers, its server, and what removing it would free
    Inspect {
        /// The disk or the snapshot
        name: Reference,
    },
    /// Show the blocks in which two snapshots differ
    Diff {
        /// The first snapshot
        a: Reference,
        /// The second snapshot
        b: Reference,
    },
    /// Read every layer of a disk or a snapshot, and check it against its hash
    Verify {
        /// The disk or the snapshot
        name: Reference,
    },
    /// Remove names from this host. Whatever was made from them keeps working
    Rm {
        /// The disks and snapshots
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Reference>,
        /// Only say what that would free
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete what killed commands have left in the root
    Gc {
        /// Only say what that would free
        #[arg(long)]
        dry_run: bool,
    },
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
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// How long a request may wait for free space or for the store before it fails
    #[arg(long, value_name = "T", default_value = "10m", value_parser = values::duration)]
    pub io_deadline: Duration,
    /// Firecracker's API socket, through which to tell it when the disk grows
    #[arg(long, value_name = "PATH", requires = "drive_id")]
    pub firecracker_api: Option<PathBuf>,
    /// The disk's drive_id in that Firecracker
    #[arg(long, value_name = "ID", requires = "firecracker_api", value_parser = values::drive_id)]
    pub drive_id: Option<String>,
    /// The longest to look for more requests before sleeping; 0 turns polling off
    #[arg(long, value_name = "T", default_value = "50us", value_parser = values::duration)]
    pub poll: Duration,
    /// Turn off ways of speeding up I/O, to measure them or to rule them out
    #[arg(long, value_name = "WAY", value_delimiter = ',', value_parser = way())]
    pub without: Vec<Way>,
}

#[derive(Debug, Args)]
pub struct Run {
    /// The disk
    pub disk: Reference,
    /// If the disk does not exist, create it from this snapshot
    #[arg(long, value_name = "SNAPSHOT")]
    pub from: Option<Reference>,
    /// The VMM [default: Firecracker where KVM is usable and it is installed, else QEMU]
    #[arg(long, value_parser = one_of(&[("firecracker", Choice::Firecracker), ("qemu", Choice::Qemu)]))]
    pub vmm: Option<Choice>,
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
    /// The command [default: a shell]
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let find = |name: String| {
        choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("not a choice")
    };
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(find)
}

fn format() -> impl TypedValueParser<Value = Format> {
    one_of(&[("raw", Format::Raw), ("vhs", Format::Vhs)])
}

fn way() -> impl TypedValueParser<Value = Way> {
    one_of(&[
        ("mapped", Way::Mapped),
        ("ring", Way::Ring),
        ("fixed-buffers", Way::FixedBuffers),
        ("readahead", Way::Readahead),
    ])
}
