//! Builds the guest's initramfs: busybox, the virtio drivers, and this binary with its libraries.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::newc;
use snapblk_cache::{Code, Result};
use walkdir::WalkDir;

use super::machine::VmmKind;
use crate::vm::guest::INIT_SCRIPT;

/// The name in `/lib` by which `init.sh` runs the dynamic loader.
const LOADER: &str = "loader";

/// `modules` is the kernel's folder of modules, if it has one.
pub fn write(path: &Path, busybox: &Path, modules: Option<&Path>, vmm: VmmKind) -> Result<()> {
    let mut archive = Archive::create(path)?;
    for folder in ["bin", "lib", "modules"] {
        archive.add_folder(folder)?;
    }
    archive.add_file("init", INIT_SCRIPT.as_bytes())?;
    archive.add_file("bin/busybox", &fs::read(busybox)?)?;
    archive.add_file("snapblk", &fs::read("/proc/self/exe")?)?;
    for library in loaded_libraries()? {
        archive.add_file(&format!("lib/{}", library.name), &fs::read(library.path)?)?;
    }

    if let Some(folder) = modules {
        let mut modules = Modules::in_folder(folder, busybox);
        for driver in drivers(vmm) {
            modules.select(driver)?;
        }
        // `init.sh` loads them in the order of their names.
        for (position, module) in modules.selected.iter().enumerate() {
            archive.add_file(&format!("modules/{position:02}.ko"), module)?;
        }
    }
    Ok(archive.finish()?)
}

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

/// A cpio archive in which everything is executable.
struct Archive {
    writer: BufWriter<File>,
}

impl Archive {
    fn create(path: &Path) -> io::Result<Self> {
        let writer = BufWriter::new(File::create(path)?);
        Ok(Self { writer })
    }

    fn add_folder(&mut self, name: &str) -> io::Result<()> {
        self.add(name, libc::S_IFDIR, &[])
    }

    fn add_file(&mut self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.add(name, libc::S_IFREG, contents)
    }

    fn add(&mut self, name: &str, file_type: u32, contents: &[u8]) -> io::Result<()> {
        let length = u32::try_from(contents.len()).map_err(io::Error::other)?;
        let header = newc::Builder::new(name).mode(file_type | 0o755);
        let mut entry = header.write(&mut self.writer, length);
        entry.write_all(contents)?;
        entry.finish()?;
        Ok(())
    }

    fn finish(self) -> io::Result<()> {
        newc::trailer(self.writer)?.flush()
    }
}

/// Picks kernel modules, in an order in which they can be loaded.
struct Modules<'a> {
    /// The file of each module that has not been selected, by the module's name.
    available: BTreeMap<String, PathBuf>,
    /// The contents of each selected module, uncompressed.
    selected: Vec<Vec<u8>>,
    busybox: &'a Path,
}

impl<'a> Modules<'a> {
    fn in_folder(folder: &Path, busybox: &'a Path) -> Self {
        let mut available = BTreeMap::new();
        for entry in WalkDir::new(folder).into_iter().flatten() {
            // A module's file is NAME.ko, or if it is compressed, NAME.ko.xz or NAME.ko.zst.
            if let Some(file_name) = entry.file_name().to_str()
                && let Some((name, _)) = file_name.split_once(".ko")
            {
                available.insert(name.to_owned(), entry.path().to_owned());
            }
        }
        Self {
            available,
            selected: Vec::new(),
            busybox,
        }
    }

    /// Selects a module after those that it depends on.
    fn select(&mut self, name: &str) -> Result<()> {
        let Some(path) = self.available.remove(name) else {
            // It is built into the kernel, or has been selected already.
            return Ok(());
        };
        let module = self.read(&path)?;
        for dependency in dependencies(&module) {
            self.select(&dependency)?;
        }
        self.selected.push(module);
        Ok(())
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        match path.extension().and_then(OsStr::to_str) {
            Some("xz") => {
                let output = Command::new(self.busybox).arg("xzcat").arg(path).output()?;
                Ok(output.stdout)
            }
            Some("zst") => zstd::decode_all(File::open(path)?),
            _ => fs::read(path),
        }
    }
}

/// A module lists what it depends on in a C string of the form `depends=a,b`.
fn dependencies(module: &[u8]) -> Vec<String> {
    let mut strings = module.split(|&byte| byte == 0);
    let Some(list) = strings.find_map(|string| string.strip_prefix(b"depends=")) else {
        return Vec::new();
    };
    let list = String::from_utf8_lossy(list);
    list.split(',').map(String::from).collect()
}

struct Library {
    /// The name that the guest will ask for it by.
    name: String,
    path: PathBuf,
}

/// The shared libraries that this process has mapped, the dynamic loader among them.
fn loaded_libraries() -> Result<Vec<Library>> {
    let maps = fs::read("/proc/self/maps")?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = BTreeSet::new();
    for line in maps.lines() {
        if let Some(start) = line.find('/') {
            paths.insert(PathBuf::from(&line[start..]));
        }
    }

    let mut libraries = Vec::new();
    for path in paths {
        if let Some(name) = library_name(&path) {
            libraries.push(Library { name, path });
        }
    }
    if !libraries.iter().any(|library| library.name == LOADER) {
        return Err(Code::Failed.error("\"run\" needs a dynamically linked snapblk"));
    }
    Ok(libraries)
}

/// Turns `libz.so.1.2.13` into `libz.so.1`. Returns `None` for a file that is no library.
fn library_name(path: &Path) -> Option<String> {
    let file_name = path.file_name()?.to_string_lossy();
    let (stem, version) = file_name.split_once(".so.")?;
    if stem.starts_with("ld-") {
        return Some(LOADER.into());
    }
    let major = version.split('.').next()?;
    Some(format!("{stem}.so.{major}"))
}
