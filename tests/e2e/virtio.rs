//! The device, as front ends and drivers see it.

use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::client::{Client, IO_ERROR, Manner, OK};
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, text};
use snapblk_tests::process::{signal, wait_until};
use snapblk_tests::ring::{DATA_AT, Descriptor, INDIRECT, NEXT, SECOND_REGION_AT, WRITE};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_blk::*;

use crate::flushes::serve_with;

#[test]
fn a_kick_before_the_queue_is_enabled_is_served_on_enable() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = Client::connect_with(
        &server.socket,
        Manner {
            disabled: true,
            ..Manner::default()
        },
    );
    client.offer(1, VIRTIO_BLK_T_IN, 0, BLOCK);
    client.publish();
    assert_eq!(client.reap_within(Duration::from_millis(200)), None);
    client.frontend.set_vring_enable(0, true).unwrap();
    assert_eq!((client.reap(), client.status(1)), (1, OK));
}

#[test]
fn any_part_of_the_configuration_reads_as_exactly_those_bytes() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    let whole = client.config(0, 128);
    assert_eq!(whole[..8], 2048u64.to_le_bytes());
    assert_eq!(
        (&whole[12..16], &whole[20..24], whole[32]),
        (&126u32.to_le_bytes()[..], &512u32.to_le_bytes()[..], 1)
    );
    for (offset, length) in [0, 8, 32]
        .into_iter()
        .flat_map(|offset| [1, 4, 60].map(|length| (offset, length)))
    {
        assert_eq!(
            client.config(offset, length),
            whole[offset as usize..][..length as usize]
        );
    }
}

#[test]
fn only_one_status_byte_is_written() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    let after = Client::header_at(0) + 17;
    client.ring.put(after, &[0x77; 15]);
    assert_eq!(client.request(VIRTIO_BLK_T_IN, 0, BLOCK), OK);
    assert_eq!(client.request(VIRTIO_BLK_T_IN, MIB, BLOCK), IO_ERROR);
    assert_eq!(client.ring.get(after, 15), [0x77; 15]);
}

#[test]
fn eight_sector_writes_to_one_untouched_block_in_one_batch_all_land() {
    let mut model = noise(1, MIB);
    let host = Host::with_disk(&model);
    let server = host.serve("disk");
    let mut client = server.connect();
    // In order they are merged into one write, and out of order each is a copy-up of its own.
    for (block, sectors) in [(3, [0, 1, 2, 3, 4, 5, 6, 7]), (9, [6, 1, 4, 0, 7, 3, 5, 2])] {
        for (slot, sector) in (0..).zip(sectors) {
            let (offset, bytes) = (block * BLOCK + sector * 512, noise(slot.into(), 512));
            model[offset..][..512].copy_from_slice(&bytes);
            client.offer_write(slot, offset, &bytes);
        }
        client.publish();
        assert!((0..8).all(|_| {
            let slot = client.reap();
            client.status(slot) == OK
        }));
    }
    assert_same(&client.read_all(), &model);
}

#[test]
fn a_request_may_be_cut_into_descriptors_anywhere() {
    let host = Host::with_disk(&vec![1; MIB]);
    let server = host.serve("disk");
    let mut client = Client::connect_with(
        &server.socket,
        Manner {
            like_qemu: true,
            ..Manner::default()
        },
    );
    let (data, table) = (noise(1, 3 * BLOCK), DATA_AT + MIB);
    // The header and the data lie together, across two regions, in an indirect table of odd pieces.
    let at = SECOND_REGION_AT - 5000;
    client.ring.put(
        at,
        &[
            &u64::from(VIRTIO_BLK_T_OUT).to_le_bytes()[..],
            &9u64.to_le_bytes(),
            &data,
            &[0xff],
        ]
        .concat(),
    );
    let cuts = [0, 3, 10, 100, 101, 4000, 9001, 16 + data.len()];
    for (number, piece) in (0..).zip(cuts.windows(2)) {
        client.ring.describe(
            table,
            number,
            Descriptor {
                address: at + piece[0],
                length: piece[1] - piece[0],
                flags: NEXT,
                next: number + 1,
            },
        );
    }
    client.ring.describe(
        table,
        7,
        Descriptor {
            address: at + cuts[7],
            length: 1,
            flags: WRITE,
            next: 0,
        },
    );
    client.ring.describe(
        0,
        3,
        Descriptor {
            address: table,
            length: 8 * 16,
            flags: INDIRECT,
            next: 0,
        },
    );
    client.ring.offer(3);
    client.publish();
    assert_eq!(
        (client.reap(), client.ring.value::<u8>(at + cuts[7])),
        (1, OK)
    );

    // The data and the status share one descriptor.
    let [header, ..] = client.prepare(2, VIRTIO_BLK_T_IN, 9 * 512, data.len());
    client.install(
        2,
        [
            header,
            Descriptor {
                address: client.data_at(2),
                length: data.len() + 1,
                flags: WRITE,
                next: 0,
            },
            header,
        ],
    );
    client.ring.put(client.data_at(2) + data.len(), &[0xff]);
    client.ring.offer(6);
    client.publish();
    client.reap();
    assert_same(
        &client.ring.get(client.data_at(2), data.len() + 1),
        &[&data[..], &[OK]].concat(),
    );
}

