//! `stats` in the OpenMetrics text format.
//!
//! The metrics' names are part of the command line's contract.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use snapblk_backend::metrics::{Requests, bucket_seconds};

use crate::engine::commands::stats::{DiskStats, HostStats, Stats};

/// A gauge or a counter, and how to read its value from a sample of type `T`.
struct Metric<T, V> {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    value: fn(&T) -> V,
}

const HOST_METRICS: &[Metric<HostStats, u64>] = &[
    Metric {
        name: "cache_bytes",
        kind: Gauge,
        help: "Space that all layers take.",
        value: |host| host.cached_bytes,
    },
    Metric {
        name: "cache_max_bytes",
        kind: Gauge,
        help: "The cache's budget.",
        value: |host| host.cache_max_bytes,
    },
    Metric {
        name: "cache_hits",
        kind: Counter,
        help: "Disks that started with all of their snapshot on this host.",
        value: |host| host.totals.hits,
    },
    Metric {
        name: "cache_misses",
        kind: Counter,
        help: "Disks that started with part of their snapshot only in the store.",
        value: |host| host.totals.misses,
    },
    Metric {
        name: "cache_hit_bytes",
        kind: Counter,
        help: "Snapshot data that was on this host when a disk started.",
        value: |host| host.totals.hit_bytes,
    },
    Metric {
        name: "cache_miss_bytes",
        kind: Counter,
        help: "Snapshot data that was only in the store when a disk started.",
        value: |host| host.totals.miss_bytes,
    },
    Metric {
        name: "cache_evicted_bytes",
        kind: Counter,
        help: "Space that eviction has freed.",
        value: |host| host.totals.evicted_bytes,
    },
    Metric {
        name: "store_downloaded_bytes",
        kind: Counter,
        help: "Layer data that was read from a store or a mirror.",
        value: |host| host.totals.downloaded_bytes,
    },
    Metric {
        name: "store_mirror_bytes",
        kind: Counter,
        help: "Layer data that was read from a mirror.",
        value: |host| host.totals.mirror_bytes,
    },
    Metric {
        name: "store_uploaded_bytes",
        kind: Counter,
        help: "Layer data that was written to a store.",
        value: |host| host.totals.uploaded_bytes,
    },
    Metric {
        name: "store_holds",
        kind: Gauge,
        help: "Holds that this host has in stores.",
        value: |host| host.holds,
    },
    Metric {
        name: "free_bytes",
        kind: Gauge,
        help: "Free space on the root's filesystem.",
        value: |host| host.free_bytes,
    },
    Metric {
        name: "unpushed_bytes",
        kind: Gauge,
        help: "Data that would be lost with the root.",
        value: |host| host.unpushed_bytes,
    },
    Metric {
        name: "missing_bytes",
        kind: Gauge,
        help: "Data of the disks that is only in a store.",
        value: |host| host.missing_bytes,
    },
    Metric {
        name: "owed_disks",
        kind: Gauge,
        help: "Stopped, persistent disks whose push is owed.",
        value: |host| host.owed_disks,
    },
    Metric {
        name: "diverged_disks",
        kind: Gauge,
        help: "Persistent disks that have diverged.",
        value: |host| host.diverged_disks,
    },
];

/// A metric that only a server knows has no value for a stopped disk.
const DISK_METRICS: &[Metric<DiskStats, Option<f64>>] = &[
    Metric {
        name: "disk_overlay_bytes",
        kind: Gauge,
        help: "Space that the overlay takes.",
        value: |disk| Some(disk.overlay_bytes as f64),
    },
    Metric {
        name: "disk_unpushed_bytes",
        kind: Gauge,
        help: "The disk's data that would be lost with the root.",
        value: |disk| Some(disk.unpushed_bytes as f64),
    },
    Metric {
        name: "disk_unpushed_age_seconds",
        kind: Gauge,
        help: "The age of the disk's oldest write that no store has.",
        value: |disk| Some(disk.unpushed_age.as_secs_f64()),
    },
    Metric {
        name: "disk_persistent",
        kind: Gauge,
        help: "Whether the disk is persistent.",
        value: |disk| Some(disk.persistence.is_some().into()),
    },
    Metric {
        name: "disk_diverged",
        kind: Gauge,
        help: "Whether the disk has diverged.",
        value: |disk| Some(disk.saved_as().is_some().into()),
    },
    Metric {
        name: "disk_missing_bytes",
        kind: Gauge,
        help: "The disk's data that is only in a store.",
        value: |disk| Some(disk.missing_bytes as f64),
    },
    Metric {
        name: "disk_attached",
        kind: Gauge,
        help: "Whether a VMM is connected.",
        value: |disk| Some(disk.server.as_ref()?.attached.into()),
    },
    Metric {
        name: "disk_stalled",
        kind: Gauge,
        help: "Whether requests are being held.",
        value: |disk| Some(disk.server.as_ref()?.stalled.is_some().into()),
    },
    Metric {
        name: "disk_worker_restarts",
        kind: Counter,
        help: "Workers that died or were replaced.",
        value: |disk| Some(disk.server.as_ref()?.worker_restarts as f64),
    },
    Metric {
        name: "disk_errors",
        kind: Counter,
        help: "Requests that failed.",
        value: |disk| Some(disk.counters.as_ref()?.errors as f64),
    },
    Metric {
        name: "disk_stalls",
        kind: Counter,
        help: "Times that the server began to hold requests.",
        value: |disk| Some(disk.counters.as_ref()?.stalls as f64),
    },
    Metric {
        name: "disk_misses",
        kind: Counter,
        help: "Requests that waited for the store.",
        value: |disk| Some(disk.counters.as_ref()?.misses as f64),
    },
    Metric {
        name: "disk_limit_waits",
        kind: Counter,
        help: "Times that the server waited for one of the disk's limits.",
        value: |disk| Some(disk.counters.as_ref()?.limit_waits as f64),
    },
];

