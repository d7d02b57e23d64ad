//! The VM of one `run`: which VMM, with which kernel, and the files and sockets that it needs.

mod drives;
mod firecracker;
mod initramfs;
mod kernel;
mod packages;

mod api;
mod qemu;
mod scratch;
pub mod version;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::{Code, Context, Error, Result};

pub use self::firecracker::program as firecracker_program;
use self::packages::Packages;
use self::scratch::Scratch;

pub use self::api::Api;
use crate::engine::host::Host;
use crate::sys;

/// The disk's socket, or its file.
const DISK: &str = "disk";
const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const CONSOLE: &str = "console";
const SUSPENDING: &str = "suspending and resuming";
/// How much of the console an error shows.
const CONSOLE_LINES: usize = 12;
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_POLL: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmmKind {
    Firecracker,
    Qemu,
}

/// What the user asked for.
#[derive(Debug)]
pub struct Machine {
    pub vmm: Option<VmmKind>,
    pub kernel: Option<PathBuf>,
    pub memory_mib: u64,
    pub cpus: u8,
    pub config: Option<PathBuf>,
    /// Whether its disk is a file, so that Firecracker will take a snapshot of it.
    pub is_suspendable: bool,
}

/// How to start a VMM.
struct Launch {
    program: PathBuf,
    boot_arguments: Vec<String>,
    /// Where the VMM connects when the guest calls.
    guest_socket: String,
    description: String,
    /// Of Firecracker.
    api: Option<Api>,
}

/// A VM that has its VMM.
pub struct Vm {
    scratch: Scratch,
    launch: Launch,
    choice: VmmKind,
    /// What keeps Firecracker from running here.
    why_qemu: Option<String>,
    is_suspendable: bool,
}

/// A VMM's process. Dropping it kills it.
pub struct Running(Child);

impl Vm {
    pub fn new(host: &Host, machine: &Machine) -> Result<Self> {
        let kvm = kvm();
        let firecracker = firecracker::program();
        let why_qemu = kvm.as_ref().err().or(firecracker.as_ref().err()).cloned();
        let choice = machine.vmm.unwrap_or(if why_qemu.is_none() {
            VmmKind::Firecracker
        } else {
            VmmKind::Qemu
        });
        let scratch = Scratch::new(host.root())?;
        let launch = match choice {
            VmmKind::Firecracker => firecracker::launch(
                firecracker.map_err(|why| Code::Failed.error(why))?,
                machine,
                &scratch,
            )?,
            VmmKind::Qemu if machine.is_suspendable => {
                return Err(not_on_qemu(SUSPENDING, why_qemu.as_deref()));
            }
            VmmKind::Qemu if machine.config.is_some() => {
                return Err(not_on_qemu("--vm-config", why_qemu.as_deref()));
            }
            VmmKind::Qemu => {
                let mut launch = qemu::launch(machine, &scratch, kvm.is_ok())?;
                launch.description.extend(
                    why_qemu
                        .as_ref()
                        .filter(|_| machine.vmm.is_none())
                        .map(|why| format!(", since {why}")),
                );
                launch
            }
        };
        Ok(Self {
            scratch,
            launch,
            choice,
            why_qemu,
            is_suspendable: machine.is_suspendable,
        })
    }

    /// A VM that is resumed has its settings from its state, and is always suspendable.
    pub fn prepare_resume(&mut self) -> Result<()> {
        self.is_suspendable = true;
        self.api()
            .map(drop)
            .ok_or_else(|| not_on_qemu(SUSPENDING, self.why_qemu.as_deref()))
    }

    /// Puts a kernel and an initramfs in place.
    pub fn prepare_boot(&self, host: &Host, machine: &Machine) -> Result<()> {
        let (scratch, choice) = (&self.scratch, self.choice);
        let packages = Packages::new(host);
        let image = match &machine.kernel {
            Some(own) => std::fs::canonicalize(own)
                .context(|| format!("cannot use the kernel {}", own.display()))?,
            None => packages.kernel()?,
        };
        let modules = kernel::modules_of(&image);
        let busybox = packages.busybox()?;
        let target = Path::new(&scratch.path(KERNEL)).to_owned();
        match choice {
            VmmKind::Firecracker => {
                kernel::place_uncompressed(&image, &target, &busybox, machine.kernel.is_none())?
            }
            VmmKind::Qemu => std::os::unix::fs::symlink(image, target)?,
        }
        initramfs::write(
            scratch.path(INITRAMFS).as_ref(),
            &busybox,
            modules.as_deref(),
            choice,
        )
        .context(|| "cannot build the initramfs")
    }

