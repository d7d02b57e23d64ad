//! The command line, as clap parses it. The doc comments here are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand};
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Budget;
use snapblk_cache::model::id::HoldId;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::units;
use snapblk_snapshotter::jobs::Format;

use super::export_format::ExportFormat;
use super::files::Files;
use super::flags::{
    AnnotationFlags, CommandFlags, FirecrackerFlags, Mount, PolicyFlags, Run, Serve, VmFileFlags,
};
use super::values;
use crate::engine::commands::snapshot::With;
use crate::engine::images::Source;
use crate::engine::privileged::Task;
use crate::vm::run::cp::Place;

const AFTER_HELP: &str = "\
Terms:
  disk        A writable block device for one VM.
  snapshot    The contents of a disk at one instant. It never changes.
  layer       A set of blocks. Disks and snapshots are stacks of shared layers.
  root        The folder that holds this host's disks and snapshots.
  store       An S3 bucket or a folder that hosts push snapshots to.
  generation  One numbered version of a name in the store.

A snapshot can be given as NAME, as NAME@N for one generation, as NAME@latest
for the newest generation in the store, or by its ID.

Sizes such as 10G and 10GiB are powers of 1024. Times look like 30s, 10m or 7d.

Exit codes:
  0  The command succeeded.
  1  It failed for a reason that is not listed here.
  2  The command line or its input is wrong.
  3  A name or a file was not found.
  4  There is a conflict, such as a name that is taken or a disk that is busy.
  5  Stored data is damaged.
  6  The store cannot be reached.
  7  A filesystem or the store is full.";

