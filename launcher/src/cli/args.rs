//! The command line, as clap parses it. The doc comments here are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Budget;
use snapblk_cache::model::id::HoldId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::units;
use snapblk_snapshotter::jobs::Format;

use super::flags::{AnnotationFlags, Mount, PolicyFlags, Run, Serve};
use super::values::{self, format};
use crate::engine::images::Source;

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
    /// Where snapshots last: s3://BUCKET/PREFIX, a directory, or a name in snapblk.toml [default: "store" in the root]
    #[arg(long, global = true, env = "SNAPBLK_STORE", value_name = "URL|DIR")]
    pub store: Option<String>,
    /// Read layers through this HTTP range cache, and from the store if it fails
    #[arg(long, global = true, env = "SNAPBLK_MIRROR", value_name = "URL")]
    pub mirror: Option<String>,
    /// Print the result, or the error, as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Print no progress and no confirmations
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a snapshot from a disk image, a directory, a tar or a container image
    Import {
        /// A raw image, a .vhs, a directory, a tar, docker://REF, oci:DIR[:TAG], docker-archive:FILE, or - for standard input
        source: OsString,
        /// The new snapshot's name
        snapshot: Name,
        /// The disk's size [default: an image's own; for files, twice their size plus 1 GiB]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
        /// Take the file for this, whatever it looks like
        #[arg(long, value_parser = format())]
        format: Option<Format>,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Make a disk, empty or on top of a snapshot
    Create {
        /// The new disk's name
        disk: Name,
        /// The snapshot to start from, on this host or in the store, or docker://IMAGE
        #[arg(long, value_name = "SNAPSHOT", required_unless_present_any = ["size", "persist"])]
        from: Option<Source>,
        /// The disk's size [default: the snapshot's]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
        /// Resume the store's newest generation of this name, if any, and push the disk whenever its VM stops
        #[arg(long)]
        persist: bool,
        #[command(flatten)]
        pushing: PolicyFlags,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Serve a disk to one VMM after another, over vhost-user
    ///
    /// SIGHUP replaces the worker with the installed binary, under a running guest. SIGTERM flushes and waits
    /// for the VMM to leave; a second one stops at once.
    Serve(Serve),
    /// Show a disk, a snapshot or a suspended VM's memory as one file, through FUSE
    ///
    /// SIGTERM unmounts the file, and waits for it to be closed; a second one stops at once.
    Mount(Mount),
    /// Boot or resume a VM on a disk, and run a command or a shell in it
    ///
    /// Exits with the command's code, or with 125 if snapblk itself fails.
    Run(Run),
    /// Join the console of a VM that "run --detach" has started
    ///
    /// Ctrl-] or a signal leaves the VM running. If its command ends first, this exits with that command's code.
    Attach {
        /// The VM's disk
        disk: Reference,
    },
    /// End the command of a VM that "run" has started, and wait until its disk is at rest
    Stop {
        /// The VM's disk
        disk: Reference,
    },
    /// Capture the disk, memory and state of a "run --suspendable" VM at one instant, and end the VM
    Suspend {
        /// The VM's disk
        disk: Reference,
        /// The new snapshot's name
        snapshot: Name,
        /// Then push it
        #[arg(long)]
        push: bool,
        /// Let the VM go on afterwards
        #[arg(long)]
        keep_running: bool,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Take a snapshot of a disk, served or not
    Snapshot {
        /// The disk
        disk: Reference,
        /// The new snapshot's name
        snapshot: Name,
        /// Then push it
        #[arg(long)]
        push: bool,
        /// Add the whole memory file of your own VM, which is still paused on the disk
        #[arg(long, value_name = "FILE", requires = "vm_state")]
        memory: Option<PathBuf>,
        /// And its state file
        #[arg(long, value_name = "FILE", requires = "memory")]
        vm_state: Option<PathBuf>,
        #[command(flatten)]
        annotations: AnnotationFlags,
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
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Upload the layers of a snapshot or a disk that the store lacks, and publish a generation there
    Push {
        /// The snapshot or the disk
        #[arg(value_name = "NAME", required_unless_present = "owed")]
        reference: Option<Reference>,
        /// Publish it as the next generation of this name
        #[arg(long = "as", value_name = "NAME")]
        name: Option<Name>,
        /// Push every stopped, persistent disk whose last push failed or never ran
        #[arg(long, conflicts_with_all = ["reference", "name"])]
        owed: bool,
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
        /// Which part: the disk, or a suspended VM's memory or state
        #[arg(long, default_value = "disk", value_parser = values::part())]
        part: Part,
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
        /// Only those with this label, or with any value for this key. Repeat to ask for several
        #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = values::label_filter)]
        labels: Vec<(String, Option<String>)>,
        /// Only those that would be lost with this host
        #[arg(long, conflicts_with = "remote")]
        unpushed: bool,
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
        /// Read the store's copy instead of this host's
        #[arg(long)]
        remote: bool,
    },
    /// Remove names from this host or from the store. Whatever was made from them keeps working
    Rm {
        /// The disks and snapshots
        #[arg(value_name = "NAME", required_unless_present = "prefixes")]
        names: Vec<Reference>,
        /// Remove every name that starts with this
        #[arg(long = "prefix", value_name = "PREFIX", conflicts_with = "names", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        prefixes: Vec<String>,
        /// Remove generations from the store. A bare name means all of its generations
        #[arg(long)]
        remote: bool,
        /// Refuse, and remove nothing, if that would lose data which no store has
        #[arg(long, conflicts_with = "remote")]
        if_pushed: bool,
        /// Only say what that would remove and free
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove names whose --ttl has passed, and delete what nothing needs
    Gc {
        /// Work on the store instead of this host
        #[arg(long)]
        remote: bool,
        /// How long an object must be known to be unused before it is deleted
        #[arg(long, value_name = "T", requires = "remote", default_value = "24h", value_parser = units::duration)]
        grace: Duration,
        /// First drop this hold, whose host is gone for good
        #[arg(long = "drop-hold", value_name = "ID", requires = "remote")]
        drop_holds: Vec<HoldId>,
        /// Only say what that would free
        #[arg(long)]
        dry_run: bool,
    },
    /// Look into this host's cache of layers, shrink it, or keep a snapshot in it
    #[command(subcommand)]
    Cache(Cache),
    /// Show or change how fast a disk may go and how large its overlay may grow, even under a running guest
    Limit {
        /// The disk
        disk: Reference,
        /// Requests a second; 0 for no limit
        #[arg(long, value_name = "N")]
        requests_per_second: Option<u64>,
        /// Bytes read and written a second, such as 100M; 0 for no limit
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        bytes_per_second: Option<u64>,
        /// The space that writes since the last snapshot may take; 0 for no limit
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        max_overlay_bytes: Option<u64>,
    },
    /// Show the counters of a disk, or of this host and every disk that it serves
    Stats {
        /// The disk
        disk: Option<Reference>,
        /// Print them again and again
        #[arg(long)]
        watch: bool,
        /// How often
        #[arg(long, value_name = "T", requires = "watch", default_value = "1s", value_parser = values::period)]
        interval: Duration,
        /// Print them as Prometheus reads them
        #[arg(long, conflicts_with = "watch")]
        prometheus: bool,
    },
    /// Rebuild a lost or damaged catalog from what lies beside the layers. It deletes nothing
    Recover {
        /// Only say what that would do
        #[arg(long)]
        dry_run: bool,
        /// Accept a store that was replaced on purpose. What it lacks then counts as unpushed
        #[arg(long)]
        adopt_store: bool,
    },
    /// Check the host, the VMM and the store, and say how to mend each fault
    Doctor,
    /// Print a script that completes snapblk's commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// Run the root's fill daemon. Servers start it when they need it
    #[command(hide = true)]
    Daemon,
}

#[derive(Debug, Subcommand)]
pub enum Cache {
    /// Show the cache's layers, its budget and its hit rate
    Ls,
    /// Evict the least recently used layers that a store has too
    Prune {
        /// How much may stay: a size, or a share of the filesystem such as 50% [default: the budget]
        #[arg(long, value_name = "N", value_parser = Budget::parse)]
        max_bytes: Option<Budget>,
        /// Only say what that would free
        #[arg(long)]
        dry_run: bool,
    },
    /// Fetch all of a snapshot, and never evict it
    Pin {
        /// The snapshot, on this host or in the store
        name: Reference,
    },
    /// Let a pinned snapshot be evicted again
    Unpin {
        /// The snapshot
        name: Reference,
    },
}
