//! Building an ext4 filesystem from a folder, right in a new layer's data file.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Result};

use super::ext4::Demand;
use super::raw;
use crate::progress::Progress;

const POLL_PERIOD: Duration = Duration::from_millis(5);

/// Seals `layer` with the filesystem, and returns its size.
pub fn import(
    tree: &Path,
    layer: &Layer,
    size_bytes: Option<u64>,
    progress: &Progress,
) -> Result<u64> {
    if layer
        .data_path()
        .with_file_name("")
        .canonicalize()?
        .starts_with(tree.canonicalize()?)
    {
        return Err(Code::Usage.error(
            "the root lies inside it, so it would be copied into itself; use a --root elsewhere",
        ));
    }
    progress.stage("measuring", 0);
    let demand = measure(tree, progress)?;
    let size = size_bytes.unwrap_or(demand.roomy_size());
    let data = layer.create_data(Block::at_or_after(size))?;
    progress.stage("building ext4", 0);
    if let Some(complaint) = mkfs(tree, layer, size, demand.inodes(size), progress)? {
        let is_tight = size_bytes.is_some()
            && ["allocate", "too small", "Not enough space", "inode_size"]
                .iter()
                .any(|sign| complaint.contains(sign));
        return Err(match () {
            () if is_tight => demand.exceeds(size),
            () if complaint.contains("No space left") => {
                Code::NoSpace.error(format!("mkfs.ext4: {complaint}"))
            }
            () => Code::Failed.error(format!("mkfs.ext4: {complaint}")),
        });
    }
    let extents = raw::scan(&data, size, progress, |_, _| Ok(()))?;
    layer.seal_new(&data, &extents).map(|()| size)
}

fn measure(tree: &Path, progress: &Progress) -> Result<Demand> {
    let (mut files, mut bytes) = (0, 0);
    for entry in walkdir::WalkDir::new(tree) {
        let metadata = entry
            .and_then(|entry| entry.metadata())
            .map_err(|error| Code::Failed.error(error.to_string()))?;
        let taken = metadata.len().next_multiple_of(BLOCK_BYTES as u64);
        (files, bytes) = (files + 1, (bytes + taken).min(MAX_DISK_BYTES));
        progress.advance(taken)?;
    }
    Ok(Demand { files, bytes })
}

/// Returns what `mkfs.ext4` said, if it failed.
fn mkfs(
    tree: &Path,
    layer: &Layer,
    size: u64,
    inodes: u64,
    progress: &Progress,
) -> Result<Option<String>> {
    // An ordinary user's PATH leaves out the folders that hold it.
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let mut log = tempfile::tempfile()?;
    let mut command = Command::new("mkfs.ext4");
    command
        .env("PATH", path)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?);
    // The file is all holes, so the journal needs no zeroing.
    command.args([
        "-q",
        "-F",
        "-b",
        "4096",
        "-m",
        "0",
        "-E",
        "lazy_journal_init=1,root_owner=0:0",
        "-N",
        &inodes.to_string(),
        "-d",
    ]);
    command
        .arg(std::path::absolute(tree)?)
        .arg(layer.data_path())
        .arg(Block::containing(size).0.to_string());
    let mut child = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            Code::Failed.error("mkfs.ext4 is not installed; install e2fsprogs")
        }
        _ => error.into(),
    })?;
    let status = loop {
        match (child.try_wait()?, progress.advance(0)) {
            (Some(status), _) => break status,
            (None, Ok(())) => std::thread::sleep(POLL_PERIOD),
            (None, Err(interrupted)) => {
                return child
                    .kill()
                    .and_then(|()| child.wait())
                    .map_err(Into::into)
                    .and(Err(interrupted));
            }
        }
    };
    let mut said = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut said)?;
    Ok((!status.success()).then(|| {
        format!(
            "{} ({status})",
            String::from_utf8_lossy(&said)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        )
    }))
}
