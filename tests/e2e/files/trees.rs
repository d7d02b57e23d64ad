//! Trees of files as the kernel shows them, and random work that changes them.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use walkdir::WalkDir;

/// By absolute path.
pub type Files = BTreeMap<PathBuf, Facts>;

#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    pub is_folder: bool,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: (i64, i64),
    pub device: u64,
    /// Of a file's bytes, or of a link's target.
    pub hash: blake3::Hash,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The first of its hard links.
    pub first_name: PathBuf,
}

pub fn read(top: &Path) -> Files {
    let mut first_names = HashMap::new();
    let mut files = Files::new();
    for entry in WalkDir::new(top).sort_by_file_name() {
        let entry = entry.unwrap();
        let metadata = entry.metadata().unwrap();
        let path = Path::new("/").join(entry.path().strip_prefix(top).unwrap());
        let bytes = if metadata.is_file() {
            fs::read(entry.path()).unwrap()
        } else {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            target.as_os_str().as_bytes().to_vec()
        };
        let facts = Facts {
            is_folder: metadata.is_dir(),
            mode: metadata.mode(),
            owner: (metadata.uid(), metadata.gid()),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            device: metadata.rdev(),
            hash: blake3::hash(&bytes),
            xattrs: xattrs(entry.path()),
            first_name: first_names
                .entry(metadata.ino())
                .or_insert(path.clone())
                .clone(),
        };
        files.insert(path, facts);
    }
    files
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let mut xattrs = BTreeMap::new();
    for name in names[..length]
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
    {
        let mut value = [0; 4096];
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        xattrs.insert(name.to_vec(), value[..length].to_vec());
    }
    xattrs
}

#[track_caller]
pub fn assert_same_files(actual: &Files, expected: &Files) {
    for path in actual.keys().chain(expected.keys()) {
        assert_eq!(actual.get(path), expected.get(path), "{path:?}");
    }
}

/// The lines that `files diff` must give.
pub fn differences(old: &Files, new: &Files) -> Vec<String> {
    let compared = |facts: &Facts| Facts {
        modified: if facts.is_folder {
            (0, 0)
        } else {
            facts.modified
        },
        first_name: PathBuf::new(),
        ..facts.clone()
    };
    let mut changes = BTreeMap::new();
    for path in old.keys().chain(new.keys()) {
        let change = match (old.get(path), new.get(path)) {
            (Some(old), Some(new)) if compared(old) == compared(new) => continue,
            (Some(_), Some(_)) => "modified",
            (Some(_), None) => "deleted",
            (None, _) => "added",
        };
        changes.insert(path, format!("{change} {}", path.display()));
    }
    changes.into_values().collect()
}

/// A filesystem on a loop device, unmounted when dropped.
pub struct Mounted(pub PathBuf);

impl Mounted {
    pub fn new(host: &Host, image: &str, offset: usize) -> Self {
        let top = host.path(format!("{image}.top"));
        fs::create_dir_all(&top).unwrap();
        let options = format!("-oloop,offset={offset}");
        tool(
            Command::new("mount")
                .args(["-text4", &options])
                .arg(host.path(image))
                .arg(&top),
        );
        Self(top)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // A failure here must not hide the test's own.
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

/// What the kernel shows once it has mounted a copy of a snapshot.
pub fn in_kernel(host: &Host, snapshot: &str, offset: usize) -> Files {
    host.ok(&format!("export {snapshot} copy.img"));
    read(&Mounted::new(host, "copy.img", offset).0)
}

/// A script for any shell that changes the files below its folder. Many steps fail, since they find no file to work on.
/// It ends with an `fsync`, which commits the journal and leaves the blocks in it.
pub fn random_work(seed: u64, steps: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut script = String::from("set +e; exec 2>/dev/null; mkdir -p a/a b c\n");
    for step in 0..steps {
        let mut path = || {
            let folder = ["a", "a/a", "b", "c"][random.usize(..4)];
            format!("{folder}/{}", ["a", "f", "g", "h", "i"][random.usize(..5)])
        };
        let (one, other) = (path(), path());
        let number = random.u32(1..40);
        let write = format!("dd if=/dev/urandom of={one} conv=notrunc,fsync");
        let line = match random.u32(..16) {
            0..3 => format!("{write} bs={} count=1", number.pow(3)),
            3 => format!(
                "for at in 1 3 5 7 9 11; do {write} bs=4096 count=1 seek=$((at * {number})); done"
            ),
            4 => format!("touch -r {one} time && {write} bs=1 count=1 && touch -r time {one}"),
            5 => format!("rm -rf {one}"),
            6 | 7 => format!("mv {one} {other}"),
            8 => format!("ln {one} {other}"),
            9 => format!("ln -s {} {one}", "nowhere/".repeat(number as usize)),
            10 => format!(
                "chmod {:o} {one}; chown {number}0000:{number} {other}",
                number * 100
            ),
            11 => format!("mkdir {one}; echo {step} > {one}/inner"),
            12 => format!("truncate -c -s {} {one}", number * 1000),
            13 => format!(
                "for n in $(seq 90); do : > {one}/{step}-a-name-that-fills-the-folder-$n || break; done"
            ),
            14 => format!("mknod device-{seed}-{step} c {number} {}", number * 20),
            _ => format!("cat {one} > /dev/null"),
        };
        script.push_str(&format!("({line})\n"));
    }
    script + &format!("echo {seed} | dd of=last-{seed} conv=fsync\n")
}
