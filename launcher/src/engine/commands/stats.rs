//! `stats`: the counters of served disks and of the host.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use snapblk_backend::metrics::{Readings, Requests};
use snapblk_backend::owner::control::{OwnerConnection, Status};
use snapblk_cache::catalog::{Entry, Kind, timestamp};
use snapblk_cache::host::counters::Totals;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Persistence, PushState};
use snapblk_cache::space::evict;
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety::{self, Need, Safety, Stored};
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;

#[derive(Debug)]
pub struct Stats {
    pub time: String,
    /// This is left out if a single disk was asked for.
    pub host: Option<HostStats>,
    /// The disk that was asked for, or else all that are served.
    pub disks: Vec<DiskStats>,
    /// The disks that owe a push, and whose server has ended or does not answer.
    pub owing: Vec<DiskStats>,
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
    /// The persistent disks that nobody serves, and that owe a push.
    pub owed_disks: u64,
    /// The persistent disks that have diverged.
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
    /// The age of its oldest write that no store has, or zero.
    pub unpushed_age: Duration,
    pub persistence: Option<Persistence>,
    pub server: Option<Status>,
    /// The totals since the server started.
    pub counters: Option<Readings>,
    /// The rates since the previous sample, or else since the server started.
    pub recent: Option<Recent>,
}

impl DiskStats {
    /// If it has diverged, the name that its changes go to.
    pub fn saved_as(&self) -> Option<&Name> {
        self.persistence.as_ref()?.saved_as.as_ref()
    }
}

#[derive(Debug)]
pub struct Recent {
    pub seconds: f64,
    pub read: Rates,
    pub write: Rates,
    pub flush: Rates,
}

impl Recent {
    fn between(earlier: Option<&Readings>, now: &Readings) -> Self {
        let change = now.since(earlier.unwrap_or(&Readings::default()));
        Self {
            seconds: change.seconds,
            read: Rates::of(&change.read, change.seconds),
            write: Rates::of(&change.write, change.seconds),
            flush: Rates::of(&change.flush, change.seconds),
        }
    }
}

/// The throughput and the latency of one kind of request.
#[derive(Debug)]
pub struct Rates {
    pub requests_per_second: f64,
    pub bytes_per_second: f64,
    /// Each percentile is the upper bound of the histogram bucket in which it falls.
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
}

impl Rates {
    fn of(requests: &Requests, seconds: f64) -> Self {
        Self {
            requests_per_second: requests.requests as f64 / seconds,
            bytes_per_second: requests.bytes as f64 / seconds,
            p50_seconds: requests.quantile_seconds(0.5),
            p99_seconds: requests.quantile_seconds(0.99),
        }
    }
}

/// Takes a sample of one disk, or of the host and all that it serves. Rates count from the
/// `previous` sample.
pub fn stats(host: &Host, disk: Option<&Reference>, previous: Option<&Stats>) -> Result<Stats> {
    match disk {
        Some(disk) => sample_one_disk(host, disk, previous),
        None => sample_host(host, previous),
    }
}

fn sample_one_disk(host: &Host, disk: &Reference, previous: Option<&Stats>) -> Result<Stats> {
    let disk = host.get(disk, Kind::Disk)?;
    let answer = match OwnerConnection::connect(host.root(), disk.record.id)? {
        Some(server) => server.readings()?,
        None => None,
    };
    let disks = vec![disk_stats(host, &disk, answer, previous)?];
    Ok(Stats {
        time: timestamp(SystemTime::now()),
        host: None,
        disks,
        owing: Vec::new(),
    })
}

fn sample_host(host: &Host, previous: Option<&Stats>) -> Result<Stats> {
    let mut all_disks = host.catalog.list("")?;
    all_disks.retain(|entry| entry.record.kind == Kind::Disk);

    let mut served = Vec::new();
    let mut owing = Vec::new();
    for disk in &all_disks {
        let answer = ask_server(host, disk)?;
        if answer.is_some() {
            served.push(disk_stats(host, disk, answer, previous)?);
        } else if let Some(persistence) = host.catalog.persistence(disk.record.id)?
            && persistence.state == PushState::Owed
        {
            owing.push(disk_stats(host, disk, None, None)?);
        }
    }

    let host_stats = host_stats(host, &all_disks, owing.len() as u64)?;
    Ok(Stats {
        time: timestamp(SystemTime::now()),
        host: Some(host_stats),
        disks: served,
        owing,
    })
}

