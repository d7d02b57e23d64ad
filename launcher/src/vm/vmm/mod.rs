//! The VM of one `run`: which VMM it gets, with which kernel, and the files that it needs.

mod api;
mod console_log;
mod discard;
mod drives;
mod firecracker;
mod initramfs;
mod kernel;
mod launch;
mod machine;
mod packages;
pub mod probe;
mod process;
mod qemu;
pub mod savable;
mod scratch;
mod trial;
pub mod version;
mod vsock;

use std::fs;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::{Code, Context, Error, Result};

pub use self::api::{Api, HostDevices, VmState};
use self::console_log::ConsoleLog;
pub use self::drives::{DiskEndpoint, Drive};
use self::launch::Launch;
pub use self::machine::{Machine, VmmKind, VolumeRequest};
use self::packages::Packages;
pub use self::process::VmmProcess;
pub use self::scratch::{Scratch, VmFile};
pub use self::trial::TrialVm;
use crate::engine::host::Host;

/// A VM for which a VMM has been chosen. Its files are deleted when this is dropped.
pub struct Vm {
    scratch: Scratch,
    launch: Launch,
    console_log: ConsoleLog,
    kind: VmmKind,
    /// What keeps Firecracker from running on this host, if anything does.
    why_not_firecracker: Option<String>,
    is_suspendable: bool,
}

impl Vm {
    /// Chooses the VMM, and refuses what it cannot do. Nothing is started yet.
    pub fn new(host: &Host, machine: &Machine) -> Result<Self> {
        let kvm = probe::kvm();
        let firecracker = probe::firecracker();
        let why_not_firecracker = match (&kvm, &firecracker) {
            (Err(why), _) | (_, Err(why)) => Some(why.message.clone()),
            _ => None,
        };
        let kind = match machine.vmm {
            Some(kind) => kind,
            None if why_not_firecracker.is_none() => VmmKind::Firecracker,
            None => VmmKind::Qemu,
        };

        let scratch = Scratch::new(host.root())?;
        let launch = match kind {
            VmmKind::Firecracker => firecracker::launch(firecracker?, machine, &scratch)?,
            VmmKind::Qemu => {
                let why = why_not_firecracker.as_deref();
                launch_qemu(machine, &scratch, kvm.is_ok(), why)?
            }
        };
        Ok(Self {
            scratch,
            launch,
            console_log: ConsoleLog::start()?,
            kind,
            why_not_firecracker,
            is_suspendable: machine.is_suspendable,
        })
    }

    /// A VM that is resumed gets its settings from its saved state, and is always suspendable.
    pub fn prepare_resume(&mut self) -> Result<()> {
        if self.launch.api.is_none() {
            return Err(cannot_suspend_on_qemu(self.why_not_firecracker.as_deref()));
        }
        self.is_suspendable = true;
        Ok(())
    }

    /// Puts a kernel and an initramfs in place.
    pub fn prepare_boot(&self, host: &Host, machine: &Machine) -> Result<()> {
        let packages = Packages::new(host);
        let image = match &machine.kernel {
            Some(path) => fs::canonicalize(path)
                .context(|| format!("cannot use the kernel {}", path.display()))?,
            None => packages.kernel()?,
        };
        let modules = kernel::modules_of(&image);
        let busybox = packages.busybox()?;

        let target = PathBuf::from(self.path(VmFile::Kernel));
        match self.kind {
            VmmKind::Firecracker => {
                // We write nothing beside a kernel that is the user's.
                let may_cache = machine.kernel.is_none();
                kernel::place_uncompressed(&image, &target, &busybox, may_cache)?;
            }
            VmmKind::Qemu => std::os::unix::fs::symlink(image, target)?,
        }

        let target = PathBuf::from(self.path(VmFile::Initramfs));
        initramfs::write(&target, &busybox, modules.as_deref(), self.kind)
            .context(|| "cannot build the initramfs")
    }

    /// Says which VMM runs it, for the user.
    pub fn description(&self) -> &str {
        &self.launch.description
    }

