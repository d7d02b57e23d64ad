//! Promise 1: a read returns the last write that completed. Random histories, checked against a byte array.

use fastrand::Rng;
use snapblk_tests::client::{Client, Manner, OK};
use snapblk_tests::host::{Host, Server, files_in};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::*;

/// Not a whole number of blocks.
const SIZE: usize = 3 * MIB + 1536;

struct History {
    rng: Rng,
    model: Vec<u8>,
    snapshots: Vec<(String, Vec<u8>)>,
    /// The first holds the store, and the last the disk.
    hosts: Vec<Host>,
    options: &'static str,
    served: Option<(Client, Server)>,
}

impl History {
    fn client(&mut self) -> &mut Client {
        let (host, options) = (self.hosts.last().unwrap(), self.options);
        let serve = || {
            let server = host.serve(&format!("disk {options}"));
            (
                Client::connect_with(
                    &server.socket,
                    Manner {
                        like_qemu: true,
                        ..Manner::default()
                    },
                ),
                server,
            )
        };
        &mut self.served.get_or_insert_with(serve).0
    }

    fn range(&mut self) -> std::ops::Range<usize> {
        let length = self
            .rng
            .choice([512, 1024, 3584, BLOCK, BLOCK, 4608, 8192, 65536, 300_032])
            .unwrap();
        let align = self.rng.choice([512, BLOCK]).unwrap();
        let start = match self.rng.u8(..10) {
            0 => SIZE - length,
            1..5 => self.rng.usize(..100_000) / align * align,
            _ => self.rng.usize(..SIZE - length) / align * align,
        };
        start..start + length
    }

    fn snapshot(&mut self) -> String {
        let name = format!("s{}", self.snapshots.len());
        self.hosts
            .last()
            .unwrap()
            .ok(&format!("snapshot disk {name} --push"));
        self.snapshots.push((name.clone(), self.model.clone()));
        name
    }

    fn step(&mut self) {
        let range = self.range();
        let (offset, length) = (range.start, range.len());
        match self.rng.u16(..1000) {
            0..400 => {
                let mut bytes = noise(self.rng.u64(..), length);
                let zeroed = self.rng.usize(..length * 3).min(length);
                bytes[zeroed..].fill(0);
                self.client().write(offset, &bytes);
                self.model[range].copy_from_slice(&bytes);
            }
            400..450 => {
                self.client().write(offset, &vec![0; length]);
                self.model[range].fill(0);
            }
            450..500 => {
                assert_eq!(
                    self.client()
                        .clear(VIRTIO_BLK_T_WRITE_ZEROES, offset, length),
                    OK
                );
                self.model[range].fill(0);
            }
            500..540 => {
                assert_eq!(
                    self.client().clear(VIRTIO_BLK_T_DISCARD, offset, length),
                    OK
                );
                let (start, end) = (offset.next_multiple_of(BLOCK), range.end / BLOCK * BLOCK);
                self.model
                    .get_mut(start..end)
                    .into_iter()
                    .for_each(|blocks| blocks.fill(0));
            }
            540..570 => self.client().flush(),
            570..578 => _ = self.snapshot(),
            // Killed, so the next snapshot or server takes over unflushed writes.
            578..584 => self.served = None,
            584..590 => self.evict(),
            590..593 => self.restore_elsewhere(),
            _ => {
                let bytes = self.client().read(offset, length);
                assert_same(&bytes, &self.model[range]);
            }
        }
    }

    /// Makes the next reads cold. Pages that a worker has mapped stay, so it is killed first.
    fn evict(&mut self) {
        self.served = None;
        for file in files_in(self.hosts.last().unwrap().root.join("layers"))
            .iter()
            .flat_map(std::fs::File::open)
        {
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }

    fn restore_elsewhere(&mut self) {
        self.snapshot();
        let (name, bytes) = self.snapshots[self.rng.usize(..self.snapshots.len())].clone();
        self.served = None;
        self.hosts.push(self.hosts[0].neighbour());
        self.hosts
            .last()
            .unwrap()
            .ok(&format!("create disk --from {name}"));
        self.model = bytes;
    }
}

fn run(seed: u64, options: &'static str) {
    let mut model = noise(seed, SIZE);
    model[MIB..2 * MIB].fill(0);
    let hosts = vec![Host::with_disk(&model)];
    let mut history = History {
        rng: Rng::with_seed(seed),
        model,
        snapshots: Vec::new(),
        hosts,
        options,
        served: None,
    };
    (0..2500).for_each(|_| history.step());
    assert_same(&history.client().read_all(), &history.model);
    assert!(
        history.snapshots.len() > 5 && history.hosts.len() > 1,
        "the seed exercises too little"
    );
    let reader = history.hosts[0].neighbour();
    history
        .snapshots
        .iter()
        .for_each(|(name, bytes)| assert_same(&reader.export(name), bytes));
}

#[test]
fn random_histories_match_a_byte_array() {
    run(1, "");
    run(2, "--poll 0");
}

#[test]
fn random_histories_match_without_mappings() {
    run(3, "--without mapped,fixed-buffers");
}

#[test]
fn random_histories_match_without_io_uring() {
    run(4, "--without ring");
}
