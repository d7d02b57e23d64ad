//! `doctor`: checks the host, the VMM and the store, and says how to mend each fault.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use indicatif::BinaryBytes;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use snapblk_backend::probe;
use snapblk_cache::host::medium;
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{self, Probed};

use crate::engine::host::{self, Host};
use crate::engine::{snapshotter, stats};
use crate::vm::vmm;

const LEAST_FREE_BYTES: u64 = 1 << 30;
/// A deep stack, and the fill daemon with a few hundred disks, need this many.
const LEAST_OPEN_FILES: u64 = 4096;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// Whether no check has failed.
    pub healthy: bool,
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// snapblk works, but with less speed or less safety, or not with Firecracker.
    Warning,
    Failed,
}

type Finding = (Verdict, String, Option<String>);

fn fine(detail: impl Into<String>) -> Finding {
    (Verdict::Ok, detail.into(), None)
}

fn warning(detail: impl ToString, remedy: &str) -> Finding {
    (Verdict::Warning, detail.to_string(), Some(remedy.into()))
}

fn failure(detail: impl ToString, remedy: &str) -> Finding {
    (Verdict::Failed, detail.to_string(), Some(remedy.into()))
}

/// `host` is an error if the root or its settings cannot be used, and then only the machine is checked.
pub fn doctor(host: Result<Host>) -> Diagnosis {
    let mut findings = vec![
        ("binaries", binaries()),
        (
            "kvm",
            vmm::kvm().map_or_else(
                |why| warning(why, KVM_REMEDY),
                |()| fine("/dev/kvm is usable"),
            ),
        ),
        ("vmm", vmm()),
        ("fuse", fuse()),
        (
            "io_uring",
            probe::ring().map_or_else(
                |why| warning(why, RING_REMEDY),
                |()| fine("cold reads use a restricted ring"),
            ),
        ),
        (
            "landlock",
            probe::landlock().map_or_else(
                |why| warning(why, LANDLOCK_REMEDY),
                |()| fine("workers can open no file"),
            ),
        ),
        ("seccomp", seccomp()),
        ("limits", limits()),
    ];
    match host {
        Err(error) if error.code == Code::Corrupt => {
            findings.push(("catalog", failure(error, CATALOG_REMEDY)))
        }
        Err(error) => findings.push((
            "root",
            failure(error, "mend that, or choose another root with --root"),
        )),
        Ok(host) => {
            findings.push(("root", fine(host.root().path().display().to_string())));
            let checks = [
                ("catalog", catalog(&host)),
                ("filesystem", filesystem(&host)),
                ("space", space(&host)),
                ("disks", disks(&host)),
            ];
            let broken = |error| {
                failure(
                    error,
                    "check the root's filesystem, and who owns the files in it",
                )
            };
            findings.extend(checks.map(|(name, check)| (name, check.unwrap_or_else(broken))));
            findings.extend(store(&host));
        }
    }
    let checks = Vec::from_iter(
        findings
            .into_iter()
            .map(|(name, (status, detail, remedy))| Check {
                name,
                status,
                detail,
                remedy,
            }),
    );
    Diagnosis {
        healthy: checks.iter().all(|check| check.status != Verdict::Failed),
        checks,
    }
}

const KVM_REMEDY: &str = "Firecracker needs KVM: join the kvm group, or turn on (nested) virtualisation; \"run\" emulates without it";
const CATALOG_REMEDY: &str = "run \"snapblk recover\"";
const RING_REMEDY: &str = "cold reads use threads, which is slower; allow io_uring in the container's profile and in kernel.io_uring_disabled";
const LANDLOCK_REMEDY: &str =
    "workers have only seccomp; boot Linux 5.13 or later with landlock in its lsm= parameter";

fn fuse() -> Finding {
    let remedy =
        "\"mount\" and \"run --suspendable\" need it; load the fuse module, and install fuse3";
    match std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
    {
        Err(error) => warning(format_args!("/dev/fuse does not open ({error})"), remedy),
        Ok(_) if !rustix::process::geteuid().is_root() && vmm::on_path("fusermount3").is_none() => {
            warning("fusermount3 is not on PATH", remedy)
        }
        Ok(_) => fine("disks can be mounted"),
    }
}

