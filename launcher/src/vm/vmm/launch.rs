//! How to start a VMM, in the terms that Firecracker and QEMU have in common.

use std::path::PathBuf;

use super::api::{Api, HostDevices};

pub struct Launch {
    pub program: PathBuf,
    /// The arguments that make the VMM boot a guest. A resume leaves them out.
    pub boot_arguments: Vec<String>,
    /// The socket that the VMM connects to, on behalf of the guest's init.
    pub guest_socket: String,
    /// Says which VMM this is, for the user.
    pub description: String,
    /// Only Firecracker has one.
    pub api: Option<Api>,
    /// What Firecracker is told when it resumes a VM.
    pub host_devices: HostDevices,
}
