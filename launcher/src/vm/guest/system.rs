//! Makes the disk the guest's root, and leaves it clean afterwards.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::UNIX_EPOCH;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_move, mount_remount, unmount};
use rustix::time::{ClockId, Timespec};
use snapblk_cache::{Code, Context, Result};

use super::protocol::Greeting;

/// Brings up to date what a guest cannot know after a boot, or has wrong after a resume.
pub fn adjust(
    Greeting {
        hostname,
        now,
        seed,
        ..
    }: &Greeting,
) -> Result<()> {
    if let Ok(Ok(now)) = now.duration_since(UNIX_EPOCH).map(Timespec::try_from) {
        rustix::time::clock_settime(ClockId::Realtime, now)?;
    }
    // A kernel that has gathered no entropy yet refuses, and has none to share with a fork either.
    let _ = crate::sys::reseed(seed);
    Ok(rustix::system::sethostname(
        &hostname.as_bytes()[..hostname.len().min(64)],
    )?)
}

pub fn enter() -> Result<()> {
    if fs::metadata("/disk")?.dev() == fs::metadata("/")?.dev() {
        let cause = if fs::exists("/dev/vda")? {
            "the disk holds no ext4 filesystem"
        } else {
            "the kernel has no virtio block driver"
        };
        return Err(Code::Failed.error(cause));
    }
    mount_remount("/disk", MountFlags::empty(), "")
        .context(|| "cannot mount the disk for writing")?;
    switch_root().context(|| "cannot make the disk the root")
}

fn switch_root() -> io::Result<()> {
    for folder in ["/dev", "/proc", "/sys"] {
        fs::create_dir_all(format!("/disk{folder}"))?;
        mount_move(folder, format!("/disk{folder}"))?;
    }
    std::env::set_current_dir("/disk")?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;
    std::env::set_current_dir("/")?;
    for (kind, folder, options) in [
        ("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", c"mode=1777"),
    ] {
        fs::create_dir(folder)?;
        mount(kind, folder, kind, MountFlags::NOSUID, options)?;
    }
    let links = [
        ("fd", "fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ];
    links.iter().try_for_each(|(name, target)| {
        symlink(format!("/proc/self/{target}"), format!("/dev/{name}"))
    })
}

/// Remounting read-only empties the journal and flushes the disk, as unmounting would.
pub fn leave() -> io::Result<()> {
    rustix::fs::sync();
    if mount_remount("/", MountFlags::RDONLY, "").is_ok() {
        return Ok(());
    }
    // Something that the command mounted, such as a loop device, still has a file open for writing.
    let mounts = fs::read_to_string("/proc/mounts")?;
    for folder in mounts
        .lines()
        .rev()
        .filter_map(|line| line.split(' ').nth(1))
        .filter(|&folder| folder != "/")
    {
        let _ = unmount(folder, UnmountFlags::empty());
    }
    Ok(mount_remount("/", MountFlags::RDONLY, "")?)
}