fn binaries() -> Finding {
    let version = |name| {
        Result::Ok(
            Command::new(host::sibling(name)?)
                .arg("--version")
                .output()?
                .stdout,
        )
    };
    let ours = concat!("snapblk ", env!("CARGO_PKG_VERSION"));
    match ["snapblk-backend", "snapblk-snapshotter"]
        .into_iter()
        .map(version)
        .collect::<Result<Vec<_>>>()
    {
        Ok(versions)
            if versions
                .iter()
                .all(|said| said.trim_ascii() == ours.as_bytes()) =>
        {
            fine(ours)
        }
        Ok(_) => warning(
            "the three binaries are of different releases",
            "install them together",
        ),
        Err(error) => failure(error, "install snapblk again"),
    }
}

fn vmm() -> Finding {
    let remedy = "install Firecracker 1.16.1 or later, or name it with FIRECRACKER";
    let version = vmm::firecracker_program()
        .and_then(|program| vmm::version::of_program(&program).map_err(|error| error.to_string()));
    match version {
        Err(why) => warning(why, &format!("{remedy}; \"run\" can use QEMU instead")),
        Ok(version) => match vmm::version::check_can_suspend(&version) {
            Err(why) => warning(why, remedy),
            Ok(()) => fine(version),
        },
    }
}

fn seccomp() -> Finding {
    match fs::read_to_string("/proc/self/status") {
        Ok(status) if status.contains("Seccomp_filters:") => {
            fine("workers can make only the system calls that they need")
        }
        _ => warning(
            "the kernel shows no support for filters",
            "use Linux 5.9 or later, with CONFIG_SECCOMP_FILTER",
        ),
    }
}

fn limits() -> Finding {
    match (
        getrlimit(Resource::Nofile).maximum,
        getrlimit(Resource::Fsize).current,
        getrlimit(Resource::As).current,
    ) {
        (_, Some(bytes), _) => failure(
            format!("files may be only {} long", BinaryBytes(bytes)),
            "an overlay is as long as its disk; run \"ulimit -f unlimited\"",
        ),
        (Some(files @ ..LEAST_OPEN_FILES), ..) => warning(
            format!("a process may open only {files} files"),
            "raise the hard limit to 4096 or more (ulimit -Hn, LimitNOFILE)",
        ),
        (.., Some(bytes)) => warning(
            format!("a process may map only {}", BinaryBytes(bytes)),
            "a worker maps its guest's memory and its layers; run \"ulimit -v unlimited\"",
        ),
        _ => fine("open files, file size and address space"),
    }
}

fn catalog(host: &Host) -> Result<Finding> {
    let catalog = &host.catalog;
    let unknown = catalog
        .check_pages()
        .and_then(|()| catalog.check_overlays())
        .and_then(|()| sweep::unknown_layers(catalog));
    Ok(match unknown.map(|unknown| unknown.len()) {
        Err(error) if error.code == Code::Corrupt => failure(error, CATALOG_REMEDY),
        Err(error) => return Err(error),
        Ok(0) => match catalog.check_journal() {
            Ok(()) => fine("it agrees with the layers, and the journal has all of it"),
            Err(error) => warning(
                error,
                "mend that, or \"snapblk recover\" could not rebuild a lost catalog whole",
            ),
        },
        Ok(layers) => failure(
            format!("it has no record of {layers} of the layers"),
            CATALOG_REMEDY,
        ),
    })
}

fn filesystem(host: &Host) -> Result<Finding> {
    let remedy = "put the root on ext4 or XFS, with --root";
    let (file, block) = (
        tempfile::tempfile_in(host.root().run())?,
        Extent::new(Block(256), 1),
    );
    file.write_all_at(&[1; 4096], block.start.offset())?;
    if medium::punch(&file, block).is_err()
        || file.metadata()?.blocks() * 512 >= block.start.offset()
    {
        return Ok(failure(
            "it has no sparse files, or cannot punch holes",
            remedy,
        ));
    }
    // The numbers by which statfs(2) names filesystems.
    Ok(match rustix::fs::fstatfs(&file)?.f_type {
        0xef53 => fine("ext4"),
        0x5846_5342 => fine("XFS"),
        0xf2f5_2010 => fine("F2FS"),
        0x0102_1994 => warning("tmpfs keeps nothing through a reboot", remedy),
        0x6969 | 0xff53_4d42 | 0xfe53_4d42 | 0x00c3_6400 => {
            failure("a network filesystem cannot hold a root", remedy)
        }
        _ => warning(
            "on this kind, only a reboot tells snapblk that unsynced writes were lost, and a remount does not",
            remedy,
        ),
    })
}

