//! What a cached read waits beside long first writes, and what a deep stack costs it.

use std::time::{Duration, Instant};

use snapblk_tests::client::{Client, OK};
use snapblk_tests::host::{self, Host};
use snapblk_tests::{BLOCK, MIB, noise};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use crate::Options;
use crate::contender::{Contender, evict};
use crate::load::{self, READ};
use crate::report::{Report, Samples, compare};

const WARM_BYTES: usize = 16 * MIB;
const DISK_BYTES: usize = 512 * MIB;
const WRITERS: u16 = 8;
const READER: u16 = 0;
const LAYERS: usize = 31;

pub fn beside_first_writes(options: &Options, report: &mut Report) {
    let mut builds = vec![("this build", host::binaries())];
    builds.extend(
        options
            .baseline
            .clone()
            .map(|folder| ("the baseline", folder)),
    );

    let mut rounds = vec![Vec::new(); builds.len()];
    for _ in 0..options.rounds {
        for ((_, folder), figures) in builds.iter().zip(&mut rounds) {
            let mut attached =
                Contender::Build(folder.clone()).attach(DISK_BYTES, WARM_BYTES, None);
            load::warm(&mut attached.client, WARM_BYTES, false);
            figures.push(read_beside_writes(&mut attached.client));
        }
    }

    let mut rows = Vec::new();
    for ((name, _), figures) in builds.iter().zip(&rounds) {
        let median = |column: usize| {
            figures
                .iter()
                .map(|round| round[column])
                .collect::<Samples>()
                .median()
        };
        rows.push((name.to_string(), (0..5).map(median).collect()));
    }
    report.table(
        "One cached 4 KiB read at a time, beside eight first writes of 1 MiB",
        &[
            "read, median µs",
            "read, p99 µs",
            "write, median µs",
            "write ÷ read",
            "written MiB/s",
        ],
        &rows,
    );
}

/// Writes all of the disk that lies beyond the cached part.
fn read_beside_writes(client: &mut Client) -> [f64; 5] {
    for slot in 1..=WRITERS {
        client
            .ring
            .put(client.data_at(slot), &noise(slot.into(), MIB));
    }
    let mut offsets = (WARM_BYTES..DISK_BYTES).step_by(MIB);
    let write_count = offsets.len();
    let started = Instant::now();
    let mut sent_at = [started; WRITERS as usize + 1];
    let (mut reads, mut writes) = (Samples::default(), Samples::default());

    let mut idle = Vec::from_iter(READER..=WRITERS);
    while writes.0.len() < write_count {
        for slot in idle.drain(..) {
            if slot == READER {
                client.offer(
                    slot,
                    VIRTIO_BLK_T_IN,
                    fastrand::usize(..WARM_BYTES / BLOCK) * BLOCK,
                    BLOCK,
                );
            } else if let Some(offset) = offsets.next() {
                client.offer(slot, VIRTIO_BLK_T_OUT, offset, MIB);
            }
            sent_at[usize::from(slot)] = Instant::now();
        }
        client.publish();

        let slot = client.reap();
        assert_eq!(client.status(slot), OK);
        let waits = if slot == READER {
            &mut reads
        } else {
            &mut writes
        };
        waits
            .0
            .push(sent_at[usize::from(slot)].elapsed().as_secs_f64() * 1e6);
        idle.push(slot);
    }
    let mib_per_second = write_count as f64 / started.elapsed().as_secs_f64();
    [
        reads.median(),
        reads.quantile(0.99),
        writes.median(),
        writes.median() / reads.median(),
        mib_per_second,
    ]
}

/// Each layer has every 31st MiB, so each has data in every part of the disk.
pub fn in_a_deep_stack(options: &Options, report: &mut Report) {
    let span = options.deep_gib * 1024 * MIB;
    let host = Host::default();
    host.ok(&format!("create writer --size {span}"));
    let data = noise(1, MIB);
    for layer in 0..LAYERS {
        let server = host.serve("writer");
        let mut client = server.connect();
        for offset in (layer * MIB..span).step_by(LAYERS * MIB) {
            client.write(offset, &data);
        }
        drop(client);
        server.stop();
        host.ok(&format!("snapshot writer step-{layer}"));
    }
    let deep = format!("step-{}", LAYERS - 1);
    host.ok(&format!("flatten {deep} flat"));
    // Pages that were written lie in smaller folios than those that were copied, so both are read again.
    evict(&host.root.join("layers"));

    let sources = [&deep[..], "flat", "flat"].into_iter().enumerate();
    let mut disks = Vec::from_iter(sources.map(|(number, source)| {
        host.ok(&format!("create reader-{number} --from {source}"));
        let server = host.serve(&format!("reader-{number}"));
        (server.connect(), server)
    }));
    let figures = compare(|_, disk| {
        let worker = host.worker(&format!("reader-{disk}"));
        let (client, _) = &mut disks[disk];
        // The other disk's turn may have pushed this one out of memory.
        load::warm(client, span, false);
        let before = bytes_read_from_device(worker);
        let outcome = READ.run(client, span, Duration::from_secs(1), usize::MAX);
        let cold_blocks = (bytes_read_from_device(worker) - before) / BLOCK;
        assert!(
            cold_blocks < outcome.requests / 100,
            "the data does not fit in memory; give a smaller --deep-gib"
        );
        outcome.per_second
    });
    report.table(
        &format!("Cached 4 KiB reads a second over {} GiB", options.deep_gib),
        &["deep", "flat", "ratio", "flat ÷ itself"],
        &[(format!("{} layers", host.layers("reader-0").len()), figures)],
    );
}

fn bytes_read_from_device(pid: u32) -> usize {
    let counters = std::fs::read_to_string(format!("/proc/{pid}/io")).expect("it runs");
    let mut lines = counters.lines();
    let bytes = lines.find_map(|line| line.strip_prefix("read_bytes: "));
    bytes
        .expect("it is counted")
        .parse()
        .expect("it is a number")
}
