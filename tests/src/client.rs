//! A vhost-user-blk front end with the handshake of stock Firecracker, and a guest's driver behind it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserInflight};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::Bytes;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::MIB;
use crate::process::{PATIENCE, wait_for};
use crate::ring::*;

/// The status of a request that worked.
pub const OK: u8 = 0;
/// The status of a request that failed.
pub const IO_ERROR: u8 = 1;
/// The status byte of a request that was not answered.
pub const UNANSWERED: u8 = 0xff;

/// Where a client differs from Firecracker with `cache_type: Writeback`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Manner {
    /// Negotiate no FLUSH, as with `cache_type: Unsafe`, or as a simple driver does under QEMU.
    pub without_flush: bool,
    /// Also negotiate discard, write-zeroes, indirect descriptors and a record of requests in flight.
    pub like_qemu: bool,
    /// Leave the queue disabled.
    pub disabled: bool,
    /// Send the driver's features before the protocol's, and keep no record of requests in flight.
    pub features_first: bool,
}

const CALL_EVENT: u64 = 0;
const HANG_UP_EVENT: u64 = 1;

/// One connection.
pub struct Client {
    /// The guest's memory and queue.
    pub ring: Ring,
    /// The vhost-user connection.
    pub frontend: Frontend,
    /// The disk's size.
    pub capacity: usize,
    /// The features that the backend offered.
    pub offered: u64,
    /// How far apart the slots' buffers lie.
    pub stride: usize,
    manner: Manner,
    inflight: Option<(VhostUserInflight, File)>,
    kick: EventFd,
    call: EventFd,
    /// Watches `call` and the socket.
    events: Epoll,
}

fn dial(path: &Path) -> Frontend {
    Frontend::from_stream(
        wait_for("the backend to listen", || UnixStream::connect(path).ok()),
        1,
    )
}

impl Client {
    /// Connects as stock Firecracker does.
    pub fn connect(path: &Path) -> Self {
        Self::connect_with(path, Manner::default())
    }

