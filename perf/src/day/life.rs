//! One life of a sandbox: it starts, reads and writes, may see a process killed, is checked against its mirror, and ends.

use std::fs;
use std::time::Instant;

use fastrand::Rng;
use rustix::process::Signal;
use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, Server};
use snapblk_tests::process::{descendants, signal};
use snapblk_tests::{BLOCK, assert_same, noise};

const BOOT_READS: usize = 8;
const WRITES: usize = 8;
const REQUEST_BYTES: usize = 16 * BLOCK;

pub struct Life {
    pub first_block_ms: f64,
    pub was_killed: bool,
}

pub struct Sandbox {
    name: String,
    image: usize,
    /// What its disk must hold.
    mirror: Vec<u8>,
    is_persistent: bool,
    lives: usize,
}

pub fn image_name(number: usize) -> String {
    format!("fleet/image-{number}")
}

impl Sandbox {
    pub fn new(number: usize, image: usize, contents: Vec<u8>, is_persistent: bool) -> Self {
        Self {
            name: format!("fleet/box-{number}"),
            image,
            mirror: contents,
            is_persistent,
            lives: 0,
        }
    }

    pub fn has_another_life(&self) -> bool {
        self.is_persistent && self.lives < 2
    }

    pub fn live(&mut self, host: &Host, daemon: &mut Daemon, random: &mut Rng) -> Life {
        let started = Instant::now();
        let persist = if self.is_persistent {
            "--persist --keep 1"
        } else {
            ""
        };
        host.ok(&format!(
            "create {} --from {} {persist}",
            self.name,
            image_name(self.image)
        ));
        let mut server = host.serve(&self.name);
        let mut client = server.connect();
        assert_same(&client.read(0, BLOCK), &self.mirror[..BLOCK]);
        let first_block_ms = started.elapsed().as_secs_f64() * 1e3;
        daemon.look_below(host, &server);

        self.boot(&mut client);
        self.write(&mut client, random);
        let was_killed = match random.u32(..100) {
            0..4 => {
                signal(host.worker(&self.name), Signal::KILL);
                true
            }
            4..8 => {
                drop((client, server));
                server = host.serve(&self.name);
                client = server.connect();
                true
            }
            8..10 => daemon.kill(host),
            _ => false,
        };
        self.write(&mut client, random);
        assert!(
            client.holds(&self.mirror),
            "{} differs from its mirror",
            self.name
        );

        drop(client);
        server.stop();
        self.lives += 1;
        self.remove(host);
        Life {
            first_block_ms,
            was_killed,
        }
    }

    /// Every sandbox of an image starts with the same reads.
    fn boot(&self, client: &mut Client) {
        let mut random = Rng::with_seed(self.image as u64);
        for _ in 0..BOOT_READS {
            let offset = self.choose_offset(&mut random);
            assert_same(
                &client.read(offset, REQUEST_BYTES),
                &self.mirror[offset..][..REQUEST_BYTES],
            );
        }
    }

    fn write(&mut self, client: &mut Client, random: &mut Rng) {
        for _ in 0..WRITES {
            let offset = self.choose_offset(random);
            let bytes = noise(random.u64(..), REQUEST_BYTES);
            client.write(offset, &bytes);
            self.mirror[offset..][..REQUEST_BYTES].copy_from_slice(&bytes);
        }
    }

    /// It is a multiple of a sector, so most writes need part of a block from below.
    fn choose_offset(&self, random: &mut Rng) -> usize {
        random.usize(..(self.mirror.len() - REQUEST_BYTES) / 512) * 512
    }

    fn remove(&self, host: &Host) {
        if !self.is_persistent {
            host.ok(&format!("rm {}", self.name));
            return;
        }
        host.ok(&format!("rm {} --if-pushed", self.name));
        if !self.has_another_life() {
            host.ok(&format!("rm {} --remote", self.name));
        }
    }
}

/// A host's fill daemon, which the server of an earlier life may have started.
#[derive(Default)]
pub struct Daemon(Option<u32>);

impl Daemon {
    fn look_below(&mut self, host: &Host, server: &Server) {
        let started = descendants(server.keeper)
            .into_iter()
            .find(|&pid| is_daemon_of(host, pid));
        self.0 = started.or(self.0);
    }

    /// Returns whether it was running.
    fn kill(&mut self, host: &Host) -> bool {
        let running = self.0.take().filter(|&pid| is_daemon_of(host, pid));
        running.inspect(|&pid| signal(pid, Signal::KILL)).is_some()
    }
}

fn is_daemon_of(host: &Host, pid: u32) -> bool {
    let arguments = format!("\0daemon\0--root\0{}\0", host.root.display());
    fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(&arguments))
}
