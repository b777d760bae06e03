//! The calling thread's identity, and whether it is a guest.

use std::cell::Cell;

#[cfg(loom)]
use loom::thread_local;

/// A multiple of 8 that no other living thread has. It is not 0, nor the address of an allocation.
#[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(any(loom, shuttle))))]
#[inline(always)]
pub fn id() -> usize {
    // Thread-local storage costs a shared library a call, and the thread pointer one instruction.
    let pointer;
    // SAFETY: the ELF ABI for thread-local storage keeps the pointer there, and it never changes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

/// A multiple of 8 that no other thread has. It is not 0, nor the address of an allocation.
#[cfg(any(not(any(target_arch = "x86_64", target_arch = "aarch64")), loom, shuttle))]
pub fn id() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    const FIRST: usize = 1 << (usize::BITS - 1);
    #[cfg(not(shuttle))]
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
    // Which ids share a bucket must not depend on the schedules that run beside this one.
    #[cfg(shuttle)]
    static NEXT: std::thread::PerRun<AtomicUsize> = std::thread::PerRun(|| AtomicUsize::new(FIRST));
    thread_local!(static ID: Cell<usize> = Cell::new(0));
    if ID.with(Cell::get) == 0 {
        let id = NEXT.fetch_add(8, Relaxed);
        ID.with(|it| it.set(id));
    }
    ID.with(Cell::get)
}

/// One of 2^`bits` buckets for an [`id`] or an address, whose low bits are all alike (Fibonacci hashing).
#[inline(always)]
pub fn bucket(key: usize, bits: u32) -> usize {
    ((key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bits)) as usize
}

#[cfg(not(loom))]
thread_local!(static IS_GUEST: Cell<bool> = const { Cell::new(false) });
#[cfg(loom)]
thread_local!(static IS_GUEST: Cell<bool> = Cell::new(false));

/// Runs `body` as a guest: a thread that stands in for a cell's usual user while that is away. A
/// guest gets no [bias](crate::Handover#bias), and the usual user soon has its own back.
pub fn as_guest<T>(body: impl FnOnce() -> T) -> T {
    let was_guest = IS_GUEST.with(|it| it.replace(true));
    let value = body();
    IS_GUEST.with(|it| it.set(was_guest));
    value
}

/// Whether this thread is inside [`as_guest`].
pub fn is_guest() -> bool {
    IS_GUEST.with(Cell::get)
}
