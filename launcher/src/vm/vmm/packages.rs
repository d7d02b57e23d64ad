//! Gets the distribution's kernel and static busybox, by unpacking their packages into the root.
//!
//! Each is unpacked once, and nothing is installed on the host.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Error, Result};

use crate::engine::host::Host;

pub struct Packages<'a> {
    host: &'a Host,
}

impl<'a> Packages<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { host }
    }

    /// The path of the kernel's image.
    pub fn kernel(&self) -> Result<PathBuf> {
        let tree = self
            .unpack_once("kernel", kernel_package)
            .context(|| "cannot get a kernel (pass your own with --kernel)")?;
        for entry in fs::read_dir(tree.join("boot"))?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(b"vmlinuz") {
                return Ok(entry.path());
            }
        }
        Err(incomplete(&tree))
    }

    /// The path of busybox.
    pub fn busybox(&self) -> Result<PathBuf> {
        let unpacked = self.unpack_once("busybox", || Ok("busybox-static".into()));
        let tree = unpacked.context(|| {
            format!(
                "cannot get busybox (put a static one at {}/busybox/bin/busybox)",
                self.host.root().guest().display()
            )
        })?;
        for path in [tree.join("bin/busybox"), tree.join("usr/bin/busybox")] {
            if path.is_file() {
                return Ok(path);
            }
        }
        Err(incomplete(&tree))
    }

    /// Returns the folder called `name`. If that is missing, a package is unpacked into it first.
    fn unpack_once(
        &self,
        name: &str,
        choose_package: impl FnOnce() -> Result<String>,
    ) -> Result<PathBuf> {
        let parent = self.host.root().guest();
        let tree = parent.join(name);
        if tree.is_dir() {
            return Ok(tree);
        }

        fs::create_dir_all(&parent)?;
        let _unpacking = Lock::wait(&parent.join("lock"))?;
        // Another `run` may have unpacked it while we waited.
        if tree.is_dir() {
            return Ok(tree);
        }

        let package = choose_package()?;
        self.host.note(format_args!(
            "unpacking {package} into {}; this happens only once",
            tree.display()
        ));
        download_and_unpack(&package, &parent.join("unpacking"), &tree)?;
        Ok(tree)
    }
}

/// The work is done in `staging`, so that `tree` appears only when it is whole and durable.
fn download_and_unpack(package: &str, staging: &Path, tree: &Path) -> Result<()> {
    if_present(fs::remove_dir_all(staging))?;
    fs::create_dir(staging)?;

    run(Command::new("apt-get")
        .args(["download", package])
        .current_dir(staging))?;
    let Some(archive) = fs::read_dir(staging)?.next() else {
        return Err(Code::Failed.error(format!("apt-get downloaded no file for {package}")));
    };
    let archive = archive?.path();

    let staged_tree = staging.join("tree");
    run(Command::new("dpkg-deb")
        .arg("--extract")
        .arg(archive)
        .arg(&staged_tree))?;
    rustix::fs::syncfs(File::open(staging)?)?;
    fs::rename(staged_tree, tree)?;
    fs::remove_dir_all(staging)?;
    Ok(())
}

fn incomplete(tree: &Path) -> Error {
    Code::Corrupt.error(format!(
        "the package in {} is incomplete; delete that folder, and it will be unpacked again",
        tree.display()
    ))
}

/// The versioned package that Debian's metapackage for the cloud kernel depends on.
fn kernel_package() -> Result<String> {
    let architecture = run(Command::new("dpkg").arg("--print-architecture"))?;
    let metapackage = format!("linux-image-cloud-{}", architecture.trim());

    // This fails if apt does not know the package, which the error below explains better.
    let listing = run(Command::new("apt-cache").args(["depends", "--important", &metapackage]));
    for line in listing.unwrap_or_default().lines() {
        if let Some(package) = line.trim().strip_prefix("Depends: ")
            && package.starts_with("linux-image-")
        {
            return Ok(package.to_owned());
        }
    }
    Err(Code::NotFound.error(format!(
        "apt does not know the package {metapackage}; on Debian, run \"apt-get update\""
    )))
}

/// Runs one of Debian's package tools, and returns its output.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot run {program}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }

    let errors = String::from_utf8_lossy(&output.stderr);
    let last_error = errors.lines().last().unwrap_or_default();
    Err(Code::Failed.error(format!(
        "{program} failed: {last_error}; \"apt-get update\" may help"
    )))
}