#[test]
fn the_serial_number_is_the_start_of_the_disks_id() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    assert_eq!(client.request(VIRTIO_BLK_T_GET_ID, 0, 20), OK);
    assert_eq!(
        client.ring.get(client.data_at(0), 20),
        text(&host.ok("inspect disk")["id"]).as_bytes()[..20]
    );
}

#[test]
fn a_stopped_queue_has_finished_its_requests_and_can_start_again() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.offer_write(1, 0, &[7; BLOCK]);
    client.offer(2, VIRTIO_BLK_T_FLUSH, 0, 0);
    client.publish();
    client.reap();
    assert_eq!(
        (
            client.frontend.get_vring_base(0).unwrap(),
            client.ring.used_index()
        ),
        (2, 2)
    );
    client.reap();
    client.start_queue().unwrap();
    assert_eq!(client.read(0, BLOCK), [7; BLOCK]);
}

#[test]
fn a_read_only_disk_says_so_and_refuses_every_change() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let server = host.serve("disk --read-only");
    let mut client = server.connect();
    assert_eq!(client.offered >> VIRTIO_BLK_F_RO & 1, 1);
    assert_eq!(client.try_write(0, &[1; BLOCK]), IO_ERROR);
    assert_eq!(client.clear(VIRTIO_BLK_T_DISCARD, 0, BLOCK), IO_ERROR);
    assert_eq!(client.clear(VIRTIO_BLK_T_WRITE_ZEROES, 0, BLOCK), IO_ERROR);
    client.flush();
    assert_same(&client.read_all(), &image);
}

#[test]
fn zeroed_blocks_give_their_space_back_after_a_flush() {
    let host = Host::default();
    host.ok("create disk --size 8T");
    let server = host.serve("disk");
    let mut client = server.connect();
    let (offset, taken) = (client.capacity - 4 * MIB, || {
        snapblk_tests::host::number(&host.ok("inspect disk")["exclusive_bytes"])
    });
    client.write(offset, &noise(1, 4 * MIB));
    client.flush();
    client.write(offset, &vec![0; 4 * MIB]);
    assert!(taken() >= 4 * MIB, "the durable map still says data");
    client.flush();
    wait_until("the space to be freed", || taken() < MIB);
    assert_same(&client.read(offset, 4 * MIB), &vec![0; 4 * MIB]);
}

/// A driver that was offered FLUSH, and has declined it.
const DECLINES_FLUSH: Manner = Manner {
    without_flush: true,
    like_qemu: true,
    disabled: false,
    features_first: false,
};

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_power_cut_loses_no_completed_write_of_a_driver_that_has_declined_flush() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    let mut model = noise(1, MIB);
    host.add_disk(&model);

    for (round, last_step) in ["write", "new worker", "zeroes"].into_iter().enumerate() {
        let server = host.serve("disk");
        let mut client = Client::connect_with(&server.socket, DECLINES_FLUSH);
        client.read(0, BLOCK);
        if last_step == "new worker" {
            signal(host.worker("disk"), Signal::KILL);
        }

        // These are neighbours, and arrive in one batch.
        let start = round * 8 * BLOCK;
        for slot in 0..4 {
            let offset = start + usize::from(slot) * BLOCK;
            model[offset..][..BLOCK].fill(7);
            client.offer_write(slot, offset, &[7; BLOCK]);
        }
        client.publish();
        for _ in 0..4 {
            let slot = client.reap();
            assert_eq!(client.status(slot), OK);
        }
        if last_step == "zeroes" {
            model[start..][..BLOCK].fill(0);
            assert_eq!(client.clear(VIRTIO_BLK_T_WRITE_ZEROES, start, BLOCK), OK);
        }

        filesystem.cut_power();
        drop(server);
        filesystem.restore_power();
        assert_same(&host.serve("disk").connect().read_all(), &model);
    }
}

#[test]
fn only_a_driver_that_has_declined_flush_waits_for_a_sync_and_hears_of_its_failure() {
    let never_offered = Manner {
        like_qemu: false,
        ..DECLINES_FLUSH
    };
    let in_the_other_order = Manner {
        features_first: true,
        ..DECLINES_FLUSH
    };
    for (manner, learns_to_flush, status) in [
        (in_the_other_order, false, IO_ERROR),
        (DECLINES_FLUSH, false, IO_ERROR),
        (DECLINES_FLUSH, true, OK),
        (never_offered, false, OK),
    ] {
        let host = Host::with_disk(&noise(1, MIB));
        let server = serve_with(&host, "error=EIO");
        let mut client = Client::connect_with(&server.socket, manner);
        if learns_to_flush {
            // The kernel's driver takes over from the firmware's. The answer shows that this has been seen.
            client.frontend.set_features(client.offered).unwrap();
            client.read_capacity();
        }
        assert_eq!(client.try_write(0, &[1; BLOCK]), status, "{manner:?}");
    }
}
