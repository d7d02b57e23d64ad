//! Checks what snapblk needs of the machine: its own binaries, Firecracker, and the kernel.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use indicatif::BinaryBytes;
use rustix::process::{Resource, getrlimit};
use snapblk_cache::Result;
use snapblk_cache::host::root::Root;

use super::check::{Check, Finding};
use crate::engine::host;
use crate::vm::vmm::{Drive, Scratch, VmFile, probe, version};

/// A deep stack, and the fill daemon with a few hundred disks, need this many.
const MIN_OPEN_FILES: u64 = 4096;

/// `root` is `None` if it cannot be opened.
pub fn checks(root: Option<&Root>) -> Vec<Check> {
    vec![
        binaries().named("binaries"),
        kvm().named("kvm"),
        firecracker().named("vmm"),
        fuse(root).named("fuse"),
        io_uring().named("io_uring"),
        landlock().named("landlock"),
        seccomp().named("seccomp"),
        limits().named("limits"),
    ]
}

fn binaries() -> Finding {
    let ours = concat!("snapblk ", env!("CARGO_PKG_VERSION"));
    let mut all_match = true;
    for name in ["snapblk-backend", "snapblk-snapshotter"] {
        match version_of_sibling(name) {
            Ok(version) => all_match &= version.trim_ascii() == ours.as_bytes(),
            Err(error) => return Finding::failed(error, "install snapblk again"),
        }
    }
    if !all_match {
        return Finding::warning(
            "snapblk, snapblk-backend and snapblk-snapshotter are from different releases",
            "install all three from the same release",
        );
    }
    Finding::ok(ours)
}

fn version_of_sibling(name: &str) -> Result<Vec<u8>> {
    let output = Command::new(host::sibling_binary(name)?)
        .arg("--version")
        .output()?;
    Ok(output.stdout)
}

fn kvm() -> Finding {
    match probe::kvm() {
        Ok(()) => Finding::ok("/dev/kvm is usable"),
        Err(error) => Finding::warning(
            error,
            "Firecracker needs KVM, so join the kvm group, or turn on (nested) virtualisation; \
             until then, \"snapblk run\" emulates its VMs with QEMU, which is slow",
        ),
    }
}

fn firecracker() -> Finding {
    let remedy = "install Firecracker 1.16.1 or later, or set the variable FIRECRACKER to its path";
    let version = match firecracker_version() {
        Ok(version) => version,
        Err(error) => {
            let remedy = format!("{remedy}; until then, \"snapblk run\" can use QEMU");
            return Finding::warning(error, &remedy);
        }
    };
    match version::check_can_suspend(&version) {
        Ok(()) => Finding::ok(version),
        Err(error) => Finding::warning(error, remedy),
    }
}

fn firecracker_version() -> Result<String> {
    version::of_program(&probe::firecracker()?)
}

fn fuse(root: Option<&Root>) -> Finding {
    let remedy = "load the kernel's fuse module and install fuse3, \
                  if you need \"snapblk mount\" or \"snapblk run --suspendable\"";
    if let Err(error) = File::options().read(true).write(true).open("/dev/fuse") {
        return Finding::warning(format!("/dev/fuse cannot be opened ({error})"), remedy);
    }
    // Only the superuser can mount without this helper.
    if !rustix::process::geteuid().is_root() && probe::find_on_path("fusermount3").is_none() {
        return Finding::warning("fusermount3 is not on PATH", remedy);
    }

    let Some(scratch) = root.and_then(|root| Scratch::new(root).ok()) else {
        // The root's own checks say what is wrong with it.
        return Finding::ok("FUSE is installed, but no mount could be tried in the root");
    };
    // A security module decides by the path, so this is where `run --suspendable` mounts.
    let path = scratch.path(VmFile::Drive(Drive::Disk));
    match snapblk_backend::probe::mount(Path::new(&path)) {
        Ok(()) => Finding::ok("disks can be mounted as files"),
        Err(error) => Finding::warning(
            error,
            "if AppArmor confines fusermount3, allow it to mount on files under the root, in \
             /etc/apparmor.d/local/fusermount3; in a container, allow the mount system call; until \
             then, \"snapblk mount\" and \"snapblk run --suspendable\" may fail",
        ),
    }
}

fn io_uring() -> Finding {
    match snapblk_backend::probe::ring() {
        Ok(()) => Finding::ok("blocks that are not in memory are read through io_uring"),
        Err(why) => Finding::warning(
            why,
            "allow io_uring in the sysctl kernel.io_uring_disabled and in any container's seccomp \
             profile; until then, threads read the blocks that are not in memory, which is slower",
        ),
    }
}

fn landlock() -> Finding {
    match snapblk_backend::probe::landlock() {
        Ok(()) => Finding::ok("the processes that handle a guest's I/O cannot open files"),
        Err(why) => Finding::warning(
            why,
            "boot Linux 5.13 or later with landlock in its lsm= parameter; \
             until then, only seccomp confines the processes that handle a guest's I/O",
        ),
    }
}

fn seccomp() -> Finding {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    if !status.contains("Seccomp_filters:") {
        return Finding::warning(
            "the kernel shows no support for seccomp filters",
            "use Linux 5.9 or later, built with CONFIG_SECCOMP_FILTER",
        );
    }
    Finding::ok("the processes that handle a guest's I/O can make only the system calls they need")
}

fn limits() -> Finding {
    if let Some(bytes) = getrlimit(Resource::Fsize).current {
        return Finding::failed(
            format!("the size of a file is limited to {}", BinaryBytes(bytes)),
            "run \"ulimit -f unlimited\", since each disk has a sparse file of its full size",
        );
    }
    // Our servers raise their own soft limit, so only the hard one matters.
    if let Some(files) = getrlimit(Resource::Nofile).maximum
        && files < MIN_OPEN_FILES
    {
        let remedy = format!(
            "raise the hard limit to {MIN_OPEN_FILES} or more, \
             with \"ulimit -Hn\" or systemd's LimitNOFILE"
        );
        return Finding::warning(format!("a process may open only {files} files"), &remedy);
    }
    if let Some(bytes) = getrlimit(Resource::As).current {
        return Finding::warning(
            format!("a process may map only {} of memory", BinaryBytes(bytes)),
            "run \"ulimit -v unlimited\", since serving a disk maps its data and its guest's memory",
        );
    }
    Finding::ok("the limits on open files, file size and address space are high enough")
}
