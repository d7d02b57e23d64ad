//! The guest's side of a freeze: holds its filesystems clean and still for as long as a stream is open.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use snapblk_cache::{Code, Context, Result};

use super::protocol::Frame;
use super::sender::FrameSender;
use super::streams::Stream;
use crate::sys;

/// A command that has been stopped, and not killed, keeps the guest frozen for no longer than this.
const MAX_FROZEN_TIME: Duration = Duration::from_secs(60);

/// Freezes that overlap share one, since nothing can be written between their starts.
#[derive(Default)]
pub struct Freezer {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    holders: usize,
    frozen: Vec<FrozenFilesystem>,
}

impl Freezer {
    pub fn serve(&self, stream: Stream) {
        let Stream { mut reader, writer } = stream;
        let client = FrameSender::new(writer);
        if let Err(error) = self.hold() {
            return client.end_with(&Frame::Failed(error.message));
        }

        // Sending can wait for ever too, so it is no job for the thread that must thaw.
        let (asked_to_thaw, request) = mpsc::channel();
        let sender = client.clone();
        let _ = thread::Builder::new().spawn(move || {
            sender.send(&Frame::Frozen);
            if let Ok(Frame::Thaw) = Frame::read(&mut reader) {
                // The time may have run out.
                let _ = asked_to_thaw.send(());
            }
        });
        let was_asked = request.recv_timeout(MAX_FROZEN_TIME).is_ok();

        self.release();
        if was_asked {
            client.end_with(&Frame::Thawed);
        } else {
            client.end_with(&Frame::Failed("the guest has thawed by itself".into()));
        }
    }

    fn hold(&self) -> Result<()> {
        let mut state = self.state();
        if state.holders == 0 {
            state.frozen = freeze_all()?;
        }
        state.holders += 1;
        Ok(())
    }

    fn release(&self) {
        let mut state = self.state();
        state.holders -= 1;
        if state.holders == 0 {
            state.frozen.clear();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics")
    }
}

/// It thaws when this is dropped.
struct FrozenFilesystem {
    folder: File,
}

impl Drop for FrozenFilesystem {
    fn drop(&mut self) {
        // A program in the guest may have thawed it already.
        let _ = sys::thaw_filesystem(&self.folder);
    }
}

fn freeze_all() -> Result<Vec<FrozenFilesystem>> {
    // This writes most of the data while programs still run, and reaches what lies on a loop device.
    rustix::fs::sync();

    let mounts = fs::read("/proc/self/mounts").context(|| "cannot list the guest's mounts")?;
    let mut frozen = Vec::new();
    for (drive, paths) in writable_drive_mounts(&mounts) {
        let filesystem = freeze(&drive, &paths);
        frozen.extend(filesystem.context(|| format!("cannot freeze {}", paths[0].display()))?);
    }
    Ok(frozen)
}

/// Returns `None` if a program has frozen it already, or if it is of a kind that can only be synced.
fn freeze(drive: &Path, paths: &[PathBuf]) -> Result<Option<FrozenFilesystem>> {
    let device = fs::metadata(drive)?.rdev();
    let leads_to_drive = |path: &&PathBuf| {
        fs::metadata(path).is_ok_and(|found| found.is_dir() && found.dev() == device)
    };
    let Some(path) = paths.iter().find(leads_to_drive) else {
        return Err(Code::Failed
            .error("it is not of a kind that snapblk can freeze, or another mount covers it"));
    };
    let folder = File::open(path)?;
    match sys::freeze_filesystem(&folder) {
        Ok(()) => Ok(Some(FrozenFilesystem { folder })),
        Err(Errno::BUSY | Errno::OPNOTSUPP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Where each of the VM's drives is mounted for writing, from the text of `/proc/self/mounts`.
fn writable_drive_mounts(mounts: &[u8]) -> BTreeMap<PathBuf, Vec<PathBuf>> {
    let mut drives: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for line in mounts.split(|&byte| byte == b'\n') {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        if let [device, path, _kind, options, ..] = fields[..]
            && device.starts_with(b"/dev/vd")
            && options.starts_with(b"rw")
        {
            let paths = drives.entry(unescape(device)).or_default();
            paths.push(unescape(path));
        }
    }
    drives
}

/// The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut escaped: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        escaped = match escaped {
            [] => return OsString::from_vec(path).into(),
            [b'\\', high, middle, low, rest @ ..] => {
                path.push((high & 3) << 6 | (middle & 7) << 3 | (low & 7));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
        };
    }
}
