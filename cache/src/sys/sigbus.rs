//! Survives SIGBUS in an access to a shared file mapping.
//!
//! A mapped page can fail at any moment: the disk is full, the device returns an error, or the file's
//! owner truncates it. The handler moves the failing page aside and maps scratch memory in its place,
//! so the access runs to its end on worthless bytes. [`guarded`] then puts the page back and reports
//! the fault. Nothing here depends on the CPU.
//!
//! While a page is aside, other threads would see the scratch memory too. So a mapping whose contents
//! matter is touched by one thread at a time.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering, compiler_fence};

/// A mapped page could not be read or written. What the access read or wrote is worthless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// One instruction touches at most four pages, so it always finishes before a slot is reused.
const SLOTS: usize = 8;

struct Guard {
    armed: Cell<bool>,
    faults: Cell<usize>,
    /// The address of each page that is aside, and where it was moved to.
    aside: [Cell<(*mut c_void, *mut c_void)>; SLOTS],
}

thread_local! {
    static GUARD: Guard = const {
        Guard {
            armed: Cell::new(false),
            faults: Cell::new(0),
            aside: [const { Cell::new((null_mut(), null_mut())) }; SLOTS],
        }
    };
}

static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Installs the handler, once for the process. Without it, a fault in [`guarded`] is fatal.
pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        PAGE_BYTES.store(rustix::param::page_size(), Ordering::Relaxed);
        // SAFETY: all zeroes is a valid `sigaction`, and `on_sigbus` has the signature that
        // SA_SIGINFO calls for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_sigbus as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGBUS, &action, null_mut());
        }
    });
}

/// Runs `access`, and says whether a mapped page failed under it. Guards do not nest.
#[inline(always)]
pub fn guarded<T>(access: impl FnOnce() -> T) -> Result<T, Fault> {
    let nested = GUARD.with(|guard| guard.armed.replace(true));
    debug_assert!(!nested);
    compiler_fence(Ordering::SeqCst);
    let value = access();
    compiler_fence(Ordering::SeqCst);
    let faults = GUARD.with(|guard| {
        guard.armed.set(false);
        guard.faults.replace(0)
    });
    if faults == 0 {
        Ok(value)
    } else {
        Err(put_all_back())
    }
}

#[cold]
fn put_all_back() -> Fault {
    GUARD.with(|guard| guard.aside.iter().for_each(put_back));
    Fault
}

fn put_back(slot: &Cell<(*mut c_void, *mut c_void)>) {
    let (page, moved) = slot.replace((null_mut(), null_mut()));
    if page.is_null() {
        return;
    }
    let bytes = PAGE_BYTES.load(Ordering::Relaxed);
    // SAFETY: `page` is the scratch page that `set_aside` mapped, inside a mapping that the guarded
    // access still borrows, and `moved` is the duplicate that it made of what was there.
    let result = unsafe {
        libc::mremap(
            moved,
            bytes,
            bytes,
            libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
            page,
        )
    };
    if result != page {
        // Going on would take the scratch page for the file's contents.
        std::process::abort();
    }
}

/// Returns false where the page cannot be moved, as in a private or a hugetlb mapping.
fn set_aside(guard: &Guard, address: *mut c_void) -> bool {
    let bytes = PAGE_BYTES.load(Ordering::Relaxed);
    let page = address.map_addr(|address| address & !(bytes - 1));
    let slot = &guard.aside[guard.faults.get() % SLOTS];
    put_back(slot);
    // SAFETY: with an old size of zero, mremap only makes a second view of a shared page.
    let moved = unsafe { libc::mremap(page, 0, bytes, libc::MREMAP_MAYMOVE) };
    if moved == libc::MAP_FAILED {
        return false;
    }
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: this replaces one page of a shared mapping. Others can change such memory at any time,
    // so it is only ever accessed as volatile, and its contents may change.
    let scratch = unsafe {
        libc::mmap(
            page,
            bytes,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    slot.set((page, moved));
    guard.faults.set(guard.faults.get() + 1);
    scratch == page
}

extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, and for SIGBUS it holds an address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    if !GUARD
        .with(|guard| guard.armed.get() && code == libc::BUS_ADRERR && set_aside(guard, address))
    {
        // SAFETY: both calls are async-signal-safe. The signal ends the process on return.
        unsafe {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::sys::mapping::Mapping;

    #[test]
    fn a_truncated_mapping_faults_every_time_and_works_again_once_regrown() {
        let file = tempfile::tempfile().unwrap();
        let mut bytes = vec![1u8; 1 << 20];
        let mapping = Mapping::new(&file, 0, bytes.len(), true).unwrap();
        for _ in 0..2 {
            assert_eq!(guarded(|| mapping.slice().copy_from(&bytes)), Err(Fault));
        }
        file.write_all_at(&vec![7; bytes.len()], 0).unwrap();
        assert_eq!(guarded(|| mapping.slice().copy_to(&mut bytes)), Ok(1 << 20));
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
