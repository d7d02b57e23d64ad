//! Writes a file or a folder as a tar.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::Timespec;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Result};
use tar::Builder;
use walkdir::WalkDir;

use super::entry::{Entry, Kind};
use crate::vm::guest::protocol::Totals;

const PERMISSION_BITS: u32 = 0o7777;

/// If `source` is a symbolic link, it is followed. No link inside it is.
pub fn pack(source: &Path, mut writer: impl Write) -> Result<Totals> {
    let top = if_present(fs::canonicalize(source)).context(|| cannot_read(source))?;
    let Some(top) = top else {
        return Err(Code::NotFound.error(format!("{source:?} does not exist")));
    };
    if !top.is_file() && !top.is_dir() {
        return Err(Code::Usage.error(format!("{source:?} is neither a file nor a folder")));
    }

    // Dropping it would write the zeroes that end a tar, and they could complete a file that has failed.
    let mut tar = ManuallyDrop::new(Builder::new(&mut writer));
    let mut totals = Totals::default();
    for found in WalkDir::new(&top) {
        let found = found.map_err(|error| {
            let doing = cannot_read(error.path().unwrap_or(source));
            let cause = error.into_io_error().unwrap_or(io::ErrorKind::Other.into());
            snapblk_cache::Error::from(cause).within(doing)
        })?;
        let path = found.path();
        let below_top = path
            .strip_prefix(&top)
            .expect("the walk stays below its top");
        add(&mut tar, path, below_top, &mut totals).context(|| format!("cannot send {path:?}"))?;
    }
    tar.finish()?;
    writer.flush()?;
    Ok(totals)
}

fn add(
    tar: &mut Builder<impl Write>,
    path: &Path,
    below_top: &Path,
    totals: &mut Totals,
) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_file() {
        let length = metadata.len();
        // Something else may have taken the file's place by now.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let contents = file.chain(EarlyEnd).take(length);
        entry(below_top, Kind::File { length }, &metadata).write(tar, contents)?;
        totals.bytes += length;
    } else if metadata.is_dir() {
        entry(below_top, Kind::Folder, &metadata).write(tar, io::empty())?;
    } else if metadata.is_symlink() {
        let target = fs::read_link(path)?;
        entry(below_top, Kind::Symlink { target }, &metadata).write(tar, io::empty())?;
    } else {
        totals.skipped += 1;
        return Ok(());
    }
    totals.files += 1;
    Ok(())
}

/// Fails a read beyond a file's end, before the tar can pad what is missing.
struct EarlyEnd;

impl Read for EarlyEnd {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other(
            "it is shorter than its size says; try again once nothing writes to it",
        ))
    }
}

fn entry(below_top: &Path, kind: Kind, metadata: &Metadata) -> Entry {
    Entry {
        path: Path::new(".").join(below_top),
        kind,
        mode: metadata.mode() & PERMISSION_BITS,
        modified: Timespec {
            tv_sec: metadata.mtime(),
            tv_nsec: metadata.mtime_nsec(),
        },
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {path:?}")
}
