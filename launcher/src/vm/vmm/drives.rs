//! A VM's drives: how the VMM reaches its disk and its volumes, and which others a suspendable VM may have.

use std::path::PathBuf;

use serde_json::Value;
use snapblk_cache::{Code, Error, Result};

/// A drive that a backend of ours serves.
///
/// A suspended VM's state has each drive's ID and file, so those must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drive {
    Disk,
    /// The volume with this index.
    Volume(usize),
}

impl Drive {
    /// The drives of a VM with so many volumes, in the order in which its guest finds them.
    pub fn all(volume_count: usize) -> impl Iterator<Item = Self> {
        [Self::Disk]
            .into_iter()
            .chain((0..volume_count).map(Self::Volume))
    }

    /// Its ID in Firecracker.
    pub fn id(self) -> String {
        match self {
            Self::Disk => "snapblk".into(),
            Self::Volume(index) => format!("snapblk_volume_{}", index + 1),
        }
    }

    /// The name of its socket or its file in the VM's scratch folder.
    pub fn file_name(self) -> String {
        match self {
            Self::Disk => "disk".into(),
            Self::Volume(index) => format!("volume-{}", index + 1),
        }
    }

    /// The path at which the Firecracker of a suspendable VM opens it.
    ///
    /// This is the same for every VM. It leads to a different file in each, since the VM's scratch
    /// folder is the VMM's standard input.
    pub fn file(self) -> String {
        path_through_stdin(&self.file_name())
    }
}

/// The path of a file in the folder that a VMM has as its standard input.
pub(super) fn path_through_stdin(file_name: &str) -> String {
    format!("/proc/self/fd/0/{file_name}")
}

/// Where a VMM expects a backend to offer a drive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskEndpoint {
    /// A file, which the backend mounts.
    File { path: PathBuf },
    /// A vhost-user socket, on which the backend listens.
    Socket {
        path: PathBuf,
        /// The API socket through which Firecracker is told when the drive grows, and the drive's ID.
        firecracker: Option<(PathBuf, String)>,
    },
}

/// Refuses a VM that can write to any drive or pmem device but its disk and its volumes.
///
/// A snapshot has the memory that caches such a device, and not the device. So every fork would
/// write to one file, each as if nobody else had.
///
/// `config` is Firecracker's configuration, as its file or `GET /vm/config` has it.
pub fn check_only_ours_are_writable(config: &Value, volume_count: usize) -> Result<()> {
    for drive in as_list(&config["drives"]) {
        // A later drive with the same ID replaces an earlier one, so the ID alone proves nothing.
        let is_ours = Drive::all(volume_count)
            .any(|ours| drive["drive_id"] == ours.id() && drive["path_on_host"] == ours.file());
        if !is_ours && drive["is_read_only"] != true {
            return Err(writable_error("drive", &drive["drive_id"], "is_read_only"));
        }
    }
    for device in as_list(&config["pmem"]) {
        if device["read_only"] != true {
            return Err(writable_error("pmem device", &device["id"], "read_only"));
        }
    }
    Ok(())
}

fn as_list(devices: &Value) -> &[Value] {
    devices.as_array().map_or(&[], Vec::as_slice)
}

fn writable_error(kind: &str, id: &Value, setting: &str) -> Error {
    Code::Unsupported.error(format!(
        "the VM can write to its {kind} {id}, which a suspend does not save, so a resume or a fork \
         could corrupt that {kind}; in --vm-config, either give it \"{setting}\": true or leave \
         it out and use --volume, and boot the VM again"
    ))
}
