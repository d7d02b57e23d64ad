//! A filesystem of a test's own on a loop device, which can lose power or fill up. It takes root.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use rustix::ioctl::{Setter, ioctl, opcode};
use tempfile::TempDir;

use crate::host::Host;
use crate::process::{tool, wait_until};

/// `FS_IOC_SHUTDOWN`, and its flag for stopping without writing the journal out.
const SHUTDOWN: rustix::ioctl::Opcode = opcode::read::<u32>(b'X', 125);
const NO_LOG_FLUSH: u32 = 2;

/// A mounted filesystem, unmounted when dropped.
pub struct Filesystem(TempDir);

impl Filesystem {
    /// `kind` is `ext4` or `xfs`, which needs at least 300 MiB.
    pub fn new(kind: &str, mib: u64) -> Self {
        let filesystem = Self(
            tempfile::Builder::new()
                .prefix("snapblk-fs-")
                .tempdir()
                .expect("there is a temporary folder"),
        );
        let image = filesystem.0.path().join("image");
        File::create(&image)
            .and_then(|file| file.set_len(mib << 20))
            .and_then(|()| fs::create_dir(filesystem.top()))
            .expect("there is room");
        let options: &[&str] = if kind == "ext4" {
            &["-q", "-b", "4096", "-m", "0"]
        } else {
            &["-q"]
        };
        tool(
            Command::new(format!("mkfs.{kind}"))
                .args(options)
                .arg(image),
        );
        filesystem.mount();
        filesystem
    }

    /// A host whose root is on it.
    pub fn host(&self) -> Host {
        Host::with_root(self.top().join("root"))
    }

    /// From now on nothing reaches the device, and every call fails.
    pub fn cut_power(&self) {
        let top = File::open(self.top()).expect("it is mounted");
        // SAFETY: this request reads one 32-bit word of flags, and the descriptor is of our own mount.
        unsafe { ioctl(&top, Setter::<SHUTDOWN, u32>::new(NO_LOG_FLUSH)) }
            .expect("the filesystem can be shut down");
    }

    /// Mounts it again, once nothing has a file open on it. The page cache is gone by then.
    pub fn restore_power(&self) {
        wait_until("the filesystem to be unused", || self.unmount(&[]));
        self.mount();
    }

    /// Takes all the space that is left, until [`Self::make_room`].
    pub fn fill(&self) {
        let mut ballast = File::options()
            .append(true)
            .create(true)
            .open(self.top().join("ballast"))
            .expect("there is an inode");
        for step in [1 << 20, 4096, 4096] {
            while ballast.write_all(&vec![1; step]).is_ok() {}
            rustix::fs::syncfs(&ballast).expect("what was accepted can be written");
        }
    }

    /// Gives back the space that [`Self::fill`] took.
    pub fn make_room(&self) {
        fs::remove_file(self.top().join("ballast")).expect("it was filled");
    }

    fn top(&self) -> PathBuf {
        self.0.path().join("top")
    }

    fn mount(&self) {
        tool(
            Command::new("mount")
                .args(["-o", "loop"])
                .arg(self.0.path().join("image"))
                .arg(self.top()),
        );
    }

    fn unmount(&self, options: &[&str]) -> bool {
        Command::new("umount")
            .args(options)
            .arg(self.top())
            .output()
            .is_ok_and(|output| output.status.success())
    }
}

impl Drop for Filesystem {
    fn drop(&mut self) {
        self.unmount(&["--lazy"]);
    }
}
