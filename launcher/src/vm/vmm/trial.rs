//! A Firecracker that runs a throwaway copy of a suspended VM for a few seconds.
//!
//! Empty files stand in for its disk and its volumes, and a VM with a network gets a namespace in which
//! its devices lead nowhere. Its other drives are read-only, or it could not have been suspended.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use snapblk_cache::ipc::socket;
use snapblk_cache::{Code, Context, Result};

use super::api::{Api, HostDevices};
use super::drives::Drive;
use super::process::VmmProcess;
use super::scratch::{Scratch, VmFile};
use super::{probe, vsock};

/// As root of a new user namespace, Firecracker may create its tap devices in a new network namespace.
const UNSHARE_FLAGS: [&str; 2] = ["-r", "-n"];
/// The guest is not trusted to answer. The VM's death ends every wait for it.
const LIFETIME: Duration = Duration::from_secs(10);
const START_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Dropping this kills the VM.
pub struct TrialVm<'a> {
    scratch: &'a Scratch,
    _vmm: VmmProcess,
}

impl<'a> TrialVm<'a> {
    /// Runs the VM whose state and memory lie in `scratch`. `drive_sizes` has the disk's size first.
    pub fn resume(scratch: &'a Scratch, drive_sizes: &[u64], has_network: bool) -> Result<Self> {
        let volume_count = drive_sizes.len() - 1;
        for (drive, &size_bytes) in Drive::all(volume_count).zip(drive_sizes) {
            File::create_new(scratch.path(VmFile::Drive(drive)))?.set_len(size_bytes)?;
        }

        let mut command = firecracker_command(has_network)?;
        // From another user namespace, our descriptors are out of reach. So each path that Firecracker
        // gets leads through its standard input.
        command
            .arg("--api-sock")
            .arg(VmFile::FirecrackerApi.path_in_vmm())
            .stdin(scratch.open_folder()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let (sender, exited) = mpsc::channel();
        let vmm = VmmProcess::spawn(command, move || sender.send(()).unwrap_or_default())?;
        vmm.make_expendable(LIFETIME)?;

        let api_socket = scratch.path(VmFile::FirecrackerApi);
        wait_until_listening(Path::new(&api_socket), &exited)?;
        let api = Api::new(api_socket);
        let devices = HostDevices {
            vsock: Some(VmFile::Vsock.path_in_vmm()),
            networks: Vec::new(),
        };
        let runs_at_once = true;
        api.load(
            &VmFile::State.path_in_vmm(),
            &VmFile::Memory.path_in_vmm(),
            &devices,
            runs_at_once,
        )?;
        Ok(Self { scratch, _vmm: vmm })
    }

    /// Connects to the guest's init.
    pub fn connect_to_guest(&self) -> io::Result<UnixStream> {
        vsock::connect_to_guest(Path::new(&self.scratch.path(VmFile::Vsock)))
    }
}

fn wait_until_listening(api_socket: &Path, exited: &Receiver<()>) -> Result<()> {
    while socket::connect(api_socket)?.is_none() {
        if exited.recv_timeout(START_POLL_INTERVAL).is_ok() {
            return Err(Code::Failed.error("a second Firecracker does not start"));
        }
    }
    Ok(())
}

fn firecracker_command(has_network: bool) -> Result<Command> {
    let firecracker = probe::firecracker()?;
    if !has_network {
        return Ok(Command::new(firecracker));
    }

    // Without this check, a refusal would look like a Firecracker that is slow to start.
    let check = Command::new("unshare")
        .args(UNSHARE_FLAGS)
        .arg("true")
        .output()
        .context(|| "the VM has a network, and \"unshare\" cannot be run to cut it off")?;
    if !check.status.success() {
        return Err(Code::Unsupported.error(
            "the VM has a network, and this host allows no user namespace in which to cut it off",
        ));
    }

    let mut command = Command::new("unshare");
    command.args(UNSHARE_FLAGS).arg(firecracker);
    Ok(command)
}
