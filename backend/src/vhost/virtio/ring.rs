//! The three parts of a split virtqueue in guest memory (virtio 1.2, section 2.7).
//!
//! ```text
//!  descriptor table   size × Descriptor
//!  available ring     flags: u16   index: u16   size × head: u16    used_event: u16
//!  used ring          flags: u16   index: u16   size × UsedEntry    avail_event: u16
//! ```
//!
//! The guest writes the first two, and we write the third. A *kick* is the guest's signal that it
//! has made a request available.
//!
//! The `virtio-queue` crate does not fit here. It looks up a memory region for every field,
//! publishes each completion by itself, and cannot walk a chain from its head again, which a retry
//! and a replay both need.

use std::sync::atomic::{AtomicU16, Ordering, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileMemory, VolatileSlice};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

// The offsets that the available ring and the used ring have in common.
const FLAGS_AT: usize = 0;
const INDEX_AT: usize = 2;
const ENTRIES_AT: usize = 4;

/// One buffer of a request, or a pointer to a further table of descriptors.
#[derive(FromBytes)]
#[repr(C)]
pub struct Descriptor {
    pub address: U64,
    pub bytes: U32,
    flags: U16,
    /// The next descriptor of the chain, if the flags say that there is one.
    pub next: U16,
}

impl Descriptor {
    /// Copies a descriptor out of its table, so that the guest cannot change it after we have
    /// checked it. Returns `None` if the table is too short.
    #[inline]
    pub fn read(table: &VolatileSlice<'_>, number: u16) -> Option<Self> {
        let offset = usize::from(number) * size_of::<Self>();
        let raw = table.get_ref::<u128>(offset).ok()?.load();
        Some(transmute!(raw))
    }

    #[inline]
    pub fn has_flag(&self, flag: u32) -> bool {
        u32::from(self.flags.get()) & flag != 0
    }
}

/// One completion.
#[derive(IntoBytes)]
#[repr(C)]
struct UsedEntry {
    head: U32,
    written_bytes: U32,
}

/// Where the VMM put a queue. The addresses are guest-physical.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The number of entries, which is a power of two.
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// Whether kicks and interrupts are suppressed by index (EVENT_IDX), and not by flag.
    pub event_idx: bool,
}

/// A queue that was checked to lie in memory. The guest can change any of it at any time, and its
/// pages can fail, so call its methods only inside `sigbus::guarded`.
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
    /// Returns `None` if a part is misaligned, or does not lie within one region of memory.
    #[inline]
    pub fn new(memory: &'a GuestMemoryMmap, layout: &Layout) -> Option<Self> {
        let table_bytes = usize::from(layout.size) * size_of::<Descriptor>();
        let available_bytes = used_event_at(layout.size) + size_of::<u16>();
        let used_bytes = avail_event_at(layout.size) + size_of::<u16>();
        Some(Self {
            memory,
            descriptors: aligned_part(memory, layout.descriptors, table_bytes)?,
            available: aligned_part(memory, layout.available, available_bytes)?,
            used: aligned_part(memory, layout.used, used_bytes)?,
            size: layout.size,
            event_idx: layout.event_idx,
        })
    }

    /// The index at which the guest will put its next request.
    #[inline]
    pub fn available_index(&self) -> u16 {
        load(&self.available, INDEX_AT)
    }

    /// The head of the chain that the guest made available at this index.
    #[inline]
    pub fn head(&self, index: u16) -> u16 {
        let offset = ENTRIES_AT + self.slot(index) * size_of::<u16>();
        load(&self.available, offset)
    }

    /// The index after the last completion that was published.
    pub fn used_index(&self) -> u16 {
        load(&self.used, INDEX_AT)
    }

    /// Writes a completion, which the guest does not see until [`Self::publish`].
    #[inline]
    pub fn put_used(&self, index: u16, head: u16, written_bytes: u32) {
        let entry = UsedEntry {
            head: U32::new(head.into()),
            written_bytes: U32::new(written_bytes),
        };
        let offset = ENTRIES_AT + self.slot(index) * size_of::<UsedEntry>();
        if let Ok(target) = self.used.get_ref::<u64>(offset) {
            target.store(transmute!(entry));
        }
    }

    /// Shows the guest the completions from `old` up to `new`, and says whether it wants an
    /// interrupt for them.
    #[inline]
    pub fn publish(&self, old: u16, new: u16) -> bool {
        store(&self.used, INDEX_AT, new);
        // The guest asks for an interrupt and then reads the index, and we do the reverse. With a
        // fence on both sides, at least one of us sees the other's store.
        fence(Ordering::SeqCst);

        if self.event_idx {
            // The guest wants an interrupt if this index lies in `old..new`, which may wrap.
            let used_event = load(&self.available, used_event_at(self.size));
            new.wrapping_sub(used_event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            let flags = u32::from(load(&self.available, FLAGS_AT));
            flags & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    /// Tells the guest not to kick.
    pub fn mute_kicks(&self) {
        // With EVENT_IDX, the guest kicks only at the index that we last asked for. That is at most
        // one more kick, so there is nothing to change.
        if !self.event_idx {
            let flags = u16::try_from(VRING_USED_F_NO_NOTIFY).expect("the flag is bit 0");
            store(&self.used, FLAGS_AT, flags);
        }
    }

    /// Asks for a kick when the request at `next` becomes available, and says whether it
    /// already is.
    pub fn ask_for_kick(&self, next: u16) -> bool {
        if self.event_idx {
            store(&self.used, avail_event_at(self.size), next);
        } else {
            store(&self.used, FLAGS_AT, 0);
        }
        // As in `publish`: either the guest sees that we want a kick, or we see its request.
        fence(Ordering::SeqCst);
        self.available_index() != next
    }

    /// The entry of a ring that an index stands for. Indices wrap at 2¹⁶, and not at the size.
    #[inline]
    fn slot(&self, index: u16) -> usize {
        usize::from(index & (self.size - 1))
    }
}

/// Where the available ring has the used index at which the guest wants an interrupt.
#[inline]
fn used_event_at(queue_size: u16) -> usize {
    ENTRIES_AT + usize::from(queue_size) * size_of::<u16>()
}

/// Where the used ring has the available index at which we want a kick.
#[inline]
fn avail_event_at(queue_size: u16) -> usize {
    ENTRIES_AT + usize::from(queue_size) * size_of::<UsedEntry>()
}

/// A range of guest memory, if it lies in one region and is aligned for [`load`] and [`store`].
#[inline]
fn aligned_part(memory: &GuestMemoryMmap, address: u64, bytes: usize) -> Option<VolatileSlice<'_>> {
    let part = GuestMemoryBackend::get_slice(memory, GuestAddress(address), bytes).ok()?;
    part.get_atomic_ref::<AtomicU16>(0).ok()?;
    Some(part)
}

/// [`Ring::new`] has checked the bounds and the alignment, so neither this nor [`store`] can miss.
#[inline]
fn load(part: &VolatileSlice<'_>, offset: usize) -> u16 {
    match part.get_atomic_ref::<AtomicU16>(offset) {
        Ok(word) => u16::from_le(word.load(Ordering::Acquire)),
        Err(_) => 0,
    }
}

#[inline]
fn store(part: &VolatileSlice<'_>, offset: usize, value: u16) {
    if let Ok(word) = part.get_atomic_ref::<AtomicU16>(offset) {
        word.store(value.to_le(), Ordering::Release);
    }
}
