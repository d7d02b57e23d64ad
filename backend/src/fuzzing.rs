//! Drives the code that hears a guest, a VMM and our other processes, for the fuzz targets in `tests/fuzz`.
//!
//! Bad input may earn any error. A panic is a bug.

use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{MemfdFlags, memfd_create};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{Attach, News, Want};
use snapblk_cache::layer::overlay::OverlayFiles;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use vhost::vhost_user::message::FrontendReq;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::disk::Disk;
use crate::disk::driver::{LayerKind, Loader};
use crate::io::Waker;
use crate::metrics::Tally;
use crate::owner::control::{Request, Status};
use crate::throttle::Throttle;
use crate::vhost::keeper::message::Message;
use crate::vhost::keeper::session::{Next, Session};
use crate::vhost::virtio::{Context, Layout, Queue, inflight};
use crate::vhost::worker::protocol::{Command, Notice};
use crate::{Options, Way};

const DISK_END: Block = Block(16);
/// Two regions that touch, and one past a gap.
const REGIONS: [(GuestAddress, usize); 3] = [
    (GuestAddress(0), 0x4000),
    (GuestAddress(0x4000), 0x4000),
    (GuestAddress(0xc000), 0x4000),
];
const AVAILABLE_AT: u64 = 0x1000;
const USED_AT: u64 = 0x1100;

/// Plays a guest that builds, offers and scribbles over requests, eight bytes of `input` to a step,
/// while its worker serves them and is replaced. Every request that was taken must end.
pub fn queue(input: &[u8]) {
    let Some((&[shape], steps)) = input.split_first_chunk() else {
        return;
    };
    let layout = Layout {
        size: 1 << (shape % 6),
        descriptors: 0,
        available: AVAILABLE_AT,
        used: USED_AT,
        event_idx: shape & 0x80 != 0,
    };
    let files = [(); 3].map(|()| File::from(memfd_create("layer", MemfdFlags::CLOEXEC).unwrap()));
    let reopen = || files.each_ref().map(|file| file.try_clone().unwrap());
    OverlayFiles::new(reopen()).format(DISK_END).unwrap();
    let memory = GuestMemoryMmap::from_ranges(&REGIONS).unwrap();
    let record = inflight::Record::map(&inflight::create().unwrap()).unwrap();
    let mut offered = 0u16;
    for life in steps
        .as_chunks::<8>()
        .0
        .split(|step| step[0] == 0xff)
        .take(4)
    {
        let (mut disk, mut log, mut wakeups) = (disk_on(reopen()), Throttle::default(), Vec::new());
        let marks = record.queue(0);
        let context = &mut Context {
            memory: &memory,
            marks,
            disk: &mut disk,
            serial: [1; _],
            log: &mut log,
        };
        let mut queue = Queue::start(0, layout, context, &mut wakeups);
        queue.enabled = true;
        // The last step serves whatever the others have left on offer.
        for step in life.iter().chain(&[[0; 8]]) {
            match step[0] % 8 {
                0 if queue.has_offers(&memory) => {
                    _ = queue.serve(context, usize::MAX, Instant::now(), &mut Tally::default())
                }
                0 => _ = queue.ask_for_kick(&memory),
                1 => {
                    while !queue.is_drained() {
                        context.disk.poll(Instant::now(), &mut wakeups);
                        if let Some(flush) = context.disk.start_flush() {
                            context.disk.finish_flush(flush.run(), &mut wakeups);
                        }
                        wakeups
                            .drain(..)
                            .for_each(|wakeup| queue.resume(context, wakeup));
                        queue.publish(context);
                        std::thread::yield_now();
                    }
                }
                _ => act_as_guest(&memory, layout.size, &mut offered, *step),
            }
        }
    }
    assert_eq!(
        files[0].metadata().unwrap().len(),
        DISK_END.offset(),
        "a write went past the disk"
    );
}

fn disk_on(files: [File; 3]) -> Disk {
    let layers = [(LayerId::random(), LayerKind::Overlay { failed: false })];
    let blueprint = Loader::default()
        .prepare(DISK_END.offset() - 512, &layers, files.into())
        .unwrap();
    let options = Options {
        without: vec![Way::Ring],
        ..Options::default()
    };
    Disk::new(blueprint, &options, &Arc::new(Waker::new().unwrap()))
}

