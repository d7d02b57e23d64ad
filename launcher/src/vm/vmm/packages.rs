//! The distribution's kernel and static busybox, unpacked once into the root. Nothing is installed.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_cache::host::lock::Lock;
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::Host;

pub struct Packages<'a> {
    host: &'a Host,
}

impl<'a> Packages<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { host }
    }

    /// The kernel's image.
    pub fn kernel(&self) -> Result<PathBuf> {
        let folder = self
            .unpacked("kernel", kernel_package)
            .context(|| "cannot get a kernel (pass your own with --kernel)")?;
        let is_image = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
        };
        let image = fs::read_dir(folder.join("boot"))?
            .flatten()
            .map(|entry| entry.path())
            .find(is_image);
        image.ok_or_else(|| damaged(&folder))
    }

    pub fn busybox(&self) -> Result<PathBuf> {
        let remedy = || {
            format!(
                "cannot get busybox (put a static one at {}/busybox/bin/busybox)",
                self.host.root().guest().display()
            )
        };
        let folder = self
            .unpacked("busybox", || Ok("busybox-static".into()))
            .context(remedy)?;
        ["bin/busybox", "usr/bin/busybox"]
            .iter()
            .map(|path| folder.join(path))
            .find(|path| path.is_file())
            .ok_or_else(|| damaged(&folder))
    }

    /// The folder gets its name only when it is whole and durable.
    fn unpacked(&self, name: &str, package: impl FnOnce() -> Result<String>) -> Result<PathBuf> {
        let guest = self.host.root().guest();
        let (folder, staging) = (guest.join(name), guest.join("unpacking"));
        if folder.is_dir() {
            return Ok(folder);
        }
        fs::create_dir_all(&guest)?;
        let _unpacking = Lock::wait(&guest.join("lock"))?;
        if !folder.is_dir() {
            let package = package()?;
            self.host.note(format_args!(
                "unpacking {package} into {}, once",
                folder.display()
            ));
            snapblk_cache::model::error::if_present(fs::remove_dir_all(&staging))?;
            fs::create_dir(&staging)?;
            output(
                Command::new("apt-get")
                    .args(["download", &package])
                    .current_dir(&staging),
            )?;
            let archive = fs::read_dir(&staging)?
                .next()
                .ok_or(io::Error::from(io::ErrorKind::NotFound))??
                .path();
            output(
                Command::new("dpkg-deb")
                    .arg("--extract")
                    .arg(archive)
                    .arg(staging.join("tree")),
            )?;
            rustix::fs::syncfs(fs::File::open(&staging)?)?;
            fs::rename(staging.join("tree"), &folder)?;
            fs::remove_dir_all(&staging)?;
        }
        Ok(folder)
    }
}

fn damaged(folder: &Path) -> snapblk_cache::Error {
    Code::Corrupt.error(format!(
        "{} lacks a file; delete it, and it will be unpacked again",
        folder.display()
    ))
}

/// The package that Debian's cloud kernel stands for today.
fn kernel_package() -> Result<String> {
    let meta = format!(
        "linux-image-cloud-{}",
        output(Command::new("dpkg").arg("--print-architecture"))?.trim()
    );
    let depends = output(Command::new("apt-cache").args(["depends", "--important", &meta]))
        .unwrap_or_default();
    let package = depends
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .find(|name| name.starts_with("linux-image-"));
    package.map(String::from).ok_or_else(|| {
        Code::NotFound.error(format!(
            "apt knows no {meta}; on Debian, run \"apt-get update\""
        ))
    })
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot run {program}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Code::Failed.error(format!(
        "{program} failed: {}; \"apt-get update\" may help",
        said.lines().last().unwrap_or_default()
    )))
}
