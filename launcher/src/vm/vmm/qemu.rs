//! Builds QEMU's command line.

use snapblk_cache::{Code, Result};

use super::api::HostDevices;
use super::drives::Drive;
use super::launch::Launch;
use super::machine::Machine;
use super::probe;
use super::scratch::{Scratch, VmFile};

/// What differs between the QEMUs of two architectures.
struct Target {
    program: &'static str,
    debian_package: &'static str,
    board: &'static str,
    /// The guest's name for the board's serial console.
    console: &'static str,
}

const TARGET: Target = if cfg!(target_arch = "aarch64") {
    Target {
        program: "qemu-system-aarch64",
        debian_package: "qemu-system-arm",
        board: "virt,gic-version=max",
        console: "ttyAMA0",
    }
} else {
    Target {
        program: "qemu-system-x86_64",
        debian_package: "qemu-system-x86",
        board: "q35,sata=off,smbus=off",
        console: "ttyS0",
    }
};

pub fn launch(machine: &Machine, scratch: &Scratch, has_kvm: bool) -> Result<Launch> {
    let Some(program) = probe::find_on_path(TARGET.program) else {
        return Err(Code::Failed.error(format!(
            "{} is not installed; install the package {}",
            TARGET.program, TARGET.debian_package
        )));
    };
    let description = if has_kvm {
        "running on QEMU with KVM"
    } else {
        "running on QEMU under TCG (which emulates the CPU, and is slow)"
    };
    Ok(Launch {
        program,
        boot_arguments: arguments(machine, scratch, has_kvm),
        guest_socket: scratch.path(VmFile::SerialPort),
        description: description.into(),
        api: None,
        host_devices: HostDevices::default(),
    })
}

fn arguments(machine: &Machine, scratch: &Scratch, has_kvm: bool) -> Vec<String> {
    let mut arguments: Vec<String> = vec![
        "-nodefaults".into(),
        "-no-user-config".into(),
        "-no-reboot".into(),
    ];
    let mut add = |option: &str, value: &str| arguments.extend([option.into(), value.into()]);

    add("-accel", if has_kvm { "kvm" } else { "tcg" });
    add("-cpu", "max");
    add("-smp", &machine.cpus.to_string());

    // The backend maps the guest's memory, so that must be shared.
    let size = format!("{}M", machine.memory_mib);
    add("-m", &size);
    add(
        "-machine",
        &format!("{},memory-backend=memory", TARGET.board),
    );
    add(
        "-object",
        &format!("memory-backend-memfd,id=memory,size={size},share=on"),
    );

    add("-display", "none");
    add("-serial", "file:/dev/stdout");
    add("-kernel", &scratch.path(VmFile::Kernel));
    add("-initrd", &scratch.path(VmFile::Initramfs));
    add(
        "-append",
        &format!("console={} quiet panic=-1", TARGET.console),
    );

    for drive in Drive::all(machine.volumes.len()) {
        let id = drive.id();
        let socket = scratch.path(VmFile::Drive(drive));
        add("-chardev", &format!("socket,id={id},path={socket}"));
        add("-device", &format!("vhost-user-blk-pci,chardev={id}"));
    }

    // The guest's init reaches `run` through this port.
    let guest_socket = scratch.path(VmFile::SerialPort);
    add("-chardev", &format!("socket,id=guest,path={guest_socket}"));
    add("-device", "virtio-serial-pci,max_ports=2");
    add("-device", "virtserialport,chardev=guest");
    arguments
}