/// A server that does not answer counts as stopped, so that it cannot hide the others.
fn ask_server(host: &Host, disk: &Entry) -> Result<Option<(Status, Readings)>> {
    let Some(server) = OwnerConnection::connect(host.root(), disk.record.id)? else {
        return Ok(None);
    };
    match server.readings() {
        Ok(answer) => Ok(answer),
        Err(error) => {
            host.note(format_args!("{disk}: {error}"));
            Ok(None)
        }
    }
}

fn disk_stats(
    host: &Host,
    disk: &Entry,
    answer: Option<(Status, Readings)>,
    previous: Option<&Stats>,
) -> Result<DiskStats> {
    let record = &disk.record;
    let recent = answer.as_ref().map(|(server, now)| {
        let earlier = previous.and_then(|previous| earlier_counters(previous, record.id, server));
        Recent::between(earlier, now)
    });
    let (server, counters) = answer.unzip();

    let overlay_bytes = match record.layers.last() {
        Some(&overlay) => layer::allocated_bytes(host.root(), overlay),
        None => 0,
    };
    let oldest_write = safety::oldest_unpushed_write(&host.catalog, &record.layers)?;
    let unpushed_age = oldest_write.and_then(|time| time.elapsed().ok());
    Ok(DiskStats {
        name: disk.name.clone(),
        id: record.id,
        overlay_bytes,
        unpushed_bytes: unpushed_bytes(host, record.all_layers())?,
        missing_bytes: Residency::of_record(&host.catalog, record)?.missing_bytes,
        unpushed_age: unpushed_age.unwrap_or_default(),
        persistence: host.catalog.persistence(record.id)?,
        server,
        counters,
        recent,
    })
}

/// A disk's counters in an earlier sample, if it had the same server. A new one starts from zero.
fn earlier_counters<'a>(sample: &'a Stats, id: RecordId, server: &Status) -> Option<&'a Readings> {
    let disk = sample.disks.iter().find(|disk| disk.id == id)?;
    if disk.server.as_ref()?.pid != server.pid {
        return None;
    }
    disk.counters.as_ref()
}

fn host_stats(host: &Host, all_disks: &[Entry], owed_disks: u64) -> Result<HostStats> {
    let root = host.root();
    let cached = evict::cached(root)?;
    let totals = Totals::read(root);

    let mut diverged_disks = 0;
    for disk in all_disks {
        let persistence = host.catalog.persistence(disk.record.id)?;
        if persistence.is_some_and(|known| known.shown_state() == PushState::Diverged) {
            diverged_disks += 1;
        }
    }

    let mut layers_in_root: HashSet<LayerId> = cached.iter().map(|layer| layer.id).collect();
    // A store inside the root also has the layers that were evicted to it.
    if Stored::at(&host.catalog, &host.store) == Stored::InRoot {
        layers_in_root.extend(host.catalog.layers_in(&host.store)?);
    }

    let filesystem = rustix::fs::statvfs(root.path())?;
    Ok(HostStats {
        cached_bytes: cached.iter().map(|layer| layer.bytes).sum(),
        cache_max_bytes: evict::budget_bytes(root, host.config.cache.max_bytes)?,
        free_bytes: filesystem.f_bavail * filesystem.f_frsize,
        unpushed_bytes: unpushed_bytes(host, layers_in_root)?,
        missing_bytes: missing_bytes(host, all_disks)?,
        owed_disks,
        diverged_disks,
        holds: host.catalog.holds()?.len() as u64,
        hit_rate: totals.hit_rate(),
        totals,
    })
}

/// The data of some disks that is only in a store. A layer that they share counts once.
fn missing_bytes(host: &Host, disks: &[Entry]) -> Result<u64> {
    Residency::missing_bytes_of(&host.catalog, disks.iter().map(|disk| &disk.record))
}

/// The data of those layers that are needed, and that no store outside the root has.
fn unpushed_bytes(host: &Host, layers: impl IntoIterator<Item = LayerId>) -> Result<u64> {
    let mut bytes = 0;
    for id in layers {
        let safety = Safety::of(&host.catalog, id)?;
        if safety.need != Need::Garbage && safety.stored != Stored::Outside {
            let residency = Residency::of(&host.catalog, id, None)?;
            bytes += residency.resident_bytes + residency.missing_bytes;
        }
    }
    Ok(bytes)
}
