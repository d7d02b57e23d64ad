//! Survives SIGBUS in an access to a shared file mapping.
//!
//! A mapped page can fail at any moment: the disk is full, the device returns an error, or the
//! file's owner truncates it. The handler moves the failing page aside and maps scratch memory in
//! its place, so the access runs to its end on worthless bytes. [`guarded`] then puts the page back
//! and reports the fault. Nothing here depends on the CPU.
//!
//! While a page is aside, other threads would see the scratch memory too. So a mapping whose
//! contents matter is touched by one thread at a time.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering, compiler_fence};

/// A mapped page could not be read or written. What the access read or wrote is worthless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// How many pages can be aside at once. After that, each new fault puts the oldest page back. One
/// instruction touches at most four pages, so it always finishes before its pages go back.
const MAX_PAGES_ASIDE: usize = 8;

/// A failed page that scratch memory stands in for.
#[derive(Clone, Copy)]
struct MovedPage {
    /// Where it belongs, and where the scratch memory is now.
    home: *mut c_void,
    moved_to: *mut c_void,
}

/// What one thread shares with the signal handler that interrupts it.
struct Guard {
    /// Whether the thread is inside [`guarded`].
    armed: Cell<bool>,
    faults: Cell<usize>,
    aside: [Cell<Option<MovedPage>>; MAX_PAGES_ASIDE],
}

thread_local! {
    static GUARD: Guard = const {
        Guard {
            armed: Cell::new(false),
            faults: Cell::new(0),
            aside: [const { Cell::new(None) }; MAX_PAGES_ASIDE],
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

/// Runs `access`, and fails if a mapped page failed under it. Guards do not nest.
///
/// `access` must only borrow the memory that it touches. A failed page goes back to its address
/// when `access` ends, so its mapping must not be unmapped or sent to another thread before then.
#[inline(always)]
pub fn guarded<T>(access: impl FnOnce() -> T) -> Result<T, Fault> {
    let nested = GUARD.with(|guard| guard.armed.replace(true));
    debug_assert!(!nested);
    let on_panic = DisarmOnDrop;

    // The handler runs on this thread, so only the compiler could move the access out of the guard.
    compiler_fence(Ordering::SeqCst);
    let value = access();
    compiler_fence(Ordering::SeqCst);

    std::mem::forget(on_panic);
    disarm()?;
    Ok(value)
}

/// Puts failed pages back if an access panics, before the unwinding unmaps their memory.
struct DisarmOnDrop;

impl Drop for DisarmOnDrop {
    fn drop(&mut self) {
        // The access has no result left that a fault could spoil.
        let _ = disarm();
    }
}

#[inline(always)]
fn disarm() -> Result<(), Fault> {
    let faults = GUARD.with(|guard| {
        guard.armed.set(false);
        guard.faults.replace(0)
    });
    if faults == 0 {
        return Ok(());
    }
    put_all_back();
    Err(Fault)
}

/// Puts back every page that this thread has moved aside. Their faults are still reported.
#[cold]
pub(super) fn put_all_back() {
    GUARD.with(|guard| {
        for slot in &guard.aside {
            put_back(slot);
        }
    });
}

fn put_back(slot: &Cell<Option<MovedPage>>) {
    let Some(page) = slot.take() else {
        return;
    };
    let bytes = PAGE_BYTES.load(Ordering::Relaxed);
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: `home` is the scratch page that `set_aside` mapped, inside a mapping that the guarded
    // access still borrows, and `moved_to` is the duplicate that it made of what was there.
    let result = unsafe { libc::mremap(page.moved_to, bytes, bytes, flags, page.home) };
    if result != page.home {
        // Going on would take the scratch page for the file's contents.
        std::process::abort();
    }
}

/// Replaces the page at `address` with scratch memory. Returns false where the page cannot be
/// moved, as in a private or a hugetlb mapping.
fn set_aside(guard: &Guard, address: *mut c_void) -> bool {
    let bytes = PAGE_BYTES.load(Ordering::Relaxed);
    let home = address.map_addr(|address| address & !(bytes - 1));
    let slot = &guard.aside[guard.faults.get() % MAX_PAGES_ASIDE];
    put_back(slot);

    // SAFETY: with an old size of zero, mremap only makes a second view of a shared page.
    let moved_to = unsafe { libc::mremap(home, 0, bytes, libc::MREMAP_MAYMOVE) };
    if moved_to == libc::MAP_FAILED {
        return false;
    }

    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: this replaces one page of a shared mapping. Others can change such memory at any
    // time, so it is only ever accessed as volatile, and its contents may change.
    let scratch = unsafe { libc::mmap(home, bytes, protection, flags, -1, 0) };
    slot.set(Some(MovedPage { home, moved_to }));
    guard.faults.set(guard.faults.get() + 1);
    scratch == home
}

extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let info = unsafe { &*info };
    // SAFETY: for SIGBUS, it holds an address.
    let address = unsafe { info.si_addr() };

    let is_expected = info.si_code == libc::BUS_ADRERR && GUARD.with(|guard| guard.armed.get());
    if is_expected && GUARD.with(|guard| set_aside(guard, address)) {
        return;
    }
    // SAFETY: both calls are async-signal-safe. The signal ends the process on return.
    unsafe {
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        libc::raise(libc::SIGBUS);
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

    #[test]
    fn a_panic_in_an_access_leaves_no_scratch_page_behind() {
        let file = tempfile::tempfile().unwrap();
        let mapping = Mapping::new(&file, 0, 4096, true).unwrap();
        let access = || {
            mapping.slice().copy_from(&[1u8]);
            panic!("after the fault");
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| guarded(access)));
        assert!(outcome.is_err());

        file.write_all_at(&[7], 0).unwrap();
        let mut byte = [0u8];
        assert_eq!(guarded(|| mapping.slice().copy_to(&mut byte)), Ok(1));
        assert_eq!(byte, [7]);
    }

    #[test]
    fn a_mapping_that_is_dropped_in_an_access_takes_its_failed_page_with_it() {
        let file = tempfile::tempfile().unwrap();
        let mapping = Mapping::new(&file, 0, 4096, true).unwrap();
        let mut pages_aside = 0;
        let outcome = guarded(|| {
            mapping.slice().copy_from(&[1u8]);
            drop(mapping);
            pages_aside = GUARD.with(|guard| guard.aside.iter().filter_map(Cell::get).count());
        });
        assert_eq!(outcome, Err(Fault));
        assert_eq!(pages_aside, 0);
    }
}
