//! The `blkio` crate as a client: a driver that we did not write, with several queues and memory slots.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use blkio::{Blkio, Blkioq, ReqFlags};
use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

fn finish(queue: &mut Blkioq) {
    let mut completions = [MaybeUninit::uninit()];
    assert_eq!(
        queue
            .do_io(
                &mut completions,
                1,
                Some(&mut snapblk_tests::process::PATIENCE.clone()),
                None
            )
            .unwrap(),
        1
    );
    // SAFETY: `do_io` has just said that it filled one completion.
    assert_eq!(unsafe { completions[0].assume_init_ref() }.ret, 0);
}

#[test]
fn libblkio_reads_writes_and_discards_on_four_queues() {
    let mut model = noise(1, 2 * MIB);
    let host = Host::with_disk(&model);
    let server = host.serve("disk");
    let mut device = Blkio::new("virtio-blk-vhost-user").unwrap();
    device
        .set_str("path", server.socket.to_str().unwrap())
        .unwrap();
    device.connect().unwrap();
    device.set_i32("num-queues", 4).unwrap();
    let mut queues = device.start().unwrap().queues;
    assert_eq!(device.get_u64("capacity").unwrap(), model.len() as u64);
    let region = device.alloc_mem_region(model.len()).unwrap();
    device.map_mem_region(&region).unwrap();
    let memory = region.addr as *mut u8;

    let fresh = noise(2, 40 * BLOCK);
    // SAFETY: the region is ours, is longer than `fresh`, and no request is using it.
    unsafe { memory.copy_from(fresh.as_ptr(), fresh.len()) };
    let backwards = (0..40).rev().map(|block| libc::iovec {
        iov_base: memory.wrapping_add(block * BLOCK).cast(),
        iov_len: BLOCK,
    });
    let vectors: Vec<_> = backwards.collect();
    queues[0].writev(512, vectors.as_ptr(), 40, 0, ReqFlags::empty());
    model[512..][..fresh.len()].copy_from_slice(&fresh.rchunks(BLOCK).collect::<Vec<_>>().concat());
    queues[1].write_zeroes(500 * 512, 21 * 512, 0, ReqFlags::empty());
    model[500 * 512..][..21 * 512].fill(0);
    queues[2].discard(MIB as u64, 65536, 0, ReqFlags::empty());
    model[MIB..][..65536].fill(0);
    queues[3].flush(0, ReqFlags::empty());
    queues.iter_mut().for_each(finish);

    // A new worker must be told of every queue and memory slot again.
    snapblk_tests::process::signal(host.worker("disk"), rustix::process::Signal::KILL);
    for (queue, offset) in queues.iter_mut().zip((0..).step_by(MIB / 2)) {
        queue.read(
            offset as u64,
            memory.wrapping_add(offset),
            MIB / 2,
            0,
            ReqFlags::empty(),
        );
        finish(queue);
    }
    // SAFETY: the region is that long, and every request has ended.
    assert_same(
        unsafe { std::slice::from_raw_parts(memory, model.len()) },
        &model,
    );
}
