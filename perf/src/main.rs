//! The benchmarks. Every figure is a ratio to something that was measured in turns with it, in the same run.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "figures are rounded for people"
)]

mod bare;
mod checkpoints;
mod commands;
mod contender;
mod continuous;
mod crowd;
mod database;
mod day;
mod distant;
mod engines;
mod exec;
mod files;
mod fio;
mod fleet;
mod floor;
mod forks;
mod full_cache;
mod guest;
mod host;
mod import;
mod large_store;
mod limits;
mod load;
mod machine;
mod mount;
mod neighbours;
mod pause;
mod plot;
mod qcow2;
mod registered;
mod report;
mod requests;
mod restore;
mod sharing;
mod snapshots;
mod stalls;
mod suspend;
mod template;
mod transfer;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::report::Report;

/// Measures snapblk beside its peers, and writes tables, JSON and plots
#[derive(Debug, Parser)]
#[command(bin_name = "perf/run.sh")]
struct Options {
    /// What to measure [default: everything]
    suites: Vec<Suite>,
    /// Where the JSON and the plots go
    #[arg(long, default_value = "target/perf")]
    out: PathBuf,
    /// How often each contender takes its turn
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Only these workloads, such as read-4k-qd64 or minio-10000
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Another backend, as 'NAME=COMMAND {image} {socket}'
    #[arg(long = "peer", value_name = "NAME=COMMAND")]
    peers: Vec<String>,
    /// A folder with another build of snapblk, for the requests, beside and commands suites
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// Leave qemu-storage-daemon out of the requests suite
    #[arg(long)]
    no_qemu: bool,
    /// The working set of the requests and ways suites, in MiB
    #[arg(long, default_value_t = 256)]
    span_mib: usize,
    /// The data of the deep suite, in GiB. It needs that much free memory
    #[arg(long, default_value_t = 16)]
    deep_gib: usize,
    /// How many sandbox lives the day suite has
    #[arg(long, default_value_t = 2000)]
    lives: usize,
    /// How long the steady guest of the continuous suite writes
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// Give each backend only this much memory, page cache included. Needs root, for a control group
    #[arg(long)]
    memory_mib: Option<usize>,
    /// A bucket for the machine suite, which uses a new prefix below this one and empties that afterwards
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    store: Option<String>,
    /// A raw image of Debian, with Python and fio
    #[arg(long, env = "SNAPBLK_PERF_DEBIAN")]
    debian: Option<PathBuf>,
    /// A raw image of Debian, with PostgreSQL
    #[arg(long, env = "SNAPBLK_PERF_POSTGRES")]
    postgres: Option<PathBuf>,
    /// Be the floor for the requests suite, with the files `image` and `socket` that follow
    #[arg(long, hide = true, requires_all = ["image", "socket"])]
    floor: Option<floor::Way>,
    #[arg(long, hide = true)]
    image: Option<PathBuf>,
    #[arg(long, hide = true)]
    socket: Option<PathBuf>,
}