pub fn text(mut stats: Stats) -> String {
    // An alert on a disk's unpushed writes must not end because its server has died.
    stats.disks.append(&mut stats.owing);
    let mut registry = Registry::with_prefix("snapblk");
    registry.register_collector(Box::new(Sample { stats }));

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Sample {
    stats: Stats,
}

impl Collector for Sample {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        if let Some(host) = &self.stats.host {
            encode_host(&mut out, host)?;
        }
        encode_disks(&mut out, &self.stats.disks)?;

        let series = request_series(&self.stats.disks);
        encode_request_bytes(&mut out, &series)?;
        encode_request_latency(&mut out, &series)
    }
}

fn encode_host(out: &mut DescriptorEncoder<'_>, host: &HostStats) -> fmt::Result {
    for metric in HOST_METRICS {
        let encoder = out.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
        let value = (metric.value)(host);
        encode_value(encoder, metric.kind, value as f64)?;
    }
    Ok(())
}

fn encode_disks(out: &mut DescriptorEncoder<'_>, disks: &[DiskStats]) -> fmt::Result {
    for metric in DISK_METRICS {
        let mut family = out.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
        for disk in disks {
            if let Some(value) = (metric.value)(disk) {
                let labels = [("disk", disk.name.as_str())];
                encode_value(family.encode_family(&labels)?, metric.kind, value)?;
            }
        }
    }
    Ok(())
}

/// One served disk's requests of one kind.
struct RequestSeries<'a> {
    labels: [(&'static str, &'a str); 2],
    requests: &'a Requests,
}

fn request_series(disks: &[DiskStats]) -> Vec<RequestSeries<'_>> {
    let mut series = Vec::new();
    for disk in disks {
        let Some(counters) = &disk.counters else {
            continue;
        };
        for (kind, requests) in counters.kinds() {
            let labels = [("disk", disk.name.as_str()), ("op", kind)];
            series.push(RequestSeries { labels, requests });
        }
    }
    series
}

fn encode_request_bytes(
    out: &mut DescriptorEncoder<'_>,
    series: &[RequestSeries<'_>],
) -> fmt::Result {
    let help = "Data that was read and written.";
    let mut family = out.encode_descriptor("disk_bytes", help, None, Counter)?;
    for RequestSeries { labels, requests } in series {
        let encoder = family.encode_family(labels)?;
        encode_value(encoder, Counter, requests.bytes as f64)?;
    }
    Ok(())
}

fn encode_request_latency(
    out: &mut DescriptorEncoder<'_>,
    series: &[RequestSeries<'_>],
) -> fmt::Result {
    let help = "Time from taking a request to completing it.";
    let mut family = out.encode_descriptor("disk_request_seconds", help, None, Histogram)?;
    for RequestSeries { labels, requests } in series {
        let mut buckets = Vec::new();
        for (index, &count) in requests.buckets.iter().enumerate() {
            // The last bucket has no upper bound.
            let upper_bound = bucket_seconds(index).unwrap_or(f64::INFINITY);
            buckets.push((upper_bound, count));
        }
        let mut encoder = family.encode_family(labels)?;
        encoder.encode_histogram::<NoLabelSet>(
            requests.seconds,
            requests.requests,
            &buckets,
            None,
        )?;
    }
    Ok(())
}

fn encode_value(mut encoder: MetricEncoder<'_>, kind: MetricType, value: f64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, f64>(&value, None),
        _ => encoder.encode_gauge(&value),
    }
}
