//! Fails a run that allocates for a length before it has checked it.
//!
//! libFuzzer's own `-malloc_limit_mb` needs a sanitizer's hooks, and does nothing without one.

use std::alloc::{GlobalAlloc, Layout, System};

/// The longest message between our processes, which is the most that a short input can rightly ask for.
const MAX_BYTES: usize = 16 << 20;

struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: each call goes to the system's allocator unchanged, or fails with null, which aborts the run.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        if layout.size() > MAX_BYTES {
            std::ptr::null_mut()
        } else {
            unsafe { System.alloc(layout) }
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
