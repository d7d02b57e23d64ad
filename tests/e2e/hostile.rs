//! Promise 8: a guest can earn an error, never a panic, a hang, or a touch outside its own disk.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use snapblk_tests::client::{Client, IO_ERROR, OK, UNANSWERED};
use snapblk_tests::host::Host;
use snapblk_tests::process::{stat_fields, wait_until};
use snapblk_tests::ring::{
    AVAILABLE_AT, Descriptor, INDIRECT, MEMORY_BYTES, NEXT, SECOND_REGION_AT, WRITE,
};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::*;

const UNSUPPORTED: u8 = 2;

type Spoil = fn(&Client, &mut [Descriptor; 3]);

/// Ways to spoil a write of one block in slot 1, and the status that each earns.
const SPOILED: &[(&str, u8, Spoil)] = &[
    ("past the end", IO_ERROR, |client, chain| {
        client
            .ring
            .set(chain[0].address + 8, (MIB / 512 - 1) as u64)
    }),
    ("sector overflow", IO_ERROR, |client, chain| {
        client.ring.set(chain[0].address + 8, 1u64 << 55)
    }),
    ("offset overflow", IO_ERROR, |client, chain| {
        client.ring.set(chain[0].address + 8, (1u64 << 55) - 1)
    }),
    ("unknown type", UNSUPPORTED, |client, chain| {
        client.ring.set(chain[0].address, 0x7777u32)
    }),
    ("read into a readable buffer", IO_ERROR, |client, chain| {
        client.ring.set(chain[0].address, VIRTIO_BLK_T_IN)
    }),
    ("many ranges to discard", IO_ERROR, |client, chain| {
        client.ring.set(chain[0].address, VIRTIO_BLK_T_DISCARD)
    }),
    ("write from a writable buffer", IO_ERROR, |_, chain| {
        chain[1].flags |= WRITE
    }),
    ("part of a sector", IO_ERROR, |_, chain| {
        chain[1].length = 1000
    }),
    ("huge length", IO_ERROR, |_, chain| {
        chain[1].length = 0xffff_f000
    }),
    ("buffer outside memory", IO_ERROR, |_, chain| {
        chain[1].address = 1 << 45
    }),
    ("buffer across the end of memory", IO_ERROR, |_, chain| {
        chain[1].address = MEMORY_BYTES - 512
    }),
    (
        "buffer across the end of the address space",
        IO_ERROR,
        |_, chain| chain[1].address = usize::MAX - 511,
    ),
    ("header outside memory", IO_ERROR, |_, chain| {
        chain[0].address = 1 << 45
    }),
    ("short header", IO_ERROR, |_, chain| {
        (chain[0].length, chain[0].next) = (3, 5)
    }),
    ("no status byte", UNANSWERED, |_, chain| chain[1].flags = 0),
    ("status outside memory", UNANSWERED, |_, chain| {
        chain[2].address = usize::MAX
    }),
    ("loop", UNANSWERED, |_, chain| chain[1].next = 3),
    ("next out of range", UNANSWERED, |_, chain| {
        chain[1].next = 9999
    }),
    ("indirect table outside memory", UNANSWERED, |_, chain| {
        (chain[0].flags, chain[0].address) = (INDIRECT, 1 << 45)
    }),
    (
        "indirect table that holds itself",
        UNANSWERED,
        |_, chain| {
            chain[0] = Descriptor {
                address: 48,
                length: 16,
                flags: INDIRECT | NEXT,
                next: 0,
            }
        },
    ),
];

#[test]
fn each_bad_request_fails_alone_and_cannot_flood_the_log() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let server = host.serve("disk");
    let mut client = server.connect();
    client.ring.put(client.data_at(1), &[9; BLOCK]);
    for (name, status, spoil) in SPOILED.iter().cycle().take(SPOILED.len() * 50) {
        let mut chain = client.prepare(1, VIRTIO_BLK_T_OUT, 0, BLOCK);
        spoil(&client, &mut chain);
        client.install(1, chain);
        client.ring.offer(3);
        client.offer(2, VIRTIO_BLK_T_GET_ID, 0, 20);
        client.publish();
        assert_eq!(
            (
                client.reap() + client.reap(),
                client.status(1),
                client.status(2)
            ),
            (3, *status, OK),
            "{name}"
        );
    }
    assert_same(&client.read_all(), &image);
    assert_eq!(host.status("disk")["worker_restarts"], 0);
    assert!(server.log().lines().count() < 15, "{}", server.log());
}