fn space(host: &Host) -> Result<Finding> {
    let stats = stats::stats(host, None, None)?
        .host
        .expect("no disk was named");
    let [free, cached, most] =
        [stats.free_bytes, stats.cached_bytes, stats.cache_max_bytes].map(BinaryBytes);
    let detail = format!("{free} free; layers take {cached} of a budget of {most}");
    let remedy = "run \"snapblk gc\" and \"snapblk cache prune\", and push or remove what \"snapblk ls --unpushed\" shows";
    Ok(match () {
        () if stats.free_bytes == 0
            || !host.root().reserve().exists() && stats.free_bytes < 8 << 20 =>
        {
            failure(detail, remedy)
        }
        () if stats.free_bytes < LEAST_FREE_BYTES || stats.cached_bytes > stats.cache_max_bytes => {
            warning(detail, remedy)
        }
        () => fine(detail),
    })
}

fn disks(host: &Host) -> Result<Finding> {
    let stats = stats::stats(host, None, None)?;
    let stalled = stats
        .disks
        .iter()
        .find_map(|disk| Some((&disk.name, disk.server.as_ref()?.stalled.as_ref()?)));
    Ok(
        match (
            stalled,
            stats
                .host
                .map_or((0, 0), |host| (host.owed_disks, host.diverged_disks)),
        ) {
            (Some((disk, why)), _) => failure(
                format!("\"{disk}\" is stalled: {why}"),
                "mend that before its --io-deadline, and the guest goes on",
            ),
            (_, (owed @ 1.., _)) => warning(
                format!("a push is owed for {owed} of them"),
                "run \"snapblk push --owed\"",
            ),
            (_, (_, diverged @ 1..)) => warning(
                format!("{diverged} of them have diverged"),
                "find them with \"snapblk ls\", and revert each",
            ),
            _ => fine(format!("{} served, and none stalled", stats.disks.len())),
        },
    )
}

fn store(host: &Host) -> Vec<(&'static str, Finding)> {
    let probed = match snapshotter::run(host, jobs::Probe) {
        Ok(probed) => probed,
        Err(error) => {
            return vec![(
                "store",
                failure(error, "mend that, or choose another store with --store"),
            )];
        }
    };
    let mut findings = vec![("store", fine(&host.store))];
    match probed {
        Probed::ReadOnly(why) => {
            let remedy = "this host can restore but not push, and only gc's grace period protects its restores";
            findings.push(("conditional_writes", warning(why, remedy)));
        }
        Probed::Writable {
            honours_conditions,
            may_overwrite,
            sorts_lists,
        } => {
            findings.push((
                "conditional_writes",
                conditional_writes(honours_conditions, may_overwrite),
            ));
            findings.push(("list_order", list_order(sorts_lists)));
        }
    }
    findings
}

fn conditional_writes(honours_conditions: bool, may_overwrite: bool) -> Finding {
    match (honours_conditions, may_overwrite) {
        (true, _) => fine("the store refuses to create an object twice"),
        (false, true) => warning(
            "the store ignores If-None-Match",
            "never let two hosts push one name",
        ),
        (false, false) => failure(
            "the store ignores If-None-Match, so pushes are refused",
            "use another, or see allow_overwrites in the manual",
        ),
    }
}

fn list_order(sorts_lists: bool) -> Finding {
    if sorts_lists {
        return fine("the store lists keys in order");
    }
    warning(
        "the store's lists are not sorted, so finding a name's newest generation may take a list of them all",
        "use a bucket that sorts them; the first release of snapblk must not use this one",
    )
}
