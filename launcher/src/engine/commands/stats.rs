//! `stats`: the counters of served disks and of the host.

use std::collections::HashSet;
use std::time::SystemTime;

use snapblk_backend::metrics::Readings;
use snapblk_backend::owner::control::{Keeper, Status};
use snapblk_cache::catalog::{Entry, Kind, timestamp};
use snapblk_cache::host::counters::Totals;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::Standing;
use snapblk_cache::space::evict;
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety::{Need, Safety, Stored};
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;

#[derive(Debug)]
pub struct Stats {
    pub time: String,
    /// Not there for a single disk.
    pub host: Option<HostStats>,
    /// The disk that was asked for, or else those that are served.
    pub disks: Vec<DiskStats>,
}

#[derive(Debug)]
pub struct HostStats {
    pub cached_bytes: u64,
    pub cache_max_bytes: u64,
    pub free_bytes: u64,
    /// The data that would be lost with the root.
    pub unpushed_bytes: u64,
    /// The data of the disks that is only in a store.
    pub missing_bytes: u64,
    /// The persistent disks that nobody serves, and whose push is owed.
    pub owed_disks: u64,
    pub diverged_disks: u64,
    pub holds: u64,
    pub hit_rate: Option<f64>,
    pub totals: Totals,
}

#[derive(Debug)]
pub struct DiskStats {
    pub name: Name,
    pub id: RecordId,
    pub overlay_bytes: u64,
    pub unpushed_bytes: u64,
    pub missing_bytes: u64,
    pub server: Option<Status>,
    /// Since the server started.
    pub counters: Option<Readings>,
    /// Since the last sample, or else since the server started.
    pub recent: Option<Recent>,
}

#[derive(Debug)]
pub struct Recent {
    pub seconds: f64,
    pub read: Pace,
    pub write: Pace,
    pub flush: Pace,
}

#[derive(Debug)]
pub struct Pace {
    pub requests_per_second: f64,
    pub bytes_per_second: f64,
    /// The upper bounds of the buckets that hold these shares of the requests.
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
}

pub fn stats(host: &Host, disk: Option<&Reference>, last: Option<&Stats>) -> Result<Stats> {
    let mut all = disk.map_or_else(
        || host.catalog.list(""),
        |disk| host.get(disk, Kind::Disk).map(|disk| vec![disk]),
    )?;
    all.retain(|entry| entry.record.kind == Kind::Disk);
    let (mut disks, mut stopped) = (Vec::new(), Vec::new());
    for entry in &all {
        let served = Keeper::connect(host.root(), entry.record.id)?
            .map(Keeper::readings)
            .transpose();
        // One server that hangs must not hide the others.
        let served = if disk.is_some() {
            served?
        } else {
            served.unwrap_or_else(|error| (host.note(format_args!("{entry}: {error}")), None).1)
        };
        match served.flatten() {
            None if disk.is_none() => stopped.push(entry.record.id),
            served => disks.push(of_disk(host, entry, served, last)?),
        }
    }
    let host = disk
        .is_none()
        .then(|| of_host(host, &all, &stopped))
        .transpose()?;
    Ok(Stats {
        time: timestamp(SystemTime::now()),
        host,
        disks,
    })
}

fn of_disk(
    host: &Host,
    disk: &Entry,
    served: Option<(Status, Readings)>,
    last: Option<&Stats>,
) -> Result<DiskStats> {
    let (id, layers, (server, counters)) = (disk.record.id, &disk.record.layers, served.unzip());
    let pid = |server: &Option<Status>| server.as_ref().map(|server| server.pid);
    let last = last
        .iter()
        .flat_map(|last| &last.disks)
        .find(|last| last.id == id && pid(&last.server) == pid(&server));
    let recent = counters.as_ref().map(|now| {
        let since = now.since(
            &last
                .and_then(|last| last.counters.clone())
                .unwrap_or_default(),
        );
        let [read, write, flush] = [&since.read, &since.write, &since.flush].map(|kind| Pace {
            requests_per_second: kind.requests as f64 / since.seconds,
            bytes_per_second: kind.bytes as f64 / since.seconds,
            p50_seconds: kind.quantile_seconds(0.5),
            p99_seconds: kind.quantile_seconds(0.99),
        });
        Recent {
            seconds: since.seconds,
            read,
            write,
            flush,
        }
    });
    Ok(DiskStats {
        name: disk.name.clone(),
        id,
        overlay_bytes: layers
            .last()
            .map_or(0, |&overlay| layer::allocated_bytes(host.root(), overlay)),
        unpushed_bytes: unpushed_bytes(host, disk.record.all_layers().into_iter())?,
        missing_bytes: Residency::of_stack(&host.catalog, &disk.record.all_layers())?.missing_bytes,
        server,
        counters,
        recent,
    })
}

fn of_host(host: &Host, disks: &[Entry], stopped: &[RecordId]) -> Result<HostStats> {
    let (root, cached, totals) = (
        host.root(),
        evict::cached(host.root())?,
        Totals::read(host.root()),
    );
    let under_disks: HashSet<LayerId> = disks
        .iter()
        .flat_map(|disk| disk.record.all_layers())
        .collect();
    let standings = stopped
        .iter()
        .map(|&id| host.catalog.persistence(id))
        .collect::<Result<Vec<_>>>()?;
    let count = |state| {
        standings
            .iter()
            .flatten()
            .filter(|known| known.state == state)
            .count() as u64
    };
    // A store inside the root also has the layers that were evicted to it.
    let mut all_layers: HashSet<LayerId> = cached.iter().map(|layer| layer.id).collect();
    if Stored::at(&host.catalog, &host.store) == Stored::InRoot {
        all_layers.extend(host.catalog.layers_in(&host.store)?);
    }
    let space = rustix::fs::statvfs(root.path())?;
    Ok(HostStats {
        cached_bytes: cached.iter().map(|layer| layer.bytes).sum(),
        cache_max_bytes: evict::budget_bytes(root, host.config.cache.max_bytes)?,
        free_bytes: space.f_bavail * space.f_frsize,
        unpushed_bytes: unpushed_bytes(host, all_layers.into_iter())?,
        missing_bytes: Residency::of_stack(&host.catalog, &Vec::from_iter(under_disks))?
            .missing_bytes,
        owed_disks: count(Standing::Owed),
        diverged_disks: count(Standing::Diverged),
        holds: host.catalog.holds()?.len() as u64,
        hit_rate: totals.hit_rate(),
        totals,
    })
}

fn unpushed_bytes(host: &Host, layers: impl Iterator<Item = LayerId>) -> Result<u64> {
    let mut bytes = 0;
    for id in layers {
        let Safety { need, stored, .. } = Safety::of(&host.catalog, id)?;
        if need != Need::Garbage && stored != Stored::Outside {
            let Residency {
                resident_bytes,
                missing_bytes,
            } = Residency::of(&host.catalog, id, None)?;
            bytes += resident_bytes + missing_bytes;
        }
    }
    Ok(bytes)
}