impl Options {
    fn debian(&self) -> &std::path::Path {
        self.debian.as_ref().expect("--debian names an image")
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Suite {
    /// One report on this machine's Firecracker and on the bucket of --store
    Machine,
    /// Requests a second, beside the floor, qemu-storage-daemon and any peers
    Requests,
    /// The same, with each of our ways turned off in turn
    Ways,
    /// A bare ring that reads into registered guest memory, and one that does not
    Registered,
    /// A cold walk through the base, beside dd
    Walk,
    /// An idle disk, 200 disks on one base, and the pause of an upgrade
    Host,
    /// fio in a guest, beside the VMM's own raw drive
    Guest,
    /// A trivial exec beside a boot, and a snapshot with and without a freeze
    Exec,
    /// How long a snapshot takes, beside cp and qcow2
    Snapshots,
    /// How long a snapshot holds up its guest
    Stalls,
    /// pgbench in a guest, with and without pushed snapshots, each of which is then recovered
    Database,
    /// That guest's requests from our own client, beside qcow2
    Replay,
    /// How long a cached read waits beside long first writes
    Beside,
    /// Reads in a stack of 32 layers, beside those in one layer
    Deep,
    /// From create to the first block, beside qcow2
    Start,
    /// Create, snapshot and a cold start, beside those of --baseline
    Commands,
    /// Hundreds of commands at once, and short ones beside a long gc or rm
    Crowd,
    /// A thousand pushed checkpoints of one disk
    Checkpoints,
    /// Six ways to restore Debian over a slow link, from one download to a cache hit
    Restore,
    /// From create in an empty root to the first block, by size and depth
    Cold,
    /// A cold boot with and without hints
    Boot,
    /// Misses during a fill, and the daemon under 200 disks
    Fill,
    /// Scans of a disk that is ten times the cache's budget, beside working sets and a writer
    Cache,
    /// Sandbox lives on three hosts, with small caches, kills and a store that throttles
    Day,
    /// Moving a sandbox, a mirror, and lookups among 100,000 names
    Fleet,
    /// What pushes every second cost, and what a killed host then loses
    Continuous,
    /// The requests of an idle host with one leased disk, and with 200
    Leases,
    /// ls, rm and gc in stores of up to a million generations
    Store,
    /// How closely limits are kept
    Limits,
    /// The bytes and the memory that push and pull take
    Transfer,
    /// Listing 100 changed files among 200,000 on a cold host. Needs root, for a loop device
    Files,
    /// Importing a container image, beside tar and mkfs.ext4
    Import,
    /// What sibling, rebuilt and squashed images cost, and their reads beside a flat image's
    Images,
    /// Importing a thousand images on one base
    Catalogue,
    /// What a fork pays for 40 or 1,000 checkpoints behind it
    History,
    /// What overwritten and deleted data costs
    Dead,
    /// A disk as a FUSE file in each cache mode, and the pause when its worker is replaced
    Mount,
    /// A guest's vsock during its cold misses, with each of Firecracker's engines for a file
    Engines,
    /// Suspending and pushing a VM, beside Firecracker's full snapshot
    Suspend,
    /// Resuming a new template on a cold host, beside Firecracker's full snapshot
    Resume,
    /// Resuming a cached template, beside Firecracker on plain files
    Forks,
    /// How long a suspend pauses its guest, under run and in a jail
    Pause,
}

fn main() {
    let options = Options::parse();
    if let (Some(way), Some(image), Some(socket)) = (options.floor, &options.image, &options.socket)
    {
        return floor::serve(way, image, socket);
    }
    for &suite in if options.suites.is_empty() {
        Suite::value_variants()
    } else {
        &options.suites
    } {
        let name = format!("{suite:?}").to_lowercase();
        let mut report = Report::new(&options.out, &name);
        match suite {
            Suite::Machine => machine::measure(&options, &mut report),
            Suite::Requests => requests::against_peers(&options, &mut report),
            Suite::Ways => requests::against_ourselves(&options, &mut report),
            Suite::Registered => registered::measure(&options, &mut report),
            Suite::Walk => requests::cold_walk(&options, &mut report),
            Suite::Host => host::measure(&options, &mut report),
            Suite::Guest => guest::measure(&options, &mut report),
            Suite::Exec => exec::measure(&options, &mut report),
            Suite::Snapshots => snapshots::measure(&options, &mut report),
            Suite::Stalls => stalls::measure(&mut report),
            Suite::Database => database::in_a_guest(&options, &mut report),
            Suite::Replay => database::replayed(&options, &mut report),
            Suite::Beside => neighbours::beside_first_writes(&options, &mut report),
            Suite::Deep => neighbours::in_a_deep_stack(&options, &mut report),
            Suite::Start => checkpoints::start(&mut report),
            Suite::Commands => commands::measure(&options, &mut report),
            Suite::Crowd => crowd::measure(&options, &mut report),
            Suite::Checkpoints => checkpoints::thousand(&options, &mut report),
            Suite::Restore => restore::ways(&options, &mut report),
            Suite::Cold => restore::first_block(&options, &mut report),
            Suite::Boot => restore::boot(&options, &mut report),
            Suite::Fill => restore::fill(&options, &mut report),
            Suite::Cache => full_cache::measure(&mut report),
            Suite::Day => day::measure(&options, &mut report),
            Suite::Fleet => fleet::measure(&options, &mut report),
            Suite::Continuous => continuous::measure(&options, &mut report),
            Suite::Leases => continuous::leases(&mut report),
            Suite::Store => large_store::measure(&options, &mut report),
            Suite::Limits => limits::measure(&options, &mut report),
            Suite::Transfer => transfer::costs(&mut report),
            Suite::Files => files::measure(&options, &mut report),
            Suite::Import => import::measure(&options, &mut report),
            Suite::Images => sharing::images::measure(&options, &mut report),
            Suite::Catalogue => sharing::catalogue::measure(&options, &mut report),
            Suite::History => sharing::history::measure(&mut report),
            Suite::Dead => sharing::dead_data::measure(&mut report),
            Suite::Mount => mount::measure(&options, &mut report),
            Suite::Suspend => suspend::measure(&options, &mut report),
            Suite::Engines => engines::measure(&options, &mut report),
            Suite::Resume => suspend::measure_resume(&options, &mut report),
            Suite::Forks => forks::measure(&options, &mut report),
            Suite::Pause => pause::measure(&options, &mut report),
        }
    }
}
