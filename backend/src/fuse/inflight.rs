//! The record of a mount's requests in flight, in shared memory that outlives the worker.
//!
//! The kernel reads each request into the *inbox*. A request that cannot be answered at once is copied
//! to a *slot* before the next one is read. So whenever a worker dies, each request that it had taken
//! is in one of the two. Nothing is ever cleared: the next worker asks the kernel which of them still
//! wait for an answer.
//!
//! ```text
//!      0  the count of the file's users
//!     16  the slots: five words each
//! 64 KiB  the inbox, placed so that a write's data starts on a page
//!  2 MiB  room for the data of a write in each slot, which is a hole unless it is in use
//! ```

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use snapblk_cache::model::block::index;
use snapblk_cache::sys::mapping::{AtomicMapping, Mapping};
use vm_memory::VolatileSlice;

use super::connection::MAX_BACKGROUND_REQUESTS;
use super::protocol::{HEAD_BYTES, MAX_DATA_BYTES};
use super::request::{Kind, Request};

/// Half of the slots are enough for the kernel's own requests. The rest are for those of its callers.
pub const SLOTS: u32 = 2 * MAX_BACKGROUND_REQUESTS as u32;
/// How many words at the start of the record count the users.
pub const USER_WORDS: usize = 2;
const SLOT_WORDS: usize = 5;
const TABLE_BYTES: usize = (USER_WORDS + SLOTS as usize * SLOT_WORDS) * size_of::<u64>();

/// The largest page of any CPU that Linux runs us on.
const PAGE_BYTES: usize = 64 << 10;
const INBOX_OFFSET: u64 = PAGE_BYTES as u64;
const DATA_OFFSET: u64 = 2 << 20;
const RECORD_BYTES: u64 = DATA_OFFSET + SLOTS as u64 * MAX_DATA_BYTES as u64;

const _: () = assert!(TABLE_BYTES <= PAGE_BYTES);

/// Makes an empty record, with file seals so that nobody can truncate it under a worker.
pub fn create() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("snapblk-inflight", flags)?);
    file.set_len(RECORD_BYTES)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The buffer that holds the last request that was read.
pub struct Inbox {
    mapping: Mapping,
}

impl Inbox {
    pub fn map(record: &File) -> io::Result<Self> {
        let is_writable = true;
        let mapping = Mapping::new(
            record,
            INBOX_OFFSET,
            PAGE_BYTES + MAX_DATA_BYTES,
            is_writable,
        )?;
        Ok(Self { mapping })
    }

    /// Keeps it in memory. If we are killed while the kernel copies a request, it finishes the copy
    /// only into pages that are present, and otherwise fails the request.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        self.mapping.lock_in_memory()
    }

    /// The whole message.
    #[inline]
    pub fn message(&self) -> VolatileSlice<'_> {
        let message = self.mapping.slice().offset(PAGE_BYTES - HEAD_BYTES);
        message.expect("the inbox is longer than a page")
    }

    /// The data that came with `request`, which is the message that is here now.
    #[inline]
    pub fn payload(&self, request: &Request) -> VolatileSlice<'_> {
        let payload = self
            .mapping
            .slice()
            .subslice(PAGE_BYTES, request.payload_bytes());
        payload.expect("the kernel keeps to the longest write that we allow")
    }
}

/// The requests that have been parked.
pub struct Slots {
    record: File,
    table: AtomicMapping<AtomicU64>,
}

/// The words of one slot.
struct Slot<'a> {
    unique: &'a AtomicU64,
    kind: &'a AtomicU64,
    offset: &'a AtomicU64,
    bytes: &'a AtomicU64,
    /// How many workers have died while they replayed this request.
    strikes: &'a AtomicU64,
}

impl Slots {
    pub fn map(record: File) -> io::Result<Self> {
        let table = AtomicMapping::new(&record, TABLE_BYTES)?;
        Ok(Self { record, table })
    }

    /// Puts a request in a slot, whose last request must have been answered.
    pub fn store(&self, number: u32, request: &Request, payload: &[u8]) -> io::Result<()> {
        self.record.write_all_at(payload, data_offset(number))?;

        let slot = self.slot(number);
        slot.kind.store(request.kind as u64, Ordering::Relaxed);
        slot.offset.store(request.offset, Ordering::Relaxed);
        slot.bytes.store(request.bytes, Ordering::Relaxed);
        slot.strikes.store(0, Ordering::Relaxed);
        // This goes last. Until now, the slot has named a request that the kernel no longer knows.
        slot.unique.store(request.unique, Ordering::Release);
        Ok(())
    }

    /// The last request that was put in a slot, which may have been answered since.
    pub fn load(&self, number: u32) -> Option<Request> {
        let slot = self.slot(number);
        let unique = slot.unique.load(Ordering::Acquire);
        if unique == 0 {
            return None;
        }
        Some(Request {
            unique,
            kind: *Kind::ALL.get(index(slot.kind.load(Ordering::Relaxed)))?,
            offset: slot.offset.load(Ordering::Relaxed),
            bytes: slot.bytes.load(Ordering::Relaxed),
        })
    }

    /// The data that came with the request in a slot.
    pub fn load_payload(&self, number: u32, request: &Request) -> io::Result<Vec<u8>> {
        let mut payload = vec![0; request.payload_bytes()];
        self.record
            .read_exact_at(&mut payload, data_offset(number))?;
        Ok(payload)
    }

    /// Frees the memory that holds a slot's data, once its request has been answered.
    pub fn free_payload(&self, number: u32) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the memory stays in use until the slot is freed again.
        let _ = rustix::fs::fallocate(
            &self.record,
            punch,
            data_offset(number),
            MAX_DATA_BYTES as u64,
        );
    }

    /// Counts a death in advance, and returns how many there have been before.
    pub fn add_strike(&self, number: u32) -> u64 {
        self.slot(number).strikes.fetch_add(1, Ordering::SeqCst)
    }

    pub fn clear_strikes(&self, number: u32) {
        self.slot(number).strikes.store(0, Ordering::SeqCst);
    }

    fn slot(&self, number: u32) -> Slot<'_> {
        let (slots, _) = self.table.words()[USER_WORDS..].as_chunks::<SLOT_WORDS>();
        let [unique, kind, offset, bytes, strikes] = &slots[number as usize];
        Slot {
            unique,
            kind,
            offset,
            bytes,
            strikes,
        }
    }
}

fn data_offset(slot: u32) -> u64 {
    DATA_OFFSET + u64::from(slot) * MAX_DATA_BYTES as u64
}