    /// The API through which it is suspended and resumed, if it is suspendable.
    pub fn api(&self) -> Option<&Api> {
        if self.is_suspendable {
            self.launch.api.as_ref()
        } else {
            None
        }
    }

    pub fn host_devices(&self) -> &HostDevices {
        &self.launch.host_devices
    }

    /// Returns a function that connects to the init of a guest that was suspended or resumed.
    pub fn guest_connector(&self) -> impl FnOnce() -> io::Result<UnixStream> + Send + use<> {
        let path = self.launch.host_devices.vsock.clone();
        move || {
            let path = path.ok_or(io::ErrorKind::Unsupported)?;
            vsock::connect_to_guest(Path::new(&path))
        }
    }

    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    fn path(&self, file: VmFile) -> String {
        self.scratch.path(file)
    }

    /// The path of the API socket, if the VMM is Firecracker.
    fn firecracker_api(&self) -> Option<String> {
        (self.kind == VmmKind::Firecracker).then(|| self.path(VmFile::FirecrackerApi))
    }

    /// Where the VMM will look for a drive, which depends on whether the VM boots or resumes.
    pub fn endpoint(&self, drive: Drive, resumes: bool) -> DiskEndpoint {
        let path = self.path(VmFile::Drive(drive)).into();
        if self.is_suspendable || resumes {
            return DiskEndpoint::File { path };
        }
        DiskEndpoint::Socket {
            path,
            firecracker: self
                .firecracker_api()
                .map(|socket| (socket.into(), drive.id())),
        }
    }

    /// Listens for the first connection of the guest's init.
    pub fn listen(&self) -> Result<Socket> {
        Socket::bind(Path::new(&self.launch.guest_socket))
    }

    /// Starts the VMM, which boots the guest. Another thread calls `on_exit` when the VMM exits.
    pub fn boot(&self, on_exit: impl FnOnce() + Send + 'static) -> Result<VmmProcess> {
        let mut command = self.command()?;
        command.args(&self.launch.boot_arguments);
        VmmProcess::spawn(command, on_exit)
    }

    /// Starts a VMM that waits for [`Api::load`]. Another thread calls `on_exit` when it exits.
    pub fn start_empty(&self, on_exit: impl FnOnce() + Send + 'static) -> Result<VmmProcess> {
        VmmProcess::spawn(self.command()?, on_exit)
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(&self.launch.program);
        if let Some(socket) = self.firecracker_api() {
            command.arg("--api-sock").arg(socket);
        }

        command.stdout(self.console_log.writer()?);
        command.stderr(self.console_log.writer()?);
        if self.is_suspendable {
            // The VMM finds its drives through its standard input. `Drive::file` says why.
            command.stdin(self.scratch.open_folder()?);
        } else {
            command.stdin(Stdio::null());
        }
        Ok(command)
    }

    /// An error that adds to `what` the reason that the VMM or the guest's kernel has printed.
    pub fn failure(&self, what: &str) -> Error {
        Code::Failed.error(self.console_log.explain(what))
    }
}

fn launch_qemu(
    machine: &Machine,
    scratch: &Scratch,
    has_kvm: bool,
    why_not_firecracker: Option<&str>,
) -> Result<Launch> {
    if machine.is_suspendable {
        return Err(cannot_suspend_on_qemu(why_not_firecracker));
    }
    if machine.config.is_some() {
        return Err(needs_firecracker("--vm-config", why_not_firecracker));
    }

    let mut launch = qemu::launch(machine, scratch, has_kvm)?;
    // A user who did not ask for QEMU is told why they get it.
    if machine.vmm.is_none()
        && let Some(why) = why_not_firecracker
    {
        launch.description = format!("{}, since {why}", launch.description);
    }
    Ok(launch)
}

fn cannot_suspend_on_qemu(why_not_firecracker: Option<&str>) -> Error {
    needs_firecracker("suspending or resuming a VM", why_not_firecracker)
}

fn needs_firecracker(feature: &str, why_not_firecracker: Option<&str>) -> Error {
    let why = why_not_firecracker.unwrap_or("--vmm qemu was given");
    Code::Usage.error(format!(
        "{feature} is for Firecracker only, but this VM would run on QEMU, since {why}"
    ))
}
