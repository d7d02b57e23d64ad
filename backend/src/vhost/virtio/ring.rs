//! The three parts of a split virtqueue in guest memory (virtio 1.2, section 2.7).
//!
//! `virtio-queue` looks up a memory region for every field, publishes each completion by itself, and
//! cannot walk a chain from its head again, which a retry and a replay both need.

use std::sync::atomic::{AtomicU16, Ordering, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileMemory, VolatileSlice};

pub const DESCRIPTOR_BYTES: usize = 16;
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;

/// Where the front end put a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// A power of two.
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub event_idx: bool,
}

/// A queue, checked to lie in memory. The guest can change any of it at any time.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub descriptors: VolatileSlice<'a>,
    available: VolatileSlice<'a>,
    used: VolatileSlice<'a>,
    pub size: u16,
    event_idx: bool,
}

impl<'a> Ring<'a> {
    /// Returns `None` if a part is misaligned, or does not lie within one region.
    #[inline]
    pub fn new(memory: &'a GuestMemoryMmap, layout: &Layout) -> Option<Self> {
        let entries = usize::from(layout.size);
        let part = |address, bytes| {
            let slice = GuestMemoryBackend::get_slice(memory, GuestAddress(address), bytes).ok()?;
            slice
                .get_atomic_ref::<AtomicU16>(0)
                .is_ok()
                .then_some(slice)
        };
        Some(Self {
            memory,
            descriptors: part(layout.descriptors, entries * DESCRIPTOR_BYTES)?,
            available: part(layout.available, ENTRIES + entries * 2 + 2)?,
            used: part(layout.used, ENTRIES + entries * 8 + 2)?,
            size: layout.size,
            event_idx: layout.event_idx,
        })
    }

    #[inline]
    pub fn available_index(&self) -> u16 {
        load(&self.available, INDEX)
    }

    /// The head of the chain that the guest offered at this index.
    #[inline]
    pub fn head(&self, index: u16) -> u16 {
        load(&self.available, ENTRIES + self.slot(index) * 2)
    }

    pub fn used_index(&self) -> u16 {
        load(&self.used, INDEX)
    }

    /// Writes a completion, which the guest does not see until [`Self::publish`].
    #[inline]
    pub fn put_used(&self, index: u16, head: u16, written_bytes: u32) {
        if let Ok(entry) = self.used.get_ref::<u64>(ENTRIES + self.slot(index) * 8) {
            entry.store((u64::from(written_bytes) << 32 | u64::from(head)).to_le());
        }
    }

    /// Shows the guest the completions from `old` up to `new`, and says whether it wants an interrupt.
    #[inline]
    pub fn publish(&self, old: u16, new: u16) -> bool {
        store(&self.used, INDEX, new);
        // The guest writes its wish and then reads the index. One of us must see the other's store.
        fence(Ordering::SeqCst);
        if self.event_idx {
            let wanted = load(&self.available, ENTRIES + usize::from(self.size) * 2);
            new.wrapping_sub(wanted).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            u32::from(load(&self.available, FLAGS)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    /// Tells the guest not to kick. With EVENT_IDX, leaving the last request for one in place does that.
    pub fn mute_kicks(&self) {
        if !self.event_idx {
            store(
                &self.used,
                FLAGS,
                u16::try_from(VRING_USED_F_NO_NOTIFY).unwrap_or(0),
            );
        }
    }

    /// Asks for a kick when the request at `next` is offered, and says whether it already has been.
    pub fn ask_for_kick(&self, next: u16) -> bool {
        if self.event_idx {
            store(&self.used, ENTRIES + usize::from(self.size) * 8, next);
        } else {
            store(&self.used, FLAGS, 0);
        }
        fence(Ordering::SeqCst);
        self.available_index() != next
    }

    #[inline]
    fn slot(&self, index: u16) -> usize {
        usize::from(index & (self.size - 1))
    }
}

/// `Ring::new` checked the bounds and the alignment, so neither access can miss.
#[inline]
fn load(part: &VolatileSlice<'_>, offset: usize) -> u16 {
    part.get_atomic_ref::<AtomicU16>(offset)
        .map_or(0, |word| u16::from_le(word.load(Ordering::Acquire)))
}

#[inline]
fn store(part: &VolatileSlice<'_>, offset: usize, value: u16) {
    if let Ok(word) = part.get_atomic_ref::<AtomicU16>(offset) {
        word.store(value.to_le(), Ordering::Release);
    }
}
