//! `stats` in the OpenMetrics text format. The names here are part of the command line's contract.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use snapblk_backend::metrics::{Requests, bucket_seconds};

use crate::engine::commands::stats::{DiskStats, HostStats, Stats};

type Metric<T, V> = (&'static str, MetricType, &'static str, fn(&T) -> V);

const OF_HOST: &[Metric<HostStats, u64>] = &[
    (
        "cache_bytes",
        Gauge,
        "Space that all layers take.",
        |host| host.cached_bytes,
    ),
    ("cache_max_bytes", Gauge, "The cache's budget.", |host| {
        host.cache_max_bytes
    }),
    (
        "cache_hits",
        Counter,
        "Disks that started with all of their snapshot here.",
        |host| host.totals.hits,
    ),
    (
        "cache_misses",
        Counter,
        "Disks that started with some of it in the store.",
        |host| host.totals.misses,
    ),
    (
        "cache_hit_bytes",
        Counter,
        "Data of those snapshots that was here.",
        |host| host.totals.hit_bytes,
    ),
    (
        "cache_miss_bytes",
        Counter,
        "Data of those snapshots that was not.",
        |host| host.totals.miss_bytes,
    ),
    (
        "cache_evicted_bytes",
        Counter,
        "Space that eviction has freed.",
        |host| host.totals.evicted_bytes,
    ),
    (
        "store_downloaded_bytes",
        Counter,
        "Layers read from a store or a mirror.",
        |host| host.totals.downloaded_bytes,
    ),
    (
        "store_mirror_bytes",
        Counter,
        "Layers read from a mirror.",
        |host| host.totals.mirror_bytes,
    ),
    (
        "store_uploaded_bytes",
        Counter,
        "Layers written to a store.",
        |host| host.totals.uploaded_bytes,
    ),
    (
        "store_holds",
        Gauge,
        "Holds that this host has in stores.",
        |host| host.holds,
    ),
    (
        "free_bytes",
        Gauge,
        "Free space on the root's filesystem.",
        |host| host.free_bytes,
    ),
    (
        "unpushed_bytes",
        Gauge,
        "Data that would be lost with the root.",
        |host| host.unpushed_bytes,
    ),
    (
        "missing_bytes",
        Gauge,
        "Data of the disks that is only in a store.",
        |host| host.missing_bytes,
    ),
    (
        "owed_disks",
        Gauge,
        "Stopped, persistent disks whose push is owed.",
        |host| host.owed_disks,
    ),
    (
        "diverged_disks",
        Gauge,
        "Stopped, persistent disks that have diverged.",
        |host| host.diverged_disks,
    ),
];

const OF_DISK: &[Metric<DiskStats, Option<f64>>] = &[
    (
        "disk_overlay_bytes",
        Gauge,
        "Space that the overlay takes.",
        |disk| Some(disk.overlay_bytes as f64),
    ),
    (
        "disk_unpushed_bytes",
        Gauge,
        "Its data that would be lost with the root.",
        |disk| Some(disk.unpushed_bytes as f64),
    ),
    (
        "disk_missing_bytes",
        Gauge,
        "Its data that is only in a store.",
        |disk| Some(disk.missing_bytes as f64),
    ),
    (
        "disk_attached",
        Gauge,
        "Whether a VMM is connected.",
        |disk| Some(disk.server.as_ref()?.attached.into()),
    ),
    (
        "disk_stalled",
        Gauge,
        "Whether requests are being held.",
        |disk| Some(disk.server.as_ref()?.stalled.is_some().into()),
    ),
    (
        "disk_worker_restarts",
        Counter,
        "Workers that died or were replaced.",
        |disk| Some(disk.server.as_ref()?.worker_restarts as f64),
    ),
    ("disk_errors", Counter, "Requests that failed.", |disk| {
        Some(disk.counters.as_ref()?.errors as f64)
    }),
    (
        "disk_stalls",
        Counter,
        "Times that it began to hold requests.",
        |disk| Some(disk.counters.as_ref()?.stalls as f64),
    ),
    (
        "disk_misses",
        Counter,
        "Requests that waited for the store.",
        |disk| Some(disk.counters.as_ref()?.misses as f64),
    ),
    (
        "disk_limit_waits",
        Counter,
        "Times that it waited for a limit.",
        |disk| Some(disk.counters.as_ref()?.limit_waits as f64),
    ),
];

pub fn text(stats: Stats) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("snapblk"), String::new());
    registry.register_collector(Box::new(Sample(stats)));
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Sample(Stats);

impl Sample {
    /// Each served disk's requests of each kind, with their labels.
    fn requests(&self) -> impl Iterator<Item = ([(&str, &str); 2], &Requests)> {
        let served = self
            .0
            .disks
            .iter()
            .filter_map(|disk| Some((disk.name.as_str(), disk.counters.as_ref()?)));
        served.flat_map(|(disk, counters)| {
            counters
                .kinds()
                .map(|(kind, requests)| ([("disk", disk), ("op", kind)], requests))
        })
    }
}

impl Collector for Sample {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let write = |mut metric: prometheus_client::encoding::MetricEncoder<'_>,
                     kind,
                     value: f64| match kind {
            Counter => metric.encode_counter::<NoLabelSet, _, f64>(&value, None),
            _ => metric.encode_gauge(&value),
        };
        for (host, &(name, kind, help, value)) in self
            .0
            .host
            .iter()
            .flat_map(|host| OF_HOST.iter().map(move |metric| (host, metric)))
        {
            write(
                out.encode_descriptor(name, help, None, kind)?,
                kind,
                value(host) as f64,
            )?;
        }
        for &(name, kind, help, value) in OF_DISK {
            let mut family = out.encode_descriptor(name, help, None, kind)?;
            for (disk, value) in self
                .0
                .disks
                .iter()
                .filter_map(|disk| Some((disk.name.as_str(), value(disk)?)))
            {
                write(family.encode_family(&[("disk", disk)])?, kind, value)?;
            }
        }
        let mut family = out.encode_descriptor(
            "disk_bytes",
            "Data that was read and written.",
            None,
            Counter,
        )?;
        for (labels, requests) in self.requests() {
            write(
                family.encode_family(&labels)?,
                Counter,
                requests.bytes as f64,
            )?;
        }
        let mut family = out.encode_descriptor(
            "disk_request_seconds",
            "From taking a request to completing it.",
            None,
            Histogram,
        )?;
        for (
            labels,
            Requests {
                requests,
                seconds,
                buckets,
                ..
            },
        ) in self.requests()
        {
            let buckets = Vec::from_iter(
                (0..)
                    .map(|at| bucket_seconds(at).unwrap_or(f64::INFINITY))
                    .zip(buckets.iter().copied()),
            );
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(*seconds, *requests, &buckets, None)?;
        }
        Ok(())
    }
}
