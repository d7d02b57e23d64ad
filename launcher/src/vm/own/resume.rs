//! `resume`: loads a disk's suspended VM into the user's own Firecracker.

use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use snapblk_cache::catalog::{self, Entry, Kind};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use super::config::VmConfig;
use super::drives::{MountedDisk, announce_size};
use super::firecracker::OwnFirecracker;
use super::guard;
use super::history::{HistoryFile, KnownVm, Since};
use super::volumes::{self, Candidates};
use crate::engine::host::Host;
use crate::engine::serve::HeadStart;
use crate::engine::stack;
use crate::vm::resume::{self, SavedFiles};
use crate::vm::suspend::History;
use crate::vm::vmm::{HostDevices, VmState};

/// How long a mount may take to hear that a Firecracker which has exited has closed its file.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The vsock socket of a VM that `run` has booted. Its saved state has a path that is long gone.
const VSOCK_OF_RUN: &str = "vsock";

/// Returns the disk once its VM runs.
pub fn resume(host: &Host, disk: &Reference, firecracker: &OwnFirecracker) -> Result<Entry> {
    try_resume(host, disk, firecracker).context(|| format!("cannot resume the VM of \"{disk}\""))
}

fn try_resume(host: &Host, disk: &Reference, firecracker: &OwnFirecracker) -> Result<Entry> {
    let disk = host.get(disk, Kind::Disk)?;
    let history_file = HistoryFile::lock(host, firecracker)?;
    if firecracker.api.state()? != VmState::NotStarted {
        return Err(Code::Busy.error("this Firecracker has a VM already; start a fresh one"));
    }

    let disk = stack::without_stale_vm(host, disk)?;
    let Some(saved) = &disk.record.vm else {
        return Err(Code::NotFound
            .error("the disk has no suspended VM, or has been written to since; boot it instead"));
    };
    for warning in resume::check_host(&saved.platform)? {
        host.warn(warning);
    }
    wait_until_unused(host, &disk)?;
    let volumes = volumes::candidates(host, &disk)?;

    // We cannot hear from this guest, so its head start ends as soon as it is let run.
    let _head_start = HeadStart::begin(host, &disk.record, None)?;
    // A mount of the memory takes the disk's edit lock, so this must come before we do.
    let handover = firecracker.handover(host)?;
    let files = SavedFiles::open(host, &*handover, &disk, saved, None)?;
    if let Some(layer) = files.memory_layer() {
        guard::hold_for_life(firecracker, layer.as_fd())?;
    }

    // Once Firecracker has the disk open, any other resume finds it in use.
    let editing = Lock::edit(host.root(), disk.record.id)?;
    let mounted = wait_until_unused(host, &disk)?;
    let record = stack::with_resumable_vm_only(host, disk.record.id, &editing)?;
    if record.vm.as_ref() != Some(saved) {
        return Err(Code::Busy.error("the disk has just changed; run the command again"));
    }
    load(firecracker, &files, saved)?;
    drop(editing);

    check_drives(host, firecracker, &mounted, &volumes)
        .context(|| "the VM stays paused, and this Firecracker must be ended")?;
    let history = History {
        disk_size_bytes: record.size_bytes,
        ..History::resumed(saved)
    };
    if let Err(error) = history_file.write(&KnownVm::new(firecracker, Since::Resume, history)) {
        host.warn(format_args!(
            "the next suspend will save all memory: {error}"
        ));
    }
    firecracker.api.unpause()?;
    files.speed_up_next_resume(host);
    Ok(Entry { record, ..disk })
}

/// Two VMs on one disk would corrupt it.
fn wait_until_unused(host: &Host, disk: &Entry) -> Result<MountedDisk> {
    let started = Instant::now();
    loop {
        let mounted = MountedDisk::find(host, disk)?;
        if !mounted.is_open {
            return Ok(mounted);
        }
        if started.elapsed() >= CLOSE_TIMEOUT {
            return Err(Code::Busy.error(
                "another process has the disk open, such as the Firecracker that was suspended; \
                 end that, or resume a new disk that is created from the snapshot",
            ));
        }
        thread::sleep(CLOSE_POLL_INTERVAL);
    }
}

/// Loads the VM, and leaves it paused.
fn load(firecracker: &OwnFirecracker, files: &SavedFiles, saved: &catalog::Vm) -> Result<()> {
    let mut devices = HostDevices::default();
    if saved.platform.guest_protocol.is_some() {
        devices.vsock = Some(VSOCK_OF_RUN.into());
    }
    let runs_at_once = false;
    files.load(&firecracker.api, &devices, &saved.platform, runs_at_once)
}

/// Only once the VM is loaded can we see which files its drives are.
fn check_drives(
    host: &Host,
    firecracker: &OwnFirecracker,
    mounted: &MountedDisk,
    volumes: &[Candidates<'_>],
) -> Result<()> {
    let config = VmConfig::of(&firecracker.api)?;
    let mut drives = vec![mounted.drive_in(firecracker, &config)?];
    drives.extend(volumes::check_loaded(host, volumes, firecracker, &config)?);

    // A disk may have grown since the suspend, or before it without the guest having been told.
    for drive in &drives {
        announce_size(firecracker, drive)?;
    }
    Ok(())
}
