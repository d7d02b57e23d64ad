//! The commands that read or move whole layers, each as a job for the snapshotter.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use snapblk_backend::owner::control::Keeper;
use snapblk_cache::catalog::{Entry, Kind, Layered, Part};
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{
    self, Annotations, Copied, Format, Pulled, Push, Pushed, Succession, Verified,
};

use super::restore::{self, Base};
use super::{persist, snapshotter};
use crate::engine::host::Host;

pub fn import(
    host: &Host,
    source: OsString,
    name: Name,
    size_bytes: Option<u64>,
    format: Option<Format>,
    annotations: Annotations,
) -> Result<Copied> {
    let stdin = io::stdin();
    let is_stdin = source == "-" || source == "/dev/stdin";
    if is_stdin && stdin.is_terminal() {
        return Err(
            Code::Usage.error("standard input is a terminal; pipe an image in, or name a file")
        );
    }
    let source = if is_stdin {
        "standard input".into()
    } else {
        source
    };
    snapshotter::run_with_stream(
        host,
        jobs::Import {
            source,
            name,
            size_bytes,
            format,
            annotations,
        },
        is_stdin.then(|| stdin.as_fd()),
    )
}

/// Whether `export` to this file writes to standard output.
pub fn is_stdout(file: &OsStr) -> bool {
    file == "-" || file == "/dev/stdout"
}

pub fn export(
    host: &Host,
    snapshot: &Reference,
    part: Part,
    file: OsString,
    format: Option<Format>,
) -> Result<Copied> {
    let (stdout, to_stdout) = (io::stdout(), is_stdout(&file));
    if to_stdout && stdout.is_terminal() {
        return Err(Code::Usage
            .error("standard output is a terminal; pipe the image somewhere, or name a file"));
    }
    let is_vhs = part == Part::Disk
        && (file == "-"
            || Path::new(&file)
                .extension()
                .is_some_and(|ending| ending.eq_ignore_ascii_case("vhs")));
    let format = format.unwrap_or(if is_vhs { Format::Vhs } else { Format::Raw });
    if part != Part::Disk && format == Format::Vhs {
        return Err(Code::Usage.error("a .vhs holds a disk; leave --format out"));
    }
    let target = if to_stdout {
        "standard output".into()
    } else {
        file
    };
    // A pull would fetch the other parts too.
    let base = (part != Part::Disk)
        .then(|| Base::find(host, snapshot))
        .transpose()?;
    let snapshot = base.as_ref().map_or_else(
        || find_or_pull(host, snapshot),
        |base| Ok(base.entry.clone()),
    )?;
    let job = jobs::Export {
        part: part_of(&snapshot, part)?,
        snapshot,
        target,
        format,
    };
    let exported = snapshotter::run_with_stream(host, job, to_stdout.then(|| stdout.as_fd()));
    base.map(drop)
        .inspect(|()| snapshotter::release_holds_later(host));
    exported
}

/// Fails if the record lacks the part.
pub fn part_of(entry: &Entry, part: Part) -> Result<Layered> {
    let remedy = "\"snapblk suspend\" and \"snapblk snapshot --memory\" store one";
    entry
        .record
        .part(part)
        .ok_or_else(|| Code::NotFound.error(format!("\"{entry}\" has no suspended VM; {remedy}")))
}

pub fn push(host: &Host, reference: &Reference, name: Option<Name>) -> Result<Pushed> {
    let push = || {
        let snapshot = restore::get_here(host, reference)?;
        if snapshot.record.kind == Kind::Disk {
            return persist::push(host, &snapshot, name);
        }
        let succession = if name.is_some() {
            Succession::Next
        } else {
            Succession::First
        };
        let name = name.unwrap_or_else(|| snapshot.name.clone());
        snapshotter::run(
            host,
            Push {
                snapshot,
                name,
                succession,
                writer: None,
                keep: None,
            },
        )
    };
    push().context(|| format!("cannot push \"{reference}\""))
}

#[derive(Debug)]
pub struct AllPushed {
    pub pushes: Vec<Pushed>,
}

/// Pushes each persistent disk that is owed a push and that nobody serves. One failure does not stop the others.
pub fn push_owed(host: &Host) -> Result<AllPushed> {
    let mut results = Vec::new();
    for disk in host.catalog.disks()? {
        if persist::owes_push(host, &disk.record)?
            && Keeper::connect(host.root(), disk.record.id)?.is_none()
        {
            let pushed = persist::push_changes(host, &disk, Policy::default());
            results.extend(
                pushed
                    .context(|| format!("cannot push \"{disk}\""))
                    .transpose(),
            );
        }
    }
    results
        .iter()
        .filter_map(|result| result.as_ref().err())
        .skip(1)
        .for_each(|error| host.note(error));
    Ok(AllPushed {
        pushes: results.into_iter().collect::<Result<_>>()?,
    })
}

pub fn pull(host: &Host, snapshot: &Reference) -> Result<Pulled> {
    snapshotter::run(
        host,
        jobs::Pull {
            reference: snapshot.clone(),
        },
    )
    .context(|| format!("cannot pull \"{snapshot}\""))
}

pub fn verify(host: &Host, name: &Reference, remote: bool) -> Result<Verified> {
    let verified = if remote {
        snapshotter::run(
            host,
            jobs::VerifyRemote {
                reference: name.clone(),
            },
        )
    } else {
        let (entry, _layers) = restore::lock_current(host, restore::get_here(host, name)?)?;
        snapshotter::run(host, jobs::Verify { entry })
    };
    verified.context(|| format!("\"{name}\" fails verification"))
}

/// A snapshot on this host, or else from the store.
pub fn find_or_pull(host: &Host, snapshot: &Reference) -> Result<Entry> {
    match host.find(snapshot)? {
        Some(entry) => entry.expect(Kind::Snapshot),
        None => snapshotter::run(
            host,
            jobs::Pull {
                reference: snapshot.clone(),
            },
        )
        .map(|pulled: Pulled| pulled.entry)
        .context(|| format!("cannot get \"{snapshot}\", which is not on this host")),
    }
}

/// Opens layers for copying, once any that was evicted, cut short or damaged has been fetched.
pub fn open(host: &Host, layers: &[LayerId]) -> Result<Stack> {
    let _locks = layers
        .iter()
        .map(|&id| Layer::open(host.root(), id))
        .collect::<Result<Vec<_>>>()?;
    Stack::open(host.root(), layers)
        .or_else(|_| mend(host, layers).and_then(|()| Stack::open(host.root(), layers)))
}

/// Fetches all that this host lacks of some layers.
pub fn mend(host: &Host, layers: &[LayerId]) -> Result<()> {
    snapshotter::run(
        host,
        jobs::FetchMissing {
            layers: layers.into(),
        },
    )
}
