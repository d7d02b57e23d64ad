//! The floor: the least that a vhost-user block backend can do.
//!
//! It serves one raw file to our own client. It has no overlay, checks nothing, and survives nothing.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringMutex, VringT};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{
    ByteValued, FileOffset, GuestAddress, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryBackend,
    GuestMemoryMmap, MmapRegion, VolatileMemory, VolatileSlice,
};
use vmm_sys_util::epoll::EventSet;

/// As long as snapblk polls.
const POLL: Duration = Duration::from_micros(50);
/// As many requests as snapblk completes at a time.
const BATCH: u16 = 16;
const QUEUE_SIZE: u16 = 256;
const SECTOR_BYTES: u64 = 512;
/// Both rings have their flags and their index before their entries.
const INDEX_AT: u64 = 2;
const ENTRIES_AT: u64 = 4;

/// How the bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Way {
    Mapping,
    Calls,
}

/// Serves one connection.
pub fn serve(way: Way, image: &Path, socket: &Path) {
    let file = File::options()
        .read(true)
        .write(true)
        .open(image)
        .expect("the image exists");
    let size = file.metadata().expect("it is a file").len() as usize;
    let offset = FileOffset::new(file.try_clone().expect("there are descriptors"), 0);
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let floor = Floor {
        way,
        file,
        mapping: MmapRegion::from_file(offset, size).expect("it can be mapped"),
        memory: memory.clone(),
    };
    let mut daemon =
        VhostUserDaemon::new("floor".into(), Arc::new(floor), memory).expect("there is memory");
    daemon
        .start(&mut Listener::new(socket, true).expect("the folder exists"))
        .expect("a client connects");
    // It ends with an error when the client hangs up.
    let _ = daemon.wait();
}

struct Floor {
    way: Way,
    file: File,
    mapping: MmapRegion,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
}

struct Guest<'a>(&'a GuestMemoryMmap);

impl Guest<'_> {
    fn slice(&self, address: u64, bytes: usize) -> VolatileSlice<'_> {
        self.0
            .get_slice(GuestAddress(address), bytes)
            .expect("it lies in one region")
    }

    fn load<T: ByteValued>(&self, address: u64) -> T {
        self.slice(address, size_of::<T>())
            .get_ref(0)
            .expect("it fits")
            .load()
    }

    fn store<T: ByteValued>(&self, address: u64, value: T) {
        self.slice(address, size_of::<T>())
            .get_ref(0)
            .expect("it fits")
            .store(value);
    }

    /// Stores an index of a ring, ahead of any later load.
    fn publish(&self, address: u64, index: u16) {
        let slice = self.slice(address, size_of::<u16>());
        slice
            .get_atomic_ref::<AtomicU16>(0)
            .expect("it is aligned")
            .store(index, SeqCst);
    }
}

impl Floor {
    /// Returns once the client has been asked for a kick.
    fn poll(&self, vring: &VringMutex) -> io::Result<()> {
        let memory = self.memory.memory();
        let guest = Guest(&memory);
        let state = vring.get_ref();
        let queue = state.get_queue();
        let (table, available, used) = (queue.desc_table(), queue.avail_ring(), queue.used_ring());
        let used_event_at = available + ENTRIES_AT + 2 * u64::from(QUEUE_SIZE);
        let available_event_at = used + ENTRIES_AT + 8 * u64::from(QUEUE_SIZE);

        // Requests complete in order, so one index stands for both rings.
        let mut next: u16 = guest.load(used + INDEX_AT);
        let mut last_work = Instant::now();
        loop {
            let count = guest
                .load::<u16>(available + INDEX_AT)
                .wrapping_sub(next)
                .min(BATCH);
            if count == 0 {
                if last_work.elapsed() > POLL {
                    guest.publish(available_event_at, next);
                    if guest.load::<u16>(available + INDEX_AT) == next {
                        return Ok(());
                    }
                }
                continue;
            }

            for _ in 0..count {
                let slot = u64::from(next % QUEUE_SIZE);
                let head: u16 = guest.load(available + ENTRIES_AT + 2 * slot);
                self.execute(&guest, table, head)?;
                guest.store(used + ENTRIES_AT + 8 * slot, u64::from(head));
                next = next.wrapping_add(1);
            }
            guest.publish(used + INDEX_AT, next);
            if next.wrapping_sub(guest.load(used_event_at)).wrapping_sub(1) < count {
                state.signal_used_queue()?;
            }
            last_work = Instant::now();
        }
    }

    /// A chain has a header, one buffer unless it is a flush, and a status.
    fn execute(&self, guest: &Guest<'_>, table: u64, head: u16) -> io::Result<()> {
        let descriptor = |number: u16| -> Descriptor {
            guest.load(table + u64::from(number) * size_of::<Descriptor>() as u64)
        };
        let header = descriptor(head);
        let kind: u32 = guest.load(header.addr().0);
        let offset = guest.load::<u64>(header.addr().0 + 8) * SECTOR_BYTES;

        let mut last = descriptor(header.next());
        if kind == VIRTIO_BLK_T_FLUSH {
            self.file.sync_data()?;
        } else {
            let buffer = guest.slice(last.addr().0, last.len() as usize);
            self.transfer(kind == VIRTIO_BLK_T_IN, buffer, offset);
            last = descriptor(last.next());
        }
        guest.store(last.addr().0, 0u8);
        Ok(())
    }

    fn transfer(&self, is_read: bool, buffer: VolatileSlice<'_>, offset: u64) {
        if self.way == Way::Mapping {
            let on_disk = self
                .mapping
                .get_slice(offset as usize, buffer.len())
                .expect("it lies on the disk");
            let (from, to) = if is_read {
                (on_disk, buffer)
            } else {
                (buffer, on_disk)
            };
            return from.copy_to_volatile_slice(to);
        }

        let (file, bytes) = (
            self.file.as_raw_fd(),
            buffer.ptr_guard_mut().as_ptr().cast(),
        );
        // SAFETY: the slice is mapped for this long, and only the kernel touches it.
        let moved = unsafe {
            if is_read {
                libc::pread(file, bytes, buffer.len(), offset.cast_signed())
            } else {
                libc::pwrite(file, bytes, buffer.len(), offset.cast_signed())
            }
        };
        assert_eq!(moved as usize, buffer.len());
    }
}

impl VhostUserBackend for Floor {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        1
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE.into()
    }

    fn features(&self) -> u64 {
        let bits = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_BLK_F_FLUSH,
        ];
        bits.iter().map(|bit| 1 << bit).sum::<u64>()
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    fn set_event_idx(&self, _enabled: bool) {}

    /// The client asks only for the first field, which is the number of sectors.
    fn get_config(&self, _offset: u32, size: u32) -> Vec<u8> {
        let mut config = (self.mapping.size() as u64 / SECTOR_BYTES)
            .to_le_bytes()
            .to_vec();
        config.resize(size as usize, 0);
        config
    }

    fn update_memory(&self, _memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        Ok(())
    }

    fn handle_event(
        &self,
        _event: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _thread: usize,
    ) -> io::Result<()> {
        self.poll(&vrings[0])
    }
}