    pub fn description(&self) -> &str {
        &self.launch.description
    }

    /// The way to suspend and resume it, if it has one.
    pub fn api(&self) -> Option<&Api> {
        self.launch.api.as_ref().filter(|_| self.is_suspendable)
    }

    /// The path of a file that lasts as long as the VM.
    pub fn path(&self, name: &str) -> String {
        self.scratch.path(name)
    }

    /// The command that serves its disk.
    pub fn backend_arguments(&self, disk: &str, resumes: bool) -> Vec<String> {
        let place = &self.scratch.path(DISK);
        let words: &[&str] = match &self.launch.api {
            _ if self.is_suspendable || resumes => &["mount", disk, place],
            Some(api) => &[
                "serve",
                disk,
                "--socket",
                place,
                "--firecracker-api",
                &api.socket,
                "--drive-id",
                firecracker::DRIVE_ID,
            ],
            None => &["serve", disk, "--socket", place],
        };
        words.iter().map(ToString::to_string).collect()
    }

    /// Listens for the guest's init.
    pub fn listen(&self) -> Result<Socket> {
        Socket::bind(self.launch.guest_socket.as_ref())
    }

    /// Starts the VMM, which boots, or else waits for [`Api::load`]. Another thread calls `exited` when it exits.
    pub fn start(&self, boots: bool, exited: impl FnOnce() + Send + 'static) -> Result<Running> {
        let Launch {
            program,
            boot_arguments,
            api,
            ..
        } = &self.launch;
        let console = File::options()
            .append(true)
            .create(true)
            .open(self.scratch.path(CONSOLE))?;
        let mut command = Command::new(program);
        command
            .args(api.iter().flat_map(|api| ["--api-sock", &api.socket]))
            .args(boot_arguments.iter().filter(|_| boots));
        let input = if self.is_suspendable {
            self.scratch.open()?.into()
        } else {
            Stdio::null()
        };
        command
            .stdin(input)
            .stdout(console.try_clone()?)
            .stderr(console);
        let child = sys::die_with_parent(&mut command, Signal::KILL)
            .spawn()
            .context(|| format!("cannot start {}", program.display()))?;
        let pid = Pid::from_child(&child);
        std::thread::spawn(move || {
            // Only `Running` reaps it, so that the ID it kills is never another process's.
            let _ = rustix::io::retry_on_intr(|| {
                rustix::process::waitid(
                    WaitId::Pid(pid),
                    WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
                )
            });
            exited();
        });
        Ok(Running(child))
    }

    /// An error that ends with what the VMM and the guest's kernel last said.
    pub fn failure(&self, what: &str) -> Error {
        let tail = || {
            let mut console = File::open(self.scratch.path(CONSOLE))?;
            let start = console.metadata()?.len().saturating_sub(8192);
            std::io::Seek::seek(&mut console, std::io::SeekFrom::Start(start))?;
            let mut bytes = Vec::new();
            std::io::Read::read_to_end(&mut std::io::Read::take(console, 8192), &mut bytes)
                .map(|_| bytes)
        };
        let text = String::from_utf8_lossy(&tail().unwrap_or_default())
            .replace(|c: char| c.is_control() && c != '\n', "");
        let lines: Vec<&str> = text.lines().collect();
        let said = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n  ");
        Code::Failed.error(if said.is_empty() {
            what.into()
        } else {
            format!("{what}; its console ends:\n  {said}")
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        // It cannot die within a request that a mount holds. Stopping the mount ends that.
        let killed = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && killed.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(EXIT_POLL);
        }
    }
}

fn not_on_qemu(what: &str, why_qemu: Option<&str>) -> Error {
    let why = why_qemu.unwrap_or("--vmm says so");
    Code::Usage.error(format!(
        "{what} is for Firecracker, and this would run on QEMU since {why}"
    ))
}

/// Says why KVM is not usable, if it is not. Some nested hosts open the device and then cannot run a guest.
pub fn kvm() -> std::result::Result<(), String> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .map_err(|error| format!("/dev/kvm does not open ({error})"))?;
    let cpu = crate::engine::platform::first_cpu()
        .unwrap_or_default()
        .join(" ");
    if cfg!(target_arch = "x86_64")
        && !cpu
            .split_whitespace()
            .any(|flag| flag == "vmx" || flag == "svm")
    {
        return Err("the CPU shows neither vmx nor svm".into());
    }
    Ok(())
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}