    /// Connects in another manner.
    pub fn connect_with(path: &Path, manner: Manner) -> Self {
        let event = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).expect("eventfd works");
        let mut client = Self {
            ring: Ring::default(),
            frontend: dial(path),
            capacity: 0,
            offered: 0,
            stride: MIB,
            manner,
            inflight: None,
            kick: event(),
            call: event(),
            events: Epoll::new().expect("epoll works"),
        };
        client.watch(client.call.as_raw_fd(), CALL_EVENT);
        client.handshake().expect("the handshake works");
        client
    }

    /// Connects again with the same guest, as QEMU does after a backend has died. It does not kick.
    pub fn reconnect(&mut self, path: &Path) {
        self.frontend = dial(path);
        self.handshake().expect("the handshake works");
    }

    fn watch(&self, descriptor: i32, event: u64) {
        let interest = if event == CALL_EVENT {
            EventSet::IN
        } else {
            EventSet::READ_HANG_UP
        };
        self.events
            .ctl(
                ControlOperation::Add,
                descriptor,
                EpollEvent::new(interest, event),
            )
            .expect("epoll works");
    }

    fn handshake(&mut self) -> vhost::Result<()> {
        self.watch(self.frontend.as_raw_fd(), HANG_UP_EVENT);
        let mut bits = vec![VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_BLK_F_RO];
        let mut protocol = VhostUserProtocolFeatures::CONFIG;
        bits.extend((!self.manner.without_flush).then_some(VIRTIO_BLK_F_FLUSH));
        if self.manner.like_qemu {
            bits.extend([
                VIRTIO_BLK_F_DISCARD,
                VIRTIO_BLK_F_WRITE_ZEROES,
                VIRTIO_BLK_F_SEG_MAX,
                VIRTIO_RING_F_INDIRECT_DESC,
            ]);
            protocol |= VhostUserProtocolFeatures::INFLIGHT_SHMFD;
        }
        let wanted = bits.iter().map(|bit| 1 << bit).sum::<u64>()
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        self.frontend.set_owner()?;
        self.offered = self.frontend.get_features()?;
        if self.manner.features_first {
            self.frontend.set_features(self.offered & wanted)?;
        }
        protocol &= self.frontend.get_protocol_features()?;
        self.frontend.set_protocol_features(protocol)?;
        self.read_capacity();
        if self.manner.like_qemu && !self.manner.features_first {
            let asked = VhostUserInflight::new(0, 0, 1, QUEUE_SIZE);
            let (record, file) = self
                .inflight
                .take()
                .map_or_else(|| self.frontend.get_inflight_fd(&asked), Ok)?;
            self.frontend.set_inflight_fd(&record, file.as_raw_fd())?;
            self.inflight = Some((record, file));
        }
        if !self.manner.features_first {
            self.frontend.set_features(self.offered & wanted)?;
        }
        // Two regions that touch, so that a buffer can lie across them.
        let region = |start: usize, end: usize| VhostUserMemoryRegionInfo {
            guest_phys_addr: start as u64,
            memory_size: (end - start) as u64,
            userspace_addr: self.ring.address() + start as u64,
            mmap_offset: start as u64,
            mmap_handle: self.ring.file.as_raw_fd(),
        };
        self.frontend.set_mem_table(&[
            region(0, SECOND_REGION_AT),
            region(SECOND_REGION_AT, MEMORY_BYTES),
        ])?;
        self.start_queue()
    }

    /// Sets the queue up, from where its used index stands.
    pub fn start_queue(&mut self) -> vhost::Result<()> {
        let base = self.ring.address();
        let addresses = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: base,
            used_ring_addr: base + USED_AT as u64,
            avail_ring_addr: base + AVAILABLE_AT as u64,
            ..VringConfigData::default()
        };
        self.frontend.set_vring_num(0, QUEUE_SIZE)?;
        self.frontend.set_vring_addr(0, &addresses)?;
        self.frontend.set_vring_base(0, self.ring.used_index())?;
        self.frontend.set_vring_call(0, &self.call)?;
        self.frontend.set_vring_kick(0, &self.kick)?;
        if self.manner.disabled {
            Ok(())
        } else {
            self.frontend.set_vring_enable(0, true)
        }
    }

    /// Part of the device's configuration space.
    pub fn config(&mut self, offset: u32, length: u32) -> Vec<u8> {
        let zeroes = vec![0; length as usize];
        self.frontend
            .get_config(offset, length, VhostUserConfigFlags::WRITABLE, &zeroes)
            .expect("the backend answers")
            .1
    }

    /// Reads the disk's size again.
    pub fn read_capacity(&mut self) -> usize {
        self.capacity = usize::from_le_bytes(
            self.config(0, 60)[..8]
                .try_into()
                .expect("that is eight bytes"),
        ) * 512;
        self.capacity
    }

    /// Where a slot's buffer lies.
    #[inline]
    pub fn data_at(&self, slot: u16) -> usize {
        DATA_AT + usize::from(slot) * self.stride
    }

    /// Where a slot's header lies. Its status byte follows it.
    #[inline]
    pub fn header_at(slot: u16) -> usize {
        HEADERS_AT + usize::from(slot) * 32
    }

    /// A slot's status byte.
    #[inline]
    pub fn status(&self, slot: u16) -> u8 {
        self.ring.value(Self::header_at(slot) + 16)
    }

    /// Writes a request with one data segment into a slot, and returns its descriptors.
    #[inline]
    pub fn prepare(&self, slot: u16, kind: u32, offset: usize, length: usize) -> [Descriptor; 3] {
        let (header, head) = (Self::header_at(slot), slot * 3);
        self.ring.set(header, u64::from(kind));
        self.ring.set(header + 8, offset as u64 / 512);
        self.ring.set(header + 16, UNANSWERED);
        let direction = if matches!(kind, VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID) {
            WRITE
        } else {
            0
        };
        let chain = [
            Descriptor {
                address: header,
                length: 16,
                flags: NEXT,
                next: head + if length > 0 { 1 } else { 2 },
            },
            Descriptor {
                address: self.data_at(slot),
                length,
                flags: NEXT | direction,
                next: head + 2,
            },
            Descriptor {
                address: header + 16,
                length: 1,
                flags: WRITE,
                next: 0,
            },
        ];
        self.install(slot, chain);
        chain
    }

    /// Replaces a slot's descriptors.
    #[inline]
    pub fn install(&self, slot: u16, chain: [Descriptor; 3]) {
        (slot * 3..)
            .zip(chain)
            .for_each(|(number, descriptor)| self.ring.describe(0, number, descriptor));
    }

    /// Prepares and offers a write. The device sees it after [`Self::publish`].
    pub fn offer_write(&mut self, slot: u16, offset: usize, bytes: &[u8]) {
        self.ring.put(self.data_at(slot), bytes);
        self.offer(slot, VIRTIO_BLK_T_OUT, offset, bytes.len());
    }

    /// Prepares and offers a request. The device sees it after [`Self::publish`].
    #[inline]
    pub fn offer(&mut self, slot: u16, kind: u32, offset: usize, length: usize) {
        self.prepare(slot, kind, offset, length);
        self.ring.offer(slot * 3);
    }

    /// Shows the device what was offered, and kicks if it wants that.
    #[inline]
    pub fn publish(&mut self) {
        if self.ring.publish() {
            self.kick();
        }
    }

    /// Kicks, wanted or not.
    pub fn kick(&self) {
        self.kick.write(1).expect("eventfd works");
    }

    /// The next finished slot, or `None` if the backend stays silent for that long or hangs up.
    /// It waits for an interrupt, as a guest does, so a lost one shows.
    pub fn reap_within(&mut self, patience: Duration) -> Option<u16> {
        let (mut events, mut hung_up) = ([EpollEvent::default(); 2], false);
        loop {
            let used = self.ring.take_used().or_else(|| {
                self.ring.ask_for_interrupt();
                self.ring.take_used()
            });
            if used.is_some() || hung_up {
                return used.map(|(head, _)| head / 3);
            }
            match self.events.wait(
                patience
                    .as_millis()
                    .try_into()
                    .expect("it is not that long"),
                &mut events,
            ) {
                Ok(0) => return None,
                Ok(count) => {
                    hung_up = events[..count]
                        .iter()
                        .any(|event| event.data() == HANG_UP_EVENT)
                }
                Err(_) => {}
            }
            let _ = self.call.read();
        }
    }

    /// The next finished slot.
    #[track_caller]
    pub fn reap(&mut self) -> u16 {
        self.reap_within(PATIENCE).expect("the backend answers")
    }

    /// Runs one request in slot 0, and returns its status, which is [`UNANSWERED`] if the backend has gone.
    pub fn request(&mut self, kind: u32, offset: usize, length: usize) -> u8 {
        self.offer(0, kind, offset, length);
        self.publish();
        self.reap_within(PATIENCE).map_or(UNANSWERED, |slot| {
            assert_eq!(slot, 0, "another request was answered");
            self.status(0)
        })
    }

    /// Writes at most 1 MiB, and returns the status.
    pub fn try_write(&mut self, offset: usize, bytes: &[u8]) -> u8 {
        self.ring.put(self.data_at(0), bytes);
        self.request(VIRTIO_BLK_T_OUT, offset, bytes.len())
    }

    /// Flushes, and returns the status.
    pub fn try_flush(&mut self) -> u8 {
        self.request(VIRTIO_BLK_T_FLUSH, 0, 0)
    }

    /// Sends a discard or a write-zeroes, and returns the status.
    pub fn clear(&mut self, kind: u32, offset: usize, length: usize) -> u8 {
        self.ring.put(
            self.data_at(0),
            [offset / 512, length / 512]
                .map(usize::to_le_bytes)
                .as_flattened(),
        );
        self.request(kind, 0, 16)
    }

    /// Writes any length.
    #[track_caller]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (at, piece) in (offset..).step_by(MIB).zip(bytes.chunks(MIB)) {
            assert_eq!(self.try_write(at, piece), OK, "write at {at}");
        }
    }

    /// Reads any length.
    #[track_caller]
    pub fn read(&mut self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let (at, piece) = (offset + bytes.len(), MIB.min(length - bytes.len()));
            self.ring.put(self.data_at(0), &vec![0xa5; piece]);
            assert_eq!(self.request(VIRTIO_BLK_T_IN, at, piece), OK, "read at {at}");
            bytes.extend(self.ring.get(self.data_at(0), piece));
        }
        bytes
    }

    /// Reads the whole disk.
    #[track_caller]
    pub fn read_all(&mut self) -> Vec<u8> {
        self.read(0, self.capacity)
    }

    /// Whether the disk is this image, without a copy of it.
    pub fn holds(&mut self, image: &[u8]) -> bool {
        let mut bytes = vec![0; MIB];
        self.capacity == image.len()
            && (0..)
                .step_by(MIB)
                .zip(image.chunks(MIB))
                .all(|(at, piece)| {
                    self.request(VIRTIO_BLK_T_IN, at, piece.len()) == OK
                        && self
                            .ring
                            .memory()
                            .read_slice(&mut bytes[..piece.len()], self.data_at(0))
                            .is_ok()
                        && bytes[..piece.len()] == *piece
                })
    }

    /// Flushes.
    #[track_caller]
    pub fn flush(&mut self) {
        assert_eq!(self.try_flush(), OK, "flush");
    }
}