/// Copy-on-write disks with S3 snapshots, for sandboxes on stock Firecracker
#[derive(Debug, Parser)]
#[command(name = "snapblk", bin_name = "snapblk", version)]
#[command(after_help = AFTER_HELP, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// The folder for this host's disks, snapshots and settings [default: /var/lib/snapblk if it is
    /// writable, else ~/.local/share/snapblk]
    #[arg(long, global = true, env = "SNAPBLK_ROOT", value_name = "DIR")]
    #[arg(value_parser = values::path())]
    pub root: Option<PathBuf>,
    /// Where snapshots are pushed to and pulled from: s3://BUCKET/PREFIX, a folder, or the name of
    /// a store in snapblk.toml [default: the folder "store" in the root]
    #[arg(long, global = true, env = "SNAPBLK_STORE", value_name = "URL|DIR")]
    pub store: Option<String>,
    /// Download layers through this HTTP cache of the store, and from the store itself if the cache
    /// fails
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
    /// Make a snapshot from a disk image, a folder, a tar file or a container image
    ///
    /// A disk image is copied as it is. The files of a folder, a tar file or a container image are
    /// put into a new ext4 filesystem, which needs no special privileges. Layers and files that
    /// another import has already are shared with it.
    Import {
        /// What to import: a raw disk image, a .vhs file from "export", a folder, a tar file, a
        /// container image (docker://REF, oci:DIR[:TAG] or docker-archive:FILE), or - for standard
        /// input
        source: OsString,
        /// The name of the new snapshot
        snapshot: Name,
        /// The size of the disk that a guest will see [default: a disk image's own size; for files,
        /// twice their size plus 1 GiB]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
        /// Read the source as a raw disk image or as a .vhs file, instead of detecting its format
        #[arg(long, value_parser = values::format())]
        format: Option<Format>,
        /// Put the files into one layer of their own, which shares nothing with any other import, earlier or
        /// later
        #[arg(long)]
        no_share: bool,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Create a disk that is empty, or that starts as a copy of a snapshot
    ///
    /// No data is copied: the disk shares the snapshot's blocks until it overwrites them. If only
    /// the store has the snapshot, the disk can be used at once, and its blocks are downloaded
    /// while it is served.
    Create {
        /// The name of the new disk
        disk: Name,
        /// The snapshot to start from, on this host or in the store, or a container image as
        /// docker://IMAGE, oci:DIR[:TAG] or docker-archive:FILE
        #[arg(long, value_name = "SNAPSHOT", required_unless_present_any = ["size", "persist"])]
        from: Option<Source>,
        /// The size of the disk [default: the size of the snapshot]
        #[arg(long, value_parser = values::disk_size)]
        size: Option<u64>,
        /// Make the disk persistent: it is pushed to the store whenever its VM stops. If the store
        /// already has this name, the disk starts from the newest generation there
        #[arg(long)]
        persist: bool,
        /// Let only one host at a time run the persistent disk. Another takes over once this one has
        /// shown no life for this long, such as 30s. The name keeps its lease on every host
        #[arg(long, value_name = "T", value_parser = values::lease, requires = "persist")]
        lease: Option<Length>,
        #[command(flatten)]
        policy: PolicyFlags,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Serve a disk on a vhost-user socket, for Firecracker or QEMU to attach
    ///
    /// The command stays in the foreground, and serves one VM after another.
    ///
    /// SIGTERM flushes the disk, and ends the command once the VM has disconnected. A second
    /// SIGTERM ends it at once. SIGHUP restarts the worker process, which does the I/O, from the
    /// installed binary, while the VM keeps running.
    Serve(Serve),
    /// Present a disk, a snapshot or the memory of a suspended VM as a single file, through FUSE
    ///
    /// The command stays in the foreground. SIGTERM unmounts the file, and ends the command once
    /// the file has been closed. A second SIGTERM ends it at once.
    Mount(Mount),
    /// Replace the worker of a served or mounted disk, or of all, with the installed program
    ///
    /// The worker is the process that does the I/O. A running VM sees only a short pause. If the new
    /// worker cannot start, the old one goes on.
    Reload {
        /// The disk whose worker to replace [default: every disk, and every mounted snapshot or
        /// memory]
        disk: Option<Reference>,
    },
    /// Start a VM on a disk, and run a command or a shell in it
    ///
    /// The disk must hold an ext4 filesystem, whose own init is not started. If the disk has a
    /// suspended VM, that VM is resumed. The VM ends when the command does.
    ///
    /// The exit code is that of the command, or 125 if snapblk itself fails.
    Run(Run),
    /// Run another command in a VM that "run" has started
    ///
    /// Any number can run at once. Each starts with the environment, the folder and the user of the
    /// VM's own command, unless a flag says otherwise.
    ///
    /// The exit code is that of the command, 124 after a timeout, or 125 if snapblk itself fails.
    Exec {
        /// The disk that the VM runs on
        disk: Reference,
        #[command(flatten)]
        flags: CommandFlags,
        /// The command to run in the guest
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Copy a file or a folder to or from a VM that "run" has started
    ///
    /// Modes and times are kept, and the guest needs no program for this. If the target is a folder,
    /// the copy is put into it. A source that ends in "/." stands for what that folder holds.
    Cp {
        /// What to copy: a path on the host, or DISK:PATH in the VM on that disk
        #[arg(value_parser = values::place())]
        source: Place,
        /// Where to copy it: DISK:PATH if the source is on the host, else a path on the host
        #[arg(value_parser = values::place())]
        target: Place,
    },
    /// Connect to the input and output of a VM that "run --detach" has started
    ///
    /// Press Ctrl-], or send a signal, to disconnect and leave the VM running. If the VM's command
    /// ends first, the exit code is that of the command.
    Attach {
        /// The disk that the VM runs on
        disk: Reference,
    },
    /// Stop a VM that "run" has started
    ///
    /// The VM's command gets its image's STOPSIGNAL, or else SIGTERM and SIGHUP. It is killed if it
    /// still runs 10 seconds later. This returns once all writes are durable, and a persistent disk has been pushed.
    Stop {
        /// The disk that the VM runs on
        disk: Reference,
    },
    /// Save a running VM as a snapshot, with its memory, and stop the VM
    ///
    /// The VM must have been started by "run --suspendable", or resumed by "run". To resume it, use
    /// "run" on the same disk, or on any disk that was created from the snapshot.
    ///
    /// With --firecracker-api, it is the VM of a Firecracker that you started on a file from
    /// "mount". That VM is left paused, for you to end its Firecracker, and "resume" loads it again.
    Suspend {
        /// The disk that the VM runs on
        disk: Reference,
        /// The name of the new snapshot
        snapshot: Name,
        /// Push the new snapshot to the store as well
        #[arg(long)]
        push: bool,
        /// Also take a snapshot of this other disk, such as one of the VM's volumes, at the same
        /// instant. Repeat the flag for more disks
        #[arg(long, value_name = "DISK=SNAPSHOT", value_parser = values::with)]
        with: Vec<With>,
        /// Keep the VM running after it has been saved
        #[arg(long)]
        keep_running: bool,
        #[command(flatten)]
        firecracker: FirecrackerFlags,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Load the suspended VM of a disk into a Firecracker that you started, and let it run
    ///
    /// The Firecracker must be fresh, with no configuration. Mount the disk first, at the path that
    /// its drive had when the VM was suspended.
    Resume {
        /// The disk that has the VM
        disk: Reference,
        /// The API socket of the Firecracker, by its path on the host
        #[arg(long, value_name = "SOCKET")]
        firecracker_api: PathBuf,
        /// The jail of that Firecracker: the folder that it has as "/". This needs root
        #[arg(long, value_name = "DIR")]
        jail: Option<PathBuf>,
    },
    /// Take a snapshot of a disk, even while a VM is using it
    ///
    /// The snapshot has every write that the disk had completed when the command began. The guest
    /// of a "run" first freezes its filesystems, so the snapshot is clean and has all of its files.
    /// In any other guest, run "sync" first if you need what is still in its page cache.
    Snapshot {
        /// The disk to take a snapshot of
        disk: Reference,
        /// The name of the new snapshot
        snapshot: Name,
        /// Push the new snapshot to the store as well
        #[arg(long)]
        push: bool,
        /// Leave out the blocks that ext4 has freed. The filesystem must be unmounted, read-only or frozen.
        /// If it is not, the snapshot is taken as it is, and the result says so
        #[arg(long)]
        trim: bool,
        /// Do not have the guest of a "run" write out and freeze its filesystems first
        #[arg(long)]
        no_sync: bool,
        /// Also take a snapshot of this other disk, at the same instant. Repeat the flag for more
        /// disks. Either all of the snapshots are taken, or none
        #[arg(long, value_name = "DISK=SNAPSHOT", value_parser = values::with)]
        with: Vec<With>,
        #[command(flatten)]
        vm_files: VmFileFlags,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Reset a disk to the contents and size of a snapshot
    ///
    /// All changes since the disk's last snapshot are lost. No VM may be attached to the disk.
    Revert {
        /// The disk to reset
        disk: Reference,
        /// The snapshot to reset it to, on this host or in the store
        snapshot: Reference,
    },
    /// Grow a disk, even while a VM is using it
    ///
    /// A disk cannot shrink. The filesystem on it stays as it is: grow that in the guest, for
    /// example with resize2fs.
    ///
    /// For a mounted disk, --firecracker-api says which Firecracker is to tell its guest.
    Resize {
        /// The disk to grow
        disk: Reference,
        /// The new size of the disk
        #[arg(value_parser = values::disk_size)]
        size: u64,
        #[command(flatten)]
        firecracker: FirecrackerFlags,
    },
    /// Copy a snapshot into a new one that has a single layer
    ///
    /// The copy has the same contents, but does not depend on earlier snapshots, and keeps none of
    /// the blocks that were overwritten.
    Flatten {
        /// The snapshot to copy
        snapshot: Reference,
        /// The name of the new snapshot
        new: Name,
        #[command(flatten)]
        annotations: AnnotationFlags,
    },
    /// Upload a snapshot, or the current contents of a disk, to the store
    ///
    /// Only the layers that the store lacks are uploaded. In the store, the snapshot becomes a
    /// numbered generation of its name, such as NAME@1. It is safe to repeat a push.
    Push {
        /// The snapshot or the disk to upload
        #[arg(value_name = "NAME", required_unless_present = "owed")]
        reference: Option<Reference>,
        /// Store it as the next generation of this name, instead of under its own name
        #[arg(long = "as", value_name = "NAME")]
        name: Option<Name>,
        /// Push every persistent disk that is not being served, and whose last push failed or never
        /// ran
        #[arg(long, conflicts_with_all = ["reference", "name"])]
        owed: bool,
        /// Leave the blocks that ext4 has freed out of a disk, as "snapshot --trim" does
        #[arg(long, conflicts_with = "owed")]
        trim: bool,
        /// Do not have the guest of a "run" write out and freeze its filesystems first
        #[arg(long, conflicts_with = "owed")]
        no_sync: bool,
    },
    /// Download a snapshot from the store
    ///
    /// Only the layers that this host lacks are downloaded. If a pull is interrupted, the next one
    /// continues where it stopped.
    Pull {
        /// The snapshot to download
        snapshot: Reference,
    },
    /// Write a snapshot as a raw disk image or a compressed .vhs file, or its files as a tar or a container image
    ///
    /// A raw image is sparse, so its empty blocks take no space. VHS is snapblk's own format, which
    /// "import" reads.
    Export {
        /// The snapshot to write, on this host or in the store
        snapshot: Reference,
        /// The file to create or replace, oci:DIR:TAG for a container image, or - for standard output
        file: OsString,
        /// What to write: the disk, or the memory or the device state of a suspended VM
        #[arg(long, default_value = "disk", value_parser = values::part())]
        part: Part,
        /// The format of the file [default: tar if FILE ends in .tar, vhs if it is - or ends in .vhs, else raw]
        #[arg(long, value_parser = values::export_format())]
        format: Option<ExportFormat>,
        /// Write only the files that have changed since this snapshot, with whiteouts for the deleted
        /// ones. A container image gets them as a layer on top of that snapshot's files
        #[arg(long, value_name = "SNAPSHOT")]
        since: Option<Reference>,
    },
    /// List disks and snapshots
    Ls {
        /// List only the names that start with this text
        prefix: Option<String>,
        /// List the snapshots in the store, instead of what is on this host
        #[arg(long)]
        remote: bool,
        /// Arrange the list as a tree that shows which snapshot each entry was made from
        #[arg(long)]
        tree: bool,
        /// List only the entries that have this label. A key alone matches any value. Repeat the
        /// flag to require several labels
        #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = values::label_filter)]
        labels: Vec<(String, Option<String>)>,
        /// List only the entries that would be lost if this host were lost
        #[arg(long, conflicts_with = "remote")]
        unpushed: bool,
    },
    /// Show the space that disks and snapshots use, and what removing them would free
    ///
    /// A layer that several names need is shared. It is freed only when the last of them is removed.
    Du {
        /// Count only the names that start with this text
        prefix: Option<String>,
        /// Count the snapshots in the store, instead of what is on this host
        #[arg(long)]
        remote: bool,
        /// Count only the entries that have this label. A key alone matches any value. Repeat the
        /// flag to require several labels
        #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = values::label_filter)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Show the details of a disk or a snapshot
    ///
    /// The details include its layers, the process that serves it, and the space that removing it
    /// would free.
    Inspect {
        /// The disk or the snapshot to show
        name: Reference,
    },
    /// Show the ranges of blocks in which two snapshots differ
    Diff {
        /// The snapshot to compare from
        a: Reference,
        /// The snapshot to compare to
        b: Reference,
    },
    /// List, read and compare the files of snapshots, without a VM
    ///
    /// These commands read ext4 straight from a snapshot, on this host or in the store. They need no
    /// privileges, and download only the blocks that they read.
    #[command(subcommand)]
    Files(Files),
    /// Check a disk or a snapshot for damage, by comparing each layer with its hash
    Verify {
        /// The disk or the snapshot to check
        name: Reference,
        /// Check the copy in the store, instead of the one on this host
        #[arg(long)]
        remote: bool,
    },
    /// Remove disks and snapshots from this host, or snapshots from the store
    ///
    /// Disks and snapshots that were made from them keep working. Only the data that nothing else
    /// needs is deleted.
    Rm {
        /// The disks and snapshots to remove
        #[arg(value_name = "NAME", required_unless_present_any = ["prefixes", "labels"])]
        names: Vec<Reference>,
        /// Remove everything whose name starts with this text
        #[arg(long = "prefix", value_name = "PREFIX", conflicts_with = "names")]
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        prefixes: Vec<String>,
        /// Remove everything that has this label, among the names with --prefix if that is given. A key
        /// alone matches any value. Repeat the flag to require several labels
        #[arg(long = "label", value_name = "KEY[=VALUE]", conflicts_with = "names")]
        #[arg(value_parser = values::label_filter)]
        labels: Vec<(String, Option<String>)>,
        /// Remove snapshots from the store, instead of from this host. NAME@N removes one
        /// generation, and NAME removes all of them
        #[arg(long)]
        remote: bool,
        /// Fail, and remove nothing, if any data would be lost that no store has
        #[arg(long, conflicts_with = "remote")]
        if_pushed: bool,
        /// Show what would be removed and how much space that would free, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove expired disks and snapshots, and delete the data that nothing needs
    ///
    /// A disk or a snapshot expires when the time given with --ttl has passed. It is safe to run
    /// this beside any other command.
    Gc {
        /// Clean up the store, instead of this host
        #[arg(long)]
        remote: bool,
        /// Delete a layer from the store only once it has been known to be unused for this long
        #[arg(long, value_name = "T", requires = "remote")]
        #[arg(default_value = "24h", value_parser = units::duration)]
        grace: Duration,
        /// Drop this hold first. A hold keeps the layers that one host still needs in the store, so
        /// drop it only if that host is gone for good. "gc --remote" lists the holds
        #[arg(long = "drop-hold", value_name = "ID", requires = "remote")]
        drop_holds: Vec<HoldId>,
        /// Delete the tombstones of removed generations, except each name's highest. Use this only
        /// on a store to which no host still pushes with the first release of snapblk
        #[arg(long, requires = "remote")]
        prune_tombstones: bool,
        /// Show how much space would be freed, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Show or shrink this host's cache, which holds its copies of layers
    #[command(subcommand)]
    Cache(Cache),
    /// Show or change the limits on a disk's speed and space, even while a VM is using it
    ///
    /// The limits of a persistent disk go with its next push, and so follow it to other hosts.
    Limit {
        /// The disk whose limits to show or change
        disk: Reference,
        /// The most I/O requests in a second, or 0 for no limit
        #[arg(long, value_name = "N")]
        requests_per_second: Option<u64>,
        /// The most bytes to read and write in a second, such as 100M, or 0 for no limit
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        bytes_per_second: Option<u64>,
        /// The most space that the writes since the last snapshot may take, or 0 for no limit
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        max_overlay_bytes: Option<u64>,
        /// The most data that the disk may hold beyond the snapshot that it was created from, however
        /// often it is snapshotted or pushed, or 0 for no limit
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        max_bytes: Option<u64>,
    },
    /// Show the I/O statistics of a disk, or of this host and every disk that it serves
    Stats {
        /// The disk to show [default: this host, and every disk that it serves]
        disk: Option<Reference>,
        /// Keep printing the statistics until interrupted
        #[arg(long)]
        watch: bool,
        /// The time between two reports of --watch
        #[arg(long, value_name = "T", requires = "watch")]
        #[arg(default_value = "1s", value_parser = values::period)]
        interval: Duration,
        /// Print the statistics in Prometheus's text format
        #[arg(long, conflicts_with = "watch")]
        prometheus: bool,
    },
    /// Print this host's events, one JSON object a line
    ///
    /// Each event has a time, a disk, a code and a cursor. To miss none across a restart, keep the
    /// cursor of the last one that you have dealt with, and pass it to --since.
    Events {
        /// Print only the events of the disk that has, or had, this name
        disk: Option<Name>,
        /// Print only the events after the one with this cursor [default: all that the host has kept]
        #[arg(long, value_name = "CURSOR", value_parser = values::cursor)]
        since: Option<u64>,
        /// Keep printing events as they happen, until interrupted
        #[arg(long)]
        follow: bool,
    },
    /// Rebuild this host's catalog of disks and snapshots after it was lost or damaged
    ///
    /// The catalog is rebuilt from its journal and from the layers in the root. Nothing is deleted,
    /// and it is safe to run this on a healthy root.
    Recover {
        /// Show what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Accept a store that was replaced on purpose. Snapshots that the new store lacks then
        /// count as not pushed, and are lost if this host has evicted them. Try --dry-run first
        #[arg(long)]
        adopt_store: bool,
    },
    /// Check this host, Firecracker and the store, and explain how to fix each problem
    ///
    /// The exit code is 1 if any check has failed. A warning means that snapblk works, but more
    /// slowly, with less protection, or without some feature.
    Doctor,
    /// Print a script that adds tab completion for snapblk to a shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// Run the fill daemon, which downloads blocks for the disks of one root. Servers start it when
    /// they need it
    #[command(hide = true)]
    Daemon,
    /// Do one task as root, for a command that has become the owner of the root
    #[command(hide = true)]
    Helper {
        #[arg(value_parser = Task::parse)]
        task: Task,
    },
    /// Look after a Firecracker, for a command that may be gone by then
    #[command(hide = true)]
    Guard,
}

#[derive(Debug, Subcommand)]
pub enum Cache {
    /// List the layers in the cache, with its size limit and its hit rate
    Ls,
    /// Free space by deleting this host's copies of layers that a store also has
    ///
    /// The layers that were used longest ago go first. They are downloaded again when they are
    /// needed.
    Prune {
        /// The size to shrink the cache to, such as 100G, or a share of the filesystem, such as 50%
        /// [default: the cache's size limit]
        #[arg(long, value_name = "N", value_parser = Budget::parse)]
        max_bytes: Option<Budget>,
        /// Show how much space would be freed, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Download all of a snapshot, and keep it on this host until it is unpinned
    Pin {
        /// The snapshot to keep, on this host or in the store
        name: Reference,
    },
    /// Let the cache delete its copy of a pinned snapshot again
    Unpin {
        /// The snapshot to unpin
        name: Reference,
    },
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use snapblk_cache::host::config::Prefetch;
    use snapblk_cache::model::persistence::Policy;

    use super::*;
    use crate::cli::flags::ServerFlags;
    use crate::vm::backend::{BackendCommand, BackendTask};
    use crate::vm::vmm::{DiskEndpoint, Drive};

    const ID: &str = "0123456789abcdef0123456789abcdef";

    /// Reads a backend's arguments with the parser that the backend uses.
    fn parse(arguments: Vec<OsString>) -> BackendCommand {
        let words = std::iter::once("snapblk-backend".into()).chain(arguments);
        let Cli { command, global } = Cli::try_parse_from(words).unwrap();
        assert!(global.json && global.quiet);

        let (prefetch, task) = match command {
            Command::Serve(serve) => (serve.server_flags.prefetch, task_of_serve(serve)),
            Command::Mount(mount) => (mount.server_flags.prefetch, task_of_mount(mount)),
            other => panic!("a backend refuses {other:?}"),
        };
        BackendCommand {
            root: global.root.unwrap(),
            store: global.store.unwrap(),
            mirror: global.mirror,
            prefetch,
            task,
        }
    }

    fn task_of_serve(serve: Serve) -> BackendTask {
        let endpoint = DiskEndpoint::Socket {
            path: serve.socket.unwrap(),
            firecracker: serve.firecracker_api.zip(serve.drive_id),
        };
        disk_task(serve.disk, endpoint, &serve.server_flags)
    }

    fn task_of_mount(mount: Mount) -> BackendTask {
        if mount.part == Part::Disk {
            assert!(!mount.until_unused);
            let endpoint = DiskEndpoint::File { path: mount.file };
            return disk_task(mount.reference, endpoint, &mount.server_flags);
        }
        assert_eq!(mount.part, Part::Memory);
        assert!(mount.until_unused && mount.server_flags.read_only && !mount.server_flags.for_run);
        let Reference::Id(record) = mount.reference else {
            panic!("{} is not an ID", mount.reference);
        };
        BackendTask::MountMemory {
            record,
            file: mount.file,
            is_for_jails: mount.shared && mount.helper_on_stdin,
        }
    }

    fn disk_task(
        disk: Reference,
        endpoint: DiskEndpoint,
        server_flags: &ServerFlags,
    ) -> BackendTask {
        assert!(server_flags.for_run);
        BackendTask::ServeDisk {
            disk,
            endpoint,
            read_only: server_flags.read_only,
            policy: server_flags.policy.into(),
        }
    }

    /// A path that is not UTF-8, and has characters that a careless parser would split at.
    fn awkward_path(name: &str) -> PathBuf {
        PathBuf::from(OsString::from_vec(b"/a b,c=\xff".to_vec())).join(name)
    }

    fn tasks() -> Vec<BackendTask> {
        let path = awkward_path("disk");
        let endpoints = [
            DiskEndpoint::File { path: path.clone() },
            DiskEndpoint::Socket {
                path: path.clone(),
                firecracker: None,
            },
            DiskEndpoint::Socket {
                path,
                firecracker: Some((awkward_path("api"), Drive::Volume(0).id())),
            },
        ];
        let full_policy = Policy {
            keep: Some(3),
            every_ms: Some(1500),
            ttl_ms: None,
            trim: true,
        };

        let mut tasks = Vec::new();
        for is_for_jails in [false, true] {
            tasks.push(BackendTask::MountMemory {
                record: ID.parse().unwrap(),
                file: awkward_path("memory"),
                is_for_jails,
            });
        }
        for endpoint in endpoints {
            for (disk, policy) in [("team/web-1", Policy::default()), (ID, full_policy)] {
                tasks.push(BackendTask::ServeDisk {
                    disk: disk.parse().unwrap(),
                    endpoint: endpoint.clone(),
                    read_only: disk == ID,
                    policy,
                });
            }
        }
        tasks
    }

    #[test]
    fn every_backend_command_of_run_parses_back_to_the_same_value() {
        let prefetches = [
            None,
            Some(Prefetch::None),
            Some(Prefetch::Hints),
            Some(Prefetch::All),
        ];
        // An empty mirror turns any other off, so it must not get lost.
        let mirrors = [None, Some(""), Some("http://mirror.invalid/a=b")];

        for task in tasks() {
            for prefetch in prefetches {
                for mirror in mirrors {
                    let command = BackendCommand {
                        root: awkward_path("root"),
                        store: "s3://bucket/prefix".into(),
                        mirror: mirror.map(String::from),
                        prefetch,
                        task: task.clone(),
                    };
                    assert_eq!(parse(command.to_arguments()), command);
                }
            }
        }
    }
}