#[test]
fn a_corrupt_available_index_stops_the_queue_without_spinning_until_it_is_restarted() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.read(0, BLOCK);
    client.ring.set(AVAILABLE_AT + 2, 30_000u16);
    client.kick();
    wait_until("the queue to be stopped", || {
        server.log().contains("available index is corrupt")
    });
    let ticks = || {
        stat_fields(host.worker("disk")).unwrap()[11..13]
            .iter()
            .map(|field| field.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = ticks();
    std::thread::sleep(Duration::from_millis(500));
    assert!(ticks() - before < 5);

    client.frontend.get_vring_base(0).unwrap();
    client.ring.set(AVAILABLE_AT + 2, 1u16);
    client.start_queue().unwrap();
    assert_eq!(client.read(0, BLOCK), noise(1, BLOCK));
}

#[test]
fn memory_that_the_front_end_truncates_fails_only_the_requests_in_it() {
    let mut image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let server = host.serve("disk");
    let mut client = server.connect();
    // The first block is then reached through its mapping, and the second by system call.
    client.write(0, &[1; BLOCK]);
    image[..BLOCK].fill(1);
    client.ring.file.set_len(SECOND_REGION_AT as u64).unwrap();
    for (kind, offset, spoiled) in [
        (VIRTIO_BLK_T_IN, 0, 1),
        (VIRTIO_BLK_T_OUT, 0, 1),
        (VIRTIO_BLK_T_IN, BLOCK, 1),
        (VIRTIO_BLK_T_OUT, BLOCK, 1),
        (VIRTIO_BLK_T_OUT, 0, 0),
    ] {
        let mut chain = client.prepare(1, kind, offset, BLOCK);
        chain[spoiled].address = SECOND_REGION_AT;
        client.install(1, chain);
        client.ring.offer(3);
        client.publish();
        assert_eq!(
            (client.reap(), client.status(1)),
            (1, IO_ERROR),
            "type {kind} at {offset}"
        );
    }
    assert_same(&client.read_all(), &image);
    assert_eq!(host.status("disk")["worker_restarts"], 0);
}

#[test]
fn a_layer_that_is_truncated_under_its_mapping_fails_only_the_reads_of_it() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let server = host.serve("disk");
    let mut client = server.connect();
    (0..2).for_each(|_| assert_same(&client.read_all(), &image));
    std::fs::File::options()
        .write(true)
        .open(host.layers("base")[0].join("data"))
        .unwrap()
        .set_len(MIB as u64 / 2)
        .unwrap();
    assert_eq!(
        client.request(VIRTIO_BLK_T_IN, MIB - BLOCK, BLOCK),
        IO_ERROR
    );
    assert_same(&client.read(0, MIB / 2), &image[..MIB / 2]);
    assert_eq!(host.status("disk")["worker_restarts"], 0);
}

#[test]
fn a_request_that_is_changed_after_submission_touches_only_what_one_of_its_versions_names() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let server = host.serve("disk");
    let mut client = server.connect();
    let (memory, header) = (client.ring.file.try_clone().unwrap(), Client::header_at(0));
    // One byte each: the sector goes past the disk, the type becomes a read, and the length 16 MiB.
    let changes = [(header + 10, 1, 0), (header, 0, 1), (16 + 11, 1, 0)];
    std::thread::scope(|scope| {
        let guest = scope.spawn(|| {
            let mut answers = [0; 2];
            while answers.iter().any(|&count| count < 500) {
                answers[usize::from(client.try_write(0, &[9; BLOCK]))] += 1;
            }
        });
        for (at, bad, good) in changes
            .into_iter()
            .cycle()
            .take_while(|_| !guest.is_finished())
        {
            for byte in [bad, good] {
                memory.write_all_at(&[byte], at as u64).unwrap();
                std::thread::yield_now();
            }
        }
    });
    assert_same(&client.read_all(), &[&[9; BLOCK], &image[BLOCK..]].concat());
    assert_eq!(
        host.layers("disk")[1]
            .join("data")
            .metadata()
            .unwrap()
            .len(),
        MIB as u64
    );
    assert_eq!(host.status("disk")["worker_restarts"], 0);
}
