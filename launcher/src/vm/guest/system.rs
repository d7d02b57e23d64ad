//! What init does to the guest's system: sets its clock and name, and enters and leaves its disk.

use std::ffi::CStr;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chroot, symlink};
use std::time::UNIX_EPOCH;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_move, mount_remount, unmount};
use rustix::time::{ClockId, Timespec};
use snapblk_cache::{Code, Context, Result};

use super::protocol::{DiskFacts, Greeting};
use super::volumes::MountedVolumes;
use super::{container, growth, hosts};
use crate::sys;

/// Where `init.sh` has mounted the disk, read-only.
const DISK_MOUNT: &str = "/disk";
/// Linux refuses a longer hostname.
const MAX_HOSTNAME_BYTES: usize = 64;

/// Sets what a guest cannot know after a boot, and has wrong after a resume.
pub fn apply_greeting(greeting: &Greeting) -> Result<()> {
    if let Ok(since_epoch) = greeting.now.duration_since(UNIX_EPOCH)
        && let Ok(now) = Timespec::try_from(since_epoch)
    {
        rustix::time::clock_settime(ClockId::Realtime, now)?;
    }

    // A kernel that has gathered no entropy yet refuses, but then has none to share with a fork.
    let _ = sys::reseed(&greeting.seed);

    let hostname = greeting.hostname.as_bytes();
    let length = hostname.len().min(MAX_HOSTNAME_BYTES);
    rustix::system::sethostname(&hostname[..length])?;
    warn_on_failure("update /etc/hosts", hosts::write_own_name());
    Ok(())
}

/// Makes the disk writable, and the root of this process and of all that it starts.
pub fn enter_disk(disk: &DiskFacts) -> Result<()> {
    let is_mounted = fs::metadata(DISK_MOUNT)?.dev() != fs::metadata("/")?.dev();
    if !is_mounted {
        let cause = if fs::exists("/dev/vda")? {
            "the disk holds no ext4 filesystem"
        } else {
            "the kernel has no virtio block driver"
        };
        return Err(Code::Failed.error(cause));
    }

    mount_remount(DISK_MOUNT, MountFlags::empty(), "")
        .context(|| "cannot mount the disk for writing")?;
    switch_root().context(|| "cannot make the disk the root")?;

    warn_on_failure("set a container's limits", container::imitate());
    if let Some(data_end) = disk.data_end {
        warn_on_failure("grow the filesystem", growth::grow_root(data_end));
    }
    warn_on_failure("set up /etc/hosts", hosts::mount_copies(disk.is_container));
    Ok(())
}

/// For a step that most commands can do without. The warning goes to the guest's console.
fn warn_on_failure(step: &str, result: io::Result<()>) {
    if let Err(error) = result {
        eprintln!("snapblk: cannot {step}: {error}");
    }
}

fn switch_root() -> io::Result<()> {
    for folder in ["/dev", "/proc", "/sys"] {
        let target = format!("{DISK_MOUNT}{folder}");
        fs::create_dir_all(&target)?;
        mount_move(folder, &target)?;
    }

    std::env::set_current_dir(DISK_MOUNT)?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")?;

    // Programs expect these in /dev, and devtmpfs does not make them.
    mount_new("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "/dev/shm", c"mode=1777")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    symlink("/proc/self/fd/0", "/dev/stdin")?;
    symlink("/proc/self/fd/1", "/dev/stdout")?;
    symlink("/proc/self/fd/2", "/dev/stderr")
}

fn mount_new(filesystem: &str, folder: &str, options: &CStr) -> io::Result<()> {
    fs::create_dir(folder)?;
    mount(filesystem, folder, filesystem, MountFlags::NOSUID, options)?;
    Ok(())
}

/// Remounts the disk and the volumes read-only, which empties each journal and flushes it, as
/// unmounting would.
pub fn leave_disks_clean(volumes: &MountedVolumes) -> io::Result<()> {
    let remount_all = || {
        // A volume that cannot be cleaned must not keep the disk from it.
        let of_volumes = volumes.remount_read_only();
        mount_remount("/", MountFlags::RDONLY, "")?;
        of_volumes
    };

    rustix::fs::sync();
    if remount_all().is_ok() {
        return Ok(());
    }

    // Something that the command mounted, such as a loop device, still has a file open for writing.
    let mounts = fs::read_to_string("/proc/mounts")?;
    for line in mounts.lines().rev() {
        if let Some(folder) = line.split(' ').nth(1)
            && folder != "/"
        {
            // Only the remount below can tell whether a mount that stays is in the way.
            let _ = unmount(folder, UnmountFlags::empty());
        }
    }
    remount_all()?;
    Ok(())
}
