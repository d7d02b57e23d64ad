//! QEMU's command line.

use snapblk_cache::{Code, Result};

use super::{DISK, INITRAMFS, KERNEL, Launch, Machine, Scratch, on_path};

pub fn launch(machine: &Machine, scratch: &Scratch, kvm: bool) -> Result<Launch> {
    let (name, package, board, console) = if cfg!(target_arch = "aarch64") {
        (
            "qemu-system-aarch64",
            "qemu-system-arm",
            "virt,gic-version=max",
            "ttyAMA0",
        )
    } else {
        (
            "qemu-system-x86_64",
            "qemu-system-x86",
            "q35,sata=off,smbus=off",
            "ttyS0",
        )
    };
    let program = on_path(name)
        .ok_or_else(|| Code::Failed.error(format!("{name} is not installed; install {package}")))?;
    let Machine {
        memory_mib, cpus, ..
    } = machine;
    let guest_socket = scratch.path("guest");
    let options = [
        ("-accel", if kvm { "kvm" } else { "tcg" }.into()),
        ("-cpu", "max".into()),
        ("-smp", cpus.to_string()),
        ("-m", format!("{memory_mib}M")),
        ("-machine", format!("{board},memory-backend=memory")),
        // The backend maps the guest's memory, so it must be shared.
        (
            "-object",
            format!("memory-backend-memfd,id=memory,size={memory_mib}M,share=on"),
        ),
        ("-display", "none".into()),
        ("-serial", "file:/dev/stdout".into()),
        ("-kernel", scratch.path(KERNEL)),
        ("-initrd", scratch.path(INITRAMFS)),
        ("-append", format!("console={console} quiet panic=-1")),
        (
            "-chardev",
            format!("socket,id=disk,path={}", scratch.path(DISK)),
        ),
        ("-device", "vhost-user-blk-pci,chardev=disk".into()),
        ("-chardev", format!("socket,id=guest,path={guest_socket}")),
        ("-device", "virtio-serial-pci,max_ports=2".into()),
        ("-device", "virtserialport,chardev=guest".into()),
    ];
    let mut arguments = ["-nodefaults", "-no-user-config", "-no-reboot"]
        .map(String::from)
        .to_vec();
    arguments.extend(
        options
            .into_iter()
            .flat_map(|(option, value)| [option.into(), value]),
    );
    let description = if kvm {
        "running on QEMU with KVM"
    } else {
        "running on QEMU under TCG (emulated, so slow)"
    };
    Ok(Launch {
        program,
        boot_arguments: arguments,
        api: None,
        guest_socket,
        description: description.into(),
    })
}
