//! What tells this host, this boot and this root from all others, and the clock that counts from that boot.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::time::ClockId;

use crate::host::root::Root;
use crate::model::id::{HolderId, RecordId};
use crate::model::lease::{Holder, Length, Uptime};

/// The file with a UUID that is new at each boot.
pub const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";

/// The host's name, for people.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The time now. Unlike an `Instant`, it counts the time in which the host was suspended.
#[inline]
pub fn uptime() -> Uptime {
    let now = rustix::time::clock_gettime(ClockId::Boottime);
    Duration::try_from(now).unwrap_or(Duration::MAX)
}

/// A new holder of a lease in this root. It has no heartbeat yet.
pub fn new_holder(root: &Root, disk: Option<RecordId>, length: Length) -> io::Result<Holder> {
    let boot = fs::read_to_string(BOOT_ID_PATH)?;
    let folder = fs::metadata(root.path())?;
    Ok(Holder {
        id: HolderId::random(),
        host: host_name(),
        root: root.path().display().to_string(),
        place: format!("{}/{}/{}", boot.trim(), folder.dev(), folder.ino()),
        disk,
        length,
        member: None,
    })
}
