//! The guest's initramfs: busybox, the virtio drivers, and this binary with the libraries that it has loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::newc::Builder;
use snapblk_cache::{Code, Result};

use super::VmmKind;
use crate::vm::guest::INIT_SCRIPT;

fn drivers(vmm: VmmKind) -> &'static [&'static str] {
    match vmm {
        VmmKind::Qemu => &["virtio_pci", "virtio_console", "virtio_blk"],
        VmmKind::Firecracker => &[
            "virtio_mmio",
            "vmw_vsock_virtio_transport",
            "virtio_net",
            "virtio_blk",
        ],
    }
}

pub fn write(path: &Path, busybox: &Path, modules: Option<&Path>, vmm: VmmKind) -> Result<()> {
    let mut archive = BufWriter::new(File::create(path)?);
    let mut add = |name: &str, mode, bytes: &[u8]| {
        let mut entry = Builder::new(name).mode(mode).write(
            &mut archive,
            bytes.len().try_into().map_err(std::io::Error::other)?,
        );
        entry.write_all(bytes)?;
        entry.finish().map(drop)
    };
    let (folder, program) = (libc::S_IFDIR | 0o755, libc::S_IFREG | 0o755);
    ["bin", "lib", "modules"]
        .iter()
        .try_for_each(|name| add(name, folder, &[]))?;
    add("init", program, INIT_SCRIPT.as_bytes())?;
    add("bin/busybox", program, &fs::read(busybox)?)?;
    add("snapblk", program, &fs::read("/proc/self/exe")?)?;
    for (name, library) in libraries()? {
        add(&format!("lib/{name}"), program, &fs::read(library)?)?;
    }
    let (mut files, mut loaded) = (modules.map(module_files).unwrap_or_default(), Vec::new());
    drivers(vmm)
        .iter()
        .try_for_each(|driver| load_module(driver, &mut files, busybox, &mut loaded))?;
    for (order, module) in loaded.iter().enumerate() {
        add(&format!("modules/{order:02}.ko"), program, module)?;
    }
    Ok(cpio::newc::trailer(archive)?.flush()?)
}

/// Adds a module after those that it depends on. One that has no file is built in, or was added before.
fn load_module(
    name: &str,
    files: &mut BTreeMap<String, PathBuf>,
    busybox: &Path,
    loaded: &mut Vec<Vec<u8>>,
) -> Result<()> {
    let Some(file) = files.remove(name) else {
        return Ok(());
    };
    let module = match file.extension().and_then(|ending| ending.to_str()) {
        Some("xz") => {
            Command::new(busybox)
                .arg("xzcat")
                .arg(file)
                .output()?
                .stdout
        }
        Some("zst") => zstd::decode_all(File::open(file)?)?,
        _ => fs::read(file)?,
    };
    let depends = module
        .split(|&byte| byte == 0)
        .find_map(|field| field.strip_prefix(b"depends="))
        .unwrap_or_default();
    String::from_utf8_lossy(depends)
        .split(',')
        .try_for_each(|other| load_module(other, files, busybox, loaded))?;
    loaded.push(module);
    Ok(())
}

fn module_files(tree: &Path) -> BTreeMap<String, PathBuf> {
    let files = walkdir::WalkDir::new(tree).into_iter().flatten();
    files
        .filter_map(|file| {
            Some((
                file.file_name().to_str()?.split_once(".ko")?.0.to_owned(),
                file.into_path(),
            ))
        })
        .collect()
}

/// Each shared library of this process, under the name that it is asked for by. The dynamic loader is `loader`.
fn libraries() -> Result<Vec<(String, PathBuf)>> {
    let maps = fs::read("/proc/self/maps")?;
    let maps = String::from_utf8_lossy(&maps);
    let paths: BTreeSet<&Path> = maps
        .lines()
        .filter_map(|line| line.find('/').map(|at| Path::new(&line[at..])))
        .collect();
    let mut libraries = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some((stem, version)) = name.split_once(".so.") else {
            continue;
        };
        let soname = format!(
            "{stem}.so.{}",
            version.split('.').next().unwrap_or_default()
        );
        libraries.push((
            if stem.starts_with("ld-") {
                "loader".into()
            } else {
                soname
            },
            path.to_owned(),
        ));
    }
    if libraries.iter().all(|library| library.0 != "loader") {
        return Err(Code::Failed.error("\"run\" needs a dynamically linked snapblk"));
    }
    Ok(libraries)
}
