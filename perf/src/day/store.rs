//! A distant store that counts its requests, and throttles them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use snapblk_tests::MIB;
use snapblk_tests::host::Host;
use snapblk_tests::link::Link;
use snapblk_tests::minio::{BUCKET, Minio, host_at};
use snapblk_tests::proxy::{self, Message};

/// One request in this many is answered with `SlowDown`.
const THROTTLE_ODDS: u32 = 100;

pub struct BusyStore {
    minio: Minio,
    link: Arc<Link>,
    counts: Arc<Counts>,
    /// A host that is next to the store, and whose requests are neither counted nor throttled.
    pub admin: Host,
}

#[derive(Default)]
struct Counts {
    reads: AtomicUsize,
    lists: AtomicUsize,
    writes: AtomicUsize,
    throttled: AtomicUsize,
}

impl Counts {
    fn of(&self, request: &Message) -> &AtomicUsize {
        if request.is("GET", "list-type=") {
            &self.lists
        } else if request.is("GET", "") || request.is("HEAD", "") {
            &self.reads
        } else {
            &self.writes
        }
    }
}

impl BusyStore {
    pub fn start() -> Self {
        let minio = Minio::start();
        let counts = Arc::new(Counts::default());
        let counted = Arc::clone(&counts);
        let proxy = proxy::start(minio.address, move |request, forward| {
            if fastrand::u32(..THROTTLE_ODDS) == 0 {
                counted.throttled.fetch_add(1, Relaxed);
                return Some(Message::error(503, "SlowDown"));
            }
            counted.of(request).fetch_add(1, Relaxed);
            Some(forward(request))
        });
        Self {
            admin: minio.host(),
            link: Link::like_s3(proxy),
            minio,
            counts,
        }
    }

    pub fn new_host(&self) -> Host {
        host_at(self.link.address)
    }

    pub fn round_trips(&self, ms: f64) -> f64 {
        ms / 1e3 / self.link.delay.as_secs_f64()
    }

    /// Where MinIO keeps the objects of one kind.
    pub fn folder_of(&self, kind: &str) -> PathBuf {
        let bucket = self.minio.folder.path().join("data").join(BUCKET);
        assert!(bucket.join("team").is_dir());
        bucket.join("team").join(kind)
    }

    pub fn figures(&self) -> [(&'static str, f64); 6] {
        let count = |counter: &AtomicUsize| counter.load(Relaxed) as f64;
        [
            ("GET and HEAD requests", count(&self.counts.reads)),
            ("list requests", count(&self.counts.lists)),
            ("PUT and DELETE requests", count(&self.counts.writes)),
            ("throttled requests", count(&self.counts.throttled)),
            ("MiB downloaded", count(&self.link.down) / MIB as f64),
            ("MiB uploaded", count(&self.link.up) / MIB as f64),
        ]
    }
}
