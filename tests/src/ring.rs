//! The guest's side of one split virtqueue, in memory that a backend can map.

use std::fs::File;
use std::sync::atomic::{Ordering, fence};

use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::MIB;

/// The descriptors in the queue, as under Firecracker.
pub const QUEUE_SIZE: u16 = 256;
/// How many requests can be in flight. Slot `n` has descriptors `3n` to `3n + 2`.
pub const SLOTS: u16 = QUEUE_SIZE / 3;
/// Where the available ring lies. The descriptors lie at zero.
pub const AVAILABLE_AT: usize = 0x2000;
/// Where the used ring lies.
pub const USED_AT: usize = 0x4000;
/// Where the slots' headers and status bytes lie.
pub const HEADERS_AT: usize = 0x8000;
/// Where the slots' buffers lie.
pub const DATA_AT: usize = MIB;
/// Where the second of the memory's two regions starts: at the last slot's buffer.
pub const SECOND_REGION_AT: usize = MEMORY_BYTES - MIB;
/// The length of the guest's memory.
pub const MEMORY_BYTES: usize = DATA_AT + SLOTS as usize * MIB;

/// The descriptor flag for one that has a successor.
pub const NEXT: u16 = 1;
/// The descriptor flag for a buffer that the device writes.
pub const WRITE: u16 = 2;
/// The descriptor flag for a table of further descriptors.
pub const INDIRECT: u16 = 4;

/// One entry of a descriptor table.
#[derive(Clone, Copy, Debug)]
#[expect(
    missing_docs,
    reason = "the fields are those of the virtio specification"
)]
pub struct Descriptor {
    pub address: usize,
    pub length: usize,
    pub flags: u16,
    pub next: u16,
}

/// Guest memory with a queue in it.
pub struct Ring {
    /// The memory's file.
    pub file: File,
    region: MmapRegion,
    next_available: u16,
    published: u16,
    next_used: u16,
}

impl Default for Ring {
    fn default() -> Self {
        let file = File::from(
            rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::CLOEXEC)
                .expect("memfd works"),
        );
        file.set_len(MEMORY_BYTES as u64).expect("memfd grows");
        let region = MmapRegion::from_file(
            FileOffset::new(file.try_clone().expect("a descriptor is free"), 0),
            MEMORY_BYTES,
        );
        Self {
            file,
            region: region.expect("memfd maps"),
            next_available: 0,
            published: 0,
            next_used: 0,
        }
    }
}

impl Ring {
    /// All of the memory.
    #[inline]
    pub fn memory(&self) -> VolatileSlice<'_> {
        self.region.as_volatile_slice()
    }

    /// Where the memory lies in this process.
    pub fn address(&self) -> u64 {
        self.region.as_ptr() as u64
    }

    /// Copies bytes in.
    pub fn put(&self, at: usize, bytes: &[u8]) {
        self.memory()
            .write_slice(bytes, at)
            .expect("it lies in memory");
    }

    /// Copies bytes out.
    pub fn get(&self, at: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory()
            .read_slice(&mut bytes, at)
            .expect("it lies in memory");
        bytes
    }

    /// Stores one value.
    #[inline]
    pub fn set<T: vm_memory::ByteValued>(&self, at: usize, value: T) {
        self.region
            .get_ref(at)
            .expect("it lies in memory")
            .store(value);
    }

    /// Loads one value.
    #[inline]
    pub fn value<T: vm_memory::ByteValued>(&self, at: usize) -> T {
        self.region.get_ref(at).expect("it lies in memory").load()
    }

    /// Writes an entry of the table at `table`, which is zero for the queue's own.
    #[inline]
    pub fn describe(
        &self,
        table: usize,
        number: u16,
        Descriptor {
            address,
            length,
            flags,
            next,
        }: Descriptor,
    ) {
        let at = table + usize::from(number) * 16;
        self.set(at, address as u64);
        self.set(
            at + 8,
            length as u64 | u64::from(flags) << 32 | u64::from(next) << 48,
        );
    }

    /// Adds a chain, which the device sees after [`Self::publish`].
    #[inline]
    pub fn offer(&mut self, head: u16) {
        self.set(
            AVAILABLE_AT + 4 + usize::from(self.next_available % QUEUE_SIZE) * 2,
            head,
        );
        self.next_available = self.next_available.wrapping_add(1);
    }

    /// Shows the device what was offered, and says whether it wants a kick.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let (old, new) = (
            std::mem::replace(&mut self.published, self.next_available),
            self.next_available,
        );
        fence(Ordering::Release);
        self.set(AVAILABLE_AT + 2, new);
        fence(Ordering::SeqCst);
        let wanted: u16 = self.value(USED_AT + 4 + usize::from(QUEUE_SIZE) * 8);
        new.wrapping_sub(wanted).wrapping_sub(1) < new.wrapping_sub(old)
    }

    /// The next completion: its head, and the bytes that the device says it wrote.
    #[inline]
    pub fn take_used(&mut self) -> Option<(u16, u32)> {
        (self.used_index() != self.next_used).then(|| {
            fence(Ordering::Acquire);
            let at = USED_AT + 4 + usize::from(self.next_used % QUEUE_SIZE) * 8;
            self.next_used = self.next_used.wrapping_add(1);
            (self.value(at), self.value(at + 4))
        })
    }

    /// How many completions the device has published, modulo 65536.
    #[inline]
    pub fn used_index(&self) -> u16 {
        self.value(USED_AT + 2)
    }

    /// Asks for an interrupt at the next completion.
    pub fn ask_for_interrupt(&self) {
        self.set(
            AVAILABLE_AT + 4 + usize::from(QUEUE_SIZE) * 2,
            self.next_used,
        );
        fence(Ordering::SeqCst);
    }
}
