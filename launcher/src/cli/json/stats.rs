//! The result of `stats`.

use serde::Serialize;
use snapblk_backend::metrics;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;

use super::cache::Totals;
use super::server::Server;
use crate::engine::commands::stats;

#[derive(Serialize)]
pub struct Stats {
    time: String,
    host: Option<Host>,
    disks: Vec<Disk>,
}

impl From<&stats::Stats> for Stats {
    fn from(stats: &stats::Stats) -> Self {
        Self {
            time: stats.time.clone(),
            host: stats.host.as_ref().map(Host::from),
            disks: stats.disks.iter().map(Disk::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct Host {
    cached_bytes: u64,
    cache_max_bytes: u64,
    free_bytes: u64,
    unpushed_bytes: u64,
    missing_bytes: u64,
    owed_disks: u64,
    diverged_disks: u64,
    holds: u64,
    hit_rate: Option<f64>,
    #[serde(flatten)]
    totals: Totals,
}

impl From<&stats::HostStats> for Host {
    fn from(host: &stats::HostStats) -> Self {
        Self {
            cached_bytes: host.cached_bytes,
            cache_max_bytes: host.cache_max_bytes,
            free_bytes: host.free_bytes,
            unpushed_bytes: host.unpushed_bytes,
            missing_bytes: host.missing_bytes,
            owed_disks: host.owed_disks,
            diverged_disks: host.diverged_disks,
            holds: host.holds,
            hit_rate: host.hit_rate,
            totals: Totals::from(&host.totals),
        }
    }
}

#[derive(Serialize)]
struct Disk {
    name: Name,
    id: RecordId,
    overlay_bytes: u64,
    unpushed_bytes: u64,
    missing_bytes: u64,
    unpushed_age_seconds: f64,
    persistent: bool,
    diverged: bool,
    server: Option<Server>,
    counters: Option<Counters>,
    recent: Option<Recent>,
}

impl From<&stats::DiskStats> for Disk {
    fn from(disk: &stats::DiskStats) -> Self {
        Self {
            name: disk.name.clone(),
            id: disk.id,
            overlay_bytes: disk.overlay_bytes,
            unpushed_bytes: disk.unpushed_bytes,
            missing_bytes: disk.missing_bytes,
            unpushed_age_seconds: disk.unpushed_age.as_secs_f64(),
            persistent: disk.persistence.is_some(),
            diverged: disk.saved_as().is_some(),
            server: disk.server.as_ref().map(Server::from),
            counters: disk.counters.as_ref().map(Counters::from),
            recent: disk.recent.as_ref().map(Recent::from),
        }
    }
}

#[derive(Serialize)]
struct Counters {
    seconds: f64,
    read: Requests,
    write: Requests,
    flush: Requests,
    other: Requests,
    errors: u64,
    stalls: u64,
    misses: u64,
    limit_waits: u64,
}

impl From<&metrics::Readings> for Counters {
    fn from(readings: &metrics::Readings) -> Self {
        Self {
            seconds: readings.seconds,
            read: Requests::from(&readings.read),
            write: Requests::from(&readings.write),
            flush: Requests::from(&readings.flush),
            other: Requests::from(&readings.other),
            errors: readings.errors,
            stalls: readings.stalls,
            misses: readings.misses,
            limit_waits: readings.limit_waits,
        }
    }
}

#[derive(Serialize)]
struct Requests {
    requests: u64,
    bytes: u64,
    seconds: f64,
    buckets: Vec<u64>,
}

impl From<&metrics::Requests> for Requests {
    fn from(requests: &metrics::Requests) -> Self {
        Self {
            requests: requests.requests,
            bytes: requests.bytes,
            seconds: requests.seconds,
            buckets: requests.buckets.clone(),
        }
    }
}

#[derive(Serialize)]
struct Recent {
    seconds: f64,
    read: Rates,
    write: Rates,
    flush: Rates,
}

impl From<&stats::Recent> for Recent {
    fn from(recent: &stats::Recent) -> Self {
        Self {
            seconds: recent.seconds,
            read: Rates::from(&recent.read),
            write: Rates::from(&recent.write),
            flush: Rates::from(&recent.flush),
        }
    }
}

#[derive(Serialize)]
struct Rates {
    requests_per_second: f64,
    bytes_per_second: f64,
    p50_seconds: Option<f64>,
    p99_seconds: Option<f64>,
}

impl From<&stats::Rates> for Rates {
    fn from(rates: &stats::Rates) -> Self {
        Self {
            requests_per_second: rates.requests_per_second,
            bytes_per_second: rates.bytes_per_second,
            p50_seconds: rates.p50_seconds,
            p99_seconds: rates.p99_seconds,
        }
    }
}
