//! An emulated guest in which stock Firecracker runs, for a machine whose own KVM is not usable.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::guest::{self, Tree};
use crate::host::{Host, binaries, files_in};

/// In the order in which they load.
const MODULES: [&str; 6] = ["irqbypass", "kvm", "ccp", "kvm-amd", "fuse", "tun"];
/// Set for a program that [`again`] has started.
const IS_NESTED: &str = "SNAPBLK_TEST_NESTED";

/// Whether this program runs inside such a guest.
pub fn is_nested() -> bool {
    std::env::var_os(IS_NESTED).is_some()
}

/// Whether Firecracker needs one here. It finds out with a boot, which also unpacks the kernel.
pub fn is_needed() -> bool {
    if is_nested() {
        return false;
    }
    let host = Host::default();
    Tree::new(&host).install(&host);
    !String::from_utf8_lossy(&guest::attempt(&host, "disk --vmm qemu", "true").stderr)
        .contains("with KVM")
}

/// A tree with snapblk, Firecracker, and all that `run` needs to boot a guest of its own.
pub fn tree(host: &Host) -> Tree {
    let tree = Tree::new(host);
    for name in ["snapblk", "snapblk-backend", "snapblk-snapshotter"] {
        tree.add_program(binaries().join(name), name);
    }
    for (variable, name) in [
        ("SNAPBLK_TEST_FIRECRACKER", "firecracker"),
        ("SNAPBLK_TEST_JAILER", "jailer"),
    ] {
        std::env::var_os(variable)
            .filter(|path| !path.is_empty())
            .inspect(|path| tree.add_program(path, name));
    }
    let cache = guest::kernel_cache();
    for file in files_in(&cache) {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if ["vmlinuz", "busybox", "virtio", "vsock", "failover"]
            .iter()
            .any(|part| name.contains(part))
        {
            tree.copy(
                &file,
                Path::new("usr/guest").join(file.strip_prefix(&cache).expect("it was found there")),
            );
        } else if let Some(module) = MODULES
            .iter()
            .find(|module| name.starts_with(&format!("{module}.ko")))
        {
            tree.copy(&file, format!("modules/{module}"));
        }
    }
    tree
}

/// The command that boots the host's [`tree`], with this much memory, and runs a script there.
///
/// Addresses are not randomised, since the emulator would then translate each program anew at every start.
pub fn command(host: &Host, memory: &str, script: &str) -> Command {
    host.ok("import tree outer --size 32G");
    let script = format!(
        "for m in {}; do [ ! -e /modules/$m ] || insmod /modules/$m; done
        echo 0 >/proc/sys/kernel/randomize_va_space
        mkdir -p /var/lib/snapblk; ln -s /usr/guest /var/lib/snapblk/guest; {script}",
        MODULES.join(" ")
    );
    guest::command(
        host,
        &format!("outer-disk --from outer --vmm qemu --memory {memory}"),
        &script,
    )
}

/// The command that runs this very program in such a guest, with MinIO, these programs, and these files in `/`.
pub fn again(host: &Host, programs: &[&str], files: &[PathBuf], arguments: &[&str]) -> Command {
    add_minio(&tree_for_again(host, programs, files));
    run_again(host, arguments)
}

/// Lets the program in a [`tree_for_again`] start MinIO, and use it.
pub fn add_minio(tree: &Tree) {
    tree.add_program(
        std::env::var_os("SNAPBLK_TEST_MINIO").expect("MinIO is installed"),
        "minio",
    );
    tree.copy(
        "/etc/ssl/certs/ca-certificates.crt",
        "etc/ssl/certs/ca-certificates.crt",
    );
}

/// A [`tree`] that also has this very program, these programs, and these files in `/`.
pub fn tree_for_again(host: &Host, programs: &[&str], files: &[PathBuf]) -> Tree {
    let tree = tree(host);
    tree.add_program(
        std::env::current_exe().expect("a program has a path"),
        "again",
    );
    programs
        .iter()
        .for_each(|name| tree.add_program(Path::new("/usr/bin").join(name), name));
    files
        .iter()
        .for_each(|file| tree.copy(file, file.file_name().expect("it is a file")));
    tree
}

/// The command that runs this very program in the host's [`tree_for_again`].
pub fn run_again(host: &Host, arguments: &[&str]) -> Command {
    let settings =
        "SNAPBLK_TEST_MINIO=/usr/bin/minio SNAPBLK_TEST_FIRECRACKER=/usr/bin/firecracker";
    let mut command = command(
        host,
        "6G",
        &format!("{IS_NESTED}=1 {settings} exec again \"$@\""),
    );
    command.arg("sh").args(arguments);
    command
}
