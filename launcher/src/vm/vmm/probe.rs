//! Finds out whether this host has KVM, and where its VMMs are installed.

use std::fs::File;
use std::path::PathBuf;

use snapblk_cache::{Code, Result};

use crate::engine::platform;

/// Fails, with the reason, if KVM is not usable.
pub fn kvm() -> Result<()> {
    if let Err(error) = File::options().read(true).write(true).open("/dev/kvm") {
        return Err(Code::Failed.error(format!("/dev/kvm cannot be opened ({error})")));
    }
    // Some nested hosts open the device, and then cannot run a guest.
    if cfg!(target_arch = "x86_64") && !has_x86_virtualization() {
        return Err(
            Code::Failed.error("the CPU offers no hardware virtualisation (neither vmx nor svm)")
        );
    }
    Ok(())
}

fn has_x86_virtualization() -> bool {
    let cpuinfo = platform::first_cpu().unwrap_or_default();
    let mut words = cpuinfo.iter().flat_map(|line| line.split_whitespace());
    words.any(|flag| flag == "vmx" || flag == "svm")
}

/// The Firecracker that the variable `FIRECRACKER` names, or else the one on `PATH`.
pub fn firecracker() -> Result<PathBuf> {
    let path = PathBuf::from(std::env::var_os("FIRECRACKER").unwrap_or_default());
    if path.as_os_str().is_empty() {
        return find_on_path("firecracker").ok_or_else(|| {
            Code::Failed.error("Firecracker is neither on PATH nor named by FIRECRACKER")
        });
    }
    if !path.is_file() {
        return Err(Code::Failed.error(format!(
            "FIRECRACKER names {}, which is not a file",
            path.display()
        )));
    }
    Ok(std::path::absolute(path)?)
}

pub fn find_on_path(program: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}