fn act_as_guest(memory: &GuestMemoryMmap, size: u16, offered: &mut u16, mut step: [u8; 8]) {
    let put = |address, bytes: &[u8]| _ = memory.write_slice(bytes, GuestAddress(address));
    // Extending the sign reaches both ends of each range with few bits.
    let wide = |at: usize| i64::from(i16::from_le_bytes([step[at], step[at + 1]])).cast_unsigned();
    let entry = u64::from(step[1]) * 16;
    match step[0] % 8 {
        2 | 3 => {
            put(
                entry,
                &(wide(2) << 4 | u64::from(step[0] >> 4)).to_le_bytes(),
            );
            put(entry + 8, &wide(4).to_le_bytes()[..4]);
            put(entry + 12, &[step[6], 0, step[7], 0]);
        }
        4 => put(
            entry,
            [step[2].into(), wide(4).rotate_left(step[6].into())]
                .map(u64::to_le_bytes)
                .as_flattened(),
        ),
        5 | 6 => {
            if step[0] % 8 == 6 {
                step[1] %= size.saturating_sub(2).max(1).to_le_bytes()[0];
                build_request(put, step);
            }
            put(
                AVAILABLE_AT + 4 + u64::from(*offered % size) * 2,
                &[step[1], 0],
            );
            *offered = offered.wrapping_add(1);
            put(AVAILABLE_AT + 2, &offered.to_le_bytes());
        }
        _ => put(wide(1) & 0xffff, &step[4..]),
    }
}

/// Writes a sound request of three descriptors, for later steps to spoil. Its data lies across two regions.
fn build_request(put: impl Fn(u64, &[u8]), step: [u8; 8]) {
    let [_, head, kind, sector, sectors, ..] = step.map(u64::from);
    // Half of all requests are reads and writes.
    let (header, data, kind) = (
        0x2000 + head * 32,
        0x3e00,
        kind % if kind < 128 { 2 } else { 16 },
    );
    let words = |at, words: [u64; 2]| put(at, words.map(u64::to_le_bytes).as_flattened());
    let (is_range, direction) = (
        matches!(kind, 11 | 13),
        if matches!(kind, 0 | 8) { 2 } else { 0 },
    );
    let bytes = if is_range { 16 } else { sectors % 32 * 512 };
    words(header, [kind, sector]);
    put(data, &[step[5]; 0x4000]);
    if is_range {
        words(data, [sector, sectors]);
    }
    words(head * 16, [header, 16 | 1 << 32 | (head + 1) << 48]);
    words(
        head * 16 + 16,
        [data, bytes | (1 | direction) << 32 | (head + 2) << 48],
    );
    words(head * 16 + 32, [header + 16, 1 | 2 << 32]);
}

/// Receives one message of the keeper's, the worker's, the control or the fill protocol, as `kind` chooses.
pub fn receive(kind: u8, channel: &Channel) {
    let _ = match kind % 7 {
        0 => channel.receive_with::<Command>().map(drop),
        1 => channel.receive::<Notice>().map(drop),
        2 => channel.receive::<Request>().map(drop),
        3 => channel.receive_with::<Attach>().map(drop),
        4 => channel.receive::<Want>().map(drop),
        5 => channel.receive::<News>().map(drop),
        _ => channel.receive::<snapblk_cache::Result<Status>>().map(drop),
    };
}

/// Plays a VMM that sends well-framed vhost-user messages and then raw bytes, while workers come and go.
pub fn session(mut input: &[u8]) {
    let (vmm, ours) = UnixStream::pair().unwrap();
    let mut session = Session::new(ours, inflight::create().unwrap(), 1 << 20, None).unwrap();
    let mut worker = new_worker(&mut session);
    // No more than the sockets can hold, since nobody reads them.
    for _ in 0..40 {
        let Some((&[how, code, flags, length], rest)) = input.split_first_chunk() else {
            return;
        };
        if how == 0xff {
            (&vmm).write_all(rest).unwrap();
            vmm.shutdown(Shutdown::Write).unwrap();
            let _ = session.relay_request();
            return;
        }
        let body;
        (body, input) = rest.split_at(usize::from(length).min(rest.len()));
        let mut message = Message {
            flags: flags.into(),
            ..Message::new(code, body.into())
        };
        // A call descriptor would make each GET_CONFIG start a thread that sleeps for a second.
        if how & 1 != 0 && message.request() != Some(FrontendReq::SET_VRING_CALL) {
            let file = inflight::create().unwrap();
            message.descriptors.push(if how & 2 == 0 {
                file.into()
            } else {
                UnixStream::pair().unwrap().0.into()
            });
        }
        message.send(&vmm).unwrap();
        let Ok(next) = session.relay_request() else {
            return;
        };
        if !matches!(next, Next::Continue) || how & 4 != 0 {
            worker = new_worker(&mut session);
        }
        if session.is_waiting() {
            message.reply(vec![0; 8]).send(&worker).unwrap();
            session.relay_answer().unwrap();
            assert!(!session.is_waiting(), "the answer was not passed on");
        }
        session.set_size(u64::from(how >> 4) << 20);
    }
}

/// The far end of a new relay.
fn new_worker(session: &mut Session) -> UnixStream {
    let (worker, relay) = UnixStream::pair().unwrap();
    // The questions of an introduction are answered beforehand.
    for _ in 0..2 {
        Message::new(FrontendReq::GET_FEATURES, vec![0; 8])
            .send(&worker)
            .unwrap();
    }
    session.replay_connection(&relay).unwrap();
    session.switch_to(relay).unwrap();
    worker
}
