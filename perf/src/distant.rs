//! A store at the far end of a slow link, and cold hosts that start from it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, Server, number};
use snapblk_tests::link::Link;
use snapblk_tests::minio::{BUCKET, Minio, host_at};
use snapblk_tests::process::{descendants, tool};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;

/// A store, the link to it, and a host that is next to it.
pub struct Distant {
    pub minio: Minio,
    pub link: Arc<Link>,
    pub source: Host,
}

impl Distant {
    pub fn new() -> Self {
        let minio = Minio::start();
        Self {
            link: Link::like_s3(minio.address),
            source: minio.host(),
            minio,
        }
    }

    /// Pushes the Debian image as `debian`, and returns its stored length.
    pub fn with_debian(options: &Options) -> (Self, f64) {
        let distant = Self::new();
        tool(
            distant
                .source
                .command("import")
                .arg(options.debian())
                .arg("debian"),
        );
        let stored = number(&distant.source.ok("push debian")["uploaded_bytes"]) as f64;
        (distant, stored)
    }

    /// An empty host at the far end of the link.
    pub fn cold(&self) -> Host {
        rustix::fs::sync();
        host_at(self.link.address)
    }

    /// Returns once the link has carried nothing for three seconds.
    pub fn wait_until_quiet(&self) {
        loop {
            let before = self.link.down.load(Ordering::Relaxed);
            std::thread::sleep(Duration::from_secs(3));
            if self.link.down.load(Ordering::Relaxed) == before {
                return;
            }
        }
    }

    pub fn url(&self, key: &str) -> String {
        format!("http://{}/{BUCKET}/{key}", self.link.address)
    }

    pub fn round_trips(&self, ms: f64) -> f64 {
        ms / 1e3 / self.link.delay.as_secs_f64()
    }

    /// Pushes a snapshot with this much data in this many layers, of which `random_bytes` of each MiB do not compress.
    pub fn push(&self, name: &str, bytes: usize, layers: usize, random_bytes: usize) {
        self.source
            .ok(&format!("create {name}-disk --size {bytes}"));
        let server = self.source.serve(&format!("{name}-disk"));
        let (mut client, mut data) = (server.connect(), vec![1; MIB]);
        for layer in 0..layers {
            for at in (layer * bytes / layers..(layer + 1) * bytes / layers).step_by(MIB) {
                let random = if at == 0 { MIB } else { random_bytes };
                data[..random].copy_from_slice(&noise(at as u64, random));
                client.write(at, &data);
                data[..random].fill(1);
            }
            self.source
                .ok(&format!("snapshot {name}-disk {name}-{layer}"));
        }
        self.source
            .ok(&format!("push {name}-{} --as {name}", layers - 1));
        drop((client, server));
        self.source.ok(&format!("rm --prefix {name}"));
    }
}

/// Creates a disk, serves it, and reads its first block.
pub fn start(host: &Host, create: &str, serve: &str) -> (Client, Server) {
    host.ok(&format!("create disk {create}"));
    let server = host.serve(&format!("disk {serve}"));
    let mut client = server.connect();
    client.read(0, BLOCK);
    (client, server)
}

/// Ends a host's daemon before the next turn, since it would go on with its fill.
pub fn finish(host: Host, server: Server) {
    let helpers = descendants(server.keeper);
    drop(server);
    helpers
        .into_iter()
        .for_each(|pid| snapblk_tests::process::signal(pid, rustix::process::Signal::KILL));
    drop(host);
}
