//! Ends a test in which a few damaged bytes ask for a great deal of memory.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    backtrace::Backtrace,
};

use crate::{SEED, say};

/// More than any case has a reason to take at once.
const HUGE: usize = 64 << 20;

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn check(size: usize) {
    if size > HUGE
        && let Some(seed) = SEED.take()
    {
        let trace = Backtrace::force_capture();
        say(format_args!("with FUZZ_SEED={seed}: {size} bytes were asked for\n{trace}"));
        std::process::abort();
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        check(layout.size());
        // SAFETY: the caller's terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        check(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        check(size);
        // SAFETY: as above.
        unsafe { System.realloc(start, layout, size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}
