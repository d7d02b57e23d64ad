//! The commands that read or move whole layers, each as a job for the snapshotter.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::job::{Copied, Format, Job, Pulled, Pushed, Verified};

use super::snapshotter;
use crate::host::Host;

pub fn import(
    host: &Host,
    source: OsString,
    name: Name,
    size_bytes: Option<u64>,
    format: Option<Format>,
) -> Result<Copied> {
    let stdin = io::stdin();
    let is_stdin = source == "-" || source == "/dev/stdin";
    if is_stdin && stdin.is_terminal() {
        return Err(Code::Usage.error("standard input is a terminal; pipe an image in, or name a file"));
    }
    let source = if is_stdin { "standard input".into() } else { source };
    snapshotter::run(host, Job::Import { source, name, size_bytes, format }, is_stdin.then(|| stdin.as_fd()))
}

/// Whether `export` to this file writes to standard output.
pub fn is_stdout(file: &OsStr) -> bool {
    file == "-" || file == "/dev/stdout"
}

pub fn export(host: &Host, snapshot: &Reference, file: OsString, format: Option<Format>) -> Result<Copied> {
    let (stdout, to_stdout) = (io::stdout(), is_stdout(&file));
    if to_stdout && stdout.is_terminal() {
        return Err(
            Code::Usage.error("standard output is a terminal; pipe the image somewhere, or name a file")
        );
    }
    let is_vhs =
        file == "-" || Path::new(&file).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("vhs"));
    let format = format.unwrap_or(if is_vhs { Format::Vhs } else { Format::Raw });
    let target = if to_stdout { "standard output".into() } else { file };
    let job = Job::Export { snapshot: find_or_pull(host, snapshot)?, target, format };
    snapshotter::run(host, job, to_stdout.then(|| stdout.as_fd()))
}

pub fn push(host: &Host, snapshot: &Reference, name: Option<Name>) -> Result<Pushed> {
    let push =
        || snapshotter::run(host, Job::Push { snapshot: host.get(snapshot, Kind::Snapshot)?, name }, None);
    push().context(|| format!("cannot push \"{snapshot}\""))
}

pub fn pull(host: &Host, snapshot: &Reference) -> Result<Pulled> {
    snapshotter::run(host, Job::Pull { reference: snapshot.clone() }, None)
        .context(|| format!("cannot pull \"{snapshot}\""))
}

pub fn verify(host: &Host, name: &Reference) -> Result<Verified> {
    let entry = host.catalog.get(name, &host.store)?;
    snapshotter::run(host, Job::Verify { entry }, None).context(|| format!("\"{name}\" fails verification"))
}

/// A snapshot on this host, or else from the store.
pub fn find_or_pull(host: &Host, snapshot: &Reference) -> Result<Entry> {
    match host.catalog.find(snapshot, &host.store)? {
        Some(entry) => entry.expect(Kind::Snapshot),
        None => snapshotter::run(host, Job::Pull { reference: snapshot.clone() }, None)
            .map(|pulled: Pulled| pulled.entry)
            .context(|| format!("cannot get \"{snapshot}\", which is not on this host")),
    }
}

/// Fetches again any layer that a power cut left incomplete, or that has been damaged since.
pub fn mend(host: &Host, layers: &[LayerId]) -> Result<()> {
    for &id in layers {
        let layer = Layer::open(host.root(), id)?;
        if layer.state() != State::Open && !matches!(layer.complete(), Ok(Some(_))) {
            return snapshotter::run(host, Job::Mend { layers: layers.into() }, None);
        }
    }
    Ok(())
}
